//! Runs uv, pip or npm against the operator's index, with none of the gateway's secrets in reach.

use std::{
    env,
    ffi::OsString,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use tokio::process::Command;
use url::Url;

use super::{
    cache::on_disk,
    declared::Declared,
    python::{CONSTRAINTS, INDEXES, REQUIREMENTS},
};
use crate::{config::Config, program, runtime::interpreter, skill::Snapshot};

const PASSED: [&str; 15] = [
    "PATH",
    "HOME",
    "LANG",
    "LD_LIBRARY_PATH",
    "NETRC",
    "XDG_CONFIG_HOME",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "ALL_PROXY",
    "NO_PROXY",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
];
const PASSED_PREFIXES: [&str; 5] = ["PIP_", "UV_", "NPM_CONFIG_", "PYENV_", "GIT_SSL_"];
/// These would install somewhere else, or have nothing to do with installing.
const WITHHELD_PREFIXES: [&str; 5] = ["PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "UV_PUBLISH_", "UV_SYSTEM_PYTHON"];
const OTHER_INDEXES: [&str; 9] = [
    "PIP_INDEX_URL",
    "PIP_EXTRA_INDEX_URL",
    "PIP_FIND_LINKS",
    "PIP_NO_INDEX",
    "UV_INDEX",
    "UV_INDEX_URL",
    "UV_DEFAULT_INDEX",
    "UV_EXTRA_INDEX_URL",
    "UV_FIND_LINKS",
];

pub struct Installer<'a> {
    pub config: &'a Config,
    pub interpreter: &'a Path,
    /// The environment.
    pub dir: &'a Path,
    pub work: &'a Path,
}

impl Installer<'_> {
    /// Writes the installer's inputs, over a copy of the skill if they refer to its files.
    pub async fn stage(&self, declared: &Declared, snapshot: &Arc<Snapshot>) -> Result<(), String> {
        let (copy, project) = (self.work.join("skill"), self.project(declared));
        let (inputs, snapshot) = (declared.inputs.clone(), declared.local_folder.as_ref().map(|_| snapshot.clone()));
        on_disk(move || {
            for (snapshot, file) in snapshot.iter().flat_map(|all| all.files.iter().map(move |file| (all, file))) {
                let (from, to) = (snapshot.dir.join(file), copy.join(file));
                fs::create_dir_all(to.parent().unwrap_or(&copy))?;
                fs::copy(&from, &to)?;
                fs::set_permissions(&to, fs::Permissions::from_mode(from.metadata()?.permissions().mode() | 0o200))?;
            }
            fs::create_dir_all(&project)?;
            // Empty, so that neither the skill's settings for these tools apply, nor those of a project that happens
            // to hold the state directory.
            let blanks = [("uv.toml", String::new()), (".npmrc", String::new())];
            inputs.into_iter().chain(blanks).try_for_each(|(name, text)| fs::write(project.join(name), text))
        })
        .await
    }

    pub async fn python(&self, declared: &Declared) -> Result<(), String> {
        let python = self.dir.join("bin/python");
        let (mut create, mut install);
        if let Some(uv) = find("uv", env::var_os("PATH")) {
            create = self.command(&uv, declared);
            create.args(["venv", "--no-project", "--python"]).arg(self.interpreter);
            install = self.command(&uv, declared);
            // Copied, since a link into the cache would dangle. Compiled now, since a skill cannot write here.
            install.args(["pip", "install", "--link-mode=copy", "--compile-bytecode", "--python"]).arg(python);
        } else {
            create = self.command(self.interpreter, declared);
            create.args(["-I", "-m", "venv"]);
            install = self.command(&python, declared);
            install.args(["-I", "-m", "pip", "install", "--no-input", "--no-user", "--disable-pip-version-check"]);
        }
        install.args(["--quiet", "-r", REQUIREMENTS, "-c", CONSTRAINTS]);

        let settings = &self.config.dependencies;
        if settings.python_index.is_none() && settings.wheelhouse.is_none() {
            install.args(["-r", INDEXES]);
        } else {
            OTHER_INDEXES.iter().for_each(|name| _ = install.env_remove(name));
            match &settings.python_index {
                // Not as an argument, which anyone on the machine can read.
                Some(index) => install.env("PIP_INDEX_URL", index.expose()).env("UV_DEFAULT_INDEX", index.expose()),
                None => install.arg("--no-index"),
            };
        }
        if let Some(wheelhouse) = &settings.wheelhouse {
            let unusable = |error| format!("cannot use {} (`dependencies.wheelhouse`): {error}", wheelhouse.display());
            install.arg("--find-links").arg(wheelhouse.canonicalize().map_err(unusable)?);
        }
        program::run(create.arg(self.dir)).await?;
        program::run(&mut install).await.map(drop)
    }

    pub async fn node(&self, declared: &Declared) -> Result<(), String> {
        // npm runs on the first `node` in the path, which must be the one that runs the skill.
        let inherited = env::var_os("PATH").unwrap_or_default();
        let folders = self.interpreter.parent().map(PathBuf::from).into_iter().chain(env::split_paths(&inherited));
        let path = env::join_paths(folders).unwrap_or(inherited);
        let npm = find("npm", Some(path.clone())).ok_or("npm was not found beside Node or in PATH")?;

        let project = self.project(declared);
        let mut install = self.command(&npm, declared);
        install.env("PATH", path).args(["install", "--ignore-scripts", "--omit=dev", "--install-links"]);
        install.args(["--global=false", "--no-audit", "--no-fund", "--no-update-notifier", "--loglevel=error"]);
        install.arg("--logs-max=0").arg("--prefix").arg(&project).arg("--cache").arg(self.work.join("cache"));
        if let Some(registry) = &self.config.dependencies.npm_registry {
            let (registry, login) = npm_login(registry.expose())?;
            install.arg(format!("--registry={registry}"));
            let file = project.join(".npmrc");
            on_disk(move || fs::write(file, login)).await?;
        }
        // npm follows the cause with advice that is the same for every error.
        let cause =
            |complaint: String| complaint.lines().take(6).collect::<Vec<_>>().join("\n").replace("npm error", "");
        program::run(&mut install).await.map_err(cause)?;

        let (installed, target) = (project.join("node_modules"), self.dir.join("node_modules"));
        // There is none when every package was optional and none could be installed.
        on_disk(move || fs::create_dir_all(&installed).and_then(|()| fs::rename(installed, target))).await
    }

    fn project(&self, declared: &Declared) -> PathBuf {
        self.work.join("skill").join(declared.local_folder.as_deref().unwrap_or_default())
    }

    fn command(&self, program: &Path, declared: &Declared) -> Command {
        let is_secret = |name: &str| self.config.secrets.iter().any(|secret| secret.env.as_deref() == Some(name));
        let passed =
            env::vars_os().filter(|(name, _)| name.to_str().is_some_and(|name| is_passed(name) && !is_secret(name)));
        let cache = self.work.join("cache");
        let mut command = Command::new(program);
        // The home directory may be read-only, and a cache there would never be collected.
        command.env_clear().env("UV_CACHE_DIR", &cache).env("PIP_CACHE_DIR", &cache).envs(passed);
        command.env("TMPDIR", self.work).env("NO_COLOR", "1").env("GIT_TERMINAL_PROMPT", "0");
        command.env("UV_PYTHON_DOWNLOADS", "never").current_dir(self.project(declared));
        command
    }
}

fn is_passed(name: &str) -> bool {
    let name = name.to_uppercase();
    let starts_with_any = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    PASSED.contains(&&*name) || starts_with_any(&PASSED_PREFIXES) && !starts_with_any(&WITHHELD_PREFIXES)
}

fn find(program: &str, path: Option<OsString>) -> Option<PathBuf> {
    std::path::absolute(interpreter::search(program.as_ref(), env::split_paths(&path?))?).ok()
}

/// The registry without its credentials, and those as a line of `.npmrc`, where they also cover its tarballs.
fn npm_login(registry: &str) -> Result<(Url, String), String> {
    let not_a_url = |error| format!("`dependencies.npm_registry` is not a URL: {error}");
    let mut url = Url::parse(&format!("{}/", registry.trim_end_matches('/'))).map_err(not_a_url)?;
    let Some((user, password)) = program::credentials(&url) else { return Ok((url, String::new())) };
    _ = (url.set_username(""), url.set_password(None));
    let scope = &url[url::Position::BeforeHost..];
    let login = format!("//{scope}:_auth=\"{}\"\n", BASE64_STANDARD.encode(format!("{user}:{password}")));
    Ok((url, login))
}
