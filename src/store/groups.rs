//! Commits the usual claims, and their endings, many at a time.
//!
//! A group succeeds whole or changes nothing. When anything in it is unusual after all, such as a key that another
//! replica took first, each of its calls goes on alone in `claims.rs`, which decides every case.

use std::{sync::Arc, time::Duration};

use serde::Serialize;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, timeout},
};

use super::{Claim, Error, Result, Store, dialect::Dialect, millis, row::Encoded};

const QUEUED: usize = 8192;
const GROUP: usize = 128;
/// How long a call waits for its group, and a group to be ready to commit. One hung connection must not stall them all.
const PATIENCE: Duration = Duration::from_secs(1);
/// A larger record goes alone, so that small calls do not wait behind it.
const ROW_BYTES: usize = 8 << 10;

/// What a call's row changes besides its record.
#[derive(Serialize)]
struct Change {
    id: String,
    key: Option<String>,
    /// None for an ending.
    #[serde(flatten)]
    start: Option<Start>,
}

#[derive(Serialize)]
struct Start {
    fingerprint: Option<String>,
    kind: &'static str,
    lease_ms: i64,
}

pub struct Member {
    change: Change,
    row: String,
    joined: Instant,
    outcome: oneshot::Sender<Result<Option<Wanted>>>,
}

/// The calls of a committed group whose skill's lock another replica is waiting for.
pub type Wanted = Arc<[String]>;

pub type Queue = mpsc::Sender<Member>;

pub fn queue() -> (Queue, mpsc::Receiver<Member>) {
    mpsc::channel(QUEUED)
}

impl Store {
    /// False if the claim has to be made alone.
    pub(super) async fn claim_in_group(&self, claim: &Claim<'_>, encoded: &Encoded) -> Result<bool> {
        if claim.turn.or(claim.business_key).is_some() || claim.lock.is_some() || claim.record.approval.is_some() {
            return Ok(false);
        }
        let start = Start {
            fingerprint: claim.key.map(|key| key.fingerprint.clone()),
            kind: if claim.possible_write { "write" } else { "read" },
            lease_ms: millis(claim.lease),
        };
        let change =
            Change { id: claim.record.id.clone(), key: claim.key.map(|key| key.id.clone()), start: Some(start) };
        Ok(self.join(change, encoded).await?.is_some())
    }

    /// For a call whose key, if it has one, is kept. None if it has to be finished alone.
    pub(super) async fn finish_in_group(
        &self,
        id: &str,
        key: Option<&str>,
        encoded: &Encoded,
    ) -> Result<Option<Wanted>> {
        self.join(Change { id: id.into(), key: key.map(Into::into), start: None }, encoded).await
    }

    async fn join(&self, change: Change, encoded: &Encoded) -> Result<Option<Wanted>> {
        let (outcome, decided) = oneshot::channel();
        if !encoded.attachments.is_empty()
            || encoded.row.len() > ROW_BYTES
            || self
                .0
                .groups
                .try_send(Member { change, row: encoded.row.clone(), joined: Instant::now(), outcome })
                .is_err()
        {
            return Ok(None);
        }
        // No timeout here: a claim that its call had given up on could still commit, after its ending.
        decided.await.map_err(|_| Error("the gateway is stopping".into()))?
    }

    pub(super) async fn commit_groups(self, mut queue: mpsc::Receiver<Member>) {
        let mut group = Vec::new();
        while queue.recv_many(&mut group, GROUP).await > 0 {
            group.extract_if(.., |it| it.joined.elapsed() > PATIENCE).for_each(|late| _ = late.outcome.send(Ok(None)));
            if group.is_empty() {
                continue;
            }
            // Replicas that take keys in one order cannot deadlock.
            group.sort_unstable_by(|a, b| a.change.key.cmp(&b.change.key));
            let outcome = self.commit_group(&group).await;
            group.drain(..).for_each(|member| _ = member.outcome.send(outcome.clone()));
        }
    }

    async fn commit_group(&self, group: &[Member]) -> Result<Option<Wanted>> {
        let those = |keep: fn(&Change) -> bool| {
            let changes: Vec<_> = group.iter().map(|member| &member.change).filter(|change| keep(change)).collect();
            let json = serde_json::to_string(&changes).expect("a change is JSON");
            (!changes.is_empty()).then_some((json, changes.len() as u64))
        };
        let rows = format!("[{}]", group.iter().map(|member| &*member.row).collect::<Vec<_>>().join(","));
        with_pool!(self, write, |pool| {
            let prepare = async {
                let mut transaction = pool.impatient_transaction().await?;
                if let Some((keys, count)) = those(|it| it.start.is_some() && it.key.is_some()) {
                    let sql = concat!(
                        "INSERT INTO idempotency_keys (id, fingerprint, invocation_id)
                         SELECT value ->> 'key', value ->> 'fingerprint', value ->> 'id' FROM ",
                        rows!(),
                        "
                         WHERE TRUE ON CONFLICT (id) DO NOTHING"
                    );
                    if sqlx::query(sql).bind(keys).execute(&mut *transaction).await?.rows_affected() != count {
                        return Ok(None);
                    }
                }
                if let Some((starts, _)) = those(|it| it.start.is_some()) {
                    let sql = concat!(
                        "INSERT INTO leases (invocation_id, possible_write, expires_at_ms)
                         SELECT value ->> 'id', value ->> 'kind' = 'write', ",
                        now_ms!(),
                        " + CAST(value ->> 'lease_ms' AS bigint)
                         FROM ",
                        rows!()
                    );
                    sqlx::query(sql).bind(starts).execute(&mut *transaction).await?;
                }
                let mut ended: Vec<(String, bool)> = Vec::new();
                if let Some((endings, _)) = those(|it| it.start.is_none()) {
                    let sql = concat!(
                        "DELETE FROM leases WHERE invocation_id IN (SELECT value ->> 'id' FROM ",
                        rows!(),
                        ")
                         RETURNING invocation_id, wanted"
                    );
                    ended = sqlx::query_as(sql).bind(endings).fetch_all(&mut *transaction).await?;
                }
                let written = sqlx::query(pool.write_records()).bind(&rows).execute(&mut *transaction).await?;
                if written.rows_affected() != group.len() as u64 {
                    return Ok(None);
                }
                if let Some((keys, _)) = those(|it| it.start.is_none() && it.key.is_some()) {
                    let sql = concat!(
                        "UPDATE idempotency_keys AS k SET expires_at_ms = ",
                        now_ms!(),
                        " + $2 FROM ",
                        rows!(),
                        "
                         WHERE k.id = value ->> 'key' AND k.invocation_id = value ->> 'id'"
                    );
                    sqlx::query(sql).bind(keys).bind(millis(self.0.key_lifetime)).execute(&mut *transaction).await?;
                }
                let wanted: Wanted = ended.into_iter().filter_map(|(id, is_wanted)| is_wanted.then_some(id)).collect();
                Ok::<_, sqlx::Error>(Some((transaction, wanted)))
            };
            match timeout(PATIENCE, prepare).await {
                Ok(Ok(Some((transaction, wanted)))) => transaction.commit().await.map(|()| Some(wanted)),
                // Nothing was committed. If the cause lasts, each call meets it again and reports it.
                _ => Ok(None),
            }
        })
    }
}
