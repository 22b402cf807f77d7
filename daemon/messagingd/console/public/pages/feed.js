import { call, follow } from "../lib/api.js";
import { throttled, useList } from "../lib/data.js";
import { Check, Field, Form } from "../lib/form.js";
import { time, withLinks } from "../lib/format.js";
import { Action, Card, Empty, Heading, Listed, html, tag, tell } from "../lib/ui.js";
import { useEffect, useState } from "../vendor/hooks.js";

/** @type {Record<string, string>} */
const VIEWS = { Timeline: "feed/timeline?newest_first=true&limit=50", "Your statuses": "feed/statuses?limit=50" };

/** @param {{ title: string, list: import("../lib/data.js").Paged<Person>, undo: string, act: (event: object) => Promise<unknown>, children?: Child }} props */
function Circle({ title, list, undo, act, children }) {
  const person = (/** @type {Person} */ { user, display_name }) => html`<li key=${user}>
    <span><bdi>${display_name || user}</bdi>${display_name && html` (<bdi>${user}</bdi>)`}</span>
    <${Action} kind="quiet" label="${undo} ${user}" run=${() => act({ type: undo.toLowerCase(), to: user })}>${undo}<//>
  </li>`;
  return html`<${Card} title=${title}>
    <${Listed} list=${list} empty=${html`<p class="hint">Nobody.</p>`}>${(/** @type {Person[]} */ items) => html`<ul class="people">${items.map(person)}</ul>`}<//>
    ${children}
  <//>`;
}

/** @param {PageProps} props */
export function Feed({ me }) {
  const [view, setView] = useState("Timeline");
  /** @type {import("../lib/data.js").Paged<FeedEntry>} */
  const entries = useList(VIEWS[view]);
  const [following, followers, blocked] = [
    useList("feed/following?limit=20"),
    useList("feed/followers?limit=20"),
    useList("feed/blocked?limit=20"),
  ];
  const reload = () => Promise.all([entries, following, followers, blocked].map((list) => list.reload()));
  const act = (/** @type {object} */ event) => call("POST", "feed/events", event).then(reload);
  useEffect(() => {
    const changed = throttled(500, reload);
    return follow("feed/stream", { onOpen: changed, onEvents: changed });
  }, []);

  /** @param {Record<string, string>} fields */
  async function post({ text, to, broadcast }) {
    await act({ type: to ? "private" : broadcast ? "broadcast" : "status", to: to || undefined, text });
    if (to || broadcast) tell(`Sent to ${to || "everybody"}.`);
    else setView("Your statuses");
  }
  const entry = (/** @type {FeedEntry} */ it) => html`<li key=${it.id} class="entry">
    <header><strong><bdi>${it.from}</bdi></strong>${it.type === "follow" ? "follows you" : it.type !== "status" && tag(it.type)}</header>
    ${it.text && html`<p class="text" dir="auto">${withLinks(it.text)}</p>`}
    ${it.data != null && html`<pre>${JSON.stringify(it.data)}</pre>`}
    <footer>
      <span>${time(it.time)}</span>
      ${(it.from === me.name || it.to === me.name || me.isAdmin) && html`<${Action} kind="quiet" ask="Remove this for everybody?" run=${() => call("DELETE", `feed/events/${it.id}`).then(reload)}>Remove<//>`}
    </footer>
  </li>`;
  const empty = html`<${Empty} command=${me.isAdmin && "messagingd pub '$feed/USER' 'A status'"}>Nothing yet. Follow somebody, or write a status.<//>`;
  return html`
    <${Heading} title="Feed">${Object.keys(VIEWS).map((name) => html`<button aria-pressed=${name === view} onClick=${() => setView(name)}>${name}</button>`)}<//>
    <div class="split">
      <div>
        ${
          me.may.feed.publish &&
          html`<${Card}><${Form} submit="Post" run=${post}>
          <${Field} label="Status for your followers" name="text" rows=${2} required />
          <${Field} label="Or privately to" name="to" placeholder="a user's name" />
          ${me.may.feed.manage && html`<${Check} label="Broadcast to everybody" name="broadcast" />`}
        <//><//>`
        }
        <${Listed} list=${entries} empty=${empty}>${(/** @type {FeedEntry[]} */ items) => html`<ol class="entries">${items.map(entry)}</ol>`}<//>
      </div>
      <div>
        <${Circle} title="Following" list=${following} undo="Unfollow" act=${act}>
          <${Form} kind="inline" submit="Follow" run=${(/** @type {object} */ fields) => act({ type: "follow", ...fields })}><${Field} label="User" name="to" required /><//>
        <//>
        <${Circle} title="Followers" list=${followers} undo="Block" act=${act} />
        ${Boolean(blocked.value?.length) && html`<${Circle} title="Blocked" list=${blocked} undo="Unblock" act=${act} />`}
      </div>
    </div>`;
}
