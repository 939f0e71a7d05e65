//! Posts events of the feed to `approvals.webhook_url`, signed.
//!
//! This file has the receiver and one request to it. `delivery.rs` decides which replica sends, `turn.rs` is what that
//! one does, and `payload.rs` makes the bodies.

mod delivery;
mod payload;
mod turn;

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
pub use delivery::Delivery;
use hmac::{Hmac, KeyInit, Mac};
use reqwest::header::CONTENT_TYPE;
use sha2::Sha256;
use tokio::time::Instant;
use url::Url;

use crate::{
    client, config,
    store::{
        self, RecordFilter, Store,
        event_types::{self, BUDGET_WARNING, WEBHOOK_REFUSED},
        feed::{EventFilter, FeedCursor, FeedEvent, FeedPage},
    },
};

const TIMEOUT: Duration = Duration::from_secs(10);
const EVENTS_PER_PAGE: usize = 100;
/// `approvals.webhook_events` adds to these, so that asking for more cannot cut approvers off.
const ALWAYS_SENT: [&str; 3] = ["approval.pending", "approval.approved", "approval.denied"];

pub struct Webhook {
    url: Url,
    secret: String,
    client: reqwest::Client,
    /// The types of which it gets every event. Of budgets' warnings, it otherwise gets those with `notify: true`.
    types: Vec<&'static str>,
    configured_at: Instant,
}

/// What came of one request. A text says what was wrong. It leaves out the URL, because a chat tool's webhook URL is
/// itself a credential.
enum ReceiverAnswer {
    Accepted,
    /// The receiver is away, busy or has another secret, so no other event would fare better.
    Unavailable(String),
    /// A proxy has answered 502, as it does both for a receiver that is away and for one that this event has crashed.
    Unclear(String),
    /// Any other failure, for which this one event may be to blame.
    Refused(String),
}

impl Webhook {
    /// Returns `None` when no webhook is configured.
    pub fn new(settings: &config::Approvals, client: reqwest::Client) -> Result<Option<Arc<Self>>> {
        let patterns = settings.webhook_events.patterns().iter().map(String::as_str).chain(ALWAYS_SENT);
        let mut types =
            event_types::matching(patterns).map_err(|error| anyhow!("`approvals.webhook_events`: {error}"))?;
        // A receiver that refused this event too would cause the next one, without end.
        types.retain(|kind| *kind != WEBHOOK_REFUSED);
        let Some(url) = &settings.webhook_url else { return Ok(None) };
        let url = Url::parse(url.expose()).ok().filter(client::is_web_url);
        let url = url.context("`approvals.webhook_url` must be an http or https URL")?;
        let secret = settings.webhook_secret.as_ref().map(|secret| secret.expose().trim()).filter(|s| !s.is_empty());
        let secret =
            secret.context("`approvals.webhook_url` needs `approvals.webhook_secret`, which signs each event")?;
        Ok(Some(Arc::new(Self { url, secret: secret.into(), client, types, configured_at: Instant::now() })))
    }

    fn has_same_settings(&self, other: &Self) -> bool {
        (&self.url, &self.secret, &self.types) == (&other.url, &other.secret, &other.types)
    }

    fn wants(&self, event: &FeedEvent) -> bool {
        self.types.contains(&&*event.kind) || event.kind == BUDGET_WARNING && event.details["notify"] == true
    }

    /// The next of the events that this webhook gets, or `None` if the cursor is not one of the store's feed.
    async fn events_after(&self, store: &Store, cursor: &FeedCursor) -> store::Result<Option<FeedPage>> {
        let types = [&self.types[..], &[BUDGET_WARNING]].concat();
        let filter = EventFilter { types: Some(&types), calls: Some(RecordFilter::default()), reader: None };
        let mut page = store.follow_feed(&filter, cursor, EVENTS_PER_PAGE).await?;
        page.iter_mut().for_each(|page| page.events.retain(|event| self.wants(event)));
        Ok(page)
    }

    async fn post(&self, body: Bytes) -> ReceiverAnswer {
        let timestamp = chrono::Utc::now().timestamp();
        let signer = Hmac::<Sha256>::new_from_slice(self.secret.as_bytes()).expect("HMAC takes a key of any length");
        let signature = signer.chain_update(format!("{timestamp}.")).chain_update(&body).finalize();
        let signature = format!("t={timestamp},v1={}", hex::encode(signature.into_bytes()));
        let request = self.client.post(self.url.clone()).timeout(TIMEOUT).header(CONTENT_TYPE, "application/json");
        let status = match request.header("skillgate-signature", signature).body(body).send().await {
            Ok(response) => response.status(),
            Err(error) if error.is_connect() => return ReceiverAnswer::Unavailable(client::root_cause(error)),
            Err(error) => return ReceiverAnswer::Refused(client::root_cause(error)),
        };
        match status.as_u16() {
            200..300 => ReceiverAnswer::Accepted,
            401 | 429 | 503 => ReceiverAnswer::Unavailable(format!("the receiver answered {status}")),
            502 => ReceiverAnswer::Unclear(format!("the receiver answered {status}")),
            _ => ReceiverAnswer::Refused(format!("the receiver answered {status}")),
        }
    }
}
