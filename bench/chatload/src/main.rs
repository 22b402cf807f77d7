//! Times chat against a server on loopback, and verifies what comes back.

mod fanout;
mod room;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use reqwest::{Client, Method};
use serde_json::{Value, json};

const ROOM: &str = "/api/v1/chat/rooms/bench";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Protocol {
    Http,
    Ntfy,
}

#[derive(Clone, Copy, ValueEnum)]
enum Scenario {
    /// Posts to many open streams
    Fanout,
    /// Single requests in a room with a history
    Room,
}

#[derive(Parser)]
struct Options {
    protocol: Protocol,
    scenario: Scenario,
    /// The server's port on 127.0.0.1
    #[arg(long)]
    port: u16,
    /// Unused; the token names its user
    #[arg(long)]
    user: Option<String>,
    /// A token
    #[arg(long)]
    password: Option<String>,
    #[arg(long, default_value_t = 2000)]
    streams: usize,
    #[arg(long, default_value_t = 200)]
    messages: usize,
    /// Posts that are made at once
    #[arg(long, default_value_t = 1)]
    posters: usize,
    /// Post only once every stream has had the posts before
    #[arg(long)]
    paced: bool,
}

struct Server {
    options: Options,
    client: Client,
}

impl Server {
    async fn call(&self, method: Method, path: &str, body: String) -> Result<Value> {
        let mut request =
            self.client.request(method, format!("http://127.0.0.1:{}{path}", self.options.port)).body(body);
        if let Some(token) = &self.options.password {
            request = request.bearer_auth(token);
        }
        let response = request.send().await?;
        ensure!(response.status().is_success(), "{}: {}", response.status(), response.text().await?);
        Ok(response.json().await?)
    }

    async fn post(&self, text: String) -> Result<Value> {
        match self.options.protocol {
            Protocol::Http => {
                self.call(Method::POST, &format!("{ROOM}/messages"), json!({"text": text}).to_string()).await
            }
            Protocol::Ntfy => self.call(Method::POST, "/bench", text).await,
        }
    }

    async fn run(&self) -> Result<Value> {
        if self.options.protocol == Protocol::Http {
            self.call(Method::PUT, ROOM, String::new()).await?;
        }
        match self.options.scenario {
            Scenario::Fanout => fanout::run(self).await,
            Scenario::Room => room::run(self).await,
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let outcome =
        Server { options: Options::parse(), client: Client::builder().tls_certs_only([]).no_proxy().build()? }
            .run()
            .await;
    let mut report = outcome.as_ref().map_or_else(|error| json!({"error": format!("{error:#}")}), Value::clone);
    report["ok"] = outcome.is_ok().into();
    println!("{report}");
    outcome.map(drop)
}
