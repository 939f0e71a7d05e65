//! What a call did to the world outside the gateway.

/// The executor states this for every attempt. It decides what becomes of the call's keys, whether the call is
/// in doubt, and what its parent reports.
///
/// A read changes nothing, so for a read it only says how far the attempt got.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[expect(clippy::enum_variant_names, reason = "the manual says \"took effect\" and \"had no effect\"")]
pub enum Effect {
    /// The skill certainly did not get the call.
    NotStarted,
    /// The skill got the call and reported a failure.
    NoEffect,
    /// The skill did its work, or a part of it. The call may still have failed, for example with an unusable result.
    TookEffect,
    /// The skill got the call, and then timed out, crashed or lost its connection. A write that ends so is in doubt.
    Unknown,
}
