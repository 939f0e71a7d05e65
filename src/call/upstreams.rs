//! The services that skills name in `depends_on`: a circuit breaker for each, and a count of its writes.

use std::{collections::HashMap, sync::Mutex, time::Duration};

use serde::Serialize;
use tokio::time::Instant;
use utoipa::ToSchema;

use crate::{
    config,
    effect::Effect,
    envelope::{Code, Failure},
    executor::Outcome,
};

const CONCURRENCY: usize = 64;
const FAILURES: u32 = 5;
const PAUSE: Duration = Duration::from_secs(10);

pub struct Upstreams {
    settings: Vec<config::Upstream>,
    known: Mutex<HashMap<String, Known>>,
}

#[derive(Default, Clone, Copy)]
struct Known {
    /// In a row.
    failures: u32,
    open_until: Option<Instant>,
    /// Part of the cache's keys, so that a write leaves the reads before it out of reach.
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
    pub fn new(settings: &[config::Upstream]) -> Self {
        Self { settings: settings.into(), known: Mutex::default() }
    }

    fn setting<T>(&self, name: &str, field: impl Fn(&config::Upstream) -> Option<T>) -> Option<T> {
        self.settings.iter().find(|settings| settings.name.matches(name)).and_then(field)
    }

    fn pause(&self, name: &str) -> Duration {
        self.setting(name, |settings| settings.pause).unwrap_or(PAUSE)
    }

    fn get(&self, name: &str) -> Known {
        self.known.lock().unwrap().get(name).copied().unwrap_or_default()
    }

    pub fn concurrency(&self, name: &str) -> usize {
        self.setting(name, |settings| settings.concurrency).map_or(CONCURRENCY, usize::from)
    }

    pub fn generation(&self, name: &str) -> u64 {
        self.get(name).generation
    }

    /// Refuses while a breaker is open.
    pub fn check<'a>(&self, names: impl IntoIterator<Item = &'a String>) -> Result<(), Failure> {
        names.into_iter().try_for_each(|name| self.get(name).check(name))
    }

    /// The same for a call that starts now. After a pause only one passes, as the trial.
    pub fn enter(&self, names: &[&String]) -> Result<(), Failure> {
        if names.is_empty() {
            return Ok(());
        }
        let mut known = self.known.lock().unwrap();
        names.iter().try_for_each(|name| known.get(*name).map_or(Ok(()), |known| known.check(name)))?;
        for name in names {
            if let Some(until) = known.get_mut(*name).and_then(|known| known.open_until.as_mut()) {
                *until = Instant::now() + self.pause(name);
            }
        }
        Ok(())
    }

    /// Counts one attempt.
    pub fn observe(&self, names: &[String], outcome: &Outcome) {
        let Some(has_failed) = names.first().and_then(|_| blames_upstream(outcome)) else { return };
        let mut known = self.known.lock().unwrap();
        for name in names {
            let known = known.entry(name.clone()).or_default();
            known.failures = if has_failed { known.failures.saturating_add(1) } else { 0 };
            let is_open = known.failures >= self.setting(name, |it| it.failures).map_or(FAILURES, u32::from);
            match (
                std::mem::replace(&mut known.open_until, is_open.then(|| Instant::now() + self.pause(name))),
                is_open,
            ) {
                (None, true) => tracing::warn!(upstream = name, "an upstream keeps failing; refusing its calls"),
                (Some(_), false) => tracing::info!(upstream = name, "an upstream is back"),
                _ => {}
            }
        }
    }

    /// A possible write has ended, however.
    pub fn written(&self, names: &[String]) {
        names.iter().for_each(|name| self.known.lock().unwrap().entry(name.clone()).or_default().generation += 1);
    }

    pub fn describe(&self, name: &str) -> Upstream {
        let known = self.get(name);
        let state = match known.open_until {
            None => Breaker::Closed,
            Some(until) if Instant::now() < until => Breaker::Open,
            Some(_) => Breaker::HalfOpen,
        };
        Upstream { name: name.into(), state, failures: known.failures, concurrency: self.concurrency(name) }
    }
}

impl Known {
    fn check(&self, name: &str) -> Result<(), Failure> {
        let Some(left) = self.open_until.and_then(|until| until.checked_duration_since(Instant::now())) else {
            return Ok(());
        };
        let seconds = left.as_millis().div_ceil(1000);
        let message =
            format!("The service `{name}` keeps failing, so this call was not started. Try again in {seconds} s.");
        Err(Failure::new(Code::SkillUnavailable, message).retryable(true).with_retry_after(left).with("upstream", name))
    }
}

/// `None` when the attempt says nothing of the service. An ordinary error, such as an unknown order, shows it is up.
fn blames_upstream(outcome: &Outcome) -> Option<bool> {
    let Some(failure) = outcome.failure() else { return Some(false) };
    match outcome.effect {
        Effect::Unknown => Some(true),
        Effect::NotStarted => failure.details.contains_key("unreachable").then_some(true),
        Effect::NoEffect | Effect::TookEffect => {
            let exception = failure.details.get("exception").and_then(|name| name.as_str()).unwrap_or_default();
            let is_network = ["Connect", "Timeout", "URLError"].iter().any(|word| exception.contains(word));
            Some(failure.retryable || is_network || failure.message == "fetch failed")
        }
    }
}
