//! Sets of JSON types.

use std::ops::{BitAnd, BitOr};

use serde_json::Value;

use super::number;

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
        match value {
            Value::Null => Self::NULL,
            Value::Bool(_) => Self::BOOLEAN,
            Value::Number(n) if number::is_written_as_integer(n) || number::as_integer(n).is_some() => Self::INTEGER,
            Value::Number(_) => Self::FRACTION,
            Value::String(_) => Self::STRING,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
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
