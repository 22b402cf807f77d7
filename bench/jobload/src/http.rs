//! The daemon's own HTTP API, and SQS.

use crate::Client;
use crate::wire::Wire;
use anyhow::{Result, ensure};
use hmac::{Hmac, KeyInit, Mac};
use serde::Deserialize;
use sha2::{Digest, Sha256};

const SQS_BATCH: usize = 10;

fn post(wire: &mut Wire, path: &str, headers: &str, body: &str) -> Result<Vec<u8>> {
    let head = format!("POST {path} HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Length: {}\r\n\r\n", body.len());
    wire.put(&[head.as_bytes(), body.as_bytes()]);
    let (status, mut length) = (wire.expect("HTTP/1.1 ")?, 0);
    while let Some(line) = Some(wire.line()?).filter(|line| !line.is_empty()) {
        length = line.strip_prefix("content-length: ").map_or(Ok(length), str::parse)?;
    }
    let answer = wire.bytes(length)?;
    ensure!(status.starts_with('2'), "{status}: {}", String::from_utf8_lossy(&answer));
    Ok(answer)
}

fn list(items: impl Iterator<Item = String>) -> String {
    format!("[{}]", Vec::from_iter(items).join(","))
}

#[derive(Deserialize)]
struct Taken<'a> {
    #[serde(borrow, default, alias = "Messages")]
    items: Vec<Job<'a>>,
}

#[derive(Deserialize)]
struct Job<'a> {
    #[serde(alias = "Body")]
    body: String,
    #[serde(alias = "ReceiptHandle")]
    receipt: &'a str,
}

pub struct Native {
    pub wire: Wire,
    pub queue: String,
    pub token: String,
}

impl Native {
    fn post(&mut self, action: &str, body: &str) -> Result<Vec<u8>> {
        let path = format!("/api/v1/queues/{}/{action}", self.queue);
        post(&mut self.wire, &path, &format!("Authorization: Bearer {}\r\n", self.token), body)
    }
}

impl Client for Native {
    fn send(&mut self, bodies: &[String]) -> Result<()> {
        self.post("jobs", &list(bodies.iter().map(|body| format!(r#"{{"body":"{body}"}}"#)))).map(drop)
    }

    fn take(&mut self, max: usize) -> Result<Vec<Vec<u8>>> {
        let answer = self.post("take", &format!(r#"{{"max":{max}}}"#))?;
        let Taken { items } = serde_json::from_slice(&answer)?;
        self.post(
            "ack",
            &format!(r#"{{"receipts":{}}}"#, list(items.iter().map(|job| format!("\"{}\"", job.receipt)))),
        )?;
        Ok(items.into_iter().map(|job| job.body.into()).collect())
    }
}

pub struct Sqs {
    pub wire: Wire,
    pub queue: String,
    pub key: (String, String),
}

impl Sqs {
    fn call(&mut self, action: &str, fields: &str) -> Result<Vec<u8>> {
        let body = format!(r#"{{"QueueUrl":"{}",{fields}}}"#, self.queue);
        let time = jiff::Timestamp::now().to_string().replace(['-', ':'], "")[..15].to_owned() + "Z";
        let (scope, names) = (format!("{}/us-east-1/sqs/aws4_request", &time[..8]), "host;x-amz-date;x-amz-target");
        let headers = format!("x-amz-date:{time}\nx-amz-target:AmazonSQS.{action}\n");
        let hash = |text: &str| hex::encode(Sha256::digest(text));
        let request = hash(&format!("POST\n/\n\nhost:localhost\n{headers}\n{names}\n{}", hash(&body)));
        let text = format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{request}");
        let mut signature = format!("AWS4{}", self.key.1).into_bytes();
        for part in scope.split('/').chain([text.as_str()]) {
            signature = Hmac::<Sha256>::new_from_slice(&signature)?.chain_update(part).finalize().into_bytes().to_vec();
        }
        let login =
            format!("Credential={}/{scope}, SignedHeaders={names}, Signature={}", self.key.0, hex::encode(signature));
        let headers = format!("{}Authorization: AWS4-HMAC-SHA256 {login}\r\n", headers.replace('\n', "\r\n"));
        post(&mut self.wire, "/", &headers, &body)
    }

    fn batch<'a>(&mut self, action: &str, field: &str, values: impl Iterator<Item = &'a str>) -> Result<()> {
        let entries = list(values.enumerate().map(|(id, value)| format!(r#"{{"Id":"{id}","{field}":"{value}"}}"#)));
        let answer = self.call(action, &format!(r#""Entries":{entries}"#))?;
        ensure!(answer.ends_with(br#""Failed":[]}"#), "{}", String::from_utf8_lossy(&answer));
        Ok(())
    }
}

impl Client for Sqs {
    fn send(&mut self, bodies: &[String]) -> Result<()> {
        bodies
            .chunks(SQS_BATCH)
            .try_for_each(|some| self.batch("SendMessageBatch", "MessageBody", some.iter().map(String::as_str)))
    }

    fn take(&mut self, max: usize) -> Result<Vec<Vec<u8>>> {
        let answer = self.call("ReceiveMessage", &format!(r#""MaxNumberOfMessages":{}"#, max.min(SQS_BATCH)))?;
        let Taken { items } = serde_json::from_slice(&answer)?;
        self.batch("DeleteMessageBatch", "ReceiptHandle", items.iter().map(|job| job.receipt))?;
        Ok(items.into_iter().map(|job| job.body.into()).collect())
    }
}
