//! What a user has chosen, and what follows from that for one notification.

use crate::notifiers::Channel;
use crate::record::Priority;
use crate::resolver::{Offer, Policy};
use jiff::Timestamp;
use jiff::civil::Time;
use messaging_core::Refusal;
use messaging_core::auth::User;
use messaging_core::clock::{self, Millis};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use utoipa::ToSchema;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Preferences {
    /// By rule and notifier.
    pub choices: BTreeMap<String, BTreeMap<String, bool>>,
    pub quiet_hours: Option<QuietHours>,
    /// By notifier, for those that ask each user where to send.
    pub addresses: BTreeMap<String, String>,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct QuietHours {
    /// Such as 22:00.
    from: String,
    /// Such as 07:00.
    to: String,
    /// Such as Europe/Berlin.
    time_zone: String,
}

impl QuietHours {
    /// When they end, if they hold now.
    pub fn end(&self, now: Millis) -> Result<Option<Millis>, Refusal> {
        let time = |text: &str| {
            format!("{text:0>5}")
                .parse::<Time>()
                .map_err(|_| Refusal::invalid(format!("{text:?} is no time of day such as 22:00")))
        };
        let (from, to, zone) = (time(&self.from)?, time(&self.to)?, clock::time_zone(&self.time_zone)?);
        if from == to {
            return Err(Refusal::invalid("`from` and `to` must differ"));
        }
        let end = || {
            let local = zone.to_datetime(Timestamp::from_millisecond(now).ok()?);
            let (has_begun, has_ended) = (local.time() >= from, local.time() >= to);
            let holds = if from < to { has_begun && !has_ended } else { has_begun || !has_ended };
            let day = if has_ended { local.date().tomorrow().ok()? } else { local.date() };
            // When the clock is set back, the end comes twice.
            let end = zone.to_ambiguous_timestamp(day.to_datetime(to));
            let mut ends = [end.compatible(), end.later()].into_iter().flatten().map(Timestamp::as_millisecond);
            ends.find(|&end| holds && end > now)
        };
        Ok(end())
    }
}

pub enum Decision {
    Send,
    HoldUntil(Millis),
    /// The rule never offered to send it this way.
    Off(&'static str),
    /// It would have been sent, but for this.
    Skip(&'static str),
}

impl Preferences {
    pub fn choice(&self, rule: &str, notifier: &str) -> Option<bool> {
        self.choices.get(rule)?.get(notifier).copied()
    }

    pub fn is_on(&self, policy: &Policy, notifier: &str) -> bool {
        let offer = policy.offer(notifier);
        offer != Offer::Disabled && self.choice(&policy.name, notifier).unwrap_or(offer == Offer::Active)
    }

    pub fn decide(&self, policy: &Policy, channel: &Channel, user: &User, priority: Priority, now: Millis) -> Decision {
        if !self.is_on(policy, &channel.name) {
            return match policy.offer(&channel.name) {
                Offer::Active => Decision::Skip("the user has switched it off"),
                Offer::Offered => Decision::Off("it is offered, and the user has not switched it on"),
                Offer::Disabled => Decision::Off("the rule disables it"),
            };
        }
        if let Some(obstacle) = channel.notifier.obstacle(user, self.addresses.get(&channel.name).map(String::as_str)) {
            return Decision::Skip(obstacle);
        }
        let quiet_hours = self.quiet_hours.as_ref().filter(|_| priority != Priority::Urgent && !channel.is_place());
        quiet_hours.and_then(|hours| hours.end(now).ok()?).map_or(Decision::Send, Decision::HoldUntil)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quiet_hours_end_in_the_users_zone_across_midnight_and_changes_of_the_clock() {
        let time = |text: &str| text.parse::<Timestamp>().unwrap().as_millisecond();
        for (from, to, now, end) in [
            ("22:00", "7:00", "2027-01-02T20:59:59Z", None),
            ("22:00", "7:00", "2027-01-02T21:00:00Z", Some("2027-01-03T06:00:00Z")),
            ("22:00", "7:00", "2027-01-03T05:59:00Z", Some("2027-01-03T06:00:00Z")),
            ("22:00", "7:00", "2027-01-03T06:00:00Z", None),
            ("12:00", "14:00", "2027-01-03T11:30:00Z", Some("2027-01-03T13:00:00Z")),
            ("12:00", "14:00", "2027-01-03T13:30:00Z", None),
            ("22:00", "07:00", "2027-03-27T22:00:00Z", Some("2027-03-28T05:00:00Z")),
            ("22:00", "02:30", "2027-10-31T01:10:00Z", Some("2027-10-31T01:30:00Z")),
        ] {
            let hours = QuietHours { from: from.into(), to: to.into(), time_zone: "Europe/Berlin".into() };
            assert_eq!(hours.end(time(now)), Ok(end.map(time)), "{from} to {to} at {now}");
        }
    }
}
