//! Who is calling, and what callers and skills may do and see.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::{Map, Value};

use crate::{
    config::Config,
    envelope::Failure,
    skill::{Diagnostic, Skill},
    store::Store,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Agent,
    Approver,
    Auditor,
    Admin,
}

/// Who sent a request, after any narrowing by `X-Allow-Skills`. Cheap to clone.
#[derive(Debug, Clone)]
pub struct Caller {
    pub name: Arc<str>,
    /// `default` when none was given.
    pub project: Arc<str>,
}

impl Caller {
    /// An admin has every role.
    pub fn has(&self, role: Role) -> bool {
        todo!()
    }

    /// Fails with `forbidden`.
    pub fn require(&self, role: Role) -> Result<(), Failure> {
        todo!()
    }

    /// Whether the allow lists admit a skill, by its own name.
    pub fn allows(&self, skill: &str) -> bool {
        todo!()
    }

    /// Whether `allows` is true of every name.
    pub fn allows_all(&self) -> bool {
        todo!()
    }
}

/// Turns credentials into callers.
pub struct Authenticator {}

impl Authenticator {
    /// Fails if `listen` is beyond loopback while no key or issuer exists.
    pub async fn start(config: &Config, store: Store, client: reqwest::Client) -> anyhow::Result<Arc<Self>> {
        todo!()
    }
}

/// The secrets and settings that the operator gives to skills.
pub struct Grants {}

impl Grants {
    pub fn new(config: &Config) -> anyhow::Result<Self> {
        Ok(Self {})
    }

    /// An error for each declared secret that no project is granted, or that has no value. The answer can change
    /// while the gateway runs, as when a secret's file appears.
    pub fn check(&self, skill: &Skill) -> Vec<Diagnostic> {
        todo!()
    }

    /// Fails with `skill_unavailable` when this project lacks one.
    pub fn secrets(&self, skill: &Skill, project: &str) -> Result<BTreeMap<String, String>, Failure> {
        todo!()
    }

    pub fn settings(&self, skill: &Skill, project: &str) -> Map<String, Value> {
        todo!()
    }
}

/// Replaces given values with `***` wherever they appear. Free when there are none.
#[derive(Default)]
pub struct Mask {}

impl Mask {
    pub fn new(values: impl IntoIterator<Item = String>) -> Self {
        todo!()
    }

    pub fn is_empty(&self) -> bool {
        todo!()
    }

    pub fn text(&self, text: &mut String) {
        todo!()
    }

    pub fn value(&self, value: &mut Value) {
        todo!()
    }

    /// Masks the message and the details.
    pub fn failure(&self, failure: &mut Failure) {
        todo!()
    }
}

pub struct RateLimits {}

impl RateLimits {
    pub fn new(config: &Config) -> Self {
        Self {}
    }

    /// Counts one call. Fails with `rate_limited`. `skill` is `None` when the name is unknown.
    pub fn check(&self, caller: &Caller, skill: Option<&str>) -> Result<(), Failure> {
        todo!()
    }
}
