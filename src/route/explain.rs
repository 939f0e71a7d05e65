//! Says why the skill that someone expected for a request did not come first, and what would change that.

use std::sync::Arc;

use serde::Serialize;
use utoipa::ToSchema;

use super::{
    MAX_QUERY_CHARS, RouteQuery, RouteResult, RouteRules, Router,
    index::RouteCandidate,
    lexical::{self, LexicalIndex},
    rules::RouteRule,
    terms,
};
use crate::{
    catalog::access,
    envelope::{Code, Failure},
    skill::Skill,
    text::clip,
    trust::Caller,
};

const MAX_MISSING_WORDS: usize = 8;

/// How the expected skill fared.
#[derive(Serialize, ToSchema)]
pub struct Explanation {
    skill: String,
    /// Whether it is among the candidates.
    offered: bool,
    /// Its place among all the skills that pass the rules, from 1. Null if it is not one of them, or matches nothing.
    rank: Option<usize>,
    /// Why it did not come first. Empty if it did.
    causes: Vec<Cause>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = RoutingCause)]
struct Cause {
    kind: CauseKind,
    why: String,
    /// What to change.
    advice: String,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = RoutingCauseKind)]
enum CauseKind {
    NotServing,
    NotAllowed,
    Rule,
    NegativeExample,
    Outranked,
    BelowThreshold,
    MissingWords,
}

/// A request that has been routed, with its answer.
pub struct RoutedRequest<'a> {
    pub caller: &'a Caller,
    pub query: &'a str,
    pub rules: &'a RouteRules,
    pub result: &'a RouteResult,
}

impl Router {
    /// Fails if the caller knows no skill of that name.
    pub async fn explain(&self, expected: &str, request: RoutedRequest<'_>) -> Result<Explanation, Failure> {
        let RoutedRequest { caller, query, rules, result } = request;
        let filter = |skill: &Skill| access::may_call(caller, skill) && rules.allows(skill);
        let everything = RouteQuery { query, limit: usize::MAX, threshold: Some(0.0), filter: &filter };
        let (RouteResult { candidates: ranking, .. }, catalog) =
            self.route_for(Some(&caller.project), everything).await?;
        let left_out =
            |skill: &str, causes| Ok(Explanation { skill: skill.into(), offered: false, rank: None, causes });

        let entry = catalog.find(expected).filter(|entry| access::may_see(caller, entry));
        let name = &entry.ok_or_else(|| access::unknown(&catalog, caller, expected))?.name;
        let skill =
            match access::skill(&catalog, caller, name).and_then(|it| access::allow_steps(caller, &it).map(|()| it)) {
                Ok(skill) => skill,
                Err(failure) => return left_out(name, vec![cannot_be_called(failure)]),
            };
        let Some(place) = ranking.iter().position(|candidate| candidate.skill.name == *name) else {
            return left_out(name, rules.broken_by(&skill).map(|rule| broken_rule(rule, &skill)).collect());
        };

        let offered_place = result.candidates.iter().position(|candidate| candidate.skill.name == *name);
        let (query, mut causes) = (&*clip(query.trim(), MAX_QUERY_CHARS), Vec::new());
        if offered_place != Some(0) {
            let own = &ranking[place];
            causes.extend(own.is_pushed_down.then(|| negative_example(query, &skill)));
            let nearest = ranking.first().filter(|it| it.skill.name != *name && it.score > 0.0);
            let winner = result.candidates.first().or(nearest);
            causes.extend(winner.map(|winner| outranked(own, winner)));
            causes.extend(result.candidates.is_empty().then(|| below_threshold(own, result.threshold)));
            causes.extend(missing_words(query, &skill));
        }
        // The order of the skills that match nothing is arbitrary.
        let rank = offered_place.or((ranking[place].score > 0.0).then_some(place)).map(|place| place + 1);
        Ok(Explanation { skill: name.clone(), offered: offered_place.is_some(), rank, causes })
    }
}

fn cannot_be_called(failure: Failure) -> Cause {
    let (kind, advice) = match failure.code {
        Code::Forbidden => (CauseKind::NotAllowed, "Allow this caller every step of the pipeline."),
        _ => (CauseKind::NotServing, "Only skills that serve are routed. See its status and its diagnostics."),
    };
    Cause { kind, why: failure.message, advice: advice.into() }
}

fn broken_rule(rule: RouteRule, skill: &Skill) -> Cause {
    let (why, advice) = match rule {
        RouteRule::Entities => (
            format!("It requires the entities {}, and the request lacks some.", quoted(&skill.requires_entities)),
            "Send them in `entities`, or take them out of its `requires_entities`.",
        ),
        RouteRule::State => (
            format!("The request's state is not among those that it requires: {}.", quoted(&skill.requires_state)),
            "Send one of those as `state`, or add the request's to its `requires_state`.",
        ),
        RouteRule::Tags => {
            ("It has none of the request's tags.".into(), "Add one of them to its `tags`, or send other `tags`.")
        }
        RouteRule::MaxCost => {
            ("Its cost is above the request's `max_cost`.".into(), "Raise `max_cost`, or lower its `cost`.")
        }
    };
    Cause { kind: CauseKind::Rule, why, advice: advice.into() }
}

fn negative_example(query: &str, skill: &Skill) -> Cause {
    let query = terms::of(query);
    let similarities = skill.negative_examples.iter().map(|it| (lexical::term_similarity(&query, &terms::of(it)), it));
    let nearest = similarities.filter(|(similarity, _)| *similarity > 0.0).max_by(|a, b| a.0.total_cmp(&b.0));
    let nearest = nearest.map(|(_, text)| format!(" The nearest in words is \"{}\".", clip(text, 200)));
    Cause {
        kind: CauseKind::NegativeExample,
        why: format!(
            "The request is nearer to one of its negative examples than to anything that it is for.{}",
            nearest.unwrap_or_default()
        ),
        advice: "Reword or remove that entry of its `negative_examples`.".into(),
    }
}

fn outranked(own: &RouteCandidate, winner: &RouteCandidate) -> Cause {
    let (name, other) = (&own.skill.name, &winner.skill.name);
    Cause {
        kind: CauseKind::Outranked,
        why: format!(
            "`{other}` ranks higher, with {:.2} ({}). `{name}` has {:.2} ({}).",
            winner.score, winner.reason, own.score, own.reason
        ),
        advice: format!(
            "Add this request to the `applicable_scenes` of `{name}`. If `{other}` is wrong for it, add it to that \
             skill's `negative_examples` too."
        ),
    }
}

fn below_threshold(own: &RouteCandidate, threshold: f32) -> Cause {
    Cause {
        kind: CauseKind::BelowThreshold,
        why: format!("No skill reached the threshold of {threshold:.2}. Its own score is {:.2}.", own.score),
        advice: "Add this request to its `applicable_scenes`. A lower `threshold` also lets through requests that no \
                 skill fits."
            .into(),
    }
}

fn missing_words(query: &str, skill: &Arc<Skill>) -> Option<Cause> {
    let shared = LexicalIndex::new(std::slice::from_ref(skill)).shared_words(query, 0);
    let is_informative = |word: &&str| terms::of(word).iter().any(|term| !terms::is_filler(term));
    let mut missing = lexical::words(query);
    missing.retain(|word| is_informative(word) && !shared.contains(word));
    missing.truncate(MAX_MISSING_WORDS);
    (!missing.is_empty()).then(|| Cause {
        kind: CauseKind::MissingWords,
        why: format!("Nothing in its manifest has these words of the request: {}.", quoted(&missing)),
        advice: "Put those that say what it does in its `description` or its `trigger_keywords`.".into(),
    })
}

fn quoted(words: &[impl AsRef<str>]) -> String {
    words.iter().map(|word| format!("\"{}\"", word.as_ref())).collect::<Vec<_>>().join(", ")
}
