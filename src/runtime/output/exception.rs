//! Decides whether an exception that escaped a skill leaves it unknown what the skill did.
//!
//! It does when a request may have been sent and its answer never came. Libraries share no base class for that, so
//! exceptions are recognized by name. Workers report them, and `traceback.rs` reads them from a command's output.

use std::sync::LazyLock;

use regex::Regex;
use serde::Deserialize;

use crate::text::{is_in, pattern};

/// What `context.complete` raises.
pub const MODEL_ERROR: &str = "ModelError";
/// The reasons of a `ModelError` that stand for a timeout, a broken connection or a server's failure. The write may have
/// done its work before it asked the model, and would do it again if it failed plainly.
const MODEL_INTERRUPTIONS: &str = "model_timeout model_busy server_error";
/// These exceptions are raised only after a request was sent, at least in part.
const AFTER_SENDING: &str = "RemoteDisconnected IncompleteRead BadStatusLine ReadTimeout ReadTimeoutError WriteTimeout \
    RemoteProtocolError ChunkedEncodingError ServerDisconnectedError SocketTimeoutError ClientPayloadError";
/// These exceptions are raised while connecting, when nothing has been sent.
const WHILE_CONNECTING: &str = "ConnectionRefusedError gaierror ConnectError ConnectTimeout ConnectTimeoutError \
    PoolTimeout NewConnectionError NameResolutionError ClientConnectorError ClientConnectorDNSError \
    ConnectionTimeoutError SSLCertVerificationError UND_ERR_CONNECT_TIMEOUT";
/// The functions of Python's standard library that make a connection.
const CONNECTING_FUNCTIONS: &str = "create_connection _sock_connect_cb _tunnel do_handshake _on_handshake_complete";
/// The functions by which `urllib` and `requests` follow a redirect, which they get only after a request has arrived.
const REDIRECTING_FUNCTIONS: &str = "http_error_302 resolve_redirects";
/// These names and codes stand for a timeout or a broken connection, which may have come at any point.
const INTERRUPTIONS: &str = "timeout Timeout TimeoutError TimeoutException TimeoutExpired ConnectionError \
    ConnectionResetError ConnectionAbortedError BrokenPipeError SSLEOFError IncompleteReadError ClientOSError \
    ClientConnectionResetError SMTPServerDisconnected AbortError ECONNRESET ECONNABORTED EPIPE ETIMEDOUT \
    ESOCKETTIMEDOUT ERR_SOCKET_TIMEOUT ERR_STREAM_PREMATURE_CLOSE UND_ERR_SOCKET UND_ERR_HEADERS_TIMEOUT \
    UND_ERR_BODY_TIMEOUT UND_ERR_RES_CONTENT_LENGTH_MISMATCH";
/// The operating system's own errors. Whatever lies behind one in a chain belongs to an earlier request.
const SYSTEM_ERRORS: &str = "TimeoutError ConnectionRefusedError ConnectionResetError ConnectionAbortedError \
    BrokenPipeError socket.timeout socket.gaierror ssl.SSLEOFError ssl.SSLCertVerificationError";
/// These exceptions are raised for a reply's status, which is the first number in the message.
const STATUS_ERRORS: &str = "HTTPError HTTPStatusError ClientResponseError";

/// Matches httpx's errors for a broken connection. The module must match too, because `tarfile` and `shutil` also have
/// a `ReadError`.
static HTTPX_BROKEN_CONNECTION: LazyLock<Regex> = LazyLock::new(|| pattern(r"^http(x|core)\d*\.(Read|Write)Error$"));
/// Node gives a failure to connect the same codes as a later one, and tells them apart only in the message.
static NODE_CONNECTING: LazyLock<Regex> =
    LazyLock::new(|| pattern("^(connect|getaddrinfo) E|before secure TLS connection was established"));
/// Node's `http` has no error for its `timeout` option, so authors write `request.destroy(new Error("timeout"))`.
static HANDWRITTEN_TIMEOUT: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"(?i)^(.*\b(request|socket|connection|response|read) )?(timeout|timed out)( after .*)?\W*$")
});
static FIRST_NUMBER: LazyLock<Regex> = LazyLock::new(|| pattern(r"^\D*(\d{3})\b"));

/// An exception, and then the ones that led to it.
pub type Chain = Vec<Exception>;

#[derive(Debug, Default, PartialEq, Deserialize)]
pub struct Exception {
    /// The names that the exception goes by. In Python they are its class and then any known base classes, as a
    /// traceback spells them. In Node they are its name and its code. A `ModelError` also goes by its reason.
    pub names: Vec<String>,
    pub message: String,
    /// The Python functions that it passed through. The last one raised it.
    #[serde(default)]
    pub functions: Vec<String>,
    /// Whether the worker saw that a client was following a redirect. A printed traceback does not show that.
    #[serde(default)]
    pub after_redirect: bool,
}

/// Whether a request that got this HTTP status may still have taken effect.
///
/// A server can fail after its commit, and a proxy answers 502, 503 or 504 for one that is still working. A form
/// answers 302 or 303 both when it is done and when it wants a login.
pub fn status_leaves_doubt(status: u16) -> bool {
    matches!(status, 302 | 303 | 500..) && !matches!(status, 501 | 505)
}

/// Whether the first number in a message is an HTTP status that leaves doubt.
pub fn stated_status_leaves_doubt(message: &str) -> bool {
    FIRST_NUMBER.captures(message).is_some_and(|found| found[1].parse().is_ok_and(status_leaves_doubt))
}

/// Whether these exceptions show a request that may have taken effect.
pub fn leaves_doubt(chains: &[Chain]) -> bool {
    // A skill may catch one failure and try again, so each request in a chain is judged alone.
    chains.iter().flat_map(|chain| chain.split_inclusive(Exception::is_system_error)).any(|request| {
        request.iter().any(Exception::came_after_sending)
            || request.iter().any(Exception::is_interruption) && !request.iter().any(Exception::came_while_connecting)
    })
}

impl Exception {
    fn has_name_in(&self, names: &str) -> bool {
        self.names.iter().any(|name| is_in(names, name.rsplit('.').next().unwrap_or_default()))
    }

    fn is_system_error(&self) -> bool {
        self.names.first().is_some_and(|name| is_in(SYSTEM_ERRORS, name))
    }

    fn came_after_sending(&self) -> bool {
        self.has_name_in(AFTER_SENDING)
            // `HPE_` starts the codes of Node's HTTP parser, for a reply that is garbled.
            || self.names.iter().any(|name| HTTPX_BROKEN_CONNECTION.is_match(name) || name.starts_with("HPE_"))
            || self.has_name_in(STATUS_ERRORS) && stated_status_leaves_doubt(&self.message)
            || self.has_name_in(MODEL_ERROR) && self.has_name_in(MODEL_INTERRUPTIONS)
            || self.after_redirect
            || self.functions.iter().any(|function| is_in(REDIRECTING_FUNCTIONS, function))
    }

    fn came_while_connecting(&self) -> bool {
        self.has_name_in(WHILE_CONNECTING)
            || self.functions.last().is_some_and(|function| is_in(CONNECTING_FUNCTIONS, function))
            || NODE_CONNECTING.is_match(&self.message)
    }

    fn is_interruption(&self) -> bool {
        // An `AggregateError` copies the code of its first member, and its members are judged themselves.
        self.has_name_in(INTERRUPTIONS) && !self.has_name_in("AggregateError")
            || self.names == ["Error"] && HANDWRITTEN_TIMEOUT.is_match(&self.message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether one chain leaves doubt. Each exception is given as its names, its message and its function.
    fn is_in_doubt(chain: &[(&str, &str, &str)]) -> bool {
        let exception = |&(names, message, function): &(&str, &str, &str)| Exception {
            names: names.split(' ').map(String::from).collect(),
            message: message.into(),
            functions: vec![function.into()],
            after_redirect: false,
        };
        leaves_doubt(&[chain.iter().map(exception).collect()])
    }

    #[test]
    fn a_timeout_while_connecting_is_no_doubt() {
        assert!(!is_in_doubt(&[("urllib.error.URLError", "", "do_open"), ("TimeoutError", "", "create_connection")]));
        assert!(!is_in_doubt(&[
            ("httpx.ConnectTimeout httpx.TimeoutException", "", ""),
            ("TimeoutError", "", "fail_at")
        ]));
        assert!(!is_in_doubt(&[("Error ETIMEDOUT", "connect ETIMEDOUT 127.0.0.1:80", "")]));
        assert!(!is_in_doubt(&[("AggregateError ETIMEDOUT", "", "")]));
        assert!(is_in_doubt(&[("urllib.error.URLError", "", "do_open"), ("TimeoutError", "", "sendall")]));
        assert!(is_in_doubt(&[("Error ETIMEDOUT", "read ETIMEDOUT", "")]));
    }

    #[test]
    fn names_and_messages_that_only_resemble_an_interruption_are_no_doubt() {
        assert!(!is_in_doubt(&[("tarfile.ReadError", "truncated header", "")]));
        assert!(!is_in_doubt(&[("ValueError", "timeout", "")]));
        assert!(!is_in_doubt(&[("Error", "Invalid timeout", "")]));
        assert!(!is_in_doubt(&[("urllib.error.HTTPError", "HTTP Error 404: No order 504", "")]));
    }
}
