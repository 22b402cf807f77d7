//! A room's sessions, who is present, and its latest events. It does no I/O and reads no clock.

use crate::event::{Event, Kind};
use foldhash::HashMap;
use messaging_core::auth::Principal;
use messaging_core::clock::Millis;
use messaging_core::{Refusal, RefusalKind};
use std::collections::VecDeque;
use std::sync::Arc;

/// How long a session's position outlasts its last heartbeat.
pub const SESSION_LIFETIME: Millis = 300_000;
const MAX_SESSIONS: usize = 1000;
const MAX_SESSION_BYTES: usize = 128;
/// A reader who is further behind reads from disk, and misses joins, leaves and typing.
const RECENT_EVENTS: usize = 256;
const RECENT_BYTES: usize = 1 << 20;
const TYPING_INTERVAL: Millis = 2000;

/// How far a reader has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// Among the stored events.
    pub position: i64,
    /// Among the recent ones, stored or not.
    pub serial: u64,
}

/// A [`Place`] as another node can use it.
#[derive(serde::Serialize, serde::Deserialize)]
pub struct LastPoll {
    pub position: i64,
    pub arrived: i64,
    pub time: Millis,
}

struct Recent {
    serial: u64,
    /// The position of the stored event before it.
    previous: i64,
    event: Arc<Event>,
}

#[derive(Default)]
struct Session {
    /// Of its polls.
    place: Option<Place>,
    heartbeat: Millis,
    /// Open streams and waiting polls.
    holds: u32,
    has_left: bool,
}

struct Visitor {
    who: Principal,
    /// What was said after this position is no history to them.
    arrived: i64,
    sessions: HashMap<String, Session>,
    /// One of those makes them present.
    is_here: bool,
    /// The other nodes on which they are.
    nodes: Vec<i64>,
    is_present: bool,
    typed_at: Millis,
}

#[derive(Default)]
pub struct Live {
    /// The position of the latest stored event.
    pub last: i64,
    serial: u64,
    recent: VecDeque<Recent>,
    recent_bytes: usize,
    visitors: HashMap<i64, Visitor>,
    present_json: Option<Arc<str>>,
    /// Joins, leaves and typing that the bus has not had yet.
    pub unpublished: Vec<Arc<Event>>,
    /// Who has come to be present on this node, with where they arrived, or has ceased to be.
    pub unadvertised: Vec<(i64, Option<i64>)>,
}

impl Live {
    pub fn new(last: i64) -> Self {
        Live { last, ..Live::default() }
    }

    pub fn is_deserted(&self) -> bool {
        self.visitors.is_empty()
    }

    /// The present.
    pub fn place(&self) -> Place {
        Place { position: self.last, serial: self.serial }
    }

    pub fn handle_event(&mut self, event: Arc<Event>) {
        let is_taken_back = |old: &Event| match event.kind {
            Kind::Edit | Kind::Remove => old.id == event.id,
            Kind::Erase => old.user_id == event.user_id,
            kind => kind == Kind::Clear || kind == Kind::Deleted,
        };
        if event.kind != Kind::Message && event.position.is_some() {
            // Whoever has not had them finds the chain broken, and reads from disk.
            self.recent.retain(|old| !(old.event.has_text() && is_taken_back(&old.event)));
            self.recent_bytes = self.recent.iter().map(|old| old.event.json.len()).sum();
        }
        let previous = self.last;
        (self.last, self.serial) = (event.position.unwrap_or(previous), self.serial + 1);
        if self.is_deserted() {
            return;
        }
        self.recent_bytes += event.json.len();
        self.recent.push_back(Recent { serial: self.serial, previous, event });
        while (self.recent.len() > RECENT_EVENTS || self.recent_bytes > RECENT_BYTES)
            && let Some(old) = self.recent.pop_front()
        {
            self.recent_bytes -= old.event.json.len();
        }
    }

    /// The recent events that follow `place` without a hole, and are no older than `kept_from`.
    pub fn poll_events(&self, place: &mut Place, limit: usize, kept_from: Option<Millis>) -> Vec<Arc<Event>> {
        let (mut events, start) = (Vec::new(), self.recent.partition_point(|recent| recent.serial <= place.serial));
        for Recent { serial, previous, event } in self.recent.range(start..) {
            let is_new = event.position.is_none_or(|position| position > place.position);
            let is_expired = event.has_text() && kept_from.is_some_and(|time| event.time < time);
            if is_new && (*previous > place.position || is_expired || events.len() == limit) {
                break;
            }
            *place = Place { position: place.position.max(event.position.unwrap_or_default()), serial: *serial };
            events.extend(is_new.then(|| event.clone()));
        }
        events
    }

    /// A stream or a poll begins. Returns where the session's last poll stopped.
    pub fn hold(&mut self, who: &Principal, session: &str, now: Millis) -> Result<Option<Place>, Refusal> {
        if session.len() > MAX_SESSION_BYTES {
            return Err(Refusal::invalid(format!("`session` is over {MAX_SESSION_BYTES} bytes")));
        }
        let visitor = self.visitor(who);
        if visitor.sessions.len() >= MAX_SESSIONS && !visitor.sessions.contains_key(session) {
            let cause = format!("a user has at most {MAX_SESSIONS} sessions in a room; use one `session` for each tab");
            return Err(Refusal::new(RefusalKind::Full, cause));
        }
        let session = visitor.sessions.entry(session.into()).or_default();
        (session.holds, session.heartbeat, session.has_left) = (session.holds + 1, now, false);
        let (place, arrived) = (session.place, visitor.arrived);
        if !std::mem::replace(&mut visitor.is_here, true) {
            self.unadvertised.push((who.user.id, Some(arrived)));
        }
        self.join(who, now);
        Ok(place)
    }

    fn join(&mut self, who: &Principal, now: Millis) {
        if !std::mem::replace(&mut self.visitor(who).is_present, true) {
            self.announce(Kind::Join, who, now);
        }
    }

    pub fn arrive_elsewhere(&mut self, who: &Principal, node: i64, arrived: i64, now: Millis) {
        let visitor = self.visitor(who);
        visitor.nodes.push(node);
        visitor.arrived = visitor.arrived.min(arrived);
        self.join(who, now);
    }

    pub fn leave_elsewhere(&mut self, user_id: i64, node: i64) {
        self.visitors.entry(user_id).and_modify(|visitor| visitor.nodes.retain(|&other| other != node));
    }

    /// The session's next poll goes on from where one on another node stopped.
    pub fn adopt(&mut self, who: &Principal, session: String, poll: LastPoll, now: Millis) {
        let unseen = self
            .recent
            .iter()
            .find(|it| it.event.position.map_or(it.event.time > poll.time, |position| position > poll.position));
        let place = Place { position: poll.position, serial: unseen.map_or(self.serial, |it| it.serial - 1) };
        let visitor = self.visitor(who);
        visitor.arrived = visitor.arrived.min(poll.arrived);
        let session = visitor.sessions.entry(session).or_insert(Session { has_left: true, ..Session::default() });
        (session.place, session.heartbeat) = (Some(place), now);
    }

    fn visitor(&mut self, who: &Principal) -> &mut Visitor {
        self.visitors.entry(who.user.id).or_insert_with(|| Visitor {
            who: Principal::standing(who.user.clone(), &who.client),
            arrived: self.last,
            sessions: HashMap::default(),
            is_here: false,
            nodes: Vec::new(),
            is_present: false,
            typed_at: 0,
        })
    }

    fn session(&mut self, user_id: i64, name: &str) -> Option<&mut Session> {
        self.visitors.get_mut(&user_id)?.sessions.get_mut(name)
    }

    pub fn release(&mut self, user_id: i64, session: &str, now: Millis) {
        if let Some(session) = self.session(user_id, session) {
            (session.holds, session.heartbeat) = (session.holds.saturating_sub(1), now);
        }
    }

    pub fn remember(&mut self, user_id: i64, session: &str, place: Place) {
        self.session(user_id, session).into_iter().for_each(|session| session.place = Some(place));
    }

    /// The session lapses as soon as nothing holds it, and keeps its position.
    pub fn leave(&mut self, user_id: i64, session: &str) {
        self.session(user_id, session).into_iter().for_each(|session| session.has_left = true);
    }

    /// The polling sessions' users, names and positions.
    pub fn polls(&self) -> Vec<(Principal, String, i64)> {
        let sessions = self.visitors.values().flat_map(|visitor| visitor.sessions.iter().map(move |it| (visitor, it)));
        sessions
            .filter_map(|(visitor, (name, session))| Some((visitor.who.clone(), name.clone(), session.place?.position)))
            .collect()
    }

    /// Takes over the [`Live::polls`] of a deleted room of the same name, so that they learn of the gap.
    pub fn inherit(&mut self, polls: Vec<(Principal, String, i64)>, now: Millis) {
        for (who, name, position) in polls {
            let session =
                Session { place: Some(Place { position, serial: 0 }), heartbeat: now, holds: 0, has_left: true };
            self.visitor(&who).sessions.insert(name, session);
        }
    }

    pub fn arrival_of(&self, user_id: i64) -> Option<i64> {
        self.visitors.get(&user_id).map(|visitor| visitor.arrived)
    }

    /// Does nothing for somebody who is not present, or who said so a moment ago.
    pub fn handle_typing(&mut self, who: &Principal, now: Millis) {
        let visitor = self.visitors.get_mut(&who.user.id);
        if let Some(visitor) = visitor.filter(|visitor| visitor.is_present && now >= visitor.typed_at + TYPING_INTERVAL)
        {
            visitor.typed_at = now;
            self.announce(Kind::Typing, who, now);
        }
    }

    /// Ends the sessions that have been silent for `lapse`, and those of users who may no longer read.
    pub fn sweep(&mut self, now: Millis, lapse: Millis, may_read: impl Fn(&Principal) -> bool) {
        let mut left = Vec::new();
        self.visitors.retain(|_, visitor| {
            let is_within = |session: &Session, time| session.holds > 0 || now < session.heartbeat + time;
            let may_stay = may_read(&visitor.who);
            visitor.sessions.retain(|_, session| may_stay && is_within(session, SESSION_LIFETIME.max(lapse)));
            visitor.nodes.retain(|_| may_stay);
            if visitor.is_here
                && !visitor
                    .sessions
                    .values()
                    .any(|session| is_within(session, if session.has_left { 0 } else { lapse }))
            {
                visitor.is_here = false;
                self.unadvertised.push((visitor.who.user.id, None));
            }
            if visitor.is_present && !visitor.is_here && visitor.nodes.is_empty() {
                visitor.is_present = false;
                left.push(visitor.who.clone());
            }
            !visitor.sessions.is_empty() || visitor.is_present
        });
        left.iter().for_each(|who| self.announce(Kind::Leave, who, now));
        if self.is_deserted() {
            (self.recent, self.recent_bytes, self.visitors) = Default::default();
        }
    }

    fn announce(&mut self, kind: Kind, who: &Principal, now: Millis) {
        if !who.is_anonymous() {
            let event = Arc::new(Event::of_presence(kind, &who.user, now));
            self.present_json = None;
            self.unpublished.push(event.clone());
            self.handle_event(event);
        }
    }

    /// A JSON list with one entry for each user who is present, by name.
    pub fn present(&mut self) -> Arc<str> {
        let render = || {
            let present = self.visitors.values().filter(|visitor| visitor.is_present && !visitor.who.is_anonymous());
            let mut users = Vec::from_iter(present.map(|visitor| &visitor.who.user));
            users.sort_unstable_by_key(|user| &user.name);
            let entries = users.iter().map(|user| Present { user: user.name.to_string(), name: user.display_name() });
            serde_json::to_string(&Vec::from_iter(entries)).unwrap_or_default().into()
        };
        self.present_json.get_or_insert_with(render).clone()
    }
}

#[derive(serde::Serialize, utoipa::ToSchema)]
pub struct Present {
    user: String,
    /// Their display name.
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
}
