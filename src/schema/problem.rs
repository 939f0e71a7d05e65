//! What is reported to the author of a schema that cannot be used as it is written.

/// An error or a warning about a schema itself, rather than about a value that is checked against it.
#[derive(Debug)]
pub struct SchemaProblem {
    /// A JSON pointer into the schema.
    pub pointer: String,
    pub message: String,
    /// What the author can do about it.
    pub hint: String,
}

impl SchemaProblem {
    pub(super) fn new(pointer: impl Into<String>, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { pointer: pointer.into(), message: message.into(), hint: hint.into() }
    }
}
