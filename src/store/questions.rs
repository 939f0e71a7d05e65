//! Stores questions, which are the requests that were routed, and links each to the call that followed it.
//!
//! Questions only serve statistics and tuning, so no request waits for one to be written, and under overload some are
//! dropped.

use chrono::{DateTime, Utc};
use serde::Serialize;
use sqlx::QueryBuilder;
use tokio::sync::{mpsc, oneshot};
use utoipa::ToSchema;

use super::{
    Result, Store,
    clock::{first_id_at, new_id, time_of_id},
    filter::RecordFilter,
    record::{IS_AGENTS_CHOICE, IS_DRY_RUN, Record},
    row,
    values::storable,
};
use crate::{config::Retention, principal::Principal};

const MAX_QUEUED: usize = 4096;
const MAX_BATCH: usize = 500;
const COLUMNS: &str = "q.id, q.caller, q.project, q.conversation_id, q.query, q.mode, q.candidates";

/// SQL for whether the call `c` can be the answer to a question with this conversation, caller and project, each of which
/// is SQL too. The `|| ''` keeps the planner to the index of conversations.
pub(super) fn is_askers_call(conversation: &str, caller: &str, project: &str) -> String {
    format!(
        "c.conversation_id = {conversation} AND c.caller || '' = {caller} AND c.project || '' = {project}
         AND {IS_AGENTS_CHOICE}"
    )
}

/// SQL for the id of the call that followed the question `q`. It is the first of the caller's own calls before its next
/// question in the conversation, and is not for another end user than the question names. A dry run, or a call that
/// lacked an approval or valid arguments, counts only if there is no other.
fn following_call() -> String {
    let is_askers_call = is_askers_call("q.conversation_id", "q.caller", "q.project");
    format!(
        "(SELECT c.id FROM invocations c
          WHERE {is_askers_call} AND coalesce(c.on_behalf_of = q.on_behalf_of, TRUE)
            AND c.id > q.id AND c.id < coalesce((SELECT min(n.id) FROM questions n
              WHERE n.conversation_id = q.conversation_id AND n.caller = q.caller AND n.project || '' = q.project
                AND n.id > q.id), 'z')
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
    pub fn new(principal: Principal, conversation_id: Option<&str>) -> Self {
        Self {
            caller: principal.caller.into(),
            project: principal.project.into(),
            on_behalf_of: principal.on_behalf_of.map(String::from),
            conversation_id: conversation_id.map(String::from),
        }
    }

    /// Whether a request by the same caller may be this asker's. Agents often leave the end user or the conversation
    /// out when they route, so only naming another one makes it someone else's.
    pub fn may_have_asked(&self, project: &str, on_behalf_of: &Option<String>, conversation: &Option<String>) -> bool {
        self.project == project
            && (on_behalf_of.is_none() || *on_behalf_of == self.on_behalf_of)
            && (conversation.is_none() || self.conversation_id.is_none() || *conversation == self.conversation_id)
    }
}

pub struct NewQuestion {
    id: String,
    asker: Asker,
    /// When the request arrived, which decides whether an erasure covers it.
    asked_at: DateTime<Utc>,
    query: String,
    mode: &'static str,
    candidates: Vec<String>,
}

pub enum QueuedQuestion {
    Question(NewQuestion),
    /// A marker that is answered once every question before it has been written.
    Flush(oneshot::Sender<()>),
}

/// The questions that wait to be written. There is no queue if `retention.questions` is zero.
pub struct QuestionQueue(Option<mpsc::Sender<QueuedQuestion>>);

pub fn queue(retention: &Retention) -> (QuestionQueue, mpsc::Receiver<QueuedQuestion>) {
    let (sender, receiver) = mpsc::channel(MAX_QUEUED);
    (QuestionQueue((!retention.questions.is_zero()).then_some(sender)), receiver)
}

/// Which questions to read.
#[derive(Clone, Copy, PartialEq)]
pub enum QuestionSelection {
    All,
    /// Those for which the router found no skill.
    Unknown,
    /// Those in a conversation, which a call may have followed.
    Linkable,
}

type QuestionRow = (String, String, String, Option<String>, String, String, String, Option<String>);

impl Store {
    /// Queues a question for writing. Its id is from the log's clock, so that it sorts among the calls.
    pub fn queue_question(
        &self,
        asker: Asker,
        asked_at: DateTime<Utc>,
        query: String,
        mode: &'static str,
        candidates: Vec<String>,
    ) {
        let question = NewQuestion { id: new_id().to_string(), asker, asked_at, query, mode, candidates };
        if let Some(queue) = &self.0.questions.0 {
            _ = queue.try_send(QueuedQuestion::Question(question));
        }
    }

    /// Waits until the questions that are queued have been written, unless the queue is full.
    pub(super) async fn flush_questions(&self) {
        let (done, flushed) = oneshot::channel();
        if self.0.questions.0.as_ref().is_some_and(|queue| queue.try_send(QueuedQuestion::Flush(done)).is_ok()) {
            _ = flushed.await;
        }
    }

    pub(super) async fn write_questions(self, mut queue: mpsc::Receiver<QueuedQuestion>) {
        let mut batch = Vec::new();
        while queue.recv_many(&mut batch, MAX_BATCH).await > 0 {
            let questions =
                batch.iter().filter_map(|it| if let QueuedQuestion::Question(it) = it { Some(it) } else { None });
            let questions: Vec<_> = questions.collect();
            if !questions.is_empty() {
                // The store logs a failure.
                _ = self.insert_questions(&questions).await;
            }
            batch.drain(..).for_each(|it| {
                if let QueuedQuestion::Flush(done) = it {
                    _ = done.send(())
                }
            });
        }
    }

    async fn insert_questions(&self, questions: &[&NewQuestion]) -> Result<()> {
        with_pool!(self, write, |pool| {
            let columns = COLUMNS.replace("q.", "");
            let mut query = QueryBuilder::new(format!("INSERT INTO questions ({columns}, on_behalf_of, asked_at_ms) "));
            query.push_values(questions, |mut row, it| {
                row.push_bind(&it.id).push_bind(&it.asker.caller).push_bind(&it.asker.project);
                row.push_bind(it.asker.conversation_id.as_deref().map(storable)).push_bind(storable(&it.query));
                row.push_bind(it.mode).push_bind(serde_json::json!(it.candidates).to_string());
                row.push_bind(it.asker.on_behalf_of.as_deref().map(storable)).push_bind(it.asked_at.timestamp_millis());
            });
            query.build().execute(pool).await.map(drop)
        })
    }

    /// Lists questions, newest first. Of the filter, only the caller, the project, the conversation, `since`, `until`
    /// and the cursor count.
    pub async fn questions(
        &self,
        filter: &RecordFilter,
        selection: QuestionSelection,
        limit: usize,
    ) -> Result<Vec<Question>> {
        self.flush_questions().await;
        let rows: Vec<QuestionRow> = with_pool!(self, read, |pool| {
            let mut query =
                QueryBuilder::new(format!("SELECT {COLUMNS}, {} FROM questions q WHERE ", following_call()));
            query.push(match selection {
                QuestionSelection::All => "TRUE",
                QuestionSelection::Unknown => "candidates = '[]'",
                QuestionSelection::Linkable => "conversation_id IS NOT NULL",
            });
            for (comparison, value) in [
                (" AND caller = ", &filter.caller),
                (" AND project = ", &filter.project),
                (" AND on_behalf_of = ", &filter.on_behalf_of),
                (" AND conversation_id = ", &filter.conversation_id),
                (" AND id > ", &filter.since.map(first_id_at)),
                (" AND id < ", &filter.until.map(first_id_at)),
                (" AND id < ", &filter.cursor),
            ] {
                value.iter().for_each(|value| _ = query.push(comparison).push_bind(storable(value)));
            }
            query.push(format!(" ORDER BY q.id DESC LIMIT {limit}")).build_query_as().fetch_all(pool).await
        })?;
        let question =
            |(id, caller, project, conversation_id, query, mode, candidates, invocation_id): QuestionRow| Question {
                asked_at: time_of_id(&id),
                candidates: row::parse_or_default(Some(candidates)),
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
        let filter = RecordFilter {
            caller: Some(record.caller.clone()),
            project: Some(record.project.clone()),
            conversation_id: record.conversation_id.clone(),
            cursor: Some(record.id.clone()),
            ..RecordFilter::default()
        };
        let last = self.questions(&filter, QuestionSelection::All, 1).await?.pop();
        Ok(last.filter(|question| question.invocation_id.as_ref() == Some(&record.id)))
    }
}
