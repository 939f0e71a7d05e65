//! The settings that are addresses. They are checked with the rest, so that a reload refuses what a start would.

use anyhow::{Context, Result, ensure};
use url::Url;

use super::Http;

impl Http {
    pub fn public_base_url(&self) -> Result<Option<String>> {
        let wrong = |url| format!("`{url}` in `http.public_url` is not an address such as https://skillgate.example");
        self.public_url.as_ref().map(|url| base_url(url).with_context(|| wrong(url))).transpose()
    }

    /// The `cors_origins` as browsers send them, or `None` if any origin is allowed.
    pub fn allowed_origins(&self) -> Result<Option<Vec<String>>> {
        let as_sent = |origin: &String| {
            let parsed = Url::parse(origin).ok().filter(Url::has_host).map(|url| url.origin());
            let text = parsed.map(|it| if it.is_tuple() { it.ascii_serialization() } else { origin.clone() });
            text.filter(|text| !text.contains(char::is_control)).with_context(|| {
                format!("`{origin}` in `http.cors_origins` is not an origin such as https://app.example")
            })
        };
        (self.cors_origins != ["*"]).then(|| self.cors_origins.iter().map(as_sent).collect()).transpose()
    }
}

/// `setting` names the URL's origin in an error, which must not quote the URL.
pub fn check_database_url(url: &str, setting: &str) -> Result<()> {
    let is_known = ["postgres://", "postgresql://", "sqlite:"].iter().any(|scheme| url.trim().starts_with(scheme));
    ensure!(is_known, "`{setting}` must start with postgres:// or sqlite:");
    Ok(())
}

/// An HTTP address in its usual spelling, with no slash at its end, and with nothing that could end a quoted string.
pub fn base_url(text: &str) -> Option<String> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"))?;
    let base = url.origin().ascii_serialization() + url.path();
    (base == url.as_str() && !base.contains('"')).then(|| base.trim_end_matches('/').into())
}
