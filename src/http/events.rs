//! `/events`: the feed of what has happened, for a program to follow.

use axum::{Json, extract::State, http::HeaderMap};
use serde::Deserialize;
use utoipa::IntoParams;

use super::{
    ApiResult, GatewayState,
    request::{self, Query, Wait},
};
use crate::{
    audit::events::{EventFeed, Events},
    envelope::Failure,
    trust::Caller,
};

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct EventsQuery {
    /// The `next_cursor` of the page before, or `now`. Without it, the feed starts at the oldest event that is kept.
    after: Option<String>,
    /// The most items in a page: 50 by default, and at most 1,000.
    limit: Option<u32>,
    /// Types with commas between them, such as `approval.*,call.resolved`.
    r#type: Option<String>,
    /// Seconds to hold the request while there is no event. At most 300.
    wait: Option<f64>,
    /// Starts with this many of the latest events, at most 1,000, in place of `after`, `limit` and `wait`.
    last: Option<u32>,
}

/// Read or follow the event feed
///
/// A client that sends each `next_cursor` as the next `after` gets every event that it may see, once. A cursor that
/// retention has passed is `not_found`.
#[utoipa::path(
    get, path = "/events", tag = "records", params(EventsQuery),
    responses((status = 200, description = "The next page of the events that the caller may see", body = Events)),
)]
pub async fn list_events(
    State(gateway): GatewayState,
    caller: Caller,
    Query(query): Query<EventsQuery>,
    headers: HeaderMap,
) -> ApiResult<Json<Events>> {
    let [after, types] = [&query.after, &query.r#type].map(|text| text.as_deref().filter(|text| !text.is_empty()));
    let feed = EventFeed::for_caller(&gateway, &caller, types)?;
    if let Some(last) = query.last {
        if last == 0 || after.is_some() || query.limit.is_some() || query.wait.is_some() {
            return Err(Failure::invalid(
                "`last` must be at least 1, and does not go with `after`, `limit` or `wait`.",
            ));
        }
        return Ok(Json(feed.latest(None, request::limit(query.last)? as usize).await?.into()));
    }
    let (limit, max_wait) = (request::limit(query.limit)?, Wait { wait: query.wait }.duration()?);
    let events = feed.after(after, limit as usize, max_wait).await?;
    if !max_wait.is_zero() {
        // A key that has been revoked during the wait must not learn what has happened since.
        gateway.authenticate(&headers).await?;
    }
    Ok(Json(events))
}
