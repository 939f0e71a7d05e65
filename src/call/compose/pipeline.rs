//! Runs a pipeline's steps as child calls.
//!
//! A read starts as soon as the aliases that it uses are there. A possible write waits for every step before it, and
//! holds back those after it.

use std::sync::{Arc, Mutex};

use futures_util::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use serde_json::json;
use tokio::time::Instant;

use super::pipeline_templates::{PipelineTemplates, StepCalls, Variables};
use crate::{
    config::Config,
    effect::Effect,
    envelope::{Code, Envelope, Failure, Meta},
    executor::{Attempt, ChildCall, Executor, Host, Outcome, StepOptions},
    file_info::{FileInfo, MAX_FILES_PER_CALL},
    json::JsonText,
    memory::Reservation,
    skill::{Pipeline, SensitivePath, Skill, Step},
    task::compute,
    template::JsonTemplate,
};

/// The most items of one `for_each` that run at once, whatever their skill allows.
const MAX_ITEMS_AT_ONCE: usize = 128;

pub struct Pipelines {
    pub config: Arc<Config>,
}

impl Executor for Pipelines {
    fn run<'a>(&'a self, skill: &'a Arc<Skill>, attempt: Attempt<'a>) -> BoxFuture<'a, Outcome> {
        let pipeline = skill.pipeline().expect("only pipelines get this executor");
        let Attempt { arguments, host, context, .. } = attempt;
        let variables = Variables::from_iter(pipeline.reads_context.then(|| ("context", context.who_is_asking())));
        let templates = PipelineTemplates { skill, arguments, host, limits: &self.config.limits };
        let run = PipelineRun { skill, host, templates, held: Mutex::default() };
        Box::pin(async move { run.run(pipeline, variables).await })
    }
}

struct PipelineRun<'a> {
    skill: &'a Skill,
    host: &'a dyn Host,
    templates: PipelineTemplates<'a>,
    /// What is held for the variables and the final data.
    held: Mutex<Reservation>,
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
        let (data, memory) = self.templates.returned_data(returns, variables).await?;
        self.held.lock().unwrap().absorb(memory);
        Ok(data)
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
        let (calls, arguments_memory) = self.templates.calls_of(step, &variables).await.map_err(StepError::Fatal)?;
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
        let (mut data, mut budget) = (vec![JsonText::NULL; items.len()], self.templates.size_budget());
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
            let mut charge = |data: &JsonText| self.templates.charge_size(data, &mut budget).map_err(StepError::Fatal);
            match answer.and_then(|it| charge(&it.data).map(|()| it)) {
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

    /// Whether a failed step's write has happened or may yet happen. An error branch must not make up for such a step.
    fn may_have_written(&self, step: &Step, answer: &Envelope) -> bool {
        let is_write = self.host.find_skill(&step.skill).is_some_and(|skill| skill.is_possible_write());
        answer.error.as_ref().is_some_and(|failure| match failure.code {
            Code::InProgress | Code::IdempotencyKeyReused | Code::RepeatedCall | Code::InvalidOutput => is_write,
            _ => failure.is_in_doubt,
        })
    }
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
