//! Who is asking.

/// The longest name of an end user, whether a request, a key or an erasure gives it.
pub const MAX_USER_CHARS: usize = 256;

/// The fields of `context` that say who is asking. A pipeline's templates and a collection's headers have only these.
pub const CONTEXT_FIELDS: [&str; 4] = ["caller", "project", "on_behalf_of", "claims"];

/// The caller, its project and the end user, and nothing else.
///
/// The replay of a sent key, an approval and a cached read each serve only one principal. Roles and allow lists travel
/// beside it, in `Caller`, so that a retry with a fresh token is still the same principal.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Principal<'a> {
    pub caller: &'a str,
    pub project: &'a str,
    /// The end user, from the `X-On-Behalf-Of` header or from the caller's own key or token.
    pub on_behalf_of: Option<&'a str>,
}
