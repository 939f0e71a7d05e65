//! A reader's position in the event feed.
//!
//! Clients hold cursors as JSON in base64, so the names of the fields here must not change.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::store::cursor::{FollowCursor, RENUMBERED_BY, decode, encode};

/// The feed's id gains one of these each time that `skillgate migrate` lowers its numbers.
pub const RENUMBERED_MARK: char = '+';

/// How far a reader has followed the feed.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FeedCursor {
    /// The id of the feed. The numbers of another one would mean nothing here.
    pub(super) feed: String,
    pub(super) position: FollowCursor,
}

/// The place of one event in the feed, from which older ones can be listed.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct EventPlace {
    pub(super) write_number: i64,
    pub(super) id: String,
}

impl FeedCursor {
    /// Whether the next page is ready at once, without waiting for new events.
    pub fn has_more(&self) -> bool {
        self.position.has_more()
    }

    /// The same position in the feed of that id, if the cursor dates from before that feed moved here.
    pub(super) fn after_moves_to(&self, feed: &str) -> Option<Self> {
        let marks = feed.strip_prefix(&self.feed).filter(|marks| !marks.is_empty())?;
        let lowered_by = RENUMBERED_BY.saturating_mul(marks.len() as i64);
        let position = self.position.clone().renumbered(|number| number.saturating_sub(lowered_by));
        marks.chars().all(|mark| mark == RENUMBERED_MARK).then(|| Self { feed: feed.into(), position })
    }
}

impl fmt::Display for FeedCursor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&encode(self))
    }
}

impl FromStr for FeedCursor {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        decode(text)
    }
}

impl fmt::Display for EventPlace {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&encode(self))
    }
}

impl FromStr for EventPlace {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        decode(text)
    }
}
