//! Commits the claims of many calls that spend from budgets together, with one turn at each account for all of them.
//!
//! It handles only the claims that clearly fit. One that comes to its budget's limit or to its warning is left to a
//! transaction of its own, which first deletes what has expired (`budgets.rs`).

use std::collections::BTreeMap;

use sqlx::QueryBuilder;

use super::{
    Result, Store,
    budgets::{Account, Spend, total},
    dialect::Dialect,
    group_write::{CallWrite, GroupReport, WriteGroup},
    groups::GroupOutcome,
    values::{millis, storable},
};
use crate::amount::Amount;

/// An account that the group has locked.
#[derive(Clone)]
struct Locked<'a> {
    account: &'a Account,
    spent: Amount,
    may_warn: bool,
}

type Accounts<'a> = BTreeMap<&'a str, Locked<'a>>;

impl Store {
    pub(super) async fn write_spending_claims(self, claims: Vec<CallWrite>) -> Result<GroupOutcome> {
        let key_lifetime_ms = millis(self.0.key_lifetime);
        let unknown = |account| Locked { account, spent: Amount::default(), may_warn: true };
        let spends = claims.iter().flat_map(|claim| &claim.spends);
        let mut accounts: Accounts = spends.map(|Spend { account, .. }| (&*account.id, unknown(account))).collect();
        with_pool!(self, write, |pool| {
            let written = async {
                let (mut transaction, mut lock) = (pool.impatient_transaction().await?, QueryBuilder::new(""));
                // This update changes nothing, but locks each row and returns it.
                push_upsert(pool, &mut lock, &accounts, "a.spent");
                lock.push(concat!(" RETURNING id, spent, quiet_until_ms <= ", now_ms!()));
                let stored: Vec<(String, String, bool)> = lock.build_query_as().fetch_all(&mut *transaction).await?;
                for (id, spent, may_warn) in stored {
                    let locked = accounts.get_mut(&*id).ok_or(sqlx::Error::RowNotFound)?;
                    (locked.spent, locked.may_warn) = (total([&*spent])?, may_warn);
                }
                let mut if_all_spend = accounts.clone();
                let (mut fitting, others): (Vec<_>, Vec<_>) =
                    claims.iter().partition(|claim| spend_if_clear(&mut if_all_spend, claim));
                let mut report = GroupReport::default();
                if !fitting.is_empty() {
                    report = pool.write_steps(&mut transaction, &fitting, key_lifetime_ms).await?;
                }
                report.deferred = others.iter().map(|claim| claim.id.clone()).collect();
                fitting.retain(|claim| !report.left_out.contains(&claim.id));
                if fitting.is_empty() {
                    return transaction.rollback().await.map(|()| report);
                }
                fitting.iter().for_each(|claim| _ = spend_if_clear(&mut accounts, claim));
                let (mut insert, mut update) = (QueryBuilder::new(""), QueryBuilder::new(""));
                push_insert_spends(pool, &mut insert, &fitting);
                insert.build().execute(&mut *transaction).await?;
                push_upsert(pool, &mut update, &accounts, "excluded.spent");
                update.build().execute(&mut *transaction).await?;
                // Nothing would ever delete an account that was opened for a claim which is not among these.
                for id in accounts.iter().filter(|(_, locked)| locked.spent.is_zero()).map(|(id, _)| *id) {
                    sqlx::query("DELETE FROM budget_accounts WHERE id = $1")
                        .bind(id)
                        .execute(&mut *transaction)
                        .await?;
                }
                transaction.commit().await.map(|()| report)
            };
            GroupOutcome::of(written.await)
        })
    }
}

/// Adds the claim's amounts to its accounts, if each stays clear of its limit and of its warning.
fn spend_if_clear(accounts: &mut Accounts, claim: &CallWrite) -> bool {
    let is_clear = |spend: &Spend| {
        let Locked { spent, may_warn, .. } = &accounts[&*spend.account.id];
        spent + &spend.amount < *if *may_warn { &spend.warn_from } else { &spend.max }
    };
    let are_clear = claim.spends.iter().all(is_clear);
    for spend in claim.spends.iter().filter(|_| are_clear) {
        let locked = accounts.get_mut(&*spend.account.id).expect("the group has every account of its claims");
        locked.spent = &locked.spent + &spend.amount;
    }
    are_clear
}

/// Inserts the accounts, in the order in which all claims lock them. One that is there gets `spent`, which is SQL.
fn push_upsert<D: Dialect>(pool: &D, query: &mut QueryBuilder<D::Database>, accounts: &Accounts, spent: &str) {
    let texts = |Locked { account, spent, .. }: &Locked| {
        let Account { id, budget, per, project, holder } = account;
        [Some(id.as_str()), Some(budget), Some(per.into()), Some(project), holder.as_deref(), Some(&spent.to_string())]
            .map(|text| text.map(storable))
    };
    let rows = Vec::from_iter(accounts.values().map(texts));
    let rows = Vec::from_iter(rows.iter().map(|row| row.each_ref().map(Option::as_deref)));
    query.push(
        "INSERT INTO budget_accounts AS a (id, budget, per, project, holder, spent, quiet_until_ms) SELECT *, 0 FROM ",
    );
    pool.push_table(query, ["id", "budget", "per", "project", "holder", "spent"], &rows);
    query.push(" new WHERE TRUE ORDER BY id ON CONFLICT (id) DO UPDATE SET spent = ").push(spent);
}

fn push_insert_spends<D: Dialect>(pool: &D, query: &mut QueryBuilder<D::Database>, claims: &[&CallWrite]) {
    let mut rows = Vec::new();
    for CallWrite { id, spends, .. } in claims {
        let texts =
            |it: &Spend| [id.clone(), it.account.id.clone(), it.amount.to_string(), millis(it.every).to_string()];
        rows.extend(spends.iter().map(texts));
    }
    let rows = Vec::from_iter(rows.iter().map(|row| row.each_ref().map(|text| Some(text.as_str()))));
    query.push("INSERT INTO budget_spends (invocation_id, account_id, amount, expires_at_ms) ");
    query.push(format_args!("SELECT call, account, amount, CAST(window_ms AS bigint) + {} FROM ", D::NOW_MS));
    pool.push_table(query, ["call", "account", "amount", "window_ms"], &rows);
    query.push(" new");
}
