import { call, follow, withQuery } from "../lib/api.js";
import { useRedraw } from "../lib/data.js";
import { count, cut, time } from "../lib/format.js";
import { Tree } from "../lib/tree.js";
import { Action, Card, Check, Empty, Field, Form, Heading, Problem, html, tell } from "../lib/ui.js";
import { useEffect, useMemo, useRef, useState } from "../vendor/hooks.js";

/** @typedef {import("../lib/tree.js").Branch} Branch */

/** Only the rows in view are drawn, and so all have this height in pixels. */
const ROW = 28;
const SPARE_ROWS = 10;
const FRESH_MS = 700;

/** @param {string} topic @param {string} payload @param {boolean} retain */
const publish = (topic, payload, retain) => call("POST", withQuery("publish", { topic, retain }), new Blob([payload]));

/** Indents JSON without reading its numbers, which could round them. @param {string} payload */
function indented(payload) {
  try {
    const { rawJSON } = /** @type {{ rawJSON?: (text: string) => unknown }} */ (JSON);
    /** @type {(key: string, value: unknown, context?: { source: string }) => unknown} */
    const keep = (_, value, context) =>
      typeof value === "number" && context && rawJSON ? rawJSON(context.source) : value;
    return rawJSON && /^\s*[{[]/.test(payload) ? JSON.stringify(JSON.parse(payload, keep), null, 2) : payload;
  } catch {
    return payload;
  }
}

/** @param {{ tree: Tree, search: string, chosen?: Branch, choose: (branch: Branch) => void }} props */
function Rows({ tree, search, chosen, choose }) {
  const [box, [top, setTop], redraw] = [useRef(/** @type {HTMLElement | null} */ (null)), useState(0), useRedraw(0)];
  const rows = tree.rows(search);
  const first = Math.max(0, Math.floor(Math.min(top, rows.length * ROW) / ROW) - SPARE_ROWS);
  /** @param {Branch} branch @param {boolean} isOpen */
  function fold(branch, isOpen) {
    tree.setOpen(branch, isOpen);
    choose(branch);
    redraw();
  }
  /** @param {KeyboardEvent} event */
  function press(event) {
    const [at, list] = [chosen ? rows.indexOf(chosen) : -1, /** @type {HTMLElement} */ (box.current)];
    const left = chosen?.isOpen || !chosen?.parent ? at : rows.indexOf(chosen.parent);
    const to = {
      ArrowDown: at + 1,
      ArrowUp: at - 1,
      Home: 0,
      End: rows.length - 1,
      ArrowLeft: left,
      ArrowRight: at,
      Enter: at,
    }[event.key];
    if (to === undefined || !rows[to]) return;
    event.preventDefault();
    fold(rows[to], { ArrowLeft: to !== at, ArrowRight: true, Enter: !rows[to].isOpen }[event.key] ?? rows[to].isOpen);
    list.scrollTop = Math.min(to * ROW, Math.max(list.scrollTop, (to + 1) * ROW - list.clientHeight));
  }
  const row = (
    /** @type {Branch} */ branch,
    /** @type {number} */ index,
  ) => html`<div key=${branch.topic} role="treeitem"
    id=${branch === chosen ? "chosen-topic" : undefined} aria-level=${branch.depth + 1} aria-selected=${branch === chosen}
    aria-expanded=${branch.children && !search ? branch.isOpen : undefined} onClick=${() => fold(branch, !branch.isOpen)}
    style=${{ top: `${(first + index) * ROW}px`, paddingLeft: `${search ? 0 : Math.min(branch.depth, 20) * 16}px` }}>
    <bdi>${cut(search ? branch.topic : branch.name, 200) || "(empty)"}</bdi>
    ${branch.children && html`<small>${count(branch.topics)}</small>`}
    <code class=${Date.now() - branch.time < FRESH_MS && !branch.isRetained ? "fresh" : ""}>${cut(branch.payload ?? "", 200)}</code>
  </div>`;
  return html`<div class="tree" role="tree" aria-label="Topics" aria-activedescendant="chosen-topic" tabindex="0" ref=${box}
    onKeyDown=${press} onScroll=${() => setTop(box.current?.scrollTop ?? 0)}>
    <div style=${{ height: `${rows.length * ROW}px` }}>${rows.slice(first, first + Math.ceil(innerHeight / ROW) + 2 * SPARE_ROWS).map(row)}</div>
  </div>`;
}

/** @param {{ branch: Branch, mayPublish: boolean }} props */
function Detail({ branch, mayPublish }) {
  const clear = html`<${Action} kind="quiet danger" ask="Clear this topic's retained value?" run=${() => publish(branch.topic, "", true)}>Clear<//>`;
  return html`<${Card} title="Last value" actions=${mayPublish && Boolean(branch.payload) && clear}>
    <p class="text"><code>${branch.topic}</code></p>
    ${
      branch.payload === undefined
        ? html`<p class="hint">No message has come on this very topic.</p>`
        : html`<pre class="payload" tabindex="0">${indented(branch.payload)}</pre>
          <p class="hint">${branch.isRetained ? "Retained" : time(branch.time)} · ${count(branch.messages)} seen</p>`
    }
  <//>`;
}

/** @param {PageProps} props */
export function Topics({ me }) {
  const [[filter, setFilter], [search, setSearch], redraw] = [useState("#"), useState(""), useRedraw(250)];
  const [[chosen, choose], [error, setError]] = [
    useState(/** @type {Branch | undefined} */ (undefined)),
    useState(/** @type {Error | undefined} */ (undefined)),
  ];
  const tree = useMemo(() => new Tree(), [filter]);
  useEffect(() => {
    let fading = 0;
    /** @param {BusMessage[]} messages */
    function onEvents(messages) {
      messages.forEach((message) => tree.add(message));
      clearTimeout(fading);
      fading = setTimeout(redraw, FRESH_MS);
      redraw();
    }
    choose(undefined);
    return follow(withQuery("subscribe", { filter, retained: true }), {
      onEvents,
      onOpen: () => setError(undefined),
      onError: setError,
    });
  }, [tree]);
  const send = (/** @type {Record<string, string>} */ it) =>
    publish(it.topic, it.payload, "retain" in it).then(() => tell("Published."));
  return html`
    <${Heading} title="Topics">
      <span class="hint">${count(tree.root.topics)} topics, ${count(tree.messages)} messages${tree.missed > 0 && `, ${count(tree.missed)} missed`}</span>
    <//>
    <div class="split">
      <${Card}>
        <div class="halves tight">
          <${Form} kind="inline" submit="Watch" keep run=${(/** @type {{ filter: string }} */ it) => setFilter(it.filter)}><${Field} label="Filter" name="filter" value="#" required /><//>
          <${Field} label="Search" type="search" onInput=${(/** @type {{ currentTarget: HTMLInputElement }} */ event) => setSearch(event.currentTarget.value)} />
        </div>
        <${Problem} error=${error} />
        ${
          tree.nodes
            ? html`<${Rows} key=${filter} ...${{ tree, search, chosen, choose }} />`
            : html`<${Empty} command="messagingd pub home/door open --retain">No message has come yet.<//>`
        }
      <//>
      <div>
        ${chosen && html`<${Detail} branch=${chosen} mayPublish=${me.may.topics.publish} />`}
        ${
          me.may.topics.publish &&
          html`<${Card} title="Publish"><${Form} submit="Publish" keep run=${send}>
          <${Field} key=${chosen?.topic} label="Topic" name="topic" value=${chosen?.topic} required />
          <${Field} label="Payload" name="payload" rows=${3} />
          <${Check} label="Retain" name="retain" />
        <//><//>`
        }
      </div>
    </div>`;
}
