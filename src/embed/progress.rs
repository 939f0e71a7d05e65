//! The steps of preparing an embedding model, as they are shown in the log and in the router's state.

use std::fmt::{self, Display};

use bytesize::ByteSize;

/// A callback that is told of each step.
pub type OnProgress<'a> = &'a (dyn Fn(Progress) + Sync);

#[cfg_attr(not(feature = "embeddings"), allow(dead_code, reason = "only a local model is downloaded and loaded"))]
pub enum Progress {
    Downloading { model: String, received: ByteSize, total: Option<ByteSize> },
    LoadingModel,
    AskingEndpoint,
    EmbeddingSkills { done_texts: usize, total_texts: usize },
}

impl Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Downloading { model, received, total } => {
                let of = total.map(|total| format!(" of {total}")).unwrap_or_default();
                write!(f, "downloading {model}: {received}{of}")
            }
            Self::LoadingModel => f.write_str("loading the model"),
            Self::AskingEndpoint => f.write_str("asking the endpoint"),
            Self::EmbeddingSkills { done_texts, total_texts } => {
                write!(f, "embedding the skills: {done_texts} of {total_texts} texts")
            }
        }
    }
}
