// A window on one room's messages, kept up to date by its stream.

import { follow, get, withQuery } from "./api.js";

const PAGE = 50;
/** However long the history, the page holds this many. */
const WINDOW = 250;
const TYPING_MS = 4000;

export class Conversation {
  /** @type {Room | undefined} */ room;
  /** @type {Error | undefined} */ error;
  /** Oldest first. @type {ChatEvent[]} */ messages = [];
  /** @type {Map<string, string>} */ present = new Map();
  /** @type {Map<string, number>} */ typing = new Map();
  hasOlder = false;
  hasNewer = false;
  /** The reader is at the end, and so moves along with it. */
  isFollowing = true;
  /** What the stream brings while a page is on its way, which may predate it. @type {ChatEvent[] | null} */
  #meanwhile = null;
  #stop = () => {};
  #isClosed = false;
  #session = Math.random().toString(36).slice(2);

  /** @param {string} path @param {() => void} changed */
  constructor(path, changed) {
    this.path = path;
    this.changed = changed;
  }

  /** @param {string} name */
  sessionRoute(name) {
    return withQuery(`${this.path}/${name}`, { session: this.#session });
  }

  async open() {
    try {
      const room = await get(this.path);
      const page = await get(withQuery(`${this.path}/messages`, { limit: PAGE }));
      this.#stop();
      if (this.#isClosed) return;
      [this.room, this.messages, this.hasOlder, this.hasNewer, this.isFollowing] = [
        room,
        page.items,
        Boolean(page.next),
        false,
        true,
      ];
      this.#stop = follow(this.sessionRoute("stream"), {
        after: room.cursor,
        onOpen: () => this.#loadPresence(),
        onError: (error) => this.#fail(error),
        onEvents: (/** @type {ChatEvent[]} */ events) => {
          events.forEach((event) => this.#meanwhile?.push(event));
          events.forEach((event) => this.#apply(event));
          this.changed();
        },
      });
      this.#fail(undefined);
    } catch (error) {
      this.#fail(/** @type {Error} */ (error));
      setTimeout(() => this.#isClosed || this.open(), 3000);
    }
  }

  close() {
    this.#isClosed = true;
    this.#stop();
  }

  /** @param {Error | undefined} error */
  #fail(error) {
    this.error = error;
    this.changed();
  }

  async #loadPresence() {
    /** @type {Page<Person> | undefined} */
    const list = await get(`${this.path}/presence`).catch(() => undefined);
    this.present = new Map(list?.items.map(({ user, name }) => [user, name ?? user]));
    this.#fail(undefined);
  }

  /** @param {"older" | "newer"} side */
  async extend(side) {
    if (this.#meanwhile || !(side === "older" ? this.hasOlder : this.hasNewer)) return;
    const [meanwhile, edge] = [
      (this.#meanwhile = /** @type {ChatEvent[]} */ ([])),
      () => this.messages.at(side === "older" ? 0 : -1)?.id,
    ];
    const from = edge();
    try {
      /** @type {Page<ChatEvent>} */
      const page = await get(
        withQuery(`${this.path}/messages`, { limit: PAGE, [side === "older" ? "before" : "after"]: from }),
      );
      if (edge() !== from) return;
      if (side === "older") {
        [this.hasOlder, this.hasNewer] = [
          Boolean(page.next),
          this.hasNewer || this.messages.length + page.items.length > WINDOW,
        ];
        this.messages = [...page.items, ...this.messages].slice(0, WINDOW);
      } else {
        [this.hasNewer, this.hasOlder] = [
          Boolean(page.next),
          this.hasOlder || this.messages.length + page.items.length > WINDOW,
        ];
        this.messages = [...this.messages, ...page.items].slice(-WINDOW);
      }
      meanwhile.forEach((event) => this.#apply(event));
      this.#fail(undefined);
    } catch (error) {
      this.#fail(/** @type {Error} */ (error));
    } finally {
      this.#meanwhile = null;
    }
  }

  /** Applying an event twice changes nothing. @param {ChatEvent} event */
  #apply(event) {
    const user = event.user ?? "";
    const keep = (/** @type {(message: ChatEvent) => boolean} */ test) => (this.messages = this.messages.filter(test));
    switch (event.type) {
      case "message":
        this.typing.delete(user);
        return this.#append(event);
      case "edit":
        this.messages = this.messages.map((it) =>
          it.id === event.id ? { ...it, text: event.text, edited_at: event.edited_at ?? event.time } : it,
        );
        return;
      case "remove":
        return keep((message) => message.id !== event.id);
      case "erase":
        return keep((message) => message.user_id !== event.user_id);
      case "join":
        return this.present.set(user, event.name ?? user);
      case "leave":
        return this.present.delete(user);
      case "typing":
        setTimeout(this.changed, TYPING_MS);
        return this.typing.set(user, Date.now() + TYPING_MS);
      case "clear":
      case "deleted":
      case "gap":
        [this.messages, this.hasOlder, this.hasNewer] = [[], false, false];
        return this.open();
    }
  }

  /** @param {ChatEvent} message */
  #append(message) {
    if (this.hasNewer || message.id <= (this.messages.at(-1)?.id ?? 0)) return;
    if (this.messages.length >= WINDOW) {
      if (!this.isFollowing) return void (this.hasNewer = true);
      this.messages.shift();
      this.hasOlder = true;
    }
    this.messages.push(message);
  }
}
