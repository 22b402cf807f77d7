//! The verbs that run in the writer. Pipelined ones share a unit.

use super::parser::{self, Request, Verb};
use super::refuse;
use crate::QueueService;
use crate::address::{Address, Kind};
use crate::job::Content;
use crate::keeper::Queues;
use messaging_core::auth::Principal;
use messaging_core::store::Unit;
use messaging_core::{Error, Refusal};
use std::collections::VecDeque;
use std::fmt::Write;
use std::sync::Arc;

/// The most requests in one unit.
const MAX_REQUESTS: usize = 4096;

/// Answers requests from the front, up to the first that is not the writer's or as many as a commit takes.
pub async fn run(
    service: &QueueService,
    who: Arc<Principal>,
    requests: &mut VecDeque<Request>,
    out: &mut String,
) -> Result<(), Error> {
    let size = |request: &Request| {
        if let Request::Known(_, arguments) = request { arguments.iter().map(String::len).sum() } else { 0 }
    };
    let (bytes, mut waiting) = (requests.iter().take(MAX_REQUESTS).map(size).sum(), std::mem::take(requests));
    service.context.store.room().await;
    let unit = service.write(bytes, |queues, unit| {
        Box::pin(async move {
            let (mut replies, floor) = (String::new(), waiting.len().saturating_sub(MAX_REQUESTS));
            while waiting.len() > floor
                && (replies.is_empty() || !unit.is_heavy())
                && let Some(Request::Known(verb, arguments)) = waiting.pop_front_if(|request| is_write(request))
            {
                let outcome = match verb {
                    Verb::Pop => pop(queues, unit, &who, arguments, &mut waiting, &mut replies).await,
                    _ => answer(queues, unit, &who, (verb, &arguments), &mut replies).await,
                };
                if let Err(refusal) = Error::split(outcome)? {
                    refuse(&mut replies, &refusal.into());
                }
            }
            Ok((waiting, replies))
        })
    });
    let replies;
    (*requests, replies) = unit.await?;
    out.push_str(&replies);
    Ok(())
}

/// A user's name holds no slash, so it is never taken for `$queue/NAME`.
fn receiver_address(receiver: &str) -> Result<Address, Refusal> {
    match receiver.split_once('/') {
        Some((prefix, name)) if prefix == Kind::Queue.prefix() => Address::new(Kind::Queue, name),
        _ => Address::new(Kind::Mailbox, receiver),
    }
}

fn is_write(request: &Request) -> bool {
    matches!(request, Request::Known(Verb::AddTopic | Verb::GetTopics | Verb::AddPost | Verb::Push | Verb::Pop, _))
}

async fn answer(
    queues: &mut Queues,
    unit: &mut Unit,
    who: &Principal,
    request: (Verb, &[String]),
    out: &mut String,
) -> Result<(), Error> {
    let _ = match request {
        (Verb::Push, [text, receiver]) => {
            let (address, mail) = (receiver_address(receiver)?, Content::of_body(who, text.as_bytes()));
            writeln!(out, "OK {}", queues.send(unit, Some(who), &address, vec![mail.into()]).await?[0].id)
        }
        (Verb::AddPost, [topic, text, minutes]) => {
            let number = minutes.trim().parse::<f64>().ok().filter(|number| number.is_finite());
            let minutes = number
                .ok_or_else(|| Refusal::invalid(format!("the minutes to live are {minutes:?}, which is no number")))?;
            let (address, ttl) = (Address::new(Kind::Posts, topic)?, (minutes * 60_000.0).round() as i64);
            writeln!(out, "OK {}", queues.post(unit, Some(who), &address, (text.as_bytes(), &[]), Some(ttl)).await?.0)
        }
        (Verb::AddTopic, [name]) => {
            let keep = |present: Option<&_>| Ok::<_, Error>(present.cloned().unwrap_or_default());
            queues.configure(unit, who, &Address::new(Kind::Posts, name)?, keep).await?;
            writeln!(out, "OK")
        }
        _ => {
            let names =
                Vec::from_iter(queues.visible(who, Kind::Posts, "").map(|topic| format!("{}\n", topic.address.name())));
            unit.add_weight(names.iter().map(String::len).sum());
            write!(out, "OK {}\n{}", names.len(), names.concat())
        }
    };
    Ok(())
}

/// Answers a POP, and as many of the same that follow it as there is mail for.
async fn pop(
    queues: &mut Queues,
    unit: &mut Unit,
    who: &Principal,
    arguments: Vec<String>,
    waiting: &mut VecDeque<Request>,
    out: &mut String,
) -> Result<(), Error> {
    let (address, same) = (receiver_address(&arguments[0])?, Request::Known(Verb::Pop, arguments));
    let repeats = waiting.iter().take(1000).take_while(|request| **request == same).count();
    let mail = queues.pop(unit, who, &address, 1 + repeats).await?;
    for job in &mail {
        out.push_str("OK ");
        parser::escape(out, job.content.body());
        out.push('\n');
    }
    if mail.is_empty() {
        out.push_str(&"EMPTY\n".repeat(1 + repeats));
    }
    waiting.drain(..mail.len().checked_sub(1).unwrap_or(repeats));
    Ok(())
}
