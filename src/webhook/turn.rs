//! One replica's turn at delivering: it sends a page of events in order, and stores the position after each.
//!
//! An event is tried for as long as the receiver accepts nothing, so an outage or a wrong secret loses none. It is given
//! up only on proof that the fault is its own: the receiver accepts a later event, and still refuses this one.

use std::{pin::pin, sync::Arc, time::Duration};

use serde_json::json;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::{Cause, Undelivered, Webhook, payload::payload};
use crate::store::{
    self, Store,
    event_types::WEBHOOK_REFUSED,
    events::NewEvent,
    feed::{FeedCursor, FeedEvent, FeedPage, WebhookPosition},
};

/// How long other replicas wait for the next write of the position, before one of them takes over.
pub const LEASE: Duration = Duration::from_secs(6);
const RENEW_EVERY: Duration = Duration::from_secs(2);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(30);
/// How soon a pause ends when the settings change.
const SETTINGS_POLL: Duration = Duration::from_millis(200);

/// What a replica needs to deliver.
pub struct Sender {
    pub store: Store,
    /// It tells this process from every other.
    pub name: String,
    pub current: Box<dyn Fn() -> Option<Arc<Webhook>> + Send + Sync>,
    pub stopping: CancellationToken,
}

pub struct Turn<'a> {
    sender: &'a Sender,
    webhook: Arc<Webhook>,
    position: WebhookPosition,
    renew_at: Instant,
}

/// The turn cannot go on: another replica has it, the database has failed, the settings have changed, or the gateway
/// is stopping.
struct Interrupted;

impl From<store::Error> for Interrupted {
    fn from(_: store::Error) -> Self {
        Self
    }
}

/// How often an event fails in this way before later ones are tried in its place.
fn attempts_before_trying_others(cause: Cause) -> u32 {
    match cause {
        Cause::Rejected => 3,
        Cause::Unclear => 6,
        Cause::Unavailable => u32::MAX,
    }
}

impl<'a> Turn<'a> {
    pub fn new(sender: &'a Sender, webhook: Arc<Webhook>, position: WebhookPosition) -> Self {
        Self { sender, webhook, position, renew_at: Instant::now() }
    }

    /// Returns whether it has got to the end of the page.
    pub async fn deliver(mut self, page: &FeedPage) -> bool {
        self.position.sender = Some(self.sender.name.clone());
        if self.save().await.is_err() {
            return false;
        }
        let is_done = self.deliver_each(page).await.is_ok();
        self.position.sender = None;
        self.save().await.is_ok() && is_done
    }

    async fn deliver_each(&mut self, page: &FeedPage) -> Result<(), Interrupted> {
        for event in &page.events {
            let after = page.cursor_after(event.place());
            match self.position.sent_ahead.iter().position(|id| *id == event.id) {
                Some(at) => _ = self.position.sent_ahead.remove(at),
                None => self.deliver_or_give_up(event, &after).await?,
            }
            (self.position.cursor, self.position.problem) = (after, None);
            self.save().await?;
        }
        self.position.cursor = page.cursor.clone();
        Ok(())
    }

    async fn deliver_or_give_up(&mut self, event: &FeedEvent, after: &FeedCursor) -> Result<(), Interrupted> {
        let (mut attempts, mut pause) = (0, FIRST_PAUSE);
        let (mut others_from, mut has_just_accepted_another) = (after.clone(), false);
        loop {
            let Err(Undelivered { cause, message }) = self.send(event).await? else { return Ok(()) };
            attempts += 1;
            let is_refused = match cause {
                // A run of rejected events needs only the one proof.
                Cause::Rejected => !self.position.sent_ahead.is_empty(),
                Cause::Unclear => has_just_accepted_another,
                Cause::Unavailable => false,
            };
            if is_refused {
                return self.give_up(event, &message).await;
            }
            tracing::warn!(event = event.id, attempts, error = message, "cannot deliver a webhook event yet");
            self.position.problem = Some(message);
            self.save().await?;
            has_just_accepted_another = attempts >= attempts_before_trying_others(cause)
                && self.try_later_events(&mut others_from, after).await?;
            if !has_just_accepted_another {
                self.pause(pause).await?;
                pause = MAX_PAUSE.min(pause * 2);
            }
        }
    }

    /// Sends the events after `from` until one is accepted, and returns whether one was. It moves `from` on, and back to
    /// `first` at the end of the feed, so that no run of refused events can hide those behind it.
    async fn try_later_events(&mut self, from: &mut FeedCursor, first: &FeedCursor) -> Result<bool, Interrupted> {
        let mut page = self.events_after(from).await?;
        // The cursor of an event leads only to the end of the writes that had been committed when it was read.
        if from.has_more() && !page.cursor.has_more() && page.events.is_empty() {
            page = self.events_after(&page.cursor).await?;
        }
        for event in &page.events {
            *from = page.cursor_after(event.place());
            if self.position.sent_ahead.contains(&event.id) {
                continue;
            }
            match self.send(event).await? {
                Ok(()) => {
                    self.position.sent_ahead.push(event.id.clone());
                    return self.save().await.map(|()| true);
                }
                Err(Undelivered { cause: Cause::Rejected, .. }) => {}
                Err(_) => return Ok(false),
            }
        }
        *from = if page.cursor.has_more() || !page.events.is_empty() { page.cursor } else { first.clone() };
        Ok(false)
    }

    async fn events_after(&self, cursor: &FeedCursor) -> Result<FeedPage, Interrupted> {
        self.webhook.events_after(&self.sender.store, cursor).await?.ok_or(Interrupted)
    }

    async fn give_up(&self, event: &FeedEvent, error: &str) -> Result<(), Interrupted> {
        tracing::error!(event = event.id, error, "gave up on a webhook event, since the receiver accepts others");
        let details = json!({"event_id": event.id, "event_type": event.kind, "error": error});
        Ok(self.sender.store.record_event(&NewEvent { kind: WEBHOOK_REFUSED, details, ..NewEvent::default() }).await?)
    }

    async fn send(&mut self, event: &FeedEvent) -> Result<Result<(), Undelivered>, Interrupted> {
        self.check()?;
        let body = payload(&self.sender.store, event).await?.into_bytes();
        let webhook = self.webhook.clone();
        self.renewing_during(webhook.post(body)).await
    }

    async fn pause(&mut self, length: Duration) -> Result<(), Interrupted> {
        let until = Instant::now() + length;
        while Instant::now() < until {
            self.renewing_during(sleep(SETTINGS_POLL)).await?;
            self.check()?;
        }
        Ok(())
    }

    fn check(&self) -> Result<(), Interrupted> {
        let is_current = (self.sender.current)().is_some_and(|current| current.has_same_settings(&self.webhook));
        if is_current && !self.sender.stopping.is_cancelled() { Ok(()) } else { Err(Interrupted) }
    }

    /// The work stands still during a renewal, and is dropped if that fails, so it never goes on in another's turn.
    async fn renewing_during<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Interrupted> {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                biased;
                () = sleep_until(self.renew_at) => self.save().await?,
                output = &mut work => return Ok(output),
            }
        }
    }

    async fn save(&mut self) -> Result<(), Interrupted> {
        let is_saved = self.sender.store.save_webhook_position(&mut self.position).await?;
        self.renew_at = Instant::now() + RENEW_EVERY;
        if is_saved { Ok(()) } else { Err(Interrupted) }
    }
}
