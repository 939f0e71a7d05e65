//! The routing playground.

use axum::response::Response;
use serde_json::{Value, json};

use crate::{
    console::{fields::FormFields, request::PageRequest},
    envelope::Failure,
    http::route::RouteRequest,
    trust::Role,
};

pub async fn show(request: PageRequest, query: FormFields) -> Response {
    let context = async {
        request.caller.require(Role::Agent)?;
        let route = match route_request(&query)? {
            // A query in the playground does not come from an agent, so it is not kept as a routed question.
            Some(asked) => Some(asked.answer(&request.gateway, &request.caller, |_| {}).await?),
            None => None,
        };
        Ok(json!({"route": route, "state": *request.gateway.router.state().borrow()}))
    };
    request.show_search("routing.html", context).await
}

fn route_request(query: &FormFields) -> Result<Option<RouteRequest>, Failure> {
    let Some(text) = query.given("query") else { return Ok(None) };
    let comma_list =
        |name| query.given(name).map(|list| list.split(',').map(|word| word.trim().to_owned()).collect::<Vec<_>>());
    let limit = query.given("limit").map(|text| text.trim().parse()).transpose();
    Ok(Some(RouteRequest {
        query: text.into(),
        limit: limit.map_err(|_| Failure::invalid("The limit must be a whole number."))?,
        entities: comma_list("entities").map(Value::from),
        state: query.given("state").map(String::from),
        tags: comma_list("tags"),
        threshold: query.given("threshold").map(|text| text.trim().parse().unwrap_or(f32::NAN)),
        expected_skill: query.given("expected_skill").map(|name| name.trim().into()),
        ..Default::default()
    }))
}
