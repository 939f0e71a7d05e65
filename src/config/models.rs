//! The settings for the models that skills may ask.

use std::{
    num::{NonZeroU16, NonZeroU32},
    path::PathBuf,
    time::Duration,
};

use serde::{Deserialize, Deserializer, de::Error};

use super::values::{Globs, SecretString, duration, minutes, text};

/// An entry of `models`.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Model {
    /// What skills call it.
    #[serde(deserialize_with = "text")]
    pub name: String,
    pub provider: ModelProvider,
    #[serde(default, deserialize_with = "address")]
    pub url: Option<SecretString>,
    /// What its endpoint calls it.
    #[serde(deserialize_with = "text")]
    pub model: String,
    pub api_key_env: Option<String>,
    pub api_key_file: Option<PathBuf>,
    pub skills: Globs,
    #[serde(default = "Globs::all")]
    pub projects: Globs,
    #[serde(default = "minutes::<2>", deserialize_with = "duration")]
    pub timeout: Duration,
    pub max_tokens: Option<NonZeroU32>,
    pub effort: Option<String>,
    #[serde(default = "default_concurrency")]
    pub concurrency: NonZeroU16,
    #[serde(default = "yes")]
    pub structured_output: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ModelProvider {
    Openai,
    OpenaiResponses,
    Anthropic,
}

/// A key with nothing after its colon is an error. It is usually a template that was not filled in, and would send the
/// prompts and the key that are meant for a private server to the provider.
fn address<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<SecretString>, D::Error> {
    let url = Option::deserialize(deserializer)?;
    url.map(Some).ok_or_else(|| Error::custom("it is empty; write an address, or leave it out for the provider's own"))
}

fn default_concurrency() -> NonZeroU16 {
    NonZeroU16::new(16).expect("it is not zero")
}

fn yes() -> bool {
    true
}
