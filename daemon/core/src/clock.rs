//! Wall-clock time as it is stored: milliseconds since 1970.

use crate::Refusal;
use jiff::tz::TimeZone;
use std::time::Duration;

pub type Millis = i64;

pub fn now() -> Millis {
    jiff::Timestamp::now().as_millisecond()
}

pub fn after(time: Millis, delay: Duration) -> Millis {
    time.saturating_add(delay.as_millis().try_into().unwrap_or(i64::MAX))
}

pub fn after_seconds(time: Millis, seconds: u32) -> Millis {
    after(time, Duration::from_secs(seconds.into()))
}

/// How long it is until `time`; zero if that has passed.
pub fn until(time: Millis) -> Duration {
    Duration::from_millis(time.saturating_sub(now()).max(0).unsigned_abs())
}

pub fn time_zone(name: &str) -> Result<TimeZone, Refusal> {
    TimeZone::get(name).map_err(|_| Refusal::invalid(format!("{name:?} is no time zone such as Europe/Berlin or UTC")))
}

pub fn rfc3339(time: Millis) -> String {
    Time(time).to_string()
}

/// A time that prints in RFC 3339.
#[derive(Clone, Copy, utoipa::ToSchema)]
#[schema(value_type = String, format = DateTime)]
pub struct Time(pub Millis);

impl std::fmt::Display for Time {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{:.3}", jiff::Timestamp::from_millisecond(self.0).unwrap_or(jiff::Timestamp::MAX))
    }
}

impl<'de> serde::Deserialize<'de> for Time {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let time: jiff::Timestamp = String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)?;
        Ok(Time(time.as_millisecond()))
    }
}

impl serde::Serialize for Time {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Notices when the wall clock is set.
pub(crate) struct JumpWatch {
    wall: Millis,
    steady: std::time::Instant,
}

impl JumpWatch {
    /// A time server corrects less than this without a jump.
    const TOLERANCE: Millis = 1000;

    pub fn new() -> Self {
        JumpWatch { wall: now(), steady: std::time::Instant::now() }
    }

    /// As [`until`], had the clock not been set since it was last read.
    pub fn until(&self, time: Millis) -> Duration {
        Duration::from_millis(time.saturating_sub(self.wall).max(0).unsigned_abs())
            .saturating_sub(self.steady.elapsed())
    }

    /// The time, and by how much the clock has jumped since the last call.
    pub fn read(&mut self) -> (Millis, Option<Millis>) {
        let before = std::mem::replace(self, JumpWatch::new());
        let jump = self.wall - after(before.wall, self.steady - before.steady);
        (self.wall, Some(jump).filter(|jump| jump.abs() > Self::TOLERANCE))
    }
}
