//! Routed requests, and the calls that followed them.
//!
//! Nothing waits for one to be written, and under overload some are dropped: they inform, and prove nothing.

use chrono::{DateTime, Utc};
use serde::Serialize;
use sqlx::QueryBuilder;
use tokio::sync::{mpsc, oneshot};
use utoipa::ToSchema;
use uuid::Uuid;

use super::{
    Filter, Record, Result, Store,
    clock::new_id,
    record::{IS_DRY_RUN, first_id_at, time_of},
    row, storable,
};
use crate::config::Retention;

const QUEUED: usize = 4096;
const BATCH: usize = 500;
const COLUMNS: &str = "q.id, q.caller, q.project, q.conversation_id, q.query, q.mode, q.candidates";
/// Of the caller's own calls before its next question in the conversation, the first that was more than an attempt.
fn following_call() -> String {
    format!(
        "(SELECT c.id FROM invocations c
          WHERE c.conversation_id = q.conversation_id AND c.id > q.id AND c.id < coalesce((SELECT min(n.id) FROM questions n
              WHERE n.conversation_id = q.conversation_id AND n.caller = q.caller AND n.id > q.id), 'z')
            AND c.caller || '' = q.caller AND coalesce(c.parent_id, '') = '' AND c.skill NOT LIKE 'skillgate%'
          ORDER BY status IN ('confirmation_required', 'invalid_arguments') OR {IS_DRY_RUN}, c.id LIMIT 1)"
    )
}

/// A request that was routed.
#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct Question {
    pub id: String,
    pub asked_at: DateTime<Utc>,
    pub caller: String,
    pub project: String,
    pub conversation_id: Option<String>,
    pub query: String,
    pub mode: String,
    /// Best first. Empty when the decision was `unknown`.
    pub candidates: Vec<String>,
    /// The call that followed it.
    pub invocation_id: Option<String>,
}

/// Where a question comes from.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Asker {
    pub caller: String,
    pub project: String,
    pub on_behalf_of: Option<String>,
    pub conversation_id: Option<String>,
}

impl Asker {
    /// For a request of the same caller. Agents often leave the end user or the conversation out when they route, so only
    /// naming another one makes it someone else's.
    pub fn may_have_asked(&self, project: &str, on_behalf_of: &Option<String>, conversation: &Option<String>) -> bool {
        self.project == project
            && (on_behalf_of.is_none() || *on_behalf_of == self.on_behalf_of)
            && (conversation.is_none() || self.conversation_id.is_none() || *conversation == self.conversation_id)
    }
}

pub struct NewQuestion {
    id: String,
    asker: Asker,
    query: String,
    mode: &'static str,
    candidates: Vec<String>,
}

pub enum Queued {
    Question(NewQuestion),
    /// Answered once all before it is written.
    Flush(oneshot::Sender<()>),
}

pub struct Backlog(Option<mpsc::Sender<Queued>>);

pub fn queue(retention: &Retention) -> (Backlog, mpsc::Receiver<Queued>) {
    let (sender, receiver) = mpsc::channel(QUEUED);
    (Backlog((!retention.questions.is_zero()).then_some(sender)), receiver)
}

/// Which questions to read.
#[derive(Clone, Copy, PartialEq)]
pub enum Which {
    All,
    Unknown,
    /// Those in a conversation, which a call may have followed.
    Linkable,
}

type Row = (String, String, String, Option<String>, String, String, String, Option<String>);

impl Store {
    /// Its id is from the log's clock, so that it sorts among the calls.
    pub fn keep_question(&self, asker: Asker, query: String, mode: &'static str, candidates: Vec<String>) {
        let question = NewQuestion { id: new_id().to_string(), asker, query, mode, candidates };
        self.0.questions.0.iter().zip([question]).for_each(|(queue, it)| _ = queue.try_send(Queued::Question(it)));
    }

    pub(super) async fn flush_questions(&self) {
        let (done, flushed) = oneshot::channel();
        if self.0.questions.0.as_ref().is_some_and(|queue| queue.try_send(Queued::Flush(done)).is_ok()) {
            _ = flushed.await;
        }
    }

    pub(super) async fn write_questions(self, mut queue: mpsc::Receiver<Queued>) {
        let mut batch = Vec::new();
        while queue.recv_many(&mut batch, BATCH).await > 0 {
            let questions = batch.iter().filter_map(|it| if let Queued::Question(it) = it { Some(it) } else { None });
            let questions: Vec<_> = questions.collect();
            if !questions.is_empty() {
                // The store logs a failure.
                _ = self.insert_questions(&questions).await;
            }
            batch.drain(..).for_each(|it| {
                if let Queued::Flush(done) = it {
                    _ = done.send(())
                }
            });
        }
    }

    async fn insert_questions(&self, questions: &[&NewQuestion]) -> Result<()> {
        with_pool!(self, write, |pool| {
            let columns = COLUMNS.replace("q.", "");
            let mut query = QueryBuilder::new(format!("INSERT INTO questions ({columns}, on_behalf_of) "));
            query.push_values(questions, |mut row, it| {
                row.push_bind(&it.id).push_bind(&it.asker.caller).push_bind(&it.asker.project);
                row.push_bind(it.asker.conversation_id.as_deref().map(storable)).push_bind(storable(&it.query));
                row.push_bind(it.mode).push_bind(serde_json::json!(it.candidates).to_string());
                row.push_bind(it.asker.on_behalf_of.as_deref().map(storable));
            });
            query.build().execute(pool).await.map(drop)
        })
    }

    /// Newest first. Of the filter, only the caller, the project, the conversation and the times count.
    pub async fn questions(&self, filter: &Filter, which: Which, limit: usize) -> Result<Vec<Question>> {
        self.flush_questions().await;
        let rows: Vec<Row> = with_pool!(self, read, |pool| {
            let mut query =
                QueryBuilder::new(format!("SELECT {COLUMNS}, {} FROM questions q WHERE ", following_call()));
            query.push(match which {
                Which::All => "TRUE",
                Which::Unknown => "candidates = '[]'",
                Which::Linkable => "conversation_id IS NOT NULL",
            });
            for (comparison, value) in [
                (" AND caller = ", &filter.caller),
                (" AND project = ", &filter.project),
                (" AND conversation_id = ", &filter.conversation_id),
                (" AND id > ", &filter.since.map(first_id_at)),
                (" AND id < ", &filter.until.map(first_id_at)),
                (" AND id < ", &filter.cursor),
            ] {
                value.iter().for_each(|value| _ = query.push(comparison).push_bind(storable(value)));
            }
            query.push(format!(" ORDER BY q.id DESC LIMIT {limit}")).build_query_as().fetch_all(pool).await
        })?;
        let question = |(id, caller, project, conversation_id, query, mode, candidates, invocation_id): Row| Question {
            asked_at: time_of(Uuid::try_parse(&id).unwrap_or_default()),
            candidates: row::parse(Some(candidates)).unwrap_or_default(),
            id,
            caller,
            project,
            conversation_id,
            query,
            mode,
            invocation_id,
        };
        Ok(rows.into_iter().map(question).collect())
    }

    /// The question that this call followed.
    pub async fn question_before(&self, record: &Record) -> Result<Option<Question>> {
        if record.conversation_id.is_none() || record.parent_id.is_some() {
            return Ok(None);
        }
        let (caller, conversation_id) = (Some(record.caller.clone()), record.conversation_id.clone());
        let filter = Filter { caller, conversation_id, cursor: Some(record.id.clone()), ..Filter::default() };
        let last = self.questions(&filter, Which::All, 1).await?.pop();
        Ok(last.filter(|question| question.invocation_id.as_ref() == Some(&record.id)))
    }
}
