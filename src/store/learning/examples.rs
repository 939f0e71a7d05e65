//! Stores the examples that the router has learned. An example has no text of its own: that is its question's.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use sqlx::QueryBuilder;
use utoipa::{IntoParams, ToSchema};

use crate::store::{
    Result, Store,
    clock::{new_id, time_of_id},
    dialect::Dialect,
    events::{NewEvent, append_event},
    values::storable,
};

const WITH_QUESTIONS: &str = "learned_examples e JOIN questions q ON q.id = e.question_id";

/// A request that a call has confirmed for a skill.
#[derive(Debug, Clone, Serialize, ToSchema, sqlx::FromRow)]
pub struct LearnedExample {
    pub id: String,
    #[sqlx(skip)]
    pub learned_at: DateTime<Utc>,
    pub project: String,
    pub skill: String,
    pub query: String,
    pub caller: String,
    pub on_behalf_of: Option<String>,
    /// The call that confirmed it.
    pub invocation_id: String,
    #[serde(skip)]
    pub question_id: String,
}

/// What the ranking needs of an example.
#[derive(Clone, sqlx::FromRow)]
pub struct StoredExample {
    pub id: String,
    pub skill: String,
    pub query: String,
    pub caller: String,
    pub on_behalf_of: Option<String>,
    /// The bytes of [`Vector::to_bytes`](crate::embed::Vector::to_bytes), if they are from the model that was asked for.
    pub embedding: Option<Vec<u8>>,
}

/// Selects examples. Every condition that is set must hold.
#[derive(Default, Clone, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ExampleFilter {
    /// Only the example with this id.
    pub id: Option<String>,
    /// Only the examples for this skill.
    pub skill: Option<String>,
    /// Only the examples of this project.
    pub project: Option<String>,
    /// Only the examples that this caller's calls confirmed.
    pub caller: Option<String>,
    /// Only the examples from this end user.
    pub on_behalf_of: Option<String>,
    /// The `next_cursor` of the page before.
    pub cursor: Option<String>,
    /// 50 by default, and at most 1,000.
    pub limit: Option<u32>,
}

/// A value that changes whenever one of a project's examples is added or deleted.
#[derive(Clone, PartialEq, sqlx::FromRow)]
pub struct ExampleStamp {
    pub project: String,
    checksum: i64,
}

pub enum ExampleChange {
    /// Does nothing if the question has been learned, masked or deleted since it was read.
    Add(LearnedExample),
    /// Removes the example of this question to make room, for good.
    Evict { question_id: String },
    /// Removes the example of this question, which may be learned again if it is confirmed again.
    TakeBack { question_id: String },
    /// Notes the id of the feedback that rejects a skill for this question and that skill, or that there is none now.
    SetObjection { question_id: String, objection: Option<(String, String)> },
}

impl LearnedExample {
    pub fn new_id() -> String {
        new_id().to_string()
    }
}

impl Store {
    /// Up to `limit` examples, newest first.
    pub async fn learned_examples(&self, filter: &ExampleFilter, limit: usize) -> Result<Vec<LearnedExample>> {
        let mut examples: Vec<LearnedExample> = with_pool!(self, read, |pool| {
            let mut query = QueryBuilder::new(format!(
                "SELECT e.id, e.project, skill, query, e.caller, e.on_behalf_of, invocation_id, question_id
                 FROM {WITH_QUESTIONS} WHERE TRUE"
            ));
            for (comparison, value) in [
                (" AND e.id = ", &filter.id),
                (" AND skill = ", &filter.skill),
                (" AND e.project = ", &filter.project),
                (" AND e.caller = ", &filter.caller),
                (" AND e.on_behalf_of = ", &filter.on_behalf_of),
                (" AND e.id < ", &filter.cursor),
            ] {
                value.iter().for_each(|value| _ = query.push(comparison).push_bind(storable(value)));
            }
            query.push(format!(" ORDER BY e.id DESC LIMIT {limit}")).build_query_as().fetch_all(pool).await
        })?;
        examples.iter_mut().for_each(|it| it.learned_at = time_of_id(&it.id));
        Ok(examples)
    }

    /// Makes the changes in order, in one transaction.
    pub async fn change_examples(&self, changes: &[ExampleChange]) -> Result<()> {
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            for change in changes {
                match change {
                    ExampleChange::Add(it) => {
                        let sql =
                            "UPDATE questions SET was_learned = TRUE WHERE id = $1 AND query = $2 AND NOT was_learned";
                        let marked = sqlx::query(sql).bind(&it.question_id).bind(&it.query);
                        if marked.execute(&mut *transaction).await?.rows_affected() == 0 {
                            continue;
                        }
                        let insert = sqlx::query(
                            "INSERT INTO learned_examples (id, question_id, invocation_id, project, skill, caller, on_behalf_of, checksum)
                             VALUES ($1, $2, $3, $4, $5, $6, $7, $8)",
                        );
                        let insert = insert.bind(&it.id).bind(&it.question_id).bind(&it.invocation_id);
                        let insert = insert.bind(&it.project).bind(&it.skill).bind(&it.caller).bind(&it.on_behalf_of);
                        insert.bind(fastrand::i32(1..)).execute(&mut *transaction).await?;
                    }
                    ExampleChange::SetObjection { question_id, objection } => {
                        let (id, skill) = objection.clone().unzip();
                        let update =
                            sqlx::query("UPDATE questions SET objection_id = $2, objected_skill = $3 WHERE id = $1");
                        update.bind(question_id).bind(id).bind(skill).execute(&mut *transaction).await?;
                    }
                    ExampleChange::Evict { question_id } | ExampleChange::TakeBack { question_id } => {
                        let delete = sqlx::query("DELETE FROM learned_examples WHERE question_id = $1");
                        let was_there = delete.bind(question_id).execute(&mut *transaction).await?.rows_affected() > 0;
                        if was_there && matches!(change, ExampleChange::TakeBack { .. }) {
                            let unmark = sqlx::query("UPDATE questions SET was_learned = FALSE WHERE id = $1");
                            unmark.bind(question_id).execute(&mut *transaction).await?;
                        }
                    }
                }
            }
            transaction.commit().await
        })
    }

    /// Deletes examples of one project for good, with an event that says how many. Returns that number.
    pub async fn delete_examples(&self, ids: &[String], mut event: NewEvent<'_>) -> Result<u64> {
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            let mut query = QueryBuilder::new("DELETE FROM learned_examples WHERE id IN (SELECT wanted FROM ");
            pool.push_list_table(&mut query, "wanted", ids);
            let count = query.push(" batch)").build().execute(&mut *transaction).await?.rows_affected();
            if count > 0 {
                event.details["count"] = count.into();
                append_event!(transaction, &event);
            }
            transaction.commit().await.map(|()| count)
        })
    }

    /// The stamp of each project that has examples.
    pub async fn example_stamps(&self) -> Result<Vec<ExampleStamp>> {
        let sql = "SELECT project, sum(checksum) AS checksum FROM learned_examples GROUP BY project";
        with_pool!(self, read, |pool| sqlx::query_as(sql).fetch_all(pool).await)
    }

    /// The ids of up to `limit` of a project's examples. If it has more, the skills with the most lose their oldest.
    pub async fn example_ids(&self, project: &str, limit: usize) -> Result<Vec<String>> {
        let sql = "SELECT id FROM learned_examples WHERE project = $1
                   ORDER BY row_number() OVER (PARTITION BY skill ORDER BY id DESC), id DESC LIMIT $2";
        with_pool!(self, read, |pool| sqlx::query_scalar(sql).bind(project).bind(limit as i64).fetch_all(pool).await)
    }

    /// Those of the examples that still exist, with their embeddings if `model` made them.
    pub async fn stored_examples(&self, ids: &[String], model: Option<&str>) -> Result<Vec<StoredExample>> {
        with_pool!(self, read, |pool| {
            let mut query =
                QueryBuilder::new("SELECT e.id, skill, query, e.caller, e.on_behalf_of, CASE WHEN model = ");
            query.push_bind(model).push(format_args!(" THEN embedding END AS embedding FROM {WITH_QUESTIONS}"));
            pool.push_list_table(query.push(" WHERE e.id IN (SELECT wanted FROM "), "wanted", ids);
            query.push(" batch)").build_query_as().fetch_all(pool).await
        })
    }

    /// Stores the examples' embeddings, so that no other replica and no later start has to compute them.
    pub async fn save_embeddings(&self, model: &str, examples: &[StoredExample]) -> Result<()> {
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            for example in examples {
                let update = sqlx::query("UPDATE learned_examples SET model = $2, embedding = $3 WHERE id = $1");
                update.bind(&example.id).bind(model).bind(&example.embedding).execute(&mut *transaction).await?;
            }
            transaction.commit().await
        })
    }
}
