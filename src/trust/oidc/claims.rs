//! Turns the claims of a verified token into a caller.

use std::collections::BTreeMap;

use anyhow::anyhow;
use serde_json::Value;

use crate::{
    config,
    json::JsonText,
    trust::caller::{Caller, DEFAULT_PROJECT, Role, allow_list},
};

/// The longest subject or project. OpenID Connect sets this limit for a subject.
const MAX_NAME_BYTES: usize = 255;

/// Which claims of one issuer's tokens give a caller's project, roles, allow list and end user.
pub struct ClaimMapping {
    settings: config::Issuer,
    /// The roles that each value of the roles claim gives. Without this table, the values must be role names.
    roles: Option<BTreeMap<String, Vec<Role>>>,
}

impl ClaimMapping {
    pub fn new(settings: &config::Issuer) -> anyhow::Result<Self> {
        let role = |name: &String| {
            name.parse().map_err(|_| anyhow!("`{name}` is not a role; use agent, approver, auditor or admin"))
        };
        let roles = settings.roles.as_ref().map(|roles| {
            let entries = roles.iter();
            entries
                .map(|(value, names)| Ok((value.clone(), names.iter().map(role).collect::<Result<_, _>>()?)))
                .collect()
        });
        Ok(Self { settings: settings.clone(), roles: Option::<anyhow::Result<_>>::transpose(roles)? })
    }

    /// A token that lacks a claim which the operator named never gets more rights for that. The error completes the
    /// sentence "The token is refused: ...".
    pub fn caller(&self, claims: &Value) -> Result<Caller, String> {
        let settings = &self.settings;
        let subject = as_name(&claims["sub"]).ok_or("its `sub` claim is missing or malformed")?;

        let project_claim = settings.project_claim.as_deref().unwrap_or("project");
        let project = match claim(claims, project_claim) {
            Value::Null if settings.project_claim.is_none() => DEFAULT_PROJECT.into(),
            value => as_name(value).ok_or_else(|| format!("its `{project_claim}` claim must name one project"))?,
        };

        let values = as_list(claim(claims, settings.roles_claim.as_deref().unwrap_or("roles")));
        let roles: Vec<Role> = match &self.roles {
            Some(roles) => values.iter().filter_map(|value| roles.get(*value)).flatten().copied().collect(),
            None => values.iter().filter_map(|value| value.parse().ok()).collect(),
        };

        let allowed = settings.allow_claim.as_ref().map(|allow_claim| {
            allow_list(&as_list(claim(claims, allow_claim)))
                .map_err(|problem| format!("its `{allow_claim}` claim {problem}"))
        });
        let mut caller = Caller::new(&format!("{}#{subject}", settings.issuer), &project, roles, allowed.transpose()?);
        caller.claims = JsonText::of(claims);
        if let Some(user_claim) = settings.user_claim() {
            let user = as_name(claim(claims, user_claim));
            caller.end_user = Some(user.ok_or_else(|| format!("its `{user_claim}` claim must name one user"))?.into());
        }
        Ok(caller)
    }
}

/// Looks up a claim by its name, or by a JSON pointer if the name starts with `/`. A missing claim is null.
fn claim<'a>(claims: &'a Value, name: &str) -> &'a Value {
    if name.starts_with('/') { claims.pointer(name).unwrap_or(&Value::Null) } else { &claims[name] }
}

/// Reads a subject, a project or a user, which may be a string, a number, or a list of exactly one.
fn as_name(value: &Value) -> Option<String> {
    let name = match value {
        Value::String(text) => text.clone(),
        Value::Number(number) => number.to_string(),
        Value::Array(values) if values.len() == 1 => return as_name(&values[0]),
        _ => return None,
    };
    ((1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control)).then_some(name)
}

/// Reads a JSON list of strings, or one string with spaces between its values, as `scope` has.
fn as_list(value: &Value) -> Vec<&str> {
    match value {
        Value::Array(values) => values.iter().filter_map(Value::as_str).collect(),
        Value::String(text) => text.split_whitespace().collect(),
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn caller(mut settings: Value, claims: Value) -> Result<Caller, String> {
        settings["issuer"] = "https://login.example".into();
        settings["audience"] = "skillgate".into();
        ClaimMapping::new(&serde_json::from_value(settings).unwrap()).unwrap().caller(&claims)
    }

    #[test]
    fn a_role_table_replaces_the_roles_own_names() {
        let settings = json!({"roles_claim": "/realm/roles", "roles": {"bots": ["agent"]}});
        let caller = caller(settings, json!({"sub": "7", "realm": {"roles": ["bots", "admin"]}})).unwrap();
        assert_eq!((&*caller.name, &*caller.project), ("https://login.example#7", "default"));
        assert!(caller.has(Role::Agent) && !caller.has(Role::Admin));
    }

    #[test]
    fn a_missing_claim_never_widens() {
        assert!(caller(json!({"project_claim": "team"}), json!({"sub": "7"})).is_err());
        assert!(caller(json!({}), json!({"sub": "7", "project": ["a", "b"]})).is_err());
        let caller = caller(json!({"allow_claim": "skills"}), json!({"sub": "7"})).unwrap();
        assert!(!caller.allows("refund") && !caller.has(Role::Agent));
    }
}
