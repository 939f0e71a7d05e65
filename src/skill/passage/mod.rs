//! The ways by which a pipeline's arguments, and its steps' results, reach a later step's `x-sensitive` arguments.
//!
//! An approver must see everything else, so a value is followed by its whole path. Where it is passed on as it is, the
//! step's own schema says which parts of it are sensitive.

mod expression;
mod trace;

use std::{mem, sync::Arc};

use serde_json::Value;

use super::Skill;
use crate::schema;

#[derive(Debug, Clone)]
pub struct Passage {
    /// The pipeline's input, or a step's alias.
    pub root: String,
    from: Vec<Part>,
    arrival: Arrival,
}

/// One part of a path.
#[derive(Debug, Clone, PartialEq)]
enum Part {
    Field(String),
    /// Each item of a list, or each field of an object.
    Each,
    /// A field with this name, at any depth.
    Anywhere(String),
}

#[derive(Debug, Clone)]
enum Arrival {
    /// A sensitive value is made from it.
    Sensitive,
    /// The same, unless it is an object or a list, of which only a field is taken.
    SensitiveIfScalar,
    /// It is at this place in the skill's arguments.
    At(Vec<Part>, Arc<Skill>),
}

impl Part {
    fn name(&self) -> Option<&str> {
        match self {
            Self::Field(name) | Self::Anywhere(name) => Some(name),
            Self::Each => None,
        }
    }
}

impl Passage {
    /// The last name in its path, if all that is there is sensitive.
    pub fn sensitive_name(&self) -> Option<&str> {
        self.from.iter().rev().find_map(Part::name).filter(|_| matches!(self.arrival, Arrival::Sensitive))
    }

    /// As with `params[name]`, where only a run can tell which field is meant.
    pub fn hides_its_whole_root(&self) -> bool {
        matches!((&self.from[..], &self.arrival), ([] | [Part::Each], Arrival::Sensitive))
    }

    /// A `for_each` step's `data` lists that of its calls. This is the same way from one of those calls' envelopes.
    pub fn for_one_item(mut self) -> Self {
        match (&self.from[..], &mut self.arrival) {
            ([Part::Field(_), Part::Each, ..], _) => _ = self.from.remove(1),
            ([Part::Field(_)], Arrival::At(place, _)) => place.push(Part::Each),
            _ => {}
        }
        self
    }

    /// Masks what takes this way from `root`, and returns the text of what it replaced.
    pub fn mask(&self, root: &mut Value) -> Vec<String> {
        self.mask_below(root, if self.hides_its_whole_root() { &[Part::Each] } else { &self.from })
    }

    fn mask_below(&self, value: &mut Value, path: &[Part]) -> Vec<String> {
        let Some((part, rest)) = path.split_first() else {
            return match &self.arrival {
                Arrival::SensitiveIfScalar if value.is_object() || value.is_array() => Vec::new(),
                Arrival::Sensitive | Arrival::SensitiveIfScalar => schema::mask_whole(value),
                Arrival::At(place, skill) => mask_at(value, place, skill),
            };
        };
        let is_deep = matches!(part, Part::Anywhere(_));
        match (part, value) {
            (_, Value::Object(fields)) => {
                let mask_field = |(key, field): (&String, &mut Value)| match part.name() {
                    Some(name) if !is_spelling_of(name, key) && is_deep => self.mask_below(field, path),
                    Some(name) if !is_spelling_of(name, key) => Vec::new(),
                    _ => self.mask_below(field, rest),
                };
                fields.iter_mut().flat_map(mask_field).collect()
            }
            (Part::Each | Part::Anywhere(_), Value::Array(items)) => {
                items.iter_mut().flat_map(|item| self.mask_below(item, if is_deep { path } else { rest })).collect()
            }
            (Part::Anywhere(name), Value::String(text)) => schema::mask_in_text(text, name),
            (Part::Anywhere(_), _) => Vec::new(),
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

/// Masks `value` as the skill would if it were at that place in its arguments.
fn mask_at(value: &mut Value, place: &[Part], skill: &Skill) -> Vec<String> {
    let mut arguments = place.iter().rfold(mem::take(value), |inner, part| match part {
        Part::Field(name) | Part::Anywhere(name) => Value::Object([(name.clone(), inner)].into_iter().collect()),
        Part::Each => Value::Array(vec![inner]),
    });
    let found = skill.mask(&mut arguments);
    *value = place.iter().fold(arguments, |outer, part| match (outer, part) {
        (Value::Object(mut fields), Part::Field(name)) => fields.shift_remove(name).unwrap_or_default(),
        (Value::Array(mut items), Part::Each) => items.pop().unwrap_or_default(),
        (masked_whole, _) => masked_whole,
    });
    found
}
