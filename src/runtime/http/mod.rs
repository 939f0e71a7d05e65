//! The executor of `http` skills.
//!
//! `request_template` renders a manifest into a `Request`, and `exchange` sends that and reads the response. Neither
//! `exchange` nor `body_encoding` knows of templates, so they serve the OpenAPI executor too.

pub mod body;
pub mod body_encoding;
pub mod body_reader;
mod body_template;
pub mod content;
pub mod decompress;
pub mod endpoint;
pub mod error;
pub mod exchange;
pub mod file_name;
pub mod file_values;
pub mod headers;
pub mod multipart;
pub mod redirect;
pub mod request;
mod request_template;
mod response;
pub mod status;
pub mod url_template;
mod variables;

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, RwLock},
};

use futures_util::future::BoxFuture;

use self::{error::BuildError, request_template::RequestTemplate};
use crate::{
    config::Limits,
    executor::{Attempt, Executor, Outcome},
    skill::{Diagnostic, Run, Skill},
};

pub struct HttpExecutor {
    client: reqwest::Client,
    limits: Limits,
    /// The compiled request of each skill, by revision.
    templates: RwLock<HashMap<String, Arc<RequestTemplate>>>,
}

impl Executor for HttpExecutor {
    /// Compiles the request's templates for later calls.
    fn prepare<'a>(&'a self, skill: &'a Arc<Skill>) -> BoxFuture<'a, Vec<Diagnostic>> {
        Box::pin(async move { self.compile(skill).map_or_else(|error| vec![error], |(_, warnings)| warnings) })
    }

    fn run<'a>(&'a self, skill: &'a Arc<Skill>, attempt: Attempt<'a>) -> BoxFuture<'a, Outcome> {
        Box::pin(self.send(skill, attempt))
    }

    fn retain(&self, live_revisions: &HashSet<String>) {
        self.templates.write().unwrap().retain(|revision, _| live_revisions.contains(revision));
    }
}

impl HttpExecutor {
    /// `client` must neither follow redirects nor retry.
    pub fn new(client: reqwest::Client, limits: &Limits) -> Self {
        Self { client, limits: limits.clone(), templates: RwLock::default() }
    }

    fn compile(&self, skill: &Skill) -> Result<(Arc<RequestTemplate>, Vec<Diagnostic>), Diagnostic> {
        let Run::Http(request) = &skill.run else { unreachable!("this executor gets only `http` skills") };
        let (template, warnings) = RequestTemplate::compile(skill, request)?;
        let template = Arc::new(template);
        self.templates.write().unwrap().insert(skill.revision.clone(), template.clone());
        Ok((template, warnings))
    }

    async fn send(&self, skill: &Skill, attempt: Attempt<'_>) -> Outcome {
        let cached = self.templates.read().unwrap().get(&skill.revision).cloned();
        let template = cached.map_or_else(|| self.compile(skill).map(|(template, _)| template), Ok);
        let render = || {
            let template = template.map_err(|diagnostic| BuildError::Setup(diagnostic.message))?;
            template.render(&self.client, skill, &attempt, &self.limits)
        };
        exchange::build_and_run(&self.client, render, skill, &attempt, &self.limits).await
    }
}
