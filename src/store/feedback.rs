//! Stores the ratings that people and agents give to calls.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use sqlx::{AssertSqlSafe, QueryBuilder};
use utoipa::ToSchema;

use super::{
    Result, Store,
    dialect::Dialect,
    filter::RecordFilter,
    values::{from_unix_ms, storable},
};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Rating {
    Good,
    Bad,
}

/// What one caller once said of one call.
#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct Feedback {
    pub id: String,
    pub given_by: String,
    pub given_at: DateTime<Utc>,
    pub rating: Rating,
    /// The skill that should have been used.
    pub expected_skill: Option<String>,
    pub note: Option<String>,
}

/// Feedback, with the call that it is on.
#[derive(Serialize, ToSchema)]
pub struct ListedFeedback {
    #[serde(flatten)]
    pub feedback: Feedback,
    pub invocation_id: String,
    /// The skill that was called.
    pub skill: Option<String>,
    /// The call's status.
    pub status: String,
    /// Who made the call.
    pub caller: String,
    pub project: String,
    pub on_behalf_of: Option<String>,
}

/// Selects feedback. Every condition that is set must hold.
#[derive(Default)]
pub struct FeedbackFilter {
    /// Of these, the skill, the caller, the project and the end user are the call's. The times and the cursor are the
    /// feedback's own. The others do not count.
    pub common: RecordFilter,
    pub invocation_id: Option<String>,
    pub given_by: Option<String>,
    pub rating: Option<Rating>,
    pub expected_skill: Option<String>,
    /// Leaves out feedback after which the same caller has given more on the same call.
    pub only_latest: bool,
}

#[derive(sqlx::FromRow)]
struct FeedbackRow {
    id: String,
    given_by: String,
    given_at_ms: i64,
    rating: String,
    expected_skill: Option<String>,
    note: Option<String>,
    invocation_id: String,
    skill: Option<String>,
    status: String,
    caller: String,
    project: String,
    on_behalf_of: Option<String>,
}

impl From<FeedbackRow> for ListedFeedback {
    fn from(row: FeedbackRow) -> Self {
        let FeedbackRow { id, given_by, expected_skill, note, invocation_id, skill, status, caller, project, .. } = row;
        let rating = if row.rating == Rating::Good.to_string() { Rating::Good } else { Rating::Bad };
        let feedback = Feedback { id, given_by, given_at: from_unix_ms(row.given_at_ms), rating, expected_skill, note };
        Self { feedback, invocation_id, skill, status, caller, project, on_behalf_of: row.on_behalf_of }
    }
}

impl Store {
    /// Adds nothing if the same caller's last feedback on the call says the same, so that a double click or a retried
    /// request does not count twice.
    pub async fn add_feedback(&self, invocation_id: &str, feedback: &Feedback) -> Result<()> {
        const INSERT: &str = "INSERT INTO feedback (id, invocation_id, given_by, given_at_ms, rating, expected_skill, note)
            SELECT $1, $2, $3, $4, $5, $6, $7 WHERE NOT EXISTS (
              SELECT 1 FROM (SELECT * FROM feedback WHERE invocation_id = $2 AND given_by = $3 ORDER BY id DESC LIMIT 1) AS latest
              WHERE rating = $5 AND expected_skill IS NOT DISTINCT FROM $6 AND note IS NOT DISTINCT FROM $7)";
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            let lock = format!("SELECT 1 FROM invocations WHERE id = $1{}", pool.row_lock());
            sqlx::query(AssertSqlSafe(lock)).bind(invocation_id).execute(&mut *transaction).await?;
            let insert = sqlx::query(INSERT).bind(&feedback.id).bind(invocation_id).bind(&feedback.given_by);
            let insert = insert.bind(feedback.given_at.timestamp_millis()).bind(feedback.rating.to_string());
            let insert = insert.bind(&feedback.expected_skill).bind(feedback.note.as_deref().map(storable));
            insert.execute(&mut *transaction).await?;
            transaction.commit().await
        })
    }

    /// The latest feedback of each caller on one call, newest first.
    pub async fn latest_feedback(&self, invocation_id: &str, limit: usize) -> Result<Vec<Feedback>> {
        let invocation_id = Some(invocation_id.into());
        let filter = FeedbackFilter { invocation_id, only_latest: true, ..FeedbackFilter::default() };
        Ok(self.search_feedback(&filter, limit).await?.into_iter().map(|listed| listed.feedback).collect())
    }

    /// Up to `limit` pieces of feedback, newest first.
    pub async fn search_feedback(&self, filter: &FeedbackFilter, limit: usize) -> Result<Vec<ListedFeedback>> {
        let (common, rating) = (&filter.common, filter.rating.map(|rating| rating.to_string()));
        let [after, before] = common.id_range();
        let rows: Vec<FeedbackRow> = with_pool!(self, read, |pool| {
            let mut query = QueryBuilder::new(
                "SELECT f.id, given_by, given_at_ms, rating, expected_skill, note, invocation_id, skill, status, caller,
                   project, on_behalf_of FROM feedback f JOIN invocations i ON i.id = f.invocation_id WHERE TRUE",
            );
            // Few calls have feedback, so the search must not start from an index of the calls.
            let suppressor = pool.index_suppressor();
            let of_call = |column: &str| format!("{column}{suppressor} =");
            for (condition, value) in [
                ("f.id >".into(), &after),
                ("f.id <".into(), &before),
                ("invocation_id =".into(), &filter.invocation_id),
                ("given_by =".into(), &filter.given_by),
                ("rating =".into(), &rating),
                ("expected_skill =".into(), &filter.expected_skill),
                (of_call("skill"), &common.skill),
                (of_call("caller"), &common.caller),
                (of_call("project"), &common.project),
                (of_call("on_behalf_of"), &common.on_behalf_of),
            ] {
                value
                    .iter()
                    .for_each(|value| _ = query.push(format_args!(" AND {condition} ")).push_bind(storable(value)));
            }
            if filter.only_latest {
                query.push(
                    " AND NOT EXISTS (SELECT 1 FROM feedback later WHERE later.invocation_id = f.invocation_id
                        AND later.id > f.id AND later.given_by = f.given_by)",
                );
            }
            query.push(format_args!(" ORDER BY f.id DESC LIMIT {limit}"));
            query.build_query_as().fetch_all(pool).await
        })?;
        Ok(rows.into_iter().map(Into::into).collect())
    }
}
