//! The page of the event feed, newest first.

use axum::response::Response;

use crate::{
    audit::events::EventFeed,
    console::{fields::FormFields, request::PageRequest},
    envelope::Failure,
    json::json_text,
    store::event_types::{CALL_FINISHED, EVENT_TYPES},
    trust::Role,
};

const PAGE_SIZE: usize = 50;

pub async fn list(request: PageRequest, query: FormFields) -> Response {
    let context = async {
        let feed = EventFeed::for_caller(&request.gateway, &request.caller, query.given("type"))?;
        let before = query.given("cursor").map(str::parse).transpose();
        let before = before.map_err(|_| Failure::invalid("This address of a page is incomplete. Search again."))?;
        let latest = feed.latest(before, PAGE_SIZE).await?;
        let store = &request.gateway.store;
        let (position, refused) = match request.caller.has(Role::Admin) {
            true => (store.webhook_position().await?, store.refused_webhook_events().await?),
            false => (None, None),
        };
        Ok(json_text!({
            "events": latest.newest_first, "next_cursor": latest.older.map(|place| place.to_string()),
            "types": type_choices(), "webhook_problem": position.and_then(|position| position.problem),
            "refused": refused,
        }))
    };
    request.show_search("events.html", context).await
}

/// The values and labels of the filter: everything, all but the many finished calls, each family, and each type.
fn type_choices() -> Vec<(String, String)> {
    let family = |kind: &str| format!("{}.*", kind.split_once('.').map_or(kind, |(family, _)| family));
    let but_calls = Vec::from_iter(EVENT_TYPES.iter().copied().filter(|kind| *kind != CALL_FINISHED)).join(",");
    let mut choices = vec![(String::new(), "All".into()), (but_calls, "All but finished calls".into())];
    for kinds in EVENT_TYPES.chunk_by(|a, b| family(a) == family(b)) {
        let patterns =
            (kinds.len() > 1).then(|| family(kinds[0])).into_iter().chain(kinds.iter().map(|it| it.to_string()));
        choices.extend(patterns.map(|pattern| (pattern.clone(), pattern)));
    }
    choices
}
