//! Stores a cached result once, however many calls get it. The records of the others name the one that holds it.

use std::sync::Arc;

use sha2::{Digest, Sha256};
use tokio::{
    sync::{Mutex, OwnedMutexGuard},
    time::Instant,
};

use crate::{config::Retention, store::Record, task::compute};

/// How many differently masked forms of one result are remembered.
const MAX_HOLDERS: usize = 4;

/// The records that hold one cached result, newest last.
#[derive(Clone, Default)]
pub struct ResultHolders(Arc<Mutex<Vec<Holder>>>);

struct Holder {
    id: String,
    content: [u8; 32],
    /// A child's record can be masked again when its root ends, which must not change what a root's key replays.
    is_root: bool,
    stored_at: Instant,
}

pub enum ResultPlace {
    /// The record with this id holds the same result.
    Elsewhere(String),
    /// The call must store the result itself. Others with the same result wait until this is dropped.
    Here(HolderToBe),
}

pub struct HolderToBe {
    holders: OwnedMutexGuard<Vec<Holder>>,
    holder: Holder,
}

impl ResultHolders {
    /// Says where the result of a record, as it will be stored, belongs.
    pub async fn place(&self, record: &Record, retention: &Retention) -> ResultPlace {
        let parts = [Some(&record.result), record.extra.as_ref()].into_iter().flatten();
        let hash = || parts.fold(Sha256::new(), |hash, part| hash.chain_update(part.json())).finalize().into();
        let content = compute(record.size(), hash).await;
        let is_root = record.parent_id.is_none();
        // Retention spares a result that a record names, but it must not have come for it before that record exists.
        let max_age = retention.within_records(retention.results) / 2;
        let holders = self.0.clone().lock_owned().await;
        let fits = |it: &&Holder| it.content == content && it.is_root == is_root && it.stored_at.elapsed() < max_age;
        match holders.iter().find(fits) {
            Some(holder) => ResultPlace::Elsewhere(holder.id.clone()),
            None => {
                let holder = Holder { id: record.id.clone(), content, is_root, stored_at: Instant::now() };
                ResultPlace::Here(HolderToBe { holders, holder })
            }
        }
    }
}

impl HolderToBe {
    /// Call this once the record is committed.
    pub fn confirm(mut self) {
        if self.holders.len() == MAX_HOLDERS {
            self.holders.remove(0);
        }
        self.holders.push(self.holder);
    }
}
