//! How the gateway and its commands send HTTP requests.

use std::time::Duration;

use reqwest::ClientBuilder;
use url::Url;

use crate::trust::is_loopback;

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

/// Starts a client for one server. If the server is on loopback, proxies are bypassed, since they could not reach it.
pub fn builder_for(url: &Url) -> ClientBuilder {
    if is_loopback(url.authority()) { builder().no_proxy() } else { builder() }
}

/// Appends `path` to the URL `base`, which people also write with a closing slash or with the path already there.
/// Returns `None` if `base` is not a URL with a host.
pub fn endpoint_url(base: &str, path: &str) -> Option<Url> {
    let mut url = Url::parse(base.trim()).ok().filter(Url::has_host)?;
    let start = url.path().trim_end_matches('/').trim_end_matches(&format!("/{path}")).to_owned();
    url.set_path(&format!("{start}/{path}"));
    Some(url)
}
