//! Picks the executor of a skill.

use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::compose::Pipelines;
use crate::{
    builtin::Builtins,
    config::Config,
    executor::{Attempt, Executor, Outcome},
    runtime::Runtime,
    skill::{Run, Skill},
};

pub struct Executors {
    runtime: Arc<Runtime>,
    builtins: Arc<Builtins>,
    pipelines: Pipelines,
}

impl Executors {
    pub fn new(config: Arc<Config>, runtime: Arc<Runtime>, builtins: Arc<Builtins>) -> Self {
        Self { runtime, builtins, pipelines: Pipelines { config } }
    }

    /// The executors named here need more of the gateway than the runtime has. They keep nothing between calls,
    /// so only their `run` is ever called. All others are in `Runtime::executor`.
    pub fn of(&self, skill: &Skill) -> &dyn Executor {
        match skill.run {
            Run::Pipeline(_) => &self.pipelines,
            Run::Builtin => &*self.builtins,
            _ => self.runtime.executor(skill).unwrap_or(&NoCode),
        }
    }
}

/// Stands in for a manifest whose code is still to be written.
struct NoCode;

impl Executor for NoCode {
    fn run<'a>(&'a self, _: &'a Arc<Skill>, _: Attempt<'a>) -> BoxFuture<'a, Outcome> {
        unreachable!("the resolve stage makes every call of a skill with no code a dry run")
    }
}
