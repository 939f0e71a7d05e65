//! One replica's turn at delivering: it sends a page of events in order, and stores the position after each.
//!
//! While the receiver is unavailable, the same event is tried for as long as that lasts, and the others wait in the feed.
//! Any other failure may be the event's own fault, so that event is set aside for later and holds up none.

use std::{pin::pin, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::{ReceiverAnswer, Webhook, payload::payload};
use crate::store::{
    self, Store,
    feed::{FeedEvent, FeedPage, WebhookPosition, WebhookRetry},
};

/// How long other replicas wait for the next write of the position, before one of them takes over.
pub const LEASE: Duration = Duration::from_secs(6);
const RENEW_EVERY: Duration = Duration::from_secs(2);
/// The pause between attempts doubles while the receiver is unavailable.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(30);
/// How soon a pause ends when the settings change.
const SETTINGS_POLL: Duration = Duration::from_millis(200);
/// The seconds after each refusal of an event until it is tried again. The last of them repeats.
const RETRY_SECONDS: [u64; 5] = [1, 5, 30, 120, 300];
/// It is long enough for a receiver that breaks on a Friday to be mended on Monday.
const GIVE_UP_AFTER: Duration = Duration::from_secs(4 * 24 * 3600);

/// What a replica needs to deliver.
pub struct Sender {
    pub store: Store,
    /// It tells this process from every other.
    pub name: String,
    pub current: Box<dyn Fn() -> Option<Arc<Webhook>> + Send + Sync>,
    pub stopping: CancellationToken,
}

pub struct DeliveryTurn<'a> {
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

impl<'a> DeliveryTurn<'a> {
    pub fn new(sender: &'a Sender, webhook: Arc<Webhook>, position: WebhookPosition) -> Self {
        Self { sender, webhook, position, renew_at: Instant::now() }
    }

    /// Returns whether it has got to the end of the page.
    pub async fn deliver(mut self, retry: Option<WebhookRetry>, page: &FeedPage) -> bool {
        self.position.sender = Some(self.sender.name.clone());
        if self.save().await.is_err() {
            return false;
        }
        let is_done = self.deliver_each(retry, page).await.is_ok();
        self.position.sender = None;
        self.save().await.is_ok() && is_done
    }

    async fn deliver_each(&mut self, retry: Option<WebhookRetry>, page: &FeedPage) -> Result<(), Interrupted> {
        if let Some(retry) = retry {
            self.try_again(&retry).await?;
        }
        for event in &page.events {
            if let Some(problem) = self.send(event).await? {
                self.set_aside(event, 0, &problem).await?;
            }
            self.position.cursor = page.cursor_after(event.place());
            self.save().await?;
        }
        self.position.cursor = page.cursor.clone();
        Ok(())
    }

    async fn try_again(&mut self, WebhookRetry { event, refusals, age }: &WebhookRetry) -> Result<(), Interrupted> {
        let refusal = if self.webhook.wants(event) { self.send(event).await? } else { None };
        match refusal {
            None => self.sender.store.end_webhook_retry(&event.id).await?,
            Some(problem) if *age < GIVE_UP_AFTER => self.set_aside(event, *refusals, &problem).await?,
            Some(problem) => {
                tracing::error!(event = event.id, error = problem, "gave up on a webhook event");
                self.sender.store.give_up_webhook_event(event, &problem).await?;
            }
        }
        Ok(())
    }

    async fn set_aside(&self, event: &FeedEvent, earlier_refusals: usize, problem: &str) -> store::Result<()> {
        let seconds = RETRY_SECONDS[earlier_refusals.min(RETRY_SECONDS.len() - 1)];
        tracing::warn!(event = event.id, error = problem, retry_in_seconds = seconds, "a webhook event was refused");
        self.sender.store.retry_webhook_event(event, problem, Duration::from_secs(seconds)).await
    }

    /// Sends the event until the receiver is available. If it then refuses the event, this returns how.
    async fn send(&mut self, event: &FeedEvent) -> Result<Option<String>, Interrupted> {
        let (webhook, mut pause) = (self.webhook.clone(), FIRST_PAUSE);
        let refusal = loop {
            self.check()?;
            let body = payload(&self.sender.store, event).await?.into_bytes();
            let problem = match self.renewing_during(webhook.post(body)).await? {
                ReceiverAnswer::Accepted => break None,
                // The first two pauses let a receiver restart behind its proxy without upsetting the order.
                ReceiverAnswer::Unclear(problem) if pause <= FIRST_PAUSE * 2 => problem,
                ReceiverAnswer::Unclear(problem) | ReceiverAnswer::Refused(problem) => break Some(problem),
                ReceiverAnswer::Unavailable(problem) => problem,
            };
            tracing::warn!(event = event.id, error = problem, "the webhook's receiver is unavailable");
            self.position.problem = Some(problem);
            self.save().await?;
            self.pause(pause).await?;
            pause = MAX_PAUSE.min(pause * 2);
        };
        self.position.problem = None;
        Ok(refusal)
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
