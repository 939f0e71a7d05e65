//! Counts what became of all the calls that fit a search, whatever page of it is being read.

use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use serde::Serialize;
use utoipa::ToSchema;

use super::{AuditLog, AuditResult};
use crate::{
    envelope::Code,
    store::{CallOutcome, RecordFilter, tallies::OutcomeTally},
};

/// Counting goes from the newest record to the oldest, and starts no further slice after this long.
const TIME_BUDGET: Duration = Duration::from_secs(3);

/// The five outcomes add up to `calls`. The filter `outcome` finds the records of each.
#[derive(Default, Serialize, ToSchema)]
pub struct Totals {
    pub calls: i64,
    /// They ran and succeeded, or an admin found that they took effect.
    succeeded: i64,
    /// They ran and ended in an error, and are not in doubt.
    failed: i64,
    /// Possible writes that wait to be resolved.
    in_doubt: i64,
    running: i64,
    /// Refusals, replays, cache hits and dry runs.
    not_run: i64,
    /// Counting took too long, so there may be more calls before `counted_since`.
    truncated: bool,
    /// With `truncated`, how far back the count reaches.
    counted_since: Option<DateTime<Utc>>,
}

impl AuditLog<'_> {
    pub async fn totals(self, filter: &RecordFilter) -> AuditResult<Totals> {
        let whole_search = RecordFilter { cursor: None, oldest_first: false, ..filter.clone() };
        let (started, mut totals) = (Instant::now(), Totals::default());
        let Some(mut filter) = self.restrict_to_caller(&whole_search) else { return Ok(totals) };
        loop {
            let slice = self.gateway.store.count_outcomes(&filter).await?;
            slice.tallies.iter().filter(|tally| self.may_see_tally(tally)).for_each(|tally| totals.add(tally));
            match slice.next {
                None => return Ok(totals),
                Some((_, time)) if started.elapsed() >= TIME_BUDGET => {
                    return Ok(Totals { truncated: true, counted_since: Some(time), ..totals });
                }
                Some((cursor, _)) => filter.cursor = Some(cursor),
            }
        }
    }

    fn may_see_tally(self, tally: &OutcomeTally) -> bool {
        match &tally.forbidden_to {
            Some(caller) => self.may_see_call(tally.skill.as_deref(), caller, Code::Forbidden.as_str()),
            None => tally.skill.iter().all(|skill| self.may_see_skill(skill)),
        }
    }
}

impl Totals {
    fn add(&mut self, tally: &OutcomeTally) {
        self.calls += tally.calls;
        *match tally.outcome.parse().expect("the query gives the name of an outcome") {
            CallOutcome::Succeeded => &mut self.succeeded,
            CallOutcome::Failed => &mut self.failed,
            CallOutcome::InDoubt => &mut self.in_doubt,
            CallOutcome::Running => &mut self.running,
            CallOutcome::NotRun => &mut self.not_run,
        } += tally.calls;
    }
}
