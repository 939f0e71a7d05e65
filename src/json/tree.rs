//! Builds the tree of a [`JsonView`], and says beforehand how large that will be.

use serde_json::{Map, Value};

use super::{JsonKind, JsonView, view::value_length};

/// What a tree takes for each part beside its text, with the allocator's rounding.
const VALUE_BYTES: usize = size_of::<Value>();
const ALLOCATION_BYTES: usize = 16;
const OBJECT_BYTES: usize = 64;
const KEY_BYTES: usize = 64;

/// What a value would come to as a tree of `serde_json::Value`.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct TreeSize {
    /// Every object, array, string, number, boolean and null counts as one value. Keys do not count.
    pub values: usize,
    /// A little more than the memory that [`JsonView::to_value`] takes.
    pub bytes: usize,
}

impl JsonView<'_> {
    pub fn tree_size(self) -> TreeSize {
        let (bytes, mut at) = (self.0.as_bytes(), 0);
        let mut size = TreeSize { values: 0, bytes: bytes.len() };
        while let Some(byte) = bytes.get(at) {
            let (length, values, more_bytes) = match byte {
                b'}' | b']' | b',' | b':' => (1, 0, 0),
                b'{' => (1, 1, VALUE_BYTES + OBJECT_BYTES),
                b'[' => (1, 1, VALUE_BYTES + ALLOCATION_BYTES),
                _ => match value_length(&bytes[at..]) {
                    length if bytes.get(at + length) == Some(&b':') => (length, 0, KEY_BYTES),
                    length => (length, 1, VALUE_BYTES + ALLOCATION_BYTES),
                },
            };
            (at, size.values, size.bytes) = (at + length, size.values + values, size.bytes + more_bytes);
        }
        size
    }

    /// Builds the tree, which can take sixty times the text's size. Check [`Self::tree_size`] first, unless the value
    /// is known to be small.
    pub fn to_value(self) -> Value {
        TreeBuilder { json: self, at: 0, lengths: container_lengths(self).into_iter() }.value()
    }
}

/// How many members each container has, in the order in which they open. They are counted first, because a container
/// that grows takes room for four members at least.
fn container_lengths(json: JsonView) -> Vec<usize> {
    let (bytes, mut at, mut lengths, mut open) = (json.0.as_bytes(), 0, Vec::new(), Vec::new());
    while let Some(byte) = bytes.get(at) {
        match byte {
            b'"' => at += value_length(&bytes[at..]) - 1,
            b'[' | b'{' => {
                open.push(lengths.len());
                lengths.push(usize::from(!matches!(bytes[at + 1], b']' | b'}')));
            }
            b',' => lengths[open[open.len() - 1]] += 1,
            b']' | b'}' => _ = open.pop(),
            _ => {}
        }
        at += 1;
    }
    lengths
}

struct TreeBuilder<'a> {
    json: JsonView<'a>,
    at: usize,
    lengths: std::vec::IntoIter<usize>,
}

impl<'a> TreeBuilder<'a> {
    /// Reads the value at `at`, and moves past the comma, colon or bracket that follows it.
    fn value(&mut self) -> Value {
        let kind = JsonView(&self.json.0[self.at..]).kind();
        match kind {
            JsonKind::Array | JsonKind::Object => self.container(kind),
            JsonKind::String => Value::String(self.text()),
            JsonKind::Number => Value::Number(self.scalar().0.parse().expect("the number has been checked")),
            JsonKind::Boolean | JsonKind::Null => self.scalar().as_bool().into(),
        }
    }

    fn container(&mut self, kind: JsonKind) -> Value {
        let length = self.lengths.next().expect("every container has been counted");
        self.at += if length == 0 { "[]".len() } else { "[".len() };
        let container = if kind == JsonKind::Array {
            let mut items = Vec::with_capacity(length);
            items.resize_with(length, || self.value());
            Value::Array(items)
        } else {
            let mut fields = Map::with_capacity(length);
            (0..length).for_each(|_| _ = fields.insert(self.text(), self.value()));
            Value::Object(fields)
        };
        self.at += 1;
        container
    }

    fn text(&mut self) -> String {
        self.scalar().as_text().unwrap_or_default().into_owned()
    }

    fn scalar(&mut self) -> JsonView<'a> {
        let scalar = self.json.at(self.at);
        self.at += scalar.0.len() + 1;
        scalar
    }
}
