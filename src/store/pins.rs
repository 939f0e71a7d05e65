//! Stores the definitions that the members of remote collections serve with.

use std::collections::HashMap;

use super::{Result, Store};
use crate::json::{JsonText, MAX_NESTING};

/// The most rows that one statement writes.
const BATCH: usize = 200;

/// Names a collection's pins. They outlast edits of its manifest, or any edit would accept whatever had changed upstream.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct PinnedCollection {
    pub name: String,
    pub format: &'static str,
}

#[derive(Default)]
pub struct Pins {
    /// It is `None` if nothing has been pinned yet.
    pub version: Option<i64>,
    pub by_name: HashMap<String, JsonText>,
}

impl Store {
    pub async fn pins_version(&self, collection: &PinnedCollection) -> Result<Option<i64>> {
        const SQL: &str = "SELECT version FROM pinned_collections WHERE collection = $1 AND format = $2";
        with_pool!(self, read, |pool| {
            sqlx::query_scalar(SQL).bind(&collection.name).bind(collection.format).fetch_optional(pool).await
        })
    }

    /// The hash of the `from` whose source has answered last.
    pub async fn answered_source(&self, collection: &PinnedCollection) -> Result<Option<String>> {
        const SQL: &str =
            "SELECT source FROM pinned_collections WHERE collection = $1 AND format = $2 AND source IS NOT NULL";
        with_pool!(self, read, |pool| sqlx::query_scalar(SQL)
            .bind(&collection.name)
            .bind(collection.format)
            .fetch_optional(pool)
            .await)
    }

    pub async fn set_answered_source(&self, collection: &PinnedCollection, source: &str) -> Result<()> {
        const SQL: &str = "UPDATE pinned_collections SET source = $3 WHERE collection = $1 AND format = $2";
        with_pool!(self, write, |pool| sqlx::query(SQL)
            .bind(&collection.name)
            .bind(collection.format)
            .bind(source)
            .execute(pool)
            .await
            .map(drop))
    }

    /// The version is read first, so that an acceptance in between is noticed the next time.
    pub async fn pins(&self, collection: &PinnedCollection) -> Result<Pins> {
        const SQL: &str = "SELECT name, definition FROM pins WHERE collection = $1 AND format = $2";
        let version = self.pins_version(collection).await?;
        let rows: Vec<(String, String)> = with_pool!(self, read, |pool| {
            sqlx::query_as(SQL).bind(&collection.name).bind(collection.format).fetch_all(pool).await
        })?;
        let read = |(name, json): (String, String)| Some((name, JsonText::read(json.as_bytes(), MAX_NESTING).ok()?));
        Ok(Pins { version, by_name: rows.into_iter().filter_map(read).collect() })
    }

    /// Pins definitions that an admin has accepted. With no admin they are the first list, which is pinned only if no
    /// other replica has pinned one.
    pub async fn pin(
        &self,
        collection: &PinnedCollection,
        definitions: &[(&str, &str)],
        admin: Option<&str>,
    ) -> Result<()> {
        with_pool!(self, write, |pool| {
            let mut transaction = pool.begin().await?;
            let claim = sqlx::query(
                "INSERT INTO pinned_collections AS old (collection, format, version) VALUES ($1, $2, 1)
                 ON CONFLICT (collection, format) DO UPDATE SET version = old.version + 1 WHERE $3",
            );
            let claim = claim.bind(&collection.name).bind(collection.format).bind(admin.is_some());
            if claim.execute(&mut *transaction).await?.rows_affected() == 0 {
                return Ok(());
            }
            for batch in definitions.chunks(BATCH) {
                let mut insert = sqlx::QueryBuilder::new(
                    "INSERT INTO pins (collection, format, name, definition, accepted_by, pinned_at_ms) ",
                );
                insert.push_values(batch, |mut row, (name, definition)| {
                    row.push_bind(&collection.name)
                        .push_bind(collection.format)
                        .push_bind(*name)
                        .push_bind(*definition);
                    row.push_bind(admin).push(now_ms!());
                });
                insert.push(
                    " ON CONFLICT (collection, format, name) DO UPDATE SET
                       definition = excluded.definition, accepted_by = excluded.accepted_by, pinned_at_ms = excluded.pinned_at_ms",
                );
                insert.build().persistent(false).execute(&mut *transaction).await?;
            }
            transaction.commit().await
        })
    }
}
