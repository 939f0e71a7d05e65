//! Decides which source gets each name, and so what the catalog shows.
//!
//! A name stays with whoever has held it longest by the store's clock. Among newcomers, the earlier root wins, then
//! the shallower path, then the path that sorts first.

use std::collections::{BTreeMap, HashMap};

use super::{
    ledger::Ledger,
    scan::{Place, Root},
    source::{Latest, Presence, Source},
    view::{Entry, Status},
};
use crate::{
    skill::{Diagnostic, tool_name},
    store::revisions::LastGood,
};

/// A winner names no more than this many of the sources that it shadows.
const MAX_SHADOWED: usize = 10;

pub type Sources = BTreeMap<Place, Source>;

#[derive(Default)]
pub struct Names {
    /// By tool name, since two names that share one cannot both be offered to a model.
    holders: HashMap<String, Place>,
}

impl Names {
    pub fn is_holder(&self, place: &Place, source: &Source) -> bool {
        source.good.as_ref().is_some_and(|good| self.holders.get(&good.skill.tool_name) == Some(place))
    }

    /// Makes clear revisions the good ones, and says if there were any. A skill that was renamed to a taken name keeps
    /// its old revision.
    pub fn promote(&self, sources: &mut Sources, ledger: &Ledger) -> bool {
        let clear = sources.iter().filter(|(_, source)| source.promotable().is_some() && source.is_clear());
        let places: Vec<_> = clear
            .map(|(place, _)| place)
            .filter(|place| self.rival(place, sources, ledger).is_none())
            .cloned()
            .collect();
        for place in &places {
            sources.get_mut(place).into_iter().for_each(Source::promote);
        }
        !places.is_empty()
    }

    /// For a source that would give up one name for another: who has the other, and means to keep it.
    fn rival<'a>(&'a self, place: &Place, sources: &Sources, ledger: &'a Ledger) -> Option<&'a Place> {
        let source = &sources[place];
        let wanted = &source.promotable()?.skill.tool_name;
        let is_wanted = |last: &LastGood| tool_name(&last.name) == *wanted;
        if !self.is_holder(place, source) && ledger.last_good(place).is_none_or(is_wanted) {
            return None;
        }
        // Just after a start, only the store knows.
        let recorded = || ledger.rows().find(|(_, last)| is_wanted(last)).map(|(place, _)| place);
        let holder = self.holders.get(wanted).or_else(recorded).filter(|holder| *holder != place)?;
        sources.get(holder)?.newest().is_none_or(|newest| newest.skill.tool_name == *wanted).then_some(holder)
    }

    /// Hands out the names, and returns an entry for each source.
    pub fn assign(&mut self, sources: &Sources, roots: &[Root], ledger: &mut Ledger) -> Vec<Entry> {
        let mut contests: HashMap<String, Vec<&Place>> = HashMap::new();
        for (place, source) in sources {
            if let Some(name) = claim(source) {
                contests.entry(tool_name(name)).or_default().push(place);
            }
        }
        // Skills that arrive together are ranked together, whichever of them is read first.
        let unread = sources.values().filter(|source| source.is_capturing()).map(|source| source.scan).min();
        let path =
            |place: &Place| format!("{}/{}", roots[place.root].label, place.path).trim_end_matches('/').to_owned();
        let mut holders = HashMap::new();
        let mut conflicts: HashMap<&Place, Vec<Diagnostic>> = HashMap::new();
        for (tool, mut places) in contests {
            let holds = |place: &Place| self.holders.get(&tool) == Some(place);
            places.sort_by_cached_key(|place| {
                let last = ledger.last_good(place).filter(|last| tool_name(&last.name) == tool);
                (
                    last.map_or(i64::MAX, |last| last.since_ms),
                    !holds(place),
                    place.root,
                    place.path.matches('/').count(),
                )
            });
            // One that serves gives way only to one that can.
            let can_serve = |place: &Place| sources[place].good.is_some();
            let serving = places.iter().copied().find(|place| holds(place) && can_serve(place));
            let first = serving.filter(|_| !can_serve(places[0])).unwrap_or(places[0]);
            let winner = &sources[first];
            if !can_serve(first) || (serving.is_none() && unread.is_some_and(|scan| scan <= winner.scan)) {
                continue;
            }
            let losers = places.iter().copied().filter(|place| *place != first && can_serve(place));
            // A directory that was moved is not in conflict with itself.
            for loser in losers.filter(|_| !matches!(winner.presence, Presence::Missing(_))) {
                ledger.forget_if_known(loser);
                conflicts.entry(loser).or_default().push(taken(&tool, &path(first), &path(loser)));
                let message = format!("`{}` also wants the tool name `{tool}`, and does not serve", path(loser));
                let warning = Diagnostic::warning("duplicate-name", message).hint("rename or remove one of them");
                let shadowed = conflicts.entry(first).or_default();
                shadowed.extend((shadowed.len() < MAX_SHADOWED).then_some(warning));
            }
            holders.insert(tool, first.clone());
        }
        self.holders = holders;

        let entry = |(place, source): (&Place, &Source)| {
            let mut diagnostics = conflicts.remove(place).unwrap_or_default();
            if let (Some(rival), Some(wanted)) = (self.rival(place, sources, ledger), source.promotable()) {
                diagnostics.insert(0, taken(&wanted.skill.tool_name, &path(rival), &path(place)));
            }
            let has_lost = diagnostics.iter().any(Diagnostic::is_error);
            diagnostics.extend(source.diagnostics());
            diagnostics.sort_by_key(|diagnostic| !diagnostic.is_error());
            let good = source.good.as_ref().filter(|good| good.is_granted());
            let serving = good.filter(|_| self.is_holder(place, source)).map(|good| good.skill.clone());
            let is_reachable = !matches!(source.presence, Presence::Unknown(_));
            let is_pending = is_reachable && (matches!(source.latest, Latest::Unread) || source.is_coming());
            let status = match serving {
                Some(_) if is_reachable && source.is_current() => Status::Ready,
                Some(_) if is_pending => Status::Preparing,
                Some(_) => Status::Stale,
                None if !has_lost && (is_pending || good.is_some() || source.is_restoring()) => Status::Preparing,
                None => Status::Unavailable,
            };
            let name = claim(source).unwrap_or(&source.name).clone();
            let rejected =
                if let Latest::Rejected(rejection) = &source.latest { rejection.skill.clone() } else { None };
            let newest = source.newest().map(|revision| revision.skill.clone()).or(rejected);
            Entry { tool_name: tool_name(&name), name, path: path(place), status, diagnostics, serving, newest }
        };
        // Until a new skill has been read, even its name is a guess.
        let is_known = |(place, source): &(&Place, &Source)| {
            !matches!(source.latest, Latest::Unread) || source.is_restless() || ledger.last_good(place).is_some()
        };
        sources.iter().filter(|pair| pair.1.good.is_some() || is_known(pair)).map(entry).collect()
    }
}

/// The name that a source serves under, or soon may.
fn claim(source: &Source) -> Option<&String> {
    let is_coming = source.is_coming() || source.is_restoring();
    source.good.as_ref().map(|good| &good.skill.name).or(is_coming.then_some(&source.name))
}

fn taken(tool: &str, winner: &str, loser: &str) -> Diagnostic {
    let message = format!("the tool name `{tool}` belongs to `{winner}`, so `{loser}` cannot serve under it");
    Diagnostic::error("duplicate-name", message).hint("give one of them another `name`, or remove it")
}
