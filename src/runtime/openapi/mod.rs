//! The executor of an OpenAPI service's operations. It builds each request, and sends it as an `http` skill's is sent.

mod body;
mod document;
mod request;
mod service_templates;

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, RwLock},
};

pub use document::{definitions, read_documents};
use futures_util::future::BoxFuture;
use request::RequestBuilder;
use service_templates::ServiceTemplates;

use super::http::{error::BuildError, exchange};
use crate::{
    config::Limits,
    executor::{Attempt, Executor, Outcome},
    skill::{Diagnostic, Skill},
};

pub struct OpenApiExecutor {
    client: reqwest::Client,
    limits: Limits,
    /// The compiled `from` that each group of members shares.
    services: RwLock<HashMap<String, Arc<ServiceTemplates>>>,
}

impl OpenApiExecutor {
    /// `client` must neither follow redirects nor retry.
    pub fn new(client: reqwest::Client, limits: &Limits) -> Self {
        Self { client, limits: limits.clone(), services: RwLock::default() }
    }

    fn templates(&self, skill: &Skill) -> Result<Arc<ServiceTemplates>, Diagnostic> {
        if let Some(templates) = self.services.read().unwrap().get(skill.workers_id()) {
            return Ok(templates.clone());
        }
        let templates = Arc::new(ServiceTemplates::compile(skill)?);
        self.services.write().unwrap().insert(skill.workers_id().into(), templates.clone());
        Ok(templates)
    }
}

impl Executor for OpenApiExecutor {
    fn prepare<'a>(&'a self, skill: &'a Arc<Skill>) -> BoxFuture<'a, Vec<Diagnostic>> {
        Box::pin(async move { Vec::from_iter(self.templates(skill).err()) })
    }

    fn run<'a>(&'a self, skill: &'a Arc<Skill>, attempt: Attempt<'a>) -> BoxFuture<'a, Outcome> {
        let build = move || {
            let templates = self.templates(skill).map_err(|diagnostic| BuildError::Setup(diagnostic.message))?;
            RequestBuilder::new(skill, &templates, &attempt, &self.limits)?.build(&self.client)
        };
        Box::pin(async move { exchange::build_and_run(&self.client, build, skill, &attempt, &self.limits).await })
    }

    fn retain(&self, live_revisions: &HashSet<String>) {
        self.services.write().unwrap().retain(|group, _| live_revisions.contains(group));
    }
}
