//! The fields that a browser sends, in a query string or in the body of a form.

use std::convert::Infallible;

use axum::{extract::FromRequestParts, http::request::Parts};
use serde_json::Value;

/// Names and values, in the order in which they were sent. As an extractor, it reads the query string.
#[derive(Default)]
pub struct FormFields(pub Vec<(String, String)>);

impl<S: Sync> FromRequestParts<S> for FormFields {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(Self::parse(parts.uri.query().unwrap_or_default().as_bytes()))
    }
}

impl FormFields {
    pub fn parse(bytes: &[u8]) -> Self {
        let mut fields = Self::default();
        url::form_urlencoded::parse(bytes).for_each(|(name, value)| fields.add(&name, &value));
        fields
    }

    /// Drops a field that was left empty, which a browser sends too, and turns its CRLF line breaks into LF.
    pub fn add(&mut self, name: &str, value: &str) {
        if !value.is_empty() {
            self.0.push((name.into(), value.replace("\r\n", "\n")));
        }
    }

    /// The field's value, or `None` if it is missing or was left empty.
    pub fn given(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(own, _)| own == name).map(|(_, value)| value.as_str())
    }

    /// The field's value, or an empty string if it has none.
    pub fn text(&self, name: &str) -> &str {
        self.given(name).unwrap_or_default()
    }

    /// The fields of a search, without the spaces that come along when a value is pasted.
    pub fn trimmed(&self) -> Vec<(String, String)> {
        self.0.iter().map(|(name, value)| (name.clone(), value.trim().into())).collect()
    }

    /// The fields that a page may show again, as an object. It lacks the token, and every field named `secret.*`.
    pub fn without_secrets(&self) -> Value {
        self.0.iter().filter(|(name, _)| name != "token" && !name.starts_with("secret.")).cloned().collect()
    }

    /// The fields as a query string, without those that say which page of a list is wanted.
    pub fn without_paging(&self) -> String {
        let others = self.0.iter().filter(|(name, _)| name != "cursor" && name != "page");
        url::form_urlencoded::Serializer::new(String::new()).extend_pairs(others).finish()
    }
}
