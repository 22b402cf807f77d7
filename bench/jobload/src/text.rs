//! The protocols made of lines: the daemon's own, Valkey's and beanstalkd's.

use crate::wire::Wire;
use crate::{Client, Options};
use anyhow::{Context, Result, bail};

pub struct Line {
    wire: Wire,
    mailbox: String,
}

impl Line {
    pub fn new(mut wire: Wire, options: &Options, mailbox: String) -> Result<Self> {
        wire.put(&[format!("AUTH\n{}\n{}\n", options.user, options.password).as_bytes()]);
        wire.expect("OK").map(|_| Line { wire, mailbox })
    }
}

impl Client for Line {
    fn send(&mut self, bodies: &[String]) -> Result<()> {
        bodies
            .iter()
            .for_each(|body| self.wire.put(&[b"PUSH\n", body.as_bytes(), b"\n", self.mailbox.as_bytes(), b"\n"]));
        bodies.iter().try_for_each(|_| self.wire.expect("OK ").map(drop))
    }

    fn take(&mut self, max: usize) -> Result<Vec<Vec<u8>>> {
        self.wire.put(&[format!("POP\n{}\n", self.mailbox).repeat(max).as_bytes()]);
        (0..max).map(|_| Ok(self.wire.expect("OK ")?.into())).collect()
    }
}

/// A stream with a consumer group.
pub struct Valkey {
    wire: Wire,
    stream: String,
}

impl Valkey {
    pub fn new(wire: Wire, stream: String) -> Result<Self> {
        let mut valkey = Valkey { wire, stream };
        valkey.command(&["XGROUP", "CREATE"], &["workers", "0", "MKSTREAM"]);
        valkey.reply(&mut Vec::new()).map(|()| valkey)
    }

    /// The stream's name goes between the two.
    fn command(&mut self, before: &[&str], after: &[&str]) {
        self.wire.put(&[format!("*{}\r\n", before.len() + 1 + after.len()).as_bytes()]);
        for word in before.iter().chain([&self.stream.as_str()]).chain(after) {
            self.wire.put(&[format!("${}\r\n", word.len()).as_bytes(), word.as_bytes(), b"\r\n"]);
        }
    }

    /// Gathers the strings of one reply.
    fn reply(&mut self, strings: &mut Vec<String>) -> Result<()> {
        match self.wire.line()?.split_at_checked(1).context("an empty reply")? {
            ("*", count) => (0..count.parse::<i64>()?).try_for_each(|_| self.reply(strings))?,
            ("$", _) => strings.push(self.wire.line()?),
            ("+" | ":", _) => (),
            (_, error) => bail!("{error}"),
        }
        Ok(())
    }
}

impl Client for Valkey {
    fn send(&mut self, bodies: &[String]) -> Result<()> {
        bodies.iter().for_each(|body| self.command(&["XADD"], &["*", "b", body]));
        bodies.iter().try_for_each(|_| self.reply(&mut Vec::new()))
    }

    fn take(&mut self, max: usize) -> Result<Vec<Vec<u8>>> {
        let mut strings = Vec::new();
        self.command(&["XREADGROUP", "GROUP", "workers", "one", "COUNT", &max.to_string(), "STREAMS"], &[">"]);
        self.reply(&mut strings)?;
        // After the stream's name: each job's id, its field's name, and its body.
        let ids = Vec::from_iter(strings.iter().skip(1).step_by(3).map(String::as_str));
        self.command(&["XACK"], &[&["workers"], &ids[..]].concat());
        self.command(&["XDEL"], &ids);
        (0..2).try_for_each(|_| self.reply(&mut Vec::new()))?;
        Ok(strings.into_iter().skip(3).step_by(3).map(String::into_bytes).collect())
    }
}

pub struct Beanstalk(Wire);

impl Beanstalk {
    pub fn new(mut wire: Wire, tube: &str) -> Result<Self> {
        wire.put(&[format!("use {tube}\r\nwatch {tube}\r\n").as_bytes()]);
        wire.expect("USING").and_then(|_| wire.expect("WATCHING")).map(|_| Beanstalk(wire))
    }
}

impl Client for Beanstalk {
    fn send(&mut self, bodies: &[String]) -> Result<()> {
        bodies.iter().for_each(|body| self.0.put(&[format!("put 0 0 60 {}\r\n{body}\r\n", body.len()).as_bytes()]));
        bodies.iter().try_for_each(|_| self.0.expect("INSERTED").map(drop))
    }

    fn take(&mut self, max: usize) -> Result<Vec<Vec<u8>>> {
        self.0.put(&[&b"reserve\r\n".repeat(max)]);
        let (mut deletes, mut bodies) = (String::new(), Vec::new());
        for _ in 0..max {
            deletes += &format!("delete {}\r\n", self.0.expect("RESERVED ")?.split(' ').next().unwrap_or_default());
            bodies.push(self.0.line()?.into());
        }
        self.0.put(&[deletes.as_bytes()]);
        (0..max).try_for_each(|_| self.0.expect("DELETED").map(drop)).map(|()| bodies)
    }
}
