//! Settings: the compiled-in defaults, overlaid by a file, then variables, then flags.

mod addresses;
mod credentials;
mod models;
mod quoted;
mod rules;
mod settings;
mod shown;
mod values;
pub mod variables;
mod written;

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

pub use addresses::{base_url, check_database_url};
use anyhow::{Context, Result, anyhow, bail, ensure};
pub use credentials::*;
pub use models::{Model, ModelProvider};
use quoted::MaybeQuoted;
pub use rules::*;
use serde_json::{Map, Value};
pub use settings::*;
pub use shown::ShownSetting;
pub use values::{Globs, SecretString, parse_duration, parse_flag};
use written::{SettingSource, Written};

use crate::{text, yaml};

const DEFAULTS: &str = include_str!("../../config/skillgate.yaml");

/// The highest value of `limits.nesting`, and the nesting limit of the settings themselves. `serde_json` stops at 128
/// levels, and an envelope or a turn wraps a value in a few more.
const MAX_NESTING_LIMIT: usize = 100;

impl Config {
    /// Reads and checks the settings. `flags` holds those from the command line, in the shape of the file.
    pub fn load(file: Option<&Path>, flags: Map<String, Value>) -> Result<Self> {
        let content = file.map(|file| fs::read(file).with_context(|| cannot_use(file))).transpose()?;
        Self::merge(file.zip(content), flags)
    }

    /// The settings that are in effect once the file has this `content`. One that needs a restart keeps its value, but
    /// must be valid all the same, or the next start would fail.
    pub fn reloaded(&self, file: &Path, content: Vec<u8>) -> Result<Self> {
        let edited = Self::merge(Some((file, content)), self.flags.clone())?;
        // A program that writes the file empties it first, and to take that for the defaults would drop every policy.
        ensure!(
            edited.written.has_any_from(SettingSource::File) || !self.written.has_any_from(SettingSource::File),
            "the configuration file {} has become empty; restart the gateway if that is meant",
            file.display()
        );
        let written = edited.written.keeping_fixed(&self.written);
        Ok(Self {
            written: written.clone(),
            flags: edited.flags,
            file: edited.file,
            ..Self::from_tree(written.tree())?
        })
    }

    pub fn shown(&self) -> Vec<ShownSetting> {
        self.written.0.iter().map(ShownSetting::from).collect()
    }

    /// `file` is the path and the content of the configuration file.
    fn merge(file: Option<(&Path, Vec<u8>)>, flags: Map<String, Value>) -> Result<Self> {
        let (defaults, mut from_file) = (defaults(), Value::Null);
        let (mut tree, (file, content)) = (defaults.clone(), file.unzip());
        if let Some((file, content)) = file.zip(content) {
            from_file = parse(content).with_context(|| cannot_use(file))?;
            overlay(&mut tree, from_file.clone(), "").with_context(|| cannot_use(file))?;
        }
        variables::overlay(&mut tree)?;
        overlay(&mut tree, flags.clone().into(), "")?;
        let written = Written::of(&defaults, &from_file, &flags, &tree);
        Ok(Self { file: file.map(std::path::absolute).transpose()?, flags, written, ..Self::from_tree(tree)? })
    }

    fn from_tree(tree: Value) -> Result<Self> {
        let budgets = tree["budgets"].clone();
        let mut config: Self = serde_path_to_error::deserialize(MaybeQuoted(tree)).map_err(|error| {
            let advice = advice_on_tokens(&budgets, error.path()).unwrap_or_default();
            anyhow!("the setting `{}` is wrong: {}{advice}", error.path(), error.inner())
        })?;
        config.check()?;
        config.state_dir = std::path::absolute(&config.state_dir).context("`state_dir` is not a path")?;
        config.routing.cache_dir.get_or_insert_with(|| config.state_dir.join("models"));
        Ok(config)
    }

    /// Creates the state directory for this user alone, since it holds the skills' data and, on SQLite, the records.
    pub fn create_state_dir(&self) -> Result<&Path> {
        let created = crate::disk::create_private_dir(&self.state_dir);
        created.with_context(|| format!("cannot create the state directory {}", self.state_dir.display()))?;
        Ok(&self.state_dir)
    }

    /// Adapts the settings for a command that loads skills itself, such as `check`. A gateway may be running with the
    /// same settings, so the command gets its own `state_dir` and database, and shares only the model's cache.
    pub fn prepare_for_one_command(&mut self, state_dir: &Path) {
        (self.state_dir, self.database_url, self.gate.enabled) = (state_dir.into(), None, false);
        self.scan.ready_timeout = self.dependencies.install_timeout + self.workers.start_timeout;
        (self.oidc, self.rate_limits, self.approvals.webhook_url) = (Vec::new(), Vec::new(), None);
        self.admin_key = None;
        self.budgets.iter_mut().for_each(|budget| budget.notify = false);
    }

    /// The files of the secrets and of the gateway's own credentials, and those of a SQLite database that
    /// `database_url` names. They need not exist.
    pub fn confidential_files(&self) -> impl Iterator<Item = PathBuf> {
        let sqlite = self.database_url.as_ref().and_then(|url| url.expose().strip_prefix("sqlite:"));
        let sqlite = sqlite.and_then(|rest| rest.strip_prefix("//").unwrap_or(rest).split('?').next());
        let database =
            sqlite.into_iter().flat_map(|file| ["", "-wal", "-shm"].map(|suffix| format!("{file}{suffix}").into()));
        let tokens = self.oidc.iter().filter_map(|issuer| issuer.token_file.clone());
        let collector_keys = ["OTEL_EXPORTER_OTLP_CLIENT_KEY", "OTEL_EXPORTER_OTLP_TRACES_CLIENT_KEY"];
        let collector_keys =
            collector_keys.into_iter().filter_map(|name| Some(std::env::var(name).ok()?.trim().into()));
        let secrets = self.secrets.iter().filter_map(SecretGrant::confidential_file);
        let model_keys = self.models.iter().filter_map(|model| model.api_key_file.clone());
        secrets.chain(model_keys).chain(database).chain(tokens).chain(collector_keys)
    }

    /// The gateway's variables that hold a secret or a model's key, which no process of a skill may inherit.
    pub fn confidential_variables(&self) -> impl Iterator<Item = &String> {
        let model_keys = self.models.iter().filter_map(|model| model.api_key_env.as_ref());
        self.secrets.iter().filter_map(SecretGrant::variable).chain(model_keys)
    }

    #[cfg(any(test, fuzzing))]
    pub fn defaults() -> Self {
        serde_json::from_value(defaults()).unwrap()
    }

    fn check(&self) -> Result<()> {
        ensure!(
            (8..=MAX_NESTING_LIMIT).contains(&self.limits.nesting),
            "`limits.nesting` must be from 8 to {MAX_NESTING_LIMIT}"
        );
        ensure!(
            self.routing.threshold.is_none_or(|it| (0.0..=1.0).contains(&it)),
            "`routing.threshold` must be from 0 to 1"
        );
        ensure!(self.limits.memory >= bytesize::ByteSize::mib(16), "`limits.memory` must be at least 16 MiB");
        ensure!((1..=32).contains(&self.limits.call_depth), "`limits.call_depth` must be from 1 to 32");
        ensure!((0.0..=100.0).contains(&self.gate.min_pass), "`gate.min_pass` must be a percentage from 0 to 100");
        ensure!(
            self.telemetry.sample.is_none_or(|it| (0.0..=1.0).contains(&it)),
            "`telemetry.sample` must be from 0 to 1"
        );
        ensure!(self.calls.lease >= Duration::from_secs(1), "`calls.lease` must be at least 1s");
        self.http.public_base_url()?;
        self.http.allowed_origins()?;
        if let Some(url) = &self.database_url {
            check_database_url(url.expose(), "database_url")?;
        }
        let base = &self.dependencies.base_packages;
        for (list, packages, example) in [("python", &base.python, "pypdf>=5"), ("npm", &base.npm, "docx@9")] {
            let starts_a_name = |c: char| c.is_alphanumeric() || c == '@' && list == "npm";
            if let Some(wrong) =
                packages.iter().position(|it| !it.starts_with(starts_a_name) || it.contains(['\n', '\r']))
            {
                bail!("`dependencies.base_packages.{list}[{wrong}]` must name one package, such as `{example}`");
            }
        }
        for (name, is_zero) in [
            ("database.timeout", self.database.timeout.is_zero()),
            ("limits.values", self.limits.values == 0),
            ("http.max_connections", self.http.max_connections == 0),
            ("http.idle_timeout", self.http.idle_timeout.is_zero()),
            ("http.body_timeout", self.http.body_timeout.is_zero()),
            ("scan.interval", self.scan.interval.is_zero()),
            ("scan.remote_interval", self.scan.remote_interval.is_zero()),
            ("limits.mcp_sessions", self.limits.mcp_sessions == 0),
            ("calls.timeout", self.calls.timeout.is_zero()),
            ("calls.max_running", self.calls.max_running == 0),
            ("workers.per_skill", self.workers.per_skill == 0),
            ("workers.max", self.workers.max == 0),
            ("approvals.expires_after", self.approvals.expires_after.is_zero()),
            ("retention.keys", self.retention.keys.is_zero()),
            ("retention.files", self.retention.files.is_zero()),
            ("retention.interval", self.retention.interval.is_zero()),
            ("models.timeout", self.models.iter().any(|model| model.timeout.is_zero())),
            ("git.interval", self.git.iter().any(|source| source.interval.is_zero())),
            ("rate_limits.every", self.rate_limits.iter().any(|limit| limit.every.is_zero())),
        ] {
            ensure!(!is_zero, "`{name}` must be more than zero");
        }
        Ok(())
    }
}

fn defaults() -> Value {
    yaml::parse(DEFAULTS, MAX_NESTING_LIMIT).expect("the compiled-in settings are valid YAML")
}

fn parse(content: Vec<u8>) -> Result<Value> {
    Ok(yaml::parse(&yaml::decode(content)?, MAX_NESTING_LIMIT)?)
}

fn cannot_use(file: &Path) -> String {
    format!("cannot use the configuration file {}", file.display())
}

/// Lays `layer` over `base`, and refuses a key that `base` does not have. `path` is their dotted name, which is empty
/// at the top.
fn overlay(base: &mut Value, layer: Value, path: &str) -> Result<()> {
    match (base, layer) {
        // YAML reads a section or a list whose lines are all commented out as null.
        (Value::Object(_) | Value::Array(_), Value::Null) => {}
        (Value::Object(base), Value::Object(layer)) => {
            for (key, value) in layer {
                let path = if path.is_empty() { key.clone() } else { format!("{path}.{key}") };
                let Some(setting) = base.get_mut(&key) else {
                    match text::nearest(&key, base.keys().map(String::as_str), 1).first() {
                        Some(near) => bail!("`{path}` is not a setting; did you mean `{near}`?"),
                        None => bail!("`{path}` is not a setting"),
                    }
                };
                overlay(setting, value, &path)?;
            }
        }
        (Value::Object(_), _) if path.is_empty() => bail!("expected `setting: value` lines"),
        (Value::Array(base), one) if !one.is_array() => *base = vec![one],
        (base, layer) => *base = layer,
    }
    Ok(())
}
