//! Asks models for a running call, within its time and its budgets, and puts their tokens in its record.

use std::time::Duration;

use futures_util::future::OptionFuture;
use tokio::time::{Instant, timeout_at};

use super::{ExecuteStage, running::Running};
use crate::{
    call::token_budgets::TokenBudgets,
    envelope::{Code, Failure},
    executor::{CompletionRequest, Outcome},
    json::JsonText,
    memory::Memory,
    model::{ConfiguredModel, ModelCompletion},
    usage::Usage,
};

/// A prompt is held as a message, in the request's tree, and as the request's bytes.
const PROMPT_COPIES: usize = 3;
/// A completion for code ends this long before the code's own time does. So the code gets an error that it can handle,
/// and its worker is not killed.
const TIME_TO_HANDLE_TIMEOUT: Duration = Duration::from_millis(250);

pub struct CallCompletions<'a> {
    pub stage: &'a ExecuteStage,
    pub running: &'a Running<'a>,
}

impl CallCompletions<'_> {
    /// `deadline` is the end of the attempt's time.
    pub async fn complete(&self, mut request: CompletionRequest, memory: &Memory, deadline: Instant) -> Outcome {
        let Running { invocation, call, meter, .. } = self.running;
        let max_completions = self.stage.config.limits.completions;
        if meter.count_completion() > max_completions {
            let message = format!("One call may make {max_completions} completions (`limits.completions`).");
            return Outcome::not_started(Failure::new(Code::TooLarge, message).with("reason", "too_many_completions"));
        }
        let project = &invocation.origin.caller.project;
        let model = match invocation.settings().models.choose(request.model.as_deref(), &call.owner, project) {
            Ok(model) => model,
            Err(failure) => return Outcome::not_started(failure),
        };
        if let Err(refusal) = memory.hold_instead(&mut request.memory, PROMPT_COPIES * request.prompt.len()).await {
            return Outcome::not_started(refusal.into());
        }
        let (deadline, mut is_asked) = (self.leave_time_for_code(deadline), false);
        let result = timeout_at(deadline, self.ask_in_turn(model, request, &mut is_asked)).await;
        let result = result.unwrap_or_else(|_| match is_asked {
            true => Err(model.timed_out(self.has_models_timeout())),
            false => Err(model.busy()),
        });
        match result {
            Ok(answer) => {
                let memory = memory.charge(answer.size());
                Outcome::success(answer).with_memory(memory)
            }
            Err(failure) if !is_asked => Outcome::not_started(failure),
            Err(failure) if failure.code == Code::Timeout => Outcome::unknown(failure),
            Err(failure) => Outcome::failed(failure),
        }
    }

    /// Waits for the budgets and for a place at the model, and sets `is_asked` once it has both.
    async fn ask_in_turn(
        &self,
        model: &ConfiguredModel,
        CompletionRequest { prompt, data_tag, schema, memory: _held, .. }: CompletionRequest,
        is_asked: &mut bool,
    ) -> Result<JsonText, Failure> {
        let (Running { invocation, call, meter, .. }, store) = (self.running, &self.stage.store);
        let mut completion =
            ModelCompletion::new(model, prompt, data_tag, schema.as_deref(), self.stage.config.limits.nesting)?;
        let budgets = TokenBudgets::of(invocation, &call.owner);
        let _admitted = OptionFuture::from(budgets.as_ref().map(|it| meter.admit(it, store))).await.transpose()?;
        let _place = model.places.acquire().await;
        // This comes after the waits, in which other completions may have spent the rest.
        if let Some(budgets) = &budgets {
            meter.charge(&invocation.id, budgets, store).await?;
            budgets.require_any_left(store).await?;
        }
        *is_asked = true;
        invocation.parent().inspect(|parent| parent.note_spent_tokens());
        let until = Instant::now() + model.settings.timeout;
        let answer = loop {
            let request = meter.begin(&model.settings.name, completion.estimate(0));
            let Ok(exchanged) = timeout_at(until, completion.ask()).await else { break Err(model.timed_out(true)) };
            request.end(exchanged.count);
            if let Some(answer) = exchanged.answer {
                break answer;
            }
        };
        if let Some(budgets) = &budgets {
            // The answer is paid for, so it is not withheld. The next completion and the call's end charge it again.
            _ = meter.charge(&invocation.id, budgets, store).await;
        }
        answer
    }

    /// Whether the call's time limit is its model's, as for a prompt skill that states none.
    fn has_models_timeout(&self) -> bool {
        self.running.call.skill.prompt().is_some() && self.running.call.skill.timeout.is_none()
    }

    /// A read that its caller's deadline ends needs no time, and must be seen to have run into that deadline.
    fn leave_time_for_code(&self, deadline: Instant) -> Instant {
        let Running { invocation, call, .. } = self.running;
        let is_callers = !call.skill.is_possible_write() && invocation.deadline.is_some_and(|own| own <= deadline);
        if is_callers || call.skill.prompt().is_some() {
            return deadline;
        }
        deadline - TIME_TO_HANDLE_TIMEOUT.min(deadline.saturating_duration_since(Instant::now()) / 2)
    }

    /// Charges what is left to charge, and counts the tokens in the metrics. Call it once, when the call has ended.
    pub async fn settle(&self) -> Usage {
        let (Running { invocation, call, meter, .. }, ExecuteStage { store, telemetry, abort, .. }) =
            (self.running, self.stage);
        let mut usage = Usage::default();
        let budgets = TokenBudgets::of(invocation, &call.owner);
        for (model, count) in meter.counts() {
            usage.add(&model, count);
            telemetry.metrics.count_tokens(&call.owner, model, count);
            let charges = budgets.iter().flat_map(|budgets| budgets.charges(count.tokens()));
            usage.budgets.extend(charges.map(|spend| spend.account.budget));
        }
        if let Some(budgets) = &budgets {
            meter.settle(&invocation.id, budgets, store, abort).await;
        }
        usage.budgets.sort();
        usage.budgets.dedup();
        usage
    }
}
