//! The settings for credentials: the secrets that skills get, and the issuers whose tokens callers send.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use serde::Deserialize;

use super::values::{Globs, duration, minutes, text};

/// An entry of `secrets`: a secret that the matching skills get if their manifests also name it.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SecretGrant {
    pub name: String,
    pub env: Option<String>,
    pub file: Option<PathBuf>,
    pub skills: Globs,
    #[serde(default = "Globs::all")]
    pub projects: Globs,
}

/// An entry of `oidc`: an issuer whose bearer tokens are accepted.
#[derive(Debug, Clone, Deserialize)]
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
    #[serde(default)]
    pub scopes: Vec<String>,
    #[serde(default = "minutes::<10>", deserialize_with = "duration")]
    pub refresh: Duration,
}
