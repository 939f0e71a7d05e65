//! Erases an end user's data: the store's part on the replica that is asked, and on every replica what it keeps outside
//! the database.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Mutex, Notify},
    time::{Instant, sleep},
};
use utoipa::ToSchema;

use super::{cache::Cache, erased_users::TRUSTED_FOR, request::Origin};
use crate::{
    envelope::{Code, Failure},
    principal::MAX_USER_CHARS,
    route::Router,
    runtime::Runtime,
    skill::{Run, Skill},
    store::{
        self, Store,
        erasure::{Counts, EndUser, Erasure},
    },
    task::blocking,
    trust::{Caller, Role},
};

const FOLLOW_EVERY: Duration = Duration::from_millis(200);
const RESUME_EVERY: Duration = Duration::from_secs(10);
const ERASURES_PER_READ: usize = 200;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct EraseRequest {
    /// The end user, exactly as the records name them.
    pub on_behalf_of: String,
    /// The caller's own by default.
    pub project: Option<String>,
    /// Only counts what would be erased.
    #[serde(default)]
    pub dry_run: bool,
    /// Whether to compact SQLite's file, which keeps all calls waiting. By default only a small one is compacted.
    pub compact: Option<bool>,
}

/// Whose data was erased, and how much of it there was.
#[derive(Serialize, ToSchema)]
pub struct Erased {
    #[serde(flatten)]
    pub user: EndUser,
    pub dry_run: bool,
    #[serde(flatten)]
    pub counts: Counts,
    /// Whether SQLite's files may still hold bytes of the data, although no query finds them. Erase again with
    /// `compact` to remove those. It is always false on Postgres.
    pub needs_compaction: bool,
}

pub struct Erasures {
    store: Store,
    cache: Arc<Cache>,
    router: Arc<Router>,
    runtime: Arc<Runtime>,
    /// The `before_ms` of the last erasure that this replica has followed.
    followed_ms: Mutex<i64>,
    /// Tells that a call which an erasure covers has been recorded.
    late_record: Notify,
}

impl Erasures {
    /// Returns once this replica has caught up with the erasures that it missed while it was down.
    pub(super) async fn start(
        store: Store,
        cache: Arc<Cache>,
        router: Arc<Router>,
        runtime: Arc<Runtime>,
    ) -> store::Result<Arc<Self>> {
        let followed_ms = runtime.last_erasure_ms().into();
        let erasures = Arc::new(Self { store, cache, router, runtime, followed_ms, late_record: Notify::new() });
        erasures.catch_up().await?;
        tokio::spawn(erasures.clone().follow());
        tokio::spawn(erasures.clone().resume_abandoned());
        tokio::spawn(erasures.clone().empty_log_after_late_records());
        Ok(erasures)
    }

    /// Returns once the data is gone. Dropping the future does not stop an erasure that has begun.
    pub async fn erase(self: &Arc<Self>, caller: &Caller, request: EraseRequest) -> Result<Erased, Failure> {
        caller.require(Role::Admin)?;
        let EraseRequest { on_behalf_of, project, dry_run, compact } = request;
        let project = project.as_deref().unwrap_or(&caller.project);
        for (field, name) in [("on_behalf_of", &*on_behalf_of), ("project", project)] {
            if name.is_empty() || name.chars().nth(MAX_USER_CHARS).is_some() {
                return Err(Failure::invalid(format!("`{field}` must have 1 to {MAX_USER_CHARS} characters.")));
            }
        }
        let user = EndUser::new(project, &on_behalf_of);
        let survey = self.store.survey(&user).await?;
        let needs_compaction = if dry_run {
            self.store.skips_compaction(compact).await?
        } else {
            let erasure = self.store.begin_erasure(&user, &survey, &caller.name).await?;
            let finished = tokio::spawn(self.clone().finish(erasure, compact)).await;
            finished.ok().and_then(Result::ok).ok_or_else(unfinished)?
        };
        Ok(Erased { user, dry_run, counts: survey.counts, needs_compaction })
    }

    async fn finish(self: Arc<Self>, erasure: Erasure, compact: Option<bool>) -> store::Result<bool> {
        sleep(TRUSTED_FOR).await;
        self.catch_up().await?;
        self.store.finish_erasure(&erasure, compact).await
    }

    /// Refuses to ask for the approval of a call that an erasure covers, since nobody could see what it would allow.
    pub(super) async fn check_before_approval(&self, origin: &Origin) -> Result<(), Failure> {
        let message = "The call has not run. It needs an approval, and the user's data was erased after it was made. \
                       Call it again only if it is still wanted.";
        match self.store.is_erased(origin.principal(), origin.asked_at).await? {
            true => Err(Failure::erased(Code::Cancelled, message)),
            false => Ok(()),
        }
    }

    /// Removes what a call has left on this replica, if an erasure has overtaken it.
    pub(super) async fn clean_up_after(&self, origin: &Origin, skill: &Skill) {
        let Some(user) = self.erased_user_of(origin) else { return };
        self.router.forget_user(&user);
        if let Run::Mcp(_) = skill.run {
            let (runtime, caller) = (self.runtime.clone(), origin.caller.name.to_string());
            blocking(move || runtime.forget_user(&user, &[caller])).await;
        }
    }

    pub(super) fn note_recorded(&self, origin: &Origin) {
        if self.erased_user_of(origin).is_some() {
            self.late_record.notify_one();
        }
    }

    /// The request's end user, if an erasure covers the request.
    fn erased_user_of(&self, origin: &Origin) -> Option<EndUser> {
        EndUser::of(origin.principal()).filter(|user| self.cache.erased_users.covers(user, origin.asked_at))
    }

    /// Forgets the users of the erasures that are new to this replica.
    async fn catch_up(&self) -> store::Result<()> {
        let mut followed_ms = self.followed_ms.lock().await;
        loop {
            let read_at = Instant::now();
            let erasures = self.store.erasures_after(*followed_ms, ERASURES_PER_READ).await?;
            let has_all = erasures.len() < ERASURES_PER_READ;
            self.cache.erased_users.add(&erasures, has_all.then_some(read_at));
            let Some(last_ms) = erasures.last().map(|erasure| erasure.before_ms) else { return Ok(()) };
            let (cache, router, runtime) = (self.cache.clone(), self.router.clone(), self.runtime.clone());
            blocking(move || {
                cache.drop_erased();
                for erasure in &erasures {
                    router.forget_user(&erasure.user);
                    runtime.forget_user(&erasure.user, &erasure.callers());
                }
                runtime.note_erasures_until(last_ms);
            })
            .await;
            *followed_ms = last_ms;
        }
    }

    /// SQLite's triggers empty a late record only once it has been written. Part of a large one is in the log by then.
    async fn empty_log_after_late_records(self: Arc<Self>) {
        loop {
            self.late_record.notified().await;
            self.store.empty_sqlite_log().await;
            sleep(FOLLOW_EVERY).await;
        }
    }

    // The store logs a failure in either of these loops, and the next round makes up for it.

    async fn follow(self: Arc<Self>) {
        loop {
            sleep(FOLLOW_EVERY).await;
            _ = self.catch_up().await;
        }
    }

    async fn resume_abandoned(self: Arc<Self>) {
        loop {
            match self.store.take_abandoned_erasure().await {
                Ok(Some(erasure)) => _ = self.clone().finish(erasure, None).await,
                Ok(None) | Err(_) => sleep(RESUME_EVERY).await,
            }
        }
    }
}

fn unfinished() -> Failure {
    let message = "The erasure has begun, but the database has not let it finish; the gateway's log says why. It goes \
                   on by itself. Send this request again to learn when the data is gone.";
    Failure::new(Code::StoreUnavailable, message).with_retry_after(Duration::from_secs(1))
}
