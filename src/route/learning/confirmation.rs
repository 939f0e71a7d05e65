//! Decides whether the calls that followed a request confirm it for a skill.
//!
//! A wrong example misleads every later request that is like it, while a missed one costs little. So whatever leaves
//! room for doubt confirms nothing.

use std::collections::BTreeSet;

use chrono::TimeDelta;

use crate::store::learning::{Exchange, ExchangeCall};

/// A call that starts later than this is not taken as an answer to the request. An agent may route only a
/// conversation's first message.
const ANSWERED_WITHIN: TimeDelta = TimeDelta::minutes(10);
/// A request that had no call of its own may be the one that a call answers, if the next one came this soon after it.
const STILL_OPEN_FOR: TimeDelta = TimeDelta::minutes(1);

pub enum Verdict<'a> {
    /// This successful call confirms the request for its skill.
    Confirmed(&'a ExchangeCall),
    /// Feedback says that this call was wrong for the request.
    Rejected(&'a ExchangeCall),
    /// Nothing succeeded, or it is not clear what answered the request.
    Unclear,
}

pub fn verdict(Exchange { question, unanswered_at, calls, .. }: &Exchange) -> Verdict<'_> {
    let is_prompt = |call: &ExchangeCall| call.started_at() - question.asked_at() <= ANSWERED_WITHIN;
    let Some(first) = calls.first().filter(|first| is_prompt(first)) else { return Verdict::Unclear };
    // A call of the same skill may come much later, once it has been approved.
    let answers = || calls.iter().filter(|call| call.skill == first.skill);
    if let Some(rejected) = answers().filter(|call| call.objection_id.is_some()).max_by_key(|call| &call.objection_id) {
        return Verdict::Rejected(rejected);
    }
    let has_other_skill = calls.iter().any(|call| is_prompt(call) && call.skill != first.skill);
    let has_other_request = unanswered_at.is_some_and(|at| question.asked_at() - at <= STILL_OPEN_FOR);
    // Agents often leave the end user out when they route, so only naming two of them is a conflict.
    let users = BTreeSet::from_iter(answers().flat_map(|call| &call.on_behalf_of).chain(&question.on_behalf_of));
    match answers().find(|call| call.succeeded) {
        Some(call) if !has_other_skill && !has_other_request && users.len() <= 1 => Verdict::Confirmed(call),
        _ => Verdict::Unclear,
    }
}

#[cfg(test)]
mod tests {
    use chrono::DateTime;
    use uuid::{NoContext, Timestamp, Uuid};

    use super::*;
    use crate::store::learning::ExchangeQuestion;

    const ASKED_AT: u64 = 1_000_000;

    fn id_after(seconds: u64) -> String {
        Uuid::new_v7(Timestamp::from_unix(NoContext, ASKED_AT + seconds, 0)).to_string()
    }

    /// Each call is its seconds after the request, its skill, and whether it succeeded.
    fn confirmed_skill(unanswered_seconds_ago: Option<u64>, calls: &[(u64, &str, bool)]) -> Option<String> {
        let call = |&(after, skill, succeeded): &(u64, &str, bool)| ExchangeCall {
            id: id_after(after),
            skill: skill.into(),
            on_behalf_of: None,
            succeeded,
            objection_id: None,
        };
        let exchange = Exchange {
            project: "shop".into(),
            caller: "bot".into(),
            question: ExchangeQuestion { id: id_after(0), query: "q".into(), on_behalf_of: None, was_learned: false },
            unanswered_at: unanswered_seconds_ago.and_then(|ago| DateTime::from_timestamp((ASKED_AT - ago) as i64, 0)),
            calls: calls.iter().map(call).collect(),
        };
        if let Verdict::Confirmed(call) = verdict(&exchange) { Some(call.skill.clone()) } else { None }
    }

    #[test]
    fn only_a_prompt_call_answers_a_request_but_its_approval_may_take_long() {
        assert_eq!(confirmed_skill(None, &[(601, "refund", true)]), None);
        assert_eq!(confirmed_skill(None, &[(5, "refund", false), (7200, "refund", true)]).unwrap(), "refund");
        assert_eq!(confirmed_skill(None, &[(5, "refund", true), (601, "stock", true)]).unwrap(), "refund");
        assert_eq!(confirmed_skill(None, &[(5, "refund", true), (600, "stock", true)]), None);
    }

    #[test]
    fn an_earlier_request_with_no_call_is_a_rival_for_a_minute() {
        assert_eq!(confirmed_skill(Some(60), &[(5, "refund", true)]), None);
        assert_eq!(confirmed_skill(Some(61), &[(5, "refund", true)]).unwrap(), "refund");
    }
}
