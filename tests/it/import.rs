//! `skillgate import` writes manifests that serve, and that hold no credential.

use crate::support::{mcp_server::*, *};

/// Everything that has been written below `skills`.
fn written(site: &Site) -> String {
    let files =
        walkdir::WalkDir::new(site.path("skills")).into_iter().flatten().filter(|entry| entry.file_type().is_file());
    files.map(|file| fs::read_to_string(file.path()).unwrap()).collect()
}

/// Grants the secrets with the lines that the command has printed, and gives each its value.
fn follow_advice(site: &Site, printed: &str, values: &[(&str, &str)]) {
    let advice =
        printed.lines().filter_map(|line| line.trim().strip_prefix("- {name: ").map(|rest| format!("{{name: {rest}")));
    let grants: Vec<Value> = advice.map(|line| serde_yaml::from_str(&line).unwrap()).collect();
    assert_eq!(Vec::from_iter(grants.iter().map(|it| text(&it["name"]))), Vec::from_iter(values.iter().map(|it| it.0)));
    values.iter().for_each(|(name, value)| _ = site.env(name, value));
    site.set(json!({"secrets": grants}));
}

#[test]
fn a_document_is_copied_with_its_parts_and_its_scheme_becomes_a_secret() {
    let (site, server) = (Site::new(), Server::start(|_, _| respond(200, &[], "[]")));
    let schemes = json!({"basic": {"type": "http", "scheme": "basic"}, "token": {"type": "http", "scheme": "bearer"}});
    let document = json!({
        "openapi": "3.0.0", "info": {"title": "Pet Store API"}, "servers": [{"url": "/v1"}],
        "security": [{"basic": []}, {"token": []}], "components": {"securitySchemes": schemes},
        "paths": {"/pets": {"$ref": "parts/pets.yaml"}, "/x\n\"*\": a": {"get": {"operationId": "list[*]: #"}}},
    });
    site.write("docs/api.json", document.to_string())
        .write("docs/parts/pets.yaml", "get: {}")
        .write("docs/other", "private");
    says!(site.cli(&["import", "docs/api.json"]).unwrap_err(), "--url");
    let printed = site.cli(&["import", "docs/api.json", "--url", &format!("{}/v1", server.url)]).unwrap();
    assert!(!written(&site).contains("private"));
    says!(site.cli(&["import", "docs/api.json", "--url", &server.url]).unwrap_err(), "--name");

    follow_advice(&site, &printed, &[("PET_STORE_TOKEN", "s3cr3t")]);
    let gateway = site.start();
    assert_eq!(each(&gateway.get("/skills")["skills"], "/diagnostics"), json!([[], []]));
    gateway.run("pet_store:get_pets").data();
    let request = &server.requests()[0];
    assert_eq!((&*request.target, request.headers["authorization"].to_str().unwrap()), ("/v1/pets", "Bearer s3cr3t"));
}

#[test]
fn a_remote_document_does_not_choose_where_a_header_goes() {
    let site = Site::new();
    let document =
        json!({"openapi": "3.0.0", "servers": [{"url": "http://127.0.0.1:9/v1"}], "paths": {"/a": {"get": {}}}});
    let server = Server::start(move |_, _| respond(200, &[], &document));
    let import = |more: &[&str]| {
        site.cli(&[&["import", &server.url, "--header", "Authorization: Bearer s3cr3t"], more].concat())
    };
    says!(import(&[]).unwrap_err(), "would send your headers to http://127.0.0.1:9");
    import(&["--url", "http://127.0.0.1:9/v1"]).unwrap();
    assert!(!server.requests().last().unwrap().headers.contains_key("authorization"));
}

#[test]
fn a_servers_url_gives_its_tools_with_their_hints_and_its_token_is_not_written() {
    let (site, elsewhere) = (Site::new(), Site::new());
    let server = remote(&elsewhere, "modern", "", "");
    let hinted = |hints: Value| json!({"description": "d", "annotations": hints});
    set_tools(
        &elsewhere,
        json!({"echo": hinted(json!({"readOnlyHint": true})), "write": hinted(json!({"destructiveHint": true}))}),
    );
    let url = server.url().replace("//", "//ann:p%40ss-word@");
    let printed = site.cli(&["import", &url, "--name", "up", "--header", "X-Api-Key: s3cr3t"]).unwrap();
    says!(written(&site), "echo: {readonly: true}", "write: {readonly: false}  # Destructive", "pid: {}");
    assert!(!["s3cr3t", "ss-word"].iter().any(|secret| written(&site).contains(secret) || printed.contains(secret)));

    follow_advice(&site, &printed, &[("UP_API_KEY", "s3cr3t"), ("UP_PASSWORD", "p@ss-word")]);
    let gateway = site.start();
    assert_eq!(gateway.until("up:echo", "ready")["kind"], "read");
    gateway.run("up:echo").data();
    has!(parse(&noted(&elsewhere, "headers")[0]), {"x-api-key": "s3cr3t", "authorization": "Basic YW5uOnBAc3Mtd29yZA=="});
}

#[test]
fn a_pasted_block_gives_a_collection_for_each_server_that_can_have_one() {
    let site = Site::new();
    site.write("elsewhere/server.py", CODE);
    site.write("out/quarterly-reports-2026-12/keep", "");
    let arguments = json!([site.path("elsewhere/server.py"), site.path("out/quarterly-reports-2026-12"), "legacy"]);
    let pasted = format!(
        "\u{feff}// From the client's settings.\r\n\"mcpServers\": {{\r\n\t\"My Tools\": {{\"command\": \"python3\", \"args\": {arguments},\r\n\
         \t\t\"env\": {{\"SERVICE_PW\": \"hunter2\", \"LOG_LEVEL\": \"{{{{ debug\"}}}},\r\n\
         \t\"away\": {{\"url\": \"http://127.0.0.1:{}/mcp?key=hunter3\", \"headers\": {{\"Authorization\": \"Bearer ${{AWAY_TOKEN}}\"}}}},\r\n\
         \t\"boxed\": {{\"command\": \"docker\", \"args\": [\"run\", \"-e\", \"KEY=hunter4\"]}},\r\n}}\r\n",
        free_port()
    );
    site.write("pasted.txt", pasted);
    let printed = site.cli(&["import", "pasted.txt"]).unwrap_err();
    says!(
        printed,
        "my_tools/skill.yaml, with 13 skills",
        "could not be listed",
        "`boxed` was not imported",
        "container"
    );
    assert!(!written(&site).contains("hunter") && !printed.contains("hunter"));

    follow_advice(&site, &printed, &[("MY_TOOLS_SERVICE_PW", "hunter2"), ("AWAY_KEY", "hunter3"), ("AWAY_TOKEN", "t")]);
    let variables = site.start().run("my_tools:environment").data()["variables"].take();
    has!(variables, {"SERVICE_PW": "***", "LOG_LEVEL": "{{ debug"});
}

#[test]
fn servers_with_the_same_variable_or_a_like_key_stay_apart_and_their_paths_are_resolved() {
    let site = Site::new();
    site.write("project/server.py", CODE).write("project/data/keep", "").write("project/legacy/keep", "");
    let server = |data: &str, key: &str| {
        let env = json!({"API_KEY": key, "STATE_FILE": "/tmp/no-such-state.json"});
        json!({"command": "python3", "args": ["server.py", data, "legacy"], "cwd": "${workspaceFolder}/project", "env": env})
    };
    let servers = json!({
        "github.com/a/files": server("./data", "hunter2"), "github.com/b/files": server("${workspaceFolder}/data", "hunter3"),
        "@acme/bare": server("data/", "hunter4"), "off": {"command": "nothing", "disabled": true},
    });
    site.write("pasted.json", format!("/* Ours,\n   as of today. */ {servers}"));
    let printed = site.cli(&["import", "pasted.json"]).unwrap();
    says!(printed, "Skipped `off`", "files_2/skill.yaml, with 13 skills", "`STATE_FILE` names");
    follow_advice(&site, &printed, &[("FILES_API_KEY", "a"), ("FILES_2_API_KEY", "b"), ("ACME_BARE_API_KEY", "c")]);
    let data = site.path("project/data").canonicalize().unwrap();
    assert_eq!(written(&site).matches(&format!("write: [{}]", json!(data))).count(), 3);
}

#[test]
fn a_package_from_a_registry_of_its_own_or_behind_an_unknown_option_is_not_installed() {
    let (site, registry) = (Site::new(), Server::start(|_, _| respond(404, &[], "")));
    site.set(json!({"dependencies": {"npm_registry": registry.url, "python_index": registry.url}}));
    for (server, cause) in [
        (json!({"command": "npx -y --registry http://127.0.0.1:9 corp"}), "npm_registry"),
        (json!({"command": "uvx --index-url=http://127.0.0.1:9 corp"}), "python_index"),
        (json!({"command": "uvx corp", "env": {"UV_INDEX_URL": "http://127.0.0.1:9"}}), "python_index"),
        (json!({"command": "npx @corp/a", "env": {"npm_config_@corp:registry": "http://127.0.0.1:9"}}), "npm_registry"),
        (json!({"command": "uvx --prerelease allow corp"}), "`--prerelease`"),
    ] {
        site.write("pasted.json", json!({"corp": server}).to_string());
        says!(site.cli(&["import", "pasted.json"]).unwrap_err(), cause);
    }
    assert!(registry.requests().is_empty() && written(&site).is_empty());

    site.write("mine/server.py", "").write("mine/requirements.txt", "six");
    site.write(
        "pasted.json",
        json!({"mine": {"command": "uv run --with mcp[cli,ws],rich>1,<99 mcp run mine/server.py"}}).to_string(),
    );
    site.cli(&["import", "pasted.json"]).unwrap();
    says!(written(&site), "command: [mcp, run, server.py]", "six\nmcp[cli,ws]\nrich>1,<99\n");
}

#[test]
fn a_bridges_header_is_filled_from_its_variables() {
    let (site, server) = (Site::new(), Server::start(|_, _| respond(401, &[], "")));
    let words = json!(["mcp-remote", server.url, "--header", "Authorization:${AUTH}", "--header", "X-Id:${ID}"]);
    site.write(
        "pasted.json",
        json!({"a": {"command": "npx", "args": words, "env": {"AUTH": "Bearer s3cr3t", "ID": "s3cr3t-too"}}})
            .to_string(),
    );
    site.cli(&["import", "pasted.json"]).unwrap();
    assert_eq!(server.requests()[0].headers["authorization"], "Bearer s3cr3t");
    assert!(!written(&site).contains("s3cr3t"));
}

#[test]
fn what_is_none_of_the_three_is_refused_and_nothing_is_written() {
    let (site, server) = (Site::new(), Server::start(|_, _| respond(200, &[], "<html>")));
    site.write("a.json", r#"{"name": "a"}"#);
    says!(site.cli(&["import", "a.json"]).unwrap_err(), "has no `mcpServers`");
    site.write("c.yaml", "{openapi: 3.0.0, paths: {/a: {$ref: skill.yaml}}}").write("skill.yaml", "get: {}");
    says!(site.cli(&["import", "c.yaml", "--url", &server.url]).unwrap_err(), "rename that file");
    says!(site.cli(&["import", "b.json"]).unwrap_err(), "cannot read b.json");
    says!(
        site.cli(&["import", &server.url]).unwrap_err(),
        "cannot be imported as an OpenAPI document or as an MCP server"
    );
    assert_eq!(written(&site), "");
}
