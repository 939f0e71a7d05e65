//! Links pipelines to the skills that they name, and derives each pipeline's kind and guards from those.

use std::{collections::HashMap, sync::Arc};

use serde_json::Value;

use crate::{
    schema::IDEMPOTENCY_KEY,
    skill::{Diagnostic, INPUT, Idempotency, Kind, Links, Pipeline, SensitivePath, Skill, Step, tool_name},
    template::{JsonTemplate, rule},
    text::did_you_mean,
};

const CYCLE: &str = "pipeline-cycle";
/// Bounds the linker's recursion. It is far above any sensible `limits.call_depth`.
const MAX_CHAIN: usize = 64;

/// What a step finds under the name that it gives.
#[derive(Clone)]
pub enum StepTarget {
    Serving(Arc<Skill>),
    Preparing,
    Disabled,
    /// The skill does not serve. Its revision is given if it loaded, so that a cycle through it can be reported.
    Unavailable(Option<Arc<Skill>>),
}

type Linked = Result<Arc<Skill>, Vec<Diagnostic>>;

pub struct Linker<'a> {
    /// Every skill, by its tool name.
    targets: &'a HashMap<String, StepTarget>,
    /// Whether some source has yet to be read, so that any name may still appear.
    is_loading: bool,
    call_depth: usize,
    /// The tool names of the pipelines that are being linked, outermost first.
    stack: Vec<String>,
    /// The result for each revision that has been linked.
    done: HashMap<String, Linked>,
}

impl<'a> Linker<'a> {
    pub fn new(targets: &'a HashMap<String, StepTarget>, is_loading: bool, call_depth: usize) -> Self {
        Self { targets, is_loading, call_depth, stack: Vec::new(), done: HashMap::new() }
    }

    /// Links a pipeline, and returns any other skill as it is. An error is transient if a step is merely not ready.
    pub fn link(&mut self, skill: &Arc<Skill>) -> Linked {
        let skill = skill.links.unlinked.as_ref().unwrap_or(skill);
        let Some(pipeline) = skill.pipeline() else { return Ok(skill.clone()) };
        if let Some(known) = self.done.get(&skill.revision) {
            return known.clone();
        }
        self.stack.push(skill.tool_name.clone());
        let (mut steps, mut errors) = (Vec::new(), Vec::new());
        for step in pipeline.all_steps() {
            match self
                .target(step)
                .and_then(|target| check_step(skill, step, &target, self.call_depth).map(|()| target))
            {
                Ok(target) => steps.push((step, target)),
                Err(error) => errors.push(step.blame(error)),
            }
        }
        self.stack.pop();
        if skill.may_ask_for_approval() || steps.iter().any(|(_, target)| target.may_ask_for_approval()) {
            errors.extend(steps.iter().filter_map(|(step, target)| check_approver_can_see(step, target)));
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
        if let Some(start) = self.stack.iter().position(|outer| *outer == name) {
            let message = format!("the pipelines call each other: {} → {name}", self.stack[start..].join(" → "));
            return Err(Diagnostic::error(CYCLE, message).hint("a pipeline cannot be among its own steps"));
        } else if self.stack.len() > MAX_CHAIN {
            return Err(too_deep(self.call_depth));
        }
        let waiting = || Diagnostic::error("step-unavailable", "that skill is still being prepared").transient();
        let broken = Diagnostic::error("step-unavailable", "that skill is unavailable")
            .hint("repair that skill, and this pipeline follows by itself");
        let (skill, serves) = match self.targets.get(&name) {
            Some(StepTarget::Serving(skill)) => (skill, true),
            Some(StepTarget::Unavailable(Some(skill))) => (skill, false),
            Some(StepTarget::Unavailable(None)) => return Err(broken),
            Some(StepTarget::Disabled) => {
                let disabled = Diagnostic::error("step-unavailable", "that skill is disabled");
                return Err(disabled.hint("enable that skill, and this pipeline follows by itself"));
            }
            Some(StepTarget::Preparing) => return Err(waiting()),
            None if self.is_loading => return Err(waiting()),
            None => {
                let hint = did_you_mean(&name, self.targets.keys().map(String::as_str))
                    .unwrap_or("a step is a skill of this gateway".into());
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

/// Checks a step's call of `target`: its depth, whether it writes, and its arguments.
fn check_step(pipeline: &Skill, step: &Step, target: &Skill, call_depth: usize) -> Result<(), Diagnostic> {
    if target.links.depth + 2 > call_depth {
        return Err(too_deep(call_depth));
    } else if pipeline.kind == Kind::Read && target.is_possible_write() {
        let diagnostic =
            Diagnostic::error("read-calls-write", "the pipeline says `readonly: true`, and that skill does not");
        return Err(diagnostic.hint("remove `readonly`: a pipeline's kind follows from its steps"));
    }
    let is_supplied = |name: &str| match &step.input {
        Some(JsonTemplate::Object(fields)) => fields.iter().any(|(key, _)| key == name),
        // Only a run can tell what one expression gives, or a pipeline that takes any arguments.
        Some(_) => true,
        None => pipeline.parameters.declares(name) || pipeline.parameters.visible_names().next().is_none(),
    };
    let schema = target.parameters.visible();
    if let (Some(JsonTemplate::Object(fields)), Value::Bool(false), None) =
        (&step.input, &schema["additionalProperties"], schema.get("patternProperties"))
        && let Some((name, _)) =
            fields.iter().find(|(name, _)| name != IDEMPOTENCY_KEY && !target.parameters.declares(name))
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

fn too_deep(call_depth: usize) -> Diagnostic {
    let message = format!("its calls would nest more than {call_depth} deep (the `limits.call_depth` setting)");
    Diagnostic::error("too-large", message).hint("put fewer pipelines inside each other")
}

/// Builds the linked pipeline, which takes on the strictest kind and guards among its steps.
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
    // A step's arguments are known only once the pipeline has started, and then it is too late to ask.
    skill.confirmation_required |= any(|step| {
        step.confirmation_required || step.confirmation_when.as_ref().is_some_and(|it| it.reads(&[rule::PARAMS]))
    });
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

/// Records which of the pipeline's arguments and earlier results reach this step's `x-sensitive` arguments.
fn trace_sensitive(links: &mut Links, step: &Step, target: &Arc<Skill>) {
    links.sensitive_names.extend(target.sensitive_names().cloned());
    for path in SensitivePath::trace(step, target) {
        if INPUT.contains(&&*path.root) {
            links.sensitive_names.extend(path.sensitive_name().map(String::from));
            links.sensitive_arguments.push(path);
        } else {
            links.sensitive_results.entry(path.root.clone()).or_default().push(path);
        }
    }
}

/// An approver who saw every argument as `***` would not know what is to run.
fn check_approver_can_see(step: &Step, target: &Arc<Skill>) -> Option<Diagnostic> {
    let hides_all = |path: &SensitivePath| path.masks_whole_root() && INPUT.contains(&&*path.root);
    let message = "any argument could reach its sensitive one, so the approver would see none of them";
    let diagnostic = Diagnostic::error("invalid-template", message).hint("name the argument, as in `params.pin`");
    SensitivePath::trace(step, target).iter().any(hides_all).then(|| step.blame(diagnostic))
}
