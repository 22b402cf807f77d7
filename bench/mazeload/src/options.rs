//! The command line.

use std::str::FromStr;
use std::time::Duration;

pub const USAGE: &str = "\
Usage: mazeload [options]      (the server must listen on 127.0.0.1)
  --source-port N   event source port                      [9090]
  --client-port N   user client port                       [9099]
  --events N        events to send                         [10000000]
  --clients N       connected users                        [100]
  --users N         all users, connected or not            [10 x clients]
  --max-batch N     largest shuffled batch, 1 = in order   [100]
  --seed N          seed of the stream                     [666]
  --lf              send and expect LF in place of CRLF
  --pid N           report this process's CPU and peak RSS
  --timeout SECS    limit from first connect to last byte  [120]
  --settle-ms N     pause before the first event           [500]
  --hold-source     keep the source open after the last event
";

#[derive(Clone, Debug)]
pub struct Options {
    pub source_port: u16,
    pub client_port: u16,
    pub events: u64,
    pub clients: u32,
    pub users: u32,
    pub max_batch: u32,
    pub seed: u64,
    pub lf: bool,
    pub pid: Option<u32>,
    pub timeout: Duration,
    pub settle: Duration,
    pub hold_source: bool,
}

impl Options {
    pub fn parse(args: impl IntoIterator<Item = String>) -> Result<Self, String> {
        let mut o = Options {
            source_port: 9090,
            client_port: 9099,
            events: 10_000_000,
            clients: 100,
            users: 0,
            max_batch: 100,
            seed: 666,
            lf: false,
            pid: None,
            timeout: Duration::from_secs(120),
            settle: Duration::from_millis(500),
            hold_source: false,
        };
        let mut users = None;
        let mut args = args.into_iter();
        while let Some(flag) = args.next() {
            let rest = &mut args;
            match flag.as_str() {
                "--source-port" => o.source_port = number(&flag, rest)?,
                "--client-port" => o.client_port = number(&flag, rest)?,
                "--events" => o.events = number(&flag, rest)?,
                "--clients" => o.clients = number(&flag, rest)?,
                "--users" => users = Some(number(&flag, rest)?),
                "--max-batch" => o.max_batch = number(&flag, rest)?,
                "--seed" => o.seed = number(&flag, rest)?,
                "--lf" => o.lf = true,
                "--pid" => o.pid = Some(number(&flag, rest)?),
                "--timeout" => o.timeout = Duration::from_secs(number::<u32>(&flag, rest)?.into()),
                "--settle-ms" => o.settle = Duration::from_millis(number::<u32>(&flag, rest)?.into()),
                "--hold-source" => o.hold_source = true,
                _ => return Err(format!("unknown option {flag} (try --help)")),
            }
        }
        o.users = users.unwrap_or(o.clients.saturating_mul(10));
        if o.events == 0 || o.clients == 0 || o.max_batch == 0 || o.timeout.is_zero() {
            return Err("--events, --clients, --max-batch and --timeout must be above 0".into());
        }
        if o.users < o.clients.max(2) {
            return Err("--users must be at least 2 and at least --clients".into());
        }
        Ok(o)
    }

    pub fn line_end(&self) -> &'static [u8] {
        if self.lf { b"\n" } else { b"\r\n" }
    }
}

fn number<T: FromStr>(flag: &str, args: &mut impl Iterator<Item = String>) -> Result<T, String> {
    let text = args.next().ok_or_else(|| format!("{flag} needs a value"))?;
    text.parse().map_err(|_| format!("{flag}: {text:?} is not a whole number in range"))
}
