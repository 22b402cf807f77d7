import { call, route } from "../lib/api.js";
import { useList } from "../lib/data.js";
import { Check, Field, Form } from "../lib/form.js";
import { Action, Card, Fresh, Heading, Opener, Table, html, tag } from "../lib/ui.js";
import { useState } from "../vendor/hooks.js";
import { Tokens } from "./tokens.js";

const LOOPBACK = /^(localhost|127\.[\d.]+|0\.0\.0\.0|\[::1?\])$/;

/**
 * Without `public_url` the daemon names its listener, which may be out of reach where this page's address is not.
 * @param {{ link: string, url: string | null }} answer
 */
const addressOf = ({ link, url }) =>
  url && !LOOPBACK.test(new URL(url).hostname) ? url : new URL(`#link=${link}`, location.href).href;

/** @param {{ user?: User, roles: string[], done: () => void }} props */
function UserForm({ user, roles, done }) {
  const [link, setLink] = useState("");
  /** @param {Record<string, string>} fields @param {Submission} submission */
  async function save({ name, password, email, display_name }, { data, onlyChanged }) {
    const all = {
      password: password || undefined,
      email: email || null,
      display_name: display_name || null,
      roles: data.getAll("roles"),
    };
    const fields = user ? onlyChanged(all) : all;
    await call("PUT", route`users/${user?.name ?? name}`, fields, { [user ? "If-Match" : "If-None-Match"]: "*" });
    done();
  }
  const makeLink = async () => setLink(addressOf(await call("POST", "session/links", { user: user?.name })));
  return html`
    <${Form} submit=${user ? "Save" : "Add"} keep run=${save}>
      ${!user && html`<${Field} label="Name" name="name" required />`}
      <${Field} label="Display name" name="display_name" value=${user?.display_name} />
      <${Field} label="Email address" name="email" type="email" value=${user?.email} />
      <${Field} label=${user ? "New password" : "Password"} name="password" type="password" autocomplete="new-password" placeholder="optional" />
      <fieldset><legend>Roles</legend>
        ${[...new Set([...roles, ...(user?.roles ?? [])])].map((role) => html`<${Check} label=${role} name="roles" value=${role} defaultChecked=${user?.roles.includes(role)} />`)}
      </fieldset>
      ${user && html`<${Action} run=${makeLink}>Make a sign-in link<//>`}
    <//>
    ${link && html`<div class="banner good" role="status">It works once, within an hour.<pre class="secret" tabindex="0">${link}</pre></div>`}`;
}

/** @param {Role} role @param {...string} keys */
const grants = (role, ...keys) =>
  keys.flatMap((key) =>
    role[key].map((grant) => html`<code class="grant">${grant}${key.includes("_") && ` (${key.slice(5)})`}</code>`),
  );

/** @type {Record<string, (role: Role) => Child>} */
const ROLE = {
  Name: (it) => html`<strong>${it.name}</strong>`,
  ...Object.fromEntries(
    ["Publish", "Subscribe", "Manage"].map((label) => [
      label,
      (/** @type {Role} */ it) => (it.name === "admin" ? "everything" : grants(it, label.toLowerCase())),
    ]),
  ),
  Deny: (it) => grants(it, "deny", "deny_publish", "deny_subscribe"),
};

export function Users() {
  const [start, setStart] = useState("");
  /** @type {[import("../lib/data.js").Paged<User>, import("../lib/data.js").Paged<Role>]} */
  const [users, roles] = [useList(`users?limit=50&prefix=${encodeURIComponent(start)}`), useList("roles")];
  const roleNames = roles.value?.map((role) => role.name).filter((name) => name !== "anonymous") ?? [];
  /** @type {(close: () => void, user?: User) => Child} */
  const form = (close, user) =>
    html`<${UserForm} user=${user} roles=${roleNames} done=${() => users.reload().then(close)} />`;
  /** @type {(name: string) => (close: () => void) => Child} */
  const editor = (name) => (close) =>
    html`<${Fresh} path=${route`users/${name}`}>${(/** @type {User} */ user) => form(close, user)}<//>`;
  /** @type {Record<string, (user: User) => Child>} */
  const columns = {
    Name: (it) =>
      html`<strong><bdi>${it.name}</bdi></strong>${it.display_name && html`<p class="hint">${it.display_name}</p>`}`,
    Roles: (it) => it.roles.map((role) => tag(role)),
    Email: (it) => it.email ?? "–",
    Password: (it) => (it.has_password ? "yes" : "no"),
    "": (it) => html`
      <${Opener} kind="quiet" label="Edit" title=${it.name}>${editor(it.name)}<//>
      <${Opener} kind="quiet" label="Tokens" title="Tokens of ${it.name}">${() => html`<${Tokens} user=${it.name} />`}<//>
      <${Action} kind="quiet danger" ask="Remove ${it.name} and erase all their data?" run=${() => call("DELETE", route`users/${it.name}`).then(users.reload)}>Remove<//>`,
  };
  return html`
    <${Heading} title="Users">
      <input type="search" aria-label="Name starts with" placeholder="Name starts with" onInput=${(/** @type {{ currentTarget: HTMLInputElement }} */ event) => setStart(event.currentTarget.value)} />
      <${Opener} kind="primary" label="New user">${form}<//>
    <//>
    <${Card}><${Table} list=${users} columns=${columns} identify=${(/** @type {User} */ it) => it.id} empty=${html`<p class="hint">No name starts like that.</p>`} /><//>
    <${Card} title="Roles" hint="They are set in the configuration, and hold in every protocol."><${Table} list=${roles} columns=${ROLE} /><//>`;
}
