//! The promises that the pools make to a skill with `calls_per_worker` above 1.

use super::{
    scenarios::saturate,
    simulation::{CallStatus, MOMENT, QUEUE_TIMEOUT, SLOW, Simulation, Target},
};
use crate::runtime::backoff::CRASHES_BEFORE_PAUSE;
use crate::runtime::worker::pool::process_pool::{Departure, LONE_WAIT, LONG_STALL, MAX_EXCUSED_WAIT};

fn shared(calls_per_worker: usize) -> Target {
    Target::worker("shared").with_calls_per_worker(calls_per_worker)
}

#[test]
fn another_worker_starts_only_when_the_others_are_full() {
    for (calls, workers, running) in [(4, 1, 4), (5, 2, 5), (20, 3, 12)] {
        let mut sim = Simulation::new(32, 3);
        saturate(&mut sim, &shared(4), calls);
        assert_eq!((sim.size(&shared(4)), sim.running_calls().len()), (workers, running));
    }
}

#[test]
fn a_worker_takes_no_call_until_its_cancelled_one_has_stopped() {
    let (mut sim, skill) = (Simulation::new(8, 4), shared(4));
    let cancelled = sim.run(&skill);
    let on_worker = sim.status(cancelled);
    sim.time_out(cancelled);
    let next = sim.run(&skill);
    assert_eq!((sim.status(next), sim.size(&skill)), (CallStatus::Queued, 1));
    sim.finish(cancelled, Departure::Unused);
    assert_eq!(sim.status(next), on_worker);
}

#[test]
fn a_cancelled_call_that_is_slow_to_stop_holds_back_no_other_for_long() {
    let (mut sim, skill) = (Simulation::new(8, 4), shared(4));
    let cancelled = sim.run(&skill);
    sim.time_out(cancelled);
    let next = sim.call(&skill);
    sim.balance_after(LONG_STALL + MOMENT);
    sim.settle();
    assert!(sim.is_running(next) && sim.status(next) != sim.status(cancelled));
}

#[test]
fn a_retired_worker_is_replaced_at_once_and_killed_after_its_last_call() {
    let (mut sim, skill) = (Simulation::new(8, 1), shared(4));
    let [stuck, other] = [sim.run(&skill), sim.run(&skill)];
    sim.finish(stuck, Departure::Unanswered);
    let next = sim.run(&skill);
    assert!(sim.is_running(next) && sim.is_running(other) && sim.status(next) != sim.status(other));
    sim.answer(other);
    assert_eq!(sim.size(&skill), 1);
}

#[test]
fn one_crash_counts_once_however_many_calls_it_ends() {
    let (mut sim, skill) = (Simulation::new(8, 1), shared(32));
    saturate(&mut sim, &skill, 2 * CRASHES_BEFORE_PAUSE as usize).into_iter().for_each(|call| sim.crash(call));
    let next = sim.run(&skill);
    assert!(sim.is_running(next));
}

#[test]
fn a_call_that_must_run_alone_waits_for_a_whole_worker_and_is_not_overtaken() {
    let (mut sim, skill) = (Simulation::new(8, 1), shared(4));
    for call in [sim.run(&skill), sim.call_alone(&skill), sim.run(&skill)] {
        assert_eq!(sim.running_calls(), [call]);
        sim.answer(call);
    }
}

#[test]
fn calls_that_must_run_alone_get_more_workers_and_stall_the_queue_only_briefly() {
    let (mut sim, skill) = (Simulation::new(32, 3), shared(8).with_concurrency(8));
    (0..5).for_each(|_| _ = sim.call_alone(&skill));
    let ordinary = saturate(&mut sim, &skill, 1)[0];
    assert_eq!(sim.running_calls(), [0, 1, 2]);
    sim.balance_after(LONE_WAIT + MOMENT);
    sim.answer(0);
    assert_eq!(sim.running_calls(), [1, 2, 3, 4, ordinary]);
}

#[test]
fn a_slow_import_neither_makes_a_call_share_nor_times_out_those_around_it() {
    // The first worker starts before the others, so the slowest import here makes them wait past the queue's timeout.
    for import in [LONE_WAIT / 2, LONE_WAIT * 2, QUEUE_TIMEOUT - LONE_WAIT] {
        for order in 1..32 {
            let (mut sim, skill) = (Simulation::new(32, 8), shared(8));
            let is_alone = |nth: &usize| order & 1 << nth != 0;
            (0..5).for_each(|nth| _ = if is_alone(&nth) { sim.call_alone(&skill) } else { sim.call(&skill) });
            sim.start_slowly(import, MAX_EXCUSED_WAIT + QUEUE_TIMEOUT);
            assert_eq!(sim.running_calls().len(), 5, "{import:?} {order:b}");
            for call in (0..5).filter(is_alone) {
                let CallStatus::Running(worker) = sim.status(call) else { unreachable!() };
                assert_eq!(sim.calls_in(worker).count(), 1, "{import:?} {order:b}");
            }
        }
    }
}

#[test]
fn calls_past_the_limit_on_workers_still_take_turns_to_run_alone_after_a_slow_import() {
    let (mut sim, skill, import) = (Simulation::new(32, 2), shared(8), LONE_WAIT * 2);
    (0..4).for_each(|_| _ = sim.call_alone(&skill));
    sim.start_slowly(import, import * 2 + LONE_WAIT / 2);
    sim.answer(0);
    assert_eq!(sim.running_calls(), [1, 2]);
}

#[test]
fn a_skill_that_crashes_on_every_input_holds_its_queue_only_so_long() {
    let (mut sim, skill) = (Simulation::new(32, 1), shared(256));
    (0..256).for_each(|_| _ = sim.call_alone(&skill));
    let began = sim.now;
    while !sim.queued_calls().is_empty() {
        sim.balance();
        sim.balance_after(LONE_WAIT);
        sim.finish_start();
        sim.running_calls().into_iter().for_each(|call| sim.crash(call));
    }
    assert!((MAX_EXCUSED_WAIT..=MAX_EXCUSED_WAIT + LONE_WAIT * 2).contains(&(sim.now - began)));
}

#[test]
fn only_one_busy_worker_at_a_time_gives_way_to_another_skill() {
    let (mut sim, skill, newcomer) = (Simulation::new(3, 3), shared(4), Target::worker("newcomer"));
    let calls = saturate(&mut sim, &skill, 8);
    let (_other, waiting) = (sim.run(&Target::worker("other")), sim.run(&newcomer));
    for call in [0, 4, 1, 5, 2, 6, 3].map(|nth| calls[nth]) {
        assert!(!sim.is_running(waiting));
        sim.finish(call, SLOW);
        sim.settle();
    }
    let later = sim.call(&skill);
    assert!(sim.is_running(waiting) && sim.status(later) == sim.status(calls[7]));
}
