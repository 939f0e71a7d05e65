//! Finds the routing threshold that best tells the questions that have a skill from those that have none.

use anyhow::{Result, ensure};

use super::{report::Calibration, score::CaseRunner};
use crate::quality::cases::{Case, Expect};

/// Tries every threshold in steps of 0.001. Where several do equally well, it takes the middle one.
pub async fn propose(runner: &CaseRunner<'_>, questions: &[Case]) -> Result<Calibration> {
    let (mut valid, mut unknown) = (Vec::new(), Vec::new());
    for case in questions.iter().filter(|case| case.expect != Expect::AnyButRejected) {
        let score = f64::from(runner.route(&case.text(), Some(0.0)).await?.score);
        if case.expect == Expect::Nothing { unknown.push(score) } else { valid.push(score) }
    }
    ensure!(
        !valid.is_empty() && !unknown.is_empty(),
        "--calibrate needs questions with a skill, and others with `expect_skill: null`"
    );
    let passing = |scores: &[f64], threshold: f64| {
        100.0 * scores.iter().filter(|score| **score >= threshold).count() as f64 / scores.len() as f64
    };
    // Losing a valid question counts double, because it is the worse mistake: a model can still decline a skill that
    // does not fit.
    let merit = |threshold: f64| 2.0 * passing(&valid, threshold) - passing(&unknown, threshold);
    let thresholds = || (1..1000).map(|thousandths| f64::from(thousandths) / 1000.0);
    let highest = thresholds().map(merit).fold(f64::MIN, f64::max);
    let best: Vec<_> = thresholds().filter(|threshold| merit(*threshold) == highest).collect();
    let threshold = best[best.len() / 2];
    Ok(Calibration {
        threshold,
        valid_kept: passing(&valid, threshold),
        unknown_accepted: passing(&unknown, threshold),
        valid: valid.len(),
        unknown: unknown.len(),
    })
}
