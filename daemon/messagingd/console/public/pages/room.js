import { call, route } from "../lib/api.js";
import { Conversation } from "../lib/conversation.js";
import { throttled, useRedraw } from "../lib/data.js";
import { names, time, withLinks } from "../lib/format.js";
import { Action, Check, Dialog, Empty, Field, Form, Opener, Problem, html, tag, tell } from "../lib/ui.js";
import { useEffect, useLayoutEffect, useMemo, useRef, useState } from "../vendor/hooks.js";

/** In pixels from an end of the list. */
const [AT_END, NEAR_END] = [40, 400];
const TYPING_INTERVAL_MS = 2500;
const SAME_BREATH_MS = 300000;

/** @param {{ message: ChatEvent, continues: boolean, me: Me, path: string, edit: (message: ChatEvent) => void }} props */
function Message({ message, continues, me, path, edit }) {
  const draw = () => html`<li class="message ${continues ? "continues" : ""}" data-id=${message.id}>
    <header>
      <bdi class="author">${message.webhook ?? message.name ?? message.user ?? "messagingd"}</bdi>
      ${message.webhook ? tag("webhook") : message.name && html`<bdi>@${message.user}</bdi>`}${time(message.time)}
    </header>
    <p class="text" dir="auto">${withLinks(message.text)}</p>
    ${message.edited_at && html`<small>edited</small>`}
    <div class="tools">
      ${message.user_id === me.id && !message.webhook && html`<button onClick=${() => edit(message)}>Edit</button>`}
      ${message.removable && html`<${Action} ask="Remove this message for everybody?" run=${() => call("DELETE", `${path}/messages/${message.id}`)}>Remove<//>`}
    </div>
  </li>`;
  return useMemo(draw, [message, continues]);
}

/** @param {{ talk: Conversation }} props */
function Composer({ talk }) {
  const [toldAt, sent] = [useRef(0), useRef(Promise.resolve())];
  /** @param {SubmitEvent & { currentTarget: HTMLFormElement }} event */
  function send(event) {
    event.preventDefault();
    const box = /** @type {HTMLTextAreaElement} */ (event.currentTarget.elements[0]);
    const text = box.value;
    if (!text.trim()) return;
    [box.value, toldAt.current, talk.isFollowing] = ["", 0, true];
    // One after the other, so that they keep their order.
    sent.current = sent.current
      .then(() => call("POST", `${talk.path}/messages`, { text }))
      .then(
        () => (talk.hasNewer ? talk.open() : undefined),
        (error) => {
          box.value = box.value ? `${box.value}\n${text}` : text;
          tell(error);
        },
      );
  }
  /** @param {KeyboardEvent & { currentTarget: HTMLTextAreaElement }} event */
  function press(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    event.currentTarget.form?.requestSubmit();
  }
  function type() {
    if (Date.now() - toldAt.current < TYPING_INTERVAL_MS) return;
    toldAt.current = Date.now();
    call("POST", talk.sessionRoute("typing")).catch(() => {});
  }
  return html`<form class="composer" onSubmit=${send}>
    <textarea rows="1" dir="auto" aria-label="Message" placeholder="Write a message" onKeyDown=${press} onInput=${type}></textarea>
    <button class="primary">Send</button>
  </form>`;
}

/** @param {{ talk: Conversation, room: Room, close: () => void }} props */
function RoomSettings({ talk, room, close }) {
  /** @param {Record<string, string>} fields */
  async function save({ title, description, members, ...flags }) {
    const isSame = members === room.members?.join(", ");
    await call("PUT", talk.path, {
      title,
      description,
      private: "private" in flags,
      members: isSame ? undefined : names(members),
    });
    close();
    await talk.open();
  }
  const remove = () => call("DELETE", talk.path).then(() => (location.hash = "#/chat"));
  return html`<${Form} submit="Save" keep run=${save}>
    <${Field} label="Title" name="title" value=${room.title} />
    <${Field} label="Description" name="description" value=${room.description} />
    <${Field} label="Members, with commas between" name="members" value=${room.members?.join(", ")} />
    <${Check} label="Private: only members get in" name="private" defaultChecked=${room.private} />
    <${Action} kind="danger" ask="Delete this room and all its messages?" run=${remove}>Delete the room<//>
  <//>`;
}

/**
 * Keeps the list at its end while the reader follows, and otherwise keeps what they are reading in its place.
 * @param {Conversation} talk
 */
function useScrolling(talk) {
  const list = useRef(/** @type {HTMLElement | null} */ (null));
  const anchors = useRef(/** @type {{ item: HTMLElement, top: number }[]} */ ([]));
  const placedAt = useRef(0);
  function look() {
    const box = /** @type {HTMLElement} */ (list.current);
    const [items, below] = [
      /** @type {HTMLElement[]} */ ([...box.querySelectorAll("li")]),
      box.scrollHeight - box.scrollTop - box.clientHeight,
    ];
    // Several, since the first may be removed.
    anchors.current = items
      .filter((item) => item.offsetTop >= box.scrollTop)
      .slice(0, 5)
      .map((item) => ({ item, top: item.offsetTop }));
    if (box.scrollTop < NEAR_END && (!talk.isFollowing || box.scrollTop === 0)) talk.extend("older");
    if (below < NEAR_END) talk.extend("newer");
    return below;
  }
  function onScroll() {
    if (Math.abs((list.current?.scrollTop ?? 0) - placedAt.current) < 1) return;
    placedAt.current = -1;
    const isFollowing = look() < AT_END && !talk.hasNewer;
    if (isFollowing !== talk.isFollowing) talk.changed();
    talk.isFollowing = isFollowing;
  }
  useLayoutEffect(() => {
    const [box, anchor] = [
      /** @type {HTMLElement} */ (list.current),
      anchors.current.find(({ item }) => item.isConnected),
    ];
    if (talk.isFollowing) box.scrollTop = box.scrollHeight;
    else if (anchor && anchor.item.offsetTop !== anchor.top) box.scrollTop += anchor.item.offsetTop - anchor.top;
    placedAt.current = box.scrollTop;
    if (!talk.error) look();
  });
  return { ref: list, onScroll };
}

/** @param {PageProps} props */
export function RoomView({ me, name }) {
  const redraw = useRedraw(50);
  const [talk] = useState(() => new Conversation(route`chat/rooms/${name}`, redraw));
  const [edited, edit] = useState(/** @type {ChatEvent | null} */ (null));
  const [scrolling, { room, messages, path }] = [useScrolling(talk), talk];
  const [markRead] = useState(() =>
    throttled(1000, () => call("POST", `${path}/read`, { id: talk.messages.at(-1)?.id }).catch(() => {})),
  );
  useEffect(() => {
    talk.open();
    return () => {
      talk.close();
      call("DELETE", talk.sessionRoute("presence")).catch(() => {});
    };
  }, []);
  useEffect(() => void (talk.isFollowing && messages.length && markRead()), [messages.at(-1)?.id, talk.isFollowing]);

  const typing = [...talk.typing]
    .filter(([user, until]) => user !== me.name && until > Date.now())
    .map(([user]) => talk.present.get(user) ?? user);
  const people = [...talk.present.values()];
  /** @type {(message: ChatEvent, before?: ChatEvent) => boolean} */
  const continues = (message, before) =>
    before?.user === message.user &&
    before.webhook === message.webhook &&
    Date.parse(message.time) - Date.parse(before.time) < SAME_BREATH_MS;
  const save = (/** @type {{ text: string }} */ fields) =>
    call("PATCH", `${path}/messages/${edited?.id}`, { text: fields.text, data: edited?.data }).then(() => edit(null));
  return html`<section class="room" aria-label="Room">
    <header>
      <a class="back" href="#/chat" aria-label="All rooms">‹</a>
      <div>
        <h2>${room?.title || name}</h2>
        <p class="hint" title=${people.slice(0, 200).join(", ")}>
          ${people.length > 0 && html`<span class="present">${people.slice(0, 8).join(", ")}${people.length > 8 && ` and ${people.length - 8} more`}</span>`}
          ${room?.description}
        </p>
      </div>
      ${room?.moderated && html`<${Opener} label="Settings" title="Room settings">${(/** @type {() => void} */ close) => html`<${RoomSettings} talk=${talk} room=${room} close=${close} />`}<//>`}
    </header>
    <${Problem} error=${talk.error} />
    <div class="messages" role="log" aria-label="Messages" tabindex="0" ...${scrolling}>
      ${room && !messages.length && html`<${Empty} command=${me.isAdmin && "messagingd chat post ROOM 'Hello'"}>Nothing has been said here yet.<//>`}
      <ol>${messages.map((message, index) => html`<${Message} key=${message.id} ...${{ message, me, path, edit }} continues=${continues(message, messages[index - 1])} />`)}</ol>
    </div>
    <div class="typing">
      <span>${typing.length > 0 && `${typing.slice(0, 3).join(", ")} ${typing.length > 1 ? "are" : "is"} typing…`}</span>
      ${!talk.isFollowing && html`<${Action} run=${() => talk.open()}>Jump to the latest ↓<//>`}
    </div>
    ${room && (room.open && me.may.chat.publish ? html`<${Composer} talk=${talk} />` : html`<p class="banner">You cannot post here now.</p>`)}
    ${
      edited &&
      html`<${Dialog} title="Edit the message" close=${() => edit(null)}>
      <${Form} submit="Save" run=${save}><${Field} label="Text" name="text" rows=${4} value=${edited.text} required autofocus /><//>
    <//>`
    }
  </section>`;
}
