//! The services that skills name in `depends_on`: a circuit breaker for each, and a count of its writes.

use std::{collections::HashMap, sync::Mutex, time::Duration};

use serde::Serialize;
use tokio::time::Instant;
use utoipa::ToSchema;

use crate::{
    config,
    effect::Effect,
    envelope::{Code, Failure, seconds_to_wait},
    executor::Outcome,
    settings::LiveSettings,
    store::upstream_writes::ANY_UPSTREAM,
};

/// These three apply to an upstream that the configuration does not name.
const DEFAULT_CONCURRENCY: usize = 64;
const DEFAULT_FAILURES: u32 = 5;
const DEFAULT_PAUSE: Duration = Duration::from_secs(10);

pub struct Upstreams {
    settings: LiveSettings,
    health: Mutex<HashMap<String, Health>>,
}

#[derive(Default, Clone, Copy)]
struct Health {
    /// How many attempts in a row have failed.
    failures: u32,
    /// The breaker refuses calls until then, and afterwards lets one through as a trial.
    open_until: Option<Instant>,
    /// The database's count of its writes, as it was last read.
    writes: i64,
    /// Rises whenever that count has changed. It is part of the cache's keys, so that no read from before a write is
    /// served after it.
    generation: u64,
}

/// An upstream as this replica sees it.
#[derive(Serialize, ToSchema)]
pub struct Upstream {
    pub name: String,
    pub state: Breaker,
    /// Attempts in a row that have failed.
    failures: u32,
    concurrency: usize,
}

#[derive(Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Breaker {
    Closed,
    /// Calls are refused.
    Open,
    /// The next call finds out whether it is back.
    HalfOpen,
}

impl Upstreams {
    pub fn new(settings: LiveSettings) -> Self {
        Self { settings, health: Mutex::default() }
    }

    fn setting<T>(&self, name: &str, field: impl Fn(&config::Upstream) -> Option<T>) -> Option<T> {
        self.settings.config().upstreams.iter().find(|settings| settings.name.matches(name)).and_then(field)
    }

    fn pause(&self, name: &str) -> Duration {
        self.setting(name, |settings| settings.pause).unwrap_or(DEFAULT_PAUSE)
    }

    fn get(&self, name: &str) -> Health {
        self.health.lock().unwrap().get(name).copied().unwrap_or_default()
    }

    pub fn concurrency(&self, name: &str) -> usize {
        self.setting(name, |settings| settings.concurrency).map_or(DEFAULT_CONCURRENCY, usize::from)
    }

    pub fn generation(&self, name: &str) -> u64 {
        self.get(name).generation + self.get(ANY_UPSTREAM).generation
    }

    /// Refuses while a breaker is open.
    pub fn check<'a>(&self, names: impl IntoIterator<Item = &'a String>) -> Result<(), Failure> {
        names.into_iter().try_for_each(|name| self.get(name).check(name))
    }

    /// Checks the breakers for a call that starts now. The first call after a pause is the trial, and begins a new
    /// pause for all others. Returns the upstreams that this call is the trial of.
    pub fn check_and_start_trial(&self, names: &[&String]) -> Result<Vec<String>, Failure> {
        let mut on_trial = Vec::new();
        if names.is_empty() {
            return Ok(on_trial);
        }
        let mut health = self.health.lock().unwrap();
        names.iter().try_for_each(|name| health.get(*name).map_or(Ok(()), |health| health.check(name)))?;
        for &name in names {
            if let Some(until) = health.get_mut(name).and_then(|health| health.open_until.as_mut()) {
                *until = Instant::now() + self.pause(name);
                on_trial.push(name.clone());
            }
        }
        Ok(on_trial)
    }

    /// Lets the next call be the trial, because this one was cancelled and has shown nothing.
    pub fn give_back_trial(&self, names: &[String]) {
        for name in names {
            if let Some(until) = self.health.lock().unwrap().get_mut(name).and_then(|it| it.open_until.as_mut()) {
                *until = Instant::now();
            }
        }
    }

    /// Counts one attempt for or against each upstream, and opens or closes its breaker.
    pub fn observe(&self, names: &[String], outcome: &Outcome) {
        let Some(has_failed) = names.first().and_then(|_| blames_upstream(outcome)) else { return };
        let mut health = self.health.lock().unwrap();
        for name in names {
            let health = health.entry(name.clone()).or_default();
            health.failures = if has_failed { health.failures.saturating_add(1) } else { 0 };
            let is_open = health.failures >= self.setting(name, |it| it.failures).map_or(DEFAULT_FAILURES, u32::from);
            match (
                std::mem::replace(&mut health.open_until, is_open.then(|| Instant::now() + self.pause(name))),
                is_open,
            ) {
                (None, true) => tracing::warn!(upstream = name, "an upstream keeps failing; refusing its calls"),
                (Some(_), false) => tracing::info!(upstream = name, "an upstream is back"),
                _ => {}
            }
        }
    }

    /// Makes the cached reads stale of each upstream whose count has changed. A count can also fall, after a failover.
    pub fn note_writes(&self, counts: &[(String, i64)]) {
        let mut all = self.health.lock().unwrap();
        for (name, writes) in counts {
            if all.get(name).is_none_or(|health| health.writes != *writes) {
                let health = all.entry(name.clone()).or_default();
                (health.writes, health.generation) = (*writes, health.generation + 1);
            }
        }
    }

    pub fn describe(&self, name: &str) -> Upstream {
        let health = self.get(name);
        let state = match health.open_until {
            None => Breaker::Closed,
            Some(until) if Instant::now() < until => Breaker::Open,
            Some(_) => Breaker::HalfOpen,
        };
        Upstream { name: name.into(), state, failures: health.failures, concurrency: self.concurrency(name) }
    }
}

impl Health {
    fn check(&self, name: &str) -> Result<(), Failure> {
        let Some(left) = self.open_until.and_then(|until| until.checked_duration_since(Instant::now())) else {
            return Ok(());
        };
        let seconds = seconds_to_wait(left);
        let message =
            format!("The service `{name}` keeps failing, so this call was not started. Try again in {seconds} s.");
        Err(Failure::new(Code::SkillUnavailable, message).retryable(true).with_retry_after(left).with("upstream", name))
    }
}

/// Whether an attempt shows that the service is failing, or `None` if it shows nothing. An ordinary error, such as an
/// unknown order, shows that the service is up.
fn blames_upstream(outcome: &Outcome) -> Option<bool> {
    let Some(failure) = outcome.failure() else { return Some(false) };
    match outcome.effect {
        _ if failure.is_from_completion => None,
        Effect::Unknown => Some(true),
        Effect::NotStarted => failure.details.contains_key("unreachable").then_some(true),
        Effect::NoEffect | Effect::TookEffect => {
            let exception = failure.details.get("exception").and_then(|name| name.as_str()).unwrap_or_default();
            let is_network = ["Connect", "Timeout", "URLError"].iter().any(|word| exception.contains(word));
            Some(failure.retryable || is_network || failure.message == "fetch failed")
        }
    }
}
