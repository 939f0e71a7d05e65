//! Checks of the files that describe skills: OpenAPI documents, collections' manifests, MCP clients' settings, and the
//! edits that `skillgate improve` makes to YAML.

use std::{collections::HashSet, sync::Arc};

use serde_json::{Map, Value, json};

use super::{
    CONFIG,
    group::{Group, Parser, snapshot_of},
    tools,
};
use crate::{
    cli::import::{draft::Draft, mcp_servers},
    json::{self, MAX_NESTING},
    openapi::{self, DocumentSource, Documents, Operation, Service},
    schema::Parameters,
    skill::{
        Diagnostic, Run, Skill,
        collection::{CollectionManifest, DescribedFunction},
        manifest,
    },
    yaml,
};

pub const GROUP: Group = Group(&[
    Parser {
        check: openapi_document,
        seeds: &[
            include_bytes!("../../examples/collections/holidays/api.yaml"),
            include_bytes!("../../tests/fuzz/seeds/openapi.json"),
            include_bytes!("../../tests/fuzz/seeds/swagger.json"),
        ],
    },
    Parser {
        check: collection,
        seeds: &[
            include_bytes!("../../examples/collections/holidays/skill.yaml"),
            include_bytes!("../../examples/collections/hotel/skill.yaml"),
            include_bytes!("../../examples/collections/time/skill.yaml"),
            b"from: {python: hotel.py}\nexpose:\n  'get_*': {secrets: [A], permissions: {network: false}}\n  \
              '{book,x}': false\n  _private: {name: other, confirmation_required: true}",
        ],
    },
    Parser {
        check: client_settings,
        seeds: &[
            br#"{"mcpServers": {"a": {"command": "npx", "args": ["-y", "@a/b@1", "--key=c"], "env": {"D": "${E}"}}}}"#,
            br#"{"servers": {"a": {"url": "https://u:p@a.example/mcp?k=${input:k}", "headers": {"X-A": "{{"}}}} // a"#,
            br#"{"a": {"command": "uvx --from b==1 --with c d"}, "b": {"command": ["npx", "mcp-remote", "http://a"]}}"#,
        ],
    },
    Parser {
        check: yaml_edits,
        seeds: &[
            include_bytes!("../../skills/cart/items/skill.yaml"),
            include_bytes!("../../skills/cart/items/evals.yaml"),
            b"a: &a [1, # b\r\n  2,\r\n]\r\nc: >- # d\r\n  e\r\n? f\r\ng:\r\n- h: *a\r\n-\r\n  - {i: }",
        ],
    },
]);

/// Checks that each operation has a name of its own, an entry in an imported manifest, and a schema that compiles or
/// a reason why not.
fn openapi_document(bytes: &[u8]) -> Option<()> {
    let documents = Documents::new(Documents::address_of("api.yaml"), openapi::parse(bytes.into()).ok()?).ok()?;
    let excerpts = documents.excerpts().ok().filter(|excerpts| !excerpts.is_empty())?;
    assert_eq!(excerpts.iter().map(|(name, _)| name).collect::<HashSet<_>>().len(), excerpts.len());
    let mut draft = Draft::new("api").unwrap();
    draft.expose_operations(&excerpts);
    let imported = yaml::parse(&draft.manifest(), MAX_NESTING).unwrap();
    assert_eq!(imported["expose"].as_object().map(Map::len), Some(excerpts.len()));

    let (document, url) = (DocumentSource::File("api.yaml".into()), Some("http://127.0.0.1:9".into()));
    let (headers, security, variables, arguments) = Default::default();
    let service = Service { document, url, headers, security, variables, arguments };
    let mut accepted = None;
    for described in excerpts.iter().filter_map(|(_, excerpt)| Operation::read(excerpt, &service).ok()) {
        let Ok((parameters, _)) = Parameters::compile(described.parameters) else { continue };
        assert!(tools(&Skill::new("tool", "A tool.", parameters, Run::NoCode)).iter().all(Value::is_object));
        accepted = Some(());
    }
    accepted
}

/// Checks that a collection loads or says why not, that only its exact name serves a private function, and that the
/// stand-in declares every member's secrets.
fn collection(bytes: &[u8]) -> Option<()> {
    let (_dir, snapshot) = snapshot_of(&[("skill.yaml", bytes), ("hotel.py", b""), ("api.yaml", b"")]);
    let snapshot = Arc::new(snapshot);
    manifest::load(snapshot.clone(), "digest", "folder", &CONFIG.limits).is_collection.then_some(())?;
    let says_why = |diagnostics: &Vec<Diagnostic>| assert!(diagnostics.iter().any(Diagnostic::is_error));
    let collection = CollectionManifest::load(snapshot, "digest", "folder", &CONFIG).inspect_err(says_why).ok()?;
    let functions = ["get_trip", "book", "_private"].map(|name| {
        let (is_public, parameters) = (!name.starts_with('_'), json!({"properties": {"a": {"type": "string"}}}));
        let described =
            json!({"name": name, "is_public": is_public, "description": "Does it.", "parameters": parameters});
        serde_json::from_str::<DescribedFunction>(&described.to_string()).unwrap()
    });
    for (function, member) in collection.members(&functions, &[], &CONFIG).inspect_err(says_why).ok()? {
        assert!(!function.starts_with('_') || collection.named.contains(&function));
        match member.skill {
            Some(skill) => assert!(skill.secrets.iter().all(|name| collection.stand_in.secrets.contains(name))),
            None => says_why(&member.diagnostics),
        }
    }
    Some(())
}

/// Checks that an imported server's manifest reads back as it was drafted, and never holds the server's token.
fn client_settings(bytes: &[u8]) -> Option<()> {
    const TOKEN: &str = "q7Zk2Rw9Xp4Lm8Tb";
    let settings = json::parse(&mcp_servers::without_comments(bytes), 16).ok()?;
    let mut accepted = None;
    for (_, server) in mcp_servers::find(&settings) {
        // An import copies the scripts that a command names, so no input may lead outside the current directory.
        let text = server.to_string();
        let names_path = ["\"/", "=/", " /", "\\", "~", "..", "workspaceFolder"].iter().any(|it| text.contains(it));
        if names_path && !server["command"].is_null() || text.contains(TOKEN) {
            continue;
        }
        let mut server = server.clone();
        for (block, name) in [("env", "API_TOKEN"), ("headers", "Authorization")] {
            let mut values = server[block].as_object().cloned().unwrap_or_default();
            values.insert(name.into(), TOKEN.into());
            server[block] = values.into();
        }
        let Ok(draft) = mcp_servers::draft("server", &server) else { continue };
        let manifest = draft.manifest();
        assert!(!manifest.contains(TOKEN), "{manifest}");
        assert_eq!(yaml::parse(&manifest, MAX_NESTING).unwrap()["from"], json!(draft.from), "{manifest}");
        accepted = Some(());
    }
    accepted
}

/// Checks that an edit at any of a document's first places is refused or reads back, and that a new key removes nothing.
fn yaml_edits(bytes: &[u8]) -> Option<()> {
    let (text, new) = (str::from_utf8(bytes).ok()?, json!("a: \"b\" # c\n"));
    let parse = |text: &str| yaml::parse(&yaml::normalize(text), 16).ok();
    let document = parse(text)?;
    let at = |document: &Value, path: &[&str]| {
        document.pointer(&path.iter().fold(String::new(), |pointer, step| json::join_pointer(&pointer, step))).cloned()
    };
    let mut places = vec![(Vec::<String>::new(), &document)];
    for _ in 0..8 {
        let Some((path, value)) = places.pop() else { break };
        let fields = value.as_object().into_iter().flatten().map(|(key, field)| (key.clone(), field));
        let items = value.as_array().into_iter().flatten().enumerate().map(|(at, item)| (at.to_string(), item));
        places.extend(fields.chain(items).map(|(step, child)| ([&path[..], &[step]].concat(), child)));

        let path = Vec::from_iter(path.iter().map(String::as_str));
        if let Ok(edited) = yaml::edit::set(text, &path, new.clone(), 16) {
            assert_eq!(at(&parse(&edited).unwrap(), &path).as_ref(), Some(&new));
        }
        if let Ok(edited) = yaml::edit::append(text, &path, new.clone(), 16) {
            assert_eq!(at(&parse(&edited).unwrap(), &path).unwrap().as_array().unwrap().last(), Some(&new));
        }
    }
    if document.as_object().is_some_and(|fields| !fields.contains_key("added")) {
        let edited = yaml::edit::set(text, &["added"], new, 16).ok()?;
        let mut kept = edited.chars();
        assert!(text.chars().all(|old| kept.any(|new| new == old)), "{edited:?}");
    }
    Some(())
}
