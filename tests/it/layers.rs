//! The source keeps the shape that the architecture page describes.

use std::collections::BTreeMap;

use regex::Regex;

use crate::support::*;

/// The top-level modules that each one names, outside its tests.
fn imports() -> BTreeMap<String, Vec<String>> {
    let (path, group) = (Regex::new(r"\bcrate::(\{[^;]*|\w+)").unwrap(), Regex::new(r"::\{[^{}]*\}|::\w+").unwrap());
    let (source, mut imports) = (Path::new(ROOT).join("src"), BTreeMap::<_, Vec<_>>::new());
    for file in walkdir::WalkDir::new(&source).into_iter().map(|entry| entry.unwrap().into_path()) {
        let module = Path::new(file.strip_prefix(&source).unwrap().iter().next().unwrap_or_default());
        if file.extension().is_some_and(|it| it == "rs") && !file.ends_with("tests.rs") {
            let (module, text) = (module.file_stem().unwrap().to_str().unwrap(), fs::read_to_string(&file).unwrap());
            assert!(["store", "build"].contains(&module) || !text.contains("sqlx::"), "{file:?} knows SQL");
            for found in path.captures_iter(text.split("#[cfg(test)]\nmod tests {").next().unwrap()) {
                let names = (0..4).fold(found[1].to_owned(), |names, _| group.replace_all(&names, "").into());
                let names = names.split(|c: char| !c.is_alphanumeric()).filter(|it| !["", module].contains(it));
                imports.entry(module.into()).or_default().extend(names.map(String::from));
            }
        }
    }
    imports
}

#[test]
fn no_module_imports_from_a_layer_above_it_or_in_a_cycle() {
    let library = fs::read_to_string(format!("{ROOT}/src/lib.rs")).unwrap();
    let layer = |module: &str| library.split("\n\n").position(|it| it.contains(&format!("mod {module};"))).unwrap();
    let mut imports = imports();
    assert!(imports["call"].contains(&"store".into()));
    for (module, imported) in &imports {
        imported.iter().for_each(|other| assert!(layer(module) <= layer(other), "{module} imports {other}"));
    }
    while let Some(leaf) = imports.keys().find(|it| imports[*it].iter().all(|other| !imports.contains_key(other))) {
        imports.remove(&leaf.clone());
    }
    assert!(imports.is_empty(), "a cycle among {:?}", imports.keys());
}
