//! The settings for the models that skills may ask.

use std::{
    num::{NonZeroU16, NonZeroU32},
    path::PathBuf,
    time::Duration,
};

use serde::Deserialize;

use super::values::{Globs, SecretString, duration, minutes, text};

/// An entry of `models`.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Model {
    /// What skills call it.
    #[serde(deserialize_with = "text")]
    pub name: String,
    pub provider: ModelProvider,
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

fn default_concurrency() -> NonZeroU16 {
    NonZeroU16::new(16).expect("it is not zero")
}

fn yes() -> bool {
    true
}
