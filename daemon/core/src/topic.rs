//! Topic names and filters, in MQTT's grammar.

use crate::Refusal;

pub const MAX_BYTES: usize = 65_535;
pub const MAX_LEVELS: usize = 200;
/// The longest topic or filter that can be the key of a row. PostgreSQL indexes nothing much longer.
pub const MAX_STORED_BYTES: usize = 2048;

/// Checks a topic that a message is published to.
pub fn check_name(topic: &str) -> Result<(), Refusal> {
    // [MQTT-4.7.0-1]
    match check_text(topic, "topic")? {
        true => Err(Refusal::invalid("a topic must not contain the wildcards + and #")),
        false => Ok(()),
    }
}

/// Checks a filter that is subscribed to.
pub fn check_filter(filter: &str) -> Result<(), Refusal> {
    check_text(filter, "filter")?;
    let mut levels = filter.split('/').peekable();
    while let Some(level) = levels.next() {
        // [MQTT-4.7.1-1], [MQTT-4.7.1-2]
        if level.len() > 1 && has_wildcard(level) {
            return Err(Refusal::invalid("in a filter, + and # must each be a whole level"));
        }
        if level == "#" && levels.peek().is_some() {
            return Err(Refusal::invalid("in a filter, # must be the last level"));
        }
    }
    Ok(())
}

/// Checks what names and filters have in common, in one pass, and says whether it saw a wildcard.
fn check_text(text: &str, what: &str) -> Result<bool, Refusal> {
    let (mut slashes, mut unusual, mut wildcard) = (0u32, false, false);
    for byte in text.bytes() {
        slashes += u32::from(byte == b'/');
        unusual |= !(b' '..=b'~').contains(&byte);
        wildcard |= (byte == b'+') | (byte == b'#');
    }
    let problem = match text.len() {
        0 => "must not be empty".into(),
        length if length > MAX_BYTES => format!("must be at most {MAX_BYTES} bytes long"),
        _ if unusual && text.contains(is_disallowed) => "must not contain control characters or non-characters".into(),
        _ if slashes as usize >= MAX_LEVELS => format!("must have at most {MAX_LEVELS} levels"),
        _ => return Ok(wildcard),
    };
    Err(Refusal::invalid(format!("a {what} {problem}")))
}

/// A receiver may treat these as malformed (MQTT 5, 1.5.4), so one such topic could cut off its subscribers.
fn is_disallowed(character: char) -> bool {
    character.is_control() || matches!(character, '\u{fdd0}'..='\u{fdef}') || character as u32 & 0xfffe == 0xfffe
}

/// Checks that a topic or filter is short enough to be stored; `what` names it for the user.
pub fn check_storable(text: &str, what: &str) -> Result<(), Refusal> {
    match text.len() {
        ..=MAX_STORED_BYTES => Ok(()),
        _ => Err(Refusal::invalid(format!("{what} must be at most {MAX_STORED_BYTES} bytes long"))),
    }
}

pub fn has_wildcard(filter: &str) -> bool {
    filter.bytes().any(|byte| byte == b'+' || byte == b'#')
}

/// Whether the topic is outside the `$` prefixes.
pub fn is_plain(topic: &str) -> bool {
    !topic.starts_with('$')
}

/// For an event about a topic, `$events/PREFIX/NAME/KIND`, that topic: `$PREFIX/NAME`.
#[inline]
pub fn subject_of_event(topic: &str) -> Option<String> {
    let (subject, _kind) = topic.strip_prefix("$events/")?.rsplit_once('/')?;
    subject.contains('/').then(|| format!("${subject}"))
}

/// The first level, and what follows it if anything does.
#[inline]
pub fn split_level(topic: &str) -> (&str, Option<&str>) {
    // Levels are short, so a plain loop beats the set-up of `split_once`.
    match topic.bytes().position(|byte| byte == b'/') {
        Some(slash) => (&topic[..slash], Some(&topic[slash + 1..])),
        None => (topic, None),
    }
}

pub fn matches(filter: &str, topic: &str) -> bool {
    // [MQTT-4.7.2-1]
    if !is_plain(topic) && is_plain(filter) {
        return false;
    }
    let mut levels = topic.split('/');
    for wanted in filter.split('/') {
        if wanted == "#" {
            return true;
        }
        if !levels.next().is_some_and(|level| wanted == "+" || wanted == level) {
            return false;
        }
    }
    levels.next().is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_examples_of_the_specification_match() {
        for (filter, topic, expected) in [
            ("sport/tennis/player1/#", "sport/tennis/player1", true),
            ("sport/tennis/player1/#", "sport/tennis/player1/score/wimbledon", true),
            ("sport/tennis/+", "sport/tennis/player1/ranking", false),
            ("sport/+", "sport", false),
            ("sport/+", "sport/", true),
            ("+/+", "/finance", true),
            ("+", "/finance", false),
            ("#", "$SYS/uptime", false),
            ("+/monitor/Clients", "$SYS/monitor/Clients", false),
            ("$SYS/monitor/+", "$SYS/monitor/Clients", true),
            ("Sport", "sport", false),
        ] {
            assert_eq!(matches(filter, topic), expected, "{filter} against {topic}");
        }
    }

    #[test]
    fn bad_names_and_filters_are_refused_with_the_cause() {
        let cause = |result: Result<(), Refusal>| result.unwrap_err().reason;
        assert!(cause(check_name("")).contains("empty"));
        assert!(cause(check_name("a/+")).contains("wildcards"));
        assert!(cause(check_name("a\0")).contains("control"));
        assert!(cause(check_name("a\u{ffff}")).contains("non-characters"));
        assert!(cause(check_name(&"/".repeat(MAX_LEVELS))).contains("200 levels"));
        assert!(cause(check_filter("a/#/b")).contains("last level"));
        assert!(cause(check_filter("a+/b")).contains("whole level"));
        assert_eq!(check_name(&"/".repeat(MAX_LEVELS - 1)), Ok(()));
        assert_eq!(check_filter("+/ä//#"), Ok(()));
    }
}
