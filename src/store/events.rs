//! Stores what has happened beside calls. `feed/` reads it, together with the calls that have finished.

use serde_json::Value;

use super::{Result, Store, dialect::Dialect};

/// Something that has happened. It holds names and ids, and never a user's arguments, results or notes, so that
/// erasure has nothing to remove from it.
#[derive(Default)]
pub struct NewEvent<'a> {
    /// One of [`EVENT_TYPES`](super::event_types::EVENT_TYPES), such as `skill.disabled`.
    pub kind: &'a str,
    /// The caller who did it, or `None` if the gateway did.
    pub by: Option<&'a str>,
    /// `None` if it concerns every project.
    pub project: Option<&'a str>,
    pub skill: Option<&'a str>,
    /// A JSON object.
    pub details: Value,
}

/// The call, approval or budget that an event is about.
pub(super) struct Subject<'a> {
    /// The event's id, which is made from the subject's. An event that is added twice is so stored once.
    pub event_id: String,
    /// The caller and the end user whose call or approval it is.
    pub caller: Option<&'a str>,
    pub on_behalf_of: Option<&'a str>,
}

/// Adds an event inside the transaction that makes it true, so that neither is committed without the other.
macro_rules! append_event {
    ($transaction:ident, $event:expr) => {{
        let event_id = $crate::store::clock::new_id().to_string();
        let subject = $crate::store::events::Subject { event_id, caller: None, on_behalf_of: None };
        $crate::store::events::append_event_about!($transaction, subject, $event);
    }};
}
pub(super) use append_event;

/// The same for an event that has a [`Subject`].
macro_rules! append_event_about {
    ($transaction:ident, $subject:expr, $event:expr) => {{
        use $crate::store::values::storable;
        let subject: $crate::store::events::Subject = $subject;
        let event: &$crate::store::events::NewEvent = $event;
        debug_assert!($crate::store::event_types::EVENT_TYPES.contains(&event.kind), "EVENT_TYPES lacks {}", event.kind);
        let sql = concat!(
            "INSERT INTO events (id, type, done_by, project, skill, caller, on_behalf_of, details, write_number, at_ms)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, ",
            write_number!(),
            ", ",
            now_ms!(),
            ") ON CONFLICT (id) DO NOTHING"
        );
        let mut insert = sqlx::query(sql).bind(storable(&subject.event_id)).bind(event.kind);
        for name in [event.by, event.project, event.skill, subject.caller, subject.on_behalf_of] {
            insert = insert.bind(name.map(storable));
        }
        let details = if event.details.is_null() { "{}".into() } else { event.details.to_string() };
        insert.bind(details).execute(&mut *$transaction).await?;
    }};
}
pub(super) use append_event_about;

/// Adds the event `call.$what`, which says that `$by` has done that to the call of `$record`.
macro_rules! append_call_event {
    ($transaction:ident, $record:expr, $what:literal, $by:expr, $details:expr) => {{
        use $crate::store::events::{NewEvent, Subject, append_event_about};
        let record: &$crate::store::record::Record = $record;
        let (caller, on_behalf_of) = (Some(&*record.caller), record.on_behalf_of.as_deref());
        let subject = Subject { event_id: format!("{}.{}", record.id, $what), caller, on_behalf_of };
        let (project, skill) = (Some(&*record.project), record.skill.as_deref());
        let event = NewEvent { kind: concat!("call.", $what), by: $by, project, skill, details: $details };
        append_event_about!($transaction, subject, &event);
    }};
}
pub(super) use append_call_event;

impl Store {
    /// Adds an event about something that is not in the database.
    pub async fn record_event(&self, event: &NewEvent<'_>) -> Result<()> {
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            append_event!(transaction, event);
            transaction.commit().await
        })
    }
}
