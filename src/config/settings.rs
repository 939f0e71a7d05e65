//! The typed settings. `config/skillgate.yaml` holds their defaults and explains each one.
//!
//! Serde quotes a struct's name when its section has the wrong type, so these names are part of the error messages.

use std::{
    net::SocketAddr,
    num::{NonZeroU32, NonZeroUsize},
    path::{Path, PathBuf},
    time::Duration,
};

use bytesize::ByteSize;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{
    credentials::{Issuer, SecretGrant},
    models::Model,
    rules::{Budget, Policy},
    values::{Globs, SecretString, duration, minutes, optional_duration, size, text},
    written::Written,
};

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub skills: Vec<PathBuf>,
    pub git: Vec<GitSource>,
    pub listen: SocketAddr,
    pub state_dir: PathBuf,
    pub database_url: Option<SecretString>,
    pub admin_key: Option<SecretString>,
    pub fingerprint_key: Option<SecretString>,
    pub replica: Option<String>,
    pub log: Log,
    pub database: Database,
    pub http: Http,
    pub limits: Limits,
    pub scan: Scan,
    pub calls: Calls,
    pub upstreams: Vec<Upstream>,
    pub routing: Routing,
    pub gate: Gate,
    pub workers: Workers,
    pub dependencies: Dependencies,
    pub sandbox: Sandbox,
    pub secrets: Vec<SecretGrant>,
    pub settings: Vec<SkillSettings>,
    pub models: Vec<Model>,
    pub oidc: Vec<Issuer>,
    pub rate_limits: Vec<RateLimit>,
    pub policies: Vec<Policy>,
    pub budgets: Vec<Budget>,
    pub approvals: Approvals,
    pub accepted_findings: Vec<AcceptedFinding>,
    pub retention: Retention,
    pub telemetry: Telemetry,
    /// The file that these settings came from, which skills must not read.
    #[serde(skip)]
    pub file: Option<PathBuf>,
    /// The settings from the command line, which also win over each later content of the file.
    #[serde(skip)]
    pub(super) flags: Map<String, Value>,
    #[serde(skip)]
    pub written: Written,
    /// Whether `skillgate eval` is running, under which a skill serves even if it lacks its code or its secrets.
    #[serde(skip)]
    pub is_evaluation: bool,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GitSource {
    pub url: SecretString,
    #[serde(rename = "ref", default = "default_ref", deserialize_with = "text")]
    pub reference: String,
    #[serde(default)]
    pub path: PathBuf,
    #[serde(default = "minutes::<1>", deserialize_with = "duration")]
    pub interval: Duration,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Log {
    pub level: String,
    pub format: LogFormat,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    Auto,
    Json,
    Text,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Database {
    pub connections: NonZeroU32,
    #[serde(deserialize_with = "duration")]
    pub timeout: Duration,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Http {
    pub max_connections: usize,
    #[serde(deserialize_with = "duration")]
    pub idle_timeout: Duration,
    #[serde(deserialize_with = "duration")]
    pub body_timeout: Duration,
    #[serde(deserialize_with = "duration")]
    pub shutdown_delay: Duration,
    #[serde(deserialize_with = "duration")]
    pub drain_timeout: Duration,
    pub cors_origins: Vec<String>,
    pub public_url: Option<String>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Limits {
    #[serde(deserialize_with = "size")]
    pub memory: ByteSize,
    #[serde(deserialize_with = "size")]
    pub request_body: ByteSize,
    pub nesting: usize,
    pub values: usize,
    pub turn_calls: usize,
    pub call_depth: usize,
    pub for_each: usize,
    pub child_calls: usize,
    pub completions: usize,
    #[serde(deserialize_with = "size")]
    pub cache: ByteSize,
    #[serde(deserialize_with = "size")]
    pub result: ByteSize,
    #[serde(deserialize_with = "size")]
    pub file: ByteSize,
    #[serde(deserialize_with = "size")]
    pub project_files: ByteSize,
    #[serde(deserialize_with = "size")]
    pub logs: ByteSize,
    #[serde(deserialize_with = "size")]
    pub manifest: ByteSize,
    #[serde(deserialize_with = "size")]
    pub skill_size: ByteSize,
    pub skill_files: usize,
    #[serde(deserialize_with = "size")]
    pub definitions: ByteSize,
    pub mcp_sessions: usize,
    pub result_chars: usize,
    pub description_chars: usize,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scan {
    #[serde(deserialize_with = "duration")]
    pub interval: Duration,
    pub events: bool,
    #[serde(deserialize_with = "duration")]
    pub settle: Duration,
    #[serde(deserialize_with = "duration")]
    pub ready_timeout: Duration,
    #[serde(deserialize_with = "duration")]
    pub remote_interval: Duration,
    #[serde(deserialize_with = "duration")]
    pub keep_unused: Duration,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Calls {
    #[serde(deserialize_with = "duration")]
    pub timeout: Duration,
    pub retries: u32,
    #[serde(deserialize_with = "duration")]
    pub retry_delay: Duration,
    pub max_running: usize,
    pub max_queued: usize,
    #[serde(deserialize_with = "duration")]
    pub queue_timeout: Duration,
    #[serde(deserialize_with = "duration")]
    pub key_wait: Duration,
    #[serde(deserialize_with = "duration")]
    pub repeat_window: Duration,
    #[serde(deserialize_with = "duration")]
    pub task_after: Duration,
    #[serde(deserialize_with = "duration")]
    pub lease: Duration,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Routing {
    pub model: String,
    pub endpoint: Option<SecretString>,
    pub batch: NonZeroUsize,
    #[cfg_attr(not(feature = "embeddings"), expect(dead_code, reason = "only a local model is downloaded"))]
    pub hub: String,
    pub api_key: Option<SecretString>,
    pub cache_dir: Option<PathBuf>,
    pub preload: bool,
    pub learn: bool,
    pub threshold: Option<f32>,
    #[serde(deserialize_with = "duration")]
    pub timeout: Duration,
    pub query_prefix: String,
    pub skill_prefix: String,
}

impl Routing {
    pub fn cache_dir(&self) -> &Path {
        self.cache_dir.as_deref().expect("loading fills it in")
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Gate {
    pub enabled: bool,
    pub min_pass: f64,
    pub project: String,
    pub hold_regressions: bool,
    pub hold_breaking: bool,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Upstream {
    pub name: Globs,
    pub concurrency: Option<NonZeroUsize>,
    pub failures: Option<NonZeroU32>,
    #[serde(default, deserialize_with = "optional_duration")]
    pub pause: Option<Duration>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Workers {
    pub python: PathBuf,
    pub node: PathBuf,
    pub per_skill: usize,
    pub max: usize,
    #[serde(deserialize_with = "duration")]
    pub idle_timeout: Duration,
    #[serde(deserialize_with = "duration")]
    pub start_timeout: Duration,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Dependencies {
    pub python_index: Option<SecretString>,
    pub npm_registry: Option<SecretString>,
    pub wheelhouse: Option<PathBuf>,
    #[serde(deserialize_with = "duration")]
    pub install_timeout: Duration,
    #[serde(deserialize_with = "duration")]
    pub install_wait: Duration,
    pub base_packages: BasePackages,
}

/// The packages that every script of an instruction skill can import.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BasePackages {
    pub python: Vec<String>,
    pub npm: Vec<String>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sandbox {
    pub mode: SandboxMode,
    #[serde(deserialize_with = "size")]
    pub memory: ByteSize,
    #[serde(deserialize_with = "size")]
    pub file_size: ByteSize,
    pub open_files: u64,
    pub unconfined_scripts: bool,
    pub paths: Vec<PathGrant>,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SandboxMode {
    On,
    Required,
    Off,
}

/// An entry of `sandbox.paths`: a path that the matching skills may use if their manifests also list it.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PathGrant {
    pub path: PathBuf,
    #[serde(default)]
    pub write: bool,
    pub skills: Globs,
    #[serde(default = "Globs::all")]
    pub projects: Globs,
}

/// An entry of `settings`: values that the matching skills see as `context.settings`.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SkillSettings {
    #[serde(default = "Globs::all")]
    pub skills: Globs,
    #[serde(default = "Globs::all")]
    pub projects: Globs,
    pub values: Map<String, Value>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RateLimit {
    pub per: RateScope,
    #[serde(default = "Globs::all")]
    pub callers: Globs,
    #[serde(default = "Globs::all")]
    pub skills: Globs,
    pub calls: NonZeroU32,
    #[serde(deserialize_with = "duration")]
    pub every: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RateScope {
    Caller,
    Skill,
    Both,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Approvals {
    #[serde(deserialize_with = "duration")]
    pub expires_after: Duration,
    pub elicit_from: Globs,
    pub webhook_url: Option<SecretString>,
    pub webhook_secret: Option<SecretString>,
    pub webhook_events: Globs,
}

/// A finding of the injection scan that the operator accepts for one revision of a skill.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AcceptedFinding {
    #[serde(deserialize_with = "text")]
    pub skill: String,
    #[serde(deserialize_with = "text")]
    pub revision: String,
    pub rule: String,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Retention {
    #[serde(deserialize_with = "duration")]
    pub keys: Duration,
    #[serde(deserialize_with = "duration")]
    pub results: Duration,
    #[serde(deserialize_with = "duration")]
    pub files: Duration,
    #[serde(deserialize_with = "duration")]
    pub questions: Duration,
    #[serde(deserialize_with = "optional_duration")]
    pub records: Option<Duration>,
    pub revisions: u32,
    #[serde(deserialize_with = "duration")]
    pub interval: Duration,
}

impl Retention {
    /// How long something with this lifetime really lasts, since nothing of a call outlives its record.
    pub fn within_records(&self, lifetime: Duration) -> Duration {
        self.records.map_or(lifetime, |records| records.min(lifetime))
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Telemetry {
    pub otlp_endpoint: Option<SecretString>,
    pub otlp_headers: Option<SecretString>,
    pub service_name: Option<String>,
    pub sample: Option<f64>,
}

fn default_ref() -> String {
    "HEAD".into()
}
