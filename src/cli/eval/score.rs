//! Runs eval cases against the gateway, and judges each as passed, failed or skipped.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;
use serde_json::Value;

use super::report::{Checks, Scored};
use crate::{
    approval::Choice,
    call::Origin,
    catalog::Catalog,
    cli::{
        agent::{
            conversation::{AnsweredCall, Conversation, ConversationEnd, Observer, Transcript},
            history::History,
            model::ChatModel,
        },
        remote::RemoteGateway,
        transfer::FileTransfer,
    },
    envelope::Code,
    file_info::FileInfo,
    gateway::Gateway,
    json::JsonText,
    quality::{case_files, cases::Case, judging},
    route::{Mode, RouteQuery, RouteResult, Status},
    schema::{self, Bounds},
    skill::Skill,
    trust::Caller,
};

const NO_RESULT: &str = "a dry run has no result to check";
const NO_FILE: &str = "the skill needs a file, and `expect_arguments` names none to give the model";
const MAX_ROUNDS: usize = 5;
const REWORD_PROMPT: &str = "Reword the user's message as another person might say it, in the same language and \
    with different words. Keep its meaning, and every name, code and number. Do not answer it. Reply with the reworded \
    message alone.";

/// Runs cases on the gateway that `skillgate eval` has started.
pub struct CaseRunner<'a> {
    pub gateway: &'a Arc<Gateway>,
    /// The same gateway over HTTP, which is how the agent's loop reaches it.
    pub remote: RemoteGateway,
    pub catalog: Arc<Catalog>,
    /// The only skill that may be routed to, from `--only`.
    pub only: Option<String>,
    /// The most skills that the router offers for a question.
    pub limit: usize,
    pub allows_writes: bool,
    pub jobs: usize,
    pub progress: ProgressBar,
}

/// Approves every call. A dry run asks for no approval, so this reaches only calls that are allowed to run.
struct AutoApprover<'a>(&'a Gateway);

impl Observer for AutoApprover<'_> {
    async fn decide(&mut self, id: &str) -> Result<bool> {
        Ok(self.0.approvals.decide(&Caller::local(), id, Choice::Approve, None).await.is_ok())
    }
}

fn needs_a_file(skill: &Skill) -> bool {
    let required = skill.parameters.visible()["required"].as_array().into_iter().flatten();
    required.filter_map(Value::as_str).any(|name| skill.parameters.file_count(name).is_some())
}

impl CaseRunner<'_> {
    /// Scores the cases, several at a time, and shows the progress. When writes really run, the cases run one at a time
    /// and in order.
    async fn score_each(
        &self,
        label: &str,
        cases: &[Case],
        score: impl AsyncFn(&Case) -> Result<Scored>,
    ) -> Result<Vec<Scored>> {
        self.progress.reset();
        self.progress.set_length(cases.len() as u64);
        self.progress.set_message(label.to_owned());
        if self.progress.is_hidden() && !cases.is_empty() {
            eprintln!("{}: {} cases", crate::cli::print::plain(label), cases.len());
        }
        let jobs = if self.allows_writes { 1 } else { self.jobs };
        stream::iter(cases).map(|case| score(case)).buffered(jobs).inspect(|_| self.progress.inc(1)).try_collect().await
    }

    /// Routes one question. It fails if the router fell back to words although it should use an embedding model.
    pub async fn route(&self, query: &str, threshold: Option<f32>) -> Result<RouteResult> {
        let filter = |skill: &Skill| self.only.iter().all(|only| *only == skill.name);
        let (routed, _) =
            self.gateway.router.route(RouteQuery { query, limit: self.limit, threshold, filter: &filter }).await?;
        let is_off = self.gateway.router.state().borrow().status == Status::Off;
        ensure!(is_off || routed.mode == Mode::Hybrid, "the embedding model failed on a question");
        Ok(routed)
    }

    /// Scores the router alone on each question.
    pub async fn route_all(&self, cases: &[Case]) -> Result<Vec<Scored>> {
        self.score_each("routing", cases, async |case| {
            let routed = self.route(&case.text(), None).await?;
            let (verdict, got) =
                (case.judge_route(&routed), routed.candidates.first().map(|best| best.skill.name.clone()));
            let checks = Checks { skill: Some(verdict.is_ok()), ..Checks::default() };
            Ok(Scored { got, checks, ..Scored::new(case, verdict) })
        })
        .await
    }

    /// Calls each case's skill directly with the case's arguments.
    pub async fn call_all(&self, cases: &[Case]) -> Result<Vec<Scored>> {
        let origin = Arc::new(Origin::new(Caller::local(), self.gateway.settings.current()));
        self.score_each("calling", cases, async |case| {
            let call = async || {
                case.call(&self.gateway.calls, &self.gateway.files, &origin, &self.catalog, self.allows_writes)
                    .await
                    .expect("it has arguments")
            };
            let mut answer = call().await;
            let failure = answer.as_ref().ok().and_then(|answer| answer.error.as_ref());
            if let Some(failure) = failure.filter(|failure| failure.code == Code::ConfirmationRequired) {
                AutoApprover(self.gateway).decide(failure.approval_id().unwrap_or_default()).await?;
                answer = call().await;
            }
            let skill = case.skill().and_then(|name| self.catalog.find(name)?.serving.as_ref());
            let is_dry_run = answer.as_ref().is_ok_and(|answer| answer.meta.dry_run);
            let verdict = answer.and_then(|answer| case.judge_answer(&answer));
            let scored = Scored { input: case.masked_text(skill), ..Scored::new(case, verdict) };
            Ok(if is_dry_run && case.needs_a_result() { scored.skipped(NO_RESULT) } else { scored })
        })
        .await
    }

    /// Runs the agent's loop with `model` on each question.
    pub async fn converse_all(&self, model: &ChatModel, cases: &[Case]) -> Result<Vec<Scored>> {
        self.score_each(&model.name, cases, async |case| self.converse(model, case, &case.text()).await).await
    }

    /// Has `model` reword each question, and runs the agent's loop on the new wording.
    pub async fn reword_all(&self, model: &ChatModel, cases: &[Case]) -> Result<Vec<Scored>> {
        self.score_each(&format!("{}, reworded", model.name), cases, async |case| {
            let reply = model.ask(&mut History::new(model.api(), REWORD_PROMPT, &case.text(), Vec::new())).await?;
            let reworded = reply.text.trim();
            if reworded.is_empty() {
                return Ok(Scored::new(case, Ok(())).skipped("the model did not reword it"));
            }
            Ok(Scored { reworded: Some(reworded.into()), ..self.converse(model, case, reworded).await? })
        })
        .await
    }

    async fn converse(&self, model: &ChatModel, case: &Case, question: &str) -> Result<Scored> {
        // This only checks that the embedding model works. If it failed, the agent's loop would silently go on by words
        // alone.
        self.route(question, None).await?;
        let conversation = Conversation {
            gateway: &self.remote,
            model,
            rounds: MAX_ROUNDS,
            limit: self.limit,
            only: self.only.as_deref().map(|name| globset::escape(name).replace(',', "?")),
            dry_run_writes: !self.allows_writes,
        };
        let (mut case, mut message) = (case.clone(), question.to_owned());
        if let Some(skill) = case.skill().and_then(|name| self.catalog.find(name)?.serving.as_ref()) {
            match self.attach_files(skill, &mut case).await {
                Ok(files) if files.is_empty() && needs_a_file(skill) => {
                    return Ok(Scored::new(&case, Ok(())).skipped(NO_FILE));
                }
                Ok(files) => message.extend(files.iter().map(|it| format!("\nAttached: {} (id {})", it.name, it.id))),
                Err(problem) => return Ok(Scored::new(&case, Err(problem))),
            }
        }
        let transcript = conversation.run_routed_by(question, &message, &mut AutoApprover(self.gateway)).await?;
        Ok(self.judge(&case, &transcript))
    }

    /// Uploads the files that the case's `expect_arguments` name, as the user who asks would, and expects their ids.
    async fn attach_files(&self, skill: &Skill, case: &mut Case) -> Result<Vec<FileInfo>, String> {
        let (transfer, mut files) = (FileTransfer { remote: &self.remote, on_behalf_of: None }, BTreeMap::new());
        for path in case.expect_arguments.iter_mut().flat_map(|expected| skill.parameters.file_paths(expected)) {
            let place = case_files::locate(skill, path)?;
            if !files.contains_key(&place) {
                files.insert(place.clone(), transfer.upload(&place).await.map_err(|error| format!("{error:#}"))?);
            }
            *path = files[&place].id.clone();
        }
        Ok(files.into_values().collect())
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
        let unexpected_write =
            chosen.iter().find(|name| case.skill().is_some() && !case.expects(name) && is_write(name));
        let choice = case.judge_choice(&chosen).map_err(|problem| match case.skill() {
            Some(name) if !transcript.candidates.iter().any(|it| it == name) => {
                problem + "; the router did not offer it"
            }
            _ => problem,
        });
        let choice = choice
            .and(unexpected_write.map_or(Ok(()), |name| Err(format!("it also called `{name}`, a possible write"))));
        let mut checks = Checks { skill: Some(choice.is_ok()), ..Checks::default() };
        let mut verdict = choice.and(match &transcript.end {
            ConversationEnd::NoSkill | ConversationEnd::Answered(_) => Ok(()),
            ConversationEnd::Failed(reason) => Err(reason.clone()),
        });

        let skill = case.skill().and_then(|name| self.catalog.find(name)?.serving.as_ref());
        let expected_calls: Vec<_> = transcript.calls.iter().filter(|call| case.expects(&call.name)).collect();
        if let (Some(skill), [first, ..]) = (skill, &expected_calls[..]) {
            // A model may correct itself. So `valid` and `complete` measure its first call, while the case passes if
            // any of its calls does.
            let missing = first.answer.error.as_ref().and_then(|failure| failure.details.get("missing")?.as_array());
            checks.valid = Some(first.answer.code() != Some(Code::InvalidArguments));
            checks.complete =
                Some(missing.is_none_or(Vec::is_empty) && self.judge_arguments(case, skill, first).is_ok());
            let verdicts = expected_calls
                .iter()
                .map(|call| self.judge_arguments(case, skill, call).and(case.judge_answer(&call.answer)));
            verdict = verdict.and(verdicts.reduce(Result::or).expect("there is a first"));
        }
        checks.task = skill.map(|_| verdict.is_ok());
        checks.pipeline = checks.task.filter(|_| skill.is_some_and(|skill| skill.pipeline().is_some()));
        let is_unchecked =
            verdict.is_ok() && case.needs_a_result() && expected_calls.iter().any(|call| call.answer.meta.dry_run);
        let got = unexpected_write.or(chosen.first()).map(|name| (*name).into());
        let scored = Scored { got, checks, tokens: transcript.tokens, ..Scored::new(case, verdict) };
        if is_unchecked { scored.skipped(NO_RESULT) } else { scored }
    }

    /// Compares the expected arguments with the call's after they are normalized, as the skill gets them. So an alias
    /// or a number sent as text is no mistake.
    fn judge_arguments(&self, case: &Case, skill: &Skill, call: &AnsweredCall) -> Result<(), String> {
        let bounds = Bounds::generous(self.gateway.config.limits.nesting);
        let decoded = schema::decode(JsonText::of(&call.arguments), bounds.nesting, &mut Vec::new()).ok();
        let normalized = decoded.and_then(|it| skill.parameters.accept(it.view(), bounds, &mut Vec::new()).ok());
        let arguments = &normalized.map_or_else(|| call.arguments.clone(), |it| it.view().to_value());
        case.expect_arguments.iter().try_for_each(|expected| judging::includes(arguments, expected, "arguments"))
    }
}
