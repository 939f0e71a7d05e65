//! Installs skills' dependencies into environments, which are cached by content.
//!
//! Skills that declare the same packages share one environment, which is installed once. An installer works on
//! copies, so nothing is written to a snapshot.

mod cache;
mod declared;
pub mod ini;
mod installer;
pub mod node;
mod node_modules;
pub mod python;
mod python_version;
mod readable_paths;
mod relay;
mod script_uses;
mod scripts;
mod settings;
mod support;

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use cache::{CacheLookup, EnvironmentCache, InstalledDir};
use declared::{Dependencies, Ecosystem};
use installer::Installer;
pub use scripts::{InstallScope, ScriptEnvironment, ScriptPlans};
use tokio::{
    process::Command,
    sync::{OnceCell, Semaphore},
};

use super::{interpreter::Interpreter, process::reaper::Reaper, sandbox::Sandbox};
use crate::{
    config::Config,
    disk::FreeSpace,
    program,
    skill::{Diagnostic, Run, Skill},
    task::blocking,
};

/// The most installs that run at once. They are heavy on disk and network, and calls are being served meanwhile.
pub const CONCURRENT_INSTALLS: usize = 4;
/// The directory of the environments, in the state directory.
const ENVIRONMENTS: &str = "environments";
/// How often an install looks at the room on its disk.
const DISK_CHECK_INTERVAL: Duration = Duration::from_millis(10);
const DISK_IS_FULL: &str = "the disk of `state_dir` is full";

/// What was installed for one revision, or for one script. It stays on disk while anything holds it.
#[derive(Debug, Default)]
pub struct Environment {
    pub venv: Venvs,
    /// A `node_modules` directory.
    pub node_modules: Option<PathBuf>,
    /// A virtual environment or a `node_modules` with the packages that the runners need.
    pub support: Option<PathBuf>,
    /// The cache's directories that those paths lie in.
    dirs: Vec<Arc<InstalledDir>>,
}

/// The virtual environments of a process. Iterating over them gives the order in which Python imports from them.
#[derive(Debug, Default)]
pub struct Venvs {
    /// The one whose `bin/python` runs the skill.
    pub own: Option<PathBuf>,
    /// Those that supply a script with what its own lacks.
    pub lower: Vec<PathBuf>,
}

impl<'a> IntoIterator for &'a Venvs {
    type Item = &'a PathBuf;
    type IntoIter = std::iter::Chain<std::option::Iter<'a, PathBuf>, std::slice::Iter<'a, PathBuf>>;

    fn into_iter(self) -> Self::IntoIter {
        self.own.iter().chain(&self.lower)
    }
}

/// Installs each environment once, and deletes those that no revision uses.
pub struct Environments {
    config: Arc<Config>,
    sandbox: Arc<Sandbox>,
    reaper: Arc<Reaper>,
    python: Option<Interpreter>,
    node: Option<Interpreter>,
    /// The version of `python`, once it has been asked.
    python_version: OnceCell<Option<String>>,
    cache: Arc<EnvironmentCache>,
    /// The state of each environment, by its key in the cache.
    states: Mutex<HashMap<String, Arc<tokio::sync::Mutex<InstallState>>>>,
    install_permits: Semaphore,
}

/// What this gateway knows of one environment. The task that installs the environment holds the lock around this.
#[derive(Default)]
struct InstallState {
    installed: Weak<InstalledDir>,
    /// When and why the last install failed. The tasks that were waiting then share its error; a later one tries again.
    failure: Option<(Instant, String)>,
}

impl Environment {
    /// Whether the environment is still on disk. Someone may have deleted it from the state directory.
    pub fn is_intact(&self) -> bool {
        self.dirs.iter().all(|dir| dir.is_intact())
    }

    /// The files that mark its installs as complete. Each install makes them anew, so they also show a reinstall.
    pub fn markers(&self) -> impl Iterator<Item = PathBuf> {
        self.dirs.iter().map(|dir| dir.marker())
    }

    /// The first virtual environment that is added runs the process, and the later ones come below it.
    fn add_venv(&mut self, installed: Arc<InstalledDir>) {
        if self.venv.own.is_some() {
            return self.add_lower_venv(installed);
        }
        self.venv.own = Some(installed.dir.clone());
        self.dirs.push(installed);
    }

    fn add_lower_venv(&mut self, installed: Arc<InstalledDir>) {
        self.venv.lower.push(installed.dir.clone());
        self.dirs.push(installed);
    }

    fn add_support(&mut self, installed: Arc<InstalledDir>, ecosystem: Ecosystem) {
        self.support = Some(match ecosystem {
            Ecosystem::Python => installed.dir.clone(),
            Ecosystem::Node => installed.dir.join("node_modules"),
        });
        self.dirs.push(installed);
    }

    fn add_node_modules(&mut self, installed: Arc<InstalledDir>) {
        self.node_modules = Some(installed.dir.join("node_modules"));
        self.dirs.push(installed);
    }
}

impl Environments {
    /// `python` and `node` are the interpreters to install for, or `None` where one was not found.
    pub fn new(
        config: Arc<Config>,
        sandbox: Arc<Sandbox>,
        reaper: Arc<Reaper>,
        python: Option<Interpreter>,
        node: Option<Interpreter>,
    ) -> Self {
        let cache = Arc::new(EnvironmentCache::new(config.state_dir.join(ENVIRONMENTS)));
        let install_permits = Semaphore::new(CONCURRENT_INSTALLS);
        Self {
            config,
            sandbox,
            reaper,
            python,
            node,
            python_version: OnceCell::new(),
            cache,
            states: Mutex::default(),
            install_permits,
        }
    }

    /// Returns the skill's environment, and installs it first unless it is empty or cached. An instruction skill has
    /// none of its own: `ScriptPlans` has those of its scripts.
    pub async fn install(&self, skill: &Skill) -> Result<Arc<Environment>, Diagnostic> {
        if matches!(skill.run, Run::Http(_) | Run::Prompt(_) | Run::OpenApi(_) | Run::Builtin | Run::Instructions(_)) {
            return Ok(Arc::default());
        }
        let (snapshot, limit) = (skill.snapshot.clone(), self.config.limits.manifest);
        let read = move || Ok::<_, Diagnostic>([python::read(&snapshot, limit)?, node::read(&snapshot, limit)?]);
        let mut environment = Environment::default();
        for declared in blocking(read).await? {
            match (self.install_declared(skill, &declared, Instant::now()).await?, declared.ecosystem) {
                (Some(installed), Ecosystem::Python) => environment.add_venv(installed),
                (Some(installed), Ecosystem::Node) => environment.add_node_modules(installed),
                (None, _) => {}
            }
        }
        let python_paths = self.python.as_ref().map_or(&[][..], |python| &python.files);
        let (venv, node_modules) = (environment.venv.own.as_deref(), environment.node_modules.as_deref());
        if let Some(needed) = support::for_worker(skill, venv, node_modules, python_paths)
            && let Some(installed) = self.install_declared(skill, &needed, Instant::now()).await?
        {
            environment.add_support(installed, needed.ecosystem);
        }
        Ok(Arc::new(environment))
    }

    /// Returns the directory that has these packages, or `None` if there are none. If their install has failed since
    /// `asked_at`, it returns that failure and does not try again.
    async fn install_declared(
        &self,
        skill: &Skill,
        declared: &Dependencies,
        asked_at: Instant,
    ) -> Result<Option<Arc<InstalledDir>>, Diagnostic> {
        if declared.packages.is_empty() {
            return Ok(None);
        }
        let installed = self.find_or_install(skill, declared, asked_at).await;
        installed.map(Some).map_err(|error| self.diagnose(declared, &error))
    }

    /// The version of the gateway's Python, such as `3.12.1`.
    async fn python_version(&self) -> Option<&str> {
        let ask = async || {
            let mut python = Command::new(&self.python.as_ref()?.path);
            python.args(["-I", "-S", "-c", "import sys; print(*sys.version_info[:3], sep='.', end='')"]);
            program::run(&mut python).await.ok()
        };
        self.python_version.get_or_init(ask).await.as_deref()
    }

    fn interpreter(&self, ecosystem: Ecosystem) -> Result<&Interpreter, &'static str> {
        match ecosystem {
            Ecosystem::Python => self.python.as_ref().ok_or("Python was not found (the `workers.python` setting)"),
            Ecosystem::Node => self.node.as_ref().ok_or("Node was not found (the `workers.node` setting)"),
        }
    }

    /// An error is the installer's own text, and may hold credentials.
    async fn find_or_install(
        &self,
        skill: &Skill,
        declared: &Dependencies,
        asked_at: Instant,
    ) -> Result<Arc<InstalledDir>, String> {
        let interpreter = self.interpreter(declared.ecosystem)?;
        let key = declared.key(&interpreter.path, &skill.snapshot);
        let state = self.states.lock().unwrap().entry(key.clone()).or_default().clone();
        let mut state = state.lock().await;
        match state.installed.upgrade() {
            Some(installed) if installed.is_intact() => return Ok(installed),
            Some(deleted) => deleted.unlock(),
            None => {}
        }
        if let Some((_, error_text)) = state.failure.as_ref().filter(|(failed_at, _)| *failed_at > asked_at) {
            return Err(error_text.clone());
        }

        let timeout = self.config.dependencies.install_timeout;
        let too_slow = |_| {
            format!("it took over {} (the `dependencies.install_timeout` setting)", humantime::format_duration(timeout))
        };
        let result = async {
            let pending = match tokio::time::timeout(timeout, self.cache.look_up(&key)).await.map_err(too_slow)?? {
                CacheLookup::Installed(installed) => return Ok(installed),
                CacheLookup::Missing(pending) => pending,
            };
            let _permit = self.install_permits.acquire().await;
            tracing::info!(skill = skill.name, environment = key, "installing dependencies");
            let installer = Installer {
                config: &self.sandbox.settings.config(),
                sandbox: &self.sandbox,
                reaper: &self.reaper,
                interpreter,
                skill,
                declared,
                dir: &pending.dir,
                work: &pending.work,
            };
            let install = async {
                match declared.ecosystem {
                    Ecosystem::Python => installer.python().await,
                    Ecosystem::Node => installer.node().await,
                }
            };
            let install = unless_disk_fills(&pending.dir, install);
            match tokio::time::timeout(timeout, install).await.map_err(too_slow).flatten() {
                Ok(()) => pending.finish().await,
                Err(error_text) => {
                    pending.discard().await;
                    Err(error_text)
                }
            }
        };
        let result = result.await.map(Arc::new);
        match &result {
            Ok(installed) => *state = InstallState { installed: Arc::downgrade(installed), failure: None },
            Err(error_text) => state.failure = Some((Instant::now(), error_text.clone())),
        }
        result
    }

    /// Turns an installer's error into a diagnostic, without the credentials of the configured indexes.
    fn diagnose(&self, declared: &Dependencies, error_text: &str) -> Diagnostic {
        let settings = &self.config.dependencies;
        let urls = [&settings.python_index, &settings.npm_registry].into_iter().flatten().map(|url| url.expose());
        let diagnostic = declared.diagnose_failure(&program::summarize_error(error_text, urls));
        let signs = [DISK_IS_FULL, "No space left on device", "ENOSPC", "Disk quota exceeded"];
        match signs.iter().any(|sign| error_text.contains(sign)) {
            true => diagnostic.hint("free some room on the disk of `state_dir`").transient(),
            false => diagnostic,
        }
    }

    /// Deletes environments that nothing has held for `scan.keep_unused`.
    pub async fn remove_unused(&self) {
        self.states.lock().unwrap().retain(|_, state| {
            Arc::strong_count(state) > 1 || state.try_lock().is_ok_and(|state| state.installed.strong_count() > 0)
        });
        let (cache, keep_unused) = (self.cache.clone(), self.config.scan.keep_unused);
        blocking(move || cache.remove_unused(keep_unused)).await;
    }
}

/// Deletes the environments whose install neither finished nor is under way. This blocks.
pub fn delete_unfinished(state_dir: &Path) {
    EnvironmentCache::new(state_dir.join(ENVIRONMENTS)).remove_unfinished();
}

/// Fails an install as soon as its disk is full, whatever the installer says. An installer may report success although
/// it has cut a file of bytecode short or left an optional package out, and that environment would be kept for good.
async fn unless_disk_fills(dir: &Path, install: impl Future<Output = Result<(), String>>) -> Result<(), String> {
    let is_full = || FreeSpace::at(dir).is_full();
    let fills = async {
        while !is_full() {
            tokio::time::sleep(DISK_CHECK_INTERVAL).await;
        }
    };
    tokio::select! {
        biased;
        () = fills => Err(DISK_IS_FULL.into()),
        installed = install => if is_full() { Err(DISK_IS_FULL.into()) } else { installed },
    }
}
