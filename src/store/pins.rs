//! Stores the definitions that the members of remote collections serve with.

use std::collections::{BTreeSet, HashMap};

use serde_json::json;

use super::{
    Result, Store,
    dialect::Dialect,
    events::{NewEvent, append_event},
};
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
    /// The pins that later ones have replaced, with their names.
    pub replaced: Vec<(String, JsonText)>,
}

/// What is known of a source while it is away.
#[derive(PartialEq)]
pub struct LastAnswer {
    /// The hash of the `from` whose source gave it.
    pub source: String,
    /// The names that have a pin and were not in it.
    pub withdrawn: BTreeSet<String>,
}

impl Store {
    pub async fn pins_version(&self, collection: &PinnedCollection) -> Result<Option<i64>> {
        const SQL: &str = "SELECT version FROM pinned_collections WHERE collection = $1 AND format = $2";
        with_pool!(self, read, |pool| {
            sqlx::query_scalar(SQL).bind(&collection.name).bind(collection.format).fetch_optional(pool).await
        })
    }

    pub async fn last_answer(&self, collection: &PinnedCollection) -> Result<Option<LastAnswer>> {
        const SQL: &str = "SELECT source, withdrawn FROM pinned_collections
            WHERE collection = $1 AND format = $2 AND source IS NOT NULL";
        let row: Option<(String, String)> = with_pool!(self, read, |pool| {
            sqlx::query_as(SQL).bind(&collection.name).bind(collection.format).fetch_optional(pool).await
        })?;
        Ok(row.map(|(source, names)| LastAnswer { source, withdrawn: names.lines().map(String::from).collect() }))
    }

    pub async fn set_last_answer(&self, collection: &PinnedCollection, answer: &LastAnswer) -> Result<()> {
        const SQL: &str =
            "UPDATE pinned_collections SET source = $3, withdrawn = $4 WHERE collection = $1 AND format = $2";
        let names = String::from_iter(answer.withdrawn.iter().flat_map(|name| [name, "\n"]));
        with_pool!(self, write, |pool| {
            let update = sqlx::query(SQL).bind(&collection.name).bind(collection.format);
            update.bind(&answer.source).bind(&names).execute(pool).await.map(drop)
        })
    }

    /// The version is read first, so that an acceptance in between is noticed the next time.
    pub async fn pins(&self, collection: &PinnedCollection) -> Result<Pins> {
        const SQL: &str = "SELECT name, definition FROM pins WHERE collection = $1 AND format = $2 ORDER BY version";
        let mut pins = Pins { version: self.pins_version(collection).await?, ..Pins::default() };
        let rows: Vec<(String, String)> = with_pool!(self, read, |pool| {
            sqlx::query_as(SQL).bind(&collection.name).bind(collection.format).fetch_all(pool).await
        })?;
        let read = |(name, json): (String, String)| Some((name, JsonText::read(json.as_bytes(), MAX_NESTING).ok()?));
        for (name, json) in rows.into_iter().filter_map(read) {
            pins.replaced.extend(pins.by_name.insert(name.clone(), json).map(|earlier| (name, earlier)));
        }
        Ok(pins)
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
            let mut transaction = pool.transaction().await?;
            let claim = sqlx::query_scalar::<_, i64>(
                "INSERT INTO pinned_collections AS old (collection, format, version) VALUES ($1, $2, 1)
                 ON CONFLICT (collection, format) DO UPDATE SET version = old.version + 1 WHERE $3 RETURNING version",
            );
            let claim = claim.bind(&collection.name).bind(collection.format).bind(admin.is_some());
            let Some(version) = claim.fetch_optional(&mut *transaction).await? else { return Ok(()) };
            for batch in definitions.chunks(BATCH) {
                let mut insert = sqlx::QueryBuilder::new(
                    "INSERT INTO pins (collection, format, name, definition, version, accepted_by, pinned_at_ms) ",
                );
                insert.push_values(batch, |mut row, (name, definition)| {
                    row.push_bind(&collection.name)
                        .push_bind(collection.format)
                        .push_bind(*name)
                        .push_bind(*definition);
                    row.push_bind(version).push_bind(admin).push(now_ms!());
                });
                insert.build().persistent(false).execute(&mut *transaction).await?;
            }
            for (name, _) in definitions.iter().filter(|_| admin.is_some()) {
                let skill = format!("{}:{}", collection.name, name.replace(':', "_"));
                let event = NewEvent {
                    kind: "skill.accepted",
                    by: admin,
                    skill: Some(&skill),
                    project: None,
                    details: json!({}),
                };
                append_event!(transaction, &event);
            }
            transaction.commit().await
        })
    }
}
