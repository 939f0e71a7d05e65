//! Leases: a running claim stays its gateway's only while the gateway keeps renewing it.
//!
//! A replica that ends a lease counts its length from when it saw the last renewal. This side counts from before it
//! asked for that renewal, and stops short of the full length, so it gives up first.

use std::{sync::Mutex, time::Duration};

use tokio::time::{Instant, sleep, timeout_at};

use crate::store::{SeenLeases, Store};

/// The part of a lease that a skill may run in. The rest is for killing it, and for clocks that differ in speed.
const USABLE: f64 = 0.8;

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

    /// Renews the lease for as long as it can, and returns when the skill has to be killed.
    pub async fn keep(&self, store: &Store, id: &str) {
        let mut pause = self.length / 4;
        loop {
            let renewal = timeout_at(self.usable_until(), async {
                sleep(pause).await;
                (Instant::now(), Box::pin(store.renew(id, self.length)).await)
            });
            match renewal.await {
                Ok((asked, Ok(true))) => {
                    *self.usable_until.lock().unwrap() = asked + self.length.mul_f64(USABLE);
                    pause = self.length / 4;
                }
                Ok((_, Err(_))) => pause = self.length / 20,
                Ok((_, Ok(false))) | Err(_) => break,
            }
        }
        *self.usable_until.lock().unwrap() = Instant::now();
        // A gateway that was frozen may have the skill's result waiting in its pipe. That still settles the call.
        sleep(Duration::from_millis(50)).await;
    }
}

/// Every replica looks for the leases of gateways that are gone.
pub async fn end_lapsed(store: Store, lease: Duration) {
    let mut seen = SeenLeases::default();
    loop {
        for record in store.end_lapsed_leases(&mut seen, lease).await.unwrap_or_default() {
            tracing::warn!(
                invocation_id = record.id,
                skill = record.skill,
                in_doubt = record.in_doubt,
                "a lease ended"
            );
        }
        sleep((lease / 4).min(Duration::from_secs(1))).await;
    }
}
