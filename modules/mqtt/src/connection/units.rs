//! What a connection asks of the writer while it goes on with its traffic.

use super::{Connection, Notice};
use crate::client::Client;
use crate::codec::Fault;
use crate::feed::Pump;
use crate::outbound::{Progress, Source};
use crate::sessions::{Sessions, sql};
use messaging_core::bus::{Envelope, Qos};
use messaging_core::store::{Store, Urgency, Writer};
use messaging_core::{Error, Refusal};
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::ops::AddAssign;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// A connection stops reading while this much of its input is uncommitted.
const MAX_PENDING_BYTES: u32 = 1 << 20;

pub enum Operation {
    Publish(Envelope, u16),
    /// A QoS 0 message that was delivered live.
    Keep(Envelope),
    /// PUBREL from a stored session.
    Release(u16),
    /// It needs no write, only its place in the order.
    Answer(Answer),
}

pub enum Answer {
    Accepted(Qos, u16),
    /// `is_denial`: the sender lacks the right, on a topic that is no module's.
    Refused {
        qos: Qos,
        packet_id: u16,
        is_denial: bool,
        refusal: Box<Refusal>,
    },
    Released {
        packet_id: u16,
        was_held: bool,
    },
    NotKept(Box<Refusal>),
}

impl Operation {
    fn cost(&self) -> Cost {
        let bytes = match self {
            Operation::Publish(message, _) | Operation::Keep(message) => message.size(),
            Operation::Release(_) | Operation::Answer(_) => size_of::<Operation>(),
        };
        Cost { ordered: u32::from(!matches!(self, Operation::Keep(_))), bytes: bytes as u32 }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Cost {
    /// Operations that are answered or delivered after their commit.
    pub ordered: u32,
    bytes: u32,
}

impl AddAssign for Cost {
    fn add_assign(&mut self, other: Cost) {
        (self.ordered, self.bytes) = (self.ordered + other.ordered, self.bytes + other.bytes);
    }
}

/// The operations of one read, which go to the writer together.
#[derive(Default)]
pub struct Submission {
    operations: VecDeque<Operation>,
    pub cost: Cost,
}

impl Submission {
    pub fn push(&mut self, operation: Operation) {
        self.cost += operation.cost();
        self.operations.push_back(operation);
    }
}

/// Each unit takes from the front what fits its commit. So a large fan-out lets other clients' units in between,
/// and the connection's own stay in order.
type Operations = Arc<Queue>;

#[derive(Default)]
struct Queue {
    waiting: Mutex<VecDeque<Operation>>,
    /// A unit for what is left over follows the open commit, and one is enough.
    is_continued: AtomicBool,
}

/// What the writer has not answered.
#[derive(Default)]
pub struct Pending {
    pub cost: Cost,
    operations: Option<Operations>,
}

impl Pending {
    /// A connection with nothing pending may always read, so that a busy store never holds up live traffic.
    #[inline]
    pub fn is_over_bound(&self, store: &Store) -> bool {
        self.cost.bytes > 0 && (self.cost.bytes >= MAX_PENDING_BYTES || store.is_busy())
    }
}

impl Connection {
    #[inline]
    pub(super) fn submit(&mut self, Submission { mut operations, cost }: Submission) {
        if operations.is_empty() {
            return;
        }
        self.pending.cost += cost;
        let queue = self.pending.operations.get_or_insert_default();
        queue.waiting.lock().append(&mut operations);
        let urgency = if cost.ordered > 0 { Urgency::Now } else { Urgency::Soon };
        submit_unit(&self.broker.context.store, self.client.clone(), queue.clone(), cost.bytes as usize, urgency);
    }

    pub(super) fn handle_answers(&mut self, outcome: Result<(Cost, Vec<Answer>), Error>) -> Result<(), Fault> {
        let left = &mut self.pending.cost;
        let answers = match outcome {
            Ok((done, answers)) => {
                (left.ordered, left.bytes) =
                    (left.ordered.saturating_sub(done.ordered), left.bytes.saturating_sub(done.bytes));
                Ok(answers)
            }
            Err(error) => {
                self.pending.operations.take().inspect(|queue| queue.waiting.lock().clear());
                // Nothing was promised for QoS 0.
                if std::mem::take(left).ordered == 0 { Ok(Vec::new()) } else { Err(error) }
            }
        };
        self.pending.operations.take_if(|_| left.bytes == 0);
        // After a gap, a later acknowledgement would be taken for the missing one.
        if self.has_failed_answer {
            return Ok(());
        }
        let mut replies = Vec::new();
        let written = answers
            .map_err(Fault::from)
            .and_then(|answers| answers.into_iter().try_for_each(|answer| self.write_answer(answer, &mut replies)));
        self.client.mailbox.lock().outbound.reply(&replies);
        self.has_failed_answer = written.is_err();
        written
    }

    /// Tells backlogs and feeds what the client has taken.
    #[inline]
    pub(super) fn submit_progress(&self, progress: Vec<Progress>) {
        if progress.is_empty() {
            return;
        }
        let (mut own, mut served) = (Vec::with_capacity(progress.len()), Vec::new());
        for step in progress {
            match step {
                Progress::Settled(Source::Feed(pump, receipt)) => served.push((pump, receipt)),
                step => own.push(step),
            }
        }
        for run in served.chunk_by(|(first, _), (second, _)| Arc::ptr_eq(first, second)) {
            self.acknowledge_feed(&run[0].0, &Vec::from_iter(run.iter().map(|(_, receipt)| *receipt)));
        }
        if own.is_empty() {
            return;
        }
        // A plain acknowledgement that a crash loses only means a repeat, which QoS 1 allows.
        let can_wait = own.iter().all(|step| matches!(step, Progress::Settled(Source::Backlog(_))));
        let (client, notified) = (self.client.clone(), self.client.clone());
        self.broker.context.store.submit(
            own.len() * size_of::<Progress>(),
            if can_wait { Urgency::Soon } else { Urgency::Now },
            |writer| Box::pin(async move { record_progress(writer, &client, own) }),
            move |exchanges| match exchanges {
                Ok(entries) if entries.is_empty() => (),
                Ok(entries) => {
                    notified.post(|mailbox| entries.into_iter().for_each(|id| mailbox.outbound.handle_commit(id)))
                }
                Err(error) => notified.close(error.into()),
            },
        );
    }

    fn acknowledge_feed(&self, pump: &Pump, receipts: &[i64]) {
        if let (Some(position), Some(session)) = (pump.acknowledge(receipts), self.client.session()) {
            let (filter, client) = (pump.filter.clone(), self.client.clone());
            self.broker.context.store.submit(
                0,
                Urgency::Soon,
                move |writer| {
                    Box::pin(async move {
                        writer.keeper::<Sessions>().0.session_of(&client)?;
                        Ok(sql::set_position(&mut writer.unit.db, session, &filter, position).await?)
                    })
                },
                drop,
            );
        }
    }

    pub(super) fn request_page(&self, after: i64) {
        let (client, notified) = (self.client.clone(), self.client.clone());
        self.broker.context.store.submit(
            0,
            Urgency::Now,
            move |writer| {
                Box::pin(async move {
                    let (sessions, unit) = writer.keeper::<Sessions>();
                    sessions.read_page(unit, &client, after).await
                })
            },
            move |result| result.unwrap_or_else(|error| notified.close(error.into())),
        );
    }
}

fn submit_unit(store: &Store, client: Arc<Client>, queue: Operations, bytes: usize, urgency: Urgency) {
    let (notified, next) = (client.clone(), store.clone());
    store.submit(
        bytes,
        urgency,
        |writer| {
            Box::pin(async move {
                let outcome = apply(writer, &client, &queue).await?;
                if has_to_wait(writer, &client)
                    && !queue.waiting.lock().is_empty()
                    && !queue.is_continued.swap(true, Ordering::Relaxed)
                {
                    writer.unit.after_commit(move || {
                        queue.is_continued.store(false, Ordering::Relaxed);
                        submit_unit(&next, client, queue, 0, Urgency::Now);
                    });
                }
                Ok(outcome)
            })
        },
        move |outcome| notified.notify(Notice::Answered(outcome)),
    );
}

/// Whether the client's further messages are for a later commit.
fn has_to_wait(writer: &mut Writer, client: &Client) -> bool {
    writer.unit.is_heavy() || writer.keeper::<Sessions>().0.backlogs.holds_back(client.key)
}

async fn apply(writer: &mut Writer, client: &Client, queue: &Operations) -> Result<(Cost, Vec<Answer>), Error> {
    let session = writer.keeper::<Sessions>().0.session_of(client)?;
    let hold_packet_id = |writer: &mut Writer, packet_id, is_held| {
        session.into_iter().for_each(|session| writer.keeper::<Sessions>().0.set_received(session, packet_id, is_held));
    };
    // A retained message that went out live must be stored before any later replay reads.
    let next =
        |waits: bool| queue.waiting.lock().pop_front_if(|operation| !waits || matches!(operation, Operation::Keep(_)));
    let (mut done, mut answers) = (Cost::default(), Vec::new());
    while let Some(operation) = next(has_to_wait(writer, client)) {
        done += operation.cost();
        match operation {
            Operation::Publish(message, packet_id) => {
                let (qos, records) = (message.view().qos, writer.keeper::<Sessions>().0.backlogs.records());
                let answer = match Error::split(writer.publish(message).await)? {
                    Ok(_) => Answer::Accepted(qos, packet_id),
                    Err(refusal) => Answer::Refused { qos, packet_id, is_denial: false, refusal: refusal.into() },
                };
                if matches!(answer, Answer::Accepted(Qos::ExactlyOnce, _)) {
                    hold_packet_id(writer, packet_id, true);
                }
                answers.push(answer);
                writer.keeper::<Sessions>().0.backlogs.charge(client.key, records);
            }
            Operation::Keep(message) => {
                answers.extend(writer.keep(message).err().map(|cause| Answer::NotKept(cause.into())))
            }
            Operation::Release(packet_id) => {
                hold_packet_id(writer, packet_id, false);
                answers.push(Answer::Released { packet_id, was_held: true });
            }
            Operation::Answer(answer) => answers.push(answer),
        }
    }
    Ok((done, answers))
}

/// Returns the entries whose QoS 2 exchange goes on after the commit.
fn record_progress(writer: &mut Writer, client: &Client, progress: Vec<Progress>) -> Result<Vec<i64>, Error> {
    let (sessions, _) = writer.keeper::<Sessions>();
    let (session, mut exchanges) = (sessions.session_of(client)?, Vec::new());
    for step in progress {
        match step {
            Progress::Settled(Source::Backlog(entry)) => sessions.settle(session, entry),
            Progress::Settled(Source::Group(entry)) => sessions.settle(None, entry),
            Progress::Settled(Source::Live | Source::Feed(..)) => (),
            Progress::Received(entry) => {
                session.into_iter().for_each(|session| sessions.release(session, entry));
                exchanges.push(entry);
            }
            Progress::Completed(entry) => {
                sessions.settle(session, entry);
                exchanges.push(entry);
            }
        }
    }
    Ok(exchanges)
}
