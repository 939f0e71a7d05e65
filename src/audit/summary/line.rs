//! Words one call as a line of a summary, in three lengths.
//!
//! The gateway's own words come first. All that a model or a skill wrote follows as JSON, with no character that could
//! end the line, hide text, or close a tag that the prompt has put around the summary.

use std::fmt::Write;

use serde_json::Value;

use super::{fit::Forms, kind::State, scan::Entry};
use crate::{
    approval::safe_display::escape_invisible,
    envelope::Code,
    json::{JsonText, JsonView},
    result::{count, outline, outline_in_digest},
    store::{
        Record, SUCCESS,
        approvals::{Approval, ApprovalStatus},
    },
    text::clip,
};

const MAX_NAME_CHARS: usize = 128;

/// What one form of a line may spend on each of its parts.
#[derive(Clone, Copy)]
struct Room {
    arguments: usize,
    /// An open approval is used by sending the same arguments again, so they are worth more room.
    approved_arguments: usize,
    outcome: usize,
    files: usize,
}

const ROOMS: [Room; 3] = [
    Room { arguments: 48, approved_arguments: 48, outcome: 0, files: 0 },
    Room { arguments: 120, approved_arguments: 500, outcome: 120, files: 3 },
    Room { arguments: 500, approved_arguments: 4000, outcome: 500, files: 20 },
];

/// What is stored of an entry beside its state.
pub enum Details {
    /// The record has only those files that are still kept.
    Call {
        record: Box<Record>,
        has_lost_result: bool,
        lost_files: usize,
    },
    Approval(Box<Approval>),
    Unread,
}

impl Details {
    pub fn size(&self) -> usize {
        match self {
            Self::Call { record, .. } => record.size(),
            Self::Approval(approval) => approval.arguments.size(),
            Self::Unread => 0,
        }
    }
}

pub fn forms(entry: &Entry, details: &Details) -> Forms {
    let head = head(entry, details);
    ROOMS.map(|room| match details {
        Details::Call { record, .. } if record.erased => format!("{head} (its data was erased)"),
        Details::Approval(approval) if approval.erased => format!("{head} (its data was erased)"),
        Details::Call { record, has_lost_result, lost_files } => {
            let arguments = record.effective_arguments();
            let arguments = field("args", arguments.view(), room.arguments);
            let lost = if *has_lost_result { " (its result is no longer kept)" } else { "" };
            format!("{head}{lost}{arguments}{}{}", outcome(entry, record, room), files(record, *lost_files, room))
        }
        Details::Approval(approval) => {
            let is_open = matches!(entry.state, State::Asked(ApprovalStatus::Pending | ApprovalStatus::Approved));
            let chars = if is_open { room.approved_arguments } else { room.arguments };
            let note = approval.note.as_ref().map(|note| field("note", JsonText::of(note).view(), room.outcome));
            format!("{head}{}{}", field("args", approval.arguments.view(), chars), note.unwrap_or_default())
        }
        Details::Unread => head.clone(),
    })
}

fn head(entry: &Entry, details: &Details) -> String {
    let elsewhere = if entry.ran_elsewhere { ", outside this conversation" } else { "" };
    let skill = entry.skill.as_deref().map_or("(no skill)".into(), name);
    let mut head = format!("- [{}{elsewhere}] {skill}", state(entry, details));
    let owner = entry.owner.iter().flat_map(|owner| ["caller", "project", "user"].into_iter().zip(owner));
    for (label, value) in [("within", &entry.parent_skill)].into_iter().chain(owner) {
        value.iter().for_each(|value| _ = write!(head, " {label}={}", name(value)));
    }
    head + if entry.state.is_approval() { " approval=" } else { " id=" } + &entry.id
}

fn state(Entry { state, status, .. }: &Entry, details: &Details) -> String {
    let words = match state {
        State::InDoubt => "in doubt: may have taken effect, do not call again",
        State::Running => "still running, do not call again",
        State::Asked(ApprovalStatus::Pending) => "not run, approval pending",
        State::Asked(ApprovalStatus::Approved) => "not run yet, approved: call again with the same arguments",
        State::Asked(ApprovalStatus::Denied) => "not run, approval denied",
        State::Asked(ApprovalStatus::Expired) => "not run, approval expired",
        State::Asked(ApprovalStatus::Used) => "approved and started, outcome no longer kept",
        State::Done => "done",
        State::FoundDone => "done, as an admin found",
        State::DoneWithoutResult => "done, but its result was unusable",
        State::FoundNotDone => "interrupted, and an admin found no effect",
        State::FailedWrite if has_made_writes(details) => "failed partway, its earlier writes stand",
        State::FailedWrite | State::FailedRead => return format!("failed: {}", name(status)),
        State::Replayed => return format!("replay of an earlier call: {}", name(status)),
        State::Read => "read",
        State::DryRun => "dry run, not run",
        State::NotRun => return format!("not run: {}", name(status)),
    };
    words.into()
}

/// Whether the error of a pipeline, or of a skill that calls others, lists a write that took effect.
fn has_made_writes(details: &Details) -> bool {
    let Details::Call { record, .. } = details else { return false };
    let writes = record.error.as_ref().and_then(|failure| failure.writes());
    let took_effect = |write: &Value| write["status"] == SUCCESS || write["status"] == Code::InvalidOutput.as_str();
    writes.is_some_and(|writes| writes.iter().any(took_effect))
}

/// The result or the error's message. A record that was written before the call reached its present state has neither.
fn outcome(entry: &Entry, record: &Record, room: Room) -> String {
    if room.outcome == 0 || record.status != entry.status || matches!(entry.state, State::Running | State::DryRun) {
        return String::new();
    }
    match (&record.error, record.result.view().as_text().filter(|_| record.result_is_digest)) {
        (Some(failure), _) => field("error", JsonText::of(&failure.message).view(), room.outcome),
        (None, Some(digest)) => format!(" result={}", clip(&escape(outline_in_digest(&digest)), room.outcome)),
        (None, None) => field("result", record.result.view(), room.outcome),
    }
}

fn files(record: &Record, lost: usize, room: Room) -> String {
    let mut text = String::new();
    for file in record.files.iter().take(room.files) {
        _ = write!(text, " file={} {}", file.id, quoted(&file.name));
    }
    let unlisted = record.files.len().saturating_sub(room.files);
    for (number, fate) in [(unlisted, "not listed"), (lost, "no longer kept")] {
        if number > 0 {
            _ = write!(text, " ({} {fate})", count(number, "file"));
        }
    }
    text
}

fn field(label: &str, value: JsonView, room: usize) -> String {
    if room == 0 || label == "args" && (value.is_null() || value.json() == "{}") {
        return String::new();
    }
    // An escape takes up to twelve characters, so a value with many is outlined in less room.
    let escaped = |room| escape(&outline(value, room));
    let shown = Some(escaped(room)).filter(|shown| shown.chars().count() <= 2 * room);
    format!(" {label}={}", shown.unwrap_or_else(|| escaped(room / 6)))
}

/// A name is quoted unless it is one plain word. That of an unknown skill is whatever a model wrote.
fn name(text: &str) -> String {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-:.".contains(&byte));
    if is_plain && (1..=MAX_NAME_CHARS).contains(&text.len()) { text.into() } else { quoted(text) }
}

fn quoted(text: &str) -> String {
    escape(JsonText::of(&clip(text, MAX_NAME_CHARS)).json())
}

fn escape(json: &str) -> String {
    escape_invisible(json).replace('<', r"\u003c")
}
