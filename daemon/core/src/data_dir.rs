//! The data folder and the files in it.

use anyhow::{Context, bail};
use std::fs::{self, DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

pub const DATABASE: &str = "messaging.db";
pub const ADMIN_TOKEN: &str = "admin.token";
/// While the daemon runs: one line for each listener, with its name, a space and its address.
pub const LISTENERS: &str = "listeners";

/// While the daemon runs without a plain HTTP listener: where commands reach it.
pub const SOCKET: &str = "commands.socket";

const STICKY: u32 = 0o1000;

/// Whether a daemon is running on the folder.
pub fn is_in_use(path: &Path) -> bool {
    File::open(path).is_ok_and(|folder| matches!(folder.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

/// The folder, locked against a second daemon for as long as this lives.
pub(crate) struct DataDir {
    path: PathBuf,
    handle: File,
}

impl DataDir {
    pub fn lock(path: &Path) -> anyhow::Result<Self> {
        let handle = DirBuilder::new().recursive(true).mode(0o700).create(path).and_then(|()| File::open(path));
        let handle = handle.with_context(|| format!("cannot use the data folder {}", path.display()))?;
        match handle.try_lock() {
            Ok(()) => Ok(DataDir { path: path.into(), handle }),
            Err(TryLockError::WouldBlock) => bail!(
                "another messagingd is running on the data folder {}. Stop it, or set another `data_dir`",
                path.display()
            ),
            Err(TryLockError::Error(error)) => bail!("cannot lock the data folder {}: {error}", path.display()),
        }
    }

    /// Closes the folder to other users. A shared one such as `/tmp` is left alone; our files are private anyway.
    pub fn make_private(&self) -> io::Result<()> {
        let metadata = self.handle.metadata()?;
        let is_ours = metadata.uid() == rustix::process::geteuid().as_raw() && metadata.mode() & STICKY == 0;
        match is_ours && metadata.mode() & 0o077 != 0 {
            true => self.handle.set_permissions(Permissions::from_mode(0o700)),
            false => Ok(()),
        }
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// Replaces a file in one step, so that no reader sees a part of it.
    pub fn write(&self, name: &str, text: &str) -> anyhow::Result<()> {
        let (draft, path) = (self.file(&format!("{name}.new")), self.file(name));
        let write = || {
            let mut file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
            file.write_all(text.as_bytes())?;
            file.sync_all()?;
            fs::rename(&draft, &path)
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }
}
