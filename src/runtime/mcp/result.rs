//! Turns what came of a `tools/call` into an outcome, and states its effect.

use std::borrow::Cow;

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};

use super::{
    error_text,
    message::{Answer, RequestError, RpcError, refusal_of},
};
use crate::{
    config::Limits,
    envelope::{Code, Failure},
    executor::{Attempt, Host, Outcome},
    file_info::last_part,
    files::NewFile,
    json::{JsonText, JsonView},
    runtime::{http::status, not_started, output},
    skill::Skill,
    task::compute,
    template::text_of,
    text::clip,
    trust::Mask,
};

const MAX_MESSAGE_CHARS: usize = 4000;
const MAX_COMPARED_BLOCKS: usize = 100;
/// The errors by which a server refuses a request before it acts: those of JSON-RPC, and those of the modern protocol.
const REFUSAL_CODES: [i64; 7] = [-32700, -32600, -32601, -32602, -32020, -32021, -32022];
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

pub async fn outcome(
    answer: Result<Answer, RequestError>,
    skill: &Skill,
    attempt: &Attempt<'_>,
    limits: &Limits,
) -> Outcome {
    match answer {
        Ok(Answer { result: Ok(result), memory }) => read_result(result, attempt, limits).await.with_memory(memory),
        Ok(Answer { result: Err(error), .. }) => rpc_failure(error, attempt),
        Err(error) => request_failure(error, skill, attempt),
    }
}

fn request_failure(error: RequestError, skill: &Skill, attempt: &Attempt) -> Outcome {
    let unavailable = |cause: &str| {
        not_started::unreachable(format!(
            "The skill's MCP server cannot be reached ({cause}). Nothing was sent; try again later."
        ))
    };
    match error {
        RequestError::Closed => unavailable("its sessions end before they take a call"),
        RequestError::Unreachable(cause) => unavailable(&cause),
        // The protocol lets a client send the request again. Nothing shows that the server had not begun it.
        RequestError::Expired => Outcome::unknown(Failure::new(
            Code::SkillCrashed,
            "The skill's MCP server said that the session had expired.",
        )),
        RequestError::Status(response, page) => {
            let detail = if page.is_empty() { ".".into() } else { format!(": {}", quote(&page, attempt)) };
            status::outcome(&response, &detail, skill.is_possible_write())
        }
        RequestError::Lost(how) => Outcome::unknown(Failure::new(
            Code::SkillCrashed,
            format!("The skill's MCP server did not answer: it {how}."),
        )),
        RequestError::TimedOut => {
            let timeout = humantime::format_duration(attempt.timeout);
            Outcome::unknown(Failure::new(
                Code::Timeout,
                format!("The skill's MCP server did not answer within {timeout}."),
            ))
        }
        RequestError::Stuck(refusal) => {
            Outcome::unknown(Failure::new(Code::SkillError, format!("The tool did not finish. {}", refusal.trim())))
        }
        RequestError::Unusable(problem) => Outcome::unusable(unusable(&problem)),
    }
}

/// Any error but a refusal may have come in the middle of the work, as a 500 may.
fn rpc_failure(RpcError { code, message, data }: RpcError, attempt: &Attempt) -> Outcome {
    let mut failure = Failure::new(Code::SkillError, quote(&message, attempt)).with("skill_code", code);
    if !data.is_null() && data.size() <= MAX_MESSAGE_CHARS {
        failure = failure.with_json("data", data.view());
    }
    failed(failure, !REFUSAL_CODES.contains(&code))
}

/// The outcome of an error that the server has reported, in either of its two ways.
fn failed(failure: Failure, may_have_run: bool) -> Outcome {
    if error_text::refuses_result(&failure.message) {
        Outcome::unusable(Failure { code: Code::InvalidOutput, ..failure })
    } else {
        output::failed(failure, may_have_run)
    }
}

fn unusable(problem: &str) -> Failure {
    Failure::new(Code::InvalidOutput, format!("The skill ran, but its result cannot be used: {problem}."))
}

/// A secret is masked before the text is cut, since a part of one would not be recognized later.
fn quote(text: &str, attempt: &Attempt) -> String {
    let mut text = text[..text.floor_char_boundary(16 * MAX_MESSAGE_CHARS)].to_owned();
    Mask::new(attempt.context.secrets.values().cloned()).excerpt(&mut text);
    clip(text.trim(), MAX_MESSAGE_CHARS).into()
}

/// The data is the structured content, or else the one block of content, or else a list of the blocks.
async fn read_result(result: JsonText, attempt: &Attempt<'_>, limits: &Limits) -> Outcome {
    let view = result.view();
    if let Some(kind) = view.field("resultType").as_text().filter(|kind| kind != "complete") {
        return unfinished(&kind, view);
    }
    let (blocks, structured) = (view.field("content"), view.get("structuredContent").filter(|it| !it.is_null()));
    // A failure's files are stored too, since a screenshot may show its cause.
    let items = match read_blocks(blocks, attempt.host, limits).await {
        _ if view.field("isError").as_bool() == Some(true) => return reported_failure(blocks, structured, attempt),
        Ok(items) => items,
        Err(outcome) => return *outcome,
    };
    let Some(structured) = structured else {
        return Outcome::success(match <[_; 1]>::try_from(items) {
            Ok([only]) => only,
            Err(items) if items.is_empty() => JsonText::NULL,
            Err(items) => JsonText::array(items.iter().map(JsonText::view)),
        });
    };
    // The content usually repeats the structured result for older clients. What says something else is kept.
    let is_repetition = |item: JsonView| {
        let parsed = item.as_text().and_then(|text| JsonText::read(text.as_bytes(), limits.nesting).ok());
        structured.json().contains(item.json()) || parsed.is_some_and(|json| structured.json().contains(json.json()))
    };
    // Each search reads the whole result, so with very many blocks they are taken for a list's items, one by one.
    let says_more =
        |item: &JsonView| item.get("sha256").is_none() && items.len() <= MAX_COMPARED_BLOCKS && !is_repetition(*item);
    let others = compute(result.size(), || JsonText::array(items.iter().map(JsonText::view).filter(says_more))).await;
    let extra = (others.json() != "[]").then(|| JsonText::object([("content", others.view())]));
    Outcome::success_with_extra(structured.into(), extra)
}

/// A modern server asks for sampling or elicitation by ending the call without a result.
fn unfinished(kind: &str, result: JsonView) -> Outcome {
    let asked = result.field("inputRequests").entries().next().map(|(_, request)| text_of(request.field("method")));
    match (kind, asked) {
        ("input_required", Some(method)) => {
            let message =
                format!("The tool did not finish. {} Use another tool, or tell the user.", refusal_of(&method));
            // A server that has state to come back to may have done a part of the work.
            output::failed(Failure::new(Code::SkillError, message), !result.field("requestState").is_null())
        }
        _ => {
            let message =
                format!("The skill's MCP server put the call off with `{}`, and gave no result.", clip(kind, 40));
            Outcome::unknown(Failure::new(Code::SkillError, message).retryable(true))
        }
    }
}

fn reported_failure(blocks: JsonView, structured: Option<JsonView>, attempt: &Attempt) -> Outcome {
    let texts: Vec<_> = blocks.items().filter_map(|block| block.field("text").as_text()).collect();
    let said = Some(texts.join("\n")).filter(|it| !it.trim().is_empty()).or(structured.map(|it| it.json().into()));
    let said = quote(&said.unwrap_or_default(), attempt);
    let may_have_run = error_text::leaves_doubt(&said)
        || structured.is_some_and(|it| it.field("may_have_run").as_bool() == Some(true));
    let message = if said.is_empty() { "The tool reported a failure and gave no reason.".into() } else { said };
    let mut failure = Failure::new(Code::SkillError, message);
    if let Some(data) = structured {
        failure = failure.with_json("data", data);
    }
    failed(failure, may_have_run)
}

/// Text stays text, anything binary is stored and becomes its file's object, and a resource keeps its address.
async fn read_blocks(blocks: JsonView<'_>, host: &dyn Host, limits: &Limits) -> Result<Vec<JsonText>, Box<Outcome>> {
    let (mut items, mut files) = (Vec::new(), Vec::new());
    if blocks.items().nth(limits.values).is_some() {
        return Err(Outcome::unusable(unusable("it has more blocks than `limits.values`")).into());
    }
    for block in blocks.items() {
        let content = block.get("resource").unwrap_or(block);
        let encoded = content.get("blob").or(content.get("data")).and_then(JsonView::as_text);
        items.push(match (block.field("type").as_text().as_deref(), encoded) {
            (Some("text"), _) => Some(block.field("text").into()),
            (Some("image" | "audio" | "resource"), Some(encoded)) => {
                files.push(new_file(content, encoded, files.len(), host).await?);
                None
            }
            _ => Some(JsonText::object(
                content.entries().filter(|(key, _)| !["_meta", "annotations", "icons"].contains(&&**key)),
            )),
        });
    }
    let stored = if files.is_empty() { Ok(Vec::new()) } else { host.attach(files).await };
    let mut stored = stored.map_err(|failure| Outcome::file_not_stored(&failure))?.into_iter();
    Ok(items.into_iter().filter_map(|item| item.or_else(|| stored.next().map(|file| JsonText::of(&file)))).collect())
}

async fn new_file(
    content: JsonView<'_>,
    encoded: Cow<'_, str>,
    earlier: usize,
    host: &dyn Host,
) -> Result<NewFile, Box<Outcome>> {
    if earlier >= crate::file_info::MAX_FILES_PER_CALL {
        return Err(Outcome::unusable(unusable("it has too many files")).into());
    }
    let decode = || BASE64.decode(Vec::from_iter(encoded.bytes().filter(|byte| !byte.is_ascii_whitespace())));
    let bytes = compute(encoded.len(), decode)
        .await
        .map_err(|_| Outcome::unusable(unusable("a file in it is not valid Base64")))?;
    let (uri, media_type) = (content.field("uri").as_text(), content.field("mimeType").as_text());
    let name = uri.as_deref().and_then(|uri| last_part(uri.split(['?', '#']).next()?));
    let name = name.filter(|name| NewFile::check_labels(Some(name), None).is_ok());
    let media_type = media_type.as_deref().filter(|it| NewFile::is_media_type(it));
    let spool = host.files().spool(host.principal().project).append(bytes.into()).await;
    spool
        .and_then(|spool| NewFile::new(name, media_type, spool))
        .map_err(|failure| Outcome::file_not_stored(&failure).into())
}
