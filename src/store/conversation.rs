//! Reads what became of a conversation's calls, without their arguments and results.

use sqlx::QueryBuilder;

use super::{Record, RecordFilter, Result, Store, dialect::Dialect, row::WHOLE_RESULT, values::storable};
use crate::principal::Principal;

/// One record, or one open approval. A replay, and a call whose approval has been used, only point to the call that
/// ran. Their row has that call's state as it is now, and names it in the `ran_` fields.
#[derive(Debug, Default, sqlx::FromRow)]
#[sqlx(default)]
pub struct CallState {
    pub id: String,
    pub skill: Option<String>,
    pub caller: String,
    pub project: String,
    pub on_behalf_of: Option<String>,
    pub is_child: bool,
    pub parent_skill: Option<String>,
    pub status: String,
    pub executed: bool,
    pub cached: bool,
    pub in_doubt: bool,
    pub is_resolved: bool,
    pub possible_write: bool,
    pub approval_id: Option<String>,
    /// The status that the approval has now. There is none once retention has deleted it.
    pub approval_status: Option<String>,
    pub ran_id: Option<String>,
    /// This and the next three are null once retention has deleted the call that ran.
    pub ran_caller: Option<String>,
    pub ran_project: Option<String>,
    pub ran_on_behalf_of: Option<String>,
    pub ran_conversation_id: Option<String>,
}

impl CallState {
    pub fn principal(&self) -> Principal<'_> {
        Principal { caller: &self.caller, project: &self.project, on_behalf_of: self.on_behalf_of.as_deref() }
    }

    /// Whose call the row points to, if it points to one that is still kept.
    pub fn ran_by(&self) -> Option<Principal<'_>> {
        let (caller, project) = (self.ran_caller.as_deref()?, self.ran_project.as_deref()?);
        Some(Principal { caller, project, on_behalf_of: self.ran_on_behalf_of.as_deref() })
    }
}

impl Store {
    /// The newest `limit` records that fit the filter, newest first.
    pub async fn call_states(&self, filter: &RecordFilter, limit: usize) -> Result<Vec<CallState>> {
        with_pool!(self, read, |pool| {
            // A skill can write its error's details, so an approval's id counts only in a call that has not run.
            let mut query = QueryBuilder::new(format!(
                "SELECT own.id, own.skill, own.caller, own.project, own.on_behalf_of,
                   own.parent_id IS NOT NULL AS is_child, parent.skill AS parent_skill,
                   coalesce(ran.status, own.status) AS status, coalesce(ran.executed, own.executed) AS executed,
                   coalesce(ran.cached, own.cached) AS cached, coalesce(ran.in_doubt, own.in_doubt) AS in_doubt,
                   own.is_resolved OR ran.resolution IS NOT NULL AS is_resolved,
                   coalesce(ran.possible_write, own.possible_write, FALSE) AS possible_write, own.approval_id,
                   CASE WHEN asked.status IN ('pending', 'approved') AND asked.expires_at_ms <= {} THEN 'expired'
                        ELSE asked.status END AS approval_status,
                   coalesce(own.replay_of, asked.invocation_id) AS ran_id, ran.caller AS ran_caller,
                   ran.project AS ran_project, ran.on_behalf_of AS ran_on_behalf_of,
                   ran.conversation_id AS ran_conversation_id
                 FROM (SELECT id, skill, caller, project, on_behalf_of, parent_id, status, executed, cached, in_doubt,
                         replay_of, possible_write, resolution IS NOT NULL AS is_resolved,
                         CASE WHEN status IN ('confirmation_required', 'approval_denied') AND NOT executed
                                   AND replay_of IS NULL
                              THEN {} -> 'details' ->> 'approval_id' END AS approval_id
                       FROM invocations WHERE ",
                now_ms!(),
                pool.readable("error"),
            ));
            filter.push(pool, &mut query);
            query.push(format_args!(
                " ORDER BY id DESC LIMIT {limit}) own
                 LEFT JOIN approvals asked ON asked.id = own.approval_id
                 LEFT JOIN invocations ran ON ran.id = coalesce(own.replay_of, asked.invocation_id)
                 LEFT JOIN invocations parent ON parent.id = own.parent_id
                 ORDER BY own.id DESC"
            ));
            query.build_query_as().fetch_all(&mut *pool.search_transaction().await?).await
        })
    }

    /// Up to `limit` approvals that were asked for in the filter's conversation, and are pending or unused. The record
    /// of the call that asked may have been lost in an outage, or deleted by retention.
    pub async fn open_approval_states(&self, filter: &RecordFilter, limit: usize) -> Result<Vec<CallState>> {
        with_pool!(self, read, |pool| {
            let mut query = QueryBuilder::new(concat!(
                "SELECT id, skill, caller, project, on_behalf_of, id AS approval_id, status AS approval_status
                 FROM approvals WHERE status IN ('pending', 'approved') AND expires_at_ms > ",
                now_ms!()
            ));
            // The index of expiries skips all the past approvals, which those of callers and projects would not.
            for (column, value) in [
                ("conversation_id", &filter.conversation_id),
                ("caller", &filter.caller),
                ("project", &filter.project),
                ("on_behalf_of", &filter.on_behalf_of),
            ] {
                if let Some(value) = value {
                    query.push(format_args!(" AND {column}{} = ", pool.index_suppressor())).push_bind(storable(value));
                }
            }
            query.push(format_args!(" ORDER BY expires_at_ms DESC LIMIT {limit}"));
            query.build_query_as().fetch_all(&mut *pool.search_transaction().await?).await
        })
    }

    /// Whether the large result of which this record has only a digest is still kept.
    pub async fn has_whole_result(&self, record: &Record) -> Result<bool> {
        let holder = record.result_holder().unwrap_or(&record.id);
        with_pool!(self, read, |pool| {
            let query = sqlx::query("SELECT 1 FROM attachments WHERE invocation_id = $1 AND name = $2");
            Ok(query.bind(holder).bind(WHOLE_RESULT).fetch_optional(pool).await?.is_some())
        })
    }
}
