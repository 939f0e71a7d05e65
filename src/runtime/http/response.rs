//! Turns a service's response into an outcome: JSON, text, a file, or an error that quotes the service.

use reqwest::{Response, header::CONTENT_TYPE};

use super::{
    body_reader::{BodyReader, Interruption, ReadError},
    content::{Kind, Label},
    file_name, status,
};
use crate::{
    config::Limits,
    envelope::{Code, Failure},
    executor::{Attempt, Outcome},
    files::NewFile,
    json::{self, JsonText},
    memory::Deadline,
    runtime::output,
    task::off_async_threads,
    text,
    trust::Mask,
};

/// How much of a failed response's body is read.
const MAX_ERROR_BODY_BYTES: u64 = 64 * 1024;
/// How much of that body is quoted in the error that the model sees.
const MAX_QUOTED_CHARS: usize = 2000;
/// How much of a body is looked at first, so that binary content is not held in memory.
const START_BYTES: usize = 1024;

/// Why a successful response gives no data.
enum Problem {
    Interrupted(Interruption),
    /// The text ends a sentence about the reply.
    Unusable(String),
    FileNotStored(Failure),
}

impl From<ReadError> for Problem {
    fn from(error: ReadError) -> Self {
        match error {
            ReadError::Interrupted(interruption) => Self::Interrupted(interruption),
            ReadError::Undecodable(error) => Self::Unusable(error.to_string()),
        }
    }
}

/// Reads the response to its end, or to a limit. An error means that the body of a successful response broke off.
pub async fn read(
    response: Response,
    deadline: Deadline,
    is_possible_write: bool,
    attempt: &Attempt<'_>,
    limits: &Limits,
) -> Result<Outcome, Interruption> {
    let (status, label) = (response.status(), Label::of(response.headers()));
    let mut reader = BodyReader::new(response, deadline, attempt.host.memory());
    if !status.is_success() {
        let detail = describe_error(&mut reader, label, attempt).await;
        return Ok(status::outcome(&reader.response, &detail, is_possible_write));
    }
    let mut outcome = match read_success(reader, label, attempt, limits).await {
        Ok(outcome) => return Ok(outcome),
        Err(Problem::Interrupted(interruption)) => return Err(interruption),
        Err(Problem::FileNotStored(cause)) => Outcome::file_not_stored(&cause),
        Err(Problem::Unusable(problem)) => {
            let message = format!("The skill's service accepted the request, but its reply cannot be used: {problem}.");
            Outcome::unusable(Failure::new(Code::InvalidOutput, message))
        }
    };
    outcome.result = outcome.result.map_err(|failure| failure.with("status", status.as_u16()));
    Ok(outcome)
}

async fn read_success(
    mut reader: BodyReader,
    label: Label,
    attempt: &Attempt<'_>,
    limits: &Limits,
) -> Result<Outcome, Problem> {
    let (limit, mut body) = (limits.result.as_u64(), Vec::new());
    let is_download = file_name::is_attachment(reader.response.headers());
    if !matches!(label.kind, Kind::Json | Kind::Text) {
        if label.kind == Kind::Binary || reader.stated_size() > limit {
            attempt.host.files().check_size(reader.stated_size()).map_err(Problem::FileNotStored)?;
        }
        let is_whole = reader.read_within(START_BYTES as u64, &mut body).await?;
        let starts_as_binary = !is_whole && label.lossy_text(&body[..START_BYTES]).is_none();
        if starts_as_binary || label.kind == Kind::Binary && !body.is_empty() {
            return Box::pin(attach(reader, body, attempt)).await;
        }
    }
    if reader.stated_size() > limit || !reader.read_within(limit, &mut body).await? {
        return match label.kind == Kind::Unclear || is_download {
            true => Box::pin(attach(reader, body, attempt)).await,
            false => Err(Problem::Unusable(too_large(limits))),
        };
    }
    match off_async_threads(body.len(), || parse(&body, label, attempt, limits)).map_err(Problem::Unusable)? {
        Some(data) => Ok(Outcome::success(data).with_memory(reader.take_memory(body.len()))),
        None => Box::pin(attach(reader, body, attempt)).await,
    }
}

fn too_large(limits: &Limits) -> String {
    format!("it is larger than {} (the `limits.result` setting)", limits.result)
}

/// Reads a whole body as JSON or as text. With no type, it is JSON if it parses. Returns `None` if it has to be a file.
fn parse(body: &[u8], label: Label, attempt: &Attempt, limits: &Limits) -> Result<Option<JsonText>, String> {
    let decoded = match label.text(body) {
        _ if body.is_empty() => return Ok(Some(JsonText::NULL)),
        Some(decoded) => decoded,
        None if label.kind == Kind::Json => {
            return Err("it is labelled as JSON but is not valid in its charset, which is UTF-8 unless stated".into());
        }
        // A file that looks binary is not masked, and this one may well be a page that repeats the request.
        None if secrets_mask(attempt).finds_in(&String::from_utf8_lossy(body)) => {
            return Err("it is not valid text, and it holds a secret that could not be masked in a file".into());
        }
        None => return Ok(None),
    };
    let text = || output::text(&decoded, limits).map_err(|_| too_large(limits));
    let data = match label.kind {
        _ if decoded.is_empty() => Ok(JsonText::NULL),
        Kind::Text | Kind::Binary | Kind::Unclear => text(),
        Kind::Json | Kind::Unlabelled => {
            JsonText::read(decoded.as_bytes(), limits.nesting).or_else(|error| match error {
                json::Error::Invalid(_) if label.kind == Kind::Unlabelled => text(),
                json::Error::Invalid(error) => Err(format!("it is labelled as JSON but is not ({error})")),
                too_deep => Err(too_deep.to_string()),
            })
        }
    };
    data.map(Some)
}

/// Stores the body as a file, whose object is the data. `start` is what has been read of it so far.
async fn attach(mut reader: BodyReader, start: Vec<u8>, attempt: &Attempt<'_>) -> Result<Outcome, Problem> {
    let Attempt { host, context, .. } = attempt;
    host.files().check_size(reader.stated_size()).map_err(Problem::FileNotStored)?;
    let mut spool = host.files().spool(context.project).append(start.into()).await.map_err(Problem::FileNotStored)?;
    drop(reader.take_memory(0));
    while let Some(chunk) = reader.next().await? {
        spool = spool.append(chunk).await.map_err(Problem::FileNotStored)?;
        reader.make_room_for_window(spool.size()).await?;
    }

    let headers = reader.response.headers();
    let name = file_name::of_response(headers, reader.response.url(), context.secrets);
    let media_type = headers.get(CONTENT_TYPE).and_then(|it| it.to_str().ok()).filter(|it| NewFile::is_media_type(it));
    let file = NewFile::new(name.as_deref(), media_type, spool).map_err(Problem::FileNotStored)?;
    // Storing may wait for the database, and the decoders' memory is not needed for it.
    drop(reader);
    let stored = host.attach(vec![file]).await.map_err(Problem::FileNotStored)?;
    Ok(Outcome::success(JsonText::of(&stored[0])))
}

/// What follows the status in the message for a failed response.
async fn describe_error(reader: &mut BodyReader, label: Label, attempt: &Attempt<'_>) -> String {
    let mut body = Vec::new();
    // The status has said what happened, even if the body breaks off.
    if let Err(ReadError::Undecodable(error)) = reader.read_within(MAX_ERROR_BODY_BYTES, &mut body).await
        && body.is_empty()
    {
        return format!(". Its reply cannot be read: {error}.");
    }
    let Some(mut page) = label.lossy_text(&body).map(String::from) else {
        return ", with a body that is not text.".into();
    };
    // Indented JSON would spend most of the quote on spaces.
    if let Ok(json) = JsonText::read(page.as_bytes(), json::MAX_NESTING) {
        page = json.json().into();
    }
    // Such pages often repeat the request's URL. Once encoded or cut short, a secret would not be recognized later.
    secrets_mask(attempt).excerpt(&mut page);
    match page.trim() {
        "" => ".".into(),
        page => format!(": {}", text::clip(page, MAX_QUOTED_CHARS)),
    }
}

fn secrets_mask(attempt: &Attempt) -> Mask {
    Mask::new(attempt.context.secrets.values().cloned())
}
