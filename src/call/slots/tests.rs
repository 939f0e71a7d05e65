use std::{pin::Pin, task::Poll, time::Duration};

use futures_util::FutureExt;
use proptest::prelude::*;

use super::*;
use crate::testing::seeded;

const PATIENCE: Duration = Duration::from_secs(30);

/// A call that has asked for a slot.
type Asking = Pin<Box<dyn Future<Output = Result<Slot, NoSlot>>>>;

fn skill(name: &str) -> SlotKey {
    SlotKey::Skill(name.into())
}

fn root(name: &str, caller: &str) -> SlotOwner {
    SlotOwner { key: skill(name), caller: caller.into(), is_root: true }
}

fn child(key: SlotKey) -> SlotOwner {
    SlotOwner { key, caller: "bot".into(), is_root: false }
}

fn ask(slots: &Arc<Slots>, owner: SlotOwner, limit: usize, held: &[SlotKey]) -> Asking {
    let (slots, held) = (slots.clone(), held.to_vec());
    // A task that polls this often would otherwise be made to yield, and would see a granted slot as pending.
    Box::pin(tokio::task::unconstrained(
        async move { slots.acquire(owner, limit, &held, Instant::now() + PATIENCE).await },
    ))
}

fn poll(asking: &mut Asking) -> Poll<Result<Slot, NoSlot>> {
    asking.now_or_never().map_or(Poll::Pending, Poll::Ready)
}

#[track_caller]
fn granted(mut asking: Asking) -> Slot {
    let Poll::Ready(Ok(slot)) = poll(&mut asking) else { panic!("the call has no slot") };
    slot
}

#[track_caller]
fn waiting(mut asking: Asking) -> Asking {
    assert!(poll(&mut asking).is_pending());
    asking
}

#[track_caller]
fn refused(mut asking: Asking) -> NoSlot {
    let Poll::Ready(Err(cause)) = poll(&mut asking) else { panic!("the call was not refused") };
    cause
}

#[tokio::test(start_paused = true)]
async fn callers_take_turns_at_a_busy_skill() {
    let slots = Slots::new(100, 100);
    let refund = |caller| ask(&slots, root("refund", caller), 1, &[]);
    let first = granted(refund("busy"));
    let [second, third, other] = ["busy", "busy", "other"].map(|caller| waiting(refund(caller)));
    drop(first);
    drop(granted(second));
    let (other, third) = (granted(other), waiting(third));
    drop(other);
    granted(third);
}

#[tokio::test(start_paused = true)]
async fn one_skill_and_one_caller_leave_a_quarter_of_the_gateway_to_others() {
    let slots = Slots::new(4, 100);
    let _running = [(); 3].map(|()| granted(ask(&slots, root("slow", "busy"), 100, &[])));
    let _same_skill = waiting(ask(&slots, root("slow", "other"), 100, &[]));
    let _same_caller = waiting(ask(&slots, root("quick", "busy"), 100, &[]));
    granted(ask(&slots, root("quick", "other"), 100, &[]));
}

#[tokio::test(start_paused = true)]
async fn one_lane_fills_only_a_quarter_of_the_queue() {
    let slots = Slots::new(100, 8);
    let refund = |caller| ask(&slots, root("refund", caller), 1, &[]);
    let (_running, _queued) = (granted(refund("busy")), [(); 2].map(|()| waiting(refund("busy"))));
    assert_eq!(refused(refund("busy")), NoSlot::QueueFull);
    drop(waiting(refund("other")));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_times_out_gives_its_place_to_the_next() {
    let slots = Slots::new(100, 100);
    let refund = || ask(&slots, root("refund", "bot"), 1, &[]);
    let (running, start) = (granted(refund()), Instant::now());
    assert_eq!(refund().await.err(), Some(NoSlot::TimedOut));
    assert_eq!(start.elapsed(), PATIENCE);
    let next = waiting(refund());
    drop(running);
    granted(next);
}

#[tokio::test(start_paused = true)]
async fn a_child_runs_when_the_gateway_is_full() {
    let slots = Slots::new(1, 100);
    let _parent = granted(ask(&slots, root("report", "bot"), 1, &[]));
    granted(ask(&slots, child(skill("stock")), 1, &[]));
}

#[tokio::test(start_paused = true)]
async fn a_skill_and_an_upstream_with_one_name_have_their_own_slots() {
    let slots = Slots::new(100, 100);
    let _of_skill = granted(ask(&slots, root("crm", "bot"), 1, &[]));
    granted(ask(&slots, child(SlotKey::Upstream("crm".into())), 1, &[]));
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_could_never_end_is_refused() {
    let slots = Slots::new(100, 100);
    let _running = ["a", "b", "c"].map(|name| granted(ask(&slots, root(name, "bot"), 1, &[])));
    let _a_calls_b = waiting(ask(&slots, child(skill("b")), 1, &[skill("a")]));
    let _b_calls_c = waiting(ask(&slots, child(skill("c")), 1, &[skill("b")]));
    assert_eq!(refused(ask(&slots, child(skill("a")), 1, &[skill("c")])), NoSlot::Deadlock);
}

#[tokio::test(start_paused = true)]
async fn a_raised_limit_reaches_the_calls_that_wait() {
    let slots = Slots::new(100, 100);
    let refund = |limit| ask(&slots, root("refund", "bot"), limit, &[]);
    let (_running, queued) = (granted(refund(1)), waiting(refund(1)));
    let _latest = waiting(refund(2));
    granted(queued);
}

#[derive(Debug, Clone)]
enum Event {
    /// The skill's number is also its limit.
    Ask {
        skill: usize,
        caller: usize,
    },
    Finish(prop::sample::Index),
    GiveUp(prop::sample::Index),
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn limits_hold_no_call_waits_beside_a_free_slot_and_nothing_leaks(
        events in prop::collection::vec(prop_oneof![
            3 => (1..5_usize, 0..3_usize).prop_map(|(skill, caller)| Event::Ask { skill, caller }),
            2 => any::<prop::sample::Index>().prop_map(Event::Finish),
            1 => any::<prop::sample::Index>().prop_map(Event::GiveUp),
        ], 0..120),
    ) {
        const MAX_RUNNING: usize = 4;
        const MAX_QUEUED: usize = 12;
        let runtime = crate::testing::paused_runtime();
        let _entered = runtime.enter();
        let slots = Slots::new(MAX_RUNNING, MAX_QUEUED);
        let (mut running, mut queued) = (Vec::<(usize, usize, Slot)>::new(), Vec::<(usize, usize, Asking)>::new());
        for event in events {
            match event {
                Event::Ask { skill, caller } => {
                    queued.push((skill, caller, ask(&slots, root(&skill.to_string(), &caller.to_string()), skill, &[])));
                }
                Event::Finish(which) if !running.is_empty() => drop(running.remove(which.index(running.len()))),
                Event::GiveUp(which) if !queued.is_empty() => drop(queued.remove(which.index(queued.len()))),
                _ => {}
            }
            queued.retain_mut(|(skill, caller, asking)| match poll(asking) {
                Poll::Pending => true,
                Poll::Ready(slot) => {
                    running.extend(slot.ok().map(|slot| (*skill, *caller, slot)));
                    false
                }
            });
            let of_skill = |skill| running.iter().filter(|call| call.0 == skill).count();
            let of_caller = |caller| running.iter().filter(|call| call.1 == caller).count();
            prop_assert!(running.len() <= MAX_RUNNING && queued.len() <= MAX_QUEUED);
            for &(skill, caller, _) in &running {
                prop_assert!(of_skill(skill) <= skill.min(3) && of_caller(caller) <= 3);
            }
            for &(skill, caller, _) in &queued {
                prop_assert!(running.len() == MAX_RUNNING || of_skill(skill) == skill.min(3) || of_caller(caller) == 3);
            }
        }
        drop((running, queued));
        let table = slots.0.lock().unwrap();
        prop_assert!(table.lanes.is_empty());
        for counts in [&table.running, &table.queued] {
            prop_assert!(counts.total == 0 && counts.keys.is_empty() && counts.callers.is_empty());
        }
    }
}
