//! Checks and compiles the request in a manifest once, and renders it for each call.

use std::{borrow::Cow, collections::BTreeSet};

use percent_encoding::{CONTROLS, utf8_percent_encode};
use reqwest::{
    Method, Request,
    header::{ACCEPT, CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, HOST, HeaderName, HeaderValue, TRANSFER_ENCODING},
};
use serde_json::{Value, json};
use url::form_urlencoded;

use super::{
    error::BuildError,
    url_template::UrlTemplate,
    variables::{are_set_by_operator, is_argument, parameter_name},
};
use crate::{
    config::Limits,
    executor::Attempt,
    json::{JsonKind, JsonText},
    skill::{Diagnostic, HttpRequest, Skill},
    template::{self, JsonTemplate, TemplateScope, text_of},
    text,
};

const RULE: &str = "invalid-http";
const ROOT_VARIABLES: [&str; 4] = ["params", "secrets", "settings", "context"];
const CONTEXT_FIELDS: [&str; 6] =
    ["invocation_id", "idempotency_key", "caller", "project", "conversation_id", "attempt"];
/// The HTTP library cannot send a URL that is much longer than this.
const MAX_URL_BYTES: usize = 65_000;

pub struct RequestTemplate {
    method: Method,
    url: UrlTemplate,
    query: JsonTemplate,
    headers: Vec<(HeaderName, JsonTemplate)>,
    body: Option<(JsonTemplate, BodyEncoding)>,
    /// Whether the templates read nothing but arguments. A call then does not pay for serializing its context.
    reads_only_params: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum BodyEncoding {
    Json,
    Form,
    Text,
}

impl RequestTemplate {
    /// Returns the compiled request with any warnings about it, or else the first error.
    pub fn compile(skill: &Skill, request: &HttpRequest) -> Result<(Self, Vec<Diagnostic>), Diagnostic> {
        if !skill.permissions.network {
            return Err(Diagnostic::error(RULE, "an `http` skill needs the network, but has `network: false`")
                .hint("remove `network: false` from `permissions`"));
        }
        let method = Method::from_bytes(request.method.trim().to_uppercase().as_bytes()).ok();
        let mut compiled = Self {
            method: method
                .filter(|method| method != Method::CONNECT)
                .ok_or_else(|| invalid_key("method", "it must be a method such as GET or POST"))?,
            url: UrlTemplate::compile(&request.url).map_err(|problem| invalid_key("url", problem))?,
            query: JsonTemplate::compile(&request.query.clone().into()).map_err(|error| invalid_key("query", error))?,
            headers: request
                .headers
                .iter()
                .map(|(name, value)| compile_header(name, value))
                .collect::<Result<_, _>>()?,
            body: compile_body(request)?,
            reads_only_params: false,
        };
        compiled.reads_only_params = compiled.variables().iter().all(|path| is_argument(path));
        let warnings = compiled.variables().iter().filter_map(|path| check_variable(skill, path)).collect::<Vec<_>>();
        match warnings.iter().find(|diagnostic| diagnostic.is_error()) {
            Some(error) => Err(error.clone()),
            None => Ok((compiled, warnings)),
        }
    }

    fn variables(&self) -> BTreeSet<String> {
        let trees = self.headers.iter().map(|(_, tree)| tree).chain(self.body.iter().map(|(tree, _)| tree));
        let mut variables = template::variables_of(&self.url.parts);
        variables.extend(trees.chain([&self.query]).flat_map(JsonTemplate::variables));
        variables
    }

    /// Builds the request for one attempt.
    pub fn render(
        &self,
        client: &reqwest::Client,
        skill: &Skill,
        attempt: &Attempt,
        limits: &Limits,
    ) -> Result<Request, BuildError> {
        let context = if self.reads_only_params { JsonText::NULL } else { JsonText::of(&attempt.context) };
        let part = |name| context.slice(context.view().field(name));
        let values = [attempt.arguments.clone(), part("secrets"), part("settings"), context.clone()];
        let scope = TemplateScope::new(ROOT_VARIABLES.into_iter().zip(values), limits);
        let is_optional = |path: &str| parameter_name(path).is_some_and(|name| skill.parameters.declares(name));
        let render = |tree: &JsonTemplate| {
            tree.render(&scope, &is_optional)
                .map_err(|error| BuildError::from_template(error, &tree.variables(), &scope))
        };

        let mut url = self.url.render(&scope)?;
        for (name, value) in form_pairs(&render(&self.query)?.unwrap_or_default()) {
            if url.as_str().len() > MAX_URL_BYTES {
                break;
            }
            url.query_pairs_mut().append_pair(&name, &value);
        }
        if url.as_str().len() > MAX_URL_BYTES {
            return Err(BuildError::Value(
                self.variables(),
                format!("the URL would be longer than {MAX_URL_BYTES} bytes"),
            ));
        }
        // The builder moves a URL's user and password into an `Authorization` header.
        let built = client.request(self.method.clone(), url).build();
        let mut request = built.map_err(|error| BuildError::Setup(error.without_url().to_string()))?;

        let headers = request.headers_mut();
        headers.insert(ACCEPT, HeaderValue::from_static("application/json, */*;q=0.8"));
        if let Some(key) = attempt.context.idempotency_key {
            let key = utf8_percent_encode(key, CONTROLS).to_string();
            headers.insert("idempotency-key", key.try_into().expect("encoded as visible ASCII"));
        }
        headers.extend(
            attempt
                .context
                .trace_headers()
                .filter_map(|(name, value)| Some((name.parse().ok()?, value.parse().ok()?)))
                .collect::<reqwest::header::HeaderMap>(),
        );
        for (name, tree) in &self.headers {
            let Some(value) = render(tree)?.filter(|value| !value.is_null()) else { continue };
            let value = HeaderValue::try_from(text_of(value.view())).map_err(|_| {
                let problem = format!("the `{name}` header cannot hold line breaks or other control characters");
                BuildError::Value(tree.variables(), problem)
            })?;
            headers.insert(name, value);
        }

        if let Some((tree, encoding)) = &self.body
            && let Some(body) = render(tree)?
        {
            headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
            let body = match encoding {
                BodyEncoding::Json => body.into_bytes(),
                BodyEncoding::Text => text_of(body.view()).into(),
                BodyEncoding::Form if !body.view().is_object() => {
                    return Err(BuildError::Value(tree.variables(), "a form must be an object of fields".into()));
                }
                BodyEncoding::Form => encode_form(&body, limits)?.into(),
            };
            *request.body_mut() = Some(body.into());
        } else if [Method::POST, Method::PUT, Method::PATCH].contains(&self.method) {
            // Some servers answer 411 to these methods when they come with no length.
            headers.insert(CONTENT_LENGTH, 0.into());
        }
        Ok(request)
    }
}

/// The diagnostic for a mistake under `run.http.KEY` in the manifest.
fn invalid_key(key: &str, problem: impl std::fmt::Display) -> Diagnostic {
    Diagnostic::error(RULE, format!("`run.http.{key}` is wrong: {problem}"))
}

fn compile_header(name: &str, value: &Value) -> Result<(HeaderName, JsonTemplate), Diagnostic> {
    let key = format!("headers.{name}");
    let name =
        HeaderName::try_from(name).map_err(|_| invalid_key(&key, "a header's name has letters, digits and `-`"))?;
    if [CONTENT_LENGTH, TRANSFER_ENCODING, CONNECTION].contains(&name) {
        return Err(invalid_key(&key, "the gateway sets this header; remove it"));
    }
    // A YAML block ends with a line break that its author does not mean to send.
    let value = value.as_str().map_or_else(|| value.clone(), |text| text.trim().into());
    let tree = JsonTemplate::compile(&value).map_err(|error| invalid_key(&key, error))?;
    if name == HOST && !are_set_by_operator(&tree.variables()) {
        return Err(invalid_key(&key, "it chooses the server, so it may use only `settings` and `secrets`"));
    }
    Ok((name, tree))
}

/// Compiles the body, if there is one, and chooses its encoding by the `Content-Type` header.
fn compile_body(request: &HttpRequest) -> Result<Option<(JsonTemplate, BodyEncoding)>, Diagnostic> {
    let is_get = request.method.trim().eq_ignore_ascii_case("GET");
    let body = request.body.as_ref().filter(|body| !(body.is_null() || is_get && **body == json!({})));
    let Some(body) = body else { return Ok(None) };
    let tree = JsonTemplate::compile(body).map_err(|error| invalid_key("body", error))?;

    let content_type = request.headers.iter().find(|(name, _)| CONTENT_TYPE == name.as_str());
    let encoding = match content_type.and_then(|(_, value)| value.as_str()).map(str::to_lowercase) {
        Some(name) if name.contains("x-www-form-urlencoded") => BodyEncoding::Form,
        Some(name) if !name.contains("json") => BodyEncoding::Text,
        _ => BodyEncoding::Json,
    };
    let is_text = matches!(&tree, JsonTemplate::Template(template) if template.whole_expression().is_none());
    match encoding {
        _ if is_text && tree.variables().is_empty() => Ok(Some((tree, BodyEncoding::Text))),
        BodyEncoding::Json | BodyEncoding::Form if is_text => {
            Err(invalid_key("body", "a value placed in JSON or form text could add fields of its own")
                .hint("write the body as a mapping, or set a `Content-Type` such as text/plain"))
        }
        _ => Ok(Some((tree, encoding))),
    }
}

fn check_variable(skill: &Skill, path: &str) -> Option<Diagnostic> {
    let mut names = path.split('.');
    let unknown = |accepted: &[&str]| {
        let message = format!("`run.http` uses `{path}`, which is not defined");
        Diagnostic::error(RULE, message).hint(format!("use one of: {}", accepted.join(", ")))
    };
    match (names.next()?, names.next()) {
        (root, _) if !ROOT_VARIABLES.contains(&root) => Some(unknown(&ROOT_VARIABLES)),
        ("context", Some(name)) if !CONTEXT_FIELDS.contains(&name) && !["secrets", "settings"].contains(&name) => {
            Some(unknown(&CONTEXT_FIELDS))
        }
        ("secrets", Some(name)) if !skill.secrets.iter().any(|secret| secret == name) => {
            Some(unknown(&[]).hint(format!("add `{name}` to the manifest's `secrets`")))
        }
        // This is only a warning, since a schema may accept more than it lists.
        ("params", Some(name)) if !skill.parameters.declares(name) => {
            let declared = skill.parameters.visible()["properties"].as_object();
            let near = text::nearest(name, declared.iter().flat_map(|map| map.keys()).map(String::as_str), 1);
            let message = format!("`run.http` uses `{path}`, which `parameters` does not list");
            Some(Diagnostic::warning("unknown-parameter", message).hint(match near.first() {
                Some(near) => format!("did you mean `params.{near}`?"),
                None => "a call without it will be refused".into(),
            }))
        }
        _ => None,
    }
}

/// Turns an object into query or form fields. An array repeats its name, and null is left out.
fn form_pairs(fields: &JsonText) -> impl Iterator<Item = (Cow<'_, str>, String)> {
    fields.view().entries().flat_map(|(name, value)| {
        let values = value.items().chain((value.kind() != JsonKind::Array).then_some(value));
        values.filter(|value| !value.is_null()).map(move |value| (name.clone(), text_of(value)))
    })
}

/// A form repeats a name for each item of a list, so it can be far larger than its JSON.
fn encode_form(fields: &JsonText, limits: &Limits) -> Result<String, BuildError> {
    let mut form = String::new();
    for (name, value) in form_pairs(fields) {
        form_urlencoded::Serializer::for_suffix(&mut form, 0).append_pair(&name, &value);
        // Percent-encoding alone can triple a text.
        if form.len() as u64 > limits.request_body.as_u64().saturating_mul(3) {
            return Err(BuildError::TooLarge(template::Error::TooLarge));
        }
    }
    Ok(form)
}
