//! Deserializes a JSON value with every key taken as text.
//!
//! serde_json passes long numbers and raw text to its own `Value` as objects with a reserved first key, and cannot tell
//! those from an object that a user wrote with the same key. Such an object would turn into a number, be parsed a
//! second time past the nesting limit, or fail to be read at all. So no JSON from outside goes through
//! `Value::deserialize`.

use std::fmt;

use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Number, Value};

/// The keys that serde_json reserves all start with this.
const RESERVED_PREFIX: &str = "$serde_json::private::";

/// A JSON value that deserializes exactly as it was written. Use it in place of `Value` for JSON from outside.
pub struct Exact(pub Value);

/// Deserializes a field that holds a user's JSON. Name it in `#[serde(deserialize_with)]`.
pub fn value<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Value, D::Error> {
    deserializer.deserialize_any(ValueVisitor)
}

/// Deserializes a field that holds a user's JSON object, into any type that can wrap one.
pub fn object<'de, D: Deserializer<'de>, T: From<Map<String, Value>>>(deserializer: D) -> Result<T, D::Error> {
    match value(deserializer)? {
        Value::Object(fields) => Ok(fields.into()),
        other => Err(D::Error::custom(format_args!("expected an object, got {}", super::type_name(&other)))),
    }
}

/// Deserializes a field that holds a list of a user's JSON values.
pub fn list<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Value>, D::Error> {
    Ok(Vec::deserialize(deserializer)?.into_iter().map(|Exact(item)| item).collect())
}

/// Removes serde_json's reserved keys at any depth, so that a library can safely deserialize the value in the usual
/// way.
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
                MapKey::Written(key) => _ = fields.insert(key, access.next_value::<Exact>()?.0),
                MapKey::NumberMarker => {
                    return access.next_value::<String>()?.parse::<Number>().map(Value::Number).map_err(Error::custom);
                }
            }
        }
        Ok(fields.into())
    }
}

/// A key as serde_json hands it over. The two kinds are told apart by asking for an option: a key that was written
/// answers `Some`, while the marker of a long number answers with its bare text.
enum MapKey {
    Written(String),
    NumberMarker,
}

impl<'de> Deserialize<'de> for MapKey {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_option(MapKeyVisitor)
    }
}

struct MapKeyVisitor;

impl<'de> Visitor<'de> for MapKeyVisitor {
    type Value = MapKey;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a key")
    }

    fn visit_some<D: Deserializer<'de>>(self, deserializer: D) -> Result<MapKey, D::Error> {
        String::deserialize(deserializer).map(MapKey::Written)
    }

    fn visit_str<E>(self, _: &str) -> Result<MapKey, E> {
        Ok(MapKey::NumberMarker)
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
