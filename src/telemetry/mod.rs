//! What the gateway tells monitoring systems: Prometheus metrics and OpenTelemetry traces.

pub mod metrics;
mod otlp;
mod trace;

use std::sync::Arc;

use metrics::Metrics;
use otlp::Exporter;
pub use trace::{Span, Trace};

use crate::{config::Config, skill::Skill, store::Record};

pub struct Telemetry {
    pub metrics: Metrics,
    exporter: Option<Exporter>,
    sample: f64,
}

impl Telemetry {
    pub fn start(config: &Config, replica: &str) -> anyhow::Result<Arc<Self>> {
        let exporter = Exporter::start(&config.telemetry, replica)?;
        Ok(Arc::new(Self { metrics: Metrics::default(), exporter, sample: config.telemetry.sample }))
    }

    /// The place of a new call in its caller's trace, or in a new one.
    pub fn begin(&self, caller: Option<&Trace>) -> Option<Span> {
        match (caller, &self.exporter) {
            (None, None) => None,
            // A span that is never sent would break the chain, so the skill gets the caller's own.
            (Some(caller), None) => Some(Span::new(caller.clone(), None)),
            (Some(caller), Some(_)) => Some(Span::new(caller.child(), Some(caller.span_id))),
            (None, Some(_)) => Some(Span::new(Trace::new(fastrand::f64() < self.sample), None)),
        }
    }

    /// `skill` is `None` when the call named none that serves.
    pub fn end(&self, record: &Record, skill: Option<&Skill>, span: Option<&Span>) {
        self.metrics.called(record, skill);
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
