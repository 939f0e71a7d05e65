//! Decides from a call's effect what becomes of its keys: whether a retry gets the stored answer, or runs the skill.

use crate::{effect::Effect, envelope::Failure, store::KeyDisposition};

/// What is known of a call that has failed.
#[derive(Debug, Clone, Copy)]
pub struct FailedCall {
    pub effect: Effect,
    pub is_write: bool,
    /// Whether any attempt has reached the skill.
    pub has_run: bool,
    pub has_sent_key: bool,
    /// Whether the call is known only by its arguments, because its client sends no keys.
    pub is_keyed_by_all_arguments: bool,
    /// Whether the write, or one below it, raised or exited. It may have sent its request first, so its retry must
    /// forward the same key for the upstream to know it by.
    pub was_raised: bool,
}

/// Returns the failure as the caller gets it, and what becomes of the keys.
pub fn after_failure(call: FailedCall, failure: Failure, invocation_id: &str) -> (Failure, KeyDisposition) {
    match call.effect {
        Effect::NotStarted if !call.has_run => (failure, KeyDisposition::Undo),
        Effect::NotStarted => (failure, KeyDisposition::Free),
        _ if !call.is_write => (failure, KeyDisposition::Free),
        Effect::Unknown => (failure.in_doubt(invocation_id), KeyDisposition::InDoubt),
        Effect::TookEffect => (failure, KeyDisposition::Keep),
        // The sent key replays this failure, so sending the same request again would not help.
        Effect::NoEffect if failure.retryable && call.has_sent_key => {
            (failure.retryable(false).with("retry_under_new_key", true), KeyDisposition::FreeDerivedKey)
        }
        Effect::NoEffect if failure.retryable => (failure, KeyDisposition::FreeDerivedKey),
        Effect::NoEffect => match (call.is_keyed_by_all_arguments, call.was_raised) {
            (true, true) => (failure, KeyDisposition::FreeDerivedKey),
            (true, false) => (failure, KeyDisposition::AllowNewWrite),
            (false, true) => (failure, KeyDisposition::ReplayException),
            (false, false) => (failure, KeyDisposition::ReplayFailure),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::envelope::Code;

    /// Every failure of a write that has run, with this effect.
    fn failed_writes(effect: Effect) -> impl Iterator<Item = (FailedCall, Failure, KeyDisposition)> {
        (0..16).map(move |bits| {
            let [has_sent_key, is_keyed_by_all_arguments, was_raised, retryable] =
                [1, 2, 4, 8].map(|bit| bits & bit != 0);
            let call = FailedCall {
                effect,
                is_write: true,
                has_run: true,
                has_sent_key,
                is_keyed_by_all_arguments,
                was_raised,
            };
            let (failure, keys) = after_failure(call, Failure::new(Code::SkillError, "No.").retryable(retryable), "id");
            (call, failure, keys)
        })
    }

    #[test]
    fn a_write_whose_effect_is_unknown_is_in_doubt_and_never_retryable() {
        for (call, failure, keys) in failed_writes(Effect::Unknown) {
            assert!(keys == KeyDisposition::InDoubt && failure.is_in_doubt && !failure.retryable, "{call:?}");
        }
    }

    #[test]
    fn a_write_that_took_effect_keeps_its_keys_however_it_failed() {
        assert!(failed_writes(Effect::TookEffect).all(|(_, _, keys)| keys == KeyDisposition::Keep));
    }

    #[test]
    fn a_failure_that_a_sent_key_will_replay_is_not_called_retryable() {
        assert!(failed_writes(Effect::NoEffect).all(|(call, failure, _)| !(call.has_sent_key && failure.retryable)));
    }
}
