//! `check` and `status`.

use crate::Options;
use crate::api::Api;
use crate::output::{self, Format};
use anyhow::bail;
use reqwest::Method;

pub fn check(options: &Options) -> anyhow::Result<()> {
    let (plan, source) = options.plan()?;
    plan.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    match source.file() {
        Some(file) => output::line(format_args!("{} is valid.", file.display()))?,
        None => output::line("There is no configuration file; the built-in defaults apply.")?,
    }
    Format { json: false }.item(&serde_json::json!({
        "data_dir": plan.config.data_dir.display().to_string(),
        "modules": plan.module_names(),
        "listeners": Vec::from_iter(plan.ports.iter().map(|port| format!("{} {}", port.name, port.address))),
        "roles": Vec::from_iter(plan.config.roles.keys()),
    }))
}

/// Fails if the daemon reports a problem, so that a script can tell.
pub async fn show(api: &Api, format: Format) -> anyhow::Result<()> {
    let mut status = api.json(api.request(Method::GET, &["status"])?).await?;
    let warnings = status.as_object_mut().filter(|_| !format.json).and_then(|fields| fields.shift_remove("warnings"));
    format.item(&status)?;
    for warning in warnings.iter().filter_map(|list| list.as_array()).flatten() {
        output::line(format_args!("warning: {}", output::printable(warning.as_str().unwrap_or_default())))?;
    }
    match status["problem"].as_str() {
        Some(problem) => bail!("{problem}"),
        None => Ok(()),
    }
}
