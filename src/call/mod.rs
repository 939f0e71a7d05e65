//! The one call path. REST, MCP, turns, pipeline steps and nested calls all enter here, and it knows none of their
//! formats. Start at `CallPath::run_stages`.

// The stages, in the order in which a call passes them.
mod resolve;

mod guards;

mod claim;

mod execute;

mod record;

// What travels through the stages.
mod answer;
mod draft;
mod invocation;
mod request;

// Calls that are made of other calls.
mod compose;
mod turn;
mod turn_results;

// What the stages work with.
mod arguments;
mod budget_warnings;
mod cache;
mod cancellation;
mod capacity;
mod duplicate;
mod erased_users;
pub mod erasure;
mod executors;
pub mod file_arguments;
mod for_model;
mod keys;
mod lookup;
mod order;
mod package_files;
mod parking;
mod redaction;
mod result_holders;
mod rule_check;
mod secrets;
mod sensitive;
mod slots;
mod token_budgets;
mod upstreams;

use std::sync::Arc;

use answer::{EarlyAnswer, ReplySender};
pub use arguments::{check_values, masked, normalized};
use cache::Cache;
pub use cancellation::{Cancellation, Cancellations};
use capacity::Capacity;
use claim::{ApprovalCheck, ClaimStage};
use duplicate::Duplicates;
use execute::{ExecuteStage, Executed};
use executors::Executors;
use guards::Guards;
use invocation::Invocation;
pub use keys::KeyMode;
use keys::Keys;
use record::RecordStage;
use redaction::Redactor;
pub use request::{Call, DryRunMode, Origin};
use resolve::ResolveStage;
use rule_check::RuleCheck;
use serde_json::Value;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use turn::{TurnResult, Turns};
pub use turn_results::TurnAnswer;
pub use upstreams::{Upstream, Upstreams};

use crate::{
    approval::Approvals,
    builtin::Builtins,
    catalog::{Catalog, Loader},
    config::Config,
    envelope::{Code, Envelope, Failure},
    files::Files,
    json::JsonText,
    memory::{Memory, Reservation},
    route::Router,
    runtime::Runtime,
    settings::LiveSettings,
    store::{Record, Store},
    telemetry::Telemetry,
    trust::Caller,
};

/// The parts of the gateway that the call path is built from.
pub struct Parts {
    pub settings: LiveSettings,
    pub replica: String,
    pub store: Store,
    pub files: Files,
    pub memory: Memory,
    pub loader: Arc<Loader>,
    pub runtime: Arc<Runtime>,
    pub builtins: Arc<Builtins>,
    pub router: Arc<Router>,
    pub approvals: Arc<Approvals>,
    pub telemetry: Arc<Telemetry>,
}

pub struct CallPath {
    resolve: ResolveStage,
    guards: Guards,
    claim: ClaimStage,
    execute: ExecuteStage,
    record: RecordStage,
    turns: Turns,
    pub rules: Arc<RuleCheck>,
    pub upstreams: Arc<Upstreams>,
    pub cancellations: Arc<Cancellations>,
    pub erasures: Arc<erasure::Erasures>,
    router: Arc<Router>,
    config: Arc<Config>,
    loader: Arc<Loader>,
    builtins: Arc<Builtins>,
    telemetry: Arc<Telemetry>,
    keys: Arc<Keys>,
    memory: Memory,
    /// One task for each call and each turn in progress.
    tasks: TaskTracker,
    /// Cancelled when the gateway is shutting down and the time for calls to finish has passed.
    abort: CancellationToken,
}

impl CallPath {
    /// Takes a call through the stages that can run its skill. A stage that has the answer already, such as a refusal
    /// or a stored result, returns it early.
    async fn run_stages(
        self: &Arc<Self>,
        invocation: &Invocation,
        call: Call,
        reply: &mut ReplySender,
    ) -> Result<Executed, EarlyAnswer> {
        let resolved = self.resolve.run(invocation, call).await;
        let accepted = self.guards.run(invocation, resolved).await?;
        let claimed = self.claim.run(invocation, accepted, reply).await?;
        let start_child = |origin: &_, call| Box::pin(self.spawn(origin, call, invocation.catalog.clone())) as _;
        Ok(self.execute.run(invocation, claimed, reply, &start_child).await)
    }

    /// Every call ends in the record stage, which commits its record and only then sends its result. The only reply
    /// that can come sooner is `in_progress`, from the claim or the execute stage, to a caller that will not wait.
    async fn answer(self: &Arc<Self>, invocation: &Invocation, call: Call, mut reply: ReplySender) {
        match self.run_stages(invocation, call, &mut reply).await {
            Ok(executed) => self.record.run(invocation, executed, reply).await,
            Err(early) => self.record.run_early(invocation, early, reply).await,
        }
    }

    /// Answers one call. Dropping the future cancels neither the call nor its record.
    pub async fn invoke(self: &Arc<Self>, origin: &Arc<Origin>, call: Call) -> Envelope {
        self.spawn(origin, call, self.loader.catalog().for_caller(&origin.caller)).await
    }

    /// Records a request that is too broken to be a call, and answers it.
    pub async fn refuse(self: &Arc<Self>, origin: &Arc<Origin>, failure: Failure) -> Envelope {
        self.invoke(origin, Call { refusal: Some(failure), ..Call::default() }).await
    }

    /// Starts a call on a given catalog. It runs on a task of its own, so that a client's disconnect cannot come
    /// between running a skill and recording it.
    pub fn spawn(
        self: &Arc<Self>,
        origin: &Arc<Origin>,
        call: Call,
        catalog: Arc<Catalog>,
    ) -> impl Future<Output = Envelope> + use<> {
        let (reply, envelope) = ReplySender::new();
        let span = self.telemetry.start_span(origin.trace.as_ref());
        let invocation = Invocation::begin(origin.clone(), catalog, &call, span, &self.memory);
        let id = invocation.id.clone();
        self.spawn_task(invocation, call, reply);
        async move {
            envelope.await.unwrap_or_else(|_| {
                Failure::new(Code::InternalError, "The gateway failed during this call.").in_doubt(&id).into()
            })
        }
    }

    /// This is apart from `spawn` because a call spawns its children, and the compiler cannot work out a return type
    /// that depends on itself.
    fn spawn_task(self: &Arc<Self>, invocation: Invocation, call: Call, reply: ReplySender) {
        let (path, counted_by_parent) = (self.clone(), invocation.parent().map(|parent| parent.children.token()));
        self.tasks.spawn(async move {
            path.answer(&invocation, call, reply).await;
            path.erasures.note_recorded(&invocation.origin);
            if invocation.origin.conversation_id.is_some() && invocation.parent().is_none() {
                path.router.learner.iter().for_each(|learner| learner.note_call(&invocation.id));
            }
            drop(counted_by_parent);
        });
    }

    /// Answers all the calls of one model reply. It runs on a task of its own, so that a disconnect does not leave the
    /// turn half done. `memory` is what the calls hold beside their request's.
    pub async fn turn(
        self: &Arc<Self>,
        origin: &Arc<Origin>,
        key: Option<String>,
        calls: Vec<Call>,
        memory: Option<Reservation>,
    ) -> TurnResult {
        let (path, origin, catalog) = (self.clone(), origin.clone(), self.loader.catalog().for_caller(&origin.caller));
        let turn = self.tasks.spawn(async move {
            let _memory = memory;
            let start = |call| path.spawn(&origin, call, catalog.clone());
            path.turns.run(&origin, &catalog, key, calls, start).await
        });
        turn.await.unwrap_or_else(|_| {
            let failure = Failure::new(Code::InternalError, "The gateway failed during this turn.");
            Err(Box::new(failure.with("may_have_run", true).into()))
        })
    }

    pub fn drop_expired_results(&self) {
        self.claim.cache.drop_expired();
    }

    pub fn in_progress(&self) -> usize {
        self.tasks.len()
    }

    /// The name and the schema of the argument that repeats a tool, which MCP clients see among its parameters.
    pub fn repeat_parameter(&self, caller: &Caller, tool: &str) -> Option<(&'static str, Value)> {
        keys::repeats::parameter(lookup::find(&self.builtins, &self.loader.catalog().for_caller(caller), tool).skill()?)
    }

    /// Whether the record of this call may have a masked result, which then cannot stand in for its reply.
    pub fn may_mask_result(&self, caller: &Caller, tool: &str, arguments: &JsonText) -> bool {
        let mut call =
            Call { key_mode: KeyMode::RepeatsRefused { repeat_of: None }, ..Call::new(tool, arguments.clone()) };
        call.unwrap_skillgate_call(self.config.limits.nesting, &mut Vec::new());
        let lookup = lookup::find(&self.builtins, &self.loader.catalog().for_caller(caller), &call.skill);
        lookup.skill().is_some_and(|skill| skill.has_sensitive_arguments())
    }

    /// The answer that a record holds, ready to be shown to a model.
    pub fn envelope_for_model(&self, record: Record) -> Envelope {
        let lookup = lookup::find(&self.builtins, &self.loader.catalog(), record.skill.as_deref().unwrap_or_default());
        let (skill, mut envelope) = (lookup.skill().map(Arc::as_ref), record.into_envelope());
        let result_chars = skill.and_then(|skill| skill.result_chars).unwrap_or(self.config.limits.result_chars);
        for_model::annotate(&mut envelope, skill, result_chars, true);
        envelope
    }

    /// Names a value without showing it. The order of its keys does not count, and every replica gives the same name.
    pub fn fingerprint(&self, value: &JsonText) -> String {
        self.keys.hmac(|mac| mac.text("fingerprint").value(value.view()))
    }

    /// A secret key for a purpose outside the call path. Every replica derives the same one.
    pub fn secret_for(&self, purpose: &str) -> [u8; 32] {
        <sha2::Sha256 as sha2::Digest>::digest(self.keys.hmac(|mac| mac.text("derived").text(purpose))).into()
    }

    /// Returns once no call is running. Call it only when no more calls can arrive.
    pub async fn idle(&self) {
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// Kills the calls that are still running, and records them as interrupted.
    pub async fn interrupt(&self) {
        if !self.tasks.is_empty() {
            tracing::warn!(calls = self.tasks.len(), "the time to drain has passed; interrupting the running calls");
        }
        self.abort.cancel();
        _ = tokio::time::timeout(self.config.database.timeout, self.idle()).await;
    }

    /// Builds the stages, and gives each only the parts that it uses.
    pub async fn start(parts: Parts) -> anyhow::Result<Arc<Self>> {
        let Parts { settings, replica, store, files, memory, loader, runtime, builtins, router, approvals, telemetry } =
            parts;
        let config = settings.config();
        tokio::spawn(claim::end_lapsed_leases(store.clone(), config.calls.lease));
        let cancellations = Cancellations::start(store.clone());
        let (tasks, abort) = (TaskTracker::new(), CancellationToken::new());
        let keys = Arc::new(Keys::load(&config, &store).await?);
        let upstreams = Arc::new(Upstreams::new(settings));
        let executors = Arc::new(Executors::new(config.clone(), runtime.clone(), builtins.clone()));
        let capacity = Arc::new(Capacity::new(&config, executors.clone(), upstreams.clone(), abort.clone()));
        let cache = Arc::new(Cache::new(
            config.limits.cache.as_u64(),
            keys.clone(),
            upstreams.clone(),
            files.clone(),
            memory.clone(),
            store.clone(),
        ));
        let erasures = erasure::Erasures::start(store.clone(), cache.clone(), router.clone(), runtime).await?;
        let duplicates = Arc::new(Duplicates::new(&config, store.clone(), builtins.clone(), abort.clone()));
        let redactor = Arc::new(Redactor::new(&config, store.clone(), router.clone(), abort.clone()));
        let rules = Arc::new(RuleCheck { config: config.clone() });
        Ok(Arc::new(Self {
            resolve: ResolveStage {
                config: config.clone(),
                replica,
                builtins: builtins.clone(),
                router: router.clone(),
            },
            guards: Guards {
                config: config.clone(),
                store: store.clone(),
                files: files.clone(),
                loader: loader.clone(),
                builtins: builtins.clone(),
                rules: rules.clone(),
                keys: keys.clone(),
                duplicates: duplicates.clone(),
                upstreams: upstreams.clone(),
                redactor: redactor.clone(),
            },
            claim: ClaimStage {
                config: config.clone(),
                store: store.clone(),
                keys: keys.clone(),
                approval: ApprovalCheck {
                    approvals,
                    erasures: erasures.clone(),
                    builtins: builtins.clone(),
                    files: files.clone(),
                    keys: keys.clone(),
                    duplicates: duplicates.clone(),
                },

                duplicates: duplicates.clone(),
                cache: cache.clone(),
                cancellations: cancellations.clone(),
                capacity: capacity.clone(),
                executors: executors.clone(),
                abort: abort.clone(),
            },
            execute: ExecuteStage {
                config: config.clone(),
                store: store.clone(),
                files: files.clone(),
                executors,
                builtins: builtins.clone(),
                loader: loader.clone(),
                cache,
                erasures: erasures.clone(),
                capacity,
                upstreams: upstreams.clone(),
                telemetry: telemetry.clone(),
                abort: abort.clone(),
            },
            record: RecordStage {
                config: config.clone(),
                store: store.clone(),
                files,
                telemetry: telemetry.clone(),
                redactor,
                tasks: tasks.clone(),
                abort: abort.clone(),
            },
            turns: Turns {
                config: config.clone(),
                store,
                builtins: builtins.clone(),
                keys: keys.clone(),
                duplicates,
                memory: memory.clone(),
            },
            rules,
            upstreams,
            cancellations,
            erasures,
            router,
            config,
            loader,
            builtins,
            telemetry,
            keys,
            memory,
            tasks,
            abort,
        }))
    }
}
