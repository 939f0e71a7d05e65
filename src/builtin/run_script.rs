//! The built-in tool that runs the scripts of instruction skills.

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_STANDARD};

use super::{
    Builtins, RUN_SCRIPT,
    bundled::{instruction_skill, not_listed},
    continuation::{self, FileOfRun, KeptFiles},
    masked_values::MaskedValues,
    string,
};
use crate::{
    envelope::{Code, Failure},
    executor::{Attempt, Host, Outcome, Output},
    file_info::FileInfo,
    files::NewFile,
    json::{JsonText, JsonView},
    memory::Reservation,
    runtime::{Script, ScriptFile, script_name},
    skill::Skill,
    store::files::FileHold,
    task::compute,
    text,
    trust::Mask,
};

/// What each of a script's arguments takes beside its text, here and in its command.
const ARGUMENT_BYTES: usize = 96;

impl Builtins {
    /// The skill that owns the script, if this is a call of `skillgate_run_script`.
    pub fn script_owner(
        &self,
        tool: &Skill,
        arguments: JsonView<'_>,
        resolve_skill: impl Fn(&str) -> Result<Arc<Skill>, Failure>,
    ) -> Result<Option<Arc<Skill>>, Failure> {
        if tool.name != RUN_SCRIPT {
            Ok(None)
        } else {
            self.find_script(arguments, resolve_skill).map(|(owner, _)| Some(owner))
        }
    }

    fn find_script(
        &self,
        arguments: JsonView,
        resolve_skill: impl Fn(&str) -> Result<Arc<Skill>, Failure>,
    ) -> Result<(Arc<Skill>, String), Failure> {
        if !self.runtime.runs_scripts() {
            let message =
                "Scripts are off, because this gateway has no sandbox (`sandbox.unconfined_scripts`). Do without.";
            return Err(Failure::new(Code::SkillUnavailable, message));
        }
        let skill = instruction_skill(arguments, resolve_skill)?;
        let script = script_name(&string(arguments, "script"), &skill);
        if !skill.snapshot.scripts().any(|listed| listed == script) {
            return Err(not_listed(&skill, "script", &script, skill.snapshot.scripts()));
        }
        Ok((skill, script))
    }

    pub(super) async fn run_script(&self, attempt: Attempt<'_>) -> Outcome {
        self.try_run_script(attempt).await.unwrap_or_else(Outcome::not_started)
    }

    async fn try_run_script(&self, attempt: Attempt<'_>) -> Result<Outcome, Failure> {
        let (arguments, host) = (attempt.arguments.view(), attempt.host);
        let (skill, path) = self.find_script(arguments, |name| host.resolve_skill(name))?;
        let secrets = &MaskedValues::of(&skill, attempt.context.lasting_secrets, attempt.host.config());
        let (earlier, mut held) = match arguments.field("continue_from").as_text().filter(|id| !id.is_empty()) {
            Some(id) => self.stored_listing(&id, host).await?,
            None => Default::default(),
        };
        let args = arguments.field("args").items().map(|arg| arg.as_text().unwrap_or(arg.json().into()).into());
        let mut script = Script {
            path,
            args: args.collect(),
            stdin: string(arguments, "stdin").into(),
            files: Vec::new(),
            stored_files: Vec::new(),
            earlier,
            kept: &KeptFiles { store: &self.store, files: host.files(), secrets },
        };
        held.absorb(host.memory().charge(script.args.len() * ARGUMENT_BYTES));
        self.add_given_files(&mut script, attempt, &mut held).await?;

        let (mut outcome, leftovers) = self.runtime.run_script(&skill, script, attempt).await;
        if let (Ok(Output { data, .. }), Some(left)) = (&mut outcome.result, leftovers) {
            let files = match attach(&left.outputs, attempt).await {
                Ok(files) => files,
                Err(failure) => return Ok(Outcome::file_not_stored(&failure).with_logs(outcome.logs)),
            };
            let size = left.outputs.iter().chain(&left.inputs).map(|file| file.content.len()).sum();
            let per_call = attempt.context.per_call_secrets().map(|name| attempt.context.secrets[name].clone());
            let never_stored = &Mask::new(per_call.chain(host.caller().credentials.masked_values()));
            outcome.continuation =
                compute(size, || continuation::attachments(left, &files, secrets, never_stored)).await;
            *data = data.with_field("files", Some(JsonText::of(&files).view()));
            // A model sees only the data, and needs the id for `continue_from` even if the script wrote nothing.
            *data = data.with_field("invocation_id", Some(JsonText::of(attempt.context.invocation_id).view()));
        }
        Ok(outcome)
    }

    /// Reads the argument `files`. `held` grows by what is read from earlier runs, which the request does not cover.
    async fn add_given_files(
        &self,
        script: &mut Script<'_>,
        Attempt { arguments, context, host, .. }: Attempt<'_>,
        held: &mut Reservation,
    ) -> Result<(), Failure> {
        let (limits, mut named) = (&self.config.limits, Vec::new());
        let mut room = limits.result.as_u64() + limits.request_body.as_u64();
        for file in arguments.view().field("files").items() {
            let (name, given) = (&*string(file, "name"), |key| file.field(key).as_text());
            let invalid = |fault: &str| {
                Failure::new(Code::InvalidArguments, format!("The file `{}` {fault}.", text::clip(name, 100)))
            };
            let content = match (given("content"), given("base64"), given("id"), given("invocation_id")) {
                (Some(text), None, None, None) => text.into_owned().into(),
                (None, Some(encoded), None, None) => {
                    BASE64_STANDARD.decode(&*encoded).map_err(|_| invalid("is not valid base64"))?
                }
                // A file's whole object has both an `id` and an `invocation_id`.
                (None, None, Some(id), _) => {
                    script.stored_files.push((name.into(), id.into()));
                    continue;
                }
                (None, None, None, Some(id)) => match continuation::file_of_run(&self.store, host, &id, name).await? {
                    FileOfRun::Stored(file) => {
                        script.stored_files.push((name.into(), file.info.id.clone()));
                        named.push(file.info);
                        continue;
                    }
                    FileOfRun::Given(content, _read) => {
                        held.absorb(host.memory().hold(content.len()).await?);
                        content
                    }
                },
                _ => return Err(invalid("needs exactly one of `content`, `base64`, `id` and `invocation_id`")),
            };
            let too_large =
                || Failure::new(Code::TooLarge, "Together, the files pass `limits.result` plus `limits.request_body`.");
            room = room.checked_sub(content.len() as u64).ok_or_else(too_large)?;
            script.files.push(ScriptFile { name: name.into(), content });
        }
        // One file may come under many names, and is copied for each.
        let size_of = |id: &String| host.given_files().iter().chain(&named).find(|it| it.id == *id).map(|it| it.size);
        self.files.check_total_size(script.stored_files.iter().filter_map(|(_, id)| size_of(id)).sum())?;
        // A later run may continue in these, so they stay with this one's record, like those that are given by id.
        let hold = FileHold { write: Some(context.invocation_id.into()), ..host.files().usual_hold() };
        host.files().hold(&named, &hold).await.map(drop)
    }
}

async fn attach(outputs: &[ScriptFile], Attempt { context, host, .. }: Attempt<'_>) -> Result<Vec<FileInfo>, Failure> {
    let new_file = |host: &dyn Host, ScriptFile { name, content }: &ScriptFile| {
        let mut spool = host.files().spool(context.project);
        spool.write(content).map(|()| NewFile::of_script(name.clone(), spool))
    };
    let size = outputs.iter().map(|output| output.content.len()).sum();
    let new: Result<_, _> = compute(size, || outputs.iter().map(|output| new_file(host, output)).collect()).await;
    host.attach(new?).await
}
