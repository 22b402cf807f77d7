//! A daemon with `faults.rs` preloaded.

use messaging_testkit::Process;
use rustix::process::Signal;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
    let library = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("libfaults.so");
    let (draft, source) = (library.with_extension(std::process::id().to_string()), "tests/promises/faults.rs");
    let mut rustc = Command::new(PathBuf::from(env!("CARGO")).with_file_name("rustc"));
    rustc.current_dir(env!("CARGO_MANIFEST_DIR")).args([source, "--edition=2024", "--crate-type=cdylib", "-O", "-o"]);
    assert!(rustc.arg(&draft).status().unwrap().success());
    fs::rename(draft, &library).unwrap();
    library
});

pub struct Rig {
    pub daemon: Process,
}

impl Rig {
    pub async fn start(extra: &str) -> Self {
        let mut daemon = Process::prepare(crate::binary(), extra);
        daemon.environment = vec![("LD_PRELOAD", LIBRARY.clone()), ("FAULTS", daemon.path(""))];
        daemon.run().await;
        Rig { daemon }
    }

    pub fn set(&self, fault: &str, value: impl ToString) {
        fs::write(self.daemon.path("draft"), value.to_string()).unwrap();
        fs::rename(self.daemon.path("draft"), self.daemon.path(fault)).unwrap();
    }

    pub fn clear(&self, fault: &str) {
        fs::remove_file(self.daemon.path(fault)).unwrap();
    }

    /// SIGKILL, and the loss of what was written to the log and not synced.
    pub fn cut_power(&mut self) {
        self.daemon.end(Signal::KILL);
        let synced = u64::from_be_bytes(fs::read(self.daemon.path("synced")).unwrap().try_into().unwrap());
        let log = fs::File::options().write(true).open(self.daemon.path("data/messaging.db-wal")).unwrap();
        log.set_len(synced.min(log.metadata().unwrap().len())).unwrap();
        self.clear("data/messaging.db-shm");
    }
}
