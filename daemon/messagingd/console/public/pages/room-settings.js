import { call } from "../lib/api.js";
import { Check, Field, Form } from "../lib/form.js";
import { names } from "../lib/format.js";
import { Action, Fresh, html } from "../lib/ui.js";

/** The inputs for who gets in. @param {{ room?: Room }} props */
export function Access({ room }) {
  return html`
    <${Field} label="Members, one on each line" name="members" rows=${3} value=${room?.members?.join("\n")} />
    <${Check} label="Private: only members get in" name="private" defaultChecked=${room?.private} />`;
}

/** @param {Record<string, string>} fields */
export const accessOf = (fields) => ({ members: names(fields.members), private: "private" in fields });

/** @param {{ talk: import("../lib/conversation.js").Conversation, close: () => void }} props */
export function RoomSettings({ talk, close }) {
  /** @param {Record<string, string>} fields @param {Submission} submission */
  async function save(fields, { onlyChanged }) {
    await call("PUT", talk.path, onlyChanged({ ...fields, ...accessOf(fields) }));
    close();
    await talk.refresh();
  }
  const remove = () => call("DELETE", talk.path).then(() => (location.hash = "#/chat"));
  const form = (/** @type {Room} */ room) => html`<${Form} submit="Save" keep run=${save}>
    <${Field} label="Title" name="title" value=${room.title} />
    <${Field} label="Description" name="description" value=${room.description} />
    <${Access} room=${room} />
    <${Action} kind="danger" ask="Delete this room and all its messages?" run=${remove}>Delete the room<//>
  <//>`;
  return html`<${Fresh} path=${talk.path}>${form}<//>`;
}
