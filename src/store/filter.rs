//! The conditions of a search in the audit log, and their SQL.

use chrono::{DateTime, Utc};
use sqlx::QueryBuilder;

use super::{
    clock::first_id_at,
    cursor::FollowCursor,
    dialect::Dialect,
    record::{DEFAULT_PROJECT, SUCCESS},
    values::storable,
};

/// Selects records. Every condition that is set must hold.
#[derive(Debug, Default, Clone)]
pub struct RecordFilter {
    pub skill: Option<String>,
    pub version: Option<String>,
    pub caller: Option<String>,
    pub project: Option<String>,
    pub on_behalf_of: Option<String>,
    pub status: Option<String>,
    pub conversation_id: Option<String>,
    pub parent_id: Option<String>,
    pub idempotency_key: Option<String>,
    /// Only calls that this policy matched.
    pub policy: Option<String>,
    /// Only calls that have spent from this budget.
    pub budget: Option<String>,
    pub executed: Option<bool>,
    pub in_doubt: Option<bool>,
    /// The names of arguments, each with the value that it must have, either as sent or as normalized.
    pub arguments: Vec<(String, String)>,
    /// Only calls that started at or after this time.
    pub since: Option<DateTime<Utc>>,
    /// Only calls that started before this time.
    pub until: Option<DateTime<Utc>>,
    /// Only calls that ended at or after this time. For a running call, its start counts.
    pub ended_since: Option<DateTime<Utc>>,
    /// Only records that were last written before this cursor.
    pub as_of: Option<FollowCursor>,
    pub oldest_first: bool,
    /// The id of the last record on the previous page.
    pub cursor: Option<String>,
}

impl RecordFilter {
    /// Adds the conditions to a query that ends in `WHERE`.
    pub(super) fn push<D: Dialect>(&self, pool: &D, query: &mut QueryBuilder<D::Database>)
    where
        for<'a> String: sqlx::Encode<'a, D::Database> + sqlx::Type<D::Database>,
    {
        self.push_conditions(pool, query, true);
    }

    /// Adds the conditions. With `picks_index`, the most selective one may use its index. Without it none does, which
    /// suits a query that has a better index of its own.
    pub(super) fn push_conditions<D: Dialect>(&self, pool: &D, query: &mut QueryBuilder<D::Database>, picks_index: bool)
    where
        for<'a> String: sqlx::Encode<'a, D::Database> + sqlx::Type<D::Database>,
    {
        // These are spelled as the partial indexes spell them, or the planner would not use those.
        let failed = self.status.as_ref().filter(|status| *status != SUCCESS);
        let conditions = [
            failed.map(|_| "status <> 'success'"),
            self.project.as_ref().filter(|project| *project != DEFAULT_PROJECT).map(|_| "project <> 'default'"),
            self.executed.map(|executed| if executed { "executed" } else { "NOT executed" }),
            self.in_doubt.map(|in_doubt| if in_doubt { "in_doubt" } else { "NOT in_doubt" }),
        ];
        query.push("TRUE");
        for condition in conditions.into_iter().flatten() {
            query.push(" AND ").push(condition);
        }
        // The equality that is likely to hold for the fewest records comes first.
        let equalities = [
            ("parent_id", self.parent_id.as_ref()),
            ("idempotency_key", self.idempotency_key.as_ref()),
            ("conversation_id", self.conversation_id.as_ref()),
            ("status", failed),
            ("skill", self.skill.as_ref()),
            ("caller", self.caller.as_ref()),
            ("project", self.project.as_ref()),
            ("status", self.status.as_ref().filter(|_| failed.is_none())),
            ("version", self.version.as_ref()),
            ("on_behalf_of", self.on_behalf_of.as_ref()),
        ];
        for (nth, (column, value)) in
            equalities.into_iter().filter_map(|(column, value)| Some((column, value?))).enumerate()
        {
            let suppressor =
                if !picks_index || nth > 0 || self.in_doubt == Some(true) { pool.index_suppressor() } else { "" };
            query.push(format_args!(" AND {column}{suppressor} = ")).push_bind(storable(value));
        }
        // The id gets one bound on each side, since SQLite would seek to only one of several.
        let (cursor, since, until) = (self.cursor.clone(), self.since.map(first_id_at), self.until.map(first_id_at));
        let (after, before) =
            if self.oldest_first { (cursor.max(since), until) } else { (since, cursor.into_iter().chain(until).min()) };
        for (comparison, id) in [(" AND id > ", after), (" AND id < ", before)] {
            id.into_iter().for_each(|id| _ = query.push(comparison).push_bind(id));
        }
        if let Some(time) = self.ended_since {
            query.push(format_args!(
                " AND {} + coalesce(duration_ms, 0) >= {}",
                pool.started_ms(),
                time.timestamp_millis()
            ));
        }
        if let Some(cursor) = &self.as_of {
            query.push(format_args!(" AND (write_number IS NULL OR NOT {})", cursor.listed.lacks(pool)));
        }
        for (column, name) in [("policies", &self.policy), ("budgets", &self.budget)] {
            if let Some(name) = name {
                // Both engines have `replace`, and unlike `LIKE` it gives no character of the name a meaning.
                query.push(format_args!(" AND replace({column}, ")).push_bind(serde_json::json!(name).to_string());
                query.push(format_args!(", '') <> {column}"));
            }
        }
        for (name, text) in &self.arguments {
            pool.push_field_is(query.push(" AND ("), "arguments", name, text);
            pool.push_field_is(query.push(" OR "), "normalized", name, text);
            query.push(")");
        }
    }
}
