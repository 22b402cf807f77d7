//! Reads the retained messages of a running broker.

use crate::commands::users::password_from_stdin;
use anyhow::{Context, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use clap::Args;
use messaging_core::tls;
use percent_encoding::percent_decode_str;
use reqwest::Url;
use rumqttc::{
    AsyncClient, Event, MqttOptions, Packet, QoS, SubscribeFilter, SubscribeReasonCode, TlsConfiguration, Transport,
};
use serde::Serialize;
use std::path::PathBuf;
use std::time::Duration;
use tokio::time::{Instant, timeout_at};

/// MQTT has no mark for the end of a replay.
const SILENCE: Duration = Duration::from_secs(2);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_PACKET_BYTES: usize = 256 << 20;
const MOSQUITTO_COUNT: &str = "$SYS/broker/retained messages/count";

#[derive(Args)]
pub struct Broker {
    /// Also copy the retained messages of the running broker: mqtt://[USER@]HOST[:PORT] or mqtts://
    #[arg(long, value_name = "URL")]
    retained: Option<Url>,
    /// Read that user's password from standard input
    #[arg(long, requires = "retained")]
    password_stdin: bool,
    /// Trust these authorities in place of the system's
    #[arg(long, value_name = "FILE", requires = "retained")]
    ca_file: Option<PathBuf>,
}

#[derive(Serialize)]
pub struct Message {
    pub topic: String,
    payload_base64: String,
    qos: u8,
}

impl Broker {
    fn options(&self, url: &Url) -> anyhow::Result<MqttOptions> {
        let is_tls = url.scheme() == "mqtts";
        let host = url
            .host_str()
            .filter(|_| is_tls || url.scheme() == "mqtt")
            .context("--retained must start with mqtt:// or mqtts://")?;
        ensure!(
            url.password().is_none(),
            "other users can see a password in --retained; give it with --password-stdin"
        );
        let mut options = MqttOptions::new(
            format!("messagingd-import-{}", std::process::id()),
            host,
            url.port().unwrap_or(if is_tls { 8883 } else { 1883 }),
        );
        options.set_max_packet_size(MAX_PACKET_BYTES, MAX_PACKET_BYTES);
        if !url.username().is_empty() {
            let password = self.password_stdin.then(password_from_stdin).transpose()?;
            options
                .set_credentials(percent_decode_str(url.username()).decode_utf8_lossy(), password.unwrap_or_default());
        }
        if is_tls {
            let authorities = self.ca_file.as_ref().map(|file| tls::certificates(&super::read(file)?)).transpose()?;
            options.set_transport(Transport::Tls(TlsConfiguration::Rustls(
                tls::client_config(&authorities.unwrap_or_default()).into(),
            )));
        }
        Ok(options)
    }

    /// With the error to end on, if the broker has more.
    pub async fn retained_messages(&self) -> anyhow::Result<(Vec<Message>, Option<String>)> {
        let Some(url) = &self.retained else { return Ok(Default::default()) };
        let (client, mut events) = AsyncClient::new(self.options(url)?, 1);
        // At QoS 1, Mosquitto would drop all but `max_queued_messages`, and at QoS 0 it may. So its count comes first.
        client
            .try_subscribe_many(["$SYS/#", "#"].map(|filter| SubscribeFilter::new(filter.into(), QoS::AtMostOnce)))?;
        let (mut messages, mut statistics, mut stated) = (Vec::new(), 0, None);
        let (mut is_subscribed, mut deadline) = (false, Instant::now() + ANSWER_TIMEOUT);
        while let Ok(event) = timeout_at(deadline, events.poll()).await {
            match event.map_err(|error| anyhow::anyhow!("cannot read the retained messages of {url}: {error}"))? {
                Event::Incoming(Packet::SubAck(answer))
                    if answer.return_codes.last() == Some(&SubscribeReasonCode::Failure) =>
                {
                    bail!("{url} refused the subscription to #; give a user who may read everything")
                }
                Event::Incoming(Packet::SubAck(_)) => is_subscribed = true,
                Event::Incoming(Packet::Publish(message)) if message.retain && message.topic.starts_with('$') => {
                    statistics += 1;
                    if message.topic == MOSQUITTO_COUNT {
                        stated = String::from_utf8_lossy(&message.payload).parse::<usize>().ok();
                    }
                }
                Event::Incoming(Packet::Publish(message)) if message.retain => {
                    messages.push(Message {
                        payload_base64: STANDARD.encode(message.payload),
                        topic: message.topic,
                        qos: 1,
                    });
                }
                _ => continue,
            }
            deadline = Instant::now() + SILENCE;
        }
        ensure!(is_subscribed, "{url} did not answer the subscription");
        let advice =
            "They are all copied only by a user who may read # and $SYS/#, with `max_queued_messages 0` in Mosquitto";
        match stated.map(|count| count.saturating_sub(statistics)) {
            Some(count) if count <= messages.len() => (),
            Some(count) => {
                let shortfall = format!(
                    "the broker has {count} retained messages, and sent only {}. {advice}; set that, reload it, and import again",
                    messages.len()
                );
                return Ok((messages, Some(shortfall)));
            }
            None => eprintln!("note: the broker does not say how many retained messages it has. {advice}"),
        }
        Ok((messages, None))
    }
}
