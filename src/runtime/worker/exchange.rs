//! One call's time in a worker: sending it, serving its nested calls, and stopping it when its time is up.
//!
//! A worker that has only this call is killed to stop it. In a shared worker the call is cancelled, and the worker
//! takes no new calls until it says that the call has stopped. If it does not say so soon, it is *retired*: it finishes
//! its other calls and is then killed.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{
    sync::Mutex,
    task::JoinHandle,
    time::{sleep_until, timeout},
};

use super::{
    completions::{self, FailedCompletions},
    connection::{CallEvent, Ending},
    handle::{SentCall, Worker},
    pool::Permit,
    protocol::AskKind,
    requests,
};
use crate::{
    config::Limits,
    executor::{Attempt, Outcome, StillRunning},
    memory::Deadline,
    runtime::{files::InputCopies, output, process},
    skill::Skill,
};

/// How long a cancelled call may take to stop before its worker is retired.
const CANCEL_GRACE: Duration = Duration::from_millis(500);

/// Returns `None` if the worker died before it had read the call, which can then go to another.
pub async fn run(
    permit: Permit,
    skill: &Skill,
    attempt: &Attempt<'_>,
    copies: InputCopies,
    limits: &Limits,
) -> Option<Outcome> {
    let worker = permit.worker().clone();
    let mut exchange = Exchange { skill, unfinished: Some((worker.send(skill, attempt, copies), permit)), worker };
    let mut failed = FailedCompletions::of(skill);
    let Some((ending, logs)) = exchange.wait_for_end(attempt, &mut failed, limits).await else {
        return Some(Box::pin(exchange.time_out(attempt)).await);
    };
    let (_, permit) = exchange.take_unfinished();
    let (how_it_ended, was_alone) = match ending {
        Ending::Answered { kind, busy, json, memory } => {
            let too_large = || Some(Outcome::unusable(output::too_large(limits)));
            match json.map_or_else(too_large, |json| kind.outcome(&json, &failed, limits)) {
                Some(outcome) => {
                    permit.answered(busy);
                    return Some(outcome.with_logs(logs).with_memory(memory));
                }
                None => ("sent a report that cannot be read".into(), true),
            }
        }
        Ending::Stopped => ("stopped a call that was not cancelled".into(), true),
        Ending::Crashed { how, was_alone } => (how, was_alone),
        Ending::Undelivered => {
            permit.crashed(None);
            return None;
        }
    };
    permit.crashed(was_alone.then_some(attempt.arguments));
    Some(Outcome::unknown(process::crashed(&how_it_ended)).with_logs(logs))
}

/// A call that its worker may be running. Dropping this stops the call.
struct Exchange<'a> {
    skill: &'a Skill,
    worker: Arc<Worker>,
    unfinished: Option<(SentCall, Permit)>,
}

impl Exchange<'_> {
    fn take_unfinished(&mut self) -> (SentCall, Permit) {
        self.unfinished.take().expect("a call is finished only once")
    }

    fn call(&mut self) -> &mut SentCall {
        &mut self.unfinished.as_mut().expect("the call is not finished").0
    }

    /// Runs the call's nested calls and completions and stores its files, until it ends. Returns its ending and its logs, or `None`
    /// when its time is up or its caller has cancelled it.
    async fn wait_for_end(
        &mut self,
        attempt: &Attempt<'_>,
        failed: &mut FailedCompletions,
        limits: &Limits,
    ) -> Option<(Ending, String)> {
        let mut deadline = Deadline::after(attempt.timeout, attempt.host.memory());
        let mut time_is_up = std::pin::pin!(sleep_until(deadline.at));
        let mut cancelled = std::pin::pin!(attempt.host.watch_cancellation().cancelled());
        let turn_to_attach = Mutex::new(());
        // Most calls make no nested call, and are spared the allocation.
        let mut nested: Option<FuturesUnordered<_>> = None;
        loop {
            tokio::select! {
                biased;
                event = self.call().next_event() => match event {
                    CallEvent::Ended { ending, logs } => return Some((ending, logs)),
                    CallEvent::Asked { kind, number, json, memory } => {
                        let (json, host) = (json.as_deref(), attempt.host);
                        let envelope = match kind {
                            AskKind::NestedCall => {
                                requests::start_nested_call(json, memory, &self.call().copies, host, limits)
                            }
                            AskKind::Attach => {
                                requests::attach(json, self.worker.output_dir.clone(), &turn_to_attach, host)
                            }
                            AskKind::Complete => completions::start(json, memory, host, limits),
                        };
                        nested.get_or_insert_default().push(async move {
                            // The reply's line is one more copy.
                            let mut envelope = envelope.await;
                            let bytes = envelope.size();
                            attempt.host.memory().grow(&mut envelope.memory, bytes).await;
                            (kind, number, envelope)
                        });
                    }
                    CallEvent::Paused(pause) => {
                        deadline.put_off(pause);
                        time_is_up.as_mut().reset(deadline.at);
                    }
                    CallEvent::Cancelled { .. } => unreachable!("the call has not been cancelled"),
                },
                Some((kind, number, envelope)) = async { nested.as_mut()?.next().await } => {
                    if kind == AskKind::Complete {
                        failed.note(number, &envelope);
                    }
                    let id = self.call().id;
                    self.worker.reply(id, number, envelope);
                }
                () = &mut time_is_up => return None,
                () = &mut cancelled => return None,
            }
        }
    }

    async fn time_out(mut self, attempt: &Attempt<'_>) -> Outcome {
        if self.skill.calls_per_worker == 1 {
            self.worker.kill();
            let (_, logs) = self.call().ended().await;
            return Outcome::unknown(process::timed_out(attempt.timeout, "stopped")).with_logs(logs);
        }
        let id = self.call().id;
        self.worker.cancel(id);
        let outcome = Outcome::unknown(process::timed_out(attempt.timeout, "cancelled"));
        let logs = loop {
            match self.call().next_event().await {
                CallEvent::Cancelled { logs } => break logs,
                CallEvent::Asked { .. } | CallEvent::Paused(_) => {}
                // The call, or its worker, has ended by itself at the last moment.
                CallEvent::Ended { ending, logs } => {
                    let (_, permit) = self.take_unfinished();
                    if let Ending::Answered { busy, .. } = ending {
                        permit.answered(busy);
                    }
                    return outcome.with_logs(logs);
                }
            }
        };
        let stopping = self.wait_for_stop_in_background();
        let has_order = self.skill.concurrency.is_some() || !self.skill.ordered_by.is_empty();
        if self.skill.is_possible_write() || has_order {
            let write = self.skill.is_possible_write().then(|| self.worker.clone());
            attempt.host.keep_place_until(still_running(stopping, write));
        }
        outcome.with_logs(logs)
    }

    /// Keeps a cancelled call's place in its worker until it has stopped, or retires the worker. The task ends when the
    /// call's code has stopped, if only because the worker has been killed.
    fn wait_for_stop_in_background(&mut self) -> JoinHandle<()> {
        let (mut call, mut permit) = self.take_unfinished();
        let grace = if self.worker.can_cancel(self.skill) { CANCEL_GRACE } else { Duration::ZERO };
        permit.suspend_worker();
        tokio::spawn(async move {
            match timeout(grace, call.ended()).await {
                Ok((Ending::Stopped | Ending::Answered { .. }, _)) => permit.unused(),
                Ok((Ending::Crashed { .. } | Ending::Undelivered, _)) => {}
                Err(_) => {
                    drop(permit);
                    call.ended().await;
                }
            }
        })
    }
}

impl Drop for Exchange<'_> {
    /// A possible write is dropped only when its gateway stops or loses its lease. It must not run on then, even if
    /// that costs the worker's other calls.
    fn drop(&mut self) {
        let Some((call, _)) = &self.unfinished else { return };
        if self.skill.calls_per_worker == 1 || self.skill.is_possible_write() {
            self.worker.kill();
        } else {
            self.worker.cancel(call.id);
            self.wait_for_stop_in_background();
        }
    }
}

/// Completes with `stopping`. If it is dropped before that, the worker of a possible `write` is killed.
fn still_running(stopping: JoinHandle<()>, write: Option<Arc<Worker>>) -> StillRunning {
    struct KillOnDrop(Option<Arc<Worker>>);

    impl Drop for KillOnDrop {
        fn drop(&mut self) {
            self.0.iter().for_each(|worker| worker.kill());
        }
    }

    let mut guard = KillOnDrop(write);
    Box::pin(async move {
        if stopping.await.is_ok() {
            guard.0.take();
        }
        drop(guard);
    })
}
