import { call, withQuery } from "../lib/api.js";
import { useGet, useList } from "../lib/data.js";
import { Field, Form } from "../lib/form.js";
import { count, time } from "../lib/format.js";
import { Action, Card, Empty, Heading, Opener, Table, html, tag } from "../lib/ui.js";
import { useState } from "../vendor/hooks.js";

/** @typedef {Record<string, (peer: MqttPeer) => Child>} Columns */

const MAX_SHOWN = 1000;

/** A client id may be any text, so it goes in the query. @param {string} kind @param {MqttPeer} peer */
const pathOf = (kind, peer) => withQuery(`mqtt/${kind}/-`, { client_id: peer.client_id, user: peer.user ?? "" });

/** @param {{ path: string }} props */
function Subscriptions({ path }) {
  /** @type {import("../lib/data.js").Loaded<MqttPeer>} */
  const peer = useGet(path);
  /** @type {Record<string, (it: { filter: string, qos: number }) => Child>} */
  const columns = { Filter: (it) => html`<code>${it.filter}</code>`, QoS: (it) => it.qos };
  return html`<${Table} list=${{ ...peer, value: peer.value && (peer.value.subscriptions ?? []).slice(0, MAX_SHOWN) }} columns=${columns} empty=${html`<p class="hint">There are none.</p>`} />`;
}

/** @param {{ kind: string, user: string, title: string, columns: Columns, remove: string, ask: string, children: Child }} props */
function Peers({ kind, user, title, columns, remove, ask, children }) {
  const list = useList(withQuery(`mqtt/${kind}`, { user: user || null, limit: 50 }), 3);
  /** @type {Columns} */
  const all = {
    "Client id": (it) => html`<code>${it.client_id}</code>`,
    User: (it) => it.user ?? "–",
    ...columns,
    "": (it) => html`
      <${Opener} kind="quiet" label="Subscriptions">${() => html`<${Subscriptions} path=${pathOf(kind, it)} />`}<//>
      <${Action} kind="quiet danger" ask=${ask} run=${() => call("DELETE", pathOf(kind, it)).then(list.reload)}>${remove}<//>`,
  };
  return html`<${Card} title=${title}><${Table} list=${list} columns=${all} identify=${(/** @type {MqttPeer} */ it) => pathOf(kind, it)} empty=${children} /><//>`;
}

/** @type {Columns} */
const CONNECTED = {
  Address: (it) => (it.node ? `${it.address}, on ${it.node}` : it.address),
  Protocol: (it) => `${it.version}, ${it.transport}`,
  Since: (it) => time(it.connected_at),
  "In flight": (it) => count(it.in_flight),
  Dropped: (it) => count(it.dropped),
};
/** @type {Columns} */
const STORED = {
  State: (it) => (it.connected ? tag("online", "good") : tag("away")),
  Backlog: (it) => count(it.backlog),
  Expires: (it) => time(it.expires_at),
};

export function Clients() {
  const [user, setUser] = useState("");
  const command = `mosquitto_sub -u admin -P "$(messagingd token create admin)" -t '#'`;
  return html`
    <${Heading} title="MQTT clients">
      <${Form} kind="inline" submit="Show" keep run=${(/** @type {{ user: string }} */ it) => setUser(it.user)}><${Field} label="Only this user's" name="user" /><//>
    <//>
    <${Peers} kind="clients" user=${user} title="Connected" columns=${CONNECTED} remove="Disconnect" ask="Disconnect this client?">
      <${Empty} command=${command}>No client is connected.<//>
    <//>
    <${Peers} kind="sessions" user=${user} title="Stored sessions" columns=${STORED} remove="Delete" ask="Delete this session with its backlog?">
      <${Empty} command="${command} -c -i kitchen -q 1">There is no stored session.<//>
    <//>`;
}
