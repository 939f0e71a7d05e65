//! Writes a value as the body that a media type calls for.

use std::borrow::Cow;

use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use url::form_urlencoded;

use super::{
    body::{Body, Piece},
    error::BuildError,
    file_values::{FileValues, content_type_of},
    multipart::Multipart,
};
use crate::{
    config::Limits,
    json::{JsonKind, JsonText, JsonView},
    template::{self, text_of},
};

#[derive(Clone, Copy, PartialEq)]
pub enum BodyEncoding {
    Json,
    Form,
    Multipart,
    /// Text that no mapping or list can stand for.
    Xml,
    /// Any other type. A mapping or a list is written as JSON, which some services take as `text/plain`.
    Text,
}

pub enum EncodeError {
    /// The value has the wrong shape for the encoding. The text says what is needed.
    Shape(&'static str),
    Other(BuildError),
}

impl From<BuildError> for EncodeError {
    fn from(error: BuildError) -> Self {
        Self::Other(error)
    }
}

impl BodyEncoding {
    pub fn of(content_type: &str) -> Self {
        match content_type.trim().to_lowercase() {
            name if name.starts_with("multipart/") => Self::Multipart,
            name if name.contains("x-www-form-urlencoded") => Self::Form,
            name if name.contains("json") => Self::Json,
            name if name.contains("/xml") || name.contains("+xml") => Self::Xml,
            _ => Self::Text,
        }
    }

    /// Makes the body, and completes the `Content-Type` in `headers`. A value that is a file is sent as it is, whatever
    /// the encoding.
    pub fn encode(
        self,
        value: JsonText,
        headers: &mut HeaderMap,
        files: &FileValues,
        limits: &Limits,
    ) -> Result<Body, EncodeError> {
        let view = value.view();
        let stated_type = headers.get(CONTENT_TYPE).map(|stated| String::from_utf8_lossy(stated.as_bytes()));
        if self == Self::Multipart && view.is_object() && files.get(view).is_none() {
            let multipart = encode_multipart(&value, files, limits)?;
            headers.insert(CONTENT_TYPE, multipart.content_type(stated_type.as_deref()));
            return Ok(multipart.finish());
        }
        let is_container = view.kind().is_container();
        if self == Self::Multipart
            && (view.kind() == JsonKind::Array || !stated_type.is_some_and(|it| has_boundary(&it)))
        {
            return Err(EncodeError::Shape("a multipart body must be an object of fields"));
        }
        if let Some(file) = files.get(view) {
            headers.entry(CONTENT_TYPE).or_insert_with(|| content_type_of(file));
            return Ok(Body(vec![Piece::File(file.clone())]));
        }
        files.refuse_in(value.json(), "JSON, a URL-encoded form or text")?;
        headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
        match self {
            Self::Json => Ok(Body::of_bytes(value.into_bytes())),
            Self::Form if view.is_object() => Ok(Body::of_bytes(encode_form(&value, limits)?)),
            Self::Form => Err(EncodeError::Shape("a form must be an object of fields")),
            Self::Xml if is_container => Err(EncodeError::Shape("an XML body must be text")),
            Self::Multipart | Self::Xml | Self::Text => Ok(Body::of_bytes(text_of(view))),
        }
    }
}

/// Whether a multipart type has the boundary that a body needs which is already in parts.
pub fn has_boundary(content_type: &str) -> bool {
    content_type.to_lowercase().contains("boundary=")
}

/// The fields of a query or of either kind of form. An array repeats its name, and null is left out.
fn fields_of(object: &JsonText) -> impl Iterator<Item = (Cow<'_, str>, JsonView<'_>)> {
    object.view().entries().flat_map(|(name, value)| {
        let values = value.items().chain((value.kind() != JsonKind::Array).then_some(value));
        values.filter(|value| !value.is_null()).map(move |value| (name.clone(), value))
    })
}

/// Turns an object into the fields of a query or of a URL-encoded form.
pub fn form_pairs(object: &JsonText) -> impl Iterator<Item = (Cow<'_, str>, String)> {
    fields_of(object).map(|(name, value)| (name, text_of(value)))
}

fn encode_form(object: &JsonText, limits: &Limits) -> Result<String, BuildError> {
    let mut form = String::new();
    for (name, value) in form_pairs(object) {
        form_urlencoded::Serializer::for_suffix(&mut form, 0).append_pair(&name, &value);
        check_form_size(form.len(), limits)?;
    }
    Ok(form)
}

fn encode_multipart(object: &JsonText, files: &FileValues, limits: &Limits) -> Result<Multipart, BuildError> {
    let mut multipart = Multipart::new();
    for (name, value) in fields_of(object) {
        add_part(&mut multipart, &name, value, files, limits)?;
    }
    Ok(multipart)
}

/// Adds a file, a JSON part for an object or a list, or else a part of plain text.
pub fn add_part(
    multipart: &mut Multipart,
    name: &str,
    value: JsonView,
    files: &FileValues,
    limits: &Limits,
) -> Result<(), BuildError> {
    if let Some(file) = files.get(value) {
        multipart.add_file(name, file);
    } else {
        files.refuse_in(value.json(), "the JSON or the text of a part")?;
        let is_json = value.kind().is_container();
        multipart.add_text(name, is_json.then_some("application/json"), &text_of(value));
    }
    check_form_size(multipart.bytes_in_memory(), limits)
}

/// A form repeats a name for each item of a list, so it can be far larger than its JSON.
pub fn check_form_size(bytes: usize, limits: &Limits) -> Result<(), BuildError> {
    // Percent-encoding alone can triple a text.
    match bytes as u64 > limits.request_body.as_u64().saturating_mul(3) {
        true => Err(BuildError::TooLarge(template::Error::TooLarge)),
        false => Ok(()),
    }
}
