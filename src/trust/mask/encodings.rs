//! The forms that a value takes when a program writes it into other text.

use std::{
    fmt::Write,
    hash::{BuildHasher, RandomState},
};

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use percent_encoding::{AsciiSet, utf8_percent_encode};
use serde_json::Value;

use crate::text::RESERVED;

/// A longer value is not taken for a user and a password.
const MAX_BASIC_BYTES: usize = 1024;

const RESERVED_IN_PATHS: &AsciiSet = &RESERVED.remove(b'/');

/// Gives `take` a value as itself, and as it looks inside JSON, a Python `repr` and a URL. Each form comes once.
pub fn for_each_encoding(value: &str, mut take: impl FnMut(String)) {
    if value.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte)) {
        return take(value.into());
    }
    let quoted = Value::from(value).to_string();
    let json = &quoted[1..quoted.len() - 1];
    let ascii_json = || {
        let mut ascii = String::new();
        for unit in json.encode_utf16() {
            match u8::try_from(unit) {
                Ok(byte) if byte < 0x7F => ascii.push(byte.into()),
                _ => _ = write!(ascii, "\\u{unit:04x}"),
            }
        }
        ascii
    };
    let in_url = || utf8_percent_encode(value, RESERVED).to_string();
    // The forms are made one at a time, because those of a long value are mostly the same and would be held together.
    let forms: [&dyn Fn() -> String; 10] = [
        &|| value.into(),
        &|| json.into(),
        &ascii_json,
        &|| json.replace("\\\"", "\"").replace('\'', "\\'"),
        &|| json.replace("\\\"", "\""),
        &|| utf8_percent_encode(value, RESERVED_IN_PATHS).to_string(),
        &|| url::form_urlencoded::byte_serialize(value.as_bytes()).collect(),
        &|| in_url().replace("%20", "+"),
        &in_url,
        // A user and a password travel like this in an `Authorization: Basic` header.
        &|| {
            if value.contains(':') && value.len() <= MAX_BASIC_BYTES {
                BASE64_STANDARD_NO_PAD.encode(value)
            } else {
                value.into()
            }
        },
    ];
    let (hasher, mut seen) = (RandomState::new(), Vec::new());
    for form in forms.into_iter().map(|form| form()) {
        let hash = hasher.hash_one(&form);
        if !seen.contains(&hash) {
            seen.push(hash);
            take(form);
        }
    }
}
