import { call, get } from "../lib/api.js";
import { throttled, useList } from "../lib/data.js";
import { link, time, withLinks } from "../lib/format.js";
import { Action, Empty, Heading, Listed, html, tag, useEvent } from "../lib/ui.js";
import { useState } from "../vendor/hooks.js";

/** @param {"read" | "dismiss"} action @param {{ ids: number[] } | { through: number }} selection */
const settle = (action, selection) =>
  call("POST", `notify/inbox/${action}`, selection).then(() => dispatchEvent(new Event("inbox")));

/** The page that is shown need not be the first. */
async function readAll() {
  const [newest] = (await get("notify/inbox?limit=1")).items;
  if (newest) await settle("read", { through: newest.id });
}

/** @param {Notice} notice */
function entry(notice) {
  const ids = [notice.id];
  return html`<li key=${notice.id} class="entry ${notice.read ? "" : "unread"}">
    <header>
      <strong dir="auto">${notice.title}</strong>
      ${["high", "urgent"].includes(notice.priority) && tag(notice.priority, "bad")}${notice.tags.map((text) => tag(text))}
    </header>
    ${notice.body && html`<p class="text" dir="auto">${withLinks(notice.body)}</p>`}
    ${notice.url && html`<p class="text">${link(notice.url)}</p>`}
    <footer>
      <span>${notice.rule} · ${time(notice.time)}</span>
      ${!notice.read && html`<${Action} kind="quiet" run=${() => settle("read", { ids })}>Mark as read<//>`}
      <${Action} kind="quiet" run=${() => settle("dismiss", { ids })}>Dismiss<//>
    </footer>
  </li>`;
}

/** @param {PageProps} props */
export function Inbox({ me }) {
  /** @type {import("../lib/data.js").Paged<Notice>} */
  const list = useList("notify/inbox?limit=50");
  useEvent("inbox", useState(() => throttled(300, list.reload))[0]);
  const empty = html`<${Empty} command=${me.isAdmin && "messagingd notify rules\nmessagingd notify test RULE"}>
    Nothing here. <a href="#/settings">Choose</a> what you are told about.
  <//>`;
  return html`
    <${Heading} title="Inbox">${Boolean(list.value?.length) && html`<${Action} run=${readAll}>Mark all as read<//>`}<//>
    <${Listed} list=${list} empty=${empty}>${(/** @type {Notice[]} */ items) => html`<ol class="entries">${items.map(entry)}</ol>`}<//>`;
}
