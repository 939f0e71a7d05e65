//! Parameters of `type: file`.
//!
//! Such a schema becomes a string that must name a stored file, marked with `x-file`. The validator enforces that, so
//! no branch of a union can let a path through to code that expects one from the gateway.

use serde_json::{Map, Value};

use super::tree;
use crate::file_info;

pub const FILE_KEYWORD: &str = "x-file";
/// A file's id, or the `url` that names its call and its name.
pub const PATTERN: &str = "^(file_[0-9a-f]{36}|/invocations/[0-9a-f-]{36}/files/[!-~]+)$";
/// The end of the sentence that refuses any other text.
pub const DEMAND: &str = "the `id` of a file that was uploaded or that a tool returned, and never a path or content";
const NOTE_FOR_MODEL: &str = "The id of a file, such as file_3f…. Not a path.";

/// Whether this is the name of the type `file`, in any case.
pub fn is_file_type(type_name: &Value) -> bool {
    type_name.as_str().is_some_and(|name| name.eq_ignore_ascii_case("file"))
}

/// Marks a schema whose `type` has been rewritten from `file` to `string`.
pub fn mark(schema: &mut Map<String, Value>) {
    schema.insert(FILE_KEYWORD.into(), true.into());
    schema.insert("pattern".into(), PATTERN.into());
}

/// Tells a model in words what the pattern says, since providers drop the mark and would make ids up to fit a pattern.
pub fn describe_for_model(schema: &mut Map<String, Value>) {
    schema.shift_remove("pattern");
    let own = schema.get("description").and_then(Value::as_str).map(str::trim).filter(|own| !own.is_empty());
    let description = match own {
        None => NOTE_FOR_MODEL.into(),
        Some(own) if own.ends_with(NOTE_FOR_MODEL) => own.into(),
        Some(own) => format!("{own}{} {NOTE_FOR_MODEL}", if own.ends_with(char::is_alphanumeric) { "." } else { "" }),
    };
    schema.insert("description".into(), description.into());
}

/// The author's own part of a visible description, for a person to read.
pub fn without_note_for_model(description: &str) -> &str {
    description.strip_suffix(NOTE_FOR_MODEL).unwrap_or(description).trim_end()
}

/// In a result a file is its whole object, as `context.attach` returns it.
pub fn expect_objects(schema: &mut Value) {
    let Some(keywords) = schema.as_object_mut() else { return };
    if keywords.shift_remove(FILE_KEYWORD).is_some_and(|mark| mark == true) {
        keywords.shift_remove("pattern");
        let names = keywords.get_mut("type").into_iter().flat_map(|names| match names {
            Value::Array(names) => names.as_mut_slice(),
            name => std::slice::from_mut(name),
        });
        names.filter(|name| *name == "string").for_each(|name| *name = "object".into());
        keywords.insert("required".into(), ["id", "name", "media_type", "size"].into());
    }
    tree::children_mut(keywords).into_iter().for_each(expect_objects);
}

/// The text for a file that was given as its whole object, as its `url`, or as `{name, invocation_id}`.
pub fn reference_to(value: &Value) -> Option<String> {
    let field = |name| value.get(name)?.as_str();
    match (value.as_str().filter(|text| !file_info::is_id(text)).or(field("id")), field("invocation_id"), field("name"))
    {
        (Some(text), ..) => file_info::id_in(text).map(String::from),
        (None, Some(id), Some(name)) => Some(file_info::named_url(id, name)),
        _ => None,
    }
}
