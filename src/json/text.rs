//! JSON that is carried as bytes.
//!
//! A tree of small objects takes up to sixty times the memory of its text. So arguments and results travel, and are
//! stored, as [`JsonText`], and a tree is built only where one must be changed.

use std::fmt;

use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

use super::{Error, JsonView, compact::compact, exact, view::Scalar};

/// One valid JSON value, exactly as serde_json writes it: with no spaces, no needless escapes and no key twice in an
/// object. Clones and slices share the bytes.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct JsonText(Bytes);

impl JsonText {
    pub const NULL: Self = Self(Bytes::from_static(b"null"));

    /// Reads JSON from outside. It accepts and refuses what [`super::parse`] does.
    pub fn read(json: &[u8], max_nesting: usize) -> Result<Self, Error> {
        compact(json, max_nesting).map(|json| Self(json.into()))
    }

    pub fn of(value: &(impl Serialize + ?Sized)) -> Self {
        Self(serde_json::to_vec(value).expect("the gateway's types are JSON").into())
    }

    pub fn array<'a>(items: impl IntoIterator<Item = JsonView<'a>>) -> Self {
        let mut json = b"[".to_vec();
        for item in items {
            json.extend((json.len() > 1).then_some(b','));
            json.extend_from_slice(item.json().as_bytes());
        }
        json.push(b']');
        Self(json.into())
    }

    /// The keys must differ from each other.
    pub fn object<'a>(entries: impl IntoIterator<Item = (impl AsRef<str>, JsonView<'a>)>) -> Self {
        Self::write_object(entries, |view| view.json())
    }

    /// The same as `object`, but a key may come again, and then keeps its first place and its last value.
    pub fn merged_object<'a>(entries: impl IntoIterator<Item = (impl AsRef<str>, JsonView<'a>)>) -> Self {
        Self::read(&Self::object(entries).0, usize::MAX).expect("its parts are JSON")
    }

    /// The same as `object`, for values that are made one at a time.
    pub fn object_of(entries: impl IntoIterator<Item = (impl AsRef<str>, Self)>) -> Self {
        Self::write_object(entries, Self::json)
    }

    fn write_object<T>(entries: impl IntoIterator<Item = (impl AsRef<str>, T)>, json_of: fn(&T) -> &str) -> Self {
        let mut json = b"{".to_vec();
        for (key, value) in entries {
            json.extend((json.len() > 1).then_some(b','));
            serde_json::to_writer(&mut json, key.as_ref()).expect("a vector takes any write");
            json.push(b':');
            json.extend_from_slice(json_of(&value).as_bytes());
        }
        json.push(b'}');
        Self(json.into())
    }

    pub fn view(&self) -> JsonView<'_> {
        JsonView(self.json())
    }

    pub fn json(&self) -> &str {
        // SAFETY: every constructor writes UTF-8, or takes a whole `str` from inside another text.
        unsafe { str::from_utf8_unchecked(&self.0) }
    }

    /// The length of the JSON in bytes.
    pub fn size(&self) -> usize {
        self.0.len()
    }

    pub fn into_bytes(self) -> Bytes {
        self.0
    }

    pub fn is_null(&self) -> bool {
        self.view().is_null()
    }

    /// A part of this text as a text of its own. It keeps the whole alive. `part` must come from [`Self::view`].
    pub fn slice(&self, part: JsonView) -> Self {
        if part.is_null() { Self::NULL } else { Self(self.0.slice_ref(part.json().as_bytes())) }
    }

    /// The same object with `key` set to `value`, or without `key` if there is no value.
    pub fn with_field(&self, key: &str, value: Option<JsonView>) -> Self {
        let others = self.view().entries().filter(|(name, _)| name != key);
        Self::object(others.chain(value.map(|value| (key.into(), value))))
    }

    /// Removes a field from an object, and returns it.
    pub fn take_field(&mut self, key: &str) -> Option<Self> {
        let field = Self::from(self.view().get(key)?);
        *self = self.with_field(key, None);
        Some(field)
    }

    /// The same value with a string in place of each scalar that `replace` gives a text for, or `None` if it gives none.
    /// Keys stay as they are.
    pub fn replace_values(&self, mut replace: impl FnMut(Scalar) -> Option<String>) -> Option<Self> {
        let json = self.view().replace_scalars(|scalar| if scalar.is_key { None } else { replace(scalar) });
        json.map(|json| Self(json.into()))
    }

    /// Whether the two share their bytes, so that neither costs memory of its own.
    pub fn shares_bytes_with(&self, other: &Self) -> bool {
        std::ptr::eq(self.json(), other.json())
    }

    /// Ties `companion` to the bytes, so that it is dropped with their last clone or slice.
    pub fn keeping(self, companion: impl Send + 'static) -> Self {
        struct Pair<T>(Bytes, T);

        impl<T> AsRef<[u8]> for Pair<T> {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }

        Self(Bytes::from_owner(Pair(self.0, companion)))
    }
}

impl Default for JsonText {
    fn default() -> Self {
        Self::NULL
    }
}

impl From<JsonView<'_>> for JsonText {
    fn from(view: JsonView) -> Self {
        Self(Bytes::copy_from_slice(view.json().as_bytes()))
    }
}

impl From<Value> for JsonText {
    fn from(value: Value) -> Self {
        Self::of(&value)
    }
}

#[cfg(test)]
impl PartialEq<Value> for JsonText {
    fn eq(&self, value: &Value) -> bool {
        self.view().to_value() == *value
    }
}

impl fmt::Debug for JsonText {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.json())
    }
}

impl Serialize for JsonText {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.view().serialize(serializer)
    }
}

/// This builds a tree on the way.
impl<'de> Deserialize<'de> for JsonText {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        exact::value(deserializer).map(Self::from)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select};

    use super::*;
    use crate::{json, testing::seeded};

    /// JSON as any program may write it, with spaces, escapes, odd numbers and repeated keys.
    fn written() -> impl Strategy<Value = String> {
        let string = select(vec![
            r#""""#,
            r#""a""#,
            r#""\u0061""#,
            r#""库\/存""#,
            r#""}\"{:,\\""#,
            r#""\ud83d\ude00\n\u001f\u007f""#,
            r#""cut \ud83d""#,
            r#""\\ud83d""#,
            r#""$serde_json::private::Number""#,
            r#""$serde_json::private::RawValue""#,
        ]);
        let other = select(vec!["null", "true", "false", "0", "-0", "-0.0", "1.50", "1E5", "2e-3", "1e+999"]);
        let leaf = prop_oneof![string.clone(), other, Just("123456789012345678901234567890")].prop_map(String::from);
        leaf.prop_recursive(4, 48, 12, move |inner| {
            let entry = (string.clone(), inner.clone()).prop_map(|(key, value)| format!("{key} :\t{value}"));
            prop_oneof![
                prop::collection::vec(inner, 0..4).prop_map(|items| format!("[ {}\n]", items.join(" , "))),
                prop::collection::vec(entry, 0..12).prop_map(|entries| format!("{{{} }}", entries.join(",\r\n"))),
            ]
        })
    }

    fn count(value: &Value) -> usize {
        match value {
            Value::Array(items) => 1 + items.iter().map(count).sum::<usize>(),
            Value::Object(fields) => 1 + fields.values().map(count).sum::<usize>(),
            _ => 1,
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_text_is_what_the_tree_would_write(json in written()) {
            let tree = json::parse(json.as_bytes(), 64).unwrap();
            let text = JsonText::read(format!(" {json} ").as_bytes(), 64).unwrap();
            prop_assert_eq!(text.json(), tree.to_string());
            prop_assert_eq!(json::pretty(text.view(), 1 << 20), format!("{tree:#}"));
            prop_assert_eq!(&text.view().to_value(), &tree);
            prop_assert_eq!(text.view().tree_size().values, count(&tree));
            prop_assert_eq!(serde_json::to_string(&text).unwrap(), text.json());
        }

        #[test]
        fn damaged_json_is_refused_exactly_when_the_tree_refuses_it(
            json in written(),
            at in any::<prop::sample::Index>(),
            byte in select(b"\",:[]{}\\ 0e\x01\xff".to_vec()),
        ) {
            let mut bytes = json.into_bytes();
            *at.get_mut(&mut bytes) = byte;
            let tree = json::parse(&bytes, 3).map(|tree| tree.to_string()).ok();
            prop_assert_eq!(JsonText::read(&bytes, 3).map(|text| text.json().to_owned()).ok(), tree);
        }
    }

    #[test]
    fn scalars_know_their_keys() {
        let text = JsonText::read(br#"{"a": [1, {"b": "x"}], "c": null}"#, 8).unwrap();
        let seen = text.view().scalars().map(|it| (it.value.json(), it.is_key, it.key.map(JsonView::json)));
        let expected = [
            (r#""a""#, true, None),
            ("1", false, None),
            (r#""b""#, true, None),
            (r#""x""#, false, Some(r#""b""#)),
            (r#""c""#, true, None),
            ("null", false, Some(r#""c""#)),
        ];
        assert_eq!(Vec::from_iter(seen), expected);
    }
}
