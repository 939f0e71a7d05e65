//! The parts of the statement that writes records which are the same on both engines.

use sqlx::QueryBuilder;

use crate::store::{DATABASE_IDENTITY, DatabaseIdentity, row::LEASE_COLUMN};

/// Columns that a later write of the same record replaces.
const OUTCOME_COLUMNS: &str = "status, executed, cached, in_doubt, attempts, duration_ms, result, result_is_digest, result_is_masked, result_of, extra, extra_is_cut, error, files, progress, usage, policies, budgets, approval, resolution, logs";

/// Columns that can hold a sensitive value.
const CONTENT_COLUMNS: &str = "arguments, normalized, reason, result, result_is_digest, result_is_masked, result_of, extra, extra_is_cut, error, progress, logs";

/// Columns that a call only settles once it has stopped waiting, beside those of its outcome. A replay takes the
/// arguments of its first call, which may have more of them masked.
const AFTER_WAITING_COLUMNS: &str = "version, revision, forwarded_key, replay_of, key_id, business_key_id, arguments, \
                                     normalized, arguments_are_cut, possible_write, lease_ms, lease_ends_ms";

/// What writing a record does when one with the same id is there already.
#[derive(Clone, Copy, PartialEq)]
pub enum IfRecorded {
    /// The statement fails.
    Fail,
    /// The stored record gets the new outcome, unless an admin has resolved it.
    UpdateOutcome,
    /// The stored record gets the new outcome. The statement fails if an admin has resolved it, or if the new record
    /// has no outcome, as with a claim that arrives after its own completion.
    CompleteOrFail,
    /// The stored record gets the new, redacted content, unless its outcome has changed since it was read.
    UpdateContent,
    /// The record of a call that was waiting gets the call's claim or its outcome. It gets no claim once its lease has
    /// been ended, because its caller may have been told to call again.
    EndWaiting,
}

/// Adds the `INSERT` of records, up to and including `FROM`. The last three arguments are the engine's SQL for those
/// values.
pub fn push_insert<'a, D: sqlx::Database>(
    query: &mut QueryBuilder<D>,
    columns: impl Iterator<Item = &'a str> + Clone,
    now: &str,
    write_number: &str,
    database_id: &str,
) {
    let others = columns.filter(|column| !["id", LEASE_COLUMN].contains(column));
    push_list(
        query.push(format_args!("INSERT INTO invocations (id, write_number, lease_ms, {LEASE_COLUMN}, ")),
        others.clone(),
    );
    // In any database but the one that was opened, the id is null, which fails the statement and costs no round trip.
    DATABASE_IDENTITY
        .with(|DatabaseIdentity { id, .. }| _ = query.push(format_args!(") SELECT CASE WHEN {database_id} = '{id}'")));
    push_list(
        query.push(format_args!(" THEN id END, {write_number}, {LEASE_COLUMN}, {LEASE_COLUMN} + {now}, ")),
        others,
    );
    query.push(" FROM ");
}

/// Adds the `ON CONFLICT` clause. `copies` pairs columns with those that hold a second form of the same value.
pub fn push_update<D: sqlx::Database>(query: &mut QueryBuilder<D>, copies: &[(&str, &str)], if_recorded: IfRecorded) {
    let (columns, condition) = match if_recorded {
        IfRecorded::Fail => return,
        IfRecorded::UpdateOutcome => (OUTCOME_COLUMNS, "invocations.resolution IS NULL"),
        IfRecorded::CompleteOrFail => (OUTCOME_COLUMNS, "TRUE"),
        IfRecorded::EndWaiting => (OUTCOME_COLUMNS, "invocations.status = 'running' OR excluded.status <> 'running'"),
        IfRecorded::UpdateContent => {
            (CONTENT_COLUMNS, "invocations.status = excluded.status AND invocations.in_doubt = excluded.in_doubt")
        }
    };
    let after_waiting = AFTER_WAITING_COLUMNS.split(", ").filter(|_| if_recorded == IfRecorded::EndWaiting);
    let columns = columns.split(", ").chain(after_waiting);
    let copies = copies.iter().filter(|(column, _)| columns.clone().any(|it| it == *column));
    let columns = columns.clone().chain(copies.map(|(_, copy)| *copy));
    // Those who follow the log get a record again with its outcome, but not when it is only masked.
    let columns = columns.chain((if_recorded != IfRecorded::UpdateContent).then_some("write_number"));
    let assignments = columns.map(|column| match (column, if_recorded) {
        // The column allows no null, which is what fails the statement.
        ("status", IfRecorded::CompleteOrFail) => {
            "status = CASE WHEN invocations.resolution IS NULL THEN nullif(excluded.status, 'running') END".into()
        }
        _ => format!("{column} = excluded.{column}"),
    });
    push_list(query.push(" ON CONFLICT (id) DO UPDATE SET "), assignments);
    query.push(" WHERE ").push(condition);
}

pub fn push_list<D: sqlx::Database>(query: &mut QueryBuilder<D>, items: impl Iterator<Item = impl std::fmt::Display>) {
    let mut list = query.separated(", ");
    items.for_each(|item| _ = list.push(item));
}
