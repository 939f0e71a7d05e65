//! Stores what has happened beside calls, for the event feed.

use serde_json::Value;

use super::{Result, Store, dialect::Dialect};

/// Something that has happened. It holds names and ids, and never a user's arguments, results or notes, so that
/// erasure has nothing to remove from it.
#[derive(Default)]
pub struct NewEvent<'a> {
    /// Such as `skill.disabled`.
    pub kind: &'a str,
    /// The caller who did it, or `None` if the gateway did.
    pub by: Option<&'a str>,
    /// `None` if it concerns every project.
    pub project: Option<&'a str>,
    pub skill: Option<&'a str>,
    /// A JSON object.
    pub details: Value,
}

/// Adds an event inside the transaction that makes it true, so that neither is committed without the other.
macro_rules! append_event {
    ($pool:ident, $transaction:ident, $event:expr) => {{
        let event: &$crate::store::events::NewEvent = $event;
        let sql = concat!(
            "INSERT INTO events (id, write_number, at_ms, type, done_by, project, skill, details) VALUES ($1, 0, ",
            now_ms!(),
            ", $2, $3, $4, $5, $6)"
        );
        let query = sqlx::query(sql).bind(uuid::Uuid::now_v7().to_string()).bind(event.kind).bind(event.by);
        query.bind(event.project).bind(event.skill).bind(event.details.to_string()).execute(&mut *$transaction).await?;
    }};
}
pub(super) use append_event;

impl Store {
    /// Adds an event about something that is not in the database.
    pub async fn record_event(&self, event: &NewEvent<'_>) -> Result<()> {
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            append_event!(pool, transaction, event);
            transaction.commit().await
        })
    }
}
