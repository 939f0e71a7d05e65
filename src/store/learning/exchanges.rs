//! Reads an exchange: one routed request, and the calls that its caller made before it routed another.

use chrono::{DateTime, Utc};
use sqlx::{AssertSqlSafe, QueryBuilder};

use crate::store::{Result, Store, clock::time_of_id, dialect::Dialect, questions::is_askers_call, record::IS_DRY_RUN};

/// An agent may route one request again after each call. This many of those repeats are looked through.
const MAX_QUESTIONS: usize = 50;
const MAX_CALLS: usize = 200;

const OWN_QUESTIONS: &str = "SELECT id, query, on_behalf_of, was_learned, objection_id FROM questions
                             WHERE conversation_id = $1 AND caller = $2 AND project = $3";

/// SQL for the calls that a caller made itself in a conversation, without dry runs and the gateway's own tools.
fn own_calls() -> String {
    format!("{} AND NOT {IS_DRY_RUN}", is_askers_call("$1", "$2", "$3"))
}

pub struct Exchange {
    pub project: String,
    pub caller: String,
    /// The first time that the request was routed.
    pub question: ExchangeQuestion,
    /// When the request before it was last routed, if no call followed that one.
    pub unanswered_at: Option<DateTime<Utc>>,
    /// Oldest first, without dry runs.
    pub calls: Vec<ExchangeCall>,
}

#[derive(Clone, sqlx::FromRow)]
pub struct ExchangeQuestion {
    pub id: String,
    pub query: String,
    pub on_behalf_of: Option<String>,
    pub was_learned: bool,
    /// The objection that its last review found.
    pub objection_id: Option<String>,
}

#[derive(Clone, sqlx::FromRow)]
pub struct ExchangeCall {
    pub id: String,
    pub skill: String,
    pub on_behalf_of: Option<String>,
    /// Whether it succeeded, and has not been erased since.
    pub succeeded: bool,
    /// The id of the newest feedback that says that the call was wrong, of those that their givers have not replaced.
    pub objection_id: Option<String>,
}

impl ExchangeQuestion {
    pub fn asked_at(&self) -> DateTime<Utc> {
        time_of_id(&self.id)
    }
}

impl ExchangeCall {
    pub fn started_at(&self) -> DateTime<Utc> {
        time_of_id(&self.id)
    }
}

impl Store {
    /// Those of the calls whose conversation has a routed question, oldest first.
    pub async fn calls_after_questions(&self, ids: &[String]) -> Result<Vec<String>> {
        self.flush_questions().await;
        with_pool!(self, read, |pool| {
            let mut query = QueryBuilder::new("SELECT c.id FROM ");
            pool.push_list_table(&mut query, "wanted", ids);
            query.push(
                " batch CROSS JOIN invocations c WHERE c.id = batch.wanted
                  AND EXISTS (SELECT 1 FROM questions q WHERE q.conversation_id = c.conversation_id AND q.id < c.id)
                  ORDER BY c.id",
            );
            query.build_query_scalar().fetch_all(pool).await
        })
    }

    /// The first call after each of the latest questions.
    pub async fn calls_after_latest_questions(&self, questions: usize) -> Result<Vec<String>> {
        let sql = "SELECT (SELECT c.id FROM invocations c WHERE c.conversation_id = q.conversation_id AND c.id > q.id
                           AND c.caller || '' = q.caller ORDER BY c.id LIMIT 1)
                   FROM (SELECT * FROM questions ORDER BY id DESC LIMIT $1) q";
        let calls: Vec<Option<String>> =
            with_pool!(self, read, |pool| sqlx::query_scalar(sql).bind(questions as i64).fetch_all(pool).await)?;
        Ok(calls.into_iter().flatten().collect())
    }

    /// The latest requests of an exchange's caller for which feedback, given after the exchange began, rejects `skill`.
    pub async fn requests_rejected_since(&self, exchange: &Exchange, skill: &str) -> Result<Vec<String>> {
        let sql = "SELECT query FROM questions WHERE objected_skill = $1 AND caller = $2 AND objection_id > $3
                   AND project = $4 AND id <> $3 ORDER BY objection_id DESC LIMIT 1000";
        with_pool!(self, read, |pool| {
            let query = sqlx::query_scalar(sql).bind(skill).bind(&exchange.caller).bind(&exchange.question.id);
            query.bind(&exchange.project).fetch_all(pool).await
        })
    }

    /// The exchange that a call is part of. There is none if no question came before the call.
    pub async fn exchange_of(&self, call_id: &str) -> Result<Option<Exchange>> {
        let own_calls = own_calls();
        with_pool!(self, read, |pool| {
            let sql = "SELECT conversation_id, caller, project FROM invocations WHERE id = $1";
            let call = sqlx::query_as(sql).bind(call_id).fetch_optional(pool).await?;
            let Some((Some(conversation), caller, project)): Option<(Option<String>, String, String)> = call else {
                return Ok(None);
            };
            macro_rules! in_conversation {
                ($kind:ident, $sql:expr) => {
                    sqlx::$kind(AssertSqlSafe($sql)).bind(&conversation).bind(&caller).bind(&project)
                };
            }

            let sql = format!("{OWN_QUESTIONS} AND id < $4 ORDER BY id DESC LIMIT {MAX_QUESTIONS}");
            let earlier: Vec<ExchangeQuestion> = in_conversation!(query_as, sql).bind(call_id).fetch_all(pool).await?;
            let repeats = earlier.iter().take_while(|it| it.query == earlier[0].query).count();
            let Some(question) = earlier[..repeats].last().filter(|_| repeats < MAX_QUESTIONS) else { return Ok(None) };

            let sql = format!("{OWN_QUESTIONS} AND id > $4 AND query <> $5 ORDER BY id LIMIT 1");
            let next = in_conversation!(query_as, sql).bind(call_id).bind(&question.query);
            let next: Option<ExchangeQuestion> = next.fetch_optional(pool).await?;

            let mut unanswered_at = None;
            if let Some(previous) = earlier.get(repeats) {
                // Its repeats may have come after the call that answered it.
                let first = earlier[repeats..].iter().take_while(|it| it.query == previous.query).last();
                let sql = format!(
                    "SELECT EXISTS (SELECT 1 FROM invocations c WHERE {own_calls} AND c.id > $4 AND c.id < $5)"
                );
                let answered = in_conversation!(query_scalar, sql).bind(&first.unwrap_or(previous).id);
                let is_answered: bool = answered.bind(&question.id).fetch_one(pool).await?;
                unanswered_at = (!is_answered).then(|| previous.asked_at());
            }

            let sql = format!(
                "SELECT c.id, c.skill, c.on_behalf_of, c.status = 'success' AND NOT c.erased AS succeeded,
                        (SELECT max(f.id) FROM feedback f WHERE f.invocation_id = c.id
                           AND (f.rating = 'bad' OR f.expected_skill <> c.skill)
                           AND NOT EXISTS (SELECT 1 FROM feedback later WHERE later.invocation_id = c.id
                                           AND later.id > f.id AND later.given_by = f.given_by)) AS objection_id
                 FROM invocations c WHERE {own_calls} AND c.id > $4 AND c.id < $5
                 ORDER BY c.id LIMIT {MAX_CALLS}"
            );
            // Every id sorts before `z`.
            let calls = in_conversation!(query_as, sql).bind(&question.id).bind(next.map_or("z".into(), |it| it.id));
            let calls = calls.fetch_all(pool).await?;
            Ok(Some(Exchange { project, caller, question: question.clone(), unanswered_at, calls }))
        })
    }
}
