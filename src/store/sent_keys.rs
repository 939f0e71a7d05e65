//! The two statements that take a sent key and keep it for replays.
//!
//! Each works on a list of keys, so that it serves a group of calls and a lone call alike. Each also takes a
//! `condition` in SQL, without which it changes nothing: a group uses it to tie its keys to its records within one
//! statement.

use serde_json::{Value, json};
use sqlx::QueryBuilder;

use super::{dialect::Dialect, keys::StoredKey};

/// Sent keys and the calls that they are for. In JSON, each is `[id, fingerprint, invocation_id, turn_id]`, and an item
/// that is left out reads as null.
pub struct SentKeys(Value);

/// What taking a key does when the key has a row already.
#[derive(Clone, Copy)]
pub enum IfPresent {
    /// The statement fails, which undoes the records that a group writes with it.
    Fail,
    /// An expired key is taken over, and a live one is left alone. The count of affected rows tells which it was.
    ReplaceExpired,
}

/// What keeping a key does when the key has no row, because it was freed when its call's lease lapsed.
#[derive(Clone, Copy)]
pub enum IfAbsent {
    /// The call takes the key again. This needs the fingerprint, and spares the statement a lookup of each key.
    Insert,
    /// The key stays free.
    Skip,
}

impl SentKeys {
    /// The keys of a group, each with the id of its call.
    pub fn of_group<'a>(keys: impl Iterator<Item = (&'a StoredKey, &'a str)>) -> Self {
        let mut keys: Vec<_> = keys.collect();
        // Replicas that take keys in the same order cannot deadlock.
        keys.sort_unstable_by_key(|(key, _)| &key.id);
        Self(keys.into_iter().map(|(key, invocation_id)| json!([key.id, key.fingerprint, invocation_id])).collect())
    }

    /// The key that a lone call is about to take, with the id of its turn's key if the call is part of a turn.
    pub fn wanted_by(invocation_id: &str, key: &StoredKey, turn_id: Option<&str>) -> Self {
        Self(json!([[key.id, key.fingerprint, invocation_id, turn_id]]))
    }

    /// The key that a lone call has claimed. Its record has no fingerprint, so this only suits [`IfAbsent::Skip`].
    pub fn claimed_by(invocation_id: &str, key_id: &str) -> Self {
        Self(json!([[key_id, null, invocation_id]]))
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
             SELECT value ->> 0, value ->> 1, value ->> 2, value ->> 3 FROM ",
        );
        pool.push_table(query, &self.0);
        query.push(" WHERE ").push(condition);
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
    /// call holds is left alone, so the statement is safe to repeat.
    pub fn push_keep<D: Dialect>(
        &self,
        pool: &D,
        query: &mut QueryBuilder<D::Database>,
        condition: &str,
        lifetime_ms: i64,
        if_absent: IfAbsent,
    ) {
        let fingerprint = match if_absent {
            IfAbsent::Insert => "value ->> 1",
            // The limit keeps the subquery a single lookup in the index.
            IfAbsent::Skip => {
                "(SELECT held.fingerprint FROM idempotency_keys held
                  WHERE held.id = value ->> 0 AND held.invocation_id = value ->> 2 LIMIT 1)"
            }
        };
        // Unlike an `UPDATE` that joins the list, an upsert uses the index whatever size the table had when it was
        // planned.
        query.push(format_args!(
            "INSERT INTO idempotency_keys AS k (id, fingerprint, invocation_id, expires_at_ms)
             SELECT value ->> 0, {fingerprint}, value ->> 2, {} + {lifetime_ms} FROM ",
            D::NOW_MS
        ));
        pool.push_table(query, &self.0);
        query.push(format_args!(
            " WHERE {condition} AND {fingerprint} IS NOT NULL ON CONFLICT (id)
             DO UPDATE SET expires_at_ms = excluded.expires_at_ms WHERE k.invocation_id = excluded.invocation_id"
        ));
    }
}
