// The frame around the pages: signing in, the menu and the address.

import { follow, get } from "./lib/api.js";
import { throttled } from "./lib/data.js";
import { signOut, useMe } from "./lib/session.js";
import { Action, Empty, Problem, Toast, badge, html, useEvent } from "./lib/ui.js";
import { Account } from "./pages/account.js";
import { Chat } from "./pages/chat.js";
import { Clients } from "./pages/clients.js";
import { Feed } from "./pages/feed.js";
import { Inbox } from "./pages/inbox.js";
import { Mailbox } from "./pages/mailbox.js";
import { Overview } from "./pages/overview.js";
import { Queues } from "./pages/queues.js";
import { Reference } from "./pages/reference.js";
import { Relay } from "./pages/relay.js";
import { Rules } from "./pages/rules.js";
import { Settings } from "./pages/settings.js";
import { SignIn } from "./pages/sign-in.js";
import { Topics } from "./pages/topics.js";
import { Users } from "./pages/users.js";
import { useEffect, useRef, useState } from "./vendor/hooks.js";
import { render } from "./vendor/preact.js";

/** @typedef {{ path: string, title: string, view: (props: PageProps) => Child, icon: string, shows: (me: Me) => boolean }} Entry */

/** @type {(area: string) => Entry["shows"]} */
const reads = (area) => (me) => me.may[area].subscribe;
/** @type {(area?: string) => Entry["shows"]} */
const administers = (area) => (me) => me.isAdmin && (!area || me.may[area].subscribe);

/** Each icon is an SVG path on a grid of 20. @type {Record<string, Entry[]>} */
const MENU = {
  You: [
    { path: "chat", title: "Chat", view: Chat, shows: reads("chat"), icon: "M3 4h14v10H9l-4 3v-3H3z" },
    {
      path: "inbox",
      title: "Inbox",
      view: Inbox,
      shows: reads("inbox"),
      icon: "M4 14h12l-1.5-2V8a4.5 4.5 0 0 0-9 0v4zM8.5 17h3",
    },
    {
      path: "feed",
      title: "Feed",
      view: Feed,
      shows: reads("feed"),
      icon: "M4 4a12 12 0 0 1 12 12M4 9a7 7 0 0 1 7 7M4.5 15v.5",
    },
    { path: "mailbox", title: "Mailbox", view: Mailbox, shows: reads("mailbox"), icon: "M3 5h14v10H3zM3 6l7 5 7-5" },
    {
      path: "settings",
      title: "Notifications",
      view: Settings,
      shows: (me) => me.may.inbox.served,
      icon: "M3 6h14M3 14h14M7 3.5v5M13 11.5v5",
    },
    {
      path: "account",
      title: "Account",
      view: Account,
      shows: () => true,
      icon: "M10 3a3 3 0 1 0 0 6 3 3 0 0 0 0-6M4 17c0-6 12-6 12 0",
    },
  ],
  Daemon: [
    { path: "overview", title: "Overview", view: Overview, shows: administers(), icon: "M2 11h4l2-6 4 11 2-5h4" },
    { path: "topics", title: "Topics", view: Topics, shows: reads("topics"), icon: "M4 3v12h5M4 8h5M12 8h5M12 15h5" },
    {
      path: "clients",
      title: "Clients",
      view: Clients,
      shows: (me) => me.isAdmin && me.hasMqtt,
      icon: "M7 2v4M13 2v4M5 6h10v3a5 5 0 0 1-10 0zM10 14v4",
    },
    { path: "queues", title: "Queues", view: Queues, shows: reads("queues"), icon: "M3 5h14M3 10h14M3 15h8" },
    { path: "rules", title: "Rules", view: Rules, shows: administers("inbox"), icon: "M11 2 4 11h5l-1 7 8-10h-5z" },
    { path: "relay", title: "Relay", view: Relay, shows: administers("feed"), icon: "M2 10h6l4-5h6M8 10l4 5h6" },
    {
      path: "users",
      title: "Users",
      view: Users,
      shows: administers(),
      icon: "M7 4a2.5 2.5 0 1 0 0 5 2.5 2.5 0 0 0 0-5M2 16c0-5 10-5 10 0M13 4c3 1 3 4 0 5M15 12.5c2 .5 3 2 3 3.5",
    },
    { path: "api", title: "API", view: Reference, shows: administers(), icon: "M7 5l-5 5 5 5M13 5l5 5-5 5" },
  ],
};
const THEMES = ["auto", "light", "dark"];

/** @param {Me} me */
function useUnread(me) {
  const [unread, setUnread] = useState(0);
  const [recount] = useState(() =>
    throttled(500, () =>
      get("notify/inbox?limit=1").then(
        (page) => setUnread(page.unread),
        () => {},
      ),
    ),
  );
  useEvent("inbox", recount);
  useEffect(() => {
    const changed = () => dispatchEvent(new Event("inbox"));
    return me.may.inbox.subscribe ? follow("notify/inbox/stream", { onOpen: changed, onEvents: changed }) : undefined;
  }, [me.may.inbox.subscribe]);
  return unread;
}

function ThemeSwitch() {
  const [theme, setTheme] = useState(localStorage.theme ?? "auto");
  useEffect(() => void (localStorage.theme = document.documentElement.dataset.theme = theme), [theme]);
  return html`<button class="quiet" onClick=${() => setTheme(THEMES[(THEMES.indexOf(theme) + 1) % THEMES.length])}>Theme: ${theme}</button>`;
}

/** @param {{ me: Me, hash: string }} props */
function Frame({ me, hash }) {
  const [isMenuOpen, setMenuOpen] = useState(false);
  // Kept here, they end with the frame when the user changes.
  const [drafts] = useState(() => new Map());
  const [unread, main] = [useUnread(me), useRef(/** @type {HTMLElement | null} */ (null))];
  const groups = Object.entries(MENU).map(([title, entries]) => ({
    title,
    entries: entries.filter((entry) => entry.shows(me)),
  }));
  const [entries, [, path, name = ""]] = [groups.flatMap((group) => group.entries), hash.split("/")];
  const current = entries.find((entry) => entry.path === (path || (me.isAdmin ? "overview" : entries[0].path)));
  useEffect(
    () => void (document.title = `${unread ? `(${unread}) ` : ""}${current?.title ?? "Not found"} · messagingd`),
    [unread, current],
  );
  useEffect(() => main.current?.focus(), [current]);
  const item = (
    /** @type {Entry} */ entry,
  ) => html`<a href="#/${entry.path}" aria-current=${entry === current ? "page" : undefined} onClick=${() => setMenuOpen(false)}>
    <svg viewBox="0 0 20 20" aria-hidden="true"><path d=${entry.icon} /></svg>${entry.title}${entry.path === "inbox" && badge(unread)}
  </a>`;
  return html`<div class="frame ${isMenuOpen ? "menu-open" : ""}">
    <header class="brand">
      <img src="console/icon.svg" alt="" /><strong>messagingd</strong>
      <button class="menu" aria-expanded=${isMenuOpen} onClick=${() => setMenuOpen(!isMenuOpen)}>Menu${badge(unread)}</button>
    </header>
    <nav aria-label="Pages">
      ${groups.map((group) => group.entries.length > 0 && html`<h2>${group.title}</h2>${group.entries.map(item)}`)}
      <footer><p><bdi>${me.display_name ?? me.name}</bdi></p><${ThemeSwitch} /><${Action} kind="quiet" run=${signOut}>Sign out<//></footer>
    </nav>
    <main ref=${main} tabindex="-1" class=${current?.path}>
      ${current ? html`<${current.view} me=${me} drafts=${drafts} name=${new URLSearchParams(`n=${name}`).get("n")} />` : html`<${Empty}>There is no such page for your roles.<//>`}
    </main>
  </div>`;
}

function Console() {
  const [hash, setHash] = useState(location.hash);
  const { value: me, error, reload } = useMe();
  useEvent("hashchange", () => setHash(location.hash));
  const link = hash.match(/^#link=(.*)/)?.[1];
  const page =
    me === undefined
      ? html`<${Problem} error=${error} />`
      : link || !me
        ? html`<${SignIn} link=${link} isSignedIn=${Boolean(me)} done=${reload} />`
        : html`<${Frame} key=${me.id} me=${me} hash=${hash} />`;
  return html`${page}<${Toast} />`;
}

document.documentElement.dataset.theme = localStorage.theme ?? "auto";
render(html`<${Console} />`, document.body);
