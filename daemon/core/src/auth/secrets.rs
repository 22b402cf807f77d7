//! Making and checking passwords and tokens.

use super::hashes::Hash;
use argon2::Argon2;
use argon2::password_hash::PasswordHasher;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use sha2::{Digest as _, Sha256};
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use tokio::sync::{Semaphore, oneshot};

const TOKEN_PREFIX: &str = "mdt_";
/// Tokens that were imported from ntfy start with it, and have 32 characters.
const NTFY_PREFIX: &str = "tk_";
/// Each hash takes 19 MiB while it runs.
const MAX_HASHES_AT_ONCE: usize = 4;
const LANES: usize = 64;

pub(crate) type Digest = [u8; 32];

pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the system has a source of randomness");
    bytes
}

pub(super) fn new_token() -> String {
    format!("{TOKEN_PREFIX}{}", URL_SAFE_NO_PAD.encode(random_bytes::<24>()))
}

pub(super) fn is_token(text: &[u8]) -> bool {
    text.starts_with(TOKEN_PREFIX.as_bytes()) || (text.starts_with(NTFY_PREFIX.as_bytes()) && text.len() == 32)
}

/// Tokens are random, so a fast hash protects them as well as a slow one would.
pub(crate) fn token_digest(token: &[u8]) -> Digest {
    Sha256::digest(token).into()
}

/// Text from a client as it may be logged: a token that was typed in the wrong field is left out.
pub fn loggable(text: &str) -> &str {
    if text.contains(TOKEN_PREFIX) || is_token(text.trim().as_bytes()) || text.contains(super::jwt::PREFIX) {
        "(a token)"
    } else {
        text
    }
}

/// Runs argon2 on threads of low priority, a few at once.
pub(super) struct Hasher {
    slots: Arc<Semaphore>,
    /// An address queues in its own lane first, so that one flood cannot fill the queue for the slots.
    lanes: [Semaphore; LANES],
    lane_of: RandomState,
    key: [u8; 32],
    last_micros: Arc<AtomicU64>,
}

impl Hasher {
    pub fn new() -> Self {
        let at_once = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_HASHES_AT_ONCE);
        Hasher {
            slots: Arc::new(Semaphore::new(at_once)),
            lanes: std::array::from_fn(|_| Semaphore::new(at_once)),
            lane_of: RandomState::new(),
            key: random_bytes(),
            last_micros: Arc::new(20_000.into()),
        }
    }

    /// A fast digest that means nothing outside this process, to recognise a password that was checked before.
    pub fn fingerprint(&self, hash: &str, password: &[u8]) -> Digest {
        Sha256::new().chain_update(self.key).chain_update(hash).chain_update(password).finalize().into()
    }

    pub async fn hash(&self, password: String) -> Option<String> {
        self.run(move || Some(Argon2::default().hash_password(password.as_bytes()).ok()?.to_string())).await?
    }

    /// `None` if the check could not be run.
    pub async fn verify(&self, hash: String, password: Vec<u8>, from: IpAddr) -> Option<bool> {
        let _lane = self.lanes[self.lane_of.hash_one(from) as usize % LANES].acquire().await.ok()?;
        self.run(move || Hash::parse(&hash).is_some_and(|hash| hash.verify(&password))).await
    }

    /// Takes as long as a check does, so that the time of a refusal does not tell which users exist.
    pub async fn pretend(&self) {
        tokio::time::sleep(Duration::from_micros(self.last_micros.load(Ordering::Relaxed).min(250_000))).await;
    }

    async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        let slot = self.slots.clone().acquire_owned().await.ok()?;
        let (last_micros, (sender, receiver)) = (self.last_micros.clone(), oneshot::channel());
        // A thread of its own, because one whose priority was lowered cannot get it back.
        let thread = std::thread::Builder::new().name("argon2".into()).spawn(move || {
            let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), 10);
            let start = Instant::now();
            let result = work();
            last_micros.store(start.elapsed().as_micros() as u64, Ordering::Relaxed);
            drop((sender.send(result), slot));
        });
        thread.ok()?;
        receiver.await.ok()
    }
}
