//! Sets of JSON types.

use std::ops::{BitAnd, BitOr};

use serde_json::Value;

use super::{decimal::Decimal, instance::Instance};
use crate::json::JsonKind;

/// A set of JSON types, with one bit for each.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Types(u8);

impl Types {
    pub const NONE: Self = Self(0);
    pub const NULL: Self = Self(1);
    pub const BOOLEAN: Self = Self(2);
    pub const INTEGER: Self = Self(4);
    /// The numbers that are not integers.
    pub const FRACTION: Self = Self(8);
    pub const NUMBER: Self = Self(4 | 8);
    pub const STRING: Self = Self(16);
    pub const ARRAY: Self = Self(32);
    pub const OBJECT: Self = Self(64);
    pub const ANY: Self = Self(127);

    /// Each type with its name in a schema and its name in a sentence.
    const NAMES: [(Self, &str, &str); 7] = [
        (Self::STRING, "string", "a string"),
        (Self::NUMBER, "number", "a number"),
        (Self::INTEGER, "integer", "an integer"),
        (Self::BOOLEAN, "boolean", "a boolean"),
        (Self::ARRAY, "array", "an array"),
        (Self::OBJECT, "object", "an object"),
        (Self::NULL, "null", "null"),
    ];

    /// The types that a `type` keyword allows. An absent keyword allows all of them.
    pub fn named(names: &Value) -> Self {
        match names {
            Value::Array(names) => names.iter().map(Self::named).fold(Self::NONE, Self::bitor),
            _ => Self::NAMES.iter().find(|(_, name, _)| names == name).map_or(Self::ANY, |found| found.0),
        }
    }

    pub fn of(value: &Value) -> Self {
        Self::of_instance(value.into())
    }

    pub fn of_instance(instance: Instance) -> Self {
        match instance.kind() {
            JsonKind::Null => Self::NULL,
            JsonKind::Boolean => Self::BOOLEAN,
            JsonKind::Number if instance.as_number().is_some_and(|it| Decimal::new(it).is_integer()) => Self::INTEGER,
            JsonKind::Number => Self::FRACTION,
            JsonKind::String => Self::STRING,
            JsonKind::Array => Self::ARRAY,
            JsonKind::Object => Self::OBJECT,
        }
    }

    pub fn overlaps(self, other: Self) -> bool {
        self & other != Self::NONE
    }

    pub fn admits(self, value: &Value) -> bool {
        self.overlaps(Self::of(value))
    }

    /// The set as a sentence writes it, such as "a string or null".
    pub fn in_words(self) -> String {
        // A set with fractions is called "a number" and one without them "an integer", never both.
        let omitted = if self.overlaps(Self::FRACTION) { Self::INTEGER } else { Self::NUMBER };
        let names = Self::NAMES.iter().filter(|(types, ..)| self.overlaps(*types) && *types != omitted);
        names.map(|found| found.2).collect::<Vec<_>>().join(" or ")
    }
}

impl BitAnd for Types {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for Types {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}
