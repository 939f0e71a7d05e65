//! The record of a change that normalization made to arguments.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// One change that normalization made. It holds no argument's value, since that may be sensitive.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Repair {
    /// A JSON pointer into the arguments.
    pub path: String,
    pub rule: String,
}
