//! Stores approvals.
//!
//! An approval's *binding* is an HMAC of the exact call that it is for. A unique index keeps at most one approval open
//! for each binding, and expiry follows the database's clock.

use std::time::Duration;

use chrono::{DateTime, Utc};
use futures_util::TryStreamExt;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    Result, Store,
    batches::in_batches,
    dialect::Dialect,
    events::{NewEvent, Subject, append_event_about},
    record::Decision,
    row::{self, read_value},
    sizes::{PAGE_BYTES, READ_COPIES},
    values::{from_unix_ms, json_list, millis, storable},
};
use crate::{file_info::FileInfo, json::JsonText, memory::Reservation};

const EXPIRIES_PER_BATCH: i64 = 100;

/// A request for a person's consent to one exact call.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Approval {
    pub id: String,
    pub status: ApprovalStatus,
    pub skill: String,
    pub version: Option<String>,
    pub revision: String,
    /// `low`, `medium` or `high`. A high risk needs an approver other than the caller.
    pub risk: String,
    /// What the skill will get, with sensitive values masked.
    #[schema(value_type = Value)]
    pub arguments: JsonText,
    /// The files that the arguments name, which the approver may download. Absent when there are none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<FileInfo>,
    /// The policies that ask for it. Absent when only the skill's manifest does.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub policies: Vec<String>,
    /// Why the caller says it is calling. A model may have written it.
    pub reason: Option<String>,
    pub caller: String,
    pub project: String,
    pub on_behalf_of: Option<String>,
    pub conversation_id: Option<String>,
    pub created_at: DateTime<Utc>,
    pub expires_at: DateTime<Utc>,
    pub decided_by: Option<String>,
    pub decided_at: Option<DateTime<Utc>>,
    pub note: Option<String>,
    /// The call that used it.
    pub invocation_id: Option<String>,
    /// Whether the end user's data has been erased, so that it has no arguments, files, reason or note.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub erased: bool,
    /// What has been reserved for the arguments.
    #[serde(skip)]
    pub _memory: Reservation,
}

impl Approval {
    /// Who decided the approval and when, once somebody has.
    pub fn decision(&self) -> Option<Decision> {
        let (decided_by, decided_at) = self.decided_by.clone().zip(self.decided_at)?;
        Some(Decision { id: self.id.clone(), decided_by, decided_at, note: self.note.clone() })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema, strum::Display, strum::EnumString)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum ApprovalStatus {
    Pending,
    Approved,
    Denied,
    Used,
    Expired,
}

pub struct NewApproval<'a> {
    pub id: &'a str,
    pub binding: &'a str,
    pub caller: &'a str,
    pub project: &'a str,
    pub skill: &'a str,
    pub version: Option<&'a str>,
    pub revision: &'a str,
    pub risk: &'a str,
    pub arguments: &'a JsonText,
    pub files: &'a [FileInfo],
    pub policies: &'a [String],
    pub reason: Option<&'a str>,
    pub conversation_id: Option<&'a str>,
    pub on_behalf_of: Option<&'a str>,
    pub expires_after: Duration,
}

/// Selects approvals. Every condition that is set must hold.
#[derive(Default)]
pub struct ApprovalFilter<'a> {
    pub status: Option<ApprovalStatus>,
    pub caller: Option<&'a str>,
    pub project: Option<&'a str>,
    pub skill: Option<&'a str>,
    pub conversation_id: Option<&'a str>,
    /// Only approvals older than the one with this id.
    pub before: Option<&'a str>,
}

#[derive(sqlx::FromRow)]
struct ApprovalRow {
    id: String,
    current_status: String,
    skill: String,
    version: Option<String>,
    revision: String,
    risk: String,
    arguments: String,
    files: Option<String>,
    policies: Option<String>,
    reason: Option<String>,
    caller: String,
    project: String,
    on_behalf_of: Option<String>,
    conversation_id: Option<String>,
    created_at_ms: i64,
    expires_at_ms: i64,
    decided_by: Option<String>,
    decided_at_ms: Option<i64>,
    note: Option<String>,
    invocation_id: Option<String>,
    erased: bool,
}

impl ApprovalRow {
    fn parse(self) -> sqlx::Result<Approval> {
        Ok(Approval {
            id: self.id,
            status: self.current_status.parse().map_err(|error| sqlx::Error::Decode(Box::new(error)))?,
            skill: self.skill,
            version: self.version,
            revision: self.revision,
            risk: self.risk,
            arguments: read_value(&self.arguments),
            files: row::parse_or_default(self.files),
            policies: row::parse_or_default(self.policies),
            reason: self.reason,
            caller: self.caller,
            project: self.project,
            on_behalf_of: self.on_behalf_of,
            conversation_id: self.conversation_id,
            created_at: from_unix_ms(self.created_at_ms),
            expires_at: from_unix_ms(self.expires_at_ms),
            decided_by: self.decided_by,
            decided_at: self.decided_at_ms.map(from_unix_ms),
            note: self.note,
            invocation_id: self.invocation_id,
            erased: self.erased,
            _memory: Reservation::default(),
        })
    }
}

/// SQL for the status as of now. The status `expired` is computed here and never stored.
macro_rules! current_status {
    ($now:expr) => {
        concat!(
            "CASE WHEN status IN ('pending', 'approved') AND expires_at_ms <= ",
            $now,
            " THEN 'expired' ELSE status END"
        )
    };
}

/// SQL for the columns of an [`ApprovalRow`].
macro_rules! columns {
    ($now:expr) => {
        concat!(
            "id, skill, version, revision, risk, arguments, files, reason, caller, project, on_behalf_of, conversation_id,
             policies, created_at_ms, expires_at_ms, decided_by, decided_at_ms, note, invocation_id, erased, ",
            current_status!($now),
            " AS current_status"
        )
    };
}

/// What an event says of an approval.
#[derive(sqlx::FromRow)]
struct ApprovalNames {
    id: String,
    skill: String,
    project: String,
    caller: String,
    on_behalf_of: Option<String>,
}

/// Adds the event that says that an approval has got this status. `$approval` has the fields of [`ApprovalNames`].
macro_rules! append_approval_event {
    ($transaction:ident, $approval:ident, $status:expr, $by:expr) => {{
        let (caller, on_behalf_of) = (Some(&*$approval.caller), $approval.on_behalf_of.as_deref());
        let subject = Subject { event_id: format!("{}.{}", $approval.id, $status), caller, on_behalf_of };
        let (kind, details) = (format!("approval.{}", $status), serde_json::json!({"approval_id": $approval.id}));
        let (project, skill) = (Some(&*$approval.project), Some(&*$approval.skill));
        append_event_about!($transaction, subject, &NewEvent { kind: &kind, by: $by, project, skill, details });
    }};
}

/// SQL for whether an approval has expired and the feed does not say so yet. It is spelled as its index spells it.
macro_rules! has_newly_expired {
    ($now:expr) => {
        concat!("status IN ('pending', 'approved') AND NOT expiry_is_announced AND expires_at_ms <= ", $now)
    };
}

impl Store {
    pub async fn approval(&self, id: &str) -> Result<Option<Approval>> {
        let sql = "SELECT CAST(octet_length(arguments) AS bigint) FROM approvals WHERE id = $1";
        let bytes: Option<i64> =
            with_pool!(self, read, |pool| sqlx::query_scalar(sql).bind(storable(id)).fetch_optional(pool).await)?;
        let Some(bytes) = bytes else { return Ok(None) };
        let memory = self.0.memory.reserve(bytes as usize * READ_COPIES).await?;
        let found = with_pool!(self, read, |pool| {
            let query = sqlx::query_as(concat!("SELECT ", columns!(now_ms!()), " FROM approvals WHERE id = $1"));
            query.bind(storable(id)).fetch_optional(pool).await?.map(ApprovalRow::parse).transpose()
        })?;
        Ok(found.map(|approval| Approval { _memory: memory, ..approval }))
    }

    /// Whether the approval still awaits a decision. A long poll asks this often, so it does not read the arguments.
    pub async fn approval_is_pending(&self, id: &str) -> Result<bool> {
        with_pool!(self, read, |pool| {
            let query = sqlx::query(concat!(
                "SELECT 1 FROM approvals WHERE id = $1 AND status = 'pending' AND expires_at_ms > ",
                now_ms!()
            ));
            Ok(query.bind(id).fetch_optional(pool).await?.is_some())
        })
    }

    /// The pending, approved or denied approval that applies to a call with this binding, unless it has expired.
    pub async fn standing_approval(&self, binding: &str) -> Result<Option<Approval>> {
        with_pool!(self, write, |pool| {
            let query = sqlx::query_as(concat!(
                "SELECT ",
                columns!(now_ms!()),
                " FROM approvals WHERE open_binding = $1 AND expires_at_ms > ",
                now_ms!()
            ));
            query.bind(binding).fetch_optional(pool).await?.map(ApprovalRow::parse).transpose()
        })
    }

    /// Opens an approval and returns it. If one is open for the same binding already, it returns that one instead.
    pub async fn open_approval(&self, new: &NewApproval<'_>) -> Result<Approval> {
        let expires_after_ms = millis(new.expires_after);
        let _turn = self.turn_to_write(new.arguments.size()).await;
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            let release = sqlx::query(concat!(
                "UPDATE approvals SET open_binding = NULL WHERE open_binding = $1 AND expires_at_ms <= ",
                now_ms!()
            ));
            release.bind(new.binding).execute(&mut *transaction).await?;
            // The update changes nothing, but makes the statement return the row that won a race.
            let query = sqlx::query_as(concat!(
                "INSERT INTO approvals (id, binding, open_binding, status, caller, project, skill, version, revision,
                     risk, arguments, reason, conversation_id, on_behalf_of, files, policies, created_at_ms, expires_at_ms)
                 VALUES ($1, $2, $2, 'pending', $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $14, $15, ",
                now_ms!(),
                ", $13 + ",
                now_ms!(),
                ") ON CONFLICT (open_binding) DO UPDATE SET binding = excluded.binding RETURNING ",
                columns!(now_ms!())
            ));
            let query =
                query.bind(new.id).bind(new.binding).bind(new.caller).bind(new.project).bind(storable(new.skill));
            let query = query.bind(new.version.map(storable)).bind(new.revision).bind(new.risk);
            let query = query.bind(new.arguments.json()).bind(new.reason.map(storable));
            let query = query.bind(new.conversation_id.map(storable)).bind(new.on_behalf_of.map(storable));
            let query = query.bind(expires_after_ms).bind(json_list(new.files)).bind(json_list(new.policies));
            let mut rows: Vec<ApprovalRow> = query.fetch_all(&mut *transaction).await?;
            let approval = rows.pop().ok_or(sqlx::Error::RowNotFound)?.parse()?;
            if approval.id == new.id {
                append_approval_event!(transaction, approval, ApprovalStatus::Pending, Some(new.caller));
            }
            transaction.commit().await.map(|()| approval)
        })
    }

    /// Approves or denies, and returns the approval. Returns `None` if it is not pending.
    pub async fn decide_approval(
        &self,
        id: &str,
        status: ApprovalStatus,
        decided_by: &str,
        note: Option<&str>,
    ) -> Result<Option<Approval>> {
        with_pool!(self, write, |pool| {
            let query = sqlx::query_as(concat!(
                "UPDATE approvals SET status = $2, decided_by = $3, note = $4, decided_at_ms = ",
                now_ms!(),
                " WHERE id = $1 AND status = 'pending' AND expires_at_ms > ",
                now_ms!(),
                " RETURNING ",
                columns!(now_ms!())
            ));
            let query = query.bind(id).bind(status.to_string()).bind(decided_by).bind(note.map(storable));
            let mut transaction = pool.transaction().await?;
            let decided = query.fetch_all(&mut *transaction).await?.pop().map(ApprovalRow::parse).transpose()?;
            if let Some(approval) = &decided {
                append_approval_event!(transaction, approval, status, Some(decided_by));
            }
            transaction.commit().await.map(|()| decided)
        })
    }

    /// Adds an event for each approval that has expired since this was last done, by any replica.
    pub async fn announce_expired_approvals(&self) -> Result<()> {
        // Nearly always there is none, and finding that out should not cost a turn at writing.
        let first = with_pool!(self, read, |pool| {
            let sql = concat!("SELECT 1 FROM approvals WHERE ", has_newly_expired!(now_ms!()), " LIMIT 1");
            Ok(sqlx::query(sql).fetch_optional(pool).await?.map(drop))
        })?;
        if first.is_none() {
            return Ok(());
        }
        in_batches(EXPIRIES_PER_BATCH, || async {
            with_pool!(self, write, |pool| {
                // The outer condition spares an approval that was spent while this statement waited for it.
                let sql = concat!(
                    "UPDATE approvals SET expiry_is_announced = TRUE WHERE ",
                    has_newly_expired!(now_ms!()),
                    " AND id IN (SELECT id FROM approvals WHERE ",
                    has_newly_expired!(now_ms!()),
                    " ORDER BY expires_at_ms LIMIT $1) RETURNING id, skill, project, caller, on_behalf_of"
                );
                let mut transaction = pool.transaction().await?;
                let expired: Vec<ApprovalNames> =
                    sqlx::query_as(sql).bind(EXPIRIES_PER_BATCH).fetch_all(&mut *transaction).await?;
                for approval in &expired {
                    append_approval_event!(transaction, approval, ApprovalStatus::Expired, None);
                }
                transaction.commit().await.map(|()| expired.len() as u64)
            })
        })
        .await
    }

    /// Up to `limit` approvals, newest first, and whether there are more.
    pub async fn approvals(&self, filter: &ApprovalFilter<'_>, limit: u32) -> Result<(Vec<Approval>, bool)> {
        macro_rules! select {
            ($columns:expr, $now:expr) => {{
                let mut query = sqlx::QueryBuilder::new(concat!("SELECT ", $columns, " FROM approvals WHERE true"));
                let status = filter.status.map(|status| status.to_string());
                for (condition, value) in [
                    (concat!(" AND ", current_status!($now), " = "), status.as_deref()),
                    (" AND caller = ", filter.caller),
                    (" AND project = ", filter.project),
                    (" AND skill = ", filter.skill),
                    (" AND conversation_id = ", filter.conversation_id),
                    (" AND id < ", filter.before),
                ] {
                    if let Some(value) = value {
                        query.push(condition).push_bind(storable(value));
                    }
                }
                // The status implies this condition, but it lets an index skip the whole history.
                if matches!(filter.status, Some(ApprovalStatus::Pending | ApprovalStatus::Approved)) {
                    query.push(concat!(" AND expires_at_ms > ", $now));
                }
                query.push(" ORDER BY id DESC LIMIT ").push_bind(i64::from(limit) + 1);
                query
            }};
        }
        let sizes: Vec<i64> = with_pool!(self, read, |pool| {
            let mut query = select!("CAST(octet_length(arguments) AS bigint)", now_ms!());
            query.build_query_scalar().fetch_all(pool).await
        })?;
        let _reserved = self.reserve_page(&sizes).await?;
        with_pool!(self, read, |pool| {
            let mut query = select!(columns!(now_ms!()), now_ms!());
            let mut rows = query.build_query_as::<ApprovalRow>().fetch(pool);
            let (mut page, mut bytes) = (Vec::new(), 0);
            while let Some(row) = rows.try_next().await? {
                if page.len() == limit as usize || bytes > PAGE_BYTES {
                    return Ok((page, true));
                }
                bytes += row.arguments.len();
                page.push(Approval { _memory: self.0.memory.charge(row.arguments.len()), ..row.parse()? });
            }
            Ok((page, false))
        })
    }

    /// Deletes up to `batch` approvals that expired more than `older_than` ago, and says how many.
    pub async fn purge_approvals(&self, older_than: Duration, batch: u32) -> Result<u64> {
        let age_ms = millis(older_than);
        with_pool!(self, write, |pool| {
            let query = sqlx::query(concat!(
                "DELETE FROM approvals WHERE id IN (SELECT id FROM approvals WHERE expires_at_ms < ",
                now_ms!(),
                " - $1 LIMIT $2)"
            ));
            Ok(query.bind(age_ms).bind(i64::from(batch)).execute(pool).await?.rows_affected())
        })
    }
}
