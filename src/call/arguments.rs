//! The work on a call's arguments that needs them as a tree: masking by position, normalizing and validating.
//!
//! A tree can take sixty times the memory of its text. So each is reserved before it is built, is worked on off the
//! async threads, and is dropped before the call waits for anything else.

use serde_json::Value;

use crate::{
    config::Limits,
    envelope::{Code, Failure},
    json::{JsonText, TreeSize},
    memory::{Memory, NEGLIGIBLE_BYTES},
    schema::{Bounds, Rejection, Repair},
    skill::Skill,
    task::{LARGE_WORK_BYTES, compute},
};

/// Defaults and repairs first get this much room, which suffices for nearly every call and needs no reservation.
const FIRST_ROOM_BYTES: usize = NEGLIGIBLE_BYTES / 2;
/// Defaults and repairs may take a tree to this size, or else add `LEAST_ROOM_BYTES` to it.
const MAX_TREE_BYTES: usize = 192 << 20;
const LEAST_ROOM_BYTES: usize = 32 << 20;

/// Refuses JSON with more values than the limit. `what` starts the error's sentence.
pub fn check_values(what: &str, size: TreeSize, limits: &Limits) -> Result<(), Failure> {
    if size.values <= limits.values {
        return Ok(());
    }
    let message = format!(
        "{what} {} JSON values, and the most is {} (the `limits.values` setting). Send less at a time.",
        size.values, limits.values
    );
    Err(Failure::new(Code::TooLarge, message))
}

/// Lets `mask` change the arguments. Returns them as it left them, and the sensitive values that it took out.
pub async fn masked(
    arguments: &JsonText,
    memory: &Memory,
    limits: &Limits,
    mask: impl FnOnce(&mut Value) -> Vec<String>,
) -> Result<(JsonText, Vec<String>), Failure> {
    let size = compute(arguments.size(), || arguments.view().tree_size()).await;
    check_values("The arguments have", size, limits)?;
    let _tree = memory.reserve(size.bytes).await?;
    let work = || {
        let mut tree = arguments.view().to_value();
        let found = mask(&mut tree);
        (sharing(arguments, JsonText::of(&tree)), found)
    };
    Ok(compute(arguments.size(), work).await)
}

/// Returns the arguments with defaults filled in and a model's common slips repaired, if they are then valid.
pub async fn normalized(
    skill: &Skill,
    sent: &JsonText,
    memory: &Memory,
    limits: &Limits,
    repairs: &mut Vec<Repair>,
) -> Result<JsonText, Failure> {
    let size = compute(sent.size(), || sent.view().tree_size()).await;
    check_values("The arguments have", size, limits)?;
    let most = MAX_TREE_BYTES.saturating_sub(size.bytes).max(LEAST_ROOM_BYTES);
    let mut room = TreeSize { values: limits.values - size.values, bytes: FIRST_ROOM_BYTES + size.bytes / 8 };
    loop {
        let _tree = memory.reserve(size.bytes + room.bytes).await?;
        let work = if skill.parameters.is_costly() { usize::MAX } else { sent.size() + room.bytes / 16 };
        let bounds = Bounds { nesting: limits.nesting, room };
        let accepted = compute(work, || skill.parameters.accept(sent.view(), bounds, repairs)).await;
        match accepted {
            Ok(accepted) if accepted.size().saturating_sub(sent.size()) as u64 <= limits.request_body.as_u64() => {
                return Ok(sharing(sent, accepted));
            }
            Err(Rejection::Invalid(failure)) => return Err(failure),
            // How much defaults add shows only once they are filled in, so the work starts again with more room.
            Err(Rejection::NoRoom) if room.bytes < most => room.bytes = most.min(room.bytes * 16 + LARGE_WORK_BYTES),
            Ok(_) | Err(Rejection::NoRoom) => {
                let message = "With their defaults filled in, the arguments are larger than the `limits.values` or \
                               `limits.request_body` setting allows. Send less at a time.";
                return Err(Failure::new(Code::TooLarge, message));
            }
        }
    }
}

/// `new`, or `old` if they are equal, so that the same text is not held twice.
fn sharing(old: &JsonText, new: JsonText) -> JsonText {
    if new == *old { old.clone() } else { new }
}
