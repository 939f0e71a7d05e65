//! Builds a remote collection's members from their pins, and holds what its source now says otherwise.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use serde_json::json;

use crate::{
    catalog::{
        difference::changes,
        held_definition::HeldDefinition,
        revision::{LoadedSkill, Rejection, UnlistedCollection},
    },
    config::Config,
    skill::{Diagnostic, Run, collection::Definition, collection_name},
    store::{
        pins::{PinnedCollection, Pins},
        revisions::KeptRevision,
    },
};

pub fn pinned_collection(collection: &UnlistedCollection) -> PinnedCollection {
    let format = if matches!(collection.manifest.stand_in.run, Run::Mcp(_)) { "mcp" } else { "openapi" };
    PinnedCollection { name: collection.manifest.name.clone(), format }
}

/// The members as they were when they were `recorded` as good. An accepted definition may have failed the gate since, so
/// that is not always with their newest pins. This blocks.
pub fn recorded_members(
    collection: &UnlistedCollection,
    mut pins: Pins,
    recorded: &[KeptRevision],
    config: &Config,
) -> Result<Vec<LoadedSkill>, Rejection> {
    let of_collection = |row: &&KeptRevision| {
        row.digest == collection.digest && collection_name(&row.name) == Some(&collection.manifest.name)
    };
    let rows: HashMap<_, _> = recorded.iter().filter(of_collection).map(|row| (&row.member, row)).collect();
    for earlier in std::mem::take(&mut pins.replaced).into_iter().map(|(name, json)| Definition { name, json }) {
        let row = rows.get(&earlier.name);
        if row.is_some_and(|row| row.revision == collection.manifest.revision_of(&row.name, &earlier)) {
            pins.by_name.insert(earlier.name, earlier.json);
        }
    }
    members_from_pins(collection, None, &pins, config)
}

/// The members for what the source has `offered`. Without that, they are those of all the pins. This blocks.
pub fn members_from_pins(
    collection: &UnlistedCollection,
    offered: Option<&[Definition]>,
    pins: &Pins,
    config: &Config,
) -> Result<Vec<LoadedSkill>, Rejection> {
    let offered_names: Option<HashSet<_>> = offered.map(|offered| offered.iter().map(|it| it.name.as_str()).collect());
    let still_offered =
        pins.by_name.iter().filter(|(name, _)| offered_names.as_ref().is_none_or(|it| it.contains(name.as_str())));
    let mut pinned: Vec<_> =
        still_offered.map(|(name, json)| Definition { name: name.clone(), json: json.clone() }).collect();
    pinned.sort_by(|a, b| a.name.cmp(&b.name));
    let known: Vec<_> =
        pins.by_name.keys().map(String::as_str).chain(offered_names.iter().flatten().copied()).collect();
    let mut members = collection.members_of(&pinned, &known, config)?;

    let is_pin = |definition: &&Definition| pins.by_name.get(&definition.name) == Some(&definition.json);
    // Sessions may have the pin and an earlier one side by side. To hold that would only undo the acceptance.
    let confirmed: HashSet<_> = offered.into_iter().flatten().filter(is_pin).map(|it| &it.name).collect();
    let is_earlier_pin =
        |it: &Definition| pins.replaced.iter().any(|(name, json)| (name, json) == (&it.name, &it.json));
    let differs = |it: &&Definition| !(is_pin(it) || confirmed.contains(&it.name) && is_earlier_pin(it));
    let difference = |definition: &Definition| {
        let pin = pins.by_name.get(&definition.name).map(|pin| pin.view().to_value());
        let found = changes(pin.as_ref().unwrap_or(&json!({})), &definition.json.view().to_value());
        (pin.is_none() || !found.is_empty()).then(|| (definition.name.clone(), (definition.clone(), found)))
    };
    let mut changed: HashMap<_, _> = offered.into_iter().flatten().filter(differs).filter_map(difference).collect();
    // Each is loaded as it would be once accepted, which gives its name, its errors, and whether it is exposed at all.
    let definitions: Vec<_> = changed.values().map(|(definition, _)| definition.clone()).collect();
    let candidates = if changed.is_empty() {
        Vec::new()
    } else {
        collection.members_of(&definitions, &known, config).unwrap_or_default()
    };
    for LoadedSkill { member, revision, .. } in candidates {
        let (definition, changes) =
            changed.remove(member.as_deref().unwrap_or_default()).expect("it was built from one of these");
        let Rejection { name, mut diagnostics, .. } = revision.map_or_else(|rejection| rejection, Rejection::from);
        diagnostics.retain(Diagnostic::is_error);
        let serving = members.iter_mut().find(|it| it.member == member);
        let (digest, is_new, collection) = (definition.digest(), serving.is_none(), pinned_collection(collection));
        let held =
            Some(Arc::new(HeldDefinition { digest, is_new, changes, errors: diagnostics, collection, definition }));
        match serving {
            Some(serving) => serving.held = held,
            None => {
                members.push(LoadedSkill { member, revision: Err(Rejection { name, ..Rejection::default() }), held })
            }
        }
    }
    // With no member left, the collection would vanish without a word.
    let is_empty = || {
        collection
            .rejected(vec![Diagnostic::error("no-members", "its source no longer has anything that `expose` serves")])
    };
    if members.is_empty() { Err(is_empty()) } else { Ok(members) }
}
