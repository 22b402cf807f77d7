import { call, route } from "../lib/api.js";
import { Field, Form } from "../lib/form.js";
import { Card, Heading, html, tag, tell } from "../lib/ui.js";
import { Tokens } from "./tokens.js";

/** @param {PageProps} props */
export function Account({ me }) {
  /** @param {object} fields @param {string} outcome */
  async function change(fields, outcome) {
    await call("PUT", route`users/${me.name}`, fields);
    dispatchEvent(new Event("account"));
    tell(outcome);
  }
  /** @type {(fields: Record<string, string>, submission: Submission) => unknown} */
  const saveProfile = (it, { onlyChanged }) =>
    change(onlyChanged({ display_name: it.display_name || null, email: it.email || null }), "Saved.");
  /** @param {Record<string, string>} fields */
  function savePassword({ password, again }) {
    if (password !== again) throw new Error("The two passwords differ.");
    return change({ password }, "The password is changed, and your other browsers are signed out.");
  }
  return html`
    <${Heading} title=${html`<bdi>${me.name}</bdi>`}>${me.roles.map((role) => tag(role))}<//>
    <div class="halves">
      <${Card} title="Profile"><${Form} submit="Save" keep run=${saveProfile}>
        <${Field} label="Display name" name="display_name" value=${me.display_name} />
        <${Field} label="Email address" name="email" type="email" value=${me.email} />
      <//><//>
      <${Card} title="Password"><${Form} submit=${me.has_password ? "Change the password" : "Set a password"} run=${savePassword}>
        <${Field} label="New password" name="password" type="password" autocomplete="new-password" required />
        <${Field} label="Again" name="again" type="password" autocomplete="new-password" required />
      <//><//>
    </div>
    <${Card} title="Tokens and browsers" hint="A token is the login for a device or a script, in any protocol."><${Tokens} user=${me.name} /><//>`;
}
