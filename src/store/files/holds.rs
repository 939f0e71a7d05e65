//! What keeps a file, who else may use it, and its deletion.
//!
//! A file stays until it expires, and after that for as long as a possible write's record has it. Whatever holds a file
//! or deletes it first updates its row. That row's lock decides a race between the two.

use std::time::Duration;

use super::FILE_OVERHEAD_BYTES;
use crate::{
    principal::Principal,
    store::{
        Result, Store,
        batches::in_batches,
        dialect::Dialect,
        erasure::EndUser,
        values::{millis, storable},
    },
};

const FILES_PER_BATCH: i64 = 100;
const CHUNKS_PER_BATCH: i64 = 64;

/// Why and for how long files are kept.
#[derive(Clone)]
pub struct FileHold {
    /// The least time from now for which they stay.
    pub lifetime: Duration,
    /// The id of a possible write with whose record they stay, too.
    pub write: Option<String>,
}

#[derive(PartialEq)]
pub enum Deletion {
    Done,
    HeldByWrite,
    HeldByApproval,
}

/// Links the files to the hold's write, if it has one, inside a transaction.
macro_rules! link_to_write {
    ($pool:ident, $transaction:ident, $hold:ident, $ids:expr) => {
        if let Some(write) = $hold.write.as_ref().filter(|_| !$ids.is_empty()) {
            let mut query = sqlx::QueryBuilder::new("INSERT INTO write_files (invocation_id, file_id) SELECT ");
            $pool.push_list_table(query.push_bind(write).push(", file_id FROM "), "file_id", $ids);
            query.push(" listed WHERE TRUE ON CONFLICT DO NOTHING").build().execute(&mut *$transaction).await?;
        }
    };
}
pub(super) use link_to_write;

/// Makes those of the files that exist last for at least `$lifetime`, inside a transaction, and gives their ids. The
/// rows are locked in order, so that two calls with the same files cannot wait for each other.
macro_rules! extend_files {
    ($transaction:ident, $ids:expr, $lifetime:expr) => {{
        let (mut ids, mut found) = (Vec::from_iter($ids), Vec::<String>::new());
        ids.sort_unstable();
        for id in ids {
            let query = sqlx::query(concat!(
                "UPDATE files SET expires_at_ms = CASE WHEN expires_at_ms < $2 + ",
                now_ms!(),
                " THEN $2 + ",
                now_ms!(),
                " ELSE expires_at_ms END WHERE id = $1 AND is_complete"
            ));
            if query.bind(id).bind(millis($lifetime)).execute(&mut *$transaction).await?.rows_affected() == 1 {
                found.push((*id).into());
            }
        }
        found
    }};
}

/// SQL for whether the record of a possible write has the file in the row `files`.
macro_rules! is_held_by_write {
    () => {
        "EXISTS (SELECT 1 FROM write_files w JOIN invocations i ON i.id = w.invocation_id WHERE w.file_id = files.id)"
    };
}

impl Store {
    /// Keeps the files as `hold` says, and returns whether they all exist. No id may come twice.
    pub async fn hold_files(&self, ids: &[&str], hold: &FileHold) -> Result<bool> {
        if hold.write.is_none() {
            // Most reads find their files good for long enough, and so need no commit. A tenth is not worth one.
            let lasting: i64 = with_pool!(self, lookup, |pool| {
                let start = concat!("SELECT count(*) FROM files WHERE is_complete AND expires_at_ms - ", now_ms!());
                let mut query = sqlx::QueryBuilder::new(start);
                query.push(" >= ").push_bind(millis(hold.lifetime) / 10 * 9);
                pool.push_list_table(query.push(" AND id IN (SELECT wanted FROM "), "wanted", ids);
                query.push(" listed)").build_query_scalar().fetch_one(pool).await
            })?;
            if lasting as usize == ids.len() {
                return Ok(true);
            }
        }
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            let found = extend_files!(transaction, ids, hold.lifetime);
            link_to_write!(pool, transaction, hold, &found);
            transaction.commit().await.map(|()| found.len() == ids.len())
        })
    }

    /// Keeps the files for `lifetime`, and lets the approval's approvers read them.
    pub async fn hold_files_for_approval(&self, ids: &[&str], approval_id: &str, lifetime: Duration) -> Result<()> {
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            for id in extend_files!(transaction, ids, lifetime) {
                let sql = "INSERT INTO approval_files (approval_id, file_id) VALUES ($1, $2) ON CONFLICT DO NOTHING";
                sqlx::query(sql).bind(approval_id).bind(id).execute(&mut *transaction).await?;
            }
            transaction.commit().await
        })
    }

    /// The skills of the approvals that have a file.
    pub async fn skills_approved_with_file(&self, id: &str) -> Result<Vec<String>> {
        let sql = "SELECT DISTINCT a.skill FROM approval_files f JOIN approvals a ON a.id = f.approval_id
                   WHERE f.file_id = $1";
        with_pool!(self, read, |pool| sqlx::query_scalar(sql).bind(id).fetch_all(pool).await)
    }

    /// Lets another principal of their project use the files.
    pub async fn share_files(&self, ids: &[&str], with: Principal<'_>) -> Result<()> {
        with_pool!(self, write, |pool| {
            let mut query =
                sqlx::QueryBuilder::new("INSERT INTO file_shares (file_id, caller, on_behalf_of) SELECT id, ");
            query
                .push_bind(storable(with.caller))
                .push(", ")
                .push_bind(storable(with.on_behalf_of.unwrap_or_default()));
            query.push(" FROM files WHERE project = ").push_bind(storable(with.project));
            pool.push_list_table(query.push(" AND id IN (SELECT wanted FROM "), "wanted", ids);
            query.push(" listed) ON CONFLICT DO NOTHING").build().execute(pool).await.map(drop)
        })
    }

    /// Whether a file has been shared with this caller and end user. It does not compare the project.
    pub async fn is_file_shared(&self, id: &str, with: Principal<'_>) -> Result<bool> {
        let sql = "SELECT 1 FROM file_shares WHERE file_id = $1 AND caller = $2 AND on_behalf_of = $3";
        with_pool!(self, lookup, |pool| {
            let query = sqlx::query(sql).bind(id).bind(storable(with.caller));
            Ok(query.bind(storable(with.on_behalf_of.unwrap_or_default())).fetch_optional(pool).await?.is_some())
        })
    }

    /// Deletes a file, complete or not, unless something holds it. If this is interrupted, retention does the rest.
    pub async fn delete_file(&self, id: &str) -> Result<Deletion> {
        let deletion = with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            let hide = "UPDATE files SET is_complete = FALSE, is_held = FALSE, expires_at_ms = 0 WHERE id = $1";
            sqlx::query(hide).bind(id).execute(&mut *transaction).await?;
            let query = sqlx::query_as(concat!(
                "SELECT ",
                is_held_by_write!(),
                ", EXISTS (SELECT 1 FROM approval_files f JOIN approvals a ON a.id = f.approval_id
                           WHERE f.file_id = files.id AND a.status IN ('pending', 'approved') AND a.expires_at_ms > ",
                now_ms!(),
                ") FROM files WHERE id = $1"
            ));
            match query.bind(id).fetch_optional(&mut *transaction).await?.unwrap_or((false, false)) {
                (true, _) => transaction.rollback().await.map(|()| Deletion::HeldByWrite),
                (_, true) => transaction.rollback().await.map(|()| Deletion::HeldByApproval),
                (false, false) => transaction.commit().await.map(|()| Deletion::Done),
            }
        })?;
        if deletion == Deletion::Done {
            self.delete_hidden_files(&[id.into()]).await?;
        }
        Ok(deletion)
    }

    /// Deletes all of a user's files, whatever holds them.
    pub(in crate::store) async fn delete_files_of(&self, user: &EndUser) -> Result<()> {
        in_batches(FILES_PER_BATCH, || async {
            let sql = "UPDATE files SET is_complete = FALSE, is_held = FALSE, expires_at_ms = 0
                       WHERE id IN (SELECT id FROM files WHERE project = $1 AND on_behalf_of = $2 LIMIT $3) RETURNING id";
            let hidden: Vec<String> = with_pool!(self, write, |pool| {
                let query = sqlx::query_scalar(sql).bind(&user.project).bind(&user.on_behalf_of);
                query.bind(FILES_PER_BATCH).fetch_all(pool).await
            })?;
            self.delete_hidden_files(&hidden).await.map(|()| hidden.len() as u64)
        })
        .await
    }

    /// Deletes the files that have expired, except those that a write's record has.
    pub(in crate::store) async fn purge_files(&self) -> Result<()> {
        in_batches(FILES_PER_BATCH, || async {
            let (expired, hidden) = with_pool!(self, write, |pool| {
                let mut transaction = pool.transaction().await?;
                // The outer condition spares a file that got a new hold while this statement waited for it.
                let query = sqlx::query_scalar(concat!(
                    "UPDATE files SET is_held = TRUE WHERE expires_at_ms <= ",
                    now_ms!(),
                    " AND id IN (SELECT id FROM files WHERE NOT is_held AND expires_at_ms <= ",
                    now_ms!(),
                    " LIMIT $1) RETURNING id"
                ));
                let expired: Vec<String> = query.bind(FILES_PER_BATCH).fetch_all(&mut *transaction).await?;
                let mut query = sqlx::QueryBuilder::new(concat!(
                    "UPDATE files SET is_complete = FALSE, is_held = FALSE, expires_at_ms = 0 WHERE NOT ",
                    is_held_by_write!()
                ));
                pool.push_list_table(query.push(" AND id IN (SELECT wanted FROM "), "wanted", &expired);
                let hidden: Vec<String> =
                    query.push(" listed) RETURNING id").build_query_scalar().fetch_all(&mut *transaction).await?;
                transaction.commit().await.map(|()| (expired.len(), hidden))
            })?;
            self.delete_hidden_files(&hidden).await.map(|()| expired as u64)
        })
        .await
    }

    /// Hands the files of deleted records back to retention. Only records with ids below `bound` can have been deleted.
    pub(in crate::store) async fn release_files_of_deleted_records(&self, bound: &str) -> Result<()> {
        in_batches(FILES_PER_BATCH, || async {
            with_pool!(self, write, |pool| {
                let mut transaction = pool.transaction().await?;
                let sql = "DELETE FROM write_files WHERE (invocation_id, file_id) IN
                           (SELECT invocation_id, file_id FROM write_files w WHERE invocation_id < $1
                            AND NOT EXISTS (SELECT 1 FROM invocations i WHERE i.id = w.invocation_id) LIMIT $2)
                           RETURNING file_id";
                let query = sqlx::query_scalar(sql).bind(bound).bind(FILES_PER_BATCH);
                let released: Vec<String> = query.fetch_all(&mut *transaction).await?;
                let mut query =
                    sqlx::QueryBuilder::new("UPDATE files SET is_held = FALSE WHERE id IN (SELECT wanted FROM ");
                pool.push_list_table(&mut query, "wanted", &released);
                query.push(" listed)").build().execute(&mut *transaction).await?;
                transaction.commit().await.map(|()| released.len() as u64)
            })
        })
        .await
    }

    /// Deletes the chunks a few at a time, and then the rows, whose size goes back to their projects' quotas.
    async fn delete_hidden_files(&self, ids: &[String]) -> Result<()> {
        if ids.is_empty() {
            return Ok(());
        }
        in_batches(CHUNKS_PER_BATCH, || async {
            with_pool!(self, write, |pool| {
                let mut query = sqlx::QueryBuilder::new(
                    "DELETE FROM file_chunks WHERE (file_id, position) IN
                     (SELECT file_id, position FROM file_chunks WHERE file_id IN (SELECT wanted FROM ",
                );
                pool.push_list_table(&mut query, "wanted", ids);
                query.push(" listed) LIMIT ").push_bind(CHUNKS_PER_BATCH).push(")");
                Ok(query.build().execute(pool).await?.rows_affected())
            })
        })
        .await?;
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            let mut query = sqlx::QueryBuilder::new("DELETE FROM files WHERE id IN (SELECT wanted FROM ");
            pool.push_list_table(&mut query, "wanted", ids);
            let query = query.push(" listed) RETURNING project, size").build_query_as();
            let mut deleted: Vec<(String, i64)> = query.fetch_all(&mut *transaction).await?;
            deleted.sort_unstable();
            for (project, size) in deleted {
                let query = sqlx::query("UPDATE file_usage SET bytes = bytes - $2 WHERE project = $1").bind(project);
                query.bind(size + FILE_OVERHEAD_BYTES as i64).execute(&mut *transaction).await?;
            }
            transaction.commit().await
        })
    }
}
