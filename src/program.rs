//! Runs an outside tool, such as an installer or git, so that nothing it starts outlives the wait for it.

use std::{io, process::Stdio, sync::LazyLock};

use percent_encoding::percent_decode_str;
use regex::Regex;
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    process::Command,
};
use url::Url;

use crate::text::pattern;

/// How much is always kept of the end of each output, which is where a tool says what went wrong.
const KEPT_BYTES: usize = 256 * 1024;
const REPORTED_LINES: usize = 12;
const REPORTED_CHARS: usize = 1500;

/// Runs a command, and returns its standard output or else what it said was wrong. Dropping the future kills its
/// process group.
pub async fn run(command: &mut Command) -> Result<String, String> {
    run_with_guard(command, ()).await
}

/// Runs a command as [`run`] does, and drops `guard` as soon as it exits, so that the guard can end any process that
/// still holds the command's outputs open.
pub async fn run_with_guard(command: &mut Command, guard: impl Send) -> Result<String, String> {
    let name = command.as_std().get_program().to_string_lossy().into_owned();
    let cannot_run = |error: io::Error| format!("cannot run `{name}`: {error}");

    // This shell leads the command's process group, and kills the group when its standard input closes. Unlike a
    // destructor, that also works when the gateway itself is killed, and unlike a parent-death signal it reaches
    // grandchildren.
    let mut leader = Command::new("/bin/sh")
        .args(["-c", "read -r line; kill -s KILL 0"])
        .env_clear()
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .process_group(0)
        .spawn()
        .map_err(cannot_run)?;
    let leader_stdin = leader.stdin.take();
    let group = leader.id().expect("the leader has not been waited for").cast_signed();

    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(group);
    let mut child = command.kill_on_drop(true).spawn().map_err(cannot_run)?;
    let (stdout, stderr) = (child.stdout.take().expect("piped"), child.stderr.take().expect("piped"));
    let exit = async {
        let status = child.wait().await;
        drop((leader_stdin, guard));
        _ = leader.wait().await;
        status
    };
    let (status, stdout, stderr) = tokio::join!(exit, tail(stdout), tail(stderr));
    match status.map_err(cannot_run)? {
        status if status.success() => Ok(stdout),
        _ if !stderr.trim().is_empty() => Err(stderr),
        status => Err(format!("{stdout}\n`{name}` ended with {status}")),
    }
}

/// Reads a pipe until it closes, and returns the end of what came through it.
async fn tail(mut pipe: impl AsyncRead + Unpin) -> String {
    let mut kept = Vec::with_capacity(4096);
    while pipe.read_buf(&mut kept).await.is_ok_and(|read| read > 0) {
        if kept.len() > 2 * KEPT_BYTES {
            kept.drain(..kept.len() - KEPT_BYTES);
        }
    }
    String::from_utf8_lossy(&kept).into_owned()
}

/// Puts the end of a tool's error output on one line, without the credentials of `urls` or of any URL that it quotes.
pub fn summarize_error<'a>(output: &str, urls: impl IntoIterator<Item = &'a str>) -> String {
    let mut output = without_credentials(output);
    for (user, password) in urls.into_iter().filter_map(|url| credentials(&Url::parse(url).ok()?)) {
        // A token often stands alone as the user name. So does `git`, which the length check below leaves unmasked.
        let secret = if password.is_empty() { user } else { password };
        if secret.len() > 3 {
            output = output.replace(&secret, crate::text::MASK);
        }
    }
    let lines: Vec<_> = output.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    crate::text::clip(&lines[lines.len().saturating_sub(REPORTED_LINES)..].join(" "), REPORTED_CHARS).into_owned()
}

/// Removes the user, password and query from every URL in `text`.
pub fn without_credentials(text: &str) -> String {
    static URL: LazyLock<Regex> =
        LazyLock::new(|| pattern(r#"://(?:[^\s/]*@|[^\s/:]*:\d*[^\d\s/]\S*@)?([^\s?'"`]*)(?:\?[^\s'"`]*)?"#));
    URL.replace_all(text, "://$1").into_owned()
}

/// The user and password that a URL carries, decoded.
pub fn credentials(url: &Url) -> Option<(String, String)> {
    let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    (!url.username().is_empty() || url.password().is_some())
        .then(|| (decode(url.username()), decode(url.password().unwrap_or_default())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_summary_holds_no_credentials() {
        let url = "https://bot:p%40ssword@index.example/simple";
        let said = format!("cannot reach {url}\n\n  tried p@ssword\nand 'http://t0ken@b.example/x?key=1'");
        assert_eq!(
            summarize_error(&said, [url]),
            "cannot reach https://index.example/simple tried *** and 'http://b.example/x'"
        );
        assert_eq!(without_credentials("https://u:a/b@host/r.git"), "https://host/r.git");
    }

    #[tokio::test]
    async fn a_child_left_holding_the_pipes_does_not_hold_up_the_answer() {
        let said = run(Command::new("sh").args(["-c", "sleep 600 & echo broken >&2; exit 3"])).await;
        assert_eq!(said, Err("broken\n".into()));
    }
}
