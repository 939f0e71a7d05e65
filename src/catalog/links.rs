//! Links pipelines to the skills that they name, and derives from those what each pipeline is.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, LazyLock},
};

use regex::Regex;
use serde_json::Value;

use crate::{
    schema::ANY_NAME,
    skill::{Diagnostic, INPUT, Idempotency, Kind, Links, Pipeline, Skill, Step, tool_name},
    template::Tree,
    text::nearest,
};

const CYCLE: &str = "pipeline-cycle";
/// Far past any `limits.call_depth`. It bounds the stack.
const MAX_CHAIN: usize = 64;

/// What a name stands for.
#[derive(Clone)]
pub enum Target {
    Serving(Arc<Skill>),
    Preparing,
    /// With the revision that is held back, if it loaded.
    Unavailable(Option<Arc<Skill>>),
}

type Linked = Result<Arc<Skill>, Vec<Diagnostic>>;

pub struct Linker<'a> {
    /// By tool name.
    targets: &'a HashMap<String, Target>,
    /// Some skill has not been read, so any name may yet appear.
    is_loading: bool,
    call_depth: usize,
    open: Vec<String>,
    done: HashMap<String, Linked>,
}

impl<'a> Linker<'a> {
    pub fn new(targets: &'a HashMap<String, Target>, is_loading: bool, call_depth: usize) -> Self {
        Self { targets, is_loading, call_depth, open: Vec::new(), done: HashMap::new() }
    }

    /// Errors that only wait for a step are transient.
    pub fn link(&mut self, skill: &Arc<Skill>) -> Linked {
        let skill = skill.links.unlinked.as_ref().unwrap_or(skill);
        let Some(pipeline) = skill.pipeline() else { return Ok(skill.clone()) };
        if let Some(known) = self.done.get(&skill.revision) {
            return known.clone();
        }
        self.open.push(skill.tool_name.clone());
        let (mut steps, mut errors) = (Vec::new(), Vec::new());
        for step in pipeline.all_steps() {
            match self.target(step).and_then(|target| check(skill, step, &target, self.call_depth).map(|()| target)) {
                Ok(target) => steps.push((step, target)),
                Err(error) => errors.push(step.blame(error)),
            }
        }
        self.open.pop();
        let linked = if errors.is_empty() { Ok(Arc::new(derive(skill, pipeline, &steps))) } else { Err(errors) };
        self.done.insert(skill.revision.clone(), linked.clone());
        linked
    }

    fn target(&mut self, step: &Step) -> Result<Arc<Skill>, Diagnostic> {
        let (name, version) = match step.skill.rsplit_once('@') {
            Some((name, version)) if !self.targets.contains_key(&tool_name(&step.skill)) => (name, Some(version)),
            _ => (step.skill.as_str(), None),
        };
        let name = tool_name(name);
        if let Some(start) = self.open.iter().position(|open| *open == name) {
            let message = format!("the pipelines call each other: {} → {name}", self.open[start..].join(" → "));
            return Err(Diagnostic::error(CYCLE, message).hint("a pipeline cannot be among its own steps"));
        } else if self.open.len() > MAX_CHAIN {
            return Err(too_deep(self.call_depth));
        }
        let waiting = || Diagnostic::error("step-unavailable", "that skill is still being prepared").transient();
        let broken = Diagnostic::error("step-unavailable", "that skill is unavailable")
            .hint("repair that skill, and this pipeline follows by itself");
        let (skill, serves) = match self.targets.get(&name) {
            Some(Target::Serving(skill)) => (skill, true),
            Some(Target::Unavailable(Some(skill))) => (skill, false),
            Some(Target::Unavailable(None)) => return Err(broken),
            Some(Target::Preparing) => return Err(waiting()),
            None if self.is_loading => return Err(waiting()),
            None => {
                let near = nearest(&name, self.targets.keys().map(String::as_str), 1).pop();
                let hint =
                    near.map_or("a step is a skill of this gateway".into(), |it| format!("did you mean `{it}`?"));
                return Err(Diagnostic::error("unknown-skill", "there is no such skill").hint(hint));
            }
        };
        match self.link(skill) {
            Ok(skill) if serves && version.is_some() && skill.version.as_deref() != version => {
                let message = format!("its live version is {}", skill.version.as_deref().unwrap_or("not stated"));
                Err(Diagnostic::error("unknown-skill", message).hint("name that version, or none"))
            }
            Ok(skill) if serves => Ok(skill),
            Ok(_) => Err(broken),
            Err(errors) if errors.iter().all(|error| error.is_transient) => Err(waiting()),
            Err(errors) => Err(errors.into_iter().find(|error| error.rule == CYCLE).unwrap_or(broken)),
        }
    }
}

fn check(pipeline: &Skill, step: &Step, target: &Skill, call_depth: usize) -> Result<(), Diagnostic> {
    if target.links.depth + 2 > call_depth {
        return Err(too_deep(call_depth));
    } else if pipeline.kind == Kind::Read && target.is_possible_write() {
        let diagnostic =
            Diagnostic::error("read-calls-write", "the pipeline says `readonly: true`, and that skill does not");
        return Err(diagnostic.hint("remove `readonly`: a pipeline's kind follows from its steps"));
    }
    let is_supplied = |name: &str| match &step.input {
        Some(Tree::Object(fields)) => fields.iter().any(|(key, _)| key == name),
        // Only a run can tell what one expression gives, or a pipeline that takes any arguments.
        Some(_) => true,
        None => pipeline.parameters.declares(name) || properties(pipeline).next().is_none(),
    };
    let schema = target.parameters.visible();
    if let (Some(Tree::Object(fields)), Value::Bool(false), None) =
        (&step.input, &schema["additionalProperties"], schema.get("patternProperties"))
        && let Some((name, _)) =
            fields.iter().find(|(name, _)| name != "idempotency_key" && !target.parameters.declares(name))
    {
        let diagnostic = Diagnostic::error("unknown-argument", format!("that skill takes no `{name}`"));
        return Err(diagnostic.hint("take it out of the step's `input_template`"));
    }
    let required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let lacks_default = |name: &&str| schema["properties"][*name].get("default").is_none();
    let missing: Vec<_> = required.filter(lacks_default).filter(|name| !is_supplied(name)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let message = format!("nothing supplies its required `{}`", missing.join("`, `"));
    Err(Diagnostic::error("missing-argument", message).hint("add it to the step's `input_template`"))
}

fn properties(skill: &Skill) -> impl Iterator<Item = &String> {
    skill.parameters.visible()["properties"].as_object().into_iter().flat_map(|named| named.keys())
}

fn too_deep(call_depth: usize) -> Diagnostic {
    let message = format!("its calls would nest more than {call_depth} deep (the `limits.call_depth` setting)");
    Diagnostic::error("too-large", message).hint("put fewer pipelines inside each other")
}

fn derive(unlinked: &Arc<Skill>, pipeline: &Pipeline, steps: &[(&Step, Arc<Skill>)]) -> Skill {
    let mut skill = Skill::clone(unlinked);
    let any = |holds: fn(&Skill) -> bool| steps.iter().any(|(_, target)| holds(target));
    if any(|step| step.kind == Kind::Write) {
        skill.kind = Kind::Write;
    } else if skill.kind == Kind::Unstated && !any(Skill::is_possible_write) {
        skill.kind = Kind::Read;
    }
    let is_default_for_a_write = skill.kind == Kind::Write && !pipeline.states_idempotency;
    if skill.idempotency == Idempotency::Optional
        && (is_default_for_a_write || any(|step| step.idempotency == Idempotency::Required))
    {
        skill.idempotency = Idempotency::Required;
    }
    skill.confirmation_required |= any(|step| step.confirmation_required);
    skill.permissions.network = any(|step| step.permissions.network);
    skill.retries = Some(0);
    skill.cache = skill.cache.filter(|_| !skill.is_possible_write());

    let mut links = Links { unlinked: Some(unlinked.clone()), ..Links::default() };
    for (step, target) in steps {
        (skill.risk, skill.cost) = (skill.risk.max(target.risk), skill.cost.max(target.cost));
        links.revisions.extend(target.links.revisions.clone());
        links.revisions.insert(target.name.clone(), target.revision.clone());
        links.depth = links.depth.max(target.links.depth + 1);
        trace_sensitive(&mut links, step, target);
    }
    Skill { links, ..skill }
}

/// Finds the pipeline's arguments, and the fields of earlier steps' results, that reach a step's `x-sensitive` arguments.
fn trace_sensitive(links: &mut Links, step: &Step, target: &Skill) {
    let names: BTreeSet<_> = target.sensitive_names().map(|name| name.to_lowercase()).collect();
    if names.is_empty() {
        return;
    }
    let list = step.for_each.as_ref().map(Tree::variables).unwrap_or_default();
    let root = |path: &str| path.split('.').next().unwrap_or_default().to_owned();
    let last = |path: &str| path.rsplit_once('.').map_or(ANY_NAME.into(), |(_, name)| name.to_lowercase());
    // Each is the root of a template's path, and the name of a sensitive field below it. A bare root, as in
    // `params[name]`, leaves it to the run which field that is.
    let mut sources = Vec::new();
    for path in step.input.iter().flat_map(|input| feeding(input, &names)) {
        match root(&path).as_str() {
            // An item's own place is the list that it comes from.
            "item" if path == "item" => sources.extend(list.iter().map(|list| (root(list), last(list)))),
            "item" => sources.extend(list.iter().map(|list| (root(list), last(&path)))),
            _ => sources.push((root(&path), last(&path))),
        }
    }
    // An object that is passed on whole keeps the names of its fields.
    sources.extend(step.variables.iter().flat_map(|path| names.iter().map(|name| (root(path), name.clone()))));
    for (root, name) in sources {
        match INPUT.contains(&&*root) {
            true => links.sensitive_names.insert(name),
            false => links.sensitive_results.entry(root).or_default().insert(name),
        };
    }
    links.sensitive_names.extend(names);
}

/// The paths that a template reads for its fields with one of these names.
fn feeding(template: &Tree, names: &BTreeSet<String>) -> BTreeSet<String> {
    let of_field = |(name, field): &(String, Tree)| match names.contains(&name.to_lowercase()) {
        true => subscripted_path(field).map_or_else(|| field.variables(), |path| [path].into()),
        false => feeding(field, names),
    };
    match template {
        Tree::Object(fields) => fields.iter().flat_map(of_field).collect(),
        Tree::Array(items) => items.iter().flat_map(|item| feeding(item, names)).collect(),
        // A plain path keeps the names of its fields.
        Tree::Template(built)
            if built.whole().is_some_and(|it| it.source().contains('{') || it.source().contains("dict(")) =>
        {
            built.variables()
        }
        _ => BTreeSet::new(),
    }
}

/// `params["card-pin"]` as a dotted path. The engine knows only that it reads `params`, which would have every argument
/// masked, also for the approver.
fn subscripted_path(template: &Tree) -> Option<String> {
    static SUBSCRIPT: LazyLock<Regex> = LazyLock::new(|| Regex::new(r#"^([\w.]+)\[["']([^"'.\\]+)["']\]$"#).unwrap());
    let Tree::Template(template) = template else { return None };
    SUBSCRIPT.captures(template.whole()?.source()).map(|found| format!("{}.{}", &found[1], &found[2]))
}
