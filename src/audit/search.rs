//! Parses the query string of an audit search, and accepts times in the forms that people type.

use std::time::Duration;

use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime, Utc};
use strum::VariantNames;

use super::{AuditResult, format::ExportFormat};
use crate::{
    config::parse_duration,
    envelope::{Code, Failure},
    store::{self, FollowCursor, RUNNING, RecordFilter, SUCCESS},
    text::{clip, is_in},
};

/// The accepted names, as the error for an unknown one lists them.
const FILTER_NAMES: &str = "skill, version, caller, project, on_behalf_of, status, outcome, conversation_id, parent_id, \
    idempotency_key, policy, budget, executed, in_doubt, error, cached, retried, known_skill, invalid_argument, \
    repaired_argument, repeats_of, arg.NAME, since, until, ended_since, order, limit, cursor, follow, as_of and format";
const MAX_FILTERS: usize = 64;

/// A parsed search: which records are wanted, and how they are to be delivered.
#[derive(Default)]
pub struct AuditSearch {
    pub filter: RecordFilter,
    pub limit: Option<usize>,
    pub delivery: Delivery,
    /// The length of each period in the statistics. Other searches ignore it.
    pub interval: Option<Duration>,
}

/// How the records of a search reach the client.
#[derive(Default)]
pub enum Delivery {
    /// The client gets one page of JSON, with a cursor for the next.
    #[default]
    Page,
    /// The client downloads all the records as one file.
    Export(ExportFormat),
    /// The client polls for records as they are written.
    Follow(FollowFrom),
}

/// The point from which a client follows the log.
pub enum FollowFrom {
    Now,
    After(FollowCursor),
}

impl AuditSearch {
    /// Refuses an unknown or repeated filter. Ignoring a mistyped one would present every record as a match.
    pub fn parse(pairs: &[(String, String)]) -> AuditResult<Self> {
        let mut search = Self::default();
        if pairs.len() > MAX_FILTERS {
            return Err(Failure::invalid(format!("A search may have {MAX_FILTERS} filters.")));
        }
        for (position, (name, value)) in pairs.iter().enumerate() {
            if pairs[..position].iter().any(|(earlier, _)| earlier == name) {
                return Err(Failure::invalid(format!(
                    "`{}` is given twice. A filter takes one value.",
                    clip(name, 60)
                )));
            }
            search.set(name, value)?;
        }
        if pairs.iter().any(|(name, _)| name == "follow")
            && let Some((other, _)) = pairs.iter().find(|(name, _)| is_in("order cursor as_of format", name))
        {
            return Err(Failure::invalid(format!(
                "`follow` has an order and a cursor of its own; leave out `{other}`."
            )));
        }
        Ok(search)
    }

    pub fn page_size(&self) -> usize {
        self.limit.unwrap_or(50).min(1000)
    }

    fn set(&mut self, name: &str, value: &str) -> AuditResult<()> {
        let must_be =
            |accepted: &str| Failure::invalid(format!("`{name}` must be {accepted}; got \"{}\".", clip(value, 60)));
        let flag = || value.to_lowercase().parse().map(Some).map_err(|_| must_be("true or false"));
        let time = || {
            parse_time(value).map(Some).ok_or_else(|| must_be("like 2h, yesterday, 2026-03-01 or 2026-03-01T09:00:00Z"))
        };
        let follow_cursor =
            || value.parse().map_err(|_| must_be("a `next_cursor` from `follow=now` or a page after it"));
        let (filter, text) = (&mut self.filter, Some(value.to_owned()));
        match name {
            "skill" => filter.skill = text,
            "version" => filter.version = text,
            "caller" => filter.caller = text,
            "project" => filter.project = text,
            "on_behalf_of" => filter.on_behalf_of = text,
            "conversation_id" => filter.conversation_id = text,
            "parent_id" => filter.parent_id = text,
            "idempotency_key" => filter.idempotency_key = text,
            "policy" => filter.policy = text,
            "budget" => filter.budget = text,
            "status" if statuses().any(|status| status == value) => filter.status = text,
            "status" => return Err(must_be(&format!("one of {}", statuses().collect::<Vec<_>>().join(", ")))),
            "executed" => filter.executed = flag()?,
            "in_doubt" => filter.in_doubt = flag()?,
            "outcome" => {
                let accepted = "succeeded, failed, in_doubt, running or not_run";
                filter.outcome = Some(value.parse().map_err(|_| must_be(accepted))?);
            }
            "error" => filter.is_error = flag()?,
            "cached" => filter.cached = flag()?,
            "retried" => filter.retried = flag()?,
            "known_skill" => filter.known_skill = flag()?,
            "invalid_argument" => filter.invalid_argument = text,
            "repaired_argument" => filter.repaired_argument = text,
            "repeats_of" => filter.repeats_of = text,
            "since" => filter.since = time()?,
            "until" => filter.until = time()?,
            "ended_since" => filter.ended_since = time()?,
            "order" if ["newest", "oldest"].contains(&value) => filter.oldest_first = value == "oldest",
            "order" => return Err(must_be("newest or oldest")),
            "limit" => {
                self.limit =
                    Some(value.parse().ok().filter(|it| *it > 0).ok_or_else(|| must_be("a whole number, at least 1"))?)
            }
            "cursor" if value.is_empty() => {}
            "cursor" => filter.cursor = Some(parse_cursor(value)?),
            "follow" if value == "now" => self.delivery = Delivery::Follow(FollowFrom::Now),
            "follow" => self.delivery = Delivery::Follow(FollowFrom::After(follow_cursor()?)),
            "as_of" => filter.as_of = Some(follow_cursor()?),
            "format" if value == "json" => {}
            "format" => self.delivery = Delivery::Export(value.parse().map_err(|_| must_be("json, jsonl or csv"))?),
            "interval" => self.interval = Some(parse_duration(value).map_err(|_| must_be("like 5m, 1h or 1d"))?),
            _ => match name.strip_prefix("arg.").filter(|argument| !argument.is_empty()) {
                Some(argument) => filter.arguments.push((argument.into(), value.into())),
                None => {
                    return Err(Failure::invalid(format!(
                        "`{}` is not a filter. They are {FILTER_NAMES}.",
                        clip(name, 60)
                    )));
                }
            },
        }
        Ok(())
    }
}

/// Every status that a record can have.
pub fn statuses() -> impl Iterator<Item = &'static str> {
    [SUCCESS, RUNNING].into_iter().chain(Code::VARIANTS.iter().copied())
}

/// Checks a page's cursor, which is the id of the last item on the page before.
pub fn parse_cursor(text: &str) -> AuditResult<String> {
    let id = uuid::Uuid::try_parse(text)
        .map_err(|_| Failure::invalid("`cursor` must be the `next_cursor` of an earlier page."))?;
    Ok(id.to_string())
}

/// Reads RFC 3339, a date with or without a time, `today`, `yesterday`, or an age such as `2h`. A time that has no
/// offset is in UTC.
fn parse_time(text: &str) -> Option<DateTime<Utc>> {
    let (text, now) = (text.trim(), store::now());
    // An offset's `+` arrives as a space unless the client escaped it.
    let with_plus = text.rsplit_once(' ').map(|(time, offset)| format!("{time}+{offset}"));
    let zoned =
        [Some(text), with_plus.as_deref()].into_iter().flatten().find_map(|it| DateTime::parse_from_rfc3339(it).ok());
    let day = match text.to_lowercase().as_str() {
        "today" => Some(now.date_naive()),
        "yesterday" => now.date_naive().pred_opt(),
        _ => text.parse::<NaiveDate>().ok(),
    };
    let date_and_time = |format| NaiveDateTime::parse_from_str(&text.replacen(' ', "T", 1), format).ok();
    let utc = day.map(|day| day.and_time(NaiveTime::MIN)).or(["%FT%T%.f", "%FT%R"].into_iter().find_map(date_and_time));
    // A bare number is refused, because it could be an age or a Unix time.
    let age = text.trim_end_matches(" ago");
    let age = parse_duration(age).ok().filter(|_| age.parse::<f64>().is_err());
    zoned.map(|time| time.to_utc()).or(utc.map(|time| time.and_utc())).or(age.map(|age| now - age))
}
