//! The parts of a request's head, with every rejection as a `Failure`.

use std::{sync::Arc, time::Duration};

use axum::{
    extract::FromRequestParts,
    http::{HeaderMap, request::Parts},
};
use serde::{Deserialize, de::DeserializeOwned};
use utoipa::IntoParams;

use super::layers::REQUEST_ID;
use crate::{
    call::Origin,
    envelope::Failure,
    gateway::{Authenticated, Gateway},
    telemetry::TraceContext,
    text::clip,
    trust::Caller,
};

const ON_BEHALF_OF: &str = "x-on-behalf-of";
/// The headers that label a call all have the limit of the one that names its end user.
const MAX_LABEL_CHARS: usize = crate::principal::MAX_USER_CHARS;
const MAX_WAIT: Duration = Duration::from_mins(5);

impl FromRequestParts<Arc<Gateway>> for Caller {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, gateway: &Arc<Gateway>) -> Result<Self, Failure> {
        Ok(gateway.authenticate(&parts.headers).await?.caller)
    }
}

impl FromRequestParts<Arc<Gateway>> for Authenticated {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, gateway: &Arc<Gateway>) -> Result<Self, Failure> {
        gateway.authenticate(&parts.headers).await
    }
}

pub struct Query<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Failure> {
        let query = axum::extract::Query::try_from_uri(&parts.uri);
        query.map(|query| Self(query.0)).map_err(|rejection| {
            let text = rejection.body_text();
            let cause = text.split_once(": ").map_or(&*text, |(_, cause)| cause);
            Failure::invalid(format!("The query string is wrong: {}.", clip(cause, 400)))
        })
    }
}

pub struct Path<T>(pub T);

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Path<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Failure> {
        let path = axum::extract::Path::from_request_parts(parts, state).await;
        path.map(|path| Self(path.0)).map_err(|rejection| Failure::invalid(rejection.body_text()))
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Wait {
    /// Seconds to hold the request while the outcome is open. At most 300.
    pub wait: Option<f64>,
}

impl Wait {
    pub fn duration(&self) -> Result<Duration, Failure> {
        let wait = Duration::try_from_secs_f64(self.wait.unwrap_or_default());
        wait.map(|wait| wait.min(MAX_WAIT))
            .map_err(|_| Failure::invalid("`wait` must be a number of seconds, such as 30."))
    }
}

/// The size of a page, from the `limit` in a query.
pub fn limit(asked: Option<u32>) -> Result<u32, Failure> {
    match asked {
        Some(0) => Err(Failure::invalid("`limit` must be at least 1.")),
        asked => Ok(asked.unwrap_or(50).min(1000)),
    }
}

/// Reads who is calling and for whom. If a header is wrong, the origin comes with the reason to refuse the request, so
/// that the refusal can still be recorded.
pub fn origin(Authenticated { caller, settings }: Authenticated, headers: &HeaderMap) -> (Origin, Result<(), Failure>) {
    let mut checked_labels = Ok(());
    let mut label = |name: &str| {
        let label = text(headers, name).and_then(|label| match label {
            Some(label) if label.chars().count() > MAX_LABEL_CHARS => {
                Err(Failure::invalid(format!("The header {name} may have at most {MAX_LABEL_CHARS} characters.")))
            }
            label => Ok(label.filter(|label| !label.is_empty()).map(String::from)),
        });
        label.map_err(|failure| checked_labels = Err(failure)).unwrap_or_default()
    };
    let (conversation_id, named_user) = (label("x-conversation-id"), label(ON_BEHALF_OF));
    let request_id = label(REQUEST_ID.as_str());
    let checked = caller.acting_for(named_user.as_deref()).and(checked_labels);
    // Even the record of a refusal is not filed under a user whom the caller may not name.
    let on_behalf_of = caller.end_user.as_deref().map(String::from).or(named_user);
    let sent = |name| text(headers, name).ok().flatten();
    let trace = sent("traceparent").and_then(|parent| TraceContext::parse(parent, sent("tracestate")));
    (Origin { conversation_id, on_behalf_of, request_id, trace, ..Origin::new(caller, settings) }, checked)
}

/// The end user of a request that makes no call: the caller itself if it is one, or else the one that it names.
pub fn end_user<'a>(caller: &'a Caller, headers: &'a HeaderMap) -> Result<Option<&'a str>, Failure> {
    caller.acting_for(text(headers, ON_BEHALF_OF)?.filter(|user| !user.is_empty()))
}

/// Reads a header that may be given once, or several times with one value.
pub fn text<'a>(headers: &'a HeaderMap, name: &str) -> Result<Option<&'a str>, Failure> {
    let mut values = headers.get_all(name).into_iter();
    let Some(value) = values.next() else { return Ok(None) };
    if values.any(|other| other != value) {
        return Err(Failure::invalid(format!("The header {name} is given twice, with different values.")));
    }
    str::from_utf8(value.as_bytes())
        .map(Some)
        .map_err(|_| Failure::invalid(format!("The header {name} must be UTF-8.")))
}
