//! Reads the keys that decide when and how a skill may run.

use std::{path::PathBuf, time::Duration};

use serde_json::{Map, Value};

use super::{
    BusinessKey, Diagnostic, Idempotency, Kind, Level, Run, Severity, Skill, confirmation,
    fields::{self, Field, ManifestFields},
    keys::{self, ManifestKey},
};
use crate::{config::parse_duration, text::clip};

const MAX_RETRIES: u32 = 10;
const MAX_CONCURRENCY: usize = 100_000;
const MAX_CALLS_PER_WORKER: usize = 4096;

/// Sets the skill's guards from the manifest. Its `run` and its `parameters` must be set already.
pub fn apply(fields: &mut ManifestFields, skill: &mut Skill) {
    let readonly = fields.read(ManifestKey::Readonly, "true or false", fields::flag);
    skill.kind = match readonly {
        _ if fields.is_instructions || skill.prompt().is_some() => Kind::Read,
        Some(true) => Kind::Read,
        Some(false) => Kind::Write,
        None => Kind::Unstated,
    };
    if fields.is_instructions && readonly == Some(false) {
        no_effect(
            fields,
            ManifestKey::Readonly,
            "returning instructions is always a read, and running a script never is",
        );
    }
    if skill.prompt().is_some() && readonly == Some(false) {
        no_effect(fields, ManifestKey::Readonly, "a prompt changes nothing, so it is always a read");
    }
    confirmation::apply(fields, skill);
    skill.risk = fields.read(ManifestKey::Risk, "low, medium or high", level).unwrap_or(Level::Low);
    skill.timeout = fields.read(ManifestKey::Timeout, "a duration above zero, such as 250ms or 15s", |value| {
        parse_duration(&fields::word(value)?).ok().filter(|timeout| !timeout.is_zero())
    });
    concurrency(fields, skill);
    calls_per_worker(fields, skill);
    skill.retries = fields.read(ManifestKey::Retries, "a whole number from 0 to 10", |value| {
        fields::count(value).filter(|count| *count <= MAX_RETRIES)
    });
    if skill.is_possible_write() && skill.retries.take().is_some_and(|retries| retries > 0) {
        no_effect(fields, ManifestKey::Retries, "only a skill that says `readonly: true` is retried");
    }
    skill.cache = fields.read(ManifestKey::Cache, "a duration such as 30s", |value| match fields::flag(value) {
        Some(false) => Some(Duration::ZERO),
        _ => parse_duration(&fields::word(value)?).ok(),
    });
    skill.cache.take_if(|lifetime| lifetime.is_zero());
    // A pipeline's kind is known only once it is linked.
    if skill.is_possible_write() && skill.pipeline().is_none() && skill.cache.take().is_some() {
        no_effect(fields, ManifestKey::Cache, "only a skill that says `readonly: true` is cached");
    }
    skill.depends_on = fields.read(ManifestKey::DependsOn, "a list of names", fields::words).unwrap_or_default();
    // Every call takes its upstreams' slots in one order, so that two cannot wait for each other.
    skill.depends_on.sort();
    skill.depends_on.dedup();
    skill.shared_data = fields.read(ManifestKey::SharedData, "true or false", fields::flag) == Some(true);
    skill.secrets = fields.read(ManifestKey::Secrets, "a list of names", fields::words).unwrap_or_default();
    idempotency(fields, skill);
    for field in fields.earlier_permissions.clone().into_iter().chain(fields.get(ManifestKey::Permissions)) {
        permissions(fields, field, skill);
    }
}

/// Warns that a key has no effect, if the manifest states it.
pub fn no_effect(fields: &mut ManifestFields, key: ManifestKey, reason: &str) {
    if let Some(field) = fields.stated(key) {
        let message = format!("`{}` has no effect: {reason}", key.as_str());
        fields.report(field.locate(Diagnostic::warning("no-effect", message), &[]).hint("the skill runs without it"));
    }
}

pub fn level(value: &Value) -> Option<Level> {
    match fields::word(value)?.as_str() {
        "low" | "none" | "safe" => Some(Level::Low),
        "medium" | "moderate" => Some(Level::Medium),
        "high" | "critical" => Some(Level::High),
        _ => None,
    }
}

fn concurrency(fields: &mut ManifestFields, skill: &mut Skill) {
    let accepted = "a whole number from 1 to 100000, or {by: [argument, ...]}";
    let stated = fields.read(ManifestKey::Concurrency, accepted, |value| match value.as_object() {
        None => Some((Some(fields::count(value).filter(|count| (1..=MAX_CONCURRENCY).contains(count))?), Vec::new())),
        Some(mapping) => {
            let (_, names) = mapping.iter().find(|(key, _)| mapping.len() == 1 && keys::fold(key) == "by")?;
            Some((None, fields::words(names).filter(|names| !names.is_empty())?))
        }
    });
    (skill.concurrency, skill.ordered_by) = stated.unwrap_or_default();
    // Replicas must agree on an entity's name while an edit that only reorders the list reaches one before the other.
    skill.ordered_by.sort();
    require_parameters(fields, skill, ManifestKey::Concurrency, &skill.ordered_by);
}

fn calls_per_worker(fields: &mut ManifestFields, skill: &mut Skill) {
    let stated = fields.read(ManifestKey::CallsPerWorker, "a whole number from 1 to 4096", |value| {
        fields::count(value).filter(|count| (1..=MAX_CALLS_PER_WORKER).contains(count))
    });
    match stated {
        Some(count) if skill.runs_in_workers() => skill.calls_per_worker = count,
        Some(_) if !matches!(skill.run, Run::NoCode) => {
            no_effect(fields, ManifestKey::CallsPerWorker, "only Python and Node skills run in workers");
        }
        _ => {}
    }
}

fn idempotency(fields: &mut ManifestFields, skill: &mut Skill) {
    let accepted = "required, optional or {by: [argument, ...]}, which may also have a duration as `for: 24h`";
    let stated = fields.read(ManifestKey::Idempotency, accepted, |value| {
        if let Some(mapping) = value.as_object() {
            return business_key(mapping).map(Idempotency::By);
        }
        match fields::word(value)?.as_str() {
            "required" => Some(Idempotency::Required),
            "optional" => Some(Idempotency::Optional),
            _ => None,
        }
    });
    let default = if skill.kind == Kind::Write { Idempotency::Required } else { Idempotency::Optional };
    skill.idempotency = stated.unwrap_or(default);
    if let Idempotency::By(BusinessKey { names, .. }) = &skill.idempotency {
        require_parameters(fields, skill, ManifestKey::Idempotency, names);
    }
}

/// Checks the names under a key's `by`. With a name that no call carries, all calls would count as the same.
fn require_parameters(fields: &mut ManifestFields, skill: &Skill, key: ManifestKey, names: &[String]) {
    if let Some((name, field)) = names.iter().find(|name| !skill.parameters.declares(name)).zip(fields.get(key)) {
        let message = format!("`{}.by` names `{}`, which is not a parameter", key.as_str(), clip(name, 80));
        let diagnostic = Diagnostic::error("invalid-value", message).hint("name arguments that `parameters` declares");
        fields.report(field.locate(diagnostic, &["by"]));
    }
}

fn business_key(mapping: &Map<String, Value>) -> Option<BusinessKey> {
    let (mut names, mut lifetime) = (None, None);
    for (key, value) in mapping {
        match keys::fold(key).as_str() {
            "by" if names.is_none() => names = Some(fields::words(value).filter(|names| !names.is_empty())?),
            "for" if lifetime.is_none() => {
                lifetime = Some(parse_duration(&fields::word(value)?).ok().filter(|time| !time.is_zero())?);
            }
            _ => return None,
        }
    }
    Some(BusinessKey { names: names?, lifetime })
}

fn permissions(fields: &mut ManifestFields, field: Field, skill: &mut Skill) {
    let granted = &mut skill.permissions;
    // A value that cannot be read may have been a restriction. Where that is only a warning, the network is denied.
    let mut is_unclear = false;
    match field.value {
        Value::Object(entries) => {
            for (key, value) in entries {
                let accepted = match keys::fold(key).as_str() {
                    "network" => match fields::flag(value) {
                        Some(network) => {
                            granted.network = network;
                            continue;
                        }
                        None => "true or false",
                    },
                    access @ ("read" | "write") => match fields::sentences(value).filter(|_| !value.is_boolean()) {
                        Some(paths) => {
                            let list = if access == "read" { &mut granted.read } else { &mut granted.write };
                            *list = paths.into_iter().map(PathBuf::from).collect();
                            continue;
                        }
                        None => "a list of paths",
                    },
                    _ => "one of the keys `network`, `read` and `write`",
                };
                is_unclear |= keys::is_typo_of(&keys::fold(key), "network");
                fields.refuse(ManifestKey::Permissions, &field, &[key], value, accepted);
            }
        }
        other => {
            let asks = |word: &String| keys::fold(word) == "network";
            is_unclear = !fields::words(other).is_some_and(|words| words.iter().any(asks));
            fields.refuse(
                ManifestKey::Permissions,
                &field,
                &[],
                other,
                "a mapping such as {network: false, read: [/srv/data]}",
            );
        }
    }
    if is_unclear && fields.severity(ManifestKey::Permissions, &field) == Severity::Warning {
        granted.network = false;
        let message = "the skill's scripts get no network, since `permissions` does not clearly allow it";
        let hint = "to allow it, write `permissions: {network: true}` here or in a `skill.yaml` beside this file";
        fields.report(field.locate(Diagnostic::warning("invalid-value", message).hint(hint), &[]));
    }
}
