//! Reads an OpenAPI document, and those that it refers to, from the skill's files or from its own origin.

use std::{fs::File, io::Read, sync::Arc};

use reqwest::{Client, Method};
use serde_json::Value;
use url::Url;

use super::service_templates::ServiceTemplates;
use crate::{
    client,
    config::Config,
    memory::{Deadline, Memory},
    openapi::{self, Credential, DocumentSource, Documents, Operation, Service},
    runtime::{
        http::{
            body_reader::{BodyReader, Interruption, ReadError},
            endpoint,
            error::BuildError,
            redirect,
            request::Request,
        },
        operator_values::OperatorValues,
    },
    skill::{Diagnostic, Run, Skill, collection::Definition},
    task::blocking,
    text::clip,
    trust::Sender,
};

const RULE: &str = "invalid-openapi";

/// Cuts the document into the definitions of its operations.
pub async fn definitions(documents: Documents, service: Arc<Service>) -> Result<Vec<Definition>, Diagnostic> {
    blocking(move || {
        let schemes = documents.security_schemes();
        let usable: Vec<_> = schemes.iter().filter_map(|(name, it)| Some(Credential::of(name, it)?.scheme)).collect();
        if let Some(unknown) = service.security.keys().find(|name| !usable.contains(name)) {
            let error =
                endpoint::invalid_key("security", format!("the document has no scheme `{}`", clip(unknown, 80)));
            return Err(error.hint(format!("use `headers`, or one of its schemes: {}", clip(&usable.join(", "), 300))));
        }
        let excerpts = documents.excerpts().map_err(|problem| unusable(&service, &problem))?;
        if let Some(unused) = unused_argument(&excerpts, &service) {
            let error = endpoint::invalid_key("arguments", format!("no operation has `{}`", clip(unused, 80)));
            return Err(
                error.hint("name a parameter, or a property at the top of a body; a credential goes in `headers`")
            );
        }
        Ok(excerpts.into_iter().map(|(name, excerpt)| Definition { name, json: excerpt.into() }).collect())
    })
    .await
}

/// A name in the manifest's `arguments` that fixes nothing. The value that it was meant for would be the model's to choose.
fn unused_argument<'a>(excerpts: &[(String, Value)], service: &'a Service) -> Option<&'a str> {
    let mut unused = Vec::from_iter(service.arguments.keys().map(String::as_str));
    for (_, excerpt) in excerpts {
        if unused.is_empty() {
            break;
        }
        match Operation::read(excerpt, service) {
            Ok(described) => unused.retain(|name| described.operation.fixed_names().all(|fixed| fixed != *name)),
            // The name may be meant for this operation, which fails alone.
            Err(_) => {
                let text = excerpt.to_string();
                unused.retain(|name| !text.contains(name));
            }
        }
    }
    unused.first().copied()
}

pub async fn read_documents(
    skill: &Arc<Skill>,
    values: &OperatorValues,
    client: &Client,
    config: &Config,
) -> Result<Documents, Diagnostic> {
    let Run::OpenApi(service) = &skill.run else { unreachable!("only an OpenAPI service has a document") };
    let templates = ServiceTemplates::compile(skill)?;
    let memory = Memory::for_config(config);
    let (timeout, room) = (config.workers.start_timeout, config.limits.definitions.as_u64());
    let mut reader = DocumentReader {
        skill,
        client,
        config,
        first: None,
        deadline: Deadline::after(timeout, &memory),
        memory,
        room,
    };
    let address = match &service.document {
        DocumentSource::File(file) => Documents::address_of(file),
        DocumentSource::Url(_) => {
            let request = first_request(&templates, values, client, config);
            reader.first.insert(request.map_err(|error| endpoint::invalid_key("openapi", error.problem()))?).url.clone()
        }
    };
    let document = reader.read(&address).await.map_err(|problem| match reader.first.is_some() {
        true => {
            Diagnostic::error("source-unreachable", format!("cannot read the OpenAPI document: {problem}")).transient()
        }
        false => unusable(service, &problem),
    });
    let (document, found_at) = document?;
    let mut documents = Documents::new(found_at.clone(), document).map_err(|problem| unusable(service, &problem))?;
    documents.note_address(&address, found_at);
    while let Some(wanted) = documents.next_wanted() {
        let document = reader.read(&wanted).await.map(|(document, found_at)| {
            documents.note_address(&wanted, found_at);
            document
        });
        documents.add(wanted, document);
    }
    Ok(documents)
}

fn unusable(service: &Service, problem: &str) -> Diagnostic {
    let error = Diagnostic::error(RULE, format!("the OpenAPI document cannot be used: {problem}"));
    if let DocumentSource::File(file) = &service.document { error.at(file, None) } else { error }
}

/// The manifest's headers are for the service, so a document that is kept elsewhere is fetched without them.
fn first_request(
    templates: &ServiceTemplates,
    values: &OperatorValues,
    client: &Client,
    config: &Config,
) -> Result<Request, BuildError> {
    let scope = values.scope(&config.limits);
    let url = templates.document.as_ref().expect("the document is remote").render(&scope)?;
    let service = templates.url.as_ref().map(|service| service.render(&scope)).transpose()?;
    match service.is_none_or(|service| service.origin() == url.origin()) {
        true => endpoint::request(client, Method::GET, url, &templates.headers, &scope),
        false => Request::new(client, Method::GET, url),
    }
}

struct DocumentReader<'a> {
    skill: &'a Skill,
    client: &'a Client,
    config: &'a Config,
    /// The request for a remote document, whose headers those for the others get too.
    first: Option<Request>,
    deadline: Deadline,
    memory: Memory,
    /// How many more bytes may be read.
    room: u64,
}

impl DocumentReader<'_> {
    /// The document, and its address after any redirects.
    async fn read(&mut self, address: &Url) -> Result<(Value, Url), String> {
        let (bytes, found_at) = match &self.first {
            Some(first) => {
                self.fetch(Request {
                    method: Method::GET,
                    url: address.clone(),
                    headers: first.headers.clone(),
                    body: None,
                })
                .await?
            }
            None => (self.read_file(address).await?, address.clone()),
        };
        let limit = self.config.limits.definitions;
        let left = self.room.checked_sub(bytes.len() as u64);
        self.room = left.ok_or_else(|| format!("it is larger than {limit} (the `limits.definitions` setting)"))?;
        Ok((blocking(move || openapi::parse(bytes)).await?, found_at))
    }

    /// Only a name that the snapshot lists has a path, so no reference reads anything else.
    async fn read_file(&self, address: &Url) -> Result<Vec<u8>, String> {
        let path = Documents::file_at(address).and_then(|file| self.skill.snapshot.file(&file));
        let (path, room, mut bytes) = (path.ok_or("the skill has no such file")?, self.room, Vec::new());
        let read = move || File::open(path)?.take(room + 1).read_to_end(&mut bytes).map(|_| bytes);
        blocking(read).await.map_err(|error| error.to_string())
    }

    async fn fetch(&self, mut request: Request) -> Result<(Vec<u8>, Url), String> {
        let too_slow = || "it did not arrive within `workers.start_timeout`".to_owned();
        Sender::Skill.label(&mut request.headers);
        for redirects in 0.. {
            let sent = self.client.get(request.url.clone()).headers(request.headers.clone()).send();
            let response = tokio::time::timeout_at(self.deadline.at, sent)
                .await
                .map_err(|_| too_slow())?
                .map_err(client::root_cause)?;
            let status = response.status();
            if redirect::is_redirect(status) {
                let followed = redirect::follow(&mut request, &response, redirects, false);
                followed.map_err(|refusal| format!("a redirect was not followed, because {refusal}"))?;
                continue;
            } else if !status.is_success() {
                return Err(format!("its server answered {status}"));
            }
            let (mut reader, mut bytes) = (BodyReader::new(response, self.deadline, &self.memory), Vec::new());
            return match reader.read_within(self.room, &mut bytes).await {
                Ok(_) => Ok((bytes, request.url)),
                Err(ReadError::Undecodable(error)) => Err(error.to_string()),
                Err(ReadError::Interrupted(Interruption::Transport(error))) => Err(client::root_cause(error)),
                Err(ReadError::Interrupted(Interruption::TimedOut)) => Err(too_slow()),
            };
        }
        unreachable!("redirects are limited")
    }
}
