//! What the tests share.

/// Asserts that a JSON value has these parts. Objects may have more keys; arrays must have as many items.
macro_rules! has {
    ($value:expr, $($parts:tt)+) => {{
        let (value, parts): (&serde_json::Value, _) = (&$value, serde_json::json!($($parts)+));
        assert!($crate::support::includes(value, &parts), "expected {parts}\n      in {value}");
    }};
}

/// Asserts that a text, or a JSON value written out, holds each of these.
macro_rules! says {
    ($text:expr, $($part:expr),+ $(,)?) => {{
        let text = $text.to_string();
        $(assert!(text.contains(&*$part), "expected {:?}\n      in {text}", $part);)+
    }};
}

mod client;
pub mod database;
mod gateway;
pub mod mcp_client;
pub mod mcp_server;
pub mod model;
pub mod programs;
mod server;
mod site;
pub mod tls;

use std::time::Instant;
pub use std::{fs, path::Path, thread, time::Duration};

pub use client::{Client, Reply};
pub use database::Postgres;
pub use gateway::Gateway;
pub use serde_json::{Value, json};
pub use server::{Proxy, Server, free_port, respond};
pub use site::{Site, no_proxy};

pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");

pub fn includes(value: &Value, parts: &Value) -> bool {
    match (value, parts) {
        (Value::Object(fields), Value::Object(parts)) => {
            parts.iter().all(|(key, part)| includes(fields.get(key).unwrap_or(&Value::Null), part))
        }
        (Value::Array(items), Value::Array(parts)) => {
            items.len() == parts.len() && items.iter().zip(parts).all(|(item, part)| includes(item, part))
        }
        _ => value == parts,
    }
}

/// Waits for an event. The limit only ends a test that has failed; it measures nothing.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(90), "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

/// Runs `work` on `count` threads at once.
pub fn together<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..count).map(|number| scope.spawn(move || work(number))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// A temporary directory that a skill's private `/tmp` and `/var/tmp` do not cover, even if the checkout is in one.
pub fn dir_outside_tmp() -> tempfile::TempDir {
    let parents = [env!("CARGO_TARGET_TMPDIR").into()].into_iter().chain(std::env::home_dir());
    let mut outside = parents.filter(|dir| !dir.starts_with("/tmp") && !dir.starts_with("/var/tmp"));
    tempfile::tempdir_in(outside.next().expect("both the build and the home directory are under /tmp")).unwrap()
}

pub fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap_or_else(|| panic!("not a list: {list}"))
}

/// The value at `pointer` in each item.
pub fn each(list: &Value, pointer: &str) -> Value {
    items(list).iter().map(|item| item.pointer(pointer).cloned().unwrap_or_default()).collect()
}

#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("not text: {value}"))
}

pub fn parse(json: &str) -> Value {
    serde_json::from_str(json).unwrap_or_else(|error| panic!("{error}: {json}"))
}

/// Whether a process runs. A zombie does not.
///
/// A skill's child may have another pid outside its namespace, so it is started as `sleep 300.PID`, with its parent's
/// pid, and is named here by that argument.
pub fn is_running(pid: impl ToString) -> bool {
    let pid = pid.to_string();
    if pid.contains('.') && cfg!(target_os = "linux") {
        let mut lines =
            fs::read_dir("/proc").unwrap().flatten().flat_map(|process| fs::read(process.path().join("cmdline")));
        return lines.any(|line| line == format!("sleep\0{pid}\0").as_bytes());
    } else if pid.contains('.') {
        return std::process::Command::new("pgrep")
            .args(["-fx", &format!("sleep {pid}")])
            .output()
            .unwrap()
            .status
            .success();
    }
    // A minimal Linux has no `ps`.
    let state = if cfg!(target_os = "linux") {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        status.lines().find_map(|line| line.strip_prefix("State:")).unwrap_or_default().into()
    } else {
        std::process::Command::new("ps").args(["-o", "stat=", "-p", &pid]).output().unwrap().stdout
    };
    state.trim_ascii().first().is_some_and(|state| *state != b'Z')
}

/// A turn in OpenAI's format.
pub fn turn_of(calls: &[(&str, Value)]) -> Value {
    let call = |(number, (name, arguments)): (usize, &(&str, Value))| {
        let function = json!({"name": name, "arguments": arguments.to_string()});
        json!({"id": format!("call_{number}"), "type": "function", "function": function})
    };
    json!({"role": "assistant", "tool_calls": calls.iter().enumerate().map(call).collect::<Value>()})
}

/// Deletes a directory that a running gateway may be filling again, which makes a single try fail now and then.
#[track_caller]
pub fn remove_while_in_use(directory: &Path) {
    eventually("the directory is deleted", || fs::remove_dir_all(directory).is_ok());
}
