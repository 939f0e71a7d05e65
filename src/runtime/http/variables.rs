//! Tells who controls a variable of a request's templates: the caller or the operator.
//!
//! A variable is named by its path, such as `params.address.city`.

use std::collections::BTreeSet;

/// Whether the variable is one of the call's arguments.
pub fn is_argument(path: &str) -> bool {
    path.split('.').next() == Some("params")
}

/// Whether the variable is one secret, or all of them.
pub fn is_secret(path: &str) -> bool {
    path.split('.').next() == Some("secrets")
}

/// Whether the variable is a part of the context that tells of the end user.
pub fn is_of_end_user(path: &str) -> bool {
    let mut names = path.split('.');
    names.next() == Some("context") && matches!(names.next(), Some("on_behalf_of" | "claims"))
}

/// Whether all the variables are settings or secrets, which no caller can choose. The exception is a
/// per-call secret, which `refuse_per_call_secrets` finds once the call's grants are known.
pub fn are_set_by_operator(variables: &BTreeSet<String>) -> bool {
    variables.iter().all(|path| matches!(path.split('.').next(), Some("settings" | "secrets")))
}

/// The name of the parameter that a variable reads: `address` for `params.address.city`.
pub fn parameter_name(path: &str) -> Option<&str> {
    path.strip_prefix("params.")?.split('.').next()
}
