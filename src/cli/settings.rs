//! The flags that say which gateway's settings and database to use.

use std::{ffi::OsString, path::Path};

use anyhow::{Result, ensure};
use clap::Args;
use serde_json::Value;

use crate::config::{Config, variables};

#[derive(Args)]
pub struct SettingsFlags {
    /// A settings file
    #[arg(long, value_name = "FILE", env = "SKILLGATE_CONFIG", global = true)]
    config: Option<OsString>,
    /// The database: postgres://... or sqlite:PATH [default: SQLite in the state directory]
    #[arg(long, value_name = "URL", global = true)]
    database_url: Option<String>,
    /// Where the gateway keeps its own files [default: ./.skillgate]
    #[arg(long, value_name = "DIR", global = true)]
    state_dir: Option<String>,
}

impl SettingsFlags {
    /// Refuses to pass over a file that looks like the settings, since its policies and budgets would not hold. The
    /// file is not read by itself, because one that came with someone else's skills could switch the sandbox off.
    pub fn refuse_unnamed_file(&self) -> Result<()> {
        for file in ["skillgate.yaml", "skillgate.yml"] {
            ensure!(
                self.config.is_some() || !Path::new(file).is_file(),
                "there is a {file} here, which is not read unless you name it. Add `--config {file}`, or rename the file"
            );
        }
        Ok(())
    }

    /// Loads the settings, with these flags and the command's own `skills` and `listen` overriding the other sources.
    pub fn load(&self, skills: Vec<String>, listen: Option<String>) -> Result<Config> {
        // Clap has read `SKILLGATE_CONFIG` already. It is checked again so that the error for an empty value names the
        // variable.
        variables::read("CONFIG")?;
        let flags = [
            ("skills", Value::from(Some(skills).filter(|skills| !skills.is_empty()))),
            ("listen", listen.into()),
            ("database_url", self.database_url.clone().into()),
            ("state_dir", self.state_dir.clone().into()),
        ];
        let given = flags.into_iter().filter(|(_, value)| !value.is_null()).map(|(name, value)| (name.into(), value));
        Config::load(self.config.as_deref().map(Path::new), given.collect())
    }
}
