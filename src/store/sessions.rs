//! The console's sessions, which every replica shares.

use std::time::Duration;

use super::{Result, Store, values::millis};

impl Store {
    /// Stores a session, and deletes those that have expired. Only this adds rows, so the table needs no other
    /// cleaning.
    pub async fn start_session(&self, id: &str, sealed_key: &str, lifetime: Duration) -> Result<()> {
        with_pool!(self, write, |pool| {
            sqlx::query(concat!("DELETE FROM console_sessions WHERE expires_at_ms <= ", now_ms!()))
                .execute(pool)
                .await?;
            let sql = concat!(
                "INSERT INTO console_sessions (id, sealed_key, expires_at_ms) VALUES ($1, $2, $3 + ",
                now_ms!(),
                ")"
            );
            sqlx::query(sql).bind(id).bind(sealed_key).bind(millis(lifetime)).execute(pool).await.map(drop)
        })
    }

    /// The encrypted key of a session, unless that session has ended.
    pub async fn session_key(&self, id: &str) -> Result<Option<String>> {
        with_pool!(self, lookup, |pool| {
            let sql = concat!("SELECT sealed_key FROM console_sessions WHERE id = $1 AND expires_at_ms > ", now_ms!());
            sqlx::query_scalar(sql).bind(id).fetch_optional(pool).await
        })
    }

    pub async fn end_session(&self, id: &str) -> Result<()> {
        let sql = "DELETE FROM console_sessions WHERE id = $1";
        with_pool!(self, write, |pool| sqlx::query(sql).bind(id).execute(pool).await.map(drop))
    }
}
