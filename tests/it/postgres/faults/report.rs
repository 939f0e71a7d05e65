//! Compares what the clients were told, what the database has, and what the skills did.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    fmt,
};

use uuid::Uuid;

use super::{
    cluster::Cluster,
    mix::{BUDGET, Kind, Write},
    writer::{Answer, Outcome},
};
use crate::support::*;

/// What must never happen.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Violation {
    EffectRepeated,
    /// A write ran while another did for the same account, and no gateway was frozen.
    Overlap,
    UnexpectedAnswer,
    AnswerWithoutRecord,
    /// No record says that the write succeeded, or that it may have.
    EffectWithoutRecord,
    SuccessWithoutEffect,
    WrongFile,
    /// A user's effects add up to more than the budget.
    Overspent,
    /// What a user has spent is not the sum of the writes that took effect or are in doubt.
    WrongSpending,
}

#[derive(Debug, Default, Clone, Copy)]
pub struct Counts {
    pub writes: usize,
    pub keyless: usize,
    pub took_effect: usize,
    pub in_doubt: usize,
    pub over_budget: usize,
}

pub struct Report {
    pub kinds: BTreeMap<Kind, Counts>,
    pub total: Counts,
    pub in_doubt: HashSet<Write>,
    pub retries: u64,
    repeats: usize,
    /// A frozen gateway cannot stop its skill when its lease ends, so the manual promises no order then.
    overlaps_while_frozen: usize,
    pub files_checked: usize,
    pub budgets_run_out: usize,
    /// The cases of each violation: a write's number, an end user, or an answer.
    pub violations: BTreeMap<Violation, Vec<String>>,
}

impl Report {
    pub fn of(cluster: &Cluster, answers: &[Answer]) -> Self {
        let site = &cluster.site;
        let writes_where = |condition| -> HashSet<_> {
            select(site, "arguments ->> 'id'", condition).lines().map(Write::parse).collect()
        };
        let (applied, in_doubt) = (writes_where("executed AND status = 'success'"), writes_where("in_doubt"));
        let mut effects = HashMap::<_, u32>::new();
        site.effects().iter().for_each(|number| *effects.entry(Write::parse(number)).or_default() += 1);
        let numbers = |writes: &mut dyn Iterator<Item = &Write>| Vec::from_iter(writes.map(|it| it.0.to_string()));
        let unexpected = answers.iter().filter_map(|answer| match &answer.outcome {
            Outcome::Unexpected(what) => Some(format!("{}: {what}", answer.write.0)),
            _ => None,
        });
        let [overlaps, overlaps_while_frozen] = ["out/overlaps", "out/overlaps-while-frozen"]
            .map(|name| fs::read_to_string(site.path(name)).unwrap_or_default());
        let files = attached_files(site, answers);
        let mut unrecorded = effects.keys().filter(|it| !applied.contains(it) && !in_doubt.contains(it));
        let violations = BTreeMap::from([
            (Violation::EffectRepeated, numbers(&mut effects.iter().filter(|it| *it.1 > 1).map(|it| it.0))),
            (Violation::Overlap, overlaps.lines().map(String::from).collect()),
            (Violation::UnexpectedAnswer, unexpected.collect()),
            (Violation::AnswerWithoutRecord, answers_without_record(site, answers)),
            (Violation::EffectWithoutRecord, numbers(&mut unrecorded)),
            (Violation::SuccessWithoutEffect, numbers(&mut applied.iter().filter(|it| !effects.contains_key(it)))),
            (Violation::WrongFile, wrong_files(cluster, &files)),
            (Violation::Overspent, overspent(&effects)),
            (Violation::WrongSpending, wrong_spending(site, &effects, &in_doubt)),
        ]);

        let refusals = answers.iter().filter(|answer| matches!(answer.outcome, Outcome::OverBudget { .. }));
        let refused: HashSet<_> = refusals.map(|answer| answer.write).collect();
        let writes: HashSet<_> = answers.iter().map(|answer| answer.write).collect();
        let (mut kinds, mut total) = (BTreeMap::<_, Counts>::new(), Counts::default());
        for write in &writes {
            let (took_effect, is_in_doubt) = (effects.contains_key(write), in_doubt.contains(write));
            for counts in [kinds.entry(write.kind()).or_default(), &mut total] {
                counts.writes += 1;
                counts.keyless += usize::from(write.is_keyless());
                counts.took_effect += usize::from(took_effect);
                counts.in_doubt += usize::from(is_in_doubt);
                counts.over_budget += usize::from(!took_effect && !is_in_doubt && refused.contains(write));
            }
        }
        Self {
            kinds,
            total,
            in_doubt,
            retries: answers.iter().map(|answer| u64::from(answer.retries)).sum(),
            repeats: answers.len() - writes.len(),
            overlaps_while_frozen: overlaps_while_frozen.lines().count(),
            files_checked: files.len(),
            budgets_run_out: HashSet::<_>::from_iter(refused.iter().map(|write| write.user())).len(),
            violations,
        }
    }

    pub fn is_sound(&self) -> bool {
        self.violations.values().all(Vec::is_empty)
    }
}

/// One line for each record that meets the condition. They come as one text, since a million rows are slow to decode.
fn select(site: &Site, expression: &str, condition: &str) -> String {
    site.sql(&format!("SELECT coalesce(string_agg({expression}, E'\\n'), '') FROM invocations WHERE {condition}"))
        .remove(0)
}

fn answers_without_record(site: &Site, answers: &[Answer]) -> Vec<String> {
    let [succeeded, others] = ["status = 'success'", "status <> 'success'"].map(|condition| {
        HashSet::<Uuid>::from_iter(select(site, "id", condition).lines().map(|id| id.parse().unwrap()))
    });
    let is_lost = |answer: &&Answer| match &answer.outcome {
        Outcome::Success { invocation, .. } => !succeeded.contains(invocation),
        // A result that comes late turns a doubt into a success.
        Outcome::Doubt { invocation } => !others.contains(invocation) && !succeeded.contains(invocation),
        Outcome::OverBudget { invocation } => !others.contains(invocation),
        Outcome::Unexpected(_) => false,
    };
    answers.iter().filter(is_lost).map(|answer| answer.write.0.to_string()).collect()
}

/// The file that each success of a `File` write names, in an answer or in a record. A missing id is empty.
fn attached_files(site: &Site, answers: &[Answer]) -> Vec<(Write, String)> {
    let condition = format!("skill = '{}' AND executed AND status = 'success'", Kind::File.skill());
    let rows = select(site, "concat(arguments ->> 'id', ' ', result #>> '{file,id}')", &condition);
    let recorded = rows.lines().map(|row| row.split_once(' ').unwrap()).map(|it| (Write::parse(it.0), it.1.into()));
    let answered = answers.iter().filter_map(|answer| match &answer.outcome {
        Outcome::Success { file, .. } if answer.write.kind() == Kind::File => {
            Some((answer.write, file.clone().unwrap_or_default()))
        }
        _ => None,
    });
    BTreeSet::from_iter(recorded.chain(answered)).into_iter().collect()
}

fn wrong_files(cluster: &Cluster, files: &[(Write, String)]) -> Vec<String> {
    const DOWNLOADS_AT_ONCE: usize = 4;
    let check_share = |number: usize| {
        let client = cluster.client(number % 2);
        let is_wrong = |(write, id): &&(Write, String)| {
            let mut expected = write.document();
            expected.reverse();
            let reply = client.try_send(reqwest::Method::GET, &format!("/files/{id}"), Vec::new());
            !reply.is_ok_and(|reply| reply.bytes == expected)
        };
        let share = files.iter().skip(number).step_by(DOWNLOADS_AT_ONCE);
        Vec::from_iter(share.filter(is_wrong).map(|(write, id)| format!("{}: {id}", write.0)))
    };
    together(DOWNLOADS_AT_ONCE, check_share).concat()
}

/// The tenths that the budgeted ones among these writes add up to for each end user.
fn sum_by_user(writes: impl Iterator<Item = Write>) -> BTreeMap<String, u64> {
    let mut sums = BTreeMap::new();
    for write in writes.filter(|write| write.kind() == Kind::Budgeted) {
        *sums.entry(write.user()).or_default() += write.tenths();
    }
    sums
}

fn overspent(effects: &HashMap<Write, u32>) -> Vec<String> {
    let paid = sum_by_user(effects.iter().flat_map(|(write, count)| std::iter::repeat_n(*write, *count as usize)));
    paid.iter().filter(|(_, tenths)| **tenths > BUDGET).map(|(user, tenths)| format!("{user} {tenths}")).collect()
}

fn wrong_spending(site: &Site, effects: &HashMap<Write, u32>, in_doubt: &HashSet<Write>) -> Vec<String> {
    let owed = sum_by_user(effects.keys().chain(in_doubt.iter().filter(|it| !effects.contains_key(it))).copied());
    let owed = BTreeSet::from_iter(owed.iter().map(|(user, tenths)| format!("{user} {tenths}")));
    let spent =
        BTreeSet::from_iter(site.sql(
            "SELECT holder || ' ' || trim_scale(spent::numeric * 10) FROM budget_accounts WHERE spent::numeric <> 0",
        ));
    let expected = owed.difference(&spent).map(|it| format!("expected {it}"));
    expected.chain(spent.difference(&owed).map(|it| format!("found {it}"))).collect()
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "Kind          Writes   With no key   Took effect   In doubt   Over budget")?;
        let kinds = self.kinds.iter().map(|(kind, counts)| (format!("{kind:?}"), *counts));
        for (name, counts) in kinds.chain([("All".into(), self.total)]) {
            let Counts { writes, keyless, took_effect, in_doubt, over_budget } = counts;
            writeln!(out, "{name:<10}{writes:>10}{keyless:>14}{took_effect:>14}{in_doubt:>11}{over_budget:>14}")?;
        }
        writeln!(
            out,
            "In doubt because made to time out: {}",
            self.in_doubt.iter().filter(|it| it.overruns()).count()
        )?;
        writeln!(out, "Retries: {}\nRepeats of another client's write: {}", self.retries, self.repeats)?;
        writeln!(out, "Files checked: {}\nBudgets that ran out: {}", self.files_checked, self.budgets_run_out)?;
        writeln!(out, "Overlaps while a gateway was frozen: {}", self.overlaps_while_frozen)?;
        for (violation, cases) in &self.violations {
            writeln!(out, "{violation:?}: {}", cases.len())?;
            cases.iter().take(10).try_for_each(|case| writeln!(out, "    {case}"))?;
        }
        Ok(())
    }
}
