//! Leases: a running claim stays its gateway's only while the gateway keeps renewing it.
//!
//! A replica that ends another's lease counts its length from when it saw the last renewal. The holder counts from
//! before it asked for that renewal, and stops short of the full length, so the holder always gives up first.

use std::{sync::Mutex, time::Duration};

use tokio::time::{Instant, sleep, timeout_at};

use crate::store::{SeenLeases, Store, upstream_writes::ANY_UPSTREAM};

/// The part of a lease that a skill may run in. The rest is for killing it, and for clocks that differ in speed.
const USABLE: f64 = 0.8;
/// A gateway that was frozen may have the skill's result waiting in its pipe. It gets this long to read that result,
/// which still settles the call.
const LAST_READ: Duration = Duration::from_millis(50);

pub struct Lease {
    pub length: Duration,
    usable_until: Mutex<Instant>,
}

impl Lease {
    pub fn starting_now(length: Duration) -> Self {
        Self { length, usable_until: Mutex::new(Instant::now() + length.mul_f64(USABLE)) }
    }

    pub fn is_held(&self) -> bool {
        Instant::now() < self.usable_until()
    }

    fn usable_until(&self) -> Instant {
        *self.usable_until.lock().unwrap()
    }

    /// Renews the lease for as long as it can, and returns when the skill has to be killed. `renew` gives false when
    /// the claim has been ended by someone else, and an error when the database did not answer.
    pub async fn renew_until_lost<E, F: Future<Output = Result<bool, E>>>(&self, renew: impl Fn() -> F) {
        let (usual_pause, pause_after_error) = (self.length / 4, self.length / 20);
        let mut pause = usual_pause;
        loop {
            let renewal = timeout_at(self.usable_until(), async {
                sleep(pause).await;
                (Instant::now(), renew().await)
            });
            match renewal.await {
                Ok((asked_at, Ok(true))) => {
                    *self.usable_until.lock().unwrap() = asked_at + self.length.mul_f64(USABLE);
                    pause = usual_pause;
                }
                Ok((_, Err(_))) => pause = pause_after_error,
                Ok((_, Ok(false))) | Err(_) => break,
            }
        }
        *self.usable_until.lock().unwrap() = Instant::now();
        sleep(LAST_READ).await;
    }
}

/// Ends the claims of gateways that are gone. Every replica runs this for as long as it lives.
pub async fn end_lapsed_leases(store: Store, lease: Duration) {
    let mut seen = SeenLeases::default();
    loop {
        for record in store.end_lapsed_leases(&mut seen, lease).await.unwrap_or_default() {
            tracing::warn!(
                invocation_id = record.id,
                skill = record.skill,
                in_doubt = record.in_doubt,
                "a lease ended"
            );
            if record.in_doubt {
                // Its gateway cannot say any more which cached reads the write has made stale.
                _ = store.count_write(&[ANY_UPSTREAM.into()]).await;
            }
        }
        sleep((lease / 4).min(Duration::from_secs(1))).await;
    }
}

#[cfg(test)]
mod tests {
    use std::{
        cell::{Cell, RefCell},
        future::{pending, ready},
    };

    use proptest::prelude::*;
    use tokio::time::timeout;

    use super::*;
    use crate::testing::seeded;

    const LENGTH: Duration = Duration::from_secs(20);

    /// How long the lease lasts when the database answers each renewal as `renew` does.
    async fn lasts<F: Future<Output = Result<bool, ()>>>(renew: impl Fn() -> F) -> Duration {
        let (lease, start) = (Lease::starting_now(LENGTH), Instant::now());
        lease.renew_until_lost(renew).await;
        assert!(!lease.is_held());
        start.elapsed() - LAST_READ
    }

    #[tokio::test(start_paused = true)]
    async fn a_lease_is_held_for_as_long_as_it_is_renewed() {
        let lease = Lease::starting_now(LENGTH);
        assert!(timeout(LENGTH * 100, lease.renew_until_lost(|| ready(Ok::<_, ()>(true)))).await.is_err());
        assert!(lease.is_held());
    }

    #[tokio::test(start_paused = true)]
    async fn a_claim_that_someone_else_ended_is_lost_at_the_next_renewal() {
        assert_eq!(lasts(|| ready(Ok(false))).await, LENGTH / 4);
    }

    #[tokio::test(start_paused = true)]
    async fn without_a_database_the_lease_is_given_up_before_its_full_length() {
        assert_eq!(lasts(|| ready(Err(()))).await, Duration::from_secs(16));
        assert_eq!(lasts(pending).await, Duration::from_secs(16));
    }

    #[tokio::test(start_paused = true)]
    async fn a_short_outage_does_not_end_the_lease() {
        let (lease, tries) = (Lease::starting_now(LENGTH), Cell::new(0));
        let renew = || ready(if tries.replace(tries.get() + 1) < 10 { Err(()) } else { Ok(true) });
        assert!(timeout(LENGTH * 5, lease.renew_until_lost(renew)).await.is_err());
        assert!(lease.is_held());
    }

    proptest! {
        #![proptest_config(seeded())]

        /// Another replica may end the lease one length after the last renewal reached the database, which is no
        /// earlier than when the holder asked for it.
        #[test]
        fn the_holder_gives_up_before_another_replica_may_end_the_lease(
            answers in prop::collection::vec((0..15_000_u64, any::<bool>()), 0..20),
        ) {
            let runtime = crate::testing::paused_runtime();
            runtime.block_on(async {
                let (answers, last_renewed) = (&RefCell::new(answers.into_iter()), &Cell::new(Instant::now()));
                let renew = || async move {
                    let asked_at = Instant::now();
                    let (delay_ms, succeeds) = answers.borrow_mut().next().unwrap_or((0, false));
                    sleep(Duration::from_millis(delay_ms)).await;
                    assert!(Instant::now() < last_renewed.get() + LENGTH);
                    if succeeds {
                        last_renewed.set(asked_at);
                    }
                    succeeds.then_some(true).ok_or(())
                };
                Lease::starting_now(LENGTH).renew_until_lost(renew).await;
                assert!(Instant::now() < last_renewed.get() + LENGTH);
            });
        }
    }
}
