//! Reads the exceptions that Python and Node print as they end, from a command's standard error.

use std::sync::LazyLock;

use regex::Regex;

use super::exception::{Chain, Exception};
use crate::text::pattern;

/// The bars that Python draws to the left of an exception group.
static GROUP_MARGIN: LazyLock<Regex> = LazyLock::new(|| pattern(r"^ +\| ?"));
static GROUP_DIVIDER: LazyLock<Regex> = LazyLock::new(|| pattern(r"^ +\+[-+]+ \d+ -+$"));
static PYTHON_FRAME: LazyLock<Regex> = LazyLock::new(|| pattern(r#"^  File ".*", line \d+, in (.*)$"#));
static PYTHON_EXCEPTION: LazyLock<Regex> = LazyLock::new(|| pattern(r"^([\w.<>]+)(?:: (.*))?$"));
/// Matches the line above a Node stack, such as `TypeError: fetch failed` or
/// `[cause]: DOMException [TimeoutError]: The operation was aborted`.
static NODE_ERROR: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^(?:\[?cause\]?: )?(\w+)(?: \[(\w+)\])?(?:: (.*)|:)?$"));
static NODE_CODE: LazyLock<Regex> = LazyLock::new(|| pattern(r"^code: '(\w+)',?$"));

/// Finds every printed exception. A Python exception is chained with its causes, and each Node error stands alone.
pub fn chains(stderr: &str) -> Vec<Chain> {
    let mut chains = python_chains(stderr);
    chains.extend(node_errors(stderr).into_iter().map(|error| vec![error]));
    chains
}

fn python_chains(stderr: &str) -> Vec<Chain> {
    let mut chains = Vec::<Chain>::new();
    // `functions` is set between a traceback's frames and the line that names its exception.
    let (mut functions, mut continues_chain) = (None::<Vec<String>>, false);
    for line in stderr.lines().map(|line| GROUP_MARGIN.replace(line, "")) {
        if let Some(frame) = PYTHON_FRAME.captures(&line) {
            functions.get_or_insert_default().push(frame[1].to_owned());
        } else if GROUP_DIVIDER.is_match(&line) {
            // The divider starts a member of an exception group. A member that was never raised has no frames.
            (functions, continues_chain) = (Some(Vec::new()), false);
        } else if line.starts_with("During handling of the above") || line.starts_with("The above exception was") {
            continues_chain = true;
        } else if let Some(found) = PYTHON_EXCEPTION.captures(&line)
            && let Some(functions) = functions.take()
        {
            let message = found.get(2).map_or("", |it| it.as_str()).into();
            let exception = Exception { names: vec![found[1].into()], message, functions, ..Exception::default() };
            match chains.last_mut() {
                // Python prints a cause before the exception that it led to.
                Some(chain) if continues_chain => chain.insert(0, exception),
                _ => chains.push(vec![exception]),
            }
            continues_chain = false;
        }
    }
    chains
}

fn node_errors(stderr: &str) -> Vec<Exception> {
    let mut errors = Vec::<Exception>::new();
    let mut lines = stderr.lines().map(str::trim).peekable();
    while let Some(line) = lines.next() {
        let has_stack = lines.peek().is_some_and(|next| next.starts_with("at "));
        if let Some(code) = NODE_CODE.captures(line) {
            errors.last_mut().into_iter().for_each(|error| error.names.push(code[1].into()));
        } else if has_stack && let Some(found) = NODE_ERROR.captures(line) {
            let names = [found.get(1), found.get(2)].into_iter().flatten().map(|name| name.as_str().into()).collect();
            let message = found.get(3).map_or("", |it| it.as_str()).into();
            errors.push(Exception { names, message, ..Exception::default() });
        }
    }
    errors
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::testing::seeded;

    #[test]
    fn a_log_line_that_names_an_exception_is_not_one() {
        assert!(chains("TimeoutError: trying again\ncode: 'ECONNRESET'\nError: timeout\n").is_empty());
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_printed_python_chain_is_read_back(
            parts in vec(("[a-z]{1,5}\\.[A-Z][a-z]{1,5}", "[a-z0-9:|库]{1,9}", "[a-z_]{1,9}"), 1..5),
            margin in prop::sample::select(vec!["", "    | "]),
        ) {
            let print = |(name, message, function): &(String, String, String)| {
                let frame = format!("  File \"a b.py\", line 3, in {function}\n    send()");
                format!("Traceback (most recent call last):\n{frame}\n{name}: {message}\n")
            };
            let link = "\nDuring handling of the above exception, another exception occurred:\n\n";
            let printed = parts.iter().rev().map(print).collect::<Vec<_>>().join(link);
            let printed = printed.lines().map(|line| [margin, line].concat()).collect::<Vec<_>>().join("\n");
            let exception = |(name, message, function)| Exception {
                names: vec![name],
                message,
                functions: vec![function],
                after_redirect: false,
            };
            prop_assert_eq!(chains(&printed), [parts.into_iter().map(exception).collect::<Chain>()]);
        }
    }
}
