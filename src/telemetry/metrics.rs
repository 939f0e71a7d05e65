//! Prometheus metrics. No label takes its values from a request, so a caller cannot make the number of series grow.

use std::{
    collections::HashSet,
    sync::{Arc, RwLock, atomic::AtomicU64},
};

use prometheus_client::{
    encoding::{EncodeLabelSet, prometheus_text},
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram},
    registry::Registry,
};

use crate::{
    skill::Skill,
    store::{Record, SUCCESS},
    usage::TokenCount,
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

#[derive(Debug, Clone, PartialEq, Eq, Hash, EncodeLabelSet)]
struct TokenLabels {
    skill: Arc<String>,
    model: String,
    kind: &'static str,
}

pub struct Metrics {
    /// The labels that skills have been given so far.
    skills: RwLock<HashSet<Arc<String>>>,
    calls: Family<SkillStatusLabels, Counter>,
    durations: Family<SkillLabels, Histogram>,
    retries: Family<SkillLabels, Counter>,
    cache_hits: Family<SkillLabels, Counter>,
    tokens: Family<TokenLabels, Counter>,
    policy_matches: Family<[(&'static str, String); 1], Counter>,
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

/// The state of one budget. Projects, callers and end users come from requests, so only the fullest account is
/// reported.
pub struct BudgetReading {
    pub name: String,
    pub spent: f64,
    pub max: f64,
    pub is_nearly_spent: bool,
}

impl Default for Metrics {
    fn default() -> Self {
        let (skills, calls, retries, cache_hits, tokens, policy_matches, routes) = Default::default();
        Self {
            skills,
            calls,
            durations: Family::new_with_constructor(|| Histogram::new(DURATION_BUCKETS_SECONDS)),
            retries,
            cache_hits,
            tokens,
            policy_matches,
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
        for policy in record.policies.iter().filter(|_| !record.is_dry_run()) {
            self.policy_matches.get_or_create(&[("policy", policy.clone())]).inc();
        }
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

    /// Counts the tokens of one request to the model that the configuration names so.
    pub fn count_tokens(&self, skill: &Skill, model: String, count: TokenCount) {
        let kinds = match count {
            TokenCount::Reported(tokens) => vec![("input", tokens.input_tokens), ("output", tokens.output_tokens)],
            TokenCount::Estimated(tokens) => vec![("estimated", tokens.total_tokens)],
        };
        for (kind, tokens) in kinds {
            let labels = TokenLabels { skill: self.skill_label(&skill.name), model: model.clone(), kind };
            self.tokens.get_or_create(&labels).inc_by(tokens);
        }
    }

    /// Counts a routed request. `is_match` says whether any skill fitted it.
    pub fn count_route(&self, mode: &'static str, is_match: bool) {
        self.routes.get_or_create(&[("mode", mode), ("decision", if is_match { "match" } else { "unknown" })]).inc();
    }

    /// Renders the counters and the given gauges in Prometheus's text format.
    pub fn encode(&self, readings: Vec<GaugeReading>, budgets: &[BudgetReading]) -> String {
        let mut registry = Registry::with_prefix("skillgate");
        registry.register("calls", "Calls that have ended, by outcome", self.calls.clone());
        registry.register("call_duration_seconds", "Time of the calls that ran", self.durations.clone());
        registry.register("retries", "Attempts after a read's first", self.retries.clone());
        registry.register("cache_hits", "Calls answered from the cache", self.cache_hits.clone());
        registry.register("model_tokens", "Tokens that skills have spent on models", self.tokens.clone());
        registry.register("routes", "Requests that were routed", self.routes.clone());
        registry.register("policy_matches", "Calls that a policy has matched", self.policy_matches.clone());
        let mut register_for_budgets = |name, help, value: fn(&BudgetReading) -> f64| {
            let gauges = Family::<[(&str, String); 1], Gauge<f64, AtomicU64>>::default();
            budgets.iter().for_each(|it| _ = gauges.get_or_create(&[("budget", it.name.clone())]).set(value(it)));
            registry.register(name, help, gauges);
        };
        register_for_budgets("budget_spent", "What a budget's fullest account has spent, on all replicas", |it| {
            it.spent
        });
        register_for_budgets("budget_max", "What each account of a budget may spend", |it| it.max);
        register_for_budgets("budget_nearly_spent", "Whether an account has reached its budget's `warn_at`", |it| {
            it.is_nearly_spent.into()
        });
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
