//! Who is acting, and what they may do right now.

use super::pattern::Names;
use super::roles::{Action, Reach, Rights};
use crate::bus::Owner;
use crate::{Refusal, topic};
use arc_swap::{ArcSwap, ArcSwapOption};
use compact_str::CompactString;
use parking_lot::RwLock;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

pub const ANONYMOUS_ID: i64 = 0;
const MAX_NAME_BYTES: usize = 128;

/// A user as connections and routing entries hold it. A change of roles shows through it at once.
pub struct User {
    pub id: i64,
    /// Empty for the anonymous user.
    pub name: CompactString,
    pub(super) rights: ArcSwap<Rights>,
    pub(super) existence: Credential,
    pub(super) display_name: ArcSwapOption<String>,
    pub(super) email: ArcSwapOption<String>,
    pub(super) owners: Owners,
}

/// The owners of `$` prefixes. All users share one list.
type Owners = Arc<RwLock<Vec<(&'static str, Arc<dyn Owner>)>>>;

impl User {
    pub(super) fn new(id: i64, name: &str, owners: Owners) -> Arc<Self> {
        let (rights, existence, display_name, email) = Default::default();
        Arc::new(User { id, name: name.into(), rights, existence, display_name, email, owners })
    }

    pub fn email(&self) -> Option<String> {
        self.email.load().as_deref().cloned()
    }

    pub fn display_name(&self) -> Option<String> {
        self.display_name.load().as_deref().cloned()
    }
}

/// Something that a login rests on and that can be taken away.
#[derive(Default)]
pub(super) struct Credential {
    revoked: AtomicBool,
    pub is_password: bool,
}

impl Credential {
    pub fn for_password() -> Self {
        Credential { is_password: true, ..Credential::default() }
    }

    pub fn set_revoked(&self, revoked: bool) {
        self.revoked.store(revoked, Ordering::Release);
    }

    pub fn holds(&self) -> bool {
        !self.revoked.load(Ordering::Acquire)
    }
}

/// A user, the client id they act under, and the password or token they logged in with.
#[derive(Clone)]
pub struct Principal {
    pub user: Arc<User>,
    /// Empty in protocols that have none.
    pub client: CompactString,
    pub(super) credential: Option<Arc<Credential>>,
}

impl Principal {
    /// For what outlasts a login, such as a stored subscription.
    pub fn standing(user: Arc<User>, client: &str) -> Self {
        Principal { user, client: client.into(), credential: None }
    }

    pub fn with_client(self, client: &str) -> Self {
        Principal { client: client.into(), ..self }
    }

    /// False once the user, or the password or token of this login, is gone.
    #[inline]
    pub fn is_valid(&self) -> bool {
        self.user.existence.holds() && self.credential.as_ref().is_none_or(|credential| credential.holds())
    }

    pub fn is_anonymous(&self) -> bool {
        self.user.id == ANONYMOUS_ID
    }

    pub fn is_admin(&self) -> bool {
        self.is_valid() && self.user.rights.load().admin
    }

    pub fn used_password(&self) -> bool {
        self.credential.as_ref().is_some_and(|credential| credential.is_password)
    }

    pub fn is_same_client(&self, other: Option<&Principal>) -> bool {
        other.is_some_and(|other| self.user.id == other.user.id && self.client == other.client)
    }

    #[inline]
    pub fn may(&self, action: Action, topic: &str) -> bool {
        let (rights, names) = (self.user.rights.load(), self.names());
        // An event about a topic is readable only by those who may read that topic.
        let may_know = |subject: String| rights.allow(action, &subject, names) && self.is_let_in_by_owner(&subject);
        self.is_valid() && rights.allow(action, topic, names) && topic::subject_of_event(topic).is_none_or(may_know)
    }

    /// Whether the owner of a topic, or of what an event is about, keeps nothing from them. Roles do not count.
    pub fn is_let_in(&self, topic: &str) -> bool {
        topic::is_plain(topic) || self.is_let_in_by_owner(topic::subject_of_event(topic).as_deref().unwrap_or(topic))
    }

    fn is_let_in_by_owner(&self, topic: &str) -> bool {
        let (owners, prefix) = (self.user.owners.read(), topic::split_level(topic).0);
        owners.iter().filter(|(name, _)| *name == prefix).all(|(_, owner)| owner.may_read(self, topic))
    }

    #[inline]
    pub fn check(&self, action: Action, topic: &str) -> Result<(), Refusal> {
        if self.may(action, topic) { Ok(()) } else { Err(self.refusal(action, topic)) }
    }

    /// How much of what the filter matches the action is allowed on.
    pub fn reach(&self, action: Action, filter: &str) -> Reach {
        if self.is_valid() { self.user.rights.load().reach(action, filter, self.names()) } else { Reach::None }
    }

    /// Refuses a filter under which the action is allowed nowhere.
    pub fn check_reach(&self, action: Action, filter: &str) -> Result<(), Refusal> {
        if self.reach(action, filter) == Reach::Some { Ok(()) } else { Err(self.refusal(action, filter)) }
    }

    #[cold]
    fn refusal(&self, action: Action, topic: &str) -> Refusal {
        let verb = match action {
            Action::Publish => "publish to",
            Action::Subscribe => "subscribe to",
            Action::Manage => "manage",
        };
        match self.is_anonymous() {
            true => Refusal::forbidden(format!("a client without a login may not {verb} {topic:?}")),
            false => Refusal::forbidden(format!("the user {:?} may not {verb} {topic:?}", self.user.name)),
        }
    }

    #[inline]
    fn names(&self) -> Names<'_> {
        match self.is_anonymous() {
            true => Names::default(),
            false => Names { user: Some(&self.user.name), client: Some(&self.client) },
        }
    }
}

impl std::fmt::Debug for Principal {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{:?} as {:?}", self.user.name, self.client)
    }
}

/// Whether the text can stand in a topic level without changing what a grant means.
pub(super) fn is_name(text: &str) -> bool {
    !text.is_empty() && !text.contains(|c: char| c.is_control() || matches!(c, '/' | '+' | '#' | '*' | ':'))
}

/// Checks the name of a user, a role, or anything else that becomes one level of a topic and of a URL.
pub fn check_name(name: &str, what: &str) -> Result<(), Refusal> {
    let cause = match name {
        _ if name.is_empty() || name.len() > MAX_NAME_BYTES => format!("must be 1 to {MAX_NAME_BYTES} bytes long"),
        _ if !is_name(name) => "must not contain / + # * : or control characters".into(),
        _ if name.trim() != name => "must not start or end with a space".into(),
        "." | ".." => "must not be . or ..".into(),
        _ => return Ok(()),
    };
    Err(Refusal::invalid(format!("the name of a {what} {cause}")))
}
