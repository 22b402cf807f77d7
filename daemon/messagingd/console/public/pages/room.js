import { call } from "../lib/api.js";
import { Conversation } from "../lib/conversation.js";
import { throttled, useRedraw } from "../lib/data.js";
import { Draft } from "../lib/draft.js";
import { Field, Form } from "../lib/form.js";
import { nameList, time, withLinks } from "../lib/format.js";
import { useScrolling } from "../lib/scrolling.js";
import { Action, Dialog, Empty, Opener, Problem, html, tag } from "../lib/ui.js";
import { useEffect, useMemo, useState } from "../vendor/hooks.js";
import { Composer } from "./composer.js";
import { RoomSettings } from "./room-settings.js";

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
      ${message.user_id === me.id && message.removable && !message.webhook && html`<button onClick=${() => edit(message)}>Edit</button>`}
      ${message.removable && html`<${Action} ask="Remove this message for everybody?" run=${() => call("DELETE", `${path}/messages/${message.id}`)}>Remove<//>`}
    </div>
  </li>`;
  return useMemo(draw, [message, continues]);
}

/** @param {PageProps & { listedId?: number }} props `listedId` is set while the list of rooms has this one. */
export function RoomView({ me, name, drafts, listedId }) {
  const redraw = useRedraw(50);
  const [talk] = useState(() => new Conversation(name, redraw));
  const draft = drafts.get(name) ?? new Draft();
  drafts.set(name, draft);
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
  useEffect(() => void (listedId && talk.isGone && talk.open()), [listedId]);
  useEffect(() => void (talk.isFollowing && messages.length && markRead()), [messages.at(-1)?.id, talk.isFollowing]);

  const typing = [...(room ? talk.typing : [])]
    .filter(([user, until]) => user !== me.name && until > Date.now())
    .map(([user]) => talk.present.get(user) ?? user);
  const people = room ? [...talk.present.values()] : [];
  const mayPost = room?.open && talk.mayPublish;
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
        <p class="hint" title=${people.slice(0, 200).join("\n")}>
          ${people.length > 0 && html`<span class="present">${nameList(people.slice(0, 8))}${people.length > 8 && ` and ${people.length - 8} more`}</span>`}
          <bdi>${room?.description}</bdi>
        </p>
      </div>
      ${room?.moderated && html`<${Opener} label="Settings" title="Room settings">${(/** @type {() => void} */ close) => html`<${RoomSettings} talk=${talk} close=${close} />`}<//>`}
    </header>
    <${Problem} error=${talk.error} />
    <div class="messages" role="log" aria-label="Messages" tabindex="0" ...${scrolling}>
      ${room && !messages.length && html`<${Empty} command=${me.isAdmin && "messagingd chat post ROOM 'Hello'"}>Nothing has been said here yet.<//>`}
      <ol>${messages.map((message, index) => html`<${Message} key=${message.id} ...${{ message, me, path, edit }} continues=${continues(message, messages[index - 1])} />`)}</ol>
    </div>
    <div class="typing">
      <span>${typing.length > 0 && html`${nameList(typing.slice(0, 3))} ${typing.length > 1 ? "are" : "is"} typing…`}</span>
      ${!talk.isFollowing && html`<${Action} run=${() => talk.open()}>Jump to the latest ↓<//>`}
    </div>
    ${mayPost ? html`<${Composer} talk=${talk} draft=${draft} />` : room && html`<p class="banner">${talk.mayPublish ? "You cannot post here now." : "Your roles may only read this room."}</p>`}
    ${!mayPost && (room || talk.isGone) && draft.text && html`<p class="banner text">Not sent: <bdi>${draft.text}</bdi></p>`}
    ${
      edited &&
      html`<${Dialog} title="Edit the message" close=${() => edit(null)}>
      <${Form} submit="Save" run=${save}><${Field} label="Text" name="text" rows=${4} value=${edited.text} required autofocus /><//>
    <//>`
    }
  </section>`;
}
