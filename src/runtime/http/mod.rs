//! Declarative `http` skills. One attempt sends at most one request, and says exactly whether it may have arrived.

mod address;
mod plan;
mod reply;

use std::{
    collections::{BTreeSet, HashMap},
    error::Error,
    sync::{Arc, RwLock},
};

use plan::Plan;

use crate::{
    config::Limits,
    envelope::{Code, Failure},
    executor::{Attempt, Outcome},
    skill::{Diagnostic, HttpRequest, Skill},
    template::{self, Scope},
    trust::Sender,
};

pub struct HttpRunner {
    client: reqwest::Client,
    limits: Limits,
    /// By revision.
    plans: RwLock<HashMap<String, Arc<Plan>>>,
}

/// Why no request could be made.
#[derive(Debug)]
enum Refusal {
    TooLarge,
    /// One of these variables has a value that cannot go where it is used.
    Value(BTreeSet<String>, String),
    /// Only the operator or the author can fix it.
    Setup(String),
}

impl HttpRunner {
    /// `client` must neither follow redirects nor retry.
    pub fn new(client: reqwest::Client, limits: &Limits) -> Self {
        Self { client, limits: limits.clone(), plans: RwLock::default() }
    }

    /// Checks the request's templates.
    pub fn prepare(&self, skill: &Skill, request: &HttpRequest) -> Vec<Diagnostic> {
        self.compile(skill, request).map_or_else(|error| vec![error], |(_, warnings)| warnings)
    }

    fn compile(&self, skill: &Skill, request: &HttpRequest) -> Result<(Arc<Plan>, Vec<Diagnostic>), Diagnostic> {
        let (plan, warnings) = Plan::compile(skill, request)?;
        let plan = Arc::new(plan);
        self.plans.write().unwrap().insert(skill.revision.clone(), plan.clone());
        Ok((plan, warnings))
    }

    pub fn retain(&self, is_live: impl Fn(&str) -> bool) {
        self.plans.write().unwrap().retain(|revision, _| is_live(revision));
    }

    pub async fn run(&self, skill: &Skill, request: &HttpRequest, attempt: Attempt<'_>) -> Outcome {
        let known = self.plans.read().unwrap().get(&skill.revision).cloned();
        let plan = known.map_or_else(|| self.compile(skill, request).map(|(plan, _)| plan), Ok);
        let request = plan
            .map_err(|diagnostic| Refusal::Setup(diagnostic.message))
            .and_then(|plan| plan.request(&self.client, skill, &attempt, &self.limits));
        let mut request = match request {
            Ok(request) => request,
            Err(refusal) => return Outcome::not_started(refusal.into()),
        };
        *request.timeout_mut() = Some(attempt.timeout);
        // Any address may lead to an open gateway. The label comes last, so that no header of the skill replaces it.
        Sender::Skill.label(request.headers_mut());

        let outcome = match self.client.execute(request).await {
            Ok(response) => reply::read(response, skill, attempt.context.secrets, &self.limits).await,
            Err(error) => Err(error),
        };
        outcome.unwrap_or_else(|error| broken(error, &attempt)).into()
    }
}

fn broken(error: reqwest::Error, attempt: &Attempt) -> Outcome {
    // The URL may hold a secret.
    let error = error.without_url();
    let cause = std::iter::successors(Some(&error as &dyn Error), |&error| error.source()).last().unwrap_or(&error);
    if error.is_connect() {
        let message = format!("The skill's service cannot be reached ({cause}). Nothing was sent; try again later.");
        Outcome::not_started(Failure::new(Code::SkillUnavailable, message).retryable(true).with("unreachable", true))
    } else if error.is_builder() {
        Outcome::not_started(Refusal::Setup(cause.to_string()).into())
    } else if error.is_timeout() {
        let timeout = humantime::format_duration(attempt.timeout);
        Outcome::unknown(Failure::new(Code::Timeout, format!("The skill's service did not answer within {timeout}.")))
    } else {
        let message = format!("The connection to the skill's service broke before it had answered ({cause}).");
        Outcome::unknown(Failure::new(Code::SkillCrashed, message))
    }
}

impl Refusal {
    /// `variables` are those of the template that failed.
    fn of(error: template::Error, variables: &BTreeSet<String>, scope: &Scope) -> Self {
        match error {
            template::Error::TooLarge => Self::TooLarge,
            template::Error::Invalid(problem) => Self::Value(variables.clone(), problem),
            // A missing setting is not the caller's fault, even where an argument is missing too.
            template::Error::Undefined(_) => {
                match variables.iter().any(|path| !is_argument(path) && scope.get(path).is_none()) {
                    true => Self::Setup(error.to_string()),
                    false => Self::Value(variables.clone(), error.to_string()),
                }
            }
        }
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        let (by_arguments, problem) = match refusal {
            Refusal::TooLarge => {
                let error = template::Error::TooLarge;
                return Self::new(Code::TooLarge, format!("The request was not sent: {error}. Send less."));
            }
            Refusal::Value(variables, problem) => (variables.iter().any(|path| is_argument(path)), problem),
            Refusal::Setup(problem) => (false, problem),
        };
        if by_arguments {
            let message = format!("The request was not sent: {problem}. Correct the arguments and call again.");
            Self::new(Code::InvalidArguments, message)
        } else {
            Self::new(
                Code::SkillUnavailable,
                format!("The skill is not set up correctly: {problem}. Tell its operator."),
            )
        }
    }
}

fn is_argument(path: &str) -> bool {
    path.split('.').next() == Some("params")
}
