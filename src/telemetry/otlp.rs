//! Writes OTLP's `ExportTraceServiceRequest`, as protobuf or as JSON.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::finished_span::{AttributeValue, FinishedSpan};

const SCOPE_NAME: &str = "skillgate";
// These two are values of OTLP's `SpanKind` and `StatusCode`.
const KIND_INTERNAL: u64 = 1;
const STATUS_ERROR: u64 = 2;

/// The attributes that describe the gateway itself, such as `service.name`.
pub type Resource = BTreeMap<String, String>;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Encoding {
    Protobuf,
    Json,
}

impl Encoding {
    pub fn content_type(self) -> &'static str {
        match self {
            Self::Protobuf => "application/x-protobuf",
            Self::Json => "application/json",
        }
    }

    /// Whether a collector's answer of success says that it has rejected some of the spans.
    pub fn reports_rejected_spans(self, answer: &[u8]) -> bool {
        match self {
            // The answer's first field holds a message after its length, and the first field of that is the count. A
            // count of zero is left out.
            Self::Protobuf => answer.strip_prefix(&[0x0a]).is_some_and(|rest| {
                let length_bytes = rest.iter().take_while(|byte| **byte >= 0x80).count() + 1;
                matches!(rest.get(length_bytes..), Some([0x08, 1..=255, ..]))
            }),
            Self::Json => serde_json::from_slice::<Value>(answer).is_ok_and(|answer| {
                let count = &answer["partialSuccess"]["rejectedSpans"];
                !count.is_null() && *count != 0 && *count != "0"
            }),
        }
    }

    pub fn encode(self, resource: &Resource, spans: &[FinishedSpan]) -> Vec<u8> {
        let resource = resource.iter().map(|(key, text)| (key, AttributeValue::Text(text.clone())));
        match self {
            Self::Protobuf => {
                let resource = Message::default().each(1, resource.map(|(key, it)| protobuf_attribute(key, &it)));
                let scope = Message::default().bytes(1, SCOPE_NAME);
                let scope_spans = Message::default().bytes(1, scope).each(2, spans.iter().map(protobuf_span));
                let resource_spans = Message::default().bytes(1, resource).bytes(2, scope_spans);
                Message::default().bytes(1, resource_spans).0
            }
            Self::Json => {
                let attributes: Value = resource.map(|(key, value)| json_attribute(key, &value)).collect();
                let spans: Value = spans.iter().map(json_span).collect();
                let scope_spans = json!([{"scope": {"name": SCOPE_NAME}, "spans": spans}]);
                let resource_spans = json!([{"resource": {"attributes": attributes}, "scopeSpans": scope_spans}]);
                json!({"resourceSpans": resource_spans}).to_string().into()
            }
        }
    }
}

fn json_span(span: &FinishedSpan) -> Value {
    json!({
        "traceId": format!("{:032x}", span.trace.trace_id),
        "spanId": format!("{:016x}", span.trace.span_id),
        "traceState": span.trace.state.as_deref().unwrap_or_default(),
        "parentSpanId": span.parent_id.map(|id| format!("{id:016x}")).unwrap_or_default(),
        "name": span.name,
        "kind": KIND_INTERNAL,
        "startTimeUnixNano": span.started.to_string(),
        "endTimeUnixNano": span.ended.to_string(),
        "attributes": span.attributes.iter().map(|(key, value)| json_attribute(key, value)).collect::<Value>(),
        "droppedAttributesCount": span.dropped_attributes,
        "status": if span.is_error { json!({"code": STATUS_ERROR}) } else { json!({}) },
    })
}

fn json_attribute(key: &str, value: &AttributeValue) -> Value {
    let value = match value {
        AttributeValue::Text(text) => json!({"stringValue": text}),
        AttributeValue::Flag(flag) => json!({"boolValue": flag}),
        AttributeValue::Count(count) => json!({"intValue": count.to_string()}),
    };
    json!({"key": key, "value": value})
}

/// The fields have the numbers of OTLP's `trace.proto`, and the same order as in [`json_span`], which names them.
fn protobuf_span(span: &FinishedSpan) -> Message {
    Message::default()
        .bytes(1, span.trace.trace_id.to_be_bytes())
        .bytes(2, span.trace.span_id.to_be_bytes())
        .each(3, span.trace.state.as_deref())
        .each(4, span.parent_id.map(u64::to_be_bytes))
        .bytes(5, &span.name)
        .integer(6, KIND_INTERNAL)
        .fixed64(7, span.started)
        .fixed64(8, span.ended)
        .each(9, span.attributes.iter().map(|(key, value)| protobuf_attribute(key, value)))
        .integer(10, span.dropped_attributes as u64)
        .bytes(15, Message::default().integer(3, if span.is_error { STATUS_ERROR } else { 0 }))
}

fn protobuf_attribute(key: &str, value: &AttributeValue) -> Message {
    let value = match value {
        AttributeValue::Text(text) => Message::default().bytes(1, text),
        AttributeValue::Flag(flag) => Message::default().integer(2, u64::from(*flag)),
        AttributeValue::Count(count) => Message::default().integer(3, *count),
    };
    Message::default().bytes(1, key).bytes(2, value)
}

/// A protobuf message that is being written. Each field starts with its number and, in the low three bits, its type.
#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn integer(self, field: u64, value: u64) -> Self {
        self.varint(field << 3).varint(value)
    }

    fn fixed64(self, field: u64, value: u64) -> Self {
        self.varint(field << 3 | 1).raw(&value.to_le_bytes())
    }

    /// Writes bytes, a text or a nested message.
    fn bytes(self, field: u64, value: impl AsRef<[u8]>) -> Self {
        self.varint(field << 3 | 2).varint(value.as_ref().len() as u64).raw(value.as_ref())
    }

    /// Writes a repeated or an optional field.
    fn each(self, field: u64, values: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        values.into_iter().fold(self, |message, value| message.bytes(field, value))
    }

    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.raw(&[value as u8])
    }

    fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
