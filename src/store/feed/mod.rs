//! The event feed: the events and the finished calls, in the order in which they were written, with none left out.
//!
//! It is followed as the records are (`store/cursor.rs`). A finished call has no row among the events, since its record
//! says all that its event does. Only before a record is written again does a trigger copy its event there.

mod bounds;
mod cursor;
mod restore;
mod rows;
mod webhook_position;
mod webhook_retries;

use std::time::Duration;

pub(super) use bounds::delete_from_feed;
pub(super) use cursor::RENUMBERED_MARK;
pub use cursor::{EventPlace, FeedCursor};
use rows::Stretch;
pub(super) use rows::is_finished_call;
pub use rows::{EventFilter, FeedEvent};
use tokio::time::Instant;
pub use webhook_position::WebhookPosition;
pub use webhook_retries::WebhookRetry;

use super::{
    Result, Store,
    clock::{self, first_id_at},
    cursor::{FollowCursor, PartlyListed, WriteSnapshot},
    dialect::Dialect,
    values::millis,
};

/// Times are stored in whole milliseconds, so the difference of two can be off by this much.
const CLOCK_ROUNDING: Duration = Duration::from_millis(2);

/// The events after a cursor.
pub struct FeedPage {
    /// Oldest first. There can be none although the cursor [has more](FeedCursor::has_more).
    pub events: Vec<FeedEvent>,
    pub cursor: FeedCursor,
    /// Whether retention has deleted something after the cursor that was asked for.
    pub has_gap: bool,
    /// What had been listed before this page, and the snapshot that the page leads towards.
    listed: WriteSnapshot,
    snapshot: WriteSnapshot,
}

impl FeedPage {
    /// The cursor of a reader who stops at this place of the page.
    pub fn cursor_after(&self, EventPlace { write_number, id }: EventPlace) -> FeedCursor {
        let partly = PartlyListed { snapshot: self.snapshot.clone(), last_write_number: write_number, last_id: id };
        let position = FollowCursor { listed: self.listed.clone(), partly_listed: Some(partly) };
        FeedCursor { feed: self.cursor.feed.clone(), position }
    }
}

impl Store {
    /// The cursor before the oldest event that retention has left no gap after.
    pub async fn start_of_feed(&self) -> Result<FeedCursor> {
        let bounds = self.feed_bounds().await?;
        let listed = WriteSnapshot { next: bounds.purged_number + 1, pending: Vec::new() };
        Ok(FeedCursor { feed: bounds.feed_id, position: FollowCursor { listed, partly_listed: None } })
    }

    /// The cursor after everything that has happened so far.
    pub async fn end_of_feed(&self) -> Result<FeedCursor> {
        Ok(FeedCursor { feed: self.feed_bounds().await?.feed_id, position: self.end_of_log().await? })
    }

    /// A cursor before everything that has happened since that moment. It may be a little earlier than it need be.
    pub async fn feed_since(&self, moment: Instant) -> Result<FeedCursor> {
        let mut cursor = self.end_of_feed().await?;
        let first: Option<i64> = with_pool!(self, read, |pool| {
            let mut transaction = pool.search_transaction().await?;
            // Both clocks are read before the age is, so that a delay moves the cursor back and skips no event.
            let now_ms: i64 = sqlx::query_scalar(concat!("SELECT ", now_ms!())).fetch_one(&mut *transaction).await?;
            let log_time = clock::now();
            let age = moment.elapsed() + CLOCK_ROUNDING;
            // The `+ 0` keeps the planner from scanning all the numbers in order.
            let sql = "SELECT min(number) FROM (SELECT write_number + 0 AS number FROM events WHERE at_ms >= $1
                       UNION ALL SELECT write_number + 0 FROM invocations WHERE id >= $2) recent";
            let query = sqlx::query_scalar(sql).bind(now_ms - millis(age)).bind(first_id_at(log_time - age));
            query.fetch_one(&mut *transaction).await
        })?;
        let next = &mut cursor.position.listed.next;
        *next = first.map_or(*next, |first| first.min(*next));
        Ok(cursor)
    }

    /// Reads up to `limit` events after a cursor. Returns `None` if the cursor is not one of this feed.
    pub async fn follow_feed(
        &self,
        filter: &EventFilter<'_>,
        cursor: &FeedCursor,
        limit: usize,
    ) -> Result<Option<FeedPage>> {
        let FollowCursor { listed, partly_listed } = cursor.position.clone();
        let (now, unused_number) = self.committed_writes().await?;
        let (snapshot, last) = match partly_listed {
            Some(it) => (it.snapshot, Some(EventPlace { write_number: it.last_write_number, id: it.last_id })),
            None => (now.clone(), None),
        };
        let first = last.as_ref().map_or_else(|| listed.first_lacking(&snapshot), |last| last.write_number);
        let condition = format!("{} AND NOT ({})", listed.lacks_number(), snapshot.is_pending());
        let stretch = Stretch { numbers: first..snapshot.next, last: last.as_ref(), newest_first: false, condition };
        let (events, rest) = self.read_stretch(filter, stretch, limit).await?;

        // The bounds are read last, so that they cover every deletion that could have taken something from the page.
        let bounds = self.feed_bounds().await?;
        if let Some(moved) = cursor.after_moves_to(&bounds.feed_id) {
            return Box::pin(self.follow_feed(filter, &moved, limit)).await;
        }
        // Postgres gives its numbers out again after a recovery to an earlier time. SQLite's come from the clock.
        let is_from_the_future = !self.is_sqlite() && listed.next.max(snapshot.next) > unused_number;
        if cursor.feed != bounds.feed_id || is_from_the_future {
            return Ok(None);
        }
        let has_gap = first.min(snapshot.first_lacking(&now)) <= bounds.purged_number;
        let position = FollowCursor { listed: snapshot.clone(), partly_listed: None };
        let mut page =
            FeedPage { events, cursor: FeedCursor { feed: bounds.feed_id, position }, has_gap, listed, snapshot };
        if let Some(rest) = rest {
            page.cursor = page.cursor_after(rest);
        }
        Ok(Some(page))
    }

    /// Reads up to `limit` of the events that come before the cursor `end`, newest first, and older than `before` if that
    /// is given. If there may be older ones still, it also returns the place to go on from.
    pub async fn latest_events(
        &self,
        filter: &EventFilter<'_>,
        end: &FeedCursor,
        before: Option<&EventPlace>,
        limit: usize,
    ) -> Result<(Vec<FeedEvent>, Option<EventPlace>)> {
        let (listed, start) = (&end.position.listed, self.feed_bounds().await?.purged_number + 1);
        let end = before.map_or(listed.next, |place| place.write_number.saturating_add(1).min(listed.next));
        let condition = format!("NOT ({})", listed.is_pending());
        self.read_stretch(filter, Stretch { numbers: start..end, last: before, newest_first: true, condition }, limit)
            .await
    }
}
