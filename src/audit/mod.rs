//! Reads the audit log on behalf of one caller, showing only what that caller may see.
//!
//! The REST API and the console both go through [`AuditLog`], so the rules on visibility are written once.

mod cancel;
pub mod events;
pub mod export;
pub mod feedback;
mod follow;
pub mod format;
pub mod learned;
pub mod lessons;
pub mod policy_trial;
pub mod rerun;
pub mod resolve;
pub mod rules;
pub mod search;
pub mod stats;
pub mod summary;
pub mod totals;

use serde::Serialize;
use utoipa::ToSchema;

use crate::{
    approval::check_note,
    envelope::{Code, Failure},
    gateway::Gateway,
    store::{
        Record, RecordFilter,
        feedback::Feedback,
        questions::{Question, QuestionSelection},
    },
    text::clip,
    trust::{Caller, Role, Scope},
};

/// The most calls, and separately the most questions, in the timeline of one conversation.
const MAX_TIMELINE_ITEMS: usize = 1000;
/// The most feedback that comes with one record.
const MAX_FEEDBACK: usize = 100;

pub type AuditResult<T> = Result<T, Failure>;

/// The audit log as one caller may see it. The other files of this folder add methods to it.
#[derive(Clone, Copy)]
pub struct AuditLog<'a> {
    gateway: &'a Gateway,
    caller: &'a Caller,
}

#[derive(Default, Serialize, ToSchema)]
pub struct Records {
    /// A page can be short, so go on until `next_cursor` is null.
    pub items: Vec<Record>,
    pub next_cursor: Option<String>,
}

/// A record, with what is known of its call from elsewhere.
#[derive(Serialize, ToSchema)]
#[schema(as = Invocation)]
pub struct RecordDetails {
    #[serde(flatten)]
    pub record: Record,
    /// The routed request that it followed.
    question: Option<Question>,
    /// The latest of each caller, newest first, and at most 100. `/feedback` lists all of it.
    feedback: Vec<Feedback>,
}

#[derive(Serialize, ToSchema)]
pub struct Timeline {
    /// Oldest first.
    events: Vec<Event>,
    /// Only the latest 1,000 calls and questions are here.
    truncated: bool,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Event {
    Question(Question),
    Call(Box<Record>),
}

impl<'a> AuditLog<'a> {
    /// Fails unless the caller is an agent or an auditor.
    pub fn for_caller(gateway: &'a Gateway, caller: &'a Caller) -> AuditResult<Self> {
        caller.require_any(&[Role::Agent, Role::Auditor])?;
        Ok(Self { gateway, caller })
    }

    /// Narrows a filter to the caller's own records or project, as its roles require, and turns a tool name in it into
    /// the skill's name. Returns `None` if the filter asks for another caller or project than the one allowed.
    fn restrict_to_caller(self, filter: &RecordFilter) -> Option<RecordFilter> {
        let mut filter = filter.clone();
        if let Some(name) =
            filter.skill.as_ref().and_then(|name| Some(self.gateway.loader.catalog().find(name)?.name.clone()))
        {
            filter.skill = Some(name);
        }
        let (asked, own) = match self.caller.scope(Role::Auditor) {
            Scope::All => return Some(filter),
            Scope::Project(project) => (&mut filter.project, project),
            Scope::Own(name) => {
                // Several end users may have been, or be, the same caller.
                filter.on_behalf_of = self.caller.acting_for(filter.on_behalf_of.as_deref()).ok()?.map(String::from);
                (&mut filter.caller, name)
            }
        };
        (asked.get_or_insert_with(|| own.into()) == own).then_some(filter)
    }

    fn may_see_skill(self, skill: &str) -> bool {
        self.caller.allows(skill) || self.gateway.builtins.has(skill)
    }

    /// An allow list that hides a skill also hides its records. The exception is a record of this caller being refused
    /// the skill, which holds none of the skill's data.
    fn may_see_call(self, skill: Option<&str>, caller: &str, status: &str) -> bool {
        let is_own_refusal = *caller == *self.caller.name && status == Code::Forbidden.as_str();
        skill.is_none_or(|skill| self.may_see_skill(skill) || is_own_refusal)
    }

    fn may_read(self, record: &Record) -> bool {
        self.caller.may_read(Role::Auditor, record.principal())
            && self.may_see_call(record.skill.as_deref(), &record.caller, &record.status)
    }

    /// Returns one page of records. The allow list is applied after the page is read, so the page can be short.
    pub async fn search(self, filter: &RecordFilter, limit: usize) -> AuditResult<Records> {
        let Some(filter) = self.restrict_to_caller(filter) else { return Ok(Records::default()) };
        let (mut items, has_more) = self.gateway.store.search(&filter, limit).await?;
        let next_cursor = items.last().filter(|_| has_more).map(|last| last.id.clone());
        items.retain(|record| self.may_read(record));
        self.gateway.store.add_requested_approvals(&mut items).await?;
        Ok(Records { items, next_cursor })
    }

    /// A record that the caller may not read gives the same error as one that does not exist.
    pub async fn find(self, id: &str) -> AuditResult<Record> {
        let record = self.gateway.store.find(id).await?.filter(|record| self.may_read(record));
        record.ok_or_else(|| Failure::new(Code::NotFound, format!("This caller has no invocation `{}`.", clip(id, 64))))
    }

    /// Adds the routed question that led to a call, the feedback on the call, and the approval that it asked for.
    pub async fn with_details(self, mut record: Record) -> AuditResult<RecordDetails> {
        let store = &self.gateway.store;
        store.add_requested_approvals(std::slice::from_mut(&mut record)).await?;
        let (question, mut feedback) =
            tokio::try_join!(store.question_before(&record), store.latest_feedback(&record.id, MAX_FEEDBACK))?;
        feedback.iter_mut().for_each(|it| self.hide_expected_skill(it));
        Ok(RecordDetails { record, question: question.map(|question| self.without_hidden_skills(question)), feedback })
    }

    /// Merges a conversation's routed questions and calls. Their ids sort by time, which gives the order.
    pub async fn timeline(self, conversation_id: &str) -> AuditResult<Timeline> {
        let filter = RecordFilter { conversation_id: Some(conversation_id.into()), ..RecordFilter::default() };
        let (calls, questions) = (
            self.search(&filter, MAX_TIMELINE_ITEMS).await?,
            self.questions(&filter, QuestionSelection::All, MAX_TIMELINE_ITEMS).await?,
        );
        let truncated = calls.next_cursor.is_some() || questions.len() == MAX_TIMELINE_ITEMS;
        let calls = calls.items.into_iter().map(|record| Event::Call(record.into()));
        let mut events: Vec<_> = calls.chain(questions.into_iter().map(Event::Question)).collect();
        events.sort_by_cached_key(|event| match event {
            Event::Question(question) => question.id.clone(),
            Event::Call(record) => record.id.clone(),
        });
        Ok(Timeline { events, truncated })
    }

    async fn questions(
        self,
        filter: &RecordFilter,
        which: QuestionSelection,
        limit: usize,
    ) -> AuditResult<Vec<Question>> {
        let Some(filter) = self.restrict_to_caller(filter) else { return Ok(Vec::new()) };
        let questions = self.gateway.store.questions(&filter, which, limit).await?;
        // A question whose candidates are all hidden is left out. It is about those skills, and with its candidates
        // removed it would look like a question that no skill fits.
        let is_shown =
            |it: &Question| it.candidates.is_empty() || it.candidates.iter().any(|skill| self.may_see_skill(skill));
        Ok(questions.into_iter().filter(is_shown).map(|question| self.without_hidden_skills(question)).collect())
    }

    fn hide_expected_skill(self, feedback: &mut Feedback) {
        feedback.expected_skill.take_if(|skill| !self.may_see_skill(skill));
    }

    fn without_hidden_skills(self, mut question: Question) -> Question {
        question.candidates.retain(|skill| self.may_see_skill(skill));
        question
    }
}
