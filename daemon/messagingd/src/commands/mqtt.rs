//! `mqtt`.

use crate::api::Api;
use crate::output::{self, Format};
use clap::{Args, Subcommand};
use reqwest::{Method, RequestBuilder};

#[derive(Subcommand)]
pub enum Command {
    /// List connected clients, or show one
    Clients(Selection),
    /// List stored sessions, or show one
    Sessions(Selection),
    /// Disconnect a client; its stored session stays
    Disconnect(Target),
    /// Delete a stored session with its backlog
    Delete(Target),
}

#[derive(Args)]
pub struct Selection {
    client_id: Option<String>,
    /// Only this user's; empty for clients without a login
    #[arg(long)]
    user: Option<String>,
    #[command(flatten)]
    format: Format,
}

#[derive(Args)]
pub struct Target {
    client_id: String,
    /// Needed where two users have this client id; empty for a client without a login
    #[arg(long)]
    user: Option<String>,
}

impl Target {
    fn request(&self, api: &Api, method: Method, kind: &str) -> anyhow::Result<RequestBuilder> {
        let query = [("client_id", Some(&self.client_id)), ("user", self.user.as_ref())];
        Ok(api.request(method, &["mqtt", kind, "-"])?.query(&query))
    }
}

impl Selection {
    async fn show(self, api: &Api, kind: &str, fields: &[&str]) -> anyhow::Result<()> {
        let Selection { client_id, user, format } = self;
        match client_id {
            Some(client_id) => {
                format.item(&api.json(Target { client_id, user }.request(api, Method::GET, kind)?).await?)
            }
            None => format.list(&api.list(&["mqtt", kind], &[("user", user.as_deref())]).await?, fields),
        }
    }
}

impl Command {
    pub async fn run(self, api: &Api) -> anyhow::Result<()> {
        match self {
            Command::Clients(selection) => {
                let fields = ["client_id", "user", "address", "version", "stored_session", "in_flight", "dropped"];
                selection.show(api, "clients", &fields).await
            }
            Command::Sessions(selection) => {
                selection.show(api, "sessions", &["client_id", "user", "connected", "backlog", "expires_at"]).await
            }
            Command::Disconnect(target) => {
                api.send(target.request(api, Method::DELETE, "clients")?).await?;
                output::line(format_args!("Disconnected {}.", target.client_id))
            }
            Command::Delete(target) => {
                api.send(target.request(api, Method::DELETE, "sessions")?).await?;
                output::line(format_args!("Deleted the session of {}.", target.client_id))
            }
        }
    }
}
