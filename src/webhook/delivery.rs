//! The task that each replica runs to watch the feed for the webhook, and to take a turn at delivering when one is free.
//!
//! The webhook has one position in the database. A replica writes its name there while it delivers, and keeps writing.
//! Another takes over once it has seen no write for the length of the lease, on its own monotonic clock.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    Webhook,
    turn::{DeliveryTurn, LEASE, Sender},
};
use crate::store::{self, Store, feed::WebhookPosition};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// While nothing is delivered, the position is stored this often, so that it keeps up with the feed.
const SAVE_EVERY: Duration = Duration::from_secs(10);
/// A position that no replica has stored for this long belongs to a webhook that has been removed.
const ABANDONED_AFTER: Duration = Duration::from_secs(60);
/// How long a gateway that stops waits for the receiver's answer. Without it, the event is sent again later.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);
/// A database that does not answer must not hold up the other settings that come with a webhook.
const BEGIN_TIMEOUT: Duration = Duration::from_secs(2);

/// The running task.
pub struct Delivery {
    stopping: CancellationToken,
    task: TaskTracker,
}

impl Delivery {
    /// Gives the webhook a position at the end of the feed, unless it has one. Call this before a webhook comes into
    /// effect, so that not even a kill can lose its first events. If it fails, the task makes up for it later.
    pub async fn begin(store: &Store) {
        let save = async { store.save_webhook_position(&mut WebhookPosition::at(store.end_of_feed().await?)).await };
        _ = timeout(BEGIN_TIMEOUT, save).await;
    }

    /// `current` gives the webhook of the settings in effect, and is asked again before each request.
    pub fn start(store: Store, current: impl Fn() -> Option<Arc<Webhook>> + Send + Sync + 'static) -> Self {
        let (stopping, task) = (CancellationToken::new(), TaskTracker::new());
        let name = uuid::Uuid::now_v7().to_string();
        let sender = Sender { store, name, current: Box::new(current), stopping: stopping.clone() };
        task.spawn(Watcher { sender, seen: None, last_webhook: None }.run());
        task.close();
        Self { stopping, task }
    }

    /// Lets the request that is under way end, and leaves the rest to another replica or to the next start.
    pub async fn stop(&self) {
        self.stopping.cancel();
        _ = timeout(STOP_TIMEOUT, self.task.wait()).await;
    }
}

struct Watcher {
    sender: Sender,
    /// The latest version of the position, and when this replica first saw it.
    seen: Option<(u64, Instant)>,
    /// The webhook of the previous round.
    last_webhook: Option<Arc<Webhook>>,
}

impl Watcher {
    async fn run(mut self) {
        let mut forget_at = Instant::now();
        while !self.sender.stopping.is_cancelled() {
            // The store logs a failure, and the next round starts from what is stored.
            match (self.sender.current)() {
                Some(webhook) if self.deliver(webhook.clone()).await.unwrap_or(false) => continue,
                None if Instant::now() >= forget_at => {
                    (forget_at, self.last_webhook) = (Instant::now() + SAVE_EVERY, None);
                    _ = self.forget_abandoned_position().await;
                }
                _ => {}
            }
            self.sender.stopping.run_until_cancelled(sleep(POLL_INTERVAL)).await;
        }
    }

    /// Delivers one refused event that is due and one page of new ones, unless another replica is at it. Returns whether more may be ready.
    async fn deliver(&mut self, webhook: Arc<Webhook>) -> store::Result<bool> {
        let store = self.sender.store.clone();
        let Some(mut position) = store.webhook_position().await? else {
            // A position that has been lost must not bring back all that was delivered since the start.
            let since = if self.last_webhook.is_none() { webhook.configured_at } else { Instant::now() };
            let cursor = store.feed_since(since).await?;
            return store.save_webhook_position(&mut WebhookPosition::at(cursor)).await;
        };
        if !self.last_webhook.as_ref().is_some_and(|last| last.has_same_settings(&webhook)) {
            // Whoever has changed the settings or restarted the gateway may have mended the fault, and wants to see that.
            store.make_webhook_retries_due().await?;
            self.last_webhook = Some(webhook.clone());
        }
        let unchanged_for = self.unchanged_for(&position);
        if position.sender.as_ref().is_some_and(|sender| *sender != self.sender.name) && unchanged_for < LEASE {
            return Ok(false);
        }
        let Some(page) = webhook.events_after(&store, &position.cursor).await? else {
            tracing::error!("the webhook's position is not in this database's feed; it goes on with new events");
            position.cursor = store.end_of_feed().await?;
            return store.save_webhook_position(&mut position).await;
        };
        let has_more = page.cursor.has_more();
        let was_interrupted = position.sender.is_some() || position.problem.is_some();
        if page.has_gap {
            tracing::warn!("the webhook has fallen behind `retention.records`, and may have missed events");
        }
        let retry = store.due_webhook_retry().await?;
        if retry.is_some() || !page.events.is_empty() {
            return Ok(DeliveryTurn::new(&self.sender, webhook, position).deliver(retry, &page).await);
        } else if has_more || page.has_gap || was_interrupted || unchanged_for >= SAVE_EVERY {
            (position.cursor, position.sender, position.problem) = (page.cursor, None, None);
            store.save_webhook_position(&mut position).await?;
        }
        Ok(has_more)
    }

    /// Without this, a webhook that is configured again would get all that has happened since it was removed. The wait
    /// spares the position while only some replicas have the webhook.
    async fn forget_abandoned_position(&mut self) -> store::Result<()> {
        match self.sender.store.webhook_position().await? {
            Some(position) if self.unchanged_for(&position) >= ABANDONED_AFTER => {
                tracing::warn!("no replica has a webhook any more, so the events that waited for it are not sent");
                self.sender.store.forget_webhook(&position).await
            }
            _ => Ok(()),
        }
    }

    fn unchanged_for(&mut self, position: &WebhookPosition) -> Duration {
        self.seen.take_if(|(version, _)| *version != position.version);
        self.seen.get_or_insert((position.version, Instant::now())).1.elapsed()
    }
}
