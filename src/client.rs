//! How the gateway and its commands send HTTP requests.

use std::{fs, net::IpAddr, path::Path, time::Duration};

use anyhow::{Context, Result};
use axum::http::uri::Authority;
use reqwest::{Certificate, ClientBuilder};
use url::Url;

/// Starts a client that neither retries nor follows redirects. It must never send a request twice by itself, since that
/// request may be a write.
pub fn builder() -> ClientBuilder {
    reqwest::Client::builder()
        .user_agent(concat!("skillgate/", env!("CARGO_PKG_VERSION")))
        .redirect(reqwest::redirect::Policy::none())
        .retry(reqwest::retry::never())
        .connect_timeout(Duration::from_secs(5))
        // Idle connections are dropped sooner than servers drop them, because a write that is sent just as a server
        // closes the connection would be in doubt.
        .pool_idle_timeout(Duration::from_millis(1500))
}

/// The innermost cause of a request's failure. It leaves out the URL, which may hold a secret.
pub fn root_cause(error: reqwest::Error) -> String {
    anyhow::Error::from(error.without_url()).root_cause().to_string()
}

/// Starts a client for one server. If the server is on loopback, proxies are bypassed, since they could not reach it.
pub fn builder_for(url: &Url) -> ClientBuilder {
    if is_loopback(url.authority()) { builder().no_proxy() } else { builder() }
}

/// Has a client trust the authorities in a PEM file, in place of the system's.
pub fn trust_only(builder: ClientBuilder, file: &Path) -> Result<ClientBuilder> {
    let pem = fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
    let authorities = Certificate::from_pem_bundle(&pem).ok().filter(|all| !all.is_empty());
    Ok(builder.tls_certs_only(authorities.with_context(|| format!("{} holds no PEM certificate", file.display()))?))
}

/// Whether a `host` or `host:port` is `localhost` or a loopback address. The name is not resolved.
pub fn is_loopback(authority: &str) -> bool {
    let Ok(parsed) = authority.parse::<Authority>() else { return false };
    let host = parsed.host().trim_matches(['[', ']']);
    let is_local = host.eq_ignore_ascii_case("localhost")
        || host.parse::<IpAddr>().is_ok_and(|address| address.to_canonical().is_loopback());
    is_local && !authority.contains('@')
}

pub fn is_web_url(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
}

/// Appends `path` to the URL `base`, which people also write with a closing slash or with the path already there.
/// Returns `None` if `base` is not a URL with a host.
pub fn endpoint_url(base: &str, path: &str) -> Option<Url> {
    let mut url = Url::parse(base.trim()).ok().filter(Url::has_host)?;
    let start = url.path().trim_end_matches('/').trim_end_matches(&format!("/{path}")).to_owned();
    url.set_path(&format!("{start}/{path}"));
    Some(url)
}
