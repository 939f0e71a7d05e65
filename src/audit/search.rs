//! Reads a search as people type it.

use std::time::Duration;

use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime, Utc};
use strum::VariantNames;

use super::{Reply, export::Format};
use crate::{
    config::parse_duration,
    envelope::{Code, Failure},
    store::{self, Filter, FollowCursor, RUNNING, SUCCESS},
    text::{clip, is_in},
};

const FILTERS: &str = "skill, version, caller, project, on_behalf_of, status, conversation_id, parent_id, \
    idempotency_key, executed, in_doubt, arg.NAME, since, until, ended_since, order, limit, cursor, follow, as_of and \
    format";
const MAX_FILTERS: usize = 64;

#[derive(Default)]
pub struct Search {
    pub filter: Filter,
    pub limit: Option<usize>,
    /// Set for an export.
    pub format: Option<Format>,
    /// For statistics.
    pub interval: Option<Duration>,
    /// Set for following the log.
    pub follow: Option<Follow>,
}

/// Where to follow the log from.
pub enum Follow {
    Now,
    After(FollowCursor),
}

impl Search {
    /// A filter that is mistyped is refused: ignoring it would pass off every record as a match.
    pub fn parse(pairs: &[(String, String)]) -> Reply<Self> {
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
        if search.follow.is_some()
            && let Some((other, _)) = pairs.iter().find(|(name, _)| is_in("order cursor as_of format", name))
        {
            return Err(Failure::invalid(format!(
                "`follow` has an order and a cursor of its own; leave out `{other}`."
            )));
        }
        Ok(search)
    }

    /// The size of a page.
    pub fn page(&self) -> usize {
        self.limit.unwrap_or(50).min(1000)
    }

    fn set(&mut self, name: &str, value: &str) -> Reply<()> {
        let wrong =
            |accepted: &str| Failure::invalid(format!("`{name}` must be {accepted}; got \"{}\".", clip(value, 60)));
        let flag = || value.to_lowercase().parse().map(Some).map_err(|_| wrong("true or false"));
        let time =
            || time(value).map(Some).ok_or_else(|| wrong("like 2h, yesterday, 2026-03-01 or 2026-03-01T09:00:00Z"));
        let follow_cursor = || value.parse().map_err(|_| wrong("a `next_cursor` from `follow=now` or a page after it"));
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
            "status" if statuses().any(|status| status == value) => filter.status = text,
            "status" => return Err(wrong(&format!("one of {}", statuses().collect::<Vec<_>>().join(", ")))),
            "executed" => filter.executed = flag()?,
            "in_doubt" => filter.in_doubt = flag()?,
            "since" => filter.since = time()?,
            "until" => filter.until = time()?,
            "ended_since" => filter.ended_since = time()?,
            "order" if ["newest", "oldest"].contains(&value) => filter.oldest_first = value == "oldest",
            "order" => return Err(wrong("newest or oldest")),
            "limit" => {
                self.limit =
                    Some(value.parse().ok().filter(|it| *it > 0).ok_or_else(|| wrong("a whole number, at least 1"))?)
            }
            "cursor" if value.is_empty() => {}
            "cursor" => filter.cursor = Some(cursor(value)?),
            "follow" if value == "now" => self.follow = Some(Follow::Now),
            "follow" => self.follow = Some(Follow::After(follow_cursor()?)),
            "as_of" => filter.as_of = Some(follow_cursor()?),
            "format" if value == "json" => {}
            "format" => self.format = Some(value.parse().map_err(|_| wrong("json, jsonl or csv"))?),
            "interval" => self.interval = Some(parse_duration(value).map_err(|_| wrong("like 5m, 1h or 1d"))?),
            _ => match name.strip_prefix("arg.").filter(|argument| !argument.is_empty()) {
                Some(argument) => filter.arguments.push((argument.into(), value.into())),
                None => {
                    return Err(Failure::invalid(format!("`{}` is not a filter. They are {FILTERS}.", clip(name, 60))));
                }
            },
        }
        Ok(())
    }
}

pub fn statuses() -> impl Iterator<Item = &'static str> {
    [SUCCESS, RUNNING].into_iter().chain(Code::VARIANTS.iter().copied())
}

/// A page's cursor, which is the id of its last item.
pub fn cursor(text: &str) -> Reply<String> {
    let id = uuid::Uuid::try_parse(text)
        .map_err(|_| Failure::invalid("`cursor` must be the `next_cursor` of an earlier page."))?;
    Ok(id.to_string())
}

/// In UTC, unless it says otherwise.
fn time(text: &str) -> Option<DateTime<Utc>> {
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
    let clock = |format| NaiveDateTime::parse_from_str(&text.replacen(' ', "T", 1), format).ok();
    let utc = day.map(|day| day.and_time(NaiveTime::MIN)).or(["%FT%T%.f", "%FT%R"].into_iter().find_map(clock));
    // A bare number could be an age or a Unix time.
    let age = text.trim_end_matches(" ago");
    let age = parse_duration(age).ok().filter(|_| age.parse::<f64>().is_err());
    zoned.map(|time| time.to_utc()).or(utc.map(|time| time.and_utc())).or(age.map(|age| now - age))
}
