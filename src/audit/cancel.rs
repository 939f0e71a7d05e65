//! Cancels a call by the id of its record, and waits until the record says so.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{AuditLog, AuditResult};
use crate::{
    envelope::{Code, Failure},
    store::Record,
    trust::Role,
};

const POLL_INTERVAL: Duration = Duration::from_millis(25);
/// A replica that has not answered within this long is probably gone. Its calls end when their leases do.
const MAX_WAIT: Duration = Duration::from_secs(10);

impl AuditLog<'_> {
    /// Cancels a waiting call or a running read, and returns its record. Cancelling it again changes nothing. A request
    /// that names an end user asks as that user.
    pub async fn cancel(self, id: &str, on_behalf_of: Option<&str>) -> AuditResult<Record> {
        self.caller.require(Role::Agent)?;
        let record = self.find(id).await?;
        let is_own = self.caller.principal(record.on_behalf_of.as_deref()) == record.principal();
        let is_for_another_user = on_behalf_of.is_some() && on_behalf_of != record.on_behalf_of.as_deref();
        if is_for_another_user || !is_own && !self.caller.has(Role::Admin) {
            return Err(Failure::new(Code::Forbidden, "Only whoever made a call, or an admin, may cancel it."));
        } else if !record.is_running() {
            return as_cancelled(record);
        } else if let Some(parent) = record.parent_id {
            return Err(Failure::invalid(format!("This call is a part of {parent}. Cancel that one."))
                .with("parent_id", parent));
        }
        if self.caller.has(Role::Admin) {
            // The event comes first, so that no disconnect or crash can leave the cancellation without it.
            self.gateway.store.record_cancel_request(&record, &self.caller.name).await?;
        }
        drop(record);

        let mut is_granted = self.gateway.calls.cancellations.cancel_anywhere(id).await?;
        let gives_up = Instant::now() + MAX_WAIT;
        let message = loop {
            let record = self.find(id).await?;
            if !record.is_running() {
                return as_cancelled(record);
            } else if is_granted == Some(false) {
                break "The call may write and has started, so it runs on to its end. Its record will have the result.";
            } else if Instant::now() >= gives_up {
                break "The replica that has this call has not confirmed that it is cancelled. Ask again, or read its record.";
            }
            sleep(POLL_INTERVAL).await;
            if is_granted.is_none() {
                is_granted = self.gateway.store.is_cancel_granted(id).await?;
            }
        };
        Err(Failure::new(Code::InProgress, message).with("invocation_id", id))
    }
}

fn as_cancelled(record: Record) -> AuditResult<Record> {
    if record.status == Code::Cancelled.as_str() {
        return Ok(record);
    }
    let message = format!("The call has already ended, as `{}`, so it cannot be cancelled.", record.status);
    Err(Failure::invalid(message).with("status", record.status))
}
