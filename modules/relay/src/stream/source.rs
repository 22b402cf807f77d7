//! The source's connection, which drives the engine.

use super::checkpoint;
use super::engine::{Engine, Limits};
use super::graph::Graph;
use super::outlets::Outlets;
use crate::Relay;
use messaging_core::clock::{self, Millis, Time};
use messaging_core::listen::{Peer, Stream};
use messaging_core::{Error, StoreError};
use std::sync::Arc;
use std::time::Duration;
use tokio::time::Instant;

/// The source before may have closed, and still have events in its socket.
const TURN_TIMEOUT: Duration = Duration::from_secs(1);
/// While more input is at hand, lines gather up to this much or this long, so that each client gets few writes.
const GATHERED_BYTES: usize = 2 << 20;
const GATHERING_TIME: Duration = Duration::from_millis(20);
const PACING_PAUSE: Duration = Duration::from_millis(1);
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(1);
const CHANGES_PER_CHECKPOINT: usize = 4096;
const GAP_LOGGED_AFTER: Millis = 5000;
const CLAIM_PAUSE: Duration = Duration::from_millis(20);
pub const LEFT_CLUSTER: &str = "this node has lost its place in the cluster";

pub async fn serve(relay: Arc<Relay>, mut stream: Stream, peer: Peer) {
    let outcome = async {
        if !relay.config.load().source.admits(peer.address.ip()) {
            return Err("the address is not in `relay.source.allowed_networks`".to_owned());
        }
        let session = async |engine: &mut Option<Engine>, node| {
            let (engine, now) = (loaded(&relay, engine).await?, Instant::now());
            let session = Session {
                relay: &relay,
                node,
                engine,
                outlets: Outlets::default(),
                handed_at: now,
                checkpoint_at: now,
                gap: None,
            };
            Ok(session.run(&mut stream, peer).await)
        };
        match in_turn(&relay, session).await {
            Ok(outcome) => outcome.unwrap_or_else(|| Err("another source is connected".into())),
            Err(error) => Err(error.to_string()),
        }
    };
    let farewell = outcome.await.err().map(|cause| {
        tracing::warn!(address = %peer.address, "a source of the relay was closed: {cause}");
        format!("ERR {cause}\n")
    });
    stream.close_with(&relay.context, farewell.unwrap_or_default().as_bytes()).await;
}

/// Runs `work` as the only one that has the stream, with this node's id. `None` if a source has it.
pub async fn in_turn<T>(
    relay: &Relay,
    work: impl AsyncFnOnce(&mut Option<Engine>, i64) -> Result<T, Error>,
) -> Result<Option<T>, Error> {
    let (deadline, store) = (Instant::now() + TURN_TIMEOUT, &relay.context.store);
    let Ok(mut engine) = tokio::time::timeout_at(deadline, relay.stream.engine.lock()).await else { return Ok(None) };
    if relay.context.cluster.is_none() {
        return work(&mut engine, 0).await.map(Some);
    }
    let node = loop {
        match checkpoint::claim(store).await? {
            Some(node) => break node,
            None if Instant::now() >= deadline => return Ok(None),
            None => tokio::time::sleep(CLAIM_PAUSE).await,
        }
    };
    // Another node may have moved the checkpoint.
    *engine = None;
    let outcome = work(&mut engine, node).await;
    checkpoint::release(store, node).await;
    outcome.map(Some)
}

pub async fn loaded<'a>(relay: &Relay, engine: &'a mut Option<Engine>) -> Result<&'a mut Engine, StoreError> {
    if let Some(engine) = engine {
        return Ok(engine);
    }
    let (next, graph) =
        if relay.stream.resumes { checkpoint::load(&relay.context.store).await? } else { (1, Graph::default()) };
    let report = &mut *relay.stream.report.lock();
    (report.next_sequence, report.resend_from, report.checkpoint, report.edges) = (next, next, next, graph.edges());
    Ok(engine.insert(Engine::new(next, graph, report.counts)))
}

struct Gap {
    missing: u64,
    since: Millis,
    is_logged: bool,
}

struct Session<'a> {
    relay: &'a Arc<Relay>,
    node: i64,
    engine: &'a mut Engine,
    outlets: Outlets,
    handed_at: Instant,
    checkpoint_at: Instant,
    gap: Option<Gap>,
}

impl Session<'_> {
    async fn run(mut self, stream: &mut Stream, peer: Peer) -> Result<(), String> {
        let shared = &self.relay.stream;
        shared.report.lock().source = Some(peer.address.to_string());
        shared.lobby.set_watched(true);
        let outcome = self.read_to_end(stream).await;
        self.hand_over();
        shared.lobby.set_watched(false);

        let (missing, dropped) = (self.engine.sequencer.next(), self.engine.sequencer.waiting());
        let loss = (dropped > 0 && outcome.is_ok())
            .then(|| format!("the source closed without the event {missing}; {dropped} events behind it were dropped"));
        loss.iter().for_each(|loss| tracing::warn!("{loss}"));
        self.engine.end_stream();
        let saved = self.checkpoint().await;
        if !shared.resumes {
            *self.engine = Engine::new(1, Graph::default(), self.engine.counts);
        }
        self.watch_gap();
        self.report();
        let (outcome, report) = (outcome.and(saved), &mut *shared.report.lock());
        (report.source, report.last_problem) = (None, outcome.clone().err().or(loss));
        report.changed_at = Some(Time(clock::now()));
        outcome
    }

    async fn read_to_end(&mut self, stream: &mut Stream) -> Result<(), String> {
        let (context, shared, node) = (&self.relay.context, &self.relay.stream, self.node);
        let mut roster = context.cluster.as_ref().map(|cluster| cluster.roster());
        let mut has_left = std::pin::pin!(async {
            match &mut roster {
                Some(roster) => drop(roster.wait_for(|roster| !roster.nodes.contains_key(&node)).await),
                None => std::future::pending().await,
            }
        });
        loop {
            let (has_gathered, deadline) = (self.outlets.bytes > 0, self.next_deadline());
            let input = tokio::select! {
                            biased;
                            () = context.stopping.cancelled() => return Ok(()),
                            () = &mut has_left => return Err(LEFT_CLUSTER.into()),
            () = shared.skip.notified() => {
                                self.engine.skip_gap();
                                Vec::new()
                            }
                            read = stream.read_some() => match read {
                                Ok(input) if !input.is_empty() => input,
                                _ => return Ok(()),
                            },
                            () = std::future::ready(()), if has_gathered => {
                                self.hand_over();
                                continue;
                            }
                            () = tokio::time::sleep(deadline.unwrap_or_default()), if deadline.is_some() => Vec::new(),
                        };
            self.relay.muster().await;
            self.outlets.take_in(shared.lobby.take_changes(self.relay), &context.bus);
            self.advance(&input).await?;
            while self.watch_gap() {
                self.engine.skip_gap();
                self.advance(&[]).await?;
            }
            self.report();
        }
    }

    async fn advance(&mut self, mut input: &[u8]) -> Result<(), String> {
        let config = self.relay.config.load_full();
        let limits =
            Limits { waiting_events: config.max_waiting_events.get() as usize, edges: config.max_edges.get() as usize };
        loop {
            let has_more = self.engine.advance(&mut input, limits, &mut self.outlets)?;
            let changes = self.engine.graph.changes.as_ref().map(|changes| changes.len());
            if changes.is_some_and(|count| {
                count >= CHANGES_PER_CHECKPOINT || self.checkpoint_at.elapsed() >= CHECKPOINT_INTERVAL
            }) {
                self.hand_over();
                self.checkpoint().await?;
            }
            if self.outlets.bytes >= GATHERED_BYTES || self.handed_at.elapsed() >= GATHERING_TIME {
                self.hand_over();
                tokio::task::yield_now().await;
                while self.outlets.is_source_ahead(self.relay.muster().await)
                    && !self.relay.context.stopping.is_cancelled()
                {
                    tokio::time::sleep(PACING_PAUSE).await;
                }
            }
            tokio::task::yield_now().await;
            if !has_more {
                return Ok(());
            }
        }
    }

    fn hand_over(&mut self) {
        let cut_off = self.outlets.hand_over(&self.relay.context.bus);
        self.relay.stream.report.lock().slow_clients += cut_off;
        self.handed_at = Instant::now();
    }

    fn needs_checkpoint(&self) -> bool {
        self.relay.stream.resumes && self.relay.stream.report.lock().checkpoint != self.engine.sequencer.next()
    }

    async fn checkpoint(&mut self) -> Result<(), String> {
        let (next, is_needed) = (self.engine.sequencer.next(), self.needs_checkpoint());
        if let Some(changes) = self.engine.graph.changes.as_mut().filter(|_| is_needed) {
            let saved = checkpoint::save(&self.relay.context.store, self.node, next, changes).await;
            saved.map_err(|error| format!("the checkpoint cannot be written: {error}"))?;
            changes.clear();
            self.relay.stream.report.lock().checkpoint = next;
        }
        self.checkpoint_at = Instant::now();
        Ok(())
    }

    fn skip_time(&self) -> Option<Millis> {
        Some(clock::after(self.gap.as_ref()?.since, self.relay.config.load().skip_gap_after?.0))
    }

    fn next_deadline(&self) -> Option<Duration> {
        let log = self.gap.as_ref().filter(|gap| !gap.is_logged).map(|gap| gap.since + GAP_LOGGED_AFTER);
        // Looking again now and then finds a `skip_gap_after` that a reload has brought.
        let look_again = (self.gap.is_some() || self.needs_checkpoint()).then_some(CHECKPOINT_INTERVAL);
        log.into_iter()
            .chain(self.skip_time().filter(|&time| time > clock::now()))
            .map(clock::until)
            .chain(look_again)
            .min()
    }

    /// Returns whether it is time to skip it.
    fn watch_gap(&mut self) -> bool {
        let (missing, waiting, now) = (self.engine.sequencer.next(), self.engine.sequencer.waiting(), clock::now());
        self.gap.take_if(|gap| gap.missing != missing || waiting == 0);
        if waiting > 0 {
            let gap = self.gap.get_or_insert(Gap { missing, since: now, is_logged: false });
            if now >= gap.since + GAP_LOGGED_AFTER && !std::mem::replace(&mut gap.is_logged, true) {
                tracing::warn!(missing, waiting, "the relay is waiting for a missing event");
            }
        }
        // A wider gap is more likely one stray number, and skipping it would turn all that follows into repeats.
        let widest = self.relay.config.load().max_waiting_events.get().into();
        self.skip_time().is_some_and(|time| time <= now) && self.engine.sequencer.gap() <= widest
    }

    fn report(&mut self) {
        let (report, sequencer) = (&mut *self.relay.stream.report.lock(), &self.engine.sequencer);
        (report.next_sequence, report.waiting_events) = (sequencer.next(), sequencer.waiting());
        report.resend_from = if self.relay.stream.resumes { sequencer.next() } else { 1 };
        (report.missing, report.missing_since) = self.gap.as_ref().map(|gap| (gap.missing, Time(gap.since))).unzip();
        (report.edges, report.counts) = (self.engine.graph.edges(), self.engine.counts);
        report.deliveries += std::mem::take(&mut self.outlets.deliveries);
    }
}
