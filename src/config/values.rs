//! Kinds of value that settings and manifests share: booleans, durations, sizes, secrets and globs.

use std::{fmt, time::Duration};

use bytesize::ByteSize;
use globset::{Glob, GlobSet};
use serde::{Deserialize, Deserializer, de::Error};
use serde_json::Value;

/// The longest duration that is accepted. It suits any retention, and adding it to a clock cannot overflow.
const MAX_DURATION: Duration = Duration::from_hours(100 * 366 * 24);

/// Reads `true`, `yes` or `on`, and `false`, `no` or `off`, in any letter case.
pub fn parse_flag(text: &str) -> Option<bool> {
    let is_any = |words: [&str; 3]| words.iter().any(|word| text.trim().eq_ignore_ascii_case(word));
    is_any(["true", "yes", "on"]).then_some(true).or(is_any(["false", "no", "off"]).then_some(false))
}

/// Reads `250ms`, `1h 30m` or a bare number of seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let parsed = match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text.trim()).ok(),
    };
    parsed
        .filter(|duration| *duration <= MAX_DURATION)
        .ok_or_else(|| format!("`{text}` is not a duration; write one like 250ms, 15s or 24h"))
}

pub(super) fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    parse_duration(&text(deserializer)?).map_err(Error::custom)
}

pub(super) fn optional_duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    Option::<Value>::deserialize(deserializer)?.map(duration).transpose().map_err(Error::custom)
}

pub(super) fn minutes<const N: u64>() -> Duration {
    Duration::from_mins(N)
}

pub(super) fn size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ByteSize, D::Error> {
    let text = text(deserializer)?;
    text.trim().parse().map_err(|_| Error::custom(format!("`{text}` is not a size; write one like 64 KiB or 8 MiB")))
}

/// Reads text, including text that YAML took for a number.
pub(super) fn text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::String(text) => Ok(text),
        Value::Number(number) => Ok(number.to_string()),
        _ => Err(Error::custom("expected text or a number")),
    }
}

/// Text that may hold a credential, and so never shows in `Debug` output.
#[derive(Clone, PartialEq, Deserialize)]
pub struct SecretString(#[serde(deserialize_with = "text")] String);

impl SecretString {
    pub fn new(text: &str) -> Self {
        Self(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for SecretString {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(crate::text::MASK)
    }
}

/// A list of name patterns such as `inventory:*`. An empty list matches nothing.
#[derive(Debug, Clone)]
pub struct Globs {
    patterns: Vec<String>,
    set: GlobSet,
}

impl PartialEq for Globs {
    fn eq(&self, other: &Self) -> bool {
        self.patterns == other.patterns
    }
}

impl Globs {
    pub fn new(patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, globset::Error> {
        let patterns: Vec<_> = patterns.into_iter().map(|pattern| pattern.as_ref().to_owned()).collect();
        let globs: Result<Vec<_>, _> = patterns.iter().map(|pattern| Glob::new(pattern)).collect();
        Ok(Self { set: GlobSet::new(globs?)?, patterns })
    }

    /// The globs as they were written.
    pub fn patterns(&self) -> &[String] {
        &self.patterns
    }

    pub fn all() -> Self {
        Self::new(["*"]).expect("`*` is a glob")
    }

    pub fn matches(&self, name: &str) -> bool {
        // Most lists of projects and callers are this default, and a call is matched against many of them.
        self.patterns == ["*"] || self.set.is_match(name)
    }
}

impl<'de> Deserialize<'de> for Globs {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let patterns = match Value::deserialize(deserializer)? {
            Value::Array(patterns) => patterns,
            one => vec![one],
        };
        let patterns: Result<Vec<_>, _> = patterns.into_iter().map(text).collect();
        Self::new(patterns.map_err(Error::custom)?).map_err(Error::custom)
    }
}
