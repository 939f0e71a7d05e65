//! Results of reads that other calls may use: for a while after they end, and while they are still running.
//!
//! Each replica has its own. What makes a result stale is in the database: the count of its upstreams' writes, which is
//! read before every hit that depends on one, and the erasures, which `erasure.rs` follows.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use chrono::{DateTime, Utc};
use moka::{Expiry, policy::EvictionPolicy};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout_at},
};

use super::{
    compose::CacheDependencies, erased_users::ErasedUsers, invocation::Invocation, keys::Keys,
    result_holders::ResultHolders, upstreams::Upstreams,
};
use crate::{
    effect::Effect,
    envelope::Failure,
    executor::{Outcome, Output},
    file_info::FileInfo,
    files::Files,
    json::{JsonText, JsonView},
    memory::{Memory, NEGLIGIBLE_BYTES},
    skill::Skill,
    store::{Store, erasure::EndUser},
};

/// What an entry costs beside its result.
const OVERHEAD_BYTES: usize = 400;
const UPKEEP_ROUNDS: usize = 10;
const MAX_SHARED_FAILURE_BYTES: usize = 64 * 1024;

type RunningReads = Mutex<HashMap<CacheKey, watch::Receiver<Option<Arc<CachedResult>>>>>;

pub struct Cache {
    entries: moka::sync::Cache<String, Arc<CachedResult>>,
    running: Arc<RunningReads>,
    keys: Arc<Keys>,
    upstreams: Arc<Upstreams>,
    files: Files,
    memory: Memory,
    store: Store,
    pub erased_users: ErasedUsers,
}

/// What tells two reads apart.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct CacheKey {
    /// An HMAC of the revision, the principal with its claims and credentials, the arguments, and the upstreams'
    /// generations.
    id: String,
    /// A read waits only for a running read at its own nesting level. One at another level may need the workers that
    /// are waiting for this one.
    nesting_level: usize,
}

pub struct CachedResult {
    /// The data and the extra fields. A failure goes only to the calls that waited for it.
    result: Result<(JsonText, Option<JsonText>), Failure>,
    pub files: Vec<FileInfo>,
    pub holders: ResultHolders,
    /// The result is used only by this very instance of the skill, so a revision that is loaded again starts afresh.
    skill: Weak<Skill>,
    pub dependencies: CacheDependencies,
    lifetime: Duration,
    /// The end user whom it was read for, and when that request arrived.
    user: Option<EndUser>,
    asked_at: DateTime<Utc>,
}

/// What the cache has for a call that does not have its slot yet.
pub enum CacheState {
    /// The skill's results are not cached, or the call asks for a fresh one.
    Unused,
    Hit(Arc<CachedResult>),
    Miss(CacheKey),
}

/// What the cache has for a call that is about to run.
pub enum CacheRole {
    Hit(Arc<CachedResult>),
    /// No call has the result or is getting it. This one runs, and those that follow wait for it.
    Lead(Leader),
    /// The call runs by itself, and its result is not kept.
    RunAlone,
}

/// The duty to give a result to the calls that wait. Dropping it without one has them try by themselves.
pub struct Leader {
    key: CacheKey,
    running: Arc<RunningReads>,
    result: watch::Sender<Option<Arc<CachedResult>>>,
}

struct OwnLifetime;

impl Expiry<String, Arc<CachedResult>> for OwnLifetime {
    fn expire_after_create(&self, _: &String, cached: &Arc<CachedResult>, _: std::time::Instant) -> Option<Duration> {
        Some(cached.lifetime)
    }
}

impl Cache {
    pub fn new(
        max_bytes: u64,
        keys: Arc<Keys>,
        upstreams: Arc<Upstreams>,
        files: Files,
        memory: Memory,
        store: Store,
    ) -> Self {
        if max_bytes > memory.max_cached() as u64 {
            tracing::warn!("the cache gets only a fifth of `limits.memory`, which is less than `limits.cache`");
        }
        let max_bytes = max_bytes.min(memory.max_cached() as u64);
        let weigh = |_: &String, cached: &Arc<CachedResult>| u32::try_from(cached.size()).unwrap_or(u32::MAX);
        let entries = moka::sync::Cache::builder().max_capacity(max_bytes).weigher(weigh).expire_after(OwnLifetime);
        let entries = entries.eviction_policy(EvictionPolicy::lru()).build();
        tokio::spawn(empty_when_wanted(entries.clone(), memory.clone()));
        Self {
            entries,
            running: Arc::default(),
            keys,
            upstreams,
            files,
            memory,
            store,
            erased_users: ErasedUsers::default(),
        }
    }

    /// Looks before the call queues for a slot, and waits for the same read if that is running. The call does not lead
    /// yet, so that no call ever waits for one that is still queued.
    pub async fn look_up(&self, invocation: &Invocation, skill: &Arc<Skill>, arguments: JsonView<'_>) -> CacheState {
        // A replica that cannot learn of the others' writes does without its cache.
        let names_upstreams = !skill.depends_on.is_empty();
        if names_upstreams && !self.learn_of_writes().await {
            return CacheState::Unused;
        }
        let key = self.key(invocation, skill, arguments);
        let hit = match self.find(invocation, skill, &key, false).await {
            CacheRole::Hit(cached) => Some(cached),
            CacheRole::Lead(_) | CacheRole::RunAlone => None,
        };
        // Other skills get upstreams from their children. That goes for a miss too, which may wait for a running read.
        let may_have_upstreams = hit.as_ref().is_none_or(|cached| !cached.dependencies.upstreams.is_empty());
        if !names_upstreams && may_have_upstreams && !self.learn_of_writes().await {
            return CacheState::Unused;
        }
        hit.filter(|cached| self.still_hold(&cached.dependencies, invocation))
            .map_or(CacheState::Miss(key), CacheState::Hit)
    }

    /// Reads the counts of the upstreams' writes, and returns whether the database has answered.
    async fn learn_of_writes(&self) -> bool {
        Box::pin(self.store.upstream_writes()).await.map(|writes| self.upstreams.note_writes(&writes)).is_ok()
    }

    fn key(&self, invocation: &Invocation, skill: &Skill, arguments: JsonView) -> CacheKey {
        let id = self.keys.hmac(|mac| {
            let mac = mac.text("cache").text(&skill.revision).principal(invocation.origin.principal()).value(arguments);
            // A result may depend on the skill's settings and secrets, and a pipeline's on the policies of its steps.
            let mac = mac.text(&invocation.settings().generation.to_string());
            let conversation =
                invocation.origin.conversation_id.as_deref().filter(|_| skill.run.has_state_per_conversation());
            let (mac, caller) = (mac.text(conversation.unwrap_or_default()), &invocation.origin.caller);
            // Every credential counts, granted to this skill or not, because a step or a nested call may get it.
            let mac = caller.credentials.iter().fold(mac, |mac, (header, value)| mac.text(header).text(value));
            let has_claims = !caller.claims.is_null();
            let mac = if has_claims { mac.value(JsonText::object(caller.lasting_claims()).view()) } else { mac };
            skill.depends_on.iter().fold(mac, |mac, name| mac.text(&self.upstreams.generation(name).to_string()))
        });
        CacheKey { id, nesting_level: invocation.nesting_level() }
    }

    /// Looks again once the call has its slot, since another call may have got the result meanwhile.
    pub async fn look_up_or_lead(&self, invocation: &Invocation, skill: &Arc<Skill>, key: &CacheKey) -> CacheRole {
        self.find(invocation, skill, key, true).await
    }

    /// A result that has been erased, or whose files have expired or been deleted, is dropped, and the skill runs again.
    async fn find(&self, invocation: &Invocation, skill: &Arc<Skill>, key: &CacheKey, has_slot: bool) -> CacheRole {
        match self.find_result(invocation, skill, key, has_slot).await {
            CacheRole::Hit(cached)
                if self.may_be_erased(invocation, &cached).await || !self.has_its_files(&cached).await =>
            {
                self.entries.invalidate(&key.id);
                CacheRole::RunAlone
            }
            role => role,
        }
    }

    /// The database is asked only while this replica is behind in following the erasures.
    async fn may_be_erased(&self, invocation: &Invocation, cached: &CachedResult) -> bool {
        let Some(user) = &cached.user else { return false };
        match self.erased_users.is_current() {
            true => self.erased_users.covers(user, cached.asked_at),
            false => {
                Box::pin(self.store.is_erased(invocation.origin.principal(), cached.asked_at)).await.unwrap_or(true)
            }
        }
    }

    fn is_known_to_be_erased(&self, cached: &CachedResult) -> bool {
        cached.user.as_ref().is_some_and(|user| self.erased_users.covers(user, cached.asked_at))
    }

    /// Drops the results that `erased_users` covers.
    pub fn drop_erased(&self) {
        let erased = self.entries.iter().filter(|(_, cached)| self.is_known_to_be_erased(cached));
        erased.for_each(|(id, _)| self.entries.invalidate(&*id));
        self.entries.run_pending_tasks();
    }

    async fn has_its_files(&self, cached: &CachedResult) -> bool {
        cached.files.is_empty()
            || Box::pin(self.files.hold(&cached.files, &self.files.usual_hold())).await.unwrap_or(false)
    }

    async fn find_result(
        &self,
        invocation: &Invocation,
        skill: &Arc<Skill>,
        key: &CacheKey,
        has_slot: bool,
    ) -> CacheRole {
        // The read that is running may need a slot which an ancestor of this call holds.
        let must_not_wait = invocation.parent().is_some_and(|parent| !parent.contested_slots.is_empty());
        // Once the call has its slot, the execute stage gives the early answer while the wait goes on.
        let answer_at = invocation.answer_at.filter(|_| !has_slot);
        let until = [invocation.deadline, answer_at, must_not_wait.then(Instant::now)].into_iter().flatten().min();
        let is_usable = |cached: &Arc<CachedResult>| {
            cached.skill.as_ptr() == Arc::as_ptr(skill) && self.still_hold(&cached.dependencies, invocation)
        };
        loop {
            let mut result = {
                let mut running = self.running.lock().unwrap();
                match (self.entries.get(&key.id).filter(is_usable), running.get(key)) {
                    (Some(cached), _) => return CacheRole::Hit(cached),
                    (None, Some(result)) => result.clone(),
                    (None, None) if !has_slot => return CacheRole::RunAlone,
                    (None, None) => {
                        let result = watch::Sender::new(None);
                        running.insert(key.clone(), result.subscribe());
                        return CacheRole::Lead(Leader { key: key.clone(), running: self.running.clone(), result });
                    }
                }
            };
            // The leader drops its sender only after it has left `running`, so the next round cannot find it again.
            let ended = async { while result.changed().await.is_ok() {} };
            match until {
                Some(until) => {
                    let Ok(()) = timeout_at(until, ended).await else { return CacheRole::RunAlone };
                }
                None => ended.await,
            }
            if let Some(cached) = result.borrow().clone().filter(is_usable) {
                return CacheRole::Hit(cached);
            }
        }
    }

    /// The cache otherwise frees an expired result only while it is being used.
    pub fn drop_expired(&self) {
        self.entries.run_pending_tasks();
    }

    /// Whether the caller may still use each skill that went into a result, and no skill or upstream has changed
    /// since, nor the conversation if a rule has read it.
    fn still_hold(&self, dependencies: &CacheDependencies, Invocation { catalog, origin, .. }: &Invocation) -> bool {
        let live = |name| catalog.find(name)?.serving.as_ref().map(|skill| &skill.revision);
        dependencies.skills.iter().all(|(name, revision)| origin.caller.allows(name) && live(name) == Some(revision))
            && dependencies.conversation.as_ref().is_none_or(|id| *id == origin.conversation_id)
            && dependencies.upstreams.iter().all(|(name, generation)| self.upstreams.generation(name) == *generation)
    }

    /// Gives a leader's outcome to the calls that wait for it, and keeps it for later ones if it is a success.
    /// Returns the cached result, whose bytes the leader should use too.
    pub fn publish(
        &self,
        leader: Leader,
        invocation: &Invocation,
        skill: &Arc<Skill>,
        outcome: &Outcome,
        dependencies: CacheDependencies,
    ) -> Option<Arc<CachedResult>> {
        let result = match &outcome.result {
            _ if outcome.effect == Effect::NotStarted => return None,
            // The texts are copied, since they may be slices of larger ones.
            Ok(Output { data, extra }) => Ok((data.view().into(), extra.as_ref().map(|it| it.view().into()))),
            // Each call that waits would get a copy of its own.
            Err(failure) if failure.size() > MAX_SHARED_FAILURE_BYTES => return None,
            Err(failure) => Err(failure.clone()),
        };
        let (skill, lifetime) = (Arc::downgrade(skill), skill.cache.unwrap_or_default());
        let files = outcome.files.clone();
        let (user, asked_at) = (EndUser::of(invocation.origin.principal()), invocation.origin.asked_at);
        let mut cached =
            CachedResult { result, files, holders: Default::default(), skill, dependencies, lifetime, user, asked_at };
        let size = cached.size();
        // While replies still use many results that have been evicted, the cache's share has no room for a new one.
        let is_kept = cached.result.is_ok() && self.memory.has_room_to_cache();
        if !is_kept && size >= NEGLIGIBLE_BYTES {
            return None;
        }
        if let Ok((data, _)) = &mut cached.result {
            *data = std::mem::take(data).keeping(self.memory.charge_cache(size));
        }
        let cached = Arc::new(cached);
        if is_kept {
            // An entry that is replaced would keep the old one's expiry.
            self.entries.invalidate(&leader.key.id);
            self.entries.insert(leader.key.id.clone(), cached.clone());
            // This follows the insertion, so that it or `drop_erased` finds a read that an erasure has overtaken.
            if self.is_known_to_be_erased(&cached) {
                self.entries.invalidate(&leader.key.id);
            }
            self.entries.run_pending_tasks();
        }
        leader.result.send_replace(Some(cached.clone()));
        Some(cached)
    }
}

async fn empty_when_wanted(entries: moka::sync::Cache<String, Arc<CachedResult>>, memory: Memory) {
    loop {
        memory.cache_wanted().await;
        entries.invalidate_all();
        // The cache frees an entry only some rounds of upkeep after it has dropped it.
        for _ in 0..UPKEEP_ROUNDS {
            entries.run_pending_tasks();
            sleep(Duration::from_millis(5)).await;
        }
    }
}

impl CachedResult {
    fn size(&self) -> usize {
        let texts = self.result.iter().flat_map(|(data, extra)| extra.iter().chain([data]));
        let sensitive = self.dependencies.sensitive.values.iter().map(|value| size_of::<String>() + value.len());
        OVERHEAD_BYTES + FileInfo::bytes_of(&self.files) + texts.map(JsonText::size).chain(sensitive).sum::<usize>()
    }

    pub fn outcome(&self) -> Outcome {
        let outcome = match self.result.clone() {
            Ok((data, extra)) => Outcome::success_with_extra(data, extra),
            Err(failure) => Outcome::failed(failure),
        };
        Outcome { files: self.files.clone(), ..outcome }
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        self.running.lock().unwrap().remove(&self.key);
    }
}
