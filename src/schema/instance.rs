//! Reads a value that is being validated, in the same way whether it is a tree or text, and pays for each read out of
//! the validation's budget of work.

use std::borrow::Cow;

use serde_json::Value;

use super::work;
use crate::json::{JsonKind, JsonView};

/// A value that is checked against a schema. Arguments are trees, because they are repaired. Results stay text.
#[derive(Debug, Clone, Copy)]
pub enum Instance<'a> {
    Tree(&'a Value),
    Text(JsonView<'a>),
    /// An object's key, which `propertyNames` checks as a string.
    Key(&'a str),
}

pub type Items<'a> = Box<dyn Iterator<Item = Instance<'a>> + 'a>;
pub type Entries<'a> = Box<dyn Iterator<Item = (Cow<'a, str>, Instance<'a>)> + 'a>;

impl<'a> From<&'a Value> for Instance<'a> {
    fn from(value: &'a Value) -> Self {
        Self::Tree(value)
    }
}

impl<'a> Instance<'a> {
    pub fn kind(self) -> JsonKind {
        match self {
            Self::Text(view) => view.kind(),
            Self::Tree(Value::Null) => JsonKind::Null,
            Self::Tree(Value::Bool(_)) => JsonKind::Boolean,
            Self::Tree(Value::Number(_)) => JsonKind::Number,
            Self::Tree(Value::String(_)) | Self::Key(_) => JsonKind::String,
            Self::Tree(Value::Array(_)) => JsonKind::Array,
            Self::Tree(Value::Object(_)) => JsonKind::Object,
        }
    }

    /// Tells this part of a value from every other part of it.
    pub fn address(self) -> usize {
        match self {
            Self::Tree(value) => std::ptr::from_ref(value).addr(),
            Self::Text(view) => view.json().as_ptr().addr(),
            Self::Key(key) => key.as_ptr().addr(),
        }
    }

    pub fn as_bool(self) -> Option<bool> {
        match self {
            Self::Tree(value) => value.as_bool(),
            Self::Text(view) => view.as_bool(),
            Self::Key(_) => None,
        }
    }

    /// A number as it is written.
    pub fn as_number(self) -> Option<&'a str> {
        let number = match self {
            Self::Tree(value) => value.as_number()?.as_str(),
            Self::Text(view) => view.as_number()?,
            Self::Key(_) => return None,
        };
        work::spend(1 + number.len() / 2);
        Some(number)
    }

    pub fn as_text(self) -> Option<Cow<'a, str>> {
        let text = match self {
            Self::Tree(value) => value.as_str()?.into(),
            Self::Text(view) => view.as_text()?,
            Self::Key(key) => key.into(),
        };
        work::spend_on(&text);
        Some(text)
    }

    /// The items of an array. Any other value has none.
    pub fn items(self) -> Items<'a> {
        match self {
            Self::Tree(Value::Array(items)) => Box::new(items.iter().inspect(|_| work::spend(1)).map(Self::Tree)),
            Self::Text(view) => Box::new(view.items().inspect(|item| work::spend_on(item.json())).map(Self::Text)),
            _ => Box::new(std::iter::empty()),
        }
    }

    /// The keys and values of an object. Any other value has none.
    pub fn entries(self) -> Entries<'a> {
        match self {
            Self::Tree(Value::Object(fields)) => Box::new(fields.iter().map(|(key, field)| {
                work::spend_on(key);
                (key.into(), Self::Tree(field))
            })),
            Self::Text(view) => Box::new(view.entries().map(|(key, field)| {
                work::spend_on(&key);
                work::spend_on(field.json());
                (key, Self::Text(field))
            })),
            _ => Box::new(std::iter::empty()),
        }
    }

    /// How many items or entries the value has.
    pub fn member_count(self) -> usize {
        match self {
            Self::Tree(Value::Array(items)) => items.len(),
            Self::Tree(Value::Object(fields)) => fields.len(),
            _ if self.kind() == JsonKind::Array => self.items().count(),
            _ => self.entries().count(),
        }
    }

    /// Counts the values inside, with one more for each 256 bytes of a string, key or number, and stops just past `limit`.
    pub fn weight(self, limit: usize) -> usize {
        let mut weight = 1;
        let mut add = |key: &str, member: Self| {
            weight += key.len() / 256 + member.weight(limit.saturating_sub(weight));
            weight <= limit
        };
        match self.kind() {
            JsonKind::Array => _ = self.items().all(|item| add("", item)),
            JsonKind::Object => _ = self.entries().all(|(key, field)| add(&key, field)),
            JsonKind::Number => weight += self.as_number().map_or(0, str::len) / 256,
            _ => weight += self.as_text().map_or(0, |text| text.len()) / 256,
        }
        weight
    }

    /// Whether any number in the value, at any depth, passes `test`.
    pub fn any_number(self, test: fn(&str) -> bool) -> bool {
        match self {
            Self::Tree(Value::Array(items)) => items.iter().any(|item| Self::Tree(item).any_number(test)),
            Self::Tree(Value::Object(fields)) => fields.values().any(|field| Self::Tree(field).any_number(test)),
            Self::Tree(value) => value.as_number().is_some_and(|number| test(number.as_str())),
            Self::Text(view) => view.scalars().any(|scalar| {
                work::spend_on(scalar.value.json());
                scalar.value.as_number().is_some_and(test)
            }),
            Self::Key(_) => false,
        }
    }

    /// The value as a tree, without building a large one: an array or object that is text comes back empty.
    pub fn shallow_value(self) -> Cow<'a, Value> {
        Cow::Owned(match (self, self.kind()) {
            (Self::Tree(value), _) => return Cow::Borrowed(value),
            (Self::Key(key), _) => key.into(),
            (_, JsonKind::Array) => Value::Array(Default::default()),
            (_, JsonKind::Object) => Value::Object(Default::default()),
            (Self::Text(view), _) => {
                work::spend_on(view.json());
                view.to_value()
            }
        })
    }
}
