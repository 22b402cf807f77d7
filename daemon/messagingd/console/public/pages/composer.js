import { call } from "../lib/api.js";
import { html, tell } from "../lib/ui.js";
import { useLayoutEffect, useRef } from "../vendor/hooks.js";

const TYPING_INTERVAL_MS = 2500;

/** @param {{ talk: import("../lib/conversation.js").Conversation, draft: import("../lib/draft.js").Draft }} props */
export function Composer({ talk, draft }) {
  const [box, toldAt] = [useRef(/** @type {HTMLTextAreaElement | null} */ (null)), useRef(0)];
  useLayoutEffect(() => {
    draft.changed = () => void (box.current && (box.current.value = draft.text));
    draft.changed();
    // On a touch screen, the keyboard would cover the messages.
    if (!matchMedia("(pointer: coarse)").matches) box.current?.focus();
  }, []);
  /** @param {SubmitEvent} event */
  function send(event) {
    event.preventDefault();
    if (!draft.text.trim()) return;
    [toldAt.current, talk.isFollowing] = [0, true];
    draft
      .send((text) => call("POST", `${talk.path}/messages`, { text }))
      .then(
        () => void (box.current && talk.hasNewer && talk.open()),
        (error) => tell(new Error(`Not sent to ${talk.name}: ${error.message}`)),
      );
  }
  /** @param {KeyboardEvent & { currentTarget: HTMLTextAreaElement }} event */
  function press(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    event.currentTarget.form?.requestSubmit();
  }
  function type() {
    draft.text = box.current?.value ?? "";
    if (Date.now() - toldAt.current < TYPING_INTERVAL_MS) return;
    toldAt.current = Date.now();
    call("POST", talk.sessionRoute("typing")).catch(() => {});
  }
  // Or a phone would put its keyboard away after each message.
  const keepFocus = (/** @type {Event} */ event) => event.preventDefault();
  return html`<form class="composer" onSubmit=${send}>
    <textarea ref=${box} rows="1" dir="auto" aria-label="Message" placeholder="Write a message" onKeyDown=${press} onInput=${type}></textarea>
    <button class="primary" onMouseDown=${keepFocus}>Send</button>
  </form>`;
}
