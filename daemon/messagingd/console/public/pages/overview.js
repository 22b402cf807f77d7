import { Chart } from "../lib/chart.js";
import { useGet } from "../lib/data.js";
import { bytes, count, duration, short, time } from "../lib/format.js";
import { Card, Figures, Heading, Problem, Table, html, tag } from "../lib/ui.js";
import { useMemo } from "../vendor/hooks.js";

const [INTERVAL_SECONDS, KEPT_SECONDS] = [2, 600];

/** It outlasts a visit to another page. @type {{ time: number, status: Status }[]} */
let samples = [];

/** @typedef {(status: Status) => number | null | undefined} Measure */

/** @type {(module: string, name: string) => Measure} */
const of = (module, name) => (status) => status.modules[module]?.[name];

/** @type {{ title: string, isRate?: boolean, format?: typeof bytes, lines: Record<string, Measure> }[]} */
const CHARTS = [
  {
    title: "Messages a second",
    isRate: true,
    lines: {
      "MQTT in": of("mqtt", "messages_received"),
      "MQTT out": of("mqtt", "messages_sent"),
      Relay: of("relay", "events"),
    },
  },
  { title: "Connections", lines: { MQTT: of("mqtt", "clients"), Relay: of("relay", "clients") } },
  {
    title: "Backlog",
    lines: {
      Sessions: of("mqtt", "queued_messages"),
      Jobs: of("queue", "jobs"),
      Notifications: of("notify", "pending_deliveries"),
    },
  },
  { title: "Disk", format: bytes, lines: { Database: (status) => status.database_bytes } },
];

/** @param {(typeof CHARTS)[number]} chart */
function chartCard({ title, isRate, format = short, lines }) {
  const values = (/** @type {Measure} */ measure) =>
    samples.map(({ time, status }, index) => {
      const [value, before] = [measure(status), samples[index - 1]];
      if (!isRate || value == null) return value;
      return before && epochOf(before.status) === epochOf(status)
        ? (value - Number(measure(before.status))) / (time - before.time)
        : null;
    });
  const data = [samples.map((sample) => sample.time), ...Object.values(lines).map(values)];
  return html`<${Card} title=${title}><${Chart} labels=${Object.keys(lines)} data=${data} format=${format} /><//>`;
}

/** A warning has commands and keys between backticks. @param {string} text */
function warningItem(text) {
  return html`<li>${text.split("`").map((part, index) => (index % 2 ? html`<code>${part}</code>` : part))}</li>`;
}

/** @type {Record<string, (node: ClusterNode) => Child>} */
const NODE_COLUMNS = {
  Node: (node) => html`<code>${node.name}</code> ${node.leads && tag("leads")}`,
  State: (node) => (node.in_reach ? tag("in reach", "good") : tag("out of reach", "bad")),
  Version: (node) => node.version,
  Joined: (node) => time(node.joined_at),
  "Other settings": (node) => node.differences.join(", ") || "–",
};

/** Each node counts from its own start, and any of them may answer. @param {Status} status */
const epochOf = (status) => status.nodes?.map((node) => node.joined_at).join() ?? status.started_at;

export function Overview() {
  /** @type {import("../lib/data.js").Loaded<Status>} */
  const { value: status, error } = useGet("status", INTERVAL_SECONDS);
  const charts = useMemo(() => {
    const now = Date.now() / 1000;
    if (status) samples = [...samples.filter((sample) => sample.time > now - KEPT_SECONDS), { time: now, status }];
    return CHARTS.filter((chart) => !status?.nodes || chart.title !== "Disk").map(chartCard);
  }, [status]);
  const figures = status && {
    "MQTT clients": count(status.modules.mqtt?.clients),
    "Stored sessions": count(status.modules.mqtt?.stored_sessions),
    Retained: count(status.retained_messages),
    Jobs: count(status.modules.queue?.jobs),
    Users: count(status.users),
    ...(status.nodes ? { Nodes: count(status.nodes.length) } : { "Free disk": bytes(status.free_bytes) }),
  };
  return html`
    <${Heading} title="Overview">${status && html`<span class="hint">Version ${status.version}, up ${duration(Math.max(0, Date.now() - Date.parse(status.started_at)) / 1000)}</span>`}<//>
    <${Problem} error=${error ?? (status?.problem && new Error(status.problem))} />
    ${
      status &&
      html`
      ${status.warnings.length > 0 && html`<ul class="banner">${status.warnings.map(warningItem)}</ul>`}
      <${Figures} figures=${figures} />
      <div class="halves">${charts}</div>
      ${status.nodes && html`<${Card} title="Nodes"><${Table} list=${{ value: status.nodes }} columns=${NODE_COLUMNS} /><//>`}
      <${Card} title="Listeners"><dl class="pairs">
        ${Object.entries(status.listeners).map(([name, addresses]) => html`<dt>${name}</dt><dd><code>${addresses.join(", ")}</code></dd>`)}
      </dl><//>`
    }`;
}
