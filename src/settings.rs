//! The settings in effect, with all that is compiled from them.
//!
//! An edit of the configuration file replaces the whole `Settings` at once. A request takes the current one when it
//! arrives and hands it to all its calls, so none of them sees a mix of old and new.

use std::sync::Arc;

use anyhow::Result;
use arc_swap::ArcSwap;
use tokio::sync::watch;

use crate::{
    config::Config,
    model::Models,
    rules::Rules,
    trust::{ConfiguredCredentials, Grants, RateLimits},
    webhook::Webhook,
};

pub struct Settings {
    /// How many times the settings have been replaced since the start.
    pub generation: u64,
    pub config: Arc<Config>,
    pub credentials: ConfiguredCredentials,
    pub grants: Grants,
    pub models: Models,
    pub rules: Rules,
    pub rate_limits: RateLimits,
    pub webhook: Option<Arc<Webhook>>,
}

/// A handle to whichever settings are in effect. It is cheap to clone.
#[derive(Clone)]
pub struct LiveSettings(Arc<Shared>);

struct Shared {
    current: ArcSwap<Settings>,
    changes: watch::Sender<()>,
    client: reqwest::Client,
}

impl Settings {
    fn new(config: Arc<Config>, client: &reqwest::Client, earlier: Option<&Self>) -> Result<Self> {
        Ok(Self {
            generation: earlier.map_or(0, |earlier| earlier.generation + 1),
            grants: Grants::new(&config, earlier.map(|it| &it.grants))?,
            credentials: ConfiguredCredentials::new(&config, client, earlier.map(|it| &it.credentials))?,
            models: Models::new(&config, earlier.map(|it| &it.models))?,
            rules: Rules::new(&config)?,
            rate_limits: RateLimits::new(&config, earlier.map(|it| &it.rate_limits)),
            webhook: Webhook::new(&config.approvals, client.clone())?,
            config,
        })
    }
}

impl LiveSettings {
    /// `client` is the gateway's one HTTP client.
    pub fn new(config: Arc<Config>, client: reqwest::Client) -> Result<Self> {
        let current = ArcSwap::from_pointee(Settings::new(config, &client, None)?);
        Ok(Self(Arc::new(Shared { current, changes: watch::Sender::default(), client })))
    }

    pub fn current(&self) -> Arc<Settings> {
        self.0.current.load_full()
    }

    pub fn config(&self) -> Arc<Config> {
        self.0.current.load().config.clone()
    }

    /// A receiver that is notified after each replacement.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.0.changes.subscribe()
    }

    /// The settings that follow the current ones, unless anything in `config` is wrong.
    pub fn compile(&self, config: Config) -> Result<Settings> {
        Settings::new(config.into(), &self.0.client, Some(&self.current()))
    }

    /// Puts the settings into effect. No other replacement may have come since they were compiled.
    pub fn replace(&self, settings: Settings) {
        self.0.current.store(settings.into());
        self.0.changes.send_replace(());
    }
}
