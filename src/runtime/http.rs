//! Declarative `http` skills.

use super::attempt::{Attempt, Ran};
use crate::{
    config::Limits,
    skill::{Diagnostic, HttpRequest, Skill},
};

pub struct HttpRunner {}

impl HttpRunner {
    pub fn new(client: reqwest::Client, limits: &Limits) -> Self {
        Self {}
    }

    /// Checks the request's templates.
    pub fn prepare(&self, skill: &Skill, request: &HttpRequest) -> Vec<Diagnostic> {
        Vec::new()
    }

    pub async fn run(&self, skill: &Skill, request: &HttpRequest, attempt: Attempt<'_>) -> Ran {
        todo!()
    }
}
