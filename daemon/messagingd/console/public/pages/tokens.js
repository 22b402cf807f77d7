import { call, route } from "../lib/api.js";
import { useList } from "../lib/data.js";
import { Field, Form } from "../lib/form.js";
import { time } from "../lib/format.js";
import { Action, Table, html } from "../lib/ui.js";
import { useState } from "../vendor/hooks.js";

/** @param {{ user: string }} props */
export function Tokens({ user }) {
  const path = route`users/${user}/tokens`;
  const [list, [secret, setSecret]] = [useList(path), useState("")];
  /** @param {{ label: string }} fields */
  async function create({ label }) {
    setSecret((await call("POST", path, { label: label || null })).token);
    await list.reload();
  }
  /** @type {Record<string, (token: Token) => Child>} */
  const columns = {
    Label: (token) => (token.is_current ? "this browser" : (token.label ?? "–")),
    Created: (token) => time(token.created_at),
    Expires: (token) => (token.expires_at ? time(token.expires_at) : "never"),
    "": (token) =>
      html`<${Action} kind="quiet danger" ask="Revoke it, and disconnect what uses it?" run=${() => call("DELETE", `tokens/${token.id}`).then(list.reload)}>Revoke<//>`,
  };
  return html`
    <${Table} list=${list} columns=${columns} identify=${(/** @type {Token} */ token) => token.id} empty=${html`<p class="hint">There are none.</p>`} />
    ${secret && html`<div class="banner good" role="status">Copy it now; it is not shown again.<pre class="secret" tabindex="0">${secret}</pre></div>`}
    <${Form} kind="inline" submit="Create a token" run=${create}><${Field} label="Label" name="label" placeholder="what it is for" /><//>`;
}
