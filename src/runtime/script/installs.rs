//! Installs the packages of scripts while their skills already serve, and lets a call wait for those that it needs.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use tokio::{
    sync::{OnceCell, Semaphore, watch},
    time::sleep,
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    envelope::{Code, Failure},
    runtime::{
        environment::{CONCURRENT_INSTALLS, InstallScope, ScriptEnvironment, ScriptPlans},
        launch::Launcher,
    },
    skill::{Diagnostic, Skill},
    task::blocking,
};

const RETRY_AFTER: Duration = Duration::from_secs(5);
pub const PARTIAL_NOTE: &str = "Packages that the script does not declare itself are still being installed, so it ran \
                                without them. If it missed one, try again shortly.";

pub struct Installs {
    launcher: Arc<Launcher>,
    by_revision: Mutex<HashMap<String, Arc<OnceCell<RevisionInstalls>>>>,
    /// Bounds the installs that nobody is waiting for. It leaves one of the installer's places free, so that a call or
    /// a skill that cannot serve without its packages does not queue behind a whole mount of new skills.
    unhurried: Semaphore,
}

struct RevisionInstalls {
    plans: Arc<ScriptPlans>,
    /// The install of each plan, in the order of the plans.
    installs: Vec<Install>,
    /// The installs of only what the scripts declare themselves. They serve while those of the whole plans are slow.
    own_installs: Vec<Install>,
}

/// An install runs on a task of its own, so that it goes on when a call stops waiting for it.
#[derive(Default)]
struct Install {
    /// What the last attempt that has ended gave.
    result: watch::Sender<Option<Arc<ScriptEnvironment>>>,
    /// The attempt that is under way, or else the last one. It is stopped when its revision is dropped.
    task: Mutex<Option<InstallTask>>,
}

struct InstallTask {
    /// Closes when the attempt has ended.
    running: watch::Receiver<()>,
    /// Whether a call has waited for this attempt in vain. Later calls then wait only for their own packages.
    is_overdue: bool,
    _task: AbortOnDropHandle<()>,
}

impl Installs {
    pub fn new(launcher: Arc<Launcher>) -> Self {
        Self { launcher, by_revision: Mutex::default(), unhurried: Semaphore::new(CONCURRENT_INSTALLS - 1) }
    }

    /// Installs whatever the skill's scripts still lack. Returns warnings, since the skill's text serves without them.
    pub async fn install_all(&self, skill: &Arc<Skill>) -> Vec<Diagnostic> {
        let (asked_at, entry) = (Instant::now(), self.entry(skill));
        let revision = self.read(&entry, skill).await;
        let mut warnings = Vec::new();
        for (index, install) in revision.installs.iter().enumerate() {
            let environment = match install.latest().filter(|it| it.failures.is_empty()) {
                Some(environment) => environment,
                None => {
                    let has_work = revision.plans.has_packages(index);
                    let _permit = if has_work { self.unhurried.acquire().await.ok() } else { None };
                    self.attempt(revision, index, InstallScope::Whole, skill, asked_at).await
                }
            };
            for found in environment.failures.iter().chain(&environment.python_mismatches) {
                let warning = found.clone().into_warning();
                if !warnings.contains(&warning) {
                    warnings.push(warning);
                }
            }
        }
        warnings
    }

    /// The environment of one script. If that cannot run the script yet, this starts or joins an install, and waits for
    /// it for `dependencies.install_wait`. After that, the packages that the script declares itself are enough.
    pub async fn wait_for(&self, skill: &Arc<Skill>, script: &str) -> Result<Arc<ScriptEnvironment>, Failure> {
        let entry = self.entry(skill);
        let revision = self.read(&entry, skill).await;
        let index = revision.plans.index_of(script);
        if let Some(environment) = revision.installs[index].latest().filter(|it| it.fatal.is_none()) {
            return Ok(environment);
        }
        let (install, wait) = (&revision.installs[index], self.launcher.config.dependencies.install_wait);
        let attempt = |scope| self.attempt(revision, index, scope, skill, Instant::now());
        let own = async {
            let patience = if install.is_overdue() { Duration::ZERO } else { wait };
            // Most installs end within half of the wait, and those are spared a second one.
            let start_late = async {
                sleep(patience / 2).await;
                attempt(InstallScope::Own).await
            };
            tokio::join!(start_late, sleep(patience)).0
        };
        let environment = tokio::select! {
            biased;
            whole = attempt(InstallScope::Whole) => whole,
            own = own, if revision.plans.has_packages(index) => {
                install.task.lock().unwrap().iter_mut().for_each(|task| task.is_overdue = true);
                own
            }
            () = sleep(wait), if revision.plans.has_own_packages(index) => {
                let message = "The script's packages are still being installed, so it did not run. Try again shortly.";
                return Err(Failure::new(Code::SkillUnavailable, message).retryable(true).with_retry_after(RETRY_AFTER));
            }
        };
        match &environment.fatal {
            Some(failure) => {
                Err(Failure::new(Code::SkillUnavailable, format!("The script cannot start: {}.", failure.message)))
            }
            None => Ok(environment),
        }
    }

    /// Stops the installs of the revisions that are not live, and lets go of their environments.
    pub fn retain(&self, live_revisions: &HashSet<String>) {
        self.by_revision.lock().unwrap().retain(|revision, _| live_revisions.contains(revision));
    }

    fn entry(&self, skill: &Skill) -> Arc<OnceCell<RevisionInstalls>> {
        self.by_revision.lock().unwrap().entry(skill.revision.clone()).or_default().clone()
    }

    /// Reads what the revision's scripts declare, unless that has been done.
    async fn read<'a>(&self, entry: &'a OnceCell<RevisionInstalls>, skill: &Skill) -> &'a RevisionInstalls {
        let read = async || {
            let (snapshot, config) = (skill.snapshot.clone(), self.launcher.config.clone());
            let plans = blocking(move || ScriptPlans::read(&snapshot, &config)).await;
            let [installs, own_installs] = [(); 2].map(|()| (0..plans.count()).map(|_| Install::default()).collect());
            RevisionInstalls { installs, own_installs, plans: plans.into() }
        };
        entry.get_or_init(read).await
    }

    /// Waits for the attempt that is under way, or else for a new one. A new one does not repeat an install that has
    /// failed since `asked_at`.
    async fn attempt(
        &self,
        revision: &RevisionInstalls,
        index: usize,
        scope: InstallScope,
        skill: &Arc<Skill>,
        asked_at: Instant,
    ) -> Arc<ScriptEnvironment> {
        let install = match scope {
            InstallScope::Whole => &revision.installs[index],
            InstallScope::Own => &revision.own_installs[index],
        };
        let start = || {
            let (launcher, plans, skill) = (self.launcher.clone(), revision.plans.clone(), skill.clone());
            let (result, (is_running, running)) = (install.result.clone(), watch::channel(()));
            let task = tokio::spawn(async move {
                let environments = &launcher.toolchain().await.environments;
                result.send_replace(Some(plans.install(index, scope, environments, &skill, asked_at).await.into()));
                drop(is_running);
            });
            InstallTask { running, is_overdue: false, _task: AbortOnDropHandle::new(task) }
        };
        let mut running = {
            let mut task = install.task.lock().unwrap();
            task.take_if(|attempt| attempt.running.has_changed().is_err());
            task.get_or_insert_with(start).running.clone()
        };
        _ = running.changed().await;
        install.result.borrow().clone().expect("only a panic ends an install without a result")
    }
}

impl Install {
    fn is_overdue(&self) -> bool {
        self.task.lock().unwrap().as_ref().is_some_and(|task| task.is_overdue && task.running.has_changed().is_ok())
    }

    /// The last result, unless someone has deleted its packages since.
    fn latest(&self) -> Option<Arc<ScriptEnvironment>> {
        self.result.borrow().clone().filter(|environment| environment.installed.is_intact())
    }
}
