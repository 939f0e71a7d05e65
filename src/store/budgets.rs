//! The spending of budgets.
//!
//! Each amount that a call has spent is a row of `budget_spends` until it leaves its window. An *account* keeps the
//! total of its rows, so a claim reads one row however many calls came before it. Whoever changes an account's rows
//! first locks the account, which is what makes a budget exact across replicas. Every transaction locks its accounts
//! before any key or lock, and in the order of their ids, so that none can deadlock on them. Amounts are text, since SQLite has no
//! exact decimals, and so all sums are made here.

use std::time::Duration;

use chrono::{DateTime, Utc};
use tokio::sync::{Mutex, MutexGuard};

use super::{
    Result, Store,
    batches::in_batches,
    dialect::Dialect,
    values::{from_unix_ms, storable},
};
use crate::{amount::Amount, config::BudgetScope, json::JsonText};

/// The most expired rows of an account that one statement deletes.
pub(super) const EXPIRED_PER_BATCH: i64 = 1000;
const ACCOUNTS_PER_BATCH: i64 = 50;
/// A refusal looks at so many of the oldest rows to say when the call would fit, and then at so many. Most need few.
pub(super) const OUTLOOK_ROWS: [i64; 2] = [32, 10_000];

/// What one project, caller or end user spends of one budget.
#[derive(Debug, Clone)]
pub struct Account {
    pub(super) id: String,
    pub budget: String,
    pub per: BudgetScope,
    pub project: String,
    /// The caller or the end user. A project's account has none, and so has that of the calls with no end user.
    pub holder: Option<String>,
}

impl Account {
    pub fn new(budget: &str, per: BudgetScope, project: &str, holder: Option<&str>) -> Self {
        let id = crate::hash::short(JsonText::of(&(budget, per, project, holder)).json(), 16);
        Self { id, budget: budget.into(), per, project: project.into(), holder: holder.map(String::from) }
    }
}

/// What a call asks of one account, with its budget's terms.
#[derive(Debug, Clone)]
pub struct Spend {
    pub account: Account,
    pub amount: Amount,
    pub max: Amount,
    pub warn_from: Amount,
    pub every: Duration,
    /// Whether the budget's warning goes to the webhook.
    pub notifies: bool,
}

/// A spend that does not fit.
pub struct Shortfall {
    pub spend: Spend,
    pub spent: Amount,
    /// When the oldest amount leaves the window.
    pub more_free_at: Option<DateTime<Utc>>,
    /// When the spend fits, unless others come first. An amount above `max` never does.
    pub fits_at: Option<DateTime<Utc>>,
}

/// An account as it stands.
pub struct Balance {
    pub account: Account,
    pub spent: Amount,
    /// When the oldest amount leaves the window. A warning does not look it up.
    pub more_free_at: Option<DateTime<Utc>>,
}

/// Of the calls that are in no group, lets one at a time ask the database for an account. The others would each hold a
/// connection while they waited for its row, and leave none for calls that have no budget.
pub(super) struct AccountTurns([Mutex<()>; 64]);

impl Default for AccountTurns {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Mutex::default()))
    }
}

impl AccountTurns {
    /// Waits for each account's turn, in one order for all calls.
    pub async fn take(&self, spends: &[Spend]) -> Vec<MutexGuard<'_, ()>> {
        let place =
            |spend: &Spend| usize::from_str_radix(&spend.account.id[..2], 16).unwrap_or_default() % self.0.len();
        let mut turns = Vec::new();
        for place in std::collections::BTreeSet::from_iter(spends.iter().map(place)) {
            turns.push(self.0[place].lock().await);
        }
        turns
    }
}

/// A damaged amount fails the statement, and so refuses the call.
pub(super) fn total<'a>(amounts: impl IntoIterator<Item = &'a str>) -> sqlx::Result<Amount> {
    amounts
        .into_iter()
        .map(Amount::from_stored)
        .sum::<std::result::Result<_, _>>()
        .map_err(|error| sqlx::Error::Decode(error.into()))
}

/// When enough of these rows, which are the oldest, have left the window to free `needed`.
pub(super) fn freed_at(rows: &[(String, i64)], needed: &Amount) -> sqlx::Result<Option<i64>> {
    let mut freed = Amount::default();
    for (amount, expires_at_ms) in rows {
        freed = &freed + &total([&**amount])?;
        if freed >= *needed {
            return Ok(Some(*expires_at_ms));
        }
    }
    Ok(None)
}

// These steps run inside a transaction. They are macros because `with_pool!` compiles them once for each engine.

/// Deletes a batch of a locked account's expired rows. Gives their total, and whether there may be more. As with keys,
/// time that the clock skipped does not count.
macro_rules! delete_expired_spends {
    ($transaction:ident, $account_id:expr) => {{
        use $crate::store::budgets::{EXPIRED_PER_BATCH, total};
        let sql = concat!(
            "DELETE FROM budget_spends WHERE account_id = $1 AND invocation_id IN
             (SELECT invocation_id FROM budget_spends s WHERE account_id = $1 AND ",
            key_time_is_up!("s", now_ms!()),
            " LIMIT $2) RETURNING amount"
        );
        let delete = sqlx::query_scalar(sql).bind($account_id).bind(EXPIRED_PER_BATCH);
        let amounts: Vec<String> = delete.fetch_all(&mut *$transaction).await?;
        (total(amounts.iter().map(String::as_str))?, amounts.len() as i64 == EXPIRED_PER_BATCH)
    }};
}
pub(super) use delete_expired_spends;

/// Gives the `Shortfall` of a spend that does not fit in its locked account.
macro_rules! find_shortfall {
    ($transaction:ident, $spend:ident, $spent:ident) => {{
        use $crate::store::{budgets::*, values::from_unix_ms};
        let (needed, mut first, mut enough) = (&(&$spent + &$spend.amount) - &$spend.max, None, None);
        let can_fit = $spend.amount <= $spend.max;
        for limit in OUTLOOK_ROWS {
            let sql = "SELECT amount, expires_at_ms FROM budget_spends WHERE account_id = $1
                       ORDER BY expires_at_ms LIMIT $2";
            let rows: Vec<(String, i64)> =
                sqlx::query_as(sql).bind(&$spend.account.id).bind(limit).fetch_all(&mut *$transaction).await?;
            (first, enough) = (rows.first().map(|(_, at)| *at), freed_at(&rows, &needed)?);
            if enough.is_some() || !can_fit {
                break;
            }
        }
        if enough.is_none() && can_fit {
            let sql = "SELECT max(expires_at_ms) FROM budget_spends WHERE account_id = $1";
            enough = sqlx::query_scalar(sql).bind(&$spend.account.id).fetch_one(&mut *$transaction).await?;
        }
        let (more_free_at, fits_at) = (first.map(from_unix_ms), enough.filter(|_| can_fit).map(from_unix_ms));
        Box::new(Shortfall { spend: $spend.clone(), spent: $spent, more_free_at, fits_at })
    }};
}
pub(super) use find_shortfall;

/// Locks the accounts of `$spends`, and opens those that are new. Gives each spend with its account's total, and with
/// whether that may warn.
macro_rules! lock_accounts {
    ($transaction:ident, $spends:expr) => {{
        use $crate::store::{budgets::*, values::storable};
        let (mut spends, mut locked) = (Vec::from_iter($spends), Vec::new());
        spends.sort_by_key(|spend: &&Spend| &spend.account.id);
        for spend in spends {
            let Account { id, budget, per, project, holder } = &spend.account;
            // The update changes nothing, but locks the row and returns it.
            let sql = concat!(
                "INSERT INTO budget_accounts AS a (id, budget, per, project, holder, spent, quiet_until_ms)
                 VALUES ($1, $2, $3, $4, $5, '0', 0) ON CONFLICT (id) DO UPDATE SET spent = a.spent
                 RETURNING spent, quiet_until_ms <= ",
                now_ms!()
            );
            let lock = sqlx::query_as(sql).bind(id).bind(budget).bind(<&str>::from(per));
            let lock = lock.bind(storable(project)).bind(holder.as_deref().map(storable));
            let (stored, may_warn): (String, bool) = lock.fetch_one(&mut *$transaction).await?;
            locked.push((spend, total([&*stored])?, may_warn));
        }
        locked
    }};
}
pub(super) use lock_accounts;

/// Adds the event that says that the call `$id` has taken an account to `$spent`, which is past its budget's `warn_at`.
/// `$row_id` names the spend that did it.
macro_rules! append_warning {
    ($transaction:ident, $id:expr, $row_id:expr, $spend:ident, $spent:expr) => {{
        use $crate::store::events::{NewEvent, Subject, append_event_about};
        let Spend { account: Account { budget, per, project, holder, .. }, max, notifies, .. } = $spend;
        let find = sqlx::query_scalar("SELECT skill FROM invocations WHERE id = $1 AND skill IS NOT NULL").bind($id);
        let skill: Option<String> = find.fetch_optional(&mut *$transaction).await?;
        let details = serde_json::json!({
            "name": budget, "per": per, "project": project, "holder": holder,
            "spent": $spent, "left": (max - $spent).max(Default::default()), "max": max,
            "invocation_id": $id, "notify": notifies,
        });
        let subject = Subject { event_id: format!("{}.{budget}", $row_id), caller: None, on_behalf_of: None };
        let kind = $crate::store::event_types::BUDGET_WARNING;
        let event = NewEvent { kind, by: None, project: Some(project), skill: skill.as_deref(), details };
        append_event_about!($transaction, subject, &event);
    }};
}
pub(super) use append_warning;

/// Spends for the call `$id` from what `lock_accounts!` gave. Gives the balances that operators are to be warned of, or
/// else the first `Shortfall`, after which the transaction must be rolled back.
///
/// What has been used already `$may_overdraw`. Its `$row_id` is not the call's id, so it is never given back.
macro_rules! spend_budgets {
    ($transaction:ident, $id:expr, $locked:expr) => {
        $crate::store::budgets::spend_budgets!($transaction, $id, $id, false, $locked)
    };
    ($transaction:ident, $id:expr, $row_id:expr, $may_overdraw:expr, $locked:expr) => {
        'spends: {
            use $crate::store::{budgets::*, values::millis};
            let mut warnings = Vec::new();
            for (spend, mut spent, may_warn) in $locked {
                let account_id = &spend.account.id;
                // The total may include expired rows, which matters only near the limit.
                let mut may_have_expired = true;
                let limit = if may_warn { &spend.warn_from } else { &spend.max };
                while may_have_expired && &spent + &spend.amount >= *limit {
                    let expired;
                    (expired, may_have_expired) = delete_expired_spends!($transaction, account_id);
                    spent = &spent - &expired;
                }
                let after = &spent + &spend.amount;
                if after > spend.max && !$may_overdraw {
                    break 'spends Err(find_shortfall!($transaction, spend, spent));
                }
                let sql = concat!(
                    "INSERT INTO budget_spends (invocation_id, account_id, amount, expires_at_ms) VALUES ($1, $2, $3, $4 + ",
                    now_ms!(),
                    ")"
                );
                let insert = sqlx::query(sql).bind($row_id).bind(account_id).bind(spend.amount.to_string());
                insert.bind(millis(spend.every)).execute(&mut *$transaction).await?;
                // An account that hovers at the mark warns once in a window, and not at each call.
                let warns = may_warn && after >= spend.warn_from;
                let sql = concat!(
                    "UPDATE budget_accounts SET spent = $2, quiet_until_ms = coalesce($3 + ",
                    now_ms!(),
                    ", quiet_until_ms) WHERE id = $1"
                );
                let update = sqlx::query(sql).bind(account_id).bind(after.to_string());
                update.bind(warns.then(|| millis(spend.every))).execute(&mut *$transaction).await?;
                if warns {
                    append_warning!($transaction, $id, $row_id, spend, &after);
                    warnings.push(Balance { account: spend.account.clone(), spent: after, more_free_at: None });
                }
            }
            Ok::<_, Box<Shortfall>>(warnings)
        }
    };
}
pub(super) use spend_budgets;

/// Locks an account, runs `$delete`, which gives the total of the rows that it deleted, and lowers the account by that.
macro_rules! lower_account {
    ($transaction:ident, $account_id:expr, $delete:expr) => {{
        let sql = "UPDATE budget_accounts SET spent = spent WHERE id = $1 RETURNING spent";
        let stored: Option<String> =
            sqlx::query_scalar(sql).bind($account_id).fetch_optional(&mut *$transaction).await?;
        // Another replica may have just deleted the account. Nothing is locked then, and a claim may be opening it
        // anew.
        if let Some(stored) = stored {
            let spent = &$crate::store::budgets::total([&*stored])? - &$delete;
            let query = match spent.is_zero() {
                true => sqlx::query("DELETE FROM budget_accounts WHERE id = $1").bind($account_id),
                false => {
                    let sql = "UPDATE budget_accounts SET spent = $2 WHERE id = $1";
                    sqlx::query(sql).bind($account_id).bind(spent.to_string())
                }
            };
            query.execute(&mut *$transaction).await?;
        }
    }};
}
pub(super) use lower_account;

/// Gives the ids of the accounts that the call `$id` has spent from, in order.
macro_rules! accounts_of {
    ($transaction:ident, $id:expr) => {{
        let sql = "SELECT account_id FROM budget_spends WHERE invocation_id = $1 ORDER BY account_id";
        let ids: Vec<String> = sqlx::query_scalar(sql).bind($id).fetch_all(&mut *$transaction).await?;
        ids
    }};
}
pub(super) use accounts_of;

/// Locks those accounts, at the start of a transaction that may end with `give_back_spends!`.
macro_rules! lock_accounts_of {
    ($transaction:ident, $id:expr) => {
        for account_id in $crate::store::budgets::accounts_of!($transaction, $id) {
            let sql = "UPDATE budget_accounts SET spent = spent WHERE id = $1";
            sqlx::query(sql).bind(account_id).execute(&mut *$transaction).await?;
        }
    };
}
pub(super) use lock_accounts_of;

/// Gives back what the call `$id` has spent. Doing so again changes nothing. It reads the accounts anew, since a claim
/// whose commit went unanswered may have ended only meanwhile.
macro_rules! give_back_spends {
    ($transaction:ident, $id:expr) => {{
        for account_id in &$crate::store::budgets::accounts_of!($transaction, $id) {
            $crate::store::budgets::lower_account!($transaction, account_id, {
                let sql = "DELETE FROM budget_spends WHERE invocation_id = $1 AND account_id = $2 RETURNING amount";
                let delete = sqlx::query_scalar(sql).bind($id).bind(account_id);
                let amounts: Vec<String> = delete.fetch_all(&mut *$transaction).await?;
                $crate::store::budgets::total(amounts.iter().map(String::as_str))?
            });
        }
    }};
}
pub(super) use give_back_spends;

impl Store {
    /// Finds the first of a call's spends that would not fit now. It spends nothing.
    pub async fn find_shortfall(&self, id: &str, spends: &[Spend]) -> Result<Option<Box<Shortfall>>> {
        if spends.is_empty() {
            return Ok(None);
        }
        let _turns = self.0.account_turns.take(spends).await;
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            let spent = spend_budgets!(transaction, id, lock_accounts!(transaction, spends));
            transaction.rollback().await.map(|()| spent.err())
        })
    }

    /// Charges the tokens of one of a call's requests to a model, whether or not they fit. Doing so again changes
    /// nothing. Returns the balances that operators are to be warned of.
    pub async fn charge_tokens(&self, id: &str, request: usize, spends: &[Spend]) -> Result<Vec<Balance>> {
        let (row_id, _turns) = (format!("{id}.{request}"), self.0.account_turns.take(spends).await);
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            let locked = lock_accounts!(transaction, spends);
            if !accounts_of!(transaction, &row_id).is_empty() {
                return transaction.rollback().await.map(|()| Vec::new());
            }
            let warnings = spend_budgets!(transaction, id, &row_id, true, locked).unwrap_or_default();
            transaction.commit().await.map(|()| warnings)
        })
    }

    /// Up to `limit` accounts of a budget, those that have spent most first.
    pub async fn balances(
        &self,
        budget: &str,
        per: BudgetScope,
        project: Option<&str>,
        holder: Option<&str>,
        limit: u32,
    ) -> Result<Vec<Balance>> {
        type Row = (String, Option<String>, String, Option<String>, Option<i64>);
        let mut balances: Vec<Balance> = with_pool!(self, read, |pool| {
            // One statement reads each total and its expired rows, so that they agree.
            let sql = concat!(
                "SELECT project, holder, spent,
                        (SELECT string_agg(amount, ' ') FROM budget_spends s WHERE account_id = a.id AND ",
                key_time_is_up!("s", now_ms!()),
                "), (SELECT min(expires_at_ms) FROM budget_spends WHERE account_id = a.id AND expires_at_ms > ",
                now_ms!(),
                ") FROM (SELECT * FROM budget_accounts WHERE budget = $1 AND per = $2
                         AND project = coalesce($3, project) AND (holder = $4 OR $4 IS NULL)
                         ORDER BY CAST(spent AS double precision) DESC, id LIMIT $5) a"
            );
            let query = sqlx::query_as(sql).bind(budget).bind(<&str>::from(per)).bind(project.map(storable));
            let rows: Vec<Row> = query.bind(holder.map(storable)).bind(i64::from(limit)).fetch_all(pool).await?;
            let balance = |(project, holder, stored, expired, next): Row| {
                let spent = &total([&*stored])? - &total(expired.iter().flat_map(|amounts| amounts.split(' ')))?;
                let account = Account::new(budget, per, &project, holder.as_deref());
                Ok(Balance { account, spent, more_free_at: next.map(from_unix_ms) })
            };
            rows.into_iter().map(balance).collect()
        })?;
        balances.retain(|balance| !balance.spent.is_zero());
        balances.sort_by(|a, b| b.spent.cmp(&a.spent));
        Ok(balances)
    }

    /// Deletes the rows that have left their windows, and the accounts that have none left.
    pub(super) async fn purge_spends(&self) -> Result<()> {
        in_batches(1, || async {
            let accounts: Vec<String> = with_pool!(self, lookup, |pool| {
                let sql = concat!(
                    "SELECT DISTINCT account_id FROM (SELECT account_id FROM budget_spends s WHERE ",
                    key_time_is_up!("s", now_ms!()),
                    " LIMIT $1) expired"
                );
                sqlx::query_scalar(sql).bind(ACCOUNTS_PER_BATCH).fetch_all(pool).await
            })?;
            let mut has_more = accounts.len() > 1;
            for account_id in &accounts {
                has_more |= with_pool!(self, write, |pool| {
                    let (mut transaction, mut may_have_more) = (pool.transaction().await?, false);
                    lower_account!(transaction, account_id, {
                        let expired;
                        (expired, may_have_more) = delete_expired_spends!(transaction, account_id);
                        expired
                    });
                    transaction.commit().await.map(|()| may_have_more)
                })?;
            }
            Ok(has_more.into())
        })
        .await
    }
}
