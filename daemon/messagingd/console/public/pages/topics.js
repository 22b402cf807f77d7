import { call, follow, withQuery } from "../lib/api.js";
import { useRedraw } from "../lib/data.js";
import { Check, Field, Form } from "../lib/form.js";
import { count, counted, cut, time } from "../lib/format.js";
import { Tree } from "../lib/tree.js";
import { Action, Card, Empty, Heading, Problem, html, tell } from "../lib/ui.js";
import { useEffect, useMemo, useRef, useState } from "../vendor/hooks.js";

/** @typedef {import("../lib/tree.js").Branch} Branch */

/** Only the rows in view are drawn, and so all have this height in pixels. */
const ROW = 28;
const SPARE_ROWS = 10;
const FRESH_MS = 700;
/** Nothing marks the end of the retained values, so a pause this long does. */
const REPLAY_PAUSE_MS = 1000;

/** @param {string} topic @param {string} payload @param {boolean} retain */
const publish = (topic, payload, retain) => call("POST", withQuery("publish", { topic, retain }), new Blob([payload]));

/** @param {{ tree: Tree, search: string, chosen?: Branch, choose: (branch: Branch) => void }} props */
function Rows({ tree, search, chosen, choose }) {
  const [box, [top, setTop], redraw] = [useRef(/** @type {HTMLElement | null} */ (null)), useState(0), useRedraw(0)];
  const rows = tree.rows(search);
  const first = Math.max(0, Math.floor(Math.min(top, rows.length * ROW) / ROW) - SPARE_ROWS);
  // Without rows the box goes, and its successor starts at the top.
  useEffect(() => setTop(box.current?.scrollTop ?? 0), [rows.length > 0]);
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
    <code class=${Date.now() - branch.time < FRESH_MS && !branch.isRetained ? "fresh" : branch.isStale ? "stale" : ""}>${cut(branch.payload ?? "", 200)}</code>
  </div>`;
  if (!rows.length) return html`<${Empty}>No topic has this in its name.<//>`;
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
        : html`<pre class="payload" tabindex="0">${branch.payload}</pre>
          <p class="hint">${branch.isRetained ? "Retained" : time(branch.time)} · ${count(branch.messages)} seen${branch.isStale && " · may have changed while this page was not listening"}</p>`
    }
  <//>`;
}

/** @param {{ offer?: string }} props The chosen topic, which is filled in unless the user has typed another. */
function Publish({ offer }) {
  const [input, offered] = [useRef(/** @type {HTMLInputElement | null} */ (null)), useRef("")];
  useEffect(() => {
    if (offer && input.current && ["", offered.current].includes(input.current.value))
      input.current.value = offered.current = offer;
  }, [offer]);
  const send = (/** @type {Record<string, string>} */ it) =>
    publish(it.topic, it.payload, "retain" in it).then(() => tell("Published."));
  return html`<${Card} title="Publish"><${Form} submit="Publish" keep run=${send}>
    <${Field} ref=${input} label="Topic" name="topic" required />
    <${Field} label="Payload" name="payload" rows=${3} />
    <${Check} label="Retain" name="retain" />
  <//><//>`;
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
    let [fading, sweeping] = [0, 0];
    function sweepSoon() {
      clearTimeout(sweeping);
      sweeping = setTimeout(() => {
        tree.sweep();
        redraw();
      }, REPLAY_PAUSE_MS);
    }
    function onOpen() {
      tree.markStale();
      sweepSoon();
      setError(undefined);
    }
    /** @param {BusMessage[]} messages */
    function onEvents(messages) {
      messages.forEach((message) => tree.add(message));
      if (messages.some((message) => message.retained)) sweepSoon();
      clearTimeout(fading);
      fading = setTimeout(redraw, FRESH_MS);
      redraw();
    }
    choose(undefined);
    return follow(withQuery("subscribe", { filter, retained: true }), {
      onEvents,
      onOpen,
      onError: setError,
    });
  }, [tree]);
  return html`
    <${Heading} title="Topics">
      <span class="hint">${counted(tree.root.topics, "topic")}, ${counted(tree.messages, "message")}${tree.missed > 0 && `, ${count(tree.missed)} missed`}</span>
    <//>
    <div class="split">
      <${Card}>
        <div class="halves tight">
          <${Form} kind="inline" submit="Watch" keep run=${(/** @type {{ filter: string }} */ it) => setFilter(it.filter)}><${Field} label="Filter" name="filter" value="#" required /><//>
          <${Field} label="Search" type="search" onInput=${(/** @type {{ currentTarget: HTMLInputElement }} */ event) => setSearch(event.currentTarget.value)} />
        </div>
        <${Problem} error=${error} />
        ${
          tree.root.topics
            ? html`<${Rows} key=${filter} ...${{ tree, search, chosen, choose }} />`
            : html`<${Empty} command="messagingd pub home/door open --retain">No message has come yet.<//>`
        }
      <//>
      <div>
        ${Boolean(chosen?.topics) && html`<${Detail} branch=${chosen} mayPublish=${me.may.topics.publish} />`}
        ${me.may.topics.publish && html`<${Publish} offer=${chosen?.topic} />`}
      </div>
    </div>`;
}
