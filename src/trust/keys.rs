//! API keys: making them, and checking them against a copy of the database's that is kept in memory.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::{Result, anyhow, ensure};
use sha2::{Digest, Sha256};
use tokio::time::Instant;

use super::{
    caller::{ADMIN, Caller, LOCAL, Role, allow_list},
    mirror::{Mirror, Pace, Reading, Source},
};
use crate::{
    envelope::{Code, Failure},
    store::{
        Store,
        api_keys::{Digested, Rights},
    },
};

const PREFIX: &str = "sg_";
const MAX_NAME_CHARS: usize = 64;

/// A gateway whose database answers has seen a revocation after this long.
pub const REVOKED_WITHIN: Duration = Duration::from_secs(1);

/// An open gateway whose database answers has seen the first key after this long.
pub const CLOSED_WITHIN: Duration = Duration::from_millis(200);

/// A gateway that is cut off cannot learn of revocations, so after this long it accepts no stored key.
const TRUSTED_FOR: Duration = Duration::from_mins(1);

/// How long a request waits for an overdue copy to be confirmed, before it makes do with it.
const PATIENCE: Duration = Duration::from_millis(500);

/// A new key, and what the database keeps of it.
pub fn generate() -> Result<(String, Digested)> {
    let mut bytes = [0; 24];
    getrandom::fill(&mut bytes).map_err(|error| anyhow!("the system gave no random bytes: {error}"))?;
    let key = format!("{PREFIX}{}", hex::encode(bytes));
    let digested = Digested { hash: hash(&key), hint: key[..PREFIX.len() + 6].into() };
    Ok((key, digested))
}

/// A key has 192 random bits, so a salt or a slow hash would add nothing.
pub(super) fn hash(key: &str) -> String {
    hex::encode(Sha256::digest(key))
}

/// Checks what a new key is to be given. No patterns means every skill.
pub fn rights(name: &str, roles: &[Role], project: &str, allow: &[String]) -> Result<Rights> {
    // Leaving out `#` keeps these names apart from those of OIDC callers.
    for (what, text) in [("caller", name), ("project", project)] {
        ensure!(
            (1..=MAX_NAME_CHARS).contains(&text.chars().count())
                && text.chars().all(|c| c.is_alphanumeric() || "-_.:@".contains(c)),
            "{text:?} cannot name a {what}: use 1 to {MAX_NAME_CHARS} letters, digits and any of - _ . : @"
        );
    }
    ensure!(
        ![LOCAL, ADMIN].contains(&name),
        "`{name}` is the name of one of the gateway's own callers; choose another"
    );
    allow_list(allow).map_err(|problem| anyhow!("--allow {problem}"))?;

    let mut roles = roles.to_vec();
    roles.sort();
    roles.dedup();
    let roles = roles.iter().map(Role::to_string).collect();
    Ok(Rights { caller: name.into(), project: project.into(), roles, allow: allow.to_vec() })
}

struct Entry {
    caller: Caller,
    /// The end of a rotated key's grace period.
    ends: Option<Instant>,
}

#[derive(Default)]
struct Ring {
    /// Changes whenever the keys do. `None` until the first is made.
    stamp: Option<String>,
    by_hash: HashMap<String, Entry>,
}

impl Ring {
    fn find(&self, hash: &str) -> Option<Caller> {
        let entry = self.by_hash.get(hash)?;
        entry.ends.is_none_or(|ends| Instant::now() < ends).then(|| entry.caller.clone())
    }
}

struct Stored(Store);

impl Source for Stored {
    type Value = Ring;

    fn name(&self) -> String {
        "the API keys".into()
    }

    async fn fetch(&self, known: Arc<Ring>) -> Result<Arc<Ring>> {
        // The stamp comes first, so that a change between the two reads is fetched again.
        let stamp = self.0.api_keys_stamp().await?;
        if stamp == known.stamp {
            return Ok(known);
        }
        let now = Instant::now();
        let mut by_hash = HashMap::new();
        for key in self.0.api_keys(false).await? {
            let Rights { caller, project, roles, allow } = &key.rights;
            // A list that does not compile was edited by hand. That key stops working, and the others go on.
            let Ok(allowed) = (!allow.is_empty()).then(|| allow_list(allow)).transpose() else {
                tracing::warn!(caller, "ignoring a key whose allow list is not valid");
                continue;
            };
            let caller = Caller::new(caller, project, roles.iter().filter_map(|role| role.parse().ok()), allowed);
            by_hash.insert(key.digested.hash, Entry { caller, ends: key.grace_left.map(|left| now + left) });
        }
        // A database that was swapped for an empty one must not reopen a running gateway.
        Ok(Arc::new(Ring { stamp: stamp.or_else(|| known.stamp.as_ref().map(|_| String::new())), by_hash }))
    }
}

pub(super) struct Keys {
    mirror: Mirror<Ring>,
    database_timeout: Duration,
}

impl Keys {
    pub async fn start(store: Store, database_timeout: Duration) -> Result<Self> {
        let started = Instant::now();
        let stored = Stored(store);
        let ring = stored.fetch(Arc::default()).await?;
        let pace = Pace { period: REVOKED_WITHIN / 2, gap: Duration::from_millis(25) };
        Ok(Self { mirror: Mirror::spawn(stored, pace, ring, Some(started)), database_timeout })
    }

    /// Whether a key has ever been made, as far as is known without waiting.
    pub fn ever_made(&self) -> bool {
        self.mirror.read().value.stamp.is_some()
    }

    /// Whether a key had been made [`CLOSED_WITHIN`] ago.
    pub async fn confirm_ever_made(&self) -> Result<bool, Failure> {
        let reading = self.mirror.read();
        if reading.value.stamp.is_some() {
            return Ok(true);
        }
        // Asking early means that steady traffic never has to wait.
        if reading.age() > CLOSED_WITHIN / 2 {
            self.mirror.hurry();
        }
        Ok(self.no_older_than(CLOSED_WITHIN).await?.value.stamp.is_some())
    }

    pub async fn find(&self, key: &str, hash: &str) -> Result<Option<Caller>, Failure> {
        if !key.starts_with(PREFIX) {
            return Ok(None);
        }
        if let Some(caller) = self.no_older_than(REVOKED_WITHIN).await?.value.find(hash) {
            return Ok(Some(caller));
        }
        // It may have been made a moment ago.
        let reading = self.mirror.reread(self.database_timeout).await;
        if reading.failing || reading.age() > self.database_timeout {
            return Err(unavailable());
        }
        Ok(reading.value.find(hash))
    }

    async fn no_older_than(&self, age: Duration) -> Result<Arc<Reading<Ring>>, Failure> {
        let mut reading = self.mirror.read();
        if reading.age() > age {
            reading = self.mirror.reread(PATIENCE).await;
        }
        if reading.age() > TRUSTED_FOR { Err(unavailable()) } else { Ok(reading) }
    }
}

fn unavailable() -> Failure {
    let message = "The gateway cannot check keys because its database is not answering. Try again in a few seconds.";
    Failure::new(Code::StoreUnavailable, message).with_retry_after(Duration::from_secs(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_cannot_take_the_name_of_another_kind_of_caller() {
        for name in ["local", "admin", "https://login.example#7", "", "a\nb"] {
            assert!(rights(name, &[Role::Agent], "default", &[]).is_err(), "{name:?}");
        }
        assert!(rights("客服-bot@shop", &[Role::Agent], "default", &[]).is_ok());
    }

    #[tokio::test]
    async fn a_gateway_that_is_cut_off_stops_trusting_its_copy() {
        struct Down;
        impl Source for Down {
            type Value = Ring;
            fn name(&self) -> String {
                "nothing".into()
            }
            async fn fetch(&self, _: Arc<Ring>) -> Result<Arc<Ring>> {
                Err(anyhow!("down"))
            }
        }
        let find = async |key: &str, cut_off_for: Duration| {
            let by_hash = [(hash("sg_known"), Entry { caller: Caller::local(), ends: None })].into();
            let ring = Arc::new(Ring { stamp: Some("1".into()), by_hash });
            let pace = Pace { period: REVOKED_WITHIN, gap: REVOKED_WITHIN };
            let mirror = Mirror::spawn(Down, pace, ring, Some(Instant::now() - cut_off_for));
            let found = Keys { mirror, database_timeout: TRUSTED_FOR }.find(key, &hash(key)).await;
            found.map(|caller| caller.is_some()).map_err(|failure| failure.code)
        };
        assert_eq!(find("sg_known", Duration::from_secs(10)).await, Ok(true));
        assert_eq!(find("sg_other", Duration::from_secs(10)).await, Err(Code::StoreUnavailable));
        assert_eq!(find("sg_known", Duration::from_secs(61)).await, Err(Code::StoreUnavailable));
    }
}
