//! Stores the ratings that people and agents give to calls.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    Result, Store,
    values::{from_unix_ms, storable},
};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Rating {
    Good,
    Bad,
}

/// One caller's latest word on one call.
#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct Feedback {
    pub given_by: String,
    pub given_at: DateTime<Utc>,
    pub rating: Rating,
    /// The skill that should have been used.
    pub expected_skill: Option<String>,
    pub note: Option<String>,
}

type FeedbackRow = (String, i64, String, Option<String>, Option<String>);

impl Store {
    /// Stores the feedback, in place of any that the same caller gave on this call before.
    pub async fn give_feedback(&self, invocation_id: &str, feedback: &Feedback) -> Result<()> {
        let sql = "INSERT INTO feedback (invocation_id, given_by, given_at_ms, rating, expected_skill, note)
                   VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (invocation_id, given_by)
                   DO UPDATE SET given_at_ms = $3, rating = $4, expected_skill = $5, note = $6";
        with_pool!(self, write, |pool| {
            let query = sqlx::query(sql)
                .bind(invocation_id)
                .bind(&feedback.given_by)
                .bind(feedback.given_at.timestamp_millis());
            let query = query.bind(feedback.rating.to_string()).bind(&feedback.expected_skill);
            query.bind(feedback.note.as_deref().map(storable)).execute(pool).await.map(drop)
        })
    }

    /// The feedback on one call, newest first.
    pub async fn feedback(&self, invocation_id: &str) -> Result<Vec<Feedback>> {
        let sql = "SELECT given_by, given_at_ms, rating, expected_skill, note FROM feedback
                   WHERE invocation_id = $1 ORDER BY given_at_ms DESC LIMIT 100";
        let rows: Vec<FeedbackRow> =
            with_pool!(self, lookup, |pool| sqlx::query_as(sql).bind(invocation_id).fetch_all(pool).await)?;
        let feedback = |(given_by, at_ms, rating, expected_skill, note): FeedbackRow| Feedback {
            given_by,
            given_at: from_unix_ms(at_ms),
            rating: if rating == Rating::Good.to_string() { Rating::Good } else { Rating::Bad },
            expected_skill,
            note,
        };
        Ok(rows.into_iter().map(feedback).collect())
    }
}
