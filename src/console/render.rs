//! Renders a template with a JSON context as an HTML page.
//!
//! Every value is escaped. The `safe` filter is removed, so no template can turn that off.

use std::sync::LazyLock;

use axum::{
    http::{StatusCode, header},
    response::{Html, IntoResponse, Response},
};
use minijinja::{Environment, Error, HtmlEscape, State, UndefinedBehavior, Value as Jinja, value::Serde};

use super::statuses;
use crate::{
    approval::safe_display::{self, TextSegment},
    config::Limits,
    envelope::Failure,
    gateway::Gateway,
    json::{self, JsonText},
    skill::tool_name,
    task::off_async_threads,
    template::{TemplateScope, as_json, text_of},
    text::clip,
};

/// The most characters of one value that the `pretty` filter shows. The arguments of an approval do not go through it,
/// and are never cut.
const MAX_PRETTY_CHARS: usize = 100_000;

macro_rules! templates {
    ($($name:literal),*) => { [$((concat!($name, ".html"), include_str!(concat!("templates/", $name, ".html")))),*] };
}

static ENGINE: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut engine = Environment::new();
    engine.set_undefined_behavior(UndefinedBehavior::Chainable);
    engine.remove_filter("safe");
    engine.set_formatter(|output, state, value| match value.is_none() {
        true => Ok(()),
        false => minijinja::escape_formatter(output, state, value),
    });
    engine.add_filter("pretty", pretty);
    engine.add_filter("explained", |status: &str| Jinja::from(Serde(statuses::explain(status))));
    // The engine escapes slashes too, which is safe to leave out and makes an address hard to read in the source.
    engine.add_filter("path", |path: &str| {
        Jinja::from_safe_string(path.split('/').map(|part| HtmlEscape(part).to_string()).collect::<Vec<_>>().join("/"))
    });
    engine.add_filter("legible", |text: &str| Jinja::from_safe_string(legible_html(text)));
    engine.add_filter("legible_lines", |text: &str| {
        Jinja::from_safe_string(text.split('\n').map(legible_html).collect::<Vec<_>>().join("\n"))
    });
    engine.add_filter("brief", |state: &State, value: &Jinja, chars: Option<usize>| {
        Ok::<_, Error>(clip(&text_of(as_json(state, value)?.view()), chars.unwrap_or(80)).into_owned())
    });
    engine.add_filter("tool_name", |name: &str| tool_name(name));
    engine.add_filter("time", |time: &str| time.get(..19).unwrap_or(time).replace('T', " "));
    engine.add_filter("number", format_count);
    engine.add_filter("size", |bytes: u64| bytesize::ByteSize(bytes).to_string());
    engine.add_filter("duration", format_duration);
    engine.add_global("record_statuses", Jinja::from_iter(crate::audit::search::statuses()));
    let all = templates![
        "base",
        "parts",
        "error",
        "erase",
        "learned",
        "login",
        "signed_out",
        "overview",
        "audit",
        "conversation",
        "doubt",
        "events",
        "invocation",
        "replay",
        "approvals",
        "approval",
        "approval_history",
        "feedback",
        "statuses",
        "try_it",
        "skills",
        "skill",
        "switches",
        "config",
        "routing",
        "rules"
    ];
    for (name, source) in all {
        engine.add_template(name, source).expect("the console's templates are valid");
    }
    engine
});

fn pretty(state: &State, value: &Jinja) -> Result<String, Error> {
    let mut text = json::pretty(as_json(state, value)?.view(), (MAX_PRETTY_CHARS + 1) * char::MAX_LEN_UTF8);
    if let Some((end, _)) = text.char_indices().nth(MAX_PRETTY_CHARS) {
        text.truncate(end);
        text +=
            &format!("…\n\n(Cut after {} characters. The API gives all of it.)", format_count(MAX_PRETTY_CHARS as i64));
    }
    Ok(text)
}

/// Renders a caller's text so that it cannot mislead its reader: every character is visible, and only right-to-left
/// words are drawn from the right.
fn legible_html(text: &str) -> String {
    let html = safe_display::segments(text).map(|piece| match piece {
        TextSegment::Plain(text) => HtmlEscape(text).to_string(),
        TextSegment::RightToLeft(text) => format!("<bdi>{}</bdi>", HtmlEscape(text)),
        TextSegment::Escaped(text) => format!("<mark>{}</mark>", HtmlEscape(&text)),
    });
    format!("<span class=\"legible\">{}</span>", html.collect::<String>())
}

/// Formats a count with commas between the thousands.
fn format_count(count: i64) -> String {
    let digits = count.to_string();
    digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect::<Vec<_>>().join(",")
}

fn format_duration(milliseconds: Option<f64>) -> String {
    match milliseconds {
        None => "–".into(),
        Some(ms @ ..10.0) => format!("{ms:.1} ms"),
        Some(ms @ ..1000.0) => format!("{ms:.0} ms"),
        Some(ms) => format!("{:.1} s", ms / 1000.0),
    }
}

/// Renders a page. If the template fails, the cause is logged and the reply is a plain 500.
pub fn page(gateway: &Gateway, template: &str, context: JsonText) -> Response {
    // The limits on templates are raised here. Stored values passed the gateway's limits in a smaller form or under
    // other settings, and must still be shown.
    let limits = Limits { request_body: bytesize::ByteSize::gib(1), nesting: 256, ..gateway.config.limits.clone() };
    let (names, values): (Vec<_>, Vec<_>) =
        context.view().entries().map(|(name, it)| (name, context.slice(it))).unzip();
    let render = || {
        let scope = TemplateScope::new(names.iter().map(AsRef::as_ref).zip(values), &limits);
        ENGINE.get_template(template)?.render(scope.for_engine())
    };
    match off_async_threads(context.size(), render) {
        Ok(html) => Html(html).into_response(),
        Err(error) => {
            tracing::error!(template, error = format!("{error:#}"), "cannot render a page");
            (StatusCode::INTERNAL_SERVER_ERROR, "The page could not be made. The gateway's log has the cause.")
                .into_response()
        }
    }
}

/// Renders a page with `failure` added to its context, under that failure's HTTP status.
pub fn failure_page(gateway: &Gateway, template: &str, failure: &Failure, context: impl Into<JsonText>) -> Response {
    let context = context.into().with_field("failure", Some(JsonText::of(failure).view()));
    let status = StatusCode::from_u16(failure.code.http_status()).unwrap_or_default();
    let retry_after = failure.retry_after_seconds().map(|seconds| [(header::RETRY_AFTER, seconds)]);
    (status, retry_after, page(gateway, template, context)).into_response()
}
