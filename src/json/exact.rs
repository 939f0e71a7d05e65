//! Deserializes a JSON value with every key taken as text.
//!
//! serde_json passes long numbers and raw text to its own `Value` as objects with a reserved first key, and cannot tell
//! those from an object that a user wrote with the same key. Such an object would turn into a number, be parsed a second
//! time past the nesting limit, or fail to be read at all. So no JSON from outside goes through `Value::deserialize`.

use std::fmt;

use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Number, Value};

/// The keys that serde_json reserves all start with this.
const RESERVED_PREFIX: &str = "$serde_json::private::";

pub struct Exact(pub Value);

/// For `#[serde(deserialize_with)]` on a field that holds a user's JSON.
pub fn value<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Value, D::Error> {
    deserializer.deserialize_any(ValueVisitor)
}

/// The same for a field that holds an object, in whatever wrapper.
pub fn object<'de, D: Deserializer<'de>, T: From<Map<String, Value>>>(deserializer: D) -> Result<T, D::Error> {
    match value(deserializer)? {
        Value::Object(fields) => Ok(fields.into()),
        other => Err(D::Error::custom(format_args!("expected an object, got {}", super::type_name(&other)))),
    }
}

/// The same for a field that holds a list.
pub fn list<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Value>, D::Error> {
    Ok(Vec::deserialize(deserializer)?.into_iter().map(|Exact(item)| item).collect())
}

/// Makes a value safe for a library that deserializes it in serde_json's own way.
pub fn remove_reserved_keys(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(remove_reserved_keys),
        Value::Object(fields) => {
            fields.retain(|key, _| !key.starts_with(RESERVED_PREFIX));
            fields.values_mut().for_each(remove_reserved_keys);
        }
        _ => {}
    }
}

impl<'de> Deserialize<'de> for Exact {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        value(deserializer).map(Self)
    }
}

struct ValueVisitor;

macro_rules! visit {
    ($($method:ident($type:ty)),+) => {
        $(fn $method<E>(self, value: $type) -> Result<Value, E> {
            Ok(serde_json::json!(value))
        })+
    };
}

impl<'de> Visitor<'de> for ValueVisitor {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a JSON value")
    }

    visit!(
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_i128(i128),
        visit_u128(u128),
        visit_f64(f64),
        visit_str(&str)
    );

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(Exact(item)) = access.next_element()? {
            items.push(item);
        }
        Ok(items.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let mut fields = Map::new();
        while let Some(key) = access.next_key()? {
            match key {
                Key::Written(key) => _ = fields.insert(key, access.next_value::<Exact>()?.0),
                Key::NumberMarker => {
                    return access.next_value::<String>()?.parse::<Number>().map(Value::Number).map_err(Error::custom);
                }
            }
        }
        Ok(fields.into())
    }
}

/// Asked for an option, a key that was written answers `Some`, while serde_json's marker answers with its bare text.
enum Key {
    Written(String),
    NumberMarker,
}

impl<'de> Deserialize<'de> for Key {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_option(KeyVisitor)
    }
}

struct KeyVisitor;

impl<'de> Visitor<'de> for KeyVisitor {
    type Value = Key;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a key")
    }

    fn visit_some<D: Deserializer<'de>>(self, deserializer: D) -> Result<Key, D::Error> {
        String::deserialize(deserializer).map(Key::Written)
    }

    fn visit_str<E>(self, _: &str) -> Result<Key, E> {
        Ok(Key::NumberMarker)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn any_value() -> impl Strategy<Value = Value> {
        let texts = ["$serde_json::private::Number", "$serde_json::private::RawValue", "1", "[[1]]", "a", ""];
        let text = move || prop::sample::select(texts.to_vec()).prop_map(String::from);
        let numbers = ["0", "-7", "1.50", "18446744073709551617", "-18446744073709551617", "1e+400", "0.1"];
        let leaf = prop_oneof![
            Just(Value::Null),
            any::<bool>().prop_map(Value::from),
            text().prop_map(Value::from),
            prop::sample::select(numbers.to_vec()).prop_map(|digits| Value::Number(digits.parse().unwrap())),
        ];
        leaf.prop_recursive(4, 40, 4, move |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                prop::collection::vec((text(), inner), 0..4).prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn every_value_comes_back_as_it_was_written(written in any_value()) {
            let text = written.to_string();
            for spelling in [&text, &text.replace('$', "\\u0024")] {
                prop_assert_eq!(&crate::json::parse(spelling.as_bytes(), 16).unwrap().to_string(), &text);
            }
            prop_assert_eq!(value(written.clone()).unwrap(), written);
        }
    }
}
