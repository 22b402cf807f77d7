//! The line protocol: mailboxes, posts and jobs from `nc`.

pub mod parser;
mod writes;

use crate::QueueService;
use crate::address::{Address, Kind};
use crate::follower::Follower;
use crate::job::Job;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream, SelectAll};
use messaging_core::auth::{self, LoginError, Principal};
use messaging_core::bus::Allowance;
use messaging_core::listen::{Listener, Peer, Stream};
use messaging_core::{Error, Refusal, RefusalKind};
use parser::{Parser, Request, Verb};
use std::collections::{BTreeSet, VecDeque};
use std::fmt::Write;
use std::io;
use std::sync::Arc;
use std::time::Duration;

/// Replies go out once they have grown to this, and otherwise when the input has been handled.
const WRITE_BYTES: usize = 256 << 10;
/// Long enough to type a login by hand.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_LINE_BEFORE_LOGIN: usize = 4096;
const MAX_SUBSCRIPTIONS: usize = 1000;
const POSTS_PER_READ: usize = 256;

pub fn serve(service: &Arc<QueueService>, listener: Listener) {
    let shared = service.clone();
    listener.serve(&service.context, move |stream, peer| {
        let (service, who) = (shared.clone(), shared.context.auth.without_secret(&peer).ok().map(Arc::new));
        let (parser, out, posts, topics) = Default::default();
        shared.context.tasks.spawn(Session { service, stream, peer, who, parser, out, posts, topics }.run());
    });
}

/// Whether the connection goes on.
type Flow = std::ops::ControlFlow<()>;

struct Session {
    service: Arc<QueueService>,
    stream: Stream,
    peer: Peer,
    who: Option<Arc<Principal>>,
    parser: Parser,
    out: String,
    /// The `POST` lines of its subscriptions.
    posts: SelectAll<BoxStream<'static, Result<String, Error>>>,
    topics: BTreeSet<Address>,
}

fn error_line(out: &mut String, code: &str, sentence: &str) {
    let _ = write!(out, "ERR {code} ");
    out.extend(sentence.chars().map(|c| if c.is_control() { ' ' } else { c }));
    out.push('\n');
}

fn refuse(out: &mut String, error: &Error) {
    error_line(out, error.code(), &error.to_string());
}

/// `id text` and a line break.
fn post_line(out: &mut String, post: &Job) {
    let _ = write!(out, "{} ", post.head.id);
    parser::escape(out, post.content.body());
    out.push('\n');
}

impl Session {
    async fn run(mut self) {
        if self.converse().await.is_ok() && self.flush().await.is_ok() {
            self.stream.close_with(&self.service.context, b"").await;
        }
    }

    async fn converse(&mut self) -> io::Result<()> {
        let context = self.service.context.clone();
        let (mut changes, login_deadline) = (context.auth.changes(), tokio::time::Instant::now() + LOGIN_TIMEOUT);
        let mut transfer = context.transfers.begin();
        loop {
            self.flush().await?;
            if let Err(refusal) = transfer.hold(self.parser.held_bytes()) {
                refuse(&mut self.out, &refusal.into());
                return Ok(());
            }
            let (code, reason) = tokio::select! {
                input = self.stream.read_some() => match self.read(input?).await? {
                    Flow::Continue(()) => continue,
                    Flow::Break(()) => return Ok(()),
                },
                Some(lines) = self.posts.next() => match lines {
                    Ok(lines) => {
                        self.out = lines;
                        continue;
                    }
                    // An ERR among the posts would be taken for the answer to a request.
                    Err(error) => (error.code(), error.to_string()),
                },
                _ = changes.changed() => match self.who.as_ref().map(|who| context.auth.check_again(who, &self.peer)) {
                    Some(Err(error @ LoginError::CutOff)) => ("store_failed", error.to_string()),
                    Some(Err(_)) => ("unauthorized", "the login was revoked".into()),
                    _ => continue,
                },
                () = tokio::time::sleep_until(login_deadline), if self.who.is_none() => ("timeout", "no AUTH came in time".into()),
                () = context.stopping.cancelled() => ("stopping", "the daemon is stopping".into()),
            };
            error_line(&mut self.out, code, &reason);
            return Ok(());
        }
    }

    async fn flush(&mut self) -> io::Result<()> {
        self.stream.send(std::mem::take(&mut self.out).as_bytes()).await
    }

    async fn read(&mut self, buffer: Vec<u8>) -> io::Result<Flow> {
        if buffer.is_empty() {
            let last = self.parser.finish().into_iter().collect();
            return self.handle(last).await.map(|_| Flow::Break(()));
        }
        if let Err(error) = self.service.context.catch_up().await.map_err(Error::from) {
            error_line(&mut self.out, error.code(), &error.to_string());
            return Ok(Flow::Break(()));
        }
        let mut input = &buffer[..];
        while !input.is_empty() {
            let limit = self.service.config.load().line.max_line_size.bytes();
            let mut requests = VecDeque::new();
            self.parser.feed(&mut input, if self.who.is_some() { limit } else { MAX_LINE_BEFORE_LOGIN }, &mut requests);
            if self.handle(requests).await?.is_break() {
                return Ok(Flow::Break(()));
            }
        }
        Ok(Flow::Continue(()))
    }

    async fn handle(&mut self, mut requests: VecDeque<Request>) -> io::Result<Flow> {
        while let Some(request) = requests.pop_front() {
            let outcome = match (request, self.who.clone()) {
                (Request::UnknownVerb, _) => {
                    error_line(&mut self.out, "unknown_verb", &parser::unknown_verb_advice());
                    return Ok(Flow::Break(()));
                }
                (Request::Known(Verb::Quit, _), _) => return Ok(Flow::Break(())),
                (Request::Known(Verb::Auth, arguments), _) => {
                    self.log_in(&arguments[0], &arguments[1]).await;
                    Ok(())
                }
                (_, None) => {
                    error_line(&mut self.out, "unauthorized", "log in first: AUTH, a user, and a password or token");
                    Ok(())
                }
                (Request::Invalid(refusal), _) => Err(refusal.into()),
                (Request::Known(Verb::GetPosts, arguments), Some(who)) => self.list_posts(who, &arguments[0]).await,
                (Request::Known(Verb::Subscribe, arguments), Some(who)) => self.subscribe(who, &arguments[0]).await,
                (request, Some(who)) => {
                    requests.push_front(request);
                    writes::run(&self.service, who, &mut requests, &mut self.out).await
                }
            };
            if let Err(error) = outcome {
                refuse(&mut self.out, &error);
                // The commit held other requests too, which must not be left without an answer.
                if matches!(error, Error::Store(_)) {
                    return Ok(Flow::Break(()));
                }
            }
            if self.out.len() >= WRITE_BYTES {
                self.flush().await?;
            }
        }
        Ok(Flow::Continue(()))
    }

    /// Whether it works or not, the login before it ends, with its subscriptions.
    async fn log_in(&mut self, name: &str, secret: &str) {
        let auth = &self.service.context.auth;
        (self.posts, self.topics) = Default::default();
        match auth.login(name, secret.as_bytes(), &self.peer).await {
            Ok(who) => {
                self.who = Some(Arc::new(who));
                self.out.push_str("OK\n");
            }
            Err(cause) => {
                tracing::warn!(user = ?auth::loggable(name), address = %self.peer.address, %cause, "a login on the line protocol failed");
                self.who = auth.without_secret(&self.peer).ok().map(Arc::new);
                let code = if cause == LoginError::Throttled { "too_many_logins" } else { "unauthorized" };
                error_line(&mut self.out, code, cause.for_client());
            }
        }
    }

    /// The count comes first, so the whole list is gathered before any of it is sent.
    async fn list_posts(&mut self, who: Arc<Principal>, name: &str) -> Result<(), Error> {
        let (address, mut allowance) =
            (Address::new(Kind::Posts, name)?, Allowance::new(self.service.context.budget.clone()));
        let (mut lines, mut count, mut next) = (String::new(), 0, Some(0));
        while let Some(after) = next {
            if !allowance.admits(lines.len()) {
                let cause = "the posts are more than `limits.reader_buffer` holds; read them in pages over HTTP";
                return Err(Refusal::new(RefusalKind::TooLarge, cause).into());
            }
            let page = self.service.read(&who, &address, after, 1000).await?;
            page.jobs.iter().for_each(|post| post_line(&mut lines, post));
            (count, next) = (count + page.jobs.len(), page.next);
        }
        let _ = write!(self.out, "OK {count}\n{lines}");
        // The allowance is given back once this is written. A failure shows at the next read.
        let _ = self.flush().await;
        Ok(())
    }

    async fn subscribe(&mut self, who: Arc<Principal>, name: &str) -> Result<(), Error> {
        let address = Address::new(Kind::Posts, name)?;
        if !self.topics.contains(&address) {
            if self.topics.len() == MAX_SUBSCRIPTIONS {
                return Err(Refusal::new(
                    RefusalKind::Full,
                    format!("a connection has at most {MAX_SUBSCRIPTIONS} subscriptions"),
                )
                .into());
            }
            let follower = Follower::new(&self.service, who, address.clone(), None).await?;
            self.posts.push(
                stream::unfold(follower, async |mut follower| Some((next_lines(&mut follower).await, follower)))
                    .boxed(),
            );
            self.topics.insert(address);
        }
        self.out.push_str("OK\n");
        Ok(())
    }
}

async fn next_lines(follower: &mut Follower) -> Result<String, Error> {
    let (mut lines, mut name) = (String::new(), String::new());
    parser::escape(&mut name, follower.address.name().as_bytes());
    let start = format!("POST {} ", name.replace(' ', "\\x20"));
    for post in follower.next(POSTS_PER_READ).await? {
        lines.push_str(&start);
        post_line(&mut lines, &post);
    }
    Ok(lines)
}
