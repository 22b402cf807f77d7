import { create, route } from "../lib/api.js";
import { useList } from "../lib/data.js";
import { Field, Form } from "../lib/form.js";
import { Empty, Listed, Opener, badge, html } from "../lib/ui.js";
import { Access, accessOf } from "./room-settings.js";
import { RoomView } from "./room.js";

/** @param {PageProps} props */
export function Chat({ me, name, drafts }) {
  /** @type {import("../lib/data.js").Paged<Room>} */
  const rooms = useList("chat/rooms", 3);
  /** @type {(close: () => void) => Child} */
  const newRoom = (close) => {
    /** @param {Record<string, string>} fields */
    async function add(fields) {
      await create("room", route`chat/rooms/${fields.name}`, { title: fields.title || undefined, ...accessOf(fields) });
      location.hash = route`#/chat/${fields.name}`;
      close();
      await rooms.reload();
    }
    return html`<${Form} submit="Create" run=${add}>
      <${Field} label="Name" name="name" required />
      <${Field} label="Title" name="title" />
      <${Access} />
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
        ? html`<${RoomView} key=${name} ...${{ me, name, drafts }} listedId=${rooms.value?.find((room) => room.name === name)?.id} />`
        : html`<div class="no-room"><${Empty} command=${me.isAdmin && "messagingd chat create lobby\nmessagingd chat post lobby 'Hello'"}>Pick a room, or make one.<//></div>`
    }`;
}
