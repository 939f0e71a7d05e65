//! Makes API keys, and checks them against an in-memory copy of those in the database.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::{Result, anyhow, ensure};
use sha2::{Digest, Sha256};
use tokio::time::Instant;

use super::{
    caller::{ADMIN, Caller, LOCAL, Role, allow_list},
    refreshed::{Fetched, Fetcher, RefreshSchedule, Refreshed},
};
use crate::{
    envelope::{Code, Failure},
    principal::MAX_USER_CHARS,
    store::{
        Store,
        api_keys::{ApiKeyRights, HashedApiKey},
    },
};

const KEY_PREFIX: &str = "sg_";
const MAX_NAME_CHARS: usize = 64;

/// Every replica that can reach its database refuses a key at most this long after it was revoked.
pub const REVOKED_WITHIN: Duration = Duration::from_secs(1);

/// Every open replica that can reach its database demands a key at most this long after the first one was made.
pub const CLOSED_WITHIN: Duration = Duration::from_millis(200);

/// A replica that cannot reach its database cannot learn of revocations, so after this long it accepts no stored key.
const MAX_STALENESS: Duration = Duration::from_mins(1);

/// How long a request waits for an overdue copy of the keys to be refreshed, before it uses the copy as it is.
const MAX_REFRESH_WAIT: Duration = Duration::from_millis(500);

/// Returns a new key, and the hash and hint that the database keeps in its place.
pub fn generate() -> Result<(String, HashedApiKey)> {
    let mut bytes = [0; 24];
    getrandom::fill(&mut bytes).map_err(|error| anyhow!("the system gave no random bytes: {error}"))?;
    let key = format!("{KEY_PREFIX}{}", hex::encode(bytes));
    let hashed = HashedApiKey { hash: hash(&key), hint: key[..KEY_PREFIX.len() + 6].into() };
    Ok((key, hashed))
}

/// A key has 192 random bits, so a salt or a slow hash would add nothing.
pub(super) fn hash(key: &str) -> String {
    hex::encode(Sha256::digest(key))
}

/// Validates the caller, roles, project, allow list and end user of a new key. An empty allow list allows every skill.
pub fn rights(name: &str, roles: &[Role], project: &str, allow: &[String], user: Option<&str>) -> Result<ApiKeyRights> {
    // Every OIDC caller has a `#` in its name, so refusing that character keeps the two kinds of name apart.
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
    let fits_a_header = |user: &str| {
        (1..=MAX_USER_CHARS).contains(&user.chars().count()) && user.trim() == user && !user.contains(char::is_control)
    };
    ensure!(
        user.is_none_or(fits_a_header),
        "--user takes 1 to {MAX_USER_CHARS} characters, with no control characters and no spaces at either end"
    );

    let mut roles = roles.to_vec();
    roles.sort();
    roles.dedup();
    let roles = roles.iter().map(Role::to_string).collect();
    let (allow, end_user) = (allow.to_vec(), user.map(String::from));
    Ok(ApiKeyRights { caller: name.into(), project: project.into(), roles, allow, end_user })
}

struct ActiveKey {
    caller: Caller,
    /// The end of a rotated key's grace period.
    expires_at: Option<Instant>,
}

/// Which state of the database's keys a copy was made from.
#[derive(Default, PartialEq)]
enum KeySetVersion {
    /// No key has ever been made.
    #[default]
    NeverMade,
    /// The database's stamp, which changes whenever the keys do.
    Stamped(String),
    /// The database had a stamp and has none any more, as when it is swapped for an empty one. That must not reopen a
    /// running gateway. No stamp tells of changes, so the keys are read on every fetch.
    StampLost,
}

/// The keys that worked when the database was last read.
#[derive(Default)]
struct KeySet {
    version: KeySetVersion,
    by_hash: HashMap<String, ActiveKey>,
}

impl KeySet {
    fn ever_made(&self) -> bool {
        self.version != KeySetVersion::NeverMade
    }

    fn find(&self, hash: &str) -> Option<Caller> {
        let entry = self.by_hash.get(hash)?;
        entry.expires_at.is_none_or(|expires_at| Instant::now() < expires_at).then(|| entry.caller.clone())
    }
}

struct KeySetFetcher(Store);

impl Fetcher for KeySetFetcher {
    type Value = KeySet;

    fn name(&self) -> String {
        "the API keys".into()
    }

    async fn fetch(&self, previous: Arc<KeySet>) -> Result<Arc<KeySet>> {
        // The stamp is read before the keys, so that a change between the two reads is fetched again next time.
        let version = match self.0.api_keys_stamp().await? {
            Some(stamp) => KeySetVersion::Stamped(stamp),
            None if previous.ever_made() => KeySetVersion::StampLost,
            None => KeySetVersion::NeverMade,
        };
        if version == previous.version && version != KeySetVersion::StampLost {
            return Ok(previous);
        }
        let now = Instant::now();
        let mut by_hash = HashMap::new();
        for key in self.0.api_keys(false).await? {
            let ApiKeyRights { caller, project, roles, allow, end_user } = &key.rights;
            // An allow list that does not compile was edited by hand. Only that key stops working.
            let Ok(allowed) = (!allow.is_empty()).then(|| allow_list(allow)).transpose() else {
                tracing::warn!(caller, "ignoring a key whose allow list is not valid");
                continue;
            };
            let mut caller = Caller::new(caller, project, roles.iter().filter_map(|role| role.parse().ok()), allowed);
            caller.end_user = end_user.as_deref().map(Arc::from);
            by_hash.insert(key.hashed.hash, ActiveKey { caller, expires_at: key.grace_left.map(|left| now + left) });
        }
        Ok(Arc::new(KeySet { version, by_hash }))
    }
}

/// Checks API keys against a copy of the database's, so that a request with a known key runs no query.
pub(super) struct ApiKeys {
    copy: Refreshed<KeySet>,
    database_timeout: Duration,
}

impl ApiKeys {
    pub async fn start(store: Store, database_timeout: Duration) -> Result<Self> {
        let started = Instant::now();
        let fetcher = KeySetFetcher(store);
        let key_set = fetcher.fetch(Arc::default()).await?;
        let schedule = RefreshSchedule { period: REVOKED_WITHIN / 2, min_gap: Duration::from_millis(25) };
        Ok(Self { copy: Refreshed::spawn(fetcher, schedule, key_set, Some(started)), database_timeout })
    }

    /// Whether a key has ever been made, as far as is known without waiting.
    pub fn ever_made(&self) -> bool {
        self.copy.latest().value.ever_made()
    }

    /// Whether a key has ever been made. While the database answers, a "no" is at most [`CLOSED_WITHIN`] old.
    pub async fn confirm_ever_made(&self) -> Result<bool, Failure> {
        let fetched = self.copy.latest();
        if fetched.value.ever_made() {
            return Ok(true);
        }
        // Refreshing before the copy is overdue means that steady traffic never has to wait.
        if fetched.age() > CLOSED_WITHIN / 2 {
            self.copy.request_refresh();
        }
        Ok(self.fresh_copy(CLOSED_WITHIN).await?.value.ever_made())
    }

    /// Returns the caller that a key belongs to. Fails with `store_unavailable` when the copy is too old to tell.
    pub async fn find(&self, key: &str, hash: &str) -> Result<Option<Caller>, Failure> {
        if !key.starts_with(KEY_PREFIX) {
            return Ok(None);
        }
        if let Some(caller) = self.fresh_copy(REVOKED_WITHIN).await?.value.find(hash) {
            return Ok(Some(caller));
        }
        // The key may have been made since the last fetch.
        let fetched = self.copy.refresh(self.database_timeout).await;
        if fetched.failing || fetched.age() > self.database_timeout {
            return Err(unavailable());
        }
        Ok(fetched.value.find(hash))
    }

    /// Returns the copy, after trying to refresh it if it is older than `max_age`. If that fails, the old copy serves
    /// until [`MAX_STALENESS`].
    async fn fresh_copy(&self, max_age: Duration) -> Result<Arc<Fetched<KeySet>>, Failure> {
        let mut fetched = self.copy.latest();
        if fetched.age() > max_age {
            fetched = self.copy.refresh(MAX_REFRESH_WAIT).await;
        }
        if fetched.age() > MAX_STALENESS { Err(unavailable()) } else { Ok(fetched) }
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
            assert!(rights(name, &[Role::Agent], "default", &[], None).is_err(), "{name:?}");
        }
        assert!(rights("客服-bot@shop", &[Role::Agent], "default", &[], None).is_ok());
    }

    #[tokio::test]
    async fn a_gateway_that_is_cut_off_stops_trusting_its_copy() {
        struct FailingFetcher;
        impl Fetcher for FailingFetcher {
            type Value = KeySet;
            fn name(&self) -> String {
                "nothing".into()
            }
            async fn fetch(&self, _: Arc<KeySet>) -> Result<Arc<KeySet>> {
                Err(anyhow!("down"))
            }
        }
        let find = async |key: &str, cut_off_for: Duration| {
            let by_hash = [(hash("sg_known"), ActiveKey { caller: Caller::local(), expires_at: None })].into();
            let key_set = Arc::new(KeySet { version: KeySetVersion::Stamped("1".into()), by_hash });
            let schedule = RefreshSchedule { period: REVOKED_WITHIN, min_gap: REVOKED_WITHIN };
            let copy = Refreshed::spawn(FailingFetcher, schedule, key_set, Some(Instant::now() - cut_off_for));
            let found = ApiKeys { copy, database_timeout: MAX_STALENESS }.find(key, &hash(key)).await;
            found.map(|caller| caller.is_some()).map_err(|failure| failure.code)
        };
        assert_eq!(find("sg_known", Duration::from_secs(10)).await, Ok(true));
        assert_eq!(find("sg_other", Duration::from_secs(10)).await, Err(Code::StoreUnavailable));
        assert_eq!(find("sg_known", Duration::from_secs(61)).await, Err(Code::StoreUnavailable));
    }
}
