//! Judges whether the router, a model or a skill did what a test case expects.

use serde_json::Value;

use super::cases::{Case, Expect};
use crate::{envelope::Envelope, json::JsonText, route::RouteResult, text::clip};

impl Case {
    /// Judges the skills that were chosen for the question. The error says what is wrong with them.
    pub fn judge_choice(&self, chosen: &[&str]) -> Result<(), String> {
        let got = if chosen.is_empty() { "nothing".into() } else { format!("`{}`", chosen.join("`, `")) };
        match (&self.expect, chosen.iter().find(|skill| self.rejects(skill))) {
            (_, Some(rejected)) => Err(format!("`{rejected}` was chosen, and must not be")),
            (Expect::Skill(name), _) if !chosen.iter().any(|skill| self.expects(skill)) => {
                Err(format!("expected `{name}`, got {got}"))
            }
            (Expect::Nothing, _) if !chosen.is_empty() => Err(format!("expected nothing, got {got}")),
            _ => Ok(()),
        }
    }

    /// Judges the router's candidates. The error includes the router's reason, or its score if it found none.
    pub fn judge_route(&self, routed: &RouteResult) -> Result<(), String> {
        // A rejected skill may be on a shortlist, as long as it is not first.
        let names = routed.candidates.iter().map(|found| found.skill.name.as_str());
        let chosen: Vec<_> =
            names.enumerate().filter(|(nth, name)| *nth == 0 || !self.rejects(name)).map(|(_, name)| name).collect();
        self.judge_choice(&chosen).map_err(|problem| match routed.candidates.first() {
            Some(best) => format!("{problem} ({})", best.reason),
            None => {
                format!("{problem} (the best score was {:.2}, and the threshold {:.2})", routed.score, routed.threshold)
            }
        })
    }

    /// Judges the outcome of a call. A dry run that succeeds always passes, since it shows only that the arguments are
    /// valid.
    pub fn judge_answer(&self, answer: &Envelope) -> Result<(), String> {
        match (&answer.error, &self.expect_error) {
            (Some(failure), Some(code)) => {
                let own =
                    failure.details.get("skill_code").map(|own| crate::template::text_of(JsonText::of(own).view()));
                let is_expected = failure.code.as_str() == code || own.as_ref() == Some(code);
                is_expected.then_some(()).ok_or_else(|| format!("expected the error {code}, got: {failure}"))
            }
            (Some(failure), None) => Err(format!("{}: {failure}", failure.code.as_str())),
            (None, _) if answer.meta.dry_run => Ok(()),
            (None, Some(code)) => Err(format!("expected the error {code}, and the call succeeded")),
            (None, None) => self
                .expect_data
                .iter()
                .try_for_each(|expected| includes(&answer.data.view().to_value(), expected, "data")),
        }
    }
}

/// Checks that `found` includes `expected`: an object may have more fields than are expected, and `3` equals `3.0`. The
/// error names the first difference by its path, which starts with `at`.
pub fn includes(found: &Value, expected: &Value, at: &str) -> Result<(), String> {
    match (found, expected) {
        (Value::Object(fields), Value::Object(parts)) => {
            parts.iter().try_for_each(|(key, part)| match fields.get(key) {
                None if !part.is_null() => Err(format!("{at}.{key} is missing; expected {}", clipped_json(part))),
                field => includes(field.unwrap_or(&Value::Null), part, &format!("{at}.{key}")),
            })
        }
        (Value::Array(items), Value::Array(parts)) if items.len() == parts.len() => {
            let mut pairs = items.iter().zip(parts).enumerate();
            pairs.try_for_each(|(position, (item, part))| includes(item, part, &format!("{at}[{position}]")))
        }
        (Value::Number(a), Value::Number(b)) if (a.is_f64() || b.is_f64()) && a.as_f64() == b.as_f64() => Ok(()),
        _ if found == expected => Ok(()),
        _ => Err(format!("{at} is {}; expected {}", clipped_json(found), clipped_json(expected))),
    }
}

fn clipped_json(value: &Value) -> String {
    clip(&value.to_string(), 100).into()
}
