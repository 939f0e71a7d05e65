//! Limits the rate of calls by each caller and to each skill. Each replica counts on its own.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use governor::{DefaultKeyedRateLimiter, Quota, RateLimiter, clock::Clock};

use super::caller::Caller;
use crate::{
    config::{Config, RateLimit, RateScope},
    envelope::{Code, Failure, seconds_to_wait},
};

/// Counters that have refilled are dropped once in this many calls. With more counters than this, the interval is their
/// number, so that a sweep's cost per call stays constant.
const SWEEP_INTERVAL_CALLS: usize = 1024;

pub struct RateLimits {
    rules: Vec<Arc<RateRule>>,
}

/// One entry of the `rate_limits` setting, with its counters.
struct RateRule {
    settings: RateLimit,
    counters: DefaultKeyedRateLimiter<CounterKey>,
    calls_until_sweep: AtomicUsize,
}

/// Whose calls one counter counts. A field is `None` when the counter is not specific to one caller or one skill.
#[derive(Clone, PartialEq, Eq, Hash)]
struct CounterKey {
    caller: Option<Arc<str>>,
    skill: Option<String>,
}

impl RateLimits {
    /// A rule that is also among the `earlier` ones keeps its counters, or each edit of the settings would refill them.
    pub fn new(config: &Config, earlier: Option<&Self>) -> Self {
        let mut earlier = earlier.map(|earlier| earlier.rules.clone()).unwrap_or_default();
        let rule = |settings: &RateLimit| match earlier.iter().position(|rule| rule.settings == *settings) {
            Some(position) => earlier.remove(position),
            None => Arc::new(RateRule::new(settings)),
        };
        let mut rules: Vec<_> = config.rate_limits.iter().map(rule).collect();
        // Shared limits come last, so that a caller who is over its own cannot use up everyone's.
        rules.sort_by_key(|rule| match rule.settings.per {
            RateScope::Both => 0,
            RateScope::Caller => 1,
            RateScope::Skill => 2,
        });
        Self { rules }
    }

    /// Counts one call, or fails with `rate_limited`. `skill` is `None` when the call names no known skill.
    pub fn check(&self, caller: &Caller, skill: Option<&str>) -> Result<(), Failure> {
        self.rules.iter().try_for_each(|rule| rule.check(caller, skill))
    }

    /// Counts a call against a second skill, after [`Self::check`] has counted it under another name. A script's run,
    /// for example, also counts against the skill that owns the script.
    pub fn check_skill(&self, caller: &Caller, skill: &str) -> Result<(), Failure> {
        // A rule for each caller that covers every skill, as one that matches the empty name does, has counted the call
        // already.
        let counts_every_call =
            |rule: &RateRule| rule.settings.per == RateScope::Caller && rule.settings.skills.matches("");
        self.rules.iter().filter(|rule| !counts_every_call(rule)).try_for_each(|rule| rule.check(caller, Some(skill)))
    }
}

impl RateRule {
    fn new(settings: &RateLimit) -> Self {
        let period = (settings.every / settings.calls.get()).max(Duration::from_nanos(1));
        let quota = Quota::with_period(period).expect("the period is not zero").allow_burst(settings.calls);
        Self {
            settings: settings.clone(),
            counters: RateLimiter::keyed(quota),
            calls_until_sweep: SWEEP_INTERVAL_CALLS.into(),
        }
    }

    fn check(&self, caller: &Caller, skill: Option<&str>) -> Result<(), Failure> {
        let RateLimit { per, callers, skills, calls, every } = &self.settings;
        if !callers.matches(&caller.name) || !skills.matches(skill.unwrap_or_default()) {
            return Ok(());
        }
        let key = match (per, skill) {
            (RateScope::Caller, _) => CounterKey { caller: Some(caller.name.clone()), skill: None },
            (RateScope::Both, _) => CounterKey { caller: Some(caller.name.clone()), skill: skill.map(String::from) },
            (RateScope::Skill, Some(skill)) => CounterKey { caller: None, skill: Some(skill.into()) },
            (RateScope::Skill, None) => return Ok(()),
        };
        if self.calls_until_sweep.fetch_sub(1, Ordering::Relaxed) == 1 {
            self.counters.retain_recent();
            self.counters.shrink_to_fit();
            self.calls_until_sweep.store(self.counters.len().max(SWEEP_INTERVAL_CALLS), Ordering::Relaxed);
        }
        self.counters.check_key(&key).map_err(|refusal| {
            let retry_after = refusal.wait_time_from(self.counters.clock().now()) + Duration::from_millis(1);
            let by = key.caller.map(|caller| format!(" by `{caller}`")).unwrap_or_default();
            let to = key.skill.map(|skill| format!(" to `{skill}`")).unwrap_or_default();
            let message = format!(
                "Too many calls{by}{to}: the `rate_limits` setting allows {calls} every {}. Call again in {} s.",
                humantime::format_duration(*every),
                seconds_to_wait(retry_after)
            );
            Failure::new(Code::RateLimited, message).with_retry_after(retry_after)
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn limits(rules: Value) -> RateLimits {
        let mut config = Config::defaults();
        config.rate_limits = serde_json::from_value(rules).unwrap();
        RateLimits::new(&config, None)
    }

    fn caller(name: &str) -> Caller {
        Caller::new(name, "default", [], None)
    }

    #[test]
    fn unknown_names_count_against_the_caller_only() {
        let limits =
            limits(json!([{"per": "caller", "calls": 2, "every": "1h"}, {"per": "skill", "calls": 1, "every": "1h"}]));
        let allowed = ["a", "a", "a", "b"].map(|name| limits.check(&caller(name), None).is_ok());
        assert_eq!(allowed, [true, true, false, true]);
    }

    #[test]
    fn a_script_counts_once_against_its_caller_and_once_against_its_skill() {
        let limits =
            limits(json!([{"per": "caller", "calls": 1, "every": "1h"}, {"per": "skill", "calls": 1, "every": "1h"}]));
        limits.check(&caller("a"), Some("skillgate_run_script")).unwrap();
        limits.check_skill(&caller("a"), "pdf").unwrap();
        assert!(limits.check_skill(&caller("b"), "pdf").is_err());
    }

    #[test]
    fn callers_who_have_gone_are_forgotten() {
        let limits = limits(json!([{"per": "caller", "calls": 1, "every": "1ns"}]));
        for number in 0..10 * SWEEP_INTERVAL_CALLS {
            limits.check(&caller(&number.to_string()), None).unwrap();
        }
        assert!(limits.rules[0].counters.len() <= SWEEP_INTERVAL_CALLS + 1);
    }
}
