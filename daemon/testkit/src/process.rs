//! The real binary, as a child process.

use crate::{Target, configuration, eventually};
use messaging_core::data_dir;
use rustix::process::{Pid, Signal, kill_process};
use std::fs::{self, File};
use std::io::Write;
use std::ops::Deref;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use tempfile::TempDir;

pub struct Process {
    binary: &'static str,
    /// For the daemon.
    pub environment: Vec<(&'static str, PathBuf)>,
    folder: TempDir,
    running: Option<(Child, Option<Target>)>,
}

impl Process {
    /// Writes the configuration and starts nothing.
    pub fn prepare(binary: &'static str, extra: &str) -> Self {
        let process = Process {
            binary,
            environment: Vec::new(),
            folder: TempDir::with_prefix("it's a ").unwrap(),
            running: None,
        };
        process.configure(extra);
        process
    }

    pub async fn start(binary: &'static str, extra: &str) -> Self {
        let mut process = Process::prepare(binary, extra);
        process.run().await;
        process
    }

    pub fn configure(&self, extra: &str) {
        fs::write(self.path("messaging.toml"), configuration(true, extra)).unwrap();
    }

    /// A path in the folder that holds `messaging.toml`, `log` and `data`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Starts the daemon, on new ports, and waits until it is ready.
    pub async fn run(&mut self) {
        let _ = fs::remove_file(self.path("data").join(data_dir::LISTENERS));
        let log = File::options().create(true).append(true).open(self.path("log")).unwrap();
        let child = self
            .command(&[])
            .envs(self.environment.clone())
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn()
            .unwrap();
        let (data, log) = (self.path("data"), self.path("log"));
        let (child, target) = self.running.insert((child, None));
        eventually("the daemon to start", async || {
            assert!(child.try_wait().unwrap().is_none(), "it ended:\n{}", fs::read_to_string(&log).unwrap());
            *target = Target::at(&data);
            target.is_some()
        })
        .await;
    }

    pub fn pid(&self) -> u32 {
        self.running.as_ref().unwrap().0.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.pid() as i32).unwrap(), signal).unwrap();
    }

    /// Sends the signal and waits for the end.
    pub fn end(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.running.take().unwrap().0.wait().unwrap()
    }

    /// SIGKILL, and a new start.
    pub async fn crash(&mut self) {
        self.end(Signal::KILL);
        self.run().await;
    }

    /// Anonymous resident memory.
    pub fn memory_mib(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<u64>().unwrap() / 1024
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap()
    }

    /// Waits for a log line that has all these parts.
    pub async fn logs(&self, parts: &[&str]) {
        let found = async || self.log().lines().any(|line| parts.iter().all(|part| line.contains(part)));
        eventually(&format!("a log line with {parts:?}"), found).await;
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(self.binary);
        command.arg("--config").arg(self.path("messaging.toml")).args(arguments);
        command
    }

    pub fn output(&self, arguments: &[&str], input: &[u8]) -> Output {
        let mut command = self.command(arguments);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input).unwrap();
        child.wait_with_output().unwrap()
    }

    /// What a command that has to succeed prints.
    pub fn cli(&self, arguments: &[&str]) -> String {
        let output = self.output(arguments, b"");
        assert!(output.status.success(), "{arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// The error of a command that has to fail.
    pub fn cli_error(&self, arguments: &[&str]) -> String {
        let output = self.output(arguments, b"");
        assert_eq!(output.status.code(), Some(1), "{arguments:?}");
        String::from_utf8(output.stderr).unwrap()
    }
}

impl Deref for Process {
    type Target = Target;

    fn deref(&self) -> &Target {
        self.running.as_ref().and_then(|(_, target)| target.as_ref()).expect("the daemon is running")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Some((mut child, _)) = self.running.take() {
            let _ = (child.kill(), child.wait());
        }
        if std::thread::panicking() {
            let log = fs::read_to_string(self.path("log")).unwrap_or_default();
            log.lines().rev().take(30).for_each(|line| eprintln!("daemon, last line first: {line}"));
        }
    }
}
