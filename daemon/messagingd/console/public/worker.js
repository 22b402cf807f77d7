// Shows Web Push messages, also while no page is open.

const worker = /** @type {ServiceWorkerGlobalScope} */ (/** @type {unknown} */ (self));

worker.addEventListener("push", (event) => {
  const { id, title, body, url } = event.data?.json() ?? {};
  // With the tag, a delivery that is repeated replaces itself.
  event.waitUntil(worker.registration.showNotification(title, { body, tag: id, icon: "icon.svg", data: url }));
});

worker.addEventListener("notificationclick", (event) => {
  const url = event.notification.data;
  event.notification.close();
  event.waitUntil(worker.clients.openWindow(/^https?:\/\//i.test(url) ? url : "../#/inbox"));
});
