// Who is signed in. All tabs share the cookie, so each tells the others when it changes.

import { call, get, rightsUnder } from "./api.js";
import { useAsync } from "./data.js";
import { removeThisDevice } from "./push.js";
import { useEvent } from "./ui.js";

const REFRESH_SECONDS = 30;
const tabs = new BroadcastChannel("session");
const recheck = () => dispatchEvent(new Event("account"));
tabs.onmessage = recheck;
// A tab that the browser had put to sleep has missed the message.
document.addEventListener("visibilitychange", () => document.hidden || recheck());

/** @returns {Promise<Me | null>} */
async function whoAmI() {
  /** @type {User | null} */
  const user = await get("me").catch((error) => (error.status === 401 ? null : Promise.reject(error)));
  if (!user) return null;
  const areas = Object.entries({
    topics: "#",
    chat: "$chat/+",
    queues: "$queue/+",
    mail: "$mailbox/+",
    mailbox: `$mailbox/${user.name}`,
    inbox: `$inbox/${user.name}`,
    feed: `$feed/${user.name}`,
  });
  const isAdmin = user.roles.includes("admin");
  /** @type {[Rights[], Status | false]} */
  const [rights, status] = await Promise.all([
    rightsUnder(...areas.map(([, filter]) => filter)),
    isAdmin && get("status").catch(() => false),
  ]);
  const may = Object.fromEntries(areas.map(([area], index) => [area, rights[index]]));
  return { ...user, isAdmin, hasMqtt: !status || "mqtt" in status.modules, may };
}

/** The value is null while nobody is signed in. */
export function useMe() {
  const me = useAsync("me", whoAmI, REFRESH_SECONDS);
  useEvent("signedout", me.reload);
  useEvent("account", me.reload);
  return me;
}

/** @param {object} proof A user and a password, or a link. */
export async function signIn(proof) {
  await call("POST", "session", proof);
  tabs.postMessage(null);
}

export async function signOut() {
  // Or the next user of this browser would see this one's notifications.
  await removeThisDevice().catch(() => {});
  await call("DELETE", "session");
  tabs.postMessage(null);
  location.hash = "";
  dispatchEvent(new Event("signedout"));
}
