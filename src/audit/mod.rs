//! Answers from the audit log, within what a caller may see. The REST API and the console both ask here.

pub mod export;
pub mod feedback;
pub mod replay;
pub mod resolve;
pub mod search;
pub mod stats;

use serde::Serialize;
use utoipa::ToSchema;

use crate::{
    approval::check_note,
    envelope::{Code, Failure},
    gateway::Gateway,
    store::{
        Filter, Record,
        feedback::Feedback,
        questions::{Question, Which},
    },
    text::clip,
    trust::{Caller, Role, Scope},
};

/// Of each kind, in one conversation.
const MAX_EVENTS: usize = 1000;

type Reply<T> = Result<T, Failure>;

/// The log as one caller sees it.
#[derive(Clone, Copy)]
pub struct Log<'a> {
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
pub struct Invocation {
    #[serde(flatten)]
    pub record: Record,
    /// The routed request that it followed.
    question: Option<Question>,
    /// Newest first.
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

impl<'a> Log<'a> {
    pub fn of(gateway: &'a Gateway, caller: &'a Caller) -> Reply<Self> {
        caller.require_any(&[Role::Agent, Role::Auditor])?;
        Ok(Self { gateway, caller })
    }

    /// `None` if the filter asks for what the caller may not see.
    fn confine(self, filter: &Filter) -> Option<Filter> {
        let mut filter = filter.clone();
        if let Some(entry) =
            filter.skill.as_ref().and_then(|name| Some(self.gateway.loader.catalog().find(name)?.name.clone()))
        {
            filter.skill = Some(entry);
        }
        let (asked, own) = match self.caller.scope(Role::Auditor) {
            Scope::All => return Some(filter),
            Scope::Project(project) => (&mut filter.project, project),
            Scope::Own(name) => (&mut filter.caller, name),
        };
        (asked.get_or_insert_with(|| own.into()) == own).then_some(filter)
    }

    fn may_see(self, skill: &str) -> bool {
        self.caller.allows(skill) || self.gateway.builtins.has(skill)
    }

    /// An allow list hides a skill's records too, except the caller's own refusals, which hold nothing of the skill's.
    fn may_read(self, record: &Record) -> bool {
        let is_own_refusal = *record.caller == *self.caller.name && record.status == Code::Forbidden.as_str();
        self.caller.may_read(Role::Auditor, &record.caller, &record.project)
            && record.skill.as_ref().is_none_or(|skill| self.may_see(skill) || is_own_refusal)
    }

    pub async fn search(self, filter: &Filter, limit: usize) -> Reply<Records> {
        let Some(filter) = self.confine(filter) else { return Ok(Records::default()) };
        let (mut items, has_more) = self.gateway.store.search(&filter, limit).await?;
        let next_cursor = items.last().filter(|_| has_more).map(|last| last.id.clone());
        items.retain(|record| self.may_read(record));
        Ok(Records { items, next_cursor })
    }

    /// A record that the caller may not read is as absent as one that never was.
    pub async fn find(self, id: &str) -> Reply<Record> {
        let record = self.gateway.store.find(id).await?.filter(|record| self.may_read(record));
        record.ok_or_else(|| Failure::new(Code::NotFound, format!("This caller has no invocation `{}`.", clip(id, 64))))
    }

    pub async fn complete(self, record: Record) -> Reply<Invocation> {
        let store = &self.gateway.store;
        let (question, mut feedback) = tokio::try_join!(store.question_before(&record), store.feedback(&record.id))?;
        feedback.iter_mut().for_each(|it| _ = it.expected_skill.take_if(|skill| !self.may_see(skill)));
        Ok(Invocation { record, question: question.map(|question| self.without_hidden(question)), feedback })
    }

    pub async fn timeline(self, conversation_id: &str) -> Reply<Timeline> {
        let filter = Filter { conversation_id: Some(conversation_id.into()), ..Filter::default() };
        let (calls, questions) =
            (self.search(&filter, MAX_EVENTS).await?, self.questions(&filter, Which::All, MAX_EVENTS).await?);
        let truncated = calls.next_cursor.is_some() || questions.len() == MAX_EVENTS;
        let calls = calls.items.into_iter().map(|record| Event::Call(record.into()));
        let mut events: Vec<_> = calls.chain(questions.into_iter().map(Event::Question)).collect();
        events.sort_by_cached_key(|event| match event {
            Event::Question(question) => question.id.clone(),
            Event::Call(record) => record.id.clone(),
        });
        Ok(Timeline { events, truncated })
    }

    async fn questions(self, filter: &Filter, which: Which, limit: usize) -> Reply<Vec<Question>> {
        let Some(filter) = self.confine(filter) else { return Ok(Vec::new()) };
        let questions = self.gateway.store.questions(&filter, which, limit).await?;
        // One that was offered only hidden skills is about those, and would pass for an unknown one.
        let is_shown =
            |it: &Question| it.candidates.is_empty() || it.candidates.iter().any(|skill| self.may_see(skill));
        Ok(questions.into_iter().filter(is_shown).map(|question| self.without_hidden(question)).collect())
    }

    fn without_hidden(self, mut question: Question) -> Question {
        question.candidates.retain(|skill| self.may_see(skill));
        question
    }
}
