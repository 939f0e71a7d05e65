//! Skills' dependencies, installed into environments that are cached by content.
//!
//! Skills that declare the same packages share one environment, which is installed once. An installer works on
//! copies, so nothing is written to a snapshot.

mod cache;
mod declared;
mod ini;
mod installer;
mod named_paths;
mod node;
mod python;
mod relay;
mod settings;

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{Arc, Mutex, Weak},
    time::Instant,
};

use cache::{Cache, Claim, Hold};
use declared::{Declared, Ecosystem};
use installer::Installer;
use tokio::sync::Semaphore;

use super::{interpreter::Interpreter, sandbox::Sandbox, warden::Warden};
use crate::{
    config::Config,
    program,
    skill::{Diagnostic, Run, Severity, Skill},
    task::blocking,
};

/// Installers are heavy on disk and network, and calls are being served meanwhile.
const CONCURRENT_INSTALLS: usize = 4;

/// What was installed for one revision. It stays on disk while anything holds it.
#[derive(Debug, Default)]
pub struct Environment {
    /// A virtual environment, whose `bin/python` runs the skill.
    pub venv: Option<PathBuf>,
    /// A `node_modules` directory.
    pub node_modules: Option<PathBuf>,
    holds: Vec<Arc<Hold>>,
}

pub struct Environments {
    config: Arc<Config>,
    sandbox: Arc<Sandbox>,
    warden: Arc<Warden>,
    python: Option<Interpreter>,
    node: Option<Interpreter>,
    cache: Arc<Cache>,
    slots: Mutex<HashMap<String, Arc<tokio::sync::Mutex<Slot>>>>,
    installs: Semaphore,
}

/// One environment's state. Whoever installs it holds its lock.
#[derive(Default)]
struct Slot {
    hold: Weak<Hold>,
    /// For those who were waiting when the install failed. A later caller tries again.
    failure: Option<(Instant, String)>,
}

impl Environment {
    /// False if someone has deleted it from the state directory.
    pub fn is_intact(&self) -> bool {
        self.holds.iter().all(|hold| hold.is_intact())
    }

    /// The files that are made anew each time that it is installed.
    pub fn markers(&self) -> impl Iterator<Item = PathBuf> {
        self.holds.iter().map(|hold| hold.marker())
    }
}

impl Environments {
    /// `python` and `node` are the real interpreters, where they were found.
    pub fn new(
        config: Arc<Config>,
        sandbox: Arc<Sandbox>,
        warden: Arc<Warden>,
        python: Option<Interpreter>,
        node: Option<Interpreter>,
    ) -> Self {
        let cache = Arc::new(Cache::new(config.state_dir.join("environments")));
        let installs = Semaphore::new(CONCURRENT_INSTALLS);
        Self { config, sandbox, warden, python, node, cache, slots: Mutex::default(), installs }
    }

    /// Quick when the skill declares nothing or its environment is cached. For an instruction skill a failure is only
    /// a warning, since its text can serve without its scripts.
    pub async fn install(&self, skill: &Skill) -> Result<Arc<Environment>, Diagnostic> {
        match skill.run {
            Run::Http(_) | Run::Builtin => Ok(Arc::default()),
            Run::Instructions(_) if skill.snapshot.scripts().next().is_none() => Ok(Arc::default()),
            Run::Instructions(_) => {
                self.install_all(skill).await.map_err(|error| Diagnostic { severity: Severity::Warning, ..error })
            }
            _ => self.install_all(skill).await,
        }
    }

    async fn install_all(&self, skill: &Skill) -> Result<Arc<Environment>, Diagnostic> {
        let (snapshot, limit) = (skill.snapshot.clone(), self.config.limits.manifest);
        let read = move || Ok::<_, Diagnostic>([python::read(&snapshot, limit)?, node::read(&snapshot, limit)?]);
        let all = blocking(read).await?;

        let mut environment = Environment::default();
        for declared in all.into_iter().filter(|declared| !declared.packages.is_empty()) {
            let hold = self.hold(skill, &declared).await.map_err(|complaint| self.explain(&declared, &complaint))?;
            match declared.ecosystem {
                Ecosystem::Python => environment.venv = Some(hold.dir.clone()),
                Ecosystem::Node => environment.node_modules = Some(hold.dir.join("node_modules")),
            }
            environment.holds.push(hold);
        }
        Ok(Arc::new(environment))
    }

    async fn hold(&self, skill: &Skill, declared: &Declared) -> Result<Arc<Hold>, String> {
        let interpreter = match declared.ecosystem {
            Ecosystem::Python => self.python.as_ref().ok_or("Python was not found (the `workers.python` setting)"),
            Ecosystem::Node => self.node.as_ref().ok_or("Node was not found (the `workers.node` setting)"),
        }?;
        let key = declared.key(&interpreter.path, &skill.revision);
        let asked = Instant::now();
        let slot = self.slots.lock().unwrap().entry(key.clone()).or_default().clone();
        let mut slot = slot.lock().await;
        match slot.hold.upgrade() {
            Some(hold) if hold.is_intact() => return Ok(hold),
            Some(deleted) => deleted.release(),
            None => {}
        }
        if let Some((_, complaint)) = slot.failure.as_ref().filter(|(failed, _)| *failed > asked) {
            return Err(complaint.clone());
        }

        let timeout = self.config.dependencies.install_timeout;
        let too_slow = |_| {
            format!("it took over {} (the `dependencies.install_timeout` setting)", humantime::format_duration(timeout))
        };
        let held = async {
            let vacancy = match tokio::time::timeout(timeout, self.cache.claim(&key)).await.map_err(too_slow)?? {
                Claim::Installed(hold) => return Ok(hold),
                Claim::Vacant(vacancy) => vacancy,
            };
            let _turn = self.installs.acquire().await;
            tracing::info!(skill = skill.name, environment = key, "installing dependencies");
            let installer = Installer {
                config: &self.config,
                sandbox: &self.sandbox,
                warden: &self.warden,
                interpreter,
                skill,
                declared,
                dir: &vacancy.dir,
                work: &vacancy.work,
            };
            let install = async {
                match declared.ecosystem {
                    Ecosystem::Python => installer.python().await,
                    Ecosystem::Node => installer.node().await,
                }
            };
            match tokio::time::timeout(timeout, install).await.map_err(too_slow).flatten() {
                Ok(()) => vacancy.finish().await,
                Err(complaint) => {
                    vacancy.discard().await;
                    Err(complaint)
                }
            }
        };
        let held = held.await.map(Arc::new);
        match &held {
            Ok(hold) => *slot = Slot { hold: Arc::downgrade(hold), failure: None },
            Err(complaint) => slot.failure = Some((Instant::now(), complaint.clone())),
        }
        held
    }

    fn explain(&self, declared: &Declared, complaint: &str) -> Diagnostic {
        let settings = &self.config.dependencies;
        let urls = [&settings.python_index, &settings.npm_registry].into_iter().flatten().map(|url| url.expose());
        declared.blame(&program::report(complaint, urls))
    }

    /// Deletes environments that nothing has held for `scan.keep_unused`.
    pub async fn collect(&self) {
        self.slots.lock().unwrap().retain(|_, slot| {
            Arc::strong_count(slot) > 1 || slot.try_lock().is_ok_and(|slot| slot.hold.strong_count() > 0)
        });
        let (cache, keep_unused) = (self.cache.clone(), self.config.scan.keep_unused);
        blocking(move || cache.collect(keep_unused)).await;
    }
}
