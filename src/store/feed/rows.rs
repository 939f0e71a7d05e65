//! Reads a stretch of the feed from its two sources: the table of events, and the records of finished calls.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sqlx::QueryBuilder;
use utoipa::ToSchema;

use super::cursor::EventPlace;
use crate::store::{
    Result, Store,
    dialect::Dialect,
    event_types::CALL_FINISHED,
    filter::RecordFilter,
    values::{from_unix_ms, storable},
};

/// One read looks at no more records than this, so that it ends in time however few of them its reader may see.
const MAX_SCANNED_RECORDS: usize = 20_000;

/// Something that has happened. It holds no arguments, results or notes.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct FeedEvent {
    /// It never changes, and no other event has it.
    pub id: String,
    /// Such as `call.finished` or `approval.pending`.
    #[serde(rename = "type")]
    pub kind: String,
    pub at: DateTime<Utc>,
    /// Who did it. Null for what the gateway did by itself.
    pub by: Option<String>,
    /// Null if it concerns every project.
    pub project: Option<String>,
    pub skill: Option<String>,
    /// The caller whose call or approval it is about.
    pub caller: Option<String>,
    pub on_behalf_of: Option<String>,
    /// What else there is to say, which depends on the type.
    #[schema(value_type = Map<String, Value>)]
    pub details: Value,
    #[serde(skip)]
    write_number: i64,
}

impl FeedEvent {
    pub fn place(&self) -> EventPlace {
        EventPlace { write_number: self.write_number, id: self.id.clone() }
    }
}

/// Selects events. It only spares a reader the bulk of what is not for it, and is no check of rights.
#[derive(Default)]
pub struct EventFilter<'a> {
    /// `None` selects every type.
    pub types: Option<&'a [&'static str]>,
    /// Selects the finished calls. `None` selects none.
    pub calls: Option<RecordFilter>,
    /// A project and a caller. Of other projects, only that caller's events are selected.
    pub reader: Option<(&'a str, &'a str)>,
}

/// A stretch of the order of writes.
pub(super) struct Stretch<'a> {
    pub numbers: std::ops::Range<i64>,
    /// The event at which the previous read of the stretch ended.
    pub last: Option<&'a EventPlace>,
    pub newest_first: bool,
    /// SQL that leaves out some of the numbers.
    pub condition: String,
}

#[derive(sqlx::FromRow)]
struct EventRow {
    id: String,
    write_number: i64,
    at_ms: i64,
    kind: String,
    done_by: Option<String>,
    project: Option<String>,
    skill: Option<String>,
    caller: Option<String>,
    on_behalf_of: Option<String>,
    details: String,
}

impl From<EventRow> for FeedEvent {
    fn from(row: EventRow) -> Self {
        let EventRow { id, write_number, at_ms, kind, done_by: by, project, skill, caller, on_behalf_of, details } =
            row;
        // A damaged row must not stop every reader of the feed.
        let details = crate::json::parse(details.as_bytes(), crate::json::MAX_NESTING).unwrap_or_else(|_| json!({}));
        Self { id, kind, at: from_unix_ms(at_ms), by, project, skill, caller, on_behalf_of, details, write_number }
    }
}

#[derive(sqlx::FromRow)]
struct CallRow {
    id: String,
    write_number: i64,
    at_ms: i64,
    project: String,
    skill: Option<String>,
    caller: String,
    on_behalf_of: Option<String>,
    status: String,
    executed: bool,
    cached: bool,
    in_doubt: bool,
    replay_of: Option<String>,
    parent_id: Option<String>,
}

/// The trigger `rewritten` makes the same event when it copies one to the table.
impl From<CallRow> for FeedEvent {
    fn from(row: CallRow) -> Self {
        Self {
            details: json!({
                "invocation_id": row.id, "status": row.status, "executed": row.executed, "cached": row.cached,
                "in_doubt": row.in_doubt, "replay_of": row.replay_of, "parent_id": row.parent_id,
            }),
            id: row.id,
            kind: CALL_FINISHED.into(),
            at: from_unix_ms(row.at_ms),
            by: Some(row.caller.clone()),
            project: Some(row.project),
            skill: row.skill,
            caller: Some(row.caller),
            on_behalf_of: row.on_behalf_of,
            write_number: row.write_number,
        }
    }
}

/// SQL for whether a row of `invocations` stands for an event. It does not once its event has been copied to the table,
/// nor if it came with a restored dump.
pub(in crate::store) fn is_finished_call(pool: &impl Dialect) -> String {
    format!(
        "status <> 'running' AND {} AND NOT EXISTS (SELECT 1 FROM events WHERE events.id = invocations.id)
         AND coalesce(write_number + 0 >= {}, TRUE)",
        pool.is_numbered_here(),
        shared_number!("feed_first_call_number")
    )
}

impl Stretch<'_> {
    fn range(&self) -> String {
        format!("write_number >= {} AND write_number < {}", self.numbers.start, self.numbers.end)
    }

    fn direction(&self) -> &'static str {
        if self.newest_first { "DESC" } else { "ASC" }
    }

    /// Ends a query that has a condition already.
    fn push<D: sqlx::Database>(&self, query: &mut QueryBuilder<D>, limit: usize)
    where
        for<'a> String: sqlx::Encode<'a, D> + sqlx::Type<D>,
    {
        query.push(format_args!(" AND {} AND {}", self.range(), self.condition));
        if let Some(EventPlace { write_number, id }) = self.last {
            let beyond = if self.newest_first { "<" } else { ">" };
            query.push(format_args!(" AND (write_number {beyond} {write_number} OR id {beyond} "));
            query.push_bind(storable(id)).push(")");
        }
        query.push(format_args!(" ORDER BY write_number {0}, id {0} LIMIT {limit}", self.direction()));
    }

    /// Ends the stretch before this number, and returns the place from which the rest of it is read.
    fn cut_at(&mut self, write_number: i64) -> EventPlace {
        // Every id is greater than the empty one.
        if self.newest_first {
            self.numbers.start = write_number + 1;
            EventPlace { write_number: write_number + 1, id: String::new() }
        } else {
            self.numbers.end = write_number;
            EventPlace { write_number, id: String::new() }
        }
    }
}

impl Store {
    /// Reads up to `limit` events of a stretch. If it may hold more, this also returns the place to go on from.
    pub(super) async fn read_stretch(
        &self,
        filter: &EventFilter<'_>,
        mut stretch: Stretch<'_>,
        limit: usize,
    ) -> Result<(Vec<FeedEvent>, Option<EventPlace>)> {
        let calls = filter.calls.as_ref().filter(|_| filter.types.is_none_or(|types| types.contains(&CALL_FINISHED)));
        let (mut events, mut rest) = (Vec::new(), None);
        if stretch.numbers.is_empty() {
            return Ok((events, rest));
        }
        with_pool!(self, read, |pool| {
            let mut connection = pool.search_transaction().await?;
            // The records are read first. An event that moves to the table meanwhile is then found twice, not never.
            if let Some(calls) = calls {
                let mut query = QueryBuilder::new(format!(
                    "SELECT write_number FROM invocations WHERE {} ORDER BY write_number {}
                     LIMIT 1 OFFSET {MAX_SCANNED_RECORDS}",
                    stretch.range(),
                    stretch.direction()
                ));
                let too_far = query.build_query_scalar().persistent(false).fetch_optional(&mut *connection).await?;
                rest = too_far.map(|write_number| stretch.cut_at(write_number));

                let mut query = QueryBuilder::new(format!(
                    "SELECT id, write_number, {} + {} AS at_ms, project, skill,
                            caller, on_behalf_of, status, executed, cached, in_doubt, replay_of, parent_id
                     FROM invocations WHERE {} AND ",
                    pool.started_ms(),
                    pool.whole_duration_ms(),
                    is_finished_call(pool)
                ));
                calls.push_conditions(pool, &mut query, false);
                stretch.push(&mut query, limit + 1);
                let rows: Vec<CallRow> = query.build_query_as().persistent(false).fetch_all(&mut *connection).await?;
                events.extend(rows.into_iter().map(FeedEvent::from));
            }
            let mut query = QueryBuilder::new(
                "SELECT id, write_number, at_ms, type AS kind, done_by, project, skill, caller, on_behalf_of, details
                 FROM events WHERE ",
            );
            query.push(pool.is_numbered_here());
            if let Some(types) = filter.types {
                query.push(" AND type IN (NULL");
                types.iter().for_each(|kind| _ = query.push(", ").push_bind(*kind));
                query.push(")");
            }
            if let Some((project, caller)) = filter.reader {
                query.push(" AND (project IS NULL OR project = ").push_bind(storable(project));
                query.push(" OR caller = ").push_bind(storable(caller)).push(")");
            }
            stretch.push(&mut query, limit + 1);
            let rows: Vec<EventRow> = query.build_query_as().persistent(false).fetch_all(&mut *connection).await?;
            events.extend(rows.into_iter().map(FeedEvent::from));
            Ok(())
        })?;
        events.sort_by_cached_key(FeedEvent::place);
        events.dedup_by(|a, b| a.id == b.id);
        if stretch.newest_first {
            events.reverse();
        }
        if events.len() > limit {
            events.truncate(limit);
            rest = events.last().map(FeedEvent::place);
        }
        Ok((events, rest))
    }
}
