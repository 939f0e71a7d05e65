//! Removes what deleted data has left in SQLite's files.
//!
//! `secure_delete` zeroes a row that is deleted, but not the old copy that stays behind when SQLite moves a row to
//! another page, nor what was deleted before it was switched on. Only `VACUUM` drops those. It keeps every call waiting
//! while it copies the database, so a large one is compacted only on request.

use std::time::Duration;

use sqlx::{AssertSqlSafe, ConnectOptions, Connection, SqlitePool};
use tokio::time::{Instant, sleep};

use crate::store::{Error, Result, Store, pools::EnginePool};

/// A database with up to this much in use is copied in a second or two, which calls can wait for.
const MAX_BYTES_COMPACTED_UNASKED: i64 = 128 << 20;
/// A checkpoint keeps writers waiting for as long as it waits for readers, so it gives up soon and tries again.
const CHECKPOINT_WAIT: Duration = Duration::from_millis(50);
const RETRY_PAUSE: Duration = Duration::from_millis(200);

impl Store {
    /// Whether an erasure would leave SQLite's file as it is. `compact` is what the admin has asked for, if anything.
    pub async fn skips_compaction(&self, compact: Option<bool>) -> Result<bool> {
        let EnginePool::Sqlite(pool) = &self.pools().read else { return Ok(false) };
        if let Some(compact) = compact {
            return Ok(!compact);
        }
        let sql = "SELECT (page_count - freelist_count) * page_size
                   FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
        let used: i64 = self.run_operation(sqlx::query_scalar(sql).fetch_one(pool)).await?;
        Ok(used > MAX_BYTES_COMPACTED_UNASKED)
    }

    /// Returns whether bytes of what was deleted may still be in the files. A failure counts as that, and is not tried
    /// again, because each try could keep calls waiting or fill the disk.
    pub(super) async fn wipe_sqlite_files(&self, compact: Option<bool>) -> Result<bool> {
        let EnginePool::Sqlite(writer) = &self.pools().write else { return Ok(false) };
        let _turn = self.0.turn_to_wipe.lock().await;
        let skips_compaction = self.skips_compaction(compact).await?;
        let started = Instant::now();
        let wiped = async {
            // A log that cannot be emptied must not get a copy of the whole database as well.
            self.empty_log(writer).await?;
            if skips_compaction {
                return Ok(());
            }
            let vacuumed = vacuum(writer).await;
            self.empty_log(writer).await.and(vacuumed)
        };
        let wiped = wiped.await.inspect_err(|error| tracing::warn!(%error, "cannot compact the database"));
        // Calls get the database back before the next erasure does, and the health probe, which takes a long wait for
        // an outage, gets the time to end that.
        sleep(started.elapsed().min(self.0.timeout)).await;
        Ok(skips_compaction || wiped.is_err())
    }

    pub async fn empty_sqlite_log(&self) {
        if let EnginePool::Sqlite(writer) = &self.pools().write
            && let Err(error) = self.empty_log(writer).await
        {
            tracing::warn!(%error, "erased data may stay in the database's log until that is overwritten");
        }
    }

    /// Folds the log, which has earlier versions of the pages, into the main file and cuts it to nothing.
    async fn empty_log(&self, writer: &SqlitePool) -> Result<()> {
        let mut impatient = (*writer.connect_options()).clone().busy_timeout(CHECKPOINT_WAIT).connect().await?;
        let gives_up = Instant::now() + self.0.timeout;
        let emptied = async {
            loop {
                // Calls that write without a pause would otherwise keep the checkpoint from its lock.
                let turn = writer.acquire().await?;
                let checkpoint = sqlx::query_scalar("PRAGMA wal_checkpoint(TRUNCATE)");
                let is_blocked: bool = checkpoint.fetch_one(&mut impatient).await?;
                drop(turn);
                if !is_blocked {
                    return Ok(());
                } else if Instant::now() >= gives_up {
                    return Err(Error::new("a long read, such as a backup, keeps its log from being emptied"));
                }
                sleep(RETRY_PAUSE).await;
            }
        };
        let emptied = emptied.await;
        _ = impatient.close().await;
        emptied
    }
}

async fn vacuum(writer: &SqlitePool) -> Result<()> {
    // The copy goes beside the database, since a container may have no other place to write, or only one in memory.
    let file = std::path::absolute(writer.connect_options().get_filename()).unwrap_or_default();
    if let Some(directory) = file.parent().and_then(|directory| directory.to_str()) {
        let sql = format!("PRAGMA temp_store_directory = '{}'", directory.replace('\'', "''"));
        _ = sqlx::raw_sql(AssertSqlSafe(sql)).execute(writer).await;
    }
    Ok(sqlx::raw_sql("VACUUM").execute(writer).await.map(drop)?)
}
