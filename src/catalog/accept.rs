//! An admin's acceptance of the definitions that are held.

use std::sync::Arc;

use super::{
    Loader, access,
    held_definition::{HELD_RULE, HeldDefinition, digest_of_all},
    view::{Catalog, CatalogEntry, Status},
};
use crate::{
    envelope::{Code, Failure},
    skill::Diagnostic,
    store::Store,
    text::clip,
    trust::{Caller, Role},
};

/// The members that are held under a member's name, or under their collection's.
fn held_under<'a>(catalog: &'a Catalog, name: &str) -> Vec<(&'a CatalogEntry, &'a Arc<HeldDefinition>)> {
    let held = catalog.entries().iter().filter_map(|entry| Some((entry, entry.held.as_ref()?)));
    held.filter(|(entry, held)| [&entry.name, &entry.tool_name, &held.collection.name].contains(&&name.to_owned()))
        .collect()
}

/// What would keep a definition from serving. A new member has errors of its own only while its collection is broken.
fn obstacle<'a>(entry: &'a CatalogEntry, held: &'a HeldDefinition) -> Option<&'a Diagnostic> {
    let of_collection = entry.diagnostics.iter().filter(|it| held.is_new && it.is_error() && it.rule != HELD_RULE);
    held.errors.iter().chain(of_collection).next()
}

/// Pins what this replica holds under `name`, waits until that serves here, and returns the members' names. With a
/// `digest`, it does so only if what is held is still what the admin has seen.
pub async fn accept(
    loader: &Loader,
    store: &Store,
    caller: &Caller,
    name: &str,
    digest: Option<&str>,
) -> Result<Vec<String>, Failure> {
    caller.require(Role::Admin)?;
    let catalog = loader.catalog();
    let mut held = held_under(&catalog, name);
    held.retain(|(entry, _)| caller.allows(&entry.name));
    let Some((_, first)) = held.first() else {
        let named = catalog.find(name).or(catalog.entries().iter().find(|entry| entry.collection() == Some(name)));
        return Err(match named.filter(|entry| caller.allows(&entry.name)) {
            Some(_) => Failure::new(Code::NotFound, format!("Nothing is held for `{}`.", clip(name, 200))),
            None => access::unknown(&catalog, caller, name),
        });
    };
    if digest.is_some_and(|seen| seen != digest_of_all(held.iter().map(|(_, held)| held.digest.as_str()))) {
        return Err(Failure::invalid(
            "Nothing was accepted: what is held has changed since that `digest`. Review it again.",
        ));
    } else if let Some((entry, error)) = held.iter().find_map(|(entry, held)| Some((entry, obstacle(entry, held)?))) {
        let message = format!("Nothing was accepted, since `{}` could not serve: {}.", entry.name, error.message);
        return Err(Failure::invalid(message).with("rule", error.rule.as_str()).with("hint", error.hint.clone()));
    }
    held.retain({
        let collection = first.collection.clone();
        move |(_, held)| held.collection == collection
    });
    let definitions: Vec<_> =
        held.iter().map(|(_, held)| (held.definition.name.as_str(), held.definition.json.json())).collect();
    store.pin(&held[0].1.collection, &definitions, Some(&caller.name)).await?;
    for (entry, held) in &held {
        tracing::info!(skill = entry.name, digest = held.digest, admin = &*caller.name, "a definition was accepted");
    }
    let is_settled = |now: &Catalog| {
        let is_on_its_way = |entry: &CatalogEntry, accepted: &HeldDefinition| {
            entry.status == Status::Preparing || entry.held.as_ref().is_some_and(|it| it.digest == accepted.digest)
        };
        !held.iter().any(|(entry, accepted)| now.find(&entry.name).is_some_and(|it| is_on_its_way(it, accepted)))
    };
    loader.take_up_acceptance(is_settled).await;
    Ok(held.iter().map(|(entry, _)| entry.name.clone()).collect())
}
