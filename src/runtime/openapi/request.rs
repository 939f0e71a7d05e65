//! Builds an operation's request from a call's arguments, as its document describes it.

use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use regex::{Captures, Regex};
use reqwest::{
    Client,
    header::{ACCEPT, COOKIE, HeaderMap, HeaderName},
};
use url::Url;

use super::{body::BodyWriter, service_templates::ServiceTemplates};
use crate::{
    config::Limits,
    executor::Attempt,
    json::{JsonText, JsonView},
    openapi::{CredentialForm, Location, Operation, Placement, ValueSource, Written, split_at_placeholder},
    runtime::{
        http::{
            endpoint,
            error::{BuildError, refuse_per_call_secrets},
            file_values::FileValues,
            headers::{add_call_headers, header_value},
            request::{Request, check_url_size},
            url_template::{encode, is_empty_or_dot_segment},
        },
        operator_values::OperatorValues,
    },
    skill::{RemoteTarget, Skill},
    template::{TemplateScope, text_of},
    text::pattern,
};

/// What `allowReserved` still escapes, since a value could otherwise end itself or add a parameter.
const ESCAPED_DESPITE_ALLOW_RESERVED: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'#').add(b'&').add(b'+').add(b';');
/// What a cookie's value cannot hold. Tokens often have `=`, `+` and `/`, which servers do not decode there.
const ESCAPED_IN_COOKIES: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b',').add(b';').add(b'\\');

pub struct RequestBuilder<'a> {
    operation: &'a Operation,
    templates: &'a ServiceTemplates,
    attempt: &'a Attempt<'a>,
    limits: &'a Limits,
    scope: TemplateScope<'static>,
    /// The call's arguments, with an object for each file.
    arguments: JsonText,
    files: FileValues<'a>,
    /// The manifest's `arguments`.
    fixed: JsonText,
    key: JsonText,
}

/// The parts of a request that several parameters add to.
#[derive(Default)]
struct Parts {
    query: Vec<Written>,
    cookies: Vec<Written>,
    headers: HeaderMap,
}

impl<'a> RequestBuilder<'a> {
    pub fn new(
        skill: &'a Skill,
        templates: &'a ServiceTemplates,
        attempt: &'a Attempt,
        limits: &'a Limits,
    ) -> Result<Self, BuildError> {
        let Some(RemoteTarget::Operation(operation)) = skill.function.as_ref().and_then(|it| it.target.as_ref()) else {
            unreachable!("this executor gets only operations")
        };
        if attempt.context.per_call_secrets().next().is_some() {
            refuse_per_call_secrets(&templates.server_secrets(), &attempt.context)?;
        }
        let scope = OperatorValues::of_call(&attempt.context, templates.reads_context).scope(limits);
        let (files, arguments) = FileValues::expand(&skill.parameters, attempt.arguments, attempt.host.given_files())?;
        let fixed = endpoint::render(&templates.arguments, &scope)?.unwrap_or_default();
        let key = JsonText::of(attempt.context.idempotency_key.unwrap_or(attempt.context.invocation_id));
        Ok(Self { operation, templates, attempt, limits, scope, arguments, files, fixed, key })
    }

    pub fn build(&self, client: &Client) -> Result<Request, BuildError> {
        let (operation, mut parts) = (self.operation, Parts::default());
        add_call_headers(&mut parts.headers, &self.attempt.context);
        parts.headers.extend(operation.accept.as_ref().and_then(|it| Some((ACCEPT, it.parse().ok()?))));
        for parameter in operation.parameters.iter().filter(|it| it.location != Location::Path) {
            self.add_parameter(parameter, &mut parts)?;
        }
        self.add_credentials(&mut parts)?;

        let method = operation.method.parse().map_err(|_| BuildError::Setup("its method is not one of HTTP".into()))?;
        let mut request = Request::new(client, method, self.url(&parts.query)?)?;
        request.headers.extend(parts.headers);
        self.templates.headers.render_into(&mut request.headers, |tree| endpoint::render(tree, &self.scope))?;
        if !parts.cookies.is_empty() {
            let stated = request.headers.get(COOKIE).map(|it| String::from_utf8_lossy(it.as_bytes()).into_owned());
            let cookies: Vec<_> = stated.into_iter().chain(parts.cookies.iter().map(as_pair)).collect();
            request.headers.insert(COOKIE, header_value(&COOKIE, cookies.join("; ")).map_err(BuildError::Argument)?);
        }
        if let Some(plan) = &operation.body {
            let writer = BodyWriter { plan, files: &self.files, limits: self.limits, fixed: self.fixed.view() };
            let value_of = |source: &ValueSource, name: &str| self.value_of(source, name);
            let value = writer.gather(&operation.parameters, self.arguments.view(), &value_of)?;
            request.body = value.map(|value| writer.write(value, &mut request.headers)).transpose()?;
        }
        Ok(request)
    }

    fn value_of(&self, source: &ValueSource, name: &str) -> Option<JsonView<'_>> {
        match source {
            ValueSource::Argument(argument) => self.arguments.view().get(argument),
            ValueSource::Manifest => self.fixed.view().get(name).filter(|value| !value.is_null()),
            ValueSource::IdempotencyKey => Some(self.key.view()),
        }
    }

    /// A parameter's value, which is null if the call has none.
    fn parameter_value(&self, parameter: &Placement) -> Result<JsonView<'_>, BuildError> {
        let value = self.value_of(&parameter.source, &parameter.name).unwrap_or(JsonView::NULL);
        self.files.refuse_in(value.json(), "a parameter")?;
        check_url_size(value.json().len())
            .map_err(|_| BuildError::Argument(format!("`{}` is too long", parameter.name)))?;
        Ok(value)
    }

    fn add_parameter(&self, parameter: &Placement, parts: &mut Parts) -> Result<(), BuildError> {
        let (Placement { name, style, .. }, value) = (parameter, self.parameter_value(parameter)?);
        let fields = |escape: &dyn Fn(&str) -> String| {
            let fields = style.fields(name, value, escape);
            // An exploded object names its own fields, and must not bring one that the operator sets.
            match fields.iter().find(|(field, _)| *field != escape(name) && self.is_operators(field)) {
                Some((field, _)) => Err(BuildError::Argument(format!("`{name}` may not set `{field}`"))),
                None => Ok(fields),
            }
        };
        match parameter.location {
            _ if value.is_null() => {}
            Location::Cookie => parts.cookies.extend(fields(&|text| escape_cookie(&text.replace('%', "%25")))?),
            Location::Header => {
                parts.set_header(name, style.text(name, value, &str::to_owned), BuildError::Argument)?
            }
            _ if parameter.allows_reserved && !value.is_object() => parts.query.extend(fields(&escape_but_reserved)?),
            _ => parts.query.extend(fields(&encode)?),
        }
        Ok(())
    }

    fn is_operators(&self, field: &str) -> bool {
        let credentials = self.operation.credentials.iter().map(|it| it.name.as_str().into());
        credentials.chain(self.fixed.view().entries().map(|(name, _)| name)).any(|name| encode(&name) == field)
    }

    fn add_credentials(&self, parts: &mut Parts) -> Result<(), BuildError> {
        let values = endpoint::render(&self.templates.security, &self.scope)?.unwrap_or_default();
        for credential in &self.operation.credentials {
            let value = text_of(values.view().field(&credential.scheme));
            let value = match &credential.form {
                CredentialForm::Bare => value,
                CredentialForm::Basic => format!("Basic {}", BASE64_STANDARD.encode(value)),
                CredentialForm::After(word) if value.starts_with(&format!("{word} ")) => value,
                CredentialForm::After(word) => format!("{word} {value}"),
            };
            match credential.location {
                Location::Query => parts.query.push((encode(&credential.name), encode(&value))),
                Location::Cookie => parts.cookies.push((credential.name.clone(), escape_cookie(&value))),
                _ => parts.set_header(&credential.name, value, BuildError::Setup)?,
            }
        }
        Ok(())
    }

    /// Only the path and the query are set, so nothing in the document or the arguments can change the origin.
    fn url(&self, query: &[Written]) -> Result<Url, BuildError> {
        let mut url = self.templates.base_url(self.operation, &self.scope)?;
        let (template, own_query) = self.operation.path.split_once('?').unwrap_or((&self.operation.path, ""));
        url.set_path(&format!("{}{}", url.path().trim_end_matches('/'), self.fill_path(template)?));
        let stated = [url.query().unwrap_or_default(), &self.fill_path(own_query)?].map(String::from);
        let query: Vec<_> = stated.into_iter().filter(|it| !it.is_empty()).chain(query.iter().map(as_pair)).collect();
        url.set_query((!query.is_empty()).then(|| query.join("&")).as_deref());
        check_url_size(url.as_str().len()).map_err(BuildError::Argument)?;
        Ok(url)
    }

    fn fill_path(&self, mut template: &str) -> Result<String, BuildError> {
        let (mut path, mut offsets) = (String::new(), Vec::new());
        while let Some((before, name, after)) = split_at_placeholder(template) {
            let mut parameters = self.operation.parameters.iter();
            let parameter = parameters.find(|it| it.location == Location::Path && it.name == name);
            let parameter =
                parameter.ok_or_else(|| BuildError::Setup("its path has a parameter with no name".into()))?;
            path.push_str(before);
            let value = parameter.style.text(name, self.parameter_value(parameter)?, &encode);
            offsets.push((path.len(), name, value.is_empty()));
            path.push_str(&value);
            template = after;
        }
        path.push_str(template);
        match offsets.into_iter().find(|(at, _, is_empty)| *is_empty || is_empty_or_dot_segment(&path, *at)) {
            Some((_, name, _)) => Err(BuildError::Argument(format!(
                "`{name}` is part of a URL's path, so it cannot be empty, `.` or `..`"
            ))),
            None => Ok(path),
        }
    }
}

impl Parts {
    /// `blame` makes the error for a value that no header can hold.
    fn set_header(&mut self, name: &str, value: String, blame: fn(String) -> BuildError) -> Result<(), BuildError> {
        let name =
            HeaderName::try_from(name).map_err(|_| BuildError::Setup(format!("`{name}` cannot name a header")))?;
        self.headers.insert(&name, header_value(&name, value).map_err(blame)?);
        Ok(())
    }
}

/// An escape that the text has already stays as it is, and any other `%` is escaped.
fn escape_but_reserved(text: &str) -> String {
    static PERCENT: LazyLock<Regex> = LazyLock::new(|| pattern("%([0-9A-Fa-f]{2})?"));
    let text =
        PERCENT.replace_all(text, |found: &Captures| format!("%{}", found.get(1).map_or("25", |it| it.as_str())));
    utf8_percent_encode(&text, ESCAPED_DESPITE_ALLOW_RESERVED).to_string()
}

fn escape_cookie(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED_IN_COOKIES).to_string()
}

fn as_pair((name, value): &Written) -> String {
    format!("{name}={value}")
}
