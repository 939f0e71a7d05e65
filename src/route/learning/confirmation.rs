//! Decides whether the calls that followed a request confirm it for a skill.
//!
//! A wrong example misleads every later request that is like it, while a missed one costs little. So whatever leaves
//! room for doubt confirms nothing.

use std::{collections::BTreeSet, sync::LazyLock};

use chrono::TimeDelta;

use crate::{
    route::terms::{self, Terms},
    store::learning::{Exchange, ExchangeCall},
};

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
    let is_rejected =
        |call: &&ExchangeCall| call.objection_id.is_some() && (is_prompt(call) || call.skill == first.skill);
    if let Some(rejected) = calls.iter().filter(is_rejected).max_by_key(|call| &call.objection_id) {
        return Verdict::Rejected(rejected);
    }
    let has_other_skill = calls.iter().any(|call| is_prompt(call) && call.skill != first.skill);
    let has_other_request = unanswered_at.is_some_and(|at| question.asked_at() - at <= STILL_OPEN_FOR);
    // Agents often leave the end user out when they route, so only naming two of them is a conflict.
    let users = BTreeSet::from_iter(answers().flat_map(|call| &call.on_behalf_of).chain(&question.on_behalf_of));
    let is_clear = !has_other_skill && !has_other_request && users.len() <= 1 && !is_only_a_reply(&question.query);
    match answers().find(|call| call.succeeded) {
        Some(call) if is_clear => Verdict::Confirmed(call),
        _ => Verdict::Unclear,
    }
}

/// Whether a message only answers the agent's last question, as "yes please" or an order's number does. What it asks for
/// is in the conversation, so it says nothing about a skill.
fn is_only_a_reply(query: &str) -> bool {
    static REPLIES: LazyLock<Terms> = LazyLock::new(|| {
        terms::of(
            "yes yeah yep yup y n ok okay alright right correct fine good great perfect sounds looks go ahead proceed \
             continue confirm confirmed approve approved agreed absolutely definitely certainly course done nope \
             first second third last ja oui si sí да はい 네 是的 对的 好的 好吧 可以 行 嗯 确认 确定 没问题 同意 继续 谢谢 请 啊 了",
        )
    });
    // A pair of characters adds nothing to the two, which are terms too.
    let is_pair = |term: &str| term.chars().count() == 2 && term.chars().all(terms::is_unspaced);
    let says_nothing = |term: &String| {
        REPLIES.contains(term) || terms::is_filler(term) || is_pair(term) || term.chars().all(char::is_numeric)
    };
    terms::of(query).iter().all(says_nothing)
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
            question: ExchangeQuestion {
                id: id_after(0),
                query: "q".into(),
                on_behalf_of: None,
                was_learned: false,
                objection_id: None,
            },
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
    fn a_mere_reply_is_no_request() {
        for reply in ["Yes please!", "ok, go ahead", "do it", "the second one", "4821", "好的，谢谢", "可以确认了", "?"]
        {
            assert!(is_only_a_reply(reply), "{reply}");
        }
        for request in ["yes, refund it", "A-100 left?", "确认订单", "refund"] {
            assert!(!is_only_a_reply(request), "{request}");
        }
    }

    #[test]
    fn an_earlier_request_with_no_call_is_a_rival_for_a_minute() {
        assert_eq!(confirmed_skill(Some(60), &[(5, "refund", true)]), None);
        assert_eq!(confirmed_skill(Some(61), &[(5, "refund", true)]).unwrap(), "refund");
    }
}
