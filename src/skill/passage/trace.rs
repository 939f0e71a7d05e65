//! Follows a step's templates back from its `x-sensitive` arguments.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{
    Arrival, Part, Passage,
    expression::{self, Variable},
    is_spelling_of, mask_at,
};
use crate::{
    skill::{INPUT, Skill, Step},
    template::{Template, Tree},
};

impl Passage {
    /// `skill` is the one that the step calls.
    pub fn all_of(step: &Step, skill: &Arc<Skill>) -> Vec<Self> {
        let mut tracer = Tracer { step, skill, passages: Vec::new() };
        match &step.input {
            _ if skill.sensitive_names().next().is_none() => {}
            Some(input) => tracer.follow(input, &[], &Arrival::At(Vec::new(), skill.clone())),
            None => tracer.add((INPUT[0].into(), Vec::new()), &[], Arrival::At(Vec::new(), skill.clone())),
        }
        tracer.passages
    }
}

struct Tracer<'a> {
    step: &'a Step,
    skill: &'a Arc<Skill>,
    passages: Vec<Passage>,
}

impl Tracer<'_> {
    /// Finds the sources of what is at `path` in a tree's value, given where that arrives.
    fn follow(&mut self, tree: &Tree, path: &[Part], arrival: &Arrival) {
        let mut inner = |tree, part: Part| match (path.split_first(), arrival) {
            (Some((first, rest)), _) if *first == part || *first == Part::Each => self.follow(tree, rest, arrival),
            (Some((Part::Anywhere(name), rest)), _) => {
                self.follow(tree, if part == Part::Field(name.clone()) { rest } else { path }, arrival);
            }
            (Some(_), _) => {}
            (None, Arrival::At(place, skill)) => {
                self.follow(tree, &[], &Arrival::At([&place[..], &[part]].concat(), skill.clone()));
            }
            (None, _) => self.follow(tree, &[], arrival),
        };
        match tree {
            Tree::Literal(_) => {}
            Tree::Array(items) => items.iter().for_each(|item| inner(item, Part::Each)),
            Tree::Object(fields) => fields.iter().for_each(|(name, field)| inner(field, Part::Field(name.clone()))),
            Tree::Template(template) => self.template(template, path, arrival),
        }
    }

    fn template(&mut self, template: &Template, path: &[Part], arrival: &Arrival) {
        let is_masked = |probe: Value| match arrival {
            Arrival::At(place, skill) => {
                let mut masked = probe.clone();
                mask_at(&mut masked, place, skill);
                masked != probe
            }
            _ => true,
        };
        // A schema masks a value of the wrong type wherever something sensitive belongs inside.
        let (holds_some, is_all) = (is_masked(json!("")), is_masked(json!({"": {}})) && is_masked(json!([{}])));
        let code = template.code();
        if let Some(variable) = expression::only_variable(template) {
            self.add(variable, path, if is_all { Arrival::Sensitive } else { arrival.clone() });
        } else if is_all && let Some(name) = path.iter().rev().find_map(Part::name) {
            self.by_name(&code, name);
        } else if is_all || holds_some && template.whole().is_none() {
            self.all_that_it_gives(&code);
        } else if holds_some {
            self.skill.sensitive_names().for_each(|name| self.by_name(&code, name));
        }
    }

    /// For an expression that reshapes its variables, so that only a field's name still says what it is.
    fn by_name(&mut self, code: &str, name: &str) {
        for variable in expression::variables(code) {
            self.add(variable, &[Part::Anywhere(name.into())], Arrival::Sensitive);
        }
        for (_, value) in expression::built_fields(code).iter().filter(|(key, _)| is_spelling_of(name, key)) {
            self.all_that_it_gives(value);
        }
    }

    fn all_that_it_gives(&mut self, code: &str) {
        let picked = expression::picked_fields(code);
        for variable in expression::variables(code) {
            for name in &picked {
                self.add(variable.clone(), &[Part::Anywhere(name.to_string())], Arrival::Sensitive);
            }
            self.add(variable, &[], if picked.is_empty() { Arrival::Sensitive } else { Arrival::SensitiveIfScalar });
        }
    }

    fn add(&mut self, (root, mut from): Variable, below: &[Part], arrival: Arrival) {
        from.extend_from_slice(below);
        match &self.step.for_each {
            // An item's own place is in the list that it comes from.
            Some(list) if root == "item" => self.follow(list, &[&[Part::Each], &from[..]].concat(), &arrival),
            _ => self.passages.push(Passage { root, from, arrival }),
        }
    }
}
