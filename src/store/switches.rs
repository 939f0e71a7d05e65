//! Stores the *switches* that admins set on skills: which are disabled, and which serve a pinned revision.

use chrono::{DateTime, Utc};
use serde::Serialize;
use serde_json::json;
use utoipa::ToSchema;

use super::{
    Result, Store,
    dialect::Dialect,
    events::{NewEvent, append_event},
    revisions::KeptRevision,
    values::{from_unix_ms, storable},
};

/// Every change of a switch begins by replacing this value. Replicas poll it, and it puts racing changes in an order.
const NEW_STAMP: &str = "INSERT INTO shared_values (name, value) VALUES ('switches_stamp', $1)
                         ON CONFLICT (name) DO UPDATE SET value = excluded.value";

#[derive(Default)]
pub struct Switches {
    /// It differs after every change.
    pub stamp: Option<String>,
    pub disabled: Vec<Disablement>,
    pub pinned: Vec<PinnedRevision>,
}

/// Who has set a switch, when and why.
#[derive(Debug, Clone, PartialEq, Serialize, ToSchema)]
pub struct SetBy {
    pub by: String,
    pub reason: Option<String>,
    pub at: DateTime<Utc>,
}

#[derive(Debug, Clone, PartialEq, Serialize, ToSchema)]
pub struct Disablement {
    /// The skill, or its collection if all of that is disabled.
    pub name: String,
    #[serde(flatten)]
    pub set: SetBy,
}

#[derive(Debug, Clone, PartialEq, Serialize, ToSchema)]
pub struct PinnedRevision {
    #[serde(flatten)]
    pub kept: KeptRevision,
    /// The callers who get the newest revision instead.
    pub except: Vec<String>,
    #[serde(flatten)]
    pub set: SetBy,
}

/// An admin's change of the switches of a skill or a collection.
#[derive(Clone, Copy)]
pub struct SwitchChange<'a> {
    pub name: &'a str,
    pub admin: &'a str,
    pub reason: Option<&'a str>,
}

impl<'a> SwitchChange<'a> {
    fn event(self, kind: &'a str, mut details: serde_json::Value) -> NewEvent<'a> {
        details["reason"] = self.reason.into();
        NewEvent { kind, by: Some(self.admin), skill: Some(self.name), details, ..NewEvent::default() }
    }
}

fn new_stamp() -> String {
    uuid::Uuid::now_v7().to_string()
}

impl Store {
    pub async fn switches_stamp(&self) -> Result<Option<String>> {
        const SQL: &str = "SELECT value FROM shared_values WHERE name = 'switches_stamp'";
        with_pool!(self, lookup, |pool| sqlx::query_scalar(SQL).fetch_optional(pool).await)
    }

    /// The stamp is read first, so that a change in between is noticed the next time.
    pub async fn switches(&self) -> Result<Switches> {
        const DISABLED: &str = "SELECT name, done_by, reason, at_ms FROM disabled_skills";
        const PINNED: &str =
            "SELECT name, revision, digest, member, except_callers, done_by, reason, at_ms FROM pinned_revisions";
        let stamp = self.switches_stamp().await?;
        let (disabled, pinned): (Vec<_>, Vec<_>) = with_pool!(self, lookup, |pool| {
            Ok((sqlx::query_as(DISABLED).fetch_all(pool).await?, sqlx::query_as(PINNED).fetch_all(pool).await?))
        })?;
        let set = |by, reason, at_ms| SetBy { by, reason, at: from_unix_ms(at_ms) };
        let disablement = |(name, by, reason, at_ms)| Disablement { name, set: set(by, reason, at_ms) };
        let pin = |(name, revision, digest, member, except, by, reason, at_ms): (_, _, _, _, String, _, _, _)| {
            let (kept, except) = (KeptRevision { name, revision, digest, member }, serde_json::from_str(&except));
            PinnedRevision { kept, except: except.unwrap_or_default(), set: set(by, reason, at_ms) }
        };
        Ok(Switches {
            stamp,
            disabled: disabled.into_iter().map(disablement).collect(),
            pinned: pinned.into_iter().map(pin).collect(),
        })
    }

    /// A skill that is disabled already keeps who did it first, and why.
    pub async fn disable_skill(&self, change: SwitchChange<'_>) -> Result<()> {
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            sqlx::query(NEW_STAMP).bind(new_stamp()).execute(&mut *transaction).await?;
            let insert = sqlx::query(concat!(
                "INSERT INTO disabled_skills (name, done_by, reason, at_ms) VALUES ($1, $2, $3, ",
                now_ms!(),
                ") ON CONFLICT DO NOTHING"
            ));
            let insert = insert.bind(change.name).bind(change.admin).bind(change.reason.map(storable));
            if insert.execute(&mut *transaction).await?.rows_affected() > 0 {
                append_event!(transaction, &change.event("skill.disabled", json!({})));
            }
            transaction.commit().await
        })
    }

    pub async fn enable_skill(&self, change: SwitchChange<'_>) -> Result<()> {
        self.clear_switches("DELETE FROM disabled_skills WHERE name = $1", &[change.name], "skill.enabled", change)
            .await
    }

    /// `names` are the skill, or the members of the collection, that the change names.
    pub async fn unpin_revisions(&self, change: SwitchChange<'_>, names: &[&str]) -> Result<()> {
        self.clear_switches("DELETE FROM pinned_revisions WHERE name = $1", names, "skill.unpinned", change).await
    }

    async fn clear_switches(
        &self,
        delete: &'static str,
        names: &[&str],
        kind: &str,
        change: SwitchChange<'_>,
    ) -> Result<()> {
        with_pool!(self, write, |pool| {
            let (mut transaction, mut deleted) = (pool.transaction().await?, 0);
            sqlx::query(NEW_STAMP).bind(new_stamp()).execute(&mut *transaction).await?;
            for name in names {
                deleted += sqlx::query(delete).bind(name).execute(&mut *transaction).await?.rows_affected();
            }
            if deleted > 0 {
                append_event!(transaction, &change.event(kind, json!({})));
            }
            transaction.commit().await
        })
    }

    /// Pins revisions that have the same files, of which the first is the one that the admin has named. Returns false if
    /// those files have just been deleted.
    pub async fn pin_revisions(
        &self,
        change: SwitchChange<'_>,
        revisions: &[KeptRevision],
        except: &[String],
    ) -> Result<bool> {
        let (named, except_json) = (&revisions[0], json!(except).to_string());
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            sqlx::query(NEW_STAMP).bind(new_stamp()).execute(&mut *transaction).await?;
            // Marking the archive as used makes a collection that is under way spare it.
            let mark =
                sqlx::query(concat!("UPDATE archives SET used_ms = ", now_ms!(), " WHERE digest = $1 AND complete"));
            if mark.bind(&named.digest).execute(&mut *transaction).await?.rows_affected() == 0 {
                return Ok(false);
            }
            for KeptRevision { name, revision, digest, member } in revisions {
                let upsert = sqlx::query(concat!(
                    "INSERT INTO pinned_revisions (name, revision, digest, member, except_callers, done_by, reason, at_ms)
                     VALUES ($1, $2, $3, $4, $5, $6, $7, ",
                    now_ms!(),
                    ") ON CONFLICT (name) DO UPDATE SET revision = $2, digest = $3, member = $4, except_callers = $5,
                       done_by = $6, reason = $7, at_ms = excluded.at_ms"
                ));
                let upsert = upsert.bind(name).bind(revision).bind(digest).bind(member).bind(&except_json);
                upsert.bind(change.admin).bind(change.reason.map(storable)).execute(&mut *transaction).await?;
            }
            let details = json!({"revision": named.revision, "except": except});
            append_event!(transaction, &change.event("skill.pinned", details));
            transaction.commit().await.map(|()| true)
        })
    }
}
