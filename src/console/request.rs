//! The extractors that the console's pages take. They identify the caller, and refuse a form that another site sent.

use std::sync::Arc;

use axum::{
    body::Body,
    extract::{FromRequest, FromRequestParts, Request},
    http::{HeaderMap, Method, header, request::Parts},
    response::{IntoResponse, Redirect, Response},
};
use serde_json::{Value, json};
use url::form_urlencoded;

use super::{
    fields::FormFields,
    render,
    seal::Seal,
    session::{Session, authenticate},
};
use crate::{
    catalog::Catalog,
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
    sent: SentForm,
}

/// What the browser sent, with which templates fill a form in again.
#[derive(Default, serde::Serialize)]
struct SentForm {
    /// The fields of a posted form, or else those of the query string.
    typed: Value,
    /// The path to which a form was posted, which tells it from the other forms on its page.
    posted_to: Option<String>,
    /// The query string of a search, for the links to its other pages.
    search: String,
}

/// A form that has passed the checks against cross-site request forgery (CSRF), and the request that brought it.
pub struct PostedForm(pub PageRequest, pub FormFields);

impl SentForm {
    fn of(parts: &Parts) -> Self {
        if parts.method == Method::POST {
            return Self { posted_to: Some(parts.uri.path().into()), ..Self::default() };
        }
        let query = FormFields::parse(parts.uri.query().unwrap_or_default().as_bytes());
        Self { typed: query.without_secrets(), posted_to: None, search: query.without_paging() }
    }
}

impl PageRequest {
    pub fn catalog(&self) -> Arc<Catalog> {
        self.gateway.loader.catalog().for_caller(&self.caller)
    }

    /// Reads a form that has no files, unless another site sent it. Its token is yet to be checked.
    pub async fn read_unchecked_form(&mut self, headers: &HeaderMap, body: Body) -> Result<FormFields, Failure> {
        let Received { content: fields, memory } = read_form(&self.gateway, headers, body, Some(&self.caller)).await?;
        self.memory = Some(memory.into());
        Ok(fields)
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
        self.render(template, context, None).await.unwrap_or_else(|failure| self.show_error(&failure))
    }

    /// The same for a page with a search form. A failure is shown on that page, where the search can be corrected.
    pub async fn show_search(
        &self,
        template: &str,
        context: impl Future<Output = Result<impl Into<JsonText>, Failure>>,
    ) -> Response {
        self.render(template, context, None).await.unwrap_or_else(|failure| self.show_error_on(template, &failure))
    }

    /// Runs a form's action, and redirects to the address that it returns, so that a reload does not send the form
    /// again. If the action fails, the form's page is shown again, and only then is its context built.
    pub async fn submit(
        &self,
        action: impl Future<Output = Result<String, Failure>>,
        template: &str,
        context: impl Future<Output = Result<impl Into<JsonText>, Failure>>,
    ) -> Response {
        match action.await {
            Ok(address) => Redirect::to(&address).into_response(),
            Err(failure) => self.show_again(template, &failure, context).await,
        }
    }

    /// Shows a form's page with the reason why the form failed. If that page cannot be built either, the error page
    /// lists what was typed.
    pub async fn show_again(
        &self,
        template: &str,
        failure: &Failure,
        context: impl Future<Output = Result<impl Into<JsonText>, Failure>>,
    ) -> Response {
        self.render(template, context, Some(failure)).await.unwrap_or_else(|_| self.show_error(failure))
    }

    pub fn show_error(&self, failure: &Failure) -> Response {
        self.show_error_on("error.html", failure)
    }

    fn show_error_on(&self, template: &str, failure: &Failure) -> Response {
        render::failure_page(&self.gateway, template, failure, self.with_shared_context(json!({}).into()))
    }

    async fn render(
        &self,
        template: &str,
        context: impl Future<Output = Result<impl Into<JsonText>, Failure>>,
        failure: Option<&Failure>,
    ) -> Result<Response, Failure> {
        let context = self.with_shared_context(context.await?.into());
        let _context = self.gateway.memory.for_caller(&self.caller.name).hold_existing(context.size())?;
        let _page = self.gateway.memory.reserve(context.size() * PAGE_BYTES_PER_BYTE).await?;
        Ok(match failure {
            Some(failure) => render::failure_page(&self.gateway, template, failure, context),
            None => render::page(&self.gateway, template, context),
        })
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
        let sent = JsonText::of(&self.sent);
        JsonText::object([&context, &shared, &sent].into_iter().flat_map(|part| part.view().entries()))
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
                sent: SentForm::of(parts),
            }),
            // A redirect would drop the form. From this page, the browser can send it again whole.
            Err(failure) if failure.code == Code::Unauthenticated && parts.method == Method::POST => {
                Err(render::failure_page(gateway, "signed_out.html", &failure, json!({})))
            }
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
        let fields = request.read_unchecked_form(&parts.headers, body).await;
        let fields = fields.map_err(|failure| request.show_error(&failure))?;
        request.sent.typed = fields.without_secrets();
        request.check_token(&fields).map_err(|failure| request.show_error(&failure))?;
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
        // Browsers send no `Sec-Fetch-Site` over plain HTTP. A form cannot set `X-Forwarded-Host`, so it is a proxy's.
        (None, Some(origin)) => {
            let forwarded = text("x-forwarded-host").and_then(|hosts| hosts.split(',').next());
            origin.split_once("://").is_some_and(|(_, host)| [text("host"), forwarded].contains(&Some(host)))
        }
        (None, None) => true,
    };
    is_same_origin.then_some(()).ok_or_else(csrf_failure)
}

pub fn too_many_fields() -> Failure {
    Failure::new(Code::TooLarge, format!("A form may have {MAX_FORM_FIELDS} fields."))
}

pub fn csrf_failure() -> Failure {
    Failure::new(
        Code::Forbidden,
        "This form has expired, or came from another site. Reload the page and send it again.",
    )
}
