//! Routes the questions among the skills with and without edits, and says which of them an edit fixes or breaks.
//!
//! A question passes as a case does in `skillgate eval` and in the gate: by the router's first choice, at its threshold.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use anyhow::Result;

use super::{
    proposal::{Proposal, edited_skills},
    questions::Question,
};
use crate::{
    catalog::Catalog,
    route::{Mode, RouteQuery, RouteResult, Router, trial::RouteTrials},
    skill::Skill,
};

/// A question is near a skill that is among this many of its best, however poor they are.
const NEAREST_SKILLS: usize = 5;

pub struct Evaluation {
    pub trials: RouteTrials,
    skills: Vec<Arc<Skill>>,
    /// Everything else refers to a question by its position here.
    pub questions: Vec<Question>,
    /// What becomes of each question with no edit.
    pub baseline: Vec<Verdict>,
    pub mode: Option<Mode>,
    /// By a skill's name, the questions that name it or are near it, each with the best rank that it has had for them.
    near: HashMap<String, BTreeMap<usize, usize>>,
}

pub struct Verdict {
    pub passes: bool,
    pub chosen: Option<String>,
}

/// The questions whose verdict an edit has changed.
#[derive(Default)]
pub struct Difference {
    pub fixed: Vec<usize>,
    /// Each comes with a sentence that says what has gone wrong.
    pub broken: Vec<(usize, String)>,
}

impl Evaluation {
    pub async fn start(router: Arc<Router>, catalog: &Catalog, questions: Vec<Question>) -> Result<Self> {
        let (trials, skills) = (RouteTrials::new(router), catalog.serving().cloned().collect());
        let mut this = Self { trials, skills, questions, baseline: Vec::new(), mode: None, near: HashMap::new() };
        let all = this.all();
        let routed = this.route(&[], &all, 1, None).await?;
        this.mode = routed.first().map(|it| it.mode);
        for (question, routed) in this.questions.iter().zip(routed) {
            let chosen = routed.candidates.first().map(|best| best.skill.name.clone());
            this.baseline.push(Verdict { passes: question.case.judge_route(&routed).is_ok(), chosen });
        }
        for (position, Question { case, .. }) in this.questions.iter().enumerate() {
            for name in case.skill().into_iter().chain(case.reject.iter().map(String::as_str)) {
                this.near.entry(name.into()).or_default().insert(position, 0);
            }
        }
        this.find_near(&[]).await?;
        Ok(this)
    }

    /// Notes the questions that are near each skill with these edits, which may draw in some that were far from it.
    pub async fn find_near(&mut self, edited: &[Arc<Skill>]) -> Result<()> {
        for (position, ranked) in self.route(edited, &self.all(), NEAREST_SKILLS, Some(0.0)).await?.iter().enumerate() {
            for (rank, found) in ranked.candidates.iter().enumerate().filter(|(_, found)| found.score > 0.0) {
                let best = self.near.entry(found.skill.name.clone()).or_default().entry(position).or_insert(rank);
                *best = rank.min(*best);
            }
        }
        Ok(())
    }

    pub fn all(&self) -> Vec<usize> {
        (0..self.questions.len()).collect()
    }

    /// The questions on which an edit of this skill is most likely to tell, the nearest first.
    pub fn near(&self, skill: &Skill) -> Vec<usize> {
        let mut near: Vec<_> = self.near.get(&skill.name).into_iter().flatten().collect();
        near.sort_by_key(|(_, rank)| **rank);
        near.into_iter().map(|(position, _)| *position).collect()
    }

    /// Whether a question belongs to the skill or goes to it now. An edit of the skill fixes any other only by chance.
    pub fn concerns(&self, position: usize, skill: &Skill) -> bool {
        self.questions[position].case.expects(&skill.name)
            || self.baseline[position].chosen.as_ref() == Some(&skill.name)
    }

    pub fn skill(&self, name: &str) -> Option<&Arc<Skill>> {
        self.skills.iter().find(|skill| skill.name == name)
    }

    /// Routes some questions among all the skills, with the `edited` ones in place of their originals.
    pub async fn route(
        &mut self,
        edited: &[Arc<Skill>],
        positions: &[usize],
        limit: usize,
        threshold: Option<f32>,
    ) -> Result<Vec<RouteResult>> {
        let edited: HashMap<_, _> = edited.iter().map(|skill| (&skill.name, skill)).collect();
        let skills = self.skills.iter().map(|skill| edited.get(&skill.name).copied().unwrap_or(skill).clone());
        let request = |at: &usize| RouteQuery { query: &self.questions[*at].text, limit, threshold, filter: &|_| true };
        self.trials.route(skills.collect(), &Vec::from_iter(positions.iter().map(request))).await
    }

    /// Compares some questions with the baseline, with all of these proposals applied.
    pub async fn compare(&mut self, proposals: &[&Proposal], positions: &[usize]) -> Result<Difference> {
        let routed = self.route(&edited_skills(proposals.iter().copied()), positions, 1, None).await?;
        let mut difference = Difference::default();
        for (&position, routed) in positions.iter().zip(routed) {
            let question = &self.questions[position];
            match (self.baseline[position].passes, question.case.judge_route(&routed).is_ok()) {
                (false, true) if question.is_confirmed() => difference.fixed.push(position),
                (true, false) => {
                    let chosen = routed.candidates.first().map(|best| best.skill.name.as_str());
                    difference.broken.push((position, harm(question, chosen)));
                }
                _ => {}
            }
        }
        Ok(difference)
    }

    /// Those of the questions that none of the proposals holds.
    pub fn held_out(&self, positions: &[usize], proposals: &[&Proposal]) -> Vec<usize> {
        let is_held_out = |at: &usize| !proposals.iter().any(|proposal| proposal.holds(&self.questions[*at]));
        positions.iter().copied().filter(is_held_out).collect()
    }

    /// Says what the router does with a question now, and what it should do.
    pub fn outcome(&self, position: usize) -> String {
        let (Verdict { passes, chosen }, case) = (&self.baseline[position], &self.questions[position].case);
        let chosen = skill_or_none(chosen.as_deref());
        match (passes, case.skill(), case.reject.first()) {
            (true, _, Some(wrong)) => format!("goes to {chosen}, but an agent chose `{wrong}` and was wrong"),
            (true, ..) => format!("goes to {chosen}, rightly"),
            (false, Some(right), _) => format!("goes to {chosen}, and belongs to `{right}`"),
            (false, None, _) => format!("goes to {chosen}, wrongly"),
        }
    }
}

fn harm(question: &Question, chosen: Option<&str>) -> String {
    let (text, chosen) = (question.shown(), skill_or_none(chosen));
    match question.case.skill() {
        Some(right) => format!("it harms `{right}`: {text} would go to {chosen}"),
        None => format!("{chosen} would newly accept {text}"),
    }
}

fn skill_or_none(name: Option<&str>) -> String {
    name.map_or("no skill".into(), |name| format!("`{name}`"))
}
