import { call } from "../lib/api.js";
import { Field, Form, Problem, html } from "../lib/ui.js";
import { useEffect, useState } from "../vendor/hooks.js";

/** @param {{ link?: string, done: () => Promise<void> }} props */
export function SignIn({ link, done }) {
  const [error, setError] = useState(/** @type {Error | undefined} */ (undefined));
  const signIn = (/** @type {object} */ proof) => call("POST", "session", proof).then(done);
  useEffect(
    () =>
      void (
        link &&
        signIn({ link })
          .catch(setError)
          .then(() => location.replace("#"))
      ),
    [link],
  );
  if (link) return null;
  return html`<main class="sign-in"><div class="card">
    <h1><img src="console/icon.svg" alt="" />messagingd</h1>
    <${Problem} error=${error} />
    <${Form} submit="Sign in" keep run=${signIn}>
      <${Field} label="User" name="user" autocomplete="username" required autofocus />
      <${Field} label="Password" name="password" type="password" autocomplete="current-password" required />
    <//>
    <p class="hint">No password yet? On the server, this prints a link that signs you in:</p>
    <pre>messagingd console</pre>
  </div></main>`;
}
