//! Copying the SQLite file while it is in use, and putting a copy back.

use super::database::{self, MIGRATIONS};
use crate::data_dir::{self, DataDir};
use crate::{auth, clock};
use anyhow::{Context, ensure};
use sqlx::{Connection, SqliteConnection};
use std::fs::{self, File, OpenOptions};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, chown};
use std::path::{Path, PathBuf};
use std::time::Duration;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// A private file that is removed unless it is put in its place.
struct Draft(PathBuf);

impl Draft {
    fn beside(file: &Path) -> anyhow::Result<Self> {
        let path = file.with_added_extension(format!("{}.partial", std::process::id()));
        let created = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path);
        created.with_context(|| format!("cannot write {}", file.display()))?;
        Ok(Draft(path))
    }

    fn put_at(self, file: &Path) -> std::io::Result<()> {
        File::open(&self.0)?.sync_all()?;
        fs::rename(&self.0, file)?;
        File::open(std::path::absolute(file)?.parent().unwrap_or(file))?.sync_all()
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

async fn open(file: &Path) -> anyhow::Result<SqliteConnection> {
    database::check_header(file)?;
    database::connect_once(file).await
}

/// One read transaction sees the whole database as it was at one moment, and holds no writer up.
async fn copy(file: &Path, draft: &Draft, progress: &mut impl FnMut(u64, u64)) -> anyhow::Result<()> {
    let mut source = open(file).await?;
    let copied = async {
        let sql = "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count(), pragma_freelist_count(), pragma_page_size()";
        let total: u64 = sqlx::query_scalar(sql).fetch_one(&mut source).await?;
        let mut vacuum = std::pin::pin!(
            sqlx::query("VACUUM INTO CAST(? AS TEXT)")
                .bind(draft.0.as_os_str().as_encoded_bytes())
                .execute(&mut source)
        );
        loop {
            match tokio::time::timeout(PROGRESS_INTERVAL, &mut vacuum).await {
                Ok(done) => return done.map(|_| progress(total, total)),
                Err(_) => progress(draft.0.metadata().map_or(0, |file| file.len()).min(total), total),
            }
        }
    };
    let copied = copied.await.map_err(|error| database::open_error(file, error)).context("the copy failed");
    source.close().await?;
    copied
}

/// Writes a copy of the database in a data folder, and returns its size. `progress` gets bytes done and in all.
pub async fn backup(folder: &Path, target: &Path, mut progress: impl FnMut(u64, u64)) -> anyhow::Result<u64> {
    let file = folder.join(data_dir::DATABASE);
    let source = file.metadata().with_context(|| format!("cannot read {}", file.display()))?;
    if let Ok(existing) = target.metadata() {
        ensure!(existing.is_file(), "{} is not a plain file", target.display());
        ensure!(
            (existing.dev(), existing.ino()) != (source.dev(), source.ino()),
            "{} is the database itself",
            target.display()
        );
    }
    let is_beside = std::path::absolute(target)?.parent().and_then(|parent| parent.canonicalize().ok())
        == Some(folder.canonicalize()?);
    let own_names = [data_dir::DATABASE, data_dir::ADMIN_TOKEN, data_dir::LISTENERS, data_dir::SOCKET];
    let is_own = own_names
        .iter()
        .any(|name| target.file_name().is_some_and(|own| own.as_encoded_bytes().starts_with(name.as_bytes())));
    ensure!(!is_beside || !is_own, "{} is a name that the daemon uses itself", target.display());
    let draft = Draft::beside(target)?;
    copy(&file, &draft, &mut progress).await?;
    draft.put_at(target).with_context(|| format!("cannot write {}", target.display()))?;
    Ok(target.metadata()?.len())
}

/// Returns whether the token in the data folder is one of the backup's.
async fn check(file: &Path, token: &str) -> anyhow::Result<bool> {
    let mut db = open(file).await?;
    let checked = async {
        let version: i64 = sqlx::query_scalar("SELECT max(version) FROM _sqlx_migrations")
            .fetch_one(&mut db)
            .await
            .map_err(|error| {
                Some(database::open_error(file, error))
                    .filter(|error| error.is::<database::Damaged>())
                    .unwrap_or(anyhow::anyhow!("it is no database of messagingd"))
            })?;
        ensure!(version as usize <= MIGRATIONS.len(), "it was written by a newer version of messagingd");
        let verdict: String = sqlx::query_scalar("PRAGMA quick_check(1)").fetch_one(&mut db).await?;
        ensure!(verdict == "ok", "it is damaged: {verdict}");
        let known = sqlx::query("SELECT 1 FROM tokens WHERE digest = ?")
            .bind(auth::token_digest(token.trim().as_bytes()).to_vec());
        Ok(known.fetch_optional(&mut db).await?.is_some())
    };
    let checked = checked.await;
    db.close().await?;
    checked
}

/// Puts a backup in place of the database of a daemon that is stopped. Returns where the old one now is.
pub async fn restore(
    folder: &Path,
    source: &Path,
    mut progress: impl FnMut(u64, u64),
) -> anyhow::Result<Option<PathBuf>> {
    let (locked, refused) =
        (DataDir::lock(folder)?, || format!("{} was not restored, and nothing was changed", source.display()));
    let (file, token_file, owner) =
        (locked.file(data_dir::DATABASE), locked.file(data_dir::ADMIN_TOKEN), folder.metadata()?);
    let (draft, mut input) = (Draft::beside(&file)?, File::open(source).with_context(refused)?);
    if source
        .with_file_name(format!("{}-wal", source.file_name().unwrap_or_default().display()))
        .metadata()
        .is_ok_and(|log| log.len() > 0)
    {
        // It is whole only with its log.
        copy(source, &draft, &mut progress).await.with_context(refused)?;
    } else {
        // Opening it where it is could change it.
        let (total, mut output) = (input.metadata()?.len(), OpenOptions::new().write(true).open(&draft.0)?);
        while std::io::copy(&mut std::io::Read::take(&mut input, 16 << 20), &mut output).with_context(refused)? > 0 {
            progress(output.metadata()?.len(), total);
        }
    }
    let verdict = check(&draft.0, &fs::read_to_string(&token_file).unwrap_or_default()).await;
    let has_token =
        verdict
            .map_err(|error| {
                if error.is::<database::Damaged>() { anyhow::anyhow!("it is damaged, or no database") } else { error }
            })
            .with_context(refused)?;
    // Root restores for the daemon's own user.
    if rustix::process::geteuid().is_root() {
        chown(&draft.0, Some(owner.uid()), Some(owner.gid()))?;
    }
    let (name, aside) = (data_dir::DATABASE, format!("replaced-{}-{}", clock::now(), data_dir::DATABASE));
    let had_database = file.exists();
    for ending in ["", "-wal", "-shm"].into_iter().filter(|ending| locked.file(&format!("{name}{ending}")).exists()) {
        fs::rename(locked.file(&format!("{name}{ending}")), locked.file(&format!("{aside}{ending}")))?;
    }
    draft.put_at(&file)?;
    if !has_token && token_file.exists() {
        // The next start makes a new one.
        fs::remove_file(token_file)?;
    }
    Ok(had_database.then(|| locked.file(&aside)))
}
