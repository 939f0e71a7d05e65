//! The ways by which a pipeline's arguments, and its steps' results, reach a later step's `x-sensitive` arguments.
//!
//! An approver must see everything else, so a value is followed by its whole path. Where it is passed on as it is, the
//! step's own schema says which parts of it are sensitive.

use std::{
    mem,
    sync::{Arc, LazyLock},
};

use regex::{Captures, Regex};
use serde_json::{Value, json};

use super::{INPUT, Skill, Step};
use crate::{
    schema,
    template::{Expression, Template, Tree},
};

/// One part of a path.
#[derive(Debug, Clone, PartialEq)]
enum Part {
    Field(String),
    EachItem,
}

#[derive(Debug, Clone)]
pub struct Passage {
    /// The pipeline's input, or a step's alias.
    pub root: String,
    from: Vec<Part>,
    arrival: Arrival,
}

#[derive(Debug, Clone)]
enum Arrival {
    /// A sensitive value is made from it.
    Sensitive,
    /// It is at this place in the skill's arguments.
    At(Vec<Part>, Arc<Skill>),
    /// The same, but it may only have helped to choose the object or the list that is there.
    PerhapsAt(Vec<Part>, Arc<Skill>),
}

impl Passage {
    /// `skill` is the one that the step calls.
    pub fn all_of(step: &Step, skill: &Arc<Skill>) -> Vec<Self> {
        let mut tracer = Tracer { step, skill, passages: Vec::new() };
        match &step.input {
            _ if skill.sensitive_names().next().is_none() => {}
            Some(input) => tracer.tree(input, Vec::new()),
            None => {
                let arrival = Arrival::At(Vec::new(), skill.clone());
                tracer.passages.push(Passage { root: INPUT[0].into(), from: Vec::new(), arrival });
            }
        }
        tracer.passages
    }

    /// The last name in its path, if all that is there is sensitive.
    pub fn sensitive_name(&self) -> Option<&str> {
        let Some(Part::Field(name)) = self.from.iter().rfind(|part| **part != Part::EachItem) else { return None };
        self.is_all_sensitive().then_some(name)
    }

    /// As with `params[name]`, where only a run can tell which field is meant.
    pub fn hides_its_whole_root(&self) -> bool {
        self.from.is_empty() && self.is_all_sensitive()
    }

    fn is_all_sensitive(&self) -> bool {
        matches!(self.arrival, Arrival::Sensitive)
    }

    /// Masks what takes this way from `root`, and returns the text of what it replaced.
    pub fn mask(&self, root: &mut Value) -> Vec<String> {
        match root {
            Value::Object(fields) if self.hides_its_whole_root() => {
                fields.values_mut().flat_map(schema::mask_whole).collect()
            }
            _ => self.mask_below(root, &self.from),
        }
    }

    fn mask_below(&self, value: &mut Value, path: &[Part]) -> Vec<String> {
        match (path.split_first(), value) {
            (None, value) => match &self.arrival {
                Arrival::Sensitive => schema::mask_whole(value),
                Arrival::PerhapsAt(..) if !value.is_object() && !value.is_array() => Vec::new(),
                Arrival::At(place, skill) | Arrival::PerhapsAt(place, skill) => mask_at(value, place, skill),
            },
            (Some((Part::Field(name), rest)), Value::Object(fields)) => {
                let named = fields.iter_mut().filter(|(key, _)| is_spelling_of(name, key));
                named.flat_map(|(_, field)| self.mask_below(field, rest)).collect()
            }
            (Some((Part::EachItem, rest)), Value::Array(items)) => {
                items.iter_mut().flat_map(|item| self.mask_below(item, rest)).collect()
            }
            // Text in place of an object or a list may be its JSON.
            (Some(_), other) => schema::mask_whole(other),
        }
    }
}

/// A model may change the letter case of a key, and a provider may have needed other punctuation in it.
fn is_spelling_of(name: &str, key: &str) -> bool {
    let plain = |letter: char| if letter.is_alphanumeric() { letter.to_ascii_lowercase() } else { '_' };
    name.chars().map(plain).eq(key.chars().map(plain))
}

/// Masks `value` as the skill would if it were at that place in its arguments.
fn mask_at(value: &mut Value, place: &[Part], skill: &Skill) -> Vec<String> {
    let mut arguments = place.iter().rfold(mem::take(value), |inner, part| match part {
        Part::Field(name) => Value::Object([(name.clone(), inner)].into_iter().collect()),
        Part::EachItem => Value::Array(vec![inner]),
    });
    let found = skill.mask(&mut arguments);
    *value = place.iter().fold(arguments, |outer, part| match (outer, part) {
        (Value::Object(mut fields), Part::Field(name)) => fields.shift_remove(name).unwrap_or_default(),
        (Value::Array(mut items), Part::EachItem) => items.pop().unwrap_or_default(),
        (masked_whole, _) => masked_whole,
    });
    found
}

struct Tracer<'a> {
    step: &'a Step,
    skill: &'a Arc<Skill>,
    passages: Vec<Passage>,
}

impl Tracer<'_> {
    fn tree(&mut self, tree: &Tree, place: Vec<Part>) {
        let below = |part| [&place[..], &[part]].concat();
        match tree {
            Tree::Literal(_) => {}
            Tree::Array(items) => items.iter().for_each(|item| self.tree(item, below(Part::EachItem))),
            Tree::Object(fields) => {
                fields.iter().for_each(|(name, it)| self.tree(it, below(Part::Field(name.clone()))))
            }
            Tree::Template(template) => self.template(template, place),
        }
    }

    fn template(&mut self, template: &Template, place: Vec<Part>) {
        let skill = self.skill;
        let is_masked = |probe: Value| {
            let mut masked = probe.clone();
            mask_at(&mut masked, &place, skill);
            masked != probe
        };
        let is_sensitive = is_masked(json!({})) && is_masked(json!([]));
        match template.whole().filter(|_| !is_sensitive) {
            // Text is masked in place of an object that has a sensitive field, too.
            None if is_masked(json!("text")) => self.read(&template.code(), &Arrival::Sensitive),
            None => {}
            Some(path) if path.is_path() => self.read(&template.code(), &Arrival::At(place, skill.clone())),
            Some(expression) => {
                self.read(&template.code(), &Arrival::PerhapsAt(place, skill.clone()));
                for value in values_of_sensitive_keys(expression.source(), skill) {
                    self.read(&["{{ ", value, " }}"].concat(), &Arrival::Sensitive);
                }
            }
        }
    }

    /// Adds a passage for each path that a template reads.
    fn read(&mut self, code: &str, arrival: &Arrival) {
        for (root, from) in paths(code) {
            match &self.step.for_each {
                Some(list) if root == "item" => self.item(list, &[&[Part::EachItem], &from[..]].concat(), arrival),
                _ => self.passages.push(Passage { root, from, arrival: arrival.clone() }),
            }
        }
    }

    /// Follows a path into the list of a `for_each`, which is where an item comes from.
    fn item(&mut self, tree: &Tree, path: &[Part], arrival: &Arrival) {
        let mut inner = |tree, part: Part| match (path.split_first(), arrival) {
            (Some((first, rest)), _) if *first == part => self.item(tree, rest, arrival),
            (Some(_), _) => {}
            (None, Arrival::Sensitive) => self.item(tree, &[], arrival),
            (None, Arrival::At(place, _) | Arrival::PerhapsAt(place, _)) => {
                self.tree(tree, [&place[..], &[part]].concat());
            }
        };
        match tree {
            Tree::Literal(_) => {}
            Tree::Array(items) => items.iter().for_each(|item| inner(item, Part::EachItem)),
            Tree::Object(fields) => fields.iter().for_each(|(name, field)| inner(field, Part::Field(name.clone()))),
            Tree::Template(template) => {
                let passage = |(root, from): (String, Vec<Part>)| Passage {
                    root,
                    from: [&from, path].concat(),
                    arrival: arrival.clone(),
                };
                self.passages.extend(paths(&template.code()).into_iter().map(passage));
            }
        }
    }
}

/// An expression can build an object, as `{'pin': params.code}` and `dict(pin=params.code)` do.
fn values_of_sensitive_keys<'a>(source: &'a str, skill: &Skill) -> Vec<&'a str> {
    static KEY: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"[{(,]\s*(?:["']([^"']+)["']\s*:|(\w+)\s*=)"#).unwrap());
    let value = |key: Captures| {
        let (whole, [name]) = (key.get_match(), key.extract().1);
        let rest = &source[whole.end()..];
        let mut candidates = rest.match_indices([',', '}', ')']).map(|(end, _)| &rest[..end]);
        let is_sensitive = skill.sensitive_names().any(|sensitive| is_spelling_of(sensitive, name));
        is_sensitive.then(|| candidates.find(|value| Expression::compile(value).is_ok()).unwrap_or(source))
    };
    KEY.captures_iter(source).filter_map(value).collect()
}

/// The root and the path of each variable that a template reads.
///
/// The engine follows only dots, and would say that `params['card-pin']` reads all of `params`. So each constant
/// subscript is first written as a dot and a made-up name.
fn paths(code: &str) -> Vec<(String, Vec<Part>)> {
    static SUBSCRIPT: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"\[\s*(?:"([^"\\]*)"|'([^'\\]*)'|-?\d+)\s*\]"#).unwrap());
    const MADE_UP: &str = "skillgate_subscript_";
    let mut subscripts = Vec::new();
    let dotted = SUBSCRIPT.replace_all(code, |found: &Captures| {
        let follows_a_value =
            code[..found.get_match().start()].ends_with(|it: char| it.is_alphanumeric() || "_]".contains(it));
        if !follows_a_value {
            return found[0].to_owned();
        }
        subscripts.push(found.get(1).or(found.get(2)).map_or(Part::EachItem, |name| Part::Field(name.as_str().into())));
        format!(".{MADE_UP}{}", subscripts.len() - 1)
    });
    let part = |name: &str| {
        let subscript = name.strip_prefix(MADE_UP).and_then(|number| subscripts.get(number.parse::<usize>().ok()?));
        subscript.cloned().unwrap_or_else(|| Part::Field(name.into()))
    };
    let variables = Template::compile(&dotted).or_else(|_| Template::compile(code)).map(|it| it.variables());
    let path = |variable: String| {
        let mut names = variable.split('.');
        (names.next().unwrap_or_default().to_owned(), names.map(part).collect())
    };
    variables.unwrap_or_default().into_iter().map(path).collect()
}
