//! Where each user's lines gather, until they go to that user's connections and to `$relay/ID`.

use super::PREFIX;
use super::client::Pace;
use super::elsewhere::Receiver;
use super::engine::Sink;
use super::lobby::{Change, Seat};
use foldhash::HashMap;
use messaging_core::bus::{Bus, Courier, Message, Qos};
use messaging_core::topic;

#[derive(Default)]
struct Outlet {
    lines: Vec<u8>,
    clients: Vec<(Seat, Receiver)>,
    /// Somebody has subscribed to its very topic.
    is_subscribed: bool,
}

#[derive(Default)]
pub struct Outlets {
    by_user: HashMap<u64, Outlet>,
    /// Those that have lines.
    filled: Vec<u64>,
    /// Somebody has subscribed to every user's topic.
    has_wildcard: bool,
    seen_subscriptions: Option<u64>,
    pub bytes: usize,
    pub deliveries: u64,
}

impl Outlet {
    fn is_used(&self) -> bool {
        self.is_subscribed || !self.clients.is_empty() || !self.lines.is_empty()
    }
}

impl Sink for Outlets {
    #[inline]
    fn deliver(&mut self, user: u64, line: &[u8]) {
        let outlet =
            if self.has_wildcard { Some(self.by_user.entry(user).or_default()) } else { self.by_user.get_mut(&user) };
        let Some(outlet) = outlet else { return };
        if outlet.lines.is_empty() {
            self.filled.push(user);
        }
        outlet.lines.extend_from_slice(line);
        (self.bytes, self.deliveries) = (self.bytes + line.len(), self.deliveries + 1);
    }

    fn deliver_to_all(&mut self, line: &[u8]) -> usize {
        let users = self.by_user.iter().filter(|(_, outlet)| outlet.is_subscribed || !outlet.clients.is_empty());
        let users = Vec::from_iter(users.map(|(user, _)| *user));
        users.iter().for_each(|&user| self.deliver(user, line));
        users.len()
    }
}

impl Outlets {
    pub fn take_in(&mut self, changes: Vec<Change>, bus: &Bus) {
        for (key, user, client) in changes {
            let outlet = self.by_user.entry(user).or_default();
            outlet.clients.retain(|(other, _)| *other != key);
            outlet.clients.extend(client.map(|client| (key, client)));
            if !outlet.is_used() {
                self.by_user.remove(&user);
            }
        }
        let routes = bus.routes();
        let (version, filters) = routes.filters_under(PREFIX);
        if self.seen_subscriptions.replace(version) != Some(version) {
            self.by_user.values_mut().for_each(|outlet| outlet.is_subscribed = false);
            self.has_wildcard = false;
            for filter in filters {
                self.has_wildcard |= topic::has_wildcard(filter);
                if let Some(user) = topic::split_level(filter).1.and_then(|id| id.parse().ok()) {
                    self.by_user.entry(user).or_default().is_subscribed = true;
                }
            }
            self.by_user.retain(|_, outlet| outlet.is_used());
        }
    }

    /// Returns how many clients were cut off for reading too slowly.
    pub fn hand_over(&mut self, bus: &Bus) -> u64 {
        let mut cut_off = 0;
        for user in self.filled.drain(..) {
            let Some(outlet) = self.by_user.get_mut(&user) else { continue };
            let lines = std::mem::take(&mut outlet.lines);
            if self.has_wildcard || outlet.is_subscribed {
                let (topic, routes) = (format!("{PREFIX}/{user}"), bus.routes());
                let mut courier = Courier::new(&routes, None);
                for line in lines.split_inclusive(|&byte| byte == b'\n') {
                    courier.deliver(Message::new(&topic, line.trim_ascii_end(), Qos::AtLeastOnce));
                }
            }
            for ((_, client), lines) in outlet.clients.iter().zip(std::iter::repeat_n(lines, outlet.clients.len())) {
                cut_off += u64::from(!client.send(lines));
            }
            if !outlet.is_used() {
                self.by_user.remove(&user);
            }
        }
        self.bytes = 0;
        cut_off
    }

    /// Whether the source is faster than all who read. Then waiting delays nobody, and going on would cut them all off.
    pub fn is_source_ahead(&self, elsewhere: Vec<Pace>) -> bool {
        let paces = self.by_user.values().flat_map(|outlet| &outlet.clients).map(|(_, client)| client.pace());
        paces.chain(elsewhere).min() == Some(Pace::Behind)
    }
}
