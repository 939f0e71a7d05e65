//! Runs a pipeline's steps as child calls.
//!
//! A read starts as soon as the aliases that it uses are there. A possible write waits for every step before it, and
//! holds back those after it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use serde_json::json;
use tokio::time::Instant;

use crate::{
    config::{Config, Limits},
    effect::Effect,
    envelope::{Code, Envelope, Failure, Meta},
    executor::{Attempt, ChildCall, Executor, Host, Outcome, StepOptions},
    file_info::{FileInfo, MAX_FILES_PER_CALL},
    json::{JsonKind, JsonText},
    memory::Reservation,
    result,
    skill::{INPUT, Pipeline, SensitivePath, Skill, Step},
    task::{LARGE_WORK_BYTES, compute},
    template::{self, JsonTemplate, TemplateScope},
    text::MASK,
};

/// The most items of one `for_each` that run at once, whatever their skill allows.
const MAX_ITEMS_AT_ONCE: usize = 128;
/// The time limit for rendering the arguments of all the items of one `for_each`.
const MAX_RENDERING: Duration = Duration::from_secs(5);

/// The values that templates can name beside the input: the envelope of each step with an alias, `error` and
/// `context`.
type Variables<'a> = Vec<(&'a str, JsonText)>;

pub struct Pipelines {
    pub config: Arc<Config>,
}

impl Executor for Pipelines {
    fn run<'a>(&'a self, skill: &'a Arc<Skill>, attempt: Attempt<'a>) -> BoxFuture<'a, Outcome> {
        let pipeline = skill.pipeline().expect("only pipelines get this executor");
        let Attempt { arguments, host, context, .. } = attempt;
        let variables = Variables::from_iter(pipeline.reads_context.then(|| ("context", context.who_is_asking())));
        let run = PipelineRun { skill, arguments, host, limits: &self.config.limits, held: Mutex::default() };
        Box::pin(async move { run.run(pipeline, variables).await })
    }
}

struct PipelineRun<'a> {
    skill: &'a Skill,
    arguments: &'a JsonText,
    host: &'a dyn Host,
    limits: &'a Limits,
    /// What is held for the variables and the final data.
    held: Mutex<Reservation>,
}

/// The calls that a step makes, by their arguments.
enum StepCalls {
    /// The step's `when` is false.
    Skipped,
    One(JsonText),
    Each(Vec<JsonText>),
}

impl StepCalls {
    fn size(&self) -> usize {
        match self {
            Self::Skipped => 0,
            Self::One(arguments) => arguments.size(),
            Self::Each(items) => items.iter().map(JsonText::size).sum(),
        }
    }
}

enum StepError {
    /// The step's skill failed, which an error branch can make up for.
    Failed { envelope: Box<Envelope>, item: Option<usize> },
    /// The pipeline itself cannot go on, as after a mistake in a template. No error branch runs.
    Fatal(Failure),
}

/// What is kept of a step that has succeeded.
struct StepResult {
    /// Its envelope, if it has an alias.
    variable: Option<JsonText>,
    /// Its data and its files, if it is the last step.
    output: Option<StepOutput>,
}

#[derive(Default)]
struct StepOutput {
    data: JsonText,
    files: Vec<FileInfo>,
}

/// The data that a list of steps ends with.
enum FinalData {
    OfLastStep(StepOutput),
    /// An error branch ran. Its data is the pipeline's, and `returns` does not apply.
    OfErrorBranch(StepOutput),
}

impl<'a> PipelineRun<'a> {
    async fn run(&'a self, pipeline: &'a Pipeline, mut variables: Variables<'a>) -> Outcome {
        let data = match (self.run_steps(&pipeline.steps, &mut variables).await, &pipeline.returns) {
            (Ok(FinalData::OfLastStep(_)), Some(returns)) => self
                .render_returns(returns, &variables)
                .await
                .map(|data| StepOutput { data, files: Vec::new() })
                .map_err(|failure| Failure { message: format!("`returns` failed: {}", failure.message), ..failure }),
            (Ok(FinalData::OfLastStep(data) | FinalData::OfErrorBranch(data)), _) => Ok(data),
            (Err(failure), _) => Err(failure),
        };
        let held = std::mem::take(&mut *self.held.lock().unwrap());
        let succeeded = |StepOutput { data, files }| Outcome { files, ..Outcome::success(data) };
        data.map_or_else(failed_outcome, succeeded).with_memory(held)
    }

    async fn render_returns(&self, returns: &JsonTemplate, variables: &Variables<'_>) -> Result<JsonText, Failure> {
        let render = || {
            let data = self.render(returns, variables)?.unwrap_or_default();
            self.charge_size(&data, &mut self.size_budget()).map(|()| (data.size(), data))
        };
        let (data, memory) = self.with_room_to_render(self.bytes_read(&returns.variables(), variables), render).await?;
        self.held.lock().unwrap().absorb(memory);
        Ok(data)
    }

    /// Runs templates that read variables of this size. `render` also gives the size of what they made, which is then
    /// held.
    async fn with_room_to_render<T>(
        &self,
        variable_bytes: usize,
        render: impl Fn() -> Result<(usize, T), Failure>,
    ) -> Result<(T, Reservation), Failure> {
        let (memory, mut held) = (self.host.memory(), None);
        loop {
            let room = memory.reserve(template::working_bytes(variable_bytes)).await?;
            let (bytes, rendered) = compute(template::work_for(variable_bytes), &render).await?;
            if let Some(held) = held.or_else(|| memory.try_hold(bytes)) {
                return Ok((rendered, held));
            }
            // It waits with nothing in hand, so that the calls that have the memory can finish, and then renders again.
            drop((rendered, room));
            held = Some(memory.hold(bytes).await?);
        }
    }

    fn run_steps<'b>(
        &'a self,
        steps: &'a [Step],
        variables: &'b mut Variables<'a>,
    ) -> BoxFuture<'b, Result<FinalData, Failure>> {
        Box::pin(async move {
            let (last, first_error) = self.run_until_error(steps, variables).await;
            let Some((step, error)) = first_error else { return Ok(FinalData::OfLastStep(last)) };
            match error {
                StepError::Failed { envelope, .. }
                    if !step.error_branch.is_empty() && !self.may_have_written(step, &envelope) =>
                {
                    variables.push(("error", JsonText::of(&envelope.error)));
                    variables.extend(step.alias.as_deref().map(|alias| (alias, JsonText::of(&envelope))));
                    let (FinalData::OfLastStep(data) | FinalData::OfErrorBranch(data)) =
                        self.run_steps(&step.error_branch, variables).await?;
                    Ok(FinalData::OfErrorBranch(data))
                }
                error => Err(pipeline_failure(step, error)),
            }
        })
    }

    /// Returns the last step's data, and the first step in order that failed. Every step before that one has succeeded.
    async fn run_until_error(
        &self,
        steps: &'a [Step],
        variables: &mut Variables<'a>,
    ) -> (StepOutput, Option<(&'a Step, StepError)>) {
        let is_read: Vec<_> = steps
            .iter()
            .map(|step| self.host.find_skill(&step.skill).is_some_and(|it| !it.is_possible_write()))
            .collect();
        let (mut is_started, mut is_done) = (vec![false; steps.len()], vec![false; steps.len()]);
        let (mut running, mut last, mut first_error) =
            (FuturesUnordered::new(), StepOutput::default(), None::<(usize, StepError)>);
        loop {
            for (position, step) in steps.iter().enumerate().take(first_error.as_ref().map_or(steps.len(), |it| it.0)) {
                let waits_for = |earlier: usize| {
                    let is_used = steps[earlier].alias.as_ref().is_some_and(|alias| step.reads(alias));
                    !is_done[earlier] && (is_used || !is_read[earlier] || !is_read[position])
                };
                if !is_started[position] && !(0..position).any(waits_for) {
                    is_started[position] = true;
                    let (variables, is_last) = (variables.clone(), position + 1 == steps.len());
                    running.push(async move { (position, self.run_and_keep(step, variables, is_last).await) });
                }
            }
            match running.next().await {
                Some((position, Ok(StepResult { variable, output }))) => {
                    is_done[position] = true;
                    variables.extend(steps[position].alias.as_deref().zip(variable));
                    last = output.unwrap_or(last);
                }
                Some((position, Err(error))) if first_error.as_ref().is_none_or(|(first, _)| position < *first) => {
                    first_error = Some((position, error));
                }
                Some(_) => {}
                None => return (last, first_error.map(|(position, error)| (&steps[position], error))),
            }
        }
    }

    async fn run_and_keep(
        &self,
        step: &Step,
        variables: Variables<'_>,
        is_last: bool,
    ) -> Result<StepResult, StepError> {
        let templates = [&step.when, &step.for_each].into_iter().flatten();
        let paths = templates.flat_map(JsonTemplate::variables).chain(step.variables.iter().cloned()).collect();
        let read_bytes = self.bytes_read(&paths, &variables) + step.input.as_ref().map_or(self.arguments.size(), |_| 0);
        // Even a short list can give many items, each with templates of its own.
        let read_bytes = if step.for_each.is_some() { read_bytes.max(LARGE_WORK_BYTES) } else { read_bytes };
        let render = || self.render_calls(step, &variables).map(|calls| (calls.size(), calls));
        let (calls, arguments_memory) = self.with_room_to_render(read_bytes, render).await.map_err(StepError::Fatal)?;
        let envelope = self.run_step(step, calls).await?;
        drop(arguments_memory);
        let bytes = envelope.size() * (usize::from(step.alias.is_some()) + usize::from(is_last));
        // The result is held until the pipeline ends, since later steps may take long.
        let mut envelope = self.host.hold(envelope, bytes).await.map_err(StepError::Fatal)?;
        self.held.lock().unwrap().absorb(std::mem::take(&mut envelope.memory));
        let variable = compute(envelope.size(), || step.alias.as_ref().map(|_| JsonText::of(&envelope))).await;
        Ok(StepResult {
            variable,
            output: is_last.then_some(StepOutput { data: envelope.data, files: envelope.files }),
        })
    }

    /// Every item's arguments are made first, so that a mistake in them stops the step before any item runs.
    fn render_calls(&self, step: &Step, variables: &Variables) -> Result<StepCalls, Failure> {
        self.check_decides_by_real_values(step, variables)?;
        let when = step.when.as_ref().map(|when| self.render(when, variables)).transpose()?;
        if when.is_some_and(|value| !value.as_ref().is_some_and(is_truthy)) {
            return Ok(StepCalls::Skipped);
        }
        let (mut budget, until) = (self.size_budget(), self.host.deadline().min(Instant::now() + MAX_RENDERING));
        let scope = self.scope(&step.variables, variables);
        let mut arguments = |item: Option<(usize, JsonText)>| {
            let is_item = item.is_some();
            let inner = scope
                .with(item.into_iter().flat_map(|(index, item)| [("item", item), ("index", JsonText::of(&index))]));
            let rendered = step.input.as_ref().map(|input| self.render_in(input, &inner)).transpose()?;
            let arguments = rendered.map_or_else(|| self.input_for(step), Option::unwrap_or_default);
            if is_item && Instant::now() > until {
                return Err(
                    Failure::new(Code::Timeout, "Its templates take too long for so many items.").retryable(false)
                );
            }
            self.charge_size(&arguments, &mut budget).map(|()| arguments)
        };
        let Some(list) = &step.for_each else { return arguments(None).map(StepCalls::One) };
        let most = self.limits.for_each;
        let list = self.render(list, variables)?.unwrap_or_default();
        let (items, count) = (list.view().items(), list.view().items().count());
        if list.view().kind() != JsonKind::Array {
            return Err(author_error(&format!("`for_each` needs a list, and got {}", list.view().type_name())));
        } else if count > most {
            let message = format!("`for_each` takes {most} items (`limits.for_each`), and got {count}. Ask for fewer.");
            return Err(Failure::new(Code::TooLarge, message));
        }
        let each = items.enumerate().map(|(index, item)| arguments(Some((index, list.slice(item)))));
        each.collect::<Result<_, _>>().map(StepCalls::Each)
    }

    /// A step that was replayed has `***` where its record is masked. Whether a later step runs must not depend on that.
    fn check_decides_by_real_values(&self, step: &Step, variables: &Variables) -> Result<(), Failure> {
        let paths = [&step.when, &step.for_each].into_iter().flatten().flat_map(JsonTemplate::variables).collect();
        let scope = self.scope(&paths, variables);
        let is_replayed =
            |alias: &str| scope.get(&format!("{alias}.meta.replayed")).is_some_and(|it| it.json() == "true");
        let is_masked = |path: &&String| {
            path.split('.').next().is_some_and(is_replayed)
                && scope.get(path).is_some_and(|it| it.json().contains(MASK))
        };
        paths.iter().find(is_masked).map_or(Ok(()), |path| {
            let message = format!("It depends on `{path}`, which was replayed with `{MASK}` in place of a value.");
            Err(Failure::new(Code::SkillError, message))
        })
    }

    /// The arguments of a step with no `input_template`: those of the pipeline's that its skill declares.
    fn input_for(&self, step: &Step) -> JsonText {
        let input = self.arguments;
        self.host.find_skill(&step.skill).map_or_else(|| input.clone(), |skill| skill.parameters.select(input.view()))
    }

    async fn run_step(&self, step: &Step, calls: StepCalls) -> Result<Envelope, StepError> {
        let whole = |data| Envelope::new(Ok(data), Meta { skill: Some(step.skill.clone()), ..Meta::default() });
        let items = match calls {
            StepCalls::Skipped => return Ok(whole(JsonText::NULL)),
            StepCalls::One(arguments) => return self.call_skill(step, arguments, None).await,
            StepCalls::Each(items) => items,
        };
        // No more items start than can run, because the others would time out in the queue.
        let reads = self.host.find_skill(&step.skill).filter(|skill| !skill.is_possible_write());
        let at_once = reads.map_or(1, |skill| self.host.concurrency_of(&skill).min(MAX_ITEMS_AT_ONCE));
        let (mut data, mut budget) = (vec![JsonText::NULL; items.len()], self.size_budget());
        let (mut items, mut running, mut errors) = (items.into_iter().enumerate(), FuturesUnordered::new(), Vec::new());
        let (mut held, mut files) = (Reservation::default(), Vec::new());
        loop {
            while errors.is_empty()
                && running.len() < at_once
                && let Some((item, arguments)) = items.next()
            {
                running.push(async move { (item, self.call_for_item(step, arguments, item).await) });
            }
            let Some((item, answer)) = running.next().await else { break };
            match answer.and_then(|it| self.charge_size(&it.data, &mut budget).map(|()| it).map_err(StepError::Fatal)) {
                Ok(own) => {
                    data[item] = own.data;
                    let room = MAX_FILES_PER_CALL - files.len();
                    files.extend(own.files.into_iter().take(room).map(|file| (item, file)));
                    held.absorb(own.memory);
                }
                Err(error) => errors.push((item, error)),
            }
        }
        files.sort_by_key(|(item, _)| *item);
        let files = files.into_iter().map(|(_, file)| file).collect();
        match errors.into_iter().min_by_key(|(item, _)| *item) {
            Some((_, error)) => Err(error),
            None => Ok(Envelope { memory: held, files, ..whole(JsonText::array(data.iter().map(JsonText::view))) }),
        }
    }

    /// An item's result is held, because it waits for those of the other items.
    async fn call_for_item(&self, step: &Step, arguments: JsonText, item: usize) -> Result<Envelope, StepError> {
        let envelope = self.call_skill(step, arguments, Some(item)).await?;
        let bytes = envelope.data.size();
        self.host.hold(envelope, bytes).await.map_err(StepError::Fatal)
    }

    async fn call_skill(&self, step: &Step, arguments: JsonText, item: Option<usize>) -> Result<Envelope, StepError> {
        if self.host.deadline() <= Instant::now() {
            return Err(StepError::Fatal(Failure::new(
                Code::Timeout,
                "The pipeline's time ran out before it started.",
            )));
        } else if !self.host.may_start() {
            return Err(StepError::Fatal(Failure::new(Code::StoreUnavailable, "The gateway lost its database.")));
        }
        let position = item.map_or_else(|| step.number.clone(), |item| format!("{}[{item}]", step.number));
        let sensitive_results = &self.skill.links.sensitive_results;
        let sensitive_result =
            step.alias.as_ref().and_then(|alias| sensitive_results.get(alias)).cloned().unwrap_or_default();
        let for_this_call = |path: SensitivePath| if item.is_some() { path.for_one_item() } else { path };
        let sensitive_result = sensitive_result.into_iter().map(for_this_call).collect();
        let options = StepOptions { position, sensitive_result };
        match self
            .host
            .call(ChildCall {
                skill: step.skill.clone(),
                arguments,
                memory: Reservation::default(),
                step: Some(options),
            })
            .await
        {
            envelope if envelope.success => Ok(envelope),
            envelope => {
                // A failure is kept while an error branch runs, and must not keep that branch's results waiting.
                let memory = self.host.memory().charge(envelope.size());
                Err(StepError::Failed { envelope: Box::new(Envelope { memory, ..envelope }), item })
            }
        }
    }

    fn render(&self, tree: &JsonTemplate, variables: &Variables) -> Result<Option<JsonText>, Failure> {
        self.render_in(tree, &self.scope(&tree.variables(), variables))
    }

    /// The variables that these paths start at.
    fn roots<'b>(&self, paths: &BTreeSet<String>, variables: &Variables<'b>) -> BTreeMap<&'b str, JsonText> {
        let used: BTreeSet<_> = paths.iter().filter_map(|path| path.split('.').next()).collect();
        let input = INPUT.map(|name| (name, self.arguments.clone()));
        // Of two variables with one name the later counts, since an error branch inside another has an `error` of its
        // own.
        input.into_iter().chain(variables.iter().cloned()).filter(|(name, _)| used.contains(name)).collect()
    }

    fn bytes_read(&self, paths: &BTreeSet<String>, variables: &Variables) -> usize {
        self.roots(paths, variables).values().map(JsonText::size).sum()
    }

    fn scope<'b>(&self, paths: &BTreeSet<String>, variables: &Variables<'b>) -> TemplateScope<'b> {
        TemplateScope::new(self.roots(paths, variables), self.limits)
    }

    /// A field whose template names a declared argument that was not given is left out.
    fn render_in(&self, tree: &JsonTemplate, scope: &TemplateScope) -> Result<Option<JsonText>, Failure> {
        let parameters = &self.skill.parameters;
        let is_optional = |path: &str| match Pipeline::parameter(path) {
            Some(name) if self.arguments.view().get(name).is_none() => parameters.declares(name),
            Some(_) => parameters.declares_path(path.split('.').skip(1)),
            None => false,
        };
        tree.render(scope, &is_optional).map_err(|error| match error {
            template::Error::TooLarge | template::Error::TooMuchWork => {
                Failure::new(Code::TooLarge, format!("In a template, {error}. Ask for less."))
            }
            error => author_error(&error.to_string()),
        })
    }

    /// Whether a failed step's write has happened or may yet happen. An error branch must not make up for such a step.
    fn may_have_written(&self, step: &Step, answer: &Envelope) -> bool {
        let is_write = self.host.find_skill(&step.skill).is_some_and(|skill| skill.is_possible_write());
        answer.error.as_ref().is_some_and(|failure| match failure.code {
            Code::InProgress | Code::IdempotencyKeyReused | Code::RepeatedCall | Code::InvalidOutput => is_write,
            _ => failure.is_in_doubt,
        })
    }

    fn size_budget(&self) -> usize {
        self.limits.result.as_u64() as usize
    }

    /// Takes a value's size in characters from the budget, and fails if it does not fit.
    fn charge_size(&self, value: &JsonText, budget: &mut usize) -> Result<(), Failure> {
        let too_large = || {
            let most = self.limits.result;
            Failure::new(Code::TooLarge, format!("Its data is larger than {most} (`limits.result`). Ask for less."))
        };
        *budget -= result::chars_within(value.view(), *budget).ok_or_else(too_large)?;
        Ok(())
    }
}

fn is_truthy(value: &JsonText) -> bool {
    let is_zero = value.view().as_number().is_some_and(|digits| digits.parse() == Ok(0.0));
    !is_zero && !matches!(value.json(), "null" | "false" | r#""""# | "[]" | "{}")
}

fn author_error(problem: &str) -> Failure {
    Failure::new(
        Code::SkillError,
        format!("{problem}. If the arguments are right, the pipeline's author must fix this."),
    )
}

/// The pipeline has the effect of the step that it failed at. `Parent::end` adds that of the writes before it, and
/// fills in `writes`.
fn failed_outcome(failure: Failure) -> Outcome {
    let effect = match failure.code {
        _ if failure.is_in_doubt => Effect::Unknown,
        Code::InvalidOutput => Effect::TookEffect,
        _ => Effect::NoEffect,
    };
    Outcome::new(Err(failure.with("writes", json!([]))), effect)
}

/// The pipeline's failure. It keeps the step's code where that means the same for the whole.
fn pipeline_failure(step: &Step, error: StepError) -> Failure {
    let (cause, invocation_id, item) = match error {
        StepError::Fatal(cause) => (cause, None, None),
        StepError::Failed { envelope, item } => (envelope.error.expect("it failed"), envelope.meta.invocation_id, item),
    };
    let of_item = item.map(|item| format!(" at item {item}")).unwrap_or_default();
    let message = format!("Step {} (`{}`) failed{of_item}: {}", step.number, step.skill, cause.message);
    let code = match cause.code {
        // A missing credential is for the pipeline's caller to send.
        Code::InvalidRequest if cause.details.contains_key("header") => Code::InvalidRequest,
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
