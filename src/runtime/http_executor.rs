//! The executor of `http` skills, which need no process.

use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::{http::HttpRunner, not_started};
use crate::{
    config::Limits,
    executor::{Attempt, Executor, Outcome},
    skill::{Diagnostic, HttpRequest, Run, Skill},
};

pub struct HttpExecutor {
    runner: HttpRunner,
}

impl HttpExecutor {
    /// `client` must neither follow redirects nor retry.
    pub fn new(client: reqwest::Client, limits: &Limits) -> Self {
        Self { runner: HttpRunner::new(client, limits) }
    }

    /// Forgets the compiled requests of the revisions that are not live.
    pub fn retain(&self, is_live: impl Fn(&str) -> bool) {
        self.runner.retain(is_live);
    }
}

impl Executor for HttpExecutor {
    fn prepare<'a>(&'a self, skill: &'a Arc<Skill>) -> BoxFuture<'a, Vec<Diagnostic>> {
        Box::pin(async move { self.runner.prepare(skill, request_of(skill)) })
    }

    fn run<'a>(&'a self, skill: &'a Arc<Skill>, attempt: Attempt<'a>) -> BoxFuture<'a, Outcome> {
        Box::pin(async move {
            if !attempt.host.may_start() {
                return not_started::lease_lost();
            }
            self.runner.run(skill, request_of(skill), attempt).await
        })
    }
}

fn request_of(skill: &Skill) -> &HttpRequest {
    let Run::Http(request) = &skill.run else { unreachable!("this executor gets only `http` skills") };
    request
}
