//! The executor of an MCP server's tools, and the gateway's MCP client.
//!
//! The client is the gateway's own, because it must know whether a request has left, must never send one twice, and
//! must keep results as text within the budget of memory. `sessions` finds a call its `session`, which `connector`
//! opens over one of two links, `stdio` and `http`. `result` turns the answer into an outcome.

mod connector;
mod error_text;
pub mod events;
mod http;
pub mod message;
mod result;
mod server_log;
mod session;
mod sessions;
mod stdio;
mod target;
mod watch;

use std::{collections::HashSet, sync::Arc, time::Duration};

pub use connector::Connector;
use futures_util::future::BoxFuture;
pub use message::KEY_FIELD;
use message::{Ended, RequestError, Wait};
use sessions::{Lease, Sessions};
pub use watch::{SessionTools, ToolWatch, ToolsHoldFor};

use super::{files::InputCopies, http::endpoint, launch::Launcher, not_started};
use crate::{
    executor::{Attempt, Executor, Outcome},
    memory::Deadline,
    skill::{Diagnostic, McpServer, Run, Skill},
};

/// How long a write that has timed out gets to end by itself, before its local server is stopped.
const STOP_GRACE: Duration = Duration::from_secs(2);
/// How many calls of one tool may wait for its server at once.
const CALLS_AT_ONCE: usize = 256;

pub struct McpExecutor {
    pub connector: Arc<Connector>,
    pub sessions: Arc<Sessions>,
}

fn server_of(skill: &Skill) -> &McpServer {
    let Run::Mcp(server) = &skill.run else { unreachable!("this executor gets only the tools of MCP servers") };
    server
}

impl McpExecutor {
    /// `client` must neither follow redirects nor retry.
    pub fn start(launcher: Arc<Launcher>, client: reqwest::Client) -> Self {
        let connector = Arc::new(Connector::new(launcher, client));
        Self { sessions: Sessions::start(connector.clone()), connector }
    }

    /// A session may have ended unnoticed. A call that certainly did not reach it, or that only reads, takes a new one.
    async fn call(&self, skill: &Arc<Skill>, attempt: &Attempt<'_>) -> Outcome {
        let mut tries_left = 2;
        loop {
            tries_left -= 1;
            let lease = match self.sessions.lease(skill, attempt).await {
                Ok(lease) => lease,
                Err(refusal) => return refusal,
            };
            let (ended, _copies) = match self.send(&lease, skill, attempt).await {
                Ok(sent) => sent,
                Err(outcome) => return outcome,
            };
            match &ended.answer {
                Ok(_) => lease.answered(),
                Err(RequestError::Lost(_) | RequestError::Closed) => lease.lost(skill, attempt.arguments),
                Err(_) => {}
            }
            let may_go_again = match &ended.answer {
                Err(RequestError::Closed) => true,
                Err(RequestError::Expired) => !skill.is_possible_write(),
                _ => false,
            };
            if !may_go_again || tries_left == 0 {
                return self.finish(lease, ended, skill, attempt).await;
            }
        }
    }

    async fn send(&self, lease: &Lease, skill: &Skill, attempt: &Attempt<'_>) -> Result<(Ended, InputCopies), Outcome> {
        let (session, memory) = (&lease.session, attempt.host.memory());
        let copies = match session.input_dir().filter(|_| !attempt.host.given_files().is_empty()) {
            Some(dir) => Box::pin(InputCopies::make(dir, attempt)).await.map_err(Outcome::not_started)?,
            None => InputCopies::default(),
        };
        if skill.is_possible_write()
            && !Box::pin(session.is_still_known(attempt.timeout, !attempt.context.user_secrets.is_empty())).await
        {
            return Ok((RequestError::Closed.into(), copies));
        } else if !attempt.host.may_start() {
            return Err(not_started::lease_lost());
        }
        let is_ordered = skill.concurrency_limit().is_some() || !skill.ordered_by.is_empty();
        let sensitive = if skill.has_sensitive_arguments() {
            skill.mask(&mut attempt.arguments.view().to_value())
        } else {
            Vec::new()
        };
        let wait = Wait {
            deadline: Deadline::after(attempt.timeout, memory),
            memory,
            progress: Some(attempt.host.progress()),
            is_possible_write: skill.is_possible_write(),
            keeps_running: skill.is_possible_write() && is_ordered,
            sensitive: &sensitive,
            target: lease.target.as_deref(),
        };
        let ended = session.call(skill, &copies.with_paths(skill, attempt.arguments), &attempt.context, wait).await;
        Ok((ended, copies))
    }

    async fn finish(&self, lease: Lease, ended: Ended, skill: &Skill, attempt: &Attempt<'_>) -> Outcome {
        let (Ended { answer, logs, late_answer }, session) = (ended, lease.session.clone());
        drop(lease);
        let logs = session.take_start_logs() + &logs;
        match late_answer {
            // The next write in this one's order must not start while this one may still run.
            Some(late_answer) => {
                attempt.host.keep_place_until(Box::pin(session.stop_unless_answered(late_answer, STOP_GRACE)))
            }
            None if matches!(answer, Err(RequestError::TimedOut)) => _ = tokio::spawn(session.close_if_stuck()),
            None => drop(session),
        }
        let launcher = &self.connector.launcher;
        let outcome = result::outcome(answer, skill, attempt, &launcher.config.limits).await.with_logs(logs);
        if skill.run.is_local_server() {
            launcher.sandbox.explain_outcome(skill, attempt.context.project, outcome)
        } else {
            outcome
        }
    }
}

impl Executor for McpExecutor {
    /// It does not reach for the server, so that a tool serves from its pin while the server is away.
    fn prepare<'a>(&'a self, skill: &'a Arc<Skill>) -> BoxFuture<'a, Vec<Diagnostic>> {
        Box::pin(async move {
            let launcher = &self.connector.launcher;
            let problem = match skill.run.is_local_server() {
                true => launcher.environment(skill).await.err(),
                false if skill.parameters.has_files() => {
                    let error = Diagnostic::error("invalid-value", "a remote MCP server cannot be given a file");
                    Some(error.hint("remove `type: file` from `parameters`"))
                }
                false => endpoint::require_network(skill).err(),
            };
            launcher.sandbox.check(skill).into_iter().chain(problem).collect()
        })
    }

    fn run<'a>(&'a self, skill: &'a Arc<Skill>, attempt: Attempt<'a>) -> BoxFuture<'a, Outcome> {
        Box::pin(async move { self.call(skill, &attempt).await })
    }

    fn retain(&self, live_revisions: &HashSet<String>) {
        self.sessions.retain(|group| live_revisions.contains(group));
    }

    fn stop(&self) -> BoxFuture<'_, ()> {
        self.sessions.retain(|_| false);
        Box::pin(self.connector.wait_for_goodbyes())
    }

    fn default_concurrency(&self, _: &Skill) -> usize {
        CALLS_AT_ONCE
    }
}
