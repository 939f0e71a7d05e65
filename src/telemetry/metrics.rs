//! Prometheus metrics. No label takes its values from a request.

use std::{
    collections::HashSet,
    sync::{Arc, RwLock},
};

use prometheus_client::{
    encoding::{EncodeLabelSet, prometheus_text},
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram},
    registry::Registry,
};

use crate::{
    skill::Skill,
    store::{Record, SUCCESS},
};

/// Further skills share one label, and so do calls that name no skill.
const MAX_SKILLS: usize = 500;
const OTHER: &str = "skillgate_other";
const UNKNOWN: &str = "skillgate_unknown";
const BUCKETS: [f64; 11] = [0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0];

#[derive(Debug, Clone, PartialEq, Eq, Hash, EncodeLabelSet)]
struct BySkill {
    skill: Arc<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, EncodeLabelSet)]
struct ByStatus {
    skill: Arc<String>,
    status: &'static str,
}

pub struct Metrics {
    skills: RwLock<HashSet<Arc<String>>>,
    calls: Family<ByStatus, Counter>,
    durations: Family<BySkill, Histogram>,
    retries: Family<BySkill, Counter>,
    cache_hits: Family<BySkill, Counter>,
    routes: Family<[(&'static str, &'static str); 2], Counter>,
}

/// A gauge as it is now: its name, its help, and a value for each value of its label, if it has one.
pub struct Reading {
    pub name: &'static str,
    pub help: &'static str,
    pub label: Option<&'static str>,
    pub values: Vec<(String, i64)>,
}

impl Default for Metrics {
    fn default() -> Self {
        let (skills, calls, retries, cache_hits, routes) = Default::default();
        Self {
            skills,
            calls,
            durations: Family::new_with_constructor(|| Histogram::new(BUCKETS)),
            retries,
            cache_hits,
            routes,
        }
    }
}

impl Metrics {
    pub fn called(&self, record: &Record, skill: Option<&Skill>) {
        let by_skill =
            BySkill { skill: skill.map_or_else(|| Arc::new(UNKNOWN.into()), |skill| self.label(&skill.name)) };
        let status = record.error.as_ref().map_or(SUCCESS, |failure| failure.code.as_str());
        self.calls.get_or_create(&ByStatus { skill: by_skill.skill.clone(), status }).inc();
        if record.executed {
            self.durations.get_or_create(&by_skill).observe(record.duration_ms.unwrap_or_default() / 1000.0);
        }
        for (counters, count) in
            [(&self.retries, record.attempts.saturating_sub(1)), (&self.cache_hits, record.cached.into())]
        {
            if count > 0 {
                counters.get_or_create(&by_skill).inc_by(count.into());
            }
        }
    }

    pub fn routed(&self, mode: &'static str, is_match: bool) {
        self.routes.get_or_create(&[("mode", mode), ("decision", if is_match { "match" } else { "unknown" })]).inc();
    }

    /// In Prometheus's text format.
    pub fn encode(&self, readings: Vec<Reading>) -> String {
        let mut registry = Registry::with_prefix("skillgate");
        registry.register("calls", "Calls that have ended, by outcome", self.calls.clone());
        registry.register("call_duration_seconds", "Time of the calls that ran", self.durations.clone());
        registry.register("retries", "Attempts after a read's first", self.retries.clone());
        registry.register("cache_hits", "Calls answered from the cache", self.cache_hits.clone());
        registry.register("routes", "Requests that were routed", self.routes.clone());
        for Reading { name, help, label, values } in readings {
            let gauges = Family::<Vec<(&str, String)>, Gauge>::default();
            for (named, value) in values {
                gauges.get_or_create(&label.map(|label| (label, named)).into_iter().collect()).set(value);
            }
            registry.register(name, help, gauges);
        }
        let mut text = String::new();
        prometheus_text::encode(&mut text, &registry).expect("a string takes any text");
        text
    }

    fn label(&self, name: &String) -> Arc<String> {
        if let Some(known) = self.skills.read().unwrap().get(name) {
            return known.clone();
        }
        let mut skills = self.skills.write().unwrap();
        let label = Arc::new(if skills.len() < MAX_SKILLS { name.clone() } else { OTHER.into() });
        skills.insert(label.clone());
        label
    }
}
