//! The working directory and the environment variables of a skill's process.

use std::{env, ffi::OsStr, process::Stdio};

use tokio::process::Command;

use super::Launch;
use crate::{config::SandboxMode, runtime::interpreter::SYSTEM_PATH, trust::ProxyVariables};

/// Skills inherit these variables, because they describe the machine rather than the gateway.
pub const CERTIFICATE_VARIABLES: [&str; 5] =
    ["SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"];

impl Launch<'_> {
    /// A command with the working directory and the variables that every process of a skill gets.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(self.work_dir())
            .stdin(Stdio::null())
            .env_clear()
            .envs(CERTIFICATE_VARIABLES.iter().chain(&["TZ"]).filter_map(|name| Some((name, env::var_os(name)?))))
            .envs([
                ("LANG", "C.UTF-8"),
                ("PYTHONUTF8", "1"),
                ("PYTHONUNBUFFERED", "1"),
                ("PYTHONDONTWRITEBYTECODE", "1"),
            ])
            .env("PATH", env::join_paths(self.search_path()).unwrap_or_else(|_| SYSTEM_PATH.join(":").into()))
            .env("HOME", self.own_dir())
            .env("TMPDIR", self.own_dir())
            .env("SKILL_DIR", &self.skill.snapshot.dir)
            .env("SKILL_DATA_DIR", &self.data_dir);
        if self.skill.permissions.network {
            command.envs(ProxyVariables::read(&self.config).for_skills());
        }
        if self.launcher.config.sandbox.mode != SandboxMode::Off {
            command.env("JAVA_TOOL_OPTIONS", self.java_options());
        }
        let import_dirs = self.skill.snapshot.import_dirs();
        if let Some(path) = env::join_paths(import_dirs).ok().filter(|path| !path.is_empty()) {
            command.env("PYTHONPATH", path);
        }
        if let Some(node_modules) = &self.environment.node_modules {
            let hooks = self.launcher.dirs.runners.join("modules.cjs");
            let quoted = serde_json::Value::from(hooks.to_string_lossy());
            command.env("NODE_PATH", node_modules).env("NODE_OPTIONS", format!("--require {quoted}"));
        }
        command
    }

    /// Java ignores `HOME` and `TMPDIR`. It also sizes its heap by the machine's memory, and crashes when it then meets
    /// `sandbox.memory`, so the heap gets at most half of that. Options on Java's command line win over these.
    fn java_options(&self) -> String {
        // SAFETY: the call takes only a number.
        let pages = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) };
        let default_heap = (pages as u64).saturating_mul(rustix::param::page_size() as u64) / 4;
        let heap_mib = (self.launcher.config.sandbox.memory.as_u64() / 2).min(default_heap) >> 20;
        let own_dir = self.own_dir();
        // Java has no escapes here, but takes either kind of quote.
        let quote = if own_dir.to_string_lossy().contains('"') { '\'' } else { '"' };
        let own_dir = format!("{quote}{}{quote}", own_dir.display());
        format!("-Xmx{heap_mib}m -Djava.io.tmpdir={own_dir} -Duser.home={own_dir}")
    }
}
