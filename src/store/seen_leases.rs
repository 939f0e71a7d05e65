//! Decides when another gateway's lease has lapsed.
//!
//! No wall clock decides it, since a wall clock can step. Each renewal changes the lease's value, and a lease has
//! lapsed once this replica has seen the same value for the lease's whole length, on its own monotonic clock.

use std::collections::HashMap;

use tokio::time::Instant;

use super::values::millis;

/// When this replica first saw each running call's lease with its present value, by the call's id and that value.
#[derive(Default)]
pub struct SeenLeases(HashMap<(String, i64), Instant>);

/// The lease of a running call, as the database holds it.
#[derive(sqlx::FromRow)]
pub(super) struct RunningLease {
    pub id: String,
    pub possible_write: bool,
    /// The value that each renewal changes. It is only compared with itself, never with a clock.
    pub lease_ends_ms: i64,
    /// The lease's length.
    pub lease_ms: i64,
}

impl SeenLeases {
    /// Takes in all the leases that are running at `now`, forgets any others, and returns those that have lapsed.
    pub(super) fn observe(&mut self, mut running: Vec<RunningLease>, now: Instant) -> Vec<RunningLease> {
        let before = std::mem::take(&mut self.0);
        running.retain(|lease| {
            let id_and_value = (lease.id.clone(), lease.lease_ends_ms);
            let first_seen = before.get(&id_and_value).copied().unwrap_or(now);
            self.0.insert(id_and_value, first_seen);
            millis(now - first_seen) >= lease.lease_ms
        });
        running
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    const NONE: [&str; 0] = [];

    /// A call's id, its lease's value, and its lease's length in milliseconds.
    type Lease<'a> = (&'a str, i64, i64);

    fn lapsed_at(seen: &mut SeenLeases, now: Instant, leases: &[Lease]) -> Vec<String> {
        let running = leases.iter().map(|&(id, lease_ends_ms, lease_ms)| RunningLease {
            id: id.into(),
            possible_write: true,
            lease_ends_ms,
            lease_ms,
        });
        seen.observe(running.collect(), now).into_iter().map(|lease| lease.id).collect()
    }

    async fn lapsed_after(seen: &mut SeenLeases, wait_ms: u64, leases: &[Lease<'_>]) -> Vec<String> {
        tokio::time::advance(Duration::from_millis(wait_ms)).await;
        lapsed_at(seen, Instant::now(), leases)
    }

    #[tokio::test(start_paused = true)]
    async fn a_lease_lapses_after_exactly_its_length_and_stays_lapsed_until_it_is_ended() {
        let (seen, leases) = (&mut SeenLeases::default(), &[("a", 7, 1000)]);
        assert_eq!(lapsed_after(seen, 0, leases).await, NONE);
        assert_eq!(lapsed_after(seen, 999, leases).await, NONE);
        assert_eq!(lapsed_after(seen, 1, leases).await, ["a"]);
        assert_eq!(lapsed_after(seen, 1, leases).await, ["a"]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_lease_counts_from_its_first_sighting_whatever_time_its_value_names() {
        let (seen, leases) = (&mut SeenLeases::default(), &[("past", 1, 1000), ("future", i64::MAX, 1000)]);
        assert_eq!(lapsed_after(seen, 60_000, leases).await, NONE);
        assert_eq!(lapsed_after(seen, 1000, leases).await, ["past", "future"]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_renewal_starts_the_count_again_even_after_a_long_outage() {
        let seen = &mut SeenLeases::default();
        assert_eq!(lapsed_after(seen, 0, &[("a", 7, 1000)]).await, NONE);
        assert_eq!(lapsed_after(seen, 60_000, &[("a", 8, 1000)]).await, NONE);
        assert_eq!(lapsed_after(seen, 999, &[("a", 8, 1000)]).await, NONE);
        assert_eq!(lapsed_after(seen, 1, &[("a", 8, 1000)]).await, ["a"]);
    }

    #[tokio::test(start_paused = true)]
    async fn each_lease_has_its_own_start_and_length() {
        let (seen, leases) = (&mut SeenLeases::default(), [("short", 7, 1000), ("long", 7, 3000), ("late", 7, 1000)]);
        assert_eq!(lapsed_after(seen, 0, &leases[..2]).await, NONE);
        assert_eq!(lapsed_after(seen, 1000, &leases).await, ["short"]);
        assert_eq!(lapsed_after(seen, 1000, &leases[1..]).await, ["late"]);
        assert_eq!(lapsed_after(seen, 1000, &leases[1..2]).await, ["long"]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_call_that_has_ended_is_forgotten() {
        let seen = &mut SeenLeases::default();
        assert_eq!(lapsed_after(seen, 0, &[("a", 7, 1000)]).await, NONE);
        assert_eq!(lapsed_after(seen, 5000, &[]).await, NONE);
        assert!(seen.0.is_empty());
    }

    #[derive(Debug, Clone)]
    enum Event {
        Wait(u64),
        /// The holder of this call starts it, or renews its lease.
        Renew(usize),
        End(usize),
        Observe,
    }

    /// The calls of the property test, with the lengths of their leases in milliseconds.
    const CALLS: [(&str, i64); 3] = [("a", 2), ("b", 5), ("c", 9)];

    /// What really happened to one running call, of which the replica sees only the value.
    #[derive(Clone, Copy)]
    struct History {
        value: i64,
        renewed_at: Instant,
        first_observed_at: Option<Instant>,
    }

    fn event() -> impl Strategy<Value = Event> {
        prop_oneof![
            3 => (0..6u64).prop_map(Event::Wait),
            2 => (0..CALLS.len()).prop_map(Event::Renew),
            1 => (0..CALLS.len()).prop_map(Event::End),
            3 => Just(Event::Observe),
        ]
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_lease_never_lapses_within_its_length_of_a_renewal_and_always_does_once_seen_unchanged_for_that_long(
            events in proptest::collection::vec(event(), 0..100),
        ) {
            let (mut seen, mut now) = (SeenLeases::default(), Instant::now());
            let mut histories: [Option<History>; CALLS.len()] = Default::default();
            for (value, event) in (0..).zip(events) {
                match event {
                    Event::Wait(ms) => now += Duration::from_millis(ms),
                    Event::Renew(call) => {
                        histories[call] = Some(History { value, renewed_at: now, first_observed_at: None });
                    }
                    Event::End(call) => histories[call] = None,
                    Event::Observe => {
                        let running = CALLS.iter().zip(histories);
                        let running: Vec<_> = running.filter_map(|(&(id, ms), it)| Some((id, it?.value, ms))).collect();
                        let lapsed = lapsed_at(&mut seen, now, &running);
                        prop_assert_eq!(seen.0.len(), running.len());
                        for ((id, length_ms), history) in CALLS.into_iter().zip(&mut histories) {
                            let has_lapsed = lapsed.iter().any(|lapsed| lapsed == id);
                            let Some(history) = history else {
                                prop_assert!(!has_lapsed);
                                continue;
                            };
                            let first_observed_at = *history.first_observed_at.get_or_insert(now);
                            prop_assert!(!has_lapsed || millis(now - history.renewed_at) >= length_ms);
                            prop_assert_eq!(has_lapsed, millis(now - first_observed_at) >= length_ms);
                        }
                    }
                }
            }
        }
    }
}
