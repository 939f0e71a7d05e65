//! Stores how far the webhook has got in the feed, and which replica is delivering.

use serde::{Deserialize, Serialize};

use super::cursor::FeedCursor;
use crate::store::{Result, Store, dialect::Dialect};

const DELETE: &str = "DELETE FROM shared_values WHERE name = 'webhook_delivery' AND value = $1";

#[derive(Clone, Serialize, Deserialize)]
pub struct WebhookPosition {
    /// Everything before it has been delivered, or set aside to be tried again.
    pub cursor: FeedCursor,
    /// The process that is delivering. There is none while nothing waits.
    pub sender: Option<String>,
    /// Why the receiver is unavailable, while it is.
    pub problem: Option<String>,
    /// It grows with each write, which shows other replicas that the writer is alive.
    pub version: u64,
    /// The text that this was read from. A write replaces only that, so of two replicas only one succeeds.
    #[serde(skip)]
    stored: Option<String>,
}

impl WebhookPosition {
    pub fn at(cursor: FeedCursor) -> Self {
        Self { cursor, sender: None, problem: None, version: 0, stored: None }
    }

    pub(super) fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a position is JSON")
    }
}

impl Store {
    /// There is none until a webhook is configured. A damaged one counts as none, and is deleted.
    pub async fn webhook_position(&self) -> Result<Option<WebhookPosition>> {
        let sql = "SELECT value FROM shared_values WHERE name = 'webhook_delivery'";
        let stored: Option<String> = with_pool!(self, read, |pool| sqlx::query_scalar(sql).fetch_optional(pool).await)?;
        match stored.as_deref().map(serde_json::from_str).transpose() {
            Ok(position) => Ok(position.map(|position| WebhookPosition { stored, ..position })),
            Err(error) => {
                tracing::error!(%error, "the webhook's position is damaged; it goes on with new events");
                with_pool!(self, write, |pool| sqlx::query(DELETE).bind(&stored).execute(pool).await.map(|_| None))
            }
        }
    }

    /// Stores the position as it is now. Returns false if another replica has stored one since this was read.
    pub async fn save_webhook_position(&self, position: &mut WebhookPosition) -> Result<bool> {
        position.version += 1;
        let json = position.to_json();
        let saved = with_pool!(self, write, |pool| {
            let query = match &position.stored {
                Some(stored) => {
                    let sql = "UPDATE shared_values SET value = $2 WHERE name = 'webhook_delivery' AND value = $1";
                    sqlx::query(sql).bind(stored)
                }
                None => sqlx::query(
                    "INSERT INTO shared_values (name, value) VALUES ('webhook_delivery', $1) ON CONFLICT DO NOTHING",
                ),
            };
            Ok(query.bind(&json).execute(pool).await?.rows_affected() == 1)
        })?;
        if saved {
            position.stored = Some(json);
        }
        Ok(saved)
    }

    /// Deletes the position and the refused events, unless another replica has stored a position since this was read.
    pub async fn forget_webhook(&self, position: &WebhookPosition) -> Result<()> {
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            if sqlx::query(DELETE).bind(&position.stored).execute(&mut *transaction).await?.rows_affected() == 1 {
                sqlx::query("DELETE FROM webhook_retries").execute(&mut *transaction).await?;
            }
            transaction.commit().await
        })
    }
}
