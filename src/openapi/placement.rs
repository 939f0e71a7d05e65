//! Where a value goes in a request, and where it comes from.

use super::{file_types::FileTypes, style::Style};

#[derive(Debug)]
pub struct Placement {
    /// The name that the service knows.
    pub name: String,
    pub location: Location,
    pub style: Style,
    pub source: ValueSource,
    pub is_required: bool,
    pub allows_reserved: bool,
    /// The `Content-Type` of its part of a multipart body, if the document states one.
    pub part_type: Option<String>,
    /// The same for a part that is a file.
    pub file_types: FileTypes,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Location {
    Path,
    Query,
    Header,
    Cookie,
    Body,
}

#[derive(Debug, Clone, PartialEq)]
pub enum ValueSource {
    Argument(String),
    /// The manifest's `arguments`, under the name that the service knows.
    Manifest,
    /// The call's forwarded key.
    IdempotencyKey,
}

/// Splits a path or a server's URL into the text before its first `{name}`, that name, and the rest.
pub fn split_at_placeholder(template: &str) -> Option<(&str, &str, &str)> {
    let (before, rest) = template.split_once('{')?;
    let (name, after) = rest.split_once('}')?;
    Some((before, name, after))
}

impl Location {
    pub(super) fn named(name: &str) -> Option<Self> {
        [Self::Path, Self::Query, Self::Header, Self::Cookie].into_iter().find(|it| <&str>::from(it) == name)
    }
}

impl ValueSource {
    pub fn argument(&self) -> Option<&str> {
        if let Self::Argument(name) = self { Some(name) } else { None }
    }
}

impl Placement {
    pub(super) fn new(name: &str, location: Location, style: Style, source: ValueSource) -> Self {
        let (is_required, allows_reserved, part_type, file_types) = Default::default();
        Self { name: name.into(), location, style, source, is_required, allows_reserved, part_type, file_types }
    }
}
