//! Turns texts into vectors, with a model in this process or behind an endpoint.

pub mod cache;
mod endpoint;
#[cfg(feature = "embeddings")]
mod local;

use anyhow::Result;
use endpoint::Endpoint;

use crate::config::Routing;

/// What a text means. Each part has length 1, so a dot product is a cosine.
#[derive(Debug, Clone, Default)]
pub struct Vector {
    pub sentence: Vec<f32>,
    /// The sum of its words' own vectors, the rare ones counting most. A sentence vector blurs names and terms of
    /// trade, which this keeps. Empty from an endpoint.
    pub words: Vec<f32>,
}

impl Vector {
    pub fn new(mut sentence: Vec<f32>, mut words: Vec<f32>) -> Self {
        for part in [&mut sentence, &mut words] {
            let length = dot(part, part).sqrt().max(f32::MIN_POSITIVE);
            part.iter_mut().for_each(|number| *number /= length);
        }
        Self { sentence, words }
    }

    /// The direction of a weighted sum.
    pub fn centroid<'a>(members: impl IntoIterator<Item = (&'a Self, f32)>) -> Self {
        let mut sum = Self::default();
        for (member, weight) in members {
            for (total, part) in [(&mut sum.sentence, &member.sentence), (&mut sum.words, &member.words)] {
                total.resize(part.len(), 0.0);
                total.iter_mut().zip(part).for_each(|(total, number)| *total += weight * number);
            }
        }
        Self::new(sum.sentence, sum.words)
    }
}

pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    // Separate sums, because the compiler may not reorder one to use vector instructions.
    let ((a, a_rest), (b, b_rest), mut sums) = (a.as_chunks::<16>(), b.as_chunks::<16>(), [0.0; 16]);
    for (a, b) in a.iter().zip(b) {
        (0..16).for_each(|lane| sums[lane] += a[lane] * b[lane]);
    }
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}

pub enum Embedder {
    #[cfg(feature = "embeddings")]
    Local(std::sync::Arc<local::Model>),
    Endpoint(Endpoint),
}

impl Embedder {
    /// Downloads the model if it has to, and tells `progress` how far that is.
    pub async fn open(settings: &Routing, progress: &(dyn Fn(String) + Sync)) -> Result<Self> {
        if let Some(url) = &settings.endpoint {
            progress("asking the endpoint".into());
            return Endpoint::new(url.expose(), settings).map(Self::Endpoint);
        }
        #[cfg(feature = "embeddings")]
        return local::Model::open(settings, progress).await.map(Self::Local);
        #[cfg(not(feature = "embeddings"))]
        anyhow::bail!("this build lacks the `embeddings` feature; set `routing.endpoint`, or `routing.model: none`")
    }

    /// Differs between any two models whose vectors do.
    pub fn identity(&self) -> &str {
        match self {
            #[cfg(feature = "embeddings")]
            Self::Local(model) => &model.identity,
            Self::Endpoint(endpoint) => &endpoint.identity,
        }
    }

    /// How many texts to give `embed` at once.
    pub fn batch(&self) -> usize {
        match self {
            #[cfg(feature = "embeddings")]
            Self::Local(_) => local::BATCH,
            Self::Endpoint(endpoint) => endpoint.batch,
        }
    }

    /// One vector per text, in order.
    pub async fn embed(&self, texts: Vec<String>) -> Result<Vec<Vector>> {
        match self {
            #[cfg(feature = "embeddings")]
            Self::Local(model) => model.embed(texts).await,
            Self::Endpoint(endpoint) => endpoint.embed(&texts).await,
        }
    }
}
