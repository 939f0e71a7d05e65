//! Remembers a conversation's sensitive values for a while, so that they can be masked in its later requests. Agents
//! route the same request again after each call, and it may hold a value that the call showed to be sensitive.

use std::{collections::BTreeSet, time::Duration};

use moka::sync::Cache;

use crate::store::{erasure::EndUser, questions::Asker};

const REMEMBERED_FOR: Duration = Duration::from_hours(1);
const VALUES_PER_CONVERSATION: usize = 32;
const MAX_BYTES: u64 = 8 << 20;
/// An estimate of the memory that an entry takes beside its values.
const OVERHEAD_BYTES: usize = 400;

/// The sensitive values of each asker, newest first. They are only ever kept in this replica's memory.
pub struct RecentSensitive(Cache<Asker, Vec<String>>);

impl RecentSensitive {
    pub fn new() -> Self {
        let weigh = |_: &_, values: &Vec<String>| {
            u32::try_from(values.iter().map(String::len).sum::<usize>() + OVERHEAD_BYTES).unwrap_or(u32::MAX)
        };
        Self(Cache::builder().max_capacity(MAX_BYTES).weigher(weigh).time_to_live(REMEMBERED_FOR).build())
    }

    /// Adds values, and forgets the oldest beyond [`VALUES_PER_CONVERSATION`].
    pub fn remember(&self, asker: &Asker, values: &BTreeSet<String>) {
        self.0.entry_by_ref(asker).and_upsert_with(|known| {
            let older = known.into_iter().flat_map(|known| known.into_value()).filter(|value| !values.contains(value));
            values.iter().cloned().chain(older).take(VALUES_PER_CONVERSATION).collect()
        });
    }

    pub fn forget(&self, user: &EndUser) {
        let is_users =
            |asker: &Asker| asker.project == user.project && asker.on_behalf_of.as_ref() == Some(&user.on_behalf_of);
        self.0.iter().filter(|(asker, _)| is_users(asker)).for_each(|(asker, _)| self.0.invalidate(&*asker));
        self.0.run_pending_tasks();
    }

    pub fn of(&self, asker: &Asker) -> Vec<String> {
        self.0.get(asker).unwrap_or_default()
    }
}
