//! Decides which packages each script of an instruction skill gets, and installs them.
//!
//! The declarations that concern a script are installed together if they can be. If they conflict, or one of them
//! fails, each is installed alone and the script imports from them in order. So a script's own pins always win, and
//! another script's mistake cannot stop it. The operator's base packages are one shared environment, below the rest.

use std::{collections::HashMap, sync::Arc, time::Instant};

use super::{
    Environment, Environments,
    cache::InstalledDir,
    declared::{self, Dependencies, Ecosystem},
    node,
    python::{self, Requirements},
    python_version, script_uses, support,
};
use crate::{
    config::Config,
    skill::{Diagnostic, Language, Skill, Snapshot},
};

/// What an attempt to install one plan gave.
#[derive(Default)]
pub struct ScriptEnvironment {
    pub installed: Arc<Environment>,
    /// Everything that could not be read or installed.
    pub failures: Vec<Diagnostic>,
    /// The failure that keeps the plan's scripts from running, because it is in what they declare themselves.
    pub fatal: Option<Diagnostic>,
    /// A warning for each script whose `requires-python` rules out the gateway's Python.
    pub python_mismatches: Vec<Diagnostic>,
    /// Whether this may lack packages that the plan's scripts do not declare themselves.
    pub is_partial: bool,
}

/// How much of a plan an attempt installs.
#[derive(Clone, Copy, PartialEq)]
pub enum InstallScope {
    Whole,
    /// What the scripts declare themselves. Of the rest, they get what is installed already.
    Own,
}

/// What the scripts of one revision need.
pub struct ScriptPlans {
    /// The skill's `requirements.txt` and `pyproject.toml` at the index `SHARED`, and then each PEP 723 block.
    python: Vec<Result<Requirements, Diagnostic>>,
    node: Result<Dependencies, Diagnostic>,
    base_python: Dependencies,
    base_node: Dependencies,
    plans: Vec<Plan>,
    plan_of_script: HashMap<String, usize>,
}

const SHARED: usize = 0;

/// The needs of one script, or of several that need the same.
#[derive(PartialEq)]
struct Plan {
    /// The Python declarations that apply, as indexes into `ScriptPlans::python`. An earlier one wins.
    python: Vec<usize>,
    /// The one of those that the script cannot run without.
    own_python: Option<usize>,
    needs_node_packages: bool,
    is_typescript: bool,
}

impl ScriptPlans {
    /// Reads every declaration in the skill. This blocks.
    pub fn read(snapshot: &Snapshot, config: &Config) -> Self {
        let (limit, base) = (config.limits.manifest, &config.dependencies.base_packages);
        let (mut python, mut block_of) = (vec![python::read_shared(snapshot, limit)], HashMap::new());
        for script in snapshot.scripts() {
            if let Some(block) = python::read_block(snapshot, script, limit).transpose() {
                block_of.insert(script, python.len());
                python.push(block);
            }
        }
        let read = |script| declared::read_start(snapshot, script, limit).unwrap_or_default();
        let uses = if block_of.is_empty() { HashMap::new() } else { script_uses::find(snapshot, read) };

        let (mut plans, mut plan_of_script) = (Vec::new(), HashMap::new());
        for script in snapshot.scripts() {
            let (own, language) = (block_of.get(script).copied(), Language::of(script));
            let used = script_uses::reachable(&uses, script).into_iter().filter_map(|file| block_of.get(file).copied());
            let mut order: Vec<_> = used.chain([SHARED]).collect();
            if own.is_none() {
                // A script that says nothing of its own needs may count on any package that the skill declares.
                order.extend(Vec::from_iter((0..python.len()).filter(|index| !order.contains(index))));
            }
            let plan = Plan {
                python: order,
                own_python: own.or((language != Some(Language::Node)).then_some(SHARED)),
                needs_node_packages: language != Some(Language::Python),
                is_typescript: Language::is_typescript(script),
            };
            let index = plans.iter().position(|known| *known == plan).unwrap_or(plans.len());
            plans.extend((index == plans.len()).then_some(plan));
            plan_of_script.insert(script.into(), index);
        }
        Self {
            python,
            node: node::read(snapshot, limit),
            base_python: python::from_list(&base.python, "the `dependencies.base_packages.python` setting"),
            base_node: node::from_list(&base.npm, "the `dependencies.base_packages.npm` setting"),
            plans,
            plan_of_script,
        }
    }

    pub fn count(&self) -> usize {
        self.plans.len()
    }

    /// The index of the plan of a script that the snapshot lists.
    pub fn index_of(&self, script: &str) -> usize {
        self.plan_of_script[script]
    }

    /// Whether the plan has anything to install.
    pub fn has_packages(&self, index: usize) -> bool {
        let others = self.node.iter().chain([&self.base_python, &self.base_node]);
        self.plans[index].is_typescript
            || self.readable_python(&self.plans[index]).any(|(_, part)| part.has_packages())
            || others.into_iter().any(|declared| !declared.packages.is_empty())
    }

    /// Whether the plan's scripts declare any package themselves.
    pub fn has_own_packages(&self, index: usize) -> bool {
        let plan = &self.plans[index];
        plan.is_typescript
            || self.readable_python(plan).any(|(part, it)| plan.own_python == Some(part) && it.has_packages())
            || plan.needs_node_packages && self.node.as_ref().is_ok_and(|own| !own.packages.is_empty())
    }

    /// Installs as much of a plan as it can. An install that has failed since `asked_at` is not tried again.
    pub async fn install(
        &self,
        index: usize,
        scope: InstallScope,
        environments: &Environments,
        skill: &Skill,
        asked_at: Instant,
    ) -> ScriptEnvironment {
        let (plan, mut result) = (&self.plans[index], ScriptEnvironment::default());
        let installer = PlanInstaller { environments, skill, asked_at, scope };
        let mut installed = Environment::default();
        // A Node script gets its own language's packages first, so that it can run while Python's are under way.
        let is_node = plan.own_python.is_none();
        let mut node_modules = if is_node { self.install_node(plan, &installer, &mut result).await } else { None };
        for dir in self.install_python(plan, &installer, &mut result).await {
            installed.add_venv(dir);
        }
        match installer.install_if(false, &self.base_python).await {
            Ok(base) => base.into_iter().for_each(|dir| installed.add_lower_venv(dir)),
            Err(failure) => result.fail(failure, false),
        }
        if !is_node {
            node_modules = self.install_node(plan, &installer, &mut result).await;
        }
        if let Some(dir) = node_modules {
            installed.add_node_modules(dir);
        }
        if plan.is_typescript {
            match installer.install(&support::for_typescript_script()).await {
                Ok(tsx) => tsx.into_iter().for_each(|dir| installed.add_support(dir, Ecosystem::Node)),
                Err(failure) => result.fail(failure, true),
            }
        }
        let own = plan.own_python.and_then(|own| self.python[own].as_ref().ok());
        for required in own.into_iter().flat_map(|own| &own.python_versions) {
            let version = environments.python_version().await;
            result.python_mismatches.extend(version.and_then(|version| python_version::check(required, version)));
        }
        ScriptEnvironment { installed: installed.into(), is_partial: scope == InstallScope::Own, ..result }
    }

    /// Returns the virtual environments of the skill's own declarations, in the order in which they win.
    async fn install_python(
        &self,
        plan: &Plan,
        installer: &PlanInstaller<'_>,
        result: &mut ScriptEnvironment,
    ) -> Vec<Arc<InstalledDir>> {
        for &index in &plan.python {
            if let Err(failure) = &self.python[index] {
                result.fail(failure.clone(), plan.own_python == Some(index));
            }
        }
        let together = Requirements::merge(self.readable_python(plan).map(|(_, part)| part));
        match installer.install_if(false, &together.into_dependencies()).await {
            Ok(dir) if dir.is_some() || installer.scope == InstallScope::Whole => return Vec::from_iter(dir),
            _ => {}
        }
        let mut dirs = Vec::new();
        for (index, part) in self.readable_python(plan) {
            // A block that stands alone still gets its packages from where the skill's own files say.
            let sources = self.python[SHARED].as_ref().ok().filter(|_| index != SHARED).map(Requirements::sources);
            let alone = Requirements::merge(sources.iter().chain([part])).into_dependencies();
            match installer.install_if(plan.own_python == Some(index), &alone).await {
                Ok(dir) => dirs.extend(dir),
                Err(failure) => result.fail(failure, plan.own_python == Some(index)),
            }
        }
        dirs
    }

    /// npm gives each package the versions that it needs, so the base packages can join the skill's in one install.
    async fn install_node(
        &self,
        plan: &Plan,
        installer: &PlanInstaller<'_>,
        result: &mut ScriptEnvironment,
    ) -> Option<Arc<InstalledDir>> {
        let own = match &self.node {
            Ok(own) => own,
            Err(failure) => {
                result.fail(failure.clone(), plan.needs_node_packages);
                return None;
            }
        };
        let is_all_own = plan.needs_node_packages && self.base_node.packages.is_empty();
        let failure = match installer.install_if(is_all_own, &node::with_base(own, &self.base_node)).await {
            Ok(dir) if dir.is_some() || installer.scope == InstallScope::Whole => return dir,
            together => together.err(),
        };
        let alone = installer.install_if(plan.needs_node_packages, own).await;
        match &alone {
            Ok(_) => failure.into_iter().for_each(|failure| result.fail(failure, false)),
            Err(own_failure) => result.fail(own_failure.clone(), plan.needs_node_packages),
        }
        alone.ok().flatten()
    }

    fn readable_python<'a>(&'a self, plan: &'a Plan) -> impl Iterator<Item = (usize, &'a Requirements)> {
        plan.python.iter().filter_map(|&index| Some((index, self.python[index].as_ref().ok()?)))
    }
}

impl ScriptEnvironment {
    fn fail(&mut self, failure: Diagnostic, is_fatal: bool) {
        if is_fatal {
            self.fatal.get_or_insert_with(|| failure.clone());
        }
        self.failures.push(failure);
    }
}

struct PlanInstaller<'a> {
    environments: &'a Environments,
    skill: &'a Skill,
    asked_at: Instant,
    scope: InstallScope,
}

impl PlanInstaller<'_> {
    /// Installs packages that are within the scope. Others are returned only if they are installed already.
    async fn install_if(&self, is_own: bool, declared: &Dependencies) -> Result<Option<Arc<InstalledDir>>, Diagnostic> {
        if is_own || self.scope == InstallScope::Whole { self.install(declared).await } else { Ok(self.find(declared)) }
    }

    fn find(&self, declared: &Dependencies) -> Option<Arc<InstalledDir>> {
        let interpreter =
            self.environments.interpreter(declared.ecosystem).ok().filter(|_| !declared.packages.is_empty())?;
        let key = declared.key(&interpreter.path, &self.skill.snapshot);
        let state = self.environments.states.lock().unwrap().get(&key)?.clone();
        state.try_lock().ok()?.installed.upgrade().filter(|dir| dir.is_intact())
    }

    async fn install(&self, declared: &Dependencies) -> Result<Option<Arc<InstalledDir>>, Diagnostic> {
        Box::pin(self.environments.install_declared(self.skill, declared, self.asked_at)).await
    }
}
