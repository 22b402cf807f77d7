import { call, route } from "../lib/api.js";
import { useList } from "../lib/data.js";
import { Field, Form } from "../lib/form.js";
import { bodyOf, cut, time, withLinks } from "../lib/format.js";
import { Action, Card, Empty, Heading, Listed, html, tag, tell } from "../lib/ui.js";

const MAX_SHOWN = 100000;

/** @param {PageProps} props */
export function Mailbox({ me }) {
  const path = route`mailboxes/${me.name}`;
  /** @type {import("../lib/data.js").Paged<Job>} */
  const list = useList(`${path}/messages?limit=50`, 3);
  const first = list.newer ? undefined : list.value?.find((mail) => mail.state === "waiting");

  /** Mail leaves first in, first out, and another reader may have been quicker. @param {Job} mail */
  async function finish(mail) {
    /** @type {Job[]} */
    const [taken] = (await call("POST", `${path}/take`, { max: 1 })).items;
    const isSame = taken?.id === mail.id;
    if (taken) await call("POST", `${path}/${isSame ? "ack" : "release"}`, { receipts: [taken.receipt] });
    if (!isSame) tell("Another reader has taken it.");
    await list.reload();
  }
  const send = (/** @type {Record<string, string>} */ { to, body }) =>
    call("POST", route`mailboxes/${to}/messages`, { body })
      .then(list.reload)
      .then(() => tell("Sent."));
  const entry = (/** @type {Job} */ mail) => html`<li key=${mail.id} class="entry">
    <header><strong><bdi>${mail.from ?? "messagingd"}</bdi></strong>${mail.state !== "waiting" && tag(mail.state)}</header>
    <p class="text" dir="auto">${withLinks(cut(bodyOf(mail), MAX_SHOWN))}</p>
    <footer><span>${time(mail.created_at)}</span>${mail === first && html`<${Action} kind="quiet" run=${() => finish(mail)}>Done<//>`}</footer>
  </li>`;
  const empty = html`<${Empty} command=${me.isAdmin && "messagingd pub '$mailbox/USER' 'Water the plants'"}>Your mailbox is empty.<//>`;
  return html`
    <${Heading} title="Mailbox">
      ${Boolean(list.value?.length) && html`<${Action} kind="danger" ask="Delete all your mail?" run=${() => call("DELETE", `${path}/messages`).then(list.reload)}>Delete all<//>`}
    <//>
    <div class="split">
      <div><${Listed} list=${list} empty=${empty}>${(/** @type {Job[]} */ items) => html`<ol class="entries">${items.map(entry)}</ol>`}<//></div>
      ${
        me.may.mail.publish &&
        html`<${Card} title="Write"><${Form} submit="Send" run=${send}>
        <${Field} label="To" name="to" required /><${Field} label="Text" name="body" rows=${4} required />
      <//><//>`
      }
    </div>`;
}
