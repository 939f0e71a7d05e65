//! Claims: a call's hold on its key, its skill's lock and its approval, from before it runs until it is recorded.
//!
//! Unique indexes decide every race. Each transaction here is short, and safe to repeat when its commit went
//! unanswered, except `claim`, which `finish` undoes.

use std::{sync::Arc, time::Duration};

use super::{
    Attachment, Finding, Key, Record, Result, Store,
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
    pub business_key: Option<&'a Key>,
    /// The key of the turn that this call is part of.
    pub turn: Option<&'a Key>,
    /// The skill, if it runs one call at a time.
    pub lock: Option<&'a str>,
    pub possible_write: bool,
    pub lease: Duration,
}

pub enum Claimed {
    Yes,
    KeyTaken,
    /// The turn's key belongs to other calls.
    OtherTurn,
    Locked,
    ApprovalGone,
}

/// What becomes of a claim's key and approval.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Ending {
    /// The key replays this outcome until it expires.
    Kept,
    /// A write failed and may be tried again: the key that was sent replays that, and the business key is free.
    Declined,
    /// The key replays this outcome until someone resolves it.
    InDoubt,
    /// A read failed, so the key can be used again.
    Freed,
    /// The skill never started, so the key and the approval can be used again.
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
    key_id: Option<String>,
    business_key_id: Option<String>,
    approval_id: Option<String>,
    ending: Ending,
}

impl Closing {
    pub fn new(record: &Record, mut attachments: Vec<Attachment>, ending: Ending) -> Self {
        Self {
            id: record.id.clone(),
            row: Arc::new(Encoded::new(record, &mut attachments)),
            attachments,
            key_id: record.key_id.clone(),
            business_key_id: record.business_key_id.clone(),
            approval_id: record.approval.as_ref().map(|approval| approval.id.clone()),
            ending,
        }
    }

    /// The keys whose call has now ended, each with whether it stays.
    pub(super) fn keys(&self) -> impl Iterator<Item = (&String, bool)> {
        let sent = self.key_id.as_ref().map(|id| (id, matches!(self.ending, Ending::Kept | Ending::Declined)));
        let business = self.business_key_id.as_ref().map(|id| (id, self.ending == Ending::Kept));
        sent.into_iter().chain(business).filter(|_| self.ending != Ending::InDoubt)
    }
}

/// Applies a `Closing` inside a transaction. False if the call had been resolved.
macro_rules! close {
    ($store:ident, $pool:ident, $transaction:ident, $closing:ident) => {{
        let written = write_alone!($pool, $transaction, &$closing.id, &$closing.row, $closing.attachments);
        for (key_id, is_kept) in $closing.keys().filter(|_| written) {
            let query = if is_kept {
                let sql = concat!(
                    "UPDATE idempotency_keys SET expires_at_ms = ",
                    now_ms!(),
                    " + $3 WHERE id = $1 AND invocation_id = $2"
                );
                sqlx::query(sql).bind(key_id).bind(&$closing.id).bind(millis($store.0.key_lifetime))
            } else {
                let sql = "DELETE FROM idempotency_keys WHERE id = $1 AND invocation_id = $2";
                sqlx::query(sql).bind(key_id).bind(&$closing.id)
            };
            query.execute(&mut *$transaction).await?;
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
        row.set("business_key_id", Cell::text(self.business_key.map(|key| &*key.id)));
        row.set("possible_write", Cell::Flag(self.possible_write));
        row.set(LEASE, Cell::Integer(millis(self.lease)));
        row
    }
}

impl Store {
    /// Takes everything or nothing, and commits the `running` record with it.
    pub async fn claim(&self, claim: &Claim<'_>) -> Result<Claimed> {
        let (id, row) = (&claim.record.id, Arc::new(claim.row()));
        let is_usual =
            claim.turn.or(claim.business_key).is_none() && claim.lock.is_none() && claim.record.approval.is_none();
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
                if let Some(turn) = claim.turn {
                    // Binding the turn's key anew would revive what is left of an expired turn.
                    let sql =
                        concat!("DELETE FROM idempotency_keys AS k WHERE turn_id = $1 AND ", key_expired!(now_ms!()));
                    sqlx::query(sql).bind(&turn.id).execute(&mut *transaction).await?;
                    let sql = concat!(
                        "INSERT INTO idempotency_keys AS k (id, turn_id, fingerprint, expires_at_ms) VALUES ($1, $1, $2, ", now_ms!(), " + $3)
                         ON CONFLICT (id) DO UPDATE
                         SET fingerprint = excluded.fingerprint, invocation_id = NULL, turn_id = $1, expires_at_ms = excluded.expires_at_ms
                         WHERE k.fingerprint = excluded.fingerprint OR ", key_expired!(now_ms!())
                    );
                    let bind =
                        sqlx::query(sql).bind(&turn.id).bind(&turn.fingerprint).bind(millis(self.0.key_lifetime));
                    if bind.execute(&mut *transaction).await?.rows_affected() == 0 {
                        break 'claim Claimed::OtherTurn;
                    }
                }
                for (key, turn) in [(claim.key, claim.turn), (claim.business_key, None)] {
                    let Some(key) = key else { continue };
                    let sql = concat!(
                        "INSERT INTO idempotency_keys AS k (id, fingerprint, invocation_id, turn_id) VALUES ($1, $2, $3, $4)
                         ON CONFLICT (id) DO UPDATE
                         SET fingerprint = $2, invocation_id = $3, turn_id = $4, expires_at_ms = NULL
                         WHERE ", key_expired!(now_ms!())
                    );
                    let take =
                        sqlx::query(sql).bind(&key.id).bind(&key.fingerprint).bind(id).bind(turn.map(|turn| &turn.id));
                    if take.execute(&mut *transaction).await?.rows_affected() == 0 {
                        break 'claim Claimed::KeyTaken;
                    }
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
                return transaction.commit().await.map(|()| Claimed::Yes);
            };
            transaction.rollback().await.map(|()| claimed)
        })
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
        let Closing { id, row, attachments, business_key_id, ending, .. } = closing;
        let is_usual = *ending == Ending::Kept && business_key_id.is_none() && lock.is_none() && attachments.is_empty();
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
