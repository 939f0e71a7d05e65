//! Writes the records, claims and completions of many calls in one commit.
//!
//! A claim that finds its key or its lock taken is left out, and the others go on. Anything else that is out of the
//! ordinary, such as a key that another replica inserts at the same moment, fails the whole write. The steps do that
//! by putting a null in a column that allows none. Each member then tries again in a transaction of its own.

use std::sync::Arc;

use sqlx::{PgConnection, PgPool, Postgres, QueryBuilder, SqliteConnection, SqlitePool};

use super::{
    budgets::Spend,
    dialect::{Dialect, IfRecorded},
    kept_connection::KeptConnection,
    keys::{StoredKey, TurnKey},
    row::EncodedRecord,
};

/// What one call wants written.
pub struct CallWrite {
    pub id: String,
    pub row: Arc<EncodedRecord>,
    pub kind: WriteKind,
    /// The key that was sent with the call.
    pub key: Option<StoredKey>,
    pub turn: Option<TurnKey>,
    pub lock: Option<String>,
    /// What a claim spends from budgets, which `group_spends.rs` writes.
    pub spends: Vec<Spend>,
}

impl CallWrite {
    fn has_key_or_lock(&self) -> bool {
        self.key.is_some() || self.lock.is_some()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum WriteKind {
    /// The only record of a call that has had no claim. If it has a key, it takes that key and keeps it at once.
    Record,
    /// A `running` record, which takes the key and the lock and binds the turn's key.
    Claim,
    /// The outcome of a claimed call, which keeps the key for replays and frees the lock.
    Completion,
}

/// The ids of the calls for which a committed group has something to report.
#[derive(Default, sqlx::FromRow)]
pub struct GroupReport {
    /// These calls were left out, because one of their keys has a row already. That row may have expired.
    pub key_taken: Vec<String>,
    /// These calls were left out, for that reason or because another call holds their lock.
    pub left_out: Vec<String>,
    /// These completions freed a lock that another replica is waiting for.
    pub lock_wanted: Vec<String>,
    /// These claims were not tried, because they are close to a budget's limit.
    #[sqlx(skip)]
    pub deferred: Vec<String>,
}

/// Each engine runs the same steps, in the way that is quickest for it.
pub trait WriteGroup: Dialect {
    /// A key that is kept, and a turn's key, last for `key_lifetime_ms` from now. Postgres leaves its connection
    /// in `kept`.
    async fn write_group(
        &self,
        group: &[&CallWrite],
        key_lifetime_ms: i64,
        kept: &KeptConnection,
    ) -> sqlx::Result<GroupReport>;

    /// The same steps on a connection. On SQLite it must be in a transaction, unless the group has only records.
    async fn write_steps(
        &self,
        connection: &mut <Self::Database as sqlx::Database>::Connection,
        group: &[&CallWrite],
        key_lifetime_ms: i64,
    ) -> sqlx::Result<GroupReport>;
}

impl WriteGroup for PgPool {
    async fn write_group(
        &self,
        group: &[&CallWrite],
        key_lifetime_ms: i64,
        kept: &KeptConnection,
    ) -> sqlx::Result<GroupReport> {
        let mut borrowed =
            kept.take_or_acquire(self, group.iter().filter(|write| write.has_key_or_lock()).count()).await?;
        let report = self.write_steps(&mut borrowed.connection, group, key_lifetime_ms).await?;
        kept.keep(borrowed);
        Ok(report)
    }

    async fn write_steps(
        &self,
        connection: &mut PgConnection,
        group: &[&CallWrite],
        key_lifetime_ms: i64,
    ) -> sqlx::Result<GroupReport> {
        let mut query = QueryBuilder::new("");
        if has_only_records(group) {
            self.push_records(&mut query, &rows(group), "TRUE", if_recorded(group));
        } else {
            push_all_steps(self, &mut query, group, key_lifetime_ms);
        }
        // Every row is fetched, so that the answer comes only after the commit. Plain records give none.
        Ok(query.build_query_as().fetch_all(connection).await?.pop().unwrap_or_default())
    }
}

/// Adds the steps as the parts of one statement, since a round trip costs as much as writing ten rows. It selects the
/// group's report.
fn push_all_steps(pool: &PgPool, query: &mut QueryBuilder<Postgres>, group: &[&CallWrite], key_lifetime_ms: i64) {
    push_find_taken_keys(pool, query.push("WITH key_taken AS MATERIALIZED ("), group);
    let (left_out, lock_wanted) = if group.iter().any(|write| write.lock.is_some()) {
        let has_its_keys = "call <> ALL (ARRAY(TABLE key_taken))";
        push_take_locks(pool, query.push("), locked AS ("), group, has_its_keys);
        push_free_locks(pool, query.push("), freed AS ("), group);
        query.push("), left_out AS MATERIALIZED (TABLE key_taken UNION ALL SELECT call FROM ");
        push_locks(pool, query, group, WriteKind::Claim);
        query.push(" WHERE call <> ALL (ARRAY(TABLE locked))");
        ("ARRAY(TABLE left_out)", "ARRAY(SELECT invocation_id FROM freed WHERE wanted)")
    } else {
        ("ARRAY(TABLE key_taken)", "CAST('{}' AS text[])")
    };
    push_write_keys(pool, query.push("), keyed AS ("), group, &format!("call <> ALL ({left_out})"), key_lifetime_ms);
    let goes_on = format!("id <> ALL ({left_out})");
    pool.push_records(query.push("), recorded AS ("), &rows(group), &goes_on, if_recorded(group));
    // The timeout is set first, so that a group does not wait long for a row that another transaction holds.
    query.push(format_args!(
        ") SELECT set_config('lock_timeout', '100', TRUE), ARRAY(TABLE key_taken) AS key_taken,
                      {left_out} AS left_out, {lock_wanted} AS lock_wanted"
    ));
}

impl WriteGroup for SqlitePool {
    async fn write_group(
        &self,
        group: &[&CallWrite],
        key_lifetime_ms: i64,
        _: &KeptConnection,
    ) -> sqlx::Result<GroupReport> {
        if has_only_records(group) {
            return self.write_steps(&mut *self.acquire().await?, group, key_lifetime_ms).await;
        }
        let mut transaction = self.transaction().await?;
        let report = self.write_steps(&mut transaction, group, key_lifetime_ms).await?;
        transaction.commit().await.map(|()| report)
    }

    async fn write_steps(
        &self,
        connection: &mut SqliteConnection,
        group: &[&CallWrite],
        key_lifetime_ms: i64,
    ) -> sqlx::Result<GroupReport> {
        let (mut report, mut group) = (GroupReport::default(), group.to_vec());
        if has_only_records(&group) {
            let mut query = QueryBuilder::new("");
            self.push_records(&mut query, &rows(&group), "TRUE", if_recorded(&group));
            return query.build().execute(connection).await.map(|_| report);
        }
        if group.iter().any(|write| write.kind != WriteKind::Completion && write.key.is_some()) {
            let mut query = QueryBuilder::new("");
            push_find_taken_keys(self, &mut query, &group);
            report.key_taken = query.build_query_scalar().fetch_all(&mut *connection).await?;
            report.left_out.clone_from(&report.key_taken);
            group.retain(|write| !report.left_out.contains(&write.id));
        }
        if with_lock(&group, WriteKind::Claim).next().is_some() {
            let mut query = QueryBuilder::new("");
            push_take_locks(self, &mut query, &group, "TRUE");
            let locked: Vec<String> = query.build_query_scalar().fetch_all(&mut *connection).await?;
            let wanting = with_lock(&group, WriteKind::Claim).map(|write| &write.id);
            report.left_out.extend(wanting.filter(|id| !locked.contains(id)).cloned());
            group.retain(|write| !report.left_out.contains(&write.id));
        }
        if with_lock(&group, WriteKind::Completion).next().is_some() {
            let mut query = QueryBuilder::new("");
            push_free_locks(self, &mut query, &group);
            let freed: Vec<(String, bool)> = query.build_query_as().fetch_all(&mut *connection).await?;
            report.lock_wanted.extend(freed.into_iter().filter_map(|(id, is_wanted)| is_wanted.then_some(id)));
        }
        if !group.is_empty() {
            let (mut keys, mut records) = (QueryBuilder::new(""), QueryBuilder::new(""));
            push_write_keys(self, &mut keys, &group, "TRUE", key_lifetime_ms);
            keys.build().execute(&mut *connection).await?;
            self.push_records(&mut records, &rows(&group), "TRUE", if_recorded(&group));
            records.build().execute(&mut *connection).await?;
        }
        Ok(report)
    }
}

/// Whether the group has no keys and no locks, so that one plain statement can write it.
fn has_only_records(group: &[&CallWrite]) -> bool {
    !group.iter().any(|write| write.has_key_or_lock())
}

/// A plain insert is cheaper, and only a completion expects to find its record.
fn if_recorded(group: &[&CallWrite]) -> IfRecorded {
    let has_completion = group.iter().any(|write| write.kind == WriteKind::Completion);
    if has_completion { IfRecorded::CompleteOrFail } else { IfRecorded::Fail }
}

fn rows<'a>(group: &[&'a CallWrite]) -> Vec<&'a EncodedRecord> {
    group.iter().map(|write| &*write.row).collect()
}

fn with_lock<'a>(group: &[&'a CallWrite], kind: WriteKind) -> impl Iterator<Item = &'a CallWrite> {
    group.iter().copied().filter(move |write| write.kind == kind && write.lock.is_some())
}

/// Adds the table `new`, with the rows that these calls want in `idempotency_keys`. `call` says which call wants a row,
/// and `expires` is null for a key that its call holds until it has ended.
fn push_keys<'a, D: Dialect>(
    pool: &D,
    query: &mut QueryBuilder<D::Database>,
    writes: impl Iterator<Item = &'a CallWrite>,
) {
    const YES: Option<&str> = Some("yes");
    let mut keys = Vec::new();
    for CallWrite { id: call, kind, key, turn, .. } in writes {
        let (call, turn_id) = (Some(&**call), turn.as_ref().map(|turn| &*turn.key.id));
        if let Some(StoredKey { id, fingerprint }) = key {
            let expires = YES.filter(|_| *kind != WriteKind::Claim);
            keys.push([call, Some(id), Some(fingerprint), call, turn_id, None, expires]);
        }
        if let Some(TurnKey { key, principal }) = turn {
            keys.push([call, turn_id, Some(&key.fingerprint), None, turn_id, Some(principal), YES]);
        }
    }
    pool.push_table(query, ["call", "id", "fingerprint", "invocation_id", "turn_id", "principal", "expires"], &keys);
    query.push(" new");
}

/// SQL for whether the stored key `k` is the very key that the row `$new` asks for, so that only its expiry changes.
/// That is so for the completion of the call that holds it, and for a turn's key that an earlier call has bound.
#[rustfmt::skip]
macro_rules! is_same_key {
    ($new:literal) => {
        concat!(
            "(k.fingerprint = ", $new, ".fingerprint AND k.invocation_id IS NOT DISTINCT FROM ", $new, ".invocation_id
              AND k.principal IS NOT DISTINCT FROM ", $new, ".principal)"
        )
    };
}

/// Selects the calls that a stored key stands in the way of. A key whose time may be up is left to the call's own
/// transaction, which knows the rules of expiry.
fn push_find_taken_keys<D: Dialect>(pool: &D, query: &mut QueryBuilder<D::Database>, group: &[&CallWrite]) {
    let takers = group.iter().copied().filter(|write| write.kind != WriteKind::Completion);
    push_keys(pool, query.push("SELECT call FROM "), takers);
    // A subquery makes each key a single lookup in the index, where a join might scan the table.
    query.push(concat!(" WHERE (SELECT NOT ", is_same_key!("new"), " OR k.expires_at_ms <= "));
    query.push(D::NOW_MS).push(" FROM idempotency_keys k WHERE k.id = new.id)");
    // Binding a turn's key must not revive the other keys of an earlier turn that retention has deleted only in part.
    // The `+ 0` keeps the planner from the index of expiries.
    query.push(" OR new.id = new.turn_id AND (SELECT TRUE FROM idempotency_keys k WHERE k.turn_id = new.id");
    query.push(" AND k.expires_at_ms + 0 <= ").push(D::NOW_MS).push(" LIMIT 1)");
}

/// Takes and keeps the keys of the calls that meet the condition.
fn push_write_keys<D: Dialect>(
    pool: &D,
    query: &mut QueryBuilder<D::Database>,
    group: &[&CallWrite],
    condition: &str,
    lifetime_ms: i64,
) {
    // The calls of one turn each want the turn's key, hence `DISTINCT`.
    query.push(format_args!(
        "INSERT INTO idempotency_keys AS k (id, fingerprint, invocation_id, turn_id, principal, expires_at_ms)
         SELECT DISTINCT id, fingerprint, invocation_id, turn_id, principal,
                         CASE WHEN expires IS NOT NULL THEN {} + {lifetime_ms} END FROM ",
        D::NOW_MS
    ));
    push_keys(pool, query, group.iter().copied());
    // Replicas that write keys in the same order cannot deadlock on them.
    query.push(" WHERE ").push(condition).push(concat!(
        " ORDER BY id ON CONFLICT (id) DO UPDATE
          SET expires_at_ms = excluded.expires_at_ms, fingerprint = CASE WHEN ",
        is_same_key!("excluded"),
        " THEN k.fingerprint END"
    ));
}

/// Adds a table with the `name` of each lock that a `call` of this kind has.
fn push_locks<D: Dialect>(pool: &D, query: &mut QueryBuilder<D::Database>, group: &[&CallWrite], kind: WriteKind) {
    let locks: Vec<_> = with_lock(group, kind).map(|write| [write.lock.as_deref(), Some(&write.id)]).collect();
    pool.push_table(query, ["name", "call"], &locks);
    query.push(" named");
}

/// Takes the free locks of the claims that meet the condition, and returns the ids of the calls that got theirs.
fn push_take_locks<D: Dialect>(pool: &D, query: &mut QueryBuilder<D::Database>, group: &[&CallWrite], condition: &str) {
    query.push("INSERT INTO locks (skill, invocation_id) SELECT name, call FROM ");
    push_locks(pool, query, group, WriteKind::Claim);
    query.push(" WHERE ").push(condition).push(" ORDER BY name ON CONFLICT (skill) DO NOTHING RETURNING invocation_id");
}

/// Frees the locks of the completions, and returns each call's id with whether its lock was wanted.
fn push_free_locks<D: Dialect>(pool: &D, query: &mut QueryBuilder<D::Database>, group: &[&CallWrite]) {
    query.push("DELETE FROM locks WHERE (skill, invocation_id) IN (SELECT name, call FROM ");
    push_locks(pool, query, group, WriteKind::Completion);
    query.push(") RETURNING invocation_id, wanted");
}
