//! Reads the evidence from a running gateway, which shows only what the person's key may see.

use std::{collections::HashMap, sync::Arc};

use anyhow::Result;
use chrono::{DateTime, TimeDelta, Utc};
use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::Method;
use serde::Deserialize;
use serde_json::Value;

use crate::{cli::remote::RemoteGateway, skill::Skill};

const PAGE: usize = 1000;
/// The corrections of this many of a skill's latest refusals are looked up, with a request for each.
const REFUSALS_PER_SKILL: usize = 20;
const LOOKUPS_AT_ONCE: usize = 4;
/// A call corrects a refusal if it follows within this time, and is one of the next few that succeed.
const CORRECTED_WITHIN: TimeDelta = TimeDelta::minutes(5);
const CALLS_AFTER_REFUSAL: &str = "5";

pub struct Log<'a> {
    pub remote: &'a RemoteGateway,
    pub filters: Vec<(String, String)>,
    pub limit: usize,
}

/// A page of `/audit/cases`, or several added up.
#[derive(Default, Deserialize)]
pub struct LoggedQuestions {
    pub cases: Vec<LoggedCase>,
    #[serde(default)]
    pub unknown_requests: Vec<String>,
    next_cursor: Option<String>,
}

#[derive(Deserialize)]
pub struct LoggedCase {
    pub question: String,
    pub expect_skill: Option<String>,
    pub reject_skill: Option<String>,
    /// The id of the call that followed the question, and who rated it.
    pub note: String,
    #[serde(rename = "x-project")]
    pub project: Option<String>,
}

/// What is needed of a record.
#[derive(Deserialize)]
pub struct LoggedCall {
    pub id: String,
    started_at: DateTime<Utc>,
    pub skill: String,
    caller: String,
    pub project: String,
    on_behalf_of: Option<String>,
    conversation_id: Option<String>,
    parent_id: Option<String>,
    pub arguments: Value,
    pub normalized: Value,
    pub error: Value,
}

impl LoggedCall {
    /// Whether the call can be told from those that its caller makes for other people.
    pub fn names_its_asker(&self) -> bool {
        self.conversation_id.is_some() || self.on_behalf_of.is_some()
    }
}

/// A call that was refused for its arguments, and the call with which the same agent then succeeded.
pub struct Correction {
    pub refused: LoggedCall,
    pub accepted: LoggedCall,
    /// The routed request that both calls served, if it was asked for and is known.
    pub question: Option<String>,
}

impl Log<'_> {
    pub async fn questions(&self) -> Result<LoggedQuestions> {
        let mut all = LoggedQuestions::default();
        for read in (0..self.limit).step_by(PAGE) {
            let request = self.remote.request(Method::GET, &["audit", "cases"])?.query(&self.filters);
            let request =
                request.query(&[("limit", PAGE.min(self.limit - read))]).query(&[("cursor", &all.next_cursor)]);
            let page: LoggedQuestions = serde_json::from_value(self.remote.send(request).await?)?;
            all.cases.extend(page.cases);
            all.unknown_requests.extend(page.unknown_requests);
            all.next_cursor = page.next_cursor;
            if all.next_cursor.is_none() {
                break;
            }
        }
        Ok(all)
    }

    /// Finds the corrections of the latest refused calls of these skills, newest first.
    pub async fn corrections(&self, skills: &[Arc<Skill>], with_questions: bool) -> Result<Vec<Correction>> {
        let filters = [&self.filters[..], &[("status".into(), "invalid_arguments".into())]].concat();
        let mut room: HashMap<_, _> = skills.iter().map(|skill| (skill.name.as_str(), REFUSALS_PER_SKILL)).collect();
        let has_room = |call: &LoggedCall| {
            room.get_mut(call.skill.as_str()).filter(|room| **room > 0).map(|room| *room -= 1).is_some()
        };
        let refusals: Vec<_> =
            calls_of_agents(self.remote.list("audit", &filters, self.limit).await?.0).filter(has_room).collect();
        let lookups = stream::iter(refusals).map(|refused| self.correction(refused, with_questions));
        let found: Vec<_> = lookups.buffered(LOOKUPS_AT_ONCE).try_collect().await?;
        Ok(found.into_iter().flatten().collect())
    }

    async fn correction(&self, refused: LoggedCall, with_question: bool) -> Result<Option<Correction>> {
        let until = (refused.started_at + CORRECTED_WITHIN).to_rfc3339();
        let request = self.remote.request(Method::GET, &["audit"])?;
        let request =
            request.query(&[("skill", &refused.skill), ("caller", &refused.caller), ("project", &refused.project)]);
        let request =
            request.query(&[("on_behalf_of", &refused.on_behalf_of), ("conversation_id", &refused.conversation_id)]);
        let request = request.query(&[("status", "success"), ("order", "oldest"), ("limit", CALLS_AFTER_REFUSAL)]);
        let mut page = self.remote.send(request.query(&[("cursor", &refused.id), ("until", &until)])).await?;
        let is_same_asker = |call: &LoggedCall| {
            (&call.on_behalf_of, &call.conversation_id) == (&refused.on_behalf_of, &refused.conversation_id)
        };
        let Some(accepted) = calls_of_agents(serde_json::from_value(page["items"].take())?).find(is_same_asker) else {
            return Ok(None);
        };
        let mut question = None;
        if with_question {
            let details = self.remote.send(self.remote.request(Method::GET, &["invocations", &accepted.id])?).await?;
            question = details["question"]["query"].as_str().map(String::from);
        }
        Ok(Some(Correction { refused, accepted, question }))
    }
}

/// Leaves out a record that names no skill, and a step or a nested call, whose arguments no model wrote.
fn calls_of_agents(records: Vec<Value>) -> impl Iterator<Item = LoggedCall> {
    let calls = records.into_iter().filter_map(|record| LoggedCall::deserialize(&record).ok());
    calls.filter(|call| call.parent_id.is_none())
}
