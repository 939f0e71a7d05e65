//! Feedback on calls, and what questions, their calls and that feedback teach about the skills.

use std::collections::{BTreeMap, HashSet};

use chrono::Utc;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::{Log, Reply, check_note};
use crate::{
    envelope::Failure,
    store::{
        Filter, Record, SUCCESS,
        feedback::{Feedback, Rating},
        questions::{Question, Which},
    },
    text::MASK,
};

/// Give a `rating`, an `expected_skill`, or both.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Opinion {
    pub rating: Option<Rating>,
    /// The skill that should have been used.
    pub expected_skill: Option<String>,
    pub note: Option<String>,
}

#[derive(Default, Serialize, ToSchema)]
pub struct Lessons {
    /// For an `evals.yaml`, or `skillgate eval --cases`. Newest first.
    cases: Vec<Value>,
    /// By skill: what its manifest could add.
    suggestions: BTreeMap<String, Suggestions>,
    next_cursor: Option<String>,
}

#[derive(Default, Serialize, ToSchema)]
struct Suggestions {
    applicable_scenes: Vec<String>,
    negative_examples: Vec<String>,
}

impl Log<'_> {
    /// It replaces this caller's earlier feedback on the call.
    pub async fn give_feedback(self, id: &str, Opinion { rating, expected_skill, note }: Opinion) -> Reply<Feedback> {
        note.iter().try_for_each(|note| check_note(note))?;
        let (record, catalog) = (self.find(id).await?, self.gateway.loader.catalog());
        let own_name = |name: String| match catalog.find(&name).filter(|entry| self.caller.allows(&entry.name)) {
            Some(entry) => Ok(entry.name.clone()),
            None => Err(crate::catalog::resolve::unknown(&catalog, self.caller, &name)),
        };
        let expected_skill = expected_skill.map(own_name).transpose()?;
        let implied = expected_skill
            .as_ref()
            .map(|it| if record.skill.as_ref() == Some(it) { Rating::Good } else { Rating::Bad });
        let rating = rating
            .or(implied)
            .ok_or_else(|| Failure::invalid("Give a `rating` of \"good\" or \"bad\", or an `expected_skill`."))?;
        let feedback =
            Feedback { given_by: self.caller.name.to_string(), given_at: Utc::now(), rating, expected_skill, note };
        self.gateway.store.give_feedback(&record.id, &feedback).await?;
        Ok(feedback)
    }

    /// From the latest `limit` questions that a call could have followed.
    pub async fn lessons(self, filter: &Filter, limit: usize) -> Reply<Lessons> {
        let Some(filter) = self.confine(filter) else { return Ok(Lessons::default()) };
        let (store, catalog) = (&self.gateway.store, self.gateway.loader.catalog());
        let questions = store.questions(&filter, Which::Linkable, limit).await?;
        let next_cursor = questions.last().filter(|_| questions.len() == limit).map(|last| last.id.clone());
        let mut pairs = Vec::new();
        for question in questions {
            let Some(id) = &question.invocation_id else { continue };
            if let Some(record) = store.find(id).await?.filter(|record| self.may_read(record)) {
                pairs.push((store.feedback(id).await?.into_iter().next(), question, record));
            }
        }
        // Of two lessons from the same words, one that was rated counts.
        pairs.sort_by_key(|(feedback, ..)| feedback.is_none());
        let (mut lessons, mut seen) = (Lessons { next_cursor, ..Lessons::default() }, HashSet::new());
        for (feedback, question, record) in &pairs {
            let live = |name: &String| {
                catalog.find(name).filter(|entry| self.caller.allows(&entry.name)).map(|it| it.name.as_str())
            };
            let Some((right, wrong)) = verdict(record, feedback.as_ref()) else { continue };
            let (right, wrong) = (right.and_then(live), wrong.and_then(live));
            let is_wanted = |skill: &str| filter.skill.as_deref().is_none_or(|wanted| wanted == skill);
            if right.into_iter().chain(wrong).any(is_wanted) && seen.insert(&question.query) {
                lessons.learn(question, record, feedback.as_ref(), right, wrong);
            }
        }
        for (name, suggestions) in &mut lessons.suggestions {
            let Some(skill) = catalog.find(name).and_then(|entry| entry.serving.as_ref()) else { continue };
            suggestions.applicable_scenes.retain(|scene| !skill.applicable_scenes.contains(scene));
            suggestions.negative_examples.retain(|example| !skill.negative_examples.contains(example));
        }
        lessons.suggestions.retain(|_, it| !it.applicable_scenes.is_empty() || !it.negative_examples.is_empty());
        Ok(lessons)
    }
}

/// The skill that was right for the call's question, and the one that was wrong.
fn verdict<'a>(record: &'a Record, feedback: Option<&'a Feedback>) -> Option<(Option<&'a String>, Option<&'a String>)> {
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
    fn learn(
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
            // The router needs no scene for what it already ranks first.
            if wrong.is_some() || question.candidates.first().is_none_or(|best| best != skill) {
                self.suggestions.entry(skill.into()).or_default().applicable_scenes.push(query.clone());
            }
        }
        if let Some(skill) = wrong {
            case["reject_skill"] = skill.into();
            self.suggestions.entry(skill.into()).or_default().negative_examples.push(query.clone());
        }
        let is_praised = feedback.is_some_and(|it| it.rating == Rating::Good) && right == record.skill.as_deref();
        let arguments = if record.normalized.is_null() { &record.arguments } else { &record.normalized };
        if is_praised && arguments.is_object() && !arguments.to_string().contains(MASK) {
            case["expect_arguments"] = arguments.clone();
        }
        let source = feedback.map_or("not rated".into(), |it| format!("rated by {}", it.given_by));
        case["note"] = format!("{}, {source}", record.id).into();
        self.cases.push(case);
    }
}
