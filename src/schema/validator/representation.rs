//! Lets the `jsonschema` crate read an [`Instance`], so that it needs no tree and all that it does is paid for.

use std::{
    borrow::Cow,
    cell::{Cell, OnceCell},
};

use jsonschema::{
    JsonType,
    json::{Array, Json, JsonNumber, Node, NodeIdentity, Object},
};
use serde_json::{Number, Value};

use super::{KeyRules, equality};
use crate::{
    json::JsonKind,
    schema::{
        decimal::Decimal,
        instance::{Instance, Items},
        work,
    },
};

/// For a recursive schema the crate remembers its verdict on each array and object, which keeps it from taking
/// exponential time. It is offered only this many to remember, which bounds its memory.
const MAX_REMEMBERED: usize = 400_000;
/// An object's first entries are indexed without asking whether the schema names them, since most objects have no more.
const ALWAYS_INDEXED: usize = 32;
/// What the crate spends on one error. The charge also bounds how many errors it can hold.
const ERROR_STEPS: usize = 100;

/// The name by which the crate knows this representation.
pub struct Metered;

/// What the parts of one value share while one validator reads them.
pub struct Reading<'a> {
    keys: &'a KeyRules,
    remembered: Cell<usize>,
}

impl<'a> Reading<'a> {
    pub fn new(keys: &'a KeyRules) -> Self {
        Self { keys, remembered: Cell::new(0) }
    }

    pub fn node(&'a self, instance: Instance<'a>) -> MeteredNode<'a> {
        MeteredNode { instance, reading: Some(self) }
    }
}

#[derive(Clone, Copy)]
pub struct MeteredNode<'a> {
    pub instance: Instance<'a>,
    /// It is `None` for a key, which has no members.
    reading: Option<&'a Reading<'a>>,
}

impl Json for Metered {
    type Node<'a> = MeteredNode<'a>;
    type PreparedKey = String;
    type StringBuffer = ();

    const ACYCLIC: bool = true;

    fn prepare_key(key: &str) -> String {
        key.into()
    }

    fn with_string_node<T>((): &mut (), key: &str, read: impl FnOnce(MeteredNode<'_>) -> T) -> T {
        read(MeteredNode { instance: Instance::Key(key), reading: None })
    }
}

impl MeteredNode<'_> {
    /// Every keyword starts by asking for a value's kind, so charging here leaves none of them free.
    fn kind(&self) -> JsonKind {
        work::spend(1);
        self.instance.kind()
    }
}

impl<'a> Node<'a, Metered> for MeteredNode<'a> {
    type Object = MeteredObject<'a>;
    type Array = MeteredArray<'a>;
    type Number = WrittenNumber<'a>;

    fn as_object(&self) -> Option<MeteredObject<'a>> {
        let reading = self.reading.filter(|_| self.kind() == JsonKind::Object)?;
        Some(MeteredObject { object: self.instance, reading, index: OnceCell::new() })
    }

    fn as_array(&self) -> Option<MeteredArray<'a>> {
        let reading = self.reading.filter(|_| self.kind() == JsonKind::Array)?;
        Some(MeteredArray { array: self.instance, reading, length: OnceCell::new() })
    }

    fn as_string(&self) -> Option<Cow<'a, str>> {
        self.is_string().then(|| self.instance.as_text())?
    }

    fn as_number(&self) -> Option<WrittenNumber<'a>> {
        self.is_number().then(|| self.instance.as_number().map(WrittenNumber))?
    }

    fn as_boolean(&self) -> Option<bool> {
        (self.kind() == JsonKind::Boolean).then(|| self.instance.as_bool())?
    }

    fn is_null(&self) -> bool {
        self.kind() == JsonKind::Null
    }

    fn is_number(&self) -> bool {
        self.kind() == JsonKind::Number
    }

    fn json_type(&self) -> JsonType {
        match self.kind() {
            JsonKind::Null => JsonType::Null,
            JsonKind::Boolean => JsonType::Boolean,
            JsonKind::Number => JsonType::Number,
            JsonKind::String => JsonType::String,
            JsonKind::Array => JsonType::Array,
            JsonKind::Object => JsonType::Object,
        }
    }

    fn equals_value(&self, expected: &Value) -> bool {
        equality::are_equal(self.instance, expected.into())
    }

    /// The crate calls this only to put a value into an error, and no message shows the members of one.
    fn to_value(&self) -> Cow<'a, Value> {
        work::spend(ERROR_STEPS);
        self.instance.shallow_value()
    }

    fn identity(&self) -> Option<NodeIdentity> {
        work::spend(1);
        // Empty keys share an address, but only one key is read at a time.
        Some(NodeIdentity::tagged(self.instance.address(), self.reading.is_none().into()))
    }

    fn container_identity(&self) -> Option<NodeIdentity> {
        let remembered = &self.reading.filter(|_| self.kind().is_container())?.remembered;
        (remembered.replace(remembered.get() + 1) < MAX_REMEMBERED).then(|| self.identity())?
    }
}

pub struct MeteredObject<'a> {
    object: Instance<'a>,
    reading: &'a Reading<'a>,
    index: OnceCell<FieldIndex<'a>>,
}

/// What one pass over an object's text finds, so that each lookup does not need a pass of its own.
struct FieldIndex<'a> {
    length: usize,
    /// The entries that the schema may ask for, sorted by key. The schema's size bounds their number.
    fields: Vec<(Cow<'a, str>, Instance<'a>)>,
}

impl<'a> MeteredObject<'a> {
    fn index(&self) -> &FieldIndex<'a> {
        self.index.get_or_init(|| {
            let (mut length, mut fields) = (0, Vec::new());
            for (key, field) in self.object.entries() {
                length += 1;
                if length <= ALWAYS_INDEXED || self.reading.keys.names.contains(&*key) {
                    fields.push((key, field));
                }
            }
            fields.sort_unstable_by(|left, right| left.0.cmp(&right.0));
            FieldIndex { length, fields }
        })
    }
}

impl<'a> Object<'a, Metered> for MeteredObject<'a> {
    type Node = MeteredNode<'a>;
    type MemberName = Cow<'a, str>;
    type MembersIter = Box<dyn Iterator<Item = (Cow<'a, str>, MeteredNode<'a>)> + 'a>;

    fn len(&self) -> usize {
        match self.object {
            Instance::Tree(_) => self.object.member_count(),
            _ => self.index().length,
        }
    }

    fn get(&self, key: &String) -> Option<MeteredNode<'a>> {
        work::spend(2);
        let field = match self.object {
            Instance::Tree(object) => object.get(key)?.into(),
            _ => {
                debug_assert!(self.reading.keys.names.contains(key), "`KeyRules` missed the name {key}");
                let fields = &self.index().fields;
                fields[fields.binary_search_by(|(name, _)| (**name).cmp(key)).ok()?].1
            }
        };
        Some(self.reading.node(field))
    }

    fn members(&self) -> Self::MembersIter {
        let reading = self.reading;
        Box::new(self.object.entries().map(move |(key, field)| {
            reading.keys.pay_for_matching(&key);
            (key, reading.node(field))
        }))
    }
}

pub struct MeteredArray<'a> {
    array: Instance<'a>,
    reading: &'a Reading<'a>,
    length: OnceCell<usize>,
}

pub struct MeteredItems<'a>(Items<'a>, &'a Reading<'a>);

impl<'a> Iterator for MeteredItems<'a> {
    type Item = MeteredNode<'a>;

    fn next(&mut self) -> Option<MeteredNode<'a>> {
        self.0.next().map(|item| self.1.node(item))
    }
}

impl<'a> Array<'a, Metered> for MeteredArray<'a> {
    type Node = MeteredNode<'a>;
    type ElementsIter = MeteredItems<'a>;

    fn len(&self) -> usize {
        *self.length.get_or_init(|| self.array.member_count())
    }

    fn elements(&self) -> MeteredItems<'a> {
        MeteredItems(self.array.items(), self.reading)
    }

    fn is_unique(&self) -> bool {
        equality::has_unique_items(self.array)
    }
}

pub struct WrittenNumber<'a>(&'a str);

impl JsonNumber for WrittenNumber<'_> {
    fn as_u64(&self) -> Option<u64> {
        self.0.parse().ok()
    }

    fn as_i64(&self) -> Option<i64> {
        self.0.parse().ok()
    }

    fn as_f64(&self) -> Option<f64> {
        self.0.parse().ok().filter(|double: &f64| double.is_finite())
    }

    fn as_str(&self) -> Cow<'_, str> {
        self.0.into()
    }

    /// The crate calls this before arithmetic on big fractions, which is quadratic in the digits that the number has
    /// once its exponent is written out.
    fn to_number(&self) -> Cow<'_, Number> {
        let digits = Decimal::new(self.0).plain_length();
        work::spend(20 + digits * 2 + digits * digits / 100);
        Cow::Owned(self.0.parse().expect("the number has been checked"))
    }

    fn is_integer(&self) -> bool {
        Decimal::new(self.0).is_integer()
    }
}
