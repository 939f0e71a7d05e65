//! The settings for rules: policies and budgets.

use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, de::Error};
use serde_json::Value;
use serde_path_to_error::{Path, Segment};
use utoipa::ToSchema;

use super::values::{Globs, parse_duration, text};
use crate::{amount::Amount, usage::HOW_TO_BUDGET};

/// An entry of `policies`.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Policy {
    #[serde(deserialize_with = "text")]
    pub name: String,
    pub skills: Globs,
    #[serde(default = "Globs::all")]
    pub projects: Globs,
    #[serde(default = "Globs::all")]
    pub callers: Globs,
    /// A policy without one matches every call that it covers.
    #[serde(default, deserialize_with = "expression")]
    pub when: Option<String>,
    pub then: PolicyAction,
    /// What a refusal tells the model.
    pub message: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum PolicyAction {
    Deny,
    RequireApproval,
}

/// An entry of `budgets`.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Budget {
    #[serde(deserialize_with = "text")]
    pub name: String,
    pub skills: Globs,
    #[serde(default = "Globs::all")]
    pub projects: Globs,
    #[serde(default = "Globs::all")]
    pub callers: Globs,
    /// Without one, each call spends 1.
    #[serde(default, deserialize_with = "expression")]
    pub sum: Option<String>,
    #[serde(deserialize_with = "amount")]
    pub max: Amount,
    #[serde(deserialize_with = "window")]
    pub every: Duration,
    #[serde(default)]
    pub per: BudgetScope,
    /// The share of `max` from which operators are warned.
    #[serde(default = "default_warn_at", deserialize_with = "percentage")]
    pub warn_at: Amount,
    /// Whether a warning also goes to `approvals.webhook_url`.
    #[serde(default)]
    pub notify: bool,
}

/// Whose calls spend from one account of a budget. No account spans two projects.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, Serialize, ToSchema, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum BudgetScope {
    #[default]
    Project,
    Caller,
    User,
}

/// What to add to the error at `path`, if that is a key of one of `budgets` which speaks of tokens, as `unit: tokens` does.
pub(super) fn advice_on_tokens(budgets: &Value, path: &Path) -> Option<String> {
    let [Segment::Map { key: list }, Segment::Seq { index }, Segment::Map { key }] = Vec::from_iter(path)[..] else {
        return None;
    };
    let is_about_tokens = list == "budgets" && format!("{key} {}", budgets[index][key]).contains("token");
    is_about_tokens.then(|| format!("; {HOW_TO_BUDGET}"))
}

/// A key with nothing after its colon is an error, since it may be half written.
fn expression<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::String(source) => Ok(Some(source)),
        constant @ (Value::Bool(_) | Value::Number(_)) => Ok(Some(constant.to_string())),
        _ => Err(Error::custom("expected an expression such as params.amount; put quotes around one with `{{ }}`")),
    }
}

fn amount<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Amount, D::Error> {
    let text = text(deserializer)?;
    let amount = text.trim().parse().ok().filter(|amount: &Amount| !amount.is_negative());
    amount.ok_or_else(|| Error::custom(format!("`{text}` is not an amount; write one like 1000 or 99.50")))
}

/// A bare number is seconds everywhere. Here `24` or `30` is more likely meant as hours or days, and would make the
/// budget thousands of times too large.
fn window<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let text = text(deserializer)?;
    match text.trim().parse::<f64>() {
        Ok(..60.0) => Err(Error::custom(format!("`{text}` needs a unit; write one like 30s, 24h or 30d"))),
        _ => parse_duration(&text).map_err(Error::custom),
    }
}

/// The sign is required, because `0.8` and `80` could each be a share or an amount.
fn percentage<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Amount, D::Error> {
    let text = text(deserializer)?;
    let share = text.trim().strip_suffix('%').and_then(|percent| format!("{}e-2", percent.trim()).parse().ok());
    let share = share.filter(|share| (Amount::default()..=1.into()).contains(share));
    share.ok_or_else(|| Error::custom(format!("`{text}` is not a percentage up to 100%; write one like 80%")))
}

fn default_warn_at() -> Amount {
    "0.8".parse().expect("it is a number")
}
