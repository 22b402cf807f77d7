//! Hands imported users and messages to the daemon, or to its data while it is stopped.

use super::User;
use super::retained::Message;
use crate::Options;
use crate::api::Api;
use crate::output::printable;
use anyhow::Context;
use messaging_core::config::Plan;
use messaging_core::{Daemon, data_dir};
use reqwest::Method;
use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};
use serde::Serialize;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

const ITEMS_PER_REQUEST: usize = 1000;
const BYTES_PER_REQUEST: usize = 1 << 20;

pub async fn upload(options: &Options, mut plan: Plan, users: &[User], messages: &[Message]) -> anyhow::Result<()> {
    // The other server usually still has the port, so the daemon may not be able to run yet.
    let own_daemon = match options.url.is_some() || data_dir::is_in_use(&plan.config.data_dir) {
        true => None,
        false => {
            act_as_owner(&plan.config.data_dir).context("cannot act as the owner of the data folder")?;
            plan.config.http.max_body_size.0 = u64::MAX;
            Some(Daemon::start(plan.core_only()).await?)
        }
    };
    let sent = async {
        let api = Api::find(options)?;
        send(&api, "users", users, |user| format!("{}: the user {:?}", user.place, user.name)).await?;
        send(&api, "retained", messages, |message| format!("the retained message {:?}", message.topic)).await
    };
    let outcome = sent.await;
    if let Some(daemon) = own_daemon {
        daemon.stop().await;
    }
    outcome
}

/// So that root leaves no file of its own there. Threads that start later inherit it.
fn act_as_owner(folder: &Path) -> rustix::io::Result<()> {
    let Some(owner) = folder.metadata().ok().filter(|it| rustix::process::geteuid().is_root() && it.uid() != 0) else {
        return Ok(());
    };
    set_thread_groups(&[])?;
    set_thread_gid(Gid::from_raw(owner.gid()))?;
    set_thread_uid(Uid::from_raw(owner.uid()))
}

async fn send<T: Serialize>(api: &Api, kind: &str, items: &[T], describe: impl Fn(&T) -> String) -> anyhow::Result<()> {
    let (mut added, mut refused, mut rest) = (0, 0, items);
    while !rest.is_empty() {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        for item in rest.iter().take(ITEMS_PER_REQUEST) {
            let json = serde_json::value::to_raw_value(item)?;
            bytes += json.get().len();
            if bytes > BYTES_PER_REQUEST && !batch.is_empty() {
                break;
            }
            batch.push(json);
        }
        let outcomes = api.json(api.request(Method::POST, &["import", kind])?.json(&batch)).await;
        let outcomes = outcomes.with_context(|| format!("the import stopped at {}", describe(&rest[0])))?;
        for (item, outcome) in rest.iter().zip(outcomes.as_array().into_iter().flatten()) {
            added += usize::from(outcome["added"] == true);
            if let Some(reason) = outcome["reason"].as_str() {
                refused += 1;
                eprintln!("note: {} was not imported: {}", describe(item), printable(reason));
            }
        }
        rest = &rest[batch.len()..];
    }
    if kind == "users" || !items.is_empty() {
        eprintln!("{kind}: {added} added, {} already here, {refused} refused", items.len() - added - refused);
    }
    Ok(())
}
