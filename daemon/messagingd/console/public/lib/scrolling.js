// The position in a room's list of messages.

import { useLayoutEffect, useRef } from "../vendor/hooks.js";

/** In pixels from an end of the list. */
const [AT_END, NEAR_END] = [40, 400];

/**
 * Keeps the list at its end while the reader follows, and otherwise keeps what they are reading in its place.
 * @param {import("./conversation.js").Conversation} talk
 */
export function useScrolling(talk) {
  const list = useRef(/** @type {HTMLElement | null} */ (null));
  const anchors = useRef(/** @type {{ item: HTMLElement, top: number }[]} */ ([]));
  const [placedAt, height] = [useRef(0), useRef(0)];
  /** @param {HTMLElement} box */
  function look(box) {
    const [items, below] = [
      /** @type {HTMLElement[]} */ ([...box.querySelectorAll("li")]),
      box.scrollHeight - box.scrollTop - box.clientHeight,
    ];
    // Several, since the first may be removed.
    anchors.current = items
      .filter((item) => item.offsetTop >= box.scrollTop)
      .slice(0, 5)
      .map((item) => ({ item, top: item.offsetTop }));
    if (box.scrollTop < NEAR_END && (!talk.isFollowing || box.scrollTop === 0)) talk.extend("older");
    if (below < NEAR_END) talk.extend("newer");
    return below;
  }
  function onScroll() {
    // The event may come after the list has left the page.
    const box = list.current;
    if (!box || Math.abs(box.scrollTop - placedAt.current) < 1) return;
    // A new height, as when a keyboard opens, is not the reader's scrolling.
    if (box.clientHeight !== height.current) return place();
    placedAt.current = -1;
    const isFollowing = look(box) < AT_END && !talk.hasNewer;
    if (isFollowing !== talk.isFollowing) talk.changed();
    talk.isFollowing = isFollowing;
  }
  function place() {
    const [box, anchor] = [list.current, anchors.current.find(({ item }) => item.isConnected)];
    if (!box) return;
    if (talk.isFollowing) box.scrollTop = box.scrollHeight;
    else if (anchor && anchor.item.offsetTop !== anchor.top) box.scrollTop += anchor.item.offsetTop - anchor.top;
    [placedAt.current, height.current] = [box.scrollTop, box.clientHeight];
    if (!talk.error) look(box);
  }
  useLayoutEffect(place);
  useLayoutEffect(() => {
    const observer = new ResizeObserver(place);
    observer.observe(/** @type {HTMLElement} */ (list.current));
    return () => observer.disconnect();
  }, []);
  return { ref: list, onScroll };
}
