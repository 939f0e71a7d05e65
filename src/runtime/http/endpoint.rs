//! The address and the headers of a remote MCP server or an OpenAPI service, which no argument goes into.

use reqwest::{Client, Method};
use serde_json::{Map, Value};
use url::Url;

use super::{error::BuildError, headers::HeaderTemplates, request::Request, url_template::UrlTemplate};
use crate::{
    json::JsonText,
    skill::{Diagnostic, Skill},
    template::{JsonTemplate, TemplateScope},
};

pub fn invalid_key(key: &str, problem: impl std::fmt::Display) -> Diagnostic {
    Diagnostic::error("invalid-from", format!("`{key}` in `from` is wrong: {problem}"))
}

pub fn require_network(skill: &Skill) -> Result<(), Diagnostic> {
    let error =
        Diagnostic::error("invalid-from", "its service is reached over the network, but it has `network: false`");
    if skill.permissions.network { Ok(()) } else { Err(error.hint("remove `network: false` from `permissions`")) }
}

pub fn compile_url(key: &str, source: &str) -> Result<UrlTemplate, Diagnostic> {
    UrlTemplate::compile(source).map_err(|problem| invalid_key(key, problem))
}

pub fn compile_headers(headers: &Map<String, Value>) -> Result<HeaderTemplates, Diagnostic> {
    HeaderTemplates::compile(headers).map_err(|(name, problem)| invalid_key(&format!("headers.{name}"), problem))
}

/// Renders a template in which every variable must have a value.
pub fn render(tree: &JsonTemplate, scope: &TemplateScope) -> Result<Option<JsonText>, BuildError> {
    tree.render(scope, &|_| false).map_err(|error| BuildError::from_template(error, &tree.variables(), scope))
}

/// Whether any of the headers tells who is asking. It errs towards yes, which only costs a little.
pub fn reads_context(headers: &Map<String, Value>) -> bool {
    headers.values().filter_map(Value::as_str).any(|text| text.contains('{') && text.contains("context"))
}

/// A request with no body, and with the manifest's headers. No end user is asking when a source is listed, so a header
/// that needs the context or a user's credential is left out then.
pub fn request(
    client: &Client,
    method: Method,
    url: Url,
    headers: &HeaderTemplates,
    scope: &TemplateScope,
) -> Result<Request, BuildError> {
    let mut request = Request::new(client, method, url)?;
    let is_absent = |path: &String| match path.split('.').collect::<Vec<_>>()[..] {
        ["context", ..] => scope.get("context").is_none_or(|context| context.is_null()),
        ["secrets", name, ..] => scope.get(&format!("secrets.{name}")).is_none(),
        _ => false,
    };
    let render =
        |tree: &JsonTemplate| if tree.variables().iter().any(is_absent) { Ok(None) } else { render(tree, scope) };
    headers.render_into(&mut request.headers, render)?;
    Ok(request)
}
