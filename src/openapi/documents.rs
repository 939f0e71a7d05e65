//! A document, the others that it refers to, and the rule on which of those may be read.

use std::collections::{BTreeSet, HashMap};

use percent_encoding::percent_decode_str;
use serde_json::Value;
use url::Url;

use crate::{json, text::clip, yaml};

/// Gives a skill's files addresses, so that references among them resolve as URLs do. It has a directory, because a `..`
/// at the very top would be dropped instead of leading outside.
const SKILL_DIRECTORY: &str = "skill://files/directory/";
/// The most documents that one description may be split over.
const MAX_DOCUMENTS: usize = 5000;
/// The most references that may lead straight to each other.
const MAX_CHAIN: usize = 32;
const MAX_NESTING: usize = 100;

/// Reads JSON or YAML.
pub fn parse(bytes: Vec<u8>) -> Result<Value, String> {
    let text = yaml::decode(bytes).map_err(|error| error.to_string())?;
    // JSON is also YAML, but its own parser is many times faster, and its errors suit a file that begins as JSON does.
    json::parse(text.as_bytes(), MAX_NESTING).or_else(|json_error| {
        let begins_as_json = text.trim_start().starts_with('{');
        yaml::parse(&text, MAX_NESTING)
            .map_err(|error| if begins_as_json { json_error.to_string() } else { error.to_string() })
    })
}

pub struct Documents {
    root: Url,
    /// A document that cannot be read fails only the operations that need it.
    read: HashMap<Url, Result<Value, String>>,
    wanted: BTreeSet<Url>,
    /// Where a redirect into another directory has led, by the address that was asked for.
    moved: HashMap<Url, Url>,
}

/// A value, and the address of the document that holds it, from which its references start.
#[derive(Clone, Copy)]
pub(super) struct Node<'a> {
    pub value: &'a Value,
    pub document: &'a Url,
}

impl<'a> Node<'a> {
    pub fn get(self, key: &str) -> Self {
        self.at(&self.value[key])
    }

    /// Another value of the same document.
    pub fn at(self, value: &'a Value) -> Self {
        Self { value, ..self }
    }
}

impl Documents {
    /// Fails unless `document` is in a version that can be read.
    pub fn new(mut address: Url, document: Value) -> Result<Self, String> {
        match stated_version(&document) {
            Some(version) if version.starts_with(['2', '3']) => {}
            Some(version) => return Err(format!("it has version {}, and not 2.0 or 3.x", clip(&version, 20))),
            None => return Err("it is not an OpenAPI document, since it has neither `openapi` nor `swagger`".into()),
        }
        address.set_fragment(None);
        let (read, wanted, moved) = Default::default();
        let mut documents = Self { root: address.clone(), read, wanted, moved };
        documents.add(address, Ok(document));
        Ok(documents)
    }

    /// The address of a file of the skill.
    pub fn address_of(file: &str) -> Url {
        let mut address = Url::parse(SKILL_DIRECTORY).expect("it is a URL");
        address.path_segments_mut().expect("it has a path").pop_if_empty().extend(file.split('/'));
        address
    }

    /// The file of the skill that an address names, unless it leads outside.
    pub fn file_at(address: &Url) -> Option<String> {
        Some(percent_decode_str(address.as_str().strip_prefix(SKILL_DIRECTORY)?).decode_utf8_lossy().into())
    }

    /// A document that is referred to, may be read, and has not been added yet.
    pub fn next_wanted(&mut self) -> Option<Url> {
        self.wanted.pop_first().filter(|_| self.read.len() < MAX_DOCUMENTS)
    }

    /// Notes where a document was found, since its relative references start from there.
    pub fn note_address(&mut self, asked: &Url, mut found_at: Url) {
        found_at.set_fragment(None);
        if asked.join(".") != found_at.join(".") {
            self.moved.insert(asked.clone(), found_at);
        }
    }

    /// Whether the main document was found in another directory than the one that was asked for.
    pub(super) fn has_moved(&self) -> bool {
        self.moved.values().any(|found_at| *found_at == self.root)
    }

    pub fn add(&mut self, address: Url, document: Result<Value, String>) {
        let mut pending = Vec::from_iter(document.as_ref().ok());
        while let Some(value) = pending.pop() {
            let uri = value.get("$ref").and_then(Value::as_str).filter(|uri| !uri.starts_with('#'));
            let other = uri.and_then(|uri| self.locate(&address, uri).ok()).map(|(other, _)| other);
            self.wanted.extend(other.filter(|other| *other != address && !self.read.contains_key(other)));
            pending.extend(value.as_array().into_iter().flatten());
            pending.extend(value.as_object().into_iter().flat_map(|fields| fields.values()));
        }
        self.read.insert(address, document);
    }

    pub fn main(&self) -> &Value {
        self.root().value
    }

    /// The bytes of all the documents, as JSON.
    pub(super) fn size(&self) -> usize {
        self.read.values().flatten().map(|document| document.to_string().len()).sum()
    }

    pub(super) fn root(&self) -> Node<'_> {
        Node { value: self.read[&self.root].as_ref().expect("the first document was read"), document: &self.root }
    }

    /// `2.0`, `3.0` or `3.1`, which also stands for any later version.
    pub(super) fn version(&self) -> &'static str {
        match stated_version(self.main()).unwrap_or_default() {
            version if version.starts_with('2') => "2.0",
            version if version == "3" || version.starts_with("3.0") => "3.0",
            _ => "3.1",
        }
    }

    /// Splits a reference into its document and its fragment, and refuses one that may not be read.
    fn locate(&self, from: &Url, uri: &str) -> Result<(Url, String), String> {
        let (path, fragment) = uri.split_once('#').unwrap_or((uri, ""));
        let from = self.moved.get(from).filter(|_| !path.is_empty()).unwrap_or(from);
        let address = from.join(path).map_err(|_| "is not an address")?;
        match Self::file_at(&self.root) {
            Some(_) if Self::file_at(&address).is_none() => Err("leads outside the skill's directory".into()),
            None if address.origin() != self.root.origin() => Err("leads to another origin".into()),
            _ => Ok((address, percent_decode_str(fragment).decode_utf8_lossy().into())),
        }
    }

    /// What the reference `uri` in the document of `from` names.
    pub(super) fn target<'a>(&'a self, from: Node<'a>, uri: &str) -> Result<Node<'a>, String> {
        let find = || {
            let (address, fragment) = self.locate(from.document, uri)?;
            let too_many = || format!("is past the limit of {MAX_DOCUMENTS} documents");
            let (document, content) = self.read.get_key_value(&address).ok_or_else(too_many)?;
            let content = content.as_ref().map_err(|problem| format!("cannot be read: {problem}"))?;
            let value = content.pointer(&fragment).or_else(|| anchored(content, &fragment)).ok_or("leads nowhere")?;
            Ok(Node { value, document })
        };
        find().map_err(|problem: String| format!("the reference `{}` {problem}", clip(uri, 200)))
    }

    /// The node itself, or what it names if it is a reference.
    pub(super) fn follow<'a>(&'a self, mut node: Node<'a>) -> Result<Node<'a>, String> {
        for _ in 0..MAX_CHAIN {
            let Some(uri) = node.value["$ref"].as_str() else { return Ok(node) };
            node = self.target(node, uri)?;
        }
        Err("some of its references lead only to each other".into())
    }
}

/// YAML reads `2.0` without quotes as a number.
fn stated_version(document: &Value) -> Option<String> {
    match json::first_non_null(document, &["openapi", "swagger"]) {
        Value::String(version) => Some(version.trim().into()),
        Value::Number(version) => Some(version.to_string()),
        _ => None,
    }
}

/// The schema whose `$anchor` is `name`.
fn anchored<'a>(value: &'a Value, name: &str) -> Option<&'a Value> {
    match value {
        _ if name.starts_with('/') => None,
        Value::Object(_) if value["$anchor"] == name => Some(value),
        Value::Object(fields) => fields.values().find_map(|field| anchored(field, name)),
        Value::Array(items) => items.iter().find_map(|item| anchored(item, name)),
        _ => None,
    }
}
