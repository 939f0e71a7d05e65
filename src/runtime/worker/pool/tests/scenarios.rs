//! One test for each promise that the pools make.

use std::time::Duration;

use serde_json::json;

use super::simulation::{CallId, CallStatus, IDLE_TIMEOUT, MOMENT, QUEUE_TIMEOUT, QUICK, SLOW, Simulation, Target};
use crate::runtime::backoff::{CRASHES_BEFORE_PAUSE, FIRST_PAUSE, FORGET_AFTER};
use crate::runtime::worker::pool::{
    call_speed::{CallSpeed, SHRINK_STREAK, STREAK},
    process_pool::{Departure, LONG_STALL, QUICK_SKILL_WORKERS, SHORT_STALL},
    required_files::RECHECK_AFTER,
};

/// Makes calls that all keep running, and gives the pool the time to grow as far as it may for them.
pub fn saturate(sim: &mut Simulation, target: &Target, count: usize) -> Vec<CallId> {
    let calls = sim.calls(target, count);
    sim.settle();
    sim.balance_after(LONG_STALL + MOMENT);
    sim.settle();
    calls
}

/// Runs calls one after another, each with the same answer.
fn answer_in_a_row(sim: &mut Simulation, target: &Target, count: u32, answer: Departure) {
    for _ in 0..count {
        let call = sim.run(target);
        sim.finish(call, answer);
    }
}

#[test]
fn a_worker_starts_on_demand_and_serves_the_next_call_at_once() {
    let (mut sim, skill) = (Simulation::new(8, 4), Target::worker("a"));
    let first = sim.run(&skill);
    let on_worker = sim.status(first);
    sim.answer(first);
    let second = sim.call(&skill);
    assert_eq!((sim.status(second), sim.size(&skill)), (on_worker, 1));
}

#[test]
fn a_worker_that_did_not_answer_is_never_used_again() {
    let (mut sim, skill) = (Simulation::new(8, 1), Target::worker("a"));
    let [first, second] = [sim.run(&skill), sim.run(&skill)];
    let on_worker = sim.status(first);
    sim.finish(first, Departure::Unanswered);
    sim.settle();
    assert!(sim.is_running(second) && sim.status(second) != on_worker);
}

#[test]
fn projects_never_share_a_worker() {
    let (mut sim, skill) = (Simulation::new(8, 4), Target::worker("a"));
    answer_in_a_row(&mut sim, &skill, 1, QUICK);
    let other = skill.in_project("other");
    sim.run(&other);
    assert_eq!((sim.size(&skill), sim.size(&other)), (1, 1));
}

#[test]
fn queued_calls_are_served_in_order_and_a_cancelled_one_is_skipped() {
    let (mut sim, skill) = (Simulation::new(8, 1), Target::worker("a"));
    let calls = saturate(&mut sim, &skill, 4);
    sim.cancel(calls[1]);
    for expected in [calls[0], calls[2], calls[3]] {
        assert_eq!(sim.running_calls(), [expected]);
        sim.answer(expected);
    }
}

#[test]
fn a_pool_grows_with_the_time_for_which_its_workers_are_stalled() {
    let (mut sim, skill) = (Simulation::new(32, 16), Target::worker("a"));
    sim.calls(&skill, 10);
    sim.balance();
    assert_eq!(sim.size(&skill), 1);
    sim.settle();
    assert_eq!(sim.size(&skill), QUICK_SKILL_WORKERS);
    sim.balance_after(SHORT_STALL + MOMENT);
    sim.balance();
    assert_eq!(sim.size(&skill), QUICK_SKILL_WORKERS + 1);
    sim.balance_after(LONG_STALL);
    assert_eq!(sim.size(&skill), 10);
}

#[test]
fn a_skill_known_to_be_slow_gets_a_worker_for_each_call_at_once() {
    let (mut sim, skill) = (Simulation::new(32, 16), Target::worker("a"));
    answer_in_a_row(&mut sim, &skill, 5, SLOW);
    sim.calls(&skill, 10);
    sim.balance();
    assert_eq!(sim.size(&skill), 10);
}

#[test]
fn a_busy_pool_with_quick_calls_gives_up_a_spare_worker() {
    let (mut sim, skill) = (Simulation::new(8, 3), Target::worker("a"));
    let mut running = saturate(&mut sim, &skill, 3)[0];
    for _ in 0..SHRINK_STREAK {
        assert_eq!(sim.size(&skill), 3);
        let next = sim.call(&skill);
        sim.answer(running);
        running = next;
    }
    assert_eq!(sim.size(&skill), QUICK_SKILL_WORKERS);
}

#[test]
fn a_concurrency_limit_replaces_the_limit_per_skill() {
    for (target, expected) in [
        (Target::worker("a"), 4),
        (Target::worker("a").with_concurrency(1), 1),
        (Target::worker("a").with_concurrency(6), 6),
        (Target::command("a"), 4),
    ] {
        let mut sim = Simulation::new(32, 4);
        saturate(&mut sim, &target, 10);
        assert_eq!(sim.running_calls().len(), expected);
    }
}

#[test]
fn the_last_quarter_of_the_workers_is_kept_for_skills_with_nothing_running() {
    let (mut sim, busy) = (Simulation::new(8, 8), Target::worker("busy"));
    saturate(&mut sim, &busy, 20);
    assert_eq!(sim.size(&busy), 6);
    let newcomers = ["a", "b", "c"].map(|name| sim.run(&Target::worker(name)));
    assert_eq!(newcomers.map(|call| sim.is_running(call)), [true, true, false]);
}

#[test]
fn a_nested_call_gets_a_worker_while_its_parents_hold_all_of_theirs() {
    let (mut sim, skill) = (Simulation::new(1, 1), Target::worker("a"));
    let calls = [sim.run(&skill), sim.run(&skill), sim.run(&skill.nested())];
    assert_eq!(calls.map(|call| sim.is_running(call)), [true, false, true]);
}

#[test]
fn the_worker_that_has_been_idle_longest_makes_room_for_a_new_skill() {
    let mut sim = Simulation::new(2, 2);
    let skills = [Target::worker("older"), Target::worker("newer"), Target::command("newcomer")];
    answer_in_a_row(&mut sim, &skills[0], 1, QUICK);
    answer_in_a_row(&mut sim, &skills[1], 1, QUICK);
    sim.run(&skills[2]);
    assert_eq!(skills.map(|skill| sim.size(&skill)), [0, 1, 1]);
}

#[test]
fn a_skill_at_its_limit_evicts_its_own_spare_workers_and_leaves_each_project_one() {
    let (mut sim, bystander, skill) = (Simulation::new(16, 3), Target::worker("bystander"), Target::worker("a"));
    let [quiet, first, second] = ["quiet", "first", "second"].map(|project| skill.in_project(project));
    answer_in_a_row(&mut sim, &bystander, 1, QUICK);
    answer_in_a_row(&mut sim, &quiet, 1, QUICK);
    saturate(&mut sim, &first, 3).into_iter().for_each(|call| sim.answer(call));
    assert_eq!(sim.size(&first), 3);
    saturate(&mut sim, &second, 9);
    assert_eq!([bystander, quiet, first, second].map(|target| sim.size(&target)), [1, 1, 1, 3]);
}

#[test]
fn a_large_pool_gives_way_until_the_shares_are_even() {
    let (mut sim, first, second) = (Simulation::new(8, 8), Target::worker("first"), Target::worker("second"));
    saturate(&mut sim, &first, 50);
    saturate(&mut sim, &second, 50);
    assert_eq!((sim.size(&first), sim.size(&second)), (6, 1));
    for _ in 0..5 {
        for call in sim.running_calls() {
            sim.finish(call, SLOW);
            sim.settle();
        }
    }
    assert_eq!((sim.size(&first), sim.size(&second)), (3, 3));
}

#[test]
fn with_more_skills_than_workers_calls_run_in_order_of_arrival() {
    let (mut sim, [a, b, c]) = (Simulation::new(1, 1), ["a", "b", "c"].map(Target::worker));
    for call in [&a, &a, &b, &a, &c, &b].map(|target| sim.run(target)) {
        assert_eq!(sim.running_calls(), [call]);
        sim.answer(call);
        sim.settle();
    }
}

#[test]
fn a_spare_worker_reaches_its_idle_timeout_while_another_keeps_serving() {
    let (mut sim, skill) = (Simulation::new(8, 4), Target::worker("a"));
    saturate(&mut sim, &skill, 2).into_iter().for_each(|call| sim.answer(call));
    sim.balance_after(IDLE_TIMEOUT / 2);
    answer_in_a_row(&mut sim, &skill, 4, QUICK);
    assert_eq!(sim.size(&skill), 2);
    sim.balance_after(IDLE_TIMEOUT / 2);
    assert_eq!(sim.size(&skill), 1);
    sim.balance_after(IDLE_TIMEOUT);
    assert!(sim.processes.is_empty() && sim.scheduler.pools().is_empty());
}

#[test]
fn a_revision_that_is_not_live_finishes_its_calls_and_keeps_no_worker() {
    let (mut sim, skill) = (Simulation::new(8, 1), Target::worker("a"));
    let calls = saturate(&mut sim, &skill, 2);
    sim.scheduler.retain(|_| false);
    for call in calls {
        sim.balance();
        sim.answer(call);
    }
    sim.balance();
    assert!(sim.processes.is_empty());
}

#[test]
fn workers_are_replaced_when_a_file_that_they_need_is_deleted() {
    let (mut sim, skill, file) = (Simulation::new(8, 4), Target::worker("a"), tempfile::NamedTempFile::new().unwrap());
    sim.required_files = vec![file.path().into()];
    let first = sim.run(&skill);
    let on_worker = sim.status(first);
    sim.answer(first);
    file.close().unwrap();
    sim.balance_after(RECHECK_AFTER);
    let second = sim.run(&skill);
    assert!(sim.is_running(second) && sim.status(second) != on_worker);
    assert_eq!(sim.size(&skill), 1);
}

#[test]
fn the_queue_timeout_spares_only_the_call_that_the_first_worker_is_starting_for() {
    let (mut sim, skill) = (Simulation::new(8, 4), Target::worker("a"));
    let calls = [sim.call(&skill), sim.call(&skill)];
    sim.balance();
    sim.balance_after(QUEUE_TIMEOUT);
    assert_eq!(sim.queued_calls(), calls);
    sim.balance_after(MOMENT);
    assert_eq!(calls.map(|call| sim.status(call)), [CallStatus::Queued, CallStatus::TimedOut]);
    sim.finish_start();
    assert!(sim.is_running(calls[0]));
}

#[test]
fn each_failed_start_refuses_calls_for_twice_as_long_until_one_succeeds() {
    let (mut sim, skill) = (Simulation::new(8, 4), Target::worker("a"));
    let fail_and_wait = |sim: &mut Simulation, pause: Duration| {
        let call = sim.call(&skill);
        sim.balance();
        assert!(sim.fail_start());
        sim.balance();
        assert_eq!(sim.status(call), CallStatus::StartFailed(pause));
        let during_pause = sim.run(&skill);
        assert_eq!(sim.status(during_pause), CallStatus::StartFailed(pause - MOMENT));
        sim.balance_after(pause);
    };
    [1, 2, 4].into_iter().for_each(|times| fail_and_wait(&mut sim, FIRST_PAUSE * times));
    let call = sim.run(&skill);
    sim.finish(call, Departure::Unanswered);
    fail_and_wait(&mut sim, FIRST_PAUSE);
}

#[test]
fn a_failed_start_refuses_no_call_while_another_worker_lives() {
    let (mut sim, skill) = (Simulation::new(8, 4), Target::worker("a"));
    let [first, second] = [sim.run(&skill), sim.call(&skill)];
    sim.balance_after(LONG_STALL);
    assert!(sim.fail_start());
    sim.balance();
    assert_eq!((sim.status(second), sim.size(&skill)), (CallStatus::Queued, 1));
    sim.answer(first);
    assert!(sim.is_running(second));
}

fn crash_in_a_row(sim: &mut Simulation, target: &Target, count: u32) {
    for _ in 0..count {
        let call = sim.run(target);
        sim.crash(call);
    }
}

#[test]
fn crashes_pause_only_their_own_input_and_project_and_only_for_a_while() {
    for skill in [Target::worker("a"), Target::command("a")] {
        let mut sim = Simulation::new(8, 4);
        crash_in_a_row(&mut sim, &skill, CRASHES_BEFORE_PAUSE);
        sim.balance();
        let calls = [sim.call(&skill), sim.call_with(&skill, json!("other")), sim.call(&skill.in_project("other"))];
        let paused = CallStatus::Crashing(FIRST_PAUSE - MOMENT);
        assert_eq!(calls.map(|call| sim.status(call)), [paused, CallStatus::Queued, CallStatus::Queued]);
        sim.balance_after(FIRST_PAUSE);
        let later = sim.call(&skill);
        assert_eq!(sim.status(later), CallStatus::Queued);
    }
}

#[test]
fn an_answer_resets_the_count_of_crashes() {
    let (mut sim, skill) = (Simulation::new(8, 4), Target::worker("a"));
    crash_in_a_row(&mut sim, &skill, CRASHES_BEFORE_PAUSE - 1);
    answer_in_a_row(&mut sim, &skill, 1, QUICK);
    crash_in_a_row(&mut sim, &skill, CRASHES_BEFORE_PAUSE - 1);
    let call = sim.run(&skill);
    assert!(sim.is_running(call));
}

#[test]
fn an_empty_pool_is_kept_only_as_long_as_its_crashes_count() {
    let mut sim = Simulation::new(8, 4);
    crash_in_a_row(&mut sim, &Target::worker("a"), 1);
    sim.balance_after(FORGET_AFTER);
    assert_eq!(sim.scheduler.pools().len(), 1);
    sim.balance_after(MOMENT);
    assert!(sim.scheduler.pools().is_empty());
}

#[test]
fn a_skill_is_quick_or_brief_only_while_all_its_recent_calls_are() {
    let (mut sim, skill) = (Simulation::new(8, 1), Target::worker("a"));
    let mut after = |count, answer| {
        answer_in_a_row(&mut sim, &skill, count, answer);
        [CallSpeed::is_quick, CallSpeed::is_brief].map(|test| sim.scheduler.has_speed(&skill.skill, test))
    };
    assert_eq!(after(STREAK - 1, QUICK), [false, false]);
    assert_eq!(after(1, QUICK), [true, true]);
    assert_eq!(after(STREAK, Departure::Answered(Duration::from_millis(5))), [false, true]);
    assert_eq!(after(1, SLOW), [false, false]);
}

#[test]
fn stopping_refuses_waiting_and_later_calls_and_ends_every_worker() {
    let (mut sim, skill) = (Simulation::new(8, 1), Target::worker("a"));
    answer_in_a_row(&mut sim, &Target::worker("idle"), 1, QUICK);
    let [running, waiting] = [sim.run(&skill), sim.run(&skill)];
    sim.stop();
    let later = sim.call(&skill);
    assert_eq!([waiting, later].map(|call| sim.status(call)), [CallStatus::Stopping; 2]);
    assert_eq!(sim.processes.len(), 1);
    sim.answer(running);
    assert!(sim.processes.is_empty());
}
