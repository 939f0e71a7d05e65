//! Tool lists. Each tool is converted once per catalog and provider, and the full lists are kept as bytes.

use std::{
    collections::HashSet,
    sync::{Arc, OnceLock},
};

use arc_swap::ArcSwapOption;
use bytes::Bytes;
use serde::Serialize;
use sha2::{Digest, Sha256};
use strum::VariantArray;
use utoipa::ToSchema;

use crate::{
    builtin::Builtins,
    catalog::Catalog,
    envelope::{Code, Failure},
    provider::{Definition, Provider, StrictBudget},
    resolve,
    skill::Skill,
    trust::Caller,
};

const PROVIDERS: usize = Provider::VARIANTS.len();
const DEFAULT_MATCHES: usize = 5;

/// Which tools to list. The default is all of them.
#[derive(Default, PartialEq)]
pub struct Selection {
    pub names: Option<Vec<String>>,
    /// A skill needs any one of them.
    pub tags: Option<Vec<String>>,
    pub query: Option<String>,
    pub limit: Option<usize>,
    pub lazy: bool,
    pub without_builtins: bool,
}

/// The JSON of a list, with a digest of it.
#[derive(Clone)]
pub struct List {
    pub body: Bytes,
    pub etag: String,
}

/// A skill that was asked for and is not in the list.
#[derive(Serialize, ToSchema)]
pub struct Omitted {
    skill: String,
    reason: String,
}

pub struct ToolLists {
    builtins: Arc<Builtins>,
    description_chars: usize,
    prepared: ArcSwapOption<Prepared>,
}

struct Prepared {
    catalog: Arc<Catalog>,
    /// The skills and the built-ins, by tool name.
    tools: Vec<Tool>,
    /// By provider, then by whether the list is strict.
    full: [[OnceLock<Result<List, Failure>>; 2]; PROVIDERS],
}

struct Tool {
    skill: Arc<Skill>,
    definitions: [OnceLock<Result<Definition, String>>; PROVIDERS],
}

impl ToolLists {
    pub fn new(builtins: Arc<Builtins>, description_chars: usize) -> Self {
        Self { builtins, description_chars, prepared: ArcSwapOption::empty() }
    }

    pub fn list(
        &self,
        catalog: &Arc<Catalog>,
        caller: &Caller,
        provider: Provider,
        strict: bool,
        selection: &Selection,
    ) -> Result<List, Failure> {
        let prepared = self.prepared(catalog);
        let build = || self.build(&prepared, caller, provider, strict, selection);
        if caller.allows_all() && *selection == Selection::default() {
            prepared.full[provider as usize][usize::from(strict)].get_or_init(build).clone()
        } else {
            build()
        }
    }

    fn prepared(&self, catalog: &Arc<Catalog>) -> Arc<Prepared> {
        self.prepared.load_full().filter(|known| Arc::ptr_eq(&known.catalog, catalog)).unwrap_or_else(|| {
            let skills = catalog.serving().chain(self.builtins.all());
            let mut tools: Vec<_> =
                skills.map(|skill| Tool { skill: skill.clone(), definitions: Default::default() }).collect();
            tools.sort_by(|a, b| a.skill.tool_name.cmp(&b.skill.tool_name));
            let prepared = Arc::new(Prepared { catalog: catalog.clone(), tools, full: Default::default() });
            self.prepared.store(Some(prepared.clone()));
            prepared
        })
    }

    /// Lets go of an old catalog, whose snapshots could otherwise not be collected until the next request.
    pub fn forget(&self) {
        self.prepared.store(None);
    }

    fn build(
        &self,
        prepared: &Prepared,
        caller: &Caller,
        provider: Provider,
        strict: bool,
        selection: &Selection,
    ) -> Result<List, Failure> {
        let mut omitted = Vec::new();
        let skills = self.select(&prepared.catalog, caller, selection, &mut omitted);
        let mut budget = strict.then(|| StrictBudget::of(provider));
        let mut texts = Vec::with_capacity(skills.len());
        for skill in skills {
            let position = prepared.tools.partition_point(|tool| tool.skill.tool_name < skill.tool_name);
            let convert = || {
                Definition::new(provider, &skill, self.description_chars)
                    .inspect_err(|reason| tracing::warn!(skill = skill.name, %provider, reason, "a tool is left out"))
            };
            match prepared.tools[position].definitions[provider as usize].get_or_init(convert) {
                Ok(definition) => texts.push(definition.text(budget.as_mut())),
                Err(reason) => omitted.push(Omitted { skill: skill.name.clone(), reason: reason.clone() }),
            }
        }
        if let Some(most) = provider.max_tools().filter(|most| texts.len() > *most) {
            let message = format!(
                "The list has {} tools, and `{provider}` takes {most}. Narrow it with `names`, `tags`, `q` with \
                 `limit` or `builtins=false`, or use `mode=lazy`.",
                texts.len()
            );
            return Err(Failure::new(Code::InvalidRequest, message).with("tools", texts.len()).with("max_tools", most));
        }

        let mut body = match texts.join(",") {
            tools if provider == Provider::Gemini && !tools.is_empty() => {
                format!(r#"{{"tools":[{{"functionDeclarations":[{tools}]}}]"#)
            }
            tools => format!(r#"{{"tools":[{tools}]"#),
        };
        if !omitted.is_empty() {
            body += &format!(r#","omitted":{}"#, serde_json::json!(omitted));
        }
        body.push('}');
        Ok(List { etag: format!("\"{}\"", hex::encode(&Sha256::digest(&body)[..16])), body: body.into() })
    }

    /// Sorted by tool name, which keeps a provider's prompt cache valid, or after a query by how well they match.
    fn select(
        &self,
        catalog: &Catalog,
        caller: &Caller,
        selection: &Selection,
        omitted: &mut Vec<Omitted>,
    ) -> Vec<Arc<Skill>> {
        if selection.lazy {
            return self.builtins.lazy().cloned().collect();
        }
        let mut asked_builtins = Vec::new();
        let named: Option<HashSet<_>> = selection.names.as_ref().map(|names| {
            let find = |name: &String| {
                if let Some(builtin) = self.builtins.find(name) {
                    asked_builtins.push(builtin.clone());
                    return None;
                }
                let found = resolve::skill(catalog, caller, name).map(|skill| skill.name.clone());
                found.map_err(|failure| omitted.push(Omitted { skill: name.clone(), reason: failure.message })).ok()
            };
            names.iter().filter_map(find).collect()
        });
        let is_tagged =
            |skill: &Skill, tag: &String| skill.tags.iter().any(|own| own.to_lowercase() == tag.to_lowercase());
        let keep = |skill: &Skill| {
            caller.allows(&skill.name)
                && named.as_ref().is_none_or(|named| named.contains(&skill.name))
                && selection.tags.as_ref().is_none_or(|tags| tags.iter().any(|tag| is_tagged(skill, tag)))
        };
        let mut skills: Vec<_> = match &selection.query {
            Some(query) => catalog.index().search(query, selection.limit.unwrap_or(DEFAULT_MATCHES), keep),
            None => {
                catalog.serving().filter(|it| keep(it)).take(selection.limit.unwrap_or(usize::MAX)).cloned().collect()
            }
        };
        if !selection.without_builtins {
            asked_builtins.extend(self.builtins.beside(&skills).cloned());
        }
        let is_asked = |builtin: &&Arc<Skill>| asked_builtins.iter().any(|asked| Arc::ptr_eq(asked, builtin));
        skills.extend(self.builtins.all().filter(is_asked).cloned());
        skills
    }
}
