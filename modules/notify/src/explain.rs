//! Telling an admin what a rule would do with an event, and what became of past ones.

use crate::keeper::Progress;
use crate::notifiers::{Channel, INBOX, Letter};
use crate::preferences::Decision;
use crate::record::Record;
use crate::resolver::{self, Offer, Policy, Verdict};
use crate::sql::{self, Delivery, State};
use crate::{Notifications, recipients};
use messaging_core::auth::User;
use messaging_core::bus::{Envelope, Message, Qos};
use messaging_core::clock::{self, Millis, Time};
use messaging_core::store::Db;
use messaging_core::{Error, StoreError, topic};
use serde_json::{Value, json};
use std::sync::Arc;
use std::time::Duration;

const RECIPIENTS_SHOWN: usize = 100;

fn line(channel: &Channel, user: Option<&User>, outcome: &str, reason: Option<String>) -> Value {
    json!({"user": user.map(|user| user.name.as_str()), "notifier": channel.name, "outcome": outcome, "reason": reason})
}

fn timing(policy: &Policy, key: &str) -> Vec<String> {
    let spans = [
        (policy.silent_for, "it is sent only if nothing more comes for"),
        (policy.delay, "it is sent after"),
        (policy.cooldown, "it is kept from those who had another in the last"),
        (policy.digest, "it goes into a digest, which gathers for"),
    ];
    let span = |time: Millis| humantime::format_duration(Duration::from_millis(time.unsigned_abs()));
    spans
        .into_iter()
        .filter_map(|(time, text)| Some(format!("under the key {key:?}, {text} {}", span(time?))))
        .collect()
}

/// Evaluates a sample, and stores and sends nothing. Without a topic, each wildcard is its own name.
pub async fn try_rule(
    service: &Notifications,
    rule: &str,
    topic: Option<String>,
    payload: &str,
) -> Result<Value, Error> {
    let (config, context, now) = (service.config.load_full(), &service.context, clock::now());
    let (resolver, channels) = (config.book.resolver(rule)?, &config.book.channels);
    let policy = resolver.policy();
    let topic = topic.unwrap_or_else(|| {
        config.rules[rule].on.replace(['{', '}'], "").replace("/#", "/x").replace('#', "").replace('+', "x")
    });
    let topic = if topic.is_empty() { "x".into() } else { topic };
    topic::check_name(&topic)?;
    let refused = |reason: String| Ok(json!({"topic": topic, "accepted": false, "reason": reason}));
    let message = Envelope::new(Message::new(&topic, payload.as_bytes(), Qos::AtLeastOnce), None);
    let record = match resolver::evaluate(resolver, context, &message, now) {
        _ if !topic::matches(&policy.filter, &topic) => {
            return refused(format!("the topic does not match {:?}", policy.filter));
        }
        Verdict::Accepted(record) => record,
        Verdict::Declined(_) => return refused("`when` is false".into()),
        Verdict::Faulty(fault) => return refused(fault),
    };
    let slice = recipients::slice(context, &mut context.store.read().await?, &record, 0, RECIPIENTS_SHOWN).await?;
    let (mut deliveries, mut previews, mut users) = (Vec::new(), serde_json::Map::new(), Vec::new());
    let mut add = |channel: &Channel, user: Option<&Arc<User>>, decision| {
        let (outcome, reason) = match decision {
            Decision::Off(reason) | Decision::Skip(reason) => ("not sent", Some(reason.to_owned())),
            Decision::HoldUntil(time) => ("held", Some(format!("quiet hours last until {}", Time(time)))),
            Decision::Send => {
                match channel.compose(&Letter::new(service, channel, Some(policy), &record, user.cloned(), 0)) {
                    Ok(mut parcel) => {
                        // Its path or login may be a secret.
                        if let Some(url) = reqwest::Url::parse(&parcel.to).ok().filter(reqwest::Url::has_host) {
                            parcel.to = url.origin().ascii_serialization();
                        }
                        previews.entry(&channel.name).or_insert_with(|| json!(parcel));
                        ("would be sent", None)
                    }
                    Err(cause) => ("would fail", Some(cause)),
                }
            }
        };
        deliveries.push(line(channel, user.map(Arc::as_ref), outcome, reason));
    };
    for recipients::Candidate { user, exclusion } in slice.candidates {
        let preferences = service.preferences_of(user.id);
        for channel in channels.values().filter(|channel| !channel.is_place()) {
            add(
                channel,
                Some(&user),
                exclusion.map_or_else(
                    || preferences.decide(policy, channel, &user, record.content.priority, now),
                    Decision::Skip,
                ),
            );
        }
        users.extend(exclusion.is_none().then_some(user));
    }
    for place in channels.values().filter(|channel| channel.is_place()) {
        let is_wanted = service.is_place_wanted(policy, place, &record, &users)
            || (users.is_empty() && policy.offer(&place.name) == Offer::Active);
        add(place, None, if is_wanted { Decision::Send } else { Decision::Off("no recipient has it on") });
    }
    let Record { content, faults, key, .. } = &*record;
    Ok(json!({
        "topic": topic, "accepted": true, "title": content.title, "body": content.body, "url": content.url, "priority": content.priority,
        "faults": faults, "timing": timing(policy, key), "deliveries": deliveries, "has_more_recipients": slice.next.is_some(), "previews": previews,
    }))
}

fn outcome_of(delivery: &Delivery) -> (&'static str, Option<String>) {
    let (due, reason) = (Time(delivery.due_at.unwrap_or_default()), delivery.reason.clone());
    match delivery.state {
        State::Pending => (
            "pending",
            reason.map(|cause| format!("attempt {} failed: {cause}; the next is at {due}", delivery.attempts)),
        ),
        State::Held => ("held", Some(format!("quiet hours last until {due}"))),
        State::Sent => ("sent", None),
        State::Failed => ("failed", reason),
        State::Skipped => ("not sent", reason),
    }
}

/// What is on record for a user and an event. Where nothing is, today's roles and settings give the reason.
async fn fate(
    service: &Notifications,
    db: &mut Db,
    user: &User,
    (id, progress, record): (i64, Progress, &Record),
) -> Result<(String, Vec<Value>), StoreError> {
    let config = service.config.load_full();
    let (deliveries, is_in_inbox) =
        (sql::deliveries_of(db, id, user.id).await?, sql::is_in_inbox(db, id, user.id).await?);
    let is_on_record = is_in_inbox || deliveries.iter().any(|delivery| delivery.user_id == user.id);
    let candidate = recipients::slice(&service.context, db, record, user.id - 1, 1)
        .await?
        .candidates
        .pop()
        .filter(|it| it.user.id == user.id);
    let reason = match (progress.cooling.contains(&user.id), candidate.map(|it| it.exclusion), progress.digest) {
        _ if is_on_record => None,
        (true, ..) => Some("it came during their cooldown".into()),
        (_, None, _) => {
            Some("the rule does not name them, they have none of its roles, and they have not subscribed".into())
        }
        (_, Some(Some(exclusion)), _) => Some(exclusion.into()),
        _ if !progress.is_done && progress.after < user.id => Some("its recipients are still being resolved".into()),
        (.., Some((_, time))) => Some(format!("it goes into the digest of {}", Time(time))),
        _ => None,
    };
    if let Some(reason) = reason {
        return Ok((reason, Vec::new()));
    }
    let (policy, preferences) =
        (config.book.resolver(&record.facts.rule).ok().map(|it| it.policy()), service.preferences_of(user.id));
    let lines = config.book.channels.values().map(|channel| {
        let decision =
            policy.map(|policy| preferences.decide(policy, channel, user, record.content.priority, clock::now()));
        let (outcome, reason) = match (deliveries.iter().find(|delivery| delivery.notifier == channel.name), decision) {
            (Some(delivery), _) => outcome_of(delivery),
            _ if channel.name == INBOX && is_in_inbox => ("sent", None),
            (_, Some(Decision::Off(reason))) => ("not sent", Some(reason.into())),
            _ => ("not sent", Some("it was not on for them at the time".into())),
        };
        line(channel, Some(user).filter(|_| !channel.is_place()), outcome, reason)
    });
    Ok((if is_on_record { "they are a recipient" } else { "they are a recipient now" }.into(), lines.collect()))
}

/// The latest events before an id, newest first. On the first page, those that still wait come before them.
pub async fn explain(
    service: &Notifications,
    user: &User,
    rule: Option<&str>,
    before: Option<i64>,
    limit: usize,
) -> Result<(Vec<Value>, Option<i64>), Error> {
    rule.map(|rule| service.config.load().book.resolver(rule).map(drop)).transpose()?;
    let (db, mut items) = (&mut service.context.store.read().await?, Vec::new());
    let item = |id: Option<i64>, record: &Record, reason: String, deliveries: Vec<Value>| {
        let facts = &record.facts;
        json!({
            "id": id, "time": Time(facts.time), "rule": facts.rule, "topic": facts.topic, "title": record.content.title,
            "reason": reason, "faults": record.faults, "deliveries": deliveries,
        })
    };
    for (due_at, json) in sql::waiting_events(db, rule, if before.is_none() { limit } else { 0 }).await? {
        items.push(item(None, &Record::from_json(&json)?, format!("it waits until {}", Time(due_at)), Vec::new()));
    }
    let events = sql::latest_events(db, rule, before.unwrap_or(i64::MAX), limit).await?;
    let next = events.get(limit - 1).map(|event| event.0);
    for (id, progress, json) in events {
        let (progress, record) = (serde_json::from_str(&progress).map_err(StoreError::new)?, Record::from_json(&json)?);
        let (reason, deliveries) = fate(service, db, user, (id, progress, &record)).await?;
        items.push(item(Some(id), &record, reason, deliveries));
    }
    Ok((items, next))
}
