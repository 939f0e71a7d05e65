//! The settings for credentials: the secrets that skills get, and the issuers whose tokens callers send.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use serde::{Deserialize, Deserializer, de::Error};
use serde_json::Value;

use super::values::{Globs, duration, minutes, text};

/// An entry of `secrets`: a secret that the matching skills get if their manifests also name it.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SecretGrant {
    pub name: String,
    pub env: Option<String>,
    pub file: Option<PathBuf>,
    /// The header in which each request brings the end user's own value.
    pub header: Option<String>,
    pub oauth: Option<OAuthClient>,
    pub skills: Globs,
    #[serde(default = "Globs::all")]
    pub projects: Globs,
}

impl SecretGrant {
    /// The gateway's variable that holds the secret or its client's secret, which no skill may inherit.
    pub fn variable(&self) -> Option<&String> {
        self.env.as_ref().or_else(|| self.oauth.as_ref()?.client_secret_env.as_ref())
    }

    /// The file that holds the secret or its client's secret, which no skill may read.
    pub fn confidential_file(&self) -> Option<PathBuf> {
        self.file.clone().or_else(|| self.oauth.as_ref()?.client_secret_file.clone())
    }
}

/// The `oauth` of a secret: the client as which the gateway asks for tokens.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OAuthClient {
    pub token_url: String,
    #[serde(deserialize_with = "text")]
    pub client_id: String,
    pub client_secret_env: Option<String>,
    pub client_secret_file: Option<PathBuf>,
    /// If this is unset, the gateway finds out which way the server takes.
    pub client_auth: Option<ClientAuth>,
    #[serde(default, deserialize_with = "one_or_many")]
    pub scope: Vec<String>,
    pub audience: Option<String>,
    #[serde(default, deserialize_with = "one_or_many")]
    pub resource: Vec<String>,
    pub ca_file: Option<PathBuf>,
}

/// How a client proves itself to a token endpoint, under the names that servers' metadata use.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
pub enum ClientAuth {
    #[serde(rename = "client_secret_basic")]
    Basic,
    #[serde(rename = "client_secret_post")]
    Post,
}

/// An entry of `oidc`: an issuer whose bearer tokens are accepted.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Issuer {
    pub issuer: String,
    #[serde(deserialize_with = "text")]
    pub audience: String,
    pub jwks_url: Option<String>,
    pub ca_file: Option<PathBuf>,
    pub token_file: Option<PathBuf>,
    pub roles_claim: Option<String>,
    pub roles: Option<BTreeMap<String, Vec<String>>>,
    pub project_claim: Option<String>,
    pub allow_claim: Option<String>,
    user_claim: Option<String>,
    #[serde(default)]
    pub scopes: Vec<String>,
    #[serde(default = "minutes::<10>", deserialize_with = "duration")]
    pub refresh: Duration,
}

fn one_or_many<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::Null => Ok(Vec::new()),
        Value::String(text) => Ok(vec![text]),
        list => serde_json::from_value(list).map_err(|_| Error::custom("expected text, or a list of texts")),
    }
}

impl Issuer {
    /// The claim that names the end user who holds a token. An entry with `scopes` is for people who sign in, and none
    /// of them may name another.
    pub fn user_claim(&self) -> Option<&str> {
        self.user_claim.as_deref().or((!self.scopes.is_empty()).then_some("sub"))
    }
}
