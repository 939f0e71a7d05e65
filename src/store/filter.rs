//! The conditions of a search in the audit log, and their SQL.

use chrono::{DateTime, Utc};
use sqlx::QueryBuilder;

use super::{
    clock::first_id_at,
    cursor::FollowCursor,
    dialect::Dialect,
    record::{DEFAULT_PROJECT, IS_DRY_RUN, SUCCESS},
    values::storable,
};
use crate::json::join_pointer;

/// What became of a call. Every record has exactly one of these.
#[derive(Debug, Clone, Copy, PartialEq, strum::EnumString, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum CallOutcome {
    Succeeded,
    Failed,
    InDoubt,
    Running,
    NotRun,
}

impl CallOutcome {
    pub(super) fn condition(self) -> &'static str {
        match self {
            Self::Succeeded => "executed AND status = 'success' AND NOT in_doubt",
            Self::Failed => "executed AND status <> 'success' AND status <> 'running' AND NOT in_doubt",
            Self::InDoubt => "in_doubt",
            Self::Running => "status <> 'success' AND status = 'running' AND NOT in_doubt",
            Self::NotRun => "NOT executed AND status <> 'running' AND NOT in_doubt",
        }
    }
}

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
    pub outcome: Option<CallOutcome>,
    /// Whether the statistics count the call as an error.
    pub is_error: Option<bool>,
    pub cached: Option<bool>,
    /// Whether the call took more than one attempt.
    pub retried: Option<bool>,
    /// Whether the call named a skill that existed at the time.
    pub known_skill: Option<bool>,
    /// Only calls with no parent that were refused for this top-level argument. `/` names the arguments as a whole.
    pub invalid_argument: Option<String>,
    /// Only calls with no parent in which this top-level argument was repaired.
    pub repaired_argument: Option<String>,
    /// Only the call with this id, and those that repeat it in its conversation.
    pub repeats_of: Option<String>,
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
        let conditions = [
            self.status.as_ref().filter(|status| *status != SUCCESS).map(|_| "status <> 'success'"),
            self.project.as_ref().filter(|project| *project != DEFAULT_PROJECT).map(|_| "project <> 'default'"),
            self.executed.map(|executed| if executed { "executed" } else { "NOT executed" }),
            self.in_doubt.map(|in_doubt| if in_doubt { "in_doubt" } else { "NOT in_doubt" }),
            self.outcome.map(CallOutcome::condition),
        ];
        query.push("TRUE");
        for condition in conditions.into_iter().flatten() {
            query.push(" AND ").push(condition);
        }
        for (wanted, condition) in [
            (self.is_error, "status NOT IN ('success', 'running', 'cancelled')"),
            (self.cached, "cached"),
            (self.retried, "attempts > 1"),
            (self.known_skill, "status <> 'unknown_skill'"),
        ] {
            if let Some(wanted) = wanted {
                query.push(format_args!(" AND {}({condition})", if wanted { "" } else { "NOT " }));
            }
        }
        for (nth, (column, value)) in self.equalities().enumerate() {
            let suppressor = if !picks_index || nth > 0 || self.wants_doubts() { pool.index_suppressor() } else { "" };
            query.push(format_args!(" AND {column}{suppressor} = ")).push_bind(storable(value));
        }
        self.push_id_range(query);
        self.push_mistakes(pool, query);
        if let Some(id) = &self.repeats_of {
            let (identity, may_repeat) = (repeat_identity(pool), may_be_repeat());
            query.push(format_args!(
                " AND {may_repeat} AND ({identity}) = (SELECT {identity} FROM invocations WHERE id = "
            ));
            query.push_bind(storable(id)).push(")");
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

    /// Adds only those conditions that one index answers. Stepping over a number of the records that meet them costs
    /// the same however rare the wanted ones are among them.
    pub(super) fn push_index_range<D: sqlx::Database>(&self, query: &mut QueryBuilder<D>)
    where
        for<'a> String: sqlx::Encode<'a, D> + sqlx::Type<D>,
    {
        query.push(if self.wants_doubts() { "in_doubt" } else { "TRUE" });
        if let Some((column, value)) = self.equalities().next().filter(|_| !self.wants_doubts()) {
            let partial_index = match (column, value.as_str()) {
                ("status", SUCCESS) | ("project", DEFAULT_PROJECT) | ("version" | "on_behalf_of", _) => None,
                ("status", _) => Some(" AND status <> 'success'"),
                ("project", _) => Some(" AND project <> 'default'"),
                _ => Some(""),
            };
            if let Some(condition) = partial_index {
                query.push(format_args!("{condition} AND {column} = ")).push_bind(storable(value));
            }
        }
        self.push_id_range(query);
    }

    fn wants_doubts(&self) -> bool {
        self.in_doubt == Some(true) || self.outcome == Some(CallOutcome::InDoubt)
    }

    /// Columns with the values that they must have. The one that is likely to hold for the fewest records comes first.
    fn equalities(&self) -> impl Iterator<Item = (&'static str, &String)> {
        let failed = self.status.as_ref().filter(|status| *status != SUCCESS);
        let all = [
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
        all.into_iter().filter_map(|(column, value)| Some((column, value?)))
    }

    /// The id gets one bound on each side, since SQLite would seek to only one of several.
    pub(super) fn id_range(&self) -> [Option<String>; 2] {
        let (cursor, since, until) = (self.cursor.clone(), self.since.map(first_id_at), self.until.map(first_id_at));
        if self.oldest_first { [cursor.max(since), until] } else { [since, cursor.into_iter().chain(until).min()] }
    }

    fn push_id_range<D: sqlx::Database>(&self, query: &mut QueryBuilder<D>)
    where
        for<'a> String: sqlx::Encode<'a, D> + sqlx::Type<D>,
    {
        for (comparison, id) in [" AND id > ", " AND id < "].into_iter().zip(self.id_range()) {
            id.into_iter().for_each(|id| _ = query.push(comparison).push_bind(id));
        }
    }

    /// Finds the calls that the statistics count among their `mistakes`.
    fn push_mistakes<D: Dialect>(&self, pool: &D, query: &mut QueryBuilder<D::Database>)
    where
        for<'a> String: sqlx::Encode<'a, D::Database> + sqlx::Type<D::Database>,
    {
        let item = pool.readable("value");
        let violations = format!("{} -> 'details' -> 'violations'", pool.readable("error"));
        for (argument, list, condition) in [
            (&self.invalid_argument, violations, "status = 'invalid_arguments'".to_owned()),
            (&self.repaired_argument, pool.readable("repairs"), format!("{item} ->> 'rule' <> 'default'")),
        ] {
            let Some(argument) = argument else { continue };
            let (items, path) = (pool.array_items(&list), format!("coalesce({item} ->> 'path', '') || '/'"));
            query.push(format_args!(
                " AND parent_id IS NULL AND EXISTS (SELECT 1 FROM {items} item WHERE {condition} AND "
            ));
            if argument == "/" {
                query.push(format_args!("{path} = '/')"));
            } else {
                let start = storable(&join_pointer("", argument)) + "/";
                query.push(format_args!("substr({path}, 1, {}) = ", start.chars().count())).push_bind(start).push(")");
            }
        }
    }
}

/// SQL for whether a record can count as a repeat. Calls with masked arguments cannot, because two masked values look
/// alike whatever they were.
pub(super) fn may_be_repeat() -> String {
    format!(
        "conversation_id || skill IS NOT NULL AND coalesce(parent_id, replay_of) IS NULL
         AND status <> 'confirmation_required' AND NOT {IS_DRY_RUN} AND CAST(arguments AS text) NOT LIKE '%\"***\"%'"
    )
}

/// SQL for the values in which a call and its repeats agree.
pub(super) fn repeat_identity(pool: &impl Dialect) -> String {
    format!("conversation_id, caller, project, coalesce(on_behalf_of, ''), skill, {}", pool.comparable_arguments())
}
