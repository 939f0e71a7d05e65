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
    assert!(memory.hold(MIB, None).await.is_err());
    assert!(memory.reserve(MIB).await.is_err());
    assert!(memory.hold(SMALL_BYTES, None).now_or_never().is_some_and(|it| it.is_ok()));
    assert!(memory.grow(&mut Reservation::default(), SMALL_BYTES).now_or_never().is_some());
}

#[tokio::test(start_paused = true)]
async fn one_caller_leaves_room_for_another() {
    let (memory, greedy, other) = (budget(), "greedy".into(), "other".into());
    let first = memory.hold(LIMIT, Some(&greedy)).await.unwrap();
    let mut second = Box::pin(memory.hold(24 * MIB, Some(&greedy)));
    assert!((&mut second).now_or_never().is_none());
    assert!(memory.hold(24 * MIB, Some(&other)).await.is_ok());
    drop(first);
    assert!(second.await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_gives_up_lets_the_next_one_in() {
    let memory = budget();
    let _running = memory.reserve(200 * MIB).await.unwrap();
    let (mut large, mut modest) = (Box::pin(memory.reserve(200 * MIB)), Box::pin(memory.reserve(MIB)));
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
            let pause = || sleep(Duration::from_millis(pause));
            let Ok(_arguments) = memory.hold(arguments, Some(&caller.to_string().into())).await else { return 0 };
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
        prop_assert_eq!((memory.used(), memory.waiting()), (0, 0));
    }
}
