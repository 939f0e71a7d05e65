//! Tries a policy that is not in effect on the records of past calls. Nothing runs, and nothing is stored.

use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::Serialize;
use tokio::time::Instant;
use utoipa::ToSchema;

use super::{AuditLog, AuditResult};
use crate::{
    catalog::Catalog,
    config,
    envelope::{Code, Failure},
    json::JsonText,
    quality, result,
    rules::{Asking, Facts, Policy, RuledCall},
    skill::{Diagnostic, Skill},
    store::{Record, RecordFilter},
    task::compute,
    template::rule,
    text::MASK,
    trust::Role,
};

/// One request stops after about this long, and gives a cursor for the rest.
const MAX_TIME: Duration = Duration::from_secs(5);
const RECORDS_PER_PAGE: usize = 1000;
const MAX_ARGUMENT_BYTES: usize = 2000;

#[derive(Default, Serialize, ToSchema)]
pub struct PolicyTrial {
    /// The calls that the policy covers, and that got as far as the policies. Replays and dry runs that passed are
    /// left out.
    examined: usize,
    /// Those to which it would have applied.
    matched: usize,
    /// Those of `matched` that it applies to only because its condition cannot be evaluated.
    failed: usize,
    /// Those whose records lack what it reads: a token's claims, or an argument that is masked or cut.
    undecided: usize,
    /// The first of the calls that matched, up to `limit`.
    items: Vec<MatchedCall>,
    /// Where the policy does not fit the skills that are mounted.
    diagnostics: Vec<Diagnostic>,
    /// Present if the time for one request ran out. Send it as `cursor`, and add the counts up.
    next_cursor: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct MatchedCall {
    id: String,
    started_at: DateTime<Utc>,
    skill: Option<String>,
    caller: String,
    project: String,
    on_behalf_of: Option<String>,
    /// How the call ended at the time.
    status: String,
    /// Normalized, masked, and with long values left out.
    #[schema(value_type = Value)]
    arguments: JsonText,
    /// Why the condition cannot be evaluated for this call.
    problem: Option<String>,
}

impl AuditLog<'_> {
    /// Only an admin may, because an expression can read every project's settings and can take long.
    pub async fn try_policy(
        self,
        settings: &config::Policy,
        mut filter: RecordFilter,
        limit: usize,
    ) -> AuditResult<PolicyTrial> {
        self.caller.require(Role::Admin)?;
        let policy =
            Policy::new(settings).map_err(|error| Failure::invalid(format!("The policy is wrong: {error}.")))?;
        let (catalog, until) = (self.gateway.loader.catalog(), Instant::now() + MAX_TIME);
        let mut trial = PolicyTrial {
            diagnostics: quality::rules::problems(&policy.rule, &catalog, &self.gateway.settings.config()),
            ..Default::default()
        };
        for skill in catalog.serving().filter(|skill| self.caller.allows(&skill.name)) {
            let named = |it: Diagnostic| Diagnostic { message: format!("{}: {}", skill.name, it.message), ..it };
            trial.diagnostics.extend(policy.rule.check_skill(skill).map(named));
        }
        loop {
            let page = self.search(&filter, RECORDS_PER_PAGE).await?;
            let examine = || {
                page.items.iter().filter(|record| has_reached_policies(record)).find_map(|record| {
                    self.examine(&policy, record, &catalog, &mut trial, limit);
                    (Instant::now() > until).then(|| record.id.clone())
                })
            };
            filter.cursor = compute(usize::MAX, examine).await.or(page.next_cursor);
            if filter.cursor.is_none() || Instant::now() > until {
                return Ok(PolicyTrial { next_cursor: filter.cursor, ..trial });
            }
        }
    }

    fn examine(self, policy: &Policy, record: &Record, catalog: &Catalog, trial: &mut PolicyTrial, limit: usize) {
        let (name, principal) = (record.skill.as_deref().unwrap_or_default(), record.principal());
        let arguments = record.effective_arguments();
        let serving = |name: &str| catalog.find(name)?.serving.clone();
        let Some(skill) = self.gateway.builtins.find(name).cloned().or_else(|| serving(name)) else { return };
        let resolve_skill = |name: &str| serving(name).ok_or_else(|| Failure::invalid("It is gone."));
        let file = self.gateway.builtins.package_file(&skill, arguments.view(), resolve_skill);
        let owner: &Skill = file.as_ref().map_or(&skill, |file| &file.package);
        if !(RuledCall { skill: &skill, owner, arguments }).is_covered_by(&policy.rule, principal) {
            return;
        }
        trial.examined += 1;
        let asking = Asking { principal, claims: &JsonText::NULL, conversation_id: record.conversation_id.as_deref() };
        let settings = self.gateway.settings.current().grants.settings(owner, &record.project);
        let facts = Facts::new(&skill, arguments.clone(), asking, &settings, &self.gateway.config.limits);
        let is_unknown = policy.rule.expression.as_ref().is_some_and(|condition| {
            condition.reads(&[rule::CONTEXT, "claims"])
                || ((record.arguments_are_cut || record.erased) && condition.reads(&[rule::PARAMS]))
                || facts.arguments_read_by(condition).any(|value| value.json().contains(MASK))
        });
        if is_unknown {
            trial.undecided += 1;
        } else if let Some(found) = policy.check(&facts) {
            trial.matched += 1;
            trial.failed += usize::from(found.problem.is_some());
            trial.items.extend((trial.items.len() < limit).then(|| MatchedCall {
                id: record.id.clone(),
                started_at: record.started_at,
                skill: record.skill.clone(),
                caller: record.caller.clone(),
                project: record.project.clone(),
                on_behalf_of: record.on_behalf_of.clone(),
                status: record.status.clone(),
                arguments: result::shorten(arguments.view(), MAX_ARGUMENT_BYTES),
                problem: found.problem,
            }));
        }
    }
}

/// Whether the call's arguments are known to have been valid.
fn has_reached_policies(record: &Record) -> bool {
    use Code::{ApprovalDenied, BudgetExceeded, ConfirmationRequired, PolicyDenied};
    let was_stopped_by_rule = (record.error.as_ref())
        .is_some_and(|it| matches!(it.code, PolicyDenied | BudgetExceeded | ConfirmationRequired | ApprovalDenied));
    record.replay_of.is_none() && (record.executed || record.cached || was_stopped_by_rule)
}
