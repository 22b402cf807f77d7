// The parts that pages are made of.

import { useEffect, useLayoutEffect, useRef, useState } from "../vendor/hooks.js";
import htm from "../vendor/htm.js";
import { h } from "../vendor/preact.js";
import { useGet } from "./data.js";

/** @type {(parts: TemplateStringsArray, ...values: unknown[]) => Child} */
export const html = htm.bind(h);

const TOAST_MS = 6000;

/** Tells the outcome of an action. @param {string | Error} what */
export const tell = (what) => dispatchEvent(new CustomEvent("toast", { detail: what }));

export function Toast() {
  const [shown, show] = useState(/** @type {{ what: string | Error } | null} */ (null));
  useEvent("toast", (event) => show({ what: /** @type {CustomEvent} */ (event).detail }));
  useEffect(() => {
    const timer = setTimeout(show, TOAST_MS, null);
    return () => clearTimeout(timer);
  }, [shown]);
  const what = shown?.what;
  return html`<div role="status">
    ${what && html`<p class="toast ${what instanceof Error ? "bad" : ""}">${what instanceof Error ? what.message : what}</p>`}
  </div>`;
}

/** @param {string} name @param {(event: Event) => void} listener */
export function useEvent(name, listener) {
  useLayoutEffect(() => {
    addEventListener(name, listener);
    return () => removeEventListener(name, listener);
  });
}

/**
 * A button that runs one action at a time, and tells if it fails.
 * @param {{ run: () => unknown, ask?: string, kind?: string, label?: string, children: Child }} props
 */
export function Action({ run, ask, kind, label, children }) {
  const [isBusy, setBusy] = useState(false);
  async function click() {
    if (isBusy || (ask && !confirm(ask))) return;
    setBusy(true);
    await Promise.resolve().then(run).catch(tell);
    setBusy(false);
  }
  return html`<button type="button" class=${kind} aria-label=${label} aria-busy=${isBusy} onClick=${click}>${children}</button>`;
}

/** @param {{ error?: Error | false }} props */
export function Problem({ error }) {
  return error && html`<p class="banner bad" role="alert">${error.message}</p>`;
}

/** @param {{ title: Child, children?: Child }} props The children are its actions. */
export function Heading({ title, children }) {
  return html`<header class="heading"><h1>${title}</h1><div class="actions">${children}</div></header>`;
}

/** @param {{ title?: string, hint?: string, actions?: Child, children: Child }} props */
export function Card({ title, hint, actions, children }) {
  return html`<section class="card" aria-label=${title}>
    ${title && html`<header><h2>${title}</h2><div class="actions">${actions}</div></header>`}
    ${hint && html`<p class="hint">${hint}</p>`}
    ${children}
  </section>`;
}

/** @param {{ command?: string | false, children: Child }} props */
export function Empty({ command, children }) {
  return html`<div class="empty"><p>${children}</p>${command && html`<pre tabindex="0">${command}</pre>`}</div>`;
}

/** @param {{ figures: Record<string, Child> }} props */
export function Figures({ figures }) {
  return html`<dl class="figures">
    ${Object.entries(figures).map(([label, value]) => html`<div><dt>${label}</dt><dd>${value}</dd></div>`)}
  </dl>`;
}

/**
 * Shows a list once it has come, with its error and the way to its other pages.
 * @template T
 * @param {{ list: import("./data.js").Paged<T>, empty: Child, children: (items: T[]) => Child }} props
 */
export function Listed({ list, empty, children }) {
  const { value, error, older, newer } = list;
  return html`
    <${Problem} error=${error} />
    ${value ? (value.length ? children(value) : empty) : !error && html`<p class="hint">Loading…</p>`}
    ${
      (older || newer) &&
      html`<div class="actions pager">
      <button disabled=${!newer} onClick=${newer}>Previous</button><button disabled=${!older} onClick=${older}>Next</button>
    </div>`
    }`;
}

/**
 * @template T
 * @param {{ list: import("./data.js").Paged<T>, empty: Child, columns: Record<string, (item: T) => Child>, identify?: (item: T) => unknown }} props
 */
export function Table({ list, empty, columns, identify }) {
  const row = (/** @type {T} */ item) => html`<tr key=${identify?.(item)}>
    ${Object.entries(columns).map(([label, cell]) => html`<td data-label=${label}><div>${cell(item)}</div></td>`)}
  </tr>`;
  return html`<${Listed} list=${list} empty=${empty}>${(/** @type {T[]} */ items) => html`<table>
    <thead><tr>${Object.keys(columns).map((label) => html`<th scope="col">${label}</th>`)}</tr></thead>
    <tbody>${items.map(row)}</tbody>
  </table>`}<//>`;
}

const focusDialog = () => /** @type {HTMLElement | null} */ (document.querySelector("dialog[open] input"))?.focus();

/**
 * Loads what a dialog edits as it opens, since the page's own copy may be old.
 * @template T
 * @param {{ path: string, children: (value: T) => Child }} props
 */
export function Fresh({ path, children }) {
  /** @type {import("./data.js").Loaded<T>} */
  const { value, error } = useGet(path);
  useLayoutEffect(focusDialog, [value]);
  return value ? children(value) : error ? html`<${Problem} error=${error} />` : html`<p class="hint">Loading…</p>`;
}

/** @param {{ title: string, close: () => void, children: Child }} props */
export function Dialog({ title, close, children }) {
  const element = useRef(/** @type {HTMLDialogElement | null} */ (null));
  useLayoutEffect(() => {
    const dialog = element.current;
    dialog?.showModal();
    focusDialog();
    // Closing it gives the focus back to what opened it.
    return () => dialog?.close();
  }, []);
  return html`<dialog ref=${element} aria-label=${title} onCancel=${close}>
    <header><h2>${title}</h2><button class="quiet" aria-label="Close" onClick=${close}>✕</button></header>
    ${children}
  </dialog>`;
}

/**
 * A button that opens a dialog.
 * @param {{ label: string, title?: string, kind?: string, children: (close: () => void) => Child }} props
 */
export function Opener({ label, title, kind, children }) {
  const [isOpen, setOpen] = useState(false);
  const close = () => setOpen(false);
  return html`<button class=${kind} onClick=${() => setOpen(true)}>${label}</button>
    ${isOpen && html`<${Dialog} title=${title ?? label} close=${close}>${children(close)}<//>`}`;
}

/** @param {Child} text @param {string} [kind] */
export const tag = (text, kind = "") => html`<span class="tag ${kind}">${text}</span>`;

/** @param {number | undefined} number */
export const badge = (number) =>
  Boolean(number) && html`<span class="badge">${Number(number) > 999 ? "999+" : number}</span>`;
