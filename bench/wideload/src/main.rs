//! Times what spans modules, interfaces and restarts, on a daemon of its own. An answer that it finds wrong is a panic.

mod costs;
mod heavy;
mod interfaces;

use clap::{Parser, Subcommand};
use messaging_testkit::mqtt::message;
use messaging_testkit::{Process, Target};
use rustix::thread::{CpuSet, sched_setaffinity};
use std::time::{Duration, Instant};

const CONFIG: &str = "
queue.queues.jobs = {}
chat.posts_per_second = 1000000
notify.rules.wide = { on = 'wide', to = ['role:member'], active = ['inbox'] }
";

#[derive(Parser)]
struct Options {
    /// The daemon's binary
    #[arg(long)]
    binary: String,
    /// Keep the daemon on core 0, and this program on core 1
    #[arg(long)]
    pinned: bool,
    #[command(subcommand)]
    scenario: Scenario,
}

#[derive(Clone, Copy, Subcommand)]
enum Scenario {
    /// Others' latency beside heavy work on this many items
    Heavy { work: heavy::Work, count: usize },
    /// A start with this many stored messages, and what it then uses while idle
    Start { count: usize },
    /// 30 sensors that report every 10 seconds
    Sensors,
    /// This many users connect at once after a restart
    Logins { count: usize },
    /// Publishes over HTTP, and a stream of server-sent events, with payloads of this size
    Http { size: usize },
    /// Commands, beside this many stored jobs and retained messages
    Commands { count: usize },
}

pub struct Bench {
    daemon: Process,
    is_pinned: bool,
}

impl Bench {
    /// Threads and processes that this thread starts from now on are on that core too.
    fn move_to(&self, core: usize) {
        let mut cores = CpuSet::new();
        cores.set(core);
        self.is_pinned.then(|| sched_setaffinity(None, &cores).unwrap());
    }

    /// Returns the milliseconds until it is ready, to the nearest 10.
    async fn start(&mut self) -> f64 {
        self.move_to(0);
        let time = milliseconds(self.daemon.run()).await;
        self.move_to(1);
        time
    }

    /// A number from a file in the daemon's `/proc` folder.
    fn figure(&self, file: &str, key: &str) -> f64 {
        let text = std::fs::read_to_string(format!("/proc/{}/{file}", self.daemon.pid())).unwrap();
        text.lines().find_map(|line| line.strip_prefix(key)).unwrap().trim_end_matches("kB").trim().parse().unwrap()
    }

    async fn cpu_share(&self, time: Duration) -> f64 {
        let before = self.cpu_seconds();
        tokio::time::sleep(time).await;
        (self.cpu_seconds() - before) / time.as_secs_f64()
    }

    /// To the hundredth.
    fn cpu_seconds(&self) -> f64 {
        let text = std::fs::read_to_string(format!("/proc/{}/stat", self.daemon.pid())).unwrap();
        text.rsplit(')')
            .next()
            .unwrap()
            .split(' ')
            .skip(12)
            .take(2)
            .map(|ticks| ticks.parse::<f64>().unwrap() / 100.0)
            .sum()
    }
}

async fn milliseconds<T>(work: impl Future<Output = T>) -> f64 {
    let start = Instant::now();
    work.await;
    start.elapsed().as_secs_f64() * 1e3
}

/// Messages of 256 bytes, each to the topic that `topic` makes of its number.
async fn fill(daemon: &Target, count: usize, topic: impl Fn(usize) -> String) {
    let messages = (0..count).map(|number| {
        let mut message = message(&topic(number), format!("{number:x<256}"), 1);
        message.retain = message.topic_name.starts_with("kept/");
        message
    });
    daemon.mqtt("").connect().await.publish_many(messages).await;
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let Options { binary, pinned, scenario } = Options::parse();
    let mut bench = Bench { daemon: Process::prepare(binary.leak(), CONFIG), is_pinned: pinned };
    bench.start().await;
    let mut report = match scenario {
        Scenario::Heavy { work, count } => heavy::run(&bench, work, count).await,
        Scenario::Start { count } => costs::start(&mut bench, count).await,
        Scenario::Sensors => costs::sensors(&bench).await,
        Scenario::Logins { count } => interfaces::logins(&mut bench, count).await,
        Scenario::Http { size } => interfaces::http(&bench, size).await,
        Scenario::Commands { count } => interfaces::commands(&bench, count).await,
    };
    report["ok"] = true.into();
    println!("{report}");
}
