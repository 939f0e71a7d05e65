//! An admin's changes of the switches: disabling and enabling a skill, and pinning and unpinning a revision.

use std::{collections::HashSet, sync::Arc};

use futures_util::future::try_join_all;

use super::{
    Loader, access,
    view::{Catalog, CatalogEntry, Status},
};
use crate::{
    envelope::{Code, Failure},
    skill::{collection_name, tool_name},
    store::{Store, revisions::KeptRevision, switches::SwitchChange},
    text::clip,
    trust::{Caller, Role},
};

const MAX_REASON_CHARS: usize = 1000;
/// Each set of excepted callers costs a catalog of its own.
const MAX_EXCEPTED: usize = 100;
const MAX_CALLER_CHARS: usize = 256;

/// One request to change the switches of a skill, or of all the members of a collection. Each change is live on this
/// replica when it returns, and gives the entries that it concerns as they are then.
pub struct Switching<'a> {
    pub loader: &'a Loader,
    pub store: &'a Store,
    pub caller: &'a Caller,
    /// A skill's name or tool name, or a collection's name.
    pub name: &'a str,
    pub reason: Option<&'a str>,
}

type Switched = Result<Vec<CatalogEntry>, Failure>;

impl Switching<'_> {
    pub async fn disable(&self) -> Switched {
        let (before, name) = self.authorize().await?;
        self.store.disable_skill(self.change(&name)).await?;
        Ok([self.outcome(&name).await?, self.stopped_pipelines(&before)].concat())
    }

    /// It also clears the switch of a skill that has left the mounts, which would otherwise come back disabled.
    pub async fn enable(&self) -> Switched {
        self.caller.require(Role::Admin)?;
        let switches = self.loader.refresh_switches().await?;
        let own = switches.disabled.iter().find(|it| tool_name(&it.name) == tool_name(self.name));
        let name = match own.filter(|it| self.caller.allows_all() || self.caller.allows(&it.name)) {
            Some(disablement) => self.check_reason().map(|()| disablement.name.clone())?,
            None => self.authorize().await?.1,
        };
        self.store.enable_skill(self.change(&name)).await?;
        let entries = self.outcome(&name).await?;
        let Some(entry) = entries.iter().find(|it| it.status == Status::Disabled && own.is_none()) else {
            return Ok(entries);
        };
        let remedy = match &entry.switches.disabled {
            Some(disablement) => format!("Enable `{}`, under which name it was disabled", disablement.name),
            None => "Remove `enabled: false` from its manifest".into(),
        };
        Err(Failure::invalid(format!("`{}` is still disabled. {remedy}.", entry.name)))
    }

    /// Without a `revision`, it pins the one that serves. For a collection, that of any member stands for its files.
    pub async fn pin(&self, revision: Option<&str>, except: &[String]) -> Switched {
        let (catalog, name) = self.authorize().await?;
        let except = excepted_callers(except)?;
        let serving: Vec<_> =
            named(&catalog, &name).filter_map(|entry| Some(&entry.serving.as_ref()?.revision)).collect();
        let nothing_serves = || Failure::invalid(format!("No revision of `{name}` serves, so name one as `revision`."));
        let revision = revision.map(str::trim).or(serving.first().map(|it| it.as_str())).ok_or_else(nothing_serves)?;
        let mut kept = self.kept_revisions(&name, revision).await?;
        if kept.is_empty() && serving.iter().any(|it| *it == revision) {
            self.loader.await_recording().await;
            kept = self.kept_revisions(&name, revision).await?;
        }
        let untried = kept.iter().filter(|it| !serving.contains(&&it.revision));
        try_join_all(untried.map(|it| self.try_revision(&catalog, it))).await?;
        if kept.is_empty() || !self.store.pin_revisions(self.change(&name), &kept, &except).await? {
            let message = format!(
                "`{name}` has no revision `{}` whose files are kept. `skillgate revisions` lists those that can be \
                 pinned, as does `history` in GET /skills/NAME.",
                clip(revision, 100)
            );
            return Err(Failure::new(Code::NotFound, message));
        }
        Ok([self.outcome(&name).await?, self.stopped_pipelines(&catalog)].concat())
    }

    pub async fn unpin(&self) -> Switched {
        // The pin may have been set through another replica a moment ago.
        self.caller.require(Role::Admin)?;
        self.loader.refresh_switches().await?;
        let (catalog, name) = self.authorize().await?;
        let pins = named(&catalog, &name).filter_map(|entry| entry.switches.pinned.as_ref());
        self.store.unpin_revisions(self.change(&name), &Vec::from_iter(pins.map(|it| &*it.kept.name))).await?;
        Ok([self.outcome(&name).await?, self.stopped_pipelines(&catalog)].concat())
    }

    /// Returns the catalog, and the own name of the skill or the collection.
    async fn authorize(&self) -> Result<(Arc<Catalog>, String), Failure> {
        self.caller.require(Role::Admin)?;
        self.check_reason()?;
        let catalog = self.loader.loaded().await;
        let name = catalog.find(self.name).map_or(self.name, |entry| &entry.name).to_owned();
        named(&catalog, &name).next().ok_or_else(|| access::unknown(&catalog, self.caller, &name))?;
        named(&catalog, &name).try_for_each(|entry| access::allow(self.caller, &entry.name))?;
        Ok((catalog, name))
    }

    fn check_reason(&self) -> Result<(), Failure> {
        match self.reason.is_some_and(|reason| reason.chars().count() > MAX_REASON_CHARS) {
            true => Err(Failure::invalid(format!("`reason` may have at most {MAX_REASON_CHARS} characters."))),
            false => Ok(()),
        }
    }

    fn change<'a>(&'a self, name: &'a str) -> SwitchChange<'a> {
        let reason = self.reason.map(str::trim).filter(|reason| !reason.is_empty());
        SwitchChange { name, admin: &self.caller.name, reason }
    }

    /// The named revision, and for a collection that of each other member with the same files. It is empty if the
    /// revision is not one of `name`, or if its files are gone.
    async fn kept_revisions(&self, name: &str, revision: &str) -> Result<Vec<KeptRevision>, Failure> {
        let (mut kept, mut seen) = (self.store.revisions_with_files_of(revision).await?, HashSet::new());
        let is_member = |it: &KeptRevision| !it.member.is_empty() && collection_name(&it.name) == Some(name);
        kept.retain(|it| (it.name == name || is_member(it)) && seen.insert(it.name.clone()));
        kept.iter().try_for_each(|it| access::allow(self.caller, &it.name))?;
        Ok(if kept.first().is_some_and(|first| first.revision == revision) { kept } else { Vec::new() })
    }

    /// A pin that cannot serve would stop the skill on every replica, so it is tried here first.
    async fn try_revision(&self, catalog: &Catalog, kept: &KeptRevision) -> Result<(), Failure> {
        self.loader.try_restore(catalog, kept).await.map_err(|error| {
            let cause = format!("{error:#}");
            let (name, revision, cause) = (&kept.name, &kept.revision, cause.trim_end_matches('.'));
            Failure::invalid(format!(
                "Nothing was pinned, since revision {revision} of `{name}` could not serve: {cause}."
            ))
        })
    }

    /// The pipelines that served `before`, and now lack a step that fits. An admin who is in a hurry must not be held up
    /// by them, and only has to know.
    fn stopped_pipelines(&self, before: &Catalog) -> Vec<CatalogEntry> {
        let now = self.loader.catalog();
        let pipelines = before.serving().filter(|it| it.pipeline().is_some() && self.caller.allows(&it.name));
        let entries = pipelines.filter_map(|it| now.find(&it.name)).filter(|it| it.tool_name != tool_name(self.name));
        entries.filter(|entry| entry.status == Status::Unavailable).cloned().collect()
    }

    async fn outcome(&self, name: &str) -> Switched {
        self.loader.refresh_switches().await?;
        let is_settled = |catalog: &Catalog| {
            !named(catalog, name).any(|entry| entry.switches.pinned.is_some() && entry.status == Status::Preparing)
        };
        self.loader.await_catalog(is_settled).await;
        Ok(named(&self.loader.catalog(), name).cloned().collect())
    }
}

/// The skill with this name, and the members of the collection with it.
fn named<'a>(catalog: &'a Catalog, name: &'a str) -> impl Iterator<Item = &'a CatalogEntry> {
    catalog.entries().iter().filter(move |entry| entry.name == name || entry.collection() == Some(name))
}

fn excepted_callers(names: &[String]) -> Result<Vec<String>, Failure> {
    let is_name = |name: &str| (1..=MAX_CALLER_CHARS).contains(&name.chars().count()) && !name.contains('*');
    if names.len() > MAX_EXCEPTED || !names.iter().all(|name| is_name(name.trim())) {
        let message = format!("`except` lists up to {MAX_EXCEPTED} callers by their exact names, with no `*`.");
        return Err(Failure::invalid(message));
    }
    let mut names: Vec<_> = names.iter().map(|name| name.trim().to_owned()).collect();
    names.sort();
    names.dedup();
    Ok(names)
}
