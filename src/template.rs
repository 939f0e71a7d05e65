//! Templates over JSON values.
