//! Converts between Rust's values and those that columns hold.

use std::time::Duration;

use chrono::{DateTime, Utc};

/// Text as it can be stored. Postgres refuses NUL in text, so both engines store U+FFFD for it.
pub fn storable(text: &str) -> String {
    text.replace('\0', "\u{FFFD}")
}

/// A list as JSON, for a column that is null when the list is empty.
pub fn json_list(items: &[impl serde::Serialize]) -> Option<String> {
    (!items.is_empty()).then(|| crate::json::JsonText::of(items).json().into())
}

pub fn millis(duration: Duration) -> i64 {
    i64::try_from(duration.as_millis()).unwrap_or(i64::MAX)
}

pub fn from_unix_ms(millis: i64) -> DateTime<Utc> {
    DateTime::from_timestamp_millis(millis).unwrap_or_default()
}
