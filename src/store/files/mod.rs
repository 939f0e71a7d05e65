//! Stores files, in chunks, and reads them. `holds` decides how long each one stays.
//!
//! A large file takes many short transactions, so that calls get the database in between. It is hidden until the last.

mod holds;

use std::time::Duration;

use bytes::Bytes;
use chrono::{DateTime, Utc};
pub use holds::{Deletion, FileHold};

use super::{
    Result, Store,
    dialect::Dialect,
    erasure::{EndUser, covers_request},
    values::{millis, storable},
};
use crate::{
    file_info::{self, FileInfo},
    principal::Principal,
};

/// Every chunk but a file's last has this size. Stored files depend on it, so it can never change.
pub const CHUNK_BYTES: usize = 256 * 1024;
/// What a file counts against its project's quota beside its content, so that empty files cannot fill the database.
pub const FILE_OVERHEAD_BYTES: u64 = 1024;
/// Retention deletes a file that has had no new chunk for this long, since its gateway must have died.
const INCOMPLETE_LIFETIME: Duration = Duration::from_mins(2);

/// A file, with what is kept about it beside what its callers see.
#[derive(Clone)]
pub struct StoredFile {
    pub info: FileInfo,
    pub caller: String,
    pub project: String,
    pub on_behalf_of: Option<String>,
    /// The skill of the call that produced it.
    pub skill: Option<String>,
    pub is_utf8: bool,
}

pub struct Chunk {
    pub file_id: String,
    pub position: u64,
    /// How many UTF-8 characters start in the chunks before this one.
    pub chars_before: u64,
    pub content: Vec<u8>,
}

/// One transaction's part of the work of storing some files of one project.
#[derive(Default)]
pub struct FileBatch {
    /// The files whose rows are inserted, and counted against the quota.
    pub begun: Vec<StoredFile>,
    pub chunks: Vec<Chunk>,
    /// The ids of the files that have all their chunks after this batch.
    pub completed: Vec<String>,
}

pub enum BatchResult {
    Written,
    /// Nothing was written, because the project would pass its quota.
    OverQuota,
    /// Nothing was written, because an erasure covers the request that the files come from.
    Erased,
}

#[derive(sqlx::FromRow)]
struct FileRow {
    id: String,
    caller: String,
    project: String,
    on_behalf_of: Option<String>,
    invocation_id: Option<String>,
    skill: Option<String>,
    name: String,
    media_type: String,
    size: i64,
    sha256: String,
    is_masked: bool,
    is_utf8: bool,
}

const SELECT_FILES: &str = "SELECT id, caller, project, on_behalf_of, invocation_id, skill, name, media_type, size, \
                            sha256, is_masked, is_utf8 FROM files WHERE is_complete AND ";

impl From<FileRow> for StoredFile {
    fn from(row: FileRow) -> Self {
        let FileRow { id, caller, project, on_behalf_of, invocation_id, skill, name, media_type, sha256, .. } = row;
        let (url, size) = (file_info::url_of(&id), row.size as u64);
        let info = FileInfo { id, name, media_type, size, sha256, url, invocation_id, is_masked: row.is_masked };
        Self { info, caller, project, on_behalf_of, skill, is_utf8: row.is_utf8 }
    }
}

impl StoredFile {
    pub fn owner(&self) -> Principal<'_> {
        Principal { caller: &self.caller, project: &self.project, on_behalf_of: self.on_behalf_of.as_deref() }
    }
}

impl FileBatch {
    pub fn bytes(&self) -> usize {
        self.chunks.iter().map(|chunk| chunk.content.len()).sum()
    }
}

impl Store {
    /// Writes a batch in one transaction. Its completed files get `hold`. With no `quota`, the files only count.
    /// `asked` is the end user whose files they are, and the time of that user's request.
    pub async fn write_files(
        &self,
        batch: &FileBatch,
        hold: &FileHold,
        quota: Option<u64>,
        asked: Option<(EndUser, DateTime<Utc>)>,
    ) -> Result<BatchResult> {
        let _turn = self.turn_to_write(batch.bytes()).await;
        let added: u64 = batch.begun.iter().map(|file| file.info.size + FILE_OVERHEAD_BYTES).sum();
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            if let Some((user, asked_at)) = &asked
                && covers_request!(pool, transaction, user, asked_at)
            {
                return transaction.rollback().await.map(|()| BatchResult::Erased);
            }
            for StoredFile { info, caller, project, on_behalf_of, skill, is_utf8 } in &batch.begun {
                let query = sqlx::query(concat!(
                    "INSERT INTO files (id, caller, project, on_behalf_of, invocation_id, skill, name, media_type, size,
                                        sha256, is_masked, is_utf8, is_complete, expires_at_ms)
                     VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, FALSE, $13 + ",
                    now_ms!(),
                    ")"
                ));
                let query = query.bind(&info.id).bind(storable(caller)).bind(storable(project));
                let query = query.bind(on_behalf_of.as_deref().map(storable)).bind(&info.invocation_id).bind(skill);
                let query = query.bind(&info.name).bind(&info.media_type).bind(info.size as i64).bind(&info.sha256);
                query
                    .bind(info.is_masked)
                    .bind(is_utf8)
                    .bind(millis(INCOMPLETE_LIFETIME))
                    .execute(&mut *transaction)
                    .await?;
            }
            for Chunk { file_id, position, chars_before, content } in &batch.chunks {
                let sql = "INSERT INTO file_chunks (file_id, position, chars_before, content) VALUES ($1, $2, $3, $4)";
                let query = sqlx::query(sql).bind(file_id).bind(*position as i64).bind(*chars_before as i64);
                query.bind(content).execute(&mut *transaction).await?;
            }
            let unfinished = batch.chunks.last().map(|it| &it.file_id).filter(|id| !batch.completed.contains(id));
            let finished = batch.completed.iter().map(|id| (id, true, hold.lifetime));
            for (id, is_complete, lifetime) in finished.chain(unfinished.map(|id| (id, false, INCOMPLETE_LIFETIME))) {
                // A file whose deletion has begun expires at 0, and may have lost chunks already.
                let query = sqlx::query(concat!(
                    "UPDATE files SET is_complete = $2, expires_at_ms = $3 + ",
                    now_ms!(),
                    " WHERE id = $1 AND expires_at_ms > 0"
                ));
                let updated =
                    query.bind(id).bind(is_complete).bind(millis(lifetime)).execute(&mut *transaction).await?;
                if updated.rows_affected() == 0 {
                    return Err(sqlx::Error::RowNotFound);
                }
            }
            holds::link_to_write!(pool, transaction, hold, &batch.completed);
            // The project's row comes last, because its lock keeps the project's other files waiting.
            if let Some(first) = batch.begun.first() {
                let sql = "INSERT INTO file_usage AS u (project, bytes) VALUES ($1, $2)
                           ON CONFLICT (project) DO UPDATE SET bytes = u.bytes + $2 RETURNING bytes";
                let query = sqlx::query_scalar(sql).bind(storable(&first.project)).bind(added as i64);
                let used: Vec<i64> = query.fetch_all(&mut *transaction).await?;
                if quota.is_some_and(|quota| used.iter().any(|used| *used as u64 > quota)) {
                    return transaction.rollback().await.map(|()| BatchResult::OverQuota);
                }
            }
            transaction.commit().await.map(|()| BatchResult::Written)
        })
    }

    /// What a project's files count against its quota.
    pub async fn file_usage(&self, project: &str) -> Result<u64> {
        let sql = "SELECT bytes FROM file_usage WHERE project = $1";
        let used: Option<i64> = with_pool!(self, lookup, |pool| {
            sqlx::query_scalar(sql).bind(storable(project)).fetch_optional(pool).await
        })?;
        Ok(used.unwrap_or_default() as u64)
    }

    /// Those of the files that exist, in any order. This checks nobody's right to them.
    pub async fn files(&self, ids: &[&str]) -> Result<Vec<StoredFile>> {
        let rows: Vec<FileRow> = with_pool!(self, lookup, |pool| {
            let mut query = sqlx::QueryBuilder::new(SELECT_FILES);
            pool.push_list_table(query.push("id IN (SELECT wanted FROM "), "wanted", ids);
            query.push(" listed)").build_query_as().fetch_all(pool).await
        })?;
        Ok(rows.into_iter().map(Into::into).collect())
    }

    /// The file with this name that a call produced.
    pub async fn file_of_call(&self, invocation_id: &str, name: &str) -> Result<Option<StoredFile>> {
        let row: Option<FileRow> = with_pool!(self, lookup, |pool| {
            let mut query = sqlx::QueryBuilder::new(SELECT_FILES);
            query.push("invocation_id = ").push_bind(storable(invocation_id));
            // The index has only the start of a name, since Postgres bounds the size of its entries.
            query.push(" AND substr(name, 1, 200) = substr(").push_bind(storable(name)).push(", 1, 200)");
            query.push(" AND name = ").push_bind(storable(name)).build_query_as().fetch_optional(pool).await
        })?;
        Ok(row.map(Into::into))
    }

    pub async fn file_chunk(&self, id: &str, position: u64) -> Result<Option<Bytes>> {
        let sql = "SELECT content FROM file_chunks WHERE file_id = $1 AND position = $2";
        let content: Option<Vec<u8>> = with_pool!(self, read, |pool| {
            sqlx::query_scalar(sql).bind(id).bind(position as i64).fetch_optional(pool).await
        })?;
        Ok(content.map(Bytes::from))
    }

    /// The position of the chunk in which the character at `offset` starts, and how many characters are before it.
    pub async fn chunk_with_char(&self, id: &str, offset: u64) -> Result<(u64, u64)> {
        let sql = "SELECT position, chars_before FROM file_chunks WHERE file_id = $1 AND chars_before <= $2
                   ORDER BY position DESC LIMIT 1";
        let offset = i64::try_from(offset).unwrap_or(i64::MAX);
        let found: Option<(i64, i64)> =
            with_pool!(self, read, |pool| sqlx::query_as(sql).bind(id).bind(offset).fetch_optional(pool).await)?;
        Ok(found.map_or((0, 0), |(position, chars_before)| (position as u64, chars_before as u64)))
    }
}
