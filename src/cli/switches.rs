//! `skillgate disable`, `enable`, `pin`, `unpin` and `revisions`: choose which revision of a skill serves, if any.

use anyhow::{Context, Result};
use clap::Args;
use reqwest::Method;
use serde_json::{Value, json};

use super::{print, remote::RemoteGateway};

#[derive(Args)]
pub struct SwitchCommand {
    /// A skill, or a collection for all its members
    name: String,
    /// The reason for the change, which is recorded
    #[arg(long)]
    reason: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    remote: RemoteGateway,
}

#[derive(Args)]
pub struct PinCommand {
    #[command(flatten)]
    switch: SwitchCommand,
    /// The revision to serve, as `skillgate revisions` lists it [default: the one that serves now]
    revision: Option<String>,
    /// A caller who still gets the newest revision. Repeat it for several
    #[arg(long, value_name = "CALLER")]
    except: Vec<String>,
}

#[derive(Args)]
pub struct RevisionsCommand {
    /// A skill, or a member of a collection
    name: String,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    remote: RemoteGateway,
}

impl SwitchCommand {
    /// `action` is the last part of the route.
    pub async fn run(self, action: &str) -> Result<()> {
        self.send(action, json!({})).await
    }

    async fn send(self, action: &str, mut body: Value) -> Result<()> {
        body["reason"] = self.reason.into();
        let request = self.remote.request(Method::POST, &["skills", &self.name, action])?.json(&body);
        let reply = self.remote.send(request).await?;
        match self.json {
            true => print::json(&reply),
            false => print::table(&["name", "status", "revision", "version"], list(&reply, "skills")?),
        }
        Ok(())
    }
}

impl PinCommand {
    pub async fn run(self) -> Result<()> {
        self.switch.send("pin", json!({"revision": self.revision, "except": self.except})).await
    }
}

impl RevisionsCommand {
    pub async fn run(self) -> Result<()> {
        let skill = self.remote.send(self.remote.request(Method::GET, &["skills", &self.name])?).await?;
        let (mut history, switches) = (list(&skill, "history")?.to_vec(), &skill["switches"]);
        for past in &mut history {
            let roles = [
                ("serves", &skill["revision"]),
                ("pinned", &switches["pinned"]["revision"]),
                ("newest", &switches["newest_revision"]),
            ];
            let own = roles.into_iter().filter(|(_, revision)| **revision == past["revision"]).map(|(role, _)| role);
            past["state"] = Vec::from_iter(own).join(", ").into();
        }
        if self.json {
            print::json(&json!({"history": history, "switches": switches}));
            return Ok(());
        }
        print::table(&["revision", "version", "last_live_at", "can_pin", "state"], &history);
        for (state, switch) in [("Disabled", &switches["disabled"]), ("Pinned", &switches["pinned"])] {
            if switch.is_object() {
                print::line(&format!("{state}: {}", print::one_line(switch)));
            }
        }
        Ok(())
    }
}

fn list<'a>(reply: &'a Value, field: &str) -> Result<&'a [Value]> {
    Ok(reply[field].as_array().with_context(|| format!("the reply has no `{field}`"))?)
}
