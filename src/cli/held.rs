//! `skillgate held` and `skillgate accept`: show and accept the definitions that have changed upstream.

use anyhow::Result;
use clap::Args;
use reqwest::Method;
use serde_json::{Value, json};

use super::{print, remote::RemoteGateway};
use crate::{approval::safe_display::for_terminal, catalog::digest_of_all, skill::collection_name};

#[derive(Args)]
pub struct HeldCommand {
    /// A collection, or one of its skills [default: all]
    name: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    remote: RemoteGateway,
}

#[derive(Args)]
pub struct AcceptCommand {
    /// A skill of a collection, or a collection for all its skills
    name: String,
    /// Accept only what `skillgate held` showed under this digest
    #[arg(long)]
    digest: Option<String>,
    #[command(flatten)]
    remote: RemoteGateway,
}

impl HeldCommand {
    pub async fn run(self) -> Result<()> {
        let held = fetch_held(&self.remote, self.name.as_deref()).await?;
        if self.json {
            print::json(&held.into());
        } else if held.is_empty() {
            print::line("Nothing is held.");
        } else if let Some(name) = &self.name {
            held.iter().for_each(print_difference);
            print::line(&for_terminal(&format!(
                "To accept that: skillgate accept {name} --digest {}",
                digest_of(&held)
            )));
        } else {
            held.iter().for_each(print_difference);
            print::line("To accept one: skillgate accept NAME --digest DIGEST");
        }
        Ok(())
    }
}

impl AcceptCommand {
    /// It accepts exactly what it prints.
    pub async fn run(self) -> Result<()> {
        let (remote, held) = (&self.remote, fetch_held(&self.remote, Some(&self.name)).await?);
        held.iter().for_each(print_difference);
        let digest = self.digest.unwrap_or_else(|| digest_of(&held));
        let request = remote.request(Method::POST, &["skills", &self.name, "accept"])?.json(&json!({"digest": digest}));
        print::table(
            &["name", "status", "revision"],
            remote.send(request).await?["accepted"].as_array().map_or(&[], Vec::as_slice),
        );
        Ok(())
    }
}

/// The details of each member that is held under a name.
async fn fetch_held(remote: &RemoteGateway, name: Option<&str>) -> Result<Vec<Value>> {
    let (listed, mut held) = (remote.send(remote.request(Method::GET, &["skills"])?).await?, Vec::new());
    for skill in listed["skills"].as_array().into_iter().flatten() {
        let own = skill["name"].as_str().unwrap_or_default();
        let names = [Some(own), skill["tool_name"].as_str(), collection_name(own)];
        let is_held =
            skill["diagnostics"].as_array().is_some_and(|all| all.iter().any(|it| it["rule"] == "definition-held"));
        if is_held && (name.is_none() || names.contains(&name)) {
            let details = remote.send(remote.request(Method::GET, &["skills", own])?).await?;
            anyhow::ensure!(details["held"].is_object(), "only an admin or an auditor may see what is held");
            held.push(json!({"name": own, "held": details["held"]}));
        }
    }
    Ok(held)
}

fn digest_of(held: &[Value]) -> String {
    digest_of_all(held.iter().filter_map(|skill| skill["held"]["digest"].as_str()))
}

/// A server wrote this text, so every invisible character of it is spelled out.
fn print_difference(skill: &Value) {
    let (held, text) = (&skill["held"], |value: &Value| value.as_str().unwrap_or_default().to_owned());
    let kind = if held["is_new"] == true { "is new" } else { "has changed" };
    let mut lines = vec![format!("{} {kind} (digest {})", text(&skill["name"]), text(&held["digest"]))];
    for change in held["changes"].as_array().into_iter().flatten() {
        lines.push(format!("  {}", text(&change["path"])));
        lines.extend(
            [("-", "before"), ("+", "after")]
                .iter()
                .filter_map(|(sign, key)| Some(format!("  {sign} {}", change.get(key)?))),
        );
    }
    for error in held["errors"].as_array().into_iter().flatten() {
        lines.push(format!("  It could not serve: {} ({})", text(&error["message"]), text(&error["hint"])));
    }
    lines.iter().chain([&String::new()]).for_each(|line| print::line(&for_terminal(line)));
}
