//! The end of a claim: the call's outcome is recorded, and its keys, lock, approval and spending are kept or
//! given up.
//!
//! Every statement here changes a key only while the call holds it, so a completion whose commit went unanswered is
//! safe to write again.

use std::sync::Arc;

use super::{
    Result, Store,
    budgets::{give_back_spends, lock_accounts_of},
    dialect::Dialect,
    events::append_call_event,
    group_write::{CallWrite, WriteKind},
    groups::GroupOutcome,
    keys::StoredKey,
    record::{Finding, Record},
    row::{Attachment, EncodedRecord},
    values::{millis, storable},
};

/// What the way in which a call ended means for its keys and its approval.
///
/// | Disposition       | The sent key         | The derived key        | The next call's forwarded key |
/// |-------------------|----------------------|------------------------|-------------------------------|
/// | `Keep`            | Replays              | Holds for its lifetime | New                           |
/// | `ReplayFailure`   | Replays              | Replays                | New                           |
/// | `ReplayException` | Replays              | Replays                | The same                      |
/// | `AllowNewWrite`   | There is none        | Free                   | New                           |
/// | `FreeDerivedKey`  | Replays              | Free                   | The same                      |
/// | `Free`, `Undo`    | Free                 | Free                   | The same                      |
/// | `InDoubt`         | Holds until resolved | Holds until resolved   | As the resolution says        |
///
/// A key replays for `retention.keys`, or for a derived key's own lifetime if that is shorter. A derived key that a
/// deliberate repeat took over is not freed, but goes back to the call that was repeated. The last column is for a
/// derived key that expires: the forwarded form of any other key is computed from the key, and so never changes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum KeyDisposition {
    /// The call succeeded, or it is a write that took effect although it ended in an error.
    Keep,
    /// A write reported a failure that a retry would not cure.
    ReplayFailure,
    /// A write failed for good by raising or exiting, or a write below it did. It may have sent its request first, so
    /// its upstream must be able to recognize a later try.
    ReplayException,
    /// A write whose client sends no keys reported a failure that a retry would not cure. Nothing replays the failure,
    /// and the same arguments count as a new write.
    AllowNewWrite,
    /// A write failed and may be tried again, though not under the same sent key. Its failure is retryable, or it
    /// raised and its client sends no keys.
    FreeDerivedKey,
    /// Nobody knows whether a possible write took effect. Its keys stay held until an admin resolves it.
    InDoubt,
    /// The call changed nothing: it is a read that failed, a pipeline that failed before its first write, or a write
    /// that an admin found not applied.
    Free,
    /// The skill never started. The keys are freed, and the approval can be used again too.
    Undo,
}

impl KeyDisposition {
    pub(super) fn keeps_sent_key(self) -> bool {
        matches!(self, Self::Keep | Self::ReplayFailure | Self::ReplayException | Self::FreeDerivedKey)
    }

    pub(super) fn keeps_derived_key(self) -> bool {
        matches!(self, Self::Keep | Self::ReplayFailure | Self::ReplayException)
    }

    /// Whether the next call under the same derived key is a new write to its upstream, and not a retry.
    pub(super) fn spends_forwarded_key(self) -> bool {
        matches!(self, Self::Keep | Self::ReplayFailure | Self::AllowNewWrite)
    }
}

/// A claimed call's final record, encoded once however often it has to be written.
pub struct Completion {
    pub(super) id: String,
    pub(super) row: Arc<EncodedRecord>,
    pub(super) attachments: Vec<Attachment>,
    pub(super) key_id: Option<String>,
    pub(super) derived_key_id: Option<String>,
    pub(super) forwarded_key: Option<String>,
    approval_id: Option<String>,
    pub(super) disposition: KeyDisposition,
    gives_back_spends: bool,
}

/// The answer of [`Store::finish`].
pub struct FinishResult {
    /// Whether the outcome was recorded. It is not if an admin has resolved the call first.
    pub recorded: bool,
    /// Whether another replica is waiting for the call's lock.
    pub lock_wanted: bool,
}

impl Completion {
    pub fn new(record: &Record, mut attachments: Vec<Attachment>, disposition: KeyDisposition) -> Self {
        Self {
            id: record.id.clone(),
            row: Arc::new(EncodedRecord::new(record, &mut attachments)),
            attachments,
            key_id: record.key_id.clone(),
            derived_key_id: record.derived_key_id.clone(),
            forwarded_key: record.forwarded_key.clone(),
            approval_id: record.approval.as_ref().map(|approval| approval.id.clone()),
            disposition,
            gives_back_spends: false,
        }
    }

    /// With `gives_back_spends`, the call's budgets get back what its claim has spent.
    pub fn giving_back_if(self, gives_back_spends: bool) -> Self {
        Self { gives_back_spends, ..self }
    }

    /// Whether a group's write can do everything: write the record, keep the sent key and free the lock.
    fn can_join_group(&self) -> bool {
        matches!(
            self.disposition,
            KeyDisposition::Keep | KeyDisposition::ReplayFailure | KeyDisposition::ReplayException
        ) && self.derived_key_id.is_none()
            && self.attachments.is_empty()
            && !self.gives_back_spends
    }
}

/// Writes a [`Completion`]'s record and settles its keys, inside a transaction. It gives false, and changes nothing, if
/// an admin has resolved the call. `$sent_key` is the key with its fingerprint, which only keeping it needs.
macro_rules! write_completion {
    ($store:ident, $pool:ident, $transaction:ident, $completion:ident, $sent_key:expr) => {{
        let (id, row, attachments) = (&$completion.id, &$completion.row, &$completion.attachments);
        let if_recorded = $crate::store::dialect::IfRecorded::UpdateOutcome;
        let written = $crate::store::write::write_record!($pool, $transaction, id, row, attachments, if_recorded);
        if written && $completion.disposition != $crate::store::completions::KeyDisposition::InDoubt {
            let replay_ms = $crate::store::values::millis($store.0.key_lifetime);
            $crate::store::completions::settle_sent_key!($transaction, $completion, $sent_key, replay_ms);
            if let Some(key_id) = &$completion.derived_key_id {
                $crate::store::completions::settle_derived_key!($transaction, $completion, key_id, replay_ms);
            }
        }
        written
    }};
}
pub(super) use write_completion;

/// Deletes the key `$1` if the call `$2` holds it.
pub(super) const FREE_KEY: &str = "DELETE FROM idempotency_keys WHERE id = $1 AND invocation_id = $2";

/// Deletes the lock `$1` if the call `$2` holds it, and returns whether another replica wants it.
const FREE_LOCK: &str = "DELETE FROM locks WHERE skill = $1 AND invocation_id = $2 RETURNING wanted";

/// Keeps the sent key for replays, or frees it.
macro_rules! settle_sent_key {
    ($transaction:ident, $completion:ident, $sent_key:expr, $replay_ms:ident) => {{
        use $crate::store::{completions::FREE_KEY, keys::StoredKey};
        match ($completion.disposition.keeps_sent_key(), $sent_key, &$completion.key_id) {
            (true, Some(StoredKey { id, fingerprint }), _) => {
                // A read takes its key again if that was freed when its lease lapsed.
                let sql = concat!(
                    "INSERT INTO idempotency_keys AS k (id, fingerprint, invocation_id, expires_at_ms)
                     VALUES ($1, $2, $3, $4 + ",
                    now_ms!(),
                    ") ON CONFLICT (id) DO UPDATE SET expires_at_ms = excluded.expires_at_ms WHERE k.invocation_id = $3"
                );
                let keep = sqlx::query(sql).bind(id).bind(fingerprint).bind(&$completion.id).bind($replay_ms);
                keep.execute(&mut *$transaction).await?;
            }
            (false, _, Some(key_id)) => {
                sqlx::query(FREE_KEY).bind(key_id).bind(&$completion.id).execute(&mut *$transaction).await?;
            }
            (true, None, _) | (false, _, None) => {}
        }
    }};
}
pub(super) use settle_sent_key;

/// Keeps or frees the derived key, and then stores or forgets the forwarded key that a retry would need.
macro_rules! settle_derived_key {
    ($transaction:ident, $completion:ident, $key_id:ident, $replay_ms:ident) => {{
        use $crate::store::completions::{FREE_KEY, KeyDisposition};
        let (disposition, mut changed) = ($completion.disposition, 0);
        if disposition.keeps_derived_key() {
            let sql = concat!(
                "UPDATE idempotency_keys SET replaced_id = NULL, replaced_ended_at_ms = NULL, ended_at_ms = ",
                now_ms!(),
                ", expires_at_ms = ",
                now_ms!(),
                " + CASE WHEN $4 OR lifetime_ms < $3 THEN coalesce(lifetime_ms, $3) ELSE $3 END
                 WHERE id = $1 AND invocation_id = $2"
            );
            let keep = sqlx::query(sql).bind($key_id).bind(&$completion.id).bind($replay_ms);
            let took_effect = disposition == KeyDisposition::Keep;
            changed += keep.bind(took_effect).execute(&mut *$transaction).await?.rows_affected();
        } else {
            // A deliberate repeat that had no effect hands the key back to the write that it repeated.
            let hand_back = "UPDATE idempotency_keys
                             SET invocation_id = replaced_id, ended_at_ms = replaced_ended_at_ms,
                                 expires_at_ms = replaced_ended_at_ms + lifetime_ms,
                                 replaced_id = NULL, replaced_ended_at_ms = NULL
                             WHERE id = $1 AND invocation_id = $2 AND replaced_id IS NOT NULL";
            for sql in [hand_back, FREE_KEY] {
                let release = sqlx::query(sql).bind($key_id).bind(&$completion.id);
                changed += release.execute(&mut *$transaction).await?.rows_affected();
            }
        }
        if let Some(forwarded) = $completion.forwarded_key.as_ref().filter(|_| changed > 0) {
            let query = if disposition.spends_forwarded_key() {
                sqlx::query("DELETE FROM unspent_forwarded_keys WHERE key_id = $1").bind($key_id)
            } else {
                let sql = concat!(
                    "INSERT INTO unspent_forwarded_keys (key_id, forwarded_key, expires_at_ms) VALUES ($1, $2, ",
                    now_ms!(),
                    " + $3) ON CONFLICT (key_id) DO UPDATE SET forwarded_key = $2, expires_at_ms = excluded.expires_at_ms"
                );
                // After `ReplayException`, no retry can run until the key has stopped replaying, so the wait is twice
                // as long.
                let periods = if disposition == KeyDisposition::ReplayException { 2 } else { 1 };
                sqlx::query(sql).bind($key_id).bind(forwarded).bind($replay_ms.saturating_mul(periods))
            };
            query.execute(&mut *$transaction).await?;
        }
    }};
}
pub(super) use settle_derived_key;

impl Store {
    /// Records the outcome and ends the claim, even if its lease has lapsed. `key` is that of the claim, and `lock` is
    /// freed. A lock that is not passed here stays held, under the call's lease, until [`Store::free_lock`].
    pub async fn finish(
        &self,
        completion: &Completion,
        key: Option<&StoredKey>,
        lock: Option<&str>,
    ) -> Result<FinishResult> {
        if completion.can_join_group() {
            let write = CallWrite {
                id: completion.id.clone(),
                row: completion.row.clone(),
                kind: WriteKind::Completion,
                key: key.cloned(),
                turn: None,
                lock: lock.map(storable),
                spends: Vec::new(),
            };
            // Whatever went wrong with the group, a completion is safe to write again.
            if let Ok(GroupOutcome::Committed(report)) = self.write_in_group(write, None).await {
                return Ok(FinishResult { recorded: true, lock_wanted: report.lock_wanted.contains(&completion.id) });
            }
        }
        Box::pin(self.finish_alone(completion, key, lock)).await
    }

    async fn finish_alone(
        &self,
        completion: &Completion,
        key: Option<&StoredKey>,
        lock: Option<&str>,
    ) -> Result<FinishResult> {
        let _turn = self.turn_to_write(completion.row.bytes_with(&completion.attachments)).await;
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            if completion.gives_back_spends {
                lock_accounts_of!(transaction, &completion.id);
            }
            // The record is written next, so that the rest waits for a claim whose commit is still under way.
            let recorded = write_completion!(self, pool, transaction, completion, key);
            let mut wanted: Vec<bool> = Vec::new();
            if let Some(lock) = lock {
                let free = sqlx::query_scalar(FREE_LOCK).bind(storable(lock)).bind(&completion.id);
                wanted = free.fetch_all(&mut *transaction).await?;
            }
            if let Some(approval_id) = &completion.approval_id
                && completion.disposition == KeyDisposition::Undo
            {
                // The approval is given back, unless a newer one has been opened for the same call.
                let sql = "UPDATE approvals SET status = 'approved', open_binding = binding, invocation_id = NULL
                           WHERE id = $1 AND invocation_id = $2
                           AND NOT EXISTS (SELECT 1 FROM approvals other WHERE other.open_binding = approvals.binding)";
                sqlx::query(sql).bind(approval_id).bind(&completion.id).execute(&mut *transaction).await?;
            }
            if recorded && completion.gives_back_spends {
                give_back_spends!(transaction, &completion.id);
            }
            transaction.commit().await?;
            Ok(FinishResult { recorded, lock_wanted: wanted.contains(&true) })
        })
    }

    /// Frees the lock of a call whose outcome is recorded already. Returns whether another replica is waiting for it.
    pub async fn free_lock(&self, lock: &str, id: &str) -> Result<bool> {
        let wanted: Vec<bool> = with_pool!(self, write, |pool| {
            sqlx::query_scalar(FREE_LOCK).bind(storable(lock)).bind(id).fetch_all(pool).await
        })?;
        Ok(wanted.contains(&true))
    }

    /// Writes a record that an admin has resolved, and settles its keys and its spending. Returns false if it was
    /// no longer in doubt.
    pub async fn resolve(&self, record: &Record, finding: Finding) -> Result<bool> {
        let disposition = if finding == Finding::Applied { KeyDisposition::Keep } else { KeyDisposition::Free };
        let completion = Completion::new(record, Vec::new(), disposition);
        let _turn = self.turn_to_write(completion.row.bytes_with(&completion.attachments)).await;
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            lock_accounts_of!(transaction, &record.id);
            // The call's turn can be posted again after this, and must then still replay the calls before this one.
            let sql = concat!(
                "UPDATE idempotency_keys SET expires_at_ms = ",
                now_ms!(),
                " + $2
                 WHERE id IN (SELECT turn_id FROM idempotency_keys WHERE id = $1)"
            );
            sqlx::query(sql).bind(&record.key_id).bind(millis(self.0.key_lifetime)).execute(&mut *transaction).await?;
            let end_doubt =
                sqlx::query("UPDATE invocations SET in_doubt = FALSE WHERE id = $1 AND in_doubt").bind(&record.id);
            let was_in_doubt = end_doubt.execute(&mut *transaction).await?.rows_affected() == 1;
            let held =
                sqlx::query_as("SELECT id, fingerprint FROM idempotency_keys WHERE id = $1 AND invocation_id = $2");
            let held = held.bind(&record.key_id).bind(&record.id).fetch_optional(&mut *transaction).await?;
            let key = held.map(|(id, fingerprint)| StoredKey { id, fingerprint });
            let resolved = was_in_doubt && write_completion!(self, pool, transaction, completion, key.as_ref());
            if let Some(resolution) = record.resolution.as_ref().filter(|_| resolved) {
                let details =
                    serde_json::json!({"invocation_id": record.id, "status": record.status, "outcome": finding});
                append_call_event!(transaction, record, "resolved", Some(&resolution.resolved_by), details);
            }
            if resolved && finding == Finding::NotApplied {
                give_back_spends!(transaction, &record.id);
            }
            transaction.commit().await.map(|()| resolved)
        })
    }
}
