//! The two statements that take a sent key and keep it for replays.
//!
//! Each reads its keys from a table called `wanted`, so that it serves a group of calls and a lone call alike. Each
//! also takes a `condition` in SQL, without which it changes nothing: a group uses it to tie its keys to its records
//! within one statement.

use serde_json::{Value, json};
use sqlx::QueryBuilder;

use super::{dialect::Dialect, keys::StoredKey};

/// Sent keys, and the calls that they are for.
pub enum SentKeys<'a> {
    /// A JSON list with `[id, fingerprint, invocation_id]` for each key.
    Group(Value),
    /// One key is bound as plain parameters, because Postgres reads a JSON table markedly more slowly.
    One { key: &'a StoredKey, invocation_id: &'a str, turn_id: Option<&'a str> },
}

/// What taking a key does when the key has a row already.
#[derive(Clone, Copy)]
pub enum IfPresent {
    /// The statement fails, which undoes the records that a group writes with it.
    Fail,
    /// An expired key is taken over, and a live one is left alone. The count of affected rows tells which it was.
    ReplaceExpired,
}

impl<'a> SentKeys<'a> {
    /// The keys of a group, each with the id of its call.
    pub fn of_group(keys: impl Iterator<Item = (&'a StoredKey, &'a str)>) -> Self {
        let mut keys: Vec<_> = keys.collect();
        // Replicas that take keys in the same order cannot deadlock.
        keys.sort_unstable_by_key(|(key, _)| &key.id);
        Self::Group(keys.into_iter().map(|(key, call)| json!([key.id, key.fingerprint, call])).collect())
    }

    /// Adds the statement that gives each key to its call. The key does not expire until that call has ended.
    pub fn push_take<D: Dialect>(
        &self,
        pool: &D,
        query: &mut QueryBuilder<D::Database>,
        condition: &str,
        if_present: IfPresent,
    ) {
        query.push(
            "INSERT INTO idempotency_keys AS k (id, fingerprint, invocation_id, turn_id)
             SELECT id, fingerprint, invocation_id, turn_id FROM ",
        );
        self.push_wanted(pool, query, condition);
        if let IfPresent::ReplaceExpired = if_present {
            query.push(format_args!(
                " ON CONFLICT (id) DO UPDATE
                 SET fingerprint = excluded.fingerprint, invocation_id = excluded.invocation_id,
                     turn_id = excluded.turn_id, expires_at_ms = NULL
                 WHERE {}",
                D::KEY_EXPIRED
            ));
        }
    }

    /// Adds the statement that makes each key replay its call's outcome for `lifetime_ms` from now. A key that another
    /// call holds is left alone, so the statement is safe to repeat. A read takes its key again if that was freed when
    /// its lease lapsed.
    pub fn push_keep<D: Dialect>(
        &self,
        pool: &D,
        query: &mut QueryBuilder<D::Database>,
        condition: &str,
        lifetime_ms: i64,
    ) {
        // Unlike an `UPDATE` that joins the list, an upsert uses the index whatever size the table had when it was
        // planned.
        query.push(format_args!(
            "INSERT INTO idempotency_keys AS k (id, fingerprint, invocation_id, expires_at_ms)
             SELECT id, fingerprint, invocation_id, {} + {lifetime_ms} FROM ",
            D::NOW_MS
        ));
        self.push_wanted(pool, query, condition);
        query.push(
            " ON CONFLICT (id) DO UPDATE SET expires_at_ms = excluded.expires_at_ms
              WHERE k.invocation_id = excluded.invocation_id",
        );
    }

    fn push_wanted<D: Dialect>(&self, pool: &D, query: &mut QueryBuilder<D::Database>, condition: &str) {
        query.push("(SELECT ");
        match self {
            Self::Group(rows) => {
                query.push("value ->> 0 AS id, value ->> 1 AS fingerprint, value ->> 2 AS invocation_id, ");
                pool.push_table(query.push("CAST(NULL AS text) AS turn_id FROM "), rows);
            }
            Self::One { key, invocation_id, turn_id } => {
                pool.push_text(query, Some(&key.id));
                pool.push_text(query.push(" AS id, "), Some(&key.fingerprint));
                pool.push_text(query.push(" AS fingerprint, "), Some(invocation_id));
                pool.push_text(query.push(" AS invocation_id, "), *turn_id);
                query.push(" AS turn_id");
            }
        }
        query.push(") AS wanted WHERE ").push(condition);
    }
}
