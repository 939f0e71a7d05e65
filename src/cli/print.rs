//! Prints the commands' output.
//!
//! Records hold text that models and users wrote, so the functions that format it escape every character that could
//! control the terminal or reorder what it shows.

use std::{
    io::{Write, stdout},
    path::Path,
};

use serde_json::Value;

/// Prints `text` as it is, with no escaping. A closed pipe, as under `| head`, is not an error.
pub fn line(text: &str) {
    _ = writeln!(stdout(), "{text}");
}

pub fn json(value: &Value) {
    line(&escape_json(&format!("{value:#}")));
}

/// Formats a value as compact JSON that is safe to print.
pub fn one_line(value: &Value) -> String {
    escape_json(&value.to_string())
}

fn escape_json(json: &str) -> String {
    json.chars().map(|c| if c != '\n' && needs_escape(c) { format!("\\u{:04x}", c as u32) } else { c.into() }).collect()
}

/// Formats a value for a table: short, on one line, and `-` for null.
pub fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        other => plain(&crate::text::clip(&crate::template::text_of(crate::json::JsonText::of(other).view()), 60)),
    }
}

/// Returns `text` on one line, with control characters spelled out.
pub fn plain(text: &str) -> String {
    text.chars().map(|c| if needs_escape(c) { c.escape_default().to_string() } else { c.into() }).collect()
}

/// Whether `c` is a control character, changes the direction of text, separates lines or is a noncharacter.
fn needs_escape(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61C}' | '\u{200E}' | '\u{200F}' | '\u{2028}'..='\u{202E}' | '\u{2066}'..='\u{2069}' | '\u{FFFE}' | '\u{FFFF}')
}

/// Prints the fields named in `columns`, with one row per item.
pub fn table(columns: &[&str], items: &[Value]) {
    let mut rows = vec![columns.iter().map(|column| column.to_uppercase()).collect::<Vec<_>>()];
    rows.extend(items.iter().map(|item| columns.iter().map(|column| cell(&item[column])).collect()));
    self::rows(&rows);
}

/// Prints one page of a list: as JSON, or as a table that is followed by `if_more` when the list goes on.
pub fn page((items, next_cursor): (Vec<Value>, Option<String>), as_json: bool, columns: &[&str], if_more: &str) {
    if as_json {
        return json(&serde_json::json!({"items": items, "next_cursor": next_cursor}));
    }
    table(columns, &items);
    if next_cursor.is_some() {
        eprintln!("{if_more}");
    }
}

/// Prints cells that are safe to print already, in aligned columns.
pub fn rows(rows: &[Vec<String>]) {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or_default();
    // The last column needs no padding, and may be wider than a format can pad.
    let widths: Vec<_> = (0..rows[0].len() - 1).map(width).chain([0]).collect();
    for row in rows {
        let cells: Vec<_> = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        line(cells.join("  ").trim_end());
    }
}

/// Returns the path of a file of the skill at `skill`, relative to the working directory if it is below that.
pub fn path(skill: &str, file: Option<&str>) -> String {
    let skill = Path::new(skill);
    let whole = file.filter(|_| skill.is_dir()).map_or(skill.into(), |file| skill.join(file));
    whole.strip_prefix(std::env::current_dir().unwrap_or_default()).unwrap_or(&whole).display().to_string()
}

pub fn error(error: &anyhow::Error) {
    eprintln!("error: {}", plain(&format!("{error:#}")));
}
