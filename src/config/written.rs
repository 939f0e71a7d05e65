//! Each setting as it was written, with where that was, and which settings a running gateway can take up.

use serde::Serialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::variables;

/// The settings and sections that take effect without a restart. Whatever uses one of them must read it from the
/// `Settings` of its call, or from `LiveSettings`, and never from the `Config` that it was started with.
const LIVE: [&str; 21] = [
    "admin_key",
    "log.level",
    "calls.timeout",
    "calls.retries",
    "calls.retry_delay",
    "calls.task_after",
    "upstreams",
    "gate",
    "sandbox.paths",
    "secrets",
    "settings",
    "models",
    "oidc",
    "rate_limits",
    "policies",
    "budgets",
    "approvals",
    "accepted_findings",
    "retention.records",
    "retention.results",
    "retention.revisions",
];

/// It has no `Debug`, because its values may be secrets.
#[derive(Clone, PartialEq)]
pub struct WrittenSetting {
    /// The dotted name, such as `calls.timeout`. A list is one setting.
    pub name: String,
    pub value: Value,
    pub source: SettingSource,
    /// The value that the file has by now, if only a restart can bring it into effect.
    pub after_restart: Option<Value>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum SettingSource {
    Default,
    File,
    Variable,
    Flag,
}

/// Every setting, in the order of the defaults.
#[derive(Clone, Default, PartialEq)]
pub struct Written(pub Vec<WrittenSetting>);

impl std::fmt::Debug for Written {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{} settings", self.0.len())
    }
}

impl WrittenSetting {
    pub fn is_live(&self) -> bool {
        LIVE.iter()
            .any(|live| self.name.strip_prefix(live).is_some_and(|rest| rest.is_empty() || rest.starts_with('.')))
    }

    pub fn variable(&self) -> String {
        variables::name_of(&self.name)
    }
}

impl Written {
    /// `merged` holds the `defaults` overlaid by the `file`, the variables and the `flags`.
    pub(super) fn of(defaults: &Value, file: &Value, flags: &Map<String, Value>, merged: &Value) -> Self {
        let setting = |name: String| {
            let (default, in_file) = (find(defaults, &name), find(file, &name));
            let source = if flags.contains_key(&name) {
                SettingSource::Flag
            } else if variables::sets(&name) {
                SettingSource::Variable
            } else if in_file.is_some_and(|value| !value.is_null() || !default.is_some_and(Value::is_array)) {
                SettingSource::File
            } else {
                SettingSource::Default
            };
            WrittenSetting {
                value: find(merged, &name).cloned().unwrap_or_default(),
                name,
                source,
                after_restart: None,
            }
        };
        Self(names(defaults, "").into_iter().map(setting).collect())
    }

    /// These settings, except that each one which needs a restart stays as it is `in_effect`.
    pub(super) fn keeping_fixed(self, in_effect: &Self) -> Self {
        let keep = |(new, old): (WrittenSetting, &WrittenSetting)| match new.is_live() || new.value == old.value {
            true => new,
            false => WrittenSetting { after_restart: Some(new.value), ..old.clone() },
        };
        Self(self.0.into_iter().zip(&in_effect.0).map(keep).collect())
    }

    /// The values in the shape of the file.
    pub(super) fn tree(&self) -> Value {
        let mut tree = Value::Null;
        for setting in &self.0 {
            *setting.name.split('.').fold(&mut tree, |section, key| &mut section[key]) = setting.value.clone();
        }
        tree
    }

    /// The names of the settings whose values in effect are not those of `earlier`.
    pub fn changed_since<'a>(&'a self, earlier: &Self) -> Vec<&'a str> {
        let changed = self.0.iter().zip(&earlier.0).filter(|(new, old)| new.value != old.value);
        changed.map(|(setting, _)| setting.name.as_str()).collect()
    }

    pub fn awaiting_restart(&self) -> Vec<&str> {
        self.0.iter().filter(|it| it.after_restart.is_some()).map(|it| it.name.as_str()).collect()
    }

    pub(super) fn has_any_from(&self, source: SettingSource) -> bool {
        self.0.iter().any(|setting| setting.source == source)
    }
}

fn names(defaults: &Value, name: &str) -> Vec<String> {
    let Some(section) = defaults.as_object() else { return vec![name.into()] };
    section.iter().flat_map(|(key, value)| names(value, format!("{name}.{key}").trim_start_matches('.'))).collect()
}

fn find<'a>(tree: &'a Value, name: &str) -> Option<&'a Value> {
    name.split('.').try_fold(tree, |section, key| section.get(key))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_live_name_is_a_setting_or_a_section() {
        let defaults = crate::config::defaults();
        assert_eq!(LIVE.iter().find(|name| find(&defaults, name).is_none()), None);
    }
}
