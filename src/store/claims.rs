//! Claims: before it runs, a call takes its keys, its lock and its approval, spends its budgets, and commits its
//! `running` record.
//!
//! Unique indexes decide every race between replicas. A claim whose commit went unanswered must not be made again: the
//! caller undoes it with [`Store::finish`], which ends a claim whether or not it was committed.

use std::{sync::Arc, time::Duration};

use super::{
    Result, Store,
    budgets::{Balance, Shortfall, Spend, lock_accounts, spend_budgets},
    completions::{Completion, KeyDisposition},
    dialect::{Dialect, IfRecorded},
    group_write::{CallWrite, WriteKind},
    groups::GroupOutcome,
    keys::{StoredDerivedKey, StoredKey, TurnKey},
    record::{RUNNING, Record},
    row::{Cell, EncodedRecord, LEASE_COLUMN},
    values::{millis, storable},
    write::write_record,
};
use crate::task::compute;

/// Everything that a call has to hold before its skill may start.
pub struct Claim<'a> {
    pub record: &'a Record,
    /// Whether the claim uses up the record's approval, if it has one. A step's was spent by its pipeline.
    pub spends_approval: bool,
    /// The key that the client sent.
    pub key: Option<&'a StoredKey>,
    /// Whether a lookup has found the sent key free. A row that it has all the same has probably expired.
    pub is_key_looked_up: bool,
    pub derived_key: Option<&'a StoredDerivedKey>,
    /// The key of the turn that this call is part of.
    pub turn: Option<&'a TurnKey>,
    /// The name of the lock that keeps the call in order with others, across all replicas.
    pub lock: Option<&'a str>,
    pub spends: &'a [Spend],
    /// Whether the call is in doubt if its lease lapses.
    pub possible_write: bool,
    /// How long the lease lasts without a renewal.
    pub lease: Duration,
    /// Whether the call got a record while it waited, which the claim replaces.
    pub has_waiting_record: bool,
}

/// The answer to a claim. After `Granted` the call holds everything that it asked for, and after the others it
/// holds nothing and has no record.
pub enum ClaimResult {
    /// The claim and the `running` record are committed.
    Granted {
        /// The forwarded key that an earlier try under the same derived key left unspent. The call must be forwarded
        /// under it, so that the upstream knows the two tries for one write.
        unspent_forwarded_key: Option<String>,
        /// The accounts that this call has taken past their budgets' `warn_at`.
        nearly_spent: Vec<Balance>,
    },
    /// Another call holds the sent key or the derived key. If the sent key has not been looked up, it may only be that
    /// an expired key is in the way.
    KeyTaken,
    /// The turn's key is bound to a different list of calls, or to another project or end user.
    TurnKeyReused,
    /// Another call holds the lock.
    Locked,
    /// The approval has expired, or another call has spent it.
    ApprovalUnavailable,
    /// A budget has too little left.
    OverBudget(Box<Shortfall>),
    /// Another replica has ended the record that the call had while it waited, because its lease lapsed.
    Interrupted,
}

impl<'a> Claim<'a> {
    /// The claim of a read that needs nothing but a sent key, which a lookup has found free.
    pub fn of_read(record: &'a Record, key: &'a StoredKey, turn: Option<&'a TurnKey>, lease: Duration) -> Self {
        Self {
            record,
            spends_approval: false,
            key: Some(key),
            is_key_looked_up: true,
            derived_key: None,
            turn,
            lock: None,
            spends: &[],
            possible_write: false,
            lease,
            has_waiting_record: false,
        }
    }

    fn group_write(&self, kind: WriteKind, row: Arc<EncodedRecord>) -> CallWrite {
        let (key, turn, lock) = (self.key.cloned(), self.turn.cloned(), self.lock.map(storable));
        CallWrite { id: self.record.id.clone(), row, kind, key, turn, lock, spends: self.spends.into() }
    }

    /// The `running` record. It says already that the call was executed, because the skill starts after its commit
    /// without another write to the database.
    fn running_row(&self) -> EncodedRecord {
        let mut row = EncodedRecord::new(self.record, &mut Vec::new());
        row.set("executed", Cell::flag(true));
        row.set("attempts", Cell::Integer(Some(1)));
        row.set("key_id", Cell::text(self.key.map(|key| &*key.id)));
        // Despite its name, this column holds a derived key of either kind.
        row.set("business_key_id", Cell::text(self.derived_key.map(|derived| &*derived.key.id)));
        row.set("possible_write", Cell::flag(self.possible_write));
        row.set(LEASE_COLUMN, Cell::Integer(Some(millis(self.lease))));
        row
    }

    /// A group's write can do everything but take a derived key, spend an approval and replace a record.
    fn can_join_group(&self) -> bool {
        self.derived_key.is_none() && self.record.approval.is_none() && !self.has_waiting_record
    }
}

// Each of these steps runs inside the claim's transaction, and gives true if the call got what it asked for. They are
// macros because `with_pool!` compiles them once for each engine.

/// Binds the turn's key to this turn, or extends it if an earlier call of the same turn has bound it.
macro_rules! bind_turn_key {
    ($transaction:ident, $turn:ident, $lifetime:expr) => {{
        // Binding the turn's key anew would revive what is left of an expired turn, so that goes first.
        let sql = concat!("DELETE FROM idempotency_keys AS k WHERE turn_id = $1 AND ", key_expired!(now_ms!()));
        sqlx::query(sql).bind(&$turn.key.id).execute(&mut *$transaction).await?;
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
        let upsert = sqlx::query(sql).bind(&$turn.key.id).bind(&$turn.key.fingerprint);
        upsert.bind(millis($lifetime)).bind(&$turn.principal).execute(&mut *$transaction).await?.rows_affected() > 0
    }};
}

/// Takes a sent key that is new or has expired.
macro_rules! take_sent_key {
    ($transaction:ident, $id:ident, $key:ident, $turn:expr) => {{
        let sql = concat!(
            "INSERT INTO idempotency_keys AS k (id, fingerprint, invocation_id, turn_id) VALUES ($1, $2, $3, $4)
             ON CONFLICT (id) DO UPDATE SET fingerprint = $2, invocation_id = $3, turn_id = $4, expires_at_ms = NULL
             WHERE ",
            key_expired!(now_ms!())
        );
        let upsert = sqlx::query(sql).bind(&$key.id).bind(&$key.fingerprint).bind($id);
        upsert.bind($turn.map(|turn| &turn.key.id)).execute(&mut *$transaction).await?.rows_affected() > 0
    }};
}

/// Takes a derived key that is new, has outlived its lifetime, or is held by the ended call that this one replaces. In
/// the last case the row remembers that call, which gets the key back if this one has no effect.
macro_rules! take_derived_key {
    ($transaction:ident, $id:ident, $derived:ident) => {{
        let StoredDerivedKey { key, lifetime, replaces } = $derived;
        let sql = concat!(
            "INSERT INTO idempotency_keys AS k (id, fingerprint, invocation_id, lifetime_ms) VALUES ($1, $2, $3, $4)
             ON CONFLICT (id) DO UPDATE
             SET fingerprint = $2, invocation_id = $3, lifetime_ms = $4, expires_at_ms = NULL, ended_at_ms = NULL,
                 replaced_id = CASE WHEN k.invocation_id = $5 THEN k.invocation_id END,
                 replaced_ended_at_ms = CASE WHEN k.invocation_id = $5 THEN k.ended_at_ms END
             WHERE k.expires_at_ms IS NOT NULL AND (k.invocation_id = $5 OR k.expires_at_ms <= ",
            key_now!("k", now_ms!()),
            " OR k.ended_at_ms + $4 <= ",
            key_now!("k", now_ms!()),
            ")"
        );
        let upsert = sqlx::query(sql).bind(&key.id).bind(&key.fingerprint).bind($id).bind(millis(*lifetime));
        upsert.bind(replaces.as_deref().map(storable)).execute(&mut *$transaction).await?.rows_affected() > 0
    }};
}

macro_rules! take_lock {
    ($transaction:ident, $id:ident, $lock:ident) => {{
        let sql = "INSERT INTO locks (skill, invocation_id) VALUES ($1, $2) ON CONFLICT (skill) DO NOTHING";
        sqlx::query(sql).bind(storable($lock)).bind($id).execute(&mut *$transaction).await?.rows_affected() > 0
    }};
}

macro_rules! spend_approval {
    ($transaction:ident, $id:ident, $approval:ident) => {{
        let sql = concat!(
            "UPDATE approvals SET status = 'used', open_binding = NULL, invocation_id = $2
             WHERE id = $1 AND status = 'approved' AND expires_at_ms > ",
            now_ms!()
        );
        sqlx::query(sql).bind(&$approval.id).bind($id).execute(&mut *$transaction).await?.rows_affected() > 0
    }};
}

impl Store {
    /// Takes everything or nothing, and commits the `running` record with it.
    pub async fn claim(&self, claim: &Claim<'_>) -> Result<ClaimResult> {
        let row = Arc::new(claim.running_row());
        if claim.can_join_group() {
            let write = claim.group_write(WriteKind::Claim, row.clone());
            let id = &claim.record.id;
            if let GroupOutcome::Committed(report) = self.write_in_group(write, None).await?
                && !report.deferred.contains(id)
            {
                match (report.left_out.contains(id), report.key_taken.contains(id)) {
                    (false, _) => {
                        return Ok(ClaimResult::Granted { unspent_forwarded_key: None, nearly_spent: Vec::new() });
                    }
                    (true, false) => return Ok(ClaimResult::Locked),
                    (true, true) if !claim.is_key_looked_up => return Ok(ClaimResult::KeyTaken),
                    (true, true) => {}
                }
            }
        }
        Box::pin(self.claim_alone(claim, &row)).await
    }

    /// Records a read that has run with no claim, and makes its key replay that record. If another replica has taken
    /// the key meanwhile, the read is recorded without it.
    pub async fn record_with_key(&self, claim: &Claim<'_>) -> Result<()> {
        let completion =
            compute(claim.record.result.size(), || Completion::new(claim.record, Vec::new(), KeyDisposition::Keep))
                .await;
        let write = claim.group_write(WriteKind::Record, completion.row.clone());
        if completion.attachments.is_empty()
            && let GroupOutcome::Committed(report) = self.write_in_group(write, None).await?
            && !report.left_out.contains(&completion.id)
        {
            return Ok(());
        }
        let running = Record { status: RUNNING.into(), result: Default::default(), ..claim.record.clone() };
        let claim = Claim { record: &running, ..*claim };
        let is_granted =
            matches!(Box::pin(self.claim_alone(&claim, &claim.running_row())).await?, ClaimResult::Granted { .. });
        self.finish(&completion, claim.key.filter(|_| is_granted), None).await.map(drop)
    }

    /// Makes the claim in a transaction of its own, step by step, so that it can say what stood in its way.
    async fn claim_alone(&self, claim: &Claim<'_>, row: &EncodedRecord) -> Result<ClaimResult> {
        let _account_turns = self.0.account_turns.take(claim.spends).await;
        let (id, _turn) = (&claim.record.id, self.turn_to_write(row.bytes()).await);
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            let accounts = lock_accounts!(transaction, claim.spends);
            let refusal = 'steps: {
                if let Some(turn) = claim.turn
                    && !bind_turn_key!(transaction, turn, self.0.key_lifetime)
                {
                    break 'steps ClaimResult::TurnKeyReused;
                }
                if let Some(key) = claim.key
                    && !take_sent_key!(transaction, id, key, claim.turn)
                {
                    break 'steps ClaimResult::KeyTaken;
                }
                let mut unspent_forwarded_key: Option<String> = None;
                if let Some(derived) = claim.derived_key {
                    if !take_derived_key!(transaction, id, derived) {
                        break 'steps ClaimResult::KeyTaken;
                    }
                    let sql = "SELECT forwarded_key FROM unspent_forwarded_keys WHERE key_id = $1";
                    unspent_forwarded_key =
                        sqlx::query_scalar(sql).bind(&derived.key.id).fetch_optional(&mut *transaction).await?;
                }
                if let Some(lock) = claim.lock
                    && !take_lock!(transaction, id, lock)
                {
                    break 'steps ClaimResult::Locked;
                }
                if let Some(approval) = &claim.record.approval
                    && claim.spends_approval
                    && !spend_approval!(transaction, id, approval)
                {
                    break 'steps ClaimResult::ApprovalUnavailable;
                }
                let if_recorded =
                    if claim.has_waiting_record { IfRecorded::EndWaiting } else { IfRecorded::UpdateOutcome };
                if !write_record!(pool, transaction, id, row, &[], if_recorded) && claim.has_waiting_record {
                    break 'steps ClaimResult::Interrupted;
                }
                if let Some(forwarded_key) = &unspent_forwarded_key {
                    let sql = "UPDATE invocations SET forwarded_key = $2 WHERE id = $1";
                    sqlx::query(sql).bind(id).bind(forwarded_key).execute(&mut *transaction).await?;
                }
                // This comes last, so that a retry of a call that has spent the budget finds its key taken, and is replayed.
                let nearly_spent = match spend_budgets!(transaction, id, accounts) {
                    Ok(nearly_spent) => nearly_spent,
                    Err(shortfall) => break 'steps ClaimResult::OverBudget(shortfall),
                };
                transaction.commit().await?;
                return Ok(ClaimResult::Granted { unspent_forwarded_key, nearly_spent });
            };
            transaction.rollback().await.map(|()| refusal)
        })
    }
}
