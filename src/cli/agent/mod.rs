//! `skillgate agent`: has a model answer one question with the skills of a running gateway, and prints each step.

pub mod conversation;
pub mod history;
pub mod model;

use std::{num::NonZeroUsize, process::ExitCode};

use anyhow::{Result, bail};
use clap::Args;
use conversation::{AnsweredCall, Conversation, ConversationEnd, Observer};
use reqwest::Method;
use serde_json::Value;

use super::{print, remote::RemoteGateway};
use crate::text::clip;

#[derive(Args)]
pub struct AgentCommand {
    /// What the user asks
    question: String,
    /// The model, as NAME or PROVIDER:NAME
    #[arg(long, env = "SKILLGATE_MODEL")]
    model: String,
    #[command(flatten)]
    endpoint: model::EndpointFlags,
    /// The most times to ask the model
    #[arg(long, default_value = "5")]
    rounds: NonZeroUsize,
    /// The most skills to offer the model
    #[arg(long, default_value = "5")]
    limit: NonZeroUsize,
    /// Validate possible writes without running them
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    remote: RemoteGateway,
}

/// Prints each step of the conversation, and asks the person at the keyboard to decide approvals.
struct Terminal<'a>(&'a RemoteGateway);

impl AgentCommand {
    pub async fn run(self) -> Result<ExitCode> {
        let conversation = Conversation {
            gateway: &self.remote,
            model: &self.endpoint.model(&self.model)?,
            rounds: self.rounds.get(),
            limit: self.limit.get(),
            only: None,
            dry_run_writes: self.dry_run,
        };
        match conversation.run(&self.question, &mut Terminal(&self.remote)).await?.end {
            ConversationEnd::NoSkill => print::line("No skill fits this request, so the model was not asked."),
            ConversationEnd::Answered(answer) => answer.lines().for_each(|line| print::line(&print::plain(line))),
            ConversationEnd::Failed(problem) => bail!("the model did not finish: {problem}"),
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn print_step(label: &str, text: &str) {
    print::line(&format!("{label:>7}  {}", print::plain(&clip(text, 300))));
}

impl Observer for Terminal<'_> {
    fn on_route(&mut self, route: &Value) {
        let each = |found: &Value| format!("{} {}", found["skill"].as_str().unwrap_or_default(), found["score"]);
        let candidates: Vec<_> = route["candidates"].as_array().into_iter().flatten().map(each).collect();
        let found = if candidates.is_empty() { "unknown".into() } else { candidates.join(", ") };
        print_step("route", &format!("{found} ({})", route["mode"].as_str().unwrap_or_default()));
    }

    fn on_call(&mut self, AnsweredCall { name, arguments, answer }: &AnsweredCall) {
        print_step("call", &format!("{name} {arguments}"));
        match &answer.error {
            Some(failure) => print_step("error", &format!("{}: {failure}", failure.code.as_str())),
            None => print_step(if answer.meta.dry_run { "dry run" } else { "result" }, answer.data.json()),
        }
        answer.files.iter().for_each(|file| print_step("file", &format!("{} {}", file.url, file.name)));
    }

    fn on_images_refused(&mut self, error: &anyhow::Error) {
        print_step("retry", &format!("without images, since {error:#}"));
    }

    async fn decide(&mut self, id: &str) -> Result<bool> {
        let (remote, mut typed) = (self.0, String::new());
        let approval = remote.send(remote.request(Method::GET, &["approvals", id])?).await?;
        // The arguments are not clipped here, because they are what the person agrees to.
        let call = format!("{} {}", approval["skill"].as_str().unwrap_or_default(), approval["arguments"]);
        print::line(&format!("Approve {}? [y/N]", print::plain(&call)));
        if tokio::task::block_in_place(|| std::io::stdin().read_line(&mut typed))? == 0 {
            bail!("nobody answered, so it stays pending. Ask again after: skillgate approvals approve {id}");
        }
        let said_yes = ["y", "yes"].contains(&typed.trim().to_lowercase().as_str());
        let verb = if said_yes { "approve" } else { "deny" };
        let (is_decided, _) = remote.send_unchecked(remote.request(Method::POST, &["approvals", id, verb])?).await?;
        if is_decided && !said_yes {
            print_step("denied", &format!("until {}", approval["expires_at"].as_str().unwrap_or_default()));
        }
        if is_decided || !said_yes {
            return Ok(is_decided);
        }
        print::line(&format!(
            "This key cannot approve it. Waiting for an approver to run: skillgate approvals approve {id}"
        ));
        loop {
            let request = remote.request(Method::GET, &["approvals", id])?.query(&[("wait", 60)]);
            match remote.send(request).await?["status"].as_str() {
                Some("pending") => {}
                status => return Ok(status != Some("expired")),
            }
        }
    }
}
