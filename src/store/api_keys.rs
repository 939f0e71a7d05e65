//! Stores API keys, as hashes.
//!
//! The *stamp* is a value that tells replicas when to read the keys again. Every change first replaces it, so its row
//! lock also puts concurrent changes in order.

use std::time::Duration;

use chrono::{DateTime, Utc};
use serde_json::{Value, json};
use uuid::Uuid;

use super::{
    Result, Store,
    dialect::Dialect,
    events::{NewEvent, append_event},
    values::{from_unix_ms, millis},
};

const REPLACE_STAMP: &str =
    "INSERT INTO api_keys_stamp (id, stamp) VALUES (1, $1) ON CONFLICT (id) DO UPDATE SET stamp = excluded.stamp";

/// What the database keeps of a key.
pub struct HashedApiKey {
    pub hash: String,
    /// The key's first characters, by which a person can tell it from others.
    pub hint: String,
}

/// Who a key stands for, and what it may do.
pub struct ApiKeyRights {
    pub caller: String,
    pub project: String,
    pub roles: Vec<String>,
    /// The skills that the key may call. An empty list allows every skill.
    pub allow: Vec<String>,
    /// The end user whom the key's caller is, if it is one.
    pub end_user: Option<String>,
}

pub struct ApiKey {
    pub hashed: HashedApiKey,
    pub rights: ApiKeyRights,
    pub created_at: DateTime<Utc>,
    /// How much longer a rotated key works.
    pub grace_left: Option<Duration>,
    pub revoked: bool,
}

#[derive(sqlx::FromRow)]
struct ApiKeyRow {
    hash: String,
    hint: String,
    caller: String,
    project: String,
    roles: String,
    allow: String,
    end_user: Option<String>,
    created_at_ms: i64,
    grace_left_ms: Option<i64>,
    revoked_at_ms: Option<i64>,
}

impl ApiKeyRow {
    fn parse(self) -> sqlx::Result<ApiKey> {
        let list = |json: &str| serde_json::from_str(json).map_err(|error| sqlx::Error::Decode(error.into()));
        let (roles, allow) = (list(&self.roles)?, list(&self.allow)?);
        Ok(ApiKey {
            hashed: HashedApiKey { hash: self.hash, hint: self.hint },
            rights: ApiKeyRights { caller: self.caller, project: self.project, roles, allow, end_user: self.end_user },
            created_at: from_unix_ms(self.created_at_ms),
            grace_left: self.grace_left_ms.map(|left| Duration::from_millis(left.try_into().unwrap_or(0))),
            revoked: self.revoked_at_ms.is_some(),
        })
    }
}

fn key_event<'a>(kind: &'a str, by: &'a str, project: &'a str, details: Value) -> NewEvent<'a> {
    NewEvent { kind, by: Some(by), project: Some(project), skill: None, details }
}

impl Store {
    /// A value that differs after every change to the keys. There is none until the first key is made.
    pub async fn api_keys_stamp(&self) -> Result<Option<String>> {
        with_pool!(self, read, |pool| sqlx::query_scalar("SELECT stamp FROM api_keys_stamp").fetch_optional(pool).await)
    }

    /// The keys that work, and with `include_ended` also those that were revoked or whose grace period is over.
    pub async fn api_keys(&self, include_ended: bool) -> Result<Vec<ApiKey>> {
        with_pool!(self, read, |pool| {
            let query = sqlx::query_as(concat!(
                "SELECT hash, hint, caller, project, roles, allow, end_user, created_at_ms, revoked_at_ms,
                 ends_at_ms - ",
                now_ms!(),
                " AS grace_left_ms FROM api_keys
                 WHERE $1 OR (revoked_at_ms IS NULL AND (ends_at_ms IS NULL OR ends_at_ms > ",
                now_ms!(),
                ")) ORDER BY caller, created_at_ms"
            ));
            query.bind(include_ended).fetch_all(pool).await?.into_iter().map(ApiKeyRow::parse).collect()
        })
    }

    /// Stores a caller's key. Returns false if the caller has one already. Here and below, `by` is who does it.
    pub async fn create_api_key(&self, key: &HashedApiKey, rights: &ApiKeyRights, by: &str) -> Result<bool> {
        let list = |items: &[String]| Value::from(items).to_string();
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            sqlx::query(REPLACE_STAMP).bind(Uuid::now_v7().to_string()).execute(&mut *transaction).await?;
            let query = sqlx::query(concat!(
                "INSERT INTO api_keys (hash, hint, caller, current_for, project, roles, allow, end_user, created_at_ms)
                 VALUES ($1, $2, $3, $3, $4, $5, $6, $7, ",
                now_ms!(),
                ") ON CONFLICT (current_for) DO NOTHING"
            ));
            let query = query.bind(&key.hash).bind(&key.hint).bind(&rights.caller).bind(&rights.project);
            let query = query.bind(list(&rights.roles)).bind(list(&rights.allow)).bind(&rights.end_user);
            let is_created = query.execute(&mut *transaction).await?.rows_affected() == 1;
            if is_created {
                let ApiKeyRights { caller, project, roles, allow, end_user } = rights;
                let details = json!({"name": caller, "roles": roles, "allow": allow, "user": end_user});
                append_event!(transaction, &key_event("key.created", by, project, details));
            }
            transaction.commit().await.map(|()| is_created)
        })
    }

    /// Gives the caller's rights to `key`. None of its earlier keys outlasts `grace`. Returns false if it has no key.
    pub async fn rotate_api_key(&self, caller: &str, key: &HashedApiKey, grace: Duration, by: &str) -> Result<bool> {
        let grace_ms = millis(grace);
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            sqlx::query(REPLACE_STAMP).bind(Uuid::now_v7().to_string()).execute(&mut *transaction).await?;
            let current =
                sqlx::query_as::<_, (String, String)>("SELECT hash, project FROM api_keys WHERE current_for = $1");
            let Some((current, project)) = current.bind(caller).fetch_optional(&mut *transaction).await? else {
                return Ok(false);
            };
            let end = sqlx::query(concat!(
                "UPDATE api_keys SET current_for = NULL, ends_at_ms = $2 + ",
                now_ms!(),
                " WHERE caller = $1 AND revoked_at_ms IS NULL AND (ends_at_ms IS NULL OR ends_at_ms > $2 + ",
                now_ms!(),
                ")"
            ));
            end.bind(caller).bind(grace_ms).execute(&mut *transaction).await?;
            let insert = sqlx::query(concat!(
                "INSERT INTO api_keys (hash, hint, caller, current_for, project, roles, allow, end_user, created_at_ms)
                 SELECT $1, $2, caller, caller, project, roles, allow, end_user, ",
                now_ms!(),
                " FROM api_keys WHERE hash = $3"
            ));
            insert.bind(&key.hash).bind(&key.hint).bind(current).execute(&mut *transaction).await?;
            let details = json!({"name": caller, "grace_ms": grace_ms});
            append_event!(transaction, &key_event("key.rotated", by, &project, details));
            transaction.commit().await?;
            Ok(true)
        })
    }

    /// Ends all of the caller's keys, also those in a grace period. Returns false if it never had one.
    pub async fn revoke_api_keys(&self, caller: &str, by: &str) -> Result<bool> {
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            sqlx::query(REPLACE_STAMP).bind(Uuid::now_v7().to_string()).execute(&mut *transaction).await?;
            let current = sqlx::query_scalar::<_, String>("SELECT project FROM api_keys WHERE current_for = $1");
            if let Some(project) = current.bind(caller).fetch_optional(&mut *transaction).await? {
                append_event!(transaction, &key_event("key.revoked", by, &project, json!({"name": caller})));
            }
            let revoke = sqlx::query(concat!(
                "UPDATE api_keys SET current_for = NULL, revoked_at_ms = coalesce(revoked_at_ms, ",
                now_ms!(),
                ") WHERE caller = $1"
            ));
            // Returning rolls the stamp back. Otherwise a mistyped name would make a gateway that has no keys demand
            // one.
            if revoke.bind(caller).execute(&mut *transaction).await?.rows_affected() == 0 {
                return Ok(false);
            }
            transaction.commit().await?;
            Ok(true)
        })
    }
}
