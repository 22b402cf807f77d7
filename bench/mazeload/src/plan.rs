//! Builds, before any socket opens, the bytes to send and the bytes each client must get.

use crate::options::Options;

pub struct Plan {
    /// The source's bytes, already shuffled.
    pub stream: Vec<u8>,
    pub clients: Vec<Expected>,
    pub deliveries: u64,
}

pub struct Expected {
    pub user: u32,
    pub bytes: Vec<u8>,
}

/// SplitMix64: small, and the same on every platform.
struct Rng(u64);

impl Rng {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mut z = self.0;
        z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^= z >> 31;
        ((u128::from(z) * bound as u128) >> 64) as usize
    }

    fn shuffle<T>(&mut self, items: &mut [T]) {
        for i in (1..items.len()).rev() {
            items.swap(i, self.below(i + 1));
        }
    }
}

#[derive(Clone, Copy)]
enum Event {
    Broadcast,
    Private(u32, u32),
    Follow(u32, u32),
    Unfollow(u32, u32),
    Status(u32),
}

impl Event {
    fn write(self, sequence: u64, line_end: &[u8], out: &mut Vec<u8>) {
        let (letter, ids) = match self {
            Event::Broadcast => (b'B', [None, None]),
            Event::Private(from, to) => (b'P', [Some(from), Some(to)]),
            Event::Follow(from, to) => (b'F', [Some(from), Some(to)]),
            Event::Unfollow(from, to) => (b'U', [Some(from), Some(to)]),
            Event::Status(from) => (b'S', [Some(from), None]),
        };
        write_decimal(sequence, out);
        out.extend_from_slice(&[b'|', letter]);
        for id in ids.into_iter().flatten() {
            out.push(b'|');
            write_decimal(id.into(), out);
        }
        out.extend_from_slice(line_end);
    }
}

fn write_decimal(mut n: u64, out: &mut Vec<u8>) {
    let start = out.len();
    loop {
        out.push(b'0' + (n % 10) as u8);
        n /= 10;
        if n == 0 {
            break;
        }
    }
    out[start..].reverse();
}

/// Who follows whom. Both tables are indexed by user id; index 0 is unused.
struct Graph {
    users: u32,
    followers: Vec<Vec<u32>>,
    followees: Vec<Vec<u32>>,
    /// The users who follow at least one other.
    active: Vec<u32>,
}

impl Graph {
    fn new(users: u32) -> Self {
        let empty = vec![Vec::new(); users as usize + 1];
        Graph { users, followers: empty.clone(), followees: empty, active: Vec::new() }
    }

    /// Draws the next event and applies it. An impossible follow or unfollow is drawn again.
    fn step(&mut self, rng: &mut Rng) -> Event {
        loop {
            let event = match rng.below(10_000) {
                0 => Some(Event::Broadcast),
                1..1_500 => {
                    let (from, to) = self.two_users(rng);
                    Some(Event::Private(from, to))
                }
                1_500..3_000 => self.follow(rng),
                3_000..4_500 => self.unfollow(rng),
                _ => Some(Event::Status(self.one_user(rng))),
            };
            if let Some(event) = event {
                return event;
            }
        }
    }

    fn one_user(&self, rng: &mut Rng) -> u32 {
        rng.below(self.users as usize) as u32 + 1
    }

    fn two_users(&self, rng: &mut Rng) -> (u32, u32) {
        let first = self.one_user(rng);
        let other = rng.below(self.users as usize - 1) as u32 + 1;
        (first, other + u32::from(other >= first))
    }

    fn follow(&mut self, rng: &mut Rng) -> Option<Event> {
        let (from, to) = self.two_users(rng);
        let followees = &mut self.followees[from as usize];
        if followees.contains(&to) {
            return None;
        }
        if followees.is_empty() {
            self.active.push(from);
        }
        followees.push(to);
        self.followers[to as usize].push(from);
        Some(Event::Follow(from, to))
    }

    fn unfollow(&mut self, rng: &mut Rng) -> Option<Event> {
        let slot = rng.below(self.active.len());
        let from = *self.active.get(slot)?;
        let followees = &mut self.followees[from as usize];
        let to = followees.swap_remove(rng.below(followees.len()));
        if followees.is_empty() {
            self.active.swap_remove(slot);
        }
        self.followers[to as usize].retain(|&user| user != from);
        Some(Event::Unfollow(from, to))
    }
}

impl Plan {
    pub fn build(o: &Options) -> Plan {
        let mut rng = Rng(o.seed);
        let mut connected: Vec<u32> = (1..=o.users).collect();
        rng.shuffle(&mut connected);
        connected.truncate(o.clients as usize);

        let mut client_of = vec![None; o.users as usize + 1];
        let mut clients = Vec::new();
        for &user in &connected {
            client_of[user as usize] = Some(clients.len());
            let bytes = Vec::new();
            clients.push(Expected { user, bytes });
        }

        let mut graph = Graph::new(o.users);
        let (mut stream, mut text, mut spans) = (Vec::new(), Vec::new(), Vec::new());
        let (mut sequence, mut deliveries) = (0, 0);
        while sequence < o.events {
            let size = (rng.below(o.max_batch as usize) as u64 + 1).min(o.events - sequence);
            for _ in 0..size {
                sequence += 1;
                // A closing broadcast shows every client that the whole stream was handled.
                let event = if sequence == o.events { Event::Broadcast } else { graph.step(&mut rng) };
                let start = text.len();
                event.write(sequence, o.line_end(), &mut text);
                spans.push(start..text.len());

                let audience: &[u32] = match &event {
                    Event::Broadcast => &connected,
                    Event::Private(_, to) | Event::Follow(_, to) => std::slice::from_ref(to),
                    Event::Unfollow(..) => &[],
                    Event::Status(from) => &graph.followers[*from as usize],
                };
                for index in audience.iter().filter_map(|&u| client_of[u as usize]) {
                    clients[index].bytes.extend_from_slice(&text[start..]);
                    deliveries += 1;
                }
            }
            rng.shuffle(&mut spans);
            for span in spans.drain(..) {
                stream.extend_from_slice(&text[span]);
            }
            text.clear();
        }
        Plan { stream, clients, deliveries }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stream(args: &str) -> String {
        let o = Options::parse(args.split(' ').map(String::from)).unwrap();
        String::from_utf8(Plan::build(&o).stream).unwrap()
    }

    fn sequences(stream: &str) -> Vec<u64> {
        let first_field = |line: &str| line.split('|').next().unwrap().parse().unwrap();
        stream.lines().map(first_field).collect()
    }

    #[test]
    fn the_seed_fixes_the_stream() {
        assert_eq!(stream("--events 500"), stream("--events 500"));
        assert_ne!(stream("--events 500"), stream("--events 500 --seed 1"));
    }

    #[test]
    fn every_number_is_sent_once_and_within_its_batch() {
        let all: Vec<u64> = (1..=5000).collect();
        assert_eq!(sequences(&stream("--events 5000 --max-batch 1")), all);
        let mut sent = sequences(&stream("--events 5000 --max-batch 20"));
        assert_ne!(sent, all);
        assert!(sent.iter().zip(&all).all(|(a, b)| a.abs_diff(*b) < 20));
        sent.sort();
        assert_eq!(sent, all);
    }

    #[test]
    fn the_mix_is_as_documented() {
        let text = stream("--events 200000");
        for (kind, share) in [("|P", 0.15), ("|F", 0.15), ("|U", 0.15), ("|S", 0.55)] {
            let seen = text.matches(kind).count() as f64 / 200_000.0;
            assert!((seen - share).abs() < 0.005, "{kind}: {seen}");
        }
        assert!((5..50).contains(&text.matches("|B").count()));
    }
}
