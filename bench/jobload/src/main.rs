//! Times the whole cycle of a job (send, take, acknowledge) against a server on loopback, and verifies every job.
//!
//! Each connection has a queue of its own, and sends a batch, takes a batch and acknowledges it in turn.

mod amqp;
mod http;
mod mqtt;
mod text;
mod wire;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use std::sync::Barrier;
use std::time::{Duration, Instant};

const WARM_UP: Duration = Duration::from_millis(500);
const NUMBER_DIGITS: usize = 12;

#[derive(Clone, Copy, ValueEnum)]
enum Protocol {
    Http,
    Sqs,
    Mqtt,
    Line,
    Valkey,
    Beanstalk,
    Amqp,
}

#[derive(Parser)]
struct Options {
    protocol: Protocol,
    /// The server's port on 127.0.0.1
    #[arg(long)]
    port: u16,
    /// A user name, or an SQS access key
    #[arg(long, default_value = "guest")]
    user: String,
    /// A password, a token, or an SQS secret
    #[arg(long, default_value = "guest")]
    password: String,
    /// Their queues, or mailboxes, are named q0, q1, …
    #[arg(long, default_value_t = 8)]
    connections: usize,
    /// Jobs in each request or pipeline
    #[arg(long, default_value_t = 100)]
    batch: usize,
    /// Bytes in each job
    #[arg(long, default_value_t = 256)]
    size: usize,
    /// Jobs that are sent first, and stay ahead of the new ones
    #[arg(long, default_value_t = 0)]
    backlog: usize,
    #[arg(long, default_value_t = 3)]
    seconds: u64,
}

/// One connection to one queue.
trait Client {
    /// Returns when the server has confirmed them all.
    fn send(&mut self, bodies: &[String]) -> Result<()>;

    /// Takes up to `max` jobs and acknowledges them.
    fn take(&mut self, max: usize) -> Result<Vec<Vec<u8>>>;
}

fn connect(options: &Options, queue: String) -> Result<Box<dyn Client>> {
    let wire = wire::Wire::connect(options.port)?;
    Ok(match options.protocol {
        Protocol::Http => Box::new(http::Native { wire, queue, token: options.password.clone() }),
        Protocol::Sqs => Box::new(http::Sqs { wire, queue, key: (options.user.clone(), options.password.clone()) }),
        Protocol::Mqtt => Box::new(mqtt::Mqtt::new(wire, options, &queue)?),
        Protocol::Line => Box::new(text::Line::new(wire, options, queue)?),
        Protocol::Valkey => Box::new(text::Valkey::new(wire, queue)?),
        Protocol::Beanstalk => Box::new(text::Beanstalk::new(wire, &queue)?),
        Protocol::Amqp => Box::new(amqp::Amqp::new(wire, options, queue)?),
    })
}

/// Letters and digits, so that no protocol escapes them.
fn body(number: usize, size: usize) -> String {
    let filler = char::from(b'a' + (number % 26) as u8).to_string();
    format!("{number:0NUMBER_DIGITS$}{}", filler.repeat(size.saturating_sub(NUMBER_DIGITS)))
}

struct Worker<'a> {
    options: &'a Options,
    client: Box<dyn Client>,
    sent: usize,
    taken: usize,
}

impl Worker<'_> {
    fn send(&mut self, count: usize) -> Result<()> {
        self.sent += count;
        self.client.send(&Vec::from_iter((self.sent - count..self.sent).map(|number| body(number, self.options.size))))
    }

    /// Returns the jobs a second.
    fn cycle_for(&mut self, length: Duration) -> Result<f64> {
        let (start, before) = (Instant::now(), self.taken);
        while start.elapsed() < length {
            self.send(self.options.batch)?;
            let goal = self.taken + self.options.batch;
            while self.taken < goal {
                let jobs = self.client.take(goal - self.taken)?;
                ensure!(!jobs.is_empty(), "job {} is missing", self.taken);
                for job in jobs {
                    ensure!(
                        job == body(self.taken, self.options.size).as_bytes(),
                        "job {} is wrong or out of order",
                        self.taken
                    );
                    self.taken += 1;
                }
            }
        }
        Ok((self.taken - before) as f64 / start.elapsed().as_secs_f64())
    }
}

fn work(options: &Options, index: usize, start: &Barrier) -> Result<f64> {
    let prepare = || {
        let mut worker = Worker { options, client: connect(options, format!("q{index}"))?, sent: 0, taken: 0 };
        while worker.sent < options.backlog / options.connections {
            worker.send(options.batch)?;
        }
        anyhow::Ok(worker)
    };
    let worker = prepare();
    start.wait();
    let mut worker = worker?;
    worker.cycle_for(WARM_UP)?;
    worker.cycle_for(Duration::from_secs(options.seconds))
}

fn main() -> Result<()> {
    let options = &Options::parse();
    let start = &Barrier::new(options.connections);
    let rate: Result<f64> = std::thread::scope(|scope| {
        let threads =
            Vec::from_iter((0..options.connections).map(|index| scope.spawn(move || work(options, index, start))));
        threads.into_iter().map(|thread| thread.join().expect("a connection's thread panicked")).sum()
    });
    let (jobs_per_s, error) = (rate.as_ref().ok(), rate.as_ref().err().map(|error| format!("{error:#}")));
    println!("{}", serde_json::json!({"jobs_per_s": jobs_per_s, "error": error, "ok": rate.is_ok()}));
    rate.map(drop)
}
