//! A skill's JSON Schemas: normalizing, validating and masking arguments, and checking output.
//!
//! A schema is first rewritten as draft 2020-12 (`dialect`), then indexed as a `graph` that guides normalizing, masking
//! and error messages. The `jsonschema` crate decides whether a value is valid. The only further checks are for
//! numbers that a double cannot hold, or that break their schema once they are rounded to one.
//!
//! The crate reads values through `validator`, which also replaces its slow keywords. Each validation has a budget of
//! `work`, and normalizing has a limited `room` to grow into, so no value can take unbounded time or memory.

mod candidates;
mod decimal;
mod decode;
mod dialect;
mod file;
mod file_paths;
mod file_references;
mod graph;
mod instance;
mod mask;
mod normalize;
mod number;
mod pattern;
mod problem;
mod repair;
mod room;
#[cfg(test)]
mod tests;
pub mod tree;
mod types;
mod validator;
mod violations;
mod visible;
mod wording;
mod work;

use std::collections::HashSet;

use serde_json::Value;

pub use self::{
    decode::decode,
    file::{FILE_KEYWORD, is_file_type, without_note_for_model},
    file_paths::FileCount,
    mask::{mask_by_name, mask_in_text, mask_whole},
    pattern::is_valid as is_valid_pattern,
    problem::SchemaProblem,
    repair::Repair,
    tree::{AS_SENT_KEYWORD, key_alias},
    types::Types,
};
use self::{
    graph::{Graph, Purpose, ROOT, SchemaNode},
    instance::Instance,
    violations::{Fault, Violations},
};
use crate::{
    envelope::{Code, Failure},
    json::{JsonText, JsonView, Scalar, TreeSize},
};

/// The name of the idempotency key among a call's arguments.
pub const IDEMPOTENCY_KEY: &str = "idempotency_key";

/// The limits within which arguments are normalized.
#[derive(Debug, Clone, Copy)]
pub struct Bounds {
    /// The most levels that the arguments may have.
    pub nesting: usize,
    /// How many values and bytes normalizing may add to their tree, as [`JsonView::tree_size`] counts them.
    pub room: TreeSize,
}

impl Bounds {
    /// Bounds for a command or a test, which has no budget of memory to ask.
    pub fn generous(nesting: usize) -> Self {
        Self { nesting, room: TreeSize { values: 1_000_000, bytes: 128 << 20 } }
    }
}

/// Why arguments were not accepted.
#[derive(Debug)]
pub enum Rejection {
    Invalid(Failure),
    /// Defaults and repairs need more than `Bounds::room`. The arguments may be accepted with more.
    NoRoom,
}

/// Refuses arguments that fit the schema but not the function's own types, in the words of any other refusal.
pub fn refusal(violations: Vec<(Vec<String>, String)>) -> Failure {
    Violations::reported(violations).into_refusal()
}

/// A `Rejection` that has not been put into words yet.
enum Stop {
    Fault(Fault),
    NoRoom,
}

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

    /// The names of the parameters that a model may see.
    pub fn visible_names(&self) -> impl Iterator<Item = &str> {
        self.visible["properties"].as_object().into_iter().flat_map(|named| named.keys()).map(String::as_str)
    }

    /// Whether the root object has this property.
    pub fn declares(&self, name: &str) -> bool {
        (self.declares_idempotency_key && name == IDEMPOTENCY_KEY)
            || self.graph.possibly_applied(vec![ROOT]).iter().any(|&id| self.graph[id].properties.contains_key(name))
    }

    /// The types that a property of the root object may have, in whichever branch of the root it is declared.
    pub fn types_of(&self, name: &str) -> Types {
        let graph = &self.graph;
        let declared =
            |ids: Vec<_>| Vec::from_iter(ids.into_iter().filter_map(|id| graph[id].properties.get(name).copied()));
        match &declared(graph.certainly_applied(vec![ROOT]))[..] {
            [] => {
                declared(graph.possibly_applied(vec![ROOT])).iter().fold(Types::NONE, |all, &id| all | graph[id].types)
            }
            certain => graph.types(certain),
        }
    }

    /// Whether each name of `path` is a declared property of the one before it, starting at the root object.
    pub fn declares_path<'a>(&self, mut path: impl Iterator<Item = &'a str>) -> bool {
        let step = |ids: Vec<_>, name| {
            let is_declared = ids.iter().any(|&id| self.graph[id].properties.contains_key(name));
            is_declared.then(|| self.graph.possibly_applied_to_field(&ids, name))
        };
        path.try_fold(self.graph.possibly_applied(vec![ROOT]), step).is_some()
    }

    /// Whether `path` leaves the declared properties. Below the root, an object that declares none may have any.
    pub fn lacks_path(&self, path: &[String]) -> bool {
        let mut ids = self.graph.possibly_applied(vec![ROOT]);
        for (depth, name) in path.iter().enumerate() {
            if !ids.iter().any(|&id| self.graph[id].properties.contains_key(name)) {
                return depth == 0 || ids.iter().any(|&id| !self.graph[id].properties.is_empty());
            }
            ids = self.graph.possibly_applied_to_field(&ids, name);
        }
        false
    }

    /// Whether even small arguments can take more than about a millisecond to check.
    pub fn is_costly(&self) -> bool {
        self.graph.is_costly
    }

    /// Keeps only the arguments that the schema provides for. A schema that says nothing of its properties takes them
    /// all.
    pub fn select(&self, arguments: JsonView) -> JsonText {
        let graph = &self.graph;
        let roots = graph.possibly_applied(vec![ROOT]);
        let nodes = || roots.iter().map(|&id| &graph[id]);
        let says_nothing_of_properties = |node: &SchemaNode| {
            node.properties.is_empty()
                && node.patterns.is_empty()
                && node.additional.is_none()
                && node.some_members.is_empty()
        };
        if !arguments.is_object() || nodes().all(says_nothing_of_properties) {
            return arguments.into();
        }
        JsonText::object(arguments.entries().filter(|(name, _)| {
            nodes().flat_map(|node| &node.required).any(|required| required == name)
                || graph.possibly_applied_to_field(&roots, name).iter().any(|&id| graph[id].types != Types::NONE)
        }))
    }

    /// Normalizes an object of arguments, validates it, and returns it. A declared `idempotency_key` is neither required
    /// nor checked, since the call path fills it in afterwards. After `NoRoom`, `repairs` is as it was before the call.
    pub fn accept(
        &self,
        arguments: JsonView,
        bounds: Bounds,
        repairs: &mut Vec<Repair>,
    ) -> Result<JsonText, Rejection> {
        let (graph, repairs_before) = (&self.graph, repairs.len());
        let steps = work::budget(arguments.tree_size(), arguments.json().len());
        let mut tree = arguments.to_value();
        let fault = match work::within(steps, || self.normalize_and_validate(&mut tree, bounds, repairs)) {
            Ok(Ok(accepted)) => return Ok(accepted),
            Ok(Err(Stop::Fault(fault))) => fault,
            Ok(Err(Stop::NoRoom)) => {
                repairs.truncate(repairs_before);
                return Err(Rejection::NoRoom);
            }
            Err(reason) => Fault::TooMuchWork(reason),
        };
        Err(Rejection::Invalid(Violations::of(graph, fault, Instance::Tree(&tree), steps).into_refusal()))
    }

    /// Returns the accepted arguments, or else leaves in `tree` the value that the fault was found in.
    fn normalize_and_validate(
        &self,
        tree: &mut Value,
        bounds: Bounds,
        repairs: &mut Vec<Repair>,
    ) -> Result<JsonText, Stop> {
        let graph = &self.graph;
        let take_key = |tree: &mut Value| {
            tree.as_object_mut().filter(|_| self.declares_idempotency_key)?.shift_remove(IDEMPOTENCY_KEY)
        };
        let key = take_key(tree);
        if !number::all_in_range(tree) {
            return Err(Stop::Fault(Fault::Numbers(number::is_out_of_range)));
        }
        normalize::normalize(graph, tree, bounds, repairs).map_err(|_| Stop::NoRoom)?;
        if !graph.is_valid(ROOT, &*tree) {
            return Err(Stop::Fault(Fault::Invalid));
        }
        let may_be_rounded = Instance::Tree(tree).any_number(number::may_be_rounded);
        if may_be_rounded && Instance::Tree(tree).any_number(number::fits_no_double) {
            return Err(Stop::Fault(Fault::Numbers(number::fits_no_double)));
        }
        if let Some(key) = key {
            tree[IDEMPOTENCY_KEY] = key;
        }
        // The text is written first, so that the tree can be rounded in place rather than copied.
        let accepted = JsonText::of(tree);
        if may_be_rounded {
            take_key(tree);
            number::round(tree);
            if !graph.is_valid(ROOT, &*tree) {
                return Err(Stop::Fault(Fault::InvalidOnceRounded));
            }
        }
        Ok(accepted)
    }

    /// Whether any parameter, at any depth, has `type: file`.
    pub fn has_files(&self) -> bool {
        self.graph.has_files
    }

    /// Whether the value at a path of properties may be a file, or a list of files.
    pub fn takes_file_at<'a>(&self, path: impl Iterator<Item = &'a str>) -> bool {
        let graph = &self.graph;
        let ids =
            path.fold(graph.possibly_applied(vec![ROOT]), |ids, name| graph.possibly_applied_to_field(&ids, name));
        graph.possibly_applied_to_item(&ids, 0).iter().chain(&ids).any(|&id| graph[id].is_file)
    }

    /// The strings of accepted arguments that name files, in order.
    pub fn file_references<'a>(&self, arguments: JsonView<'a>) -> Vec<JsonView<'a>> {
        if self.has_files() { file_references::find(&self.graph, arguments) } else { Vec::new() }
    }

    /// The accepted arguments, with the text that `replace` gives in place of each file.
    pub fn replace_files(&self, arguments: &JsonText, replace: impl Fn(&str) -> Option<String>) -> JsonText {
        let whole = arguments.view();
        let offsets: HashSet<_> = self.file_references(whole).into_iter().map(|it| whole.offset_of(it)).collect();
        let replace_file = |Scalar { value, .. }: Scalar| {
            replace(&value.as_text().filter(|_| offsets.contains(&whole.offset_of(value)))?)
        };
        arguments.replace_values(replace_file).unwrap_or_else(|| arguments.clone())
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
    /// Whether a check remembers something for each part of the result.
    remembers_parts: bool,
}

impl OutputSchema {
    pub fn compile(schema: Value) -> Result<Self, SchemaProblem> {
        let mut upgraded = dialect::upgrade(&schema)?;
        file::expect_objects(&mut upgraded.schema);
        let (graph, _) = Graph::compile(upgraded, Purpose::Output)?;
        let remembers_parts = graph.is_costly || graph.schema.to_string().contains("uniqueItems");
        Ok(Self { graph, remembers_parts })
    }

    /// The schema, rewritten as draft 2020-12.
    pub fn schema(&self) -> &Value {
        &self.graph.schema
    }

    /// Whether even a small result can take more than about a millisecond to check.
    pub fn is_costly(&self) -> bool {
        self.graph.is_costly
    }

    /// How much memory checking a result of this size may take.
    pub fn working_bytes(&self, result_bytes: usize) -> usize {
        if self.remembers_parts { 5 * result_bytes } else { 0 }
    }

    /// Checks a result against the schema without building its tree, and fails with `invalid_output` if it does not match.
    pub fn check(&self, data: JsonView) -> Result<(), Failure> {
        self.check_worded(data, |outcome, violations| {
            format!(
                "The skill ran, but its result {outcome} its own output schema: {violations} This is a fault in the \
                 skill, not in the arguments."
            )
        })
    }

    /// The same for a model's answer. The message says only what is wrong with it.
    pub fn check_answer(&self, data: JsonView) -> Result<(), Failure> {
        self.check_worded(data, |_, violations| violations.into())
    }

    fn check_worded(&self, data: JsonView, word: impl FnOnce(&str, &str) -> String) -> Result<(), Failure> {
        let (result, steps) = (Instance::Text(data), work::budget(data.tree_size(), data.json().len()));
        let fault = if result.any_number(number::is_out_of_range) {
            Fault::Numbers(number::is_out_of_range)
        } else {
            match work::within(steps, || self.graph.is_valid(ROOT, result)) {
                Ok(true) => return Ok(()),
                Ok(false) => Fault::Invalid,
                Err(reason) => Fault::TooMuchWork(reason),
            }
        };
        let outcome = if matches!(fault, Fault::TooMuchWork(_)) { "could not be checked against" } else { "breaks" };
        let violations = Violations::of(&self.graph, fault, result, steps);
        let message = word(outcome, &violations.sentences());
        Err(violations.attach(Failure::new(Code::InvalidOutput, message)))
    }
}
