//! What the gateway tells monitoring systems: Prometheus metrics and OpenTelemetry traces.

pub mod metrics;
mod otlp;
mod trace;

use std::sync::Arc;

use metrics::Metrics;
use otlp::SpanExporter;
pub use trace::{Span, TraceContext};

use crate::{config::Config, skill::Skill, store::Record};

pub struct Telemetry {
    pub metrics: Metrics,
    exporter: Option<SpanExporter>,
    /// The fraction of new traces that are exported. A trace that a caller started keeps the caller's choice.
    sample_rate: f64,
}

impl Telemetry {
    pub fn start(config: &Config, replica: &str) -> anyhow::Result<Arc<Self>> {
        let exporter = SpanExporter::start(&config.telemetry, replica)?;
        Ok(Arc::new(Self { metrics: Metrics::default(), exporter, sample_rate: config.telemetry.sample }))
    }

    /// Starts the span of a new call, in its caller's trace or else in a new one. Returns `None` when there is neither
    /// a trace to pass on nor an exporter.
    pub fn start_span(&self, caller: Option<&TraceContext>) -> Option<Span> {
        match (caller, &self.exporter) {
            (None, None) => None,
            // A span that is never exported would leave a gap in the trace, so the skill gets the caller's own context.
            (Some(caller), None) => Some(Span::new(caller.clone(), None)),
            (Some(caller), Some(_)) => Some(Span::new(caller.child(), Some(caller.span_id))),
            (None, Some(_)) => Some(Span::new(TraceContext::new(fastrand::f64() < self.sample_rate), None)),
        }
    }

    /// Counts a call that has ended, and exports its span. `skill` is `None` when the call named no skill that serves.
    pub fn finish_call(&self, record: &Record, skill: Option<&Skill>, span: Option<&Span>) {
        self.metrics.count_call(record, skill);
        if let (Some(exporter), Some(span)) = (&self.exporter, span.filter(|span| span.trace.is_sampled)) {
            exporter.send(record, skill, span);
        }
    }

    /// Sends the spans that are still waiting.
    pub async fn stop(&self) {
        if let Some(exporter) = &self.exporter {
            exporter.flush().await;
        }
    }
}
