//! Turns a service's response into an outcome: its data, or whether the request took effect and may be sent again.

use std::{borrow::Cow, collections::BTreeMap, time::Duration};

use chrono::{DateTime, NaiveDateTime, Utc};
use encoding_rs::{Encoding, UTF_8};
use reqwest::{
    Response,
    header::{CONTENT_TYPE, DATE, HeaderMap, RETRY_AFTER},
};
use tokio::time::timeout_at;

use crate::{
    config::Limits,
    envelope::{Code, Failure},
    executor::Outcome,
    json::{self, JsonText},
    memory::{Deadline, Intake},
    runtime::output::{self, exception::status_leaves_doubt},
    skill::Skill,
    task::off_async_threads,
    text,
    trust::Mask,
};

/// How much of a failed response's body is read.
const MAX_ERROR_BODY_BYTES: u64 = 64 * 1024;
/// How much of that body is quoted in the error that the model sees.
const MAX_QUOTED_CHARS: usize = 1000;
/// A longer `Retry-After` is shortened to this.
const MAX_RETRY_AFTER: Duration = Duration::from_hours(24);

/// Why a request got no complete response.
pub enum Interruption {
    Transport(reqwest::Error),
    TimedOut,
}

pub struct BodyReader {
    pub intake: Intake,
    pub deadline: Deadline,
}

/// Reads the response to its end, or to a limit. An error means that the body of a successful response broke off.
pub async fn read(
    mut response: Response,
    mut reader: BodyReader,
    skill: &Skill,
    secrets: &BTreeMap<String, String>,
    limits: &Limits,
) -> Result<Outcome, Interruption> {
    let mut body = Vec::new();
    if !response.status().is_success() {
        // The status has said what happened, even if the body breaks off.
        _ = reader.read_within(&mut response, MAX_ERROR_BODY_BYTES, &mut body).await;
        return Ok(status_outcome(
            &response,
            &quote(decode(response.headers(), &body).into_owned(), secrets),
            skill.is_possible_write(),
        ));
    }

    let limit = limits.result.as_u64();
    let fits = response.content_length().is_none_or(|length| length <= limit)
        && reader.read_within(&mut response, limit, &mut body).await?;
    let data = match fits {
        true => off_async_threads(body.len(), || parse_body(response.headers(), &body, limits)),
        false => Err(too_large(limits)),
    };
    Ok(match data {
        Ok(data) => Outcome::success(data).with_memory(reader.intake.take(body.len())),
        Err(problem) => {
            let message = format!("The skill's service accepted the request, but its reply cannot be used: {problem}.");
            Outcome::unusable(Failure::new(Code::InvalidOutput, message).with("status", response.status().as_u16()))
        }
    })
}

impl BodyReader {
    /// Reads into `body`, and stops once that is longer than `limit`. Returns whether the whole body fitted.
    async fn read_within(
        &mut self,
        response: &mut Response,
        limit: u64,
        body: &mut Vec<u8>,
    ) -> Result<bool, Interruption> {
        loop {
            let chunk = timeout_at(self.deadline.at, response.chunk()).await.map_err(|_| Interruption::TimedOut)?;
            let Some(chunk) = chunk.map_err(Interruption::Transport)? else { return Ok(true) };
            body.extend_from_slice(&chunk);
            if body.len() as u64 > limit {
                return Ok(false);
            } else if !self.intake.make_room_before(body.len(), &mut self.deadline).await {
                return Err(Interruption::TimedOut);
            }
        }
    }
}

fn too_large(limits: &Limits) -> String {
    format!("it is larger than {} (the `limits.result` setting)", limits.result)
}

fn decode<'a>(headers: &HeaderMap, body: &'a [u8]) -> Cow<'a, str> {
    let media_type = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()?.parse::<mime::Mime>().ok());
    let charset = media_type.and_then(|it| Encoding::for_label(it.get_param(mime::CHARSET)?.as_str().as_bytes()));
    charset.unwrap_or(UTF_8).decode(body).0
}

/// Reads a successful body as JSON or as text, by its `Content-Type`. With no type, it is JSON if it parses.
fn parse_body(headers: &HeaderMap, body: &[u8], limits: &Limits) -> Result<JsonText, String> {
    let decoded = decode(headers, body);
    let body = decoded.as_bytes();
    let media_type = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
    let is_labelled_json = media_type.map(|name| name.trim().to_lowercase()).map(|name| {
        // This leaves out `application/x-ndjson` and its like, which hold many values.
        name.ends_with("/json") || name.ends_with("+json")
    });
    let text = || output::text(&decoded, limits).map_err(|_| too_large(limits));
    match is_labelled_json {
        _ if body.is_empty() => Ok(JsonText::NULL),
        Some(false) => text(),
        _ => JsonText::read(body, limits.nesting).or_else(|error| match error {
            json::Error::Invalid(_) if is_labelled_json.is_none() => text(),
            json::Error::Invalid(error) => Err(format!("it is labelled as JSON but is not ({error})")),
            too_deep => Err(too_deep.to_string()),
        }),
    }
}

/// The outcome of a response whose status is not a success.
fn status_outcome(response: &Response, quoted: &str, is_possible_write: bool) -> Outcome {
    let status = response.status();
    let detail = match quoted {
        _ if status.is_redirection() => ". Redirects are not followed.".into(),
        "" => ".".into(),
        quoted => format!(": {quoted}"),
    };
    let message = format!("The skill's service answered {status}{detail}");
    let mut failure = Failure::new(Code::SkillError, message).with("status", status.as_u16());
    if let Some(pause) = retry_after(response.headers(), Utc::now()) {
        failure = failure.with_retry_after(pause);
    }
    match (status.as_u16(), is_possible_write) {
        // The service turned the request away before handling it, so the same key may be used again.
        (408 | 425 | 429, true) => {
            Outcome::not_started(Failure { code: Code::SkillUnavailable, ..failure }.retryable(true))
        }
        (501 | 505, _) => Outcome::failed(failure),
        (status, true) if status_leaves_doubt(status) => Outcome::unknown(failure),
        (408 | 425 | 429 | 500.., false) => Outcome::failed(failure.retryable(true)),
        _ => Outcome::failed(failure),
    }
}

/// Shortens an error page for a message. Such pages often repeat the request's URL, so secrets are masked here: once
/// encoded or cut short, they would not be recognized later.
fn quote(mut text: String, secrets: &BTreeMap<String, String>) -> String {
    Mask::new(secrets.values().cloned()).excerpt(&mut text);
    text::clip(text.trim(), MAX_QUOTED_CHARS).into_owned()
}

fn retry_after(headers: &HeaderMap, now: DateTime<Utc>) -> Option<Duration> {
    let header = |name| headers.get(name)?.to_str().ok().map(str::trim);
    let value = header(RETRY_AFTER)?;
    let pause = match value.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok()?,
        // A date is compared with the service's own clock, which may differ from the gateway's.
        Err(_) => (http_date(value)? - header(DATE).and_then(http_date).unwrap_or(now)).to_std().unwrap_or_default(),
    };
    Some(pause.min(MAX_RETRY_AFTER))
}

fn http_date(text: &str) -> Option<DateTime<Utc>> {
    let formats = ["%a, %d %b %Y %T GMT", "%A, %d-%b-%y %T GMT", "%a %b %e %T %Y"];
    formats.iter().find_map(|format| NaiveDateTime::parse_from_str(text, format).ok()).map(|time| time.and_utc())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let now = http_date("Thu, 01 Jan 2026 00:00:00 GMT").unwrap();
        for (value, seconds) in [
            ("7", Some(7)),
            ("Thu, 01 Jan 2026 00:01:00 GMT", Some(60)),
            ("Thursday, 01-Jan-26 00:01:00 GMT", Some(60)),
            ("Thu Jan  1 00:01:00 2026", Some(60)),
            ("Wed, 31 Dec 2025 00:00:00 GMT", Some(0)),
            ("99999999999", Some(86_400)),
            ("-1", None),
            ("soon", None),
        ] {
            let headers = HeaderMap::from_iter([(RETRY_AFTER, value.parse().unwrap())]);
            assert_eq!(retry_after(&headers, now), seconds.map(Duration::from_secs), "{value}");
        }
    }
}
