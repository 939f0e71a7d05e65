//! Reads the event feed on behalf of one caller, showing only what that caller may see.

use std::time::Duration;

use serde::Serialize;
use tokio::time::{Instant, sleep_until};
use utoipa::ToSchema;

use super::{AuditLog, AuditResult};
use crate::{
    envelope::{Code, Failure},
    gateway::Gateway,
    principal::Principal,
    store::{
        Record, RecordFilter, event_types,
        feed::{EventFilter, EventPlace, FeedCursor, FeedEvent},
    },
    trust::{Caller, Role},
};

/// A wait polls the database, ever more slowly, since the next event may come from another replica.
const FIRST_POLL_INTERVAL: Duration = Duration::from_millis(50);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// A request that is still passing over others' events after this long answers with what it has.
const MAX_SEARCH: Duration = Duration::from_secs(5);
/// The store is asked for at least this many events at once, since the caller may see few of them.
const MIN_BATCH: usize = 100;

/// The event feed as one caller may see it.
pub struct EventFeed<'a> {
    log: AuditLog<'a>,
    types: Option<Vec<&'static str>>,
}

#[derive(Serialize, ToSchema)]
pub struct Events {
    /// Oldest first.
    items: Vec<FeedEvent>,
    /// Send it as `after` to get the events after these. It is there also when there are no items.
    next_cursor: String,
    /// Whether the next page may be ready already, so that it should be asked for without a pause.
    has_more: bool,
}

impl Events {
    fn up_to(items: Vec<FeedEvent>, end: &FeedCursor) -> Self {
        Self { items, next_cursor: end.to_string(), has_more: false }
    }
}

/// Some events from the newer end of the feed.
pub struct LatestEvents {
    pub newest_first: Vec<FeedEvent>,
    /// The place from which older ones are listed, if there may be any.
    pub older: Option<EventPlace>,
    end: FeedCursor,
}

impl From<LatestEvents> for Events {
    fn from(latest: LatestEvents) -> Self {
        Self::up_to(latest.newest_first.into_iter().rev().collect(), &latest.end)
    }
}

impl<'a> EventFeed<'a> {
    /// `types` has patterns with commas between them.
    pub fn for_caller(gateway: &'a Gateway, caller: &'a Caller, types: Option<&str>) -> AuditResult<Self> {
        caller.require_any(&[Role::Agent, Role::Approver, Role::Auditor])?;
        let types = types.map(|patterns| event_types::matching(patterns.split(','))).transpose();
        let types = types.map_err(|error| Failure::invalid(format!("`type` is wrong: {error}.")))?;
        Ok(Self { log: AuditLog { gateway, caller }, types })
    }

    /// Returns up to `limit` events after a cursor, after `now`, or from the start. If there is none, it waits for one
    /// until `max_wait` has passed or the gateway is stopping.
    pub async fn after(&self, after: Option<&str>, limit: usize, max_wait: Duration) -> AuditResult<Events> {
        let (Gateway { store, stopping, .. }, filter, started) = (self.log.gateway, self.filter(), Instant::now());
        let mut cursor = match after {
            None => store.start_of_feed().await?,
            Some("now") if max_wait.is_zero() => return Ok(Events::up_to(Vec::new(), &store.end_of_feed().await?)),
            Some("now") => store.end_of_feed().await?,
            Some(text) => text
                .parse()
                .map_err(|_| Failure::invalid("`after` must be `now`, or the `next_cursor` of an earlier page."))?,
        };
        let (mut items, mut pause) = (Vec::new(), FIRST_POLL_INTERVAL);
        loop {
            let mut page =
                store.follow_feed(&filter, &cursor, limit.max(MIN_BATCH)).await?.ok_or_else(foreign_cursor)?;
            if page.has_gap && after.is_none() && started.elapsed() < MAX_SEARCH {
                (cursor, items) = (store.start_of_feed().await?, Vec::new());
                continue;
            } else if page.has_gap {
                return Err(expired_cursor());
            }
            items.extend(page.events.drain(..).filter(|event| self.may_see(event)));
            // A cursor that had more leads only to the end of the writes of an earlier moment.
            let has_more = items.len() > limit || cursor.has_more() || page.cursor.has_more();
            cursor = if items.len() > limit { page.cursor_after(items[limit - 1].place()) } else { page.cursor };
            items.truncate(limit);
            let is_done = match has_more {
                true => items.len() == limit || started.elapsed() >= MAX_SEARCH.max(max_wait),
                false => !items.is_empty() || started.elapsed() >= max_wait,
            };
            if is_done || stopping.is_cancelled() {
                return Ok(Events { items, next_cursor: cursor.to_string(), has_more });
            } else if has_more {
                continue;
            }
            stopping.run_until_cancelled(sleep_until((started + max_wait).min(Instant::now() + pause))).await;
            pause = MAX_POLL_INTERVAL.min(pause.mul_f32(1.5));
        }
    }

    /// Returns the latest `limit` events, or the latest of those before a place.
    pub async fn latest(&self, mut before: Option<EventPlace>, limit: usize) -> AuditResult<LatestEvents> {
        let (store, filter, started) = (&self.log.gateway.store, self.filter(), Instant::now());
        let (end, mut newest_first) = (store.end_of_feed().await?, Vec::new());
        loop {
            let events;
            (events, before) = store.latest_events(&filter, &end, before.as_ref(), limit.max(MIN_BATCH)).await?;
            newest_first.extend(events.into_iter().filter(|event| self.may_see(event)));
            if newest_first.len() > limit {
                newest_first.truncate(limit);
                before = newest_first.last().map(FeedEvent::place);
            }
            if before.is_none() || newest_first.len() == limit || started.elapsed() >= MAX_SEARCH {
                return Ok(LatestEvents { newest_first, older: before, end });
            }
        }
    }

    fn filter(&self) -> EventFilter<'_> {
        let caller = self.log.caller;
        let reads_records = caller.has(Role::Agent) || caller.has(Role::Auditor);
        EventFilter {
            types: self.types.as_deref(),
            calls: self.log.restrict_to_caller(&RecordFilter::default()).filter(|_| reads_records),
            reader: (!caller.has(Role::Admin)).then_some((&caller.project, &caller.name)),
        }
    }

    /// An event about a call or an approval is for those who may read that. Any other is for admins, and for the
    /// auditors of its project. A skill belongs to every project.
    fn may_see(&self, event: &FeedEvent) -> bool {
        let (caller, project) = (self.log.caller, event.project.as_deref());
        let allows_skill = || event.skill.as_ref().is_none_or(|skill| caller.allows(skill));
        let owner = Principal {
            caller: event.caller.as_deref().unwrap_or_default(),
            project: project.unwrap_or_default(),
            on_behalf_of: event.on_behalf_of.as_deref(),
        };
        match event.kind.split_once('.') {
            Some(("call", _)) => self.log.may_read(&Record {
                caller: owner.caller.into(),
                project: owner.project.into(),
                on_behalf_of: event.on_behalf_of.clone(),
                skill: event.skill.clone(),
                status: event.details["status"].as_str().unwrap_or_default().into(),
                ..Record::default()
            }),
            Some(("approval", _)) => caller.may_read(Role::Approver, owner) && allows_skill(),
            _ => {
                let concerns_own_project = project.map_or(event.skill.is_some(), |project| *project == *caller.project);
                (caller.has(Role::Admin) || caller.has(Role::Auditor) && concerns_own_project)
                    && (allows_skill() || self.allows_member_of(event.skill.as_deref()))
            }
        }
    }

    /// What an admin does to a whole collection concerns whoever may see one of its members.
    fn allows_member_of(&self, collection: Option<&str>) -> bool {
        let catalog = self.log.gateway.loader.catalog();
        catalog.entries().iter().any(|entry| entry.collection() == collection && self.log.caller.allows(&entry.name))
    }
}

fn expired_cursor() -> Failure {
    let message = "Events after this cursor have been deleted (`retention.records`). Leave out `after` to go on from the \
                   oldest that is kept.";
    Failure::new(Code::NotFound, message).with("reason", "cursor_expired")
}

fn foreign_cursor() -> Failure {
    let message = "This cursor comes from another database, or from before a restore. Start again without `after`, or with \
                   `after=now`.";
    Failure::new(Code::NotFound, message).with("reason", "cursor_unknown")
}
