//! Erases one end user's data in one project.
//!
//! An erasure begins by committing its row. From then on the triggers of migration 0018 keep out whatever a call from
//! before still tries to store. `sweep` then empties what is stored, `sqlite_wipe` removes what that leaves in
//! SQLite's files, and the erasure ends with its event. Each of those steps can be repeated.

mod sqlite_wipe;
mod sweep;

use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;

use super::{
    Result, Store,
    clock::{self, first_id_at},
    dialect::Dialect,
    events::{NewEvent, append_event},
    row,
    values::{from_unix_ms, millis, storable},
};
use crate::{json::JsonText, principal::Principal};

/// The replicas' clocks differ by less than this, so an erasure also covers the requests of this much later.
const CLOCK_MARGIN: Duration = Duration::from_millis(100);
/// An erasure that nobody has worked on for this long has lost its replica.
const ABANDONED_AFTER: Duration = Duration::from_secs(30);

/// An end user of one project, whichever callers act for them.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, ToSchema, sqlx::FromRow)]
pub struct EndUser {
    pub on_behalf_of: String,
    pub project: String,
}

impl EndUser {
    pub fn new(project: &str, on_behalf_of: &str) -> Self {
        Self { on_behalf_of: storable(on_behalf_of), project: storable(project) }
    }

    pub fn of(principal: Principal) -> Option<Self> {
        Some(Self::new(principal.project, principal.on_behalf_of?))
    }
}

/// How much of a user's data is stored.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[schema(as = ErasureCounts)]
pub struct Counts {
    /// The records that lose their content.
    pub records: i64,
    /// Those of them that wait to be resolved.
    pub in_doubt: i64,
    pub approvals: i64,
    pub questions: i64,
    pub files: i64,
}

/// What is stored of a user.
#[derive(Default)]
pub struct Survey {
    pub counts: Counts,
    /// Every caller that is known to have acted for the user, or that could have.
    callers: Vec<String>,
}

#[derive(sqlx::FromRow)]
pub struct Erasure {
    #[sqlx(flatten)]
    pub user: EndUser,
    /// It covers the requests that arrived before this time, which no two erasures share.
    pub before_ms: i64,
    before_id: String,
    erased_by: String,
    counts: String,
    callers: String,
    is_finished: bool,
    needs_compaction: bool,
}

/// What people are shown of an erasure.
#[derive(Serialize)]
pub struct PastErasure {
    erased_by: String,
    began_at: DateTime<Utc>,
    is_finished: bool,
    needs_compaction: bool,
    counts: Counts,
}

impl Erasure {
    fn counts(&self) -> Counts {
        row::parse_or_default(Some(&self.counts))
    }

    pub fn callers(&self) -> Vec<String> {
        row::parse_or_default(Some(&self.callers))
    }
}

/// Whether an erasure of the user `$2` in the project `$1` covers a request that arrived at `$3`.
pub(super) const COVERS_REQUEST: &str =
    "SELECT EXISTS (SELECT 1 FROM erasures WHERE project = $1 AND on_behalf_of = $2 AND before_ms > $3)";

/// Gives whether an erasure covers a request, inside a transaction. If none does, none begins until that has ended.
macro_rules! covers_request {
    ($pool:ident, $transaction:ident, $user:ident, $asked_at:expr) => {{
        if let Some([shared, _]) = $pool.user_locks() {
            sqlx::query(shared).bind(&$user.project).bind(&$user.on_behalf_of).execute(&mut *$transaction).await?;
        }
        let query = sqlx::query_scalar::<_, bool>($crate::store::erasure::COVERS_REQUEST);
        let query = query.bind(&$user.project).bind(&$user.on_behalf_of).bind($asked_at.timestamp_millis());
        query.fetch_one(&mut *$transaction).await?
    }};
}
pub(super) use covers_request;

impl Store {
    /// Whether an erasure covers a request of this principal that arrived at `asked_at`.
    pub async fn is_erased(&self, principal: Principal<'_>, asked_at: DateTime<Utc>) -> Result<bool> {
        let Some(user) = EndUser::of(principal) else { return Ok(false) };
        with_pool!(self, lookup, |pool| {
            let query = sqlx::query_scalar(COVERS_REQUEST).bind(&user.project).bind(&user.on_behalf_of);
            query.bind(asked_at.timestamp_millis()).fetch_one(pool).await
        })
    }

    /// Commits an erasure. From then on it is finished even if this replica is not there to do it.
    pub async fn begin_erasure(&self, user: &EndUser, survey: &Survey, erased_by: &str) -> Result<Erasure> {
        let (counts, callers) = (JsonText::of(&survey.counts), JsonText::of(&survey.callers));
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            if let Some([_, exclusive]) = pool.user_locks() {
                sqlx::query(exclusive).bind(&user.project).bind(&user.on_behalf_of).execute(&mut *transaction).await?;
            }
            // This row stays locked until the commit, which puts the times in the order of the commits.
            let sql = "INSERT INTO shared_values AS s (name, value) VALUES ('last_erasure_ms', CAST($1 AS text))
                       ON CONFLICT (name) DO UPDATE SET value = CASE WHEN CAST(s.value AS bigint) < $1 THEN excluded.value
                       ELSE CAST(CAST(s.value AS bigint) + 1 AS text) END RETURNING CAST(value AS bigint)";
            let earliest_ms = (clock::now() + CLOCK_MARGIN).timestamp_millis();
            let before_ms: i64 = sqlx::query_scalar(sql).bind(earliest_ms).fetch_one(&mut *transaction).await?;
            let query = sqlx::query_as(concat!(
                "INSERT INTO erasures (project, on_behalf_of, before_ms, before_id, erased_by, counts, callers,
                                       is_finished, worked_at_ms)
                 VALUES ($1, $2, $3, $4, $5, $6, $7, FALSE, ",
                now_ms!(),
                ") RETURNING *"
            ));
            let query = query.bind(&user.project).bind(&user.on_behalf_of);
            let query = query.bind(before_ms).bind(first_id_at(from_unix_ms(before_ms))).bind(storable(erased_by));
            let erasure = query.bind(counts.json()).bind(callers.json()).fetch_one(&mut *transaction).await?;
            transaction.commit().await.map(|()| erasure)
        })
    }

    /// Removes the data, and records that it is gone. That also finishes the user's earlier erasures. Returns
    /// whether SQLite's file still needs compacting.
    pub async fn finish_erasure(&self, erasure: &Erasure, compact: Option<bool>) -> Result<bool> {
        self.sweep(erasure).await?;
        let needs_compaction = self.wipe_sqlite_files(compact).await?;
        let EndUser { project, on_behalf_of } = &erasure.user;
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            let sql = "UPDATE erasures SET is_finished = TRUE, needs_compaction = $4
                       WHERE project = $1 AND on_behalf_of = $2 AND before_ms <= $3 AND NOT is_finished RETURNING *";
            let finish = sqlx::query_as(sql).bind(project).bind(on_behalf_of).bind(erasure.before_ms);
            let finished: Vec<Erasure> = finish.bind(needs_compaction).fetch_all(&mut *transaction).await?;
            for erasure in &finished {
                let mut details = json!(erasure.counts());
                details["on_behalf_of"] = on_behalf_of.as_str().into();
                details["needs_compaction"] = needs_compaction.into();
                let (by, project) = (Some(&*erasure.erased_by), Some(&**project));
                let event = NewEvent { kind: "user.erased", by, project, details, ..NewEvent::default() };
                append_event!(transaction, &event);
            }
            transaction.commit().await.map(|()| needs_compaction)
        })
    }

    /// The first erasures after the one with this `before_ms`, in order.
    pub async fn erasures_after(&self, before_ms: i64, limit: usize) -> Result<Vec<Erasure>> {
        let sql = "SELECT * FROM erasures WHERE before_ms > $1 ORDER BY before_ms LIMIT $2";
        with_pool!(self, lookup, |pool| sqlx::query_as(sql).bind(before_ms).bind(limit as i64).fetch_all(pool).await)
    }

    pub async fn last_erasure_of(&self, user: &EndUser) -> Result<Option<PastErasure>> {
        let sql = "SELECT * FROM erasures WHERE project = $1 AND on_behalf_of = $2 ORDER BY before_ms DESC LIMIT 1";
        let last: Option<Erasure> = with_pool!(self, read, |pool| {
            sqlx::query_as(sql).bind(&user.project).bind(&user.on_behalf_of).fetch_optional(pool).await
        })?;
        Ok(last.map(|last| PastErasure {
            counts: last.counts(),
            began_at: from_unix_ms(last.before_ms) - CLOCK_MARGIN,
            is_finished: last.is_finished,
            needs_compaction: last.needs_compaction,
            erased_by: last.erased_by,
        }))
    }

    /// An erasure that was interrupted, and that no other replica has taken over.
    pub async fn take_abandoned_erasure(&self) -> Result<Option<Erasure>> {
        let found = with_pool!(self, read, |pool| {
            let sql = concat!(
                "SELECT * FROM erasures WHERE NOT is_finished AND abs(worked_at_ms - ",
                now_ms!(),
                ") > $1 ORDER BY worked_at_ms LIMIT 1"
            );
            sqlx::query_as(sql).bind(millis(ABANDONED_AFTER)).fetch_optional(pool).await
        })?;
        if let Some(erasure) = &found {
            self.note_work_on(erasure).await?;
        }
        Ok(found)
    }

    /// Keeps the other replicas from taking an erasure over.
    async fn note_work_on(&self, erasure: &Erasure) -> Result<()> {
        with_pool!(self, write, |pool| {
            let sql = concat!("UPDATE erasures SET worked_at_ms = ", now_ms!(), " WHERE before_ms = $1");
            sqlx::query(sql).bind(erasure.before_ms).execute(pool).await.map(drop)
        })
    }
}
