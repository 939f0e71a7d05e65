//! Settings from environment variables. A variable that would be ignored by mistake stops the command instead.

use std::{env, sync::LazyLock};

use anyhow::{Context, Result, anyhow, bail, ensure};
use regex::Regex;
use serde_json::Value;

use super::{DEEPEST, defaults};
use crate::{
    text::{self, is_in},
    yaml,
};

const PREFIX: &str = "SKILLGATE_";
/// The variables that the command line reads. Like every name in this file, they are written without the prefix.
const OF_COMMANDS: [&str; 4] = ["CONFIG", "URL", "KEY", "MODEL"];
/// These decide where data goes or who gets in. An empty one is usually a secret or a template that was not filled in.
const NEVER_EMPTY: &str = "CONFIG DATABASE_URL STATE_DIR SKILLS GIT LISTEN ADMIN_KEY FINGERPRINT_KEY OIDC SECRETS \
    SANDBOX_MODE SANDBOX_PATHS DEPENDENCIES_PYTHON_INDEX DEPENDENCIES_NPM_REGISTRY DEPENDENCIES_WHEELHOUSE";
/// These are off by default. An empty one reads as "off", which is wrong only when the file turns it on.
const NEVER_EMPTY_OVER_THE_FILE: &str =
    "HTTP_CORS_ORIGINS ROUTING_ENDPOINT APPROVALS_WEBHOOK_URL TELEMETRY_OTLP_ENDPOINT SANDBOX_UNCONFINED_SCRIPTS";

/// What Kubernetes sets for a service named `skillgate` or `skillgate-something`, as `NAME=VALUE`. The value tells its
/// `SKILLGATE_DB_PORT=tcp://10.0.0.7:5432` from a person's `SKILLGATE_DB_PORT=5432`, which would have no effect.
static OF_KUBERNETES: LazyLock<Regex> = LazyLock::new(|| {
    let of_service = r"SERVICE_HOST=|SERVICE_PORT(_\w+)?=|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?=";
    Regex::new(&format!(r"(?-u)^(PORT=|(\w+_)?({of_service}|PORT=(tcp|udp|sctp)://))")).unwrap()
});

/// Lays the variables over `settings`, which holds the defaults and the file.
pub fn overlay(settings: &mut Value) -> Result<()> {
    let mut known = OF_COMMANDS.map(String::from).to_vec();
    overlay_below(settings, &defaults(), "", &mut known)?;
    let is_a_secret = |name: &str| {
        let mut grants = settings["secrets"].as_array().into_iter().flatten();
        grants.any(|grant| grant["env"] == name)
    };
    let problem = |(name, value): (String, String)| match name.strip_prefix(PREFIX) {
        _ if is_a_secret(&name) => None,
        Some(rest) if known.iter().any(|it| it == rest) || OF_KUBERNETES.is_match(&format!("{rest}={value}")) => None,
        Some(rest) => Some(unknown(&name, text::nearest(rest, known.iter().map(String::as_str), 1).pop())),
        None => {
            let capitals = name.to_uppercase();
            let meant = capitals.strip_prefix(PREFIX).filter(|rest| known.iter().any(|it| it == rest))?;
            env::var_os(&capitals).is_none().then(|| unknown(&name, Some(meant)))
        }
    };
    let problems: Vec<_> = all().filter_map(problem).collect();
    ensure!(problems.is_empty(), "{}", problems.join("\n"));
    Ok(())
}

/// The value of `SKILLGATE_{name}`, unless it is unset, or empty where that is harmless.
pub fn read(name: &str) -> Result<Option<String>> {
    let Some(value) = env::var_os(format!("{PREFIX}{name}")) else { return Ok(None) };
    let value = value.into_string().map_err(|_| anyhow!("the variable {PREFIX}{name} is not UTF-8 text"))?;
    ensure!(
        !(value.trim().is_empty() && is_in(NEVER_EMPTY, name)),
        "the variable {PREFIX}{name} is empty; give it a value, or unset it to use the file's or the default"
    );
    Ok(Some(value).filter(|value| !value.is_empty()))
}

/// For the commands that only talk to a gateway. They read no settings file and so cannot know which variables hold
/// secrets. They refuse only a slip in a name that says which gateway to use, or as whom.
pub fn check_for_client() -> Result<()> {
    for (name, _) in all() {
        let Some(rest) = name.strip_prefix(PREFIX) else { continue };
        let is_meant = |meant: &&str| {
            strsim::damerau_levenshtein(rest, meant) == 1 && env::var_os(format!("{PREFIX}{meant}")).is_none()
        };
        if let Some(meant) = ["URL", "KEY"].into_iter().find(is_meant) {
            bail!(unknown(&name, Some(meant)));
        }
    }
    Ok(())
}

/// A setting's default tells how to read its variable, so that a key made of digits stays text. `known` gains each name.
fn overlay_below(setting: &mut Value, default: &Value, name: &str, known: &mut Vec<String>) -> Result<()> {
    if let Some(section) = default.as_object() {
        // The file has given a section something other than settings, which is reported when it is read as one.
        let mut unusable = default.clone();
        let setting = if setting.is_object() { setting } else { &mut unusable };
        return section.iter().try_for_each(|(key, default)| {
            let name = format!("{name}_{}", key.to_uppercase());
            overlay_below(&mut setting[key], default, name.trim_start_matches('_'), known)
        });
    }
    known.push(name.into());
    let Some(text) = read(name)? else {
        let is_empty = || env::var_os(format!("{PREFIX}{name}")).is_some();
        ensure!(
            !(setting != default && is_in(NEVER_EMPTY_OVER_THE_FILE, name) && is_empty()),
            "the variable {PREFIX}{name} is empty, which does not undo the configuration file's value; unset the \
             variable, or take the setting out of the file"
        );
        return Ok(());
    };
    *setting = match default {
        Value::Null | Value::String(_) => text.into(),
        Value::Array(_) if !text.trim_start().starts_with('[') => text.split(',').map(str::trim).collect(),
        _ => yaml::parse(&text, DEEPEST).with_context(|| format!("cannot read {PREFIX}{name}"))?,
    };
    Ok(())
}

fn all() -> impl Iterator<Item = (String, String)> {
    env::vars_os().map(|(name, value)| (name.to_string_lossy().into(), value.to_string_lossy().into()))
}

/// The value is never shown, since it may be a secret.
fn unknown(name: &str, meant: Option<&str>) -> String {
    let advice = meant.map_or("unset it".into(), |meant| format!("did you mean {PREFIX}{meant}?"));
    format!("the variable {} is not a setting; {advice}", name.escape_debug())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_listed_name_is_a_variable_and_none_looks_like_one_of_kubernetes() {
        let mut known = OF_COMMANDS.map(String::from).to_vec();
        overlay_below(&mut defaults(), &defaults(), "", &mut known).unwrap();
        for name in NEVER_EMPTY.split_whitespace().chain(NEVER_EMPTY_OVER_THE_FILE.split_whitespace()) {
            assert!(known.iter().any(|it| it == name), "{name}");
        }
        assert_eq!(known.iter().find(|name| OF_KUBERNETES.is_match(&format!("{name}=tcp://"))), None);
    }
}
