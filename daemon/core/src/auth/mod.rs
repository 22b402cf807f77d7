//! Users, tokens and roles: one set of logins and rights for every protocol.

mod accounts;
mod directory;
mod hashes;
mod jwt;
mod pattern;
mod principal;
mod roles;
mod secrets;
mod sessions;
mod sql;
mod throttle;

pub(crate) use accounts::{Accounts, ImportedUser, UserChange};
pub use accounts::{create_token, no_such_user};
pub(crate) use jwt::{JwtLogins, Verifier};
pub use principal::{ANONYMOUS_ID, Principal, User, check_name};
pub(crate) use roles::Roles;
pub use roles::{ADMIN, ANONYMOUS, Action, Grant, Reach, Role};
pub(crate) use secrets::token_digest;
pub use secrets::{loggable, random_bytes};
pub use sessions::SignOut;
pub(crate) use sessions::{LINK_LIFETIME, SESSION_LIFETIME};
pub(crate) use sql::{TokenRecord, UserRecord};

use crate::bus::Owner;
use crate::listen::Peer;
use directory::Directory;
use parking_lot::RwLock;
use secrets::Hasher;
use std::ops::Bound;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use throttle::{Throttle, Verdict};
use tokio::sync::watch;

const ENDED: &str = "the login was revoked, or has expired";
const CUT_OFF: &str = "this node is cut off from PostgreSQL; try again";

/// Why a login failed. The text is for the log; a client learns less, from [`LoginError::for_client`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LoginError {
    #[error("a login is required")]
    Required,
    #[error("there is no such user")]
    UnknownUser,
    #[error("the password or token is wrong")]
    Wrong,
    #[error("the token belongs to another user")]
    OthersToken,
    #[error("too many failed logins for this user from this address")]
    Throttled,
    #[error("{ENDED}")]
    Ended,
    #[error("{CUT_OFF}")]
    CutOff,
    #[error("{0}")]
    Jwt(&'static str),
}

impl LoginError {
    pub fn for_client(self) -> &'static str {
        match self {
            LoginError::Required => "a login is required: a user name with a password, or a token",
            LoginError::Throttled => "too many failed logins; check the password, and try again in a moment",
            LoginError::Ended => ENDED,
            LoginError::CutOff => CUT_OFF,
            LoginError::Jwt(cause) => cause,
            _ => "the user name, password or token is wrong",
        }
    }
}

/// A handle to the users.
#[derive(Clone)]
pub struct Auth(Arc<Shared>);

struct Shared {
    directory: RwLock<Directory>,
    hasher: Hasher,
    throttle: Throttle,
    jwt: Option<JwtLogins>,
    changed: watch::Sender<()>,
    links: sessions::Links,
    /// This node would not hear of a revocation.
    is_cut_off: AtomicBool,
}

impl Auth {
    pub(crate) fn new(roles: Roles, jwt: Option<JwtLogins>) -> Self {
        Auth(Arc::new(Shared {
            directory: RwLock::new(Directory::new(roles)),
            hasher: Hasher::new(),
            throttle: Throttle::default(),
            jwt,
            changed: watch::Sender::new(()),
            links: Default::default(),
            is_cut_off: Default::default(),
        }))
    }

    /// Logs in with a password or a token. With a token, the name may be empty.
    pub async fn login(&self, name: &str, secret: &[u8], peer: &Peer) -> Result<Principal, LoginError> {
        match self.login_with_token(secret).await {
            Ok(principal) if name.is_empty() || principal.user.name == name => return Ok(principal),
            Ok(_) => return Err(LoginError::OthersToken),
            // It may be a password that looks like a JWT.
            Err(LoginError::Jwt(_)) if self.record(name).is_some_and(|user| user.password_hash.is_some()) => (),
            Err(error @ LoginError::Jwt(_)) => return Err(error),
            Err(_) => (),
        }
        // A device with a certificate may still send a login that means nothing here.
        let has_password = || self.record(name).is_some_and(|user| user.password_hash.is_some());
        if let Some(principal) =
            self.certified(peer).filter(|it| (it.user.name == name && secret.is_empty()) || !has_password())
        {
            return Ok(principal);
        }
        let account = self.0.directory.read().accounts.get(name).map(|a| (a.user.clone(), a.password.clone()));
        // Where anybody gets in, there is no refusal to disguise. Elsewhere an unknown name is treated as a known one.
        if account.is_none() && self.without_secret(peer).is_ok() {
            return Err(if secrets::is_token(secret) { LoginError::Wrong } else { LoginError::UnknownUser });
        }
        let (user, password) = account.map_or((None, None), |(user, password)| (Some(user), password));
        let (hasher, from) = (&self.0.hasher, peer.address.ip());
        let fingerprint = hasher.fingerprint(password.as_ref().map_or(name, |password| &password.hash), secret);
        let check = async {
            let Some(password) = &password else {
                hasher.pretend().await;
                return Some(false);
            };
            if *password.known.lock() == Some(fingerprint) {
                return Some(true);
            }
            let right = hasher.verify(password.hash.clone(), secret.to_vec(), from).await?;
            if right {
                *password.known.lock() = Some(fingerprint);
            }
            Some(right)
        };
        // Unknown names share 4096 counts, so that they cannot fill the table.
        let name_digest = hasher.fingerprint(name, &[]);
        let key = user
            .as_ref()
            .map_or(-1 - i64::from(u16::from_le_bytes([name_digest[0], name_digest[1] % 16])), |user| user.id);
        match (self.0.throttle.attempt((from, key), fingerprint, check).await, user) {
            (Verdict::Throttled, _) => Err(LoginError::Throttled),
            (_, None) => Err(LoginError::UnknownUser),
            (verdict, Some(user)) => {
                let principal =
                    Principal { user, client: "".into(), credential: password.map(|p| p.credential.clone()) };
                Some(principal).filter(|it| verdict == Verdict::Right && it.is_valid()).ok_or(LoginError::Wrong)
            }
        }
    }

    /// With one of the daemon's own tokens, or a JWT.
    pub async fn login_with_token(&self, token: &[u8]) -> Result<Principal, LoginError> {
        if let Some(logins) = self.0.jwt.as_ref().filter(|_| token.starts_with(jwt::PREFIX.as_bytes())) {
            // Boxed, or every login's future would have its size.
            return Box::pin(self.login_with_jwt(logins, token)).await;
        }
        if !secrets::is_token(token) {
            return Err(LoginError::Wrong);
        }
        let found = self.0.directory.read().tokens.get(&secrets::token_digest(token)).cloned();
        let (user, credential) = found.ok_or(LoginError::Wrong)?;
        Ok(Principal { user, client: "".into(), credential: Some(credential) })
    }

    /// The login of a client that gives no password or token: its certificate's, or else that of `anonymous`.
    pub fn without_secret(&self, peer: &Peer) -> Result<Principal, LoginError> {
        self.certified(peer).map_or_else(|| self.anonymous(peer), Ok)
    }

    /// Never an admin: an authority for devices may well have signed the name `admin`.
    fn certified(&self, peer: &Peer) -> Option<Principal> {
        let user = self.user_by_id(peer.certified.filter(|_| peer.may_be_anonymous)?.get())?;
        Some(Principal::standing(user, "")).filter(|principal| !principal.is_admin())
    }

    fn anonymous(&self, peer: &Peer) -> Result<Principal, LoginError> {
        let directory = self.0.directory.read();
        let open = directory.roles.get(ANONYMOUS).and_then(|role| role.listeners.as_ref());
        match peer.may_be_anonymous
            && open.is_some_and(|listeners| listeners.0.iter().any(|it| it.socket == peer.listener))
        {
            true => Ok(Principal::standing(directory.anonymous.clone(), "")),
            false => Err(LoginError::Required),
        }
    }

    /// Whether a login made earlier would still be let in.
    pub fn check_again(&self, principal: &Principal, peer: &Peer) -> Result<(), LoginError> {
        if self.is_cut_off() {
            return Err(LoginError::CutOff);
        }
        let holds = principal.is_valid() && (!principal.is_anonymous() || self.anonymous(peer).is_ok());
        holds.then_some(()).ok_or(LoginError::Ended)
    }

    /// Whether this node has lost both PostgreSQL and other nodes, which may be going on without it.
    pub fn is_cut_off(&self) -> bool {
        self.0.is_cut_off.load(Ordering::Relaxed)
    }

    pub(crate) fn set_cut_off(&self, is_cut_off: bool) {
        if self.0.is_cut_off.swap(is_cut_off, Ordering::Relaxed) != is_cut_off {
            self.0.changed.send_replace(());
        }
    }

    /// Fires after any change to users, tokens or roles, so that open connections can be checked again.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.0.changed.subscribe()
    }

    pub fn user_by_id(&self, id: i64) -> Option<Arc<User>> {
        self.0.directory.read().by_id.get(&id).cloned()
    }

    /// Those that exist. Finding all before counting a reference to any lets the cache misses overlap.
    pub fn users_by_id<T>(&self, ids: impl IntoIterator<Item = (i64, T)>) -> Vec<(Arc<User>, T)> {
        let directory = self.0.directory.read();
        let find = |(id, tag)| Some((directory.by_id.get(&id).filter(|user| user.existence.holds())?, tag));
        Vec::from_iter(ids.into_iter().filter_map(find)).into_iter().map(|(user, tag)| (user.clone(), tag)).collect()
    }

    pub fn user_by_name(&self, name: &str) -> Option<Arc<User>> {
        self.0.directory.read().accounts.get(name).map(|account| account.user.clone())
    }

    pub fn user_ids(&self) -> Vec<i64> {
        self.0.directory.read().accounts.values().map(|account| account.user.id).collect()
    }

    /// The ids of the users who have a role: the first `limit` above `after`, in order.
    pub fn members(&self, role: &str, after: i64, limit: usize) -> Vec<i64> {
        let directory = self.0.directory.read();
        directory.members.get(role).into_iter().flat_map(|ids| ids.range(after + 1..)).take(limit).copied().collect()
    }

    pub(crate) fn record(&self, name: &str) -> Option<UserRecord> {
        self.0.directory.read().accounts.get(name).map(|account| account.record.clone())
    }

    /// Users in the order of their names.
    pub(crate) fn records(&self, prefix: &str, after: &str, limit: usize) -> Vec<UserRecord> {
        let directory = self.0.directory.read();
        let start = if after < prefix { Bound::Included(prefix) } else { Bound::Excluded(after) };
        let accounts = directory.accounts.range::<str, _>((start, Bound::Unbounded));
        accounts
            .take_while(|(name, _)| name.starts_with(prefix))
            .take(limit)
            .map(|(_, account)| account.record.clone())
            .collect()
    }

    /// Tokens in the order of their ids, each with its user's name.
    pub(crate) fn tokens(&self, after: i64, limit: usize) -> Vec<(String, TokenRecord)> {
        let directory = self.0.directory.read();
        let all =
            directory.accounts.iter().flat_map(|(name, account)| account.record.tokens.iter().map(move |t| (name, t)));
        let mut tokens = Vec::from_iter(all.filter(|(_, token)| token.id > after));
        tokens.sort_unstable_by_key(|(_, token)| token.id);
        tokens.into_iter().take(limit).map(|(name, token)| (name.clone(), token.clone())).collect()
    }

    pub(crate) fn user_count(&self) -> usize {
        self.0.directory.read().accounts.len()
    }

    pub(crate) fn roles(&self) -> Vec<(String, Role)> {
        let roles = &self.0.directory.read().roles;
        roles.names().filter_map(|name| Some((name.to_owned(), roles.get(name)?.clone()))).collect()
    }

    pub(crate) fn role_names(&self) -> Vec<String> {
        self.0.directory.read().roles.names().map(str::to_owned).collect()
    }

    /// Keeps the hash of an unchanged password, so that a script which sets it again disconnects nobody.
    pub(crate) async fn hash_password(&self, name: &str, password: String, peer: &Peer) -> Option<String> {
        if let Some(hash) = self.record(name).and_then(|record| record.password_hash)
            && self.0.hasher.verify(hash.clone(), password.clone().into(), peer.address.ip()).await?
        {
            return Some(hash);
        }
        self.0.hasher.hash(password).await
    }

    /// Events about topics under this prefix go only to those whom its owner lets read the topic.
    pub(crate) fn add_owner(&self, prefix: &'static str, owner: Arc<dyn Owner>) {
        self.0.directory.read().anonymous.owners.write().push((prefix, owner));
    }

    pub(crate) fn set_roles(&self, roles: Roles) {
        self.change(|directory| {
            directory.roles = roles;
            directory.apply_roles();
        });
    }

    fn change(&self, change: impl FnOnce(&mut Directory)) {
        change(&mut self.0.directory.write());
        self.0.changed.send_replace(());
    }
}

#[cfg(any(test, fuzzing))]
pub(crate) fn parse_for_fuzzing(text: &str, topic: &str) {
    hashes::Hash::parse(text);
    if let Ok(pattern) = pattern::Pattern::try_from(text.to_owned()) {
        let (names, wanted) =
            (pattern::Names { user: Some("ana"), client: Some(topic) }, pattern::TopicSet::of_filter(topic));
        pattern.matches(topic, names);
        pattern.topics(names).map(|granted| (granted.covers(&wanted), granted.intersect(&wanted)));
    }
}
