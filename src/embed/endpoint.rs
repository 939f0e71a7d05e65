//! The client of an OpenAI-compatible `/embeddings` endpoint.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::json;

use super::Vector;
use crate::{client, config::Routing};

const TIMEOUT: Duration = Duration::from_mins(2);

pub struct EmbeddingEndpoint {
    client: reqwest::Client,
    url: url::Url,
    api_key: Option<String>,
    model: String,
    pub batch_size: usize,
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
            batch_size: settings.batch.get(),
        })
    }

    /// Returns one vector for each text, in order.
    pub async fn embed(&self, texts: &[String]) -> Result<Vec<Vector>> {
        let request = self.client.post(self.url.clone()).json(&json!({"model": self.model, "input": texts}));
        let request = self.api_key.iter().fold(request, |request, key| request.bearer_auth(key));
        // Errors leave out the URL and the response's body, because either may hold an API key.
        let response = request.send().await.map_err(reqwest::Error::without_url)?;
        ensure!(response.status().is_success(), "the endpoint answered {}", response.status());
        let reply = response.json().await.map_err(reqwest::Error::without_url);
        let EmbeddingsReply { mut data } = reply.context("the endpoint's answer is not a list of embeddings")?;
        ensure!(data.len() == texts.len(), "the endpoint gave {} vectors for {} texts", data.len(), texts.len());
        let is_usable = |item: &EmbeddingItem| {
            item.embedding.len() == data[0].embedding.len().max(1) && item.embedding.iter().all(|it| it.is_finite())
        };
        ensure!(data.iter().all(is_usable), "the endpoint's vectors are empty, infinite or of different lengths");
        data.sort_by_key(|item| item.index);
        Ok(data.into_iter().map(|item| Vector::new(item.embedding, Vec::new())).collect())
    }
}
