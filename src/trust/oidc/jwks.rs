//! Finds and fetches an issuer's JSON Web Key Set (JWKS), which holds its public signing keys.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use jsonwebtoken::{AlgorithmFamily, DecodingKey, jwk::Jwk};
use serde_json::Value;
use url::Url;

use super::{
    documents::{Document, DocumentClient, resolve_link},
    token::{Algorithm, Token},
};
use crate::{client, config, trust::refreshed::Fetcher};

#[derive(Default)]
pub struct SigningKeys(Vec<SigningKey>);

struct SigningKey {
    id: Option<String>,
    /// The only algorithm that the key may be used with, if the issuer names one.
    algorithm: Option<Algorithm>,
    key: DecodingKey,
}

impl SigningKeys {
    /// Skips keys that are for encryption, symmetric, or of an unknown type or algorithm, so that one such key does
    /// not make the whole set unusable.
    fn parse(document: &Value) -> Result<Self> {
        let keys = document["keys"].as_array().context("the key set has no `keys` list")?;
        let usable =
            keys.iter().filter(|jwk| jwk.get("use").is_none_or(|purpose| purpose == "sig")).filter_map(|jwk| {
                let parsed: Jwk = serde_json::from_value(jwk.clone()).ok()?;
                let key = DecodingKey::from_jwk(&parsed).ok().filter(|key| key.family() != AlgorithmFamily::Hmac)?;
                let algorithm = match jwk["alg"].as_str() {
                    Some(name) => Some(Algorithm::parse(name)?),
                    None => None,
                };
                Some(SigningKey { id: parsed.common.key_id, algorithm, key })
            });
        Ok(Self(usable.collect()))
    }

    /// The keys that may have signed this token.
    pub fn candidates_for<'a>(&'a self, token: &'a Token) -> impl Iterator<Item = &'a DecodingKey> {
        let fits = move |key: &&SigningKey| {
            key.key.family() == token.algorithm.family()
                && key.algorithm.is_none_or(|algorithm| algorithm == token.algorithm)
                && (token.key_id.is_none() || key.id.is_none() || key.id == token.key_id)
        };
        self.0.iter().filter(fits).map(|key| &key.key)
    }
}

pub struct JwksFetcher {
    issuer: String,
    /// The configured URL of the key set. Without one, each fetch starts with OpenID Connect discovery.
    jwks_url: Option<Url>,
    documents: DocumentClient,
}

impl JwksFetcher {
    pub fn new(settings: &config::Issuer, client: reqwest::Client) -> Result<Self> {
        // A caller's name is the issuer, `#` and the subject. A `#` in an issuer could give two callers the same name.
        ensure!(!settings.issuer.contains('#'), "`issuer` cannot contain `#`");
        let jwks_url = settings.jwks_url.as_deref().map(web_url).transpose().context("`jwks_url`")?;
        let first_url = jwks_url.clone().map_or_else(|| web_url(&settings.issuer).context("`issuer`"), Ok)?;
        let documents = DocumentClient::new(settings, &first_url, client)?;
        Ok(Self { issuer: settings.issuer.clone(), jwks_url, documents })
    }

    /// Reads the URL of the key set from the issuer's discovery document, and says whether the token may go there.
    async fn discover(&self) -> Result<(Url, bool)> {
        let url = web_url(&format!("{}/.well-known/openid-configuration", self.issuer.trim_end_matches('/')))?;
        let Document { url, json, may_send_token } = self.documents.get(url, true).await?;
        let named = &json["issuer"];
        ensure!(*named == self.issuer, "{url} names the issuer {named}; the `issuer` setting must be exactly that");
        let link = json["jwks_uri"].as_str().with_context(|| format!("{url} has no `jwks_uri`"))?;
        Ok((resolve_link(&url, link)?, may_send_token))
    }
}

impl Fetcher for JwksFetcher {
    type Value = SigningKeys;

    fn name(&self) -> String {
        format!("the signing keys of {}", self.issuer)
    }

    async fn fetch(&self, _: Arc<SigningKeys>) -> Result<Arc<SigningKeys>> {
        let (url, may_send_token) = match &self.jwks_url {
            Some(url) => (url.clone(), true),
            None => self.discover().await?,
        };
        SigningKeys::parse(&self.documents.get(url, may_send_token).await?.json).map(Arc::new)
    }
}

fn web_url(text: &str) -> Result<Url> {
    let url = Url::parse(text).ok().filter(client::is_web_url);
    url.with_context(|| format!("{text:?} is not an http or https URL"))
}
