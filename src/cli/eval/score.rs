//! Runs cases and judges them.

use std::sync::Arc;

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;
use serde_json::{Value, json};

use super::report::{Checks, Scored};
use crate::{
    approval::Choice,
    call::Origin,
    catalog::Catalog,
    cli::{
        agent::{
            conversation::{Called, Conversation, Transcript, Witness},
            model::Model,
        },
        remote::Remote,
    },
    envelope::Code,
    gateway::Gateway,
    quality::cases::{self, Case},
    route::{Ask, Mode, Routed, Status},
    skill::Skill,
    trust::Caller,
};

const NO_RESULT: &str = "a dry run has no result to check";
const ROUNDS: usize = 5;
const REWORD: &str = "Reword the user's message as another person might say it, in the same language and with different \
    words. Keep its meaning, and every name, code and number. Do not answer it. Reply with the reworded message alone.";

pub struct Bench<'a> {
    pub gateway: &'a Arc<Gateway>,
    pub remote: Remote,
    pub catalog: Arc<Catalog>,
    pub only: Option<String>,
    pub limit: usize,
    pub allows_writes: bool,
    pub jobs: usize,
    pub progress: ProgressBar,
}

/// Only a call that may really run asks for an approval.
struct Approver<'a>(&'a Gateway);

impl Witness for Approver<'_> {
    async fn decide(&mut self, id: &str) -> Result<bool> {
        Ok(self.0.approvals.decide(&Caller::local(), id, Choice::Approve, None).await.is_ok())
    }
}

impl Bench<'_> {
    /// Writes that really run keep the order of their cases.
    async fn each(
        &self,
        what: &str,
        cases: &[Case],
        score: impl AsyncFn(&Case) -> Result<Scored>,
    ) -> Result<Vec<Scored>> {
        self.progress.reset();
        self.progress.set_length(cases.len() as u64);
        self.progress.set_message(what.to_owned());
        if self.progress.is_hidden() && !cases.is_empty() {
            eprintln!("{}: {} cases", crate::cli::print::plain(what), cases.len());
        }
        let jobs = if self.allows_writes { 1 } else { self.jobs };
        stream::iter(cases).map(|case| score(case)).buffered(jobs).inspect(|_| self.progress.inc(1)).try_collect().await
    }

    pub async fn route(&self, query: &str, threshold: Option<f32>) -> Result<Routed> {
        let keep = |skill: &Skill| self.only.iter().all(|only| *only == skill.name);
        let (routed, _) = self.gateway.router.route(Ask { query, limit: self.limit, threshold, keep: &keep }).await?;
        let is_off = self.gateway.router.state().borrow().status == Status::Off;
        ensure!(is_off || routed.mode == Mode::Hybrid, "the embedding model failed on a question");
        Ok(routed)
    }

    pub async fn route_all(&self, cases: &[Case]) -> Result<Vec<Scored>> {
        self.each("routing", cases, async |case| {
            let routed = self.route(&case.text(), None).await?;
            let (verdict, got) =
                (case.judge_route(&routed), routed.candidates.first().map(|best| best.skill.name.clone()));
            let checks = Checks { skill: Some(verdict.is_ok()), ..Checks::default() };
            Ok(Scored { got, checks, ..Scored::new(case, verdict) })
        })
        .await
    }

    pub async fn call_all(&self, cases: &[Case]) -> Result<Vec<Scored>> {
        let origin = Arc::new(Origin::new(Caller::local()));
        self.each("calling", cases, async |case| {
            let call = async || {
                case.call(&self.gateway.calls, &origin, &self.catalog, self.allows_writes)
                    .await
                    .expect("it has arguments")
            };
            let mut answer = call().await;
            if let Some(failure) = answer.error.as_ref().filter(|failure| failure.code == Code::ConfirmationRequired) {
                Approver(self.gateway).decide(failure.details["approval_id"].as_str().unwrap_or_default()).await?;
                answer = call().await;
            }
            let skill = case.skill().and_then(|name| self.catalog.find(name)?.serving.as_ref());
            let scored = Scored { input: case.shown(skill), ..Scored::new(case, case.judge_answer(&answer)) };
            Ok(if answer.meta.dry_run && case.needs_a_result() { scored.skipped(NO_RESULT) } else { scored })
        })
        .await
    }

    pub async fn converse_all(&self, model: &Model, cases: &[Case]) -> Result<Vec<Scored>> {
        self.each(&model.name, cases, async |case| self.converse(model, case, &case.text()).await).await
    }

    pub async fn reword_all(&self, model: &Model, cases: &[Case]) -> Result<Vec<Scored>> {
        self.each(&format!("{}, reworded", model.name), cases, async |case| {
            let reply = model.ask(REWORD, &[json!({"role": "user", "content": case.text()})], &Value::Null).await?;
            let reworded = reply.text.trim();
            if reworded.is_empty() {
                return Ok(Scored::new(case, Ok(())).skipped("the model did not reword it"));
            }
            Ok(Scored { reworded: Some(reworded.into()), ..self.converse(model, case, reworded).await? })
        })
        .await
    }

    async fn converse(&self, model: &Model, case: &Case, question: &str) -> Result<Scored> {
        // The loop itself would go on by words alone, if the embedding model failed.
        self.route(question, None).await?;
        let conversation = Conversation {
            gateway: &self.remote,
            model,
            rounds: ROUNDS,
            limit: self.limit,
            only: self.only.as_deref().map(|name| globset::escape(name).replace(',', "?")),
            spares_writes: !self.allows_writes,
        };
        let transcript = conversation.hold(question, &mut Approver(self.gateway)).await?;
        Ok(self.judge(case, &transcript))
    }

    fn judge(&self, case: &Case, transcript: &Transcript) -> Scored {
        // A built-in that is asked about a skill counts as that skill.
        let chosen = transcript.calls.iter().filter_map(|call| match self.gateway.builtins.has(&call.name) {
            true => Some(self.catalog.find(call.arguments["skill"].as_str()?)?.name.as_str()),
            false => Some(call.name.as_str()),
        });
        let chosen: Vec<_> = chosen.collect();
        let is_write = |name: &str| {
            self.catalog.find(name).and_then(|it| it.serving.as_ref()).is_some_and(|it| it.is_possible_write())
        };
        let stray = chosen.iter().find(|name| case.skill().is_some() && !case.expects(name) && is_write(name));
        let choice = case.judge_choice(&chosen).map_err(|problem| match case.skill() {
            Some(name) if !transcript.candidates.iter().any(|it| it == name) => {
                problem + "; the router did not offer it"
            }
            _ => problem,
        });
        let choice = choice.and(stray.map_or(Ok(()), |name| Err(format!("it also called `{name}`, a possible write"))));
        let mut checks = Checks { skill: Some(choice.is_ok()), ..Checks::default() };
        let mut verdict = choice.and(transcript.answer.clone().transpose().map(drop));

        let skill = case.skill().and_then(|name| self.catalog.find(name)?.serving.as_ref());
        let own: Vec<_> = transcript.calls.iter().filter(|call| case.expects(&call.name)).collect();
        if let (Some(skill), [first, ..]) = (skill, &own[..]) {
            // A model may correct itself, so these two measure its first try, and the case its best.
            let missing = first.answer.error.as_ref().and_then(|failure| failure.details.get("missing")?.as_array());
            checks.valid = Some(first.answer.code() != Some(Code::InvalidArguments));
            checks.complete =
                Some(missing.is_none_or(Vec::is_empty) && self.judge_arguments(case, skill, first).is_ok());
            let each =
                own.iter().map(|call| self.judge_arguments(case, skill, call).and(case.judge_answer(&call.answer)));
            verdict = verdict.and(each.reduce(Result::or).expect("there is a first"));
        }
        checks.task = skill.map(|_| verdict.is_ok());
        checks.pipeline = checks.task.filter(|_| skill.is_some_and(|skill| skill.pipeline().is_some()));
        let is_unchecked = verdict.is_ok() && case.needs_a_result() && own.iter().any(|call| call.answer.meta.dry_run);
        let got = stray.or(chosen.first()).map(|name| (*name).into());
        let scored = Scored { got, checks, tokens: transcript.tokens, ..Scored::new(case, verdict) };
        if is_unchecked { scored.skipped(NO_RESULT) } else { scored }
    }

    /// As the skill gets them, so that an alias or a number sent as text is no mistake.
    fn judge_arguments(&self, case: &Case, skill: &Skill, call: &Called) -> Result<(), String> {
        let nesting = self.gateway.config.limits.nesting;
        let decoded = crate::schema::decode(call.arguments.clone(), nesting, &mut Vec::new());
        let normalized = decoded.and_then(|arguments| skill.parameters.accept(arguments, nesting, &mut Vec::new()));
        let arguments = normalized.as_ref().unwrap_or(&call.arguments);
        case.expect_arguments.iter().try_for_each(|expected| cases::includes(arguments, expected, "arguments"))
    }
}
