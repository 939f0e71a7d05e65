//! The log's time, which orders the records of all replicas and never goes back.
//!
//! It is the database's wall clock, which each gateway samples and carries forward on its own monotonic clock. The
//! gateway that first sees that wall clock step stores the step, and from it every replica derives the same time.

use std::{sync::Mutex, time::Duration};

use chrono::{DateTime, Utc};
use rustix::time::{ClockId, clock_gettime};
use uuid::{ContextV7, Timestamp, Uuid};

use super::{
    Result, Store,
    record::{first_id_at, time_of},
    time,
};

const SAMPLE_EVERY: Duration = Duration::from_millis(500);
/// A smaller difference between two samples is drift, and is simply followed.
const STEP_MS: i64 = 100;
/// After a step, the log's time goes on as before for this long, so that every replica learns of the step first.
const GRACE_MS: i64 = 3000;
/// How often a gateway stores that the clock has not stepped. `key_now!` trusts the clock for twice as long.
const VOUCH_EVERY_MS: i64 = 5000;

/// One for the process, since a record gets its id before it meets the store.
static CLOCK: Mutex<Clock> = Mutex::new(Clock { bearing: None, ids: ContextV7::new() });

struct Clock {
    /// `None` until a database has been opened.
    bearing: Option<Bearing>,
    /// Keeps this process's ids in order through the small corrections.
    ids: ContextV7,
}

/// What turns this machine's monotonic time into the log's.
#[derive(Clone, Copy)]
pub struct Bearing {
    offset: Offset,
    last_step: Step,
}

/// The database's wall clock less the monotonic one. A sample takes time, so it gives only bounds.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
struct Offset {
    least_ms: i64,
    most_ms: i64,
}

/// Just after a step, the database's wall clock showed `wall_ms`, and the log's time was `log_ms`.
#[derive(Debug, Clone, Copy, Default, sqlx::FromRow)]
struct Step {
    number: i64,
    wall_ms: i64,
    log_ms: i64,
}

#[derive(sqlx::FromRow)]
struct Sample {
    now_ms: i64,
    vouched_ms: i64,
    #[sqlx(flatten)]
    last_step: Step,
    #[sqlx(skip)]
    offset: Offset,
}

impl Offset {
    /// How far the wall clock must have moved to explain the later bounds. A slow sample explains itself.
    fn shift_ms(self, later: Self) -> i64 {
        (later.least_ms - self.most_ms).max(0) + (later.most_ms - self.least_ms).min(0)
    }

    fn narrowed_by(self, later: Self) -> Self {
        let within = |bound: i64| bound.clamp(later.least_ms, later.most_ms);
        Self { least_ms: within(self.least_ms), most_ms: within(self.most_ms) }
    }
}

impl Step {
    /// After the grace, a log that is behind the wall clock joins it, and one that is ahead runs at half speed.
    fn log_ms_at(self, wall_ms: i64) -> i64 {
        match wall_ms - self.wall_ms {
            since if since.abs() < GRACE_MS => self.log_ms + since,
            since => wall_ms.max(self.log_ms + GRACE_MS + (since - GRACE_MS) / 2),
        }
    }
}

/// An id for a record or a question. It holds the log's time, and sorts after every earlier one.
pub(super) fn new_id() -> Uuid {
    let clock = CLOCK.lock().unwrap();
    let log_ms = |bearing: Bearing| bearing.last_step.log_ms_at(monotonic_ms() + bearing.offset.least_ms);
    let now = Duration::from_millis(clock.bearing.map_or_else(|| Utc::now().timestamp_millis(), log_ms).max(0) as u64);
    Uuid::new_v7(Timestamp::from_unix(&clock.ids, now.as_secs(), now.subsec_nanos()))
}

/// The log's time. An age that is compared with records has to count from it.
pub fn now() -> DateTime<Utc> {
    time_of(new_id())
}

/// It counts the time that the machine is suspended, so that waking up is no step.
fn monotonic_ms() -> i64 {
    #[cfg(target_os = "linux")]
    let now = clock_gettime(ClockId::Boottime);
    #[cfg(not(target_os = "linux"))]
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec * 1000 + now.tv_nsec / 1_000_000
}

impl Store {
    /// Takes up the log's time where it stands, which is no earlier than its newest record.
    pub(super) async fn start_clock(&self) -> Result<Bearing> {
        let sql = "SELECT max(id) FROM invocations";
        let newest: Option<String> = with_pool!(self, lookup, |pool| sqlx::query_scalar(sql).fetch_one(pool).await)?;
        let newest_ms = newest.and_then(|id| id.parse().ok()).map_or(0, |id| time_of(id).timestamp_millis());
        loop {
            let sample = self.sample_clock().await?;
            if newest_ms <= sample.last_step.log_ms_at(sample.now_ms) + STEP_MS {
                // A connection's first sample is slow, so a second one gives much closer bounds.
                return self.next_bearing(Bearing { offset: sample.offset, last_step: sample.last_step }).await;
            }
            self.store_step(&sample, newest_ms + 1, sample.now_ms - newest_ms).await?;
        }
    }

    pub(super) async fn keep_time(self, mut bearing: Bearing) {
        loop {
            tokio::time::sleep(SAMPLE_EVERY).await;
            // The store logs a failure, and the monotonic clock carries the time through an outage.
            bearing = self.next_bearing(bearing).await.unwrap_or(bearing);
        }
    }

    async fn next_bearing(&self, bearing: Bearing) -> Result<Bearing> {
        loop {
            let sample = self.sample_clock().await?;
            if sample.last_step.number != bearing.last_step.number {
                return self.adopt(&sample, sample.offset).await;
            }
            let size_ms = bearing.offset.shift_ms(sample.offset);
            if size_ms.abs() <= STEP_MS {
                return self.adopt(&sample, bearing.offset.narrowed_by(sample.offset)).await;
            }
            self.store_step(&sample, bearing.last_step.log_ms_at(sample.now_ms - size_ms), size_ms).await?;
        }
    }

    async fn sample_clock(&self) -> Result<Sample> {
        with_pool!(self, lookup, |pool| {
            let sql = concat!(
                "SELECT ",
                now_ms!(),
                " AS now_ms, coalesce(",
                clock_vouched_ms!(),
                ", 0) AS vouched_ms, number, wall_ms, log_ms
                 FROM (SELECT number, wall_ms, log_ms FROM clock_steps UNION ALL SELECT 0, 0, 0) steps
                 ORDER BY number DESC LIMIT 1"
            );
            let mut connection = pool.acquire().await?;
            let asked = monotonic_ms();
            let sample: Sample = sqlx::query_as(sql).fetch_one(&mut *connection).await?;
            let offset = Offset { least_ms: sample.now_ms - monotonic_ms(), most_ms: sample.now_ms - asked + 1 };
            Ok(Sample { offset, ..sample })
        })
    }

    /// Of the replicas that see the same step, the first one stores it.
    async fn store_step(&self, sample: &Sample, log_ms: i64, size_ms: i64) -> Result<()> {
        tracing::warn!(seconds = size_ms as f64 / 1000.0, "the database's clock has stepped; the log keeps its order");
        with_pool!(self, write, |pool| {
            let sql = "INSERT INTO clock_steps (number, wall_ms, log_ms, size_ms, first_id)
                       VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING";
            let insert = sqlx::query(sql).bind(sample.last_step.number + 1).bind(sample.now_ms).bind(log_ms);
            insert.bind(size_ms).bind(first_id_at(time(log_ms + STEP_MS))).execute(pool).await.map(drop)
        })
    }

    /// For a sample that shows no step beyond the stored ones.
    async fn adopt(&self, sample: &Sample, offset: Offset) -> Result<Bearing> {
        let bearing = Bearing { offset, last_step: sample.last_step };
        CLOCK.lock().unwrap().bearing = Some(bearing);
        if (sample.now_ms - sample.vouched_ms).abs() >= VOUCH_EVERY_MS {
            let sql = "INSERT INTO shared_values (name, value) VALUES ('clock_vouched_ms', $1)
                       ON CONFLICT (name) DO UPDATE SET value = excluded.value";
            let now_ms = sample.now_ms.to_string();
            with_pool!(self, write, |pool| sqlx::query(sql).bind(&now_ms).execute(pool).await.map(drop))?;
        }
        Ok(bearing)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn slow_samples_show_no_step_and_only_narrow_the_offset(
            delays in proptest::collection::vec((0..5000i64, 0..5000i64), 1..20),
        ) {
            let sample = |(before, after): &(i64, i64)| Offset { least_ms: 77 - after, most_ms: 77 + before };
            let mut known = sample(&delays[0]);
            for later in delays.iter().map(sample) {
                prop_assert_eq!(known.shift_ms(later), 0);
                let (least_ms, most_ms) = (known.least_ms.max(later.least_ms), known.most_ms.min(later.most_ms));
                known = known.narrowed_by(later);
                prop_assert_eq!(known, Offset { least_ms, most_ms });
            }
        }

        #[test]
        fn after_any_step_the_log_goes_on_never_goes_back_and_rejoins_the_wall_clock(
            size_ms in -100_000_000..100_000_000i64,
            since in prop_oneof![0..2 * GRACE_MS, 0..400_000_000i64],
        ) {
            let log_ms = 1_800_000_000_000;
            let step = Step { number: 1, wall_ms: log_ms + size_ms, log_ms };
            let after = |since| step.log_ms_at(step.wall_ms + since);
            prop_assert_eq!(after(since % GRACE_MS), log_ms + since % GRACE_MS);
            prop_assert!(after(since) <= after(since + 1) && after(since) < after(since + 2));
            let later = GRACE_MS + 2 * size_ms.abs() + since;
            prop_assert_eq!(after(later), step.wall_ms + later);
        }
    }
}
