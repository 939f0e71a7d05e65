//! `skillgate keys`: manages API keys. It works on the database rather than through a gateway, so that it can make the
//! first key.

use std::{env, time::Duration};

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{print, settings::SettingsFlags};
use crate::{
    config::parse_duration,
    memory::Memory,
    store::{Store, api_keys::ApiKey},
    trust::{DEFAULT_PROJECT, Role, keys},
};

#[derive(Args)]
pub struct KeysCommand {
    #[command(subcommand)]
    action: KeysAction,
    #[command(flatten)]
    settings: SettingsFlags,
}

#[derive(Subcommand)]
enum KeysAction {
    /// Make a caller's key and print it. It cannot be shown again
    Create {
        /// The caller's name, which its records keep
        name: String,
        /// A role that the key has. Repeat it for several
        #[arg(long = "role", value_name = "ROLE", required = true, num_args = 1.., value_delimiter = ',')]
        roles: Vec<Role>,
        /// The project that the caller belongs to
        #[arg(long, default_value = DEFAULT_PROJECT)]
        project: String,
        /// Only skills whose names match, such as 'inventory:*'. Repeat it for several [default: all skills]
        #[arg(long, value_name = "GLOB", value_delimiter = ',')]
        allow: Vec<String>,
        /// The end user who holds the key. Its calls are made for that user, and cannot name another
        #[arg(long, value_name = "ID")]
        user: Option<String>,
    },
    /// List the keys that work
    List {
        /// Also list the keys that have ended
        #[arg(long)]
        all: bool,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print a new key with the same rights, and end the old one
    Rotate {
        /// The caller's name
        name: String,
        /// How long the old key still works
        #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = parse_duration)]
        grace: Duration,
    },
    /// End all of a caller's keys
    Revoke {
        /// The caller's name
        name: String,
    },
}

impl KeysCommand {
    pub async fn run(self) -> Result<()> {
        let config = self.settings.load(Vec::new(), None)?;
        if matches!(self.action, KeysAction::Create { .. })
            && config.database_url.is_none()
            && !config.state_dir.exists()
        {
            let directory = super::print::plain(&config.state_dir.to_string_lossy());
            eprintln!(
                "There is no gateway's database in {directory}, so this makes a new one. If you have a gateway already, \
                 run the command in its directory, with its --config."
            );
        }
        let store = Store::open(&config, Memory::for_config(&config)).await?;
        let outcome = self.action.run(&store).await;
        store.close().await;
        outcome
    }
}

impl KeysAction {
    /// After a change, this waits until every gateway that can reach the database has had time to act on it.
    async fn run(self, store: &Store) -> Result<()> {
        let no_key = |name: &str| format!("`{name}` has no key here; `skillgate keys list` shows the callers");
        let by = operator();
        match self {
            Self::Create { name, roles, project, allow, user } => {
                let rights = keys::rights(&name, &roles, &project, &allow, user.as_deref())?;
                let (key, hashed) = keys::generate()?;
                ensure!(
                    store.create_api_key(&hashed, &rights, &by).await?,
                    "`{name}` has a key already. Rotate it, or revoke it and create it again"
                );
                print::line(&key);
                sleep(keys::CLOSED_WITHIN).await;
            }
            Self::Rotate { name, grace } => {
                let (key, hashed) = keys::generate()?;
                ensure!(store.rotate_api_key(&name, &hashed, grace, &by).await?, no_key(&name));
                print::line(&key);
                sleep(keys::REVOKED_WITHIN.saturating_sub(grace)).await;
            }
            Self::Revoke { name } => {
                ensure!(store.revoke_api_keys(&name, &by).await?, no_key(&name));
                sleep(keys::REVOKED_WITHIN).await;
                eprintln!("The keys of `{name}` no longer work.");
            }
            Self::List { all, json } => {
                let keys: Vec<_> = store.api_keys(all).await?.into_iter().map(describe).collect();
                if json {
                    print::json(&json!({"items": keys}));
                } else {
                    let columns = ["caller", "key", "status", "project", "roles", "allow", "created_at", "user"];
                    print::table(&columns, &keys);
                }
            }
        }
        Ok(())
    }
}

/// Who the event feed says has changed a key. The command needs no key itself, so it names the system's user.
fn operator() -> String {
    let name =
        ["SUDO_USER", "USER", "LOGNAME"].into_iter().find_map(|name| env::var(name).ok().filter(|it| !it.is_empty()));
    format!("cli:{}", name.unwrap_or_else(|| rustix::process::getuid().as_raw().to_string()))
}

fn describe(key: ApiKey) -> Value {
    let status = match key.grace_left {
        _ if key.revoked => "revoked",
        Some(Duration::ZERO) => "rotated",
        Some(_) => "in grace",
        None => "active",
    };
    let (rights, hint) = (key.rights, format!("{}…", key.hashed.hint));
    let allow = if rights.allow.is_empty() { vec!["*".into()] } else { rights.allow };
    json!({
        "caller": rights.caller, "key": hint, "status": status, "project": rights.project, "roles": rights.roles,
        "allow": allow, "created_at": key.created_at, "user": rights.end_user,
    })
}
