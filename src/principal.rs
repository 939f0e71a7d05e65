//! Who is asking.

/// The caller, its project and the end user, and nothing else.
///
/// The replay of a sent key, an approval and a cached read each serve only one principal. Roles and allow lists travel
/// beside it, in `Caller`, so that a retry with a fresh token is still the same principal.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Principal<'a> {
    pub caller: &'a str,
    pub project: &'a str,
    /// The end user, from the `X-On-Behalf-Of` header.
    pub on_behalf_of: Option<&'a str>,
}
