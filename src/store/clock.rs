//! The audit log's time, which orders the records of all replicas and never goes back, and the ids that hold it.
//!
//! It is the database's wall clock, which each gateway samples and carries forward on its own monotonic clock. A
//! *step* is a jump of that wall clock, as when it is set. The gateway that first sees a step stores it, and from the
//! stored step every replica derives the same time.

use std::{sync::Mutex, time::Duration};

use chrono::{DateTime, Utc};
use rustix::time::{ClockId, clock_gettime};
use uuid::{ContextV7, Timestamp, Uuid};

use super::{Result, Store, values::from_unix_ms};

const SAMPLE_EVERY: Duration = Duration::from_millis(500);
/// A difference between two samples up to this size is drift, and is simply followed. A larger one is a step.
const MAX_DRIFT_MS: i64 = 100;
/// After a step, the log's time goes on as before for this long, so that every replica learns of the step first.
const GRACE_MS: i64 = 3000;
/// How often a gateway stores that the clock has not stepped. `key_now!` trusts the clock for twice as long.
const VOUCH_EVERY_MS: i64 = 5000;

/// The process has one clock, since a record gets its id in code that has no handle to the store.
static CLOCK: Mutex<Clock> = Mutex::new(Clock { calibration: None, ids: ContextV7::new() });

struct Clock {
    /// Until a database has been opened there is none, and ids use this machine's wall clock.
    calibration: Option<Calibration>,
    /// Keeps this process's ids in order when a new calibration sets the time back a little.
    ids: ContextV7,
}

/// What is needed to turn this machine's monotonic time into the log's.
#[derive(Clone, Copy)]
pub struct Calibration {
    offset: OffsetBounds,
    last_step: ClockStep,
}

/// The database's wall clock minus this machine's monotonic one. A sample takes time, so it gives only bounds.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
struct OffsetBounds {
    min_ms: i64,
    max_ms: i64,
}

/// A stored step. Just after it, the database's wall clock showed `wall_ms`, and the log's time was `log_ms`.
#[derive(Debug, Clone, Copy, Default, sqlx::FromRow)]
struct ClockStep {
    number: i64,
    wall_ms: i64,
    log_ms: i64,
}

/// One reading of the database's clock, with what the database knows about that clock.
#[derive(sqlx::FromRow)]
struct ClockSample {
    now_ms: i64,
    vouched_ms: i64,
    #[sqlx(flatten)]
    last_step: ClockStep,
    #[sqlx(skip)]
    offset: OffsetBounds,
}

impl OffsetBounds {
    /// How far the wall clock must have moved to explain the later bounds. It is zero if they overlap these, so a
    /// sample that was merely slow shows no step.
    fn shift_ms(self, later: Self) -> i64 {
        (later.min_ms - self.max_ms).max(0) + (later.max_ms - self.min_ms).min(0)
    }

    fn narrowed_by(self, later: Self) -> Self {
        let within = |bound: i64| bound.clamp(later.min_ms, later.max_ms);
        Self { min_ms: within(self.min_ms), max_ms: within(self.max_ms) }
    }
}

impl ClockStep {
    /// The log's time when the wall clock shows `wall_ms`. After [`GRACE_MS`], a log that is behind the wall clock
    /// joins it, and one that is ahead runs at half speed until the wall clock has caught up.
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
    let log_ms = |calibration: Calibration| calibration.last_step.log_ms_at(monotonic_ms() + calibration.offset.min_ms);
    let now =
        Duration::from_millis(clock.calibration.map_or_else(|| Utc::now().timestamp_millis(), log_ms).max(0) as u64);
    Uuid::new_v7(Timestamp::from_unix(&clock.ids, now.as_secs(), now.subsec_nanos()))
}

/// The log's time. An age that is compared with records has to count from it.
pub fn now() -> DateTime<Utc> {
    time_of(new_id())
}

/// An id that sorts before that of every call from `time` on, and after that of every earlier one.
pub(super) fn first_id_at(time: DateTime<Utc>) -> String {
    let millis = time.timestamp_millis() + i64::from(!time.timestamp_subsec_nanos().is_multiple_of(1_000_000));
    Uuid::from_u128((millis.clamp(0, (1 << 48) - 1) as u128) << 80).to_string()
}

/// The time inside an id.
pub(super) fn time_of(id: Uuid) -> DateTime<Utc> {
    from_unix_ms((id.as_u128() >> 80) as i64)
}

/// The same for an id as it is stored.
pub(super) fn time_of_id(id: &str) -> DateTime<Utc> {
    time_of(Uuid::try_parse(id).unwrap_or_default())
}

/// A monotonic time that goes on while the machine is suspended, so that waking up does not look like a step.
fn monotonic_ms() -> i64 {
    #[cfg(target_os = "linux")]
    let now = clock_gettime(ClockId::Boottime);
    #[cfg(not(target_os = "linux"))]
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec * 1000 + now.tv_nsec / 1_000_000
}

impl Store {
    /// Calibrates the clock for the first time. If the newest record is ahead of the log's time, the wall clock was set
    /// back while no gateway ran, and this stores that step.
    pub(super) async fn start_clock(&self) -> Result<Calibration> {
        let sql = "SELECT max(id) FROM invocations";
        let newest: Option<String> = with_pool!(self, lookup, |pool| sqlx::query_scalar(sql).fetch_one(pool).await)?;
        let newest_ms = newest.and_then(|id| id.parse().ok()).map_or(0, |id| time_of(id).timestamp_millis());
        loop {
            let sample = self.sample_clock().await?;
            if newest_ms <= sample.last_step.log_ms_at(sample.now_ms) + MAX_DRIFT_MS {
                // A connection's first sample is slow, so a second one gives much closer bounds.
                return self.recalibrate(Calibration { offset: sample.offset, last_step: sample.last_step }).await;
            }
            self.store_step(&sample, newest_ms + 1, sample.now_ms - newest_ms).await?;
        }
    }

    /// Keeps the calibration up to date. It never returns.
    pub(super) async fn follow_clock(self, mut calibration: Calibration) {
        loop {
            tokio::time::sleep(SAMPLE_EVERY).await;
            // The store logs a failure, and the monotonic clock carries the time through an outage.
            calibration = self.recalibrate(calibration).await.unwrap_or(calibration);
        }
    }

    /// Samples the clock and adopts the result. If the sample shows a step that nobody has stored, it is stored first.
    async fn recalibrate(&self, calibration: Calibration) -> Result<Calibration> {
        loop {
            let sample = self.sample_clock().await?;
            if sample.last_step.number != calibration.last_step.number {
                return self.adopt(&sample, sample.offset).await;
            }
            let size_ms = calibration.offset.shift_ms(sample.offset);
            if size_ms.abs() <= MAX_DRIFT_MS {
                return self.adopt(&sample, calibration.offset.narrowed_by(sample.offset)).await;
            }
            self.store_step(&sample, calibration.last_step.log_ms_at(sample.now_ms - size_ms), size_ms).await?;
        }
    }

    async fn sample_clock(&self) -> Result<ClockSample> {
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
            let sample: ClockSample = sqlx::query_as(sql).fetch_one(&mut *connection).await?;
            let offset = OffsetBounds { min_ms: sample.now_ms - monotonic_ms(), max_ms: sample.now_ms - asked + 1 };
            Ok(ClockSample { offset, ..sample })
        })
    }

    /// Stores a step, unless another replica that saw the same one was faster.
    async fn store_step(&self, sample: &ClockSample, log_ms: i64, size_ms: i64) -> Result<()> {
        tracing::warn!(seconds = size_ms as f64 / 1000.0, "the database's clock has stepped; the log keeps its order");
        with_pool!(self, write, |pool| {
            let sql = "INSERT INTO clock_steps (number, wall_ms, log_ms, size_ms, first_id)
                       VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING";
            let insert = sqlx::query(sql).bind(sample.last_step.number + 1).bind(sample.now_ms).bind(log_ms);
            insert.bind(size_ms).bind(first_id_at(from_unix_ms(log_ms + MAX_DRIFT_MS))).execute(pool).await.map(drop)
        })
    }

    /// Calibrates this process's clock by a sample that shows no step beyond the stored ones, and from time to time
    /// stores that there was none.
    async fn adopt(&self, sample: &ClockSample, offset: OffsetBounds) -> Result<Calibration> {
        let calibration = Calibration { offset, last_step: sample.last_step };
        CLOCK.lock().unwrap().calibration = Some(calibration);
        if (sample.now_ms - sample.vouched_ms).abs() >= VOUCH_EVERY_MS {
            let sql = "INSERT INTO shared_values (name, value) VALUES ('clock_vouched_ms', $1)
                       ON CONFLICT (name) DO UPDATE SET value = excluded.value";
            let now_ms = sample.now_ms.to_string();
            with_pool!(self, write, |pool| sqlx::query(sql).bind(&now_ms).execute(pool).await.map(drop))?;
        }
        Ok(calibration)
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
            let sample = |(before, after): &(i64, i64)| OffsetBounds { min_ms: 77 - after, max_ms: 77 + before };
            let mut known = sample(&delays[0]);
            for later in delays.iter().map(sample) {
                prop_assert_eq!(known.shift_ms(later), 0);
                let (min_ms, max_ms) = (known.min_ms.max(later.min_ms), known.max_ms.min(later.max_ms));
                known = known.narrowed_by(later);
                prop_assert_eq!(known, OffsetBounds { min_ms, max_ms });
            }
        }

        #[test]
        fn after_any_step_the_log_goes_on_never_goes_back_and_rejoins_the_wall_clock(
            size_ms in -100_000_000..100_000_000i64,
            since in prop_oneof![0..2 * GRACE_MS, 0..400_000_000i64],
        ) {
            let log_ms = 1_800_000_000_000;
            let step = ClockStep { number: 1, wall_ms: log_ms + size_ms, log_ms };
            let after = |since| step.log_ms_at(step.wall_ms + since);
            prop_assert_eq!(after(since % GRACE_MS), log_ms + since % GRACE_MS);
            prop_assert!(after(since) <= after(since + 1) && after(since) < after(since + 2));
            let later = GRACE_MS + 2 * size_ms.abs() + since;
            prop_assert_eq!(after(later), step.wall_ms + later);
        }
    }
}
