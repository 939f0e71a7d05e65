//! Finds and fetches an issuer's JSON Web Key Set (JWKS), which holds its public signing keys.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use jsonwebtoken::{AlgorithmFamily, DecodingKey, Header, jwk::Jwk};
use serde_json::Value;
use url::Url;

use crate::{
    config,
    trust::{loopback::is_loopback, refreshed::Fetcher},
};

pub const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_DOCUMENT_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct SigningKeys(Vec<SigningKey>);

struct SigningKey {
    id: Option<String>,
    /// The only algorithm that the key may be used with, if the issuer names one.
    algorithm: Option<Value>,
    key: DecodingKey,
}

impl SigningKeys {
    /// Skips keys that are for encryption, symmetric or of an unknown type, so that one such key does not make the
    /// whole set unusable.
    fn parse(document: &Value) -> Result<Self> {
        let keys = document["keys"].as_array().context("the key set has no `keys` list")?;
        let usable =
            keys.iter().filter(|jwk| jwk.get("use").is_none_or(|purpose| purpose == "sig")).filter_map(|jwk| {
                let parsed: Jwk = serde_json::from_value(jwk.clone()).ok()?;
                let key = DecodingKey::from_jwk(&parsed).ok().filter(|key| key.family() != AlgorithmFamily::Hmac)?;
                Some(SigningKey { id: parsed.common.key_id, algorithm: jwk.get("alg").cloned(), key })
            });
        Ok(Self(usable.collect()))
    }

    /// The keys that may have signed a token with this header.
    pub fn candidates_for<'a>(&'a self, header: &'a Header) -> impl Iterator<Item = &'a DecodingKey> {
        let algorithm = serde_json::to_value(header.alg).ok();
        let fits = move |key: &&SigningKey| {
            key.key.family() == header.alg.family()
                && (key.algorithm.is_none() || key.algorithm == algorithm)
                && (header.kid.is_none() || key.id.is_none() || key.id == header.kid)
        };
        self.0.iter().filter(fits).map(|key| &key.key)
    }
}

pub struct JwksFetcher {
    issuer: String,
    /// The configured URL of the key set. Without one, each fetch starts with OpenID Connect discovery.
    jwks_url: Option<Url>,
    client: reqwest::Client,
}

impl JwksFetcher {
    pub fn new(settings: &config::Issuer, client: reqwest::Client) -> Result<Self> {
        // A caller's name is the issuer, `#` and the subject. A `#` in an issuer could give two callers the same name.
        ensure!(!settings.issuer.contains('#'), "`issuer` cannot contain `#`");
        let jwks_url = settings.jwks_url.as_deref().map(web_url).transpose().context("`jwks_url`")?;
        let first_url = jwks_url.clone().map_or_else(|| web_url(&settings.issuer).context("`issuer`"), Ok)?;
        if first_url.scheme() == "http" && !is_loopback(first_url.authority()) {
            tracing::warn!(
                issuer = settings.issuer,
                "signing keys are fetched without TLS, so the network can forge them"
            );
        }
        Ok(Self { issuer: settings.issuer.clone(), jwks_url, client })
    }

    /// Reads the URL of the key set from the issuer's discovery document.
    async fn discover(&self) -> Result<Url> {
        let url = web_url(&format!("{}/.well-known/openid-configuration", self.issuer.trim_end_matches('/')))?;
        let document = self.get_json(&url).await?;
        let named = &document["issuer"];
        ensure!(*named == self.issuer, "{url} names the issuer {named}; the `issuer` setting must be exactly that");
        let jwks_url = web_url(document["jwks_uri"].as_str().with_context(|| format!("{url} has no `jwks_uri`"))?)?;
        ensure!(url.scheme() == "http" || jwks_url.scheme() == "https", "{url} has a `jwks_uri` without TLS");
        Ok(jwks_url)
    }

    async fn get_json(&self, url: &Url) -> Result<Value> {
        let mut response = self.client.get(url.clone()).timeout(TIMEOUT).send().await?;
        ensure!(response.status().is_success(), "{url} answered {}", response.status());
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await? {
            body.extend_from_slice(&chunk);
            ensure!(body.len() <= MAX_DOCUMENT_BYTES, "{url} sent more than 1 MiB");
        }
        serde_json::from_slice(&body).with_context(|| format!("{url} did not send JSON"))
    }
}

impl Fetcher for JwksFetcher {
    type Value = SigningKeys;

    fn name(&self) -> String {
        format!("the signing keys of {}", self.issuer)
    }

    async fn fetch(&self, _: Arc<SigningKeys>) -> Result<Arc<SigningKeys>> {
        let url = match &self.jwks_url {
            Some(url) => url.clone(),
            None => self.discover().await?,
        };
        SigningKeys::parse(&self.get_json(&url).await?).map(Arc::new)
    }
}

fn web_url(text: &str) -> Result<Url> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.with_context(|| format!("{text:?} is not an http or https URL"))
}
