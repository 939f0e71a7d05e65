//! `/audit`: searching the records.

use axum::{Json, extract::State};
use chrono::{DateTime, NaiveDate, NaiveDateTime, Utc};
use serde::Serialize;
use strum::VariantNames;
use utoipa::ToSchema;

use super::{
    App, Reply,
    request::{self, Query, invalid},
};
use crate::{
    config::parse_duration,
    envelope::Code,
    gateway::Gateway,
    store::{Filter, RUNNING, Record, SUCCESS},
    text::clip,
    trust::{Caller, Role, Scope},
};

const FILTERS: &str = "skill, caller, project, on_behalf_of, status, conversation_id, parent_id, idempotency_key, \
                       executed, in_doubt, arg.NAME, since, until, limit and cursor";
const MOST_FILTERS: usize = 64;

#[derive(Default, Serialize, ToSchema)]
pub struct Records {
    /// Newest first. A page can be short, so go on until `next_cursor` is null.
    items: Vec<Record>,
    next_cursor: Option<String>,
}

/// Search the audit log
///
/// Every filter that is given must hold. `arg.NAME=VALUE` matches an argument: `arg.order=81` finds `81` and `"81"`.
#[utoipa::path(
    get, path = "/audit", tag = "records",
    params(
        ("skill" = Option<String>, Query, description = "A name or a tool name"),
        ("caller" = Option<String>, Query),
        ("project" = Option<String>, Query),
        ("on_behalf_of" = Option<String>, Query),
        ("status" = Option<String>, Query, description = "`running`, `success` or an error code"),
        ("conversation_id" = Option<String>, Query),
        ("parent_id" = Option<String>, Query),
        ("idempotency_key" = Option<String>, Query),
        ("executed" = Option<bool>, Query, description = "False for refusals, replays and dry runs"),
        ("in_doubt" = Option<bool>, Query, description = "Possible writes that wait to be resolved"),
        ("since" = Option<String>, Query, description = "Inclusive: an RFC 3339 time, a UTC date, or an age such as 2h"),
        ("until" = Option<String>, Query, description = "Exclusive, in the same forms"),
        ("limit" = Option<u32>, Query, description = "50 by default, and at most 1,000"),
        ("cursor" = Option<String>, Query, description = "The `next_cursor` of the page before"),
    ),
    responses((status = 200, description = "One page of the records that the caller may read", body = Records)),
)]
pub async fn search_records(
    State(gateway): App,
    caller: Caller,
    Query(pairs): Query<Vec<(String, String)>>,
) -> Reply<Json<Records>> {
    caller.require_any(&[Role::Agent, Role::Auditor])?;
    let (mut filter, limit) = filter(pairs)?;
    if let Some(entry) = filter.skill.as_ref().and_then(|name| Some(gateway.loader.catalog().find(name)?.name.clone()))
    {
        filter.skill = Some(entry);
    }
    let confined = match caller.scope(Role::Auditor) {
        Scope::All => None,
        Scope::Project(project) => Some((&mut filter.project, project)),
        Scope::Own(name) => Some((&mut filter.caller, name)),
    };
    if confined.is_some_and(|(asked, own)| asked.get_or_insert_with(|| own.into()) != own) {
        return Ok(Json(Records::default()));
    }
    let (mut items, has_more) = gateway.store.search(&filter, limit as usize).await?;
    let next_cursor = items.last().filter(|_| has_more).map(|last| last.id.clone());
    items.retain(|record| may_read(&gateway, &caller, record));
    Ok(Json(Records { items, next_cursor }))
}

/// An allow list hides a skill's records too, except the caller's own refusals, which hold nothing of the skill's.
pub fn may_read(gateway: &Gateway, caller: &Caller, record: &Record) -> bool {
    let is_own_refusal = *record.caller == *caller.name && record.status == Code::Forbidden.as_str();
    caller.may_read(Role::Auditor, &record.caller, &record.project)
        && record
            .skill
            .as_ref()
            .is_none_or(|skill| caller.allows(skill) || gateway.builtins.has(skill) || is_own_refusal)
}

/// A filter that is mistyped is refused: ignoring it would pass off every record as a match.
fn filter(pairs: Vec<(String, String)>) -> Reply<(Filter, u32)> {
    let (mut filter, mut limit) = (Filter::default(), None);
    if pairs.len() > MOST_FILTERS {
        return Err(invalid(format!("A search may have {MOST_FILTERS} filters.")));
    }
    for (position, (name, value)) in pairs.iter().enumerate() {
        let wrong = |accepted: &str| invalid(format!("`{name}` must be {accepted}; got \"{}\".", clip(value, 60)));
        let flag = || value.to_lowercase().parse().map(Some).map_err(|_| wrong("true or false"));
        let time = || time(value).map(Some).ok_or_else(|| wrong("like 2026-03-01T09:00:00Z, 2026-03-01 or 2h"));
        let text = Some(value.clone());
        if pairs[..position].iter().any(|(earlier, _)| earlier == name) {
            return Err(invalid(format!("`{}` is given twice. A filter takes one value.", clip(name, 60))));
        }
        match name.as_str() {
            "skill" => filter.skill = text,
            "caller" => filter.caller = text,
            "project" => filter.project = text,
            "on_behalf_of" => filter.on_behalf_of = text,
            "conversation_id" => filter.conversation_id = text,
            "parent_id" => filter.parent_id = text,
            "idempotency_key" => filter.idempotency_key = text,
            "status" if [RUNNING, SUCCESS].iter().chain(Code::VARIANTS).any(|it| it == value) => filter.status = text,
            "status" => return Err(wrong(&format!("{RUNNING}, {SUCCESS} or one of {}", Code::VARIANTS.join(", ")))),
            "executed" => filter.executed = flag()?,
            "in_doubt" => filter.in_doubt = flag()?,
            "since" => filter.since = time()?,
            "until" => filter.until = time()?,
            "limit" => limit = Some(value.parse().map_err(|_| wrong("a whole number"))?),
            "cursor" if value.is_empty() => {}
            "cursor" => filter.before_id = Some(request::cursor(value)?),
            _ => match name.strip_prefix("arg.").filter(|argument| !argument.is_empty()) {
                Some(argument) => filter.arguments.push((argument.into(), value.clone())),
                None => return Err(invalid(format!("`{}` is not a filter. They are {FILTERS}.", clip(name, 60)))),
            },
        }
    }
    Ok((filter, request::limit(limit)?))
}

fn time(text: &str) -> Option<DateTime<Utc>> {
    // An offset's `+` arrives as a space unless the client escaped it.
    let with_plus = text.rsplit_once(' ').map(|(time, offset)| format!("{time}+{offset}"));
    let zoned =
        [Some(text), with_plus.as_deref()].into_iter().flatten().find_map(|it| DateTime::parse_from_rfc3339(it).ok());
    let utc = || text.parse::<NaiveDateTime>().ok().or_else(|| text.parse::<NaiveDate>().ok()?.and_hms_opt(0, 0, 0));
    // A bare number could be an age or a Unix time.
    let age = || parse_duration(text).ok().filter(|_| text.parse::<f64>().is_err());
    zoned.map(|time| time.to_utc()).or_else(|| Some(utc()?.and_utc())).or_else(|| Some(Utc::now() - age()?))
}
