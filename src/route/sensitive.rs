//! Remembers a conversation's sensitive values for a while, since agents route the same request again after each call.

use std::{collections::BTreeSet, time::Duration};

use moka::sync::Cache;

use crate::store::questions::Asker;

const REMEMBERED_FOR: Duration = Duration::from_hours(1);
const VALUES_PER_CONVERSATION: usize = 32;
const MAX_BYTES: u64 = 8 << 20;
/// What an entry costs beside its values.
const OVERHEAD_BYTES: usize = 400;

/// By asker, newest first. They are only ever in this replica's memory.
pub struct RecentSensitive(Cache<Asker, Vec<String>>);

impl RecentSensitive {
    pub fn new() -> Self {
        let weigh = |_: &_, values: &Vec<String>| {
            u32::try_from(values.iter().map(String::len).sum::<usize>() + OVERHEAD_BYTES).unwrap_or(u32::MAX)
        };
        Self(Cache::builder().max_capacity(MAX_BYTES).weigher(weigh).time_to_live(REMEMBERED_FOR).build())
    }

    pub fn remember(&self, asker: &Asker, values: &BTreeSet<String>) {
        self.0.entry_by_ref(asker).and_upsert_with(|known| {
            let older = known.into_iter().flat_map(|known| known.into_value()).filter(|value| !values.contains(value));
            values.iter().cloned().chain(older).take(VALUES_PER_CONVERSATION).collect()
        });
    }

    pub fn of(&self, asker: &Asker) -> Vec<String> {
        self.0.get(asker).unwrap_or_default()
    }
}
