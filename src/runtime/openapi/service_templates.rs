//! The templates in the `from` of an OpenAPI service, compiled.

use std::collections::BTreeSet;

use serde_json::{Map, Value};
use url::Url;

use crate::{
    openapi::{DocumentSource, Operation},
    runtime::http::{endpoint, error::BuildError, headers::HeaderTemplates, url_template::UrlTemplate},
    skill::{Diagnostic, Run, Skill},
    template::{JsonTemplate, TemplateScope},
};

pub struct ServiceTemplates {
    /// The document's address, unless it is a file.
    pub document: Option<UrlTemplate>,
    pub url: Option<UrlTemplate>,
    pub headers: HeaderTemplates,
    pub security: JsonTemplate,
    pub arguments: JsonTemplate,
    /// Whether the headers tell who is asking.
    pub reads_context: bool,
}

impl ServiceTemplates {
    pub fn compile(skill: &Skill) -> Result<Self, Diagnostic> {
        let Run::OpenApi(service) = &skill.run else { unreachable!("only an OpenAPI service has these") };
        endpoint::require_network(skill)?;
        let tree = |key, values: &Map<String, Value>| {
            JsonTemplate::compile(&values.clone().into()).map_err(|error| endpoint::invalid_key(key, error))
        };
        Ok(Self {
            document: match &service.document {
                DocumentSource::Url(url) => Some(endpoint::compile_url("openapi", url)?),
                DocumentSource::File(_) => None,
            },
            url: service.url.as_ref().map(|url| endpoint::compile_url("url", url)).transpose()?,
            headers: endpoint::compile_headers(&service.headers)?,
            security: tree("security", &service.security)?,
            arguments: tree("arguments", &service.arguments)?,
            reads_context: endpoint::reads_context(&service.headers),
        })
    }

    /// The secrets that choose the server.
    pub fn server_secrets(&self) -> BTreeSet<String> {
        let url = self.url.as_ref().or(self.document.as_ref());
        url.into_iter().flat_map(UrlTemplate::secrets_in_origin).chain(self.headers.secrets_in_host()).collect()
    }

    /// The address that the operation's path is added to.
    pub fn base_url(&self, operation: &Operation, scope: &TemplateScope) -> Result<Url, BuildError> {
        let server = operation.server.as_deref().unwrap_or_default();
        match (&self.url, &self.document) {
            (Some(url), _) => url.render(scope),
            (None, Some(document)) => {
                crate::openapi::server_beside(&document.render(scope)?, server).map_err(BuildError::Setup)
            }
            (None, None) => Ok(server.parse().expect("a file's server was checked when it was read")),
        }
    }
}
