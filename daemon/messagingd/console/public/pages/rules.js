import { call, route, withQuery } from "../lib/api.js";
import { useList } from "../lib/data.js";
import { Field, Form } from "../lib/form.js";
import { count, time } from "../lib/format.js";
import { Action, Card, Empty, Heading, Opener, Table, html, tag } from "../lib/ui.js";
import { useState } from "../vendor/hooks.js";

const EXAMPLE = `[notify.rules.leak]\non = "home/{device}"\nwhen = "payload.water_leak"\nto = ["user:admin"]\nactive = ["inbox"]`;
/** @type {Record<string, string>} */
const STATES = { pending: "", held: "", sent: "good", failed: "bad", skipped: "" };

/** @type {Record<string, (delivery: Delivery) => Child>} */
const ADDRESSEE = { Notifier: (it) => it.notifier, User: (it) => it.user ?? "–" };

/** @param {{ rule: Rule }} props */
function TryIt({ rule }) {
  const [trial, setTrial] = useState(/** @type {Trial | null} */ (null));
  const run = (/** @type {Record<string, string>} */ it) =>
    call("POST", route`notify/rules/${rule.name}/test`, { topic: it.topic || undefined, payload: it.payload }).then(
      setTrial,
    );
  /** @type {typeof ADDRESSEE} */
  const columns = { ...ADDRESSEE, Outcome: (it) => [it.outcome, it.reason].filter(Boolean).join(": ") };
  return html`
    <p class="hint">This shows what an event would do, and sends nothing.</p>
    <${Form} submit="Try" keep run=${run}>
      <${Field} label="Topic" name="topic" placeholder=${rule.on} /><${Field} label="Payload" name="payload" rows=${3} value="{}" />
    <//>
    <div role="status">${
      trial &&
      (trial.accepted
        ? html`<div class="banner good"><strong>${trial.title}</strong><p class="text">${trial.body}</p>${trial.timing}</div>
          ${trial.faults?.map((fault) => html`<p class="banner">${fault}</p>`)}
          <${Table} list=${{ value: trial.deliveries }} columns=${columns} empty=${html`<p class="hint">It would reach nobody.</p>`} />`
        : html`<p class="banner">Not accepted: ${trial.reason}</p>`)
    }</div>`;
}

/** @type {Record<string, (rule: Rule) => Child>} */
const RULE = {
  Name: (it) => html`<strong>${it.name}</strong>`,
  On: (it) => html`<code>${it.on}</code>${it.when && html`<p class="hint">when ${it.when}</p>`}`,
  To: (it) => it.to.join(", ") || "–",
  Active: (it) => it.active.map((name) => tag(name)),
  Accepted: (it) => count(it.accepted),
  Declined: (it) => count(it.declined),
  Faults: (it) => (it.faults ? html`${tag(count(it.faults), "bad")}<p class="hint">${it.last_fault?.cause}</p>` : "0"),
  "": (it) =>
    html`<${Opener} kind="quiet" label="Try it" title="Try ${it.name}">${() => html`<${TryIt} rule=${it} />`}<//>`,
};

function DeliveryLog() {
  const [state, setState] = useState("");
  /** @type {import("../lib/data.js").Paged<Delivery>} */
  const list = useList(withQuery("notify/deliveries", { state: state || null, limit: 30 }), 3);
  const retry = (/** @type {number[] | undefined} */ ids) =>
    call("POST", "notify/deliveries/retry", { ids }).then(list.reload);
  /** @type {typeof ADDRESSEE} */
  const columns = {
    Time: (it) => time(it.time),
    Rule: (it) => it.rule,
    Title: (it) => it.title,
    ...ADDRESSEE,
    State: (it) => html`${tag(it.state, STATES[it.state])}${it.reason && html`<p class="hint">${it.reason}</p>`}`,
    Attempts: (it) => it.attempts,
    "": (it) => it.state === "failed" && html`<${Action} kind="quiet" run=${() => retry([it.id])}>Retry<//>`,
  };
  const actions = html`
    ${list.value?.some((it) => it.state === "failed") && html`<${Action} run=${() => retry(undefined)}>Retry all failed<//>`}
    <select aria-label="State" onChange=${(/** @type {{ currentTarget: HTMLSelectElement }} */ event) => setState(event.currentTarget.value)}>
      <option value="">any state</option>${Object.keys(STATES).map((name) => html`<option>${name}</option>`)}
    </select>`;
  const empty = html`<${Empty} command="messagingd notify explain USER">There is none. What goes straight into an inbox is not listed.<//>`;
  return html`<${Card} title="Deliveries" actions=${actions}><${Table} list=${list} columns=${columns} identify=${(/** @type {Delivery} */ it) => it.id} empty=${empty} /><//>`;
}

export function Rules() {
  const empty = html`<${Empty} command=${EXAMPLE}>There is no rule yet. Add one to the configuration, and reload.<//>`;
  return html`
    <${Heading} title="Rules" />
    <${Card}><${Table} list=${useList("notify/rules", 3)} columns=${RULE} identify=${(/** @type {Rule} */ it) => it.name} empty=${empty} /><//>
    <${DeliveryLog} />`;
}
