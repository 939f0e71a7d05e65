//! The gateway's own tools. Each is a `Skill`, so it passes the same guards and gets the same record as any other.

mod bundled;
mod continuation;
mod encryption;
mod masked_values;
mod read_file;
mod run_script;

use std::{borrow::Cow, sync::Arc};

use futures_util::future::BoxFuture;
pub use read_file::PackageFile;
use serde_json::{Value, json};

use crate::{
    catalog::access,
    config::Config,
    envelope::{Code, Failure},
    executor::{Attempt, Executor, Host, Outcome},
    files::Files,
    json::{JsonText, JsonView},
    result,
    route::{NOTHING_FITS, RouteQuery, Router},
    runtime::Runtime,
    schema::Parameters,
    skill::{Kind, Permissions, Run, Skill},
    store::{Record, Store, questions::Asker},
    task::compute,
    text,
    trust::Caller,
    yaml,
};

pub const CALL: &str = "skillgate_call";
const DESCRIBE: &str = "skillgate_describe";
pub const SEARCH: &str = "skillgate_search";
pub const READ_FILE: &str = "skillgate_read_file";
const READ_RESULT: &str = "skillgate_read_result";
const RUN_SCRIPT: &str = "skillgate_run_script";

pub struct Builtins {
    /// The tools, sorted by name.
    tools: Vec<Arc<Skill>>,
    config: Arc<Config>,
    store: Store,
    files: Files,
    runtime: Arc<Runtime>,
    router: Arc<Router>,
}

impl Executor for Builtins {
    fn run<'a>(&'a self, tool: &'a Arc<Skill>, attempt: Attempt<'a>) -> BoxFuture<'a, Outcome> {
        Box::pin(self.run_tool(tool, attempt))
    }
}

fn definitions() -> Value {
    yaml::parse(include_str!("tools.yaml"), 16).expect("the built-in tools are valid YAML")
}

/// The schema of a built-in tool's parameters, for a command that has no gateway of its own.
pub fn schema_of(name: &str) -> Option<Value> {
    Some(definitions().get_mut(name)?["parameters"].take())
}

/// The built-in tools as skills, sorted by name.
pub fn tools() -> Vec<Arc<Skill>> {
    let definitions = definitions();
    let tools = [CALL, DESCRIBE, READ_FILE, READ_RESULT, RUN_SCRIPT, SEARCH].map(|name| {
        let (description, schema) =
            (definitions[name]["description"].as_str().unwrap_or_default(), &definitions[name]["parameters"]);
        let (parameters, _) = Parameters::compile(schema.clone()).expect("the built-in tools have valid schemas");
        Arc::new(Skill {
            kind: if matches!(name, CALL | RUN_SCRIPT) { Kind::Unstated } else { Kind::Read },
            retries: Some(0),
            permissions: Permissions { network: matches!(name, CALL | RUN_SCRIPT), ..Permissions::default() },
            // These tools return one page, which must not be cut to a digest that would need paging again.
            result_chars: matches!(name, READ_FILE | READ_RESULT).then_some(usize::MAX),
            ..Skill::new(name, description, parameters, Run::Builtin)
        })
    });
    tools.into()
}

impl Builtins {
    pub fn new(config: Arc<Config>, store: Store, files: Files, runtime: Arc<Runtime>, router: Arc<Router>) -> Self {
        Self { tools: tools(), config, store, files, runtime, router }
    }

    pub fn find(&self, name: &str) -> Option<&Arc<Skill>> {
        self.tools.iter().find(|tool| tool.name == name)
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Skill>> {
        self.tools.iter()
    }

    pub fn has(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    /// The tools that stand in for all skills under `mode=lazy`, sorted by name.
    pub fn lazy(&self) -> impl Iterator<Item = &Arc<Skill>> {
        self.tools.iter().filter(|tool| matches!(&*tool.name, CALL | DESCRIBE | SEARCH))
    }

    /// The tools that have a use beside these skills, sorted by name.
    pub fn beside(&self, skills: &[Arc<Skill>]) -> impl Iterator<Item = &Arc<Skill>> {
        let has_scripts =
            |skill: &Arc<Skill>| matches!(skill.run, Run::Instructions(_)) && skill.snapshot.scripts().next().is_some();
        let (any, scripts) = (!skills.is_empty(), self.runtime.runs_scripts() && skills.iter().any(has_scripts));
        self.tools.iter().filter(move |tool| match &*tool.name {
            // Any skill may return a large result or a file.
            READ_RESULT | READ_FILE => any,
            RUN_SCRIPT => scripts,
            _ => false,
        })
    }

    /// Built-in tools are open to every agent, because each checks the skills that it is asked about.
    pub fn check_allow_list(&self, caller: &Caller, skill: Option<&str>) -> Result<(), Failure> {
        skill.filter(|name| !self.has(name)).map_or(Ok(()), |name| access::allow(caller, name))
    }

    async fn run_tool(&self, tool: &Skill, attempt: Attempt<'_>) -> Outcome {
        let (arguments, host) = (attempt.arguments.view(), attempt.host);
        let data = match &*tool.name {
            RUN_SCRIPT => return self.run_script(attempt).await,
            READ_FILE => return self.read_file(arguments, host).await.unwrap_or_else(Outcome::failed),
            READ_RESULT => self.read_result(arguments, host).await,
            SEARCH => self.search(attempt).await.map(JsonText::from),
            DESCRIBE => self.describe(&string(arguments, "skill"), host).map(JsonText::from),
            // The call path unwraps every `skillgate_call` but one that carries another.
            _ => {
                Err(Failure::new(Code::InvalidArguments, "`skill` must name the skill to call, not `skillgate_call`."))
            }
        };
        data.map_or_else(Outcome::failed, Outcome::success)
    }

    async fn search(&self, Attempt { arguments, context, host, .. }: Attempt<'_>) -> Result<Value, Failure> {
        let caller = host.caller();
        let (query, limit) = (&*string(arguments.view(), "query"), count(arguments.view(), "limit"));
        let request = RouteQuery { query, limit, threshold: None, filter: &|skill| access::may_call(caller, skill) };
        let (routed, _) = self.router.route_for(Some(&caller.project), request).await?;
        let asker = Asker::new(host.principal(), context.conversation_id);
        self.router.record_query(asker, host.asked_at(), &caller.credentials.masked_text(query), &routed);
        let line =
            |skill: &Skill| json!({"skill": skill.tool_name, "description": text::clip(&skill.description, 300)});
        let skills: Vec<_> = routed.candidates.iter().map(|found| line(&found.skill)).collect();
        Ok(if skills.is_empty() { json!({"skills": [], "note": NOTHING_FITS}) } else { json!({"skills": skills}) })
    }

    fn describe(&self, name: &str, host: &dyn Host) -> Result<Value, Failure> {
        let skill = self.find(name).cloned().map_or_else(|| host.resolve_skill(name), Ok)?;
        Ok(json!({
            "skill": skill.tool_name,
            "description": crate::provider::describe(&skill, self.config.limits.description_chars),
            "parameters": skill.parameters.visible(),
            "readonly": !skill.is_possible_write(),
        }))
    }

    async fn read_result(&self, arguments: JsonView<'_>, host: &dyn Host) -> Result<JsonText, Failure> {
        let mut record = self.own_record(&string(arguments, "invocation_id"), host).await?;
        record.require_content()?;
        self.store.restore_result(&mut record).await?;
        if record.is_running() {
            return Err(Failure::in_progress(&record.id));
        } else if let Some(failure) = &record.error {
            // A model that has only a summary of the call no longer has its error.
            let (status, error) = (&record.status, json!(text::clip(&failure.message, self.page_chars())));
            let message = format!("That call has no result: it ended in `{status}`, with the message {error}.");
            return Err(Failure::new(Code::NotFound, message));
        } else if record.result_is_digest {
            return Err(result::expired());
        }
        let (pointer, offset) = (string(arguments, "pointer"), count(arguments, "offset"));
        compute(record.result.size(), || result::page(record.result.view(), &pointer, offset, self.page_chars())).await
    }

    /// Another caller's record gets the same error as one that does not exist, whatever the caller's roles. A call that
    /// is made for an end user gets only that user's.
    async fn own_record(&self, id: &str, host: &dyn Host) -> Result<Record, Failure> {
        let (caller, user) = (host.caller(), host.principal().on_behalf_of);
        let is_own = |record: &Record| record.principal() == caller.principal(user.or(record.on_behalf_of.as_deref()));
        let record = self.store.find(id).await?.filter(is_own);
        let record = record.ok_or_else(|| {
            let message =
                format!("You have no invocation `{}`. Copy the id exactly as it was given.", text::clip(id, 64));
            Failure::new(Code::NotFound, message)
        })?;
        self.check_allow_list(caller, record.skill.as_deref())?;
        Ok(record)
    }

    fn page_chars(&self) -> usize {
        self.config.limits.result_chars.max(1000)
    }
}

fn string<'a>(arguments: JsonView<'a>, name: &str) -> Cow<'a, str> {
    arguments.field(name).as_text().unwrap_or_default()
}

/// Reads an argument that the tool's schema has made a whole number. One too large for `usize` becomes the largest,
/// which is past the end of any result.
fn count(arguments: JsonView, name: &str) -> usize {
    arguments.field(name).json().parse().map_or(usize::MAX, |number: f64| number as usize)
}
