import { call } from "../lib/api.js";
import { useGet } from "../lib/data.js";
import { count, time } from "../lib/format.js";
import { Action, Empty, Figures, Heading, Problem, html, tag } from "../lib/ui.js";

const EXAMPLE = `[relay]\nsource.listen = "127.0.0.1:9090"\nclients.listen = "127.0.0.1:9099"`;

export function Relay() {
  /** @type {import("../lib/data.js").Loaded<RelayStatus>} */
  const { value: it, error, reload } = useGet("relay", 1);
  const steer = (/** @type {string} */ action) => () => call("POST", `relay/${action}`).then(reload);
  return html`
    <${Heading} title="Relay">
      ${it && (it.source ? tag(`source at ${it.source}`, "good") : tag("no source"))}
      ${it && !it.source && it.resend_from > 1 && html`<${Action} kind="danger" ask="Forget the graph and the position?" run=${steer("reset")}>Start over<//>`}
    <//>
    <${Problem} error=${error} />
    ${
      it &&
      html`
      ${
        it.missing != null &&
        html`<div class="banner actions">
        <span>Event ${count(it.missing)} has been missing since ${time(it.missing_since)}, with ${count(it.waiting_events)} behind it.</span>
        <${Action} ask="Give up on the missing events?" run=${steer("skip")}>Skip the gap<//>
      </div>`
      }
      ${it.last_problem && html`<p class="banner">The last stream ended badly: ${it.last_problem}</p>`}
      <h2>This stream</h2>
      <${Figures} figures=${{ "Next event": count(it.next_sequence), "Resend from": count(it.resend_from), "Behind a gap": count(it.waiting_events), Edges: count(it.edges), Clients: count(it.clients) }} />
      <h2>Since the start</h2>
      <${Figures} figures=${{ Events: count(it.events), Deliveries: count(it.deliveries), Repeated: count(it.repeated_events), Malformed: count(it.malformed_lines), Skipped: count(it.skipped_events) }} />
      ${!it.events && !it.source && html`<${Empty} command=${EXAMPLE}>No source has connected. The follower protocol needs its two listeners.<//>`}`
    }`;
}
