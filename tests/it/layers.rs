//! The source keeps the shape that the architecture page describes: layers, no import cycles, and SQL in one place.

mod imports;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::LazyLock,
};

use self::imports::{Import, ModulePath, Source, Target};
use crate::support::*;

/// Every top-level module, from the highest layer to the lowest. A module may import from its own layer and those below.
const LAYERS: &[&[&str]] = &[
    // The ways in.
    &["cli", "console", "fuzz", "http", "mcp", "server"],
    // A running gateway, and what is asked of it.
    &["audit", "gateway", "quality", "reconfigure", "tools"],
    // The call path, and its guards.
    &["approval", "builtin", "call"],
    // Finding skills, and running them.
    &["catalog", "embed", "executor", "route", "runtime"],
    // What is kept and reported, and who may do what.
    &["client", "files", "model", "rules", "settings", "store", "telemetry", "trust", "webhook"],
    // Skills and their formats.
    &["openapi", "provider", "result", "schema", "skill", "template"],
    // What all of those share.
    &[
        "amount",
        "config",
        "disk",
        "effect",
        "envelope",
        "file_info",
        "hash",
        "json",
        "memory",
        "principal",
        "program",
        "task",
        "text",
        "usage",
        "yaml",
    ],
];

/// The imports from a higher layer, and the modules on which `layers` and the source disagree.
fn layer_violations(source: &Source, layers: &[&[&str]]) -> Vec<String> {
    let listed: BTreeSet<_> = layers.iter().flat_map(|layer| layer.iter().copied()).collect();
    let declared = source.top_level_modules();
    let mut violations = Vec::new();
    violations.extend(declared.difference(&listed).map(|module| format!("{module} is in no layer")));
    violations.extend(listed.difference(&declared).map(|module| format!("{module} is in a layer but does not exist")));
    let depth =
        |module: &ModulePath| layers.iter().position(|layer| module.iter().take(1).any(|it| layer.contains(&&**it)));
    for import in source.imports() {
        if let Target::Module(target) = &import.target
            && depth(&import.from).zip(depth(target)).is_some_and(|(from, target)| target < from)
        {
            violations.push(format!("{import}, from a higher layer"));
        }
    }
    violations
}

fn uses_of_sqlx_outside_store(source: &Source) -> Vec<String> {
    let is_in_store = |import: &Import| import.from.first().is_some_and(|module| module == "store");
    let imports = source.imports().into_iter();
    let uses = imports.filter(|import| import.target == Target::Crate("sqlx".into()) && !is_in_store(import));
    uses.map(|import| import.to_string()).collect()
}

/// Each set of sibling modules that import each other, with one import for each direction between two of them.
///
/// A module stands for everything below it. An import between a module and its own descendant is never part of a cycle.
fn cycles(source: &Source) -> BTreeMap<Vec<String>, Vec<String>> {
    let mut edges = BTreeMap::<String, BTreeMap<String, String>>::new();
    for import in source.imports() {
        let Target::Module(target) = &import.target else { continue };
        if let Some(fork) = import.from.iter().zip(target).position(|(from, target)| from != target) {
            let [from, target] = [&import.from, target].map(|module| module[..=fork].join("::"));
            edges.entry(from).or_default().entry(target).or_insert_with(|| import.to_string());
        }
    }
    let reachable_from = |start: &String| {
        let (mut reached, mut pending) = (BTreeSet::new(), vec![start.clone()]);
        while let Some(module) = pending.pop() {
            let targets = edges.get(&module).into_iter().flat_map(BTreeMap::keys);
            pending.extend(targets.filter(|target| reached.insert((*target).clone())).cloned());
        }
        reached
    };
    let mut cycles = BTreeMap::new();
    for module in edges.keys() {
        let members: Vec<_> =
            reachable_from(module).into_iter().filter(|it| reachable_from(it).contains(module)).collect();
        if !members.is_empty() {
            let inside =
                members.iter().flat_map(|member| &edges[member]).filter(|(target, _)| members.contains(target));
            let imports = inside.map(|(_, import)| import.clone()).collect();
            cycles.insert(members, imports);
        }
    }
    cycles
}

static SKILLGATE: LazyLock<Source> = LazyLock::new(|| Source::read(&Path::new(ROOT).join("src")));

#[test]
fn no_module_imports_from_a_layer_above_its_own() {
    let violations = layer_violations(&SKILLGATE, LAYERS);
    assert!(violations.is_empty(), "{violations:#?}");
}

#[test]
fn no_modules_import_each_other_at_any_depth() {
    let cycles = cycles(&SKILLGATE);
    assert!(cycles.is_empty(), "{cycles:#?}");
}

#[test]
fn only_the_store_uses_sqlx() {
    let uses = uses_of_sqlx_outside_store(&SKILLGATE);
    assert!(uses.is_empty(), "{uses:#?}");
}

fn made_up(files: &[(&str, &str)]) -> Source {
    let dir = tempfile::tempdir().unwrap();
    for (name, code) in files {
        let file = dir.path().join(name);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, code).unwrap();
    }
    Source::read(dir.path())
}

#[test]
fn the_check_finds_a_cycle_however_the_import_is_written() {
    let cycles_with = |right: &str| {
        let source = made_up(&[
            ("lib.rs", "mod folder;"),
            (
                "folder/mod.rs",
                "mod left; mod right; pub use left::{Left as Renamed, *}; pub struct Shared(right::Right);",
            ),
            ("folder/left.rs", "mod inner; pub struct Left; pub fn make() {}"),
            ("folder/left/inner.rs", "use crate::folder::right::Right;"),
            ("folder/right.rs", &format!("pub struct Right; {right}")),
        ]);
        cycles(&source).into_keys().collect::<Vec<_>>()
    };
    for import in [
        "use super::left::Left;",
        "use super::{Shared, left::{self}};",
        "use super::Renamed;",
        "use crate::folder::Left;",
        "use super::*; fn f(_: Left) {}",
        "use crate::folder; fn f() { folder::make() }",
        "fn f() { use super::make; }",
        "fn f() { assert!(matches!(1, super::Left)); }",
        "macro_rules! m { () => { $crate::folder::make() }; }",
        "#[schema(value_type = super::Left)] struct S;",
        "mod inline { impl super::super::Left {} }",
        "#[cfg(not(test))] use super::Left;",
    ] {
        assert_eq!(cycles_with(import), [["folder::left", "folder::right"]], "{import}");
    }
    for harmless in [
        "use super::Shared;",
        "use super::*; fn f(left: Shared) { assert!(left.make()); }",
        "use super::*; struct Left; fn f(_: Left) {}",
        "/** See [`super::Left`]. */ const TEXT: &str = \"super::Left\";",
        "pub(in crate::folder) fn f() {}",
        "#[cfg(test)] mod tests { use crate::folder::Left; }",
        "impl Right { #[cfg(all(test, unix))] fn f(_: super::Left) {} }",
    ] {
        assert!(cycles_with(harmless).is_empty(), "{harmless}");
    }
}

#[test]
fn the_check_finds_upward_imports_unlisted_modules_and_stray_sql() {
    let source = made_up(&[
        ("lib.rs", "mod high; mod store; mod unlisted; #[cfg(test)] mod testing;"),
        ("high.rs", "use crate::store::Pool; #[derive(sqlx::FromRow)] pub struct High;"),
        ("store.rs", "pub use sqlx::Pool; fn f(_: crate::high::High) {}"),
        ("unlisted.rs", "// sqlx::query"),
    ]);
    assert_eq!(
        layer_violations(&source, &[&["high", "gone"], &["store"]]),
        [
            "unlisted is in no layer",
            "gone is in a layer but does not exist",
            "store uses crate::high::High, from a higher layer"
        ]
    );
    assert_eq!(uses_of_sqlx_outside_store(&source), ["high uses crate::store::Pool", "high uses sqlx::FromRow"]);
}
