// A window on one room's messages, kept up to date by its stream.

import { follow, get, isFinal, rightsUnder, route, withQuery } from "./api.js";

const PAGE = 50;
/** However long the history, the page holds this many. */
const WINDOW = 250;
const TYPING_MS = 4000;
/** The stream does not tell of changed settings or rights. */
const REFRESH_MS = 3000;

export class Conversation {
  /** @type {Room | undefined} */ room;
  /** @type {Error | undefined} */ error;
  /** Oldest first. @type {ChatEvent[]} */ messages = [];
  /** @type {Map<string, string>} */ present = new Map();
  /** @type {Map<string, number>} */ typing = new Map();
  mayPublish = false;
  /** The room is deleted, or closed to this user. Nothing is asked until it is opened again. */
  isGone = false;
  hasOlder = false;
  hasNewer = false;
  /** The reader is at the end, and so moves along with it. */
  isFollowing = true;
  /** What the stream brings while a page is on its way, which may predate it. @type {ChatEvent[] | null} */
  #meanwhile = null;
  #stop = () => {};
  /** Counts openings and closings, so that a late answer to an earlier one is ignored. */
  #turn = 0;
  #timer = 0;
  #session = Math.random().toString(36).slice(2);

  /** @param {string} name @param {() => void} changed */
  constructor(name, changed) {
    this.name = name;
    this.path = route`chat/rooms/${name}`;
    this.changed = changed;
  }

  /** @param {string} name */
  sessionRoute(name) {
    return withQuery(`${this.path}/${name}`, { session: this.#session });
  }

  async open() {
    const turn = ++this.#turn;
    try {
      const { room, mayPublish } = await this.#loadRoom();
      const page = await get(withQuery(`${this.path}/messages`, { limit: PAGE }));
      if (turn !== this.#turn) return;
      this.#stop();
      [this.room, this.mayPublish, this.isGone] = [room, mayPublish, false];
      [this.messages, this.hasOlder, this.hasNewer, this.isFollowing] = [page.items, Boolean(page.next), false, true];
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
      this.#later(() => this.refresh());
    } catch (error) {
      if (turn !== this.#turn) return;
      if (!isFinal(error)) this.#later(() => this.open());
      this.#fail(/** @type {Error} */ (error));
    }
  }

  close() {
    this.#turn++;
    clearTimeout(this.#timer);
    this.#stop();
  }

  /** Loads the room's settings again, now and from time to time. */
  async refresh() {
    const turn = this.#turn;
    try {
      const fresh = document.hidden ? {} : await this.#loadRoom();
      if (turn === this.#turn) Object.assign(this, fresh).changed();
    } catch (error) {
      // The stream reports an outage.
      if (turn === this.#turn && isFinal(error)) this.#fail(/** @type {Error} */ (error));
    }
    if (turn === this.#turn) this.#later(() => this.refresh());
  }

  /** @returns {Promise<{ room: Room, mayPublish: boolean }>} */
  async #loadRoom() {
    const room = await get(this.path);
    const [rights] = await rightsUnder(`$chat/${this.name}`);
    return { room, mayPublish: rights.publish };
  }

  /** @param {() => void} action */
  #later(action) {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(action, REFRESH_MS);
  }

  /** @param {Error | undefined} error */
  #fail(error) {
    if (this.isGone) return;
    if (isFinal(error))
      return this.#end(this.room ? new Error("This room is deleted, or no longer open to you.") : error);
    this.error = error;
    this.changed();
  }

  /** @param {Error | undefined} cause */
  #end(cause) {
    this.close();
    [this.isGone, this.error, this.room, this.isFollowing] = [true, cause, undefined, true];
    [this.messages, this.hasOlder, this.hasNewer] = [[], false, false];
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
    if (this.isGone) return;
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
      case "deleted":
        return this.#end(new Error("This room has been deleted."));
      case "clear":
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
