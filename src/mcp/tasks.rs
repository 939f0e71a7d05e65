//! MCP's tasks extension. A task is a call's record, under the same id, so any replica can answer for it.

use chrono::{DateTime, SecondsFormat, TimeDelta, Utc};
use rmcp::{
    ErrorData,
    model::{CreateTaskResult, DetailedTask, Task, TaskPayload, TaskStatus},
};

use super::{
    client::{Client, internal, protocol_error},
    tool_result,
};
use crate::{
    audit::AuditLog,
    envelope::{Code, Envelope, Failure},
    gateway::Gateway,
    result,
    store::{self, Record},
    text::clip,
};

const POLL_INTERVAL_MS: u64 = 500;

/// The task for a call that was answered `in_progress`, unless what is in progress is not this principal's to follow.
pub async fn of_running_call(gateway: &Gateway, client: &Client, envelope: &Envelope) -> Option<CreateTaskResult> {
    let failure = envelope.error.as_ref().filter(|failure| failure.code == Code::InProgress)?;
    let record = find(gateway, client, failure.invocation_id()?).await.ok()?;
    Some(CreateTaskResult::new(task_of(gateway, &record)))
}

pub async fn get(gateway: &Gateway, client: &Client, id: &str) -> Result<DetailedTask, ErrorData> {
    let mut record = find(gateway, client, id).await?;
    let task = task_of(gateway, &record);
    if record.is_running() {
        return Ok(DetailedTask::new(task, TaskPayload::Working));
    } else if record.status == Code::Cancelled.as_str() {
        return Ok(DetailedTask::new(task, TaskPayload::Cancelled));
    }
    gateway.store.restore_result(&mut record).await.map_err(|error| protocol_error(error.into()))?;
    if record.result_is_digest {
        return Err(protocol_error(result::expired()));
    }
    let result = tool_result::of(gateway, client, gateway.calls.envelope_for_model(record)).await?;
    let result = serde_json::to_value(result).and_then(serde_json::from_value).map_err(internal)?;
    Ok(DetailedTask::new(task, TaskPayload::Completed { result }))
}

/// The protocol wants only an acknowledgement. A write that has started runs on, and its task completes.
pub async fn cancel(gateway: &Gateway, client: &Client, id: &str) -> Result<(), ErrorData> {
    find(gateway, client, id).await?;
    let log = AuditLog::for_caller(gateway, &client.origin.caller).map_err(protocol_error)?;
    match log.cancel(id, None).await {
        Err(failure) if !matches!(failure.code, Code::InProgress | Code::InvalidRequest) => {
            Err(protocol_error(failure))
        }
        _ => Ok(()),
    }
}

/// Only the principal that made a call has its task, even if others may read its record.
pub async fn find(gateway: &Gateway, client: &Client, id: &str) -> Result<Record, ErrorData> {
    let log = AuditLog::for_caller(gateway, &client.origin.caller).map_err(protocol_error)?;
    match log.find(id).await {
        Ok(record) if record.principal() == client.origin.principal() => Ok(record),
        Err(failure) if failure.code != Code::NotFound => Err(protocol_error(failure)),
        _ => Err(protocol_error(Failure::new(Code::NotFound, format!("This caller has no task `{}`.", clip(id, 64))))),
    }
}

fn task_of(gateway: &Gateway, record: &Record) -> Task {
    let text = |time: DateTime<Utc>| time.to_rfc3339_opts(SecondsFormat::Millis, true);
    let ended = record.duration_ms.map(|ms| record.started_at + TimeDelta::milliseconds(ms as i64));
    let (created, updated) = (record.started_at, ended.unwrap_or_else(store::now));
    let retention = &gateway.settings.config().retention;
    let lifetime = retention.within_records(retention.results);
    let mut task = Task::new(&record.id, TaskStatus::Working, text(created), text(updated));
    task.status_message = record.progress.as_ref().map(ToString::to_string);
    task.with_ttl_ms(lifetime.as_millis() as u64).with_poll_interval_ms(POLL_INTERVAL_MS)
}
