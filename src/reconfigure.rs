//! Takes up edits of the configuration file while the gateway runs.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use arc_swap::ArcSwapOption;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use utoipa::ToSchema;

use crate::{
    catalog::{Loader, Problem},
    config::ShownSetting,
    envelope::Failure,
    settings::LiveSettings,
    store::{Store, events::NewEvent},
    task::blocking,
    telemetry::logging,
    trust::{Caller, Role},
    webhook::Delivery,
};

/// The file is polled, because a mounted ConfigMap or a file server sends no event for it. An edit counts once two polls
/// have read the same, so that a file which is being written is not taken for finished.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The settings and sections that decide whether a skill loads, so that a change of one has the skills read again.
const DECIDE_LOADING: [&str; 6] = ["secrets", "settings", "models", "sandbox", "gate", "accepted_findings"];

pub struct Reconfigurer {
    settings: LiveSettings,
    loader: Arc<Loader>,
    store: Store,
    replica: String,
    /// Why the file's latest content is not in effect.
    error: ArcSwapOption<String>,
    /// Held while the file is read and applied, so that an older content cannot follow a newer one.
    turn: Mutex<()>,
}

/// The settings of one replica.
#[derive(Serialize, ToSchema)]
pub struct Configuration {
    replica: String,
    #[schema(value_type = Option<String>)]
    file: Option<PathBuf>,
    /// Why the file's latest content was refused. The last good one is still in effect.
    error: Option<String>,
    /// The settings that have changed in the file, and keep their old values until a restart.
    needs_restart: Vec<String>,
    settings: Vec<ShownSetting>,
}

impl Reconfigurer {
    pub fn new(settings: LiveSettings, loader: Arc<Loader>, store: Store, replica: String) -> Arc<Self> {
        Arc::new(Self { settings, loader, store, replica, error: ArcSwapOption::empty(), turn: Mutex::default() })
    }

    pub fn describe(&self, caller: &Caller) -> Result<Configuration, Failure> {
        caller.require(Role::Admin)?;
        let config = self.settings.config();
        Ok(Configuration {
            replica: self.replica.clone(),
            file: config.file.clone(),
            error: self.error(),
            needs_restart: config.written.awaiting_restart().into_iter().map(String::from).collect(),
            settings: config.shown(),
        })
    }

    pub fn error(&self) -> Option<String> {
        self.error.load().as_deref().cloned()
    }

    /// What in the file is not in effect. Only an admin may see this, because an error can quote the file.
    pub fn problems(&self) -> Vec<Problem> {
        let config = self.settings.config();
        let refused = self.error().map(|error| format!("its last good content is still in effect: {error}"));
        let awaiting = config.written.awaiting_restart().join("`, `");
        let awaiting = (!awaiting.is_empty()).then(|| format!("a restart is needed for the change of `{awaiting}`"));
        let root = config.file.clone().unwrap_or_default().display().to_string();
        refused.into_iter().chain(awaiting).map(|message| Problem { root: root.clone(), message }).collect()
    }

    /// Reads the file now for an admin, and waits until the skills have followed.
    pub async fn reload_for(self: &Arc<Self>, caller: &Caller) -> Result<Configuration, Failure> {
        caller.require(Role::Admin)?;
        let (this, admin) = (self.clone(), caller.name.clone());
        // It has a task of its own, so that a disconnect cannot come between the change and its record.
        let reloaded = tokio::spawn(async move { this.reload(Some(&admin)).await }).await;
        let refused = |error| Failure::invalid(format!("The settings are as they were: {error:#}."));
        reloaded.expect("a reload does not panic").map_err(refused)?;
        self.describe(caller)
    }

    /// Reloads in the background. What comes of it is logged.
    pub fn reload_soon(self: &Arc<Self>) {
        let this = self.clone();
        tokio::spawn(async move { this.reload(None).await });
    }

    /// Reloads whenever the file changes. It returns at once if there is no file that could.
    pub async fn watch_file(self: Arc<Self>) {
        let Some(file) = self.settings.config().file.clone().filter(|file| file.is_file()) else { return };
        // The first content counts as new too, since the file may have changed while the gateway was starting.
        let (mut previous, mut taken) = (None, None);
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let content = Some(read(&file).await.ok());
            if content == previous && content != taken {
                taken.clone_from(&content);
                self.reload_soon();
            }
            previous = content;
        }
    }

    async fn reload(&self, admin: Option<&str>) -> Result<()> {
        let earlier = self.settings.config();
        let file = earlier.file.as_deref().context("the gateway was started with no configuration file")?;
        let turn = self.turn.lock().await;
        let (earlier, applied) = (self.settings.config(), self.apply(file).await);
        let error = applied.as_ref().err().map(|error| format!("{error:#}"));
        let earlier_error = self.error.swap(error.clone().map(Arc::new));
        let config = self.settings.config();
        drop(turn);

        if error.is_some() && error.as_ref() != earlier_error.as_deref() {
            tracing::error!(error, "the configuration file is refused; its last good content stays in effect");
            self.record("config.refused", admin, json!({"replica": self.replica})).await;
        }
        applied?;
        let (changed, needs_restart) =
            (config.written.changed_since(&earlier.written), config.written.awaiting_restart());
        if config.written == earlier.written && earlier_error.is_none() {
            return Ok(());
        }
        tracing::info!(changed = changed.join(", "), "the configuration is reloaded");
        if !needs_restart.is_empty() {
            tracing::warn!(settings = needs_restart.join(", "), "some changed settings need a restart");
        }
        let details = json!({"replica": self.replica, "changed": changed, "needs_restart": needs_restart});
        let decides_loading = |name: &&str| name.split('.').next().is_some_and(|it| DECIDE_LOADING.contains(&it));
        let follow = self.loader.take_up_settings(changed.iter().any(decides_loading));
        tokio::join!(self.record("config.reloaded", admin, details), follow);
        Ok(())
    }

    async fn apply(&self, file: &Path) -> Result<()> {
        let (earlier, content, file) = (self.settings.config(), read(file).await?, file.to_owned());
        let settings = self.settings.clone();
        // Compiling the settings reads certificates from disk.
        let compiled = blocking(move || {
            let config = earlier.reloaded(&file, content)?;
            let log_filter = logging::filter(&config.log)?;
            let changed = (config.written != earlier.written).then(|| settings.compile(config)).transpose()?;
            anyhow::Ok(changed.map(|settings| (settings, log_filter)))
        });
        let Some((settings, log_filter)) = compiled.await? else { return Ok(()) };
        if settings.webhook.is_some() && self.settings.current().webhook.is_none() {
            Delivery::begin(&self.store).await;
        }
        self.settings.replace(settings);
        logging::set_filter(log_filter);
        Ok(())
    }

    async fn record(&self, kind: &str, admin: Option<&str>, details: Value) {
        if let Err(error) = self.store.record_event(&NewEvent { kind, by: admin, details, ..NewEvent::default() }).await
        {
            tracing::warn!(%error, event = kind, "cannot record an event");
        }
    }
}

async fn read(file: &Path) -> Result<Vec<u8>> {
    let file = file.to_owned();
    blocking(move || {
        let cannot_read = || format!("cannot read the configuration file {}", file.display());
        // A pipe has given its content already, and reading it again could wait for ever.
        ensure!(fs::metadata(&file).with_context(cannot_read)?.is_file(), "{} again", cannot_read());
        fs::read(&file).with_context(cannot_read)
    })
    .await
}
