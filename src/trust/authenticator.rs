//! Works out the caller of a request from its headers.
//!
//! A bearer token is tried as the admin key, then as an API key, then as an OIDC token. A gateway that has none of
//! these is open, and serves its own machine without a token.

use std::sync::Arc;

use anyhow::{Context, ensure};
use axum::http::{HeaderMap, header::AUTHORIZATION};

use super::{
    caller::{ADMIN, Caller, DEFAULT_PROJECT, Role, allow_list},
    keys::{self, ApiKeys},
    loopback,
    oidc::Issuers,
    user_credentials::CredentialHeaders,
};
use crate::{
    config::Config,
    envelope::{Code, Failure},
    store::Store,
};

const MIN_ADMIN_KEY_CHARS: usize = 16;

/// Turns credentials into callers.
pub struct Authenticator {
    keys: ApiKeys,
    cors_origins: Vec<String>,
}

/// The credentials that the settings name, which an edit of them replaces.
pub struct ConfiguredCredentials {
    /// The admin key is compared by its hash, so that the time a comparison takes says nothing about the key.
    admin_hash: Option<String>,
    issuers: Issuers,
    headers: CredentialHeaders,
    /// Whether these or any earlier settings have had an admin key or an issuer. To remove the last of them must not
    /// open a running gateway to everyone on its machine.
    closes_gateway: bool,
}

impl ConfiguredCredentials {
    pub fn new(config: &Config, client: &reqwest::Client, earlier: Option<&Self>) -> anyhow::Result<Self> {
        // A key that was put in a file or a Kubernetes secret by `echo` ends in a line break.
        let admin_key = config.admin_key.as_ref().map(|key| key.expose().trim());
        ensure!(
            admin_key.is_none_or(|key| key.chars().count() >= MIN_ADMIN_KEY_CHARS),
            "`admin_key` must have at least {MIN_ADMIN_KEY_CHARS} characters; `openssl rand -hex 24` makes a good one"
        );
        Ok(Self {
            admin_hash: admin_key.map(keys::hash),
            issuers: Issuers::start(&config.oidc, client, earlier.map(|earlier| &earlier.issuers))?,
            headers: CredentialHeaders::new(&config.secrets)?,
            closes_gateway: admin_key.is_some()
                || !config.oidc.is_empty()
                || earlier.is_some_and(|it| it.closes_gateway),
        })
    }
}

impl Authenticator {
    /// Fails if the gateway is open and `listen` is not a loopback address.
    pub async fn start(config: &Config, configured: &ConfiguredCredentials, store: Store) -> anyhow::Result<Arc<Self>> {
        let authenticator = Self {
            keys: ApiKeys::start(store, config.database.timeout).await.context("cannot read the API keys")?,
            cors_origins: config.http.cors_origins.clone(),
        };
        ensure!(
            config.listen.ip().to_canonical().is_loopback() || !authenticator.is_open(configured),
            "refusing to listen on {} with no key, since anyone who can reach it could run every skill. Set \
             SKILLGATE_ADMIN_KEY, run `skillgate keys create`, configure `oidc`, or listen on 127.0.0.1",
            config.listen
        );
        Ok(Arc::new(authenticator))
    }

    /// Whether no key or issuer exists yet, so that every local request is served as an admin.
    pub fn is_open(&self, configured: &ConfiguredCredentials) -> bool {
        !configured.closes_gateway && !self.keys.ever_made()
    }

    /// Fails with `unauthenticated`, or with `forbidden` when an open gateway gets a request that is not local.
    pub async fn authenticate(
        &self,
        configured: &ConfiguredCredentials,
        headers: &HeaderMap,
    ) -> Result<Caller, Failure> {
        let mut caller = self.identify(configured, headers).await?;
        caller.credentials = configured.headers.read(headers)?;
        apply_allow_header(caller, headers)
    }

    async fn identify(&self, configured: &ConfiguredCredentials, headers: &HeaderMap) -> Result<Caller, Failure> {
        let token = bearer_token(headers);
        if let Some(token) = token {
            let hash = keys::hash(token);
            if configured.admin_hash.as_ref() == Some(&hash) {
                return Ok(Caller::new(ADMIN, DEFAULT_PROJECT, [Role::Admin], None));
            }
            if let Some(caller) = self.keys.find(token, &hash).await? {
                return Ok(caller);
            }
            if !configured.issuers.is_empty() && token.split('.').count() == 3 {
                return configured.issuers.verify(token).await;
            }
        }
        // Clients that insist on a key send a placeholder, which an open gateway ignores.
        if !configured.closes_gateway && !self.keys.confirm_ever_made().await? {
            loopback::require_local(headers, &self.cors_origins)?;
            return Ok(Caller::local());
        }
        let message = match token {
            Some(_) => "The key is not valid: it is mistyped, rotated or revoked. Ask the gateway's operator for one.",
            None => "This gateway needs a key. Send it in the header `Authorization: Bearer KEY`.",
        };
        Err(Failure::new(Code::Unauthenticated, message))
    }
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = str::from_utf8(headers.get(AUTHORIZATION)?.as_bytes()).ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

/// Limits the caller to the skills in the `X-Allow-Skills` header, if there is one. A header that is present but empty
/// allows nothing, because an end user with no skills must not get them all.
fn apply_allow_header(caller: Caller, headers: &HeaderMap) -> Result<Caller, Failure> {
    let lines = headers.get_all("x-allow-skills");
    if lines.iter().next().is_none() {
        return Ok(caller);
    }
    let invalid = |problem: &str| Failure::invalid(format!("The X-Allow-Skills header {problem}."));
    let mut patterns = Vec::new();
    for line in lines {
        let line = str::from_utf8(line.as_bytes()).map_err(|_| invalid("must be UTF-8"))?;
        patterns.extend(line.split(',').map(str::trim).filter(|pattern| !pattern.is_empty()));
    }
    Ok(caller.narrow(allow_list(&patterns).map_err(|problem| invalid(&problem))?))
}
