//! Applies a mask to JSON and to failures, whose strings, numbers and keys it searches one by one.

use std::{borrow::Cow, collections::HashSet, fmt::Write};

use serde_json::Value;

use super::{Mask, MaskExemption};
use crate::{
    envelope::Failure,
    json::{JsonKind, JsonText, JsonView, MAX_NESTING, Scalar},
    task::off_async_threads,
    text::MASK,
};

/// These details of a failure are never masked, because the gateway writes them and clients act on them.
const UNMASKED_DETAILS: [&str; 3] = ["retry_after_ms", "approval_id", "invocation_id"];

impl Mask {
    /// Masks the strings, numbers and object keys of a JSON value, at any depth. Returns whether that changed it.
    pub fn json(&self, json: &mut JsonText) -> bool {
        if self.is_empty() {
            return false;
        }
        let before = json.clone();
        off_async_threads(json.size(), || {
            if let Some(masked) = json.replace_values(|scalar| self.masked_scalar(scalar)) {
                *json = masked;
            }
            let mut keys = json.view().scalars().filter(|it| it.is_key).filter_map(|key| key.value.as_text());
            if keys.any(|key| self.finds_in(&key)) {
                let mut masked = String::new();
                self.write_with_masked_keys(json.view(), &mut masked);
                drop(keys);
                *json = JsonText::read(masked.as_bytes(), MAX_NESTING).unwrap_or_else(|_| JsonText::of(MASK));
            }
        });
        !json.shares_bytes_with(&before) && *json != before
    }

    /// The same as `json`, for a small tree.
    pub fn value(&self, value: &mut Value) {
        let mut json = if self.is_empty() { return } else { JsonText::of(value) };
        if self.json(&mut json) {
            *value = json.view().to_value();
        }
    }

    /// Masks the values of an object and leaves its own keys, which are the names of a skill's extra fields.
    pub fn fields(&self, object: &mut JsonText) {
        if self.is_empty() {
            return;
        }
        let mask_field = |(name, value)| {
            let mut value = object.slice(value);
            self.json(&mut value);
            (name, value)
        };
        *object = off_async_threads(object.size(), || JsonText::object_of(object.view().entries().map(mask_field)));
    }

    /// Masks the message and the details.
    pub fn failure(&self, failure: &mut Failure) {
        self.excerpt(&mut failure.message);
        let details = failure.details.iter_mut().filter(|(name, _)| !UNMASKED_DETAILS.contains(&name.as_str()));
        details.for_each(|(_, detail)| self.value(detail));
        let violations = failure.details.get_mut("violations").and_then(Value::as_array_mut).into_iter().flatten();
        for violation in violations {
            if let Some(Value::String(message)) = violation.get_mut("message") {
                self.excerpt(message);
            }
        }
    }

    fn masked_scalar(&self, Scalar { value, key, .. }: Scalar) -> Option<String> {
        let text = value.as_text().or(value.as_number().map(Cow::Borrowed))?;
        if !self.values.contains(&*text) {
            return (value.kind() == JsonKind::String).then(|| self.masked_text(&text))?;
        }
        let name = key.filter(|_| !self.exemptions.is_empty()).and_then(JsonView::as_text);
        let field = name.map(|name| MaskExemption::Field { name: name.into(), text: text.into() });
        field.is_none_or(|field| !self.exemptions.contains(&field)).then(|| MASK.into())
    }

    fn write_with_masked_keys(&self, value: JsonView, json: &mut String) {
        let (open, close) = match value.kind() {
            JsonKind::Array => ('[', ']'),
            JsonKind::Object => ('{', '}'),
            _ => return json.push_str(value.json()),
        };
        json.push(open);
        for (position, item) in value.items().enumerate() {
            json.extend((position > 0).then_some(','));
            self.write_with_masked_keys(item, json);
        }
        let mut masked_keys = HashSet::new();
        for (position, (key, field)) in value.entries().enumerate() {
            let mut key = self.mask_matches(&key).into_owned();
            // Two keys may become the same when they are masked. The later one is numbered, so that no field is lost.
            while key.contains(MASK) && !masked_keys.insert(key.clone()) {
                _ = write!(key, " ({})", position + 1);
            }
            _ = write!(json, "{}{}:", if position > 0 { "," } else { "" }, Value::from(key));
            self.write_with_masked_keys(field, json);
        }
        json.push(close);
    }
}
