import { call, route, withQuery } from "../lib/api.js";
import { useAsync, useGet, useList } from "../lib/data.js";
import { Check, Field, Form } from "../lib/form.js";
import { addThisDevice, devices, hasThisDevice, isPushSupported, removeThisDevice } from "../lib/push.js";
import { Action, Card, Empty, Heading, Table, html, tell } from "../lib/ui.js";

const RULE_EXAMPLE = `[notify.rules.door]\non = "home/door"\nto = ["subscribers"]\nactive = ["inbox"]`;

/** @param {string} rule @param {string | null} [key] */
const subscription = (rule, key) => withQuery(route`notify/subscriptions/${rule}`, { key });

/** @param {{ me: Me, notifiers: Notifier[] }} props */
function Grid({ me, notifiers }) {
  /** @type {[import("../lib/data.js").Paged<RuleSettings>, import("../lib/data.js").Paged<RuleSubscription>]} */
  const [rules, subscriptions] = [useList("notify/settings"), useList("notify/subscriptions?limit=1000")];
  const reload = () => Promise.all([rules.reload(), subscriptions.reload()]);
  /** @type {(change: (isOn: boolean) => Promise<unknown>) => (event: { currentTarget: HTMLInputElement }) => void} */
  const toggle = (change) => (event) => change(event.currentTarget.checked).catch(tell).then(reload);

  /** @type {(notifier: Notifier) => [string, (rule: RuleSettings) => Child]} */
  const column = ({ name }) => [
    // The space keeps it apart from the other columns, whatever its name.
    ` ${name}`,
    ({
      rule,
      notifiers,
      disabled,
    }) => html`<input type="checkbox" role="switch" aria-label="${rule} by ${name}" checked=${notifiers[name]}
      disabled=${disabled.includes(name)} onChange=${toggle((isOn) => call("PATCH", route`notify/settings/${rule}`, { [name]: isOn }))} />`,
  ];
  /** @param {RuleSettings} settings */
  function subscribed({ rule, subscribable, has_keys }) {
    const own = subscriptions.value?.filter((it) => it.rule === rule) ?? [];
    const isWhole = own.some((it) => !it.key);
    return html`<div class="actions">
      ${
        subscribable || isWhole
          ? html`<${Check} label="All events" checked=${isWhole} onChange=${toggle((isOn) => call(isOn ? "PUT" : "DELETE", subscription(rule)))} />`
          : !own.length && html`<span class="hint">Set by the admin</span>`
      }
      ${own.map(({ key }) => key && html`<${Action} key=${key} kind="chip" label="Unsubscribe from ${key}" run=${() => call("DELETE", subscription(rule, key)).then(reload)}>${key} ✕<//>`)}
      ${
        subscribable &&
        has_keys &&
        html`<${Form} kind="inline small" submit="Add" run=${(/** @type {{ key: string }} */ { key }) => call("PUT", subscription(rule, key)).then(reload)}>
        <input name="key" aria-label="A key of ${rule}" placeholder="or one key" required />
      <//>`
      }
    </div>`;
  }
  const columns = {
    Rule: (/** @type {RuleSettings} */ it) => html`<strong>${it.description ?? it.rule}</strong>`,
    ...Object.fromEntries(notifiers.map(column)),
    Subscription: subscribed,
  };
  const empty = html`<${Empty} command=${me.isAdmin && RULE_EXAMPLE}>No rule concerns you yet. Rules are in the daemon's configuration.<//>`;
  return html`<${Card} title="What reaches you, and how"><${Table} list=${rules} columns=${columns} empty=${empty} /><//>`;
}

/** @param {{ notifier: Notifier, reload: () => Promise<void> }} props */
function Push({ notifier, reload }) {
  const { value: isOn } = useAsync(notifier.address ?? "", () => hasThisDevice(notifier));
  const others = devices(notifier).length - Number(isOn ?? 0);
  const hint = isPushSupported
    ? `Shows notifications even while this page is closed, for the rules that have “${notifier.name}” on.`
    : "This needs HTTPS. On an iPhone, first add this page to the home screen.";
  return html`<${Card} title="Push to this device" hint=${hint}><div class="actions">
    ${isPushSupported && html`<${Action} kind=${isOn ? "" : "primary"} run=${() => (isOn ? removeThisDevice() : addThisDevice(notifier)).then(reload)}>Switch push ${isOn ? "off" : "on"}<//>`}
    ${others > 0 && html`<${Action} run=${() => call("DELETE", route`notify/notifiers/${notifier.name}/address`).then(reload)}>Forget all devices (${devices(notifier).length})<//>`}
  </div><//>`;
}

/** @param {{ notifier: Notifier, reload: () => Promise<void> }} props */
function Address({ notifier, reload }) {
  const path = route`notify/notifiers/${notifier.name}/address`;
  const save = (/** @type {{ address: string }} */ fields) =>
    (fields.address ? call("PUT", path, fields) : call("DELETE", path)).then(reload).then(() => tell("Saved."));
  return html`<${Card} title="Your address for ${notifier.name}">
    <${Form} kind="inline" submit="Save" keep run=${save}><${Field} label="Address" name="address" value=${notifier.address} /><//>
  <//>`;
}

function Quiet() {
  /** @type {import("../lib/data.js").Loaded<QuietHours | null>} */
  const { value: hours, reload } = useGet("notify/quiet-hours");
  if (hours === undefined) return null;
  const change = (/** @type {QuietHours | undefined} */ body) =>
    call(body ? "PUT" : "DELETE", "notify/quiet-hours", body).then(reload);
  const state = hours ? `On from ${hours.from} to ${hours.to}.` : "Off.";
  return html`<${Card} title="Quiet hours" hint="${state} They hold back all but urgent notifications until they end."
    actions=${hours && html`<${Action} run=${() => change(undefined)}>Switch off<//>`}>
    <${Form} kind="inline" submit="Set" keep run=${change}>
      <${Field} label="From" name="from" type="time" value=${hours?.from.padStart(5, "0") ?? "22:00"} required />
      <${Field} label="To" name="to" type="time" value=${hours?.to.padStart(5, "0") ?? "07:00"} required />
      <${Field} label="Time zone" name="time_zone" list="zones" value=${hours?.time_zone ?? Intl.DateTimeFormat().resolvedOptions().timeZone} required />
    <//>
    <datalist id="zones">${Intl.supportedValuesOf("timeZone").map((zone) => html`<option value=${zone} />`)}</datalist>
  <//>`;
}

/** @param {PageProps} props */
export function Settings({ me }) {
  /** @type {import("../lib/data.js").Paged<Notifier>} */
  const { value: notifiers = [], reload } = useList("notify/notifiers");
  const push = notifiers.find((it) => it.public_key);
  return html`
    <${Heading} title="Notifications" />
    ${notifiers.some((it) => it.type === "email" && it.addressee === "person") && !me.email && html`<p class="banner">For mail, give your address under <a href="#/account">Account</a>.</p>`}
    <${Grid} me=${me} notifiers=${notifiers} />
    ${push && html`<${Push} notifier=${push} reload=${reload} />`}
    ${notifiers.map((it) => it.addressee === "own_address" && !it.public_key && html`<${Address} key=${it.name} notifier=${it} reload=${reload} />`)}
    <${Quiet} />
    ${
      !push &&
      me.isAdmin &&
      html`<${Card} title="Push to phones and browsers" hint="Add this to the configuration and reload. Each user can then switch it on here.">
      <pre>${'[notify.notifiers.push]\ntype = "webpush"'}</pre>
    <//>`
    }`;
}
