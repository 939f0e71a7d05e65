//! `skillgate approvals`: lists, shows and decides the approvals of a running gateway.

use anyhow::Result;
use clap::{Args, Subcommand};
use reqwest::Method;
use serde_json::{Value, json};

use super::{print, remote::RemoteGateway};
use crate::{approval::safe_display, json::JsonText, template::text_of};

const MAX_LISTED: usize = 1000;
/// The most files in a summary. It says when there are more.
const MAX_SUMMARY_FILES: usize = 10;
/// The most characters of one name or value in a summary. The summary says when it has left some out.
const MAX_SUMMARY_CHARS: usize = 500;
/// The width at which the lines of a summary are wrapped.
const LINE_WIDTH: usize = 80;

#[derive(Args)]
pub struct ApprovalsCommand {
    #[command(subcommand)]
    action: Option<ApprovalsAction>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    remote: RemoteGateway,
}

#[derive(Subcommand)]
enum ApprovalsAction {
    /// List approvals, newest first. This is the default
    List {
        /// Only approvals with this status: pending, approved, denied, used or expired
        #[arg(long, default_value = "pending")]
        status: String,
        /// List approvals of every status
        #[arg(long, conflicts_with = "status")]
        all: bool,
    },
    /// Show one approval with all its arguments
    Show {
        /// The approval's id
        id: String,
    },
    /// Approve a call. It runs once, when its caller repeats it
    Approve(DecisionArgs),
    /// Deny a call
    Deny(DecisionArgs),
}

#[derive(Args)]
struct DecisionArgs {
    /// The approval's id
    id: String,
    /// A note for the call's record. After a denial the model sees it too
    #[arg(long)]
    note: Option<String>,
}

impl ApprovalsCommand {
    pub async fn run(self) -> Result<()> {
        let remote = &self.remote;
        let (verb, DecisionArgs { id, note }) =
            match self.action.unwrap_or(ApprovalsAction::List { status: "pending".into(), all: false }) {
                ApprovalsAction::Approve(decision) => ("approve", decision),
                ApprovalsAction::Deny(decision) => ("deny", decision),
                ApprovalsAction::Show { id } => {
                    print_in_full(remote.send(remote.request(Method::GET, &["approvals", &id])?).await?);
                    return Ok(());
                }
                ApprovalsAction::List { status, all } => {
                    let filter = (!all).then(|| ("status".into(), status));
                    let (items, next_cursor) = remote.list("approvals", filter.as_slice(), MAX_LISTED).await?;
                    if self.json {
                        print_json(&json!({"items": items, "next_cursor": next_cursor}));
                    } else if items.is_empty() {
                        eprintln!("There are no such approvals.");
                    } else {
                        print::line(&items.iter().map(summary).collect::<Vec<_>>().join("\n\n"));
                    }
                    return Ok(());
                }
            };
        let approval =
            remote.send(remote.request(Method::POST, &["approvals", &id, verb])?.json(&json!({"note": note}))).await?;
        if self.json {
            print_json(&approval);
        } else {
            print::line(&summary(&approval));
        }
        Ok(())
    }
}

/// Prints JSON in which every character of the caller's text is visible.
fn print_json(value: &Value) {
    print::line(&format!("{value:#}").lines().map(safe_display::for_terminal).collect::<Vec<_>>().join("\n"));
}

/// Prints an approval with nothing left out. The short arguments come last, where they stay on the screen however long
/// the others are.
fn print_in_full(mut approval: Value) {
    if let Some(fields) = approval.as_object_mut()
        && let Some(mut arguments) = fields.shift_remove("arguments")
    {
        safe_display::put_long_fields_first(&mut arguments);
        fields.insert("arguments".into(), arguments);
    }
    print_json(&approval);
}

/// Describes an approval with a heading, and then a line for each fact, file and argument. The short arguments come
/// last, where they stay on the screen.
fn summary(approval: &Value) -> String {
    let [id, status, skill] = ["id", "status", "skill"].map(|field| text_of(JsonText::of(&approval[field]).view()));
    let mut lines = vec![safe_display::for_terminal(&format!("{id}  {status}  {skill}"))];
    let mut add = |indent: &str, name: &str, value: &str| {
        let [(name, name_is_cut), (value, value_is_cut)] = [name, value].map(shortened);
        lines.push(wrapped(&safe_display::for_terminal(&format!("{indent}{name}: {value}"))));
        if name_is_cut || value_is_cut {
            lines.push(safe_display::for_terminal(&format!("{indent}  See all of it: skillgate approvals show {id}")));
        }
    };
    for field in ["caller", "on_behalf_of", "project", "policies", "expires_at", "decided_by", "note", "reason"] {
        if !approval[field].is_null() {
            add("  ", field, &approval[field].to_string());
        }
    }
    let files = approval["files"].as_array().map_or(&[][..], Vec::as_slice);
    if !files.is_empty() {
        add("  ", "files", "to open one, run skillgate download ID");
    }
    for file in files.iter().take(MAX_SUMMARY_FILES) {
        add("    ", "id", file["id"].as_str().unwrap_or_default());
        for field in ["name", "media_type", "size"] {
            add("      ", field, &file[field].to_string());
        }
        add("      ", "sha256", file["sha256"].as_str().unwrap_or_default());
    }
    if files.len() > MAX_SUMMARY_FILES {
        add("    ", &format!("{} more", files.len() - MAX_SUMMARY_FILES), &format!("skillgate approvals show {id}"));
    }
    let mut rows = safe_display::rows(JsonText::of(&approval["arguments"]).view());
    rows.sort_by_key(|row| !row.is_long);
    add("  ", "arguments", if rows.is_empty() { "none" } else { "" });
    for row in rows {
        add("    ", &row.name, &row.value);
    }
    lines.join("\n")
}

/// Cuts the text to `MAX_SUMMARY_CHARS`, and returns whether anything was left out.
fn shortened(text: &str) -> (String, bool) {
    match text.char_indices().nth(MAX_SUMMARY_CHARS) {
        Some((end, _)) => (format!("{}… ({} more characters)", &text[..end], text[end..].chars().count()), true),
        None => (text.into(), false),
    }
}

/// Wraps a long line and marks each continuation. If the terminal wrapped it, part of a value could look like another
/// argument.
fn wrapped(line: &str) -> String {
    const CONTINUED: &str = "      | ";
    let (mut lines, mut column) = (String::new(), 0);
    for character in line.trim_end().chars() {
        // No character is wider than two columns, and none before U+1100 is wider than one.
        let width = if character < '\u{1100}' { 1 } else { 2 };
        if column + width > LINE_WIDTH {
            lines.extend(["\n", CONTINUED]);
            column = CONTINUED.len();
        }
        lines.push(character);
        column += width;
    }
    lines
}
