// This browser's Web Push subscription. A user's address for such a notifier is the list of their subscriptions.

import { call, get, route } from "./api.js";

const WORKER = "console/worker.js";

export const isPushSupported = "serviceWorker" in navigator && "PushManager" in window;

async function ownSubscription() {
  const registration = isPushSupported ? await navigator.serviceWorker.getRegistration(WORKER) : undefined;
  return registration?.pushManager.getSubscription();
}

/** @param {Notifier} notifier @returns {PushSubscriptionJSON[]} */
export const devices = (notifier) => JSON.parse(notifier.address ?? "[]");

/** @param {Notifier} notifier */
export async function hasThisDevice(notifier) {
  const own = await ownSubscription();
  return devices(notifier).some((device) => device.endpoint === own?.endpoint);
}

/** @param {(notifier: Notifier) => PushSubscriptionJSON[]} change */
async function changeDevices(change) {
  for (const notifier of /** @type {Notifier[]} */ ((await get("notify/notifiers")).items).filter(
    (it) => it.public_key,
  )) {
    const [path, list] = [route`notify/notifiers/${notifier.name}/address`, change(notifier)];
    await (list.length ? call("PUT", path, { address: JSON.stringify(list) }) : call("DELETE", path));
  }
}

/** @param {Notifier} notifier */
export async function addThisDevice(notifier) {
  if ((await Notification.requestPermission()) !== "granted")
    throw new Error("The browser does not allow notifications from this site.");
  const registration = await navigator.serviceWorker.register(WORKER);
  const starting = registration.installing ?? registration.waiting;
  while (starting && !["activated", "redundant"].includes(starting.state)) {
    await new Promise((resolve) => starting.addEventListener("statechange", resolve, { once: true }));
  }
  // One that is there may be an earlier user's, or have an earlier key.
  await removeThisDevice();
  const own = await registration.pushManager.subscribe({
    userVisibleOnly: true,
    applicationServerKey: notifier.public_key,
  });
  // Revoking this browser's session then ends its push too.
  const tokens = /** @type {Token[]} */ ((await get(route`users/${(await get("me")).name}/tokens`)).items);
  const device = { ...own.toJSON(), session: tokens.find((token) => token.is_current)?.id };
  await changeDevices((it) => [...devices(it), device]);
}

export async function removeThisDevice() {
  const own = await ownSubscription();
  if (!own) return;
  await own.unsubscribe();
  await changeDevices((notifier) => devices(notifier).filter((device) => device.endpoint !== own.endpoint));
}
