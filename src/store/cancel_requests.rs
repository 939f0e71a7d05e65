//! Carries a request to cancel a call from the replica that got it to the one that has the call, and the answer back.

use super::{Result, Store, dialect::Dialect, events::append_call_event, record::Record};

/// A request that no replica has answered within this long is for a call that has ended, or whose replica has.
const LIFETIME_MS: i64 = 30_000;
/// The most requests that one poll reads.
const MAX_OPEN: i64 = 1000;

impl Store {
    /// Asks whichever replica has this call to cancel it. It also deletes the requests that are past their time.
    pub async fn request_cancel(&self, target: &str) -> Result<()> {
        with_pool!(self, write, |pool| {
            let sql = concat!("DELETE FROM cancel_requests WHERE asked_at_ms < ", now_ms!(), " - $1");
            sqlx::query(sql).bind(LIFETIME_MS).execute(pool).await?;
            let sql = concat!(
                "INSERT INTO cancel_requests (target, asked_at_ms) VALUES ($1, ",
                now_ms!(),
                ") ON CONFLICT (target) DO UPDATE SET asked_at_ms = excluded.asked_at_ms"
            );
            sqlx::query(sql).bind(target).execute(pool).await.map(drop)
        })
    }

    /// Tells the event feed that an admin has asked to cancel this call. Only the first to do so counts.
    pub async fn record_cancel_request(&self, record: &Record, admin: &str) -> Result<()> {
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            let details = serde_json::json!({"invocation_id": record.id});
            append_call_event!(transaction, record, "cancel_requested", Some(admin), details);
            transaction.commit().await
        })
    }

    /// The targets of the requests that no replica has answered, newest first.
    pub async fn open_cancel_requests(&self) -> Result<Vec<String>> {
        with_pool!(self, lookup, |pool| {
            let sql = concat!(
                "SELECT target FROM cancel_requests WHERE is_granted IS NULL AND asked_at_ms >= ",
                now_ms!(),
                " - $1 ORDER BY asked_at_ms DESC LIMIT $2"
            );
            sqlx::query_scalar(sql).bind(LIFETIME_MS).bind(MAX_OPEN).fetch_all(pool).await
        })
    }

    pub async fn answer_cancel_request(&self, target: &str, is_granted: bool) -> Result<()> {
        let sql = "UPDATE cancel_requests SET is_granted = $2 WHERE target = $1";
        with_pool!(self, write, |pool| sqlx::query(sql).bind(target).bind(is_granted).execute(pool).await.map(drop))
    }

    /// Whether the call's replica has granted the request, or `None` if it has not answered.
    pub async fn is_cancel_granted(&self, target: &str) -> Result<Option<bool>> {
        let sql = "SELECT is_granted FROM cancel_requests WHERE target = $1 AND is_granted IS NOT NULL";
        with_pool!(self, lookup, |pool| sqlx::query_scalar(sql).bind(target).fetch_optional(pool).await)
    }
}
