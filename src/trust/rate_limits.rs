//! Calls allowed per caller and per skill, counted on each replica.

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
    envelope::{Code, Failure},
};

/// Counters that have refilled are forgotten once per this many calls, or per as many calls as there are counters.
const SWEEP_CALLS: usize = 1024;

pub struct RateLimits {
    rules: Vec<Rule>,
}

struct Rule {
    settings: RateLimit,
    /// By caller and skill. What the rule does not tell apart is `None`.
    counters: DefaultKeyedRateLimiter<(Option<Arc<str>>, Option<String>)>,
    until_sweep: AtomicUsize,
}

impl RateLimits {
    pub fn new(config: &Config) -> Self {
        let mut rules: Vec<_> = config.rate_limits.iter().map(Rule::new).collect();
        // Shared limits come last, so that a caller who is over its own cannot use up everyone's.
        rules.sort_by_key(|rule| match rule.settings.per {
            RateScope::Both => 0,
            RateScope::Caller => 1,
            RateScope::Skill => 2,
        });
        Self { rules }
    }

    /// Counts one call. Fails with `rate_limited`. `skill` is `None` when the name is unknown.
    pub fn check(&self, caller: &Caller, skill: Option<&str>) -> Result<(), Failure> {
        self.rules.iter().try_for_each(|rule| rule.check(caller, skill))
    }

    /// Counts a call that [`Self::check`] has seen under another name, as a script's run counts against its skill.
    pub fn check_skill(&self, caller: &Caller, skill: &str) -> Result<(), Failure> {
        let counts_every_call =
            |rule: &Rule| rule.settings.per == RateScope::Caller && rule.settings.skills.matches("");
        self.rules.iter().filter(|rule| !counts_every_call(rule)).try_for_each(|rule| rule.check(caller, Some(skill)))
    }
}

impl Rule {
    fn new(settings: &RateLimit) -> Self {
        let period = (settings.every / settings.calls.get()).max(Duration::from_nanos(1));
        let quota = Quota::with_period(period).expect("the period is not zero").allow_burst(settings.calls);
        Self { settings: settings.clone(), counters: RateLimiter::keyed(quota), until_sweep: SWEEP_CALLS.into() }
    }

    fn check(&self, caller: &Caller, skill: Option<&str>) -> Result<(), Failure> {
        let RateLimit { per, callers, skills, calls, every } = &self.settings;
        if !callers.matches(&caller.name) || !skills.matches(skill.unwrap_or_default()) {
            return Ok(());
        }
        let key = match (per, skill) {
            (RateScope::Caller, _) => (Some(caller.name.clone()), None),
            (RateScope::Both, _) => (Some(caller.name.clone()), skill.map(String::from)),
            (RateScope::Skill, Some(skill)) => (None, Some(skill.into())),
            (RateScope::Skill, None) => return Ok(()),
        };
        if self.until_sweep.fetch_sub(1, Ordering::Relaxed) == 1 {
            self.counters.retain_recent();
            self.counters.shrink_to_fit();
            self.until_sweep.store(self.counters.len().max(SWEEP_CALLS), Ordering::Relaxed);
        }
        self.counters.check_key(&key).map_err(|refusal| {
            let pause = refusal.wait_time_from(self.counters.clock().now()) + Duration::from_millis(1);
            let by = key.0.map(|caller| format!(" by `{caller}`")).unwrap_or_default();
            let to = key.1.map(|skill| format!(" to `{skill}`")).unwrap_or_default();
            let message = format!(
                "Too many calls{by}{to}: the `rate_limits` setting allows {calls} every {}. Call again in {} s.",
                humantime::format_duration(*every),
                pause.as_millis().div_ceil(1000)
            );
            Failure::new(Code::RateLimited, message).with_retry_after(pause)
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn limits(rules: Value) -> RateLimits {
        RateLimits { rules: serde_json::from_value::<Vec<_>>(rules).unwrap().iter().map(Rule::new).collect() }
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
        for number in 0..10 * SWEEP_CALLS {
            limits.check(&caller(&number.to_string()), None).unwrap();
        }
        assert!(limits.rules[0].counters.len() <= SWEEP_CALLS + 1);
    }
}
