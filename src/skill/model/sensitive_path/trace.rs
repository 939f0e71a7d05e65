//! Follows a step's templates back from its `x-sensitive` arguments.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{
    Destination, PathSegment, SensitivePath,
    expression::{self, Variable},
    is_spelling_of, mask_as_argument,
};
use crate::{
    skill::{INPUT, Skill, Step},
    template::{JsonTemplate, Template},
};

impl SensitivePath {
    /// Finds every path that reaches a sensitive argument of `skill`, which is the skill that `step` calls.
    pub fn trace(step: &Step, skill: &Arc<Skill>) -> Vec<Self> {
        let mut tracer = Tracer { step, skill, paths: Vec::new() };
        match &step.input {
            _ if !skill.has_sensitive_arguments() => {}
            Some(input) => tracer.follow(input, &[], &Destination::At(Vec::new(), skill.clone())),
            None => tracer.add((INPUT[0].into(), Vec::new()), &[], Destination::At(Vec::new(), skill.clone())),
        }
        tracer.paths
    }
}

struct Tracer<'a> {
    step: &'a Step,
    skill: &'a Arc<Skill>,
    paths: Vec<SensitivePath>,
}

impl Tracer<'_> {
    /// Finds the variables that supply what is at `path` in a tree's value. `destination` says where that ends up.
    fn follow(&mut self, tree: &JsonTemplate, path: &[PathSegment], destination: &Destination) {
        let mut inner = |tree, segment: PathSegment| match (path.split_first(), destination) {
            (Some((first, rest)), _) if *first == segment || *first == PathSegment::Each => {
                self.follow(tree, rest, destination)
            }
            (Some((PathSegment::Anywhere(name), rest)), _) => {
                self.follow(tree, if segment == PathSegment::Field(name.clone()) { rest } else { path }, destination);
            }
            (Some(_), _) => {}
            (None, Destination::At(position, skill)) => {
                self.follow(tree, &[], &Destination::At([&position[..], &[segment]].concat(), skill.clone()));
            }
            (None, _) => self.follow(tree, &[], destination),
        };
        match tree {
            JsonTemplate::Literal(_) => {}
            JsonTemplate::Array(items) => items.iter().for_each(|item| inner(item, PathSegment::Each)),
            JsonTemplate::Object(fields) => {
                fields.iter().for_each(|(name, field)| inner(field, PathSegment::Field(name.clone())))
            }
            JsonTemplate::Template(template) => self.template(template, path, destination),
        }
    }

    fn template(&mut self, template: &Template, path: &[PathSegment], destination: &Destination) {
        let is_masked = |probe: Value| match destination {
            Destination::At(position, skill) => {
                let mut masked = probe.clone();
                mask_as_argument(&mut masked, position, skill);
                masked != probe
            }
            _ => true,
        };
        // A schema masks a value of the wrong type wherever something sensitive belongs inside.
        let (is_partly_sensitive, is_all_sensitive) =
            (is_masked(json!("")), is_masked(json!({"": {}})) && is_masked(json!([{}])));
        let code = template.code();
        if let Some(variable) = expression::only_variable(template) {
            self.add(variable, path, if is_all_sensitive { Destination::Sensitive } else { destination.clone() });
        } else if is_all_sensitive && let Some(name) = path.iter().rev().find_map(PathSegment::name) {
            self.add_by_field_name(&code, name);
        } else if is_all_sensitive || is_partly_sensitive && template.whole_expression().is_none() {
            self.add_every_input(&code);
        } else if is_partly_sensitive {
            self.skill.sensitive_names().for_each(|name| self.add_by_field_name(&code, name));
        }
    }

    /// Marks every field called `name` in the variables. When an expression reshapes its variables, only a field's name
    /// still says what it is.
    fn add_by_field_name(&mut self, code: &str, name: &str) {
        for variable in expression::variables(code) {
            self.add(variable, &[PathSegment::Anywhere(name.into())], Destination::Sensitive);
        }
        for (_, value) in expression::built_fields(code).iter().filter(|(key, _)| is_spelling_of(name, key)) {
            self.add_every_input(value);
        }
    }

    /// Marks whatever can end up in the template's value.
    fn add_every_input(&mut self, code: &str) {
        let picked = expression::picked_fields(code);
        for variable in expression::variables(code) {
            for name in &picked {
                self.add(variable.clone(), &[PathSegment::Anywhere(name.to_string())], Destination::Sensitive);
            }
            self.add(
                variable,
                &[],
                if picked.is_empty() { Destination::Sensitive } else { Destination::SensitiveIfScalar },
            );
        }
    }

    fn add(&mut self, (root, mut segments): Variable, below: &[PathSegment], destination: Destination) {
        segments.extend_from_slice(below);
        match &self.step.for_each {
            // `item` is an element of the `for_each` list, so the path continues in that list.
            Some(list) if root == "item" => {
                self.follow(list, &[&[PathSegment::Each], &segments[..]].concat(), &destination)
            }
            _ => self.paths.push(SensitivePath { root, segments, destination }),
        }
    }
}
