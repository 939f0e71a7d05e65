//! Counts each upstream's writes, by which every replica knows that its cached reads are stale.

use std::{collections::BTreeSet, sync::Arc};

use sqlx::QueryBuilder;

use super::{Result, Store, dialect::Dialect};

/// The name under which a write is counted whose upstreams are not known. It stands for all of them.
pub const ANY_UPSTREAM: &str = "";

/// Each upstream that has had a write, with a number that changes with every further one.
pub type UpstreamWrites = Arc<[(String, i64)]>;

impl Store {
    /// Returns once the count is committed.
    pub async fn count_write(&self, upstreams: &[String]) -> Result<()> {
        if upstreams.is_empty() { Ok(()) } else { self.0.groups.write_counts.join(upstreams.into(), None).await }
    }

    /// The counts as they stand after this was called. Calls share the query, but never one that has begun already.
    pub async fn upstream_writes(&self) -> Result<UpstreamWrites> {
        self.0.groups.write_count_lookups.join((), None).await
    }

    pub(super) async fn count_writes(self, writes: Vec<Vec<String>>) -> Result<()> {
        let names = Vec::from_iter(BTreeSet::from_iter(writes.iter().flatten()));
        with_pool!(self, write, |pool| {
            let mut query =
                QueryBuilder::new("INSERT INTO upstream_writes AS u (upstream, writes) SELECT name, 1 FROM ");
            pool.push_list_table(&mut query, "name", &names);
            // Replicas that write the rows in the same order cannot deadlock on them.
            query.push(" named WHERE TRUE ORDER BY name ON CONFLICT (upstream) DO UPDATE SET writes = u.writes + 1");
            query.build().execute(pool).await.map(drop)
        })
    }

    pub(super) async fn look_up_write_counts(self, _askers: Vec<()>) -> Result<UpstreamWrites> {
        let sql = "SELECT upstream, writes FROM upstream_writes";
        with_pool!(self, lookup, |pool| sqlx::query_as(sql).fetch_all(pool).await.map(Arc::from))
    }
}
