//! Bounds the work of one validation.
//!
//! Whatever reads a value calls [`spend`]. The `jsonschema` crate has no way to be told to stop, and a keyword that gave
//! up by answering "no" would make `not`, `oneOf` and `if` accept a value. So running out unwinds the stack as far as
//! [`within`], and no verdict is reached at all.

use std::{
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
};

use crate::json::TreeSize;

#[cfg(panic = "abort")]
compile_error!("a validation that takes too much work is stopped by unwinding");

/// The steps that even the smallest value may take. A step is about as much work as reading one small value.
const BASE_STEPS: usize = 20_000_000;
const STEPS_PER_VALUE: usize = 200;
const STEPS_PER_BYTE: usize = 16;
/// The steps that no value may exceed, which come to a few seconds.
const MAX_STEPS: usize = 500_000_000;
/// How many bytes a plain pass over text covers in one step.
const BYTES_PER_STEP: usize = 8;

thread_local! {
    /// The steps that are left. Outside `within` there is no bound.
    static LEFT: Cell<usize> = const { Cell::new(usize::MAX) };
    /// The steps that `allow_for` may still add before the whole reaches `MAX_STEPS`.
    static RESERVE: Cell<usize> = const { Cell::new(0) };
}

/// Why a piece of work was stopped.
#[derive(Debug, Default, PartialEq)]
pub struct TooMuchWork {
    /// The pattern that was being matched, if any was.
    pub pattern: Option<String>,
}

/// The steps allowed for a value of this size, whose JSON is `length` bytes long.
pub fn budget(size: TreeSize, length: usize) -> usize {
    (BASE_STEPS + size.values * STEPS_PER_VALUE + length * STEPS_PER_BYTE).min(MAX_STEPS)
}

/// Runs `work`, and stops it once it has spent `steps`. What it spends also counts against any bound around it.
/// Whatever `work` changes may be left half changed.
pub fn within<T>(steps: usize, work: impl FnOnce() -> T) -> Result<T, TooMuchWork> {
    let (outer_left, outer_reserve) = (LEFT.replace(steps), RESERVE.replace(MAX_STEPS.saturating_sub(steps)));
    let outcome = catch_unwind(AssertUnwindSafe(work));
    let spent = steps.saturating_sub(LEFT.get());
    LEFT.set(if outer_left == usize::MAX { outer_left } else { outer_left.saturating_sub(spent) });
    RESERVE.set(outer_reserve);
    outcome.map_err(|payload| *payload.downcast().unwrap_or_else(|panic| resume_unwind(panic)))
}

/// Raises the bound for values that normalizing has added, since they must be validated too.
pub fn allow_for(values: usize) {
    let more = (values * STEPS_PER_VALUE).min(RESERVE.get());
    RESERVE.set(RESERVE.get() - more);
    LEFT.set(LEFT.get() + more);
}

pub fn left() -> usize {
    LEFT.get()
}

pub fn spend(steps: usize) {
    match LEFT.get() {
        usize::MAX => {}
        left if left >= steps => LEFT.set(left - steps),
        _ => stop(TooMuchWork::default()),
    }
}

/// Spends what one pass over `text` costs.
pub fn spend_on(text: &str) {
    spend(1 + text.len() / BYTES_PER_STEP);
}

/// Leaves the innermost `within`. Unlike a panic, this prints nothing.
pub fn stop(reason: TooMuchWork) -> ! {
    resume_unwind(Box::new(reason))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inner_work_counts_against_the_outer_bound_and_nothing_outlasts_it() {
        let outcome = within(10, || {
            assert_eq!(within(5, || (spend(4), spend(4))), Err(TooMuchWork::default()));
            left()
        });
        assert_eq!((outcome, left()), (Ok(6), usize::MAX));
    }

    #[test]
    fn a_real_panic_passes_through() {
        assert!(catch_unwind(|| within(10, || resume_unwind(Box::new("a bug")))).is_err());
        assert_eq!(left(), usize::MAX);
    }
}
