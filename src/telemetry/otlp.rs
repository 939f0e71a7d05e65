//! Exports spans to a collector, as OTLP over HTTP in its JSON encoding. A background task sends them in batches, so no
//! call waits for the collector.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use percent_encoding::percent_decode_str;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

use super::Span;
use crate::{client, config, skill::Skill, store::Record, text::clip};

/// Spans that arrive while this many are waiting are dropped.
const MAX_QUEUED_SPANS: usize = 8192;
const MAX_BATCH_SPANS: usize = 512;
/// After a batch that was not full, the task waits this long for more spans to gather.
const BATCH_DELAY: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(5);
// These two are values of OTLP's `SpanKind` and `StatusCode`.
const KIND_INTERNAL: u8 = 1;
const STATUS_ERROR: u8 = 2;

pub struct SpanExporter(mpsc::Sender<ExportJob>);

enum ExportJob {
    Span(Value),
    /// Asks to be told when the spans that were queued before it have been sent or dropped.
    Flush(oneshot::Sender<()>),
}

impl SpanExporter {
    /// Returns `None` when no endpoint is set, either in the settings or in OpenTelemetry's environment variable.
    pub fn start(settings: &config::Telemetry, replica: &str) -> Result<Option<Self>> {
        let from_environment = |name| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
        let from_setting =
            |setting: &Option<config::SecretString>| setting.as_ref().map(|value| value.expose().to_owned());
        let Some(base) = from_setting(&settings.otlp_endpoint).or(from_environment("OTEL_EXPORTER_OTLP_ENDPOINT"))
        else {
            return Ok(None);
        };
        let url = client::endpoint_url(&base, "v1/traces").context("`telemetry.otlp_endpoint` is not a URL")?;
        let headers =
            from_setting(&settings.otlp_headers).or(from_environment("OTEL_EXPORTER_OTLP_HEADERS")).unwrap_or_default();
        let headers =
            parse_headers(&headers).context("`telemetry.otlp_headers` must read like name=value,other=value")?;
        let client = client::builder_for(&url).default_headers(headers).timeout(TIMEOUT).build()?;
        let resource = json!({"attributes": attributes([
            ("service.name", Some(&*settings.service_name)),
            ("service.version", Some(env!("CARGO_PKG_VERSION"))),
            ("service.instance.id", Some(replica)),
        ])});

        let (sender, mut queue) = mpsc::channel(MAX_QUEUED_SPANS);
        tokio::spawn(async move {
            let (mut batch, mut is_failing) = (Vec::new(), false);
            while queue.recv_many(&mut batch, MAX_BATCH_SPANS).await > 0 {
                let (mut spans, mut flushes) = (Vec::new(), Vec::new());
                for job in batch.drain(..) {
                    match job {
                        ExportJob::Span(span) => spans.push(span),
                        ExportJob::Flush(done) => flushes.push(done),
                    }
                }
                let (count, scope) = (spans.len(), json!({"scope": {"name": "skillgate"}, "spans": spans}));
                let request = client
                    .post(url.clone())
                    .json(&json!({"resourceSpans": [{"resource": resource, "scopeSpans": [scope]}]}));
                if count > 0 {
                    let error = request.send().await.and_then(|response| response.error_for_status()).err();
                    // Only the first failure of an outage is logged.
                    if let (false, Some(error)) = (std::mem::replace(&mut is_failing, error.is_some()), error) {
                        tracing::warn!(error = %error.without_url(), "cannot send spans; dropping them meanwhile");
                    }
                }
                flushes.into_iter().for_each(|done| _ = done.send(()));
                if count < MAX_BATCH_SPANS {
                    tokio::time::sleep(BATCH_DELAY).await;
                }
            }
        });
        Ok(Some(Self(sender)))
    }

    /// Queues the span of a call that has ended. Its attributes follow OpenTelemetry's GenAI conventions for
    /// `execute_tool`. Arguments, results and error messages are left out, and stay in the audit log.
    pub fn send(&self, record: &Record, skill: Option<&Skill>, span: &Span) {
        let Ok(permit) = self.0.try_reserve() else { return };
        let nanos =
            |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos().to_string();
        let (description, attempts) = (skill.map(|skill| clip(&skill.description, 300)), record.attempts.to_string());
        let mut fields = attributes([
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
        ]);
        fields.push(json!({"key": "skillgate.attempts", "value": {"intValue": attempts}}));
        fields.push(json!({"key": "skillgate.executed", "value": {"boolValue": record.executed}}));
        permit.send(ExportJob::Span(json!({
            "traceId": format!("{:032x}", span.trace.trace_id),
            "spanId": format!("{:016x}", span.trace.span_id),
            "parentSpanId": span.parent_id.map(|id| format!("{id:016x}")).unwrap_or_default(),
            "traceState": span.trace.state.as_deref().unwrap_or_default(),
            "name": skill.map_or("execute_tool".into(), |skill| format!("execute_tool {}", skill.name)),
            "kind": KIND_INTERNAL,
            "startTimeUnixNano": nanos(span.started),
            "endTimeUnixNano": nanos(SystemTime::now()),
            "attributes": fields,
            "status": if record.error.is_some() { json!({"code": STATUS_ERROR}) } else { json!({}) },
        })));
    }

    /// Waits up to [`TIMEOUT`] for the queued spans to be sent. It does not wait if the queue is full.
    pub async fn flush(&self) {
        let (done, flushed) = oneshot::channel();
        if self.0.try_send(ExportJob::Flush(done)).is_ok() {
            _ = tokio::time::timeout(TIMEOUT, flushed).await;
        }
    }
}

/// Builds OTLP string attributes, leaving out those that have no value.
fn attributes<'a>(pairs: impl IntoIterator<Item = (&'a str, Option<&'a str>)>) -> Vec<Value> {
    pairs.into_iter().filter_map(|(key, text)| Some(json!({"key": key, "value": {"stringValue": text?}}))).collect()
}

/// Parses the format of `OTEL_EXPORTER_OTLP_HEADERS`: `name=value` pairs between commas, with percent-encoded values.
fn parse_headers(text: &str) -> Option<HeaderMap> {
    let header = |pair: &str| {
        let (name, value) = pair.split_once('=')?;
        let value = HeaderValue::from_bytes(&percent_decode_str(value.trim()).collect::<Vec<_>>());
        Some((HeaderName::try_from(name.trim()).ok()?, value.ok()?))
    };
    text.split(',').filter(|pair| !pair.trim().is_empty()).map(header).collect()
}
