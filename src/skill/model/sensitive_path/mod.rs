//! The paths along which a pipeline's arguments, and its steps' results, reach a later step's `x-sensitive` arguments.
//!
//! An approver must see everything else, so a value is followed by its whole path. Where it is passed on as it is, the
//! step's own schema says which parts of it are sensitive.

mod expression;
mod trace;

use std::{mem, sync::Arc};

use serde_json::Value;

use super::Skill;
use crate::schema;

/// A path into a pipeline's input or a step's envelope, to a value that must be masked because of where it ends up.
#[derive(Debug, Clone)]
pub struct SensitivePath {
    /// Where the path starts: a name of the pipeline's input, or a step's alias.
    pub root: String,
    segments: Vec<PathSegment>,
    destination: Destination,
}

#[derive(Debug, Clone, PartialEq)]
enum PathSegment {
    Field(String),
    /// Each item of a list, or each field of an object.
    Each,
    /// A field with this name, at any depth.
    Anywhere(String),
}

/// What becomes of the value at the end of a path.
#[derive(Debug, Clone)]
enum Destination {
    /// A sensitive argument is made from the value, so all of it is masked.
    Sensitive,
    /// The value is masked unless it is an object or a list, from which the template takes only a field.
    SensitiveIfScalar,
    /// The value is passed on at this position in the skill's arguments, so the skill's schema decides what is masked.
    At(Vec<PathSegment>, Arc<Skill>),
}

impl PathSegment {
    fn name(&self) -> Option<&str> {
        match self {
            Self::Field(name) | Self::Anywhere(name) => Some(name),
            Self::Each => None,
        }
    }
}

impl SensitivePath {
    /// The last field name in the path, if the whole value there is sensitive.
    pub fn sensitive_name(&self) -> Option<&str> {
        self.segments
            .iter()
            .rev()
            .find_map(PathSegment::name)
            .filter(|_| matches!(self.destination, Destination::Sensitive))
    }

    /// Whether every field of the root is masked. That happens with `params[name]`, where only a run can tell which
    /// field is meant.
    pub fn masks_whole_root(&self) -> bool {
        matches!((&self.segments[..], &self.destination), ([] | [PathSegment::Each], Destination::Sensitive))
    }

    /// A `for_each` step's `data` is the list of its calls' `data`. This turns a path into that step's envelope into
    /// the matching path into the envelope of one call.
    pub fn for_one_item(mut self) -> Self {
        match (&self.segments[..], &mut self.destination) {
            ([PathSegment::Field(_), PathSegment::Each, ..], _) => _ = self.segments.remove(1),
            ([PathSegment::Field(_)], Destination::At(position, _)) => position.push(PathSegment::Each),
            _ => {}
        }
        self
    }

    /// Masks what this path leads to in `root`, and returns the text of what it replaced.
    pub fn mask(&self, root: &mut Value) -> Vec<String> {
        self.mask_below(root, if self.masks_whole_root() { &[PathSegment::Each] } else { &self.segments })
    }

    fn mask_below(&self, value: &mut Value, path: &[PathSegment]) -> Vec<String> {
        let Some((segment, rest)) = path.split_first() else {
            return match &self.destination {
                Destination::SensitiveIfScalar if value.is_object() || value.is_array() => Vec::new(),
                Destination::Sensitive | Destination::SensitiveIfScalar => schema::mask_whole(value),
                Destination::At(position, skill) => mask_as_argument(value, position, skill),
            };
        };
        let is_deep = matches!(segment, PathSegment::Anywhere(_));
        match (segment, value) {
            (_, Value::Object(fields)) => {
                let mask_field = |(key, field): (&String, &mut Value)| match segment.name() {
                    Some(name) if !is_spelling_of(name, key) && is_deep => self.mask_below(field, path),
                    Some(name) if !is_spelling_of(name, key) => Vec::new(),
                    _ => self.mask_below(field, rest),
                };
                fields.iter_mut().flat_map(mask_field).collect()
            }
            (PathSegment::Each | PathSegment::Anywhere(_), Value::Array(items)) => {
                items.iter_mut().flat_map(|item| self.mask_below(item, if is_deep { path } else { rest })).collect()
            }
            (PathSegment::Anywhere(name), Value::String(text)) => schema::mask_in_text(text, name),
            (PathSegment::Anywhere(_), _) => Vec::new(),
            // Text in place of an object or a list may be its JSON.
            (_, other) => schema::mask_whole(other),
        }
    }
}

/// A model may change the letter case of a key, and a provider may have needed other punctuation in it.
fn is_spelling_of(name: &str, key: &str) -> bool {
    let plain = |letter: char| if letter.is_alphanumeric() { letter.to_ascii_lowercase() } else { '_' };
    name.chars().map(plain).eq(key.chars().map(plain))
}

/// Masks `value` as the skill would if it were at that position in its arguments.
fn mask_as_argument(value: &mut Value, position: &[PathSegment], skill: &Skill) -> Vec<String> {
    let mut arguments = position.iter().rfold(mem::take(value), |inner, segment| match segment {
        PathSegment::Field(name) | PathSegment::Anywhere(name) => {
            Value::Object([(name.clone(), inner)].into_iter().collect())
        }
        PathSegment::Each => Value::Array(vec![inner]),
    });
    let found = skill.mask(&mut arguments);
    *value = position.iter().fold(arguments, |outer, segment| match (outer, segment) {
        (Value::Object(mut fields), PathSegment::Field(name)) => fields.shift_remove(name).unwrap_or_default(),
        (Value::Array(mut items), PathSegment::Each) => items.pop().unwrap_or_default(),
        (masked_whole, _) => masked_whole,
    });
    found
}
