//! Overwrites what deleted data has left in SQLite's files.
//!
//! `secure_delete` zeroes a row that is deleted, but not the old copy that stays behind when SQLite moves a row to
//! another page, nor what was deleted before it was switched on. `VACUUM` drops those, but stops every call for as long
//! as it takes to copy the database. So this zeroes the file's unused bytes in place, a few at a time.
//!
//! That is safe because SQLite never interprets those bytes, and because each step holds the lock for writing while the
//! log is empty. The main file is then the whole database, and no checkpoint can change it.

use std::{fs::File, io, os::unix::fs::FileExt, time::Duration};

use sqlx::{ConnectOptions, Connection, SqliteConnection, SqlitePool};
use tokio::{
    task::block_in_place,
    time::{Instant, sleep},
};

use super::sqlite_pages::Pages;
use crate::store::{Error, Result, Store, pools::EnginePool, sqlite_files::SqliteFiles};

/// How long one step keeps calls from writing: to wait for readers, and again to overwrite.
const STEP_TIME: Duration = Duration::from_millis(50);
const RETRY_PAUSE: Duration = Duration::from_millis(200);

struct Wipe<'a> {
    files: &'a SqliteFiles,
    writer: &'a SqlitePool,
    /// A connection that gives up soon, since a checkpoint keeps writers waiting for as long as it waits for readers.
    impatient: SqliteConnection,
    /// How long a reader may keep the log from being emptied.
    patience: Duration,
}

impl Store {
    pub(super) async fn wipe_sqlite_files(&self) -> Result<()> {
        let pools = self.pools();
        let (EnginePool::Sqlite(writer), Some(files)) = (&pools.write, &self.0.sqlite_files) else { return Ok(()) };
        self.check_files()?;
        let impatient = (*writer.connect_options()).clone().busy_timeout(STEP_TIME).connect().await?;
        let mut wipe = Wipe { files, writer, impatient, patience: self.0.timeout };
        let wiped = wipe.run().await;
        _ = wipe.impatient.close().await;
        wiped.inspect_err(|error| tracing::warn!(%error, "cannot overwrite erased data in the database's files"))
    }
}

impl Wipe<'_> {
    async fn run(&mut self) -> Result<()> {
        let file = self.files.main();
        // Free pages go first, so that none is put to use, with its old bytes, behind the scan of all pages.
        for is_first in [true, false] {
            let Some(pages) = self.with_empty_log(|| Pages::read(file)).await? else { return self.vacuum().await };
            // This scan holds no lock. It only picks pages, each of which is read again under the lock.
            let has_leftovers = |number: &u32| !pages.leftovers(*number).is_ok_and(|found| found.is_empty());
            let mut picked: Vec<_> = block_in_place(|| match is_first {
                true => pages.free_pages().into_iter().filter(has_leftovers).collect(),
                false => (1..=pages.count).filter(has_leftovers).collect(),
            });
            while !picked.is_empty() {
                self.with_empty_log(|| overwrite_some(file, &mut picked)).await?;
                block_in_place(|| file.sync_data()).map_err(file_error)?;
                sleep(STEP_TIME).await;
            }
        }
        Ok(())
    }

    async fn vacuum(&mut self) -> Result<()> {
        sqlx::raw_sql("VACUUM").execute(self.writer).await?;
        self.with_empty_log(|| Ok(())).await
    }

    /// Folds the log into the main file and empties it, and runs `work` before anything can be written again. `work`
    /// runs on this thread, so that it cannot outlast the lock when this future is dropped.
    async fn with_empty_log<T>(&mut self, work: impl FnOnce() -> io::Result<T>) -> Result<T> {
        let gives_up = Instant::now() + self.patience;
        loop {
            let mut writer = self.writer.acquire().await?;
            sqlx::raw_sql("PRAGMA wal_checkpoint(TRUNCATE)").execute(&mut self.impatient).await?;
            // Only another process can have the lock, or can have written since the checkpoint.
            if let Ok(lock) = self.impatient.begin_with("BEGIN IMMEDIATE").await {
                if self.files.is_log_empty().map_err(file_error)? {
                    let done = block_in_place(work);
                    // The writer would otherwise write a page back from its cache, with the old bytes.
                    sqlx::raw_sql("PRAGMA shrink_memory").execute(&mut *writer).await?;
                    lock.rollback().await?;
                    return done.map_err(file_error);
                }
                lock.rollback().await?;
            }
            drop(writer);
            if Instant::now() >= gives_up {
                return Err(Error::new("another program keeps reading the database, so its log cannot be emptied"));
            }
            sleep(RETRY_PAUSE).await;
        }
    }
}

/// Zeroes the leftovers of as many of the pages as one step has time for, and takes those off the list.
fn overwrite_some(file: &File, picked: &mut Vec<u32>) -> io::Result<()> {
    let pages = Pages::read(file)?.ok_or_else(|| io::Error::other("its layout has changed"))?;
    let until = Instant::now() + STEP_TIME;
    while let Some(number) = picked.pop() {
        for range in if number <= pages.count { pages.leftovers(number)? } else { Vec::new() } {
            file.write_all_at(&vec![0; (range.end - range.start) as usize], range.start)?;
        }
        if Instant::now() >= until {
            break;
        }
    }
    Ok(())
}

fn file_error(error: io::Error) -> Error {
    Error::new(format!("cannot wipe the database's file: {error}"))
}
