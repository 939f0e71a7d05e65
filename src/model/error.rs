//! Why a request to a model's endpoint brought no reply.

use std::{sync::LazyLock, time::Duration};

use regex::Regex;
use reqwest::StatusCode;

use crate::{
    provider::Provider,
    text::{clip, pattern},
};

const EXCERPT_CHARS: usize = 300;

/// Servers share no code for a prompt that does not fit the model's context.
static TOO_LONG: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"(?i)context[ _](length|size|window|limit)|(prompt|input|string) (is )?too long|maximum (model|prompt) length",
    )
});

/// No text in it holds the key or the address.
#[derive(Debug, thiserror::Error)]
pub enum ModelError {
    /// Nothing was sent.
    #[error("it cannot be reached: {0}")]
    Unreachable(String),
    #[error("the connection broke before it had answered: {0}")]
    Broken(String),
    /// The endpoint turned the request away. `body` is its whole answer.
    #[error("it answered {status}: {}", clip(body, EXCERPT_CHARS))]
    Status { status: StatusCode, retry_after: Option<Duration>, body: String },
    #[error("its answer is not a message of {provider}: {}", clip(body, EXCERPT_CHARS))]
    Garbled { provider: Provider, body: String },
    #[error("its answer is larger than {0}")]
    TooLarge(bytesize::ByteSize),
}

impl ModelError {
    /// Whether the same request may succeed later.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Unreachable(_) | Self::Broken(_) | Self::Garbled { .. } => true,
            Self::Status { status, .. } => status.is_server_error() || matches!(status.as_u16(), 408 | 429),
            Self::TooLarge(_) => false,
        }
    }

    /// Whether the model may have worked on the request. A proxy answers 504, and Cloudflare 524, while it still does.
    pub fn may_have_cost_tokens(&self) -> bool {
        match self {
            Self::Unreachable(_) => false,
            Self::Status { status, .. } => matches!(status.as_u16(), 504 | 524),
            Self::Broken(_) | Self::Garbled { .. } | Self::TooLarge(_) => true,
        }
    }

    /// Whether the endpoint says that the request does not fit the model's context.
    pub fn is_too_long(&self) -> bool {
        let Self::Status { status, body, .. } = self else { return false };
        *status == StatusCode::PAYLOAD_TOO_LARGE
            || !matches!(status.as_u16(), 401..=403 | 429) && TOO_LONG.is_match(body)
    }

    pub fn retry_after(&self) -> Option<Duration> {
        if let Self::Status { retry_after, .. } = self { *retry_after } else { None }
    }

    /// Whether the endpoint refused the request for good, with these words in any letter case.
    pub(super) fn is_refusal_with(&self, words: &str) -> bool {
        matches!(self, Self::Status { body, .. } if !self.is_transient() && body.to_lowercase().contains(words))
    }
}
