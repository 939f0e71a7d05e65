//! The gateway's own tools. Each is a `Skill`, so it passes the same guards and gets the same record as any other.

mod files;

use std::sync::Arc;

use serde_json::{Value, json};

use crate::{
    catalog::{Catalog, resolve},
    config::Config,
    envelope::{Code, Failure},
    executor::{Attempt, Outcome},
    result,
    route::{Ask, NOTHING_FITS, Router},
    runtime::{Runtime, instructions::bundled_files},
    schema::Parameters,
    skill::{Kind, Permissions, Run, Skill},
    store::{Record, Store, questions::Asker},
    text,
    trust::Caller,
    yaml,
};

pub const CALL: &str = "skillgate_call";
const DESCRIBE: &str = "skillgate_describe";
pub const SEARCH: &str = "skillgate_search";
const READ_FILE: &str = "skillgate_read_file";
const READ_RESULT: &str = "skillgate_read_result";
const RUN_SCRIPT: &str = "skillgate_run_script";

pub struct Builtins {
    /// Sorted by name.
    tools: Vec<Arc<Skill>>,
    config: Arc<Config>,
    store: Store,
    runtime: Arc<Runtime>,
    router: Arc<Router>,
}

impl Builtins {
    pub fn new(config: Arc<Config>, store: Store, runtime: Arc<Runtime>, router: Arc<Router>) -> Self {
        let definitions = yaml::parse(include_str!("tools.yaml"), 16).expect("the built-in tools are valid YAML");
        let tools = [CALL, DESCRIBE, READ_FILE, READ_RESULT, RUN_SCRIPT, SEARCH].map(|name| {
            let (description, schema) = (string(&definitions[name], "description"), &definitions[name]["parameters"]);
            let (parameters, _) = Parameters::compile(schema.clone()).expect("the built-in tools have valid schemas");
            Arc::new(Skill {
                kind: if matches!(name, CALL | RUN_SCRIPT) { Kind::Unstated } else { Kind::Read },
                retries: Some(0),
                permissions: Permissions { network: matches!(name, CALL | RUN_SCRIPT), ..Permissions::default() },
                // A page is as long as it should be, and a digest of it would need another page.
                result_chars: matches!(name, READ_FILE | READ_RESULT).then_some(usize::MAX),
                ..Skill::new(name, description, parameters, Run::Builtin)
            })
        });
        Self { tools: tools.into(), config, store, runtime, router }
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
        let (mut any, mut files, mut scripts) = (false, false, false);
        for skill in skills {
            any = true;
            if matches!(skill.run, Run::Instructions(_)) {
                files = files || bundled_files(skill).next().is_some();
                scripts = scripts || skill.snapshot.scripts().next().is_some();
            }
        }
        let scripts = scripts && self.runtime.runs_scripts();
        self.tools.iter().filter(move |tool| match &*tool.name {
            READ_RESULT => any,
            READ_FILE => files,
            RUN_SCRIPT => scripts,
            _ => false,
        })
    }

    pub async fn run(&self, tool: &Skill, attempt: Attempt<'_>, catalog: &Catalog, caller: &Caller) -> Outcome {
        let arguments = attempt.arguments;
        let data = match &*tool.name {
            RUN_SCRIPT => return self.run_script(attempt, catalog, caller).await,
            READ_FILE => self.read_file(arguments, catalog, caller).await,
            READ_RESULT => self.read_result(arguments, caller).await,
            SEARCH => self.search(attempt, caller).await,
            DESCRIBE => self.describe(string(arguments, "skill"), catalog, caller),
            // The call path unwraps every `skillgate_call` but one that carries another.
            _ => {
                Err(Failure::new(Code::InvalidArguments, "`skill` must name the skill to call, not `skillgate_call`."))
            }
        };
        data.map_or_else(Outcome::failed, Outcome::success)
    }

    async fn search(
        &self,
        Attempt { arguments, context, host, .. }: Attempt<'_>,
        caller: &Caller,
    ) -> Result<Value, Failure> {
        let (query, limit) = (string(arguments, "query"), count(arguments, "limit"));
        let ask = Ask { query, limit, threshold: None, keep: &|skill| resolve::may_call(caller, skill) };
        let (routed, _) = self.router.route(ask).await?;
        let asker = Asker {
            caller: context.caller.into(),
            project: context.project.into(),
            on_behalf_of: host.principal().on_behalf_of.map(String::from),
            conversation_id: context.conversation_id.map(String::from),
        };
        self.router.note(asker, query, &routed);
        let line =
            |skill: &Skill| json!({"skill": skill.tool_name, "description": text::clip(&skill.description, 300)});
        let skills: Vec<_> = routed.candidates.iter().map(|found| line(&found.skill)).collect();
        Ok(if skills.is_empty() { json!({"skills": [], "note": NOTHING_FITS}) } else { json!({"skills": skills}) })
    }

    fn describe(&self, name: &str, catalog: &Catalog, caller: &Caller) -> Result<Value, Failure> {
        let skill = self.find(name).cloned().map_or_else(|| resolve::skill(catalog, caller, name), Ok)?;
        Ok(json!({
            "skill": skill.tool_name,
            "description": crate::provider::describe(&skill, self.config.limits.description_chars),
            "parameters": skill.parameters.visible(),
            "readonly": !skill.is_possible_write(),
        }))
    }

    async fn read_result(&self, arguments: &Value, caller: &Caller) -> Result<Value, Failure> {
        let mut record = self.own_record(string(arguments, "invocation_id"), caller).await?;
        self.store.restore_result(&mut record).await?;
        if record.is_running() {
            return Err(Failure::in_progress(&record.id));
        } else if record.error.is_some() {
            return Err(Failure::new(
                Code::NotFound,
                format!("That call has no result: it ended in `{}`.", record.status),
            ));
        } else if record.result_is_digest {
            return Err(result::expired());
        }
        result::page(&record.result, string(arguments, "pointer"), count(arguments, "offset"), self.page_chars())
    }

    /// Another caller's record is as absent as one that never was, whatever the caller's roles.
    async fn own_record(&self, id: &str, caller: &Caller) -> Result<Record, Failure> {
        let record = self
            .store
            .find(id)
            .await?
            .filter(|record| *record.caller == *caller.name && *record.project == *caller.project);
        let record = record.ok_or_else(|| {
            let message =
                format!("You have no invocation `{}`. Copy the id exactly as it was given.", text::clip(id, 64));
            Failure::new(Code::NotFound, message)
        })?;
        match record.skill.as_deref() {
            Some(skill) if !self.has(skill) => resolve::allow(caller, skill)?,
            _ => {}
        }
        Ok(record)
    }

    fn page_chars(&self) -> usize {
        self.config.limits.result_chars.max(1000)
    }
}

fn string<'a>(arguments: &'a Value, name: &str) -> &'a str {
    arguments[name].as_str().unwrap_or_default()
}

/// A validated whole number that has a default. One too large for this machine is past the end of anything.
fn count(arguments: &Value, name: &str) -> usize {
    arguments[name].as_f64().map_or(usize::MAX, |number| number as usize)
}
