//! `skillgate approvals`.

use anyhow::Result;
use clap::{Args, Subcommand};
use reqwest::Method;
use serde_json::json;

use super::{print, remote::Remote};

const MAX_LISTED: usize = 1000;

#[derive(Args)]
pub struct Approvals {
    #[command(subcommand)]
    action: Option<Action>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    remote: Remote,
}

#[derive(Subcommand)]
enum Action {
    /// List approvals, newest first. This is the default
    List {
        /// pending, approved, denied, used or expired
        #[arg(long, default_value = "pending")]
        status: String,
        /// Every status
        #[arg(long, conflicts_with = "status")]
        all: bool,
    },
    /// Show one approval with all its arguments
    Show { id: String },
    /// Let the call run once, when its caller repeats it
    Approve(Decision),
    /// Refuse the call
    Deny(Decision),
}

#[derive(Args)]
struct Decision {
    id: String,
    /// Goes in the call's record. After a denial the model sees it too
    #[arg(long)]
    note: Option<String>,
}

impl Approvals {
    pub async fn run(self) -> Result<()> {
        let remote = &self.remote;
        let (verb, Decision { id, note }) =
            match self.action.unwrap_or(Action::List { status: "pending".into(), all: false }) {
                Action::Approve(decision) => ("approve", decision),
                Action::Deny(decision) => ("deny", decision),
                Action::Show { id } => {
                    print::json(&remote.send(remote.request(Method::GET, &["approvals", &id])?).await?);
                    return Ok(());
                }
                Action::List { status, all } => {
                    let filter = (!all).then(|| ("status".into(), status));
                    let (items, next_cursor) = remote.page("approvals", filter.as_slice(), MAX_LISTED).await?;
                    if self.json {
                        print::json(&json!({"items": items, "next_cursor": next_cursor}));
                    } else {
                        print::table(&["id", "status", "skill", "caller", "expires_at", "arguments"], &items);
                    }
                    return Ok(());
                }
            };
        let approval =
            remote.send(remote.request(Method::POST, &["approvals", &id, verb])?.json(&json!({"note": note}))).await?;
        if self.json {
            print::json(&approval);
        } else {
            print::table(&["id", "status", "skill", "caller", "arguments"], &[approval]);
        }
        Ok(())
    }
}
