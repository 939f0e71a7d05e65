//! Stores which replicas are running, and which revision of each skill they serve.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::{Result, Store, values::from_unix_ms};

/// How often a replica says that it is alive. After three silent periods it is no longer listed.
pub const HEARTBEAT: Duration = Duration::from_secs(10);
pub(super) const MAX_SILENCE_MS: i64 = 3 * HEARTBEAT.as_millis() as i64;

/// Which revision of a skill a replica serves, and the status of the skill there.
#[derive(Serialize, Deserialize)]
pub struct ServedSkill {
    pub revision: Option<String>,
    pub status: String,
}

/// What one running replica serves.
#[derive(Serialize, ToSchema)]
pub struct ReplicaState {
    pub replica: String,
    pub revision: Option<String>,
    /// The skill's status there, or `absent`.
    pub status: String,
    pub seen_at: DateTime<Utc>,
}

impl Store {
    /// Stores what a replica serves. One row holds it all, so a reload is one write however many skills it changed.
    pub async fn announce_replica(&self, replica: &str, skills: &BTreeMap<&str, ServedSkill>) -> Result<()> {
        let skills = serde_json::to_string(skills).expect("text keys and values always serialize");
        with_pool!(self, write, |pool| {
            let upsert = sqlx::query(concat!(
                "INSERT INTO replicas (name, skills, seen_ms) VALUES ($1, $2, ",
                now_ms!(),
                ") ON CONFLICT (name) DO UPDATE SET skills = excluded.skills, seen_ms = excluded.seen_ms"
            ));
            upsert.bind(replica).bind(&skills).execute(pool).await.map(drop)
        })
    }

    /// Records a replica's heartbeat. Returns false if the replica is not listed, and must announce itself again.
    pub async fn renew_replica(&self, replica: &str) -> Result<bool> {
        with_pool!(self, write, |pool| {
            let update = sqlx::query(concat!("UPDATE replicas SET seen_ms = ", now_ms!(), " WHERE name = $1"));
            Ok(update.bind(replica).execute(pool).await?.rows_affected() == 1)
        })
    }

    pub async fn remove_replica(&self, replica: &str) -> Result<()> {
        const SQL: &str = "DELETE FROM replicas WHERE name = $1";
        with_pool!(self, write, |pool| sqlx::query(SQL).bind(replica).execute(pool).await.map(drop))
    }

    /// The revision and the status of this skill on each running replica.
    pub async fn replica_states(&self, skill: &str) -> Result<Vec<ReplicaState>> {
        let rows: Vec<(String, String, i64)> = with_pool!(self, read, |pool| {
            let select = sqlx::query_as(concat!(
                "SELECT name, skills, seen_ms FROM replicas WHERE seen_ms >= ",
                now_ms!(),
                " - $1 ORDER BY name"
            ));
            select.bind(MAX_SILENCE_MS).fetch_all(pool).await
        })?;
        let state = |(replica, skills, seen_ms): (String, String, i64)| {
            let skills: HashMap<String, &RawValue> = serde_json::from_str(&skills).unwrap_or_default();
            let served = skills.get(skill).and_then(|served| serde_json::from_str(served.get()).ok());
            let ServedSkill { revision, status } =
                served.unwrap_or(ServedSkill { revision: None, status: "absent".into() });
            ReplicaState { replica, revision, status, seen_at: from_unix_ms(seen_ms) }
        };
        Ok(rows.into_iter().map(state).collect())
    }
}
