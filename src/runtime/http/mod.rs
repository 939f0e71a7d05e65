//! The executor of `http` skills. One attempt sends at most one request, and says exactly whether it may have arrived.

mod error;
mod request_template;
mod response;
mod url_template;
mod variables;

use std::{
    collections::{HashMap, HashSet},
    error::Error,
    sync::{Arc, RwLock},
};

use futures_util::future::BoxFuture;
use tokio::time::timeout_at;

use self::{error::BuildError, request_template::RequestTemplate, response::Interruption};
use super::not_started;
use crate::{
    config::Limits,
    envelope::{Code, Failure},
    executor::{Attempt, Executor, Outcome},
    memory::{Deadline, Intake},
    skill::{Diagnostic, Run, Skill},
    task::compute,
    template,
    trust::Sender,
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
        let (memory, size) = (attempt.host.memory(), attempt.arguments.size());
        let room = match memory.reserve(template::working_bytes(size)).await {
            Ok(room) => room,
            Err(refusal) => return Outcome::not_started(refusal.into()),
        };
        let render = || {
            let template = template.map_err(|diagnostic| BuildError::Setup(diagnostic.message))?;
            template.render(&self.client, skill, &attempt, &self.limits)
        };
        let request = compute(template::work_for(size), render).await;
        drop(room);
        if !attempt.host.may_start() {
            return not_started::lease_lost();
        }
        let mut request = match request {
            Ok(request) => request,
            Err(error) => return Outcome::not_started(error.into()),
        };
        // Any address may lead to an open gateway. The label comes last, so that no header of the skill replaces it.
        Sender::Skill.label(request.headers_mut());

        let deadline = Deadline::after(attempt.timeout, memory);
        let outcome = match timeout_at(deadline.at, self.client.execute(request)).await {
            Ok(Ok(response)) => {
                let body = response::BodyReader { intake: Intake::new(memory), deadline };
                response::read(response, body, skill, attempt.context.secrets, &self.limits).await
            }
            Ok(Err(error)) => Err(Interruption::Transport(error)),
            Err(_) => Err(Interruption::TimedOut),
        };
        outcome.unwrap_or_else(|interruption| match interruption {
            Interruption::Transport(error) => transport_failure(error, &attempt),
            Interruption::TimedOut => timed_out(&attempt),
        })
    }
}

fn timed_out(attempt: &Attempt) -> Outcome {
    let timeout = humantime::format_duration(attempt.timeout);
    Outcome::unknown(Failure::new(Code::Timeout, format!("The skill's service did not answer within {timeout}.")))
}

/// The outcome of a request that got no complete response. Its effect is unknown unless it certainly was not sent.
fn transport_failure(error: reqwest::Error, attempt: &Attempt) -> Outcome {
    // The URL may hold a secret.
    let error = error.without_url();
    let cause = std::iter::successors(Some(&error as &dyn Error), |&error| error.source()).last().unwrap_or(&error);
    if error.is_connect() {
        let message = format!("The skill's service cannot be reached ({cause}). Nothing was sent; try again later.");
        Outcome::not_started(Failure::new(Code::SkillUnavailable, message).retryable(true).with("unreachable", true))
    } else if error.is_builder() {
        Outcome::not_started(BuildError::Setup(cause.to_string()).into())
    } else if error.is_timeout() {
        timed_out(attempt)
    } else {
        let message = format!("The connection to the skill's service broke before it had answered ({cause}).");
        Outcome::unknown(Failure::new(Code::SkillCrashed, message))
    }
}
