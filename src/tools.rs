//! Builds the tool lists. Each tool is converted once per catalog and provider, and the full lists are kept as bytes.

use std::{
    collections::HashSet,
    sync::{Arc, OnceLock},
};

use arc_swap::ArcSwap;
use bytes::Bytes;
use serde::Serialize;
use strum::VariantArray;
use utoipa::ToSchema;

use crate::{
    builtin::{self, Builtins},
    catalog::{Catalog, Loader, access},
    envelope::Failure,
    provider::{Definition, Provider, StrictBudget},
    route::{RouteQuery, RouteResult, RouteRules, Router},
    skill::Skill,
    trust::Caller,
};

const PROVIDERS: usize = Provider::VARIANTS.len();
/// How many tools a query gives when it states no limit.
const DEFAULT_MATCHES: usize = 5;

/// Which tools to list. The default is all of them.
#[derive(Default, PartialEq)]
pub struct Selection {
    pub names: Option<Vec<String>>,
    pub rules: RouteRules,
    /// A request to route, so that only the skills that match it are listed.
    pub query: Option<String>,
    pub threshold: Option<f32>,
    pub limit: Option<usize>,
    /// Whether to list only the built-ins through which a model finds and calls skills.
    pub lazy: bool,
    pub without_builtins: bool,
}

/// The JSON of a list, with a digest of it.
#[derive(Clone)]
pub struct ToolList {
    pub body: Bytes,
    pub etag: String,
}

/// A skill that was asked for and is not in the list.
#[derive(Serialize, ToSchema)]
pub struct Omitted {
    skill: String,
    reason: String,
}

/// Answers requests for tools in each provider's format.
pub struct ToolLists {
    loader: Arc<Loader>,
    router: Arc<Router>,
    builtins: Arc<Builtins>,
    description_chars: usize,
    /// One for the catalog, and one for each that callers get who are excepted from a pinned revision.
    caches: ArcSwap<Vec<Arc<ConversionCache>>>,
}

/// What has been converted so far from one catalog.
struct ConversionCache {
    catalog: Arc<Catalog>,
    /// The skills and the built-ins, sorted by tool name.
    tools: Vec<CachedTool>,
    /// The unfiltered lists, indexed by provider and then by whether the list is strict.
    full: [[OnceLock<Result<ToolList, Failure>>; 2]; PROVIDERS],
}

struct CachedTool {
    skill: Arc<Skill>,
    definitions: [OnceLock<Result<Definition, String>>; PROVIDERS],
}

impl ToolLists {
    pub fn new(loader: Arc<Loader>, router: Arc<Router>, builtins: Arc<Builtins>, description_chars: usize) -> Self {
        Self { loader, router, builtins, description_chars, caches: ArcSwap::default() }
    }

    /// Lists the selected tools that the caller may use. For a query, it also returns how that was routed.
    pub async fn list(
        &self,
        caller: &Caller,
        provider: Provider,
        strict: bool,
        selection: &Selection,
    ) -> Result<(ToolList, Option<RouteResult>), Failure> {
        let mut catalog = self.loader.loaded().await.for_caller(caller);
        if caller.allows_all() && *selection == Selection::default() {
            let (cache, all) =
                (self.cache(&catalog), || self.with_builtins(catalog.serving().cloned().collect(), selection));
            let build = || self.build(&cache, provider, strict, all(), Vec::new());
            return Ok((cache.full[provider as usize][usize::from(strict)].get_or_init(build).clone()?, None));
        }
        let mut omitted = Vec::new();
        let named = selection.names.as_ref().map(|names| self.resolve(&catalog, caller, names, &mut omitted));
        let filter = |skill: &Skill| {
            access::may_call(caller, skill)
                && named.iter().all(|named| named.contains(&skill.name))
                && selection.rules.allows(skill)
        };
        let mut routed = None;
        // After a query the best match is first. Otherwise the order is by tool name, which keeps prompt caches valid.
        let skills = if let Some(query) = &selection.query {
            let (limit, threshold) = (selection.limit.unwrap_or(DEFAULT_MATCHES), selection.threshold);
            let (mut found, routed_in) = self
                .router
                .route_for(Some(&caller.project), RouteQuery { query, limit, threshold, filter: &filter })
                .await?;
            // The router knows only the revisions that everyone gets.
            catalog = routed_in.for_caller(caller);
            found.candidates.retain_mut(|candidate| {
                let own = catalog.find(&candidate.skill.name).and_then(|entry| entry.serving.clone());
                own.filter(|own| filter(own)).map(|own| candidate.skill = own).is_some()
            });
            routed.insert(found).candidates.iter().map(|found| found.skill.clone()).collect()
        } else {
            catalog.serving().filter(|it| filter(it)).take(selection.limit.unwrap_or(usize::MAX)).cloned().collect()
        };
        let skills = self.with_builtins(skills, selection);
        Ok((self.build(&self.cache(&catalog), provider, strict, skills, omitted)?, routed))
    }

    /// The cache for this catalog, which replaces those of the catalogs that no caller gets any more.
    fn cache(&self, catalog: &Arc<Catalog>) -> Arc<ConversionCache> {
        let caches = self.caches.load();
        caches.iter().find(|known| Arc::ptr_eq(&known.catalog, catalog)).cloned().unwrap_or_else(|| {
            let skills = catalog.serving().chain(self.builtins.all());
            let mut tools: Vec<_> =
                skills.map(|skill| CachedTool { skill: skill.clone(), definitions: Default::default() }).collect();
            tools.sort_by(|a, b| a.skill.tool_name.cmp(&b.skill.tool_name));
            let cache = Arc::new(ConversionCache { catalog: catalog.clone(), tools, full: Default::default() });
            let newest = self.loader.catalog();
            let current = caches.iter().filter(|known| newest.includes(&known.catalog));
            self.caches.store(Arc::new(current.chain([&cache]).cloned().collect()));
            cache
        })
    }

    /// Lets go of an old catalog, whose snapshots could otherwise not be collected until the next request.
    pub fn clear_cache(&self) {
        self.caches.store(Arc::default());
    }

    fn build(
        &self,
        cache: &ConversionCache,
        provider: Provider,
        strict: bool,
        mut skills: Vec<Arc<Skill>>,
        mut omitted: Vec<Omitted>,
    ) -> Result<ToolList, Failure> {
        // Few calls need this tool, so it gives way where it alone would make the list too long.
        if provider.max_tools().is_some_and(|most| skills.len() == most + 1) {
            let reason = || format!("`{provider}` takes no more tools");
            let dropped = skills.extract_if(.., |tool| tool.name == builtin::READ_FILE);
            omitted.extend(dropped.map(|tool| Omitted { skill: tool.name.clone(), reason: reason() }));
        }
        let mut budget = strict.then(|| StrictBudget::of(provider));
        let mut texts = Vec::with_capacity(skills.len());
        for skill in skills {
            let position = cache.tools.partition_point(|tool| tool.skill.tool_name < skill.tool_name);
            let convert = || {
                Definition::new(provider, &skill, self.description_chars)
                    .inspect_err(|reason| tracing::warn!(skill = skill.name, %provider, reason, "a tool is left out"))
            };
            match cache.tools[position].definitions[provider as usize].get_or_init(convert) {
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
            return Err(Failure::invalid(message).with("tools", texts.len()).with("max_tools", most));
        }

        let mut body = format!(r#"{{"tools":{}"#, provider.tool_array(&texts));
        if !omitted.is_empty() {
            body += &format!(r#","omitted":{}"#, serde_json::json!(omitted));
        }
        body.push('}');
        Ok(ToolList { etag: format!("\"{}\"", crate::hash::short(&body, 16)), body: body.into() })
    }

    /// Resolves requested names or tool names to the skills' own names. Those that cannot be listed go to `omitted`.
    fn resolve(
        &self,
        catalog: &Catalog,
        caller: &Caller,
        names: &[String],
        omitted: &mut Vec<Omitted>,
    ) -> HashSet<String> {
        let find = |name: &String| {
            let found = access::skill(catalog, caller, name).map(|skill| skill.name.clone());
            found.map_err(|failure| omitted.push(Omitted { skill: name.clone(), reason: failure.message })).ok()
        };
        names.iter().filter(|name| !self.builtins.has(name)).filter_map(find).collect()
    }

    /// Adds the built-ins that were named, or that are useful beside these skills.
    fn with_builtins(&self, mut skills: Vec<Arc<Skill>>, selection: &Selection) -> Vec<Arc<Skill>> {
        if selection.lazy {
            return self.builtins.lazy().cloned().collect();
        }
        let useful =
            self.builtins.beside(&skills).filter(|_| !selection.without_builtins).map(|tool| tool.name.clone());
        let wanted: Vec<_> = useful.chain(selection.names.iter().flatten().cloned()).collect();
        skills.extend(self.builtins.all().filter(|tool| wanted.contains(&tool.name)).cloned());
        skills
    }
}
