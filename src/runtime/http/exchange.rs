//! Sends a request, follows its redirects, and says exactly whether it may have taken effect.

use futures_util::stream::AbortHandle;
use reqwest::{Client, Method, header::CONTENT_LENGTH};
use tokio::time::timeout_at;

use super::{
    body::UnreadableFile, body_reader::Interruption, error::BuildError, redirect, request::Request, response, status,
};
use crate::{
    client,
    config::Limits,
    envelope::{Code, Failure},
    executor::{Attempt, Outcome},
    files::Files,
    memory::Deadline,
    runtime::not_started,
    skill::Skill,
    task::compute,
    template,
    trust::Sender,
};

/// Builds a request from the attempt's arguments, with memory reserved for that, and sends it.
pub async fn build_and_run(
    client: &Client,
    build: impl FnOnce() -> Result<Request, BuildError>,
    skill: &Skill,
    attempt: &Attempt<'_>,
    limits: &Limits,
) -> Outcome {
    let size = attempt.arguments.size();
    let room = match attempt.host.memory().reserve(template::working_bytes(size)).await {
        Ok(room) => room,
        Err(refusal) => return Outcome::not_started(refusal.into()),
    };
    let request = compute(template::work_for(size), build).await;
    drop(room);
    match request {
        Ok(request) => run(client, request, skill.is_possible_write(), attempt, limits).await,
        Err(error) => Outcome::not_started(error.into()),
    }
}

/// `client` must neither follow redirects nor retry. The attempt's timeout covers all the requests together.
///
/// A possible write is sent again only when the service has said that it did not handle it. So the last request alone
/// decides the effect, and one that cannot leave has not started even if it follows a redirect.
async fn run(
    client: &Client,
    mut request: Request,
    is_possible_write: bool,
    attempt: &Attempt<'_>,
    limits: &Limits,
) -> Outcome {
    // Any address may lead to an open gateway. The label comes last, so that no header of the skill replaces it.
    Sender::Skill.label(&mut request.headers);
    let deadline = Deadline::after(attempt.timeout, attempt.host.memory());
    let mut redirects = 0;
    loop {
        let (outgoing, upload) = match timeout_at(deadline.at, open(&request, attempt.host.files())).await {
            Ok(Ok(opened)) => opened,
            Ok(Err(failure)) => return Outcome::not_started(failure),
            Err(_) => {
                let message = "The request was not sent: its file could not be read in time. Try again.";
                return Outcome::not_started(Failure::new(Code::SkillUnavailable, message).retryable(true));
            }
        };
        if !attempt.host.may_start() {
            return not_started::lease_lost();
        }
        let response = match timeout_at(deadline.at, client.execute(outgoing)).await {
            Ok(Ok(response)) => response,
            Ok(Err(error)) => return transport_failure(error, attempt, redirects),
            Err(_) => return timed_out(attempt),
        };
        // A service can turn a request away before it has read the body, and the client would go on sending that.
        let _unwanted = upload.filter(|_| !response.status().is_success()).map(StopOnDrop);
        if !redirect::is_redirect(response.status()) {
            return match response::read(response, deadline, is_possible_write, attempt, limits).await {
                Ok(outcome) => outcome,
                Err(Interruption::Transport(error)) => transport_failure(error, attempt, redirects),
                Err(Interruption::TimedOut) => timed_out(attempt),
            };
        }
        if let Err(refusal) = redirect::follow(&mut request, &response, redirects, is_possible_write) {
            let detail = format!(". The redirect was not followed, because {refusal}.");
            return status::outcome(&response, &detail, is_possible_write);
        }
        redirects += 1;
    }
}

struct StopOnDrop(AbortHandle);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// The request as the client takes it, and what stops its body if that is streamed.
async fn open(request: &Request, files: &Files) -> Result<(reqwest::Request, Option<AbortHandle>), Failure> {
    let mut outgoing = reqwest::Request::new(request.method.clone(), request.url.clone());
    *outgoing.headers_mut() = request.headers.clone();
    let Some(body) = &request.body else {
        if [Method::POST, Method::PUT, Method::PATCH].contains(&request.method) {
            // Some servers answer 411 to these methods when they come with no length.
            outgoing.headers_mut().insert(CONTENT_LENGTH, 0.into());
        }
        return Ok((outgoing, None));
    };
    let (content, upload) = body.open(files).await?;
    outgoing.headers_mut().insert(CONTENT_LENGTH, body.size().into());
    *outgoing.body_mut() = Some(content);
    Ok((outgoing, upload))
}

fn timed_out(attempt: &Attempt) -> Outcome {
    let timeout = humantime::format_duration(attempt.timeout);
    Outcome::unknown(Failure::new(Code::Timeout, format!("The skill's service did not answer within {timeout}.")))
}

/// The outcome of a request that got no complete response. Its effect is unknown unless it certainly was not sent.
fn transport_failure(error: reqwest::Error, attempt: &Attempt, redirects: usize) -> Outcome {
    let (is_connect, is_builder, is_timeout) = (error.is_connect(), error.is_builder(), error.is_timeout());
    let is_file = anyhow::Chain::new(&error).any(|cause| cause.is::<UnreadableFile>());
    let cause = client::root_cause(error);
    if is_connect {
        let sent = if redirects == 0 { "Nothing was sent" } else { "It had only redirected the request" };
        let message = format!("The skill's service cannot be reached ({cause}). {sent}; try again later.");
        not_started::unreachable(message)
    } else if is_builder {
        Outcome::not_started(BuildError::Setup(cause).into())
    } else if is_timeout {
        timed_out(attempt)
    } else if is_file {
        let message = format!("The request broke off, because one of its files could not be read. {cause}");
        Outcome::unknown(Failure::new(Code::SkillCrashed, message))
    } else {
        let message = format!("The connection to the skill's service broke before it had answered ({cause}).");
        Outcome::unknown(Failure::new(Code::SkillCrashed, message))
    }
}
