//! The one call path. REST, MCP, turns, steps and nested calls all enter here, and it knows none of their formats.
//!
//! ```text
//! admit.rs    authorize → look up key (earlier.rs) → resolve → normalize → validate
//! claim.rs    check approval → wait for a slot → one transaction (claim key, take lock, spend approval, record)
//! run.rs      run, with timeout and retries, under a lease
//! settle.rs   record → reply
//! ```

mod admit;
mod admitted;
mod cache;
mod claim;
mod earlier;
mod forwarded;
mod invocation;
mod keys;
mod lease;
mod parent;
mod pipeline;
mod redaction;
mod repeats;
mod request;
mod run;
mod sensitive;
mod settle;
mod slots;
mod turn;
mod upstreams;

use std::sync::Arc;

use admit::Admission;
use invocation::Invocation;
pub use request::{Call, Keying, Origin};
use tokio::sync::{Semaphore, oneshot};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
pub use upstreams::{Upstream, Upstreams};

use crate::{
    approval::Approvals,
    builtin::Builtins,
    catalog::{Catalog, Loader},
    config::Config,
    envelope::{Code, Envelope, Failure},
    route::Router,
    runtime::Runtime,
    store::Store,
    telemetry::Telemetry,
    trust::{Grants, RateLimits},
};

/// What the call path works with.
pub struct Parts {
    pub config: Arc<Config>,
    pub replica: String,
    pub store: Store,
    pub loader: Arc<Loader>,
    pub runtime: Arc<Runtime>,
    pub builtins: Arc<Builtins>,
    pub router: Arc<Router>,
    pub grants: Arc<Grants>,
    pub approvals: Arc<Approvals>,
    pub telemetry: Arc<Telemetry>,
}

pub struct CallPath {
    parts: Parts,
    keys: keys::Keys,
    plainly_forwarded: forwarded::PlainlyForwarded,
    slots: Arc<slots::Slots>,
    /// Places for repeats that wait for their first call to end.
    waiting_repeats: Semaphore,
    rate_limits: RateLimits,
    cache: cache::Cache,
    pub upstreams: Upstreams,
    tasks: TaskTracker,
    /// Cancelled when a drain has run out of time.
    abort: CancellationToken,
}

impl CallPath {
    pub async fn start(parts: Parts) -> anyhow::Result<Arc<Self>> {
        let config = &parts.config;
        tokio::spawn(lease::end_lapsed(parts.store.clone(), config.calls.lease));
        Ok(Arc::new(Self {
            keys: keys::Keys::load(config, &parts.store).await?,
            slots: slots::Slots::new(config.calls.max_running, config.calls.max_queued),
            plainly_forwarded: forwarded::PlainlyForwarded::load(&parts.store).await?,
            waiting_repeats: Semaphore::new(config.calls.max_queued.min(Semaphore::MAX_PERMITS)),
            rate_limits: RateLimits::new(config),
            cache: cache::Cache::new(config.limits.cache.as_u64()),
            upstreams: Upstreams::new(&config.upstreams),
            tasks: TaskTracker::new(),
            abort: CancellationToken::new(),
            parts,
        }))
    }

    /// Answers one call. Dropping the future cancels neither the call nor its record.
    pub async fn invoke(self: &Arc<Self>, origin: &Arc<Origin>, call: Call) -> Envelope {
        self.spawn(origin, call, self.parts.loader.catalog()).await
    }

    /// Records a request that is too broken to be a call, and answers it.
    pub async fn refuse(self: &Arc<Self>, origin: &Arc<Origin>, failure: Failure) -> Envelope {
        self.invoke(origin, Call { refusal: Some(failure), ..Call::default() }).await
    }

    pub fn in_progress(&self) -> usize {
        self.tasks.len()
    }

    /// A key for another purpose than the call path's, which every replica derives alike.
    pub fn derive_key(&self, purpose: &str) -> [u8; 32] {
        <sha2::Sha256 as sha2::Digest>::digest(self.keys.hmac(|mac| mac.text("derived").text(purpose))).into()
    }

    /// Returns once no call is running. For when no more can arrive.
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
        _ = tokio::time::timeout(self.parts.config.database.timeout, self.idle()).await;
    }

    /// The call starts at once, on a task of its own, so that a client's disconnect cannot come between running a
    /// skill and recording it.
    pub fn spawn(
        self: &Arc<Self>,
        origin: &Arc<Origin>,
        call: Call,
        catalog: Arc<Catalog>,
    ) -> impl Future<Output = Envelope> + use<> {
        let (reply, answer) = oneshot::channel();
        let mut invocation = Box::new(Invocation::begin(origin.clone(), catalog, &call, &self.parts.replica, reply));
        invocation.span = self.parts.telemetry.begin(origin.trace.as_ref());
        let id = invocation.record.id.clone();
        self.launch(invocation, call);
        async move {
            answer.await.unwrap_or_else(|_| {
                Failure::new(Code::InternalError, "The gateway failed during this call.").in_doubt(&id).into()
            })
        }
    }

    /// Apart from `spawn`, whose type could not be worked out if it held a call that spawns others.
    fn launch(self: &Arc<Self>, invocation: Box<Invocation>, call: Call) {
        let path = self.clone();
        self.tasks.spawn(async move { path.pass(invocation, call).await });
    }

    async fn pass(self: &Arc<Self>, mut invocation: Box<Invocation>, call: Call) {
        let invocation = &mut *invocation;
        let admission = self.admit(invocation, call).await;
        if !invocation.declared.is_empty() {
            Box::pin(self.report_sensitive(invocation)).await;
        }
        let admission = match admission {
            Ok(Admission::Run(admitted)) => self.claim(invocation, admitted).await,
            ended => ended,
        };
        match admission {
            Err(refusal) => self.answer(invocation, Err(refusal)).await,
            Ok(Admission::DryRun(arguments)) => self.answer(invocation, Ok(arguments)).await,
            Ok(Admission::Repeat(earlier)) => Box::pin(self.replay(invocation, *earlier)).await,
            Ok(Admission::Run(mut admitted)) => {
                let ran = self.run(invocation, &mut admitted).await;
                let unfinished = self.redact_below(invocation, &admitted).await;
                self.settle(invocation, admitted, ran).await;
                if let Some(redaction) = unfinished {
                    Box::pin(self.retry_redaction(&invocation.origin, redaction)).await;
                }
            }
        }
    }
}
