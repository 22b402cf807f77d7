// Requests and streams. Addresses are relative, so the console works under any path of a proxy.

/** The cookie counts only with this header, which no page on another origin can send along with it. */
const HEADERS = { "Messaging-Session": "cookie" };
const FIRST_PAUSE_MS = 500;
const LONGEST_PAUSE_MS = 8000;
/** A stream has a keepalive every 15 seconds. */
const SILENCE_MS = 40000;

export class ApiError extends Error {
  /**
   * @param {string} detail @param {number} status 0 if no answer came.
   * @param {boolean} [isFinal] The daemon itself has refused, so that trying again is of no use.
   */
  constructor(detail, status, isFinal = false) {
    super(detail.charAt(0).toUpperCase() + detail.slice(1));
    this.status = status;
    this.isFinal = isFinal;
  }
}

/** @param {unknown} error */
export const isFinal = (error) => error instanceof ApiError && error.isFinal;

/**
 * A route whose values are escaped.
 * @param {TemplateStringsArray} parts @param {...(string | number)} values
 */
export function route(parts, ...values) {
  return String.raw({ raw: parts }, ...values.map(encodeURIComponent));
}

/** @param {string} path @param {Query} query */
export function withQuery(path, query) {
  const pairs = Object.entries(query).flatMap(([name, value]) => (value == null ? [] : [[name, String(value)]]));
  return pairs.length ? `${path}${path.includes("?") ? "&" : "?"}${new URLSearchParams(pairs)}` : path;
}

/** @param {string} path @param {RequestInit} options */
async function send(path, options) {
  // A browser resolves these, even when escaped, and would ask for another route.
  if (/\/\.\.?(\/|$)/.test(path.split("?")[0])) throw new ApiError("a name must not be . or ..", 400, true);
  const headers = { ...HEADERS, ...options.headers };
  const response = await fetch(`api/v1/${path}`, { ...options, headers, cache: "no-store" }).catch(() => {
    throw new ApiError("the daemon cannot be reached", 0);
  });
  if (response.ok) return response;
  if (response.status === 401 && path !== "session" && path !== "me") dispatchEvent(new Event("signedout"));
  const problem = await response.json().catch(() => ({}));
  const isRefusal = Boolean(problem.code) && response.status < 500 && ![401, 408, 429].includes(response.status);
  throw new ApiError(problem.detail ?? `the server answered ${response.status}`, response.status, isRefusal);
}

/**
 * @param {string} method @param {string} path
 * @param {object} [body] A Blob is sent as it is, and anything else as JSON.
 * @param {Record<string, string>} [headers]
 * @returns {Promise<any>}
 */
export async function call(method, path, body, headers) {
  const response = await send(path, { method, headers, body: body instanceof Blob ? body : JSON.stringify(body) });
  return response.status === 204 ? null : response.json();
}

/** @param {string} path */
export const get = (path) => call("GET", path);

/**
 * A PUT that must not change what is there already.
 * @param {string} what @param {string} path @param {object} body
 */
export async function create(what, path, body) {
  const existing = await get(path).catch((error) => (isFinal(error) ? null : Promise.reject(error)));
  if (existing) throw new Error(`There is a ${what} of this name.`);
  await call("PUT", path, body);
}

/** What the user may do under each filter. @param {...string} filters @returns {Promise<Rights[]>} */
export async function rightsUnder(...filters) {
  return (await get(`me/rights?${new URLSearchParams(filters.map((filter) => ["filter", filter]))}`)).items;
}

/**
 * @template T
 * @typedef {object} Reader
 * @property {(events: T[]) => void} onEvents Gets all that one read has brought.
 * @property {() => void} [onOpen]
 * @property {(error: Error) => void} [onError]
 * @property {number} [after]
 */

/**
 * Reads server-sent events, and resumes after a lost connection. It pauses while the page is hidden, because a browser
 * has only six connections for all its tabs.
 * @template T
 * @param {string} path @param {Reader<T>} reader
 * @returns {() => void} Stops it.
 */
export function follow(path, reader) {
  let [lastId, pause, isStopped] = [String(reader.after ?? ""), FIRST_PAUSE_MS, false];
  let [connection, timer] = [new AbortController(), 0];

  /** @param {AbortController} own */
  async function read(own) {
    const response = await send(path, { signal: own.signal, headers: { "Last-Event-ID": lastId } });
    const chunks = /** @type {ReadableStream} */ (response.body).pipeThrough(new TextDecoderStream()).getReader();
    reader.onOpen?.();
    for (let rest = ""; ;) {
      const silence = setTimeout(() => own.abort(), SILENCE_MS);
      const { value, done } = await chunks.read().finally(() => clearTimeout(silence));
      if (done) return;
      // A large event comes in many pieces, and is split only once.
      if (!value.includes("\n")) {
        rest += value;
        continue;
      }
      const blocks = (rest + value).split("\n\n");
      rest = blocks.pop() ?? "";
      const events = blocks.flatMap(parse);
      if (events.length) reader.onEvents(events);
    }
  }

  /** @param {string} block @returns {T[]} */
  function parse(block) {
    const field = (/** @type {string} */ name) =>
      block
        .split("\n")
        .find((line) => line.startsWith(name))
        ?.slice(name.length);
    if (field("event: ") === "error") return [];
    lastId = field("id: ") ?? lastId;
    const data = field("data: ");
    return data ? [JSON.parse(data)] : [];
  }

  async function connect() {
    clearTimeout(timer);
    connection.abort();
    const own = (connection = new AbortController());
    if (isStopped || document.hidden) return;
    const start = performance.now();
    const error = await read(own).catch((/** @type {unknown} */ error) => error);
    if (own !== connection) return;
    // One that ends at once counts as a failure, whatever it has brought.
    if (performance.now() - start > LONGEST_PAUSE_MS) pause = FIRST_PAUSE_MS;
    timer = setTimeout(connect, pause);
    pause = Math.min(pause * 2, LONGEST_PAUSE_MS);
    reader.onError?.(error instanceof ApiError ? error : new ApiError("the connection was lost", 0));
  }

  document.addEventListener("visibilitychange", connect);
  connect();
  return () => {
    isStopped = true;
    document.removeEventListener("visibilitychange", connect);
    connect();
  };
}
