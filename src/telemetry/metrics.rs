//! Prometheus metrics. No label takes its values from a request, so a caller cannot make the number of series grow.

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

/// This many skills get a label of their own.
const MAX_SKILL_LABELS: usize = 500;
/// The label that all further skills share.
const OTHER_SKILLS: &str = "skillgate_other";
/// The label of calls that name no known skill.
const UNKNOWN_SKILL: &str = "skillgate_unknown";
const DURATION_BUCKETS_SECONDS: [f64; 11] = [0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0];

#[derive(Debug, Clone, PartialEq, Eq, Hash, EncodeLabelSet)]
struct SkillLabels {
    skill: Arc<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, EncodeLabelSet)]
struct SkillStatusLabels {
    skill: Arc<String>,
    status: &'static str,
}

pub struct Metrics {
    /// The labels that skills have been given so far.
    skills: RwLock<HashSet<Arc<String>>>,
    calls: Family<SkillStatusLabels, Counter>,
    durations: Family<SkillLabels, Histogram>,
    retries: Family<SkillLabels, Counter>,
    cache_hits: Family<SkillLabels, Counter>,
    routes: Family<[(&'static str, &'static str); 2], Counter>,
}

/// The values of one gauge, which are measured when the metrics are scraped.
pub struct GaugeReading {
    pub name: &'static str,
    pub help: &'static str,
    /// The name of the gauge's one label, if it has any.
    pub label: Option<&'static str>,
    /// Each value of the label, with the gauge's value for it. Without a label, the text is ignored.
    pub values: Vec<(String, i64)>,
}

impl Default for Metrics {
    fn default() -> Self {
        let (skills, calls, retries, cache_hits, routes) = Default::default();
        Self {
            skills,
            calls,
            durations: Family::new_with_constructor(|| Histogram::new(DURATION_BUCKETS_SECONDS)),
            retries,
            cache_hits,
            routes,
        }
    }
}

impl Metrics {
    /// Counts a call that has ended. `skill` is `None` when the call named no skill that serves.
    pub fn count_call(&self, record: &Record, skill: Option<&Skill>) {
        let labels = SkillLabels {
            skill: skill.map_or_else(|| Arc::new(UNKNOWN_SKILL.into()), |skill| self.skill_label(&skill.name)),
        };
        let status = record.error.as_ref().map_or(SUCCESS, |failure| failure.code.as_str());
        self.calls.get_or_create(&SkillStatusLabels { skill: labels.skill.clone(), status }).inc();
        if record.executed {
            self.durations.get_or_create(&labels).observe(record.duration_ms.unwrap_or_default() / 1000.0);
        }
        for (counters, count) in
            [(&self.retries, record.attempts.saturating_sub(1)), (&self.cache_hits, record.cached.into())]
        {
            if count > 0 {
                counters.get_or_create(&labels).inc_by(count.into());
            }
        }
    }

    /// Counts a routed request. `is_match` says whether any skill fitted it.
    pub fn count_route(&self, mode: &'static str, is_match: bool) {
        self.routes.get_or_create(&[("mode", mode), ("decision", if is_match { "match" } else { "unknown" })]).inc();
    }

    /// Renders the counters and the given gauges in Prometheus's text format.
    pub fn encode(&self, readings: Vec<GaugeReading>) -> String {
        let mut registry = Registry::with_prefix("skillgate");
        registry.register("calls", "Calls that have ended, by outcome", self.calls.clone());
        registry.register("call_duration_seconds", "Time of the calls that ran", self.durations.clone());
        registry.register("retries", "Attempts after a read's first", self.retries.clone());
        registry.register("cache_hits", "Calls answered from the cache", self.cache_hits.clone());
        registry.register("routes", "Requests that were routed", self.routes.clone());
        for GaugeReading { name, help, label, values } in readings {
            let gauges = Family::<Vec<(&str, String)>, Gauge>::default();
            for (label_value, value) in values {
                gauges.get_or_create(&label.map(|label| (label, label_value)).into_iter().collect()).set(value);
            }
            registry.register(name, help, gauges);
        }
        let mut text = String::new();
        prometheus_text::encode(&mut text, &registry).expect("a string takes any text");
        text
    }

    fn skill_label(&self, name: &String) -> Arc<String> {
        if let Some(known) = self.skills.read().unwrap().get(name) {
            return known.clone();
        }
        let mut skills = self.skills.write().unwrap();
        let label = Arc::new(if skills.len() < MAX_SKILL_LABELS { name.clone() } else { OTHER_SKILLS.into() });
        skills.insert(label.clone());
        label
    }
}
