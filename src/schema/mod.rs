//! A skill's JSON Schemas: normalizing and validating arguments, and checking output.
//!
//! A schema is first rewritten as draft 2020-12 (`dialect`), then indexed as a `graph` that guides normalizing,
//! masking and explaining. Only the `jsonschema` crate decides whether a value is valid.

mod decode;
mod dialect;
mod graph;
mod mask;
mod normalize;
mod number;
#[cfg(test)]
mod tests;
pub mod tree;
mod types;
mod violations;
mod visible;
mod wording;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

pub use self::{
    decode::decode,
    mask::{mask_by_name, mask_in_text, mask_whole},
    tree::key_alias,
};
use self::{
    graph::{Graph, Node, Purpose, ROOT},
    types::Types,
    violations::Violations,
};
use crate::envelope::{Code, Failure};

const IDEMPOTENCY_KEY: &str = "idempotency_key";

/// One change that normalization made. It holds no argument's value, since that may be sensitive.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Repair {
    /// A JSON pointer into the arguments.
    pub path: String,
    pub rule: String,
}

/// Something wrong with a schema itself.
#[derive(Debug)]
pub struct Flaw {
    /// A JSON pointer into the schema.
    pub pointer: String,
    pub message: String,
    pub hint: String,
}

impl Flaw {
    fn new(pointer: impl Into<String>, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { pointer: pointer.into(), message: message.into(), hint: hint.into() }
    }
}

#[derive(Debug)]
pub struct Parameters {
    graph: Graph,
    visible: Value,
    declares_key: bool,
}

impl Parameters {
    /// Also returns the flaws that only deserve a warning.
    pub fn compile(schema: Value) -> Result<(Self, Vec<Flaw>), Flaw> {
        let mut document = dialect::upgrade(&schema)?;
        document.require_object_root()?;
        let declares_key = visible::remove_root_property(&mut document.schema, IDEMPOTENCY_KEY);
        let (graph, warnings) = Graph::compile(document, Purpose::Arguments)?;
        Ok((Self { visible: visible::of(&graph), graph, declares_key }, warnings))
    }

    /// The schema as a model may see it: no hidden properties, and no `idempotency_key`. It is draft 2020-12 with
    /// an object root, and every reference is `#/$defs/NAME`.
    pub fn visible(&self) -> &Value {
        &self.visible
    }

    /// Whether the root object has this property.
    pub fn declares(&self, name: &str) -> bool {
        (self.declares_key && name == IDEMPOTENCY_KEY)
            || self.graph.possible(vec![ROOT]).iter().any(|&id| self.graph[id].properties.contains_key(name))
    }

    /// The same for a path of properties inside each other.
    pub fn declares_below<'a>(&self, mut path: impl Iterator<Item = &'a str>) -> bool {
        let step = |ids: Vec<_>, name| {
            let is_declared = ids.iter().any(|&id| self.graph[id].properties.contains_key(name));
            is_declared.then(|| self.graph.possible_field(&ids, name))
        };
        path.try_fold(self.graph.possible(vec![ROOT]), step).is_some()
    }

    /// Those of `arguments` that the schema provides for. A schema that says nothing of its properties takes them all.
    pub fn select(&self, arguments: &Value) -> Value {
        let (graph, mut selected) = (&self.graph, arguments.clone());
        let roots = graph.possible(vec![ROOT]);
        let nodes = || roots.iter().map(|&id| &graph[id]);
        let is_silent = |node: &Node| {
            node.properties.is_empty()
                && node.patterns.is_empty()
                && node.additional.is_none()
                && node.some_members.is_empty()
        };
        if let Some(fields) = selected.as_object_mut().filter(|_| !nodes().all(is_silent)) {
            fields.retain(|name, _| {
                nodes().any(|node| node.required.contains(name))
                    || graph.possible_field(&roots, name).iter().any(|&id| graph[id].types != Types::NONE)
            });
        }
        selected
    }

    /// Normalizes, then validates. The result is an object. A declared `idempotency_key` is neither required nor
    /// checked, since the call path fills it in afterwards.
    pub fn accept(
        &self,
        mut arguments: Map<String, Value>,
        max_nesting: usize,
        repairs: &mut Vec<Repair>,
    ) -> Result<Value, Failure> {
        let key = self.declares_key.then(|| arguments.shift_remove(IDEMPOTENCY_KEY)).flatten();
        let mut arguments = Value::Object(arguments);
        if !number::all_in_range(&arguments) {
            return Err(Violations::of_range(&self.graph, &arguments).into_refusal());
        }
        normalize::normalize(&self.graph, &mut arguments, max_nesting, repairs);
        if !self.graph.is_valid(ROOT, &arguments) {
            return Err(Violations::of(&self.graph, &arguments).into_refusal());
        }
        if let Some(violations) = Violations::of_rounding(&self.graph, &arguments) {
            return Err(violations.into_refusal());
        }
        if let Some(key) = key {
            arguments[IDEMPOTENCY_KEY] = key;
        }
        Ok(arguments)
    }

    /// The names of `x-sensitive` properties at any depth, with the aliases that providers see.
    pub fn sensitive_names(&self) -> &[String] {
        &self.graph.sensitive_names
    }

    /// Replaces `x-sensitive` values with `***` in arguments, normalized or not, and returns the text of each
    /// string and number that it replaced.
    pub fn mask(&self, arguments: &mut Value) -> Vec<String> {
        mask::mask(&self.graph, arguments)
    }
}

#[derive(Debug)]
pub struct Output {
    graph: Graph,
}

impl Output {
    pub fn compile(schema: Value) -> Result<Self, Flaw> {
        let (graph, _) = Graph::compile(dialect::upgrade(&schema)?, Purpose::Output)?;
        Ok(Self { graph })
    }

    /// As draft 2020-12.
    pub fn schema(&self) -> &Value {
        &self.graph.schema
    }

    /// Fails with `invalid_output`.
    pub fn check(&self, data: &Value) -> Result<(), Failure> {
        let violations = if !number::all_in_range(data) {
            Violations::of_range(&self.graph, data)
        } else if !self.graph.is_valid(ROOT, data) {
            Violations::of(&self.graph, data)
        } else {
            return Ok(());
        };
        let message = format!(
            "The skill ran, but its result breaks its own output schema: {} This is a fault in the skill, not in the \
             arguments.",
            violations.sentences()
        );
        Err(violations.attach(Failure::new(Code::InvalidOutput, message)))
    }
}
