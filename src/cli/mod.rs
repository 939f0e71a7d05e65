//! The command line: parses the arguments and runs one command, each of which has a module of its own.
//!
//! The doc comments on items that derive one of clap's traits are published as the text of `--help`.

mod agent;
mod approvals;
mod audit;
mod call;
mod check;
mod config;
mod download;
mod erase;
mod eval;
mod events;
mod feedback;
mod held;
pub mod import;
mod improve;
mod keys;
mod learned;
mod migrate;
mod new;
mod print;
mod remote;
mod resolve;
mod rules;
mod serve;
mod settings;
mod skills;
mod switches;
mod transfer;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

#[derive(Parser)]
#[command(name = "skillgate", version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the gateway
    Serve(serve::ServeCommand),
    /// Load and lint skills without serving them
    Check(check::CheckCommand),
    /// Score the router, the skills and models on the skills' cases
    Eval(eval::EvalCommand),
    /// Propose edits to the skills from a running gateway's log, as a patch
    Improve(improve::ImproveCommand),
    /// Have a model answer a question with the skills of a running gateway
    Agent(agent::AgentCommand),
    /// Write a new skill that works as it is
    New(new::NewCommand),
    /// Write the manifest for an OpenAPI document, an MCP URL or an `mcpServers` block
    Import(import::ImportCommand),
    /// List the skills of a running gateway, with their status and their errors
    Skills(skills::SkillsCommand),
    /// Call a skill on a running gateway
    Call(call::CallCommand),
    /// Download a file from a running gateway
    Download(download::DownloadCommand),
    /// Search the records of a running gateway
    Audit(audit::AuditCommand),
    /// Say whether a write in doubt took effect, on a running gateway
    Resolve(resolve::ResolveCommand),
    /// List or give feedback on calls, on a running gateway
    Feedback(feedback::FeedbackCommand),
    /// List or delete what the router has learned, on a running gateway
    Learned(learned::LearnedCommand),
    /// List and follow the events of a running gateway
    Events(events::EventsCommand),
    /// Erase an end user's data on a running gateway
    Erase(erase::EraseCommand),
    /// Create, list, rotate and revoke API keys
    Keys(keys::KeysCommand),
    /// Move a stopped gateway's store to an empty database, as from SQLite to Postgres
    Migrate(migrate::MigrateCommand),
    /// List and decide approvals on a running gateway
    Approvals(approvals::ApprovalsCommand),
    /// List the policies of a running gateway, or try a new one on its records
    Policies(rules::PoliciesCommand),
    /// Show what has been spent of each budget, on a running gateway
    Budgets(rules::BudgetsCommand),
    /// Show the definitions that have changed upstream, on a running gateway
    Held(held::HeldCommand),
    /// Accept a definition that has changed upstream, on a running gateway
    Accept(held::AcceptCommand),
    /// Switch a skill or a collection off, on every replica of a running gateway
    Disable(switches::SwitchCommand),
    /// Switch a skill or a collection on again, on every replica of a running gateway
    Enable(switches::SwitchCommand),
    /// Serve one revision of a skill whatever is on the mount, on every replica of a running gateway
    Pin(switches::PinCommand),
    /// Serve a pinned skill's newest revision again, on every replica of a running gateway
    Unpin(switches::SwitchCommand),
    /// List the revisions of a skill, on a running gateway
    Revisions(switches::RevisionsCommand),
    /// Show the settings of a file, or with --running those of a gateway, with secrets masked
    Config(config::ConfigCommand),
}

/// Runs the `skillgate` command with this process's arguments.
pub fn run() -> ExitCode {
    let command = Cli::parse().command;
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    // A thread that has done large work keeps some of that memory for as long as it lives.
    runtime.enable_all().thread_keep_alive(std::time::Duration::from_secs(1));
    let outcome = runtime.build().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(command.run());
        // A thread that is stuck on a dead mount must not keep the process alive.
        runtime.shutdown_timeout(std::time::Duration::from_secs(1));
        outcome
    });
    outcome.inspect_err(print::error).unwrap_or(ExitCode::FAILURE)
}

impl Command {
    async fn run(self) -> Result<ExitCode> {
        if matches!(
            self,
            Self::Agent(_)
                | Self::Skills(_)
                | Self::Resolve(_)
                | Self::Call(_)
                | Self::Download(_)
                | Self::Audit(_)
                | Self::Feedback(_)
                | Self::Learned(_)
                | Self::Events(_)
                | Self::Erase(_)
                | Self::Approvals(_)
                | Self::Policies(_)
                | Self::Budgets(_)
                | Self::Held(_)
                | Self::Accept(_)
                | Self::Disable(_)
                | Self::Enable(_)
                | Self::Pin(_)
                | Self::Unpin(_)
                | Self::Revisions(_)
        ) {
            crate::config::variables::check_for_client()?;
        }
        match self {
            Self::Check(check) => return check.run().await,
            Self::Eval(eval) => return Ok(eval.run().await),
            Self::Agent(agent) => return agent.run().await,
            Self::Call(call) => return call.run().await,
            Self::Import(import) => return import.run().await,
            Self::Serve(serve) => serve.run().await,
            Self::Improve(improve) => improve.run().await,
            Self::New(new) => new.run(),
            Self::Skills(skills) => skills.run().await,
            Self::Resolve(resolve) => resolve.run().await,
            Self::Download(download) => download.run().await,
            Self::Audit(audit) => audit.run().await,
            Self::Feedback(feedback) => feedback.run().await,
            Self::Learned(learned) => learned.run().await,
            Self::Events(events) => events.run().await,
            Self::Erase(erase) => erase.run().await,
            Self::Policies(policies) => policies.run().await,
            Self::Budgets(budgets) => budgets.run().await,
            Self::Held(held) => held.run().await,
            Self::Accept(accept) => accept.run().await,
            Self::Disable(disable) => disable.run("disable").await,
            Self::Enable(enable) => enable.run("enable").await,
            Self::Pin(pin) => pin.run().await,
            Self::Unpin(unpin) => unpin.run("unpin").await,
            Self::Revisions(revisions) => revisions.run().await,
            Self::Config(config) => config.run().await,
            Self::Keys(keys) => keys.run().await,
            Self::Migrate(migrate) => migrate.run().await,
            Self::Approvals(approvals) => approvals.run().await,
        }
        .map(|()| ExitCode::SUCCESS)
    }
}
