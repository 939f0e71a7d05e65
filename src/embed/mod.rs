//! Turns texts into vectors, with a model in this process or behind an endpoint.

pub mod cache;
mod endpoint;
#[cfg(feature = "embeddings")]
pub mod local;
mod progress;
mod vector;

use anyhow::Result;
use endpoint::EmbeddingEndpoint;
pub use progress::{OnProgress, Progress};
pub use vector::{Vector, add_scaled, dot};

use crate::config::Routing;

/// The embedding model that the `routing` settings name.
pub enum Embedder {
    #[cfg(feature = "embeddings")]
    Local(std::sync::Arc<local::LocalModel>),
    Endpoint(EmbeddingEndpoint),
}

impl Embedder {
    /// Downloads and loads a local model if it has to. An endpoint is not contacted until the first text is embedded.
    pub async fn open(settings: &Routing, progress: OnProgress<'_>) -> Result<Self> {
        if let Some(url) = &settings.endpoint {
            progress(Progress::AskingEndpoint);
            return EmbeddingEndpoint::new(url.expose(), settings).map(Self::Endpoint);
        }
        #[cfg(feature = "embeddings")]
        return local::LocalModel::open(settings, progress).await.map(Self::Local);
        #[cfg(not(feature = "embeddings"))]
        anyhow::bail!("this build lacks the `embeddings` feature; set `routing.endpoint`, or `routing.model: none`")
    }

    /// A text that differs between any two models whose vectors differ. It is the same on every replica.
    pub fn identity(&self) -> &str {
        match self {
            #[cfg(feature = "embeddings")]
            Self::Local(model) => &model.identity,
            Self::Endpoint(endpoint) => &endpoint.identity,
        }
    }

    /// How many texts to give `embed` at once.
    pub fn batch_size(&self) -> usize {
        match self {
            #[cfg(feature = "embeddings")]
            Self::Local(_) => local::BATCH_SIZE,
            Self::Endpoint(endpoint) => endpoint.batch_size(),
        }
    }

    /// Returns one vector for each text, in order.
    pub async fn embed(&self, texts: Vec<String>) -> Result<Vec<Vector>> {
        match self {
            #[cfg(feature = "embeddings")]
            Self::Local(model) => model.embed(texts).await,
            Self::Endpoint(endpoint) => endpoint.embed(texts).await,
        }
    }
}
