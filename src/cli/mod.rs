//! The command line.

mod agent;
mod approvals;
mod audit;
mod call;
mod check;
mod eval;
mod keys;
mod logging;
mod new;
mod print;
mod remote;
mod settings;

use std::{process::ExitCode, sync::Arc};

use anyhow::Result;
use clap::{Args, Parser, Subcommand};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

#[derive(Parser)]
#[command(name = "skillgate", version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the gateway
    Serve(Serve),
    /// Load and lint skills without serving them
    Check(check::Check),
    /// Score the router, the skills and models on the skills' cases
    Eval(eval::Eval),
    /// Have a model answer a question with the skills of a running gateway
    Agent(agent::Agent),
    /// Write a new skill that works as it is
    New(new::New),
    /// Call a skill on a running gateway
    Call(call::Call),
    /// Search the records of a running gateway
    Audit(audit::Audit),
    /// Create, list, rotate and revoke API keys
    Keys(keys::Keys),
    /// List and decide approvals on a running gateway
    Approvals(approvals::Approvals),
}

#[derive(Args)]
struct Serve {
    /// A directory of skills. Repeat it for several [default: ./skills]
    #[arg(long, value_name = "DIR")]
    skills: Vec<String>,
    /// The address to listen on [default: 127.0.0.1:8080]
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    #[command(flatten)]
    settings: settings::Settings,
}

/// Runs the `skillgate` command with this process's arguments.
pub fn run() -> ExitCode {
    let command = Cli::parse().command;
    let outcome = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(command.run());
        // A thread that is stuck on a dead mount must not keep the process alive.
        runtime.shutdown_timeout(std::time::Duration::from_secs(1));
        outcome
    });
    outcome.inspect_err(print::error).unwrap_or(ExitCode::FAILURE)
}

impl Command {
    async fn run(self) -> Result<ExitCode> {
        if matches!(self, Self::Agent(_) | Self::Call(_) | Self::Audit(_) | Self::Approvals(_)) {
            crate::config::variables::check_for_client()?;
        }
        match self {
            Self::Check(check) => return check.run().await,
            Self::Eval(eval) => return Ok(eval.run().await),
            Self::Agent(agent) => return agent.run().await,
            Self::Call(call) => return call.run().await,
            Self::Serve(serve) => serve.run().await,
            Self::New(new) => new.run(),
            Self::Audit(audit) => audit.run().await,
            Self::Keys(keys) => keys.run().await,
            Self::Approvals(approvals) => approvals.run().await,
        }
        .map(|()| ExitCode::SUCCESS)
    }
}

impl Serve {
    async fn run(self) -> Result<()> {
        let config = self.settings.load(self.skills, self.listen)?;
        let _flush_on_exit = logging::start(&config.log)?;
        // The usual soft limit of 1,024 descriptors is less than `http.max_connections`.
        let limit = getrlimit(Resource::Nofile);
        let raised = limit.maximum.unwrap_or(u64::MAX).min(65_536);
        _ = setrlimit(Resource::Nofile, Rlimit { current: limit.current.map(|now| now.max(raised)), ..limit });
        crate::server::serve(Arc::new(config)).await
    }
}
