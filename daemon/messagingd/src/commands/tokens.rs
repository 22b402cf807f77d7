//! `token`.

use crate::api::Api;
use crate::output::{self, Format};
use anyhow::Context;
use clap::Subcommand;
use reqwest::Method;
use serde_json::json;

#[derive(Subcommand)]
pub enum Command {
    /// Create a token and print it; it cannot be shown again
    Create {
        user: String,
        /// What it is for
        #[arg(long)]
        label: Option<String>,
    },
    /// List tokens
    List {
        /// Only this user's
        user: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Revoke a token, and close the connections that logged in with it
    Revoke {
        /// Its id, from `token list`
        id: u64,
    },
}

impl Command {
    pub async fn run(self, api: &Api) -> anyhow::Result<()> {
        match self {
            Command::Create { user, label } => {
                let request = api.request(Method::POST, &["users", &user, "tokens"])?.json(&json!({"label": label}));
                output::line(api.json(request).await?["token"].as_str().context("the answer holds no token")?)
            }
            Command::List { user, format } => {
                let tokens = match &user {
                    Some(user) => api.list(&["users", user, "tokens"], &[]).await?,
                    None => api.list(&["tokens"], &[]).await?,
                };
                format.list(&tokens, &["id", "user", "label", "created_at"])
            }
            Command::Revoke { id } => {
                api.send(api.request(Method::DELETE, &["tokens", &id.to_string()])?).await?;
                output::line(format_args!("Revoked token {id}."))
            }
        }
    }
}
