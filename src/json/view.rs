//! Reads the parts of a [`JsonText`](super::JsonText) in place, without building a tree.
//!
//! Finding the end of a part takes one pass over it, so `get` and `items` are linear in the size of their container.

use std::borrow::Cow;

use serde::{Serialize, Serializer, ser::SerializeStruct};
use serde_json::Value;

/// One value inside a `JsonText`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct JsonView<'a>(pub(super) &'a str);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum JsonKind {
    Null,
    Boolean,
    Number,
    String,
    Array,
    Object,
}

impl JsonKind {
    pub fn is_container(self) -> bool {
        matches!(self, Self::Array | Self::Object)
    }
}

impl<'a> JsonView<'a> {
    pub const NULL: Self = Self("null");

    /// The value as compact JSON.
    pub fn json(self) -> &'a str {
        self.0
    }

    pub fn kind(self) -> JsonKind {
        match self.0.as_bytes()[0] {
            b'n' => JsonKind::Null,
            b't' | b'f' => JsonKind::Boolean,
            b'"' => JsonKind::String,
            b'[' => JsonKind::Array,
            b'{' => JsonKind::Object,
            _ => JsonKind::Number,
        }
    }

    pub fn type_name(self) -> &'static str {
        match self.kind() {
            JsonKind::Null => "null",
            JsonKind::Boolean => "boolean",
            JsonKind::Number => "number",
            JsonKind::String => "string",
            JsonKind::Array => "array",
            JsonKind::Object => "object",
        }
    }

    pub fn is_null(self) -> bool {
        self.kind() == JsonKind::Null
    }

    pub fn is_object(self) -> bool {
        self.kind() == JsonKind::Object
    }

    pub fn as_bool(self) -> Option<bool> {
        (self.kind() == JsonKind::Boolean).then_some(self.0 == "true")
    }

    /// The digits of a number.
    pub fn as_number(self) -> Option<&'a str> {
        (self.kind() == JsonKind::Number).then_some(self.0)
    }

    /// The text of a string. It is copied only if it has an escape.
    pub fn as_text(self) -> Option<Cow<'a, str>> {
        let written = self.0.strip_prefix('"')?.strip_suffix('"')?;
        Some(match written.contains('\\') {
            true => Cow::Owned(serde_json::from_str(self.0).expect("the string has been checked")),
            false => Cow::Borrowed(written),
        })
    }

    /// The items of an array. Any other value has none.
    pub fn items(self) -> impl Iterator<Item = Self> + Clone + use<'a> {
        self.parts(JsonKind::Array)
    }

    /// The keys and values of an object, in order. Any other value has none.
    pub fn entries(self) -> impl Iterator<Item = (Cow<'a, str>, Self)> + Clone + use<'a> {
        self.written_entries().map(|(key, value)| (key.as_text().expect("a key is a string"), value))
    }

    /// The same as `entries`, with each key as a JSON string.
    pub fn written_entries(self) -> impl Iterator<Item = (Self, Self)> + Clone + use<'a> {
        let mut parts = self.parts(JsonKind::Object);
        std::iter::from_fn(move || parts.next().zip(parts.next()))
    }

    pub fn get(self, key: &str) -> Option<Self> {
        self.entries().find(|(name, _)| name == key).map(|(_, value)| value)
    }

    /// The value under `key`, or null if there is none.
    pub fn field(self, key: &str) -> Self {
        self.get(key).unwrap_or(Self::NULL)
    }

    /// Where a part of this value starts in its JSON.
    pub fn offset_of(self, part: Self) -> usize {
        part.0.as_ptr().addr() - self.0.as_ptr().addr()
    }

    /// The key or the value that starts at an offset from [`Self::offset_of`].
    pub fn at(self, offset: usize) -> Self {
        let rest = &self.0[offset..];
        Self(&rest[..value_length(rest.as_bytes())])
    }

    /// The JSON with a string in place of each scalar that `replace` gives a text for, or `None` if it gives none.
    pub fn replace_scalars(self, mut replace: impl FnMut(Scalar<'a>) -> Option<String>) -> Option<String> {
        let (mut json, mut copied) = (String::new(), 0);
        for (scalar, text) in self.scalars().filter_map(|scalar| Some((scalar.value, replace(scalar)?))) {
            json.extend([&self.0[copied..self.offset_of(scalar)], &Value::from(text).to_string()]);
            copied = self.offset_of(scalar) + scalar.0.len();
        }
        (copied > 0).then(|| json + &self.0[copied..])
    }

    /// Every key, string, number, boolean and null in the value, in order and at any depth. It takes one pass.
    pub fn scalars(self) -> impl Iterator<Item = Scalar<'a>> + use<'a> {
        let (bytes, mut at, mut last_key) = (self.0.as_bytes(), 0, None);
        std::iter::from_fn(move || {
            at += bytes[at..].iter().position(|byte| !matches!(byte, b'{' | b'}' | b'[' | b']' | b',' | b':'))?;
            let (start, end) = (at, at + value_length(&bytes[at..]));
            let (value, is_key) = (Self(&self.0[start..end]), bytes.get(end) == Some(&b':'));
            let key = last_key.filter(|_| bytes[start - 1] == b':');
            (at, last_key) = (end, is_key.then_some(value));
            Some(Scalar { value, is_key, key })
        })
    }

    /// What lies between the commas and colons of a container of this kind.
    fn parts(self, kind: JsonKind) -> impl Iterator<Item = Self> + Clone + use<'a> {
        let mut rest = if self.kind() == kind && self.0.len() > 2 { &self.0[1..] } else { "" };
        std::iter::from_fn(move || {
            let (part, after) = rest.split_at(rest.bytes().next().map(|_| value_length(rest.as_bytes()))?);
            rest = &after[1..];
            Some(Self(part))
        })
    }
}

/// A key, or a value that has no members.
#[derive(Clone, Copy)]
pub struct Scalar<'a> {
    pub value: JsonView<'a>,
    pub is_key: bool,
    /// The key that it is the value of, if it is a field of an object.
    pub key: Option<JsonView<'a>>,
}

/// The length of the value that valid JSON starts with.
pub(super) fn value_length(json: &[u8]) -> usize {
    match json[0] {
        b'"' => string_length(json),
        b'[' | b'{' => {
            let (mut at, mut depth) = (1, 1);
            while depth > 0 {
                match json[at] {
                    b'"' => at += string_length(&json[at..]) - 1,
                    b'[' | b'{' => depth += 1,
                    b']' | b'}' => depth -= 1,
                    _ => {}
                }
                at += 1;
            }
            at
        }
        _ => json.iter().position(|byte| matches!(byte, b',' | b']' | b'}' | ..=b' ')).unwrap_or(json.len()),
    }
}

fn string_length(json: &[u8]) -> usize {
    let mut at = 1;
    loop {
        at += memchr::memchr2(b'"', b'\\', &json[at..]).expect("the string has been checked");
        if json[at] == b'"' {
            return at + 1;
        }
        at += 2;
    }
}

/// Only serde_json's writers take this as JSON. Any other serializer needs [`JsonView::to_value`].
impl Serialize for JsonView<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // This is how a `RawValue` writes itself. Making one would read the text again, and would refuse an object that
        // has this very key.
        const RAW_JSON: &str = "$serde_json::private::RawValue";
        let mut raw = serializer.serialize_struct(RAW_JSON, 1)?;
        raw.serialize_field(RAW_JSON, self.0)?;
        raw.end()
    }
}
