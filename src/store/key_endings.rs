//! What the end of a call does to its keys. Each macro runs inside the transaction that records that end, and changes a
//! key only while that call holds it, so it is safe to repeat.
//!
//! | Ending            | The key that was sent | The derived key        | The next call's forwarded key |
//! |-------------------|-----------------------|------------------------|-------------------------------|
//! | `Kept`            | Replays               | Holds for its lifetime | New                           |
//! | `Failed`          | Replays               | Replays                | New                           |
//! | `BrokeOff`        | Replays               | Replays                | The same                      |
//! | `Forgotten`       | There is none         | Free                   | New                           |
//! | `Declined`        | Replays               | Free                   | The same                      |
//! | `Freed`, `Undone` | Free                  | Free                   | The same                      |
//! | `InDoubt`         | Holds until resolved  | Holds until resolved   | As the resolution says        |
//!
//! A key replays for `retention.keys`. The last column is for a derived key that expires: any other is forwarded as a
//! function of itself.

pub const FREE: &str = "DELETE FROM idempotency_keys WHERE id = $1 AND invocation_id = $2";

macro_rules! end_sent_key {
    ($transaction:ident, $closing:ident, $key_id:ident, $usual_lifetime:ident) => {{
        let query = if matches!($closing.ending, Ending::Kept | Ending::Failed | Ending::BrokeOff | Ending::Declined) {
            let sql = concat!(
                "UPDATE idempotency_keys SET expires_at_ms = ",
                now_ms!(),
                " + $3 WHERE id = $1 AND invocation_id = $2"
            );
            sqlx::query(sql).bind($key_id).bind(&$closing.id).bind($usual_lifetime)
        } else {
            sqlx::query($crate::store::key_endings::FREE).bind($key_id).bind(&$closing.id)
        };
        query.execute(&mut *$transaction).await?;
    }};
}
pub(super) use end_sent_key;

macro_rules! end_derived_key {
    ($transaction:ident, $closing:ident, $key_id:ident, $usual_lifetime:ident) => {{
        let mut changed = 0;
        if matches!($closing.ending, Ending::Kept | Ending::Failed | Ending::BrokeOff) {
            let sql = concat!(
                "UPDATE idempotency_keys SET replaced_id = NULL, replaced_ended_at_ms = NULL, ended_at_ms = ",
                now_ms!(),
                ", expires_at_ms = ",
                now_ms!(),
                " + CASE WHEN $4 OR lifetime_ms < $3 THEN coalesce(lifetime_ms, $3) ELSE $3 END
                 WHERE id = $1 AND invocation_id = $2"
            );
            let keep = sqlx::query(sql).bind($key_id).bind(&$closing.id).bind($usual_lifetime);
            changed += keep.bind($closing.ending == Ending::Kept).execute(&mut *$transaction).await?.rows_affected();
        } else {
            // A deliberate repeat that had no effect hands the key back to the write that it repeated.
            let hand_back = "UPDATE idempotency_keys
                             SET invocation_id = replaced_id, ended_at_ms = replaced_ended_at_ms,
                                 expires_at_ms = replaced_ended_at_ms + lifetime_ms,
                                 replaced_id = NULL, replaced_ended_at_ms = NULL
                             WHERE id = $1 AND invocation_id = $2 AND replaced_id IS NOT NULL";
            for sql in [hand_back, $crate::store::key_endings::FREE] {
                let free = sqlx::query(sql).bind($key_id).bind(&$closing.id);
                changed += free.execute(&mut *$transaction).await?.rows_affected();
            }
        }
        if let Some(forwarded) = $closing.forwarded_key.as_ref().filter(|_| changed > 0) {
            let query = if matches!($closing.ending, Ending::Kept | Ending::Failed | Ending::Forgotten) {
                sqlx::query("DELETE FROM unspent_forwarded_keys WHERE key_id = $1").bind($key_id)
            } else {
                let sql = concat!(
                    "INSERT INTO unspent_forwarded_keys (key_id, forwarded_key, expires_at_ms) VALUES ($1, $2, ",
                    now_ms!(),
                    " + $3) ON CONFLICT (key_id) DO UPDATE SET forwarded_key = $2, expires_at_ms = excluded.expires_at_ms"
                );
                // After `BrokeOff`, no retry can run until the key has stopped replaying.
                let lifetime = $usual_lifetime.saturating_mul(if $closing.ending == Ending::BrokeOff { 2 } else { 1 });
                sqlx::query(sql).bind($key_id).bind(forwarded).bind(lifetime)
            };
            query.execute(&mut *$transaction).await?;
        }
    }};
}
pub(super) use end_derived_key;
