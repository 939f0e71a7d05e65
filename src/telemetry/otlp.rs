//! Sends spans to a collector, as OTLP over HTTP in its JSON encoding. No call waits for that.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use percent_encoding::percent_decode_str;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

use super::Span;
use crate::{client, config, skill::Skill, store::Record, text::clip};

/// Further spans are dropped.
const QUEUED: usize = 8192;
const BATCH: usize = 512;
const GATHER: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(5);
const KIND_INTERNAL: u8 = 1;
const STATUS_ERROR: u8 = 2;

pub struct Exporter(mpsc::Sender<Queued>);

enum Queued {
    Span(Value),
    Flush(oneshot::Sender<()>),
}

impl Exporter {
    pub fn start(settings: &config::Telemetry, replica: &str) -> Result<Option<Self>> {
        let standard = |name| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
        let own = |setting: &Option<config::Hidden>| setting.as_ref().map(|value| value.expose().to_owned());
        let Some(base) = own(&settings.otlp_endpoint).or(standard("OTEL_EXPORTER_OTLP_ENDPOINT")) else {
            return Ok(None);
        };
        let url = client::below(&base, "v1/traces").context("`telemetry.otlp_endpoint` is not a URL")?;
        let headers = own(&settings.otlp_headers).or(standard("OTEL_EXPORTER_OTLP_HEADERS")).unwrap_or_default();
        let headers =
            parse_headers(&headers).context("`telemetry.otlp_headers` must read like name=value,other=value")?;
        let client = client::builder_for(&url).default_headers(headers).timeout(TIMEOUT).build()?;
        let resource = json!({"attributes": attributes([
            ("service.name", Some(&*settings.service_name)),
            ("service.version", Some(env!("CARGO_PKG_VERSION"))),
            ("service.instance.id", Some(replica)),
        ])});

        let (sender, mut queue) = mpsc::channel(QUEUED);
        tokio::spawn(async move {
            let (mut batch, mut is_failing) = (Vec::new(), false);
            while queue.recv_many(&mut batch, BATCH).await > 0 {
                let (mut spans, mut flushes) = (Vec::new(), Vec::new());
                for queued in batch.drain(..) {
                    match queued {
                        Queued::Span(span) => spans.push(span),
                        Queued::Flush(done) => flushes.push(done),
                    }
                }
                let (count, scope) = (spans.len(), json!({"scope": {"name": "skillgate"}, "spans": spans}));
                let request = client
                    .post(url.clone())
                    .json(&json!({"resourceSpans": [{"resource": resource, "scopeSpans": [scope]}]}));
                if count > 0 {
                    let error = request.send().await.and_then(|response| response.error_for_status()).err();
                    if let (false, Some(error)) = (std::mem::replace(&mut is_failing, error.is_some()), error) {
                        tracing::warn!(error = %error.without_url(), "cannot send spans; dropping them meanwhile");
                    }
                }
                flushes.into_iter().for_each(|done| _ = done.send(()));
                if count < BATCH {
                    tokio::time::sleep(GATHER).await;
                }
            }
        });
        Ok(Some(Self(sender)))
    }

    /// By the GenAI conventions for `execute_tool`. Arguments, results and messages stay in the audit log.
    pub fn send(&self, record: &Record, skill: Option<&Skill>, span: &Span) {
        let Ok(place) = self.0.try_reserve() else { return };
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
        place.send(Queued::Span(json!({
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

    pub async fn flush(&self) {
        let (done, flushed) = oneshot::channel();
        if self.0.try_send(Queued::Flush(done)).is_ok() {
            _ = tokio::time::timeout(TIMEOUT, flushed).await;
        }
    }
}

fn attributes<'a>(pairs: impl IntoIterator<Item = (&'a str, Option<&'a str>)>) -> Vec<Value> {
    pairs.into_iter().filter_map(|(key, text)| Some(json!({"key": key, "value": {"stringValue": text?}}))).collect()
}

/// As OpenTelemetry's own variable has them: with commas between, and percent-encoded.
fn parse_headers(text: &str) -> Option<HeaderMap> {
    let header = |pair: &str| {
        let (name, value) = pair.split_once('=')?;
        let value = HeaderValue::from_bytes(&percent_decode_str(value.trim()).collect::<Vec<_>>());
        Some((HeaderName::try_from(name.trim()).ok()?, value.ok()?))
    };
    text.split(',').filter(|pair| !pair.trim().is_empty()).map(header).collect()
}
