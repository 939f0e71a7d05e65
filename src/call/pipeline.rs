//! Runs a pipeline's steps as child calls.
//!
//! A read starts as soon as the aliases that it uses are there. A possible write waits for every step before it, and
//! holds back those after it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use serde_json::{Value, json};
use tokio::{task::block_in_place, time::Instant};

use super::{Call, CallPath, Invocation, admitted::Admitted};
use crate::{
    config::Limits,
    envelope::{Code, Envelope, Failure, Meta},
    executor::Outcome,
    result,
    skill::{INPUT, Passage, Pipeline, Skill, Step},
    template::{self, Scope, Tree},
};

/// The items of one `for_each` that run at once, whatever their skill allows.
const MAX_AT_ONCE: usize = 128;
/// For the templates of all of them.
const MAX_RENDERING: Duration = Duration::from_secs(5);

/// What templates can name, beside the input.
type Names<'a> = Vec<(&'a str, Value)>;

pub struct Run<'a> {
    pub path: &'a Arc<CallPath>,
    pub invocation: &'a Invocation,
    pub admitted: &'a Admitted,
    /// No step starts after it.
    pub deadline: Instant,
}

/// The calls that a step makes, by their arguments.
enum Calls {
    Skipped,
    One(Value),
    Each(Vec<Value>),
}

/// Why a step did not succeed.
enum Stop {
    /// Its skill failed, which an error branch can make up for.
    Failed { envelope: Box<Envelope>, item: Option<usize> },
    /// The pipeline cannot go on.
    Broken(Failure),
}

/// The data that a list of steps ends with.
enum End {
    Last(Value),
    Branch(Value),
}

impl<'a> Run<'a> {
    pub async fn play(&'a self, pipeline: &'a Pipeline) -> Outcome {
        let mut names = Names::new();
        let data = self.steps(&pipeline.steps, &mut names).await.and_then(|end| match (end, &pipeline.returns) {
            (End::Last(_), Some(returns)) => {
                let data = self.render(returns, &names).map(Option::unwrap_or_default);
                let data = data.and_then(|data| self.spend(&data, &mut self.budget()).map(|()| data));
                data.map_err(|failure| Failure { message: format!("`returns` failed: {}", failure.message), ..failure })
            }
            (End::Last(data) | End::Branch(data), _) => Ok(data),
        });
        match data {
            Ok(data) => Outcome::success(data),
            Err(failure) if failure.code == Code::InvalidOutput => Outcome::unusable(failure.with("writes", json!([]))),
            Err(failure) => Outcome::failed(failure.with("writes", json!([]))),
        }
    }

    fn steps<'b>(&'a self, steps: &'a [Step], names: &'b mut Names<'a>) -> BoxFuture<'b, Result<End, Failure>> {
        Box::pin(async move {
            let (last, stopped) = self.until_one_stops(steps, names).await;
            let Some((step, stop)) = stopped else { return Ok(End::Last(last)) };
            match stop {
                Stop::Failed { envelope, .. }
                    if !step.error_branch.is_empty() && !self.may_have_written(step, &envelope) =>
                {
                    names.push(("error", json!(envelope.error)));
                    names.extend(step.alias.as_deref().map(|alias| (alias, json!(envelope))));
                    let (End::Last(data) | End::Branch(data)) = self.steps(&step.error_branch, names).await?;
                    Ok(End::Branch(data))
                }
                stop => Err(failure(step, stop)),
            }
        })
    }

    /// The last step's data, and the first step in order that stopped. Every step before that one has then succeeded.
    async fn until_one_stops(&self, steps: &'a [Step], names: &mut Names<'a>) -> (Value, Option<(&'a Step, Stop)>) {
        let is_read: Vec<_> =
            steps.iter().map(|step| self.skill(step).is_some_and(|it| !it.is_possible_write())).collect();
        let (mut is_started, mut is_done) = (vec![false; steps.len()], vec![false; steps.len()]);
        let (mut running, mut last, mut stopped) = (FuturesUnordered::new(), Value::Null, None::<(usize, Stop)>);
        loop {
            for (position, step) in steps.iter().enumerate().take(stopped.as_ref().map_or(steps.len(), |it| it.0)) {
                let waits_for = |earlier: usize| {
                    let is_used = steps[earlier].alias.as_ref().is_some_and(|alias| step.reads(alias));
                    !is_done[earlier] && (is_used || !is_read[earlier] || !is_read[position])
                };
                if !is_started[position] && !(0..position).any(waits_for) {
                    is_started[position] = true;
                    let calls = self.calls(step, names).map_err(Stop::Broken);
                    running.push(async move { (position, async { self.step(step, calls?).await }.await) });
                }
            }
            match running.next().await {
                Some((position, Ok(envelope))) => {
                    is_done[position] = true;
                    names.extend(steps[position].alias.as_deref().map(|alias| (alias, json!(envelope))));
                    last = if position + 1 == steps.len() { envelope.data } else { last };
                }
                Some((position, Err(stop))) if stopped.as_ref().is_none_or(|(first, _)| position < *first) => {
                    stopped = Some((position, stop));
                }
                Some(_) => {}
                None => return (last, stopped.map(|(position, stop)| (&steps[position], stop))),
            }
        }
    }

    /// Every item's arguments are made first, so that a mistake in them stops the step before any item runs.
    fn calls(&self, step: &Step, names: &Names) -> Result<Calls, Failure> {
        let when = step.when.as_ref().map(|when| self.render(when, names)).transpose()?;
        if when.is_some_and(|value| !value.as_ref().is_some_and(is_true)) {
            return Ok(Calls::Skipped);
        }
        let (mut budget, until) = (self.budget(), self.deadline.min(Instant::now() + MAX_RENDERING));
        let scope = self.scope(&step.variables, names);
        let mut arguments = |item: Option<(usize, &Value)>| {
            let index = json!(item.map(|(index, _)| index));
            let inner = scope.with(item.into_iter().flat_map(|(_, item)| [("item", item), ("index", &index)]));
            let rendered = step.input.as_ref().map(|input| self.render_in(input, &inner)).transpose()?;
            let arguments = rendered.map_or_else(|| self.input_for(step), Option::unwrap_or_default);
            if item.is_some() && Instant::now() > until {
                return Err(
                    Failure::new(Code::Timeout, "Its templates take too long for so many items.").retryable(false)
                );
            }
            self.spend(&arguments, &mut budget).map(|()| arguments)
        };
        let Some(list) = &step.for_each else { return arguments(None).map(Calls::One) };
        let most = self.limits().for_each;
        match self.render(list, names)?.unwrap_or_default() {
            Value::Array(items) if items.len() > most => {
                let message = format!("`for_each` takes {most} items (`limits.for_each`), and got {}.", items.len());
                Err(Failure::new(Code::TooLarge, message + " Ask for fewer."))
            }
            Value::Array(items) => {
                // Other calls on this thread move elsewhere meanwhile.
                block_in_place(|| items.iter().enumerate().map(|item| arguments(Some(item))).collect::<Result<_, _>>())
                    .map(Calls::Each)
            }
            other => Err(mistake(&format!("`for_each` needs a list, and got {}", crate::json::type_name(&other)))),
        }
    }

    /// The arguments of a step with no `input_template`: those of the pipeline's that its skill declares.
    fn input_for(&self, step: &Step) -> Value {
        let input = &self.admitted.arguments;
        self.skill(step).map_or_else(|| input.clone(), |skill| skill.parameters.select(input))
    }

    async fn step(&self, step: &Step, calls: Calls) -> Result<Envelope, Stop> {
        let whole = |data| Envelope::new(Ok(data), Meta { skill: Some(step.skill.clone()), ..Meta::default() });
        let items = match calls {
            Calls::Skipped => return Ok(whole(Value::Null)),
            Calls::One(arguments) => return self.call(step, arguments, None).await,
            Calls::Each(items) => items,
        };
        // No more than can run, or the last would time out in the queue.
        let reads = self.skill(step).filter(|skill| !skill.is_possible_write());
        let at_once = reads.map_or(1, |skill| self.path.room_for(skill).min(MAX_AT_ONCE));
        let (mut data, mut budget) = (vec![Value::Null; items.len()], self.budget());
        let (mut items, mut running, mut stops) = (items.into_iter().enumerate(), FuturesUnordered::new(), Vec::new());
        loop {
            while stops.is_empty()
                && running.len() < at_once
                && let Some((item, arguments)) = items.next()
            {
                running.push(async move { (item, self.call(step, arguments, Some(item)).await) });
            }
            let Some((item, answer)) = running.next().await else { break };
            match answer.and_then(|it| self.spend(&it.data, &mut budget).map(|()| it.data).map_err(Stop::Broken)) {
                Ok(own) => data[item] = own,
                Err(stop) => stops.push((item, stop)),
            }
        }
        stops.into_iter().min_by_key(|(item, _)| *item).map_or(Ok(whole(data.into())), |(_, stop)| Err(stop))
    }

    async fn call(&self, step: &Step, arguments: Value, item: Option<usize>) -> Result<Envelope, Stop> {
        if self.deadline <= Instant::now() {
            return Err(Stop::Broken(Failure::new(Code::Timeout, "The pipeline's time ran out before it started.")));
        } else if !self.admitted.holding.may_start() {
            return Err(Stop::Broken(Failure::new(Code::StoreUnavailable, "The gateway lost its database.")));
        }
        let place = item.map_or_else(|| step.number.clone(), |item| format!("{}[{item}]", step.number));
        let sensitive_results = &self.admitted.skill.links.sensitive_results;
        let sensitive_result =
            step.alias.as_ref().and_then(|alias| sensitive_results.get(alias)).cloned().unwrap_or_default();
        let for_this_call = |passage: Passage| if item.is_some() { passage.for_one_item() } else { passage };
        let sensitive_result = sensitive_result.into_iter().map(for_this_call).collect();
        let call =
            Call { reason: Some(format!("step {place}")), sensitive_result, ..Call::new(&step.skill, arguments) };
        match self.path.child((self.invocation, self.admitted), call, Some(place), self.deadline).await {
            envelope if envelope.success => Ok(envelope),
            envelope => Err(Stop::Failed { envelope: Box::new(envelope), item }),
        }
    }

    fn render(&self, tree: &Tree, names: &Names) -> Result<Option<Value>, Failure> {
        self.render_in(tree, &self.scope(&tree.variables(), names))
    }

    /// Only what these paths start at, since the engine gets a copy.
    fn scope<'b>(&'b self, paths: &BTreeSet<String>, names: &'b Names) -> Scope<'b> {
        let used: BTreeSet<_> = paths.iter().filter_map(|path| path.split('.').next()).collect();
        let input = INPUT.map(|name| (name, &self.admitted.arguments));
        // The latest stays, since an error branch inside another has an `error` of its own.
        let roots = input.into_iter().chain(names.iter().map(|(name, value)| (*name, value)));
        Scope::new(roots.filter(|(name, _)| used.contains(name)).collect::<BTreeMap<_, _>>(), self.limits())
    }

    /// A declared argument that was not given leaves its field out.
    fn render_in(&self, tree: &Tree, scope: &Scope) -> Result<Option<Value>, Failure> {
        let parameters = &self.admitted.skill.parameters;
        let is_optional = |path: &str| match Pipeline::parameter(path) {
            Some(name) if self.admitted.arguments.get(name).is_none() => parameters.declares(name),
            Some(_) => parameters.declares_below(path.split('.').skip(1)),
            None => false,
        };
        tree.render(scope, &is_optional).map_err(|error| match error {
            template::Error::TooLarge => Failure::new(Code::TooLarge, format!("In a template, {error}. Ask for less.")),
            error => mistake(&error.to_string()),
        })
    }

    /// An error branch would then make up for something that has happened, or is happening.
    fn may_have_written(&self, step: &Step, answer: &Envelope) -> bool {
        let is_write = self.skill(step).is_some_and(|skill| skill.is_possible_write());
        answer.error.as_ref().is_some_and(|failure| match failure.code {
            Code::InProgress | Code::IdempotencyKeyReused | Code::RepeatedCall | Code::InvalidOutput => is_write,
            _ => failure.may_have_run(),
        })
    }

    fn budget(&self) -> usize {
        self.limits().result.as_u64() as usize
    }

    fn spend(&self, value: &Value, budget: &mut usize) -> Result<(), Failure> {
        let too_large = || {
            let most = self.limits().result;
            Failure::new(Code::TooLarge, format!("Its data is larger than {most} (`limits.result`). Ask for less."))
        };
        *budget -= result::chars_within(value, *budget).ok_or_else(too_large)?;
        Ok(())
    }

    fn skill<'b>(&'b self, step: &'b Step) -> Option<&'b Arc<Skill>> {
        self.path.look_up(&self.invocation.catalog, &step.skill, &mut Vec::new()).skill
    }

    fn limits(&self) -> &Limits {
        &self.path.parts.config.limits
    }
}

fn is_true(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(truth) => *truth,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
    }
}

fn mistake(problem: &str) -> Failure {
    Failure::new(
        Code::SkillError,
        format!("{problem}. If the arguments are right, the pipeline's author must fix this."),
    )
}

/// The pipeline's failure. It keeps the step's code where that means the same for the whole.
fn failure(step: &Step, stop: Stop) -> Failure {
    let (cause, invocation_id, item) = match stop {
        Stop::Broken(cause) => (cause, None, None),
        Stop::Failed { envelope, item } => (envelope.error.expect("it failed"), envelope.meta.invocation_id, item),
    };
    let of_item = item.map(|item| format!(" at item {item}")).unwrap_or_default();
    let message = format!("Step {} (`{}`) failed{of_item}: {}", step.number, step.skill, cause.message);
    let code = match cause.code {
        Code::UnknownSkill
        | Code::NotFound
        | Code::IdempotencyKeyReused
        | Code::RepeatedCall
        | Code::InvalidRequest => Code::SkillError,
        code => code,
    };
    let step = json!({
        "number": step.number, "skill": step.skill, "alias": step.alias, "item": item,
        "invocation_id": invocation_id, "code": cause.code,
    });
    Failure { code, message, ..cause }.with("step", step)
}
