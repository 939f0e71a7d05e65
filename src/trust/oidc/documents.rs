//! Downloads an issuer's JSON documents, with its certificate authority and its bearer token if it has them.

use std::{fs, path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use reqwest::{
    Response,
    header::{AUTHORIZATION, HeaderValue, LOCATION},
};
use serde_json::Value;
use url::{Origin, Url};

use crate::{
    client::{self, is_loopback},
    config,
    task::blocking,
};

/// How long one document may take, with all its redirects.
pub const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REDIRECTS: usize = 5;
const MAX_DOCUMENT_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct DocumentClient {
    shared_client: reqwest::Client,
    /// Both files are read for each request, because Kubernetes replaces them while the gateway runs.
    ca_file: Option<PathBuf>,
    token_file: Option<PathBuf>,
    /// The only origin that gets the token. It comes from the settings, and never from a reply.
    token_origin: Origin,
}

pub struct Document {
    /// Where the document was found, after any redirects.
    pub url: Url,
    pub json: Value,
    /// Whether no other origin has had a part in finding it, so that a link in it may be followed with the token.
    pub may_send_token: bool,
}

impl DocumentClient {
    /// `first_url` is the configured URL at which each fetch starts. Fails if one of the files cannot be used.
    pub fn new(settings: &config::Issuer, first_url: &Url, shared_client: reqwest::Client) -> Result<Self> {
        if first_url.scheme() == "http" && !is_loopback(first_url.authority()) {
            ensure!(settings.token_file.is_none(), "the token of `token_file` would be sent without TLS; use https");
            tracing::warn!(
                issuer = settings.issuer,
                "signing keys are fetched without TLS, so the network can forge them"
            );
        }
        let (ca_file, token_file) = (settings.ca_file.clone(), settings.token_file.clone());
        let documents = Self { shared_client, ca_file, token_file, token_origin: first_url.origin() };
        documents.client_for(first_url)?;
        documents.read_token()?;
        Ok(documents)
    }

    pub async fn get(&self, url: Url, may_send_token: bool) -> Result<Document> {
        let late = format!("{url} did not answer within {TIMEOUT:?}");
        tokio::time::timeout(TIMEOUT, self.follow_redirects(url, may_send_token)).await.context(late)?
    }

    async fn follow_redirects(&self, mut url: Url, mut may_send_token: bool) -> Result<Document> {
        for _ in 0..=MAX_REDIRECTS {
            // Another origin must not get the token, nor choose a request that carries it by redirecting back.
            may_send_token &= url.origin() == self.token_origin;
            let response = self.send(&url, may_send_token).await?;
            match (response.status().as_u16(), response.headers().get(LOCATION)) {
                (200..=299, _) => return Ok(Document { json: read_json(&url, response).await?, url, may_send_token }),
                (301..=303 | 307 | 308, Some(location)) => {
                    url = resolve_link(&url, &String::from_utf8_lossy(location.as_bytes()))?;
                }
                (401 | 403, _) => bail!("{url} answered {}; {}", response.status(), self.advice(may_send_token)),
                _ => bail!("{url} answered {}", response.status()),
            }
        }
        bail!("there are more than {MAX_REDIRECTS} redirects, the last of them to {url}")
    }

    /// Sends no narrow `Accept` header, since Kubernetes answers 406 if its keys are asked for as `application/json`.
    async fn send(&self, url: &Url, may_send_token: bool) -> Result<Response> {
        let (documents, url) = (self.clone(), url.clone());
        let request = blocking(move || {
            let token = if may_send_token { documents.read_token()? } else { None };
            let request = documents.client_for(&url)?.get(url);
            anyhow::Ok(token.into_iter().fold(request, |request, token| request.header(AUTHORIZATION, token)))
        });
        Ok(request.await?.send().await?)
    }

    fn client_for(&self, url: &Url) -> Result<reqwest::Client> {
        match &self.ca_file {
            Some(file) => {
                let builder = client::trust_only(client::builder_for(url), file).context("`ca_file`")?;
                builder.build().context("`ca_file`")
            }
            // The shared client may use a proxy, which would see the token of a plain request to loopback.
            None if self.token_file.is_some() && is_loopback(url.authority()) => Ok(client::builder_for(url).build()?),
            None => Ok(self.shared_client.clone()),
        }
    }

    fn read_token(&self) -> Result<Option<HeaderValue>> {
        let Some(file) = &self.token_file else { return Ok(None) };
        let text = fs::read_to_string(file).with_context(|| format!("cannot read `token_file` {}", file.display()))?;
        let token = text.trim_start_matches('\u{feff}').trim();
        let header = HeaderValue::try_from(format!("Bearer {token}")).ok().filter(|_| !token.is_empty());
        let mut header = header.with_context(|| format!("`token_file` {} must hold one token", file.display()))?;
        header.set_sensitive(true);
        Ok(Some(header))
    }

    /// What the operator can do about a request that was refused.
    fn advice(&self, was_token_allowed: bool) -> String {
        match (&self.token_file, was_token_allowed) {
            (None, _) => "if it wants a bearer token, set `token_file`".into(),
            (Some(_), true) => "it did not accept the token of `token_file`".into(),
            (Some(_), false) => format!(
                "the token of `token_file` is sent only to {}, so set `jwks_url` to the URL that should get it",
                self.token_origin.ascii_serialization()
            ),
        }
    }
}

/// Resolves a redirect or a `jwks_uri` that came from the URL `from`. Once a fetch has TLS, no link may lose it.
pub fn resolve_link(from: &Url, link: &str) -> Result<Url> {
    let url = from.join(link).ok().filter(client::is_web_url);
    let url = url.with_context(|| format!("{from} points to something that is not an http or https URL"))?;
    ensure!(from.scheme() == "http" || url.scheme() == "https", "{from} points to {url}, which has no TLS");
    Ok(url)
}

async fn read_json(url: &Url, mut response: Response) -> Result<Value> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        body.extend_from_slice(&chunk);
        ensure!(body.len() <= MAX_DOCUMENT_BYTES, "{url} sent more than 1 MiB");
    }
    serde_json::from_slice(&body).with_context(|| format!("{url} did not send JSON"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_token_is_refused_for_a_url_without_tls() {
        let settings = json!({"issuer": "http://login.example", "audience": "app", "token_file": "token"});
        let settings: config::Issuer = serde_json::from_value(settings).unwrap();
        let error = DocumentClient::new(&settings, &settings.issuer.parse().unwrap(), reqwest::Client::new()).err();
        assert!(error.unwrap().to_string().contains("without TLS"));
    }
}
