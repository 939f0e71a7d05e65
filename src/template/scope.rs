//! The variables that templates see, and their conversion from JSON to the engine's values and back.

use std::{cell::OnceCell, collections::HashMap, sync::Arc};

use minijinja::{
    ErrorKind, Output, State,
    value::{Enumerator, Object, ObjectExt, Value as Jinja, ValueKind},
};
use serde_json::{Map, Number, Value};

use super::error::Error;
use crate::config::Limits;

/// The variable under which the formatter finds the `JsonExporter`. It is not an identifier, so no template can name
/// it.
const EXPORTER: &str = "<exporter>";

/// The named JSON values that a template can read, and the limits on what it produces.
pub struct TemplateScope<'a> {
    roots: Vec<(&'a str, &'a Value)>,
    /// The scope that this one extends.
    outer: Option<&'a TemplateScope<'a>>,
    max_bytes: usize,
    max_nesting: usize,
    /// The roots as the engine's values, with their exporter. They are converted on first use, since most templates are
    /// plain paths.
    converted: OnceCell<(Jinja, Arc<JsonExporter>)>,
}

impl<'a> TemplateScope<'a> {
    pub fn new(roots: impl IntoIterator<Item = (&'a str, &'a Value)>, limits: &Limits) -> Self {
        Self {
            roots: roots.into_iter().collect(),
            outer: None,
            max_bytes: usize::try_from(limits.request_body.as_u64()).unwrap_or(usize::MAX),
            max_nesting: limits.nesting,
            converted: OnceCell::new(),
        }
    }

    /// Makes an inner scope that adds `roots` to this one's. This scope's values are converted only once, however many
    /// inner scopes it has.
    pub fn with(&'a self, roots: impl IntoIterator<Item = (&'a str, &'a Value)>) -> Self {
        Self { roots: roots.into_iter().collect(), outer: Some(self), converted: OnceCell::new(), ..*self }
    }

    /// The value at a dotted path.
    pub fn get(&self, path: &str) -> Option<&'a Value> {
        let mut names = path.split('.');
        let first = names.next()?;
        let Some((_, root)) = self.roots.iter().find(|(name, _)| *name == first) else { return self.outer?.get(path) };
        names.try_fold(*root, |value, name| value.get(name))
    }

    pub(super) fn max_bytes(&self) -> usize {
        self.max_bytes
    }

    /// The scope as a context that the engine can render with.
    pub fn for_engine(&self) -> Jinja {
        self.converted().0.clone()
    }

    pub(super) fn to_json(&self, value: &Jinja, source: &str) -> Result<Value, Error> {
        self.converted().1.export(value).map_err(|error| Error::from_engine(source, &error))
    }

    fn converted(&self) -> &(Jinja, Arc<JsonExporter>) {
        self.converted.get_or_init(|| {
            let mut digits = WrittenNumbers::new();
            let mut roots: Vec<_> =
                self.roots.iter().map(|(name, value)| (*name, import(value, &mut digits))).collect();
            let outer = self.outer.map(|outer| outer.converted().1.clone());
            for (scope, (name, _)) in
                self.outer.iter().flat_map(|outer| outer.roots.iter().map(move |root| (outer, root)))
            {
                roots.extend(scope.converted().0.get_attr(name).ok().map(|value| (*name, value)));
            }
            let exporter =
                Arc::new(JsonExporter { digits, outer, max_bytes: self.max_bytes, max_nesting: self.max_nesting });
            roots.push((EXPORTER, Jinja::from_dyn_object(exporter.clone())));
            (Jinja::from_pairs(roots), exporter)
        })
    }
}

/// Maps the bits of each double in the scope to the number as it was written, or to `None` if it was written in two
/// ways. The engine computes with doubles, and this lets one that passes through unchanged keep its digits.
type WrittenNumbers = HashMap<u64, Option<Number>>;

/// Converts JSON to the engine's value, and records in `digits` how its numbers were written.
fn import(value: &Value, digits: &mut WrittenNumbers) -> Jinja {
    match value {
        Value::Null => ().into(),
        Value::Bool(flag) => (*flag).into(),
        Value::String(text) => text.as_str().into(),
        Value::Number(number) => import_number(number, digits),
        Value::Array(items) => items.iter().map(|item| import(item, digits)).collect::<Vec<_>>().into(),
        Value::Object(fields) => {
            let mut map = OrderedMap::default();
            for (key, value) in fields {
                let key = Arc::<str>::from(key.as_str());
                map.values.insert(key.clone(), import(value, digits));
                map.keys.push(key);
                map.numbers.push(value.as_number().cloned());
            }
            Jinja::from_object(map)
        }
    }
}

fn import_number(number: &Number, digits: &mut WrittenNumbers) -> Jinja {
    if let Some(integer) = number.as_i64() {
        return integer.into();
    }
    if let Some(integer) = number.as_i128() {
        return integer.into();
    }
    let double: f64 = number.as_str().parse().expect("a JSON number is a float literal");
    let written = digits.entry(double.to_bits()).or_insert_with(|| Some(number.clone()));
    written.take_if(|written| written != number);
    double.into()
}

/// An object that keeps its keys in order, which the engine's own maps do not.
#[derive(Debug, Default)]
struct OrderedMap {
    keys: Vec<Arc<str>>,
    values: HashMap<Arc<str>, Jinja>,
    /// For each key whose value is a number, that number as it was written.
    numbers: Vec<Option<Number>>,
}

impl Object for OrderedMap {
    fn get_value(self: &Arc<Self>, key: &Jinja) -> Option<Jinja> {
        self.values.get(key.as_str()?).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        self.mapped_enumerator(|this| Box::new(this.keys.iter().cloned().map(Jinja::from)))
    }
}

/// Converts the engine's values back to JSON, within the scope's limits.
#[derive(Debug)]
struct JsonExporter {
    digits: WrittenNumbers,
    outer: Option<Arc<JsonExporter>>,
    max_bytes: usize,
    max_nesting: usize,
}

impl Object for JsonExporter {}

impl JsonExporter {
    fn export(&self, value: &Jinja) -> Result<Value, minijinja::Error> {
        self.convert(value, self.max_nesting, &mut self.max_bytes.clone())
    }

    /// Converts a value within `levels` of nesting and what is left of `bytes`. The engine's sequences can be lazy and
    /// can share items, so a cheap value may be huge once written out.
    fn convert(&self, value: &Jinja, levels: usize, bytes: &mut usize) -> Result<Value, minijinja::Error> {
        let size = 2 + value.as_str().map_or(0, str::len);
        *bytes = bytes.checked_sub(size).ok_or(ErrorKind::WriteFailure)?;
        let deeper = || levels.checked_sub(1).ok_or(ErrorKind::WriteFailure);
        let not_json = || minijinja::Error::new(ErrorKind::InvalidOperation, "the result is not a JSON value");
        match value.kind() {
            ValueKind::Undefined => Err(ErrorKind::UndefinedError.into()),
            ValueKind::None => Ok(Value::Null),
            ValueKind::Bool => Ok(value.is_true().into()),
            ValueKind::String => Ok(value.as_str().into()),
            ValueKind::Number if value.is_integer() => value.to_string().parse().map_err(|_| not_json()),
            ValueKind::Number => {
                let double = f64::try_from(value.clone())?;
                let written = [self]
                    .into_iter()
                    .chain(self.outer.as_deref())
                    .find_map(|it| it.digits.get(&double.to_bits()))
                    .cloned()
                    .flatten();
                written.or_else(|| Number::from_f64(double)).map(Value::Number).ok_or_else(not_json)
            }
            ValueKind::Seq | ValueKind::Iterable => {
                value.try_iter()?.checked().map(|item| self.convert(&item?, deeper()?, bytes)).collect()
            }
            ValueKind::Map => {
                let numbers = value.downcast_object_ref::<OrderedMap>().map_or(&[][..], |map| &map.numbers);
                let mut fields = Map::new();
                for (index, key) in value.try_iter()?.enumerate() {
                    let name = text_of(self.convert(&key, deeper()?, bytes)?);
                    let field = match numbers.get(index) {
                        Some(Some(number)) => number.clone().into(),
                        _ => self.convert(&value.get_item(&key)?, deeper()?, bytes)?,
                    };
                    fields.insert(name, field);
                }
                Ok(fields.into())
            }
            _ => Err(not_json()),
        }
    }
}

/// Writes a value as it reads inside text: a string as it is, null as nothing, and the rest as JSON.
pub fn text_of(value: Value) -> String {
    match value {
        Value::String(text) => text,
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

/// Converts a value to JSON from inside a filter, with the digits and limits of the scope that is being rendered.
pub fn as_json(state: &State, value: &Jinja) -> Result<Value, minijinja::Error> {
    let exporter = state.lookup(EXPORTER).and_then(|exporter| exporter.downcast_object::<JsonExporter>());
    exporter.ok_or(ErrorKind::InvalidOperation)?.export(value)
}

/// The engine's formatter. It makes a value print the same in a template with statements as in one without.
pub(super) fn print(output: &mut Output, state: &mut State, value: &Jinja) -> Result<(), minijinja::Error> {
    let exporter = state.lookup(EXPORTER).and_then(|exporter| exporter.downcast_object::<JsonExporter>());
    match exporter {
        Some(exporter) if !value.is_undefined() => Ok(output.write_str(&text_of(exporter.export(value)?))?),
        _ => Ok(()),
    }
}
