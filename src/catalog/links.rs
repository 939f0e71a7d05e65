//! Links pipelines to the skills that they name, and derives from those what each pipeline is.

use std::{collections::HashMap, sync::Arc};

use serde_json::Value;

use crate::{
    skill::{Diagnostic, INPUT, Idempotency, Kind, Links, Passage, Pipeline, Skill, Step, tool_name},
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
        if skill.confirmation_required || steps.iter().any(|(_, target)| target.confirmation_required) {
            errors.extend(steps.iter().filter_map(|(step, target)| check_legible(step, target)));
        }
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

fn trace_sensitive(links: &mut Links, step: &Step, target: &Arc<Skill>) {
    links.sensitive_names.extend(target.sensitive_names().cloned());
    for passage in Passage::all_of(step, target) {
        if INPUT.contains(&&*passage.root) {
            links.sensitive_names.extend(passage.sensitive_name().map(String::from));
            links.sensitive_arguments.push(passage);
        } else {
            links.sensitive_results.entry(passage.root.clone()).or_default().push(passage);
        }
    }
}

/// An approver who saw every argument as `***` would not know what is to run.
fn check_legible(step: &Step, target: &Arc<Skill>) -> Option<Diagnostic> {
    let hides_all = |passage: &Passage| passage.hides_its_whole_root() && INPUT.contains(&&*passage.root);
    let message = "any argument could reach its sensitive one, so the approver would see none of them";
    let diagnostic = Diagnostic::error("invalid-template", message).hint("name the argument, as in `params.pin`");
    Passage::all_of(step, target).iter().any(hides_all).then(|| step.blame(diagnostic))
}
