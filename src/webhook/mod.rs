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

/// Why a request did not deliver its event.
struct Undelivered {
    cause: Cause,
    /// It leaves out the URL, because a chat tool's webhook URL is itself a credential.
    message: String,
}

#[derive(Clone, Copy, PartialEq)]
enum Cause {
    /// The receiver is away or busy, which says nothing about the event.
    Unavailable,
    /// The receiver has said that the request is wrong.
    Rejected,
    /// Either the receiver or the event may be at fault.
    Unclear,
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

    /// The next of the events that this webhook gets, or `None` if the cursor is not one of the store's feed.
    async fn events_after(&self, store: &Store, cursor: &FeedCursor) -> store::Result<Option<FeedPage>> {
        let types = [&self.types[..], &[BUDGET_WARNING]].concat();
        let filter = EventFilter { types: Some(&types), calls: Some(RecordFilter::default()), reader: None };
        let mut page = store.follow_feed(&filter, cursor, EVENTS_PER_PAGE).await?;
        let is_wanted = |event: &FeedEvent| self.types.contains(&&*event.kind) || event.details["notify"] == true;
        page.iter_mut().for_each(|page| page.events.retain(is_wanted));
        Ok(page)
    }

    async fn post(&self, body: Bytes) -> Result<(), Undelivered> {
        let timestamp = chrono::Utc::now().timestamp();
        let signer = Hmac::<Sha256>::new_from_slice(self.secret.as_bytes()).expect("HMAC takes a key of any length");
        let signature = signer.chain_update(format!("{timestamp}.")).chain_update(&body).finalize();
        let signature = format!("t={timestamp},v1={}", hex::encode(signature.into_bytes()));
        let request = self.client.post(self.url.clone()).timeout(TIMEOUT).header(CONTENT_TYPE, "application/json");
        let response = request.header("skillgate-signature", signature).body(body).send().await.map_err(|error| {
            let cause = if error.is_connect() { Cause::Unavailable } else { Cause::Unclear };
            Undelivered { cause, message: client::root_cause(error) }
        })?;
        let cause = match response.status().as_u16() {
            200..300 => return Ok(()),
            408 | 429 | 503 => Cause::Unavailable,
            400..500 => Cause::Rejected,
            _ => Cause::Unclear,
        };
        Err(Undelivered { cause, message: format!("the receiver answered {}", response.status()) })
    }
}
