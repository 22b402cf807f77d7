//! Templates and conditions, with limits, and with values escaped for where they go.

use minijinja::value::ValueKind;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, HtmlEscape, Output, UndefinedBehavior, Value};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value as Json;
use std::borrow::Cow;
use std::collections::HashSet;

const FUEL: u64 = 100_000;
const MAX_OUTPUT_BYTES: usize = 512 << 10;
const NAME: &str = "template";
const BUILT_IN_NAMES: [&str; 3] = ["range", "dict", "namespace"];
/// RFC 3986, 2.3.
const URL_ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Escape {
    Text,
    /// A title or a header: the whole stays on one line.
    Line,
    /// A name on each line; a list gives several.
    Names,
    /// A value adds no second address.
    Mailbox,
    Html,
    Slack,
    Url,
    /// A value stays inside its level.
    Topic,
}

pub struct Template {
    environment: Environment<'static>,
    escape: Escape,
    variables: HashSet<String>,
}

/// The expression, if the template is nothing else.
pub fn sole_expression(source: &str) -> Option<&str> {
    let inner = source.trim().strip_prefix("{{")?.strip_suffix("}}")?;
    Some(inner.trim()).filter(|inner| Environment::new().compile_expression(inner).is_ok())
}

impl Template {
    /// Refuses bad syntax, and names that are not among `known`.
    pub fn new(source: &str, escape: Escape, known: &[&str]) -> Result<Self, String> {
        // A URL that is one value is the event's own, and has its escapes.
        let escape = if escape == Escape::Url && sole_expression(source).is_some() { Escape::Line } else { escape };
        let mut environment = Environment::new();
        environment.set_fuel(Some(FUEL));
        environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
        environment.set_auto_escape_callback(move |_| match escape {
            Escape::Text | Escape::Line => AutoEscape::None,
            Escape::Html => AutoEscape::Html,
            _ => AutoEscape::Custom("own".into()),
        });
        environment.set_formatter(move |out, _, value| write_value(out, value, escape));
        environment.add_filter("number", number);
        if escape == Escape::Url {
            environment.add_filter("urlencode", |value: Value| value);
        }
        environment.add_template_owned(NAME, source.to_owned()).map_err(describe)?;
        let variables = environment.get_template(NAME).map_err(describe)?.undeclared_variables(false);
        let mut names = variables.iter().map(String::as_str);
        if let Some(name) = names.find(|name| !known.contains(name) && !BUILT_IN_NAMES.contains(name)) {
            let hint = messaging_core::config::nearest(name, known.iter().copied());
            return Err(format!("there is no variable `{name}` here{hint}"));
        }
        let template = Template { environment, escape, variables };
        template.check_calls(source)?;
        Ok(template)
    }

    /// A template that prints something if the expression is true.
    pub fn condition(expression: &str, known: &[&str]) -> Result<Self, String> {
        let expression = sole_expression(expression).unwrap_or(expression);
        Environment::new().compile_expression(expression).map_err(describe)?;
        let source = format!("{{% if {} %}}1{{% endif %}}", comparing_numbers(expression));
        let mut template = Template::new(&source, Escape::Text, known)?;
        // Or `not payload.closed` would hold for a message that says nothing of it.
        template.environment.set_undefined_behavior(UndefinedBehavior::Strict);
        Ok(template)
    }

    /// The library looks a filter up only when it gets there, which may be in the night of the first alarm.
    fn check_calls(&self, source: &str) -> Result<(), String> {
        let tags = [("{{", "}}"), ("{%", "%}")]
            .map(|(open, close)| source.split(open).skip(1).flat_map(move |tag| tag.split(close).next()));
        let code = tags.into_iter().flatten().flat_map(|tag| tag.split(['"', '\'']).step_by(2));
        let word = |text: &str| {
            text.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap_or("").to_owned()
        };
        let calls = code.flat_map(|code| {
            let tests = code
                .split(" is ")
                .skip(1)
                .map(|rest| format!("0 is {}", word(rest.trim_start().trim_start_matches("not "))));
            code.split('|').skip(1).map(|rest| format!("0|{}", word(rest))).chain(tests)
        });
        let trials = calls.map(|call| self.environment.render_str(&format!("{{{{ {call} }}}}"), ()));
        let errors = trials.chain([self.run(&self.lenient(), &Value::from(()))]).filter_map(Result::err);
        let is_missing = |error: &Error| {
            matches!(
                error.kind(),
                ErrorKind::UnknownFilter
                    | ErrorKind::UnknownTest
                    | ErrorKind::UnknownMethod
                    | ErrorKind::TemplateNotFound
            )
        };
        errors.filter(is_missing).map(describe).next().map_or(Ok(()), Err)
    }

    pub fn uses(&self, variable: &str) -> bool {
        self.variables.contains(variable)
    }

    /// A missing value is an error.
    pub fn render(&self, context: &Value) -> Result<String, String> {
        self.run(&self.environment, context).map_err(describe)
    }

    /// A missing value is left out.
    pub fn render_leniently(&self, context: &Value) -> Result<String, String> {
        self.render(context).or_else(|_| self.run(&self.lenient(), context).map_err(describe))
    }

    fn lenient(&self) -> Environment<'static> {
        let mut environment = self.environment.clone();
        environment.set_undefined_behavior(UndefinedBehavior::Chainable);
        environment
    }

    fn run(&self, environment: &Environment<'_>, context: &Value) -> Result<String, Error> {
        let mut output = Bounded(Vec::new());
        environment.get_template(NAME)?.render_captured_to(context.clone(), &mut output)?;
        let text = String::from_utf8_lossy(&output.0);
        Ok(if self.escape == Escape::Line { one_line(&text) } else { text.into_owned() })
    }
}

/// The library orders values of different types by their type, so "unavailable" would be above any limit and null
/// below it. This passes both sides of `<` and `>` through the filter `number`, unless the right one is written text.
fn comparing_numbers(expression: &str) -> String {
    let (mut rewritten, mut quote, mut is_escaped) = (String::new(), None, false);
    // For each level of brackets: whether a right side is open there.
    let mut levels = vec![false];
    for (index, character) in expression.char_indices() {
        let rest = &expression[index..];
        let is_word = [" and ", " or ", " if ", " else "]
            .iter()
            .any(|word| rest.replacen(char::is_whitespace, " ", 1).starts_with(word));
        if quote.is_none() && (is_word || ")]},<>".contains(character)) && levels.last_mut().is_some_and(std::mem::take)
        {
            rewritten.push_str("|number ");
        }
        match (quote, character) {
            (None, '"' | '\'') => quote = Some(character),
            (None, '(' | '[' | '{') => levels.push(false),
            (None, ')' | ']' | '}') => drop(levels.pop()),
            (None, '<' | '>') if !rest[1..].trim_start_matches(['=', ' ']).starts_with(['"', '\'']) => {
                rewritten.push_str("|number ");
                levels.last_mut().into_iter().for_each(|is_open| *is_open = true);
            }
            _ if quote == Some(character) && !is_escaped => quote = None,
            _ => (),
        }
        is_escaped = character == '\\' && !is_escaped;
        rewritten.push(character);
    }
    rewritten + if levels == [true] { "|number" } else { "" }
}

fn number(value: Value) -> Result<Value, Error> {
    match value.as_str().and_then(|text| text.trim().parse::<f64>().ok()).filter(|number| number.is_finite()) {
        Some(number) => Ok(number.into()),
        None if value.is_number() || value.is_undefined() => Ok(value),
        None => Err(Error::new(ErrorKind::InvalidOperation, format!("{:?} is no number", text_of(&value)))),
    }
}

pub fn one_line(text: &str) -> String {
    text.replace("\r\n", " ")
        .replace(|c: char| c.is_control() || matches!(c, '\u{2028}' | '\u{2029}'), " ")
        .trim()
        .into()
}

/// Or a value could mention everybody, or disguise a link.
pub fn escape_for_slack(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

/// At most this many characters, with a mark if there were more.
pub fn shortened(text: &str, length: usize) -> String {
    text.char_indices().nth(length).map_or_else(|| text.into(), |(end, _)| format!("{}…", &text[..end]))
}

struct Bounded(Vec<u8>);

impl std::io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        match self.0.len() + bytes.len() <= MAX_OUTPUT_BYTES {
            true => self.0.write(bytes),
            false => Err(std::io::ErrorKind::FileTooLarge.into()),
        }
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn describe(error: Error) -> String {
    let cause = match error.kind() {
        ErrorKind::OutOfFuel => return format!("it takes more than {FUEL} steps"),
        ErrorKind::WriteFailure => return format!("it gives more than {MAX_OUTPUT_BYTES} bytes"),
        ErrorKind::UndefinedError => "a value is missing".into(),
        kind => kind.to_string(),
    };
    let place = error.range().and_then(|range| error.template_source()?.get(range)).filter(|text| !text.is_empty());
    let place = place.map(|text| format!(" at `{}`", shortened(text, 60))).unwrap_or_default();
    one_line(&format!(
        "{cause}{place}{}",
        error.detail().map(|text| format!(": {}", shortened(text, 200))).unwrap_or_default()
    ))
}

fn text_of(value: &Value) -> Cow<'_, str> {
    match (value.as_str(), value.kind()) {
        (Some(text), _) => text.into(),
        (_, ValueKind::Undefined | ValueKind::None) => "".into(),
        (_, ValueKind::Number) => value.to_string().into(),
        _ => serde_json::to_string(value).unwrap_or_default().into(),
    }
}

fn write_value(out: &mut Output<'_>, value: &Value, escape: Escape) -> Result<(), Error> {
    let text = text_of(value);
    match escape {
        _ if value.is_safe() => out.write_str(&text),
        Escape::Text | Escape::Line => out.write_str(&text),
        Escape::Names if matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable) => {
            value.try_iter()?.try_for_each(|name| writeln!(out, "{}", one_line(&text_of(&name))))
        }
        Escape::Names => out.write_str(&one_line(&text)),
        Escape::Mailbox if text.contains(|c: char| c.is_control() || ",;:<>\"()".contains(c)) => {
            return Err(Error::new(ErrorKind::InvalidOperation, "a value is not part of one email address"));
        }
        Escape::Mailbox => out.write_str(&text),
        Escape::Html => write!(out, "{}", HtmlEscape(&text)),
        Escape::Slack => out.write_str(&escape_for_slack(&text)),
        // No escape keeps these from climbing out of a path.
        Escape::Url if matches!(&*text, "." | "..") => {
            return Err(Error::new(ErrorKind::InvalidOperation, "a value in a URL must not be . or .."));
        }
        Escape::Url => write!(out, "{}", utf8_percent_encode(&text, URL_ESCAPED)),
        Escape::Topic => text.chars().try_for_each(|c| match c.is_control() || matches!(c, '/' | '+' | '#') {
            true => write!(out, "%{:02X}", u32::from(c)),
            false => write!(out, "{c}"),
        }),
    }
    .map_err(Error::from)
}

/// A JSON document whose strings are templates, so that it is well formed whatever the values are.
pub enum JsonTemplate {
    Fixed(Json),
    Text(Template),
    /// A string that is one expression keeps that value's type.
    Typed(Template),
    List(Vec<JsonTemplate>),
    Object(Vec<(String, JsonTemplate)>),
}

impl JsonTemplate {
    pub fn new(source: &Json, escape: Escape, known: &[&str]) -> Result<Self, String> {
        let inner = |source| JsonTemplate::new(source, escape, known);
        Ok(match source {
            Json::String(text) => match sole_expression(text).filter(|_| escape == Escape::Text) {
                Some(value) => JsonTemplate::Typed(Template::new(&format!("{{{{ [{value}] }}}}"), escape, known)?),
                None => JsonTemplate::Text(Template::new(text, escape, known)?),
            },
            Json::Array(items) => JsonTemplate::List(items.iter().map(inner).collect::<Result<_, _>>()?),
            Json::Object(fields) => JsonTemplate::Object(
                fields.iter().map(|(name, value)| Ok((name.clone(), inner(value)?))).collect::<Result<_, String>>()?,
            ),
            fixed => JsonTemplate::Fixed(fixed.clone()),
        })
    }

    pub fn render(&self, context: &Value) -> Result<Json, String> {
        match self {
            JsonTemplate::Fixed(value) => Ok(value.clone()),
            JsonTemplate::Text(template) => template.render_leniently(context).map(Json::String),
            JsonTemplate::Typed(template) => {
                let list = serde_json::from_str(&template.render_leniently(context)?);
                list.map(|(value,): (Json,)| value).map_err(|error| error.to_string())
            }
            JsonTemplate::List(items) => items.iter().map(|item| item.render(context)).collect(),
            JsonTemplate::Object(fields) => {
                fields.iter().map(|(name, value)| Ok((name, value.render(context)?))).collect()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use minijinja::value::Serde;
    use serde_json::json;

    const NASTY: &str = "\"a\" & 'b' <c>\r\nBcc: d/+#";

    fn context(value: Json) -> Value {
        Serde(json!({"v": value})).into()
    }

    fn render(source: &str, escape: Escape, value: Json) -> Result<String, String> {
        Template::new(source, escape, &["v"])?.render(&context(value))
    }

    #[test]
    fn values_are_escaped_once_for_where_they_go_and_the_template_is_left_alone() {
        let source = "\"&<>\n{{ v }}";
        for (escape, expected) in [
            (Escape::Text, format!("\"&<>\n{NASTY}")),
            (Escape::Line, "\"&<> \"a\" & 'b' <c> Bcc: d/+#".into()),
            (Escape::Html, "\"&<>\n&quot;a&quot; &amp; &#x27;b&#x27; &lt;c&gt;\r\nBcc: d&#x2f;+#".into()),
            (Escape::Slack, "\"&<>\n\"a\" &amp; 'b' &lt;c&gt;\r\nBcc: d/+#".into()),
            (Escape::Url, "\"&<>\n%22a%22%20%26%20%27b%27%20%3Cc%3E%0D%0ABcc%3A%20d%2F%2B%23".into()),
            (Escape::Topic, "\"&<>\n\"a\" & 'b' <c>%0D%0ABcc: d%2F%2B%23".into()),
        ] {
            assert_eq!(render(source, escape, json!(NASTY)).unwrap(), expected);
        }
        assert_eq!(render("{{ v|e }} {{ [v, v]|join('&') }}", Escape::Html, json!("<")).unwrap(), "&lt; &lt;&amp;&lt;");
        assert_eq!(render("/{{ v|urlencode }}", Escape::Url, json!("a b")).unwrap(), "/a%20b");
        assert!(render("{{ v }}", Escape::Mailbox, json!("a@example.org, b@example.org")).is_err());
        assert!(render("/a/{{ v }}/b", Escape::Url, json!("..")).is_err());
        assert_eq!(render("{{ v }}", Escape::Names, json!(["a\nb", null, "c"])).unwrap(), "a b\n\nc\n");
        assert_eq!(render("{{ v }}", Escape::Text, json!({"on": true})).unwrap(), r#"{"on":true}"#);
    }

    #[test]
    fn json_parses_to_the_same_values() {
        let source = json!({"text": "\"&<>\n{{ v.a }}", "list": ["{{ v }}", "{{ v.missing }}", 1]});
        let made = JsonTemplate::new(&source, Escape::Text, &["v"]).unwrap().render(&context(json!({"a": NASTY})));
        assert_eq!(made.unwrap(), json!({"text": format!("\"&<>\n{NASTY}"), "list": [{"a": NASTY}, null, 1]}));
    }

    #[test]
    fn mistakes_and_limits_are_named() {
        for (source, cause) in [
            ("{{ v", "syntax error"),
            ("{{ w }}", "no variable `w`"),
            ("{% if v.x %}{{ v|uper }}{% endif %}", "uper"),
            ("{{ v.x and v is od }}", "unknown test"),
            ("{% include 'x' %}", "not found"),
            ("{{ v.missing }}", "a value is missing"),
            ("{% for a in range(1000) %}{% for b in range(1000) %}{% endfor %}{% endfor %}", "steps"),
            ("{{ 'x' * 600000 }}", "bytes"),
        ] {
            let error = render(source, Escape::Text, json!({})).unwrap_err();
            assert!(error.contains(cause), "{source}: {error}");
        }
        assert_eq!(render("a | b {{ '|c' }}", Escape::Text, json!({})).unwrap(), "a | b |c");
    }

    #[test]
    fn a_condition_on_something_missing_or_of_another_type_is_an_error() {
        let holds = |source, value| Template::condition(source, &["v"])?.render(&context(value)).map(|it| it == "1");
        assert_eq!((holds("v.t > 5", json!({"t": 6})), holds("v.t > 5", json!({"t": 5}))), (Ok(true), Ok(false)));
        assert_eq!(holds("v.a|default(false) or v.b", json!({"b": 1})), Ok(true));
        for source in ["v.t", "not v.t", "v.t < 5", "v.t != 'ok'"] {
            assert!(holds(source, json!({})).is_err(), "{source}");
        }
        for value in [json!("unavailable"), json!(null)] {
            assert!(holds("v > 5 or v <= -1", value).unwrap_err().contains("no number"));
        }
        assert_eq!(holds("(v.t < v.limit and -1 < v.t) or v.t >= 'a'", json!({"t": "3", "limit": 30})), Ok(true));
        assert_eq!((holds("v > 5", json!("3.5")), holds("v == 'a>1'", json!("a>1"))), (Ok(false), Ok(true)));
    }
}
