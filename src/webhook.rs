//! Posts a signed event to `approvals.webhook_url` in the background.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use hmac::{Hmac, KeyInit, Mac};
use reqwest::header::CONTENT_TYPE;
use sha2::Sha256;
use tokio::sync::Semaphore;
use url::Url;

use crate::{client, config, json::JsonText};

const MAX_QUEUED: usize = 1024;
const MAX_SENDING: usize = 8;
const TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_DELAYS: [Duration; 3] = [Duration::from_secs(1), Duration::from_secs(5), Duration::from_secs(30)];

pub struct Webhook {
    url: Url,
    signer: Hmac<Sha256>,
    client: reqwest::Client,
    /// An event holds one of these permits until it is delivered or given up, through all of its retries.
    queued: Arc<Semaphore>,
    /// An event holds one of these permits during each request.
    sending: Semaphore,
}

impl Webhook {
    /// Returns `None` when no webhook is configured.
    pub fn new(settings: &config::Approvals, client: reqwest::Client) -> Result<Option<Arc<Self>>> {
        let Some(url) = &settings.webhook_url else { return Ok(None) };
        let url = Url::parse(url.expose()).ok().filter(client::is_web_url);
        let url = url.context("`approvals.webhook_url` must be an http or https URL")?;
        let secret = settings.webhook_secret.as_ref().map(|secret| secret.expose().trim()).filter(|s| !s.is_empty());
        let secret =
            secret.context("`approvals.webhook_url` needs `approvals.webhook_secret`, which signs each event")?;
        let signer = Hmac::new_from_slice(secret.as_bytes()).expect("HMAC takes a key of any length");
        let (queued, sending) = (Arc::new(Semaphore::new(MAX_QUEUED)), Semaphore::new(MAX_SENDING));
        Ok(Some(Arc::new(Self { url, signer, client, queued, sending })))
    }

    /// Returns at once. An event that cannot be delivered is logged and dropped.
    pub fn send(self: &Arc<Self>, id: &str, event: JsonText) {
        let Ok(permit) = self.queued.clone().try_acquire_owned() else {
            tracing::warn!(event = id, "dropped a webhook event, because {MAX_QUEUED} are waiting");
            return;
        };
        let (webhook, id, body) = (self.clone(), id.to_owned(), event.into_bytes());
        tokio::spawn(async move {
            let _permit = permit;
            let mut delays = RETRY_DELAYS.into_iter();
            while let Err(error) = webhook.post(body.clone()).await {
                let Some(delay) = delays.next() else {
                    tracing::warn!(event = id, error = format!("{error:#}"), "gave up on a webhook event");
                    return;
                };
                tokio::time::sleep(delay).await;
            }
        });
    }

    async fn post(&self, body: Bytes) -> Result<()> {
        let _sending = self.sending.acquire().await?;
        let timestamp = chrono::Utc::now().timestamp();
        let signature = self.signer.clone().chain_update(format!("{timestamp}.")).chain_update(&body).finalize();
        let signature = format!("t={timestamp},v1={}", hex::encode(signature.into_bytes()));
        let request = self.client.post(self.url.clone()).timeout(TIMEOUT).header(CONTENT_TYPE, "application/json");
        let sent = request.header("skillgate-signature", signature).body(body).send().await;
        // The error leaves out the URL, because a chat tool's webhook URL is itself a credential.
        let status = sent.map_err(reqwest::Error::without_url)?.status();
        ensure!(status.is_success(), "the receiver answered {status}");
        Ok(())
    }
}
