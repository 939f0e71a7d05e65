//! A running `skillgate serve`.

use std::{
    ops::Deref,
    process::{Child, Command, ExitStatus, Stdio},
};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use super::*;

/// Dropping it kills the process.
pub struct Gateway {
    pub site: Site,
    process: Child,
    log: tempfile::NamedTempFile,
    client: Client,
}

impl Gateway {
    /// Returns once it listens.
    pub fn launch(site: &Site, command: &mut Command) -> Self {
        let log = tempfile::NamedTempFile::new_in(site.path("")).unwrap();
        let process = command.stdin(Stdio::null()).stderr(log.reopen().unwrap()).spawn().unwrap();
        let mut gateway = Self { site: site.clone(), process, log, client: Client::new(String::new()) };
        eventually("the gateway listens", || {
            assert!(gateway.process.try_wait().unwrap().is_none(), "the gateway ended");
            let address = gateway.events().into_iter().find_map(|event| Some(event["address"].as_str()?.to_owned()));
            address.map(|address| gateway.client.url = format!("http://{address}")).is_some()
        });
        if let Some(key) = site.setting("admin_key").as_str() {
            gateway.client = gateway.client.bearer(key);
        }
        gateway
    }

    pub fn ready(self) -> Self {
        eventually("the gateway is ready", || self.get("/readyz").status == 200);
        self
    }

    /// A client with a new API key.
    pub fn caller(&self, name: &str, rights: &str) -> Client {
        self.bearer(&self.site.create_key(name, rights))
    }

    /// Fails unless the kernel enforces every part of the sandbox.
    #[track_caller]
    pub fn require_full_sandbox(&self) {
        assert_eq!(self.get("/skills")["sandbox"]["gaps"], json!([]), "this test needs the Landlock of Linux 6.12");
    }

    /// Waits until exactly this many calls run or wait on this replica.
    #[track_caller]
    pub fn await_calls_in_progress(&self, count: usize) {
        let line = format!("skillgate_calls_in_progress {count}\n");
        eventually(&format!("{count} calls are in progress"), || self.get("/metrics").text.contains(&line));
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    pub fn events(&self) -> Vec<Value> {
        self.log().lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn address(&self) -> &str {
        self.url.trim_start_matches("http://")
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    /// Stops the process until `Signal::CONT`. Frozen in the middle of a commit, it would lock the others out of SQLite.
    pub fn freeze(&self) {
        database::between_writes(&self.site.database_url(), || {
            self.signal(Signal::STOP);
            waitpid(Some(Pid::from_child(&self.process)), WaitOptions::UNTRACED).unwrap();
        });
    }

    pub fn wait(mut self) -> ExitStatus {
        self.process.wait().unwrap()
    }

    /// Sends SIGTERM, and expects a clean exit.
    pub fn stop(self) {
        self.signal(Signal::TERM);
        assert!(self.wait().success());
    }

    pub fn restart(self) -> Self {
        let site = self.site.clone();
        self.stop();
        site.start()
    }
}

impl Deref for Gateway {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
        if thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().filter(|line| !line.contains(r#""message":"request""#)).collect();
            eprintln!("The gateway's log ends:\n{}", lines[lines.len().saturating_sub(12)..].join("\n"));
        }
    }
}
