//! The context that a skill's process gets.

use serde::Serialize;

use crate::executor::Context;

#[derive(Serialize)]
pub struct FullContext<'a> {
    #[serde(flatten)]
    pub context: Context<'a>,
    pub data_dir: &'a str,
}
