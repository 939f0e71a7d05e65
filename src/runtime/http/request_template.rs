//! Checks and compiles the request in a manifest once, and renders it for each call.

use std::collections::BTreeSet;

use reqwest::Method;

use super::{
    body_encoding::form_pairs,
    body_template::BodyTemplate,
    error::{BuildError, RULE, invalid_key, refuse_per_call_secrets},
    file_values::{self, FileValues},
    headers::{HeaderTemplates, add_call_headers},
    request::{Request, check_url_size},
    url_template::UrlTemplate,
    variables::{is_argument, parameter_name},
};
use crate::{
    config::Limits,
    executor::Attempt,
    json::JsonText,
    skill::{Diagnostic, HttpRequest, Skill},
    template::{self, JsonTemplate, TemplateScope},
    text,
};

const ROOT_VARIABLES: [&str; 4] = ["params", "secrets", "settings", "context"];
const CONTEXT_FIELDS: [&str; 8] =
    ["invocation_id", "idempotency_key", "caller", "project", "on_behalf_of", "claims", "conversation_id", "attempt"];

pub struct RequestTemplate {
    method: Method,
    url: UrlTemplate,
    query: JsonTemplate,
    headers: HeaderTemplates,
    body: Option<BodyTemplate>,
    /// Whether the templates read nothing but arguments. A call then does not pay for serializing its context.
    reads_only_params: bool,
    /// The secrets that choose the server.
    server_secrets: BTreeSet<String>,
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
            headers: HeaderTemplates::compile(&request.headers)
                .map_err(|(name, problem)| invalid_key(&format!("headers.{name}"), problem))?,
            body: BodyTemplate::compile(request, &skill.parameters)?,
            reads_only_params: false,
            server_secrets: BTreeSet::new(),
        };
        compiled.server_secrets = compiled.url.secrets_in_origin().chain(compiled.headers.secrets_in_host()).collect();
        compiled.reads_only_params = compiled.variables().iter().all(|path| is_argument(path));
        compiled.refuse_files_outside_body(skill)?;
        let mut warnings: Vec<_> = compiled.variables().iter().filter_map(|path| check_variable(skill, path)).collect();
        warnings.extend(compiled.body.as_ref().and_then(BodyTemplate::warning));
        match warnings.iter().find(|diagnostic| diagnostic.is_error()) {
            Some(error) => Err(error.clone()),
            None => Ok((compiled, warnings)),
        }
    }

    fn refuse_files_outside_body(&self, skill: &Skill) -> Result<(), Diagnostic> {
        let refuse = |key: &str, paths| file_values::refuse_in(key, paths, &skill.parameters);
        refuse("url", template::inserted_paths_of(&self.url.parts))?;
        refuse("query", self.query.inserted_paths())?;
        self.headers.0.iter().try_for_each(|(name, tree)| refuse(&format!("headers.{name}"), tree.inserted_paths()))
    }

    fn variables(&self) -> BTreeSet<String> {
        let trees = self.headers.0.iter().map(|(_, tree)| tree).chain(self.body.iter().map(|body| &body.tree));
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
        refuse_per_call_secrets(&self.server_secrets, &attempt.context)?;
        let context = if self.reads_only_params { JsonText::NULL } else { JsonText::of(&attempt.context) };
        let part = |name| context.slice(context.view().field(name));
        let (files, params) = FileValues::expand(&skill.parameters, attempt.arguments, attempt.host.given_files())?;
        let values = [params, part("secrets"), part("settings"), context.clone()];
        let scope = TemplateScope::new(ROOT_VARIABLES.into_iter().zip(values), limits);
        let is_optional = |path: &str| parameter_name(path).is_some_and(|name| skill.parameters.declares(name));
        let render = |tree: &JsonTemplate| {
            tree.render(&scope, &is_optional)
                .map_err(|error| BuildError::from_template(error, &tree.variables(), &scope))
        };

        let check_size =
            |url: &url::Url| check_url_size(url.as_str().len()).map_err(|it| BuildError::Value(self.variables(), it));
        let mut url = self.url.render(&scope)?;
        for (name, value) in form_pairs(&render(&self.query)?.unwrap_or_default()) {
            url.query_pairs_mut().append_pair(&name, &value);
            check_size(&url)?;
        }
        check_size(&url)?;
        files.refuse_in(url.as_str(), "its URL")?;

        let mut request = Request::new(client, self.method.clone(), url)?;
        add_call_headers(&mut request.headers, &attempt.context);
        self.headers.render_into(&mut request.headers, |tree| {
            let value = render(tree)?;
            value.iter().try_for_each(|value| files.refuse_in(value.json(), "a header"))?;
            Ok(value)
        })?;
        if let Some(template) = &self.body
            && let Some(value) = render(&template.tree)?
        {
            request.body = Some(template.encode(value, &mut request.headers, &files, limits)?);
        }
        Ok(request)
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
            let near = text::nearest(name, skill.parameters.visible_names(), 1);
            let message = format!("`run.http` uses `{path}`, which `parameters` does not list");
            Some(Diagnostic::warning("unknown-parameter", message).hint(match near.first() {
                Some(near) => format!("did you mean `params.{near}`?"),
                None => "a call without it will be refused".into(),
            }))
        }
        ("params", _) => file_values::check_field(path, &skill.parameters),
        _ => None,
    }
}
