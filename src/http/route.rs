//! `/route`: picks the few skills that fit a user's request.

use axum::{Json, body::Body, extract::State, http::HeaderMap};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::{ApiResult, GatewayState, body, request};
use crate::{
    envelope::Failure,
    gateway::{Authenticated, Gateway},
    json::exact::Exact,
    provider::Provider,
    route::{
        Mode, NOTHING_FITS, RouteResult, RouteRules,
        explain::{Explanation, RoutedRequest},
        intent,
    },
    skill::Level,
    tools::{Omitted, Selection},
    trust::{Caller, Role},
};

const DEFAULT_LIMIT: u32 = 3;
const MAX_CANDIDATES: usize = 100;

/// A rule whose field is left out is skipped.
#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(examples(json!({"query": "Is A-100 in stock?"})))]
pub struct RouteRequest {
    /// The user's request. Only its first 1,000 characters count.
    pub query: String,
    /// 3 by default, and at most 100.
    #[schema(minimum = 1)]
    pub limit: Option<u32>,
    /// What is known, for `requires_entities`: a list of names, or an object whose null values do not count.
    pub entities: Option<Value>,
    /// For `requires_state`.
    pub state: Option<String>,
    /// Only skills with any of these tags.
    pub tags: Option<Vec<String>>,
    /// Only skills whose `cost` is at most this.
    pub max_cost: Option<Level>,
    /// The score from 0 to 1 below which the decision is `unknown`. 0 turns that off.
    pub threshold: Option<f32>,
    /// The format of `tools`. The default is `openai`.
    pub provider: Option<Provider>,
    /// Asks the provider to enforce each schema in `tools` that it can.
    pub strict: Option<bool>,
    /// `true` adds the gateway's own tools that the candidates have a use for.
    pub builtins: Option<bool>,
    /// The skill that should come first. It changes no ranking, and adds `expected` to the answer.
    pub expected_skill: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Route)]
pub struct RouteResponse {
    pub decision: RouteDecision,
    pub mode: Mode,
    /// Best first.
    pub candidates: Vec<Candidate>,
    /// The best skill's score, also when it was too low.
    score: f64,
    threshold: f64,
    /// With `unknown`, a sentence for the model.
    message: Option<&'static str>,
    /// The candidates, ready to pass to the provider's SDK.
    #[schema(value_type = Vec<Value>)]
    tools: Value,
    /// Candidates that the provider's format cannot hold.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<Omitted>>)]
    omitted: Option<Value>,
    /// The JSON Schema of `{skill, reason, arguments}`, which `/invoke` takes as it is. Null with `unknown`.
    intent_schema: Option<Value>,
    /// With `expected_skill`: why it did not come first, and what to change.
    #[serde(skip_serializing_if = "Option::is_none")]
    expected: Option<Explanation>,
}

#[derive(Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum RouteDecision {
    Match,
    Unknown,
}

#[derive(Serialize, ToSchema)]
pub struct Candidate {
    pub skill: String,
    /// From 0 to 1.
    score: f64,
    /// Why it matched.
    reason: String,
}

/// Pick the skills that fit a request
#[utoipa::path(
    post, path = "/route", tag = "calls", request_body = RouteRequest,
    params(("X-Conversation-Id" = Option<String>, Header, description = "Links the request to the call that follows it")),
    responses((status = 200, description = "A shortlist, or `unknown`", body = RouteResponse)),
)]
pub async fn route(
    State(gateway): GatewayState,
    sender: Authenticated,
    headers: HeaderMap,
    body: Body,
) -> ApiResult<Json<RouteResponse>> {
    sender.caller.require(Role::Agent)?;
    let (origin, header_check) = request::origin(sender, &headers);
    let received = header_check.and(body::fields::<RouteRequest>(body, &headers, &gateway, &origin.caller).await)?;
    let request = &received.content;
    let question = origin.caller.credentials.masked_text(&request.query);
    let queue_question =
        |routed: &RouteResult| gateway.router.record_query(origin.asker(), origin.asked_at, &question, routed);
    request.answer(&gateway, &origin.caller, queue_question).await.map(Json)
}

impl RouteRequest {
    /// Routes the request. `on_routed` is given the ranking, so that the API can keep the question while the console's
    /// playground does not.
    pub async fn answer(
        &self,
        gateway: &Gateway,
        caller: &Caller,
        on_routed: impl FnOnce(&RouteResult),
    ) -> ApiResult<RouteResponse> {
        let entities = self.entities.as_ref().map(entity_names).transpose()?;
        let selection = Selection {
            query: Some(self.query.clone()),
            limit: Some((request::limit(self.limit.or(Some(DEFAULT_LIMIT)))? as usize).min(MAX_CANDIDATES)),
            threshold: self.threshold,
            rules: RouteRules { entities, state: self.state.clone(), tags: self.tags.clone(), max_cost: self.max_cost },
            without_builtins: self.builtins != Some(true),
            ..Selection::default()
        };
        let (provider, strict) = (self.provider.unwrap_or_default(), self.strict == Some(true));
        let (list, routed) = gateway.tools.list(caller, provider, strict, &selection).await?;
        let routed = routed.expect("a query is routed");
        let expected = match &self.expected_skill {
            Some(name) => {
                let request = RoutedRequest { caller, query: &self.query, rules: &selection.rules, result: &routed };
                Some(gateway.router.explain(name, request).await?)
            }
            None => None,
        };
        on_routed(&routed);
        let Exact(mut listed) = serde_json::from_slice(&list.body).expect("a tool list is JSON");
        let is_match = !routed.candidates.is_empty();
        let rounded = |score: f32| (f64::from(score) * 1e4).round() / 1e4;
        Ok(RouteResponse {
            decision: if is_match { RouteDecision::Match } else { RouteDecision::Unknown },
            mode: routed.mode,
            intent_schema: is_match
                .then(|| intent::schema(routed.candidates.iter().map(|candidate| &*candidate.skill))),
            candidates: (routed.candidates.into_iter())
                .map(|candidate| Candidate {
                    skill: candidate.skill.name.clone(),
                    score: rounded(candidate.score),
                    reason: candidate.reason,
                })
                .collect(),
            score: rounded(routed.score),
            threshold: rounded(routed.threshold),
            message: (!is_match).then_some(NOTHING_FITS),
            expected,
            tools: listed["tools"].take(),
            omitted: listed.get_mut("omitted").map(Value::take),
        })
    }
}

/// Reads `entities`, which is a list of names or an object. In an object, a name whose value is null does not count.
fn entity_names(entities: &Value) -> ApiResult<Vec<String>> {
    let names = match entities {
        Value::Object(known) => {
            Some(known.iter().filter(|(_, it)| !it.is_null()).map(|(name, _)| name.clone()).collect())
        }
        Value::Array(names) => names.iter().map(|name| name.as_str().map(String::from)).collect(),
        _ => None,
    };
    names.ok_or_else(|| {
        Failure::invalid("`entities` must be a list of names, or an object such as {\"sku\": \"A-100\"}.")
    })
}
