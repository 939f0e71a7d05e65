//! Reads any bytes as JSON that is made of the words that the code looks for, so that few inputs are wasted.

use serde_json::{Map, Value};

use crate::schema::tree::{self, Holds};

pub const TURN_WORDS: &str = "choices candidates message content output parts tool_calls toolCalls role assistant model \
    user type function custom function_call functionCall tool_use toolUse toolUseId server_tool_use method tools/call params \
    name id call_id arguments args input status incomplete completed finish_reason stopReason length promptFeedback text \
    function_call_output _meta ```json { } ``` null";
pub const ARGUMENT_WORDS: &str =
    "a b c A 库存 filter[size] type properties idempotency_key 1 1.0 true null [] 2024-02-29 ```json { } ```";

const KEYWORDS: &str = "type type type properties properties properties required items anyOf oneOf allOf $ref $defs enum \
    const default additionalProperties patternProperties prefixItems not if then else dependentSchemas dependencies \
    contains propertyNames unevaluatedProperties unevaluatedItems nullable x-hidden x-sensitive x-aliases description \
    minimum exclusiveMaximum multipleOf minLength minItems maxItems uniqueItems pattern format dependentRequired $id $anchor";
const TYPES: &str = "object object string integer number boolean array null dict";
const REFERENCES: &str = "# #/$defs/a #/$defs/b #/properties/a #/properties/b/items #/anyOf/0 #a";
const NUMBERS: &str = "0 1 2 -1 1.0 0.5 1e2 -0 1e400 1e-400 18446744073709551617";
const DEEPEST: usize = 8;

pub struct Dice<'a> {
    bytes: std::slice::Iter<'a, u8>,
    depth: usize,
}

impl<'a> Dice<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes: bytes.iter(), depth: 0 }
    }

    /// Zero once the bytes have run out.
    fn roll(&mut self, sides: usize) -> usize {
        self.bytes.next().map_or(0, |byte| usize::from(*byte) % sides)
    }

    fn pick(&mut self, words: &'static str) -> &'static str {
        words.split(' ').nth(self.roll(words.split(' ').count())).unwrap()
    }

    fn several<T, C: FromIterator<T>>(&mut self, mut one: impl FnMut(&mut Self) -> T) -> C {
        let count = if self.depth < DEEPEST { self.roll(6) } else { 0 };
        self.depth += 1;
        let all = (0..count).map(|_| one(self)).collect();
        self.depth -= 1;
        all
    }

    pub fn value(&mut self, words: &'static str) -> Value {
        match self.roll(12) {
            0 => Value::Null,
            1 => (self.roll(2) == 1).into(),
            2 => self.pick(NUMBERS).parse().unwrap(),
            3 | 4 => self.pick(words).into(),
            5 => self.several::<_, String>(|dice| crate::template::text_of(dice.value(words))).into(),
            6 => self.several::<_, String>(|dice| char::from(dice.roll(256) as u8)).into(),
            7 | 8 => self.several(|dice| dice.value(words)),
            _ => self.several(|dice| (dice.pick(words), dice.value(words))),
        }
    }

    pub fn schema(&mut self) -> Value {
        if self.roll(16) == 15 {
            return (self.roll(2) == 1).into();
        }
        let keywords: Map<_, _> = self.several(|dice| {
            let keyword = dice.pick(KEYWORDS);
            (keyword.to_owned(), dice.value_of(keyword))
        });
        keywords.into()
    }

    fn value_of(&mut self, keyword: &str) -> Value {
        let names = |dice: &mut Self| dice.several::<_, Value>(|dice| dice.pick(ARGUMENT_WORDS));
        match (keyword, tree::holds(keyword)) {
            _ if self.roll(16) == 15 => self.value(ARGUMENT_WORDS),
            (_, Some(Holds::One)) => self.schema(),
            (_, Some(Holds::List)) => self.several(Self::schema),
            (_, Some(Holds::Named)) => self.several(|dice| (dice.pick(ARGUMENT_WORDS), dice.schema())),
            ("type", _) if self.roll(4) == 3 => self.several(|dice| dice.pick(TYPES)),
            ("type", _) => self.pick(TYPES).into(),
            ("$ref", _) => self.pick(REFERENCES).into(),
            ("required", _) => names(self),
            ("enum", _) => self.several(|dice| dice.value(ARGUMENT_WORDS)),
            ("const" | "default", _) => self.value(ARGUMENT_WORDS),
            ("x-aliases" | "dependencies" | "dependentRequired", _) => {
                self.several(|dice| (dice.pick(ARGUMENT_WORDS), names(dice)))
            }
            ("nullable" | "x-hidden" | "x-sensitive" | "uniqueItems", _) => true.into(),
            ("format", _) => self.pick("date uri uuid time").into(),
            ("pattern", _) => self.pick(r"^a (?=1) \bb .*").into(),
            ("description" | "$id" | "$anchor", _) => self.pick(ARGUMENT_WORDS).into(),
            _ => self.pick(NUMBERS).parse().unwrap(),
        }
    }
}
