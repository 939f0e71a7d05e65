//! `skillgate config`: shows the settings, either as a gateway would start with them or as a running one has them.

use anyhow::{Context, Result};
use clap::Args;
use reqwest::Method;
use serde_json::{Value, json};

use super::{print, remote::RemoteGateway, settings::SettingsFlags};
use crate::{client, settings::LiveSettings, telemetry::logging};

#[derive(Args)]
pub struct ConfigCommand {
    /// A setting or a section, such as `calls.timeout` or `calls` [default: all]
    name: Option<String>,
    /// Ask the running gateway, instead of reading the file and the variables here. --url and SKILLGATE_URL imply it
    #[arg(long)]
    running: bool,
    /// Read the file and the variables here, even if SKILLGATE_URL is set
    #[arg(long, conflicts_with_all = ["running", "reload"])]
    local: bool,
    /// Have the running gateway read its file now
    #[arg(long)]
    reload: bool,
    /// Leave out the settings that have their defaults
    #[arg(long)]
    changed: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    settings: SettingsFlags,
    #[command(flatten)]
    remote: RemoteGateway,
}

impl ConfigCommand {
    pub async fn run(self) -> Result<()> {
        let mut shown = self.fetch().await?;
        let settings = shown["settings"].as_array_mut().context("the reply has no `settings`")?;
        if let Some(name) = &self.name {
            settings.retain(|setting| format!("{}.", text(&setting["name"])).starts_with(&format!("{name}.")));
            anyhow::ensure!(!settings.is_empty(), "`{name}` is not a setting");
        }
        settings.retain(|setting| !self.changed || setting["source"] != "default" || setting["needs_restart"] == true);
        if self.json {
            print::json(&shown);
            return Ok(());
        }
        print_table(shown["settings"].as_array().expect("it was just filtered"));
        if let Some(error) = shown["error"].as_str() {
            print::line(&print::plain(&format!("The file's latest content is not in effect: {error}")));
        }
        Ok(())
    }

    async fn fetch(&self) -> Result<Value> {
        let remote = &self.remote;
        if self.reload {
            return remote.send(remote.request(Method::POST, &["config", "reload"])?).await;
        } else if self.running || remote.is_named() && !self.local {
            return remote.send(remote.request(Method::GET, &["config"])?).await;
        }
        let config = self.settings.load(Vec::new(), None)?;
        let shown = json!({"file": config.file, "settings": config.shown()});
        // These checks are those of a reload, so that the command tells whether a gateway would take the file.
        logging::filter(&config.log)?;
        LiveSettings::new(config.into(), client::builder().build()?)?;
        Ok(shown)
    }
}

/// The value comes last and is never cut, because a list of policies is long.
fn print_table(settings: &[Value]) {
    let row = |setting: &Value| {
        let source = setting["variable"].as_str().unwrap_or(text(&setting["source"]));
        let mut value = print::one_line(&setting["value"]);
        if setting["needs_restart"] == true {
            value += &format!(" (after a restart: {})", print::one_line(&setting["after_restart"]));
        }
        let edit = if setting["is_live"] == true { "live" } else { "restart" };
        [text(&setting["name"]), source, edit, &value].map(print::plain).to_vec()
    };
    let heading = ["SETTING", "FROM", "EDIT", "VALUE"].map(String::from).to_vec();
    print::rows(&Vec::from_iter([heading].into_iter().chain(settings.iter().map(row))));
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
