//! Repairs arguments before they are validated, but only where the schema leaves no doubt about what the model meant.

use serde_json::{Map, Number, Value};

use super::{
    Bounds, Repair,
    candidates::{candidates, resolve_alias, wants_string_for_number},
    file,
    graph::{Graph, NodeId, PropertyDefault, ROOT, Union},
    instance::Instance,
    number,
    room::{self, NoRoom, Room},
    types::Types,
    work,
};
use crate::{
    json::{JsonText, TreeSize, join_pointer},
    text::clip,
};

/// A record lists this many repairs, and then one that says there were more.
const MAX_REPAIRS: usize = 100;
/// How many values one normalization may copy to try a union's branches or to nest defaults. A recursive schema can
/// multiply both.
const COPY_BUDGET: usize = 200_000;
/// What it costs to visit a value, beside what the graph charges for finding its schemas.
const VISIT_STEPS: usize = 6;

/// Changes `arguments` in place, and adds each change to `repairs`.
pub fn normalize(
    graph: &Graph,
    arguments: &mut Value,
    bounds: Bounds,
    repairs: &mut Vec<Repair>,
) -> Result<(), NoRoom> {
    let mut normalizer = Normalizer {
        graph,
        max_nesting: bounds.nesting,
        room: Room(bounds.room),
        repairs: Some(repairs),
        budget: COPY_BUDGET,
        defaulting: Vec::new(),
        quotes_numbers: true,
    };
    let possible = if graph.has_hidden { graph.possibly_applied(vec![ROOT]) } else { Vec::new() };
    normalizer.visit(arguments, vec![ROOT], &possible, &ValuePath::ROOT)
}

/// The position of a value in the arguments. It becomes text only when a repair is recorded.
struct ValuePath<'a> {
    /// The parent's path and the step from there, or `None` at the root.
    last: Option<(&'a ValuePath<'a>, PathStep<'a>)>,
    depth: usize,
}

enum PathStep<'a> {
    Key(&'a str),
    Index(usize),
}

impl<'a> ValuePath<'a> {
    const ROOT: Self = Self { last: None, depth: 0 };

    fn child(&'a self, step: PathStep<'a>) -> Self {
        Self { last: Some((self, step)), depth: self.depth + 1 }
    }

    fn pointer(&self) -> String {
        match &self.last {
            None => String::new(),
            Some((parent, PathStep::Key(key))) => join_pointer(&parent.pointer(), &clip(key, 64)),
            Some((parent, PathStep::Index(index))) => format!("{}/{index}", parent.pointer()),
        }
    }
}

/// The branches of a union that a value fits once it is normalized.
enum Fit {
    None,
    /// The first branch that it fits. Any other normalizes it in the same way.
    One(NodeId),
    Several,
}

struct Normalizer<'a> {
    graph: &'a Graph,
    max_nesting: usize,
    room: Room,
    /// Where repairs are recorded. It is `None` while a trial copy or a default is being normalized.
    repairs: Option<&'a mut Vec<Repair>>,
    /// What is left of `COPY_BUDGET`.
    budget: usize,
    /// The object schemas whose defaults are being filled in, outermost first.
    defaulting: Vec<NodeId>,
    /// Whether a number may become a string. It may not while a union's branches are tried for one that takes the
    /// number.
    quotes_numbers: bool,
}

impl Normalizer<'_> {
    /// Normalizes `value` and its members. All of `ids` apply to it. Any of `possible` may apply, which matters only
    /// for dropping hidden properties.
    fn visit(
        &mut self,
        value: &mut Value,
        ids: Vec<NodeId>,
        possible: &[NodeId],
        path: &ValuePath,
    ) -> Result<(), NoRoom> {
        if ids.is_empty() && possible.is_empty() {
            return Ok(());
        }
        work::spend(VISIT_STEPS);
        let graph = self.graph;
        let mut ids = graph.certainly_applied(ids);
        let mut done = 0;
        if let Value::Object(fields) = value {
            self.drop_unwanted_nulls(fields, &ids, path);
        }
        // Choosing a branch adds schemas, which may have aliases, types and unions of their own.
        while done < ids.len() {
            self.repair_scalar(value, &ids, path)?;
            let fresh = std::mem::replace(&mut done, ids.len())..ids.len();
            for index in fresh {
                for union in &graph[ids[index]].unions {
                    if let Some(branch) = self.choose_branch(union, value, path)? {
                        let more: Vec<_> =
                            graph.certainly_applied(vec![branch]).into_iter().filter(|id| !ids.contains(id)).collect();
                        ids.extend(more);
                    }
                }
            }
        }
        if self.is_too_long(value, &ids, possible) {
            return Ok(());
        }
        match value {
            Value::Object(fields) => self.visit_object(fields, &ids, possible, path),
            Value::Array(items) => items.iter_mut().enumerate().try_for_each(|(index, item)| {
                let item_ids = ids.iter().filter_map(|&id| graph[id].item(index)).collect();
                let item_possible = graph.possibly_applied_to_item(possible, index);
                self.visit(item, item_ids, &item_possible, &path.child(PathStep::Index(index)))
            }),
            _ => Ok(()),
        }
    }

    /// Whether `value` will break `maxItems` or `maxProperties` whatever is done to its members. Filling those in could
    /// take a great deal of memory, only for the call to be refused.
    fn is_too_long(&self, value: &Value, ids: &[NodeId], possible: &[NodeId]) -> bool {
        let graph = self.graph;
        let is_hidden = |key| {
            let may_hide = |ids| graph.possibly_applied_to_field(ids, key).iter().any(|&id| graph[id].hidden);
            graph.has_hidden && (may_hide(ids) || may_hide(possible))
        };
        graph.max_members(ids, Instance::Tree(value).kind()).is_some_and(|limit| match value {
            Value::Object(fields) if fields.len() > limit => {
                let mut surely_kept = fields.iter().filter(|(key, it)| !it.is_null() && *it != "" && !is_hidden(key));
                surely_kept.nth(limit).is_some()
            }
            _ => Instance::Tree(value).member_count() > limit,
        })
    }

    /// Drops the nulls that no branch accepts. In strict mode a model sends every property of every branch, with nulls
    /// for those that it does not mean, and they would hide which branch it does mean.
    fn drop_unwanted_nulls(&mut self, fields: &mut Map<String, Value>, ids: &[NodeId], path: &ValuePath) {
        let graph = self.graph;
        let branches = |id: NodeId| !graph[id].unions.is_empty() || !graph[id].conditionals.is_empty();
        if !ids.iter().any(|&id| branches(id)) || !fields.values().any(Value::is_null) {
            return;
        }
        let possible = graph.possibly_applied(ids.to_vec());
        fields.retain(|key, field| {
            work::spend(possible.len() * 2);
            let mut declared = possible.iter().filter_map(|&id| graph[id].properties.get(key)).peekable();
            let is_unwanted = field.is_null()
                && declared.peek().is_some()
                && !declared.any(|&id| graph[id].types.admits(field))
                && !ids.iter().any(|&id| graph[id].required.contains(key));
            if is_unwanted {
                self.room.give_back(room::size_of_entry(key, field));
                self.record(&path.child(PathStep::Key(key)), "null_dropped");
            }
            !is_unwanted
        });
    }

    fn repair_scalar(&mut self, value: &mut Value, ids: &[NodeId], path: &ValuePath) -> Result<(), NoRoom> {
        let graph = self.graph;
        let types = graph.types(ids);
        if let Some(meant) = resolve_alias(graph, ids, value) {
            self.replace(value, meant.clone(), path, "alias")?;
        }
        if graph.has_files
            && !(value.is_object() && types.overlaps(Types::OBJECT))
            && let Some(reference) = file::reference_to(value)
            && graph.possibly_applied(ids.to_vec()).iter().any(|&id| graph[id].is_file)
        {
            self.replace(value, reference.into(), path, "file_id")?;
        }
        if let Value::String(text) = value {
            if !types.overlaps(Types::STRING) {
                let parsed = parse_string(text, self.max_nesting.saturating_sub(path.depth));
                if let Some(parsed) = parsed.filter(|it| types.overlaps(Types::of_instance(Instance::Text(it.view()))))
                {
                    // The room is taken first, because a short string can stand for a large tree.
                    self.room.exchange(room::size_of(value), parsed.view().tree_size())?;
                    *value = parsed.view().to_value();
                    self.record(path, "parsed_string");
                }
            } else if let Some(option) = ids.iter().find_map(|&id| graph[id].spellings()?.in_other_case(text)) {
                self.replace(value, option.into(), path, "enum_case")?;
            }
        }
        if let Some(written) = value.as_number().map(Number::as_str)
            && !types.overlaps(Types::FRACTION)
            && !number::is_written_as_integer(written)
            && let Some(integer) = number::as_integer(written).filter(|_| types.overlaps(Types::INTEGER))
        {
            self.replace(value, integer.into(), path, "whole_number")?;
        }
        if let Some(written) = value.as_number().map(Number::as_str)
            && self.quotes_numbers
            && wants_string_for_number(types)
            // Reading JSON respells an exponent, so a code such as `12E3` would reach the skill as another code.
            && !written.contains(['e', 'E'])
        {
            self.replace(value, written.to_owned().into(), path, "number_to_string")?;
        }
        Ok(())
    }

    fn replace(&mut self, scalar: &mut Value, new: Value, path: &ValuePath, rule: &str) -> Result<(), NoRoom> {
        self.room.exchange(room::size_of(scalar), room::size_of(&new))?;
        *scalar = new;
        self.record(path, rule);
        Ok(())
    }

    /// Returns the branch that the model meant, or `None` if none fits, or several fit and would normalize the value
    /// differently.
    fn choose_branch(&mut self, union: &Union, value: &Value, path: &ValuePath) -> Result<Option<NodeId>, NoRoom> {
        let graph = self.graph;
        let mut candidates = candidates(graph, union, value);
        if candidates.len() < 2 {
            return Ok(candidates.pop());
        }
        // Scalars cost nothing. They cannot multiply the work, so even a long list of them is normalized to its end.
        let cost = if value.is_object() || value.is_array() { Instance::Tree(value).weight(self.budget) } else { 0 };
        if self.spend(cost * candidates.len()).is_none() {
            return Ok(None);
        }
        let valid: Vec<_> = candidates.iter().copied().filter(|&branch| graph.is_valid(branch, value)).collect();
        if let [only] = valid[..] {
            return Ok(Some(only));
        }
        // The trial copies take room only until the choice is made.
        let room = self.room;
        let branches = if valid.is_empty() { candidates } else { valid };
        let quotes_numbers = std::mem::replace(&mut self.quotes_numbers, false);
        let mut fit = self.try_branches(&branches, value, path);
        self.quotes_numbers = quotes_numbers;
        if quotes_numbers && matches!(fit, Ok(Fit::None)) && Instance::Tree(value).any_number(|_| true) {
            fit = self.try_branches(&branches, value, path);
        }
        self.room = room;
        Ok(if let Fit::One(branch) = fit? { Some(branch) } else { None })
    }

    /// Normalizes a copy of `value` for each branch, and tells which of them it then fits.
    fn try_branches(&mut self, branches: &[NodeId], value: &Value, path: &ValuePath) -> Result<Fit, NoRoom> {
        let mut first = None;
        for &branch in branches {
            work::spend_on(value.as_str().unwrap_or_default());
            let (mut copy, room) = (value.clone(), self.room);
            self.visit_unrecorded(&mut copy, vec![branch], path)?;
            match &first {
                _ if !self.graph.is_valid(branch, &copy) => self.room = room,
                None => first = Some((branch, copy)),
                Some((_, outcome)) if *outcome == copy => self.room = room,
                Some(_) => return Ok(Fit::Several),
            }
        }
        Ok(first.map_or(Fit::None, |(branch, _)| Fit::One(branch)))
    }

    fn visit_object(
        &mut self,
        fields: &mut Map<String, Value>,
        ids: &[NodeId],
        possible: &[NodeId],
        path: &ValuePath,
    ) -> Result<(), NoRoom> {
        let graph = self.graph;
        let nodes = || ids.iter().map(|&id| &graph[id]);
        self.restore_keys(fields, ids, path)?;
        let mut outcome = Ok(());
        fields.retain(|key, field| {
            if outcome.is_err() {
                return true;
            }
            let field_ids: Vec<_> = nodes().flat_map(|node| node.field(key)).collect();
            let is_declared = nodes().any(|node| node.properties.contains_key(key));
            // An undeclared key is data, which may be sensitive, so a repair's path does not show it.
            let is_secret = !is_declared && graph[ROOT].holds_sensitive;
            let path = path.child(PathStep::Key(if is_secret { "*" } else { key }));
            let field_possible = graph.possibly_applied_to_field(possible, key);
            let is_optional = || {
                is_declared
                    && (!nodes().any(|node| node.required.contains(key))
                        || nodes().flat_map(|node| &node.defaults).any(|default| default.key == *key))
            };
            let is_hidden = match is_declared {
                true => field_ids.iter().any(|&id| graph.is_hidden(id)),
                false => field_possible.iter().any(|&id| graph[id].hidden),
            };
            let rule = if is_hidden {
                "hidden_dropped"
            } else if field.is_null() && !graph.types(&field_ids).admits(field) && is_optional() {
                "null_dropped"
            } else if field == "" && is_optional() && !field_ids.iter().all(|&id| graph.is_valid(id, &*field)) {
                "empty_string_dropped"
            } else {
                outcome = self.visit(field, field_ids, &field_possible, &path);
                return true;
            };
            // A hidden value may be large, and so slow to measure. Null is the least that it can have taken.
            self.room.give_back(room::size_of_entry(key, &Value::Null));
            self.record(&path, rule);
            false
        });
        outcome?;
        ids.iter().try_for_each(|&id| self.apply_defaults(fields, id, ids, path))
    }

    /// Puts each real key back in place of the alias that a provider was given for it.
    fn restore_keys(
        &mut self,
        fields: &mut Map<String, Value>,
        ids: &[NodeId],
        path: &ValuePath,
    ) -> Result<(), NoRoom> {
        let graph = self.graph;
        if ids.iter().all(|&id| graph[id].keys_by_alias.is_empty() && graph[id].applied().next().is_none()) {
            return Ok(());
        }
        let nodes: Vec<_> = graph.possibly_applied(ids.to_vec()).into_iter().map(|id| &graph[id]).collect();
        let mut keys_by_alias: Vec<_> = nodes.iter().flat_map(|node| &node.keys_by_alias).collect();
        keys_by_alias.sort();
        keys_by_alias.dedup();
        work::spend(keys_by_alias.len() * 4);
        let mut restored = Vec::new();
        for (alias, key) in keys_by_alias {
            let is_free = !fields.contains_key(key) && !nodes.iter().any(|node| node.properties.contains_key(alias));
            if is_free && let Some(field) = fields.get_mut(alias) {
                self.room.take(TreeSize { values: 0, bytes: key.len().saturating_sub(alias.len()) })?;
                restored.push((alias, key, field.take()));
                self.record(&path.child(PathStep::Key(key)), "key_restored");
            }
        }
        // The aliases go in one pass, since removing one from a wide object moves all the entries after it.
        if !restored.is_empty() {
            fields.retain(|key, _| restored.binary_search_by_key(&key, |(alias, ..)| alias).is_err());
            fields.extend(restored.into_iter().map(|(_, key, field)| (key.clone(), field)));
        }
        Ok(())
    }

    fn apply_defaults(
        &mut self,
        fields: &mut Map<String, Value>,
        object: NodeId,
        ids: &[NodeId],
        path: &ValuePath,
    ) -> Result<(), NoRoom> {
        let graph = self.graph;
        // A default inside a recursive schema would otherwise contain itself.
        if self.defaulting.contains(&object) {
            return Ok(());
        }
        work::spend(graph[object].defaults.len() * 2);
        let absent: Vec<_> = graph[object].defaults.iter().filter(|it| !fields.contains_key(&it.key)).collect();
        if absent.is_empty() {
            return Ok(());
        }
        absent.iter().try_for_each(|default| self.room.take(default.size))?;
        // A map that grows by itself takes up to three times the room that is counted for it.
        work::spend(fields.len() * 4);
        let sent = std::mem::replace(fields, Map::with_capacity(fields.len() + absent.len()));
        sent.into_iter().for_each(|(key, field)| _ = fields.insert(key, field));
        for PropertyDefault { key, value, size } in absent {
            work::spend(size.bytes / 16);
            let (mut field, path) = (value.clone(), path.child(PathStep::Key(key)));
            // `default: {}` gets its nested defaults, just as if `{}` had been sent. Any other default is used as it is
            // written, hidden properties included.
            if field.as_object().is_some_and(Map::is_empty) && path.depth < self.max_nesting && self.spend(1).is_some()
            {
                self.defaulting.push(object);
                self.visit_unrecorded(&mut field, ids.iter().flat_map(|&id| graph[id].field(key)).collect(), &path)?;
                self.defaulting.pop();
            }
            fields.insert(key.clone(), field);
            self.record(&path, "default");
        }
        Ok(())
    }

    /// Normalizes a value without recording its repairs.
    fn visit_unrecorded(&mut self, value: &mut Value, ids: Vec<NodeId>, path: &ValuePath) -> Result<(), NoRoom> {
        let repairs = self.repairs.take();
        let outcome = self.visit(value, ids, &[], path);
        self.repairs = repairs;
        outcome
    }

    /// Takes `cost` from the budget. If too little is left, it empties the budget and returns `None`.
    fn spend(&mut self, cost: usize) -> Option<()> {
        let left = self.budget.checked_sub(cost);
        self.budget = left.unwrap_or(0);
        left.map(drop)
    }

    fn record(&mut self, path: &ValuePath, rule: &str) {
        match &mut self.repairs {
            Some(repairs) if repairs.len() < MAX_REPAIRS => {
                repairs.push(Repair { path: path.pointer(), rule: rule.into() })
            }
            Some(repairs) if repairs.len() == MAX_REPAIRS => {
                repairs.push(Repair { path: String::new(), rule: "more".into() })
            }
            _ => {}
        }
    }
}

/// Reads a string that was sent where the schema wants another type. Python's booleans are read too.
fn parse_string(text: &str, max_nesting: usize) -> Option<JsonText> {
    work::spend(10 + text.len());
    let json = match text.trim() {
        "True" | "TRUE" => "true",
        "False" | "FALSE" => "false",
        json => json,
    };
    let parsed = JsonText::read(json.as_bytes(), max_nesting).ok()?;
    (!Instance::Text(parsed.view()).any_number(number::is_out_of_range)).then_some(parsed)
}
