//! Turns calls into examples in the background. The call path only notes a call's id, so learning never delays it.

use std::{
    collections::{BTreeSet, HashMap, HashSet, hash_map::Entry},
    sync::Mutex,
    time::Duration,
};

use tokio::time::{Instant, sleep};

use super::confirmation::{Verdict, verdict};
use crate::{
    route::{
        shares::{self, EXAMPLES_PER_SKILL, Supplier},
        terms,
    },
    store::{
        self, Store,
        learning::{ExampleChange, ExampleFilter, Exchange, ExchangeCall, LearnedExample},
    },
};

const REVIEW_EVERY: Duration = Duration::from_secs(1);
/// Further calls are not learned from until the review has caught up.
const MAX_NOTED_CALLS: usize = 10_000;
const CALLS_PER_SEARCH: usize = 1000;
/// The changes for this many calls share a transaction, which on SQLite keeps other calls' records waiting.
const CALLS_PER_COMMIT: usize = 25;
/// A start reviews this many of the latest questions, because the last run may have ended before it got to them.
const QUESTIONS_AT_START: usize = 2000;

pub struct Reviewer {
    store: Store,
    /// The ids of the calls whose exchanges are yet to be reviewed.
    noted: Mutex<BTreeSet<String>>,
}

/// The changes that have been decided, and the skills' examples as they will be after those.
#[derive(Default)]
struct Plan {
    changes: Vec<ExampleChange>,
    /// By project and skill, in the order in which their questions were asked.
    examples: HashMap<(String, String), Vec<LearnedExample>>,
}

impl Reviewer {
    pub fn new(store: Store) -> Self {
        Self { store, noted: Mutex::default() }
    }

    pub fn note_call(&self, id: &str) {
        let mut noted = self.noted.lock().expect("it is never poisoned");
        if noted.len() < MAX_NOTED_CALLS {
            noted.insert(id.into());
        }
    }

    /// Reviews the noted calls for as long as the gateway runs. The store logs a failure, and the calls are tried again.
    pub async fn run(&self) {
        let recent = self.store.calls_after_latest_questions(QUESTIONS_AT_START).await;
        recent.iter().flatten().for_each(|id| self.note_call(id));
        loop {
            sleep(REVIEW_EVERY).await;
            let noted = Vec::from_iter(std::mem::take(&mut *self.noted.lock().expect("it is never poisoned")));
            for ids in noted.chunks(CALLS_PER_SEARCH) {
                if self.review_routed(ids).await.is_err() {
                    ids.iter().for_each(|id| self.note_call(id));
                }
            }
        }
    }

    async fn review_routed(&self, ids: &[String]) -> store::Result<()> {
        let mut reviewed = HashSet::new();
        for ids in self.store.calls_after_questions(ids).await?.chunks(CALLS_PER_COMMIT) {
            let started = Instant::now();
            self.review(ids, &mut reviewed).await?;
            // Calls have the database and the processor to themselves four fifths of the time.
            sleep(4 * started.elapsed()).await;
        }
        Ok(())
    }

    /// Brings the examples in line with the exchanges of these calls, except for those of the calls in `reviewed`.
    pub async fn review(&self, ids: &[String], reviewed: &mut HashSet<String>) -> store::Result<()> {
        let mut plan = Plan::default();
        for id in ids {
            if !reviewed.contains(id)
                && let Some(exchange) = self.store.exchange_of(id).await?
            {
                self.plan(&exchange, &mut plan).await?;
                reviewed.extend(exchange.calls.into_iter().map(|call| call.id));
            }
        }
        if !plan.changes.is_empty() {
            self.store.change_examples(&plan.changes).await?;
        }
        // Feedback or a second call may have reached another replica since the exchange was read, and found nothing to
        // take back yet. So each new example gets one more look.
        for change in &plan.changes {
            if let ExampleChange::Add(example) = change {
                self.note_call(&example.invocation_id);
            }
        }
        Ok(())
    }

    async fn plan(&self, exchange: &Exchange, plan: &mut Plan) -> store::Result<()> {
        let (mut verdict, question) = (verdict(exchange), &exchange.question);
        let objection = match verdict {
            Verdict::Rejected(call) => call.objection_id.clone().zip(Some(call.skill.clone())),
            Verdict::Confirmed(_) | Verdict::Unclear => None,
        };
        if objection.as_ref().map(|(id, _)| id) != question.objection_id.as_ref() {
            plan.changes.push(ExampleChange::SetObjection { question_id: question.id.clone(), objection });
        }
        if let Verdict::Confirmed(call) = verdict {
            let rejected = self.store.requests_rejected_since(exchange, &call.skill).await?;
            if rejected.iter().any(|query| terms::is_same_request(query, &question.query)) {
                verdict = Verdict::Unclear;
            }
        }
        let mut taken_back = BTreeSet::from_iter(question.was_learned.then(|| question.id.clone()));
        match verdict {
            Verdict::Confirmed(_) if question.was_learned => return Ok(()),
            Verdict::Confirmed(call) => {
                let examples = self.examples_of(exchange, call, plan).await?;
                let changes = add(new_example(exchange, call), examples);
                plan.changes.extend(changes);
            }
            // The example may have come from another time that the caller made the same request, before the feedback.
            Verdict::Rejected(call) => {
                let is_wrong = |it: &mut LearnedExample| {
                    Some(&it.question_id) < call.objection_id.as_ref()
                        && is_repeat(it, &exchange.caller, &question.query)
                };
                let examples = self.examples_of(exchange, call, plan).await?;
                taken_back.extend(examples.extract_if(.., is_wrong).map(|it| it.question_id));
            }
            Verdict::Unclear => {}
        }
        plan.changes.extend(taken_back.into_iter().map(|question_id| ExampleChange::TakeBack { question_id }));
        Ok(())
    }

    /// The examples that a call's skill will have in its project once the plan so far has been carried out.
    async fn examples_of<'a>(
        &self,
        exchange: &Exchange,
        call: &ExchangeCall,
        plan: &'a mut Plan,
    ) -> store::Result<&'a mut Vec<LearnedExample>> {
        Ok(match plan.examples.entry((exchange.project.clone(), call.skill.clone())) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(entry) => {
                let (project, skill) = entry.key().clone();
                let filter = ExampleFilter { project: Some(project), skill: Some(skill), ..ExampleFilter::default() };
                // Replicas that add at the same time can leave a few too many, which the next addition evicts.
                let mut examples = self.store.learned_examples(&filter, 2 * EXAMPLES_PER_SKILL).await?;
                examples.sort_by(|a, b| a.question_id.cmp(&b.question_id));
                entry.insert(examples)
            }
        })
    }
}

fn new_example(exchange: &Exchange, call: &ExchangeCall) -> LearnedExample {
    LearnedExample {
        id: LearnedExample::new_id(),
        learned_at: store::now(),
        project: exchange.project.clone(),
        skill: call.skill.clone(),
        query: exchange.question.query.clone(),
        caller: exchange.caller.clone(),
        on_behalf_of: call.on_behalf_of.clone().or_else(|| exchange.question.on_behalf_of.clone()),
        invocation_id: call.id.clone(),
        question_id: exchange.question.id.clone(),
    }
}

/// Adds an example to those of its skill, and evicts the older of two repeats and whatever is then too many.
fn add(example: LearnedExample, examples: &mut Vec<LearnedExample>) -> Vec<ExampleChange> {
    let (caller, query) = (example.caller.clone(), example.query.clone());
    let mut changes = vec![ExampleChange::Add(example.clone())];
    examples.retain(|it| it.question_id != example.question_id);
    examples.insert(examples.partition_point(|it| it.question_id < example.question_id), example);
    let repeats = Vec::from_iter((0..examples.len()).filter(|at| is_repeat(&examples[*at], &caller, &query)));
    let mut evicted = Vec::from_iter(repeats.into_iter().rev().skip(1).map(|at| examples.remove(at)));
    while examples.len() > EXAMPLES_PER_SKILL {
        let suppliers: Vec<Supplier> = examples.iter().map(|it| (&*it.caller, it.on_behalf_of.as_deref())).collect();
        evicted.push(examples.remove(shares::next_to_evict(&suppliers).expect("there are examples")));
    }
    changes.extend(evicted.into_iter().map(|it| ExampleChange::Evict { question_id: it.question_id }));
    changes
}

fn is_repeat(example: &LearnedExample, caller: &str, query: &str) -> bool {
    example.caller == caller && terms::is_same_request(&example.query, query)
}
