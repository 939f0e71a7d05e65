//! Keeps the events that the webhook's receiver has refused, so that they are tried again and later ones need not wait.

use std::time::Duration;

use serde::Serialize;
use serde_json::json;

use super::FeedEvent;
use crate::store::{
    Result, Store,
    dialect::Dialect,
    event_types::WEBHOOK_REFUSED,
    events::{NewEvent, append_event},
    values::{millis, storable},
};

const DELETE: &str = "DELETE FROM webhook_retries WHERE event_id = $1";

pub struct WebhookRetry {
    pub event: FeedEvent,
    pub refusals: usize,
    /// The time since the first refusal.
    pub age: Duration,
}

/// What an admin is told of the refused events.
#[derive(Serialize, sqlx::FromRow)]
pub struct RefusedEvents {
    count: i64,
    oldest_id: String,
    /// Why the oldest was last refused.
    problem: String,
}

impl Store {
    /// Notes one more refusal of the event, and makes it due again after `delay`.
    pub async fn retry_webhook_event(&self, event: &FeedEvent, problem: &str, delay: Duration) -> Result<()> {
        let json = serde_json::to_string(event).expect("an event is JSON");
        with_pool!(self, write, |pool| {
            let query = sqlx::query(concat!(
                "INSERT INTO webhook_retries AS old (event_id, event, problem, refusals, first_refused_ms, due_ms)
                 VALUES ($1, $2, $3, 1, ",
                now_ms!(),
                ", $4 + ",
                now_ms!(),
                ") ON CONFLICT (event_id) DO UPDATE SET problem = $3, refusals = old.refusals + 1, due_ms = excluded.due_ms"
            ));
            query.bind(&event.id).bind(&json).bind(storable(problem)).bind(millis(delay)).execute(pool).await.map(drop)
        })
    }

    /// The event that has been due for longest.
    pub async fn due_webhook_retry(&self) -> Result<Option<WebhookRetry>> {
        let row: Option<(String, String, i64, i64)> = with_pool!(self, read, |pool| {
            let sql = concat!(
                "SELECT event_id, event, refusals, ",
                now_ms!(),
                " - first_refused_ms FROM webhook_retries WHERE due_ms <= ",
                now_ms!(),
                " ORDER BY due_ms, first_refused_ms LIMIT 1"
            );
            sqlx::query_as(sql).fetch_optional(pool).await
        })?;
        let Some((id, json, refusals, age_ms)) = row else { return Ok(None) };
        let Ok(event) = serde_json::from_str(&json) else {
            tracing::error!(event = id, "dropped a damaged webhook event");
            return self.end_webhook_retry(&id).await.map(|()| None);
        };
        let age = Duration::from_millis(age_ms.try_into().unwrap_or(0));
        Ok(Some(WebhookRetry { event, refusals: refusals.try_into().unwrap_or(0), age }))
    }

    pub async fn make_webhook_retries_due(&self) -> Result<()> {
        let sql = "UPDATE webhook_retries SET due_ms = first_refused_ms WHERE due_ms > first_refused_ms";
        with_pool!(self, write, |pool| sqlx::query(sql).execute(pool).await.map(drop))
    }

    pub async fn end_webhook_retry(&self, event_id: &str) -> Result<()> {
        with_pool!(self, write, |pool| sqlx::query(DELETE).bind(event_id).execute(pool).await.map(drop))
    }

    /// Ends the event's retries, and says so in the feed.
    pub async fn give_up_webhook_event(&self, event: &FeedEvent, problem: &str) -> Result<()> {
        let details = json!({"event_id": event.id, "event_type": event.kind, "error": problem});
        let refused = NewEvent { kind: WEBHOOK_REFUSED, details, ..NewEvent::default() };
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            if sqlx::query(DELETE).bind(&event.id).execute(&mut *transaction).await?.rows_affected() == 1 {
                append_event!(transaction, &refused);
            }
            transaction.commit().await
        })
    }

    /// Returns `None` if no event waits to be tried again.
    pub async fn refused_webhook_events(&self) -> Result<Option<RefusedEvents>> {
        let sql = "SELECT (SELECT count(*) FROM webhook_retries) AS count, event_id AS oldest_id, problem
                   FROM webhook_retries ORDER BY first_refused_ms LIMIT 1";
        with_pool!(self, read, |pool| sqlx::query_as(sql).fetch_optional(pool).await)
    }
}
