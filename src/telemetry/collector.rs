//! Sends batches of spans to a collector over HTTP.

use std::{fs, io::Write, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use flate2::{Compression, write::GzEncoder};
use reqwest::{
    Identity,
    header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderMap, HeaderValue, RETRY_AFTER},
};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use tokio_util::sync::CancellationToken;
use url::Url;

use super::{
    batch::BatchDestination,
    finished_span::FinishedSpan,
    otlp::{Encoding, Resource},
};
use crate::{client, task::exponential_backoff};

/// The pause before the first retry. It doubles each time, with jitter.
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(500);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(30);
const MAX_RETRY_AFTER: Duration = Duration::from_mins(5);

pub struct CollectorSettings {
    pub url: Url,
    pub headers: HeaderMap,
    pub encoding: Encoding,
    pub uses_gzip: bool,
    /// How long one batch may take, with its retries.
    pub timeout: Duration,
    pub ca_file: Option<PathBuf>,
    /// The PEM files of the client's certificate and of its key, for mutual TLS.
    pub identity_files: Option<[PathBuf; 2]>,
    pub resource: Resource,
}

pub struct Collector {
    settings: CollectorSettings,
    client: reqwest::Client,
    /// Whether the last batch was dropped. Only the first failure of an outage is logged.
    is_failing: bool,
    /// The end of the pause that the collector has asked for, which holds for the next batch too.
    not_before: Instant,
}

enum SendError {
    /// OTLP allows a retry, which must wait at least as long as the collector asked.
    Temporary {
        cause: anyhow::Error,
        retry_after: Duration,
    },
    Permanent(anyhow::Error),
}

impl Collector {
    pub fn new(mut settings: CollectorSettings) -> Result<Self> {
        settings.headers.insert(CONTENT_TYPE, HeaderValue::from_static(settings.encoding.content_type()));
        if settings.uses_gzip {
            settings.headers.insert(CONTENT_ENCODING, HeaderValue::from_static("gzip"));
        }
        let mut builder = client::builder_for(&settings.url).default_headers(settings.headers.clone());
        if let Some(file) = &settings.ca_file {
            builder = client::trust_only(builder, file).context("cannot use the collector's certificate authority")?;
        }
        if let Some(files) = &settings.identity_files {
            builder = builder.identity(read_identity(files).context("cannot use the client certificate and key")?);
        }
        let client = builder.build().context("cannot set up TLS for the collector")?;
        // The rest of the URL may hold a credential.
        let collector = settings.url.origin().ascii_serialization();
        tracing::info!(collector, content_type = settings.encoding.content_type(), "exporting spans");
        Ok(Self { settings, client, is_failing: false, not_before: Instant::now() })
    }

    async fn export(&mut self, spans: &[FinishedSpan], stopping: &CancellationToken) -> Result<()> {
        stopping.run_until_cancelled(sleep_until(self.not_before)).await;
        let mut body = self.settings.encoding.encode(&self.settings.resource, spans);
        if self.settings.uses_gzip {
            let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
            gzip.write_all(&body)?;
            body = gzip.finish()?;
        }
        let (body, limit) = (Bytes::from(body), self.settings.timeout);
        let (deadline, mut retries) = (Instant::now() + limit, 0);
        loop {
            let sent = timeout_at(deadline, self.post(body.clone())).await;
            let (cause, retry_after) = match sent.map_err(|_| anyhow!("no answer within {limit:?}"))? {
                Ok(()) => return Ok(()),
                Err(SendError::Permanent(cause)) => return Err(cause),
                Err(SendError::Temporary { cause, retry_after }) => (cause, retry_after),
            };
            self.not_before = Instant::now() + retry_after.min(MAX_RETRY_AFTER);
            let delay = exponential_backoff(FIRST_RETRY_DELAY, retries).min(MAX_RETRY_DELAY);
            let pause = retry_after.max(delay.mul_f64(0.5 + fastrand::f64()));
            if stopping.is_cancelled() || pause >= deadline.saturating_duration_since(Instant::now()) {
                return Err(cause);
            }
            // A gateway that begins to stop during the pause makes its last attempt at once.
            stopping.run_until_cancelled(sleep(pause)).await;
            retries += 1;
        }
    }

    async fn post(&self, body: Bytes) -> Result<(), SendError> {
        let sent = self.client.post(self.settings.url.clone()).body(body).send().await;
        let mut response = sent
            .map_err(|error| SendError::Temporary { cause: error.without_url().into(), retry_after: Duration::ZERO })?;
        let status = response.status();
        let cause = || anyhow!("the collector answered {status}");
        match status.as_u16() {
            200..300 => match response.chunk().await {
                Ok(Some(answer)) if self.settings.encoding.reports_rejected_spans(&answer) => {
                    Err(SendError::Permanent(anyhow!("the collector took the request, but rejected some of its spans")))
                }
                _ => Ok(()),
            },
            429 | 502..=504 => {
                let seconds = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
                Err(SendError::Temporary { cause: cause(), retry_after: Duration::from_secs(seconds.unwrap_or(0)) })
            }
            _ => Err(SendError::Permanent(cause())),
        }
    }
}

impl BatchDestination<FinishedSpan> for Collector {
    async fn send(&mut self, batch: Vec<FinishedSpan>, stopping: &CancellationToken) {
        let outcome = self.export(&batch, stopping).await;
        match (&outcome, self.is_failing) {
            (Err(error), false) => {
                tracing::warn!(error = format!("{error:#}"), "cannot send spans; dropping them meanwhile");
            }
            (Ok(()), true) => tracing::info!("can send spans again"),
            _ => {}
        }
        self.is_failing = outcome.is_err();
    }
}

fn read_identity(files: &[PathBuf; 2]) -> Result<Identity> {
    let read = |file: &PathBuf| fs::read(file).with_context(|| format!("cannot read {}", file.display()));
    Ok(Identity::from_pem(&[read(&files[0])?, read(&files[1])?].join(&b'\n'))?)
}
