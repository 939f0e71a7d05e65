//! `skillgate audit`: searches, exports and follows the records of a running gateway.

use std::{
    io::{ErrorKind, Write, stdout},
    num::NonZeroUsize,
    time::Duration,
};

use anyhow::{Context, Result};
use clap::Args;
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use super::{
    print,
    remote::{RemoteGateway, given_filters},
};
use crate::json::first_non_null;

const COLUMNS: [&str; 9] =
    ["started_at", "id", "skill", "caller", "status", "executed", "decided_by", "duration_ms", "arguments"];
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const DEFAULT_LIMIT: usize = 20;

#[derive(Args)]
pub struct AuditCommand {
    /// Show this one record in full
    id: Option<String>,
    /// Only calls of this skill
    #[arg(long)]
    skill: Option<String>,
    /// Only calls by this caller
    #[arg(long)]
    caller: Option<String>,
    /// Only calls in this project
    #[arg(long)]
    project: Option<String>,
    /// Only calls with this status: running, success or an error code
    #[arg(long)]
    status: Option<String>,
    /// Only calls with this outcome
    #[arg(long, value_parser = ["succeeded", "failed", "in_doubt", "running", "not_run"])]
    outcome: Option<String>,
    /// Only errors and refusals
    #[arg(long)]
    errors: bool,
    /// Only calls in this conversation. With no other filter, the conversation is printed as a timeline
    #[arg(long, value_name = "ID")]
    conversation_id: Option<String>,
    /// Only the steps and nested calls of this call
    #[arg(long, value_name = "ID")]
    parent_id: Option<String>,
    /// Only calls for this end user
    #[arg(long, value_name = "USER")]
    on_behalf_of: Option<String>,
    /// Only calls with this idempotency key
    #[arg(long, value_name = "KEY")]
    idempotency_key: Option<String>,
    /// Only calls that this policy matched
    #[arg(long, value_name = "NAME")]
    policy: Option<String>,
    /// Only calls that have spent from this budget
    #[arg(long, value_name = "NAME")]
    budget: Option<String>,
    /// Only calls that ran, or only those that did not
    #[arg(long, value_name = "BOOL")]
    executed: Option<bool>,
    /// Only writes that wait to be resolved
    #[arg(long)]
    in_doubt: bool,
    /// Only calls with this value of an argument, such as order=81. Repeat it for several
    #[arg(long, value_name = "NAME=VALUE")]
    arg: Vec<String>,
    /// Only calls since this time, date or age: 2026-03-01T09:00:00Z, 2026-03-01 or 2h
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// Only calls before this time, date or age
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
    /// The most records to print [default: 20, or all in an export and with --follow --since]
    #[arg(long)]
    limit: Option<NonZeroUsize>,
    /// Export every matching record in this format
    #[arg(long, value_parser = ["jsonl", "csv"], conflicts_with_all = ["json", "follow", "cases"])]
    format: Option<String>,
    /// Keep printing calls as they end
    #[arg(long, short, conflicts_with_all = ["until", "cases"])]
    follow: bool,
    /// Print routed questions and their calls as eval cases, with suggestions for the manifests
    #[arg(long)]
    cases: bool,
    /// Count all the calls that fit, by what became of them
    #[arg(long, conflicts_with_all = ["id", "limit", "format", "follow", "cases"])]
    totals: bool,
    /// Print whole records as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    remote: RemoteGateway,
}

impl AuditCommand {
    pub async fn run(self) -> Result<()> {
        let remote = &self.remote;
        if let Some(id) = &self.id {
            print::json(&remote.send(remote.request(Method::GET, &["invocations", id])?).await?);
            return Ok(());
        }
        let named = [
            ("skill", self.skill),
            ("caller", self.caller),
            ("project", self.project),
            ("status", self.status),
            ("outcome", self.outcome),
            ("error", self.errors.then(|| "true".into())),
            ("conversation_id", self.conversation_id),
            ("parent_id", self.parent_id),
            ("on_behalf_of", self.on_behalf_of),
            ("idempotency_key", self.idempotency_key),
            ("policy", self.policy),
            ("budget", self.budget),
            ("executed", self.executed.map(|executed| executed.to_string())),
            ("in_doubt", self.in_doubt.then(|| "true".into())),
            ("since", self.since),
            ("until", self.until),
        ];
        let mut filters = given_filters(named);
        for pair in &self.arg {
            let (name, value) = pair.split_once('=').context("--arg takes NAME=VALUE, such as order=81")?;
            filters.push((format!("arg.{name}"), value.into()));
        }
        let limit = self.limit.map_or(DEFAULT_LIMIT, usize::from);
        if self.totals {
            let totals = remote.send(remote.request(Method::GET, &["audit", "totals"])?.query(&filters)).await?;
            print_totals(&totals, self.json);
            return Ok(());
        } else if self.follow {
            return follow(remote, &filters, self.limit, self.json).await;
        } else if self.cases || self.format.is_some() {
            let request = remote.request(Method::GET, if self.cases { &["audit", "cases"] } else { &["audit"] })?;
            let request = request.query(&filters).query(&[("limit", self.limit)]).query(&[("format", &self.format)]);
            return if self.cases {
                remote.send(request).await.map(|it| print_cases(&it))
            } else {
                export(remote, request).await
            };
        } else if let ([(name, id)], false, None) = (&filters[..], self.json, self.limit)
            && name == "conversation_id"
        {
            return remote.send(remote.request(Method::GET, &["conversations", id])?).await.map(print_timeline);
        }
        let (items, next_cursor) = remote.list("audit", &filters, limit).await?;
        let items = if self.json { items } else { items.into_iter().map(for_table).collect() };
        let if_more = "There are older records. Raise --limit to see them, or count them with --totals.";
        print::page((items, next_cursor), self.json, &COLUMNS, if_more);
        Ok(())
    }
}

/// Copies the approver's name to the top level of a record, where the table looks for its columns.
fn with_decided_by(mut record: Value) -> Value {
    record["decided_by"] = first_non_null(&record, &["approval", "requested_approval"])["decided_by"].clone();
    record
}

fn for_table(record: Value) -> Value {
    let mut record = with_decided_by(record);
    record["status"] = status_with_doubt(&record);
    record
}

/// An error's code alone would read as if the write had done nothing.
fn status_with_doubt(record: &Value) -> Value {
    match record["status"].as_str() {
        Some(status) if record["in_doubt"] == true => format!("{status} (in doubt)").into(),
        _ => record["status"].clone(),
    }
}

fn print_totals(totals: &Value, as_json: bool) {
    if as_json {
        return print::json(totals);
    }
    print::table(&["calls", "succeeded", "failed", "in_doubt", "running", "not_run"], std::slice::from_ref(totals));
    if totals["truncated"] == true {
        let time = print::cell(&totals["counted_since"]);
        eprintln!("The count was cut short at {time}. Add --skill to narrow it, or count the rest with --until.");
    }
}

async fn export(remote: &RemoteGateway, request: RequestBuilder) -> Result<()> {
    let mut response = remote.send_streaming(request).await?;
    while let Some(chunk) = response.chunk().await.context("the export broke off")? {
        match stdout().write_all(&chunk) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => break,
            written => written?,
        }
    }
    Ok(())
}

/// Takes a cursor for the end of the log, prints the records before it, and then polls for those written after it. The
/// cursor alone divides the two, so no record is missed because clocks differ.
async fn follow(
    remote: &RemoteGateway,
    filters: &[(String, String)],
    limit: Option<NonZeroUsize>,
    as_json: bool,
) -> Result<()> {
    let wants_running = filters.iter().any(|(name, _)| name == "status");
    // This returns false once nobody reads the output.
    let print = |records: &[Value]| {
        let shown = records.iter().filter(|record| wants_running || record["status"] != crate::store::RUNNING);
        shown.cloned().map(if as_json { with_decided_by } else { for_table }).all(|record| {
            let cells = || COLUMNS.map(|column| print::cell(&record[column])).join("  ");
            writeln!(stdout(), "{}", if as_json { print::one_line(&record) } else { cells() }).is_ok()
        })
    };
    let start = read_page(remote, filters, &[("follow", "now")]).await?;
    let mut cursor = start.next_cursor.context("the gateway cannot be followed")?;
    // `since` only says where to start. An age such as `2h` moves on while the pages are read, and a call that ends
    // later may have started before it.
    let without_since: Vec<_> = filters.iter().filter(|(name, _)| name != "since").cloned().collect();

    if limit.is_none() && without_since.len() < filters.len() {
        let (mut filters, mut last_id) = (filters, None::<String>);
        loop {
            let position =
                [("as_of", &*cursor), ("order", "oldest"), ("cursor", last_id.as_deref().unwrap_or_default())];
            let page = read_page(remote, filters, &position).await?;
            if !print(&page.items) {
                return Ok(());
            } else if page.next_cursor.is_none() {
                break;
            }
            (filters, last_id) = (&without_since, page.next_cursor);
        }
    } else {
        let filters = [filters, &[("as_of".into(), cursor.clone())]].concat();
        let (mut latest, _) = remote.list("audit", &filters, limit.map_or(DEFAULT_LIMIT, usize::from)).await?;
        latest.reverse();
        if !print(&latest) {
            return Ok(());
        }
    }
    loop {
        match read_page(remote, &without_since, &[("follow", &cursor)]).await {
            Ok(page) if !print(&page.items) => return Ok(()),
            Ok(page) => {
                cursor = page.next_cursor.unwrap_or(cursor);
                if page.has_more {
                    continue;
                }
            }
            // The cursor is kept, so the next poll returns whatever was missed, as during a restart of the gateway.
            Err(error) => print::error(&error),
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// One page of `GET /audit`. Only a page of `follow` has `has_more`.
#[derive(serde::Deserialize)]
struct Page {
    #[serde(deserialize_with = "crate::json::exact::list")]
    items: Vec<Value>,
    next_cursor: Option<String>,
    #[serde(default)]
    has_more: bool,
}

async fn read_page(remote: &RemoteGateway, filters: &[(String, String)], position: &[(&str, &str)]) -> Result<Page> {
    let request = remote.request(Method::GET, &["audit"])?.query(filters).query(position).query(&[("limit", 1000)]);
    remote.send_streaming(request).await?.json().await.context("the reply is not a page of records")
}

fn print_timeline(mut timeline: Value) {
    let row = |event: &mut Value| match event["type"].as_str() {
        Some("question") => {
            json!({"time": event["asked_at"], "what": "question", "status": event["candidates"], "text": event["query"]})
        }
        _ => {
            let skill = format!(
                "{}{}",
                if event["parent_id"].is_null() { "" } else { "  " },
                event["skill"].as_str().unwrap_or("-")
            );
            json!({"time": event["started_at"], "id": event["id"], "what": skill, "status": status_with_doubt(event), "text": event["arguments"]})
        }
    };
    let rows: Vec<_> = timeline["events"].as_array_mut().into_iter().flatten().map(row).collect();
    print::table(&["time", "id", "what", "status", "text"], &rows);
    if timeline["truncated"] == true {
        eprintln!("There are older records. Export them with --format jsonl.");
    }
}

/// Prints the cases and suggestions as YAML, which `skillgate eval --cases` reads as it is.
fn print_cases(lessons: &Value) {
    print::line("cases:");
    lessons["cases"]
        .as_array()
        .into_iter()
        .flatten()
        .for_each(|case| print::line(&format!("  - {}", print::one_line(case))));
    print::line("suggestions:");
    for (skill, suggestions) in lessons["suggestions"].as_object().into_iter().flatten() {
        print::line(&format!("  {}: {}", print::one_line(&skill.as_str().into()), print::one_line(suggestions)));
    }
}
