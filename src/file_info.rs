//! What callers, skills and models are told about a stored file, and the form of its id.
//!
//! An id has two parts. The first is an HMAC of the file's name, type and content, and the second is random. So every
//! upload is a file of its own, and yet a key or an approval can tell from two ids alone that they name the same content.

use std::collections::BTreeSet;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::json::JsonView;

/// The most files that one call may be given, and separately the most that it may produce.
pub const MAX_FILES_PER_CALL: usize = 1000;
pub const UNKNOWN_MEDIA_TYPE: &str = "application/octet-stream";

pub const ID_PREFIX: &str = "file_";
const CONTENT_DIGITS: usize = 20;
const RANDOM_DIGITS: usize = 16;
const URL_PREFIX: &str = "/files/";
const NOT_IN_A_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');
/// File systems take names of 255 bytes. The rest is left for a program that adds to the name.
const MAX_DISK_NAME_BYTES: usize = 200;
const MAX_EXTENSION_BYTES: usize = 16;

/// A stored file.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = File)]
pub struct FileInfo {
    /// What a parameter of `type: file` takes.
    pub id: String,
    /// The name as it was given. It is any text, so do not use it as a path.
    pub name: String,
    pub media_type: String,
    /// In bytes.
    pub size: u64,
    pub sha256: String,
    /// The path on the gateway from which to download it.
    pub url: String,
    /// The call that produced it. Absent for an upload.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub invocation_id: Option<String>,
    /// Present when `***` stands for a secret or a sensitive value in its text.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_masked: bool,
}

impl FileInfo {
    pub fn essence(&self) -> String {
        essence(&self.media_type)
    }

    /// Whether the type says that it is an image which browsers and models take, and which cannot hold a script.
    pub fn is_image(&self) -> bool {
        matches!(&*self.essence(), "image/png" | "image/jpeg" | "image/gif" | "image/webp")
    }

    /// The name as one part of a path: what follows its last slash, with its extension kept however long it is.
    pub fn disk_name(&self) -> String {
        disk_name_of(&self.name)
    }

    /// About how much memory a list of files takes.
    pub fn bytes_of(files: &[Self]) -> usize {
        files.iter().map(|file| 2 * size_of::<Self>() + file.name.len() + file.media_type.len() + file.url.len()).sum()
    }
}

/// [`FileInfo::disk_name`] for a name that came by itself, as in a header.
pub fn disk_name_of(name: &str) -> String {
    let name: String =
        last_part(name).unwrap_or("file").chars().map(|c| if c.is_control() { '_' } else { c }).collect();
    let dot = name.rfind('.').filter(|dot| name.len() - dot <= MAX_EXTENSION_BYTES);
    let (stem, extension) = name.split_at(dot.unwrap_or(name.len()));
    [&stem[..stem.floor_char_boundary(MAX_DISK_NAME_BYTES - extension.len())], extension].concat()
}

/// What follows the last slash of a name, unless that is blank or only dots.
pub fn last_part(name: &str) -> Option<&str> {
    name.rsplit(['/', '\\']).next().filter(|part| !part.trim_matches(['.', ' ']).is_empty())
}

/// A media type in lower case, without parameters such as `charset`.
pub fn essence(media_type: &str) -> String {
    media_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase()
}

/// `content_mac` is the HMAC of the file's name, type and content.
pub fn new_id(content_mac: &[u8]) -> String {
    let random = getrandom::u64().expect("the system has random numbers");
    format!("{ID_PREFIX}{}{random:0RANDOM_DIGITS$x}", hex::encode(&content_mac[..CONTENT_DIGITS / 2]))
}

pub fn is_id(text: &str) -> bool {
    let is_hex = |digits: &str| digits.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    text.len() == ID_PREFIX.len() + CONTENT_DIGITS + RANDOM_DIGITS && text.strip_prefix(ID_PREFIX).is_some_and(is_hex)
}

/// The part of an id that all the files with the same name, type and content share. It is `None` for any other text.
pub fn content_part(text: &str) -> Option<&str> {
    is_id(text).then(|| &text[..ID_PREFIX.len() + CONTENT_DIGITS])
}

/// The same for a JSON value that is a file's id, its `url` or its whole object.
pub fn content_part_of(value: JsonView) -> Option<String> {
    let is_file_object = value.get("sha256").is_some() && value.get("media_type").is_some();
    let id = if is_file_object { value.field("id") } else { value }.as_text()?;
    content_part(id_in(&id)?).map(String::from)
}

pub fn url_of(id: &str) -> String {
    format!("{URL_PREFIX}{id}")
}

/// The other address of a file that a call produced.
pub fn named_url(invocation_id: &str, name: &str) -> String {
    format!("/invocations/{invocation_id}/files/{}", utf8_percent_encode(name, NOT_IN_A_PATH))
}

/// The call's id and the file's name in a `named_url`.
pub fn parse_named_url(url: &str) -> Option<(&str, String)> {
    let (invocation_id, name) = url.strip_prefix("/invocations/")?.split_once("/files/")?;
    Some((invocation_id, percent_decode_str(name).decode_utf8_lossy().into()))
}

/// The id that a text is, or whose `url` it is.
pub fn id_in(text: &str) -> Option<&str> {
    Some(text.strip_prefix(URL_PREFIX).unwrap_or(text)).filter(|id| is_id(id))
}

/// The ids that a JSON value mentions, also inside longer texts, up to `MAX_FILES_PER_CALL` of them.
pub fn ids_in(json: JsonView<'_>) -> BTreeSet<&str> {
    let (text, mut ids) = (json.json(), BTreeSet::new());
    for start in memchr::memmem::find_iter(text.as_bytes(), ID_PREFIX) {
        ids.extend(text.get(start..start + ID_PREFIX.len() + CONTENT_DIGITS + RANDOM_DIGITS).filter(|id| is_id(id)));
        if ids.len() == MAX_FILES_PER_CALL {
            break;
        }
    }
    ids
}

pub fn distinct_ids(files: &[FileInfo]) -> Vec<&str> {
    let mut ids: Vec<_> = files.iter().map(|file| &*file.id).collect();
    ids.sort_unstable();
    ids.dedup();
    ids
}

#[cfg(test)]
mod tests {
    use std::path::{Component, Path};

    use proptest::prelude::*;

    use super::*;

    fn disk_name(name: &str) -> String {
        let [id, media_type, sha256, url] = Default::default();
        FileInfo { id, name: name.into(), media_type, size: 0, sha256, url, invocation_id: None, is_masked: false }
            .disk_name()
    }

    #[test]
    fn a_name_keeps_its_last_part_and_its_extension() {
        assert_eq!(disk_name("../../etc/passwd"), "passwd");
        assert_eq!(disk_name("C:\\Users\\me\\报告 1.pdf"), "报告 1.pdf");
        assert_eq!(disk_name("a/.."), "file");
        assert_eq!(disk_name(&format!("{}.csv", "测".repeat(250))), format!("{}.csv", "测".repeat(65)));
    }

    #[test]
    fn two_ids_of_one_content_differ_only_after_their_content_part() {
        let (one, other) = (new_id(&[7; 32]), new_id(&[7; 32]));
        assert!(one != other && content_part(&one).is_some() && content_part(&one) == content_part(&other));
        assert_ne!(content_part(&one), content_part(&new_id(&[8; 32])));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_name_becomes_one_short_part_of_a_path(name in "([./\\\\ \\x00\n测a]{0,5}|测{90}){0,4}") {
            let name = disk_name(&name);
            let parts: Vec<_> = Path::new(&name).components().collect();
            prop_assert!(matches!(parts[..], [Component::Normal(_)]), "{name:?}");
            prop_assert!(name.len() <= MAX_DISK_NAME_BYTES && !name.contains(char::is_control));
        }
    }
}
