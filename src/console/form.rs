//! What a browser's forms send, and the form for a skill's arguments.

use std::convert::Infallible;

use axum::{extract::FromRequestParts, http::request::Parts};
use serde_json::{Map, Value, json};

use super::session::Visit;
use crate::{
    envelope::Failure,
    json::{self, one_or_many},
    schema::tree,
    skill::Skill,
    template::text_of,
};

/// For a skill that declares no parameters, all its arguments as JSON.
const WHOLE: &str = "arguments";

/// Of a query string or a body.
#[derive(Default)]
pub struct Fields(pub Vec<(String, String)>);

impl<S: Sync> FromRequestParts<S> for Fields {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(Self::parse(parts.uri.query().unwrap_or_default().as_bytes()))
    }
}

impl Fields {
    /// A browser sends the fields that were left empty too, and each line break as two characters.
    pub fn parse(bytes: &[u8]) -> Self {
        let pairs = url::form_urlencoded::parse(bytes).filter(|(_, value)| !value.is_empty());
        Self(pairs.map(|(name, value)| (name.into(), value.replace("\r\n", "\n"))).collect())
    }

    pub fn given(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(own, _)| own == name).map(|(_, value)| value.as_str())
    }

    pub fn text(&self, name: &str) -> &str {
        self.given(name).unwrap_or_default()
    }

    pub fn json(&self) -> Value {
        self.0.iter().cloned().collect()
    }
}

fn properties(skill: &Skill) -> impl Iterator<Item = (&String, &Value)> {
    let schema = skill.parameters.visible();
    let resolved = |own| tree::referenced(own).map_or(own, |name| &schema["$defs"][name]);
    schema["properties"].as_object().into_iter().flatten().map(move |(name, own)| (name, resolved(own)))
}

/// What a field's value is sealed for, so that it opens for no other caller, skill or field.
fn kept_purpose(visit: &Visit, skill: &Skill, field: &str) -> String {
    json!(["kept", visit.caller.name, skill.name, field]).to_string()
}

/// Puts back the sensitive values that the form kept sealed in `kept.FIELD`, unless the field was typed again. The
/// checkbox `omit.FIELD` leaves a field out.
pub fn with_kept_values(visit: &Visit, skill: &Skill, sent: Fields) -> Result<Fields, Failure> {
    let is_omitted = |field: &str| sent.given(&format!("omit.{field}")).is_some();
    let mut fields = Vec::new();
    for (name, value) in sent.0.iter().filter(|(name, _)| !is_omitted(name)) {
        fields.push((name.clone(), value.clone()));
        if let Some(field) = name.strip_prefix("kept.").filter(|it| sent.given(it).is_none() && !is_omitted(it)) {
            let lost = || Failure::invalid("The sensitive value that this form kept has expired. Type it again.");
            fields.push((field.into(), visit.seal.open(&kept_purpose(visit, skill, field), value).ok_or_else(lost)?));
        }
    }
    Ok(Fields(fields))
}

/// One control for each top-level parameter, filled in as it was sent. A sensitive value goes back only sealed.
pub fn controls(visit: &Visit, skill: &Skill, sent: &Fields) -> Vec<Value> {
    // A value that was kept stays sealed even if an edit of the skill has made its field an ordinary one.
    let is_sensitive = |field: &str, arguments: Value| {
        let mut masked = arguments.clone();
        skill.mask(&mut masked);
        masked != arguments || sent.given(&format!("kept.{field}")).is_some()
    };
    let filled_in = |mut control: Value, field: &str, is_sensitive: bool| {
        control["field"] = field.into();
        match sent.given(field) {
            Some(text) if is_sensitive => {
                control["kept"] = visit.seal.close(&kept_purpose(visit, skill, field), text).into();
            }
            text => control["value"] = text.unwrap_or_default().into(),
        }
        control
    };
    let required = &skill.parameters.visible()["required"];
    let control = |(name, schema): (&String, &Value)| {
        let (field, text) = (format!("arg.{name}"), |value: &Value| text_of(value.clone()));
        let options = schema["enum"]
            .as_array()
            .cloned()
            .or((schema["type"] == "boolean").then(|| vec![true.into(), false.into()]));
        let is_sensitive = is_sensitive(&field, json!({name: sent.text(&field)}));
        let is_short = schema["maxLength"].as_u64().is_none_or(|most| most <= 500);
        let kind = match schema["type"].as_str() {
            _ if is_sensitive => "password",
            _ if options.is_some() => "select",
            Some("string") if !is_short => "textarea",
            Some("array" | "object") => "textarea",
            _ => "text",
        };
        let control = json!({
            "label": name, "kind": kind,
            "options": options.iter().flatten().map(text).collect::<Value>(),
            "type": schema["type"].as_str(), "description": schema["description"], "default": schema.get("default").map(text),
            "required": required.as_array().is_some_and(|names| names.iter().any(|it| it == name)),
        });
        filled_in(control, &field, is_sensitive)
    };
    let controls: Vec<_> = properties(skill).map(control).collect();
    if !controls.is_empty() {
        return controls;
    }
    let control = json!({"label": WHOLE, "kind": "textarea", "type": "object", "default": "{}"});
    let whole = arguments(skill, sent, visit.gateway.config.limits.nesting);
    vec![filled_in(control, WHOLE, is_sensitive(WHOLE, whole))]
}

/// What is not JSON stays text, for validation to explain.
pub fn arguments(skill: &Skill, sent: &Fields, nesting: usize) -> Value {
    let read = |text: &str| json::parse(text.as_bytes(), nesting).unwrap_or_else(|_| Value::from(text));
    let argument = |(name, schema): (&String, &Value)| {
        let text = sent.given(&format!("arg.{name}"))?;
        let is_text =
            is_only_text(schema) || schema["enum"].as_array().is_some_and(|all| all.iter().any(|it| it == text));
        Some((name.clone(), if is_text { text.into() } else { read(text) }))
    };
    sent.given(WHOLE).map_or_else(|| properties(skill).filter_map(argument).collect::<Map<_, _>>().into(), read)
}

/// A string, or a string that may be null.
fn is_only_text(schema: &Value) -> bool {
    let choices = schema["anyOf"].as_array().or(schema["oneOf"].as_array());
    let types = choices.map_or(vec![&schema["type"]], |all| all.iter().map(|choice| &choice["type"]).collect());
    let each = types.into_iter().flat_map(one_or_many);
    each.filter(|it| *it != "null").all(|it| it == "string")
}
