//! Reads from the words of a server's error whether its tool may have done its work.
//!
//! The SDKs turn any exception into a text, so the words are all that tells a timeout from "no such order". Where they
//! are unclear the answer is doubt, which costs a person a look, while the other mistake repeats a write.

use std::sync::LazyLock;

use regex::Regex;

use crate::text::pattern;

static INTERRUPTION: LazyLock<Regex> = LazyLock::new(|| {
    let timeout = r"timed?[ -]?out|deadline ?exceeded|(operation|request) (was )?aborted|context cancell?ed";
    let broken = concat!(
        r"connection ?(was |is |has been )?(reset|closed|lost|aborted|terminated|error)|(lost|closed the) connection|",
        r"econnreset|\bepipe|broken ?pipe|socket hang up|disconnected|other side closed|fetch failed|^terminated$|",
        r"(^|: )(unexpected )?eof$|incomplete ?(chunked )?read|readerror|protocolerror",
    );
    let status = r"bad gateway|service unavailable|internal server error|(status|code|http|error)\W{1,3}5\d\d\b";
    // pydantic names only the model, which may be that of the tool's result or of an upstream's reply.
    pattern(&format!("(?i){timeout}|{broken}|{status}|validation errors? for"))
});
static OWN_WORD: LazyLock<Regex> = LazyLock::new(|| pattern(r#""may_have_run": ?true"#));
/// The official Python SDK hides the text of every unexpected exception, FastMCP can, and a timeout's is often empty.
static NO_REASON: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^\s*(Error (executing|calling) tool (\S+|[^:]+:?)\s*)*$"));
/// An SDK has refused the arguments before the tool ran. Its text names parameters, and one may be called `timeout`.
static REFUSED_ARGUMENTS: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^([^:]+: )?(Input validation error|\d+ validation errors? for (\w+Arguments|call\[))"));
/// An SDK has refused the tool's result, after the tool ran.
static REFUSED_RESULT: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"Output validation error|Invalid tools/call result|validation errors? for \w+Output\b"));

pub fn leaves_doubt(text: &str) -> bool {
    OWN_WORD.is_match(text)
        || NO_REASON.is_match(text)
        || INTERRUPTION.is_match(text) && !REFUSED_ARGUMENTS.is_match(text)
}

pub fn refuses_result(text: &str) -> bool {
    REFUSED_RESULT.is_match(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interruption_or_a_hidden_cause_leaves_doubt() {
        for text in [
            "",
            "Error executing tool pay",
            "Error executing tool pay: ",
            "Error executing tool pay: Error executing tool charge",
            "Error calling tool 'pay now':",
            "Error executing tool pay: ReadTimeout",
            "The operation was aborted due to timeout",
            "fetch failed",
            "terminated",
            "Error code: 500 - {}",
            "HTTP 502",
            "status_code=503",
            "Error executing tool pay: 1 validation error for Receipt",
            r#"{"may_have_run": true, "error": "Input validation error"}"#,
            "Request failed with status code 502",
            r#"Post "http://bank/pay": EOF"#,
            "Lost connection to MySQL server during query",
        ] {
            assert!(leaves_doubt(text), "{text}");
        }
    }

    #[test]
    fn a_stated_reason_or_refused_arguments_leave_none() {
        for text in [
            "Sold out",
            "Merge aborted: nothing to merge",
            "SyntaxError: unexpected EOF while parsing",
            "Error executing tool pay: no such order",
            "Error calling tool 'pay': the order was cancelled",
            "Request failed with status code 404",
            "connect ECONNREFUSED 127.0.0.1:9",
            "MCP error -32602: Input validation error: Invalid arguments for tool pay: timeout must be positive",
            "Error executing tool pay: 1 validation error for payArguments\ntimeout",
        ] {
            assert!(!leaves_doubt(text), "{text}");
        }
    }
}
