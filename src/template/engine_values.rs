//! Shows JSON text to the template engine, and turns the engine's values back into JSON.
//!
//! An array or an object is converted only as far as a template looks into it, so a large result that is counted,
//! sliced or passed on costs little more than its text.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, OnceLock},
    time::{Duration, Instant},
};

use minijinja::{
    ErrorKind,
    value::{Enumerator, Object, ObjectExt, ObjectRepr, Value as Jinja, ValueKind},
};
use serde_json::Number;

use crate::json::{JsonKind, JsonText, JsonView};

/// What the values that one evaluation looks at may take in all. The engine's own limit counts instructions, and one
/// instruction, such as `in` or `sort`, can go through a whole list.
pub const MAX_IMPORTED_BYTES: usize = 128 << 20;
pub const MAX_TIME: Duration = Duration::from_secs(5);
/// What the engine takes for a scalar, and for a container, beside any text.
const SCALAR_BYTES: usize = size_of::<Jinja>();
const CONTAINER_BYTES: usize = 160;
/// A larger member is converted only once, however often a loop names it.
const KEPT_MEMBER_BYTES: usize = 1024;

/// What the conversions of one scope share.
#[derive(Debug)]
pub struct Converter {
    max_bytes: usize,
    max_nesting: usize,
    state: Mutex<ConverterState>,
}

#[derive(Debug, Default)]
struct ConverterState {
    /// Maps the bits of each double that has been seen to the number as it was written, or to `None` if it was written
    /// in two ways. The engine computes with doubles, and this lets one that passes through unchanged keep its digits.
    digits: HashMap<u64, Option<JsonText>>,
    /// Absent outside an evaluation, where nothing is limited.
    allowance: Option<Allowance>,
}

#[derive(Debug)]
struct Allowance {
    /// Absent once the evaluation has passed a limit.
    bytes: Option<usize>,
    until: Instant,
}

impl Object for Converter {}

impl Converter {
    pub fn new(max_bytes: usize, max_nesting: usize) -> Arc<Self> {
        Arc::new(Self { max_bytes, max_nesting, state: Mutex::default() })
    }

    pub fn max_bytes(&self) -> usize {
        self.max_bytes
    }

    /// Runs one evaluation. Returns `None` if it passed a limit, since containers have then seemed shorter than they
    /// are.
    pub fn within_limits<T>(&self, evaluate: impl FnOnce() -> T) -> Option<T> {
        let allowance = Allowance { bytes: Some(MAX_IMPORTED_BYTES), until: Instant::now() + MAX_TIME };
        self.state.lock().unwrap().allowance = Some(allowance);
        let result = evaluate();
        self.state.lock().unwrap().allowance.take()?.bytes.map(|_| result)
    }

    fn spend(&self, bytes: usize) -> Option<()> {
        let mut state = self.state.lock().unwrap();
        let Some(allowance) = &mut state.allowance else { return Some(()) };
        allowance.bytes = allowance.bytes?.checked_sub(bytes).filter(|_| Instant::now() < allowance.until);
        allowance.bytes.map(drop)
    }

    /// Returns `None` once the evaluation has passed a limit.
    pub fn import(self: &Arc<Self>, json: JsonText) -> Option<Jinja> {
        let view = json.view();
        let is_container = view.kind().is_container();
        self.spend(if is_container { CONTAINER_BYTES } else { SCALAR_BYTES + json.size() })?;
        Some(match view.kind() {
            JsonKind::Null => ().into(),
            JsonKind::Boolean => (view.as_bool() == Some(true)).into(),
            JsonKind::String => view.as_text().unwrap_or_default().as_ref().into(),
            JsonKind::Number => return self.import_number(json),
            JsonKind::Array | JsonKind::Object => {
                Jinja::from_object(Container { json, converter: self.clone(), members: OnceLock::new() })
            }
        })
    }

    fn import_number(&self, number: JsonText) -> Option<Jinja> {
        if let Ok(integer) = number.json().parse::<i128>() {
            return Some(i64::try_from(integer).map_or(integer.into(), Jinja::from));
        }
        let double: f64 = number.json().parse().expect("a JSON number is a float literal");
        self.spend(2 * size_of::<(u64, JsonText)>())?;
        let mut state = self.state.lock().unwrap();
        let written = state.digits.entry(double.to_bits()).or_insert_with(|| Some(number.clone()));
        written.take_if(|written| *written != number);
        Some(double.into())
    }

    pub fn export(&self, value: &Jinja) -> Result<JsonText, minijinja::Error> {
        let mut json = Vec::new();
        self.write(value, self.max_nesting, &mut json)?;
        // Reading it merges keys that have become the same, such as 1 and "1".
        JsonText::read(&json, self.max_nesting).map_err(|_| ErrorKind::WriteFailure.into())
    }

    /// The engine's sequences can be lazy and can share items, so a cheap value may be huge once written out.
    fn write(&self, value: &Jinja, levels: usize, json: &mut Vec<u8>) -> Result<(), minijinja::Error> {
        let whole = value.downcast_object_ref::<Container>().map(|container| container.json.json());
        if json.len() + whole.or(value.as_str()).map_or(0, str::len) > self.max_bytes {
            return Err(ErrorKind::WriteFailure.into());
        } else if let Some(whole) = whole {
            json.extend_from_slice(whole.as_bytes());
            return Ok(());
        }
        let deeper = || levels.checked_sub(1).ok_or(ErrorKind::WriteFailure);
        let not_json = || minijinja::Error::new(ErrorKind::InvalidOperation, "the result is not a JSON value");
        let scalar = match value.kind() {
            ValueKind::Undefined => return Err(ErrorKind::UndefinedError.into()),
            ValueKind::None => JsonText::NULL,
            ValueKind::Bool => JsonText::of(&value.is_true()),
            ValueKind::String => JsonText::of(&value.as_str()),
            ValueKind::Number if value.is_integer() => {
                JsonText::of(&value.to_string().parse::<Number>().map_err(|_| not_json())?)
            }
            ValueKind::Number => {
                let double = f64::try_from(value.clone())?;
                let written = self.state.lock().unwrap().digits.get(&double.to_bits()).cloned().flatten();
                written.or_else(|| Number::from_f64(double).map(|it| JsonText::of(&it))).ok_or_else(not_json)?
            }
            kind @ (ValueKind::Seq | ValueKind::Iterable | ValueKind::Map) => {
                let is_map = kind == ValueKind::Map;
                json.push(if is_map { b'{' } else { b'[' });
                for (position, member) in value.try_iter()?.checked().enumerate() {
                    let mut member = member?;
                    json.extend((position > 0).then_some(b','));
                    if is_map {
                        self.write(&text_of(self.export(&member)?.view()).into(), deeper()?, json)?;
                        json.push(b':');
                        member = value.get_item(&member)?;
                    }
                    self.write(&member, deeper()?, json)?;
                }
                json.push(if is_map { b'}' } else { b']' });
                return Ok(());
            }
            _ => return Err(not_json()),
        };
        json.extend_from_slice(scalar.json().as_bytes());
        Ok(())
    }
}

/// Writes a value as it reads inside text: a string as it is, null as nothing, and the rest as JSON.
pub fn text_of(value: JsonView) -> String {
    match value.as_text() {
        Some(text) => text.into_owned(),
        None if value.is_null() => String::new(),
        None => value.json().into(),
    }
}

/// An array, or an object. An object keeps its keys in order, which the engine's own maps do not.
#[derive(Debug)]
struct Container {
    json: JsonText,
    converter: Arc<Converter>,
    members: OnceLock<Box<Members>>,
}

#[derive(Debug)]
struct Members {
    /// Where each item, or each entry's key, starts in the container's text.
    starts: Vec<usize>,
    /// An object's `starts`, sorted by key.
    by_key: Vec<usize>,
    /// The large members that have been converted, by their starts.
    kept: Mutex<HashMap<usize, Jinja>>,
}

impl Container {
    fn members(&self) -> &Members {
        self.members.get_or_init(|| {
            let view = self.json.view();
            let starts = view.items().chain(view.written_entries().map(|(key, _)| key));
            let starts: Vec<_> = starts.map(|member| view.offset_of(member)).collect();
            let mut by_key = if view.is_object() { starts.clone() } else { Vec::new() };
            by_key.sort_unstable_by_key(|start| view.at(*start).json());
            // If this passes the limit, the next import says so.
            self.converter.spend(size_of::<Members>() + size_of_val(&starts[..]) + size_of_val(&by_key[..]));
            Box::new(Members { starts, by_key, kept: Mutex::default() })
        })
    }

    fn import_at(&self, start: usize) -> Option<Jinja> {
        let kept = &self.members().kept;
        if let Some(member) = kept.lock().unwrap().get(&start) {
            return self.converter.spend(0).map(|()| member.clone());
        }
        let member = self.json.view().at(start);
        let imported = self.converter.import(self.json.slice(member))?;
        if member.json().len() > KEPT_MEMBER_BYTES {
            kept.lock().unwrap().insert(start, imported.clone());
        }
        Some(imported)
    }
}

impl Object for Container {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        if self.json.view().is_object() { ObjectRepr::Map } else { ObjectRepr::Seq }
    }

    fn get_value(self: &Arc<Self>, key: &Jinja) -> Option<Jinja> {
        let (view, Members { starts, by_key, .. }) = (self.json.view(), self.members());
        if !view.is_object() {
            return self.import_at(*starts.get(key.as_usize()?)?);
        }
        let key = JsonText::of(key.as_str()?);
        let found = by_key.binary_search_by_key(&key.json(), |start| view.at(*start).json()).ok()?;
        self.import_at(by_key[found] + key.size() + ":".len())
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        self.mapped_rev_enumerator(|this| {
            Box::new(MemberIterator { container: this, left: this.members().starts.iter() })
        })
    }

    fn enumerator_len(self: &Arc<Self>) -> Option<usize> {
        Some(self.members().starts.len())
    }
}

/// Yields an array's items or an object's keys, and ends early once the evaluation has passed a limit.
struct MemberIterator<'a> {
    container: &'a Container,
    left: std::slice::Iter<'a, usize>,
}

impl Iterator for MemberIterator<'_> {
    type Item = Jinja;

    fn next(&mut self) -> Option<Jinja> {
        self.container.import_at(*self.left.next()?)
    }

    fn nth(&mut self, skipped: usize) -> Option<Jinja> {
        self.container.import_at(*self.left.nth(skipped)?)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.left.size_hint()
    }
}

impl DoubleEndedIterator for MemberIterator<'_> {
    fn next_back(&mut self) -> Option<Jinja> {
        self.container.import_at(*self.left.next_back()?)
    }
}
