//! Mail over SMTP.

use super::letter::joined;
use super::{Addressee, Failure, Letter, Notifier, Parcel, Reading, Sent};
use crate::template::{Escape, Template};
use async_trait::async_trait;
use lettre::message::header::{ContentType, HeaderName, HeaderValue};
use lettre::message::{Mailbox, Mailboxes, MultiPart};
use lettre::transport::smtp::authentication::Credentials;
use lettre::transport::smtp::client::{Certificate, CertificateStore, Tls, TlsParameters};
use lettre::{AsyncSmtpTransport, AsyncTransport, Message, Tokio1Executor};
use messaging_core::auth::User;
use reqwest::Url;
use rustls::pki_types::CertificateDer;
use std::net::IpAddr;
use std::sync::OnceLock;
use std::time::Duration;

/// Mail servers limit the connections of one client.
const AT_ONCE: usize = 4;
const TIMEOUT: Duration = Duration::from_secs(60);

type Transport = AsyncSmtpTransport<Tokio1Executor>;
type Securing = fn(TlsParameters) -> Tls;

pub struct Email {
    host: String,
    port: u16,
    /// `None` for no TLS.
    secure: Option<Securing>,
    authorities: Vec<CertificateDer<'static>>,
    login: Option<Credentials>,
    from: Mailbox,
    to: Option<Template>,
    /// Made on first use, since its pool needs a running daemon.
    transport: OnceLock<Result<Transport, String>>,
}

impl Email {
    pub(super) fn new(reading: &Reading<'_>) -> anyhow::Result<Self> {
        let table = reading.table;
        let bad_url = || {
            reading.error(
                "url",
                "it must be smtp://HOST:PORT, with ?tls=required or ?tls=off if needed, or smtps://HOST:PORT",
            )
        };
        let url = Url::parse(&reading.url()?).map_err(|_| bad_url())?;
        let host = url.host_str().ok_or_else(bad_url)?.trim_matches(['[', ']']).to_owned();
        let is_local =
            host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback());
        let (secure, port): (Option<Securing>, _) = match (url.scheme(), url.query()) {
            ("smtps", None) => (Some(Tls::Wrapper), 465),
            ("smtp", None) if is_local && table.ca_file.is_none() => (None, 25),
            ("smtp", Some("tls=off")) => (None, 25),
            ("smtp", None | Some("tls=required")) => (Some(Tls::Required), 587),
            _ => return Err(bad_url()),
        };
        let decoded = |text| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
        let password =
            reading.review.secret(&["notifiers", reading.name, "password"], &table.password, &table.password_file)?;
        let user = table.user.clone().or(Some(decoded(url.username())).filter(|user| !user.is_empty()));
        let login = match (user, password.or(url.password().map(decoded))) {
            (Some(user), Some(password)) => Some(Credentials::new(user, password)),
            (None, None) => None,
            _ => return Err(reading.error("user", "a login needs both `user` and `password`")),
        };
        let no_address = |key| {
            reading.error(key, "it must be an address such as alerts@example.org, or Alerts <alerts@example.org>")
        };
        if table.to.as_ref().is_some_and(|to| !to.contains('{') && to.parse::<Mailboxes>().is_err()) {
            return Err(no_address("to"));
        }
        Ok(Email {
            host,
            port: url.port().unwrap_or(port),
            secure,
            authorities: reading.authorities()?,
            login,
            from: reading.required("from", table.from.as_ref())?.parse().map_err(|_| no_address("from"))?,
            to: table.to.as_ref().map(|to| reading.template("to", to, Escape::Mailbox)).transpose()?,
            transport: OnceLock::new(),
        })
    }

    fn connect(&self) -> Result<Transport, lettre::transport::smtp::Error> {
        let mut builder = Transport::builder_dangerous(&self.host).port(self.port).timeout(Some(TIMEOUT));
        if let Some(secure) = self.secure {
            let store = if self.authorities.is_empty() { CertificateStore::Default } else { CertificateStore::None };
            let mut tls = TlsParameters::builder(self.host.clone()).certificate_store(store);
            for authority in &self.authorities {
                tls = tls.add_root_certificate(Certificate::from_der(authority.to_vec())?);
            }
            builder = builder.tls(secure(tls.build_rustls()?));
        }
        Ok(self.login.iter().cloned().fold(builder, |builder, login| builder.credentials(login)).build())
    }

    fn message(&self, letter: &Letter<'_>, parcel: Parcel) -> anyhow::Result<Message> {
        let id = format!("<{}@{}>", letter.id(), self.from.email.domain());
        let mut builder = Message::builder().from(self.from.clone()).subject(parcel.title).message_id(Some(id));
        for mailbox in parcel.to.parse::<Mailboxes>()? {
            builder = builder.to(mailbox);
        }
        // RFC 3834, and RFC 8058.
        let mut headers = vec![("Auto-Submitted", "auto-generated".to_owned())];
        if let Some(url) = letter.unsubscribe_url() {
            headers.extend([
                ("List-Unsubscribe", format!("<{url}>")),
                ("List-Unsubscribe-Post", "List-Unsubscribe=One-Click".into()),
            ]);
        }
        for (name, value) in headers {
            builder = builder.raw_header(HeaderValue::dangerous_new_pre_encoded(
                HeaderName::new_from_ascii_str(name),
                value.clone(),
                value,
            ));
        }
        Ok(match parcel.html {
            Some(html) => builder.multipart(MultiPart::alternative_plain_html(parcel.body, html))?,
            None => builder.header(ContentType::TEXT_PLAIN).body(parcel.body)?,
        })
    }
}

#[async_trait]
impl Notifier for Email {
    fn addressee(&self) -> Addressee {
        self.to.as_ref().map_or(Addressee::Person, Addressee::of)
    }

    fn obstacle(&self, user: &User, address: Option<&str>) -> Option<&'static str> {
        let is_missing = match &self.to {
            None => user.email().is_none(),
            Some(_) => self.addressee() == Addressee::OwnAddress && address.is_none(),
        };
        is_missing.then_some("the user has no email address")
    }

    fn check_address(&self, address: &str) -> Result<(), String> {
        let to = self
            .to
            .iter()
            .map(|to| to.render_leniently(&minijinja::context! { address }))
            .collect::<Result<String, _>>()?;
        to.parse::<Mailboxes>().map(drop).map_err(|_| "it is no email address".into())
    }

    fn at_once(&self) -> usize {
        AT_ONCE
    }

    fn compose(&self, letter: &Letter<'_>, parcel: &mut Parcel) -> Result<(), String> {
        parcel.to = match &self.to {
            Some(to) => to.render(letter.variables()).map_err(|cause| format!("`to`: {cause}"))?,
            None => letter.user.as_ref().and_then(|user| user.email()).unwrap_or_default(),
        };
        if !parcel.has_own_body {
            let text = if parcel.body.is_empty() { &parcel.title } else { &parcel.body };
            parcel.body = joined(&[Some(text), letter.record.content.url.as_deref()], "\n\n");
        }
        if let Some(url) = letter.unsubscribe_url().filter(|url| !parcel.body.contains(url)) {
            parcel.body += &format!("\n\n-- \nTo get no more of these mails: {url}\n");
        }
        if let Some((html, url)) = parcel
            .html
            .as_mut()
            .zip(letter.unsubscribe_url())
            .filter(|(html, url)| !url.rsplit('/').take(1).all(|token| html.contains(token)))
        {
            let end = html.rfind("</body>").unwrap_or(html.len());
            html.insert_str(end, &format!(r#"<p><small><a href="{url}">Unsubscribe</a></small></p>"#));
        }
        Ok(())
    }

    async fn send(&self, letter: &Letter<'_>, parcel: Parcel) -> Result<Sent, Failure> {
        let message = self
            .message(letter, parcel)
            .map_err(|cause| Failure::lasting(format!("the mail has no valid address: {cause}")))?;
        let transport = self
            .transport
            .get_or_init(|| self.connect().map_err(|error| error.to_string()))
            .as_ref()
            .map_err(Failure::lasting)?;
        // The library's own time limit covers only connecting.
        match tokio::time::timeout(TIMEOUT, transport.send(message)).await {
            Ok(Ok(_)) => Ok(Sent::Done),
            Ok(Err(error)) => Err(Failure { cause: error.to_string(), is_lasting: error.is_permanent(), status: None }),
            Err(_) => Err(Failure::passing("the mail server did not answer in time")),
        }
    }
}
