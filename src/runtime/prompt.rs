//! The executor of prompt skills. It renders the template, and the call path asks the model.

use std::{collections::HashMap, sync::Arc};

use futures_util::future::BoxFuture;

use super::not_started;
use crate::{
    envelope::{Code, Failure},
    executor::{Attempt, CompletionRequest, Executor, Outcome},
    file_info::FileInfo,
    files::{encoding_of, is_binary},
    json::JsonText,
    skill::Skill,
    task::compute,
    template::{self, PromptError, RenderedPrompt},
};

/// A file is held as it was read, as text, among the arguments, in the engine, as it is printed, and in the prompt.
const FILE_COPIES: usize = 6;

pub struct PromptExecutor;

impl Executor for PromptExecutor {
    fn run<'a>(&'a self, skill: &'a Arc<Skill>, attempt: Attempt<'a>) -> BoxFuture<'a, Outcome> {
        Box::pin(async move {
            match render(skill, &attempt).await {
                Err(failure) => Outcome::not_started(failure),
                Ok(_) if !attempt.host.may_start() => not_started::lease_lost(),
                Ok(request) => attempt.host.complete(request).await,
            }
        })
    }
}

async fn render(skill: &Skill, attempt: &Attempt<'_>) -> Result<CompletionRequest, Failure> {
    let (Attempt { arguments, context, host, .. }, limits) = (attempt, &attempt.host.config().limits);
    let prompt = skill.prompt().expect("this executor gets only prompt skills");
    let too_long = || {
        let message = format!("A prompt may have {} (`limits.request_body`). Give it less text.", limits.request_body);
        Failure::new(Code::TooLarge, message).with("reason", "prompt_too_long")
    };
    // A file that the arguments name twice is in the prompt twice.
    let sizes: HashMap<_, _> = host.given_files().iter().map(|file| (file.id.as_str(), file.size)).collect();
    let references = skill.parameters.file_references(arguments.view());
    let file_bytes: u64 = references.iter().filter_map(|id| sizes.get(&*id.as_text()?)).sum();
    if file_bytes > limits.request_body.as_u64() {
        return Err(too_long());
    }
    let file_bytes = file_bytes as usize;
    let memory = host.memory().reserve(template::working_bytes(arguments.size()) + FILE_COPIES * file_bytes).await?;
    let mut texts = HashMap::new();
    for file in host.given_files() {
        let content = host.files().read_whole(file).await?;
        texts.insert(file.id.as_str(), compute(content.len(), || text_of_file(file, &content)).await?);
    }
    let render = || {
        let params = skill.parameters.replace_files(arguments, |id| texts.get(id).cloned());
        prompt.template.render(params, JsonText::of(context.settings), limits)
    };
    let RenderedPrompt { data_tag, text } = match compute(template::work_for(arguments.size() + file_bytes), render)
        .await
    {
        Ok(rendered) if rendered.text.is_empty() => {
            return Err(Failure::new(Code::InvalidArguments, "These arguments leave the skill's prompt empty."));
        }
        Ok(rendered) => rendered,
        Err(PromptError { error: template::Error::TooLarge, .. }) => return Err(too_long()),
        Err(PromptError { error, .. }) => {
            let message = format!(
                "The skill's prompt cannot be written: {error}. Give any argument that it lacks; otherwise the skill's \
                 author must fix it."
            );
            return Err(Failure::new(Code::SkillError, message));
        }
    };
    Ok(CompletionRequest { model: prompt.model.clone(), data_tag, prompt: text, schema: skill.output.clone(), memory })
}

fn text_of_file(file: &FileInfo, content: &[u8]) -> Result<String, Failure> {
    let encoding = encoding_of(content, &file.media_type, str::from_utf8(content).is_ok());
    let text = encoding.map(|encoding| encoding.decode(content)).filter(|(_, _, is_malformed)| !is_malformed);
    let text = text.map(|(text, ..)| text).filter(|text| !text.contains('\0') && !is_binary(text.as_bytes()));
    text.map(|text| text.replace("\r\n", "\n")).ok_or_else(|| {
        let message = format!(
            "This skill reads only text, and the file {:?} ({}) is not text in UTF-8 or in an encoding that it states. \
             Extract or convert its text first.",
            file.name, file.media_type
        );
        Failure::new(Code::InvalidArguments, message).with("file", file.id.as_str())
    })
}
