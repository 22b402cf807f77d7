// Hooks that load from the API.

import { useEffect, useReducer, useRef, useState } from "../vendor/hooks.js";
import { get, isFinal, withQuery } from "./api.js";

const RETRY_SECONDS = 3;

/**
 * @template T
 * @typedef {{ value?: T, error?: Error, reload: () => Promise<void> }} Loaded
 */

/**
 * Loads when `key` changes, and every so many seconds while the page is visible. An error keeps the last value,
 * and is tried again unless it is final.
 * @template T
 * @param {string} key @param {() => Promise<T>} load @param {number} [every]
 * @returns {Loaded<T>}
 */
export function useAsync(key, load, every) {
  const [state, setState] = useState(/** @type {{ key?: string, value?: T, error?: Error }} */ ({}));
  const latest = useRef({ load, key, turn: 0 });
  Object.assign(latest.current, { load, key });

  async function reload() {
    const { load, key } = latest.current;
    const turn = ++latest.current.turn;
    const outcome = await load().then(
      (value) => ({ value, error: undefined }),
      (error) => ({ error }),
    );
    if (turn === latest.current.turn) setState((old) => ({ ...(old.key === key ? old : {}), ...outcome, key }));
  }

  useEffect(() => {
    let [timer, isOver] = [0, false];
    const repeat = async (/** @type {boolean} */ isFirst) => {
      if (isFirst || !document.hidden) await reload();
      if (every && !isOver) timer = setTimeout(repeat, every * 1000, false);
    };
    repeat(true);
    return () => {
      isOver = true;
      clearTimeout(timer);
    };
  }, [key, every]);
  useEffect(() => {
    if (!state.error || isFinal(state.error) || (every && every <= RETRY_SECONDS)) return;
    const timer = setTimeout(reload, RETRY_SECONDS * 1000);
    return () => clearTimeout(timer);
  }, [state]);
  return { ...(state.key === key ? state : {}), reload };
}

/**
 * @template T
 * @param {string} path @param {number} [every]
 * @returns {Loaded<T>}
 */
export const useGet = (path, every) => useAsync(path, () => get(path), every);

/**
 * @template T
 * @typedef {Loaded<T[]> & { older?: () => void, newer?: () => void }} Paged
 */

/**
 * One page of a list at a time.
 * @template T
 * @param {string} path @param {number} [every]
 * @returns {Paged<T>}
 */
export function useList(path, every) {
  const [trail, setTrail] = useState({ path, cursors: /** @type {string[]} */ ([]) });
  const cursors = trail.path === path ? trail.cursors : [];
  /** @type {Loaded<Page<T>>} */
  const page = useGet(withQuery(path, { after: cursors.at(-1) }), every);
  const next = page.value?.next;
  return {
    ...page,
    value: page.value?.items,
    older: next ? () => setTrail({ path, cursors: [...cursors, next] }) : undefined,
    newer: cursors.length ? () => setTrail({ path, cursors: cursors.slice(0, -1) }) : undefined,
  };
}

/**
 * A function that runs `action` soon, and at most once in this many milliseconds.
 * @param {number} interval @param {() => void} action
 */
export function throttled(interval, action) {
  let [isPending, last] = [false, -Infinity];
  return () => {
    if (isPending) return;
    isPending = true;
    const run = () => {
      [isPending, last] = [false, performance.now()];
      action();
    };
    setTimeout(run, last + interval - performance.now());
  };
}

/**
 * For state that changes too often to be copied: draws the component again, at most once in this many milliseconds.
 * @param {number} interval
 */
export function useRedraw(interval) {
  const [, count] = useReducer((/** @type {number} */ count) => count + 1, 0);
  return useState(() => throttled(interval, () => count(undefined)))[0];
}
