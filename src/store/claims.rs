//! Claims: a call's hold on its key, its skill's lock and its approval, from before it runs until it is recorded.
//!
//! Unique indexes decide every race. Each transaction here is short, and safe to repeat when its commit went
//! unanswered, except `claim`, which `finish` undoes.

use std::{sync::Arc, time::Duration};

use super::{
    Attachment, DerivedKey, Finding, Key, PlainKey, Record, Result, Store, TurnKey,
    dialect::Dialect,
    groups::Keyed,
    millis,
    row::{Cell, Encoded, LEASE},
    storable,
    write::write_alone,
};

pub struct Claim<'a> {
    pub record: &'a Record,
    /// The record's approval, if it has one. A step's was spent by its pipeline.
    pub spends_approval: bool,
    pub key: Option<&'a Key>,
    pub derived_key: Option<&'a DerivedKey>,
    /// The key of the turn that this call is part of.
    pub turn: Option<&'a TurnKey>,
    /// The skill, if it runs one call at a time.
    pub lock: Option<&'a str>,
    pub possible_write: bool,
    pub lease: Duration,
}

pub enum Claimed {
    Yes,
    /// Claimed, as a retry of a write that had no effect. It must be forwarded under this key, as that one was.
    Retry(String),
    KeyTaken,
    /// The turn's key belongs to other calls.
    OtherTurn,
    Locked,
    ApprovalGone,
}

/// How a call ended, as far as its keys and its approval care. `key_endings.rs` has a table of what each does.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Ending {
    /// A read succeeded or a write took effect.
    Kept,
    /// A write said that it failed for good.
    Failed,
    /// A write raised or exited, so it may have sent its request first.
    BrokeOff,
    /// As `Failed`, for a write whose client sends no keys.
    Forgotten,
    /// A write failed and may be tried again.
    Declined,
    InDoubt,
    /// A read failed or nothing was written.
    Freed,
    /// The skill never started, so its approval can be used again too.
    Undone,
}

pub struct Finished {
    /// False if an admin resolved the call first.
    pub recorded: bool,
    /// Whether another replica is waiting for the skill's lock.
    pub lock_wanted: bool,
}

/// A claimed call's last record, encoded once however often it has to be written.
pub struct Closing {
    pub(super) id: String,
    pub(super) row: Arc<Encoded>,
    pub(super) attachments: Vec<Attachment>,
    pub(super) key_id: Option<String>,
    pub(super) derived_key_id: Option<String>,
    pub(super) forwarded_key: Option<String>,
    approval_id: Option<String>,
    pub(super) ending: Ending,
}

impl Closing {
    pub fn new(record: &Record, mut attachments: Vec<Attachment>, ending: Ending) -> Self {
        Self {
            id: record.id.clone(),
            row: Arc::new(Encoded::new(record, &mut attachments)),
            attachments,
            key_id: record.key_id.clone(),
            derived_key_id: record.derived_key_id.clone(),
            forwarded_key: record.forwarded_key.clone(),
            approval_id: record.approval.as_ref().map(|approval| approval.id.clone()),
            ending,
        }
    }
}

/// Applies a `Closing` inside a transaction. False if the call had been resolved.
macro_rules! close {
    ($store:ident, $pool:ident, $transaction:ident, $closing:ident) => {{
        let written = write_alone!($pool, $transaction, &$closing.id, &$closing.row, $closing.attachments);
        if written && $closing.ending != Ending::InDoubt {
            let usual_lifetime = millis($store.0.key_lifetime);
            if let Some(key_id) = &$closing.key_id {
                $crate::store::key_endings::end_sent_key!($transaction, $closing, key_id, usual_lifetime);
            }
            if let Some(key_id) = &$closing.derived_key_id {
                $crate::store::key_endings::end_derived_key!($transaction, $closing, key_id, usual_lifetime);
            }
        }
        written
    }};
}
pub(super) use close;

impl Claim<'_> {
    /// From its commit on, the skill may run without another word to the database.
    fn row(&self) -> Encoded {
        let mut row = Encoded::new(self.record, &mut Vec::new());
        row.set("executed", Cell::Flag(true));
        row.set("attempts", Cell::Integer(1));
        row.set("key_id", Cell::text(self.key.map(|key| &*key.id)));
        row.set("business_key_id", Cell::text(self.derived_key.map(|derived| &*derived.key.id)));
        row.set("possible_write", Cell::Flag(self.possible_write));
        row.set(LEASE, Cell::Integer(millis(self.lease)));
        row
    }
}

impl Store {
    /// Takes everything or nothing, and commits the `running` record with it.
    pub async fn claim(&self, claim: &Claim<'_>) -> Result<Claimed> {
        let (id, row) = (&claim.record.id, Arc::new(claim.row()));
        let is_usual = claim.turn.is_none()
            && claim.derived_key.is_none()
            && claim.lock.is_none()
            && claim.record.approval.is_none();
        if is_usual && self.claim_in_group(Keyed { id: id.clone(), row: row.clone(), key: claim.key.cloned() }).await? {
            return Ok(Claimed::Yes);
        }
        Box::pin(self.claim_alone(claim, &row)).await
    }

    async fn claim_alone(&self, claim: &Claim<'_>, row: &Encoded) -> Result<Claimed> {
        let id = &claim.record.id;
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            let claimed = 'claim: {
                if let Some(TurnKey { key: turn, principal }) = claim.turn {
                    // Binding the turn's key anew would revive what is left of an expired turn.
                    let sql =
                        concat!("DELETE FROM idempotency_keys AS k WHERE turn_id = $1 AND ", key_expired!(now_ms!()));
                    sqlx::query(sql).bind(&turn.id).execute(&mut *transaction).await?;
                    let sql = concat!(
                        "INSERT INTO idempotency_keys AS k (id, turn_id, fingerprint, principal, expires_at_ms)
                         VALUES ($1, $1, $2, $4, ",
                        now_ms!(),
                        " + $3)
                         ON CONFLICT (id) DO UPDATE
                         SET fingerprint = $2, principal = $4, invocation_id = NULL, turn_id = $1,
                             expires_at_ms = excluded.expires_at_ms
                         WHERE (k.fingerprint = $2 AND coalesce(k.principal, $4) = $4) OR ",
                        key_expired!(now_ms!())
                    );
                    let bind = sqlx::query(sql).bind(&turn.id).bind(&turn.fingerprint);
                    let bind = bind.bind(millis(self.0.key_lifetime)).bind(principal);
                    if bind.execute(&mut *transaction).await?.rows_affected() == 0 {
                        break 'claim Claimed::OtherTurn;
                    }
                }
                if let Some(key) = claim.key {
                    let sql = concat!(
                        "INSERT INTO idempotency_keys AS k (id, fingerprint, invocation_id, turn_id) VALUES ($1, $2, $3, $4)
                         ON CONFLICT (id) DO UPDATE
                         SET fingerprint = $2, invocation_id = $3, turn_id = $4, expires_at_ms = NULL
                         WHERE ", key_expired!(now_ms!())
                    );
                    let take = sqlx::query(sql).bind(&key.id).bind(&key.fingerprint).bind(id);
                    let take = take.bind(claim.turn.map(|turn| &turn.key.id));
                    if take.execute(&mut *transaction).await?.rows_affected() == 0 {
                        break 'claim Claimed::KeyTaken;
                    }
                }
                let mut unspent: Option<String> = None;
                if let Some(DerivedKey { key, lifetime, replaces }) = claim.derived_key {
                    let sql = concat!(
                        "INSERT INTO idempotency_keys AS k (id, fingerprint, invocation_id, lifetime_ms) VALUES ($1, $2, $3, $4)
                         ON CONFLICT (id) DO UPDATE
                         SET fingerprint = $2, invocation_id = $3, lifetime_ms = $4, expires_at_ms = NULL, ended_at_ms = NULL,
                             replaced_id = CASE WHEN k.invocation_id = $5 THEN k.invocation_id END,
                             replaced_ended_at_ms = CASE WHEN k.invocation_id = $5 THEN k.ended_at_ms END
                         WHERE k.expires_at_ms IS NOT NULL AND (k.invocation_id = $5 OR k.expires_at_ms <= ",
                        key_now!("k", now_ms!()), " OR k.ended_at_ms + $4 <= ", key_now!("k", now_ms!()), ")"
                    );
                    let take = sqlx::query(sql).bind(&key.id).bind(&key.fingerprint).bind(id).bind(millis(*lifetime));
                    let take = take.bind(replaces.as_deref().map(storable));
                    if take.execute(&mut *transaction).await?.rows_affected() == 0 {
                        break 'claim Claimed::KeyTaken;
                    }
                    let sql = "SELECT forwarded_key FROM unspent_forwarded_keys WHERE key_id = $1";
                    unspent = sqlx::query_scalar(sql).bind(&key.id).fetch_optional(&mut *transaction).await?;
                }
                if let Some(skill) = claim.lock {
                    let sql = "INSERT INTO locks (skill, invocation_id) VALUES ($1, $2) ON CONFLICT (skill) DO NOTHING";
                    if sqlx::query(sql).bind(storable(skill)).bind(id).execute(&mut *transaction).await?.rows_affected()
                        == 0
                    {
                        break 'claim Claimed::Locked;
                    }
                }
                if let Some(approval) = claim.record.approval.as_ref().filter(|_| claim.spends_approval) {
                    let sql = concat!(
                        "UPDATE approvals SET status = 'used', open_binding = NULL, invocation_id = $2
                         WHERE id = $1 AND status = 'approved' AND expires_at_ms > ",
                        now_ms!()
                    );
                    if sqlx::query(sql).bind(&approval.id).bind(id).execute(&mut *transaction).await?.rows_affected()
                        == 0
                    {
                        break 'claim Claimed::ApprovalGone;
                    }
                }
                write_alone!(pool, transaction, id, row, [] as [Attachment; 0]);
                if let Some(forwarded_key) = &unspent {
                    let sql = "UPDATE invocations SET forwarded_key = $2 WHERE id = $1";
                    sqlx::query(sql).bind(id).bind(forwarded_key).execute(&mut *transaction).await?;
                }
                return transaction.commit().await.map(|()| unspent.map_or(Claimed::Yes, Claimed::Retry));
            };
            transaction.rollback().await.map(|()| claimed)
        })
    }

    /// The keys of the writes that were unsettled when forwarded keys became opaque. Nothing adds to them.
    pub async fn plainly_forwarded_keys(&self) -> Result<Vec<PlainKey>> {
        let sql = "SELECT key_id, fingerprint, project, on_behalf_of FROM plainly_forwarded_keys";
        let rows: Vec<_> = with_pool!(self, read, |pool| sqlx::query_as(sql).fetch_all(pool).await)?;
        let plain =
            |(id, fingerprint, project, on_behalf_of)| PlainKey { key: Key { id, fingerprint }, project, on_behalf_of };
        Ok(rows.into_iter().map(plain).collect())
    }

    /// Whether a skill's lock is held. If so, its holder learns that it is wanted.
    pub async fn is_locked(&self, skill: &str) -> Result<bool> {
        let (skill, sql) = (storable(skill), "SELECT wanted FROM locks WHERE skill = $1");
        let wanted: Option<bool> =
            with_pool!(self, lookup, |pool| sqlx::query_scalar(sql).bind(&skill).fetch_optional(pool).await)?;
        if wanted == Some(false) {
            let sql = "UPDATE locks SET wanted = TRUE WHERE skill = $1";
            with_pool!(self, write, |pool| sqlx::query(sql).bind(&skill).execute(pool).await.map(drop))?;
        }
        Ok(wanted.is_some())
    }

    /// Records the outcome and ends the claim, also when its lease has ended already. `key` and `lock` are the claim's.
    pub async fn finish(&self, closing: &Closing, key: Option<&Key>, lock: Option<&str>) -> Result<Finished> {
        let Closing { id, row, attachments, derived_key_id, ending, .. } = closing;
        let is_usual = matches!(ending, Ending::Kept | Ending::Failed | Ending::BrokeOff)
            && derived_key_id.is_none()
            && lock.is_none()
            && attachments.is_empty();
        if is_usual && self.finish_in_group(Keyed { id: id.clone(), row: row.clone(), key: key.cloned() }).await? {
            return Ok(Finished { recorded: true, lock_wanted: false });
        }
        Box::pin(self.finish_alone(closing, lock)).await
    }

    async fn finish_alone(&self, closing: &Closing, lock: Option<&str>) -> Result<Finished> {
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            // First, so that it waits for a claim whose commit is still under way.
            let recorded = close!(self, pool, transaction, closing);
            let mut wanted: Vec<bool> = Vec::new();
            if let Some(skill) = lock {
                let unlock =
                    sqlx::query_scalar("DELETE FROM locks WHERE skill = $1 AND invocation_id = $2 RETURNING wanted");
                wanted = unlock.bind(storable(skill)).bind(&closing.id).fetch_all(&mut *transaction).await?;
            }
            if let Some(approval_id) = closing.approval_id.as_ref().filter(|_| closing.ending == Ending::Undone) {
                let sql = "UPDATE approvals SET status = 'approved', open_binding = binding, invocation_id = NULL
                           WHERE id = $1 AND invocation_id = $2
                           AND NOT EXISTS (SELECT 1 FROM approvals other WHERE other.open_binding = approvals.binding)";
                sqlx::query(sql).bind(approval_id).bind(&closing.id).execute(&mut *transaction).await?;
            }
            transaction.commit().await?;
            Ok(Finished { recorded, lock_wanted: wanted.contains(&true) })
        })
    }

    /// Writes a record that an admin has resolved. False if it was no longer in doubt.
    pub async fn resolve(&self, record: &Record, finding: Finding) -> Result<bool> {
        let closing =
            Closing::new(record, Vec::new(), if finding == Finding::Applied { Ending::Kept } else { Ending::Freed });
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            // Its turn can now be posted again, and must then still replay the calls before this one.
            let sql = concat!(
                "UPDATE idempotency_keys SET expires_at_ms = ",
                now_ms!(),
                " + $2
                 WHERE id IN (SELECT turn_id FROM idempotency_keys WHERE id = $1)"
            );
            sqlx::query(sql).bind(&record.key_id).bind(millis(self.0.key_lifetime)).execute(&mut *transaction).await?;
            let take =
                sqlx::query("UPDATE invocations SET in_doubt = FALSE WHERE id = $1 AND in_doubt").bind(&record.id);
            let resolved =
                take.execute(&mut *transaction).await?.rows_affected() == 1 && close!(self, pool, transaction, closing);
            transaction.commit().await.map(|()| resolved)
        })
    }
}
