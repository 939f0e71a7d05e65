//! A skill's JSON Schemas: normalizing, validating and masking arguments, and checking output.
//!
//! A schema is first rewritten as draft 2020-12 (`dialect`), then indexed as a `graph` that guides normalizing, masking
//! and error messages. The `jsonschema` crate decides whether a value is valid. The only further checks are for
//! numbers that a double cannot hold, or that break their schema once they are rounded to one.

mod decode;
mod dialect;
mod graph;
mod mask;
mod normalize;
mod number;
mod problem;
mod repair;
#[cfg(test)]
mod tests;
pub mod tree;
mod types;
mod violations;
mod visible;
mod wording;

use serde_json::{Map, Value};

pub use self::{
    decode::decode,
    mask::{mask_by_name, mask_in_text, mask_whole},
    problem::SchemaProblem,
    repair::Repair,
    tree::key_alias,
};
use self::{
    graph::{Graph, Purpose, ROOT, SchemaNode},
    types::Types,
    violations::Violations,
};
use crate::envelope::{Code, Failure};

/// The name of the idempotency key among a call's arguments.
pub const IDEMPOTENCY_KEY: &str = "idempotency_key";

/// The compiled schema of a skill's arguments.
#[derive(Debug)]
pub struct Parameters {
    graph: Graph,
    /// The schema that is shown to models.
    visible: Value,
    /// Whether the author declared `idempotency_key`, which is left out of both `graph` and `visible`.
    declares_idempotency_key: bool,
}

impl Parameters {
    /// Compiles a schema as its author wrote it, and also returns the problems that only deserve a warning.
    pub fn compile(schema: Value) -> Result<(Self, Vec<SchemaProblem>), SchemaProblem> {
        let mut upgraded = dialect::upgrade(&schema)?;
        upgraded.require_object_root()?;
        let declares_idempotency_key = visible::remove_root_property(&mut upgraded.schema, IDEMPOTENCY_KEY);
        let (graph, warnings) = Graph::compile(upgraded, Purpose::Arguments)?;
        Ok((Self { visible: visible::for_model(&graph), graph, declares_idempotency_key }, warnings))
    }

    /// The schema as a model may see it: no hidden properties, and no `idempotency_key`. It is draft 2020-12 with
    /// an object root, and every reference is `#/$defs/NAME`.
    pub fn visible(&self) -> &Value {
        &self.visible
    }

    /// Whether the root object has this property.
    pub fn declares(&self, name: &str) -> bool {
        (self.declares_idempotency_key && name == IDEMPOTENCY_KEY)
            || self.graph.possibly_applied(vec![ROOT]).iter().any(|&id| self.graph[id].properties.contains_key(name))
    }

    /// Whether each name of `path` is a declared property of the one before it, starting at the root object.
    pub fn declares_path<'a>(&self, mut path: impl Iterator<Item = &'a str>) -> bool {
        let step = |ids: Vec<_>, name| {
            let is_declared = ids.iter().any(|&id| self.graph[id].properties.contains_key(name));
            is_declared.then(|| self.graph.possibly_applied_to_field(&ids, name))
        };
        path.try_fold(self.graph.possibly_applied(vec![ROOT]), step).is_some()
    }

    /// Keeps only the arguments that the schema provides for. A schema that says nothing of its properties takes them
    /// all.
    pub fn select(&self, arguments: &Value) -> Value {
        let (graph, mut selected) = (&self.graph, arguments.clone());
        let roots = graph.possibly_applied(vec![ROOT]);
        let nodes = || roots.iter().map(|&id| &graph[id]);
        let says_nothing_of_properties = |node: &SchemaNode| {
            node.properties.is_empty()
                && node.patterns.is_empty()
                && node.additional.is_none()
                && node.some_members.is_empty()
        };
        if let Some(fields) = selected.as_object_mut().filter(|_| !nodes().all(says_nothing_of_properties)) {
            fields.retain(|name, _| {
                nodes().any(|node| node.required.contains(name))
                    || graph.possibly_applied_to_field(&roots, name).iter().any(|&id| graph[id].types != Types::NONE)
            });
        }
        selected
    }

    /// Normalizes the arguments, validates them, and returns them as an object. A declared `idempotency_key` is neither
    /// required nor checked, since the call path fills it in afterwards.
    pub fn accept(
        &self,
        mut arguments: Map<String, Value>,
        max_nesting: usize,
        repairs: &mut Vec<Repair>,
    ) -> Result<Value, Failure> {
        let key = self.declares_idempotency_key.then(|| arguments.shift_remove(IDEMPOTENCY_KEY)).flatten();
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

    pub fn has_sensitive(&self) -> bool {
        self.graph[ROOT].holds_sensitive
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

/// The compiled schema of a skill's result.
#[derive(Debug)]
pub struct OutputSchema {
    graph: Graph,
}

impl OutputSchema {
    pub fn compile(schema: Value) -> Result<Self, SchemaProblem> {
        let (graph, _) = Graph::compile(dialect::upgrade(&schema)?, Purpose::Output)?;
        Ok(Self { graph })
    }

    /// The schema, rewritten as draft 2020-12.
    pub fn schema(&self) -> &Value {
        &self.graph.schema
    }

    /// Checks a result against the schema, and fails with `invalid_output` if it does not match.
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

// TEMPORARY
#[derive(Clone, Copy)]
pub struct Bounds {
    pub nesting: usize,
    pub room: crate::json::TreeSize,
}
impl Bounds {
    pub fn generous(nesting: usize) -> Self {
        Self { nesting, room: crate::json::TreeSize { values: 1_000_000, bytes: 128 << 20 } }
    }
}
pub enum Rejection {
    Invalid(Failure),
    NoRoom,
}
impl Parameters {
    pub fn accept_text(
        &self,
        a: crate::json::JsonView,
        b: Bounds,
        r: &mut Vec<Repair>,
    ) -> Result<crate::json::JsonText, Rejection> {
        let Value::Object(m) = a.to_value() else { unreachable!() };
        self.accept(m, b.nesting, r).map(Into::into).map_err(Rejection::Invalid)
    }
    pub fn select_text(&self, a: crate::json::JsonView) -> crate::json::JsonText {
        self.select(&a.to_value()).into()
    }
    pub fn is_costly(&self) -> bool {
        false
    }
}
impl OutputSchema {
    pub fn check_text(&self, a: crate::json::JsonView) -> Result<(), Failure> {
        self.check(&a.to_value())
    }
    pub fn is_costly(&self) -> bool {
        false
    }
}
