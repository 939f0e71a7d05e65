//! Reads the error output of Python, Node, Java, shells and common tools for what the system may have refused them.

use std::sync::LazyLock;

use regex::Regex;

use crate::text::pattern;

/// Only this many of the last lines that speak of a refusal are read.
const MAX_LINES: usize = 16;
/// A longer line is data, and not a message about a path.
const MAX_LINE_BYTES: usize = 4096;

const DENIED: &str = "(?i:permission denied|read-only file system)|EACCES|EROFS|AccessDeniedException";
/// A path that a private `/tmp` covers is not denied, but missing.
const MISSING: &str = "(?i:no such file|directory nonexistent)|ENOENT|NoSuchFileException";

static REFUSAL: LazyLock<Regex> = LazyLock::new(|| pattern(&format!("{DENIED}|{MISSING}")));
static DENIAL: LazyLock<Regex> = LazyLock::new(|| pattern(DENIED));
static WRITING: LazyLock<Regex> = LazyLock::new(|| {
    let tools = "(?:cannot|can't|failed to|unable to) (?:create|touch|remove|move|write|make)|for writing";
    pattern(&format!("(?i)read-only file system|EROFS|{tools}|, (?:mkdir|mkdtemp|unlink|rmdir|rename) '|^tee:"))
});

/// These match the path in a message. The first one that matches a line is used.
static PATHS: LazyLock<[Regex; 6]> = LazyLock::new(|| {
    [
        // Java has it after the exception's name.
        r"(?:FileNotFound|AccessDenied|NoSuchFile|FileSystem)Exception: (.+?)(?: \(.*\)|: .*| -> .*)?$",
        // Python and Node quote it after the reason, and a move has two.
        r#"(?:denied|system|directory)(?:: |, \w+ )b?(?:'([^']+)'|"([^"]+)")(?: -> '([^']+)')?"#,
        // The GNU tools quote it before the reason.
        r#" (?:'([^']+)'|"([^"]+)"|‘([^’]+)’)(?: for \w+)?: (?:\[Errno \d+\] )?(?i:permission|read-only|no such)"#,
        // Node has that of a socket or a program beside the error's code.
        r"connect E[A-Z]+ (/\S+)|spawn(?:Sync)? (/\S+) E[A-Z]+",
        // Shells and most other programs have it just before the reason.
        r"(?:^|: |\s)(/[^:]*): (?i:permission|read-only|no such|directory non)|cannot open (/[^:]*):",
        r"(?:cannot create |cannot open |: )([^\s:]+): (?:Permission|Read-only)",
    ]
    .map(pattern)
});

static SOCKET_DENIAL: LazyLock<Regex> = LazyLock::new(|| {
    let python = r"(?:socket\.py|sock\w*\(|\.connect\w*\(|urlopen error|new connection)(?s:.{0,400}?)Permission denied(?:[^:]|$)";
    pattern(&format!(
        r"{python}|(?:connect|listen|bind) EACCES|(?:Socket|Connect)Exception: Permission denied|socket.{{0,20}}: Permission denied"
    ))
});
/// A process with no sockets cannot look a name up either, and some clients report only that they did not connect.
static NO_CONNECTION: LazyLock<Regex> = LazyLock::new(|| {
    let lookup = "name resolution|EAI_AGAIN|UnknownHostException|resolve (?:host|proxy)";
    pattern(&format!(r"{lookup}|curl: \(7\)|All connection attempts failed|ConnectError: .*Permission denied"))
});

/// A path that a program says it could not use.
#[derive(Debug, PartialEq)]
pub struct RefusedPath<'a> {
    pub path: &'a str,
    /// Whether the program was told that the path does not exist.
    pub is_missing: bool,
    /// Whether the message shows that the program meant to write. Many do not say.
    pub is_write: bool,
}

/// Lists the refused paths, from the last line of `text` to the first.
pub fn refused_paths(text: &str) -> impl Iterator<Item = RefusedPath<'_>> {
    let lines = text.lines().rev().filter(|line| line.len() <= MAX_LINE_BYTES && REFUSAL.is_match(line));
    lines.take(MAX_LINES).flat_map(|line| {
        let (is_missing, is_write) = (!DENIAL.is_match(line), WRITING.is_match(line));
        let groups = PATHS.iter().find_map(|pattern| pattern.captures(line));
        let paths: Vec<_> = groups.iter().flat_map(|groups| groups.iter().skip(1).flatten()).collect();
        // A message may have an error's code where another has the path.
        let paths = paths.into_iter().map(|path| path.as_str()).filter(|path| !REFUSAL.is_match(path));
        paths.map(move |path| RefusedPath { path, is_missing, is_write })
    })
}

pub fn shows_denied_socket(text: &str) -> bool {
    SOCKET_DENIAL.is_match(text)
}

pub fn shows_failed_connection(text: &str) -> bool {
    NO_CONNECTION.is_match(text)
}

/// Whether Python's `multiprocessing` could not make a lock or a block of memory, for which it reports no real path.
pub fn shows_denied_shared_memory(text: &str) -> bool {
    ["_multiprocessing.SemLock(", "shm_open("].iter().any(|call| text.contains(call)) && DENIAL.is_match(text)
}

/// Whether Chromium has stopped because it could not set up a sandbox of its own. It words that differently for root.
pub fn shows_chromium_without_sandbox(text: &str) -> bool {
    let signs = ["No usable sandbox!", "without --no-sandbox", "SUID sandbox helper", "Chromium sandboxing failed"];
    signs.iter().any(|sign| text.contains(sign))
}

pub fn shows_denied_terminal(text: &str) -> bool {
    ["openpty(", "pseudo-terminal", "out of pty devices"].iter().any(|sign| text.contains(sign))
        && DENIAL.is_match(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_path_is_found_in_each_programs_wording() {
        for (line, path, is_write) in [
            ("PermissionError: [Errno 13] Permission denied: '/srv/a b.csv'", "/srv/a b.csv", false),
            ("[Errno 30] Read-only file system: 'out.txt'", "out.txt", true),
            ("python3: can't open file '/srv/a.py': [Errno 13] Permission denied", "/srv/a.py", false),
            ("Error: EACCES: permission denied, open '/srv/a'", "/srv/a", false),
            ("EACCES: permission denied, mkdir '/srv/a'", "/srv/a", true),
            ("Error: connect EACCES /run/a.sock", "/run/a.sock", false),
            ("cat: /srv/a b: Permission denied", "/srv/a b", false),
            ("sh: 1: cannot create /srv/a: Permission denied", "/srv/a", true),
            ("sh: 1: cannot create out.txt: Permission denied", "out.txt", true),
            ("/state/run.sh: line 3: /srv/a: Permission denied", "/srv/a", false),
            ("mkdir: cannot create directory ‘/srv/a’: Permission denied", "/srv/a", true),
            ("open /srv/a: permission denied", "/srv/a", false),
            (
                r#"Exception in thread "main" java.io.FileNotFoundException: /srv/a (Permission denied)"#,
                "/srv/a",
                false,
            ),
            (r#"Exception in thread "main" java.nio.file.AccessDeniedException: /srv/a"#, "/srv/a", false),
        ] {
            let found: Vec<_> = refused_paths(line).collect();
            assert_eq!(found, [RefusedPath { path, is_missing: false, is_write }], "{line}");
        }
    }

    #[test]
    fn other_quoted_words_are_not_taken_for_paths() {
        for line in [
            "  code: 'EACCES',",
            "Error: EACCES: permission denied",
            "git@host: Permission denied (publickey).",
            "HTTPConnection(host='db', port=80): Failed to establish a new connection: [Errno 13] Permission denied",
        ] {
            assert_eq!(refused_paths(line).next(), None, "{line}");
        }
    }
}
