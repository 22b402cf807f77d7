//! The named templates, which make a title and a text of another program's webhook.

use super::error::NtfyError;
use serde_json::Value;

pub fn render(name: &str, body: &[u8]) -> Result<(String, String), NtfyError> {
    let render = match name {
        "grafana" => grafana,
        "alertmanager" => alertmanager,
        _ if super::request::parse_flag(name).is_some() => {
            return Err(NtfyError::invalid(40043, "inline templates are not supported; use a notification rule"));
        }
        _ => return Err(NtfyError::invalid(40047, "template file not found; there are grafana and alertmanager")),
    };
    messaging_core::http::check_json_size(body, None).map_err(messaging_core::Error::from)?;
    let body = serde_json::from_slice(body)
        .map_err(|_| NtfyError::invalid(40042, "message body must be JSON if templating is enabled"))?;
    let (title, text) = render(&body);
    Ok((title, super::fitted(text)))
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn grafana(body: &Value) -> (String, String) {
    let mark = match text(&body["status"]) {
        "firing" => "🚨",
        "resolved" => "✅",
        _ => "⚠️ Unknown alert:",
    };
    (format!("{mark} {}", text(&body["title"])), text(&body["message"]).into())
}

fn alertmanager(body: &Value) -> (String, String) {
    let (mark, status) =
        if body["status"] == "resolved" { ("✅ Resolved", "Resolved") } else { ("🚨 Alert", "Firing") };
    let describe = |alert: &Value| {
        let (labels, notes) = (&alert["labels"], &alert["annotations"]);
        let lines = [
            ("Alert", &labels["alertname"]),
            ("Instance", &labels["instance"]),
            ("Severity", &labels["severity"]),
            ("Starts at", &alert["startsAt"]),
            ("Ends at", &alert["endsAt"]),
            ("Summary", &notes["summary"]),
            ("Description", &notes["description"]),
            ("Source", &alert["generatorURL"]),
        ];
        String::from_iter(lines.iter().filter_map(|(name, value)| Some(format!("{name}: {}\n", value.as_str()?))))
    };
    let alerts = Vec::from_iter(body["alerts"].as_array().into_iter().flatten().map(describe)).join("\n");
    let title = format!("{mark}: {}", text(&body["alerts"][0]["labels"]["alertname"]));
    (title, format!("Status: {status}\nReceiver: {}\n{alerts}", text(&body["receiver"])))
}
