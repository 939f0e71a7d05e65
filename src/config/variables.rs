//! Settings from environment variables. A variable that would be ignored by mistake stops the command instead.

use std::{env, sync::LazyLock};

use anyhow::{Context, Result, anyhow, bail, ensure};
use regex::Regex;
use serde_json::Value;

use super::{MAX_NESTING_LIMIT, defaults, parse_flag};
use crate::{
    text::pattern,
    text::{self, is_in},
    yaml,
};

const PREFIX: &str = "SKILLGATE_";
/// The variables that the command line reads. Like every name in this file, they are written without the prefix.
const COMMAND_VARIABLES: [&str; 4] = ["CONFIG", "URL", "KEY", "MODEL"];
/// The variables that are refused when empty. They decide where data goes or who gets in, and an empty one is usually a
/// secret or a template that was not filled in.
const NEVER_EMPTY: &str = "CONFIG DATABASE_URL STATE_DIR SKILLS GIT LISTEN ADMIN_KEY FINGERPRINT_KEY OIDC SECRETS \
    MODELS POLICIES BUDGETS SANDBOX_MODE SANDBOX_PATHS DEPENDENCIES_PYTHON_INDEX DEPENDENCIES_NPM_REGISTRY \
    DEPENDENCIES_WHEELHOUSE";
/// The variables that are refused when empty only if the file sets them. They are off by default, so an empty one looks
/// like "off", yet the file's value would stay in force.
const NEVER_EMPTY_OVER_THE_FILE: &str =
    "HTTP_CORS_ORIGINS ROUTING_ENDPOINT APPROVALS_WEBHOOK_URL TELEMETRY_OTLP_ENDPOINT SANDBOX_UNCONFINED_SCRIPTS";

/// Matches what Kubernetes sets for a service named `skillgate` or `skillgate-something`, as `NAME=VALUE`. The value
/// tells its `SKILLGATE_DB_PORT=tcp://10.0.0.7:5432` from a person's `SKILLGATE_DB_PORT=5432`, which would have no
/// effect.
static KUBERNETES_VARIABLE: LazyLock<Regex> = LazyLock::new(|| {
    let of_service = r"SERVICE_HOST=|SERVICE_PORT(_\w+)?=|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?=";
    pattern(&format!(r"(?-u)^(PORT=|(\w+_)?({of_service}|PORT=(tcp|udp|sctp)://))"))
});

/// Lays the variables over `settings`, which holds the defaults and the file.
pub fn overlay(settings: &mut Value) -> Result<()> {
    let mut known = COMMAND_VARIABLES.map(String::from).to_vec();
    overlay_setting(settings, &defaults(), "", &mut known)?;
    let is_a_secret = |name: &str| {
        let entries = |list: &str| settings[list].as_array().into_iter().flatten();
        entries("secrets").any(|grant| grant["env"] == name || grant["oauth"]["client_secret_env"] == name)
            || entries("models").any(|model| model["api_key_env"] == name)
    };
    let problem = |(name, value): (String, String)| match name.strip_prefix(PREFIX) {
        _ if is_a_secret(&name) => None,
        Some(rest) if known.iter().any(|it| it == rest) || KUBERNETES_VARIABLE.is_match(&format!("{rest}={value}")) => {
            None
        }
        Some(rest) => Some(unknown_variable(&name, text::nearest(rest, known.iter().map(String::as_str), 1).pop())),
        None => {
            let capitals = name.to_uppercase();
            let meant = capitals.strip_prefix(PREFIX).filter(|rest| known.iter().any(|it| it == rest))?;
            env::var_os(&capitals).is_none().then(|| unknown_variable(&name, Some(meant)))
        }
    };
    let problems: Vec<_> = all_variables().filter_map(problem).collect();
    ensure!(problems.is_empty(), "{}", problems.join("\n"));
    Ok(())
}

/// Reads `SKILLGATE_{name}`. An empty variable counts as unset, unless it is in `NEVER_EMPTY`, which makes it an error.
pub fn read(name: &str) -> Result<Option<String>> {
    let Some(value) = env::var_os(format!("{PREFIX}{name}")) else { return Ok(None) };
    let value = value.into_string().map_err(|_| anyhow!("the variable {PREFIX}{name} is not UTF-8 text"))?;
    ensure!(
        !(value.trim().is_empty() && is_in(NEVER_EMPTY, name)),
        "the variable {PREFIX}{name} is empty; give it a value, or unset it to use the file's or the default"
    );
    Ok(Some(value).filter(|value| !value.is_empty()))
}

/// The variable of the setting with this dotted name.
pub(super) fn name_of(setting: &str) -> String {
    format!("{PREFIX}{}", setting.replace('.', "_").to_uppercase())
}

/// Whether a variable gives this setting its value.
pub(super) fn sets(setting: &str) -> bool {
    env::var_os(name_of(setting)).is_some_and(|value| !value.is_empty())
}

/// Checks the variables for a command that only talks to a gateway. Such a command reads no settings file, and so
/// cannot know which variables hold secrets. It refuses only a misspelling of the two that say which gateway to use,
/// and as whom.
pub fn check_for_client() -> Result<()> {
    for (name, _) in all_variables() {
        let Some(rest) = name.strip_prefix(PREFIX) else { continue };
        let is_meant = |meant: &&str| {
            strsim::damerau_levenshtein(rest, meant) == 1 && env::var_os(format!("{PREFIX}{meant}")).is_none()
        };
        if let Some(meant) = ["URL", "KEY"].into_iter().find(is_meant) {
            bail!(unknown_variable(&name, Some(meant)));
        }
    }
    Ok(())
}

/// Lays the variables over one setting or section, and adds each variable's name to `known`. A setting's default tells
/// how to read its variable, so that a key made of digits stays text.
fn overlay_setting(setting: &mut Value, default: &Value, name: &str, known: &mut Vec<String>) -> Result<()> {
    if let Some(section) = default.as_object() {
        // If the file gave this section something other than settings, deserializing reports it later. Until then, a
        // scratch copy takes the section's variables.
        let mut scratch = default.clone();
        let setting = if setting.is_object() { setting } else { &mut scratch };
        return section.iter().try_for_each(|(key, default)| {
            let name = format!("{name}_{}", key.to_uppercase());
            overlay_setting(&mut setting[key], default, name.trim_start_matches('_'), known)
        });
    }
    known.push(name.into());
    let Some(text) = read(name)? else {
        let is_empty = || env::var_os(format!("{PREFIX}{name}")).is_some();
        let is_off = setting == default || default == false && setting.as_str().and_then(parse_flag) == Some(false);
        ensure!(
            is_off || !(is_in(NEVER_EMPTY_OVER_THE_FILE, name) && is_empty()),
            "the variable {PREFIX}{name} is empty, which does not undo the configuration file's value; unset the \
             variable, or take the setting out of the file"
        );
        return Ok(());
    };
    *setting = match default {
        Value::Null | Value::String(_) => text.into(),
        Value::Array(_) if !text.trim_start().starts_with('[') => text.split(',').map(str::trim).collect(),
        _ => yaml::parse(&text, MAX_NESTING_LIMIT).with_context(|| format!("cannot read {PREFIX}{name}"))?,
    };
    Ok(())
}

fn all_variables() -> impl Iterator<Item = (String, String)> {
    env::vars_os().map(|(name, value)| (name.to_string_lossy().into(), value.to_string_lossy().into()))
}

/// The message for a variable that is not a setting. It never shows the value, which may be a secret.
fn unknown_variable(name: &str, meant: Option<&str>) -> String {
    let advice = meant.map_or("unset it".into(), |meant| format!("did you mean {PREFIX}{meant}?"));
    format!("the variable {} is not a setting; {advice}", name.escape_debug())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_listed_name_is_a_variable_and_none_looks_like_one_of_kubernetes() {
        let mut known = COMMAND_VARIABLES.map(String::from).to_vec();
        overlay_setting(&mut defaults(), &defaults(), "", &mut known).unwrap();
        for name in NEVER_EMPTY.split_whitespace().chain(NEVER_EMPTY_OVER_THE_FILE.split_whitespace()) {
            assert!(known.iter().any(|it| it == name), "{name}");
        }
        assert_eq!(known.iter().find(|name| KUBERNETES_VARIABLE.is_match(&format!("{name}=tcp://"))), None);
    }
}
