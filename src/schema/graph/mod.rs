//! A schema as nodes that refer to each other by index, to be walked beside a value.

mod build;

use std::{
    collections::HashMap,
    ops::Index,
    sync::{Arc, OnceLock},
};

use jsonschema::{Draft, ValidationError, Validator};
use regex::Regex;
use serde_json::{Map, Value};

use super::{tree, types::Types};

pub type Id = usize;
pub const ROOT: Id = 0;

/// Formats that authors use loosely (`time` for 10:30), which would refuse what their skill expects.
const UNCHECKED_FORMATS: &str = "time duration hostname idn-hostname idn-email iri iri-reference uri-reference \
    uri-template json-pointer relative-json-pointer regex";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Purpose {
    Arguments,
    Output,
}

#[derive(Debug)]
pub struct Graph {
    pub schema: Value,
    pub purpose: Purpose,
    pub nodes: Vec<Node>,
    pub has_hidden: bool,
    pub sensitive_names: Vec<String>,
}

#[derive(Debug, Default)]
pub struct Node {
    pub pointer: String,
    /// What the node allows, given its `enum` and the schemas that it applies.
    pub types: Types,
    /// `enum` or `const`.
    pub options: Option<Vec<Value>>,
    /// `x-aliases`: the value that each lowercase alias stands for.
    pub aliases: HashMap<String, Value>,
    pub hidden: bool,
    pub sensitive: bool,
    /// Whether this node or anything below it is sensitive.
    pub holds_sensitive: bool,
    pub has_broken_default: bool,

    /// `$ref` and `allOf`.
    pub all: Vec<Id>,
    /// `anyOf` and `oneOf`.
    pub unions: Vec<Union>,
    pub conditionals: Vec<Conditional>,

    pub properties: HashMap<String, Id>,
    /// The key behind each alias that a provider may have been given.
    pub renamed: HashMap<String, String>,
    /// Each property that has a valid default, in the author's order.
    pub defaults: Vec<(String, Value)>,
    pub required: Vec<String>,
    /// A pattern that `regex` cannot compile, such as one with a look-around, is `None`.
    pub patterns: Vec<(Option<Regex>, Id)>,
    pub additional: Option<Id>,
    pub prefix: Vec<Id>,
    pub items: Option<Id>,
    /// `contains` and `unevaluated*`, which apply to only some of the members.
    pub some_members: Vec<Id>,

    validator: OnceLock<Option<Arc<Validator>>>,
    own_validator: OnceLock<Option<Arc<Validator>>>,
}

#[derive(Debug)]
pub struct Union {
    pub branches: Vec<Id>,
    pub exclusive: bool,
}

#[derive(Debug)]
pub struct Conditional {
    pub when: Condition,
    pub then: Id,
}

#[derive(Debug)]
pub enum Condition {
    Matches(Id),
    Fails(Id),
    Has(String),
}

impl Node {
    /// The schemas that certainly apply to a field.
    pub fn field(&self, key: &str) -> impl Iterator<Item = Id> {
        let declared = self.properties.get(key).copied();
        let matching = move || self.patterns.iter().filter(move |(p, _)| p.as_ref().is_some_and(|p| p.is_match(key)));
        let is_additional =
            declared.is_none() && matching().next().is_none() && self.patterns.iter().all(|(p, _)| p.is_some());
        declared.into_iter().chain(matching().map(|(_, id)| *id)).chain(self.additional.filter(|_| is_additional))
    }

    pub fn item(&self, index: usize) -> Option<Id> {
        self.prefix.get(index).copied().or(self.items)
    }

    /// The schemas that may apply to the same value as this one.
    pub fn applied(&self) -> impl Iterator<Item = Id> {
        let branches = self.unions.iter().flat_map(|union| &union.branches);
        self.all.iter().chain(branches).copied().chain(self.conditionals.iter().map(|conditional| conditional.then))
    }
}

impl Graph {
    /// `ids`, and every schema that applies whenever they do.
    pub fn certain(&self, ids: Vec<Id>) -> Vec<Id> {
        close(ids, |id| self[id].all.iter().copied())
    }

    /// `ids`, and every schema that may apply to the same value.
    pub fn possible(&self, ids: Vec<Id>) -> Vec<Id> {
        close(ids, |id| self[id].applied())
    }

    /// Every schema that may apply to a field, given all that may apply to its object.
    pub fn possible_field(&self, object: &[Id], key: &str) -> Vec<Id> {
        let mut ids = Vec::new();
        for node in object.iter().map(|&id| &self[id]) {
            let key = node.renamed.get(key).map_or(key, String::as_str);
            ids.extend(node.field(key));
            if !node.properties.contains_key(key) {
                let unreadable = node.patterns.iter().filter(|(pattern, _)| pattern.is_none());
                ids.extend(unreadable.flat_map(|(_, id)| node.additional.into_iter().chain([*id])));
                ids.extend(&node.some_members);
            }
        }
        self.possible(ids)
    }

    pub fn possible_item(&self, array: &[Id], index: usize) -> Vec<Id> {
        let nodes = array.iter().map(|&id| &self[id]);
        self.possible(nodes.flat_map(|node| node.item(index).into_iter().chain(node.some_members.clone())).collect())
    }

    /// What all of `ids` allow.
    pub fn types(&self, ids: &[Id]) -> Types {
        ids.iter().fold(Types::ANY, |types, &id| types & self[id].types)
    }

    pub fn is_hidden(&self, property: Id) -> bool {
        self.has_hidden && self.possible(vec![property]).iter().any(|&id| self[id].hidden)
    }

    pub fn source(&self, id: Id) -> &Value {
        self.schema.pointer(&self[id].pointer).unwrap_or(&Value::Null)
    }

    /// Most nodes are never asked, so each is compiled on first use.
    pub fn validator(&self, id: Id) -> Option<&Validator> {
        self[id].validator.get_or_init(|| self.build(self.source(id).clone()).ok()).as_deref()
    }

    pub fn is_valid(&self, id: Id, value: &Value) -> bool {
        self.validator(id).is_some_and(|validator| validator.is_valid(value))
    }

    /// Checks only the keywords that the graph has no field for, so it never descends into members.
    pub fn own_validator(&self, id: Id) -> Option<&Validator> {
        let is_own = |keyword: &str| match keyword {
            "not" | "contains" | "propertyNames" => true,
            "$ref" | "type" | "required" => false,
            _ => tree::holds(keyword).is_none(),
        };
        let build = || {
            let keywords = self.source(id).as_object()?.iter().filter(|(keyword, _)| is_own(keyword));
            self.build(keywords.map(|(keyword, value)| (keyword.clone(), value.clone())).collect::<Map<_, _>>().into())
                .ok()
        };
        self[id].own_validator.get_or_init(build).as_deref()
    }

    fn build(&self, schema: Value) -> Result<Arc<Validator>, ValidationError<'static>> {
        let options = jsonschema::options()
            .with_draft(Draft::Draft202012)
            .offline()
            .should_validate_formats(self.purpose == Purpose::Arguments);
        let options = UNCHECKED_FORMATS.split(' ').fold(options, |options, name| options.with_format(name, |_| true));
        options.build(&tree::with_defs(schema, &self.schema["$defs"])).map(Arc::new)
    }
}

impl Index<Id> for Graph {
    type Output = Node;

    fn index(&self, id: Id) -> &Node {
        &self.nodes[id]
    }
}

fn close<Next: Iterator<Item = Id>>(mut ids: Vec<Id>, next: impl Fn(Id) -> Next) -> Vec<Id> {
    // Without this, a recursive schema could double the list at each level of the value.
    ids.sort_unstable();
    ids.dedup();
    let mut done = 0;
    while let Some(&id) = ids.get(done) {
        for found in next(id) {
            if !ids.contains(&found) {
                ids.push(found);
            }
        }
        done += 1;
    }
    ids
}
