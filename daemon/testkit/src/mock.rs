//! A web server on loopback that records what it is sent.

use crate::patiently;
use axum::body::Bytes;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::serve::ListenerExt;
use serde_json::Value;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use tokio::net::TcpListener;
use tokio::sync::mpsc;

pub struct Received {
    pub path: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Received {
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }
}

pub struct Mock {
    pub address: SocketAddr,
    /// A status, and a `Location`.
    answer: Arc<Mutex<(u16, String)>>,
    connections: Arc<AtomicUsize>,
    received: mpsc::UnboundedReceiver<Received>,
}

impl Mock {
    /// On 127.0.0.`host`.
    pub async fn start(host: u8) -> Self {
        let listener = TcpListener::bind(SocketAddr::from(([127, 0, 0, host], 0))).await.unwrap();
        let ((sender, received), address) = (mpsc::unbounded_channel(), listener.local_addr().unwrap());
        let mock =
            Mock { address, answer: Arc::new(Mutex::new((200, String::new()))), connections: Arc::default(), received };
        let (answer, connections) = (mock.answer.clone(), mock.connections.clone());
        let router = axum::Router::new().fallback(async move |uri: Uri, headers: HeaderMap, body: Bytes| {
            let (status, location) = answer.lock().unwrap().clone();
            let _ = sender.send(Received { path: uri.to_string(), headers, body });
            (StatusCode::from_u16(status).unwrap(), [("location", location)])
        });
        let listener = listener.tap_io(move |_| _ = connections.fetch_add(1, Ordering::Relaxed));
        tokio::spawn(axum::serve(listener, router).into_future());
        mock
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn answer(&self, status: u16, location: &str) {
        *self.answer.lock().unwrap() = (status, location.into());
    }

    pub fn connections(&self) -> usize {
        self.connections.load(Ordering::Relaxed)
    }

    pub async fn next(&mut self) -> Received {
        patiently("a request to the mock", self.received.recv()).await.unwrap()
    }
}
