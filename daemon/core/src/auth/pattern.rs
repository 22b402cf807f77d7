//! One grant of a role: a topic filter that may also hold `{user}`, `{client}` and a `*` at the end of a level.

use crate::topic;
use serde::{Deserialize, Serialize};

/// What the placeholders stand for. A pattern with one that has no value matches nothing.
#[derive(Clone, Copy, Default)]
pub(super) struct Names<'a> {
    pub user: Option<&'a str>,
    pub client: Option<&'a str>,
}

#[derive(Clone, Debug)]
enum Part {
    Text(String),
    User,
    Client,
}

impl Part {
    fn text<'a>(&'a self, names: Names<'a>) -> Option<&'a str> {
        match self {
            Part::Text(text) => Some(text),
            Part::User => names.user,
            Part::Client => names.client.filter(|client| super::principal::is_name(client)),
        }
    }
}

#[derive(Clone, Debug)]
struct Level {
    parts: Vec<Part>,
    /// Anything may follow the parts. `+` is an open level without parts.
    open: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Pattern {
    text: String,
    /// ASCII letters match in either case.
    pub(super) ignores_case: bool,
    levels: Vec<Level>,
    /// It ends in `#`.
    open: bool,
    /// Only a pattern that spells out the `$` reaches such topics; no wildcard or placeholder does.
    plain: bool,
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let explain = |cause: &str| format!("bad grant {text:?}: {cause}");
        topic::check_filter(&text).map_err(|refusal| explain(&refusal.reason))?;
        let levels = text.split('/').filter(|level| *level != "#").map(parse_level);
        let levels = levels.collect::<Result<_, _>>().map_err(explain)?;
        Ok(Pattern { levels, open: text.ends_with('#'), plain: topic::is_plain(&text), ignores_case: false, text })
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> String {
        pattern.text
    }
}

fn parse_level(level: &str) -> Result<Level, &'static str> {
    let open = level.ends_with(['*', '+']);
    let (mut rest, mut parts) = (&level[..level.len() - usize::from(open)], Vec::new());
    if rest.contains('*') {
        return Err("* can only end a level");
    }
    while !rest.is_empty() {
        let (part, length) = match rest.find('{').unwrap_or(rest.len()) {
            0 if rest.starts_with("{user}") => (Part::User, "{user}".len()),
            0 if rest.starts_with("{client}") => (Part::Client, "{client}".len()),
            0 => return Err("the placeholders are {user} and {client}"),
            length => (Part::Text(rest[..length].into()), length),
        };
        parts.push(part);
        rest = &rest[length..];
    }
    Ok(Level { parts, open })
}

impl Pattern {
    #[inline]
    pub(super) fn matches(&self, topic: &str, names: Names<'_>) -> bool {
        if self.plain != topic::is_plain(topic) {
            return false;
        }
        let mut rest = Some(topic);
        for level in &self.levels {
            let Some((name, tail)) = rest.map(topic::split_level) else { return false };
            let left = level.parts.iter().try_fold(name, |left, part| self.strip(left, part.text(names)?));
            if !left.is_some_and(|left| level.open || left.is_empty()) {
                return false;
            }
            rest = tail;
        }
        self.open || rest.is_none()
    }

    #[inline]
    fn strip<'a>(&self, text: &'a str, start: &str) -> Option<&'a str> {
        let (own, rest) = text.split_at_checked(start.len())?;
        (own == start || (self.ignores_case && own.eq_ignore_ascii_case(start))).then_some(rest)
    }

    pub(super) fn topics(&self, names: Names<'_>) -> Option<TopicSet> {
        let fill =
            |level: &Level| Some((level.parts.iter().map(|part| part.text(names)).collect::<Option<_>>()?, level.open));
        let levels = self.levels.iter().map(fill).collect::<Option<_>>()?;
        Some(TopicSet { levels, open: self.open, plain: self.plain })
    }
}

/// All the topics that a filter or a filled-in pattern matches.
pub(super) struct TopicSet {
    /// Each level's text, and whether more may follow it.
    levels: Vec<(String, bool)>,
    open: bool,
    plain: bool,
}

fn level_covers((text, open): &(String, bool), (other, other_open): &(String, bool)) -> bool {
    if *open { other.starts_with(text) } else { !other_open && other == text }
}

impl TopicSet {
    pub fn of_filter(filter: &str) -> Self {
        let level = |level: &str| if level == "+" { (String::new(), true) } else { (level.into(), false) };
        let levels = filter.split('/').filter(|level| *level != "#").map(level).collect();
        TopicSet { levels, open: filter.ends_with('#'), plain: topic::is_plain(filter) }
    }

    /// The topics in both sets, if there are any.
    pub fn intersect(&self, other: &TopicSet) -> Option<TopicSet> {
        let (short, long) = if self.levels.len() <= other.levels.len() { (self, other) } else { (other, self) };
        if self.plain != other.plain || !(short.open || short.levels.len() == long.levels.len()) {
            return None;
        }
        let mut levels = long.levels.clone();
        for (level, with) in levels.iter_mut().zip(&short.levels) {
            if level_covers(level, with) {
                level.clone_from(with);
            } else if !level_covers(with, level) {
                return None;
            }
        }
        Some(TopicSet { levels, open: self.open && other.open, plain: self.plain })
    }

    pub fn covers(&self, other: &TopicSet) -> bool {
        let lengths_fit = match self.open {
            true => self.levels.len() <= other.levels.len(),
            false => !other.open && self.levels.len() == other.levels.len(),
        };
        self.plain == other.plain
            && lengths_fit
            && self.levels.iter().zip(&other.levels).all(|(a, b)| level_covers(a, b))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pattern(text: &str) -> Pattern {
        text.to_owned().try_into().unwrap()
    }

    #[test]
    fn placeholders_and_stars_match_as_text() {
        let names = Names { user: Some("ana"), client: Some("$SYS") };
        for (grant, topic, expected) in [
            ("sensors/{user}/#", "sensors/ana", true),
            ("sensors/{user}/#", "sensors/anabel/x", false),
            ("dev-{user}-*/+", "dev-ana-7/x", true),
            ("$ntfy/home_*", "$ntfy/home_door", true),
            ("$ntfy/home_*", "$ntfy/home_door/x", false),
            ("{client}/#", "$SYS/broker", false),
            ("*/#", "$SYS/broker", false),
            ("#", "$SYS/broker", false),
        ] {
            assert_eq!(pattern(grant).matches(topic, names), expected, "{grant} against {topic}");
        }
        assert!(!pattern("a/{user}*").matches("a/b", Names::default()));
        assert!(!pattern("a/{client}").matches("a/x:y", Names { user: None, client: Some("x:y") }));
    }

    #[test]
    fn mistakes_are_named() {
        for (grant, cause) in [("a/{usr}", "{user} and {client}"), ("a/*b", "end a level"), ("#/a", "last level")] {
            assert!(Pattern::try_from(grant.to_owned()).unwrap_err().contains(cause), "{grant}");
        }
    }

    #[test]
    fn set_arithmetic_agrees_with_matching_every_topic() {
        let paths = |levels: &[&str]| {
            let mut all: Vec<String> = levels.iter().map(|level| level.to_string()).collect();
            for _ in 0..2 {
                let longer: Vec<_> =
                    all.iter().flat_map(|path| levels.iter().map(move |l| format!("{path}/{l}"))).collect();
                all.extend(longer);
            }
            all.retain(|path| topic::check_filter(path).is_ok());
            all
        };
        let topics = paths(&["a", "ab", "b", "$s"]);
        for grant in paths(&["a", "a*", "$s", "#"]) {
            let (pattern, names) = (pattern(&grant), Names::default());
            let granted = pattern.topics(names).unwrap();
            for filter in paths(&["ab", "+", "$s", "#"]) {
                let wanted = || topics.iter().filter(|topic| topic::matches(&filter, topic));
                let set = TopicSet::of_filter(&filter);
                let shared = wanted().any(|topic| pattern.matches(topic, names));
                assert_eq!(granted.intersect(&set).is_some(), shared, "{grant} and {filter}");
                assert!(!granted.covers(&set) || wanted().all(|topic| pattern.matches(topic, names)));
            }
        }
    }
}
