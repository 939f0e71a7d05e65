//! One running gateway: its parts, the order in which they start, and the order in which they stop.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use axum::http::HeaderMap;
use tokio_util::sync::CancellationToken;

use crate::{
    approval::Approvals,
    builtin::Builtins,
    call::{CallPath, Parts},
    catalog::Loader,
    client,
    config::Config,
    envelope::Failure,
    files::Files,
    memory::{Memory, release},
    quality::{self, RevisionGate},
    reconfigure::Reconfigurer,
    route::Router,
    runtime::{self, Runtime},
    settings::{LiveSettings, Settings},
    store::Store,
    task::blocking,
    telemetry::Telemetry,
    tools::ToolLists,
    trust::{Authenticator, Caller},
    webhook::Delivery,
};

const RELEASE_MEMORY_EVERY: Duration = Duration::from_secs(1);

/// Who has sent a request, and the settings that hold for all of it.
pub struct Authenticated {
    pub caller: Caller,
    pub settings: Arc<Settings>,
}

pub struct Gateway {
    /// The settings as they were at the start. Those that can change since are read from `settings`.
    pub config: Arc<Config>,
    pub settings: LiveSettings,
    pub reconfigurer: Arc<Reconfigurer>,
    pub store: Store,
    pub files: Files,
    pub memory: Memory,
    pub loader: Arc<Loader>,
    pub runtime: Arc<Runtime>,
    authenticator: Arc<Authenticator>,
    pub approvals: Arc<Approvals>,
    pub builtins: Arc<Builtins>,
    pub calls: Arc<CallPath>,
    pub router: Arc<Router>,
    pub telemetry: Arc<Telemetry>,
    pub tools: ToolLists,
    webhook_delivery: Delivery,
    /// Cancelled when the gateway is told to stop, which fails `/readyz` and ends long polls.
    pub stopping: CancellationToken,
}

impl Gateway {
    pub async fn start(config: Arc<Config>, address: SocketAddr) -> Result<Arc<Self>> {
        release::return_large_blocks_at_once();
        let client = client::builder().build().context("cannot set up the HTTP client")?;
        let settings = LiveSettings::new(config.clone(), client.clone())?;
        runtime::delete_abandoned_files(config.create_state_dir()?);
        let memory = Memory::for_config(&config);
        let store = Store::open(&config, memory.clone()).await?;
        if settings.current().webhook.is_some() {
            Delivery::begin(&store).await;
        }
        let files = Files::start(settings.clone(), store.clone(), memory.clone()).await?;
        let authenticator = Authenticator::start(&config, &settings.current().credentials, store.clone()).await?;
        if store.is_sqlite() && !address.ip().to_canonical().is_loopback() {
            tracing::warn!(
                "SERVING BEYOND LOOPBACK ON SQLITE: run exactly one replica. Replicas with a SQLite file each share no \
                 idempotency keys or approvals, so a retried write could run twice. Set `database_url` to Postgres"
            );
        }
        let runtime = Runtime::start(settings.clone(), client)?;
        let approvals = Approvals::new(store.clone());

        let host = || format!("{}:{}", rustix::system::uname().nodename().to_string_lossy(), address.port());
        let replica = config.replica.clone().unwrap_or_else(host);
        let loader = Loader::start(settings.clone(), replica.clone(), store.clone(), runtime.clone()).await?;
        let reconfigurer = Reconfigurer::new(settings.clone(), loader.clone(), store.clone(), replica.clone());
        let telemetry = Telemetry::start(&config, &replica)?;
        let router = Router::start(&config.routing, loader.clone(), store.clone(), telemetry.clone());
        let builtins =
            Arc::new(Builtins::new(config.clone(), store.clone(), files.clone(), runtime.clone(), router.clone()));
        let calls = CallPath::start(Parts {
            settings: settings.clone(),
            replica,
            store: store.clone(),
            files: files.clone(),
            memory: memory.clone(),
            loader: loader.clone(),
            runtime: runtime.clone(),
            builtins: builtins.clone(),
            router: router.clone(),
            approvals: approvals.clone(),
            telemetry: telemetry.clone(),
        })
        .await?;
        loader.set_gate(RevisionGate {
            settings: settings.clone(),
            calls: calls.clone(),
            router: router.clone(),
            files: files.clone(),
        });
        let tools = ToolLists::new(loader.clone(), router.clone(), builtins.clone(), config.limits.description_chars);
        let stopping = CancellationToken::new();
        let live = settings.clone();
        let gateway = Arc::new(Self {
            webhook_delivery: Delivery::start(store.clone(), move || live.current().webhook.clone()),
            config,
            store,
            files,
            memory,
            loader,
            runtime,
            authenticator,
            settings,
            reconfigurer,
            approvals,
            builtins,
            calls,
            router,
            telemetry,
            tools,
            stopping,
        });
        tokio::spawn(gateway.stopping.clone().run_until_cancelled_owned(gateway.clone().clean_up()));
        tokio::spawn(gateway.stopping.clone().run_until_cancelled_owned(gateway.approvals.clone().announce_expiries()));
        tokio::spawn(gateway.stopping.clone().run_until_cancelled_owned(gateway.router.clone().keep_learning()));
        let report = quality::rules::log_problems(gateway.settings.clone(), gateway.loader.clone());
        tokio::spawn(gateway.stopping.clone().run_until_cancelled_owned(report));
        Ok(gateway)
    }

    /// Whether no key or issuer exists yet, so that every local request is served as an admin.
    pub fn is_open(&self) -> bool {
        self.authenticator.is_open(&self.settings.current().credentials)
    }

    pub async fn authenticate(&self, headers: &HeaderMap) -> Result<Authenticated, Failure> {
        let settings = self.settings.current();
        Ok(Authenticated { caller: self.authenticator.authenticate(&settings.credentials, headers).await?, settings })
    }

    /// Deletes what is past its retention, returns freed memory, and forgets the prepared tool lists whenever the catalog changes.
    async fn clean_up(self: Arc<Self>) {
        let purge = async {
            loop {
                tokio::time::sleep(self.config.retention.interval).await;
                // The store logs a failure, and the next round deletes what this one left.
                _ = self.store.purge(&self.settings.config().retention).await;
            }
        };
        let forget_lists = async {
            let mut changes = self.loader.changes();
            while changes.changed().await.is_ok() {
                self.tools.clear_cache();
            }
        };
        let release_memory = async {
            loop {
                tokio::time::sleep(RELEASE_MEMORY_EVERY).await;
                let calls = self.calls.clone();
                blocking(move || {
                    calls.drop_expired_results();
                    release::return_freed_memory();
                })
                .await;
            }
        };
        tokio::join!(purge, forget_lists, release_memory);
    }

    /// Stops the gateway's parts. Call it only after the calls have been drained.
    pub async fn stop(&self) {
        _ = tokio::time::timeout(self.config.database.timeout, self.loader.stop()).await;
        tokio::join!(self.runtime.stop(), self.webhook_delivery.stop());
        tokio::join!(self.store.close(), self.telemetry.stop());
    }
}
