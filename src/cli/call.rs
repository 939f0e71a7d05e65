//! `skillgate call`: calls one skill on a running gateway.

use std::{io, process::ExitCode};

use anyhow::{Context, Result};
use clap::Args;
use reqwest::Method;
use serde_json::{Value, json};

use super::{print, remote::RemoteGateway};

#[derive(Args)]
pub struct CallCommand {
    /// The skill's name or tool name
    skill: String,
    /// The arguments as a JSON object, or - to read them from standard input
    #[arg(default_value = "{}", value_name = "JSON")]
    arguments: String,
    /// Repeating a call under the same key replays its result [default: a new key]
    #[arg(long, value_name = "KEY")]
    idempotency_key: Option<String>,
    /// Only validate, and print the normalized arguments
    #[arg(long)]
    dry_run: bool,
    /// Why the call is made, for its record
    #[arg(long)]
    reason: Option<String>,
    #[command(flatten)]
    remote: RemoteGateway,
}

impl CallCommand {
    /// Prints the envelope, and fails unless it is a success.
    pub async fn run(self) -> Result<ExitCode> {
        let text = if self.arguments == "-" { io::read_to_string(io::stdin())? } else { self.arguments };
        let arguments: Value =
            crate::json::parse(text.trim_start_matches('\u{FEFF}').as_bytes(), crate::json::MAX_NESTING)
                .context("the arguments are not JSON; write them like '{\"date\": \"today\"}'")?;
        let key = self.idempotency_key.unwrap_or_else(|| uuid::Uuid::now_v7().to_string());
        let body = json!({
            "skill": self.skill, "arguments": arguments, "idempotency_key": key, "dry_run": self.dry_run, "reason": self.reason,
        });
        let answer = self.remote.send_unchecked(self.remote.request(Method::POST, &["invoke"])?.json(&body)).await;
        let may_be_running = match &answer {
            Ok((_, envelope)) => envelope["error"]["code"] == "in_progress",
            Err(error) => error.is::<reqwest::Error>(),
        };
        if may_be_running {
            eprintln!("The call may be running. To repeat it safely, add --idempotency-key {}", print::plain(&key));
        }
        let (_, envelope) = answer?;
        print::json(&envelope);
        Ok(if envelope["success"] == true { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
