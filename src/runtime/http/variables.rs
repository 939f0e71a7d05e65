//! Tells who controls a variable of a request's templates: the caller or the operator.
//!
//! A variable is named by its path, such as `params.address.city`.

use std::collections::BTreeSet;

/// Whether the variable is one of the call's arguments.
pub fn is_argument(path: &str) -> bool {
    path.split('.').next() == Some("params")
}

/// Whether all the variables are settings or secrets, which no caller can choose.
pub fn are_set_by_operator(variables: &BTreeSet<String>) -> bool {
    variables.iter().all(|path| matches!(path.split('.').next(), Some("settings" | "secrets")))
}

/// The name of the parameter that a variable reads: `address` for `params.address.city`.
pub fn parameter_name(path: &str) -> Option<&str> {
    path.strip_prefix("params.")?.split('.').next()
}
