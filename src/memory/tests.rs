//! Tests of the budget, with paused time.

use futures_util::{FutureExt, future::join_all};
use proptest::prelude::*;

use super::{ledger::SMALL_BYTES, *};
use crate::testing::{paused_runtime, seeded};

const MIB: usize = 1 << 20;
const LIMIT: usize = 320 * MIB;

fn budget() -> Memory {
    Memory::new(LIMIT as u64, Duration::from_secs(10))
}

#[tokio::test(start_paused = true)]
async fn small_work_goes_on_while_large_work_has_all_that_it_can_get() {
    let (memory, mut result) = (budget(), Reservation::default());
    memory.grow(&mut result, 2 * LIMIT).await;
    assert!(memory.hold(MIB).await.is_err());
    assert!(memory.reserve(MIB).await.is_err());
    assert!(memory.hold(SMALL_BYTES).now_or_never().is_some_and(|it| it.is_ok()));
    assert!(memory.grow(&mut Reservation::default(), SMALL_BYTES).now_or_never().is_some());
}

#[tokio::test(start_paused = true)]
async fn one_caller_leaves_room_for_another() {
    let memory = budget();
    let [greedy, other] = ["greedy", "other"].map(|name| memory.for_caller(&name.into()));
    let first = greedy.hold(LIMIT).await.unwrap();
    let mut second = Box::pin(greedy.hold(24 * MIB));
    assert!((&mut second).now_or_never().is_none());
    assert!(other.hold(24 * MIB).await.is_ok());
    drop(first);
    assert!(second.await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn small_calls_of_one_caller_and_requests_with_no_key_leave_room_for_another() {
    let memory = budget();
    let [greedy, other] = ["greedy", "other"].map(|name| memory.for_caller(&name.into()));
    let _calls = Vec::from_iter(std::iter::from_fn(|| greedy.try_hold(CALL_BYTES)));
    let _sign_ins = Vec::from_iter(std::iter::from_fn(|| memory.hold_keyless(32 * 1024).ok()));
    let mut next = Box::pin(greedy.hold(CALL_BYTES));
    assert!((&mut next).now_or_never().is_none());
    for bytes in [CALL_BYTES, 24 * MIB] {
        assert!(other.hold(bytes).now_or_never().is_some_and(|it| it.is_ok()));
    }
}

#[tokio::test(start_paused = true)]
async fn connections_take_from_the_budget_but_leave_room_for_the_largest_request() {
    let memory = budget();
    let _connections = Vec::from_iter((0..100_000).map(|_| memory.charge_connection()));
    assert_eq!(memory.used(), LIMIT / 4);
    let _arguments = memory.hold(24 * MIB).await.unwrap();
    assert!(memory.reserve(224 * MIB).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn the_cache_gives_way_to_the_largest_work_and_modest_work_goes_past_it() {
    let memory = budget();
    let (cached, _bodies) = (memory.charge_cache(64 * MIB), memory.hold(96 * MIB).await.unwrap());
    let _connections = Vec::from_iter((0..4096).map(|_| memory.charge_connection()));
    let mut largest = Box::pin(memory.reserve(224 * MIB));
    assert!((&mut largest).now_or_never().is_none() && memory.cache_wanted().now_or_never().is_some());
    assert!(memory.reserve(MIB).now_or_never().is_some_and(|it| it.is_ok()));
    drop(cached);
    assert!(largest.now_or_never().is_some_and(|it| it.is_ok()));
}

#[tokio::test(start_paused = true)]
async fn the_result_of_a_write_goes_before_those_of_reads() {
    let (memory, [mut unread, mut of_read, mut of_write]) = (budget(), Default::default());
    memory.grow(&mut unread, LIMIT).await;
    let for_write = memory.for_attempt(true, None);
    let (mut read, mut write) =
        (Box::pin(memory.grow(&mut of_read, LIMIT)), Box::pin(for_write.grow(&mut of_write, LIMIT)));
    assert!((&mut read).now_or_never().is_none() && (&mut write).now_or_never().is_none());
    drop(unread);
    assert!((&mut write).now_or_never().is_some() && (&mut read).now_or_never().is_none());
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_gives_up_lets_the_next_one_in() {
    let memory = budget();
    let _running = memory.reserve(200 * MIB).await.unwrap();
    let (mut large, mut modest) = (Box::pin(memory.reserve(200 * MIB)), Box::pin(memory.reserve(8 * MIB)));
    assert!((&mut large).now_or_never().is_none() && (&mut modest).now_or_never().is_none());
    drop(large);
    assert!(modest.now_or_never().is_some_and(|it| it.is_ok()));
}

proptest! {
    #![proptest_config(seeded())]

    /// Each call holds its arguments, builds a tree, and then takes in a result piece by piece.
    #[test]
    fn every_result_arrives_within_the_budget_and_all_is_given_back(
        calls in prop::collection::vec((0..24 * MIB, 0..80 * MIB, 0..16 * MIB, 0..3_u8, 0..50_u64), 1..80),
    ) {
        let memory = budget();
        let call = async |&(arguments, tree, result, caller, pause): &(usize, usize, usize, u8, u64)| {
            let memory = memory.for_caller(&caller.to_string().into());
            let pause = || sleep(Duration::from_millis(pause));
            let Ok(_arguments) = memory.hold(arguments).await else { return 0 };
            let Ok(tree) = memory.reserve(tree).await else { return 0 };
            pause().await;
            drop(tree);
            let (mut intake, mut peak) = (Intake::new(&memory), 0);
            for piece in 1..=4 {
                intake.make_room_for(result / 4 * piece).await;
                peak = peak.max(memory.used());
                pause().await;
            }
            peak
        };
        let all = async { timeout(Duration::from_hours(1), join_all(calls.iter().map(call))).await };
        let peaks = paused_runtime().block_on(all).expect("no call waits for good");
        prop_assert!(peaks.iter().all(|peak| *peak <= LIMIT + 3 * 16 * MIB), "{peaks:?}");
        prop_assert!(memory.waiting() == 0 && memory.budget.state().ledger.is_empty());
    }

    /// Each pipeline holds its arguments, and then more for each level of its steps, which take far longer than the
    /// budget's patience.
    #[test]
    fn every_pipeline_that_has_begun_gets_the_memory_for_its_steps(
        pipelines in prop::collection::vec((1..24 * MIB, 1..5_usize, 0..3_u8, 0..30_u64), 1..20),
    ) {
        let memory = budget();
        let run = async |(root, &(bytes, depth, caller, seconds)): (usize, &(usize, usize, u8, u64))| {
            let memory = memory.for_caller(&caller.to_string().into());
            let Ok(mut held) = memory.hold(bytes).await else { return true };
            let memory = memory.for_call(root.to_string().into(), Some(Instant::now() + Duration::from_hours(1)));
            for _ in 0..depth {
                let Ok(more) = memory.hold(bytes).await else { return false };
                held.absorb(more);
                assert!(memory.used() <= LIMIT);
                sleep(Duration::from_secs(seconds)).await;
            }
            held.shrink_to(bytes / 2);
            true
        };
        let ended = paused_runtime().block_on(join_all(pipelines.iter().enumerate().map(run)));
        prop_assert!(!ended.contains(&false) && memory.budget.state().ledger.is_empty(), "{ended:?}");
    }
}
