//! The address and the headers of a remote MCP server or an OpenAPI service, which only the operator's values decide.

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

/// A request with no body, and with the manifest's headers.
pub fn request(
    client: &Client,
    method: Method,
    url: Url,
    headers: &HeaderTemplates,
    scope: &TemplateScope,
) -> Result<Request, BuildError> {
    let mut request = Request::new(client, method, url)?;
    headers.render_into(&mut request.headers, |tree| render(tree, scope))?;
    Ok(request)
}
