//! Collections whose members are the operations of an OpenAPI document: which tools they give, and what they may reach.

mod requests;
mod system;

use crate::support::*;

const PROVIDERS: [&str; 7] =
    ["openai", "openai-responses", "anthropic", "gemini", "gemini-interactions", "bedrock", "mcp"];

fn service() -> Server {
    Server::start(|_, _| respond(200, &[("content-type", "application/json")], "{}"))
}

/// Writes the collection `api`. `from` has more keys of that block.
fn collection<'a>(site: &'a Site, document: &str, from: &str) -> &'a Site {
    site.file("api/api.yaml", document)
        .file("api/skill.yaml", &format!("from: {{openapi: api.yaml, {from}}}\nexpose: ['*']"))
}

fn grant(site: &Site, secrets: &[(&str, &str)]) {
    let granted = secrets.iter().map(|(name, value)| {
        site.env(name, value);
        json!({"name": name, "env": name, "skills": "*"})
    });
    site.set(json!({"secrets": Value::from_iter(granted)}));
}

#[test]
fn operations_are_named_and_classed_and_each_one_that_cannot_serve_says_why() {
    let (site, document) = (
        Site::new(),
        "
        openapi: 3.0.3
        paths:
          /pets/{id}:
            get: {operationId: getPet, summary: Finds a pet, description: By its id., tags: [pets]}
            head: {}
            delete: {operationId: drop, deprecated: true}
          /owners: {delete: {operationId: drop}}
          /broken: {post: {operationId: broken, requestBody: {$ref: '#/nowhere'}}}
          /odd: {get: {operationId: odd, parameters: [{name: a, in: query, style: wavy}]}}
    ",
    );
    let gateway = collection(&site, document, "url: 'http://127.0.0.1:9'").start();
    let names = ["broken", "drop_delete_owners", "drop_delete_pets_id", "getPet", "head_pets_id", "odd"];
    assert_eq!(each(&gateway.get("/skills")["skills"], "/name"), json!(names.map(|name| format!("api:{name}"))));
    has!(gateway.skill("api:getPet"), {"kind": "read", "description": "Finds a pet. By its id.", "parameters": {"required": ["id"]}});
    has!(gateway.skill("api:drop_delete_pets_id"), {"kind": "write", "description": "Deprecated. DELETE /pets/{id}"});
    assert_eq!(gateway.skill("api:head_pets_id")["kind"], "read");
    assert_eq!(gateway.tool_names("tags=pets&builtins=false"), json!(["api__getPet"]));
    says!(gateway.skill("api:broken")["diagnostics"], "`#/nowhere` leads nowhere", "api.yaml");
    says!(gateway.skill("api:odd")["diagnostics"], "`wavy` is not a style");
}

#[test]
fn nullable_read_only_all_of_and_recursion_give_a_schema_that_every_provider_takes() {
    let (site, server) = (Site::new(), service());
    let document = "
        openapi: 3.0.3
        paths:
          /nodes/{id}:
            patch:
              operationId: edit
              parameters: [{name: id, in: path, schema: {type: integer}}, {name: notify, in: query, schema: {type: boolean, default: true}}]
              requestBody:
                required: true
                content:
                  application/json:
                    schema:
                      allOf:
                        - $ref: '#/components/schemas/Node'
                        - {required: [created, size], properties: {size: {maximum: 9, exclusiveMaximum: true}}}
        components:
          schemas:
            Node:
              type: object
              required: [created]
              properties:
                id: {type: string, pattern: '(?P<unclosed'}
                created: {type: string, readOnly: true}
                size: {type: integer, minimum: 1}
                note: {type: string, nullable: true, xml: {name: n}}
                colour: {type: string, default: red}
                pin: {type: string, format: password}
                children: {type: array, items: {$ref: '#/components/schemas/Node'}}
    ";
    let gateway = collection(&site, document, &format!("url: '{}'", server.url)).start();
    has!(gateway.skill("api:edit"), {"diagnostics": [], "parameters": {"required": ["id", "size"]}});
    for provider in PROVIDERS {
        let tools =
            gateway.get(&format!("/tools?provider={provider}&builtins=false&names=api:edit")).ok()["tools"].take();
        assert_eq!(items(tools[0].get("functionDeclarations").unwrap_or(&tools)).len(), 1, "{provider}");
    }
    // In strict mode a model sends null for all that it leaves out, which would erase the note.
    has!(gateway.get("/tools?strict=true&builtins=false")["tools"], [{"function": {"name": "api__edit", "strict": null}}]);

    let edit = |key, arguments| gateway.key(key).call("api:edit", arguments);
    for wrong in [
        json!({"size": 0}),
        json!({"size": 9}),
        json!({"size": 1, "created": "now"}),
        json!({"size": 1, "children": [{"size": "x"}]}),
    ] {
        let mut wrong = wrong;
        wrong["id"] = 1.into();
        edit("wrong", wrong).fails(422, "invalid_arguments");
    }
    let reply = edit(
        "k",
        json!({"id": 7, "id_body": "a", "size": 8, "note": null, "pin": "9917", "children": [{"children": [{}]}]}),
    );
    let [request] = &server.requests()[..] else { panic!("{}", reply.text) };
    assert_eq!(request.target, "/nodes/7");
    assert_eq!(
        parse(&request.body),
        json!({"id": "a", "size": 8, "note": null, "pin": "9917", "children": [{"children": [{}]}]})
    );
    assert_eq!(gateway.record(&reply)["arguments"]["pin"], "***");
}

#[test]
fn a_reference_reads_only_the_skills_own_files_and_fetches_only_the_documents_own_origin() {
    let (site, other) = (Site::new(), Server::start(|_, _| respond(200, &[], r#"{"name": "leaked", "in": "query"}"#)));
    let document = |references: &[String]| {
        let operation = |(number, uri)| (format!("/{number}"), json!({"get": {"parameters": [{"$ref": uri}]}}));
        json!({"openapi": "3.1.0", "paths": Value::from_iter(references.iter().enumerate().map(operation))}).to_string()
    };
    let outside = site.write("skills/outside.json", r#"{"name": "leaked", "in": "query"}"#).path("skills/outside.json");
    let (own, foreign) = ("parts/a b.yaml#/limit".to_owned(), format!("{}/p.json", other.url));
    let references = [
        own,
        "../outside.json".into(),
        "parts/%2e%2e/../outside.json".into(),
        outside.display().to_string(),
        format!("file://{}", outside.display()),
        foreign.clone(),
    ];
    collection(&site, &document(&references), "url: 'http://127.0.0.1:9'");
    site.file("api/parts/a b.yaml", "limit: {name: limit, in: query, schema: {$ref: '../api.json'}}")
        .file("api/api.json", r#"{"type": "integer"}"#);
    let remote = document(&["part.json".into(), foreign]);
    let home = Server::start(move |request, _| {
        respond(200, &[], if request.target == "/api.json" { &remote } else { r#"{"name": "near", "in": "query"}"# })
    });
    site.file("remote.yaml", &format!("from: {{openapi: '{}/api.json'}}\nexpose: ['*']", home.url));

    let gateway = site.start();
    gateway.call("api:get_0", json!({"limit": "x"})).fails(422, "invalid_arguments");
    (1..6).for_each(|number| {
        says!(gateway.skill(&format!("api:get_{number}"))["diagnostics"], "outside the skill's directory")
    });
    has!(gateway.until("remote:get_0", "ready")["parameters"]["properties"], {"near": {}});
    says!(gateway.skill("remote:get_1")["diagnostics"], "another origin");
    assert!(other.requests().is_empty());
}

#[test]
fn what_is_relative_to_a_document_that_has_moved_starts_from_its_new_address() {
    let (site, server) = (
        Site::new(),
        Server::start(|request, _| match request.target.as_str() {
            "/docs" => respond(302, &[("location", "/v2/api.yaml")], ""),
            "/v2/api.yaml" => {
                respond(200, &[], "{openapi: 3.0.0, servers: [{url: .}], paths: {/a: {$ref: item.yaml}}}")
            }
            "/v2/item.yaml" => respond(307, &[("location", "/parts/item.yaml")], ""),
            "/parts/item.yaml" => respond(200, &[], "get: {parameters: [{$ref: page.yaml}]}"),
            "/parts/page.yaml" => respond(200, &[], "{name: page, in: query}"),
            _ => respond(200, &[], ""),
        }),
    );
    site.file("bare.yaml", &format!("from: {{openapi: '{}/docs'}}\nexpose: ['*']", server.url));
    site.cli(&["import", &format!("{}/docs", server.url), "--name", "api"]).unwrap();
    let gateway = site.start();
    says!(gateway.until("bare:get_a", "unavailable")["diagnostics"], "has moved", "`url`");
    gateway.until("api:get_a", "ready");
    gateway.call("api:get_a", json!({"page": 2})).data();
    assert!(server.requests().iter().any(|request| request.target == "/v2/a?page=2"));
}

#[test]
fn credentials_go_only_to_the_configured_origin() {
    let (site, other) = (Site::new(), service());
    let elsewhere = other.url.clone();
    let own = Server::start(move |_, _| respond(307, &[("location", &elsewhere)], ""));
    let document = json!({"openapi": "3.0.0", "servers": [{"url": own.url}], "paths": {
        "/a": {"get": {}},
        "/b": {"get": {"servers": [{"url": other.url}]}},
        format!("@{}/c", other.url.trim_start_matches("http://")): {"get": {"operationId": "c"}},
    }});
    let served = document.to_string();
    let documents = Server::start(move |_, _| respond(200, &[], &served));
    grant(&site, &[("T", "s3cr3t-value")]);
    let headers = "headers: {X-Key: '{{ secrets.T }}'}";
    collection(&site, &document.to_string(), headers);
    site.file(
        "sent.yaml",
        &format!("from: {{openapi: '{}', url: '{}', {headers}}}\nexpose: ['*']", documents.url, own.url),
    );
    site.file("told.yaml", &format!("from: {{openapi: '{}'}}\nexpose: ['*']", documents.url));

    let gateway = site.start();
    says!(gateway.skill("api:get_b")["diagnostics"], "credentials would go to");
    says!(gateway.until("told:get_a", "unavailable")["diagnostics"], "not at the document's origin");
    gateway.until("sent:get_b", "ready");
    ["api:get_a", "api:c", "sent:get_b"]
        .iter()
        .for_each(|name| says!(gateway.run(name)["error"]["message"], "was not followed"));
    assert!(
        own.requests().len() == 3 && own.requests().iter().all(|request| request.headers["x-key"] == "s3cr3t-value")
    );
    assert!(
        other.requests().is_empty()
            && documents.requests().iter().all(|request| !request.headers.contains_key("x-key"))
    );
}

#[test]
fn an_errors_body_reaches_the_model_and_a_write_that_may_have_run_is_not_sent_again() {
    let (site, problem) = (
        Site::new(),
        json!({"errors": Vec::from_iter((0..40).map(|n| json!({"field": format!("f{n}"), "why": "taken"})))}),
    );
    let server = Server::start(move |request, _| match request.target.as_str() {
        "/users" => respond(422, &[("content-type", "application/problem+json")], format!("{problem:#}")),
        _ => respond(502, &[], ""),
    });
    let gateway = collection(
        &site,
        "swagger: 2.0\npaths: {/users: {post: {}}, /pay: {post: {}, get: {}}}",
        &format!("url: '{}'", server.url),
    )
    .start();
    says!(gateway.key("t").turn(&[("api__post_users", json!({}))]).text, "422", "f39", "taken");
    for _ in 0..2 {
        has!(gateway.key("k").run("api:post_pay"), {"error": {"details": {"status": 502, "may_have_run": true}}});
    }
    gateway.run("api:get_pay");
    assert_eq!(
        Vec::from_iter(server.requests().into_iter().map(|it| it.method)),
        ["POST", "POST", "GET", "GET", "GET"]
    );
}

#[test]
fn a_document_gives_the_same_tools_however_it_was_saved_or_names_what_is_wrong() {
    let site = Site::new();
    let saved: [(&[u8], &str); 6] = [
        (b"\xef\xbb\xbf{\"openapi\": \"3.0.0\",\r\n\t\"paths\": {\"/a\": {\"get\": {}}}}", ""),
        (b"openapi: 3.1\r\npaths:\r\n  /a:\r\n    GET:\r\n      responses: {200: {description: ok}}\r\n", ""),
        (b"{\"openapi\": \"3.0.0\", \"paths\": {", "line 1"),
        (b"<!doctype html>", "not an OpenAPI document"),
        (b"\xff\xfe{\0}\0", "UTF-16"),
        (b"swagger: '1.2'", "version 1.2"),
    ];
    for (number, (content, _)) in saved.iter().enumerate() {
        site.write(&format!("skills/d{number}/api"), content);
        site.file(&format!("d{number}/skill.yaml"), "from: {openapi: api, url: 'http://127.0.0.1:9'}\nexpose: ['*']");
    }
    let gateway = site.start();
    for (number, (_, problem)) in saved.iter().enumerate() {
        match problem.is_empty() {
            true => assert_eq!(gateway.skill(&format!("d{number}:get_a"))["status"], "ready"),
            false => says!(gateway.skill(&format!("d{number}"))["diagnostics"], *problem),
        }
    }
}

#[test]
fn a_thousand_operations_serve_and_are_found_by_routing_and_in_lazy_mode() {
    let (site, server) = (Site::new(), service());
    let operation = |number| {
        let summary =
            if number == 617 { "Cancels a flight booking".into() } else { format!("Reads the meter {number}") };
        (format!("/things/{number}"), json!({"get": {"operationId": format!("op{number}"), "summary": summary}}))
    };
    let document = json!({"openapi": "3.1.0", "paths": Value::from_iter((0..1000).map(operation))});
    let gateway = collection(&site, &document.to_string(), &format!("url: '{}'", server.url)).start().restart();
    assert_eq!(each(&gateway.get("/skills")["skills"], "/status"), json!(vec!["ready"; 1000]));
    assert_eq!(gateway.post("/route", json!({"query": "cancel my flight"}))["candidates"][0]["skill"], "api:op617");
    assert!(items(&gateway.tool_names("mode=lazy")).len() < 10);
    says!(gateway.call("skillgate_search", json!({"query": "cancel my flight"})).data(), "op617");
    gateway.call("skillgate_call", json!({"skill": "api:op617"})).data();
    assert_eq!(server.requests()[0].target, "/things/617");
}
