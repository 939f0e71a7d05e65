//! What the span of a call says about it.

use std::time::SystemTime;

use super::trace::{Span, TraceContext};
use crate::{skill::Skill, store::Record, text::clip};

pub struct FinishedSpan {
    pub trace: TraceContext,
    pub parent_id: Option<u64>,
    pub name: String,
    /// Both times are in nanoseconds since 1970.
    pub started: u64,
    pub ended: u64,
    pub attributes: Vec<(&'static str, AttributeValue)>,
    /// How many attributes were left out to keep within [`AttributeLimits::count`].
    pub dropped_attributes: usize,
    pub is_error: bool,
}

pub enum AttributeValue {
    Text(String),
    Count(u64),
    Flag(bool),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct AttributeLimits {
    pub count: usize,
    pub value_chars: usize,
}

impl FinishedSpan {
    /// The attributes follow OpenTelemetry's GenAI conventions for `execute_tool`. Arguments, results and error
    /// messages are left out, and stay in the audit log.
    pub fn of_call(record: &Record, skill: Option<&Skill>, span: &Span, limits: AttributeLimits) -> Self {
        let description = skill.map(|skill| clip(&skill.description, 300));
        let texts = [
            ("gen_ai.operation.name", Some("execute_tool")),
            ("gen_ai.tool.name", record.skill.as_deref()),
            ("gen_ai.tool.type", Some("function")),
            ("gen_ai.tool.description", description.as_deref()),
            ("gen_ai.tool.call.id", Some(&record.id)),
            ("gen_ai.conversation.id", record.conversation_id.as_deref()),
            ("error.type", record.error.as_ref().map(|failure| failure.code.as_str())),
            ("skillgate.caller", Some(&record.caller)),
            ("skillgate.project", Some(&record.project)),
            ("skillgate.revision", record.revision.as_deref()),
        ];
        let cut = |text: &str| AttributeValue::Text(text.chars().take(limits.value_chars).collect());
        let mut attributes: Vec<_> = texts.into_iter().filter_map(|(key, text)| Some((key, cut(text?)))).collect();
        attributes.push(("skillgate.attempts", AttributeValue::Count(record.attempts.into())));
        attributes.push(("skillgate.executed", AttributeValue::Flag(record.executed)));
        if let Some(usage) = &record.usage {
            attributes.push(("gen_ai.usage.input_tokens", AttributeValue::Count(usage.tokens.input_tokens)));
            attributes.push(("gen_ai.usage.output_tokens", AttributeValue::Count(usage.tokens.output_tokens)));
        }
        let dropped_attributes = attributes.len().saturating_sub(limits.count);
        attributes.truncate(limits.count);
        Self {
            trace: span.trace.clone(),
            parent_id: span.parent_id,
            name: skill.map_or("execute_tool".into(), |skill| format!("execute_tool {}", skill.name)),
            started: unix_nanos(span.started),
            ended: unix_nanos(SystemTime::now()),
            attributes,
            dropped_attributes,
            is_error: record.error.is_some(),
        }
    }
}

fn unix_nanos(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
}
