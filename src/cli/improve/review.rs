//! Decides which proposals are offered: those that can be written, help, and harm nothing, alone and together.

use std::sync::Arc;

use anyhow::Result;

use super::{
    cases,
    evaluation::Evaluation,
    files::{Checkout, EditedFiles},
    model::ModelJudge,
    proposal::{HeldBack, Proposal},
    reload, together,
};
use crate::{result::count, skill::Skill};

const NO_GAIN: &str = "it fixes no question but those that it was made from";

pub struct Review {
    pub evaluation: Evaluation,
    pub model: Option<ModelJudge>,
    pub checkout: Checkout,
    pub offers_untried_hints: bool,
    pub held_back: Vec<HeldBack>,
}

/// The proposals that are offered, and what they make of the files.
pub struct Patch {
    pub proposals: Vec<Proposal>,
    pub files: EditedFiles,
    /// The questions that pass only with the whole patch, whether it holds them or not.
    pub fixed: Vec<usize>,
}

impl Review {
    /// `skills` are those that may get new cases.
    pub async fn patch(&mut self, proposals: Vec<Proposal>, skills: &[Arc<Skill>]) -> Result<Patch> {
        eprintln!("Trying {} on all questions, alone and together.", count(proposals.len(), "proposal"));
        let mut edits = Vec::new();
        for mut proposal in proposals {
            match self.objection(&mut proposal).await? {
                Some(why) => self.held_back.push(proposal.held_back(why)),
                None => edits.push(proposal),
            }
        }
        // A proposal that drops out changes what the others do together, so each round starts with them again.
        let mut skills = skills.to_vec();
        loop {
            let fixed = together::choose(&mut self.evaluation, &mut edits, &mut self.held_back).await?;
            let proposals = [edits.clone(), cases::propose(&self.evaluation, &skills, &edits, &fixed)].concat();
            let (mut files, mut failures) = (EditedFiles::default(), Vec::new());
            for (position, proposal) in proposals.iter().enumerate() {
                failures.extend(self.checkout.write(proposal, &mut files).err().map(|why| (position, why)));
            }
            if failures.is_empty() {
                failures.extend(self.first_failure_of_model(&edits).await?);
            }
            if failures.is_empty() {
                failures = reload::failures(&self.checkout, &proposals, &files).await?;
            }
            if failures.is_empty() {
                return Ok(Patch { proposals, files, fixed });
            }
            for (position, why) in failures.into_iter().rev() {
                self.held_back.push(proposals[position].held_back(why));
                match position < edits.len() {
                    true => _ = edits.remove(position),
                    false => skills.retain(|skill| skill.name != proposals[position].skill.name),
                }
            }
        }
    }

    /// Measures one proposal alone, and says why it cannot be offered if it cannot.
    async fn objection(&mut self, proposal: &mut Proposal) -> Result<Option<String>> {
        let evaluation = &mut self.evaluation;
        let needs_routing_gain = self.model.is_none() && !proposal.is_about_parameters();
        // Most proposals fail on the questions near their skill, which spares routing all the others.
        for positions in [evaluation.near(&proposal.skill), evaluation.all()] {
            let mut difference = evaluation.compare(&[proposal], &positions).await?;
            if let Some((_, harm)) = difference.broken.pop() {
                return Ok(Some(harm));
            }
            proposal.fixed = evaluation.held_out(&difference.fixed, &[proposal]);
            if !proposal.fixed.iter().any(|position| evaluation.concerns(*position, &proposal.skill)) {
                proposal.fixed.clear();
            }
            if needs_routing_gain && proposal.fixed.is_empty() {
                return Ok(Some(NO_GAIN.into()));
            }
        }
        if let Err(why) = self.checkout.write(proposal, &mut EditedFiles::default()) {
            return Ok(Some(why));
        }
        // Only a hint on a parameter gets this far with neither a gain in routing nor a model's verdict.
        let needs_trial = proposal.fixed.is_empty() && !self.offers_untried_hints;
        let untried = |why: &str| needs_trial.then(|| format!("{why}; --untried-hints offers it all the same"));
        let Some(model) = &mut self.model else {
            return Ok(untried("only --model can show whether refused calls become valid"));
        };
        eprintln!("Trying the model on {}.", crate::cli::print::plain(&proposal.skill.name));
        let figures = match model.compare(evaluation, proposal, &[proposal]).await? {
            Ok(figures) => figures,
            Err(harm) => return Ok(Some(harm)),
        };
        let (asked, passed) = (figures.asked.len(), figures.passed_before);
        if asked == 0 && proposal.is_about_parameters() {
            return Ok(untried("there is no held-out question to try the model on"));
        }
        let has_gain = !proposal.fixed.is_empty() || !figures.fixed.is_empty();
        proposal.by_model = Some(figures);
        let no_gain =
            format!("{NO_GAIN}; `{}` passes {passed} of {asked} without it and no more with it", model.name());
        Ok((!has_gain).then_some(no_gain))
    }

    /// Tries the model again on each proposal's questions, now with all of them applied.
    async fn first_failure_of_model(&mut self, edits: &[Proposal]) -> Result<Option<(usize, String)>> {
        let Some(model) = self.model.as_mut().filter(|_| edits.len() > 1) else { return Ok(None) };
        let applied: Vec<_> = edits.iter().collect();
        for (position, proposal) in edits.iter().enumerate().rev() {
            let why = match model.compare(&mut self.evaluation, proposal, &applied).await? {
                Ok(figures) if figures.fixed.is_empty() && proposal.fixed.is_empty() && proposal.by_model.is_some() => {
                    "its gain is gone".into()
                }
                Ok(_) => continue,
                Err(harm) => harm,
            };
            return Ok(Some((position, format!("together with the others, {why}"))));
        }
        Ok(None)
    }
}
