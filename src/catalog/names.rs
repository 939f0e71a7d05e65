//! Decides which skill gets each name, and so what the catalog shows.
//!
//! A name stays with whoever has held it longest by the store's clock. Among newcomers, the earlier root wins, then
//! the shallower path, then the path that sorts first.

use std::collections::HashMap;

use super::{
    location::{Root, SkillId},
    recorded::RecordedRevisions,
    skill_state::{Latest, SkillState},
    source::{Presence, Source, Sources},
    view::{CatalogEntry, EntrySwitches, Status},
};
use crate::{
    skill::{Diagnostic, collection_name, tool_name},
    store::revisions::LastGood,
};

/// The skill that wins a name is warned of at most this many skills that lost it.
const MAX_LOSERS_NAMED: usize = 10;

/// A skill that wants a name, with its source.
type Claimant<'a> = (&'a Source, &'a SkillState);
/// The `duplicate-name` diagnostics of each skill that is in a conflict.
type Conflicts<'a> = HashMap<&'a SkillId, Vec<Diagnostic>>;

#[derive(Default)]
pub struct NameTable {
    /// The key is the tool name, since two names that share one cannot both be offered to a model.
    holders: HashMap<String, SkillId>,
}

impl NameTable {
    /// Whether the skill holds the name of its last good revision.
    pub fn is_holder(&self, skill: &SkillState) -> bool {
        skill.last_good.as_ref().is_some_and(|good| self.holders.get(&good.skill.tool_name) == Some(&skill.id))
    }

    /// If the skill's candidate would give up one name for another, the skill that has the other and means to keep it.
    pub fn rival<'a>(
        &'a self,
        skill: &SkillState,
        sources: &Sources,
        recorded: &'a RecordedRevisions,
    ) -> Option<&'a SkillId> {
        let wanted = &skill.candidate()?.skill.tool_name;
        let is_wanted = |row: &LastGood| tool_name(&row.name) == *wanted;
        if !self.is_holder(skill) && recorded.get(&skill.id).is_none_or(is_wanted) {
            return None;
        }
        // Just after a start, only the store knows who holds a name.
        let recorded_holder = || recorded.rows().find(|(_, row)| is_wanted(row)).map(|(id, _)| id);
        let holder = self.holders.get(wanted).or_else(recorded_holder).filter(|holder| **holder != skill.id)?;
        sources.skill(holder)?.newest().is_none_or(|newest| newest.skill.tool_name == *wanted).then_some(holder)
    }

    /// Hands out the names, and returns an entry for each skill. A skill that loses a name loses its row in the store.
    pub fn assign(&mut self, sources: &Sources, roots: &[Root], recorded: &mut RecordedRevisions) -> Vec<CatalogEntry> {
        let mut conflicts = self.choose_holders(sources, roots, recorded);
        // Until a new skill has been read, even its name is a guess.
        let is_known = |(source, skill): &Claimant| {
            let is_read = !matches!(skill.latest, Latest::Unread);
            is_read || skill.last_good.is_some() || source.is_unsettled() || recorded.get(&skill.id).is_some()
        };
        let entry = |(source, skill): Claimant| {
            let path = skill.id.source.display(roots);
            let mut conflicts = conflicts.remove(&skill.id).unwrap_or_default();
            if let (Some(rival), Some(wanted)) = (self.rival(skill, sources, recorded), skill.candidate()) {
                conflicts.insert(0, name_taken(&wanted.skill.tool_name, &rival.source.display(roots), &path));
            }
            self.entry(source, skill, path, conflicts)
        };
        sources.skills().filter(is_known).map(entry).collect()
    }

    fn choose_holders<'a>(
        &mut self,
        sources: &'a Sources,
        roots: &[Root],
        recorded: &mut RecordedRevisions,
    ) -> Conflicts<'a> {
        let mut claims: HashMap<String, Vec<Claimant>> = HashMap::new();
        let mut conflicts = self.collection_conflicts(sources, roots, recorded);
        for (source, skill) in sources.skills() {
            if conflicts.contains_key(&skill.id) {
                recorded.forget_if_known(&skill.id);
            } else if let Some(name) = claimed_name(skill) {
                claims.entry(tool_name(name)).or_default().push((source, skill));
            }
        }
        let oldest_unread_scan = sources.iter().filter(|source| source.is_reading()).map(|source| source.scan).min();
        let mut holders = HashMap::new();
        for (tool, mut claimants) in claims {
            let holds = |skill: &SkillState| self.holders.get(&tool) == Some(&skill.id);
            claimants.sort_by_cached_key(|(_, skill)| {
                let since = recorded.get(&skill.id).filter(|row| tool_name(&row.name) == tool).map(|row| row.since_ms);
                let (is_newcomer, location) = (since.is_none(), &skill.id.source);
                (is_newcomer, since, !holds(skill), location.root, location.path.matches('/').count())
            });
            // A skill that serves gives way only to one that can serve.
            let can_serve = |skill: &SkillState| skill.last_good.is_some();
            let serving = claimants.iter().copied().find(|(_, skill)| holds(skill) && can_serve(skill));
            let (winner_source, winner) = serving.filter(|_| !can_serve(claimants[0].1)).unwrap_or(claimants[0]);
            // Skills that arrive together are ranked together, whichever of them is read first.
            let awaits_others = serving.is_none() && oldest_unread_scan.is_some_and(|scan| scan <= winner_source.scan);
            if !can_serve(winner) || awaits_others {
                continue;
            }
            // A directory that was moved is not in conflict with itself.
            let is_leaving = matches!(winner_source.presence(), Presence::Missing(_));
            for (_, loser) in claimants.iter().filter(|(_, it)| it.id != winner.id && can_serve(it) && !is_leaving) {
                recorded.forget_if_known(&loser.id);
                let (winner_path, loser_path) = (winner.id.source.display(roots), loser.id.source.display(roots));
                conflicts.entry(&loser.id).or_default().push(name_taken(&tool, &winner_path, &loser_path));
                let message = format!("`{loser_path}` also wants the tool name `{tool}`, and does not serve");
                let warning = Diagnostic::warning("duplicate-name", message).hint("rename or remove one of them");
                let warnings = conflicts.entry(&winner.id).or_default();
                warnings.extend((warnings.len() < MAX_LOSERS_NAMED).then_some(warning));
            }
            holders.insert(tool, winner.id.clone());
        }
        self.holders = holders;
        conflicts
    }

    /// Members share their collection's `data_dir`, so a collection's name belongs to one source, by the same rules.
    fn collection_conflicts<'a>(
        &self,
        sources: &'a Sources,
        roots: &[Root],
        recorded: &RecordedRevisions,
    ) -> Conflicts<'a> {
        let mut claims: HashMap<&str, Vec<&SkillState>> = HashMap::new();
        for (source, skill) in sources.skills().filter(|(_, skill)| skill.id.member.is_some()) {
            // A directory that was moved is not in conflict with itself.
            let name = claimed_name(skill).filter(|_| !matches!(source.presence(), Presence::Missing(_)));
            if let Some(collection) = name.and_then(|name| collection_name(name)) {
                claims.entry(collection).or_default().push(skill);
            }
        }
        let mut conflicts = Conflicts::new();
        for (name, members) in claims {
            let rank = |skill: &&&SkillState| {
                let row = recorded.get(&skill.id).filter(|row| Some(&row.name) == claimed_name(skill));
                let (since, location) = (row.map(|row| row.since_ms), &skill.id.source);
                (since.is_none(), since, !self.is_holder(skill), location.root, location.path.matches('/').count())
            };
            let owner = &members.iter().min_by_key(rank).expect("a claim has a member").id.source;
            for loser in members.iter().filter(|member| member.id.source != *owner) {
                let message = format!("the collection's name `{name}` belongs to `{}`", owner.display(roots));
                let error = Diagnostic::error("duplicate-name", message).hint("give one of them another `name`");
                conflicts.insert(&loser.id, vec![error]);
            }
        }
        conflicts
    }

    fn entry(&self, source: &Source, skill: &SkillState, path: String, conflicts: Vec<Diagnostic>) -> CatalogEntry {
        let has_lost_name = conflicts.iter().any(Diagnostic::is_error);
        let mut diagnostics = [conflicts, skill.diagnostics(), source.diagnostics()].concat();
        diagnostics.sort_by_key(|diagnostic| !diagnostic.is_error());
        let good = skill.last_good.as_ref().filter(|good| good.is_granted());
        let serving = good.filter(|_| self.is_holder(skill)).map(|good| good.skill.clone());
        let is_pending = skill.is_reachable && (matches!(skill.latest, Latest::Unread) || skill.is_pending());
        let status = match serving {
            _ if skill.is_disabled() => Status::Disabled,
            Some(_) if skill.is_reachable && skill.is_current() && skill.held.is_none() => Status::Ready,
            Some(_) if is_pending => Status::Preparing,
            Some(_) => Status::Stale,
            None if !has_lost_name && (is_pending || good.is_some() || skill.is_restoring()) => Status::Preparing,
            None => Status::Unavailable,
        };
        let name = claimed_name(skill).unwrap_or(&skill.name).clone();
        let rejected = if let Latest::Rejected(rejection) = &skill.latest { rejection.skill.clone() } else { None };
        let newest = skill.newest().map(|revision| revision.skill.clone()).or(rejected);
        let member = skill.id.member.clone();
        CatalogEntry {
            tool_name: tool_name(&name),
            name,
            path,
            member,
            status,
            diagnostics,
            serving,
            newest,
            held: skill.held.clone(),
            switches: EntrySwitches::default(),
        }
    }
}

/// The name that a skill serves under, or soon may.
fn claimed_name(skill: &SkillState) -> Option<&String> {
    let is_on_its_way = skill.is_pending() || skill.is_restoring();
    skill.last_good.as_ref().map(|good| &good.skill.name).or(is_on_its_way.then_some(&skill.name))
}

fn name_taken(tool: &str, winner: &str, loser: &str) -> Diagnostic {
    let message = format!("the tool name `{tool}` belongs to `{winner}`, so `{loser}` cannot serve under it");
    Diagnostic::error("duplicate-name", message).hint("give one of them another `name`, or remove it")
}
