//! Makes a proposal for each skill that misses its own questions or attracts those of others.
//!
//! Each possible change is first tried alone, on the questions near its skill. The best is then joined by the others,
//! one at a time, for as long as that helps. All skills take each step together, so that it is embedded in one batch.
//!
//! Any edit shifts the weights of words a little, which can tip a *fragile* question far from its skill. A skill whose
//! proposal does so is searched again, with the fragile questions that have been found.

use std::{cmp::Reverse, collections::BTreeSet, sync::Arc};

use anyhow::Result;

use super::{
    evaluation::Evaluation,
    proposal::{Change, HeldBack, Proposal, edited_skills},
    review::Review,
};
use crate::skill::Skill;

/// The most scenes and negative examples that are tried for one skill, newest first.
const MAX_SCENES_TRIED: usize = 8;
const MAX_NEGATIVES_TRIED: usize = 4;
/// A proposal stays small enough to be read, and to fit in a tool's description.
const MAX_CHANGES: usize = 4;
const SEARCH_ROUNDS: usize = 3;

/// The mistakes that concern one skill, as positions of questions.
struct Mistakes {
    /// Its own questions that the router sends elsewhere, and those that it gets right.
    missed: Vec<usize>,
    found: Vec<usize>,
    /// The questions that the router wrongly sends to it.
    attracted: Vec<usize>,
    /// Those that the router gets right, and for which an agent wrongly chose it all the same.
    chosen_by_agents: Vec<usize>,
}

/// A proposal that has been tried on the questions near its skill.
struct Tried {
    proposal: Proposal,
    is_harmless: bool,
    /// How many held-out questions it fixes, and how many in all.
    gain: (usize, usize),
}

pub async fn propose(review: &mut Review, skills: &[Arc<Skill>]) -> Result<Vec<Proposal>> {
    let (mut options, mut for_model) = (Vec::new(), Vec::new());
    for skill in skills {
        let mistakes = Mistakes::of(skill, &review.evaluation);
        for_model.extend(against_agents_choice(review, skill, &mistakes));
        if !mistakes.missed.is_empty() || !mistakes.attracted.is_empty() {
            options.extend(single_changes(review, skill, &mistakes).await?);
        }
    }
    let evaluation = &mut review.evaluation;
    let widening = options.iter().filter(|it| !matches!(it.changes[..], [Change::NegativeExample(_)]));
    evaluation.find_near(&edited_skills(widening)).await?;
    let (mut proposals, mut fragile) = (for_model, BTreeSet::new());
    for round in 1..=SEARCH_ROUNDS {
        for Tried { proposal, is_harmless, gain } in best_for_each_skill(evaluation, options.clone(), &fragile).await? {
            if round < SEARCH_ROUNDS && is_harmless && gain.0 > 0 {
                let broken = evaluation.compare(&[&proposal], &evaluation.all()).await?.broken;
                if !broken.is_empty() {
                    fragile.extend(broken.into_iter().map(|(position, _)| position));
                    continue;
                }
            }
            let mut own = Vec::from_iter(options.extract_if(.., |option| option.skill.name == proposal.skill.name));
            own.retain(
                |it| matches!(&it.changes[..], [new @ Change::Description(_)] if !proposal.changes.contains(new)),
            );
            review
                .held_back
                .extend(own.iter().map(|it| it.held_back("it does harm, or no better than quoting questions")));
            proposals.push(proposal);
        }
    }
    Ok(proposals)
}

async fn best_for_each_skill(
    evaluation: &mut Evaluation,
    options: Vec<Proposal>,
    fragile: &BTreeSet<usize>,
) -> Result<Vec<Tried>> {
    let mut singles = try_all(evaluation, options, fragile).await?;
    singles.sort_by_key(|it| (it.proposal.skill.name.clone(), Reverse((it.is_harmless, it.gain))));

    // For each skill, the best so far and the changes that have not been joined to it yet, with the next one last.
    let mut searches: Vec<(Tried, Vec<Proposal>)> = Vec::new();
    for single in singles {
        match searches.last_mut().filter(|(best, _)| best.proposal.skill.name == single.proposal.skill.name) {
            Some((_, waiting)) => waiting.insert(0, single.proposal),
            None => searches.push((single, Vec::new())),
        }
    }
    loop {
        let is_open =
            |(best, waiting): &&mut (Tried, Vec<_>)| !waiting.is_empty() && best.proposal.changes.len() < MAX_CHANGES;
        let mut open: Vec<_> = searches.iter_mut().filter(is_open).collect();
        if open.is_empty() {
            break;
        }
        let joined = open.iter_mut().filter_map(|(best, waiting)| Some(best.proposal.and(&waiting.pop()?))).collect();
        for ((best, _), joined) in open.into_iter().zip(try_all(evaluation, joined, fragile).await?) {
            if joined.is_harmless && (joined.gain > best.gain || !best.is_harmless) {
                *best = joined;
            }
        }
    }
    Ok(searches.into_iter().map(|(best, _)| best).collect())
}

async fn try_all(
    evaluation: &mut Evaluation,
    proposals: Vec<Proposal>,
    fragile: &BTreeSet<usize>,
) -> Result<Vec<Tried>> {
    evaluation.trials.embed(&Vec::from_iter(proposals.iter().flat_map(|it| edited_skills([it])))).await?;
    let mut tried = Vec::new();
    for proposal in proposals {
        let positions =
            BTreeSet::from_iter(evaluation.near(&proposal.skill).into_iter().chain(fragile.iter().copied()));
        let mut difference = evaluation.compare(&[&proposal], &Vec::from_iter(positions)).await?;
        difference.fixed.retain(|position| evaluation.concerns(*position, &proposal.skill));
        let gain = (evaluation.held_out(&difference.fixed, &[&proposal]).len(), difference.fixed.len());
        tried.push(Tried { proposal, is_harmless: difference.broken.is_empty(), gain });
    }
    Ok(tried)
}

impl Mistakes {
    fn of(skill: &Skill, evaluation: &Evaluation) -> Self {
        let mut mistakes =
            Self { missed: Vec::new(), found: Vec::new(), attracted: Vec::new(), chosen_by_agents: Vec::new() };
        for position in evaluation.near(skill) {
            let (question, verdict) = (&evaluation.questions[position], &evaluation.baseline[position]);
            let list = match (question.case.skill() == Some(&skill.name), verdict.passes) {
                _ if !question.is_confirmed() => continue,
                (true, false) => &mut mistakes.missed,
                (true, true) => &mut mistakes.found,
                (false, false) if verdict.chosen.as_ref() == Some(&skill.name) => &mut mistakes.attracted,
                (false, true) if question.is_logged() && question.case.rejects(&skill.name) => {
                    &mut mistakes.chosen_by_agents
                }
                (false, _) => continue,
            };
            list.push(position);
        }
        mistakes
    }
}

/// The changes that are worth a try, each as a proposal of its own.
async fn single_changes(review: &mut Review, skill: &Arc<Skill>, mistakes: &Mistakes) -> Result<Vec<Proposal>> {
    let evaluation = &review.evaluation;
    let [missed, found, attracted] =
        [&mistakes.missed, &mistakes.found, &mistakes.attracted].map(|it| quotable(evaluation, it));
    // A question that the router gets right may still, as a scene, draw in one that it misses.
    let scenes = missed.iter().chain(found.iter().filter(|_| !mistakes.missed.is_empty())).take(MAX_SCENES_TRIED);
    let mut options: Vec<_> = scenes.map(|at| quoting(evaluation, skill, *at, Change::Scene)).collect();
    let negatives = attracted.iter().take(MAX_NEGATIVES_TRIED);
    options.extend(negatives.map(|at| quoting(evaluation, skill, *at, Change::NegativeExample)));

    let wrong = mistakes.missed.iter().chain(&mistakes.attracted).map(|at| &evaluation.questions[*at]);
    for (question, why) in wrong.filter(|it| it.is_logged()).filter_map(|it| Some((it, it.unquotable?))) {
        let what = format!("quoting the question of {}", question.source());
        review.held_back.push(HeldBack { skill: skill.name.clone(), what, why: why.into() });
    }
    if let Some(model) = &review.model {
        // The model sees only half of the mistakes, so that the others can judge its wording.
        let half = |list: &[usize]| Vec::from_iter(list.iter().copied().skip(1).step_by(2).take(MAX_NEGATIVES_TRIED));
        let (wanted, unwanted) = ([half(&missed), half(&found)].concat(), half(&attracted));
        let texts = |list: &[usize]| Vec::from_iter(list.iter().map(|at| evaluation.questions[*at].text.as_str()));
        let rivals =
            mistakes.missed.iter().filter_map(|at| evaluation.skill(evaluation.baseline[*at].chosen.as_ref()?));
        match model.reword(skill, &texts(&wanted), &texts(&unwanted), rivals.collect()).await? {
            Ok(description) => {
                let mut proposal = Proposal { changes: vec![Change::Description(description)], ..Proposal::new(skill) };
                proposal
                    .evidence
                    .push(format!("`{}` has reworded the description; check that it is true", model.name()));
                wanted
                    .iter()
                    .chain(&unwanted)
                    .for_each(|at| proposal.cite(&evaluation.questions[*at], &evaluation.outcome(*at)));
                options.push(proposal);
            }
            Err(why) => {
                let what = "the model's description".into();
                review.held_back.push(HeldBack { skill: skill.name.clone(), what, why: why.into() });
            }
        }
    }
    Ok(options)
}

/// A negative example against a choice that agents make and the router does not. Only a model can show that it helps.
fn against_agents_choice(review: &mut Review, skill: &Arc<Skill>, mistakes: &Mistakes) -> Option<Proposal> {
    let evaluation = &review.evaluation;
    let position = *quotable(evaluation, &mistakes.chosen_by_agents).first()?;
    let troubled = mistakes.chosen_by_agents.iter().map(|at| evaluation.questions[*at].terms.clone()).collect();
    let proposal = Proposal { troubled, ..quoting(evaluation, skill, position, Change::NegativeExample) };
    if review.model.is_none() {
        let question = evaluation.questions[position].shown();
        let why = format!("an agent went wrong on {question} and the router does not, so only --model can measure it");
        review.held_back.push(proposal.held_back(why));
        return None;
    }
    Some(proposal)
}

fn quotable(evaluation: &Evaluation, positions: &[usize]) -> Vec<usize> {
    positions.iter().copied().filter(|at| evaluation.questions[*at].unquotable.is_none()).collect()
}

fn quoting(evaluation: &Evaluation, skill: &Arc<Skill>, position: usize, change: fn(String) -> Change) -> Proposal {
    let question = &evaluation.questions[position];
    let mut proposal = Proposal { changes: vec![change(question.text.clone())], ..Proposal::new(skill) };
    proposal.cite(question, &evaluation.outcome(position));
    proposal
}
