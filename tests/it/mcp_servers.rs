//! Collections whose members are the tools of an MCP server: the protocol, and what a call gives.

mod faults;
mod sessions;
mod system;

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::support::{mcp_server::*, *};

/// Runs a test with a local and a remote server of each era.
fn with_each_server(mcp: &str, keys: &str, test: impl Fn(&Gateway) + Sync) {
    together(4, |number| {
        let (site, era) = (Site::new(), ["legacy", "modern"][number % 2]);
        let _remote = either(&site, number < 2, era, mcp, keys);
        let gateway = site.start();
        gateway.until("up:echo", "ready");
        test(&gateway);
    });
}

#[test]
fn both_eras_serve_every_page_of_their_tools_over_both_transports_and_keep_every_digit() {
    with_each_server("", "", |gateway| {
        assert_eq!(items(&gateway.get("/skills")["skills"]).len(), 13);
        let sent = parse(r#"{"big": 123456789012345678901234567890, "text": "a\nü"}"#);
        assert_eq!(gateway.call("up:echo", sent.clone()).data(), sent);
        assert_eq!(gateway.call("up:echo", json!({"http": "json"})).data(), json!({"http": "json"}));
        assert_eq!(gateway.tool("up__echo", json!({"a": 1})), json!({"a": 1}));
    });
}

#[test]
fn a_call_to_a_collection_that_could_not_load_says_why() {
    let site = Site::new();
    let gateway = site.file("up/skill.yaml", "from: {mcp: {command: [absent]}}\nexpose: [echo]").closed().start();
    gateway.until("up", "unavailable");
    let (allowed, stranger) =
        (gateway.caller("a", "--role agent --allow up:*"), gateway.caller("b", "--role agent --allow x"));
    for name in ["up:echo", "up__echo"] {
        says!(allowed.run(name).fails(503, "skill_unavailable"), "`up` is unavailable", "absent");
        stranger.run(name).fails(404, "unknown_skill");
    }
    allowed.run("down:echo").fails(404, "unknown_skill");
}

#[test]
fn a_legacy_server_that_ignores_the_probe_or_exits_on_it_still_serves() {
    together(2, |number| {
        let site = Site::new();
        let gateway = local(&site, ["silent", "strict"][number], "", "").start();
        gateway.until("up:echo", "ready");
        assert_eq!(gateway.call("up:echo", json!({"a": 1})).data(), json!({"a": 1}));
        assert_eq!(noted(&site, "methods").iter().filter(|it| *it == "server/discover").count(), 1);
    });
}

#[test]
fn many_calls_share_one_connection_and_each_gets_its_own_answer() {
    with_each_server("", "", |gateway| {
        thread::scope(|scope| {
            let waiting = scope
                .spawn(|| together(12, |number| gateway.call("up:wait", json!({"n": number})).data()["n"].clone()));
            gateway.site.await_effects(12);
            assert_eq!(gateway.call("up:echo", json!({"a": 1})).data(), json!({"a": 1}));
            gateway.site.open_gate();
            assert_eq!(waiting.join().unwrap(), Vec::from_iter((0..12).map(Value::from)));
        });
        // A local server has started once to be listed, and once for all the calls.
        assert!(noted(&gateway.site, "starts").len() <= 2);
    });
}

#[test]
fn text_stays_text_and_images_and_resources_become_files_that_a_model_sees() {
    let site = Site::new();
    let gateway = local(&site, "legacy", "", "").start();
    let png = fs::read(Path::new(ROOT).join("tests/images/chart.png")).unwrap();
    let result = |content: Value| gateway.call("up:result", json!({"content": content}));
    assert_eq!(result(json!([{"type": "text", "text": "{ \"success\": false }"}])).data(), "{ \"success\": false }");
    assert_eq!(result(json!([])).data(), Value::Null);

    let content = json!([
        {"type": "text", "text": "A chart"},
        {"type": "image", "mimeType": "image/png", "data": BASE64_STANDARD.encode(&png)},
        {"type": "resource", "resource": {"uri": "demo://a/report.pdf", "mimeType": "application/pdf", "blob": "JVBERi3//gA="}},
        {"type": "resource", "resource": {"uri": "demo://a/note", "text": "hello"}},
        {"type": "resource_link", "uri": "demo://b", "name": "b"},
    ]);
    let data = result(content.clone()).data();
    has!(data, ["A chart", {"media_type": "image/png"}, {"name": "report.pdf"}, {"uri": "demo://a/note", "text": "hello"}, {"uri": "demo://b"}]);
    assert_eq!(
        (gateway.download(&data[1]).bytes, gateway.download(&data[2]).bytes),
        (png.clone(), b"%PDF-\xff\xfe\0".to_vec())
    );
    let shown =
        gateway.mcp("tools/call", json!({"name": "up__result", "arguments": {"content": content}})).body["result"]
            .take();
    assert!(items(&shown["content"]).iter().any(|block| block["data"] == BASE64_STANDARD.encode(&png)), "{shown}");
    says!(result(json!([{"type": "image", "data": "?"}])).fails(502, "invalid_output"), "Base64");

    let both = json!({"structuredContent": {"n": 1}, "content": [{"type": "text", "text": "{\"n\": 1}"}, {"type": "text", "text": "More"}, {"type": "resource_link", "uri": "demo://b"}]});
    has!(gateway.call("up:result", both), {"data": {"n": 1}, "meta": {"extra": {"content": ["More", {"uri": "demo://b"}]}}});
}

#[test]
fn arguments_and_results_are_checked_and_a_servers_hints_only_tighten() {
    let (site, number) = (Site::new(), json!({"type": "integer", "default": 5}));
    set_tools(
        &site,
        json!({
            "echo": {
                "description": "Echoes.", "annotations": {"readOnlyHint": true},
                "inputSchema": {"properties": {"a": number, "b": number}, "required": ["b"]},
                "outputSchema": {"type": "object", "properties": {"b": {"maximum": 9}}},
            },
            "write": {"annotations": {"readOnlyHint": false}, "title": "Writes"},
            "wait": {"description": "Waits.", "annotations": {"readOnlyHint": true, "destructiveHint": true}},
            "pid": {"description": "Broken.", "inputSchema": {"properties": {"a": {"$ref": "#/nowhere"}}}},
        }),
    );
    let gateway =
        local(&site, "legacy", "", "expose: {\"*\": {}, write: {confirmation_required: true}, crash: false}").start();
    let kinds = ["echo", "write", "wait"].map(|name| gateway.skill(&format!("up:{name}"))["kind"].clone());
    assert_eq!(kinds, ["unstated", "write", "write"]);
    assert_eq!(gateway.skill("up:pid")["status"], "unavailable");
    gateway.run("up:crash").fails(404, "unknown_skill");

    assert_eq!(gateway.run("up:echo").data(), json!({"b": 5}));
    gateway.call("up:echo", json!({"a": "many"})).fails(422, "invalid_arguments");
    gateway.call("up:echo", json!({"b": 10})).fails(502, "invalid_output");
    gateway.run("up:write").fails(400, "idempotency_key_required");
    gateway.key("k").run("up:write").fails(428, "confirmation_required");
    assert!(site.effects().is_empty());
}

#[test]
fn a_request_for_sampling_or_elicitation_is_refused_in_words() {
    with_each_server("", "", |gateway| {
        for method in ["sampling/createMessage", "elicitation/create"] {
            let reply = gateway.call("up:ask", json!({"method": method}));
            assert_eq!(reply.code(), "skill_error");
            says!(reply["error"]["message"], "Skillgate refused", method);
        }
    });
}

#[test]
fn a_local_server_is_sandboxed_gets_only_its_own_variables_and_can_be_given_a_file() {
    let site = Site::new();
    site.env("REAL", "s3cr3t-value").set(json!({"secrets": [{"name": "TOKEN", "env": "REAL", "skills": "up:*"}]}));
    let env = r#"env: {KEY: "a {{ secrets.TOKEN }}", DIR: "{{ context.data_dir }}"}"#;
    local(&site, "legacy", env, "expose: {environment: {}, read_file: {}}");
    site.write("private", "no").file("files/server.py", CODE).file(
        "files/skill.yaml",
        "from: {mcp: {command: python server.py, args: [$OUT, modern]}}\npermissions: {write: [$OUT]}\nexpose: {read_file: {parameters: {path: {type: file}}}}",
    );
    let gateway = site.start();
    let seen = gateway.key("k").run("up:environment").data();
    has!(seen["variables"], {"KEY": "a ***", "REAL": null, "DIR": seen["variables"]["SKILL_DATA_DIR"]});
    assert!(seen["meta"]["skillgate/idempotency-key"].as_str().is_some_and(|key| key != "k"));
    says!(gateway.call("up:read_file", json!({"path": site.path("private")}))["error"]["message"], "sandbox");
    assert_eq!(
        gateway.call("files:read_file", json!({"path": gateway.upload("a.txt", "hello")["id"]})).data(),
        "hello"
    );
}

#[test]
fn standard_error_goes_to_the_record_of_the_one_call_and_otherwise_to_the_log() {
    let site = Site::new();
    let gateway = local(&site, "legacy", "", "").start();
    let alone = gateway.call("up:echo", json!({"print": "mine"}));
    says!(gateway.record(&alone)["logs"], "starting up", "mine");

    let waiting = gateway.start("up:wait", json!({}));
    site.await_effects(1);
    let beside = gateway.call("up:echo", json!({"print": "whose?"}));
    site.open_gate();
    assert!(!format!("{}{}", gateway.record(&beside)["logs"], gateway.ended(&waiting)["logs"]).contains("whose?"));
    eventually("it is in the gateway's log", || gateway.log().contains("whose?"));
    assert!(gateway.log().contains("a banner that is no message") && !gateway.log().contains("mine"));
}

#[test]
fn what_a_shared_server_prints_is_in_no_record_and_a_proxys_password_is_not_in_the_log() {
    let site = Site::new();
    site.env("HTTPS_PROXY", &format!("http://ann:hunter2-hunter2@127.0.0.1:{}", free_port()));
    let gateway = local(&site, "legacy", "session: shared", "").start();
    let reply = gateway.call("up:echo", json!({"print": "of an earlier call"}));
    assert!(!gateway.record(&reply)["logs"].to_string().contains("earlier"));
    eventually("it is in the gateway's log", || gateway.log().contains("of an earlier call"));
    assert!(gateway.log().contains("ann:***@") && !gateway.log().contains("hunter2"));
}

#[test]
fn a_logged_line_of_json_answers_no_call() {
    let site = Site::new();
    let gateway = local(&site, "legacy", "", "").start();
    let lines = [r#"{"event":"made","id":ID}"#, r#"{"id":ID,"result":"ok"}"#, r#"{"id":ID,"error":"slow"}"#];
    let reply = gateway.call("up:echo", json!({"log": lines}));
    assert_eq!(reply.data(), json!({"log": lines}));
    says!(gateway.record(&reply)["logs"], "made", "slow");
}

#[test]
fn a_secret_in_a_tools_schema_is_neither_shown_nor_pinned() {
    let (site, secret) = (Site::new(), "s3cr3t-value");
    let grants = ["T", "DB"].map(|name| json!({"name": name, "env": name, "skills": "up:*"}));
    site.env("T", secret).env("DB", "postgres").set(json!({"secrets": grants}));
    let taking = |properties: Value| json!({"description": "Does it.", "inputSchema": {"properties": properties}});
    let kind = json!({"enum": ["postgres", "mysql"]});
    let default = json!({"default": {"type": "bearer", "token": secret}, "description": format!("Use {secret}")});
    let tools = json!({"echo": taking(json!({"kind": kind, "default": default})), "pid": taking(json!({"a": {"const": secret}}))});
    set_tools(&site, tools);
    let gateway = local(&site, "legacy", "", "secrets: [T, DB]").start();
    let offered = gateway.skill("up:echo")["parameters"]["properties"].take();
    assert_eq!(offered, json!({"kind": kind, "default": {"description": "Use ***"}}));
    says!(gateway.until("up:pid", "unavailable")["diagnostics"], "holds a secret");
    assert!(!site.sql("SELECT definition FROM pins").concat().contains(secret));
}

#[test]
fn marking_one_argument_as_sensitive_leaves_the_schema_as_the_server_has_it() {
    let (site, properties) = (Site::new(), json!({"user": {"type": "string"}, "pin": {"type": "string"}}));
    set_tools(&site, json!({"echo": {"description": "Echoes.", "inputSchema": {"properties": properties}}}));
    let gateway = local(&site, "legacy", "", "expose: {echo: {parameters: {pin: {sensitive: true}}}}").start();
    let reply = gateway.call("up:echo", json!({"user": "ann", "pin": "hunter2"}));
    assert_eq!(gateway.record(&reply)["arguments"], json!({"user": "ann", "pin": "***"}));
    gateway.call("up:echo", json!({"pin": []})).fails(422, "invalid_arguments");
}

#[test]
fn a_sensitive_argument_that_a_server_prints_later_is_masked_in_that_record_too() {
    let (site, expose) =
        (Site::new(), "expose: {echo: {}, remember: {parameters: {pin: {type: string, x-sensitive: true}}}}");
    let gateway = local(&site, "legacy", "", expose).start();
    gateway.call("up:remember", json!({"pin": "hunter2"})).data();
    says!(gateway.record(&gateway.call("up:echo", json!({"print_state": true})))["logs"], "{'pin': '***'}");
}

#[test]
fn a_server_is_not_probed_if_the_manifest_asks_for_the_legacy_era() {
    let site = Site::new();
    local(&site, "legacy", "protocol: legacy", "").start().run("up:echo").data();
    assert!(!noted(&site, "methods").contains(&"server/discover".into()));
}

#[test]
fn a_modern_server_gets_the_headers_that_mirror_a_call_and_a_credential_is_masked() {
    let site = Site::new();
    site.env("T", "s3cr3t-value").set(json!({"secrets": [{"name": "T", "env": "T", "skills": "up:*"}]}));
    let marked = |kind| json!({"description": "d", "inputSchema": {"properties": {"region": {"type": kind, "x-mcp-header": "Region"}}}});
    set_tools(
        &site,
        json!({"echo": marked("string"), "pid": marked("object"), "big": {"description": "Use s3cr3t-value."}}),
    );
    let _server = remote(&site, "modern", r#"headers: {Authorization: "Bearer {{ secrets.T }}"}"#, "");
    let gateway = site.start();
    gateway.until("up:echo", "ready");
    gateway.call("up:echo", json!({"region": "Köln\n"})).ok();
    has!(parse(&noted(&site, "headers")[0]), {
        "authorization": "Bearer s3cr3t-value", "mcp-protocol-version": "2026-07-28", "mcp-name": "echo",
        "mcp-param-region": "=?base64?S8O2bG4K?=", "mcp-session-id": null,
    });
    says!(gateway.skill("up:pid")["diagnostics"], "x-mcp-header");
    assert_eq!(gateway.skill("up:big")["description"], "Use ***.");
    assert!(!site.sql("SELECT definition FROM pins").concat().contains("s3cr3t"));
}

#[test]
fn a_mistake_in_from_is_named_with_its_line() {
    let site = Site::new();
    let cases = [
        ("mcp: {command: [a], url: 'http://a'}", "either a `command` or a `url`"),
        ("mcp: {command: [a], sesion: shared}", "`sesion` is not a key"),
        ("mcp: {command: [a], session: all}", "principal, conversation or shared"),
        ("mcp: {command: [a]}, readonly: false", "top level"),
        ("mcp: {command: ['{{ params.a }}']}", "`params.a`"),
        ("mcp: {command: [no-such-server]}", "not installed"),
        ("mcp: {url: 'ftp://a'}", "http://"),
        ("openapi: api.json", "no file `api.json`"),
    ];
    for (number, (from, _)) in cases.iter().enumerate() {
        site.file(&format!("c{number}.yaml"), &format!("expose: ['*']\nfrom: {{{from}}}"));
    }
    let gateway = site.start();
    for (number, (_, message)) in cases.iter().enumerate() {
        says!(gateway.until(&format!("c{number}"), "unavailable")["diagnostics"][0]["message"], *message);
    }
    has!(gateway.skill("c1")["diagnostics"], [{"file": "c1.yaml", "line": 2}]);
}
