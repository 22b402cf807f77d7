//! The commands' way to a running daemon.

use crate::Options;
use anyhow::{Context, anyhow, bail};
use messaging_core::config::{Address, Plan};
use messaging_core::data_dir;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Client, Method, RequestBuilder, Response};
use serde_json::Value;
use std::time::Duration;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-');
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Streams send a keepalive well within this.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Api {
    client: Client,
    url: String,
    token: String,
}

/// Runs a command against the daemon that the options name.
pub fn run(options: &Options, command: impl AsyncFnOnce(&Api) -> anyhow::Result<()>) -> anyhow::Result<()> {
    let api = Api::find(options)?;
    crate::block_on(command(&api))
}

impl Api {
    pub fn find(options: &Options) -> anyhow::Result<Self> {
        let mut client = Client::builder().no_proxy().connect_timeout(CONNECT_TIMEOUT).read_timeout(SILENCE_TIMEOUT);
        let url = match &options.url {
            Some(url) if url.starts_with("http://") || url.starts_with("https://") => {
                url.trim_end_matches('/').to_owned()
            }
            Some(url) => bail!("--url is {url:?}, and must start with http:// or https://"),
            None => {
                let plan = options.outline()?;
                match plain_listener(&plan) {
                    Some(address) => address.url(),
                    None => {
                        client = client.unix_socket(plan.config.data_dir.join(data_dir::SOCKET));
                        "http://localhost".into()
                    }
                }
            }
        };
        let token = match &options.token {
            Some(token) => token.clone(),
            None => {
                let file = options.outline()?.config.data_dir.join(data_dir::ADMIN_TOKEN);
                std::fs::read_to_string(&file).with_context(|| {
                    let advice = "Start the daemon first, run this as its user, or give --config or --token";
                    format!("no token. {advice}. Cannot read {}", file.display())
                })?
            }
        };
        // Reading the system's authorities takes longer than most commands.
        let client = if url.starts_with("https://") { client } else { client.tls_certs_only([]) };
        Ok(Api { client: client.build()?, url, token: token.trim().into() })
    }

    /// A request to the route with these segments, each of which may hold any text.
    pub fn request(&self, method: Method, segments: &[&str]) -> anyhow::Result<RequestBuilder> {
        // A URL would lose it, and so name something else.
        if segments.iter().any(|text| matches!(*text, "" | "." | "..")) {
            bail!("a name must not be empty, . or ..");
        }
        let path: String = segments.iter().map(|text| format!("/{}", utf8_percent_encode(text, ESCAPED))).collect();
        Ok(self.client.request(method, format!("{}/api/v1{path}", self.url)).bearer_auth(&self.token))
    }

    /// Sends a request, and turns a problem into an error with its detail.
    pub async fn send(&self, request: RequestBuilder) -> anyhow::Result<Response> {
        let response = request.send().await.map_err(|error| {
            let error = anyhow::Error::from(error.without_url());
            anyhow!("cannot reach the daemon at {}: {}. Is it running?", self.url, error.root_cause())
        })?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        match response.json::<Value>().await.unwrap_or_default()["detail"].as_str() {
            Some(detail) => bail!("{detail}"),
            None => bail!("{} answered {status}", self.url),
        }
    }

    pub async fn json(&self, request: RequestBuilder) -> anyhow::Result<Value> {
        self.send(request).await?.json().await.with_context(|| format!("{} gave no JSON", self.url))
    }

    /// Reads a stream. `print` adds text for each event's data, and returns whether to go on.
    pub async fn follow(
        &self,
        request: RequestBuilder,
        mut print: impl FnMut(&[u8], &mut Vec<u8>) -> anyhow::Result<bool>,
    ) -> anyhow::Result<()> {
        let (mut response, mut input) = (self.send(request).await?, Vec::new());
        loop {
            let chunk = response.chunk().await.ok().flatten().context("the daemon closed the stream")?;
            input.extend_from_slice(&chunk);
            let Some(last_break) = chunk.iter().rposition(|&byte| byte == b'\n') else { continue };
            let (lines, mut text) = (Vec::from_iter(input.drain(..input.len() - chunk.len() + last_break)), Vec::new());
            let data = lines.split(|&byte| byte == b'\n').filter_map(|line| line.strip_prefix(b"data: "));
            let end = data.map(|data| print(data, &mut text)).find(|outcome| !matches!(outcome, Ok(true)));
            crate::output::write(&text)?;
            if let Some(end) = end {
                return end.map(drop);
            }
        }
    }

    /// All the pages of a list.
    pub async fn list(&self, segments: &[&str], query: &[(&str, Option<&str>)]) -> anyhow::Result<Vec<Value>> {
        let (mut items, mut after) = (Vec::new(), None);
        loop {
            let request = self.request(Method::GET, segments)?.query(query);
            let mut page = self.json(request.query(&[("limit", Some("1000")), ("after", after.as_deref())])).await?;
            items.append(page["items"].as_array_mut().context("the answer is not a list")?);
            after = page["next"].as_str().map(str::to_owned);
            if after.is_none() {
                return Ok(items);
            }
        }
    }
}

/// Where the running daemon says it listens, which the configuration cannot know for port 0.
fn plain_listener(plan: &Plan) -> Option<Address> {
    let addresses = match std::fs::read_to_string(plan.config.data_dir.join(data_dir::LISTENERS)) {
        Ok(running) => running.lines().filter_map(|line| line.strip_prefix("http ")?.parse().ok()).collect(),
        Err(_) => plan.config.http.listen.0.clone(),
    };
    addresses.into_iter().find(Address::is_plain)
}

/// The API takes null to mean that a setting is cleared.
pub fn without_nulls(mut fields: Value) -> Value {
    fields.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    fields
}
