//! The types that describe a loaded skill, whichever layout its manifest has.

mod function;
mod mcp_server;
mod pipeline;
mod run;
mod sensitive_path;
mod snapshot;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

pub use self::{
    function::{Collection, Function, RemoteTarget, WorkerGroup, WorkerUse},
    mcp_server::{McpServer, McpTransport, MirroredArgument, SessionScope},
    pipeline::{INPUT, Pipeline, Step},
    run::{HttpRequest, Prompt, Run},
    sensitive_path::SensitivePath,
    snapshot::{Language, Snapshot, SnapshotLibraries, is_cases_name},
};
use crate::{
    schema::{OutputSchema, Parameters},
    template::{RuleExpression, rule::ReadPath},
};

/// One revision of a skill. It never changes once loaded.
#[derive(Debug, Clone)]
pub struct Skill {
    pub name: String,
    /// The name in the form that every provider accepts.
    pub tool_name: String,
    pub version: Option<String>,
    /// A hash of the skill's files, its name and any definition that it came from. It is empty for a built-in, which
    /// has no files.
    pub revision: String,
    pub description: String,
    pub parameters: Arc<Parameters>,
    pub output: Option<Arc<OutputSchema>>,
    pub kind: Kind,
    pub timeout: Option<Duration>,
    pub retries: Option<u32>,
    pub cache: Option<Duration>,
    /// The number that `concurrency` states, if it states one.
    pub concurrency: Option<usize>,
    /// The arguments under `concurrency.by`. Calls that agree on all of them are for one *entity*, and run in order.
    pub ordered_by: Vec<String>,
    /// How many calls one worker serves at once. It is 1 for a skill that has no workers.
    pub calls_per_worker: usize,
    /// The upstreams that the skill talks to, sorted.
    pub depends_on: Vec<String>,
    pub idempotency: Idempotency,
    /// Whether every call needs an approval.
    pub confirmation_required: bool,
    /// The condition under which a call needs one, where `confirmation_required` in the manifest is not a flag.
    pub confirmation_when: Option<Arc<RuleExpression>>,
    pub result_chars: Option<usize>,
    pub tags: Vec<String>,
    pub cost: Level,
    pub risk: Level,
    pub applicable_scenes: Vec<String>,
    pub negative_examples: Vec<String>,
    pub trigger_keywords: Vec<String>,
    pub requires_entities: Vec<String>,
    pub requires_state: Vec<String>,
    pub ignored_lints: Vec<String>,
    /// The names of all the secrets that the skill declares.
    pub secrets: Vec<String>,
    /// Those of `secrets` without which the skill still serves.
    pub optional_secrets: Vec<OptionalSecret>,
    pub permissions: Permissions,
    /// Whether the skill shares one `data_dir` with the others that set this and have the same first part of the name.
    pub shared_data: bool,
    pub run: Run,
    /// Set for a member of a collection, whose `run` names the module, the server or the service.
    pub function: Option<Function>,
    pub links: Links,
    pub snapshot: Arc<Snapshot>,
}

impl Skill {
    pub const DEFAULT_PERMISSIONS: Permissions = Permissions { network: true, read: Vec::new(), write: Vec::new() };

    /// Creates a skill that has the default for every optional key, and no revision or files yet.
    pub fn new(name: &str, description: &str, parameters: Parameters, run: Run) -> Self {
        Self {
            name: name.into(),
            tool_name: super::tool_name(name),
            version: None,
            revision: String::new(),
            description: description.into(),
            parameters: Arc::new(parameters),
            output: None,
            kind: Kind::Unstated,
            timeout: None,
            retries: None,
            cache: None,
            concurrency: None,
            ordered_by: Vec::new(),
            calls_per_worker: 1,
            depends_on: Vec::new(),
            idempotency: Idempotency::Optional,
            confirmation_required: false,
            confirmation_when: None,
            result_chars: None,
            tags: Vec::new(),
            cost: Level::Low,
            risk: Level::Low,
            applicable_scenes: Vec::new(),
            negative_examples: Vec::new(),
            trigger_keywords: Vec::new(),
            requires_entities: Vec::new(),
            requires_state: Vec::new(),
            ignored_lints: Vec::new(),
            secrets: Vec::new(),
            optional_secrets: Vec::new(),
            permissions: Self::DEFAULT_PERMISSIONS,
            shared_data: false,
            run,
            function: None,
            links: Links::default(),
            snapshot: Arc::default(),
        }
    }

    pub fn is_possible_write(&self) -> bool {
        self.kind != Kind::Read
    }

    /// Whether its manifest asks for an approval of all its calls, or of some.
    pub fn may_ask_for_approval(&self) -> bool {
        self.confirmation_required || self.confirmation_when.is_some()
    }

    /// Whether a rule's path names a parameter that the skill does not have. The rules of a package also see the
    /// arguments of its scripts' calls, and so may ask whether one of those is there.
    pub fn lacks(&self, path: &ReadPath) -> bool {
        let may_be_a_scripts = path.is_optional && matches!(self.run, Run::Instructions(_));
        !may_be_a_scripts && path.parameter().is_some_and(|names| self.parameters.lacks_path(names))
    }

    /// The schema of a call's data. An instruction skill's data is its text, which its `output` does not describe.
    pub fn data_schema(&self) -> Option<&OutputSchema> {
        self.output.as_deref().filter(|_| !matches!(self.run, Run::Instructions(_)))
    }

    /// The same, if MCP clients are told of it. Revisions before 2026-07-28 allow only an object there.
    pub fn listed_output(&self) -> Option<&OutputSchema> {
        self.data_schema().filter(|output| output.schema()["type"] == "object")
    }

    /// Whether this is one of the gateway's own tools, which have no files and so no revision.
    pub fn is_builtin(&self) -> bool {
        matches!(self.run, Run::Builtin)
    }

    /// The limit on all of the skill's calls that follows from its manifest, if any. A declared write that says nothing
    /// of its `concurrency` runs one call at a time.
    pub fn concurrency_limit(&self) -> Option<usize> {
        self.concurrency.or((self.kind == Kind::Write && self.ordered_by.is_empty()).then_some(1))
    }

    pub fn runs_in_workers(&self) -> bool {
        self.entry().is_some()
    }

    /// What the skill's workers import, if it has workers.
    pub fn entry(&self) -> Option<&Path> {
        if let Run::Python(entry) | Run::Node(entry) = &self.run { Some(entry) } else { None }
    }

    /// The group of a collection's members whose workers this skill shares.
    pub fn worker_group(&self) -> Option<&WorkerGroup> {
        self.function.as_ref().map(|function| &*function.workers)
    }

    /// Skills that have the same id share their workers.
    pub fn workers_id(&self) -> &str {
        self.worker_group().map_or(&self.revision, |group| &group.id)
    }

    /// The most calls that one of the skill's workers serves at once, of all the skills that share it.
    pub fn worker_places(&self) -> usize {
        self.worker_group().map_or(self.calls_per_worker, |group| group.places.max(1))
    }

    pub fn worker_use(&self) -> WorkerUse {
        WorkerUse { concurrency: self.concurrency, calls_per_worker: self.calls_per_worker }
    }

    pub fn pipeline(&self) -> Option<&Pipeline> {
        if let Run::Pipeline(pipeline) = &self.run { Some(pipeline) } else { None }
    }

    pub fn prompt(&self) -> Option<&Prompt> {
        if let Run::Prompt(prompt) = &self.run { Some(prompt) } else { None }
    }

    /// Whether it serves only while the configuration grants it a secret or a model.
    pub fn needs_grants(&self) -> bool {
        !self.secrets.is_empty() || self.prompt().is_some()
    }

    /// The file beside the manifest that holds the skill's eval cases. A single-file skill has none.
    pub fn cases_file(&self) -> Option<&str> {
        self.snapshot.files.iter().map(String::as_str).find(|file| self.snapshot.files.len() > 1 && is_cases_name(file))
    }

    /// The upstreams that the skill itself talks to. A pipeline has none, because its steps do the talking.
    pub fn own_upstreams(&self) -> &[String] {
        if self.pipeline().is_some() { &[] } else { &self.depends_on }
    }

    /// The names of the arguments that nothing may store.
    pub fn sensitive_names(&self) -> impl Iterator<Item = &String> {
        self.parameters.sensitive_names().iter().chain(&self.links.sensitive_names)
    }

    /// A sensitive value need not have a name, as when the items of a list are marked.
    pub fn has_sensitive_arguments(&self) -> bool {
        let Links { sensitive_names, sensitive_arguments, .. } = &self.links;
        self.parameters.has_sensitive() || !sensitive_names.is_empty() || !sensitive_arguments.is_empty()
    }

    /// Masks the sensitive arguments, and returns the text of what it replaced.
    pub fn mask(&self, arguments: &mut Value) -> Vec<String> {
        let mut found = self.parameters.mask(arguments);
        found.extend(self.links.sensitive_arguments.iter().flat_map(|path| path.mask(arguments)));
        found
    }
}

/// What a pipeline takes from its steps, and from their steps in turn. It is empty for any other skill.
#[derive(Debug, Clone, Default)]
pub struct Links {
    /// The pipeline as it was loaded, from which it is linked again when a step changes.
    pub unlinked: Option<Arc<Skill>>,
    /// The revision of each skill that the pipeline calls, by the skill's name.
    pub revisions: BTreeMap<String, String>,
    /// The names of the steps' `x-sensitive` arguments, and of the pipeline's own arguments that reach those.
    pub sensitive_names: BTreeSet<String>,
    /// The parts of the pipeline's arguments that reach a step's `x-sensitive` argument.
    pub sensitive_arguments: Vec<SensitivePath>,
    /// The parts of each step's envelope that reach a later step's `x-sensitive` argument, by the step's alias.
    pub sensitive_results: BTreeMap<String, Vec<SensitivePath>>,
    /// How many levels of calls there are below the pipeline.
    pub depth: usize,
}

/// A secret that a package declares in another agent's way. Such a package's text is of use without it.
#[derive(Debug, Clone)]
pub struct OptionalSecret {
    pub name: String,
    /// This is false if the package itself calls the secret optional.
    pub warns_if_missing: bool,
}

/// What `readonly` says.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Read,
    Write,
    Unstated,
}

/// Whether a call needs an idempotency key. The default is `Required` for a write, and `Optional` otherwise.
#[derive(Debug, Clone, PartialEq)]
pub enum Idempotency {
    Optional,
    Required,
    By(BusinessKey),
}

/// An idempotency key that is derived from a call's arguments.
#[derive(Debug, Clone, PartialEq)]
pub struct BusinessKey {
    /// The arguments that identify one write.
    pub names: Vec<String>,
    /// How long a write that took effect holds the key. With `None`, it holds it for good.
    pub lifetime: Option<Duration>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Low,
    Medium,
    High,
}

/// What the skill's code may reach beyond its own files.
#[derive(Debug, Clone, Default)]
pub struct Permissions {
    pub network: bool,
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
}
