//! Counts the tokens of one call's requests to models, and charges them to its budgets.
//!
//! A request is noted with an estimate before it is sent. So one that is dropped halfway, by a timeout or a
//! cancellation, is still counted when the call ends.

use std::{
    sync::{
        Mutex, MutexGuard,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use tokio::sync::{RwLock, RwLockReadGuard};
use tokio_util::sync::CancellationToken;

use crate::{
    call::{budget_warnings, token_budgets::TokenBudgets},
    envelope::Failure,
    store::{Store, budgets::Spend},
    usage::{TokenCount, Tokens},
};

/// A call's completions run side by side only while its budgets have room for this many of its largest, which is as
/// many as a worker has under way at once.
const COMPLETIONS_OF_ROOM: u64 = 32;
const RETRY_PAUSE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Meter {
    completions: AtomicUsize,
    requests: Mutex<Vec<MeteredRequest>>,
    /// Lets one completion at a time ask the budgets.
    admission: tokio::sync::Mutex<()>,
    /// Each completion that spends from a budget holds this for reading, so that another can wait for them all.
    under_way: RwLock<()>,
}

struct MeteredRequest {
    model: String,
    /// It is absent if the request has cost nothing.
    count: Option<TokenCount>,
    state: RequestState,
}

#[derive(Clone, Copy, PartialEq)]
enum RequestState {
    Sent,
    Ended,
    Charged,
}

impl Meter {
    fn requests(&self) -> MutexGuard<'_, Vec<MeteredRequest>> {
        self.requests.lock().unwrap()
    }

    /// Counts a completion, and returns how many the call has now begun.
    pub fn count_completion(&self) -> usize {
        self.completions.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// Waits until a completion may start without running far past the budgets. It keeps the guard until it has ended.
    pub async fn admit(&self, budgets: &TokenBudgets<'_>, store: &Store) -> Result<RwLockReadGuard<'_, ()>, Failure> {
        let _admission = self.admission.lock().await;
        let has_room = match self.largest().filter(|_| self.under_way.try_write().is_err()) {
            Some(Tokens { input_tokens, output_tokens, .. }) => {
                let room = Tokens::new(COMPLETIONS_OF_ROOM * input_tokens, COMPLETIONS_OF_ROOM * output_tokens);
                budgets.have_room_for(room, store).await?
            }
            None => false,
        };
        if !has_room {
            drop(self.under_way.write().await);
        }
        Ok(self.under_way.read().await)
    }

    /// The most tokens that a request has taken. It is absent until one has ended.
    fn largest(&self) -> Option<Tokens> {
        let requests = self.requests();
        let counted = || requests.iter().filter_map(|it| Some((it.state, it.count?.tokens())));
        counted().find(|(state, _)| *state != RequestState::Sent)?;
        counted().map(|(_, tokens)| tokens).max_by_key(|tokens| tokens.total_tokens)
    }

    /// Notes a request that is about to be sent. Dropping the result leaves its estimate to be charged.
    pub fn begin(&self, model: &str, estimate: TokenCount) -> SentRequest<'_> {
        let mut requests = self.requests();
        requests.push(MeteredRequest { model: model.into(), count: Some(estimate), state: RequestState::Sent });
        SentRequest { meter: self, number: requests.len() - 1 }
    }

    /// The model and the tokens of each request that has cost any.
    pub fn counts(&self) -> Vec<(String, TokenCount)> {
        self.requests().iter().filter_map(|request| Some((request.model.clone(), request.count?))).collect()
    }

    pub fn has_spent(&self) -> bool {
        self.requests().iter().any(|request| request.count.is_some())
    }

    /// Charges the requests that have ended and are not charged yet. Two that do so at once charge nothing twice.
    pub async fn charge(&self, id: &str, budgets: &TokenBudgets<'_>, store: &Store) -> Result<(), Failure> {
        for (number, spends) in self.uncharged(budgets) {
            budget_warnings::log(&store.charge_tokens(id, number, &spends).await?, &spends);
            self.requests()[number].state = RequestState::Charged;
        }
        Ok(())
    }

    /// The same for a call that has ended. If the database does not answer, a task keeps trying until `stop`. Nothing
    /// adds to those tasks meanwhile, since no completion starts while the budgets cannot be read.
    pub async fn settle(&self, id: &str, budgets: &TokenBudgets<'_>, store: &Store, stop: &CancellationToken) {
        if self.charge(id, budgets, store).await.is_ok() {
            return;
        }
        let (uncharged, id, store) = (self.uncharged(budgets), id.to_owned(), store.clone());
        tokio::spawn(stop.clone().run_until_cancelled_owned(async move {
            for (number, spends) in uncharged {
                while store.charge_tokens(&id, number, &spends).await.is_err() {
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
            }
        }));
    }

    fn uncharged(&self, budgets: &TokenBudgets) -> Vec<(usize, Vec<Spend>)> {
        let requests = self.requests();
        let ended = requests.iter().enumerate().filter(|(_, request)| request.state == RequestState::Ended);
        let charges = ended.filter_map(|(number, request)| Some((number, budgets.charges(request.count?.tokens()))));
        charges.filter(|(_, spends)| !spends.is_empty()).collect()
    }
}

pub struct SentRequest<'a> {
    meter: &'a Meter,
    number: usize,
}

impl SentRequest<'_> {
    /// Replaces the estimate with what the request has cost.
    pub fn end(self, count: Option<TokenCount>) {
        self.meter.requests()[self.number].count = count;
    }
}

impl Drop for SentRequest<'_> {
    fn drop(&mut self) {
        self.meter.requests()[self.number].state = RequestState::Ended;
    }
}
