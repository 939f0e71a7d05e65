//! Starts a skill's processes with its interpreter, its dependencies, clean environment variables and the sandbox.

mod spawn;
mod variables;

use std::{
    collections::HashMap,
    io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use anyhow::Context;
pub use spawn::PrivateTmp;
use tokio::{process::Command, sync::OnceCell};
use url::Url;

use super::{
    dirs::{RuntimeDirs, Scratch},
    environment::{Environment, Environments},
    interpreter::{self, Interpreter, SYSTEM_PATH},
    process::reaper::Reaper,
    sandbox::{Restriction, Sandbox},
};
use crate::{
    config::Config,
    settings::LiveSettings,
    skill::{Diagnostic, Language, Skill},
};

/// What all skill processes are started with. The gateway has one.
pub struct Launcher {
    /// The settings as they were at the start. Those that can change since are read from `settings`.
    pub config: Arc<Config>,
    pub settings: LiveSettings,
    pub dirs: RuntimeDirs,
    pub sandbox: Arc<Sandbox>,
    reaper: Arc<Reaper>,
    toolchain: OnceCell<Toolchain>,
    /// Each live revision's installed dependencies. An environment stays on disk while something holds it.
    installed: Mutex<HashMap<String, Arc<Environment>>>,
}

/// The interpreters and the installer of dependencies. A missing interpreter is an error only for the skills that need
/// it.
pub struct Toolchain {
    pub python: Result<Interpreter, Diagnostic>,
    pub node: Result<Interpreter, Diagnostic>,
    pub environments: Environments,
}

/// The setup of one process. `command` builds its command line, and `spawn` starts it.
pub struct Launch<'a> {
    launcher: &'a Launcher,
    toolchain: &'a Toolchain,
    skill: &'a Arc<Skill>,
    project: Option<&'a str>,
    /// The settings whose grants the process gets.
    config: Arc<Config>,
    environment: Arc<Environment>,
    /// The process's `HOME` and `TMPDIR`.
    home: Scratch,
    pub data_dir: PathBuf,
    /// Holds the copies of its calls' files. It is outside `home`, so that the process cannot write there.
    input_dir: Option<PathBuf>,
    /// A script's writable working directory. Other processes run in their skill's snapshot.
    work: Option<WorkPaths>,
    /// The sandbox's rules, if `work_in` has prepared them ahead of `spawn`.
    restriction: Option<Box<Restriction>>,
}

/// Where a script runs.
pub struct WorkPaths {
    pub dir: PathBuf,
    /// The directory around `dir`, which the script may read.
    pub surroundings: PathBuf,
}

impl Launcher {
    pub fn new(settings: LiveSettings) -> anyhow::Result<Self> {
        let config = settings.config();
        Ok(Self {
            sandbox: Sandbox::new(settings.clone())?.into(),
            reaper: Reaper::start().context("cannot start the process that cleans up after skills")?.into(),
            dirs: RuntimeDirs::create(&config.state_dir)
                .with_context(|| format!("cannot write to the state directory {}", config.state_dir.display()))?,
            toolchain: OnceCell::new(),
            installed: Mutex::default(),
            config,
            settings,
        })
    }

    /// The first call looks for the interpreters, and its result is kept until the gateway stops.
    pub async fn toolchain(&self) -> &Toolchain {
        self.toolchain.get_or_init(|| Box::pin(self.find_toolchain())).await
    }

    async fn find_toolchain(&self) -> Toolchain {
        let names = &self.config.workers;
        // Python's probe reads the runners. It runs only once, so a deleted runner must not make it fail.
        _ = self.dirs.restore();
        let (python, node) =
            tokio::join!(Interpreter::python(&names.python, &self.dirs.runners), Interpreter::node(&names.node));
        let missing = |setting: &str, name: &Path, error: anyhow::Error| {
            Diagnostic::error("missing-interpreter", format!("cannot use `{}`: {error:#}", name.display()))
                .hint(format!("install it or set `workers.{setting}` to its path, then restart the gateway"))
        };
        let python = python.map_err(|error| missing("python", &names.python, error));
        let node = node.map_err(|error| missing("node", &names.node, error));
        let (config, sandbox, reaper) = (self.config.clone(), self.sandbox.clone(), self.reaper.clone());
        let environments = Environments::new(config, sandbox, reaper, python.clone().ok(), node.clone().ok());
        Toolchain { environments, python, node }
    }

    /// The skill's dependencies, which are installed first if they are missing or have been deleted.
    pub async fn environment(&self, skill: &Skill) -> Result<Arc<Environment>, Diagnostic> {
        if let Some(environment) = self.installed(skill).filter(|environment| environment.is_intact()) {
            return Ok(environment);
        }
        let environment = Box::pin(self.toolchain().await.environments.install(skill)).await?;
        self.installed.lock().unwrap().insert(skill.revision.clone(), environment.clone());
        Ok(environment)
    }

    fn installed(&self, skill: &Skill) -> Option<Arc<Environment>> {
        self.installed.lock().unwrap().get(&skill.revision).cloned()
    }

    /// The paths in the state directory that a worker of this skill and project needs for as long as it runs.
    pub fn required_by_worker(&self, skill: &Skill, project: &str) -> Vec<PathBuf> {
        let environment = self.installed(skill);
        let own = environment.iter().flat_map(|it| it.markers()).chain([skill.snapshot.dir.clone()]);
        own.chain(self.dirs.required_by_worker(&data_owner(skill), project)).collect()
    }

    /// Lets go of the environments of the revisions that are not live, so that they can be deleted.
    pub fn retain(&self, is_live: impl Fn(&str) -> bool) {
        self.installed.lock().unwrap().retain(|revision, _| is_live(revision));
    }

    /// Sets up one process. `project` is `None` for the checks of a new revision, which get a temporary `data_dir`.
    /// `config` is that of the call, if there is one, and says which paths are granted.
    pub async fn launch<'a>(
        &'a self,
        skill: &'a Arc<Skill>,
        project: Option<&'a str>,
        config: Arc<Config>,
    ) -> Result<Launch<'a>, Diagnostic> {
        self.launch_in(self.environment(skill).await?, skill, project, config).await
    }

    /// Sets up a process that has other packages than those of its whole skill, as a script does.
    pub async fn launch_in<'a>(
        &'a self,
        environment: Arc<Environment>,
        skill: &'a Arc<Skill>,
        project: Option<&'a str>,
        config: Arc<Config>,
    ) -> Result<Launch<'a>, Diagnostic> {
        let home = self.dirs.scratch().map_err(cannot_start)?;
        let data_dir = match project {
            Some(project) => self.dirs.data(&data_owner(skill), project).map_err(cannot_start)?,
            None => home.path().into(),
        };
        let toolchain = self.toolchain().await;
        Ok(Launch {
            launcher: self,
            toolchain,
            skill,
            project,
            config,
            environment,
            home,
            data_dir,
            input_dir: None,
            work: None,
            restriction: None,
        })
    }
}

impl Launch<'_> {
    fn work_dir(&self) -> &Path {
        self.work.as_ref().map_or(&self.skill.snapshot.dir, |work| &work.dir)
    }

    pub fn temporary_dir(&self) -> &Path {
        self.home.path()
    }

    /// Gives the process a `data_dir` that only the skill's processes for the same `owner` share.
    pub fn use_data_dir_of(&mut self, owner: &str) -> Result<(), Diagnostic> {
        if let Some(project) = self.project {
            self.data_dir =
                self.launcher.dirs.personal_data(&data_owner(self.skill), project, owner).map_err(cannot_start)?;
        }
        Ok(())
    }

    /// Makes a directory that this process alone can read, and that it cannot write.
    pub fn make_input_dir(&mut self) -> Result<Scratch, Diagnostic> {
        let dir = self.launcher.dirs.scratch().map_err(cannot_start)?;
        self.input_dir = Some(dir.path().into());
        Ok(dir)
    }

    /// Where the process puts the files that the gateway is to store.
    pub fn output_path(&self) -> PathBuf {
        self.home.path().join("output")
    }

    /// The virtual environment or the `node_modules` with the packages that the runners need for this process.
    pub fn support_dir(&self) -> Option<&Path> {
        self.environment.support.as_deref()
    }

    pub fn python(&self) -> Result<PathBuf, Diagnostic> {
        let base = self.toolchain.python.as_ref().map_err(Clone::clone)?;
        Ok(self.environment.venv.own.as_ref().map_or_else(|| base.path.clone(), |venv| venv.join("bin/python")))
    }

    pub fn node(&self) -> Result<PathBuf, Diagnostic> {
        Ok(self.toolchain.node.as_ref().map_err(Clone::clone)?.path.clone())
    }

    /// A command that starts Node, ready to load `file` whether that is JavaScript or TypeScript.
    pub fn node_command(&self, file: &str) -> Result<Command, Diagnostic> {
        let mut command = self.command(self.node()?);
        if let Some(support) = self.support_dir().filter(|_| Language::is_typescript(file)) {
            let hooks = Url::from_file_path(self.launcher.dirs.runners.join("typescript.mjs"));
            command.env("SKILLGATE_TSX", support).args(["--import", hooks.expect("the path is absolute").as_str()]);
        }
        Ok(command)
    }

    /// Looks a program up as the skill's own processes would.
    pub fn find_program(&self, name: &str) -> Result<PathBuf, Diagnostic> {
        match name {
            "python" | "python3" => self.python(),
            "node" => self.node(),
            _ => interpreter::search(name.as_ref(), self.search_path()).ok_or_else(|| {
                Diagnostic::error("missing-program", format!("the program `{name}` is not installed")).hint(format!(
                    "install it in one of {}, or write `./{name}` for a file of the skill",
                    SYSTEM_PATH.join(", ")
                ))
            }),
        }
    }

    /// The program of an installed npm package, which need not be named as the package is.
    pub fn find_program_of_package(&self, package: &str) -> Option<PathBuf> {
        let node_modules = self.environment.node_modules.as_ref().filter(|_| !package.contains(".."))?;
        let manifest = std::fs::read(node_modules.join(package.trim_start_matches('/')).join("package.json")).ok()?;
        let programs = serde_json::from_slice::<serde_json::Value>(&manifest).ok()?["bin"].take();
        let own_name = package.rsplit('/').next()?;
        let only_other = programs.as_object().filter(|it| !it.contains_key(own_name)).and_then(|it| it.keys().next());
        interpreter::search(only_other.map_or(own_name, String::as_str).as_ref(), [node_modules.join(".bin")])
    }

    fn interpreters(&self) -> impl Iterator<Item = &Interpreter> {
        self.toolchain.python.iter().chain(&self.toolchain.node)
    }

    /// The process's `PATH`: its dependencies' programs, then the interpreters, then the system's. The lower
    /// environments come after the interpreters, because their `python` must not be the one that is found.
    fn search_path(&self) -> Vec<PathBuf> {
        let Environment { venv, node_modules, .. } = &*self.environment;
        let installed =
            venv.own.iter().map(|dir| dir.join("bin")).chain(node_modules.iter().map(|dir| dir.join(".bin")));
        let interpreters = self.interpreters().filter_map(|it| it.path.parent().map(Path::to_owned));
        let lower = venv.lower.iter().map(|dir| dir.join("bin"));
        installed.chain(interpreters).chain(lower).chain(SYSTEM_PATH.map(PathBuf::from)).collect()
    }
}

/// The name from which a skill's `data_dir` is derived. Skills with `shared_data` use the first part of their names and
/// a line break, and a collection's members its name after one. No name has a line break, so the three never meet.
fn data_owner(skill: &Skill) -> String {
    match (skill.name.split_once(':').filter(|_| skill.shared_data), &skill.function) {
        (Some((prefix, _)), _) => format!("{prefix}\n"),
        (None, Some(function)) => format!("\n{}", function.collection.name),
        (None, None) => skill.name.clone(),
    }
}

/// The system has refused something, such as room on a disk or another process, which it may well grant later.
pub fn cannot_start(error: io::Error) -> Diagnostic {
    Diagnostic::error("cannot-start", format!("cannot start its process: {error}")).transient()
}
