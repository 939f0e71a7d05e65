//! The file formats in which records are exported.

use std::collections::HashMap;

use crate::{
    json::{JsonText, JsonView},
    store::Record,
};

const CSV_COLUMNS: [&str; 33] = [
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
    "policies",
    "budgets",
    "requested_approval",
    "usage",
    "forwarded_key",
];

#[derive(Clone, Copy, PartialEq, strum::EnumString, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum ExportFormat {
    Jsonl,
    Csv,
}

impl ExportFormat {
    pub fn media_type(self) -> &'static str {
        if self == Self::Csv { "text/csv; charset=utf-8" } else { "application/x-ndjson" }
    }

    /// Encodes one page of records. In CSV, the first page starts with the header row.
    pub(super) fn encode(self, records: &[Record], is_first_page: bool) -> Vec<u8> {
        if self == Self::Jsonl {
            let line = |record| serde_json::to_string(record).expect("a record is JSON") + "\n";
            return records.iter().map(line).collect::<String>().into();
        }
        // Excel reads UTF-8 only after a byte-order mark.
        let start = if is_first_page { format!("\u{FEFF}{}\r\n", CSV_COLUMNS.join(",")) } else { String::new() };
        // All text is quoted, because some spreadsheets also split fields at semicolons.
        let mut builder = csv::WriterBuilder::new();
        let mut table = builder
            .terminator(csv::Terminator::CRLF)
            .quote_style(csv::QuoteStyle::NonNumeric)
            .from_writer(start.into_bytes());
        for record in records {
            let fields = JsonText::of(record);
            let fields: HashMap<_, _> = fields.view().entries().collect();
            let cells = CSV_COLUMNS.map(|column| fields.get(column).copied().map(csv_cell).unwrap_or_default());
            table.write_record(cells).expect("memory takes every row");
        }
        table.into_inner().expect("memory takes every row")
    }
}

/// Formats a value for CSV. Text that a spreadsheet would run as a formula gets an apostrophe before it.
fn csv_cell(value: JsonView) -> String {
    match value.as_text() {
        Some(text)
            if text.starts_with(['\t', '\r'])
                || text.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']) =>
        {
            format!("'{text}")
        }
        _ => crate::template::text_of(value),
    }
}
