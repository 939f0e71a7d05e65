//! Builds the graph, and finds what is wrong with a schema on the way.

use std::collections::HashMap;

use regex::Regex;
use serde_json::Value;

use super::{Condition, Conditional, Graph, Id, Node, Purpose, Union};
use crate::{
    json::{join, one_or_many},
    schema::{
        Flaw,
        dialect::Document,
        number,
        tree::{self, key_alias},
        types::Types,
    },
    text::clip,
};

/// Schemas applied through each other to one value. Validation recurses this far at each level of the value.
const MAX_CHAIN: usize = 32;

impl Graph {
    pub fn compile(mut document: Document, purpose: Purpose) -> Result<(Self, Vec<Flaw>), Flaw> {
        let schema = std::mem::take(&mut document.schema);
        let mut warnings = Vec::new();
        let graph = Self::assemble(schema, purpose, &mut warnings).map_err(|flaw| document.locate(flaw))?;
        let mut warnings: Vec<_> = warnings.into_iter().map(|flaw| document.locate(flaw)).collect();
        warnings.append(&mut document.warnings);
        Ok((graph, warnings))
    }

    fn assemble(schema: Value, purpose: Purpose, warnings: &mut Vec<Flaw>) -> Result<Self, Flaw> {
        let mut builder = Builder::new(&schema);
        builder.add_all()?;
        let nodes = builder.nodes;
        let has_hidden = nodes.iter().any(|node| node.hidden);
        let mut graph = Self { schema, purpose, nodes, has_hidden, sensitive_names: Vec::new() };
        graph.build(graph.schema.clone()).map_err(|error| {
            let message = format!("this is not valid JSON Schema: {}", clip(&error.to_string(), 300));
            Flaw::new(error.instance_path().as_str(), message, "see how JSON Schema 2020-12 defines this keyword")
        })?;
        graph.list_sensitive_names();
        if purpose == Purpose::Arguments {
            for id in 0..graph.nodes.len() {
                graph.nodes[id].aliases = graph.read_aliases(id, warnings);
                graph.read_defaults(id, warnings);
            }
            graph.check_hidden()?;
        }
        // Validators are most of a skill's memory, and in a large catalog most skills are not called.
        graph.nodes.iter_mut().for_each(|node| (node.validator, node.own_validator) = Default::default());
        graph.nodes.shrink_to_fit();
        Ok(graph)
    }

    fn list_sensitive_names(&mut self) {
        let properties = self.nodes.iter().filter(|node| node.holds_sensitive).flat_map(|node| &node.properties);
        let mut names: Vec<_> = properties
            .filter(|(_, id)| self.possible(vec![**id]).iter().any(|&id| self[id].sensitive))
            .flat_map(|(name, _)| key_alias(name).into_iter().chain([name.clone()]))
            .collect();
        names.sort();
        names.dedup();
        self.sensitive_names = names;
    }

    fn read_aliases(&self, id: Id, warnings: &mut Vec<Flaw>) -> HashMap<String, Value> {
        let Some(written) = self.source(id).get("x-aliases") else { return HashMap::new() };
        let mut warn = |message: String, hint: &str| {
            warnings.push(Flaw::new(join(&self[id].pointer, "x-aliases"), message, hint));
        };
        let Value::Object(written) = written else {
            warn("`x-aliases` has no effect as it is written".into(), "write `x-aliases: {VALUE: [ALIAS, ...]}`");
            return HashMap::new();
        };
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let options = self.possible(vec![id]).into_iter().flat_map(|id| self[id].options.iter().flatten());
        let options: HashMap<_, _> = options.map(|option| (text(option), option)).collect();
        let (mut aliases, mut ambiguous) = (HashMap::new(), Vec::new());
        for (name, names) in written {
            let meant = match options.get(name) {
                Some(&option) => option.clone(),
                None if self.is_valid(id, &name.as_str().into()) => name.as_str().into(),
                None => {
                    let message = format!("`{}` has aliases but is not an allowed value", clip(name, 64));
                    warn(message, "the keys of `x-aliases` are the values of the `enum` beside it");
                    continue;
                }
            };
            for alias in one_or_many(names) {
                let alias = text(alias).trim().to_lowercase();
                if aliases.insert(alias.clone(), meant.clone()).is_some_and(|earlier| earlier != meant) {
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

    fn read_defaults(&mut self, object: Id, warnings: &mut Vec<Flaw>) {
        let mut properties: Vec<_> = self[object].properties.iter().map(|(name, id)| (*id, name.clone())).collect();
        properties.sort();
        for (id, name) in properties {
            let holder = self.certain(vec![id]).into_iter().find(|&id| self.source(id).get("default").is_some());
            let Some(holder) = holder else { continue };
            let default = self.source(holder)["default"].clone();
            // Not `is_valid`, which would keep a validator for every default.
            let validator = self.build(self.source(id).clone());
            let is_valid = validator.is_ok_and(|it| it.is_valid(&default) && it.is_valid(&number::rounded(&default)));
            if is_valid && !number::any(&default, number::fits_no_double) {
                self.nodes[object].defaults.push((name, default));
                continue;
            }
            self.nodes[holder].has_broken_default = true;
            warnings.push(Flaw::new(
                join(&self[holder].pointer, "default"),
                format!("the default of `{}` breaks its own schema, so it is not applied", clip(&name, 64)),
                "give a value that the schema accepts, or remove `default`",
            ));
        }
    }

    fn check_hidden(&self) -> Result<(), Flaw> {
        for id in (0..self.nodes.len()).filter(|_| self.has_hidden) {
            let object: Vec<_> = self.certain(vec![id]).into_iter().map(|id| &self[id]).collect();
            for name in object.iter().flat_map(|node| &node.required) {
                let mut declared = object.iter().filter_map(|node| node.properties.get(name));
                if let Some(&hidden) = declared.find(|&&property| self.is_hidden(property))
                    && !object.iter().flat_map(|node| &node.defaults).any(|(key, _)| key == name)
                {
                    return Err(Flaw::new(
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

/// Works through lists rather than by recursion, since a chain of references can be as long as the file allows.
struct Builder<'a> {
    root: &'a Value,
    nodes: Vec<Node>,
    sources: Vec<(&'a Value, String)>,
    defs: HashMap<&'a str, Id>,
    /// For each node, the nodes that lead to it.
    parents: Vec<Vec<Id>>,
    /// For each node, its `if` and `not`, which are evaluated on the same value without applying to it.
    tests: Vec<Vec<Id>>,
}

impl<'a> Builder<'a> {
    fn new(root: &'a Value) -> Self {
        let (sources, parents) = (vec![(root, String::new())], vec![Vec::new()]);
        Self { root, nodes: Vec::new(), sources, defs: HashMap::new(), parents, tests: Vec::new() }
    }

    fn add_all(&mut self) -> Result<(), Flaw> {
        while let Some((source, pointer)) = self.sources.get(self.nodes.len()).cloned() {
            self.add(source, pointer);
        }
        let mut heights = vec![None; self.nodes.len()];
        for id in 0..self.nodes.len() {
            self.narrow_types(id, 0, &mut heights)?;
        }
        let mut pending: Vec<_> = (0..self.nodes.len()).filter(|&id| self.nodes[id].sensitive).collect();
        while let Some(id) = pending.pop() {
            if !std::mem::replace(&mut self.nodes[id].holds_sensitive, true) {
                pending.extend(&self.parents[id]);
            }
        }
        Ok(())
    }

    fn enqueue(&mut self, source: &'a Value, pointer: String) -> Id {
        self.sources.push((source, pointer));
        self.parents.push(vec![self.nodes.len()]);
        self.sources.len() - 1
    }

    fn list(&mut self, value: &'a Value, at: &str) -> Vec<Id> {
        let items = value.as_array().into_iter().flatten().enumerate();
        items.map(|(index, item)| self.enqueue(item, format!("{at}/{index}"))).collect()
    }

    fn named(&mut self, value: &'a Value, at: &str) -> Vec<(String, Id)> {
        let fields = value.as_object().into_iter().flatten();
        fields.map(|(name, field)| (name.clone(), self.enqueue(field, join(at, name)))).collect()
    }

    fn definition(&mut self, name: &'a str) -> Id {
        if let Some(&id) = self.defs.get(name) {
            self.parents[id].push(self.nodes.len());
            return id;
        }
        let id = self.enqueue(&self.root["$defs"][name], join("/$defs", name));
        self.defs.insert(name, id);
        id
    }

    fn add(&mut self, source: &'a Value, pointer: String) {
        let types = if source == false { Types::NONE } else { Types::named(&source["type"]) };
        let mut node = Node { pointer, types, ..Node::default() };
        let mut tests = Vec::new();
        for (keyword, value) in source.as_object().into_iter().flatten() {
            let at = join(&node.pointer, keyword);
            match keyword.as_str() {
                "enum" if node.options.is_none() => node.options = value.as_array().cloned(),
                "const" => node.options = Some(vec![value.clone()]),
                "x-hidden" => node.hidden = value == true,
                "x-sensitive" => node.sensitive = value == true,
                "$ref" => node.all.extend(tree::referenced(source).map(|name| self.definition(name))),
                "allOf" => node.all.extend(self.list(value, &at)),
                "anyOf" | "oneOf" => {
                    node.unions.push(Union { branches: self.list(value, &at), exclusive: keyword == "oneOf" });
                }
                "not" => tests.push(self.enqueue(value, at)),
                "if" => {
                    let test = self.enqueue(value, at);
                    tests.push(test);
                    for (branch, when) in [("then", Condition::Matches(test)), ("else", Condition::Fails(test))] {
                        if let Some(source) = source.get(branch) {
                            let then = self.enqueue(source, join(&node.pointer, branch));
                            node.conditionals.push(Conditional { when, then });
                        }
                    }
                }
                "dependentSchemas" => node.conditionals.extend(
                    self.named(value, &at)
                        .into_iter()
                        .map(|(key, then)| Conditional { when: Condition::Has(key), then }),
                ),
                "properties" => node.properties.extend(self.named(value, &at)),
                "required" => node.required = serde_json::from_value(value.clone()).unwrap_or_default(),
                "patternProperties" => {
                    node.patterns.extend(self.named(value, &at).iter().map(|(p, id)| (Regex::new(p).ok(), *id)));
                }
                "additionalProperties" => node.additional = Some(self.enqueue(value, at)),
                "prefixItems" => node.prefix = self.list(value, &at),
                "items" => node.items = Some(self.enqueue(value, at)),
                "contains" | "unevaluatedItems" | "unevaluatedProperties" | "contentSchema" => {
                    node.some_members.push(self.enqueue(value, at));
                }
                // Only so that references inside it are checked for cycles.
                "propertyNames" => _ = self.enqueue(value, at),
                _ => {}
            }
        }
        if let Some(options) = &node.options {
            node.types = node.types & options.iter().fold(Types::NONE, |types, option| types | Types::of(option));
        }
        let keys = node.properties.keys().chain(&node.required);
        node.renamed = keys.filter_map(|key| Some((key_alias(key)?, key.clone()))).collect();
        self.nodes.push(node);
        self.tests.push(tests);
    }

    /// Narrows a node's types by the schemas that it applies, and returns the length of their longest chain.
    fn narrow_types(&mut self, id: Id, depth: usize, heights: &mut [Option<usize>]) -> Result<usize, Flaw> {
        if depth + heights[id].unwrap_or(0) > MAX_CHAIN {
            return Err(Flaw::new(
                &self.nodes[id].pointer,
                format!("references here go round in a circle, or through more than {MAX_CHAIN} schemas in a row"),
                "a schema may refer to itself only from inside `properties` or `items`",
            ));
        }
        if let Some(height) = heights[id] {
            return Ok(height);
        }
        let mut height = 0;
        for next in self.nodes[id].applied().chain(self.tests[id].iter().copied()).collect::<Vec<_>>() {
            height = height.max(1 + self.narrow_types(next, depth + 1, heights)?);
        }
        let node = &self.nodes[id];
        let either = |union: &Union| union.branches.iter().fold(Types::NONE, |types, &id| types | self.nodes[id].types);
        let applied = node.all.iter().map(|&id| self.nodes[id].types).chain(node.unions.iter().map(either));
        self.nodes[id].types = applied.fold(node.types, |types, more| types & more);
        heights[id] = Some(height);
        Ok(height)
    }
}
