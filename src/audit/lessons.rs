//! Derives eval cases and suggestions for manifests from calls and their feedback.
//!
//! A lesson comes from a routed question, the call that followed it, and the latest feedback on that call, if any.

use std::collections::{BTreeMap, HashSet};

use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::{AuditLog, AuditResult};
use crate::{
    file_info,
    json::JsonText,
    store::{
        Record, RecordFilter, SUCCESS,
        feedback::{Feedback, Rating},
        questions::{Question, QuestionSelection},
    },
    text::MASK,
};

/// A case expects no longer arguments than these. A model would not write them twice alike.
const MAX_CASE_BYTES: usize = 8 * 1024;
const MAX_CASE_VALUES: usize = 200;

#[derive(Default, Serialize, ToSchema)]
pub struct Lessons {
    /// For an `evals.yaml`, or `skillgate eval --cases`. Newest first.
    cases: Vec<Value>,
    /// By skill: what its manifest could add.
    suggestions: BTreeMap<String, Suggestions>,
    /// The latest requests that the router had no skill for and that no call followed, up to `limit`. Only the first
    /// page has them, and none does with the `skill` filter.
    unknown_requests: Vec<String>,
    next_cursor: Option<String>,
}

#[derive(Default, Serialize, ToSchema)]
struct Suggestions {
    applicable_scenes: Vec<String>,
    negative_examples: Vec<String>,
}

impl AuditLog<'_> {
    /// Derives cases and suggestions from the latest `limit` questions that belong to a conversation. Only those can be
    /// linked to a call.
    pub async fn lessons(self, filter: &RecordFilter, limit: usize) -> AuditResult<Lessons> {
        let Some(filter) = self.restrict_to_caller(filter) else { return Ok(Lessons::default()) };
        let (store, catalog) = (&self.gateway.store, self.gateway.loader.catalog());
        let questions = store.questions(&filter, QuestionSelection::Linkable, limit).await?;
        let next_cursor = questions.last().filter(|_| questions.len() == limit).map(|last| last.id.clone());
        let mut followed = Vec::new();
        for question in questions {
            let Some(id) = &question.invocation_id else { continue };
            if let Some(record) = store.find(id).await?.filter(|record| self.may_read(record)).map(with_short_arguments)
            {
                followed.push((store.latest_feedback(id, 1).await?.pop(), question, record));
            }
        }
        // Only the first question with a given text is used, so those whose call has feedback go first.
        followed.sort_by_key(|(feedback, ..)| feedback.is_none());
        let (mut lessons, mut seen) = (Lessons { next_cursor, ..Lessons::default() }, HashSet::new());
        for (feedback, question, record) in &followed {
            let visible_name = |name: &String| {
                catalog.find(name).filter(|entry| self.caller.allows(&entry.name)).map(|it| it.name.as_str())
            };
            let Some((right, wrong)) = right_and_wrong_skill(record, feedback.as_ref()) else { continue };
            let (right, wrong) = (right.and_then(visible_name), wrong.and_then(visible_name));
            let is_wanted = |skill: &str| filter.skill.as_deref().is_none_or(|wanted| wanted == skill);
            if right.into_iter().chain(wrong).any(is_wanted) && seen.insert(&question.query) {
                lessons.add(question, record, feedback.as_ref(), right, wrong);
            }
        }
        for (name, suggestions) in &mut lessons.suggestions {
            let Some(skill) = catalog.find(name).and_then(|entry| entry.serving.as_ref()) else { continue };
            suggestions.applicable_scenes.retain(|scene| !skill.applicable_scenes.contains(scene));
            suggestions.negative_examples.retain(|example| !skill.negative_examples.contains(example));
        }
        if filter.cursor.is_none() && filter.skill.is_none() {
            let unknown = store.questions(&filter, QuestionSelection::Unknown, limit).await?.into_iter();
            lessons.unknown_requests = unknown.filter(|it| it.invocation_id.is_none()).map(|it| it.query).collect();
        }
        lessons.suggestions.retain(|_, it| !it.applicable_scenes.is_empty() || !it.negative_examples.is_empty());
        Ok(lessons)
    }
}

/// Keeps only what a lesson needs of a record. Its arguments are the normalized ones, or null if they are too long for a
/// case.
fn with_short_arguments(record: Record) -> Record {
    let arguments = Some(record.effective_arguments().clone());
    let Record { id, skill, status, arguments_are_cut, .. } = record;
    let is_short = |it: &JsonText| it.size() <= MAX_CASE_BYTES && it.view().tree_size().values <= MAX_CASE_VALUES;
    let arguments = arguments.filter(|it| !arguments_are_cut && is_short(it)).unwrap_or_default();
    Record { id, skill, status, arguments, ..Record::default() }
}

/// Returns the skill that was right for the call's question and the skill that was wrong, as far as each is known. A
/// successful call with no feedback counts as right. A failed one with no feedback gives `None`.
fn right_and_wrong_skill<'a>(
    record: &'a Record,
    feedback: Option<&'a Feedback>,
) -> Option<(Option<&'a String>, Option<&'a String>)> {
    let called = record.skill.as_ref();
    match feedback {
        Some(Feedback { expected_skill: Some(expected), .. }) => {
            Some((Some(expected), called.filter(|it| *it != expected)))
        }
        Some(Feedback { rating: Rating::Bad, .. }) => Some((None, called)),
        None if record.status != SUCCESS => None,
        _ => Some((called, None)),
    }
}

impl Lessons {
    /// Adds one question as an eval case, and suggests it for the manifests of the right and the wrong skill.
    fn add(
        &mut self,
        question: &Question,
        record: &Record,
        feedback: Option<&Feedback>,
        right: Option<&str>,
        wrong: Option<&str>,
    ) {
        let (query, mut case) = (&question.query, json!({"question": question.query}));
        if let Some(skill) = right {
            case["expect_skill"] = skill.into();
            // An `applicable_scenes` entry is not needed where the router already ranks the right skill first.
            if wrong.is_some() || question.candidates.first().is_none_or(|best| best != skill) {
                self.suggestions.entry(skill.into()).or_default().applicable_scenes.push(query.clone());
            }
        }
        if let Some(skill) = wrong {
            case["reject_skill"] = skill.into();
            self.suggestions.entry(skill.into()).or_default().negative_examples.push(query.clone());
        }
        let is_rated_good = feedback.is_some_and(|it| it.rating == Rating::Good) && right == record.skill.as_deref();
        if is_rated_good && record.arguments.view().is_object() && !record.arguments.json().contains(MASK) {
            // A file's id means nothing to the gateway that runs the case.
            let arguments = record.arguments.view().entries().filter(|(_, value)| file_info::ids_in(*value).is_empty());
            case["expect_arguments"] = JsonText::object(arguments).view().to_value();
        }
        let source = feedback.map_or("not rated".into(), |it| format!("rated by {}", it.given_by));
        case["note"] = format!("{}, {source}", record.id).into();
        case["x-project"] = question.project.as_str().into();
        self.cases.push(case);
    }
}
