//! Deserializes settings whose numbers and booleans may be in quotes, as templating tools write them.

use serde::{
    Deserializer,
    de::{
        Error as _, IntoDeserializer, Visitor,
        value::{MapDeserializer, SeqDeserializer},
    },
    forward_to_deserialize_any,
};
use serde_json::{Error, Value};

use super::values::parse_flag;
use crate::text::clip;

/// A value in which text stands for a number or a boolean wherever the setting's type asks for one. Free-form values,
/// such as those of `settings`, ask for no type, and so stay as they were written.
pub struct MaybeQuoted(pub Value);

impl MaybeQuoted {
    /// Reads the value's text with `parse`. The error says that the value is not `wanted`.
    fn read<T>(self, wanted: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<T, Error> {
        let text = match self.0 {
            Value::Null => return Err(Error::custom(format!("it is empty; write {wanted}"))),
            Value::String(text) => text,
            other => other.to_string(),
        };
        parse(text.trim()).ok_or_else(|| Error::custom(format!("`{}` is not {wanted}", clip(&text, 80))))
    }
}

/// Defines the methods for types of number. The visitor checks that the number fits its own type.
macro_rules! numbers {
    ($visit:ident, $wanted:literal: $($method:ident)+) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            visitor.$visit(self.read($wanted, |text| text.parse().ok())?)
        }
    )+};
}

impl<'de> Deserializer<'de> for MaybeQuoted {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.0.deserialize_any(visitor)
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_bool(self.read("true or false", parse_flag)?)
    }

    numbers!(visit_u64, "a whole number, such as 600": deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64);
    numbers!(visit_i64, "a whole number, such as -5": deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64);
    numbers!(visit_f64, "a number, such as 0.5": deserialize_f32 deserialize_f64);

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &'static str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::Array(items) => SeqDeserializer::new(items.into_iter().map(Self)).deserialize_any(visitor),
            other => other.deserialize_seq(visitor),
        }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::Object(entries) => MapDeserializer::new(entries.into_iter().map(|(key, value)| (key, Self(value))))
                .deserialize_any(visitor),
            Value::String(text) if text.contains([':', '：']) => Err(Error::custom(
                "it is text, not `setting: value` lines; write `:` and an ordinary space after a name",
            )),
            other => other.deserialize_map(visitor),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_map(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.0.deserialize_enum(name, variants, visitor)
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.0.deserialize_str(visitor)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.0.deserialize_string(visitor)
    }

    forward_to_deserialize_any! { i128 u128 char bytes byte_buf unit unit_struct tuple tuple_struct identifier ignored_any }
}

impl IntoDeserializer<'_, Error> for MaybeQuoted {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
