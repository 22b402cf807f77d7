import { Field, Form } from "../lib/form.js";
import { signIn } from "../lib/session.js";
import { Problem, html, tell } from "../lib/ui.js";
import { useEffect, useState } from "../vendor/hooks.js";

/** @param {{ link?: string, isSignedIn: boolean, done: () => Promise<void> }} props */
export function SignIn({ link, isSignedIn, done }) {
  const [error, setError] = useState(/** @type {Error | undefined} */ (undefined));
  const enter = (/** @type {object} */ proof) => signIn(proof).then(done);
  useEffect(
    () =>
      void (
        link &&
        enter({ link })
          .catch((error) => void (isSignedIn ? tell : setError)(error))
          .then(() => location.replace("#"))
      ),
    [link],
  );
  if (link) return null;
  return html`<main class="sign-in"><div class="card">
    <h1><img src="console/icon.svg" alt="" />messagingd</h1>
    <${Problem} error=${error} />
    <${Form} submit="Sign in" keep run=${enter}>
      <${Field} label="User" name="user" autocomplete="username" required autofocus />
      <${Field} label="Password" name="password" type="password" autocomplete="current-password" required />
    <//>
    <p class="hint">No password yet? On the server, this prints a link that signs you in:</p>
    <pre>messagingd console</pre>
  </div></main>`;
}
