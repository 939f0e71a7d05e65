//! Chooses which spans are exported.

/// Each of OpenTelemetry's built-in samplers is a ratio, with or without regard to the parent.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Sampler {
    /// The share of traces that are sampled, from 0 to 1.
    pub ratio: f64,
    /// Whether a span with a parent takes the parent's decision, which leaves the ratio to new traces.
    pub follows_parent: bool,
}

impl Sampler {
    /// The ratio is applied to the trace's id, so that all replicas make the same choice for one trace. It uses the
    /// low 64 bits, because some systems put a time in the high ones.
    pub fn samples(self, trace_id: u128, is_parent_sampled: Option<bool>) -> bool {
        let bound = (self.ratio * 2f64.powi(64)) as u128;
        is_parent_sampled.filter(|_| self.follows_parent).unwrap_or(u128::from(trace_id as u64) < bound)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_takes_exactly_its_share_of_the_ids() {
        let samples = |ratio, id| Sampler { ratio, follows_parent: false }.samples(id, Some(false));
        assert!(samples(1.0, u128::MAX) && !samples(0.0, 1 << 64));
        assert!(samples(0.25, (7 << 64) + (1 << 62) - 1) && !samples(0.25, 1 << 62));
    }
}
