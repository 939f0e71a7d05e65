//! Chooses the media type under which a file is sent.

use crate::file_info::{UNKNOWN_MEDIA_TYPE, essence};

/// The media types that a document lists for a file. Any of them may be a range, such as `image/*`.
#[derive(Debug, Default)]
pub struct FileTypes(Vec<String>);

impl FileTypes {
    pub(super) fn new<'a>(listed: impl IntoIterator<Item = &'a str>) -> Self {
        let valid = listed.into_iter().map(str::trim).filter(|it| it.parse::<mime::Mime>().is_ok());
        Self(valid.map(String::from).collect())
    }

    /// The type to send in place of a file's own, if the document leaves no choice or takes any bytes.
    pub fn in_place_of(&self, own: &str) -> Option<&str> {
        let own = essence(own);
        let covers = |listed: &String| match essence(listed).split_once('*') {
            Some((start, _)) => own.starts_with(start),
            None => essence(listed) == own,
        };
        match &self.0[..] {
            [only] if !only.contains('*') => Some(only),
            listed if listed.iter().any(covers) => None,
            listed => listed.iter().map(String::as_str).find(|it| essence(it) == UNKNOWN_MEDIA_TYPE),
        }
    }
}
