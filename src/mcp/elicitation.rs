//! Asks a client's user to approve a call, through MCP's elicitation.
//!
//! The gateway cannot see who fills in a form, and some clients leave that to their model. So it asks only the callers
//! that `approvals.elicit_from` names. An answer is an ordinary decision of that caller, under the same rules as any
//! other.
//!
//! A modern client is answered `input_required`, and calls again with the answer. A legacy client gets a request on its
//! call's stream, and posts the response to any replica. Both carry a *ticket* back, which names the approval.

use std::time::Duration;

use rmcp::{
    ErrorData, RoleServer,
    model::{CallToolRequestParams, InputRequiredResult},
    service::RequestContext,
};
use serde_json::{Value, json};

use super::{
    client::{Client, internal, protocol_error},
    session::{bound_to_principal, declares_forms},
};
use crate::{
    approval::{Choice, check_may_approve, safe_display},
    call::{Cancellation, Origin},
    envelope::{Code, Envelope, Failure},
    gateway::Gateway,
    json::JsonText,
    store::approvals::{Approval, ApprovalStatus},
};

/// The name of the one input request.
const REQUEST_KEY: &str = "approval";
/// The name of the form's one field.
const APPROVE_FIELD: &str = "approve";
/// A client may cut a longer question short, and nobody should approve what they cannot see.
const MAX_QUESTION_BYTES: usize = 4000;
/// How long a legacy client's call stays open for its user's answer.
const MAX_WAIT: Duration = Duration::from_mins(10);
const NOTE: &str = "Answered in the MCP client.";

pub struct Elicitation<'a> {
    pub gateway: &'a Gateway,
    pub client: &'a Client,
    pub context: &'a RequestContext<RoleServer>,
}

/// What becomes of a call whose approval is pending.
pub enum Reaction {
    NeedsInput(InputRequiredResult),
    /// The approval has been given or denied, so the call is to be made again.
    Decided,
    /// The user was not asked, or did not decide. Any approver still can.
    StillPending,
}

impl Elicitation<'_> {
    /// Records the decision that a modern client's call brings with it. Returns the approval that it answers.
    pub async fn take_answer(&self, request: &CallToolRequestParams) -> Result<Option<String>, ErrorData> {
        let (gateway, origin) = (self.gateway, &self.client.origin);
        let Some(ticket) = &request.request_state else { return Ok(None) };
        let not_ours = || ErrorData::invalid_params("This `requestState` was not issued to this caller.", None);
        let id = approval_in(gateway, origin, ticket).ok_or_else(not_ours)?;
        let Some(answer) = request.input_responses.as_ref().and_then(|it| it.get(REQUEST_KEY)) else { return Ok(None) };
        Box::pin(decide(gateway, origin, id, &json!(answer))).await.map_err(protocol_error)?;
        Ok(Some(id.into()))
    }

    /// Puts the question, if this client may be asked and has not just `answered` it.
    pub async fn ask(&self, pending: &Envelope, answered: Option<String>) -> Result<Reaction, ErrorData> {
        let (gateway, Client { origin, session, .. }) = (self.gateway, self.client);
        let shows_forms = match session.is_modern {
            true => declares_forms(&json!(self.context.client_capabilities())),
            false => session.shows_forms(),
        };
        let id = pending.error.as_ref().and_then(Failure::approval_id);
        let Some(id) = id.filter(|id| shows_forms && may_be_asked(origin) && answered.as_deref() != Some(id)) else {
            return Ok(Reaction::StillPending);
        };
        let approval = gateway.approvals.get(&origin.caller, id).await.map_err(protocol_error)?;
        let Some(question) = question(&approval).filter(|_| check_may_approve(&origin.caller, &approval).is_ok())
        else {
            return Ok(Reaction::StillPending);
        };
        let field = json!({"type": "boolean", "title": "Run this call", "default": false});
        let form = json!({"type": "object", "properties": {APPROVE_FIELD: field}, "required": [APPROVE_FIELD]});
        let params = json!({"mode": "form", "message": question, "requestedSchema": form});
        let (mut request, ticket) =
            (json!({"method": "elicitation/create", "params": params}), ticket(gateway, origin, id));
        if session.is_modern {
            let requests = serde_json::from_str(&json!({REQUEST_KEY: request}).to_string()).map_err(internal)?;
            return Ok(Reaction::NeedsInput(InputRequiredResult::new(Some(requests), Some(ticket))));
        }
        (request["jsonrpc"], request["id"]) = ("2.0".into(), ticket.as_str().into());
        Ok(self.ask_on_stream(request, ticket, id).await)
    }

    /// The response may reach another replica, so this waits for what that leaves in the database.
    async fn ask_on_stream(&self, request: Value, ticket: String, approval_id: &str) -> Reaction {
        let (gateway, client, dismissal) = (self.gateway, self.client, Cancellation::default());
        gateway.calls.cancellations.register(ticket, &dismissal);
        _ = client.requests.send(request).await;
        let decision = gateway.approvals.wait(&client.origin.caller, approval_id, MAX_WAIT, &gateway.stopping);
        let approval = tokio::select! {
            approval = decision => approval.ok(),
            () = dismissal.cancelled() => None,
            () = client.cancellation.cancelled() => None,
            () = client.requests.closed() => None,
        };
        match approval.map(|approval| approval.status) {
            Some(ApprovalStatus::Approved | ApprovalStatus::Denied | ApprovalStatus::Used) => Reaction::Decided,
            Some(ApprovalStatus::Pending | ApprovalStatus::Expired) | None => Reaction::StillPending,
        }
    }
}

/// Records the decision in a legacy client's response. Returns false if the message is no such response.
pub async fn take_response(gateway: &Gateway, origin: &Origin, message: &Value) -> Result<bool, Failure> {
    let ticket = message["id"].as_str().filter(|_| message["method"].is_null()).unwrap_or_default();
    let Some(id) = approval_in(gateway, origin, ticket) else { return Ok(false) };
    if !Box::pin(decide(gateway, origin, id, &message["result"])).await? {
        gateway.calls.cancellations.cancel_anywhere(ticket).await?;
    }
    Ok(true)
}

fn may_be_asked(origin: &Origin) -> bool {
    origin.settings.config.approvals.elicit_from.matches(&origin.caller.name)
}

/// Returns whether the answer has decided the approval. Only an explicit yes approves, and a dismissed form decides
/// nothing.
async fn decide(gateway: &Gateway, origin: &Origin, id: &str, answer: &Value) -> Result<bool, Failure> {
    let choice = match (answer["action"].as_str(), answer["content"][APPROVE_FIELD].as_bool()) {
        _ if !may_be_asked(origin) => return Ok(false),
        (Some("accept"), Some(true)) => Choice::Approve,
        (Some("accept"), Some(false)) | (Some("decline"), _) => Choice::Deny,
        _ => return Ok(false),
    };
    match gateway.approvals.decide(&origin.caller, id, choice, Some(NOTE)).await {
        Ok(_) => Ok(true),
        // The approval has expired, or someone else has decided it first. The call itself then says which.
        Err(failure) if failure.code == Code::InvalidRequest => Ok(false),
        Err(failure) => Err(failure),
    }
}

/// A ticket needs no expiry and no protection from reuse, since its approval has both. Each is new, because it is also
/// the id of a request, and one approval may be asked for again.
fn ticket(gateway: &Gateway, origin: &Origin, approval_id: &str) -> String {
    let content = format!("{approval_id}.{:x}", fastrand::u64(..));
    format!("{content}.{}", seal(gateway, origin, &content))
}

/// The approval that a ticket names, if the ticket is this principal's.
fn approval_in<'a>(gateway: &Gateway, origin: &Origin, ticket: &'a str) -> Option<&'a str> {
    let (content, _) = ticket.rsplit_once('.').filter(|(content, sent)| seal(gateway, origin, content) == *sent)?;
    content.split('.').next()
}

fn seal(gateway: &Gateway, origin: &Origin, content: &str) -> String {
    bound_to_principal(gateway, origin, json!(["ticket", content]))
}

/// Lays out the call as `skillgate approvals` does, so that nothing in it can pass for another line. It gives `None` if
/// that is too long to show.
fn question(approval: &Approval) -> Option<String> {
    if approval.arguments.size() > MAX_QUESTION_BYTES {
        return None;
    }
    let quoted = |text: &str| JsonText::of(text).json().to_owned();
    let user = approval.on_behalf_of.as_ref().map(|user| format!(" for {}", quoted(user))).unwrap_or_default();
    let rows =
        safe_display::rows(approval.arguments.view()).into_iter().map(|row| format!("{}: {}", row.name, row.value));
    let files = approval
        .files
        .iter()
        .map(|file| format!("The file {} is {}, of {} bytes.", file.id, quoted(&file.name), file.size));
    let lines = [format!("Approve this call to {}{user}?", approval.skill)].into_iter().chain(rows).chain(files);
    let question = lines.map(|line| safe_display::for_terminal(&line)).collect::<Vec<_>>().join("\n");
    (question.len() <= MAX_QUESTION_BYTES).then_some(question)
}
