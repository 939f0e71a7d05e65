//! All the records of a search, a page at a time: as one stream, or for a client that follows the log.

use std::sync::Arc;

use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use serde_json::Value;

use super::{
    Log, Reply,
    search::{Follow, Search},
};
use crate::{
    gateway::Gateway,
    store::{Filter, Record},
    trust::Caller,
};

const PAGE: usize = 1000;
const COLUMNS: [&str; 28] = [
    "started_at",
    "id",
    "skill",
    "version",
    "revision",
    "caller",
    "project",
    "on_behalf_of",
    "conversation_id",
    "parent_id",
    "idempotency_key",
    "reason",
    "status",
    "executed",
    "cached",
    "in_doubt",
    "replay_of",
    "attempts",
    "duration_ms",
    "arguments",
    "repairs",
    "normalized",
    "result",
    "result_is_digest",
    "error",
    "approval",
    "resolution",
    "logs",
];

#[derive(Clone, Copy, PartialEq, strum::EnumString, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Format {
    Jsonl,
    Csv,
}

impl Format {
    pub fn media_type(self) -> &'static str {
        if self == Self::Csv { "text/csv; charset=utf-8" } else { "application/x-ndjson" }
    }

    fn write(self, records: &[Record], is_first: bool) -> Vec<u8> {
        if self == Self::Jsonl {
            let line = |record| serde_json::to_string(record).expect("a record is JSON") + "\n";
            return records.iter().map(line).collect::<String>().into();
        }
        // Excel reads UTF-8 only after a byte-order mark.
        let start = if is_first { format!("\u{FEFF}{}\r\n", COLUMNS.join(",")) } else { String::new() };
        // Quotes around all text, for spreadsheets that split at semicolons too.
        let mut builder = csv::WriterBuilder::new();
        let mut table = builder
            .terminator(csv::Terminator::CRLF)
            .quote_style(csv::QuoteStyle::NonNumeric)
            .from_writer(start.into_bytes());
        for record in records {
            let mut fields = serde_json::json!(record);
            table.write_record(COLUMNS.map(|column| cell(fields[column].take()))).expect("memory takes every row");
        }
        table.into_inner().expect("memory takes every row")
    }
}

/// Text that a spreadsheet would run as a formula gets an apostrophe before it.
fn cell(value: Value) -> String {
    match value {
        Value::String(text)
            if text.starts_with(['\t', '\r'])
                || text.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']) =>
        {
            format!("'{text}")
        }
        other => crate::template::text_of(other),
    }
}

/// The records that were written after a cursor, in the order of their writes.
#[derive(Serialize)]
pub struct Followed {
    items: Vec<Record>,
    next_cursor: String,
    /// Whether the next page is ready now.
    has_more: bool,
}

impl Log<'_> {
    pub async fn follow(self, filter: &Filter, from: Follow, limit: usize) -> Reply<Followed> {
        let store = &self.gateway.store;
        let (mut items, cursor) = match (from, self.confine(filter)) {
            (Follow::After(cursor), Some(filter)) => store.follow(&filter, cursor, limit).await?,
            _ => (Vec::new(), store.end_of_log().await?),
        };
        items.retain(|record| self.may_read(record));
        Ok(Followed { items, next_cursor: cursor.to_string(), has_more: cursor.has_more() })
    }
}

/// The first page is read at once, so that its failure is an ordinary error. A later one breaks the stream off.
pub async fn stream(
    gateway: Arc<Gateway>,
    caller: Caller,
    search: Search,
    format: Format,
) -> Reply<impl Stream<Item = Reply<Vec<u8>>>> {
    let left = search.limit.unwrap_or(usize::MAX);
    let pages = stream::try_unfold(
        (gateway, caller, Some(search.filter), left, true),
        move |(gateway, caller, filter, left, is_first)| async move {
            let Some(mut filter) = filter.filter(|_| left > 0) else { return Ok(None) };
            let page = Log::of(&gateway, &caller)?.search(&filter, left.min(PAGE)).await?;
            filter.cursor = page.next_cursor;
            let (next, left) = (filter.cursor.is_some().then_some(filter), left - page.items.len());
            Ok(Some((format.write(&page.items, is_first), (gateway, caller, next, left, false))))
        },
    );
    let mut pages = Box::pin(pages);
    let first = pages.next().await.transpose()?;
    Ok(stream::iter(first.map(Ok)).chain(pages))
}
