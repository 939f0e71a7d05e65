//! `skillgate skills`: lists what a running gateway serves, and says why a skill does not.

use anyhow::{Context, Result};
use clap::Args;
use reqwest::Method;
use serde::Deserialize;

use super::{print, remote::RemoteGateway};
use crate::skill::Diagnostic;

#[derive(Args)]
pub struct SkillsCommand {
    /// First scan the skills' directories, and wait until the changes are live. This needs an admin's key
    #[arg(long)]
    reload: bool,
    /// Print JSON, with the warnings too
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    remote: RemoteGateway,
}

impl SkillsCommand {
    pub async fn run(self) -> Result<()> {
        let request = match self.reload {
            true => self.remote.request(Method::POST, &["skills", "reload"])?,
            false => self.remote.request(Method::GET, &["skills"])?,
        };
        let listing = self.remote.send(request).await?;
        if self.json {
            print::json(&listing);
            return Ok(());
        }
        let skills = listing["skills"].as_array().context("the reply has no `skills`")?;
        print::table(&["name", "status", "revision", "version"], skills);
        for skill in skills {
            for error in Vec::<Diagnostic>::deserialize(&skill["diagnostics"])?.iter().filter(|it| it.is_error()) {
                print::line(&print::plain(&format!("{}: {error}", skill["name"].as_str().unwrap_or_default())));
            }
        }
        for problem in listing["problems"].as_array().into_iter().flatten() {
            let [root, message] = ["root", "message"].map(|field| problem[field].as_str().unwrap_or_default());
            print::line(&print::plain(&format!("{root}: {message}")));
        }
        Ok(())
    }
}
