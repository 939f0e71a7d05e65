//! Chooses, among proposals that are good alone, those that are also good together.
//!
//! Two edits can tip a question that neither tips alone, and one can take the questions that showed another's gain.

use std::{cmp::Reverse, collections::BTreeSet};

use anyhow::Result;

use super::{
    evaluation::{Difference, Evaluation},
    proposal::{HeldBack, Proposal},
};

/// Removes proposals until the rest break no question, and each still has its gain. Returns the questions that they fix.
pub async fn choose(
    evaluation: &mut Evaluation,
    proposals: &mut Vec<Proposal>,
    held_back: &mut Vec<HeldBack>,
) -> Result<Vec<usize>> {
    proposals.sort_by_key(|proposal| Reverse(proposal.fixed.len()));
    loop {
        let all: Vec<_> = proposals.iter().collect();
        let difference = evaluation.compare(&all, &evaluation.all()).await?;
        // Only the questions that have gone wrong are routed again, to find the proposals that are to blame.
        let mut watched: BTreeSet<_> = difference.broken.iter().map(|(position, _)| *position).collect();
        watched.extend(without_gain(evaluation, &all, &difference).flat_map(|proposal| proposal.fixed.clone()));
        if watched.is_empty() {
            return Ok(difference.fixed);
        }
        let (watched, mut kept) = (Vec::from_iter(watched), Vec::new());
        for proposal in proposals.drain(..) {
            let tried: Vec<_> = kept.iter().chain([&proposal]).collect();
            let mut difference = evaluation.compare(&tried, &watched).await?;
            let is_watched = |it: &&Proposal| it.fixed.iter().all(|position| watched.contains(position));
            let loss = without_gain(evaluation, &tried, &difference).find(is_watched).map(|loser| {
                match std::ptr::eq(loser, &proposal) {
                    true => "its gain is gone".into(),
                    false => format!("it undoes the gain of `{}`", loser.skill.name),
                }
            });
            match difference.broken.pop().map(|(_, harm)| harm).or(loss) {
                Some(why) => held_back.push(proposal.held_back(format!("together with the others, {why}"))),
                None => kept.push(proposal),
            }
        }
        *proposals = kept;
    }
}

/// The proposals of whose fixed questions none is still both fixed and held out.
fn without_gain<'a>(
    evaluation: &Evaluation,
    proposals: &[&'a Proposal],
    difference: &Difference,
) -> impl Iterator<Item = &'a Proposal> + use<'a> {
    let gains = evaluation.held_out(&difference.fixed, proposals);
    let has_lost = |it: &&Proposal| !it.fixed.is_empty() && !it.fixed.iter().any(|position| gains.contains(position));
    Vec::from_iter(proposals.iter().copied().filter(has_lost)).into_iter()
}
