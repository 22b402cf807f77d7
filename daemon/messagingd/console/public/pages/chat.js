import { call, route } from "../lib/api.js";
import { useList } from "../lib/data.js";
import { names } from "../lib/format.js";
import { Check, Empty, Field, Form, Listed, Opener, badge, html } from "../lib/ui.js";
import { RoomView } from "./room.js";

/** @param {PageProps} props */
export function Chat({ me, name }) {
  /** @type {import("../lib/data.js").Paged<Room>} */
  const rooms = useList("chat/rooms", 3);
  /** @type {(close: () => void) => Child} */
  const newRoom = (close) => {
    /** @param {Record<string, string>} fields */
    async function create(fields) {
      const path = route`chat/rooms/${fields.name}`;
      if (await call("GET", path).catch(() => null)) throw new Error("There is a room of this name.");
      await call("PUT", path, {
        title: fields.title || undefined,
        private: "private" in fields,
        members: names(fields.members),
      });
      location.hash = route`#/chat/${fields.name}`;
      close();
      await rooms.reload();
    }
    return html`<${Form} submit="Create" run=${create}>
      <${Field} label="Name" name="name" required />
      <${Field} label="Title" name="title" />
      <${Field} label="Members, with commas between" name="members" />
      <${Check} label="Private: only members get in" name="private" />
    <//>`;
  };
  const item = (
    /** @type {Room} */ room,
  ) => html`<a key=${room.name} href=${route`#/chat/${room.name}`} aria-current=${room.name === name ? "page" : undefined}>
    <span>${room.title || room.name}</span>${room.private && html`<small>private</small>`}${room.name !== name && badge(room.unread)}
  </a>`;
  return html`
    <aside class="rooms ${name ? "beside" : ""}" aria-label="Rooms">
      <header><h1>Chat</h1>${me.may.chat.publish && html`<${Opener} label="New room">${newRoom}<//>`}</header>
      <${Listed} list=${rooms} empty=${html`<p class="hint">There are no rooms yet.</p>`}>${(/** @type {Room[]} */ items) => items.map(item)}<//>
    </aside>
    ${
      name
        ? html`<${RoomView} key=${name} me=${me} name=${name} />`
        : html`<div class="no-room"><${Empty} command=${me.isAdmin && "messagingd chat create lobby\nmessagingd chat post lobby 'Hello'"}>Pick a room, or make one.<//></div>`
    }`;
}
