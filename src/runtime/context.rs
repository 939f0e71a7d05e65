//! The context that a skill's process gets.

use serde::Serialize;

use crate::executor::Context;

/// The call's context, together with the directory in which the skill may keep files between calls.
#[derive(Serialize)]
pub struct ProcessContext<'a> {
    #[serde(flatten)]
    pub context: Context<'a>,
    pub data_dir: &'a str,
}
