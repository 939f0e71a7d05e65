//! What a pool has seen of one skill. The members of a collection share a pool, and one of them must not be paused or
//! taken for quick on account of another.

use super::call_speed::CallSpeed;
use crate::runtime::backoff::CrashBackoff;

#[derive(Default)]
pub struct SkillRecord {
    pub name: String,
    pub speed: CallSpeed,
    pub crashes: CrashBackoff,
}
