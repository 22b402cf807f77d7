// Numbers, times and users' text, as they are shown.

import { html } from "./ui.js";

const [WHOLE, SHORT] = [
  new Intl.NumberFormat(),
  new Intl.NumberFormat(undefined, { notation: "compact", maximumFractionDigits: 1 }),
];
const [CLOCK, DATE] = [
  new Intl.DateTimeFormat(undefined, { timeStyle: "short" }),
  new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" }),
];
const LINK = /(https?:\/\/[^\s<>"]*[^\s<>".,;:!?')\]])/i;

/** @param {number | null | undefined} value */
export const count = (value) => (value == null ? "–" : WHOLE.format(value));

/** @param {number} value @param {string} noun */
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

/** @param {number | null | undefined} value */
export const short = (value) => (value == null ? "–" : SHORT.format(value));

/** @param {number | null | undefined} value */
export function bytes(value) {
  if (value == null) return "–";
  const power = Math.min(4, Math.floor(Math.log2(Math.max(value, 1)) / 10));
  return `${Number((value / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number | null} seconds */
export function duration(seconds) {
  if (seconds == null) return "–";
  const [size, unit] = /** @type {const} */ ([
    [86400, "d"],
    [3600, "h"],
    [60, "min"],
  ]).find(([size]) => seconds >= size) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit}`;
}

/** The date is left out for today. @param {string | number | null | undefined} value */
export function time(value) {
  if (value == null) return "–";
  const date = new Date(value);
  const format = date.toDateString() === new Date().toDateString() ? CLOCK : DATE;
  return html`<time datetime=${date.toISOString()} title=${date.toISOString()}>${format.format(date)}</time>`;
}

/** A link if it is a web address, and otherwise text. @param {string} url */
export function link(url) {
  return /^https?:\/\//i.test(url) ? html`<a href=${url} target="_blank" rel="noopener noreferrer">${url}</a>` : url;
}

/** @param {string} text */
export const withLinks = (text) => text.split(LINK).map((part, index) => (index % 2 ? link(part) : part));

/** @param {Job} job */
export function bodyOf({ body, body_base64 }) {
  return body_base64 ? `Base64: ${body_base64}` : typeof body === "string" ? body : JSON.stringify(body);
}

/** @param {string} text @param {number} most */
export const cut = (text, most) => (text.length > most ? `${text.slice(0, most)}…` : text);

/** Each stands apart, so that a mark of direction in one cannot turn the others around. @param {string[]} people */
export const nameList = (people) => people.map((name, index) => html`${index > 0 && ", "}<bdi>${name}</bdi>`);

/** The names in a text, one on each line, since a name may have a comma. @param {string} text */
export const names = (text) =>
  text
    .split("\n")
    .map((name) => name.trim())
    .filter(Boolean);
