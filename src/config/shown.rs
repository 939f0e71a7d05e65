//! The settings as an operator may see them, with every credential masked.

use std::sync::LazyLock;

use regex::Regex;
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::written::{SettingSource, WrittenSetting};
use crate::text::{MASK, is_in, pattern};

/// The settings of which nothing is shown.
const SECRETS: &str = "admin_key fingerprint_key routing.api_key approvals.webhook_secret telemetry.otlp_headers";
/// The settings of which only the scheme and the host are shown, since a path or a query may be the credential.
const SECRET_URLS: &str = "database_url git.url routing.endpoint dependencies.python_index dependencies.npm_registry \
    models.url approvals.webhook_url telemetry.otlp_endpoint";
/// What a skill gets as `context.settings` is not meant to be secret, but people do put credentials there.
const FREE_FORM: &str = "settings.values.";

static NAMES_CREDENTIAL: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"(?i)secret|token|passw|passphrase|pwd|credential|auth|cookie|dsn|webhook|keys?([._-]|$)|[._-]pass([._-]|$)",
    )
});

/// One setting in effect.
#[derive(Serialize, ToSchema)]
#[schema(as = Setting)]
pub struct ShownSetting {
    name: String,
    /// As it was written, with credentials masked.
    value: Value,
    source: SettingSource,
    /// The variable's name, if that is the source.
    variable: Option<String>,
    /// Whether an edit of the file takes effect without a restart.
    is_live: bool,
    /// Whether the file has another value by now, which takes a restart.
    needs_restart: bool,
    /// That value, with credentials masked.
    after_restart: Value,
}

impl From<&WrittenSetting> for ShownSetting {
    fn from(setting: &WrittenSetting) -> Self {
        let WrittenSetting { name, value, source, after_restart } = setting;
        Self {
            name: name.clone(),
            value: masked(name, value),
            source: *source,
            variable: (*source == SettingSource::Variable).then(|| setting.variable()),
            is_live: setting.is_live(),
            needs_restart: after_restart.is_some(),
            after_restart: after_restart.as_ref().map(|value| masked(name, value)).unwrap_or_default(),
        }
    }
}

/// `name` is the dotted path to the value, in which a list's positions do not count.
fn masked(name: &str, value: &Value) -> Value {
    let names_credential = |key| NAMES_CREDENTIAL.is_match(&format!(".{key}"));
    let may_be_secret = is_in(SECRET_URLS, name) || name.starts_with(FREE_FORM);
    match value {
        Value::Null | Value::Bool(_) => value.clone(),
        Value::Array(items) => items.iter().map(|item| masked(name, item)).collect(),
        Value::Object(fields) => {
            fields.iter().map(|(key, field)| (key.clone(), masked(&format!("{name}.{key}"), field))).collect()
        }
        _ if is_in(SECRETS, name) || name.strip_prefix(FREE_FORM).is_some_and(names_credential) => MASK.into(),
        Value::String(path) if name == "database_url" && path.starts_with("sqlite:") => value.clone(),
        Value::String(url) if url.contains("://") && (may_be_secret || url.contains(['@', '?'])) => {
            only_host(url).into()
        }
        // A connection string such as `host=db password=x` names its credential itself.
        Value::String(text) if may_be_secret && text.split('=').rev().skip(1).any(names_credential) => MASK.into(),
        _ if is_in(SECRET_URLS, name) => MASK.into(),
        _ => value.clone(),
    }
}

/// The URL is split by hand, because a parser would take part of a password with a bare `/` or `#` for the host.
fn only_host(url: &str) -> String {
    let (scheme, rest) = url.split_once("://").unwrap_or_default();
    let (authority, path) = rest.split_at(rest.find(['/', '?', '#', ' ']).unwrap_or(rest.len()));
    if path.contains('@') || !scheme.chars().all(|c| c.is_ascii_alphanumeric() || c == '+') {
        return MASK.into();
    }
    let host = authority.rsplit_once('@').map_or(authority.into(), |(_, host)| format!("{MASK}@{host}"));
    format!("{scheme}://{host}{}", if path.len() > 1 { format!("/{MASK}") } else { String::new() })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::config::{Config, defaults, written::Written};

    /// A setting that is a `SecretString` hides its value from `Debug`, which is how a new one is found here.
    #[test]
    fn every_secret_setting_is_masked() {
        const MARKER: &str = "hunter2";
        let written = Written::of(&defaults(), &Value::Null, &serde_json::Map::new(), &defaults());
        let mut secrets = 0;
        for position in 0..written.0.len() {
            let mut marked = written.clone();
            let setting = &mut marked.0[position];
            setting.value = match &*setting.name {
                "git" => json!([{"url": MARKER}]),
                "models" => json!([{"name": "m", "provider": "openai", "model": "m", "skills": [], "url": MARKER}]),
                _ => MARKER.into(),
            };
            let shown = json!(ShownSetting::from(&*setting)).to_string();
            if serde_json::from_value::<Config>(marked.tree()).is_ok_and(|it| !format!("{it:?}").contains(MARKER)) {
                assert!(!shown.contains(MARKER), "{shown}");
                secrets += 1;
            }
        }
        assert_eq!(secrets, SECRETS.split_whitespace().chain(SECRET_URLS.split_whitespace()).count());
    }

    #[test]
    fn a_skills_settings_are_shown_unless_they_look_like_credentials() {
        let values = json!({"region": "eu", "apiKey": 12345, "auth": {"user": "u"}, "db": "mysql://u:p@db/shop"});
        let shown = json!({"region": "eu", "apiKey": MASK, "auth": {"user": MASK}, "db": "mysql://***@db/***"});
        assert_eq!(masked("settings", &json!([{"values": values}])), json!([{"values": shown}]));
        let values =
            json!({"STRIPE_KEY_LIVE": "Z", "api_keys": ["Z"], "db": "host=x password=Z", "chat": "https://c/Z"});
        assert!(!masked("settings", &json!([{"values": values}])).to_string().contains('Z'));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn no_part_of_a_password_or_a_path_is_shown(password in "[Z@/#?: ]{1,8}", path in "[Z@/#?:]{0,8}") {
            let shown = masked("database_url", &format!("postgres://user:{password}@db:5432/{path}").into());
            prop_assert!(!shown.to_string().contains('Z'), "{shown}");
        }
    }
}
