//! Plays random events against the scheduler, and checks its invariants after each.
//!
//! The simulation itself fails if a process gets more calls than it has places, gets one while it is unfit or
//! suspended, goes to a call of another pool or is killed while in use, and if a queued call is dropped without a
//! reply.

use std::time::Duration;

use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
};

use super::simulation::{
    CallId, CallStatus, IDLE_TIMEOUT, ProcessStatus, QUEUE_TIMEOUT, QUICK, SLOW, Simulation, Target,
};
use crate::runtime::backoff::FORGET_AFTER;
use crate::{
    runtime::worker::pool::{
        process_pool::{Departure, MAX_EXCUSED_WAIT, ProcessKind},
        scheduler::pool_limit,
    },
    runtime::worker::usage::Fitness,
    testing::seeded,
};

/// An `Index` picks one of the targets, or one of the calls that the event can apply to.
#[derive(Debug, Clone)]
enum Event {
    Calls { target: Index, count: usize },
    CallAlone(Index),
    Cancel(Index),
    TimeOut(Index),
    Answer { call: Index, is_slow: bool },
    Leak { call: Index, safe_calls: usize, is_worn_out: bool },
    Crash(Index),
    Kill(Index),
    WorkerReady,
    WorkerFailed,
    BalanceAfter(Duration),
    RetireRevision(Index),
}

fn event() -> impl Strategy<Value = Event> {
    let short = select(vec![0, 1, 5, 30, 120]).prop_map(Duration::from_millis);
    let long = select(vec![Duration::from_secs(2), QUEUE_TIMEOUT, IDLE_TIMEOUT]);
    prop_oneof![
        8 => (any::<Index>(), 1..5_usize).prop_map(|(target, count)| Event::Calls { target, count }),
        1 => any::<Index>().prop_map(Event::CallAlone),
        1 => any::<Index>().prop_map(Event::Cancel),
        2 => any::<Index>().prop_map(Event::TimeOut),
        8 => any::<(Index, bool)>().prop_map(|(call, is_slow)| Event::Answer { call, is_slow }),
        2 => (any::<(Index, bool)>(), 0..4_usize)
            .prop_map(|((call, is_worn_out), safe_calls)| Event::Leak { call, safe_calls, is_worn_out }),
        2 => any::<Index>().prop_map(Event::Crash),
        1 => any::<Index>().prop_map(Event::Kill),
        8 => Just(Event::WorkerReady),
        1 => Just(Event::WorkerFailed),
        8 => short.prop_map(Event::BalanceAfter),
        1 => long.prop_map(Event::BalanceAfter),
        1 => any::<Index>().prop_map(Event::RetireRevision),
    ]
}

fn targets() -> Vec<Target> {
    let (plain, serial) = (Target::worker("plain"), Target::worker("serial").with_concurrency(1));
    let wide = Target::worker("wide").with_concurrency(5);
    vec![
        plain.in_project("other"),
        plain.nested(),
        plain,
        serial.in_project("other"),
        serial,
        wide,
        Target::worker("shared").with_calls_per_worker(3),
        Target::worker("shared and limited").with_calls_per_worker(4).with_concurrency(6),
        Target::command("command"),
    ]
}

fn apply(sim: &mut Simulation, targets: &[Target], event: Event) {
    let pick = |index: Index, calls: Vec<CallId>| (!calls.is_empty()).then(|| *index.get(&calls)).into_iter();
    match event {
        Event::Calls { target, count } => _ = sim.calls(target.get(targets), count),
        Event::CallAlone(target) => _ = sim.call_alone(target.get(targets)),
        Event::TimeOut(call) => pick(call, sim.running_calls()).for_each(|call| sim.time_out(call)),
        Event::Cancel(call) => pick(call, sim.queued_calls()).for_each(|call| sim.cancel(call)),
        Event::Answer { call, is_slow } => {
            pick(call, sim.running_calls()).for_each(|call| sim.finish(call, if is_slow { SLOW } else { QUICK }));
        }
        Event::Leak { call, safe_calls, is_worn_out } => {
            let fitness = Fitness {
                is_worn_out,
                safe_calls,
                safe_calls_at_worst: safe_calls,
                safe_calls_when_new: Some(safe_calls),
            };
            pick(call, sim.running_calls()).for_each(|call| sim.finish_with(call, QUICK, fitness));
        }
        Event::Crash(call) => pick(call, sim.running_calls()).for_each(|call| sim.crash(call)),
        Event::Kill(call) => pick(call, sim.running_calls()).for_each(|call| sim.finish(call, Departure::Unanswered)),
        Event::WorkerReady => _ = sim.finish_start(),
        Event::WorkerFailed => _ = sim.fail_start(),
        Event::BalanceAfter(time) => {
            sim.balance_after(time);
            assert_timeouts_applied(sim);
        }
        Event::RetireRevision(target) => sim.scheduler.retain(|skill| skill.name != target.get(targets).skill.name),
    }
}

fn assert_within_limits(sim: &Simulation, targets: &[Target], max: usize, per_skill: usize) {
    for target in targets {
        let level =
            || sim.processes.values().map(|it| &it.target).filter(|it| it.nesting_level == target.nesting_level);
        let pool_limit = pool_limit(&target.skill, per_skill);
        assert!(level().count() <= max);
        // A retired worker that is finishing its calls counts only against `max`.
        let pools = sim.scheduler.pools().iter();
        let pools = pools.filter(|pool| pool.nesting_level == target.nesting_level && pool.serves(&target.skill));
        // Each project after the first may add one worker to the skill's limit.
        let projects = pools.clone().filter(|pool| pool.kind == ProcessKind::Worker && pool.serving() > 0).count();
        let skill_limit = pool_limit.max(per_skill) + projects.saturating_sub(1);
        assert!(pools.clone().map(|pool| pool.serving()).sum::<usize>() <= skill_limit);
        assert!(pools.clone().all(|pool| pool.serving() <= pool_limit));
        assert!(target.skill.calls_per_worker > 1 || pools.clone().all(|pool| pool.serving() == pool.size()));
    }
}

/// No call waits beside an idle worker of its pool, behind a later call of its pool, or unknown to the balancer.
fn assert_no_needless_wait(sim: &Simulation) {
    let (queued, running) = (sim.queued_calls(), sim.running_calls());
    assert!(queued.is_empty() || sim.scheduler.expects_balance_soon());
    for call in queued {
        let shares_pool = |target: &Target| target.shares_pool_with(&sim.calls[call].target);
        let mut idle = sim.processes.values().filter(|it| matches!(it.status, ProcessStatus::IdleSince(_)));
        assert!(!idle.any(|worker| shares_pool(&worker.target)), "call {call} waits beside an idle worker");
        let is_overtaken = running.iter().any(|other| *other > call && shares_pool(&sim.calls[*other].target));
        assert!(!is_overtaken, "call {call} was overtaken");
    }
}

fn assert_timeouts_applied(sim: &Simulation) {
    for process in sim.processes.values() {
        assert!(!matches!(process.status, ProcessStatus::IdleSince(since) if sim.now - since > IDLE_TIMEOUT));
    }
    for call in sim.calls.iter().filter(|call| call.status == CallStatus::Queued) {
        let mut starting = sim.processes.values().filter(|process| process.status == ProcessStatus::Starting);
        let awaits_start = call.target.kind == ProcessKind::Worker
            && starting.any(|worker| worker.target.shares_pool_with(&call.target));
        let may_be_excused =
            sim.calls.iter().any(|it| it.asked_to_run_alone && it.target.shares_pool_with(&call.target));
        let limit = QUEUE_TIMEOUT + if may_be_excused { MAX_EXCUSED_WAIT } else { Duration::ZERO };
        assert!(awaits_start || sim.now - call.asked_at <= limit);
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_limits_always_hold_and_every_call_gets_one_reply(
        max in 1..10_usize,
        per_skill in 1..5_usize,
        events in vec(event(), 1..120),
    ) {
        let (mut sim, targets) = (Simulation::new(max, per_skill), targets());
        let check = |sim: &Simulation| {
            sim.assert_counts_agree();
            assert_within_limits(sim, &targets, max, per_skill);
            assert_no_needless_wait(sim);
        };
        for event in events {
            apply(&mut sim, &targets, event);
            check(&sim);
        }

        // With the clock stopped, no timeout can empty the queues. Only answering the calls does.
        sim.settle();
        while let Some(&call) = sim.running_calls().first() {
            sim.answer(call);
            sim.settle();
            check(&sim);
        }
        prop_assert!(sim.queued_calls().is_empty());

        sim.balance_after(FORGET_AFTER + IDLE_TIMEOUT);
        prop_assert!(sim.processes.is_empty() && sim.scheduler.pools().is_empty());
    }
}
