//! `user`.

use crate::api::Api;
use crate::output::{self, Format};
use anyhow::{Context, bail};
use clap::Subcommand;
use messaging_core::auth;
use reqwest::Method;
use reqwest::header::{IF_MATCH, IF_NONE_MATCH};
use serde_json::{Value, json};
use std::io::IsTerminal;

#[derive(Subcommand)]
pub enum Command {
    /// Add a user
    Add {
        name: String,
        /// A role; repeat it for more
        #[arg(long = "role", required = true, value_name = "ROLE")]
        roles: Vec<String>,
        #[arg(long, value_name = "ADDRESS")]
        email: Option<String>,
        /// Read a password from standard input; without one, the user logs in with tokens
        #[arg(long)]
        password_stdin: bool,
    },
    /// List users
    List(Format),
    /// Set a user's password
    Passwd {
        name: String,
        /// Read it from standard input instead of asking
        #[arg(long)]
        password_stdin: bool,
    },
    /// Replace a user's roles or email address
    #[command(group = clap::ArgGroup::new("changes").required(true).multiple(true))]
    Set {
        name: String,
        /// A role; repeat it for more
        #[arg(long = "role", value_name = "ROLE", group = "changes")]
        roles: Option<Vec<String>>,
        /// Empty to clear it
        #[arg(long, value_name = "ADDRESS", group = "changes")]
        email: Option<String>,
    },
    /// Remove a user, close their connections and erase their data
    Remove { name: String },
}

impl Command {
    pub async fn run(self, api: &Api) -> anyhow::Result<()> {
        let put = async |name: &str, condition, fields: Value| {
            auth::check_name(name, "user")?;
            api.send(api.request(Method::PUT, &["users", name])?.header(condition, "*").json(&fields)).await
        };
        match self {
            Command::Add { name, roles, email, password_stdin } => {
                let password = password_stdin.then(password_from_stdin).transpose()?;
                put(&name, IF_NONE_MATCH, json!({"roles": roles, "email": email, "password": password})).await?;
                let hint = if password_stdin { "" } else { " Give them a login with `token create` or `user passwd`." };
                output::line(format_args!("Added {name}.{hint}"))
            }
            Command::List(format) => {
                format.list(&api.list(&["users"], &[]).await?, &["name", "roles", "email", "has_password"])
            }
            Command::Passwd { name, password_stdin } => {
                let ask = !password_stdin && std::io::stdin().is_terminal();
                let password = if ask { password_from_terminal()? } else { password_from_stdin()? };
                put(&name, IF_MATCH, json!({"password": password})).await?;
                output::line(format_args!("Changed the password of {name}."))
            }
            Command::Set { name, roles, email } => {
                let mut fields = json!({"roles": roles});
                if let Some(email) = email {
                    fields["email"] = json!(Some(email).filter(|email| !email.is_empty()));
                }
                put(&name, IF_MATCH, fields).await?;
                output::line(format_args!("Changed {name}."))
            }
            Command::Remove { name } => {
                auth::check_name(&name, "user")?;
                api.send(api.request(Method::DELETE, &["users", &name])?).await?;
                output::line(format_args!("Removed {name}."))
            }
        }
    }
}

pub async fn print_link(api: &Api, user: &str) -> anyhow::Result<()> {
    let answer = api.json(api.request(Method::POST, &["session", "links"])?.json(&json!({"user": user}))).await?;
    output::line(answer["url"].as_str().context("`http.listen` is empty, so there is no console")?)
}

/// The first line, without the marks that an editor puts around it.
pub fn password_from_stdin() -> anyhow::Result<String> {
    let line = std::io::stdin().lines().next().transpose().context("cannot read the password")?.unwrap_or_default();
    Ok(line.trim_start_matches('\u{feff}').into())
}

fn password_from_terminal() -> anyhow::Result<String> {
    let password = rpassword::prompt_password("New password: ")?;
    if rpassword::prompt_password("Again: ")? != password {
        bail!("the two passwords differ");
    }
    Ok(password)
}
