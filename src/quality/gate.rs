//! The gate: tries a new revision on its cases and against the other skills, before it serves.

use std::sync::Arc;

use futures_util::{StreamExt, future::BoxFuture, stream};

use super::{
    cases::{self, Case},
    changes,
};
use crate::{
    call::{CallPath, Origin},
    catalog::{Catalog, Gate},
    envelope::{Code, Envelope},
    files::Files,
    route::{RouteQuery, Router, SkillIndex},
    settings::{LiveSettings, Settings},
    skill::{Diagnostic, ManifestKey, ManifestLines, Run, Severity, Skill},
    task::blocking,
    text::clip,
    trust::{Caller, Role},
};

/// The caller's name in the records of the gate's own calls.
const CALLER: &str = "skillgate-gate";
const CASES_AT_ONCE: usize = 4;
/// The most findings of each kind that are reported for one revision.
const MAX_FINDINGS: usize = 10;
/// Routing is tried among this many of the most similar skills, on this many of their questions, so that the gate's
/// work does not grow with the catalog.
const NEIGHBOURS: usize = 200;

pub struct RevisionGate {
    pub settings: LiveSettings,
    pub calls: Arc<CallPath>,
    pub router: Arc<Router>,
    pub files: Files,
}

impl Gate for RevisionGate {
    fn review(&self, live: Arc<Catalog>, old: Option<Arc<Skill>>, new: Arc<Skill>) -> BoxFuture<'_, Vec<Diagnostic>> {
        Box::pin(async move {
            let in_effect = self.settings.current();
            let (config, earlier, skill) = (in_effect.config.clone(), old.clone(), new.clone());
            let (lines, breaking) = blocking(move || {
                let lines = ManifestLines::of(&skill, &config.limits);
                let breaking = earlier.iter().flat_map(|earlier| changes::breaking(earlier, &skill, &lines));
                let breaking: Vec<_> = breaking.take(MAX_FINDINGS).collect();
                (lines, breaking)
            })
            .await;
            // A new skill gets only warnings, since it has no earlier revision to keep serving.
            let with_severity = |holds_revision: bool| {
                let severity = if holds_revision && old.is_some() { Severity::Error } else { Severity::Warning };
                move |finding| Diagnostic { severity, ..finding }
            };
            let (settings, mut findings) = (&in_effect.config.gate, Vec::new());
            if let Some(old) = &old {
                let breaking = breaking.into_iter();
                // A rollback must not have to wait for a setting.
                findings
                    .extend(breaking.map(with_severity(settings.hold_breaking && !changes::is_rollback(old, &new))));
                if let (Some(file), None) = (old.cases_file(), new.cases_file()) {
                    findings.push(
                        Diagnostic::warning("cases-removed", "its cases are gone, so this revision was not tried")
                            .at(file, None),
                    );
                }
            }
            let tried = self.failed_cases(&in_effect, &live, &new).await.into_iter();
            findings.extend(tried.map(|finding| with_severity(finding.is_error())(finding)));
            if old.as_ref().is_none_or(|old| !crate::route::routes_alike(old, &new)) {
                let regressions = self.regressions(&live, &new).await.into_iter().take(MAX_FINDINGS);
                findings.extend(
                    regressions
                        .map(|it| lines.key(it, ManifestKey::Description))
                        .map(with_severity(settings.hold_regressions)),
                );
            }
            findings
        })
    }
}

impl RevisionGate {
    async fn failed_cases(&self, settings: &Arc<Settings>, live: &Catalog, new: &Arc<Skill>) -> Vec<Diagnostic> {
        let Some(trial) = new.cases_file().and_then(|_| live.with(new, settings.config.limits.call_depth)) else {
            return Vec::new();
        };
        // The gate runs no possible write, and no skill that may need an approval. Whether a pipeline is either is
        // known only once it is linked to its steps.
        let linked = trial.find(&new.name).and_then(|entry| entry.serving.as_ref());
        let origin = &Arc::new(Origin::new(
            Caller::new(CALLER, &settings.config.gate.project, [Role::Agent], None),
            settings.clone(),
        ));
        if linked.is_none_or(|it| it.is_possible_write() || self.calls.rules.may_need_approval(it, &trial, origin)) {
            return Vec::new();
        }
        let (config, skill) = (settings.config.clone(), new.clone());
        let mut cases = match blocking(move || cases::read_for_skill(&skill, &config.limits)).await {
            Ok(cases) => cases,
            // A `SKILL.md` package may have a file of that name which is meant for another tool.
            Err(error) if matches!(new.run, Run::Instructions(_)) => {
                return vec![error.into_warning()];
            }
            Err(error) => return vec![error],
        };
        cases.retain(|case| case.question().is_none());
        let unknown = cases::unknown_names(&cases, |name| trial.find(name).is_some());
        cases.retain(|case| case.expects(&new.name));
        let trial = &Arc::new(trial);
        let judge = |case: Case| async move {
            let answer = case.call(&self.calls, &self.files, origin, trial, false).await?;
            // The gate calls for no end user, so such a refusal says nothing of the revision, and is not counted.
            if answer.as_ref().is_ok_and(lacks_user_or_budget) {
                return None;
            }
            Some(answer.and_then(|answer| case.judge_answer(&answer)).map_err(|problem| {
                let message =
                    format!("the case {} fails: {}", clip(&case.masked_text(Some(new)), 100), clip(&problem, 300));
                Diagnostic::warning("case-failed", message).at(&case.file, case.line)
            }))
        };
        let answers: Vec<_> = stream::iter(cases).map(judge).buffered(CASES_AT_ONCE).collect().await;
        let total = answers.iter().flatten().count();
        let mut findings: Vec<_> = answers.into_iter().flatten().filter_map(Result::err).collect();
        let (passed, needed) = (total - findings.len(), settings.config.gate.min_pass);
        findings.extend(unknown);
        findings.truncate(MAX_FINDINGS);
        if 100.0 * (passed as f64) < needed * total as f64 {
            let message =
                format!("{passed} of its {total} `arguments` cases pass, and `gate.min_pass` asks for {needed}%");
            let held = Diagnostic::error("cases-failed", message)
                .at(new.cases_file().unwrap_or_default(), None)
                .hint("correct the code, or the cases");
            findings.insert(0, held);
        }
        findings
    }

    /// Finds the questions of other skills that are routed well now, and that the new revision would attract.
    async fn regressions(&self, live: &Catalog, new: &Arc<Skill>) -> Vec<Diagnostic> {
        let (old, others): (Vec<_>, Vec<_>) = live.serving().cloned().partition(|skill| skill.name == new.name);
        if others.iter().all(|skill| skill.cases_file().is_none()) {
            return Vec::new();
        }
        let (config, skill) = (self.settings.config(), new.clone());
        let (others, cases) = blocking(move || {
            let query = [&[skill.description.clone()][..], &skill.applicable_scenes].concat().join(" ");
            let request = RouteQuery { query: &query, limit: NEIGHBOURS, threshold: Some(0.0), filter: &|_| true };
            let near: Vec<_> =
                SkillIndex::new(others).route(&request, None).candidates.into_iter().map(|it| it.skill).collect();
            let cases = near.iter().flat_map(|other| cases::read_for_skill(other, &config.limits).unwrap_or_default());
            let cases: Vec<_> = cases.filter(|case| case.question().is_some()).take(NEIGHBOURS).collect();
            (near, cases)
        })
        .await;
        let (before, after) = ([&others[..], &old].concat(), [others, vec![new.clone()]].concat());
        let (Ok(before), Ok(after)) = (self.router.trial_index(before).await, self.router.trial_index(after).await)
        else {
            return Vec::new();
        };
        let mut findings = Vec::new();
        for (case, query) in cases.iter().filter_map(|case| Some((case, case.question()?))) {
            let request = RouteQuery { query, limit: 1, threshold: None, filter: &|_| true };
            let (was, now) =
                (self.router.route_in(&before, request).await, self.router.route_in(&after, request).await);
            let is_taken = was.mode == now.mode && now.candidates.iter().any(|best| best.skill.name == new.name);
            if let (true, Ok(()), Err(problem)) = (is_taken, case.judge_route(&was), case.judge_route(&now)) {
                let message = format!("it takes the question {:?}: {problem}", clip(query, 100));
                let hint = "make the description narrower, or add that question to `negative_examples`";
                findings.push(Diagnostic::warning("routing-regression", message).hint(hint));
            }
        }
        findings
    }
}

fn lacks_user_or_budget(answer: &Envelope) -> bool {
    answer.error.as_ref().is_some_and(|failure| match failure.code {
        Code::PolicyDenied | Code::BudgetExceeded => true,
        // The call needs the end user's credential, in that header.
        Code::InvalidRequest => failure.details.contains_key("header"),
        _ => false,
    })
}
