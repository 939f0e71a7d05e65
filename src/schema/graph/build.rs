//! Builds the graph, and finds what is wrong with a schema on the way.

use std::collections::HashMap;

use serde_json::Value;

use super::{Condition, ConditionalSchema, Graph, NodeId, PropertyDefault, Purpose, SchemaNode, Union};
use crate::{
    json::{join_pointer, one_or_many},
    schema::{
        SchemaProblem,
        dialect::UpgradedSchema,
        instance::Instance,
        number, pattern, room,
        tree::{self, key_alias},
        types::Types,
        work,
    },
    text::clip,
};

/// The longest chain of schemas that may apply one another to the same value. Validation recurses this far at each
/// level of the value.
const MAX_CHAIN: usize = 32;
/// The most subschemas, with every reference written out, that a small value is surely checked against in a millisecond.
const MAX_CHEAP_SUBSCHEMAS: usize = 1000;

impl Graph {
    /// Builds the graph, and also returns the problems that only deserve a warning.
    pub fn compile(
        mut upgraded: UpgradedSchema,
        purpose: Purpose,
    ) -> Result<(Self, Vec<SchemaProblem>), SchemaProblem> {
        let schema = std::mem::take(&mut upgraded.schema);
        let mut warnings = Vec::new();
        let graph = Self::assemble(schema, purpose, &mut warnings).map_err(|problem| upgraded.locate(problem))?;
        let mut warnings: Vec<_> = warnings.into_iter().map(|problem| upgraded.locate(problem)).collect();
        warnings.append(&mut upgraded.warnings);
        Ok((graph, warnings))
    }

    fn assemble(schema: Value, purpose: Purpose, warnings: &mut Vec<SchemaProblem>) -> Result<Self, SchemaProblem> {
        let mut builder = GraphBuilder::new(&schema);
        builder.add_all()?;
        let nodes = builder.nodes;
        let has_hidden = nodes.iter().any(|node| node.hidden);
        let has_files = nodes.iter().any(|node| node.is_file);
        let is_costly = is_costly(&schema);
        let mut graph = Self { schema, purpose, nodes, has_hidden, has_files, sensitive_names: Vec::new(), is_costly };
        graph.build_validator(graph.schema.clone()).map_err(|error| {
            let message = format!("this is not valid JSON Schema: {}", clip(&error.to_string(), 300));
            SchemaProblem::new(
                error.instance_path().as_str(),
                message,
                "see how JSON Schema 2020-12 defines this keyword",
            )
        })?;
        graph.list_sensitive_names();
        if purpose == Purpose::Arguments {
            for id in 0..graph.nodes.len() {
                graph.nodes[id].aliases = graph.read_aliases(id, warnings);
                graph.read_defaults(id, warnings);
            }
            graph.check_hidden()?;
        }
        // The validators that the checks above compiled are dropped until a call needs them. They are most of a skill's
        // memory, and in a large catalog most skills are not called.
        graph.nodes.iter_mut().for_each(|node| (node.validator, node.own_validator) = Default::default());
        graph.nodes.shrink_to_fit();
        Ok(graph)
    }

    fn list_sensitive_names(&mut self) {
        let properties = self.nodes.iter().filter(|node| node.holds_sensitive).flat_map(|node| &node.properties);
        let mut names: Vec<_> = properties
            .filter(|(_, id)| self.is_or_lists_sensitive(**id))
            .flat_map(|(name, _)| key_alias(name).into_iter().chain([name.clone()]))
            .collect();
        names.sort();
        names.dedup();
        self.sensitive_names = names;
    }

    /// Whether a value is sensitive itself, or has sensitive members with no name of their own, as a list's items are.
    fn is_or_lists_sensitive(&self, id: NodeId) -> bool {
        let unnamed_parts = |id: NodeId| {
            let node = &self[id];
            let members = node.items.iter().chain(&node.prefix).chain(&node.additional).chain(&node.some_members);
            node.applied().chain(members.copied()).chain(node.patterns.iter().map(|(_, id)| *id))
        };
        self[id].holds_sensitive
            && super::transitive_closure(vec![id], unnamed_parts).iter().any(|&id| self[id].sensitive)
    }

    /// Reads a node's `x-aliases`. An entry that cannot be used is left out, with a warning.
    fn read_aliases(&self, id: NodeId, warnings: &mut Vec<SchemaProblem>) -> HashMap<String, Value> {
        let Some(written) = self.source(id).get("x-aliases") else { return HashMap::new() };
        let mut warn = |message: String, hint: &str| {
            warnings.push(SchemaProblem::new(join_pointer(&self[id].pointer, "x-aliases"), message, hint));
        };
        let Value::Object(written) = written else {
            warn("`x-aliases` has no effect as it is written".into(), "write `x-aliases: {VALUE: [ALIAS, ...]}`");
            return HashMap::new();
        };
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let options = self.possibly_applied(vec![id]).into_iter().flat_map(|id| self[id].options.iter().flatten());
        let options: HashMap<_, _> = options.map(|option| (text(option), option)).collect();
        let (mut aliases, mut ambiguous) = (HashMap::new(), Vec::new());
        for (name, names) in written {
            let target = match options.get(name) {
                Some(&option) => option.clone(),
                None if holds_in_time(|| self.is_valid(id, Instance::Key(name))) => name.as_str().into(),
                None => {
                    let message = format!("`{}` has aliases but is not an allowed value", clip(name, 64));
                    warn(message, "the keys of `x-aliases` are the values of the `enum` beside it");
                    continue;
                }
            };
            for alias in one_or_many(names) {
                let alias = text(alias).trim().to_lowercase();
                if aliases.insert(alias.clone(), target.clone()).is_some_and(|earlier| earlier != target) {
                    ambiguous.push(alias);
                }
            }
        }
        for alias in ambiguous {
            aliases.remove(&alias);
            warn(format!("the alias `{}` stands for two values, so it is not used", clip(&alias, 64)), "keep one");
        }
        aliases
    }

    /// Keeps the valid defaults of an object's properties, and warns of the others.
    fn read_defaults(&mut self, object: NodeId, warnings: &mut Vec<SchemaProblem>) {
        let mut properties: Vec<_> = self[object].properties.iter().map(|(name, id)| (*id, name.clone())).collect();
        properties.sort();
        if self.schema[tree::AS_SENT_KEYWORD] == true {
            // These cannot be left to the service: it demands the one, and nobody can send the other.
            properties.retain(|(id, name)| self[object].required.contains(name) || self.is_hidden(*id));
        }
        for (id, name) in properties {
            let with_default =
                self.certainly_applied(vec![id]).into_iter().find(|&id| self.source(id).get("default").is_some());
            let Some(with_default) = with_default else { continue };
            let default = self.source(with_default)["default"].clone();
            // `Graph::is_valid` is avoided here, because it would keep a validator for every default.
            let validator = self.build_validator(self.source(id).clone());
            let mut rounded = default.clone();
            number::round(&mut rounded);
            let is_valid =
                |value| validator.as_ref().is_ok_and(|it| holds_in_time(|| it.is_valid(Instance::Tree(value))));
            if is_valid(&default) && is_valid(&rounded) && !Instance::Tree(&default).any_number(number::fits_no_double)
            {
                let size = room::size_of_entry(&name, &default);
                self.nodes[object].defaults.push(PropertyDefault { key: name, value: default, size });
                continue;
            }
            self.nodes[with_default].has_broken_default = true;
            warnings.push(SchemaProblem::new(
                join_pointer(&self[with_default].pointer, "default"),
                format!("the default of `{}` breaks its own schema, so it is not applied", clip(&name, 64)),
                "give a value that the schema accepts, or remove `default`",
            ));
        }
    }

    /// Refuses a hidden property that is required and has no valid default, since no call could supply it.
    fn check_hidden(&self) -> Result<(), SchemaProblem> {
        for id in (0..self.nodes.len()).filter(|_| self.has_hidden) {
            let object: Vec<_> = self.certainly_applied(vec![id]).into_iter().map(|id| &self[id]).collect();
            for name in object.iter().flat_map(|node| &node.required) {
                let mut declared = object.iter().filter_map(|node| node.properties.get(name));
                if let Some(&hidden) = declared.find(|&&property| self.is_hidden(property))
                    && !object.iter().flat_map(|node| &node.defaults).any(|default| default.key == *name)
                {
                    return Err(SchemaProblem::new(
                        &self[hidden].pointer,
                        format!(
                            "`{}` is hidden and required but has no valid default, so no call can pass",
                            clip(name, 64)
                        ),
                        "give it a `default`, or take it out of `required`",
                    ));
                }
            }
        }
        Ok(())
    }
}

/// Whether `check` is true and can be told so within the work allowed for a small value.
fn holds_in_time(check: impl FnOnce() -> bool) -> bool {
    work::within(work::budget(Default::default(), 0), check) == Ok(true)
}

/// Whether the schema has a pattern that backtracks, or is very large once its references are written out. A recursive
/// schema always is.
fn is_costly(schema: &Value) -> bool {
    let (mut pending, mut count) = (vec![schema], 0);
    while let Some(next) = pending.pop() {
        let key_patterns = next["patternProperties"].as_object().into_iter().flat_map(|named| named.keys());
        count += 1 + next["enum"].as_array().map_or(0, |options| options.iter().filter(|it| !it.is_string()).count());
        if count > MAX_CHEAP_SUBSCHEMAS
            || key_patterns.map(String::as_str).any(pattern::backtracks_on_keys)
            || next["pattern"].as_str().is_some_and(pattern::backtracks)
        {
            return true;
        }
        pending.extend(tree::children(next));
        pending.extend(tree::referenced(next).map(|name| &schema["$defs"][name]));
    }
    false
}

/// Turns subschemas into nodes. It works through a queue rather than by recursion, since a chain of references can be
/// as long as the file allows.
struct GraphBuilder<'a> {
    root: &'a Value,
    nodes: Vec<SchemaNode>,
    /// The subschema and pointer of every node found so far, by id. Those past the end of `nodes` are the queue.
    sources: Vec<(&'a Value, String)>,
    /// The node of each member of `$defs` that has been referred to.
    defs: HashMap<&'a str, NodeId>,
    /// For each node, the nodes that lead to it.
    parents: Vec<Vec<NodeId>>,
    /// For each node, its `if` and `not`, which are evaluated on the same value without applying to it.
    predicates: Vec<Vec<NodeId>>,
}

impl<'a> GraphBuilder<'a> {
    fn new(root: &'a Value) -> Self {
        let (sources, parents) = (vec![(root, String::new())], vec![Vec::new()]);
        Self { root, nodes: Vec::new(), sources, defs: HashMap::new(), parents, predicates: Vec::new() }
    }

    fn add_all(&mut self) -> Result<(), SchemaProblem> {
        while let Some((source, pointer)) = self.sources.get(self.nodes.len()).cloned() {
            self.add(source, pointer);
        }
        let mut chain_lengths = vec![None; self.nodes.len()];
        for id in 0..self.nodes.len() {
            self.narrow_types(id, 0, &mut chain_lengths)?;
        }
        let mut pending: Vec<_> = (0..self.nodes.len()).filter(|&id| self.nodes[id].sensitive).collect();
        while let Some(id) = pending.pop() {
            if !std::mem::replace(&mut self.nodes[id].holds_sensitive, true) {
                pending.extend(&self.parents[id]);
            }
        }
        Ok(())
    }

    /// Queues a subschema of the node that is being added, and returns the id that it will have.
    fn enqueue(&mut self, source: &'a Value, pointer: String) -> NodeId {
        self.sources.push((source, pointer));
        self.parents.push(vec![self.nodes.len()]);
        self.sources.len() - 1
    }

    fn enqueue_list(&mut self, value: &'a Value, at: &str) -> Vec<NodeId> {
        let items = value.as_array().into_iter().flatten().enumerate();
        items.map(|(index, item)| self.enqueue(item, format!("{at}/{index}"))).collect()
    }

    fn enqueue_named(&mut self, value: &'a Value, at: &str) -> Vec<(String, NodeId)> {
        let fields = value.as_object().into_iter().flatten();
        fields.map(|(name, field)| (name.clone(), self.enqueue(field, join_pointer(at, name)))).collect()
    }

    /// Returns the node of a member of `$defs`, and queues it if this is the first reference to it.
    fn definition(&mut self, name: &'a str) -> NodeId {
        if let Some(&id) = self.defs.get(name) {
            self.parents[id].push(self.nodes.len());
            return id;
        }
        let id = self.enqueue(&self.root["$defs"][name], join_pointer("/$defs", name));
        self.defs.insert(name, id);
        id
    }

    fn add(&mut self, source: &'a Value, pointer: String) {
        let types = if source == false { Types::NONE } else { Types::named(&source["type"]) };
        let mut node = SchemaNode { pointer, types, ..SchemaNode::default() };
        let mut predicates = Vec::new();
        for (keyword, value) in source.as_object().into_iter().flatten() {
            let at = join_pointer(&node.pointer, keyword);
            match keyword.as_str() {
                "enum" if node.options.is_none() => node.options = value.as_array().cloned(),
                "const" => node.options = Some(vec![value.clone()]),
                "x-file" => node.is_file = value == true,
                "x-hidden" => node.hidden = value == true,
                "x-sensitive" => node.sensitive = value == true,
                "$ref" => node.all_of.extend(tree::referenced(source).map(|name| self.definition(name))),
                "allOf" => node.all_of.extend(self.enqueue_list(value, &at)),
                "anyOf" | "oneOf" => {
                    node.unions.push(Union { branches: self.enqueue_list(value, &at), exclusive: keyword == "oneOf" });
                }
                "not" => predicates.push(self.enqueue(value, at)),
                "if" => {
                    let predicate = self.enqueue(value, at);
                    predicates.push(predicate);
                    for (branch, when) in
                        [("then", Condition::Matches(predicate)), ("else", Condition::Fails(predicate))]
                    {
                        if let Some(source) = source.get(branch) {
                            let then = self.enqueue(source, join_pointer(&node.pointer, branch));
                            node.conditionals.push(ConditionalSchema { when, then });
                        }
                    }
                }
                "dependentSchemas" => node.conditionals.extend(
                    self.enqueue_named(value, &at)
                        .into_iter()
                        .map(|(key, then)| ConditionalSchema { when: Condition::Has(key), then }),
                ),
                "properties" => node.properties.extend(self.enqueue_named(value, &at)),
                "required" => node.required = serde_json::from_value(value.clone()).unwrap_or_default(),
                "patternProperties" => {
                    node.patterns
                        .extend(self.enqueue_named(value, &at).iter().map(|(p, id)| (pattern::automaton(p), *id)));
                }
                "additionalProperties" => node.additional = Some(self.enqueue(value, at)),
                "prefixItems" => node.prefix = self.enqueue_list(value, &at),
                "items" => node.items = Some(self.enqueue(value, at)),
                "maxItems" => node.max_items = value.as_f64().map(|limit| limit as usize),
                "maxProperties" => node.max_properties = value.as_f64().map(|limit| limit as usize),
                "contains" | "unevaluatedItems" | "unevaluatedProperties" | "contentSchema" => {
                    node.some_members.push(self.enqueue(value, at));
                }
                // This subschema gets a node only so that references inside it are checked for cycles.
                "propertyNames" => _ = self.enqueue(value, at),
                _ => {}
            }
        }
        if let Some(options) = &node.options {
            node.types = node.types & options.iter().fold(Types::NONE, |types, option| types | Types::of(option));
        }
        let keys = node.properties.keys().chain(&node.required);
        node.keys_by_alias = keys.filter_map(|key| Some((key_alias(key)?, key.clone()))).collect();
        self.nodes.push(node);
        self.predicates.push(predicates);
    }

    /// Narrows a node's types by the schemas that it applies, and returns the length of their longest chain.
    fn narrow_types(
        &mut self,
        id: NodeId,
        depth: usize,
        chain_lengths: &mut [Option<usize>],
    ) -> Result<usize, SchemaProblem> {
        if depth + chain_lengths[id].unwrap_or(0) > MAX_CHAIN {
            return Err(SchemaProblem::new(
                &self.nodes[id].pointer,
                format!("references here go round in a circle, or through more than {MAX_CHAIN} schemas in a row"),
                "a schema may refer to itself only from inside `properties` or `items`",
            ));
        }
        if let Some(chain_length) = chain_lengths[id] {
            return Ok(chain_length);
        }
        let mut chain_length = 0;
        for next in self.nodes[id].applied().chain(self.predicates[id].iter().copied()).collect::<Vec<_>>() {
            chain_length = chain_length.max(1 + self.narrow_types(next, depth + 1, chain_lengths)?);
        }
        let node = &self.nodes[id];
        let either = |union: &Union| union.branches.iter().fold(Types::NONE, |types, &id| types | self.nodes[id].types);
        let applied = node.all_of.iter().map(|&id| self.nodes[id].types).chain(node.unions.iter().map(either));
        self.nodes[id].types = applied.fold(node.types, |types, more| types & more);
        chain_lengths[id] = Some(chain_length);
        Ok(chain_length)
    }
}
