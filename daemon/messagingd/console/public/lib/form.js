// Forms and their inputs.

import { useRef, useState } from "../vendor/hooks.js";
import { Problem, html } from "./ui.js";

/** @param {HTMLFormElement} form @param {Set<string>} names */
const inputsOf = (form, names) =>
  /** @type {HTMLInputElement[]} */ ([...form.elements]).filter((it) => names.has(it.name));

/** @param {HTMLInputElement} input */
const isChanged = (input) =>
  input.type === "checkbox" ? input.checked !== input.defaultChecked : input.value !== input.defaultValue;

/** @param {HTMLFormElement} form @param {Set<string>} spared */
function resetExcept(form, spared) {
  const kept = inputsOf(form, spared).map((input) => ({ input, value: input.value, checked: input.checked }));
  form.reset();
  kept.forEach(({ input, ...state }) => Object.assign(input, state));
}

/**
 * What was typed stays if `run` fails, and the cause is shown. What is typed while it runs stays too.
 * @param {{ run: (fields: Record<string, string>, more: Submission) => unknown, submit: string, keep?: boolean, kind?: string, children: Child }} props
 */
export function Form({ run, submit, keep, kind, children }) {
  const [state, setState] = useState(/** @type {"busy" | Error | null} */ (null));
  /** The names of the inputs that were typed in since the last submission. */
  const touched = useRef(/** @type {Set<string>} */ (new Set()));
  /** @param {SubmitEvent & { currentTarget: HTMLFormElement }} event */
  async function send(event) {
    event.preventDefault();
    if (state === "busy") return;
    const [form, data, sent] = [event.currentTarget, new FormData(event.currentTarget), touched.current];
    const changed = new Set(
      inputsOf(form, sent)
        .filter(isChanged)
        .map((input) => input.name),
    );
    /** @type {Submission["onlyChanged"]} */
    const onlyChanged = (values) => Object.fromEntries(Object.entries(values).filter(([name]) => changed.has(name)));
    touched.current = new Set();
    setState("busy");
    try {
      await run(/** @type {Record<string, string>} */ (Object.fromEntries(data)), { data, onlyChanged });
      if (!keep) resetExcept(form, touched.current);
      setState(null);
    } catch (error) {
      sent.forEach((name) => touched.current.add(name));
      setState(/** @type {Error} */ (error));
    }
  }
  const touch = (/** @type {{ target: HTMLInputElement }} */ event) => touched.current.add(event.target.name);
  return html`<form class=${kind} onSubmit=${send} onInput=${touch}>
    ${children}
    <button class="primary" aria-busy=${state === "busy"}>${submit}</button>
    <${Problem} error=${state instanceof Error && state} />
  </form>`;
}

/** @param {{ label: string, value?: string | null, rows?: number }} props The others are the input's attributes. */
export function Field({ label, value, ...attributes }) {
  const tag = attributes.rows ? "textarea" : "input";
  return html`<label class="field">
    <span>${label}</span>
    <${tag} autocomplete="off" autocapitalize="off" defaultValue=${value ?? ""} ...${attributes} />
  </label>`;
}

/** @param {{ label: Child }} props The others are the input's attributes. */
export function Check({ label, ...attributes }) {
  return html`<label class="check"><input type="checkbox" ...${attributes} />${label}</label>`;
}
