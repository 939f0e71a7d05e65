//! The extractors that the console's pages take. They identify the caller, and refuse a form that another site sent.

use std::sync::Arc;

use axum::{
    body::Body,
    extract::{FromRequest, FromRequestParts, Request},
    http::{HeaderMap, Method, header, request::Parts},
    response::{IntoResponse, Redirect, Response},
};
use serde_json::json;
use url::form_urlencoded;

use super::{
    fields::FormFields,
    render,
    seal::Seal,
    session::{Session, authenticate},
};
use crate::{
    envelope::{Code, Failure},
    gateway::Gateway,
    http::body::{self, Received},
    json::{JsonText, json_text},
    memory::Reservation,
    trust::{Caller, Role},
};

/// A page takes up to this many times the size of its context, where every other character must be escaped and marked.
const PAGE_BYTES_PER_BYTE: usize = 16;
pub const MAX_FORM_FIELDS: usize = 2000;

/// A request from an authenticated caller. Extracting it redirects anyone else to the sign-in page.
pub struct PageRequest {
    pub gateway: Arc<Gateway>,
    pub caller: Caller,
    /// The token that every form on the page must send back. It is the caller's name, encrypted.
    csrf_token: String,
    pub seal: Seal,
    /// The id is `None` on an open gateway, and for a request that sent its key in a header.
    pub session_id: Option<String>,
    /// Whether a click on another page may have led here. If so, the page's risky buttons ignore the pointer for a
    /// moment, in case that click was the first of a double click.
    has_referrer: bool,
    /// What is held for a form that came with the request.
    pub memory: Option<Arc<Reservation>>,
}

/// A form that has passed the checks against cross-site request forgery (CSRF), and the request that brought it.
pub struct PostedForm(pub PageRequest, pub FormFields);

impl PageRequest {
    /// Reads a form that has no files, and refuses it unless it passes the checks against CSRF.
    pub async fn receive_form(&mut self, headers: &HeaderMap, body: Body) -> Result<FormFields, Failure> {
        let Received { content: fields, memory } = read_form(&self.gateway, headers, body, Some(&self.caller)).await?;
        self.memory = Some(memory.into());
        self.check_token(&fields).map(|()| fields)
    }

    pub fn check_token(&self, fields: &FormFields) -> Result<(), Failure> {
        let is_own = self.seal.decrypt("form", fields.text("token")).as_deref() == Some(&*self.caller.name);
        is_own.then_some(()).ok_or_else(csrf_failure)
    }

    /// Renders `template` with the context, or the error page if building the context fails.
    pub async fn show(
        &self,
        template: &str,
        context: impl Future<Output = Result<impl Into<JsonText>, Failure>>,
    ) -> Response {
        let page = async {
            let context = self.with_shared_context(context.await?.into());
            let _context = self.gateway.memory.for_caller(&self.caller.name).hold_existing(context.size())?;
            let _page = self.gateway.memory.reserve(context.size() * PAGE_BYTES_PER_BYTE).await?;
            Ok(render::page(&self.gateway, template, context))
        };
        page.await.unwrap_or_else(|failure| self.show_error(&failure))
    }

    pub fn show_error(&self, failure: &Failure) -> Response {
        self.show_error_on("error.html", failure, json!({}))
    }

    /// Shows a failure on the given page rather than on the error page, so that a form keeps what was typed.
    pub fn show_error_on(&self, template: &str, failure: &Failure, context: impl Into<JsonText>) -> Response {
        render::failure_page(&self.gateway, template, failure, self.with_shared_context(context.into()))
    }

    /// Adds the values that `base.html` and the forms need on every page.
    fn with_shared_context(&self, context: JsonText) -> JsonText {
        let has = |role| self.caller.has(role);
        let me = json!({
            "name": self.caller.name, "project": self.caller.project, "has_session": self.session_id.is_some(),
            "calls": has(Role::Agent), "reads": has(Role::Agent) || has(Role::Auditor),
            "audits": has(Role::Auditor), "decides": has(Role::Approver), "is_admin": has(Role::Admin),
        });
        let shared = json_text!({"token": self.csrf_token, "has_referrer": self.has_referrer, "me": me});
        JsonText::object(context.view().entries().chain(shared.view().entries()))
    }
}

impl FromRequestParts<Arc<Gateway>> for PageRequest {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, gateway: &Arc<Gateway>) -> Result<Self, Response> {
        let seal = parts.extensions.get::<Seal>().expect("the console's router adds it");
        let session = Session::find(gateway, seal, &parts.headers).await;
        let session = session.map_err(|failure| render::failure_page(gateway, "error.html", &failure, json!({})))?;
        let (session_id, key) = session.map(|session| (session.id, session.key)).unzip();
        match authenticate(gateway, &parts.headers, key.as_deref()).await {
            Ok(caller) => Ok(Self {
                gateway: gateway.clone(),
                csrf_token: seal.encrypt("form", &caller.name),
                caller,
                seal: seal.clone(),
                session_id,
                has_referrer: parts.headers.contains_key(header::REFERER),
                memory: None,
            }),
            Err(failure) if failure.code == Code::Unauthenticated => {
                let return_path =
                    parts.uri.path_and_query().filter(|_| parts.method == Method::GET).map_or("/ui", |it| it.as_str());
                let next: String = form_urlencoded::byte_serialize(return_path.as_bytes()).collect();
                Err(Redirect::to(&format!("/ui/login?next={next}")).into_response())
            }
            Err(failure) => Err(render::failure_page(gateway, "error.html", &failure, json!({}))),
        }
    }
}

impl FromRequest<Arc<Gateway>> for PostedForm {
    type Rejection = Response;

    async fn from_request(raw: Request, gateway: &Arc<Gateway>) -> Result<Self, Response> {
        let (mut parts, body) = raw.into_parts();
        let mut request = PageRequest::from_request_parts(&mut parts, gateway).await?;
        let fields =
            request.receive_form(&parts.headers, body).await.map_err(|failure| request.show_error(&failure))?;
        Ok(Self(request, fields))
    }
}

/// Reads a form's body, and refuses it if the browser says that another site sent it.
pub async fn read_form(
    gateway: &Gateway,
    headers: &HeaderMap,
    body: Body,
    caller: Option<&Caller>,
) -> Result<Received<FormFields>, Failure> {
    let Received { content, memory } = body::bytes(body, headers, gateway, caller).await?;
    if memchr::memchr_iter(b'&', &content).nth(MAX_FORM_FIELDS).is_some() {
        return Err(too_many_fields());
    }
    check_same_origin(headers).map(|()| Received { content: FormFields::parse(&content), memory })
}

/// `Sec-Fetch-Site` is preferred to `Origin`, because behind a proxy the `Host` header may not match the origin.
pub fn check_same_origin(headers: &HeaderMap) -> Result<(), Failure> {
    let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    let is_same_origin = match (text("sec-fetch-site"), text("origin")) {
        (Some(site), _) => ["same-origin", "none"].contains(&site),
        (None, Some(origin)) => origin.split_once("://").map(|(_, host)| host) == text("host"),
        (None, None) => true,
    };
    is_same_origin.then_some(()).ok_or_else(csrf_failure)
}

pub fn too_many_fields() -> Failure {
    Failure::new(Code::TooLarge, format!("A form may have {MAX_FORM_FIELDS} fields."))
}

fn csrf_failure() -> Failure {
    Failure::new(
        Code::Forbidden,
        "This form has expired, or came from another site. Reload the page and send it again.",
    )
}
