//! The time that a `delay` names: seconds since 1970, a duration, or a day and a time in the server's zone.

use jiff::Timestamp;
use jiff::civil::{Time, Weekday};
use jiff::tz::TimeZone;
use messaging_core::clock::{self, Millis};
use std::time::Duration;

pub fn parse_duration(text: &str) -> Option<Duration> {
    humantime::parse_duration(&text.to_lowercase()).ok()
}

pub fn parse(text: &str, now: Millis, zone: &TimeZone) -> Option<Millis> {
    let text = text.to_lowercase();
    match text.parse::<i64>() {
        Ok(seconds) => seconds.checked_mul(1000).filter(|&time| time >= now - 1000),
        Err(_) => parse_duration(text.trim_start_matches("in "))
            .map(|delay| clock::after(now, delay))
            .or_else(|| day_and_time(&text, now, zone)),
    }
}

fn day_and_time(text: &str, now: Millis, zone: &TimeZone) -> Option<Millis> {
    let local = zone.to_datetime(Timestamp::from_millisecond(now).ok()?);
    let (mut day, mut clock) = (None, String::new());
    for word in text.split([' ', ',']).filter(|word| !["", "at", "on", "next"].contains(word)) {
        let mut weekdays = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"].into_iter();
        match (word, weekdays.position(|name| word.len() >= 3 && name.starts_with(word))) {
            ("today", _) => day = Some(local.date()),
            ("tomorrow", _) => day = local.date().tomorrow().ok(),
            (_, Some(index)) => day = local.date().nth_weekday(1, Weekday::Monday.wrapping_add(index as i64)).ok(),
            _ => clock.push_str(word),
        }
    }
    let time = if clock.is_empty() { day.map(|_| local.time())? } else { time_of_day(&clock)? };
    let day = day.or_else(|| if time > local.time() { Some(local.date()) } else { local.date().tomorrow().ok() })?;
    Some(zone.to_timestamp(day.to_datetime(time)).ok()?.as_millisecond())
}

fn time_of_day(text: &str) -> Option<Time> {
    let text = if text == "noon" { "12pm" } else { text };
    let half = text.strip_suffix("am").map(|digits| (digits, 0)).or(text.strip_suffix("pm").map(|digits| (digits, 12)));
    let (hour, minute) = match half {
        Some((digits, _)) => digits.split_once(':').unwrap_or((digits, "0")),
        None => text.split_once(':')?,
    };
    let hour: i8 = hour.parse().ok().filter(|hour| half.is_none() || (1..=12).contains(hour))?;
    Time::new(half.map_or(hour, |(_, offset)| hour % 12 + offset), minute.parse().ok()?, 0, 0).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_forms_that_ntfy_documents_are_read() {
        let time = |text: &str| text.parse::<Timestamp>().unwrap().as_millisecond();
        let saturday = time("2027-01-02T12:00:00Z");
        for (text, expected) in [
            ("1798894800", Some("2027-01-02T13:00:00Z")),
            ("30m", Some("2027-01-02T12:30:00Z")),
            ("1 day", Some("2027-01-03T12:00:00Z")),
            ("8:30pm", Some("2027-01-02T20:30:00Z")),
            ("10am", Some("2027-01-03T10:00:00Z")),
            ("tomorrow, 3pm", Some("2027-01-03T15:00:00Z")),
            ("Tuesday, 12 AM", Some("2027-01-05T00:00:00Z")),
            ("13pm", None),
            ("5", None),
            ("soon", None),
        ] {
            assert_eq!(parse(text, saturday, &TimeZone::UTC), expected.map(time), "{text}");
        }
    }
}
