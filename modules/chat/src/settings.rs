//! A room's settings, and changes to them.

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use messaging_core::Refusal;
use messaging_core::clock::time_zone;
use messaging_core::clock::{self, Millis};
use messaging_core::http::present;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

const DAY: Millis = 86_400_000;
const MAX_TITLE_BYTES: usize = 256;
const MAX_DESCRIPTION_BYTES: usize = 4096;
/// Each read of history counts back this far.
const MAX_LAST: u32 = 100_000;
const MAX_RETENTION_SECONDS: f64 = 100.0 * 365.0 * 86_400.0;

/// How much of the past readers are shown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum History {
    #[default]
    All,
    /// This many messages.
    Last(u32),
    /// This many times 24 hours.
    Days(u16),
    Today,
    None,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub title: String,
    pub description: String,
    pub private: bool,
    pub opens_at: Option<Millis>,
    pub closes_at: Option<Millis>,
    pub history: History,
    pub retention: Option<Millis>,
    /// The daemon's own if `None`.
    pub time_zone: Option<String>,
}

impl Settings {
    fn zone(&self) -> TimeZone {
        self.time_zone.as_ref().and_then(|name| TimeZone::get(name).ok()).unwrap_or_else(TimeZone::system)
    }

    /// Events before this time are past the retention.
    pub fn kept_from(&self, now: Millis) -> Option<Millis> {
        self.retention.map(|retention| now - retention)
    }

    /// Events before this time are not shown as history.
    pub fn shown_from(&self, now: Millis) -> Option<Millis> {
        match self.history {
            History::Days(days) => Some(now - Millis::from(days) * DAY),
            History::Today => {
                let start =
                    Timestamp::from_millisecond(now).and_then(|now| now.to_zoned_datetime(self.zone()).start_of_day());
                Some(start.map_or(now, |start| start.timestamp().as_millisecond()))
            }
            History::All | History::Last(_) | History::None => None,
        }
    }

    pub fn check_open(&self, now: Millis) -> Result<(), Refusal> {
        let closed =
            |word, time| Err(Refusal::forbidden(format!("the room is closed {word} {}", clock::rfc3339(time))));
        match (self.opens_at, self.closes_at) {
            (Some(time), _) if now < time => closed("until", time),
            (_, Some(time)) if now >= time => closed("since", time),
            _ => Ok(()),
        }
    }
}

/// A field that is left out stays as it is, and null clears it.
#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = RoomSettings)]
pub struct Changes {
    title: Option<String>,
    description: Option<String>,
    /// Only members and managers know of a private room.
    private: Option<bool>,
    /// Replaces the members, but for the moderators.
    pub members: Option<Vec<String>>,
    /// Replaces the moderators, who are members too. The creator is the first.
    pub moderators: Option<Vec<String>>,
    /// A date or an RFC 3339 time, before which nobody can post.
    #[serde(default, deserialize_with = "present")]
    #[schema(value_type = Option<String>)]
    opens_at: Option<Option<String>>,
    /// The last date for posting, or the RFC 3339 time at which it ends.
    #[serde(default, deserialize_with = "present")]
    #[schema(value_type = Option<String>)]
    closes_at: Option<Option<String>>,
    history: Option<History>,
    /// Seconds after which a message is deleted.
    #[serde(default, deserialize_with = "present")]
    #[schema(value_type = Option<f64>)]
    retention: Option<Option<f64>>,
    /// Where dates and `today` begin. The daemon's own zone by default.
    #[serde(default, deserialize_with = "present")]
    #[schema(value_type = Option<String>)]
    time_zone: Option<Option<String>>,
}

impl Changes {
    pub fn applied_to(&self, old: &Settings) -> Result<Settings, Refusal> {
        let mut new = old.clone();
        for (name, given, most, setting) in [
            ("title", &self.title, MAX_TITLE_BYTES, &mut new.title),
            ("description", &self.description, MAX_DESCRIPTION_BYTES, &mut new.description),
        ] {
            match given {
                Some(text) if text.len() > most => {
                    return Err(Refusal::invalid(format!("`{name}` is over {most} bytes")));
                }
                Some(text) => setting.clone_from(text),
                None => (),
            }
        }
        new.private = self.private.unwrap_or(old.private);
        new.history = self.history.unwrap_or(old.history);
        if matches!(new.history, History::Last(count) if count > MAX_LAST) {
            return Err(Refusal::invalid(format!("`history.last` is at most {MAX_LAST}")));
        }
        if let Some(seconds) = self.retention {
            if seconds.is_some_and(|seconds| !(0.001..=MAX_RETENTION_SECONDS).contains(&seconds)) {
                return Err(Refusal::invalid("`retention` is seconds above 0 and up to 100 years, or null for ever"));
            }
            new.retention = seconds.map(|seconds| (seconds * 1000.0).round() as Millis);
        }
        if let Some(name) = &self.time_zone {
            name.as_deref().map(time_zone).transpose()?;
            new.time_zone.clone_from(name);
        }
        let zone = new.zone();
        for (name, given, is_end, setting) in [
            ("opens_at", &self.opens_at, false, &mut new.opens_at),
            ("closes_at", &self.closes_at, true, &mut new.closes_at),
        ] {
            let invalid = |text| Refusal::invalid(format!("`{name}` is {text:?}, which is no date or RFC 3339 time"));
            if let Some(given) = given {
                *setting =
                    given.as_ref().map(|text| moment(text, &zone, is_end).ok_or_else(|| invalid(text))).transpose()?;
            }
        }
        match (new.opens_at, new.closes_at) {
            (Some(start), Some(end)) if end <= start => Err(Refusal::invalid("`closes_at` must be after `opens_at`")),
            _ => Ok(new),
        }
    }
}

/// A time, or the start or end of a date.
fn moment(text: &str, zone: &TimeZone, is_end: bool) -> Option<Millis> {
    // `Date` would also read a whole time without an offset, and drop its hours.
    let Ok(date) = Date::strptime("%F", text) else { return text.parse().ok().map(Timestamp::as_millisecond) };
    let date = if is_end { date.tomorrow().ok()? } else { date };
    Some(date.to_zoned_datetime(zone.clone()).ok()?.timestamp().as_millisecond())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(text: &str) -> Millis {
        text.parse::<Timestamp>().unwrap().as_millisecond()
    }

    #[test]
    fn days_begin_and_end_in_the_rooms_zone() {
        let changes = r#"{"time_zone": "Europe/Berlin", "history": "today", "opens_at": "2027-03-28", "closes_at": "2027-03-28"}"#;
        let settings = serde_json::from_str::<Changes>(changes).unwrap().applied_to(&Settings::default()).unwrap();
        // The clocks go forward on that day.
        let (start, end) = (at("2027-03-27T23:00:00Z"), at("2027-03-28T22:00:00Z"));
        assert_eq!(
            [start - 1, start, end - 1, end].map(|now| settings.check_open(now).is_ok()),
            [false, true, true, false]
        );
        assert_eq!(settings.shown_from(end - 1), Some(start));
        assert_eq!(moment("2027-03-28T10:00", &TimeZone::UTC, false), None);
    }
}
