//! Claims: a call's hold on its key, its skill's lock and its approval, from before it runs until it is recorded.
//!
//! Unique indexes decide every race. Each transaction here is short, and safe to repeat when its commit went
//! unanswered, except `claim`, which `finish` undoes.

use std::time::Duration;

use super::{
    Attachment, Finding, Record, Result, Store, dialect::Dialect, millis, row::Encoded, storable, writer::write_record,
};
use crate::envelope::Failure;

/// An idempotency key in its scope, and what was sent under it. Both are HMACs.
#[derive(Debug, Clone)]
pub struct Key {
    pub id: String,
    pub fingerprint: String,
}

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
    id: String,
    key_id: Option<String>,
    business_key_id: Option<String>,
    approval_id: Option<String>,
    encoded: Encoded,
    ending: Ending,
}

impl Closing {
    /// The keys whose call has now ended, each with whether it stays.
    fn keys(&self) -> impl Iterator<Item = (&String, bool)> {
        let sent = self.key_id.as_ref().map(|id| (id, matches!(self.ending, Ending::Kept | Ending::Declined)));
        let business = self.business_key_id.as_ref().map(|id| (id, self.ending == Ending::Kept));
        sent.into_iter().chain(business).filter(|_| self.ending != Ending::InDoubt)
    }
}

/// Applies a `Closing` inside a transaction. False if the call had been resolved.
macro_rules! close {
    ($store:ident, $pool:ident, $transaction:ident, $closing:ident) => {{
        let written = write_record!($pool, $transaction, &$closing.id, $closing.encoded);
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

impl Store {
    /// The fingerprint under a key, and the id of the call that holds it. A turn's own key has no call.
    pub async fn key_holder(&self, key: &Key) -> Result<Option<(String, Option<String>)>> {
        with_pool!(self, lookup, |pool| {
            let sql = concat!(
                "SELECT fingerprint, invocation_id FROM idempotency_keys k WHERE id = $1 AND NOT ",
                key_expired!(now_ms!())
            );
            sqlx::query_as(sql).bind(&key.id).fetch_optional(pool).await
        })
    }

    /// Takes everything or nothing, and commits the `running` record with it.
    pub async fn claim(&self, claim: &Claim<'_>) -> Result<Claimed> {
        let (id, encoded) = (&claim.record.id, self.encode(claim.record, Vec::new()));
        if self.claim_in_group(claim, &encoded).await? {
            return Ok(Claimed::Yes);
        }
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
                let sql = concat!(
                    "INSERT INTO leases (invocation_id, possible_write, locks, expires_at_ms)
                     VALUES ($1, $2, $3, ",
                    now_ms!(),
                    " + $4) ON CONFLICT (locks) DO NOTHING"
                );
                let lease = sqlx::query(sql).bind(id).bind(claim.possible_write).bind(claim.lock.map(storable));
                if lease.bind(millis(claim.lease)).execute(&mut *transaction).await?.rows_affected() == 0 {
                    break 'claim Claimed::Locked;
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
                write_record!(pool, transaction, id, encoded);
                return transaction.commit().await.map(|()| Claimed::Yes);
            };
            transaction.rollback().await.map(|()| claimed)
        })
    }

    /// Whether a skill's lock is held. If so, its holder learns that it is wanted.
    pub async fn is_locked(&self, skill: &str) -> Result<bool> {
        let (skill, sql) = (storable(skill), "SELECT wanted FROM leases WHERE locks = $1");
        let wanted: Option<bool> =
            with_pool!(self, lookup, |pool| sqlx::query_scalar(sql).bind(&skill).fetch_optional(pool).await)?;
        if wanted == Some(false) {
            let sql = "UPDATE leases SET wanted = TRUE WHERE locks = $1";
            with_pool!(self, write, |pool| sqlx::query(sql).bind(&skill).execute(pool).await.map(drop))?;
        }
        Ok(wanted.is_some())
    }

    /// False if the lease has ended.
    pub async fn renew(&self, id: &str, lease: Duration) -> Result<bool> {
        with_pool!(self, write, |pool| {
            let sql = concat!(
                "UPDATE leases SET expires_at_ms = ",
                now_ms!(),
                " + $2 WHERE invocation_id = $1 AND expires_at_ms > ",
                now_ms!()
            );
            Ok(sqlx::query(sql).bind(id).bind(millis(lease)).execute(pool).await?.rows_affected() == 1)
        })
    }

    pub fn closing(&self, record: &Record, files: Vec<Attachment>, ending: Ending) -> Closing {
        Closing {
            id: record.id.clone(),
            key_id: record.key_id.clone(),
            business_key_id: record.business_key_id.clone(),
            approval_id: record.approval.as_ref().map(|approval| approval.id.clone()),
            encoded: self.encode(record, files),
            ending,
        }
    }

    /// Records the outcome and ends the claim, also when its lease has ended already.
    pub async fn finish(&self, closing: &Closing) -> Result<Finished> {
        if closing.ending == Ending::Kept
            && closing.business_key_id.is_none()
            && let Some(wanted) = self.finish_in_group(&closing.id, closing.key_id.as_deref(), &closing.encoded).await?
        {
            return Ok(Finished { recorded: true, lock_wanted: wanted.contains(&closing.id) });
        }
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            let end_lease = sqlx::query_scalar("DELETE FROM leases WHERE invocation_id = $1 RETURNING wanted");
            let wanted: Vec<bool> = end_lease.bind(&closing.id).fetch_all(&mut *transaction).await?;
            let recorded = close!(self, pool, transaction, closing);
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

    /// Ends the leases that nobody renewed, and returns their records. A possible write keeps its key.
    pub async fn end_lapsed_leases(&self) -> Result<Vec<Record>> {
        let lapsed: Vec<(String, bool)> = with_pool!(self, lookup, |pool| {
            let sql = concat!("SELECT invocation_id, possible_write FROM leases WHERE expires_at_ms <= ", now_ms!());
            sqlx::query_as(sql).fetch_all(pool).await
        })?;
        let mut ended = Vec::new();
        for (id, possible_write) in lapsed {
            let mut record = self.find(&id).await?.unwrap_or_default();
            record.in_doubt = possible_write;
            record.duration_ms = Some((chrono::Utc::now() - record.started_at).num_milliseconds().max(0) as f64);
            record.conclude(Err(Failure::interrupted("Its gateway stopped answering.", &id, possible_write)));
            let closing =
                self.closing(&record, Vec::new(), if possible_write { Ending::InDoubt } else { Ending::Freed });
            let was_running = with_pool!(self, write, |pool| {
                let mut transaction = pool.transaction().await?;
                let mut is_ours = true;
                for sql in [
                    concat!("DELETE FROM leases WHERE invocation_id = $1 AND expires_at_ms <= ", now_ms!()),
                    "UPDATE invocations SET status = status WHERE id = $1 AND status = 'running'",
                ] {
                    is_ours =
                        is_ours && sqlx::query(sql).bind(&id).execute(&mut *transaction).await?.rows_affected() == 1;
                }
                let was_running = is_ours && close!(self, pool, transaction, closing);
                transaction.commit().await.map(|()| was_running)
            })?;
            ended.extend(was_running.then_some(record));
        }
        Ok(ended)
    }

    /// Writes a record that an admin has resolved. False if it was no longer in doubt.
    pub async fn resolve(&self, record: &Record, finding: Finding) -> Result<bool> {
        let closing =
            self.closing(record, Vec::new(), if finding == Finding::Applied { Ending::Kept } else { Ending::Freed });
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
