//! Turns a fuzzer's bytes into JSON that is made of the words that the code looks for, so that few inputs are wasted.

use serde_json::{Map, Value};

use crate::schema::tree::{self, SubschemaLayout};

pub const TURN_WORDS: &str = "choices candidates message content output parts tool_calls toolCalls role assistant model \
    user type function custom function_call functionCall tool_use toolUse toolUseId server_tool_use method tools/call params \
    name id call_id arguments args input status incomplete completed finish_reason stopReason length promptFeedback text \
    function_call_output steps user_input namespace toolset_name caller _meta ```json { } ``` null";
pub const ARGUMENT_WORDS: &str =
    "a b c A 库存 filter[size] type properties idempotency_key 1 1.0 true null [] 2024-02-29 ```json { } ```";

const KEYWORDS: &str = "type type type properties properties properties required items anyOf oneOf allOf $ref $defs enum \
    const default additionalProperties patternProperties prefixItems not if then else dependentSchemas dependencies \
    contains propertyNames unevaluatedProperties unevaluatedItems nullable x-hidden x-sensitive x-aliases description \
    minimum exclusiveMaximum multipleOf minLength minItems maxItems uniqueItems pattern format dependentRequired $id $anchor";
const TYPES: &str = "object object string integer number boolean array null dict";
const REFERENCES: &str = "# #/$defs/a #/$defs/b #/properties/a #/properties/b/items #/anyOf/0 #a";
const NUMBERS: &str = "0 1 2 -1 1.0 0.5 1e2 -0 1e400 1e-400 18446744073709551617";
const MAX_DEPTH: usize = 8;

/// Generates values and schemas, and spends one input byte on each choice.
pub struct Generator<'a> {
    bytes: std::slice::Iter<'a, u8>,
    depth: usize,
}

impl<'a> Generator<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes: bytes.iter(), depth: 0 }
    }

    /// Chooses a number below `count`. It is zero once the bytes have run out, which ends the generation.
    fn choose(&mut self, count: usize) -> usize {
        self.bytes.next().map_or(0, |byte| usize::from(*byte) % count)
    }

    fn pick(&mut self, words: &'static str) -> &'static str {
        words.split(' ').nth(self.choose(words.split(' ').count())).unwrap()
    }

    /// Generates up to five members of a collection, or none at `MAX_DEPTH`.
    fn several<T, C: FromIterator<T>>(&mut self, mut one: impl FnMut(&mut Self) -> T) -> C {
        let count = if self.depth < MAX_DEPTH { self.choose(6) } else { 0 };
        self.depth += 1;
        let all = (0..count).map(|_| one(self)).collect();
        self.depth -= 1;
        all
    }

    pub fn value(&mut self, words: &'static str) -> Value {
        match self.choose(12) {
            0 => Value::Null,
            1 => (self.choose(2) == 1).into(),
            2 => self.pick(NUMBERS).parse().unwrap(),
            3 | 4 => self.pick(words).into(),
            5 => self
                .several::<_, String>(|generator| {
                    crate::template::text_of(crate::json::JsonText::from(generator.value(words)).view())
                })
                .into(),
            6 => self.several::<_, String>(|generator| char::from(generator.choose(256) as u8)).into(),
            7 | 8 => self.several(|generator| generator.value(words)),
            _ => self.several(|generator| (generator.pick(words), generator.value(words))),
        }
    }

    pub fn schema(&mut self) -> Value {
        if self.choose(16) == 15 {
            return (self.choose(2) == 1).into();
        }
        let keywords: Map<_, _> = self.several(|generator| {
            let keyword = generator.pick(KEYWORDS);
            (keyword.to_owned(), generator.value_of(keyword))
        });
        keywords.into()
    }

    /// Generates a keyword's value, which is usually of the type that the keyword expects.
    fn value_of(&mut self, keyword: &str) -> Value {
        let names = |generator: &mut Self| generator.several::<_, Value>(|generator| generator.pick(ARGUMENT_WORDS));
        match (keyword, tree::subschema_layout(keyword)) {
            _ if self.choose(16) == 15 => self.value(ARGUMENT_WORDS),
            (_, Some(SubschemaLayout::One)) => self.schema(),
            (_, Some(SubschemaLayout::List)) => self.several(Self::schema),
            (_, Some(SubschemaLayout::Named)) => {
                self.several(|generator| (generator.pick(ARGUMENT_WORDS), generator.schema()))
            }
            ("type", _) if self.choose(4) == 3 => self.several(|generator| generator.pick(TYPES)),
            ("type", _) => self.pick(TYPES).into(),
            ("$ref", _) => self.pick(REFERENCES).into(),
            ("required", _) => names(self),
            ("enum", _) => self.several(|generator| generator.value(ARGUMENT_WORDS)),
            ("const" | "default", _) => self.value(ARGUMENT_WORDS),
            ("x-aliases" | "dependencies" | "dependentRequired", _) => {
                self.several(|generator| (generator.pick(ARGUMENT_WORDS), names(generator)))
            }
            ("nullable" | "x-hidden" | "x-sensitive" | "uniqueItems", _) => true.into(),
            ("format", _) => self.pick("date uri uuid time").into(),
            ("pattern", _) => self.pick(r"^a (?=1) \bb .*").into(),
            ("description" | "$id" | "$anchor", _) => self.pick(ARGUMENT_WORDS).into(),
            _ => self.pick(NUMBERS).parse().unwrap(),
        }
    }
}
