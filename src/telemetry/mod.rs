//! What the gateway tells monitoring systems: Prometheus metrics and OpenTelemetry traces.

mod batch;
mod collector;
mod finished_span;
pub mod logging;
pub mod metrics;
mod otlp;
mod sampler;
pub mod settings;
mod trace;
pub mod variables;

use std::{sync::Arc, time::SystemTime};

use batch::BatchQueue;
use collector::Collector;
use finished_span::{AttributeLimits, FinishedSpan};
use metrics::Metrics;
use sampler::Sampler;
use settings::{ExportSettings, TraceSettings};
pub use trace::{Span, TraceContext};
use variables::Variables;

use crate::{config::Config, skill::Skill, store::Record};

pub struct Telemetry {
    pub metrics: Metrics,
    /// Whether `traceparent` and `tracestate` are read from callers and given to skills.
    propagates: bool,
    exporter: Option<Exporter>,
}

struct Exporter {
    sampler: Sampler,
    limits: AttributeLimits,
    queue: BatchQueue<FinishedSpan>,
}

impl Telemetry {
    /// A wrong `telemetry` setting is an error. A wrong `OTEL_` variable is only logged, because a platform often sets
    /// those for all its programs, and the gateway can serve without traces.
    pub fn start(config: &Config, replica: &str) -> anyhow::Result<Arc<Self>> {
        let mut variables = Variables::from_environment();
        let TraceSettings { propagates, export } = TraceSettings::read(&config.telemetry, replica, &mut variables)?;
        variables.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        let exporter = export.and_then(|export| export.map(Exporter::start).transpose()).unwrap_or_else(|error| {
            tracing::error!("no spans are exported: {error:#}");
            None
        });
        Ok(Arc::new(Self { metrics: Metrics::default(), propagates, exporter }))
    }

    /// Starts the span of a new call, in its parent's trace or else in a new one. Returns `None` when there is neither
    /// a trace to pass on nor an exporter.
    pub fn start_span(&self, parent: Option<&TraceContext>) -> Option<Span> {
        let parent = parent.filter(|parent| self.propagates || !parent.is_remote);
        let (trace, parent_id) = match &self.exporter {
            // A span that is never exported would leave a gap in the trace, so the skill gets the caller's own context.
            None => (parent?.clone(), None),
            Some(exporter) => {
                let mut trace = parent.map_or_else(TraceContext::root, TraceContext::child);
                trace.is_sampled = exporter.sampler.samples(trace.trace_id, parent.map(|parent| parent.is_sampled));
                (trace, parent.map(|parent| parent.span_id))
            }
        };
        let traceparent = self.propagates.then(|| trace.traceparent());
        Some(Span { trace, parent_id, started: SystemTime::now(), traceparent })
    }

    /// Counts a call that has ended, and exports its span. `skill` is `None` when the call named no skill that serves.
    pub fn finish_call(&self, record: &Record, skill: Option<&Skill>, span: Option<&Span>) {
        self.metrics.count_call(record, skill);
        if let (Some(exporter), Some(span)) = (&self.exporter, span.filter(|span| span.trace.is_sampled)) {
            exporter.queue.push(|| FinishedSpan::of_call(record, skill, span, exporter.limits));
        }
    }

    /// Sends the spans that are still waiting.
    pub async fn stop(&self) {
        if let Some(exporter) = &self.exporter {
            exporter.queue.stop().await;
        }
    }
}

impl Exporter {
    fn start(settings: ExportSettings) -> anyhow::Result<Self> {
        let queue = BatchQueue::start(settings.batch, Collector::new(settings.collector)?);
        Ok(Self { sampler: settings.sampler, limits: settings.limits, queue })
    }
}
