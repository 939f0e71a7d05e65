//! The built-in tools that read the bundled files of instruction skills, and run their scripts.

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_STANDARD};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::{Builtins, RUN_SCRIPT, continuation, count, masked_values::MaskedValues, string};
use crate::{
    envelope::{Code, Failure},
    executor::{Attempt, File, Host, Outcome, Output},
    json::{JsonText, JsonView},
    memory::Reservation,
    result,
    runtime::{EarlierRun, Script, bundled_name, instructions::bundled_files, script_name, stored_name},
    skill::{Run, Skill},
    task::compute,
    text,
};

/// What each of a script's arguments takes beside its text, here and in its command.
const ARGUMENT_BYTES: usize = 96;
/// A file that is read is held as it is, and as base64 if it is not text.
const FILE_COPIES: usize = 3;
const NOT_IN_A_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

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
        let arguments = attempt.arguments.view();
        let (skill, mut script, _inputs) = self.prepare_script(arguments, attempt.host).await?;
        let secrets = &MaskedValues::of(&skill, attempt.context.secrets, &self.config);
        let earlier = match arguments.field("continue_from").as_text().filter(|id| !id.is_empty()) {
            Some(id) => Some(self.stored_run(&id, attempt, secrets).await?),
            None => None,
        };
        script.earlier = earlier.as_ref().map(|run| run as &dyn EarlierRun);
        let (mut outcome, leftovers) = self.runtime.run_script(&skill, script, attempt).await;
        if let (Ok(Output { data, .. }), Some(left)) = (&mut outcome.result, leftovers) {
            let id = attempt.context.invocation_id;
            let size = outcome.files.iter().chain(&left.inputs).map(|file| file.content.len()).sum();
            outcome.continuation = compute(size, || continuation::attachments(left, &outcome.files, secrets)).await;
            let rename_and_list = |file: &mut File| {
                let stored = stored_name(&file.name).into_owned();
                let url = format!("/invocations/{id}/files/{}", utf8_percent_encode(&stored, NOT_IN_A_PATH));
                let name = std::mem::replace(&mut file.name, stored);
                json!({"name": name, "size": file.content.len(), "invocation_id": id, "url": url})
            };
            let files = JsonText::from(Value::from_iter(outcome.files.iter_mut().map(rename_and_list)));
            *data = data.with_field("files", Some(files.view()));
            // A model sees only the data, and needs the id for `continue_from` even if the script wrote nothing.
            *data = data.with_field("invocation_id", Some(JsonText::of(id).view()));
        }
        Ok(outcome)
    }

    /// The reservation is for the files that earlier runs produced, which the request's own does not cover.
    async fn prepare_script<'a>(
        &self,
        arguments: JsonView<'_>,
        host: &dyn Host,
    ) -> Result<(Arc<Skill>, Script<'a>, Reservation), Failure> {
        let (skill, path) = self.find_script(arguments, |name| host.resolve_skill(name))?;
        let (items, mut held) = (|name: &str| arguments.field(name).items(), Reservation::default());
        let (mut files, mut room) =
            (Vec::new(), self.config.limits.result.as_u64() + self.config.limits.request_body.as_u64());
        for file in items("files") {
            let (name, given) = (&*string(file, "name"), |key| file.field(key).as_text());
            let invalid = |fault: &str| {
                Failure::new(Code::InvalidArguments, format!("The file `{}` {fault}.", text::clip(name, 100)))
            };
            let content = match (given("content"), given("base64"), given("invocation_id")) {
                (Some(text), None, None) => text.into_owned().into(),
                (None, Some(encoded), None) => {
                    BASE64_STANDARD.decode(&*encoded).map_err(|_| invalid("is not valid base64"))?
                }
                (None, None, Some(id)) => {
                    let (content, _read) = self.produced_file(&id, name, host).await?;
                    held.absorb(host.memory().hold(content.len()).await?);
                    content
                }
                _ => return Err(invalid("needs exactly one of `content`, `base64` and `invocation_id`")),
            };
            let too_large =
                || Failure::new(Code::TooLarge, "Together, the files pass `limits.result` plus `limits.request_body`.");
            room = room.checked_sub(content.len() as u64).ok_or_else(too_large)?;
            files.push(File { name: name.into(), content });
        }
        held.absorb(host.memory().charge(items("args").count() * ARGUMENT_BYTES));
        let args = items("args").map(|arg| arg.as_text().unwrap_or(arg.json().into()).into()).collect();
        Ok((skill, Script { path, args, stdin: string(arguments, "stdin").into(), files, earlier: None }, held))
    }

    pub(super) async fn read_file(&self, arguments: JsonView<'_>, host: &dyn Host) -> Result<Value, Failure> {
        let (skill, path) = (instruction_skill(arguments, |name| host.resolve_skill(name))?, string(arguments, "path"));
        let name = bundled_name(&path, &skill);
        let (name, (content, _memory)) = match arguments.field("invocation_id").as_text().filter(|id| !id.is_empty()) {
            Some(id) => {
                let name = path.strip_prefix("./").unwrap_or(&path);
                (name, self.produced_file(&id, name, host).await?)
            }
            None => (name, self.bundled_file(&skill, name, host).await?),
        };
        let (size, offset) = (content.len(), count(arguments, "offset"));
        let page = || {
            let (encoding, whole) = match String::from_utf8(content) {
                Ok(text) => ("utf-8", text),
                Err(binary) => ("base64", BASE64_STANDARD.encode(binary.as_bytes())),
            };
            let mut rest = whole.chars().skip(offset);
            let page: String = rest.by_ref().take(self.page_chars()).collect();
            let next_offset = rest.next().map(|_| offset + self.page_chars());
            json!({"path": name, "size": size, "encoding": encoding, "content": page, "next_offset": next_offset})
        };
        Ok(compute(size, page).await)
    }

    async fn bundled_file(
        &self,
        skill: &Skill,
        name: &str,
        host: &dyn Host,
    ) -> Result<(Vec<u8>, Reservation), Failure> {
        let path = skill.snapshot.file(name).filter(|_| bundled_files(skill).any(|file| file == name));
        let path = path.ok_or_else(|| not_listed(skill, "file", name, bundled_files(skill)))?;
        let unreadable = |error| Failure::new(Code::InternalError, format!("The file cannot be read: {error}."));
        let limit = self.config.limits.result;
        let size = tokio::fs::metadata(&path).await.map_err(unreadable)?.len();
        if size > limit.as_u64() {
            return Err(Failure::new(Code::TooLarge, format!("The file is larger than {limit} (`limits.result`).")));
        }
        let memory = host.memory().reserve(size as usize * FILE_COPIES).await?;
        Ok((tokio::fs::read(path).await.map_err(unreadable)?, memory))
    }

    /// A file that a run wrote, or else one that it had from its caller or from the run that it continued.
    async fn produced_file(&self, id: &str, name: &str, host: &dyn Host) -> Result<(Vec<u8>, Reservation), Failure> {
        let mut record = self.own_record(id, host.caller()).await?;
        if let Some(content) = self.store.file(&mut record, &stored_name(name)).await? {
            return Ok((content, record.memory));
        }
        let holder = record.original_id().to_owned();
        let is_own = record.principal() == host.principal();
        drop(record);
        let unchanged =
            if is_own { continuation::read_unchanged_file(&self.store, &holder, name).await? } else { None };
        unchanged.ok_or_else(|| result::no_file(name))
    }
}

/// Other skills' code runs only through their own schema and guards, and is not for models to read.
fn instruction_skill(
    arguments: JsonView<'_>,
    resolve_skill: impl Fn(&str) -> Result<Arc<Skill>, Failure>,
) -> Result<Arc<Skill>, Failure> {
    let skill = resolve_skill(&string(arguments, "skill"))?;
    if !matches!(skill.run, Run::Instructions(_)) {
        let message = format!("`{}` has no files or scripts to use. Call it as a tool instead.", skill.tool_name);
        return Err(Failure::new(Code::InvalidArguments, message));
    }
    Ok(skill)
}

fn not_listed<'a>(skill: &Skill, kind: &str, name: &str, listed: impl Iterator<Item = &'a str>) -> Failure {
    let advice = match text::nearest(name, listed, 3).as_slice() {
        [] => format!("Call the skill to list its {kind}s."),
        near => format!("Did you mean `{}`?", near.join("` or `")),
    };
    Failure::new(Code::NotFound, format!("`{}` has no {kind} `{}`. {advice}", skill.tool_name, text::clip(name, 100)))
}
