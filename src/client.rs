//! How the gateway and its commands send HTTP requests.

use std::time::Duration;

use reqwest::ClientBuilder;
use url::Url;

use crate::trust::is_loopback;

/// It never sends a request twice by itself, since that request may be a write.
pub fn builder() -> ClientBuilder {
    reqwest::Client::builder()
        .user_agent(concat!("skillgate/", env!("CARGO_PKG_VERSION")))
        .redirect(reqwest::redirect::Policy::none())
        .retry(reqwest::retry::never())
        .connect_timeout(Duration::from_secs(5))
        // Shorter than servers' own idle timeouts: a write sent just as one closes would be in doubt.
        .pool_idle_timeout(Duration::from_millis(1500))
}

/// For one server. A proxy could not reach it on loopback.
pub fn builder_for(url: &Url) -> ClientBuilder {
    if is_loopback(url.authority()) { builder().no_proxy() } else { builder() }
}

/// `path` below `base`, which people also write with a closing slash or with the path already there.
pub fn below(base: &str, path: &str) -> Option<Url> {
    let mut url = Url::parse(base.trim()).ok().filter(Url::has_host)?;
    let start = url.path().trim_end_matches('/').trim_end_matches(&format!("/{path}")).to_owned();
    url.set_path(&format!("{start}/{path}"));
    Some(url)
}
