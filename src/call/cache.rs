//! Results of reads that others may use: for a while after they end, and while they are still running.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use moka::{Expiry, policy::EvictionPolicy};
use serde_json::Value;
use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};

use super::parent::Trail;
use crate::{
    effect::Effect,
    envelope::Failure,
    executor::{Outcome, Output},
    json::exact::Exact,
    skill::Skill,
};

/// What an entry costs beside its result.
const OVERHEAD_BYTES: usize = 400;

type Flights = Mutex<HashMap<String, watch::Receiver<Option<Arc<Shared>>>>>;

pub struct Cache {
    entries: moka::sync::Cache<String, Arc<Shared>>,
    flights: Arc<Flights>,
}

/// What tells two reads apart.
pub struct Key {
    /// An HMAC of the revision, the caller, the arguments and the upstreams' generations.
    pub id: String,
    /// A call that workers wait for must not wait for one that needs those workers, so levels do not merge.
    pub level: usize,
}

pub struct Shared {
    /// The data and the extras as JSON text, whose size is known. A failure is shared only with calls that waited.
    result: Result<Box<str>, Failure>,
    /// A revision that is loaded again starts afresh.
    skill: Weak<Skill>,
    pub trail: Trail,
    lifetime: Duration,
}

pub enum Found {
    Shared(Arc<Shared>),
    /// Nobody has it, so this call runs, and those that follow wait for it.
    Flight(Flight),
    Nothing,
}

/// Dropping it without a result has the waiting calls try by themselves.
pub struct Flight {
    id: String,
    name: String,
    flights: Arc<Flights>,
    result: watch::Sender<Option<Arc<Shared>>>,
}

struct OwnLifetime;

impl Expiry<String, Arc<Shared>> for OwnLifetime {
    fn expire_after_create(&self, _: &String, shared: &Arc<Shared>, _: std::time::Instant) -> Option<Duration> {
        Some(shared.lifetime)
    }
}

impl Cache {
    pub fn new(bytes: u64) -> Self {
        let weigh = |_: &String, shared: &Arc<Shared>| {
            u32::try_from(shared.result.as_ref().map_or(0, |json| json.len()) + OVERHEAD_BYTES).unwrap_or(u32::MAX)
        };
        let entries = moka::sync::Cache::builder().max_capacity(bytes).weigher(weigh).expire_after(OwnLifetime);
        Self { entries: entries.eviction_policy(EvictionPolicy::lru()).build(), flights: Arc::default() }
    }

    /// Waits for the same read if it is running. Only a call that has its slot `may_lead`, so none waits for a queued one.
    pub async fn find(
        &self,
        key: &Key,
        skill: &Arc<Skill>,
        holds: &(dyn Fn(&Trail) -> bool + Sync),
        may_lead: bool,
        by: Option<Instant>,
    ) -> Found {
        let name = format!("{} {}", key.id, key.level);
        let is_usable = |shared: &Arc<Shared>| shared.skill.as_ptr() == Arc::as_ptr(skill) && holds(&shared.trail);
        loop {
            let mut flight = {
                let mut flights = self.flights.lock().unwrap();
                match (self.entries.get(&key.id).filter(is_usable), flights.get(&name)) {
                    (Some(shared), _) => return Found::Shared(shared),
                    (None, Some(flight)) => flight.clone(),
                    (None, None) if !may_lead => return Found::Nothing,
                    (None, None) => {
                        let result = watch::Sender::new(None);
                        flights.insert(name.clone(), result.subscribe());
                        return Found::Flight(Flight {
                            id: key.id.clone(),
                            name,
                            flights: self.flights.clone(),
                            result,
                        });
                    }
                }
            };
            // The sender is dropped only once the flight is off the list.
            let ended = async { while flight.changed().await.is_ok() {} };
            match by {
                Some(by) => {
                    let Ok(()) = timeout_at(by, ended).await else { return Found::Nothing };
                }
                None => ended.await,
            }
            if let Some(shared) = flight.borrow().clone().filter(is_usable) {
                return Found::Shared(shared);
            }
        }
    }

    pub fn share(&self, flight: Flight, skill: &Arc<Skill>, outcome: &Outcome, trail: Trail) {
        let result = match &outcome.result {
            _ if outcome.effect == Effect::NotStarted => return,
            Ok(Output { data, extra }) => Ok(serde_json::to_string(&(data, extra)).expect("values are JSON").into()),
            Err(failure) => Err(failure.clone()),
        };
        let lifetime = skill.cache.unwrap_or_default();
        let shared = Arc::new(Shared { result, skill: Arc::downgrade(skill), trail, lifetime });
        if shared.result.is_ok() {
            self.entries.invalidate(&flight.id);
            self.entries.insert(flight.id.clone(), shared.clone());
            self.entries.run_pending_tasks();
        }
        flight.result.send_replace(Some(shared));
    }
}

impl Shared {
    pub fn outcome(&self) -> Outcome {
        match &self.result {
            Ok(json) => {
                let (Exact(data), Exact(extra)) = serde_json::from_str(json).expect("it was JSON");
                let extra = if let Value::Object(extra) = extra { Some(extra) } else { None };
                Outcome::success_with_extra(data, extra)
            }
            Err(failure) => Outcome::failed(failure.clone()),
        }
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        self.flights.lock().unwrap().remove(&self.name);
    }
}
