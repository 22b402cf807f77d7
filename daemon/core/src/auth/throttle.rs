//! The brake on guessing passwords.
//!
//! Attempts for one user from one address take turns. After a few failures each new guess makes the next attempt
//! wait, but none is locked out: the right password still works from behind the same router.

use super::secrets::Digest;
use dashmap::DashMap;
use std::collections::VecDeque;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use tokio::sync::Mutex;
use tokio::time::Instant;

const FREE_FAILURES: u32 = 10;
const PAUSE: Duration = Duration::from_millis(100);
/// While the brake is on, attempts beyond this many waiting ones are turned away unchecked.
const MAX_WAITING: usize = 1024;
const FORGET_AFTER: Duration = Duration::from_secs(300);
const MAX_GATES: usize = 65_536;
const REMEMBERED_MISTAKES: usize = 4;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Right,
    Wrong,
    Throttled,
}

#[derive(Default)]
struct Gate {
    record: Mutex<Record>,
    braking: AtomicBool,
}

#[derive(Default)]
struct Record {
    failures: u32,
    last_guess: Option<Instant>,
    /// A device that repeats one wrong password is not guessing, and makes nobody wait.
    mistakes: VecDeque<Digest>,
}

impl Record {
    fn is_stale(&self) -> bool {
        self.last_guess.is_none_or(|time| time.elapsed() >= FORGET_AFTER)
    }
}

#[derive(Default)]
pub(super) struct Throttle {
    gates: DashMap<(IpAddr, i64), Arc<Gate>>,
}

impl Throttle {
    /// Runs `check` in its turn. It yields `None` if it could not be done.
    pub async fn attempt(
        &self,
        (from, user_id): (IpAddr, i64),
        password: Digest,
        check: impl Future<Output = Option<bool>>,
    ) -> Verdict {
        let key = (network(from), user_id);
        let gate = self.gates.entry(key).or_default().clone();
        let verdict = gate.attempt(password, check).await;
        drop(gate);
        let unused =
            |gate: &Arc<Gate>| Arc::strong_count(gate) == 1 && gate.record.try_lock().is_ok_and(|r| r.is_stale());
        self.gates.remove_if(&key, |_, gate| unused(gate));
        if verdict != Verdict::Right && self.gates.len() > MAX_GATES {
            // Forgetting all but the worst keeps this rare.
            self.gates.retain(|_, gate| {
                Arc::strong_count(gate) > 1 || (gate.braking.load(Ordering::Relaxed) && !unused(gate))
            });
        }
        verdict
    }
}

impl Gate {
    async fn attempt(self: &Arc<Self>, password: Digest, check: impl Future<Output = Option<bool>>) -> Verdict {
        if self.braking.load(Ordering::Relaxed) && Arc::strong_count(self) > MAX_WAITING + 1 {
            return Verdict::Throttled;
        }
        let mut record = self.record.lock().await;
        if record.is_stale() {
            *record = Record::default();
            self.braking.store(false, Ordering::Relaxed);
        }
        if !record.mistakes.contains(&password) {
            if let Some(last_guess) = record.last_guess.filter(|_| self.braking.load(Ordering::Relaxed)) {
                tokio::time::sleep_until(last_guess + PAUSE).await;
            }
            match check.await {
                Some(true) => return Verdict::Right,
                None => return Verdict::Throttled,
                Some(false) => (),
            }
            record.mistakes.truncate(REMEMBERED_MISTAKES - 1);
            record.mistakes.push_front(password);
            record.last_guess = Some(Instant::now());
            self.braking.store(record.failures + 1 >= FREE_FAILURES, Ordering::Relaxed);
        }
        record.failures = record.failures.saturating_add(1);
        if record.failures > FREE_FAILURES { Verdict::Throttled } else { Verdict::Wrong }
    }
}

/// One IPv6 host commonly has a whole /64.
fn network(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn attempt(throttle: &Throttle, host: u8, user: i64, password: u8) -> (Verdict, Duration) {
        let start = Instant::now();
        let verdict = throttle.attempt(([127, 0, 0, host].into(), user), [password; 32], async { Some(password == 0) });
        (verdict.await, start.elapsed())
    }

    #[tokio::test(start_paused = true)]
    async fn guesses_slow_down_and_nobody_is_locked_out() {
        let throttle = Throttle::default();
        for guess in 1..=10 {
            assert_eq!(attempt(&throttle, 1, 1, guess).await, (Verdict::Wrong, Duration::ZERO));
        }
        assert_eq!(attempt(&throttle, 1, 1, 11).await, (Verdict::Throttled, PAUSE));
        assert_eq!(attempt(&throttle, 1, 2, 0).await, (Verdict::Right, Duration::ZERO));
        assert_eq!(attempt(&throttle, 2, 1, 0).await, (Verdict::Right, Duration::ZERO));
        assert_eq!(attempt(&throttle, 1, 1, 0).await, (Verdict::Right, PAUSE));
        tokio::time::advance(FORGET_AFTER).await;
        assert_eq!(attempt(&throttle, 1, 1, 0).await, (Verdict::Right, Duration::ZERO));
        assert!(throttle.gates.is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn one_repeated_mistake_makes_nobody_wait() {
        let throttle = Throttle::default();
        for _ in 0..100 {
            attempt(&throttle, 1, 1, 7).await;
        }
        assert_eq!(attempt(&throttle, 1, 1, 7).await, (Verdict::Throttled, Duration::ZERO));
        assert_eq!(attempt(&throttle, 1, 1, 0).await, (Verdict::Right, Duration::ZERO));
    }
}
