//! A reader's position in the event feed.
//!
//! Clients hold cursors as JSON in base64, so the names of the fields here must not change.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::store::cursor::{FollowCursor, decode, encode};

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
