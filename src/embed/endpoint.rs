//! The client of an OpenAI-compatible `/embeddings` endpoint.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use reqwest::{Response, StatusCode};
use serde::Deserialize;
use serde_json::json;

use super::Vector;
use crate::{client, config::Routing};

const TIMEOUT: Duration = Duration::from_mins(2);
/// The statuses with which servers refuse too many texts, or a text that is too long. They agree on no status and no
/// wording, so only a smaller request can show whether the size was the cause.
const MAYBE_TOO_LARGE: [StatusCode; 3] =
    [StatusCode::BAD_REQUEST, StatusCode::PAYLOAD_TOO_LARGE, StatusCode::UNPROCESSABLE_ENTITY];
/// A refused text of at most this many characters is not cut, since its length is unlikely to be the cause.
const SHORT_TEXT_CHARS: usize = 128;

pub struct EmbeddingEndpoint {
    client: reqwest::Client,
    url: url::Url,
    api_key: Option<String>,
    model: String,
    /// It starts as `routing.batch`, and falls when the server turns out to take fewer texts.
    batch_size: AtomicUsize,
    pub identity: String,
}

#[derive(Deserialize)]
struct EmbeddingsReply {
    data: Vec<EmbeddingItem>,
}

#[derive(Deserialize)]
struct EmbeddingItem {
    #[serde(default)]
    index: usize,
    embedding: Vec<f32>,
}

impl EmbeddingEndpoint {
    pub fn new(base: &str, settings: &Routing) -> Result<Self> {
        let url = client::endpoint_url(base, "embeddings").context("`routing.endpoint` is not a URL")?;
        Ok(Self {
            client: client::builder_for(&url).timeout(TIMEOUT).build()?,
            identity: format!("{url} {}", settings.model),
            url,
            api_key: settings.api_key.as_ref().map(|key| key.expose().trim().into()),
            model: settings.model.clone(),
            batch_size: settings.batch.get().into(),
        })
    }

    pub fn batch_size(&self) -> usize {
        self.batch_size.load(Ordering::Relaxed)
    }

    /// Returns one vector for each text, in order. A request that may be too large for the server is halved: first the
    /// number of its texts, and then the length of a single text.
    pub async fn embed(&self, mut texts: Vec<String>) -> Result<Vec<Vector>> {
        let (mut vectors, mut size, mut has_cut_a_text) = (Vec::new(), self.batch_size(), false);
        while vectors.len() < texts.len() {
            let end = texts.len().min(vectors.len().saturating_add(size));
            let batch = &mut texts[vectors.len()..end];
            let response = self.post(batch).await?;
            let status = response.status();
            if status.is_success() {
                vectors.extend(read_vectors(response, batch.len()).await?);
                continue;
            }
            match (may_be_too_large(response).await, batch) {
                (true, batch @ [_, _, ..]) => size = batch.len().div_ceil(2),
                (true, [text]) if text.chars().count() > SHORT_TEXT_CHARS => {
                    let chars = text.chars().count() / 2;
                    tracing::warn!(%status, chars, "the embedding endpoint refuses a text, so it gets only the start of it");
                    (*text, has_cut_a_text) = (text.chars().take(chars).collect(), true);
                }
                _ => bail!("the endpoint answered {status}"),
            }
        }
        // A batch that was refused for one long text says nothing about how many texts the server takes.
        if !has_cut_a_text && size < self.batch_size.fetch_min(size, Ordering::Relaxed) {
            tracing::info!(batch = size, "the embedding endpoint refuses large batches, so it gets smaller ones");
        }
        Ok(vectors)
    }

    async fn post(&self, texts: &[String]) -> Result<Response> {
        let request = self.client.post(self.url.clone()).json(&json!({"model": self.model, "input": texts}));
        let request = self.api_key.iter().fold(request, |request, key| request.bearer_auth(key));
        // Errors leave out the URL and the response's body, because either may hold an API key.
        Ok(request.send().await.map_err(reqwest::Error::without_url)?)
    }
}

/// llama.cpp refuses a text that is too long with 500, which only its message tells from a fault of the server.
async fn may_be_too_large(mut refusal: Response) -> bool {
    if refusal.status() != StatusCode::INTERNAL_SERVER_ERROR {
        return MAYBE_TOO_LARGE.contains(&refusal.status());
    }
    refusal.chunk().await.ok().flatten().is_some_and(|start| memchr::memmem::find(&start, b"too large").is_some())
}

/// Reads the answer to a request with `count` texts.
async fn read_vectors(response: Response, count: usize) -> Result<Vec<Vector>> {
    let reply = response.json().await.map_err(reqwest::Error::without_url);
    let EmbeddingsReply { mut data } = reply.context("the endpoint's answer is not a list of embeddings")?;
    ensure!(data.len() == count, "the endpoint gave {} vectors for {count} texts", data.len());
    let is_usable = |item: &EmbeddingItem| {
        item.embedding.len() == data[0].embedding.len().max(1) && item.embedding.iter().all(|it| it.is_finite())
    };
    ensure!(data.iter().all(is_usable), "the endpoint's vectors are empty, infinite or of different lengths");
    data.sort_by_key(|item| item.index);
    Ok(data.into_iter().map(|item| Vector::new(item.embedding, Vec::new())).collect())
}
