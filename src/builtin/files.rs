//! The built-in tools that read the bundled files of instruction skills, and run their scripts.

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_STANDARD};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::{Builtins, RUN_SCRIPT, count, string};
use crate::{
    envelope::{Code, Failure},
    executor::{Attempt, File, Host, Outcome, Output},
    result,
    runtime::{Script, instructions::bundled_files},
    skill::{Run, Skill},
    text,
    trust::Caller,
};

const NOT_IN_A_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

impl Builtins {
    /// The skill that owns the script, if this is a call of `skillgate_run_script`.
    pub fn script_owner(
        &self,
        tool: &Skill,
        arguments: &Value,
        resolve_skill: impl Fn(&str) -> Result<Arc<Skill>, Failure>,
    ) -> Result<Option<Arc<Skill>>, Failure> {
        if tool.name != RUN_SCRIPT {
            Ok(None)
        } else {
            self.find_script(arguments, resolve_skill).map(|(owner, _)| Some(owner))
        }
    }

    fn find_script<'a>(
        &self,
        arguments: &'a Value,
        resolve_skill: impl Fn(&str) -> Result<Arc<Skill>, Failure>,
    ) -> Result<(Arc<Skill>, &'a str), Failure> {
        if !self.runtime.runs_scripts() {
            let message =
                "Scripts are off, because this gateway has no sandbox (`sandbox.unconfined_scripts`). Do without.";
            return Err(Failure::new(Code::SkillUnavailable, message));
        }
        let (skill, script) = (instruction_skill(arguments, resolve_skill)?, relative(string(arguments, "script")));
        if !skill.snapshot.scripts().any(|listed| listed == script) {
            return Err(not_listed(&skill, "script", script, skill.snapshot.scripts()));
        }
        Ok((skill, script))
    }

    pub(super) async fn run_script(&self, attempt: Attempt<'_>) -> Outcome {
        let (skill, script) = match self.prepare_script(attempt.arguments, attempt.host).await {
            Ok(found) => found,
            Err(failure) => return Outcome::not_started(failure),
        };
        let mut outcome = self.runtime.run_script(&skill, script, attempt).await;
        if let Ok(Output { data, .. }) = &mut outcome.result {
            let id = attempt.context.invocation_id;
            let entry = |file: &File| {
                let url = format!("/invocations/{id}/files/{}", utf8_percent_encode(&file.name, NOT_IN_A_PATH));
                json!({"name": file.name, "size": file.content.len(), "invocation_id": id, "url": url})
            };
            data["files"] = outcome.files.iter().map(entry).collect();
        }
        outcome
    }

    async fn prepare_script(&self, arguments: &Value, host: &dyn Host) -> Result<(Arc<Skill>, Script), Failure> {
        let (skill, path) = self.find_script(arguments, |name| host.resolve_skill(name))?;
        let items = |name: &str| arguments[name].as_array().map_or(&[][..], Vec::as_slice);
        let (mut files, mut room) =
            (Vec::new(), self.config.limits.result.as_u64() + self.config.limits.request_body.as_u64());
        for file in items("files") {
            let name = string(file, "name");
            let invalid = |fault: &str| {
                Failure::new(Code::InvalidArguments, format!("The file `{}` {fault}.", text::clip(name, 100)))
            };
            let content = match (file["content"].as_str(), file["base64"].as_str(), file["invocation_id"].as_str()) {
                (Some(text), None, None) => text.into(),
                (None, Some(encoded), None) => {
                    BASE64_STANDARD.decode(encoded).map_err(|_| invalid("is not valid base64"))?
                }
                (None, None, Some(id)) => self.produced_file(id, name, host.caller()).await?,
                _ => return Err(invalid("needs exactly one of `content`, `base64` and `invocation_id`")),
            };
            let too_large =
                || Failure::new(Code::TooLarge, "Together, the files pass `limits.result` plus `limits.request_body`.");
            room = room.checked_sub(content.len() as u64).ok_or_else(too_large)?;
            files.push(File { name: name.into(), content });
        }
        let args = items("args").iter().map(|arg| arg.as_str().map_or_else(|| arg.to_string(), String::from)).collect();
        Ok((skill, Script { path: path.into(), args, stdin: string(arguments, "stdin").into(), files }))
    }

    pub(super) async fn read_file(&self, arguments: &Value, host: &dyn Host) -> Result<Value, Failure> {
        let (skill, name) =
            (instruction_skill(arguments, |name| host.resolve_skill(name))?, relative(string(arguments, "path")));
        let content = match arguments["invocation_id"].as_str().filter(|id| !id.is_empty()) {
            Some(id) => self.produced_file(id, name, host.caller()).await?,
            None => self.bundled_file(&skill, name).await?,
        };
        let (size, offset) = (content.len(), count(arguments, "offset"));
        let (encoding, whole) = match String::from_utf8(content) {
            Ok(text) => ("utf-8", text),
            Err(binary) => ("base64", BASE64_STANDARD.encode(binary.as_bytes())),
        };
        let mut rest = whole.chars().skip(offset);
        let page: String = rest.by_ref().take(self.page_chars()).collect();
        let next_offset = rest.next().map(|_| offset + self.page_chars());
        Ok(json!({"path": name, "size": size, "encoding": encoding, "content": page, "next_offset": next_offset}))
    }

    async fn bundled_file(&self, skill: &Skill, name: &str) -> Result<Vec<u8>, Failure> {
        let path = skill.snapshot.file(name).filter(|_| bundled_files(skill).any(|file| file == name));
        let path = path.ok_or_else(|| not_listed(skill, "file", name, bundled_files(skill)))?;
        let unreadable = |error| Failure::new(Code::InternalError, format!("The file cannot be read: {error}."));
        let limit = self.config.limits.result;
        if tokio::fs::metadata(&path).await.map_err(unreadable)?.len() > limit.as_u64() {
            return Err(Failure::new(Code::TooLarge, format!("The file is larger than {limit} (`limits.result`).")));
        }
        tokio::fs::read(path).await.map_err(unreadable)
    }

    async fn produced_file(&self, id: &str, name: &str, caller: &Caller) -> Result<Vec<u8>, Failure> {
        let record = self.own_record(id, caller).await?;
        self.store.file(&record, name).await?.ok_or_else(|| result::no_file(name))
    }
}

/// Other skills' code runs only through their own schema and guards, and is not for models to read.
fn instruction_skill(
    arguments: &Value,
    resolve_skill: impl Fn(&str) -> Result<Arc<Skill>, Failure>,
) -> Result<Arc<Skill>, Failure> {
    let skill = resolve_skill(string(arguments, "skill"))?;
    if !matches!(skill.run, Run::Instructions(_)) {
        let message = format!("`{}` has no files or scripts to use. Call it as a tool instead.", skill.tool_name);
        return Err(Failure::new(Code::InvalidArguments, message));
    }
    Ok(skill)
}

fn relative(path: &str) -> &str {
    path.strip_prefix("./").unwrap_or(path)
}

fn not_listed<'a>(skill: &Skill, kind: &str, name: &str, listed: impl Iterator<Item = &'a str>) -> Failure {
    let advice = match text::nearest(name, listed, 3).as_slice() {
        [] => format!("Call the skill to list its {kind}s."),
        near => format!("Did you mean `{}`?", near.join("` or `")),
    };
    Failure::new(Code::NotFound, format!("`{}` has no {kind} `{}`. {advice}", skill.tool_name, text::clip(name, 100)))
}
