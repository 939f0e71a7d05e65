//! Proposes logged questions as cases, so that `skillgate eval` and the gate keep what has been put right.

use std::sync::Arc;

use serde_json::json;

use super::{
    evaluation::Evaluation,
    proposal::{Change, Proposal},
};
use crate::skill::Skill;

const MAX_CASES_PER_SKILL: usize = 5;

/// A question becomes a case if the `edits` have `fixed` it, or if someone has corrected its call. It must pass with the
/// edits, which must not hold it.
pub fn propose(evaluation: &Evaluation, skills: &[Arc<Skill>], edits: &[Proposal], fixed: &[usize]) -> Vec<Proposal> {
    let edits: Vec<_> = edits.iter().collect();
    let for_skill = |skill: &Arc<Skill>| {
        let mut chosen = evaluation.near(skill);
        chosen.retain(|at| {
            let (question, case) = (&evaluation.questions[*at], &evaluation.questions[*at].case);
            let is_own = case.skill().or(case.reject.first().map(String::as_str)) == Some(&skill.name);
            let is_telling = fixed.contains(at) || evaluation.baseline[*at].passes && !case.reject.is_empty();
            is_own && is_telling && question.unquotable.is_none()
        });
        chosen.sort_by_key(|at| !fixed.contains(at));
        let mut proposal = Proposal::new(skill);
        for position in evaluation.held_out(&chosen, &edits).into_iter().take(MAX_CASES_PER_SKILL) {
            let question = &evaluation.questions[position];
            let mut case = json!({"question": question.text});
            question.case.skill().inspect(|name| case["expect_skill"] = json!(name));
            question.case.reject.first().inspect(|name| case["reject_skill"] = json!(name));
            let when = if fixed.contains(&position) { "only with this patch" } else { "with or without this patch" };
            proposal.evidence.push(format!("{} passes {when}", question.shown()));
            proposal.projects.extend(question.project().cloned());
            proposal.changes.push(Change::Case(case));
        }
        (!proposal.changes.is_empty()).then_some(proposal)
    };
    skills.iter().filter_map(for_skill).collect()
}
