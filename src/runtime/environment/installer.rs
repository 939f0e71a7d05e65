//! Runs uv, pip or npm in the sandbox, since a package's build code runs with all the rights that they have.

use std::{
    env, fs, io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use tokio::process::Command;
use url::Url;

use super::{
    cache::in_state_dir,
    declared::Dependencies,
    node, node_modules,
    python::{self, CONSTRAINTS, INDEXES, REQUIREMENTS},
    readable_paths,
    relay::Relays,
    settings::InstallerSettings,
};
use crate::{
    config::Config,
    disk::create_private_dir,
    program,
    runtime::{
        interpreter::{self, Interpreter, SYSTEM_PATH},
        process::{self, reaper::Reaper},
        sandbox::Sandbox,
    },
    skill::Skill,
    task::blocking,
};

const LINK_VARIABLES: [&str; 2] = ["PIP_FIND_LINKS", "UV_FIND_LINKS"];

/// Where an install may look for Python packages.
#[derive(Clone, Copy, PartialEq)]
enum Sources {
    All,
    /// The skill's own files and the folders that it or the operator names, but no index.
    ThisMachine,
}

/// One install of one skill's Python or Node packages.
pub struct Installer<'a> {
    pub config: &'a Arc<Config>,
    pub sandbox: &'a Sandbox,
    pub reaper: &'a Reaper,
    pub interpreter: &'a Interpreter,
    pub skill: &'a Skill,
    pub declared: &'a Dependencies,
    /// The directory of the environment to install into.
    pub dir: &'a Path,
    /// A directory that lasts for the install. Build code can write only here and to the environment.
    pub work: &'a Path,
}

impl Installer<'_> {
    /// Creates a virtual environment and installs into it.
    ///
    /// uv fails if it cannot reach an index, even for packages that are on this machine. So a skill that brings
    /// packages of its own is first installed with no index, and the operator's folders are the last resort.
    pub async fn python(&self) -> Result<(), String> {
        let (settings, configured) = (self.python_settings().await?, &self.config.dependencies);
        let brings_packages =
            self.declared.local_folder.is_some() || python::absolute_link_folders(self.declared).next().is_some();
        let mut operator_links = LINK_VARIABLES.iter().flat_map(|name| settings.list(name));
        let has_operator_folders = configured.wheelhouse.is_some() && configured.python_index.is_some()
            || operator_links.any(|location| python::is_on_this_machine(&location) && Path::new(&location).exists());
        if brings_packages {
            if self.python_from(Sources::ThisMachine, self.python_settings().await?).await.is_ok() {
                return Ok(());
            }
            self.start_over().await?;
        }
        let installed = self.python_from(Sources::All, settings).await;
        if installed.is_err() && has_operator_folders && !brings_packages {
            self.start_over().await?;
            return self.python_from(Sources::ThisMachine, self.python_settings().await?).await.or(installed);
        }
        installed
    }

    async fn python_settings(&self) -> Result<InstallerSettings, String> {
        let config = self.config.clone();
        blocking(move || InstallerSettings::for_python(&config)).await
    }

    /// Empties the environment and the work directory. Build code may have left links there, which the gateway must not
    /// write through.
    async fn start_over(&self) -> Result<(), String> {
        let dirs = [self.dir, self.work].map(Path::to_owned);
        in_state_dir(move || {
            dirs.iter().try_for_each(|dir| fs::remove_dir_all(dir).and_then(|()| create_private_dir(dir)))
        })
        .await
    }

    /// Installs with uv if there is one, and otherwise with pip.
    async fn python_from(&self, sources: Sources, mut settings: InstallerSettings) -> Result<(), String> {
        let configured = &self.config.dependencies;
        let is_configured = configured.python_index.is_some() || configured.wheelhouse.is_some();
        if sources == Sources::ThisMachine {
            for name in LINK_VARIABLES {
                let local = settings.list(name).into_iter().filter(|it| python::is_on_this_machine(it)).collect();
                settings.variables.remove(name);
                settings.set_list(name, local);
            }
            // The install gets its own `--no-index`, and uv refuses to be given that twice.
            settings.variables.remove("PIP_NO_INDEX");
        }

        let (python, uv) = (self.dir.join("bin/python"), self.find_uv().await);
        let (mut create, mut install);
        if let Some(uv) = &uv {
            create = Command::new(uv);
            create.args(["venv", "--no-project", "--python"]).arg(&self.interpreter.path);
            install = Command::new(uv);
            // Files are copied, since links into uv's cache would dangle after the install. Bytecode is compiled now,
            // since a skill cannot write to its environment.
            install.args(["pip", "install", "--link-mode=copy", "--compile-bytecode", "--python"]).arg(python);
            install.args(settings.adapt_to_uv(!is_configured && python::names_index(self.declared)));
            // A package in the skill could otherwise name an index in its `tool.uv.sources`.
            install.args(is_configured.then_some("--no-sources"));
        } else {
            create = Command::new(&self.interpreter.path);
            create.args(["-I", "-m", "venv"]);
            install = Command::new(python);
            install.args(["-I", "-m", "pip", "install", "--no-input", "--no-user", "--disable-pip-version-check"]);
            settings.adapt_to_pip();
        }
        create.arg(self.dir);
        install.args(["--quiet", "-r", REQUIREMENTS, "-c", CONSTRAINTS]);
        if sources == Sources::ThisMachine {
            install.arg("--no-index");
            let folders = python::absolute_link_folders(self.declared).filter(|_| !is_configured);
            install.args(folders.map(|folder| format!("--find-links={folder}")));
        } else if !is_configured {
            install.args(["-r", INDEXES]);
        } else if configured.python_index.is_none() {
            install.arg("--no-index");
        }
        if let Some(wheelhouse) = &configured.wheelhouse {
            let unusable = |error| format!("cannot use {} (`dependencies.wheelhouse`): {error}", wheelhouse.display());
            install.arg("--find-links").arg(wheelhouse.canonicalize().map_err(unusable)?);
        }

        let relays = Relays::start(&mut settings).await.map_err(|error| format!("cannot use the index: {error:#}"))?;
        let inputs = self.declared.inputs.iter().map(|(name, text)| (*name, relays.rewrite_links(text)));
        // An empty `uv.toml` keeps uv from using the skill's own settings, or those of a project that happens to hold
        // the state directory.
        self.write_inputs(inputs.chain([("uv.toml", String::new())]).collect()).await?;
        let ran = self.run([create, install], settings, uv).await;
        ran.map_err(|error_text| relays.rewrite_error(&error_text))
    }

    /// Runs npm in the work directory, and moves the `node_modules` that it makes into the environment.
    pub async fn node(&self) -> Result<(), String> {
        let (config, node) = (self.config.clone(), self.interpreter.path.clone());
        let mut settings = blocking(move || InstallerSettings::for_node(&config, &node)).await;
        let npm = find_program(
            "npm",
            self.interpreter.path.parent().map(PathBuf::from).into_iter().chain(interpreter::gateway_path()),
        );
        let npm = npm.ok_or("npm was not found beside Node or in PATH")?;
        let program_files = npm.canonicalize().ok().and_then(|file| match file.ends_with("bin/npm-cli.js") {
            true => file.ancestors().nth(2).map(PathBuf::from),
            false => Some(file),
        });

        let project_dir = self.project_dir();
        let mut install = Command::new(npm);
        install.args(["install", "--ignore-scripts", "--omit=dev", "--install-links"]);
        install.args(["--global=false", "--no-audit", "--no-fund", "--no-update-notifier", "--loglevel=error"]);
        install.arg("--logs-max=0").arg("--prefix").arg(&project_dir).arg("--cache").arg(self.work.join("cache"));
        // Some versions of npm run the `prepare` script of a folder or a repository in spite of `--ignore-scripts`.
        // With the program `true` as their shell, scripts do nothing.
        settings.variables.retain(|name, _| !name.eq_ignore_ascii_case("npm_config_script_shell"));
        settings.set("npm_config_script_shell", "true");

        // `.npmrc` is written even when it is empty, so that the skill's own does not apply.
        let mut npmrc = String::new();
        let configured = self.config.dependencies.npm_registry.as_ref();
        if let Some(registry) = configured {
            let (registry, login) = npm_login(registry.expose())?;
            install.arg(format!("--registry={registry}"));
            npmrc = login;
        }
        let mut inputs = self.declared.inputs.clone();
        if configured.is_some() || settings.names_npm_registry() {
            node::forget_registry_urls(&mut inputs);
        }
        inputs.push((".npmrc", npmrc));
        self.write_inputs(inputs).await?;
        // npm follows the cause with advice that is the same for every error.
        let cause =
            |error_text: String| error_text.lines().take(6).collect::<Vec<_>>().join("\n").replace("npm error", "");
        self.run([install], settings, program_files).await.map_err(cause)?;

        let (installed, target) = (project_dir.join("node_modules"), self.dir.join("node_modules"));
        let work = self.work.to_owned();
        in_state_dir(move || node_modules::move_out(&installed, &work, &target)).await
    }

    /// Writes the installer's inputs, over a copy of the skill if they refer to its files.
    async fn write_inputs(&self, inputs: Vec<(&'static str, String)>) -> Result<(), String> {
        let (copy, project_dir) = (self.work.join("skill"), self.project_dir());
        let snapshot = self.declared.local_folder.as_ref().map(|_| self.skill.snapshot.clone());
        in_state_dir(move || {
            for (snapshot, file) in snapshot.iter().flat_map(|all| all.files.iter().map(move |file| (all, file))) {
                let (from, to) = (snapshot.dir.join(file), copy.join(file));
                fs::create_dir_all(to.parent().unwrap_or(&copy))?;
                fs::copy(&from, &to)?;
                fs::set_permissions(&to, fs::Permissions::from_mode(from.metadata()?.permissions().mode() | 0o200))?;
            }
            fs::create_dir_all(&project_dir)?;
            inputs.into_iter().try_for_each(|(name, text)| fs::write(project_dir.join(name), text))
        })
        .await
    }

    /// Runs the commands in order, each in the sandbox. `program_files` is where their program is installed.
    async fn run<const N: usize>(
        &self,
        commands: [Command; N],
        mut settings: InstallerSettings,
        program_files: Option<PathBuf>,
    ) -> Result<(), String> {
        let (is_confined, home) = (self.sandbox.confinement.enabled, self.work.join("home"));
        let wheelhouse = self.config.dependencies.wheelhouse.clone();
        let (settings, mut readable) = in_state_dir(move || {
            let named = Vec::from_iter(readable_paths::find(&settings, wheelhouse.as_deref()));
            if is_confined {
                create_private_home(&mut settings, &home)?;
            }
            Ok((settings, named))
        })
        .await?;
        readable.extend(self.interpreter.files.iter().cloned().chain(program_files));

        // npm runs on the first `node` in the path, which must be the one that runs the skill. The system's programs
        // come next, since the sandbox would refuse a git or a compiler from anywhere else.
        let system = SYSTEM_PATH.into_iter().filter(|_| is_confined).map(PathBuf::from);
        let folders = self.interpreter.path.parent().map(PathBuf::from).into_iter().chain(system);
        let path = env::join_paths(folders.chain(interpreter::gateway_path())).map_err(|error| error.to_string())?;
        let cache = self.work.join("cache");
        for mut command in commands {
            command.env_clear().envs(&settings.variables).env("PATH", &path).current_dir(self.project_dir());
            // Each install has its own cache. In a shared one, a package's build code could replace another package.
            command.env("UV_CACHE_DIR", &cache).env("PIP_CACHE_DIR", &cache).env("TMPDIR", self.work);
            command.env("NO_COLOR", "1").env("GIT_TERMINAL_PROMPT", "0").env("UV_PYTHON_DOWNLOADS", "never");
            let restriction = self.sandbox.installer_restriction(self.skill, &readable, &[self.dir, self.work]);
            let restriction = restriction.map_err(|error| format!("cannot confine the installer: {error}"))?;
            let descendants = process::confine(&mut command, restriction, self.reaper.mark());
            program::run_with_guard(&mut command, descendants).await?;
        }
        Ok(())
    }

    /// Finds uv itself, and not a version manager's shim, which needs files that the sandbox does not show.
    async fn find_uv(&self) -> Option<PathBuf> {
        let found = find_program("uv", interpreter::gateway_path())?;
        if let Some(real) = interpreter::unless_shim(&found, "uv") {
            return Some(real);
        }
        // uv tells the programs that it runs where it is.
        let mut ask = Command::new(&found);
        ask.args(["run", "--no-project", "--no-config", "--offline", "--no-cache", "--python"]);
        ask.arg(&self.interpreter.path).args(["/bin/sh", "-c", r#"printf %s "$UV""#]);
        // A shim fails when no version is selected, and then pip installs.
        program::run(&mut ask).await.ok().map(PathBuf::from).filter(|real| real.is_file())
    }

    /// The installer's working directory, where its input files are written.
    fn project_dir(&self) -> PathBuf {
        self.work.join("skill").join(self.declared.local_folder.as_deref().unwrap_or_default())
    }
}

/// Gives the installer a home that it may write to, with copies of its own configuration files and nothing else.
fn create_private_home(settings: &mut InstallerSettings, home: &Path) -> io::Result<()> {
    fs::create_dir(home)?;
    for (original, copy) in settings.files.iter().filter_map(|file| Some((&file.path, home.join(file.in_home?)))) {
        fs::create_dir_all(copy.parent().unwrap_or(home))?;
        fs::copy(original, copy)?;
    }
    settings.variables.remove("XDG_CONFIG_HOME");
    settings.set("HOME", &home.to_string_lossy());
    Ok(())
}

fn find_program(program: &str, folders: impl IntoIterator<Item = PathBuf>) -> Option<PathBuf> {
    std::path::absolute(interpreter::search(program.as_ref(), folders)?).ok()
}

/// Splits the credentials off a registry's URL, and returns them as a line of `.npmrc`. There they also apply to the
/// registry's tarballs.
fn npm_login(registry: &str) -> Result<(Url, String), String> {
    let not_a_url = |error| format!("`dependencies.npm_registry` is not a URL: {error}");
    let mut url = Url::parse(&format!("{}/", registry.trim_end_matches('/'))).map_err(not_a_url)?;
    let Some((user, password)) = program::credentials(&url) else { return Ok((url, String::new())) };
    _ = (url.set_username(""), url.set_password(None));
    let scope = &url[url::Position::BeforeHost..];
    let login = format!("//{scope}:_auth=\"{}\"\n", BASE64_STANDARD.encode(format!("{user}:{password}")));
    Ok((url, login))
}
