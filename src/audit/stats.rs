//! Computes the statistics of `/audit/stats`, by adding up the counts that the store returns a slice at a time.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
    time::{Duration, Instant},
};

use chrono::{DateTime, Utc};
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::{AuditLog, AuditResult, search::AuditSearch};
use crate::{
    envelope::{Code, Failure},
    json,
    schema::Repair,
    store::{
        RUNNING, RecordFilter, SUCCESS,
        questions::QuestionSelection,
        tallies::{CallTally, MAX_ENTRIES, Repeat},
    },
    text::clip,
};

/// How far back the statistics reach when the search has no `since`.
const DEFAULT_SPAN: Duration = Duration::from_hours(24);
/// Lengths of a period, in seconds. The default is the first that gives at most `USUAL_PERIODS` periods.
const DEFAULT_INTERVALS: [u64; 9] = [10, 60, 300, 1800, 3600, 3 * 3600, 12 * 3600, 24 * 3600, 7 * 24 * 3600];
const USUAL_PERIODS: i64 = 60;
const MAX_PERIODS: i64 = 1000;
/// How many of the latest questions that no skill fits are read for `unknown_requests`.
const MAX_UNKNOWN_QUESTIONS: usize = 5000;
/// Counting goes from the newest record to the oldest. After this long it stops, and the reply says `truncated`.
const TIME_BUDGET: Duration = Duration::from_secs(15);

#[derive(Serialize, ToSchema)]
pub struct Stats {
    since: DateTime<Utc>,
    until: DateTime<Utc>,
    interval_seconds: i64,
    /// Counting took too long, so the oldest records are left out. Narrow the search.
    truncated: bool,
    #[serde(flatten)]
    total: Figures,
    /// How many calls ended in each way.
    statuses: BTreeMap<String, i64>,
    /// Every period, oldest first.
    series: Vec<Period>,
    /// The 200 with the most calls, like the lists after it.
    by_skill: Vec<Group>,
    by_version: Vec<Group>,
    by_caller: Vec<Group>,
    /// Skills that serve and have no record, at any time.
    never_called: Vec<String>,
    /// The arguments that callers most often get wrong, or that need repair.
    mistakes: Vec<Mistake>,
    /// The same call, made more than once in one conversation.
    repeats: Vec<Repeat>,
    /// Requests that the router had no skill for, of the latest 5,000.
    unknown_requests: Vec<Unknown>,
}

#[derive(Clone, Default, Serialize, ToSchema)]
struct Figures {
    calls: i64,
    /// Refusals count too.
    errors: i64,
    retries: i64,
    cache_hits: i64,
    /// What models have read and written, as their endpoints reported it.
    input_tokens: i64,
    output_tokens: i64,
    /// Of the calls that ran, to two significant digits.
    p50_ms: Option<f64>,
    p95_ms: Option<f64>,
    p99_ms: Option<f64>,
}

#[derive(Serialize, ToSchema)]
struct Period {
    start: DateTime<Utc>,
    #[serde(flatten)]
    figures: Figures,
}

#[derive(Serialize, ToSchema)]
struct Group {
    #[serde(flatten)]
    name: GroupName,
    #[serde(flatten)]
    figures: Figures,
    /// Only the periods with calls.
    series: Vec<Period>,
}

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, ToSchema)]
struct GroupName {
    #[serde(skip_serializing_if = "Option::is_none")]
    skill: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    version: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    caller: Option<String>,
}

#[derive(Default, Serialize, ToSchema)]
struct Mistake {
    skill: String,
    /// Empty for the arguments as a whole.
    argument: String,
    /// Calls that were refused for it.
    invalid: i64,
    repaired: i64,
    /// The rules of those repairs.
    repairs: BTreeSet<String>,
    /// What one of the refusals said.
    example: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Unknown {
    query: String,
    count: usize,
    last_asked_at: DateTime<Utc>,
}

/// The running totals of one period. The percentiles in `figures` stay empty: `summarize` computes them.
#[derive(Default)]
struct PeriodTotals {
    figures: Figures,
    /// A histogram, from a duration in hundredths of a millisecond to the number of calls that took so long.
    durations: BTreeMap<i64, i64>,
}

/// Totals for each period that has calls, keyed by the period's start in Unix milliseconds.
type Periods = BTreeMap<i64, PeriodTotals>;

/// Everything that has been added up so far.
#[derive(Default)]
struct Accumulator {
    all: Periods,
    statuses: BTreeMap<String, i64>,
    by_skill: BTreeMap<GroupName, Periods>,
    by_version: BTreeMap<GroupName, Periods>,
    by_caller: BTreeMap<GroupName, Periods>,
    /// The key is a skill and one of its top-level arguments.
    mistakes: BTreeMap<(String, String), Mistake>,
}

impl AuditLog<'_> {
    pub async fn stats(self, search: &AuditSearch) -> AuditResult<Stats> {
        let until = search.filter.until.unwrap_or_else(crate::store::now).max(DateTime::UNIX_EPOCH);
        let since = search.filter.since.unwrap_or(until - DEFAULT_SPAN).max(DateTime::UNIX_EPOCH);
        let period_ms = 1000 * interval_seconds((until - since).num_seconds(), search.interval)?;
        let filter = RecordFilter { since: Some(since), cursor: None, oldest_first: false, ..search.filter.clone() };
        let (store, restricted) = (&self.gateway.store, self.restrict_to_caller(&filter));
        let (started, mut totals, mut repeats, mut uncounted) =
            (Instant::now(), Accumulator::default(), Vec::new(), restricted.clone());
        while let Some(filter) = uncounted.take_if(|_| started.elapsed() < TIME_BUDGET) {
            let slice = store.tally(&filter, period_ms).await?;
            slice
                .tallies
                .iter()
                .filter(|it| self.may_see_call(it.skill.as_deref(), &it.caller, &it.status))
                .for_each(|it| totals.add(it));
            repeats.extend(slice.repeats.into_iter().filter(|repeat| self.may_see_skill(&repeat.skill)));
            uncounted = slice.next.map(|cursor| RecordFilter { cursor: Some(cursor), ..filter });
        }

        let catalog = self.gateway.loader.catalog();
        let was_called =
            |name: &str| totals.by_skill.contains_key(&GroupName { skill: Some(name.into()), ..GroupName::default() });
        let is_asked =
            |name: &str| restricted.as_ref().is_some_and(|it| it.skill.as_deref().is_none_or(|asked| asked == name));
        let names = catalog.serving().map(|skill| skill.name.as_str());
        let not_called_in_span: Vec<_> =
            names.filter(|name| self.may_see_skill(name) && is_asked(name) && !was_called(name)).collect();
        let never_called = store.never_called(&not_called_in_span, restricted.as_ref().unwrap_or(&filter)).await?;

        let mut unknown = HashMap::new();
        for question in self.questions(&filter, QuestionSelection::Unknown, MAX_UNKNOWN_QUESTIONS).await? {
            let first = || Unknown { query: question.query.clone(), count: 0, last_asked_at: question.asked_at };
            unknown.entry(question.query.to_lowercase()).or_insert_with(first).count += 1;
        }

        let starts =
            (since.timestamp_millis() / period_ms..=until.timestamp_millis() / period_ms).map(|nth| nth * period_ms);
        let [by_skill, by_version, by_caller] =
            [totals.by_skill, totals.by_version, totals.by_caller].map(busiest_groups);
        Ok(Stats {
            since,
            until,
            interval_seconds: period_ms / 1000,
            truncated: uncounted.is_some(),
            total: summarize(totals.all.values()),
            statuses: totals.statuses,
            series: starts.map(|start| period(start, totals.all.get(&start))).collect(),
            by_skill,
            by_version,
            by_caller,
            never_called,
            mistakes: top_by(totals.mistakes.into_values(), |it| (it.invalid + it.repaired, it.invalid)),
            repeats: top_by(repeats, |it| it.calls),
            unknown_requests: top_by(unknown.into_values(), |it| (it.count, it.last_asked_at)),
        })
    }
}

/// Chooses the length of a period for a span of `span` seconds, or checks the length that was asked for.
fn interval_seconds(span: i64, asked: Option<Duration>) -> AuditResult<i64> {
    let usual = || DEFAULT_INTERVALS.into_iter().map(|it| it as i64).find(|it| span / it <= USUAL_PERIODS);
    match asked.map(|asked| asked.as_secs() as i64) {
        _ if span < 0 => Err(Failure::invalid("`since` must be before `until`, and before now.")),
        None => Ok(usual().unwrap_or((span / USUAL_PERIODS / 86400) * 86400)),
        Some(asked) if asked > 0 && span / asked <= MAX_PERIODS => Ok(asked),
        Some(_) => {
            Err(Failure::invalid(format!("`interval` must be at least 1s, and give at most {MAX_PERIODS} periods.")))
        }
    }
}

impl Accumulator {
    fn add(&mut self, tally: &CallTally) {
        let CallTally { skill, version, caller, period, calls, .. } = tally;
        // Unknown skills get no group, because a model can invent any number of names.
        let skill = &skill.clone().filter(|_| tally.status != "unknown_skill");
        *self.statuses.entry(tally.status.clone()).or_default() += calls;
        let names = [
            skill.is_some().then(|| GroupName { skill: skill.clone(), ..GroupName::default() }),
            skill.is_some().then(|| GroupName { skill: skill.clone(), version: version.clone(), caller: None }),
            Some(GroupName { caller: Some(caller.clone()), ..GroupName::default() }),
        ];
        let groups = [&mut self.by_skill, &mut self.by_version, &mut self.by_caller];
        let own = groups.into_iter().zip(names).filter_map(|(groups, name)| Some(groups.entry(name?).or_default()));
        for PeriodTotals { figures, durations } in
            own.chain([&mut self.all]).map(|periods| periods.entry(*period).or_default())
        {
            figures.calls += calls;
            figures.errors +=
                calls * i64::from(![SUCCESS, RUNNING, Code::Cancelled.as_str()].contains(&&*tally.status));
            figures.retries += tally.retries;
            figures.input_tokens += tally.input_tokens;
            figures.output_tokens += tally.output_tokens;
            figures.cache_hits += calls * i64::from(tally.cached);
            tally.duration.into_iter().for_each(|duration| *durations.entry(duration).or_default() += calls);
        }
        skill.iter().for_each(|skill| self.add_mistakes(skill, tally));
    }

    /// A call counts once for each top-level argument, however much was wrong inside it.
    fn add_mistakes(&mut self, skill: &str, tally: &CallTally) {
        let argument =
            |pointer: &str| clip(&json::unescape(pointer.split('/').nth(1).unwrap_or_default()), 100).into_owned();
        let repairs: Vec<Repair> =
            tally.repaired.as_ref().and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
        let details: Value =
            tally.refused.as_ref().and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
        let mut own = BTreeMap::<_, Mistake>::new();
        for Repair { path, rule } in repairs.into_iter().filter(|repair| repair.rule != "default") {
            let mistake = own.entry(argument(&path)).or_default();
            mistake.repaired = tally.calls;
            mistake.repairs.insert(rule);
        }
        for violation in details["violations"].as_array().into_iter().flatten() {
            let mistake = own.entry(argument(violation["path"].as_str().unwrap_or_default())).or_default();
            (mistake.invalid, mistake.example) =
                (tally.calls, violation["message"].as_str().map(|it| clip(it, 300).into()));
        }
        for (argument, one) in own {
            let new = || Mistake { skill: skill.into(), argument: argument.clone(), ..Mistake::default() };
            let sum = self.mistakes.entry((skill.into(), argument.clone())).or_insert_with(new);
            (sum.invalid, sum.repaired) = (sum.invalid + one.invalid, sum.repaired + one.repaired);
            sum.repairs.extend(one.repairs);
            sum.example = sum.example.take().or(one.example);
        }
    }
}

/// Adds totals up, and computes the percentiles of their durations.
fn summarize<'a>(parts: impl IntoIterator<Item = &'a PeriodTotals>) -> Figures {
    let (mut sum, mut durations) = (Figures::default(), BTreeMap::<_, i64>::new());
    for PeriodTotals { figures, durations: own } in parts {
        (sum.calls, sum.errors) = (sum.calls + figures.calls, sum.errors + figures.errors);
        (sum.retries, sum.cache_hits) = (sum.retries + figures.retries, sum.cache_hits + figures.cache_hits);
        sum.input_tokens += figures.input_tokens;
        sum.output_tokens += figures.output_tokens;
        own.iter().for_each(|(duration, calls)| *durations.entry(*duration).or_default() += calls);
    }
    let timed: i64 = durations.values().sum();
    let percentile = |percent: i64| {
        let mut so_far = 0;
        let reached = durations.iter().find(|(_, calls)| {
            so_far += **calls;
            100 * so_far >= percent * timed
        });
        reached.map(|(duration, _)| *duration as f64 / 100.0)
    };
    Figures { p50_ms: percentile(50), p95_ms: percentile(95), p99_ms: percentile(99), ..sum }
}

fn period(start_ms: i64, counts: Option<&PeriodTotals>) -> Period {
    Period { start: DateTime::from_timestamp_millis(start_ms).unwrap_or_default(), figures: summarize(counts) }
}

fn busiest_groups(all: BTreeMap<GroupName, Periods>) -> Vec<Group> {
    let busiest = top_by(all, |(_, periods)| periods.values().map(|counts| counts.figures.calls).sum::<i64>());
    let group = |(name, periods): (GroupName, Periods)| Group {
        name,
        figures: summarize(periods.values()),
        series: periods.iter().map(|(start, counts)| period(*start, Some(counts))).collect(),
    };
    busiest.into_iter().map(group).collect()
}

/// Keeps the `MAX_ENTRIES` items of the greatest weight, greatest first.
fn top_by<T, K: Ord>(items: impl IntoIterator<Item = T>, weight: impl Fn(&T) -> K) -> Vec<T> {
    let mut items: Vec<_> = items.into_iter().collect();
    items.sort_by_cached_key(|item| Reverse(weight(item)));
    items.truncate(MAX_ENTRIES);
    items
}
