//! Reads and writes the `traceparent` and `tracestate` headers of W3C Trace Context.

use std::{sync::Arc, time::SystemTime};

const MAX_STATE_BYTES: usize = 512;

/// Identifies one span of a distributed trace.
#[derive(Debug, Clone, PartialEq)]
pub struct TraceContext {
    pub trace_id: u128,
    pub span_id: u64,
    pub is_sampled: bool,
    /// Whether the span is a caller's, as opposed to that of another call in this gateway.
    pub is_remote: bool,
    /// The `tracestate` header, which is passed on unchanged.
    pub state: Option<Arc<str>>,
}

/// The span of one call.
pub struct Span {
    pub trace: TraceContext,
    pub parent_id: Option<u64>,
    pub started: SystemTime,
    /// The `traceparent` header that the skill and its upstream get, unless propagation is turned off.
    pub traceparent: Option<String>,
}

impl TraceContext {
    /// Starts a new trace, which is not sampled until a sampler has chosen it.
    pub fn root() -> Self {
        let (trace_id, span_id) = (fastrand::u128(1..), fastrand::u64(1..));
        Self { trace_id, span_id, is_sampled: false, is_remote: false, state: None }
    }

    /// Returns `None` for a malformed `traceparent`, so that the call starts a new trace, as the standard asks. A
    /// `tracestate` that is too long or not printable ASCII is dropped.
    pub fn parse(traceparent: &str, tracestate: Option<&str>) -> Option<Self> {
        let mut fields = traceparent.trim().split('-');
        let mut hex = |digits: usize| {
            let field = fields
                .next()
                .filter(|it| it.len() == digits && it.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f')));
            u128::from_str_radix(field?, 16).ok()
        };
        let (version, trace_id, span_id, flags) = (hex(2)?, hex(32)?, hex(16)? as u64, hex(2)?);
        // Only a version after 0 may have more fields.
        let is_valid = version != 0xff && trace_id != 0 && span_id != 0 && (version > 0 || fields.next().is_none());
        let state = tracestate
            .filter(|state| state.len() <= MAX_STATE_BYTES && state.bytes().all(|b| matches!(b, b' '..=b'~')));
        is_valid.then(|| Self {
            trace_id,
            span_id,
            is_sampled: flags & 1 == 1,
            is_remote: true,
            state: state.map(Arc::from),
        })
    }

    /// Returns the context of a new span in the same trace.
    pub fn child(&self) -> Self {
        Self { span_id: fastrand::u64(1..), is_remote: false, ..self.clone() }
    }

    pub fn traceparent(&self) -> String {
        format!("00-{:032x}-{:016x}-{:02x}", self.trace_id, self.span_id, u8::from(self.is_sampled))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn only_a_whole_header_is_read(trace_id in 1u128.., span_id in 1u64.., is_sampled: bool, cut in 0usize..55) {
            let trace = TraceContext { trace_id, span_id, is_sampled, is_remote: true, state: None };
            let header = trace.traceparent();
            prop_assert_eq!(TraceContext::parse(&header, Some("a\nb")), Some(trace));
            prop_assert_eq!(TraceContext::parse(&header[..cut], None), None);
            prop_assert_eq!(TraceContext::parse(&format!("{header}-00"), None), None);
        }
    }
}
