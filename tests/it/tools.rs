//! Tool lists.

use crate::support::*;

const STOCK: &str = "
    name: inventory:query:stock
    description: Live stock.
    tags: [inventory]
    cost: high
    applicable_scenes: [Is it in stock?, 还有货吗]
    negative_examples: [How much is it?]
    parameters: [{name: sku, type: string, required: true}, {name: all, type: boolean}]";

#[test]
fn each_provider_gets_its_own_shape() {
    let gateway = Site::new().echo("stock", STOCK).start();
    let lists: serde_json::Map<_, _> =
        ["openai", "openai-responses", "anthropic", "gemini", "gemini-interactions", "bedrock", "mcp"]
            .into_iter()
            .flat_map(|provider| [format!("provider={provider}"), format!("provider={provider}&strict=true")])
            .map(|options| (options.clone(), gateway.get(&format!("/tools?builtins=false&{options}")).ok()))
            .collect();
    insta::assert_snapshot!(format!("{:#}", Value::from(lists)));
}

#[test]
fn the_same_catalog_gives_the_same_bytes() {
    let site = Site::new();
    let gateway = site.echo("stock", STOCK).echo("a", "").echo("z", "").start();
    let first = gateway.get("/tools");
    let gateway = gateway.restart();
    assert_eq!(gateway.get("/tools").text, first.text);
    let revalidate = || gateway.with("if-none-match", first.header("etag").unwrap()).get("/tools").status;
    assert_eq!(revalidate(), 304);
    site.echo("m", "");
    gateway.reload();
    assert_eq!(revalidate(), 200);
}

#[test]
fn a_list_is_narrowed_by_names_tags_or_a_query() {
    let gateway = Site::new().echo("stock", STOCK).echo("weather", "description: The weather forecast").start();
    has!(
        gateway.tool_names(""),
        ["inventory__query__stock", "weather", "skillgate_read_file", "skillgate_read_result"]
    );
    for options in ["names=inventory:query:stock", "tags=Inventory,other", "q=这个还有货吗&limit=1"] {
        has!(gateway.tool_names(&format!("builtins=false&{options}")), ["inventory__query__stock"]);
    }
    has!(gateway.get("/tools?names=wether"), {"tools": [], "omitted": [{"skill": "wether"}]});
    gateway.get("/tools?q=%20").fails(400, "invalid_request");
}

#[test]
fn a_tool_that_cannot_be_converted_is_left_out_and_reported() {
    let site = Site::new();
    let properties: serde_json::Map<_, _> =
        (0..300).map(|n| (format!("p{n}"), json!({"type": "string", "description": "d".repeat(1000)}))).collect();
    site.echo("vast", &format!("parameters: {}", json!({"type": "object", "properties": properties})));
    let gateway = site.echo("plain", "").start();
    has!(gateway.get("/tools?builtins=false"), {"tools": [{"function": {"name": "plain"}}], "omitted": [{"skill": "vast"}]});
}

#[test]
fn past_a_providers_cap_the_options_are_named_and_lazy_mode_still_fits() {
    let site = Site::new();
    for n in 0..130 {
        site.file(&format!("filler{n}.yaml"), "description: Filler\nrun: {http: {url: 'http://127.0.0.1:1/'}}");
    }
    let gateway = site.echo("stock", STOCK).start();
    says!(gateway.get("/tools").fails(400, "invalid_request"), "128", "`names`", "`mode=lazy`");
    assert_eq!(items(&gateway.get("/tools?provider=anthropic").ok()["tools"]).len(), 133);
    let names = Vec::from_iter((0..127).map(|n| format!("filler{n}"))).join(",");
    let just_fitting = gateway.get(&format!("/tools?names={names}")).ok();
    assert_eq!(items(&just_fitting["tools"]).len(), 128);
    has!(just_fitting["omitted"], [{"skill": "skillgate_read_file"}]);

    has!(gateway.tool_names("mode=lazy"), ["skillgate_call", "skillgate_describe", "skillgate_search"]);
    // JSON of English words takes a token for every three characters or more.
    assert!(gateway.get("/tools?mode=lazy").text.len() < 1500);
    let found = gateway.call("skillgate_search", json!({"query": "is it in stock"})).data();
    let name = &found["skills"][0]["skill"];
    has!(gateway.call("skillgate_describe", json!({"skill": name})).data(), {"parameters": {"required": ["sku"]}});
    let called = gateway.call("skillgate_call", json!({"skill": name, "arguments": {"sku": "A"}}));
    has!(gateway.record(&called), {"skill": "inventory:query:stock", "result": {"sku": "A"}});
}

#[test]
fn what_a_converted_schema_allows_maps_back_to_the_original() {
    let keys = "
        parameters:
          type: object
          properties:
            filter[size]: {type: integer, maximum: 9}
            note: {type: string}";
    let gateway = Site::new().echo("find", keys).start();
    let schema = gateway.get("/tools?provider=anthropic").ok()["tools"][0]["input_schema"].take();
    let alias = schema["properties"].as_object().unwrap().keys().next().unwrap();
    assert_ne!(alias, "filter[size]");
    assert_eq!(gateway.call("find", json!({alias: 3, "note": null})).data(), json!({"filter[size]": 3}));
    gateway.call("find", json!({alias: 10})).fails(422, "invalid_arguments");
}

#[test]
fn what_a_providers_engine_refuses_is_described_and_still_enforced() {
    let properties = json!({
        "user": {"type": "string", "pattern": "^(?!admin).+$"},
        "name": {"type": "string", "pattern": r"^\p{L}+$"},
        "count": {"type": "integer", "maximum": i64::MAX},
    });
    let gateway = Site::new()
        .echo("add", &format!("parameters: {}", json!({"type": "object", "properties": properties})))
        .start();
    for provider in ["openai", "openai-responses", "anthropic", "gemini", "gemini-interactions", "bedrock"] {
        for strict in [false, true] {
            let tools = gateway.get(&format!("/tools?provider={provider}&strict={strict}&builtins=false")).text;
            assert!(!tools.contains(r#""pattern":"#) && !tools.contains(r#""maximum":"#), "{tools}");
            says!(tools, "^(?!admin).+$", "p{L}+$", "maximum: 9223372036854775807");
        }
    }
    for wrong in [json!({"user": "admin1"}), json!({"name": "7"}), json!({"count": u64::MAX})] {
        gateway.call("add", wrong).fails(422, "invalid_arguments");
    }
    gateway.call("add", json!({"user": "ann", "name": "安", "count": i64::MAX})).data();
}

#[test]
fn openais_strict_form_keeps_a_pattern_that_only_its_imitators_refuse() {
    let gateway =
        Site::new().echo("post", r"parameters: {properties: {zip: {type: string, pattern: '^\d{5}$'}}}").start();
    for (strict, pattern) in [(false, Value::Null), (true, r"^\d{5}$".into())] {
        let list = gateway.get(&format!("/tools?provider=openai&strict={strict}")).ok();
        has!(list["tools"][0]["function"]["parameters"]["properties"]["zip"], {"pattern": pattern});
    }
}

#[test]
fn anthropics_strict_form_has_no_nullable_enum_and_no_large_range() {
    let keys = "
        parameters:
          type: object
          properties:
            size: {type: [string, 'null'], enum: [S, M, null]}
            code: {type: string, pattern: '^[a-z]{1,500}$'}";
    let gateway = Site::new().echo("pick", keys).start();
    let size = json!({"anyOf": [{"type": "string", "enum": ["S", "M"]}, {"type": "null"}]});
    let code = json!({"type": "string", "description": r#"(pattern: "^[a-z]{1,500}$")"#});
    for (provider, tool, schema) in [("anthropic", "", "/input_schema"), ("bedrock", "/toolSpec", "/inputSchema/json")]
    {
        let list = gateway.get(&format!("/tools?provider={provider}&strict=true")).ok();
        let tool = list["tools"][0].pointer(tool).unwrap();
        assert_eq!(tool["strict"], true);
        assert_eq!(tool.pointer(schema).unwrap()["properties"], json!({"size": size, "code": code}));
    }
    assert_eq!(gateway.call("pick", json!({"size": null})).data(), json!({"size": null}));
}

#[test]
fn bedrocks_schemas_have_only_the_root_keys_that_nova_takes() {
    let keys = "
        description: Finds a node.
        parameters:
          type: object
          additionalProperties: false
          minProperties: 1
          oneOf: [{required: [id]}, {required: [tree]}]
          properties: {id: {type: integer}, tree: {$ref: '#/$defs/node'}}
          $defs: {node: {type: object, properties: {next: {$ref: '#/$defs/node'}}}}";
    let gateway = Site::new().echo("find", keys).start();
    let list = gateway.get("/tools?provider=bedrock");
    for tool in items(&list["tools"]) {
        let mut keys = tool["toolSpec"]["inputSchema"]["json"].as_object().unwrap().keys();
        assert!(keys.all(|key| ["type", "properties", "required"].contains(&key.as_str())), "{tool}");
    }
    assert!(!list.text.contains("$ref"), "{}", list.text);
    assert_eq!(list["tools"][0]["toolSpec"]["description"], "Finds a node.\nGive id, or tree. (minProperties: 1)");
    gateway.call("find", json!({"tree": {"next": {"next": 1}}})).fails(422, "invalid_arguments");
}
