//! The headers that a manifest states, and those that the gateway gives to every request of a call.

use percent_encoding::{CONTROLS, utf8_percent_encode};
use reqwest::header::{
    ACCEPT, AUTHORIZATION, CONNECTION, CONTENT_LENGTH, HOST, HeaderMap, HeaderName, HeaderValue, TRANSFER_ENCODING,
};
use serde_json::{Map, Value};

use super::{
    error::BuildError,
    variables::{are_set_by_operator, is_secret},
};
use crate::{
    executor::Context,
    json::JsonText,
    template::{JsonTemplate, text_of},
};

pub struct HeaderTemplates(pub Vec<(HeaderName, JsonTemplate)>);

impl HeaderTemplates {
    /// An error has the header's name and its problem.
    pub fn compile(headers: &Map<String, Value>) -> Result<Self, (String, String)> {
        let compile =
            |(name, value): (&String, _)| compile_header(name, value).map_err(|problem| (name.clone(), problem));
        headers.iter().map(compile).collect::<Result<_, _>>().map(Self)
    }

    /// The secrets that go into the `Host` header.
    pub fn secrets_in_host(&self) -> impl Iterator<Item = String> {
        let host = self.0.iter().filter(|(name, _)| name == HOST);
        host.flat_map(|(_, tree)| tree.variables()).filter(|path| is_secret(path))
    }

    /// Sets each header to what `render` makes of its template. One with no value is left as it is.
    pub fn render_into(
        &self,
        headers: &mut HeaderMap,
        render: impl Fn(&JsonTemplate) -> Result<Option<JsonText>, BuildError>,
    ) -> Result<(), BuildError> {
        for (name, tree) in &self.0 {
            if let Some(value) = render(tree)?.filter(|value| !value.is_null()) {
                let value = header_value(name, text_of(value.view()));
                headers.insert(name, value.map_err(|problem| BuildError::Value(tree.variables(), problem))?);
            }
        }
        Ok(())
    }
}

pub fn header_value(name: &HeaderName, mut text: String) -> Result<HeaderValue, String> {
    // An end user's token may come with its scheme, which the manifest then says a second time.
    if name == AUTHORIZATION && text.get(..14).is_some_and(|start| start.eq_ignore_ascii_case("Bearer Bearer ")) {
        text.replace_range(7..14, "");
    }
    text.try_into().map_err(|_| format!("the `{name}` header can hold only printable ASCII, and no line breaks"))
}

/// Asks for JSON, and passes on the call's forwarded key and its trace.
pub fn add_call_headers(headers: &mut HeaderMap, context: &Context) {
    headers.insert(ACCEPT, HeaderValue::from_static("application/json, */*;q=0.8"));
    if let Some(key) = context.idempotency_key {
        let key = utf8_percent_encode(key, CONTROLS).to_string();
        headers.insert("idempotency-key", key.try_into().expect("encoded as visible ASCII"));
    }
    for (name, value) in context.trace_headers() {
        headers.extend(value.parse().ok().map(|value: HeaderValue| (HeaderName::from_static(name), value)));
    }
}

fn compile_header(name: &str, value: &Value) -> Result<(HeaderName, JsonTemplate), String> {
    let name = HeaderName::try_from(name).map_err(|_| "a header's name has letters, digits and `-`")?;
    if [CONTENT_LENGTH, TRANSFER_ENCODING, CONNECTION].contains(&name) {
        return Err("the gateway sets this header; remove it".into());
    }
    // A YAML block ends with a line break that its author does not mean to send.
    let value = value.as_str().map_or_else(|| value.clone(), |text| text.trim().into());
    let tree = JsonTemplate::compile(&value).map_err(|error| error.to_string())?;
    if name == HOST && !are_set_by_operator(&tree.variables()) {
        return Err("it chooses the server, so it may use only `settings` and `secrets`".into());
    }
    Ok((name, tree))
}
