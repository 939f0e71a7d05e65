//! Finds the top-level parameters of a skill, wherever its schema declares them, and reads a value for each from text.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use crate::{
    json,
    schema::{FileCount, Types, tree},
    skill::Skill,
};

/// The keywords whose subschemas always apply to the same value as their parent, and those whose subschemas may.
const CERTAIN: &[&str] = &["allOf"];
const POSSIBLE: &[&str] = &["allOf", "anyOf", "oneOf", "then", "else"];

pub struct Parameter<'a> {
    pub name: &'a str,
    pub types: Types,
    pub files: Option<FileCount>,
    pub is_required: bool,
    /// For each place that declares it, the schemas that apply there, its own first.
    declarations: Vec<Vec<&'a Value>>,
}

/// How the field `as.NAME` says that a parameter is sent.
#[derive(Clone, Copy, Default, PartialEq, strum::EnumString, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum SendAs {
    /// The parameter's types decide whether what was typed is text or JSON.
    #[default]
    Typed,
    Text,
    Json,
    Empty,
    Null,
}

/// The parameters that a model sees, in the order of the schema.
pub fn of(skill: &Skill) -> Vec<Parameter<'_>> {
    let root = skill.parameters.visible();
    let lists = applied(root, root, CERTAIN).into_iter().filter_map(|schema| schema["required"].as_array());
    let required: HashSet<_> = lists.flatten().filter_map(Value::as_str).collect();
    let (mut parameters, mut positions) = (Vec::new(), HashMap::new());
    for (name, schema) in
        applied(root, root, POSSIBLE).into_iter().filter_map(|it| it["properties"].as_object()).flatten()
    {
        let position = *positions.entry(name).or_insert_with(|| {
            parameters.push(Parameter {
                name,
                types: skill.parameters.types_of(name),
                files: skill.parameters.file_count(name),
                is_required: required.contains(name.as_str()),
                declarations: Vec::new(),
            });
            parameters.len() - 1
        });
        parameters[position].declarations.push(applied(root, schema, CERTAIN));
    }
    parameters
}

/// Returns `schema`, and all that it leads to through `$ref` and `keywords`. A definition is visited only once.
fn applied<'a>(root: &'a Value, schema: &'a Value, keywords: &[&str]) -> Vec<&'a Value> {
    let (mut found, mut definitions, mut next) = (vec![schema], HashSet::new(), 0);
    while let Some(&schema) = found.get(next) {
        let definition = tree::referenced(schema).filter(|name| definitions.insert(*name));
        found.extend(definition.map(|name| &root["$defs"][name]));
        found.extend(keywords.iter().filter_map(|keyword| schema.get(keyword)).flat_map(json::one_or_many));
        next += 1;
    }
    found
}

impl Parameter<'_> {
    pub fn keyword(&self, name: &str) -> Option<&Value> {
        self.declarations.iter().flatten().find_map(|schema| schema.get(name))
    }

    /// The values that it can have, if they are few enough to list.
    pub fn options(&self) -> Option<Vec<Value>> {
        let (mut options, mut seen) = (Vec::new(), HashSet::new());
        for schemas in &self.declarations {
            let listed = |schema: &&'_ Value| match schema.get("const") {
                Some(only) => Some(vec![only.clone()]),
                None => schema["enum"].as_array().cloned(),
            };
            let Some(listed) = schemas.iter().find_map(listed) else {
                return (self.types | Types::NULL == Types::BOOLEAN | Types::NULL)
                    .then(|| vec![true.into(), false.into()]);
            };
            options.extend(listed.into_iter().filter(|option| seen.insert(option.to_string())));
        }
        Some(options)
    }

    pub fn takes_text(&self) -> bool {
        self.types.overlaps(Types::STRING)
    }

    fn takes_only_text(&self) -> bool {
        self.types | Types::NULL == Types::STRING | Types::NULL
    }

    /// The ways to send it that the form offers beside [`SendAs::Typed`].
    pub fn other_ways(&self) -> Vec<SendAs> {
        let options = self.options();
        let is_free_text = self.takes_text() && self.files.is_none() && options.is_none();
        let ways = [
            (SendAs::Text, is_free_text && !self.takes_only_text()),
            (SendAs::Json, is_free_text),
            (SendAs::Empty, is_free_text || options.is_some_and(|all| all.contains(&"".into()))),
            (SendAs::Null, self.types.overlaps(Types::NULL)),
        ];
        ways.into_iter().filter(|(_, is_offered)| *is_offered).map(|(way, _)| way).collect()
    }

    /// The text that stands for one of its options.
    pub fn spell(&self, option: &Value) -> String {
        match option.as_str() {
            Some(text) if self.read(text, json::MAX_NESTING) == *option => text.into(),
            _ => option.to_string(),
        }
    }

    /// Text is parsed if it is JSON of a type that the parameter takes, unless that takes nothing but text. Other text
    /// stays as it is, so that validation can say what was expected.
    pub fn read(&self, text: &str, nesting: usize) -> Value {
        if self.files == Some(FileCount::List) && !text.trim_start().starts_with('[') {
            return text.split([' ', ',']).filter(|id| !id.is_empty()).collect();
        } else if self.takes_only_text() {
            return text.into();
        }
        let parsed = json::parse(text.as_bytes(), nesting).ok();
        parsed.filter(|value| self.types.admits(value) || !self.takes_text()).unwrap_or_else(|| text.into())
    }
}
