//! What happens in a room, and its JSON.

use jiff::Timestamp;
use jiff::tz::TimeZone;
use messaging_core::auth::{ANONYMOUS_ID, Auth, User};
use messaging_core::clock::{Millis, Time};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use std::fmt::Write;
use utoipa::ToSchema;

/// The first five are stored, under these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = ChatEventType)]
pub enum Kind {
    Message = 0,
    Edit = 1,
    Remove = 2,
    Clear = 3,
    /// A user was removed, with all that they wrote.
    Erase = 4,
    /// The room is gone.
    Deleted,
    /// Events up to this one's cursor were missed, and can no longer be read.
    Gap,
    Join,
    Leave,
    Typing,
}

impl Kind {
    pub fn from_stored(number: i64) -> Self {
        [Kind::Message, Kind::Edit, Kind::Remove, Kind::Clear, Kind::Erase][number.clamp(0, 4) as usize]
    }
}

#[derive(Clone)]
pub struct Message {
    pub id: i64,
    /// [`ANONYMOUS_ID`] for the daemon too.
    pub user_id: i64,
    pub time: Millis,
    pub text: String,
    pub data: Option<String>,
    pub reply_to: Option<i64>,
    pub hook: Option<String>,
    pub edited_at: Option<Millis>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = ChatEvent)]
pub struct View<'a> {
    r#type: Kind,
    /// The message's id, where the event is about one. Null for joins, leaves and typing.
    id: Option<i64>,
    /// The place to resume after. Joins, leaves and typing have none.
    #[serde(skip_serializing_if = "Option::is_none")]
    cursor: Option<i64>,
    /// Null for the daemon, and for a client without a login.
    user: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    user_id: Option<i64>,
    /// The user's display name.
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    time: Time,
    /// A message or an edit also has `removable`, and with `tz` it has `local_date` and `local_time`.
    #[serde(flatten)]
    content: Option<Content<'a>>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = ChatContent)]
struct Content<'a> {
    text: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<serde_json::Value>)]
    data: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reply_to: Option<i64>,
    /// The name of the webhook that posted it.
    #[serde(skip_serializing_if = "Option::is_none")]
    webhook: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    edited_at: Option<Time>,
}

/// An event, encoded once for all its readers.
#[derive(Clone, Serialize, Deserialize)]
pub struct Event {
    pub kind: Kind,
    pub position: Option<i64>,
    /// The message that it is about, or else its position.
    pub id: Option<i64>,
    pub user_id: Option<i64>,
    pub time: Millis,
    /// Without what differs between readers.
    pub json: String,
}

impl From<View<'_>> for Event {
    fn from(view: View<'_>) -> Self {
        let json = serde_json::to_string(&view).unwrap_or_default();
        Event { kind: view.r#type, position: view.cursor, id: view.id, user_id: view.user_id, time: view.time.0, json }
    }
}

impl<'a> View<'a> {
    fn new(r#type: Kind, user: Option<&'a User>, time: Millis) -> Self {
        let user = user.filter(|user| user.id != ANONYMOUS_ID);
        let (name, user_id) = (user.and_then(User::display_name), user.map(|user| user.id));
        let user = user.map(|user| user.name.as_str());
        View { r#type, id: None, cursor: None, user, user_id, name, time: Time(time), content: None }
    }
}

impl Event {
    /// A message, or an edit of it.
    pub fn of_message(auth: &Auth, kind: Kind, position: i64, message: &Message) -> Self {
        let content = Content {
            text: &message.text,
            data: message.data.as_ref().and_then(|json| serde_json::from_str(json).ok()),
            reply_to: message.reply_to,
            webhook: message.hook.as_deref(),
            edited_at: message.edited_at.map(Time),
        };
        let user = auth.user_by_id(message.user_id);
        let view = View::new(kind, user.as_deref(), message.time);
        View { id: Some(message.id), cursor: Some(position), content: Some(content), ..view }.into()
    }

    /// An event without text. `target` is the message that is removed, or the user who is erased.
    pub fn of_change(kind: Kind, position: i64, target: Option<i64>, time: Millis) -> Self {
        let (id, user_id) = if kind == Kind::Erase { (None, target) } else { (target, None) };
        View { id: id.or(Some(position)), cursor: Some(position), user_id, ..View::new(kind, None, time) }.into()
    }

    pub fn of_presence(kind: Kind, user: &User, time: Millis) -> Self {
        View::new(kind, Some(user), time).into()
    }

    pub fn has_text(&self) -> bool {
        matches!(self.kind, Kind::Message | Kind::Edit)
    }

    /// Appends its JSON as this reader sees it.
    pub fn write(&self, viewer: &Viewer, out: &mut String) {
        if !self.has_text() {
            return out.push_str(&self.json);
        }
        out.push_str(&self.json[..self.json.len() - 1]);
        if let (Some(zone), Ok(time)) = (&viewer.zone, Timestamp::from_millisecond(self.time)) {
            let time = zone.to_datetime(time);
            let _ = write!(out, r#","local_date":"{}","local_time":"{:.0}""#, time.date(), time.time());
        }
        let removable = viewer.moderates || (viewer.author.is_some() && viewer.author == self.user_id);
        out.push_str(if removable { r#","removable":true}"# } else { r#","removable":false}"# });
    }
}

/// What makes an event read differently for one reader.
#[derive(Clone)]
pub struct Viewer {
    pub moderates: bool,
    /// The reader's id, if they may remove their own messages.
    pub author: Option<i64>,
    pub zone: Option<TimeZone>,
}

impl Viewer {
    pub fn json(&self, event: &Event) -> String {
        let mut json = String::with_capacity(event.json.len() + 20);
        event.write(self, &mut json);
        json
    }

    pub fn list<'a>(&self, events: impl IntoIterator<Item = &'a Event>) -> String {
        format!("[{}]", Vec::from_iter(events.into_iter().map(|event| self.json(event))).join(","))
    }
}
