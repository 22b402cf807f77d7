// Topics as a tree, with their last values.

export const MAX_NODES = 500000;
const MAX_PAYLOAD = 20000;
const MAX_CHARACTERS = 200e6;
const ORDER = new Intl.Collator(undefined, { numeric: true });

export class Branch {
  /** @type {Map<string, Branch> | undefined} */ children;
  /** Its children, with those that are new at the end. @type {Branch[]} */ listed = [];
  isSorted = true;
  isOpen = false;
  /** Topics at and under it. */ topics = 0;
  messages = 0;
  /** @type {string | undefined} */ payload;
  isRetained = false;
  /** It has come as a retained value before, which a live message does not tell. */
  wasRetained = false;
  /** Its value came before the stream was interrupted, and so may not be the last. */
  isStale = false;
  time = 0;
  depth = -1;
  topic = "";

  /** @param {string} name @param {Branch} [parent] */
  constructor(name, parent) {
    this.name = name;
    this.parent = parent;
    this.depth = parent ? parent.depth + 1 : -1;
    this.topic = parent?.parent ? `${parent.topic}/${name}` : name;
  }

  /** Counts a topic that comes or goes. @param {1 | -1} change */
  countTopic(change) {
    for (let above = /** @type {Branch | undefined} */ (this); above; above = above.parent) above.topics += change;
  }

  sorted() {
    if (!this.isSorted) this.listed.sort((a, b) => ORDER.compare(a.name, b.name));
    this.isSorted = true;
    return this.listed;
  }
}

export class Tree {
  root = new Branch("");
  nodes = 0;
  characters = 0;
  messages = 0;
  /** Messages that the daemon dropped for this reader, or that found no room here. */
  missed = 0;
  /** @type {{ search: string, rows: Branch[] } | undefined} */ #shown;

  /** @param {BusMessage} message */
  add({ topic, payload, payload_base64, retained, dropped }) {
    if (dropped) return void (this.missed += dropped);
    let branch = this.root;
    for (const name of topic.split("/")) {
      let child = branch.children?.get(name);
      if (!child) {
        if (this.nodes >= MAX_NODES) return void this.missed++;
        (branch.children ??= new Map()).set(name, (child = new Branch(name, branch)));
        branch.listed.push(child);
        [branch.isSorted, this.#shown, this.nodes] = [false, undefined, this.nodes + 1];
      }
      branch = child;
    }
    this.messages++;
    // This is how a retained value is cleared.
    if (payload === "" && branch.payload) return this.#forget(branch);
    if (branch.payload === undefined) {
      branch.countTopic(1);
      this.#shown = undefined;
    }
    const [text, most] = [payload ?? `Base64: ${payload_base64}`, this.characters < MAX_CHARACTERS ? MAX_PAYLOAD : 100];
    // A slice would keep the whole payload in memory.
    const kept = text.length > most ? structuredClone(`${text.slice(0, most)}…`) : text;
    this.characters += kept.length - (branch.payload?.length ?? 0);
    [branch.payload, branch.isRetained, branch.time] = [kept, Boolean(retained), Date.now()];
    [branch.wasRetained, branch.isStale] = [branch.wasRetained || branch.isRetained, false];
    branch.messages++;
  }

  /** For a new connection, which sends the retained values again. */
  markStale() {
    this.#eachTopic((branch) => (branch.isStale = true));
  }

  /** Drops the retained values that the new connection did not send, and so were cleared meanwhile. */
  sweep() {
    this.#eachTopic((branch) => branch.isStale && branch.wasRetained && this.#forget(branch));
  }

  /** @param {(branch: Branch) => unknown} visit */
  #eachTopic(visit) {
    for (let stack = [this.root], branch; (branch = stack.pop());) {
      if (branch.payload !== undefined) visit(branch);
      branch.listed.forEach((child) => stack.push(child));
    }
  }

  /** The branch itself stays, unlisted, so that it is unfolded as before if its topic returns. @param {Branch} branch */
  #forget(branch) {
    this.characters -= branch.payload?.length ?? 0;
    branch.countTopic(-1);
    [branch.payload, branch.wasRetained, branch.messages, this.#shown] = [undefined, false, 0, undefined];
  }

  /** @param {Branch} branch @param {boolean} isOpen */
  setOpen(branch, isOpen) {
    [branch.isOpen, this.#shown] = [isOpen, undefined];
  }

  /** The branches that are unfolded, or with a search the topics that have its text. @param {string} search */
  rows(search) {
    if (this.#shown?.search === search) return this.#shown.rows;
    const [rows, wanted, stack] = [/** @type {Branch[]} */ ([]), search.toLowerCase(), this.root.sorted().toReversed()];
    for (let branch; (branch = stack.pop());) {
      if (!branch.topics) continue;
      if (!search || (branch.payload !== undefined && branch.topic.toLowerCase().includes(wanted))) rows.push(branch);
      if (search || branch.isOpen)
        branch
          .sorted()
          .toReversed()
          .forEach((child) => stack.push(child));
    }
    this.#shown = { search, rows };
    return rows;
  }
}
