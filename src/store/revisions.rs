//! Stores each skill's last good revision, the history of its revisions, and the archives of their files.

use std::{
    collections::{BTreeSet, HashSet},
    time::Duration,
};

use chrono::{DateTime, Utc};
use serde::Serialize;
use serde_json::json;
use utoipa::ToSchema;

use super::{
    Result, Store,
    dialect::Dialect,
    events::{NewEvent, append_event},
    replicas::MAX_SILENCE_MS,
    values::{from_unix_ms, millis, storable},
};
use crate::skill::collection_name;

/// The most revisions that a skill's history lists.
const MAX_HISTORY: i64 = 100;

/// The last revision that served from one skill directory, which is at `path` below the mount `root`.
#[derive(Debug, Clone)]
pub struct LastGood {
    pub root: String,
    pub path: String,
    /// The function's name if the directory holds a collection, and otherwise empty.
    pub member: String,
    /// Identifies the directory that was mounted at `root`, to tell an emptied volume from a missing one.
    pub volume: String,
    pub name: String,
    pub version: Option<String>,
    pub revision: String,
    /// Names the archive that holds the files of this revision.
    pub digest: String,
    /// Since when the skill in this directory has had this name, in Unix milliseconds. The store sets it.
    pub since_ms: i64,
}

/// One piece of the archive of a revision's files.
pub struct ArchivePart<'a> {
    pub digest: &'a str,
    pub number: i64,
    pub content: Vec<u8>,
    pub is_last: bool,
}

/// A revision that has served.
#[derive(Serialize, ToSchema)]
pub struct PastRevision {
    pub revision: String,
    pub version: Option<String>,
    pub first_live_at: DateTime<Utc>,
    /// When it last replaced another revision. Later than `first_live_at` after a rollback.
    pub last_live_at: DateTime<Utc>,
    /// Whether its files are still kept, so that it can be pinned.
    pub can_pin: bool,
}

/// A revision that has served, and whose files are in the archive with this `digest`.
#[derive(Debug, Clone, PartialEq, Serialize, ToSchema)]
pub struct KeptRevision {
    #[serde(skip)]
    pub name: String,
    pub revision: String,
    #[serde(skip)]
    pub digest: String,
    /// The function's name if it is a member of a collection, and otherwise empty.
    #[serde(skip)]
    pub member: String,
}

impl LastGood {
    pub fn kept(&self) -> KeptRevision {
        let Self { name, revision, digest, member, .. } = self.clone();
        KeptRevision { name, revision, digest, member }
    }
}

impl Store {
    pub async fn last_good_revisions(&self) -> Result<Vec<LastGood>> {
        const SQL: &str =
            "SELECT root, path, member, volume, name, version, revision, digest, since_ms FROM last_good_revisions";
        let rows: Vec<_> = with_pool!(self, read, |pool| sqlx::query_as(SQL).fetch_all(pool).await)?;
        let last_good = |(root, path, member, volume, name, version, revision, digest, since_ms)| LastGood {
            root,
            path,
            member,
            volume,
            name,
            version,
            revision,
            digest,
            since_ms,
        };
        Ok(rows.into_iter().map(last_good).collect())
    }

    /// Stores these as the last good revisions and adds them to the history, unless another replica has done so
    /// already.
    pub async fn record_last_good(&self, rows: &[LastGood]) -> Result<()> {
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            for row in rows {
                let version = row.version.as_deref().map(storable);
                let upsert = sqlx::query(concat!(
                    "INSERT INTO last_good_revisions AS old (root, path, volume, name, version, revision, digest, member, since_ms)
                     VALUES ($1, $2, $3, $4, $5, $6, $7, $8, ",
                    now_ms!(),
                    ") ON CONFLICT (root, path, member) DO UPDATE SET
                       volume = $3, name = $4, version = $5, revision = $6, digest = $7,
                       since_ms = CASE WHEN old.name = $4 THEN old.since_ms ELSE excluded.since_ms END
                     WHERE old.revision <> $6"
                ));
                let upsert = upsert.bind(&row.root).bind(&row.path).bind(&row.volume).bind(&row.name).bind(&version);
                let upsert = upsert.bind(&row.revision).bind(&row.digest).bind(&row.member);
                if upsert.execute(&mut *transaction).await?.rows_affected() == 0 {
                    continue;
                }
                let history = sqlx::query(concat!(
                    "INSERT INTO revision_history (name, revision, version, digest, member, first_live_ms, last_live_ms)
                     VALUES ($1, $2, $3, $4, $5, ",
                    now_ms!(),
                    ", ",
                    now_ms!(),
                    ") ON CONFLICT (name, revision) DO UPDATE SET digest = $4, member = $5, last_live_ms = excluded.last_live_ms"
                ));
                let history = history.bind(&row.name).bind(&row.revision).bind(&version);
                history.bind(&row.digest).bind(&row.member).execute(&mut *transaction).await?;
                let (skill, details) = (Some(&*row.name), json!({"revision": row.revision, "version": version}));
                append_event!(transaction, &NewEvent { kind: "skill.revised", skill, details, ..NewEvent::default() });
            }
            transaction.commit().await
        })
    }

    /// Deletes the last good revisions of these skills, each given as a root, a path and a member.
    /// `disabled` has the skills and collections that are on a mount still, and say `enabled: false`.
    pub async fn forget_last_good(&self, skills: &[(&str, &str, &str)], disabled: &BTreeSet<&str>) -> Result<()> {
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            for (root, path, member) in skills {
                let delete = sqlx::query_as::<_, (String, String)>(
                    "DELETE FROM last_good_revisions WHERE root = $1 AND path = $2 AND member = $3 RETURNING name, revision",
                );
                for (name, revision) in delete.bind(root).bind(path).bind(member).fetch_all(&mut *transaction).await? {
                    let (skill, details) = (Some(&*name), json!({"revision": revision}));
                    let collection = collection_name(&name).filter(|_| !member.is_empty());
                    let is_disabled = skill.into_iter().chain(collection).any(|it| disabled.contains(it));
                    let kind = if is_disabled { "skill.disabled" } else { "skill.removed" };
                    append_event!(transaction, &NewEvent { kind, skill, details, ..NewEvent::default() });
                }
            }
            transaction.commit().await
        })
    }

    /// Marks these archives as in use, so that `collect_revisions` spares them for a while, and returns those that are
    /// complete. Every replica takes them in the same order, so two cannot deadlock.
    pub async fn reserve_archives(&self, digests: &BTreeSet<&str>) -> Result<HashSet<String>> {
        with_pool!(self, write, |pool| {
            let mut complete = HashSet::new();
            let mut transaction = pool.transaction().await?;
            for digest in digests {
                let upsert = sqlx::query_scalar(concat!(
                    "INSERT INTO archives (digest, complete, used_ms) VALUES ($1, false, ",
                    now_ms!(),
                    ") ON CONFLICT (digest) DO UPDATE SET used_ms = excluded.used_ms RETURNING complete"
                ));
                if upsert.bind(digest).fetch_one(&mut *transaction).await? {
                    complete.insert((*digest).to_owned());
                }
            }
            transaction.commit().await?;
            Ok(complete)
        })
    }

    /// Stores pieces of archives. An archive's parts must come in order, after `reserve_archives`.
    pub async fn store_archive_parts(&self, parts: &[ArchivePart<'_>]) -> Result<()> {
        let mut parts: Vec<_> = parts.iter().collect();
        parts.sort_by_key(|part| (part.digest, part.number));
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            for part in &parts {
                let mark = sqlx::query(concat!(
                    "UPDATE archives SET complete = (complete OR $2), used_ms = ",
                    now_ms!(),
                    " WHERE digest = $1"
                ));
                mark.bind(part.digest).bind(part.is_last).execute(&mut *transaction).await?;
                let insert = sqlx::query(
                    "INSERT INTO archive_parts (digest, number, content) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
                );
                insert.bind(part.digest).bind(part.number).bind(&part.content).execute(&mut *transaction).await?;
            }
            transaction.commit().await
        })
    }

    pub async fn archive_part(&self, digest: &str, number: i64) -> Result<Option<Vec<u8>>> {
        const SQL: &str = "SELECT content FROM archive_parts WHERE digest = $1 AND number = $2";
        with_pool!(self, read, |pool| sqlx::query_scalar(SQL).bind(digest).bind(number).fetch_optional(pool).await)
    }

    /// Marks the files of all the revisions of a skill or a collection as in use.
    pub async fn spare_revisions(&self, name: &str) -> Result<()> {
        with_pool!(self, write, |pool| {
            let mark = sqlx::query(concat!(
                "UPDATE archives SET used_ms = ",
                now_ms!(),
                " WHERE digest IN (SELECT digest FROM revision_history
                                   WHERE name = $1 OR member <> '' AND substr(name, 1, length($2)) = $2)"
            ));
            mark.bind(name).bind(format!("{name}:")).execute(pool).await.map(drop)
        })
    }

    /// Deletes replicas that are long gone, and a batch of the archives that nothing needs. One is needed for a last good
    /// revision, for a pinned one, and for the `latest` few revisions of each skill that still exists.
    pub async fn collect_revisions(&self, keep_unused: Duration, latest: u32) -> Result<()> {
        // The minimum keeps an archive from being deleted between its upload and the write of the row that names it.
        let keep_ms = millis(keep_unused.max(self.0.timeout * 2));
        with_pool!(self, write, |pool| {
            // The outer condition spares an archive that another replica reserved while this statement waited for it.
            let archives = sqlx::query(concat!(
                "DELETE FROM archives WHERE used_ms < ",
                now_ms!(),
                " - $1 AND digest IN (SELECT digest FROM archives AS a WHERE used_ms < ",
                now_ms!(),
                " - $1 AND NOT EXISTS (SELECT 1 FROM last_good_revisions AS g WHERE g.digest = a.digest)
                 AND digest NOT IN (SELECT digest FROM pinned_revisions)
                 AND digest NOT IN (
                   SELECT digest FROM (
                     SELECT digest, row_number() OVER (PARTITION BY name ORDER BY last_live_ms DESC) AS age
                     FROM revision_history WHERE digest IS NOT NULL AND name IN (SELECT name FROM last_good_revisions)
                   ) AS history WHERE age <= $2
                 ) LIMIT 200)"
            ));
            archives.bind(keep_ms).bind(i64::from(latest)).execute(pool).await?;
            let replicas = sqlx::query(concat!("DELETE FROM replicas WHERE seen_ms < ", now_ms!(), " - $1"));
            replicas.bind(10 * MAX_SILENCE_MS).execute(pool).await.map(drop)
        })
    }

    /// The revisions of a skill that have served, newest first.
    pub async fn revision_history(&self, name: &str) -> Result<Vec<PastRevision>> {
        const SQL: &str = "SELECT revision, version, first_live_ms, last_live_ms,
                             EXISTS (SELECT 1 FROM archives WHERE digest = history.digest AND complete)
                           FROM revision_history AS history WHERE name = $1 ORDER BY last_live_ms DESC, revision LIMIT $2";
        let name = storable(name);
        let rows: Vec<_> =
            with_pool!(self, read, |pool| sqlx::query_as(SQL).bind(&name).bind(MAX_HISTORY).fetch_all(pool).await)?;
        let past = |(revision, version, first, last, can_pin)| PastRevision {
            can_pin,
            revision,
            version,
            first_live_at: from_unix_ms(first),
            last_live_at: from_unix_ms(last),
        };
        Ok(rows.into_iter().map(past).collect())
    }

    /// The revisions that have the same files as this one, if those are kept. It is first, and then come the newest.
    pub async fn revisions_with_files_of(&self, revision: &str) -> Result<Vec<KeptRevision>> {
        const SQL: &str = "SELECT name, revision, digest, member FROM revision_history
                           WHERE digest IN (SELECT digest FROM revision_history JOIN archives USING (digest)
                                            WHERE revision = $1 AND complete)
                           ORDER BY revision <> $1, last_live_ms DESC";
        let revision = storable(revision);
        let rows: Vec<_> = with_pool!(self, read, |pool| sqlx::query_as(SQL).bind(&revision).fetch_all(pool).await)?;
        let kept = |(name, revision, digest, member)| KeptRevision { name, revision, digest, member };
        Ok(rows.into_iter().map(kept).collect())
    }
}
