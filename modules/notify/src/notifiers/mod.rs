//! The ways in which a notification leaves.

mod email;
mod letter;
mod local;
mod webhook;
mod webpush;

pub use letter::{Letter, Parcel, Templates};

use crate::config::{Kind, NotifierTable};
use crate::template::{Escape, Template};
use async_trait::async_trait;
use messaging_core::auth::{self, User};
use messaging_core::bus::Envelope;
use messaging_core::clock::{self, Millis};
use messaging_core::config::{self, Networks, Port, Review, Span};
use rustls::pki_types::CertificateDer;

pub const INBOX: &str = "inbox";
/// With the default backoff, about a day.
const MAX_ATTEMPTS: u32 = 150;
const BACKOFF: Span = Span::from_secs(1);
const MAX_BACKOFF: Span = Span::from_secs(600);

#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Addressee {
    /// It fires once for each event.
    Place,
    Person,
    /// A person, who says where.
    OwnAddress,
}

impl Addressee {
    fn of(template: &Template) -> Self {
        match (template.uses("address"), template.uses("user")) {
            (true, _) => Addressee::OwnAddress,
            (_, true) => Addressee::Person,
            _ => Addressee::Place,
        }
    }
}

pub enum Sent {
    Done,
    /// These two are still to be done, in the commit that records the delivery.
    Publish(Envelope),
    ToInbox {
        hops: u8,
    },
}

pub struct Failure {
    pub cause: String,
    /// Trying again would not help.
    pub is_lasting: bool,
    /// What an HTTP server has answered.
    pub status: Option<u16>,
}

impl Failure {
    pub fn passing(cause: impl ToString) -> Self {
        Failure { cause: cause.to_string(), is_lasting: false, status: None }
    }

    pub fn lasting(cause: impl ToString) -> Self {
        Failure { cause: cause.to_string(), is_lasting: true, status: None }
    }
}

#[async_trait]
pub trait Notifier: Send + Sync {
    fn addressee(&self) -> Addressee;

    /// Why it cannot reach this user.
    fn obstacle(&self, _user: &User, address: Option<&str>) -> Option<&'static str> {
        (self.addressee() == Addressee::OwnAddress && address.is_none())
            .then_some("the user has given no address for it")
    }

    /// Refuses an address that a user gives, if it is clear already that nothing can go there.
    fn check_address(&self, _address: &str) -> Result<(), String> {
        Ok(())
    }

    /// What is left of a user's address without the browsers that were signed out.
    fn without(&self, address: &str, _sessions: messaging_core::auth::SignOut) -> Option<String> {
        Some(address.into())
    }

    /// What a browser needs to make an address for it.
    fn public_key(&self, _service: &crate::Notifications) -> Option<String> {
        None
    }

    /// How many deliveries it has under way at most.
    fn at_once(&self) -> usize;

    /// A filter for the topics on which what it sends comes back to this daemon, as far as that can be known.
    fn output(&self, _config: &config::Config, _ports: &[Port]) -> Option<String> {
        None
    }

    /// Adds the address, and its own default for what no template has given. It sends nothing.
    fn compose(&self, letter: &Letter<'_>, parcel: &mut Parcel) -> Result<(), String>;

    async fn send(&self, letter: &Letter<'_>, parcel: Parcel) -> Result<Sent, Failure>;
}

/// A notifier with the settings that every type has.
pub struct Channel {
    pub name: String,
    pub kind: Kind,
    pub notifier: Box<dyn Notifier>,
    templates: Templates,
    max_attempts: i64,
    backoff: Millis,
    max_backoff: Millis,
}

/// A notifier's table while it is being read.
struct Reading<'a> {
    name: &'a str,
    table: &'a NotifierTable,
    known: Vec<&'a str>,
    allowed_networks: &'a Networks,
    review: &'a Review<'a>,
}

impl Reading<'_> {
    fn error(&self, key: &str, cause: impl std::fmt::Display) -> anyhow::Error {
        self.review.error(&["notifiers", self.name, key], cause)
    }

    fn required<T>(&self, key: &str, value: Option<T>) -> anyhow::Result<T> {
        value.ok_or_else(|| {
            self.error(key, format!("a notifier of the type {:?} needs this key", self.table.kind.name()))
        })
    }

    fn url(&self) -> anyhow::Result<String> {
        self.required(
            "url",
            self.review.secret(&["notifiers", self.name, "url"], &self.table.url, &self.table.url_file)?,
        )
    }

    fn template(&self, key: &str, source: &str, escape: Escape) -> anyhow::Result<Template> {
        Template::new(source, escape, &self.known).map_err(|cause| self.error(key, cause))
    }

    fn authorities(&self) -> anyhow::Result<Vec<CertificateDer<'static>>> {
        let Some(file) = &self.table.ca_file else { return Ok(Vec::new()) };
        let pem = self.review.read_file(&["notifiers", self.name, "ca_file"], file)?;
        messaging_core::tls::certificates(&pem).map_err(|cause| self.error("ca_file", cause))
    }
}

impl Channel {
    pub fn new(
        name: &str,
        table: &NotifierTable,
        wildcards: &[String],
        allowed_networks: &Networks,
        review: &Review<'_>,
    ) -> anyhow::Result<Self> {
        auth::check_name(name, "notifier").map_err(|refusal| review.error(&["notifiers", name], refusal))?;
        let reading =
            Reading { name, table, known: letter::known_variables(table.kind, wildcards), allowed_networks, review };
        if let Some(key) = table.stray_key() {
            return Err(reading.error(key, format!("a notifier of the type {:?} has no such key", table.kind.name())));
        }
        let notifier: Box<dyn Notifier> = match table.kind {
            Kind::Inbox => Box::new(local::Inbox),
            Kind::WebPush => Box::new(webpush::WebPush::new(&reading)?),
            Kind::Email => Box::new(email::Email::new(&reading)?),
            Kind::Webhook | Kind::Slack => Box::new(webhook::Webhook::new(&reading)?),
            Kind::Ntfy | Kind::Publish => Box::new(local::Publisher::new(&reading)?),
        };
        let time = |span: Option<Span>, default: Span| clock::after(0, span.unwrap_or(default).0);
        Ok(Channel {
            name: name.into(),
            kind: table.kind,
            notifier,
            templates: Templates::new(
                &table.templates,
                table.kind,
                wildcards,
                &["notifiers", name, "templates"],
                review,
            )?,
            max_attempts: table.max_attempts.map_or(MAX_ATTEMPTS, u32::from).into(),
            backoff: time(table.backoff, BACKOFF),
            max_backoff: time(table.max_backoff, MAX_BACKOFF),
        })
    }

    pub fn is_place(&self) -> bool {
        self.notifier.addressee() == Addressee::Place
    }

    /// How long to wait after this many attempts. `None` if they are used up.
    pub fn wait_after(&self, attempts: i64) -> Option<Millis> {
        let wait = self.backoff.saturating_mul(1 << (attempts - 1).clamp(0, 40));
        (attempts < self.max_attempts).then_some(wait.min(self.max_backoff.max(self.backoff)))
    }

    pub fn compose(&self, letter: &Letter<'_>) -> Result<Parcel, String> {
        let mut parcel = letter.fill()?;
        self.notifier.compose(letter, &mut parcel)?;
        Ok(parcel)
    }
}
