//! An operation's request is exactly what its document describes.

use super::{collection, grant, service};
use crate::support::*;

/// A document whose operations are all `POST /N`, or under the `path` that one has.
fn document(version: &str, operations: &[Value], more: Value) -> String {
    let path = |(number, operation): (usize, &Value)| {
        let mut operation = operation.clone();
        operation["operationId"] = format!("op{number}").into();
        (format!("/{number}{}", operation["path"].as_str().unwrap_or_default()), json!({"post": operation}))
    };
    let mut document = more;
    document[if version == "2.0" { "swagger" } else { "openapi" }] = version.into();
    document["paths"] = operations.iter().enumerate().map(path).collect();
    document.to_string()
}

struct Api {
    gateway: Gateway,
    server: Server,
}

impl Api {
    fn start(site: &Site, document: &str, from: &str) -> Self {
        let server = service();
        Self { gateway: collection(site, document, &format!("url: '{}', {from}", server.url)).start(), server }
    }

    fn call(&self, number: usize, arguments: Value) -> Reply {
        self.gateway.key(&format!("{number} {}", fastrand::u64(..))).call(&format!("api:op{number}"), arguments)
    }

    /// The target after the operation's number, the headers, and the body with `B` for any boundary.
    #[track_caller]
    fn sent(&self, number: usize, arguments: Value) -> (String, Value, String) {
        self.call(number, arguments).data();
        let request = self.server.requests().pop().unwrap();
        let headers: Value =
            request.headers.iter().map(|(name, value)| (name.as_str(), value.to_str().unwrap())).collect();
        let boundary =
            headers["content-type"].as_str().and_then(|it| it.split_once("boundary=")).map_or("\0", |it| it.1);
        let body = request
            .body
            .replace(boundary, "B")
            .replace("\r\nContent-Disposition: form-data; ", " ")
            .replace("\r\n", "|");
        (request.target[format!("/{number}").len()..].into(), headers, body)
    }
}

#[test]
fn every_style_writes_a_text_a_list_and_an_object_as_the_specification_shows() {
    let cases = [
        ("path", "simple", false, ["/a%2Fb%3F", "/x,y%2Cz", "/R,1,G,2"]),
        ("path", "simple", true, ["/a%2Fb%3F", "/x,y%2Cz", "/R=1,G=2"]),
        ("path", "label", false, ["/.a%2Fb%3F", "/.x,y%2Cz", "/.R,1,G,2"]),
        ("path", "label", true, ["/.a%2Fb%3F", "/.x.y%2Cz", "/.R=1.G=2"]),
        ("path", "matrix", false, ["/;c=a%2Fb%3F", "/;c=x,y%2Cz", "/;c=R,1,G,2"]),
        ("path", "matrix", true, ["/;c=a%2Fb%3F", "/;c=x;c=y%2Cz", "/;R=1;G=2"]),
        ("query", "form", false, ["?c=a%2Fb%3F", "?c=x,y%2Cz", "?c=R,1,G,2"]),
        ("query", "form", true, ["?c=a%2Fb%3F", "?c=x&c=y%2Cz", "?R=1&G=2"]),
        ("query", "spaceDelimited", false, ["?c=a%2Fb%3F", "?c=x%20y%2Cz", "?c=R%201%20G%202"]),
        ("query", "pipeDelimited", false, ["?c=a%2Fb%3F", "?c=x%7Cy%2Cz", "?c=R%7C1%7CG%7C2"]),
        ("query", "deepObject", true, ["?c=a%2Fb%3F", "?c%5B0%5D=x&c%5B1%5D=y%2Cz", "?c%5BR%5D=1&c%5BG%5D=2"]),
        ("header", "simple", false, ["a/b?", "x,y,z", "R,1,G,2"]),
        ("header", "simple", true, ["a/b?", "x,y,z", "R=1,G=2"]),
        ("cookie", "form", false, ["c=a/b?", "c=x,y%2Cz", "c=R,1,G,2"]),
        ("cookie", "form", true, ["c=a/b?", "c=x; c=y%2Cz", "R=1; G=2"]),
    ];
    let operations = cases.map(|(place, style, explode, _)| {
        let parameter = json!({"name": "c", "in": place, "style": style, "explode": explode, "schema": {}});
        json!({"path": if place == "path" { "/{c}" } else { "" }, "parameters": [parameter]})
    });
    let api = Api::start(&Site::new(), &document("3.0.3", &operations, json!({})), "");
    for (number, (place, style, _, expected)) in cases.into_iter().enumerate() {
        let written = [json!("a/b?"), json!(["x", "y,z"]), json!({"R": 1, "G": 2})].map(|value| {
            let (target, headers, _) = api.sent(number, json!({"c": value}));
            headers[if place == "header" { "c" } else { "cookie" }].as_str().map_or(target, String::from)
        });
        assert_eq!(written, expected, "{style} in the {place}");
    }
    for value in ["..", ".", "", "a/../b"] {
        says!(api.call(0, json!({"c": value})).fails(422, "invalid_arguments"), "`c` is part of a URL's path");
    }
    assert_eq!(api.sent(13, json!({"c": "a%20b c"})).1["cookie"], "c=a%2520b%20c");
    api.call(11, json!({"c": "a\r\nX-Admin: 1"})).fails(422, "invalid_arguments");
}

#[test]
fn parameters_have_their_default_styles_and_those_of_the_gateway_are_not_offered() {
    let parameters = json!([
        {"name": "id", "in": "query", "schema": {"type": "array"}},
        {"name": "id", "in": "header", "schema": {}},
        {"name": "filter", "in": "query", "content": {"application/json": {"schema": {"type": "object"}}}},
        {"name": "next", "in": "query", "allowReserved": true, "schema": {}},
        {"name": "Authorization", "in": "header", "required": true},
        {"name": "Host", "in": "header"},
        {"name": "Idempotency-Key", "in": "header", "required": true},
    ]);
    let responses = json!({"200": {"content": {"application/vnd.api+json": {}}}});
    let api = Api::start(
        &Site::new(),
        &document(
            "3.1.0",
            &[json!({"path": "/{id}.json", "parameters": parameters, "responses": responses})],
            json!({}),
        ),
        "",
    );
    let offered = api.gateway.skill("api:op0")["parameters"]["properties"].take();
    assert_eq!(Vec::from_iter(offered.as_object().unwrap().keys()), ["id", "id_query", "filter", "next", "id_header"]);
    let (target, headers, _) = api
        .sent(0, json!({"id": "é #", "id_query": [1, true], "id_header": "h", "filter": {"a": 1}, "next": "/a?b=c&d"}));
    assert_eq!(target, "/%C3%A9%20%23.json?id=1&id=true&filter=%7B%22a%22%3A1%7D&next=/a?b=c%26d");
    has!(headers, {"id": "h", "accept": "application/vnd.api+json, */*;q=0.8", "authorization": null});
    assert!(text(&headers["idempotency-key"]).len() > 16);
    assert_eq!(api.sent(0, json!({"id": "a", "next": "50% %2F"})).0, "/a.json?next=50%25%20%2F");
    says!(api.call(0, json!({"id": ""})).fails(422, "invalid_arguments"), "cannot be empty");
}

#[test]
fn bodies_are_json_forms_parts_text_or_a_file() {
    let object = |properties: Value| json!({"type": "object", "properties": properties});
    let (file, list) = (json!({"type": "string", "format": "binary"}), json!({"type": "array"}));
    let contents = [
        json!({"application/xml": {}, "application/merge-patch+json": {"schema": {"required": ["a"], "properties": {"a": {}, "b": {}}}}}),
        json!({"application/json": {"schema": list}}),
        json!({"application/x-www-form-urlencoded": {
            "schema": object(json!({"a": list, "csv": list, "deep": {}, "json": {}})),
            "encoding": {"csv": {"explode": false}, "deep": {"style": "deepObject"}},
        }}),
        json!({"multipart/form-data": {
            "schema": object(json!({"docs": {"type": "array", "items": file}, "meta": {}, "xml": {}})),
            "encoding": {"xml": {"contentType": "text/xml"}},
        }}),
        json!({"image/*": {"schema": file}}),
        json!({"text/csv": {}}),
        json!({"application/json": {"schema": object(json!({"a": {}}))}, "multipart/form-data": {"schema": object(json!({"a": {}, "doc": file}))}}),
        json!({"application/json": {"schema": {"properties": {"a": {}}, "additionalProperties": {"type": "integer"}}}}),
        json!({"application/zip": {"schema": file}, "application/octet-stream": {"schema": file}}),
        json!({"application/zip": {"schema": file}, "text/*": {"schema": file}}),
        json!({"multipart/form-data": {"schema": object(json!({"doc": file})), "encoding": {"doc": {"contentType": "text/csv"}}}}),
        json!({"*/*": {"schema": {"oneOf": [object(json!({"a": {}})), {"type": "integer"}]}}}),
        json!({"application/json": {"schema": {"type": "string", "format": "date-time", "x-offset-optional": true}}}),
    ];
    let api = Api::start(
        &Site::new(),
        &document("3.0.3", &contents.map(|content| json!({"requestBody": {"content": content}})), json!({})),
        "",
    );
    let doc = api.gateway.upload_as("a.txt", "text/plain", "hello")["id"].take();
    let check = |number, arguments, media_type: &str, expected: &str| {
        let (_, headers, body) = api.sent(number, arguments);
        assert_eq!(
            (headers["content-type"].as_str().unwrap_or_default().split(';').next().unwrap(), &*body),
            (media_type, expected)
        );
    };
    check(
        0,
        parse(r#"{"a": 12345678901234567890123}"#),
        "application/merge-patch+json",
        r#"{"a":12345678901234567890123}"#,
    );
    check(0, json!({}), "", "");
    says!(api.call(0, json!({"b": 1})).fails(422, "invalid_arguments"), "`a` is required");
    check(1, json!({"body": [1, null]}), "application/json", "[1,null]");
    let form = json!({"a": ["x y", "&"], "csv": [1, 2], "deep": {"k": {"l": 1}}, "json": {"k": 1}});
    check(
        2,
        form,
        "application/x-www-form-urlencoded",
        "a=x%20y&a=%26&csv=1,2&deep%5Bk%5D%5Bl%5D=1&json=%7B%22k%22%3A1%7D",
    );
    let part = r#"filename="a.txt"|Content-Type: text/plain||hello|"#;
    let others =
        r#"--B name="meta"|Content-Type: application/json||{"k":1}|--B name="xml"|Content-Type: text/xml||<a/>|--B--|"#;
    let parts = format!(r#"--B name="docs"; {part}--B name="docs"; {part}{others}"#);
    check(3, json!({"docs": [doc, doc], "meta": {"k": 1}, "xml": "<a/>"}), "multipart/form-data", &parts);
    api.call(3, json!({"docs": ["/etc/passwd"]})).fails(422, "invalid_arguments");
    check(4, json!({"body": doc}), "text/plain", "hello");
    check(5, json!({"body": "a,b"}), "text/csv", "a,b");
    check(6, json!({"a": "x"}), "application/json", r#"{"a":"x"}"#);
    check(
        6,
        json!({"a": "x", "doc": doc}),
        "multipart/form-data",
        &format!(r#"--B name="a"||x|--B name="doc"; {part}--B--|"#),
    );
    check(7, json!({"a": "x", "more": 1}), "application/json", r#"{"a":"x","more":1}"#);
    check(8, json!({"body": doc}), "application/octet-stream", "hello");
    check(9, json!({"body": doc}), "text/plain", "hello");
    says!(api.sent(10, json!({"doc": doc})).2, "Content-Type: text/csv||hello");
    check(11, json!({"body": 7}), "application/json", "7");
    check(12, json!({"body": "2026-01-31T09:30:00"}), "application/json", r#""2026-01-31T09:30:00""#);
}

#[test]
fn swagger_has_its_own_lists_forms_bodies_and_server() {
    let list = |name: &str, place: &str, format: Value| json!({"name": name, "in": place, "type": "array", "items": {"type": "integer"}, "collectionFormat": format});
    let operations = [
        json!({"parameters": [list("a", "query", Value::Null), list("b", "query", "multi".into()), list("c", "query", "tsv".into()), list("d", "formData", "pipes".into())]}),
        json!({"parameters": [{"name": "doc", "in": "formData", "type": "file", "required": true}]}),
        json!({"parameters": [{"name": "pet", "in": "body", "required": true, "schema": {"$ref": "#/definitions/Pet"}}]}),
    ];
    let (site, server) = (Site::new(), service());
    let pet = json!({"properties": {"tag": {"type": "string", "x-nullable": true}}});
    let more = json!({"host": server.url.trim_start_matches("http://"), "schemes": ["http"], "basePath": "/v2/", "definitions": {"Pet": pet}});
    let document = document("2.0", &operations, more);
    site.file("own/api.json", &document).file("own/skill.yaml", "from: {openapi: api.json}\nexpose: [op2]");
    let api = Api::start(&site, &document, "");
    let (target, _, body) = api.sent(0, json!({"a": [1, 2], "b": [1, 2], "c": [1, 2], "d": [1, 2]}));
    assert_eq!((&*target, &*body), ("?a=1,2&b=1&b=2&c=1%092", "d=1%7C2"));
    says!(
        api.sent(1, json!({"doc": api.gateway.upload("a.txt", "hello")["id"]})).2,
        r#"name="doc"; filename="a.txt""#,
        "hello"
    );
    assert_eq!([json!({"tag": null}), json!({})].map(|arguments| api.sent(2, arguments).2), [r#"{"tag":null}"#, "{}"]);
    api.gateway.key("k").run("own:op2").data();
    assert_eq!(server.requests()[0].target, "/v2/2");
}

#[test]
fn each_operation_gets_the_credentials_of_its_own_scheme_and_no_argument_replaces_them() {
    let schemes = json!({
        "header": {"type": "apiKey", "in": "header", "name": "X-Key"}, "query": {"type": "apiKey", "in": "query", "name": "key"},
        "cookie": {"type": "apiKey", "in": "cookie", "name": "sid"}, "basic": {"type": "http", "scheme": "basic"},
        "oauth": {"type": "oauth2"}, "unused": {"type": "http", "scheme": "bearer"},
    });
    let parameters = json!([{"name": "x-key", "in": "header"}, {"name": "filter", "in": "query", "schema": {}}, {"name": "team", "in": "query", "required": true}]);
    let operations = [
        json!({}),
        json!({"security": [{"unused": []}, {"header": [], "query": [], "cookie": []}], "parameters": parameters}),
        json!({"security": [{"basic": []}]}),
        json!({"security": []}),
    ];
    let (site, more) =
        (Site::new(), json!({"security": [{"oauth": ["read"]}], "components": {"securitySchemes": schemes}}));
    grant(&site, &[("K", "s3cr3t+value="), ("B", "ann:pass-word")]);
    let security =
        ["header", "query", "cookie", "oauth"].map(|scheme| format!("{scheme}: '{{{{ secrets.K }}}}'")).join(", ");
    let document = document("3.0.3", &operations, more);
    site.file("typo/api.json", &document)
        .file("typo/skill.yaml", "from: {openapi: api.json, security: {Basic: a}}\nexpose: ['*']");
    let api = Api::start(
        &site,
        &document,
        &format!("security: {{{security}, basic: '{{{{ secrets.B }}}}'}}, arguments: {{team: 7}}"),
    );
    has!(api.sent(0, json!({})).1, {"authorization": "Bearer s3cr3t+value=", "x-key": null});
    let (target, headers, _) = api.sent(1, json!({}));
    assert_eq!(target, "?team=7&key=s3cr3t%2Bvalue%3D");
    has!(headers, {"x-key": "s3cr3t+value=", "cookie": "sid=s3cr3t+value=", "authorization": null});
    for arguments in
        [json!({"x-key": "a"}), json!({"team": 1}), json!({"filter": {"key": "a"}}), json!({"filter": {"team": 1}})]
    {
        api.call(1, arguments).fails(422, "invalid_arguments");
    }
    has!(api.sent(2, json!({})).1, {"authorization": "Basic YW5uOnBhc3Mtd29yZA=="});
    has!(api.sent(3, json!({})).1, {"authorization": null});
    says!(api.gateway.skill("typo")["diagnostics"], "no scheme `Basic`");
}

#[test]
fn a_fixed_property_is_sent_and_cannot_be_replaced_whatever_the_shape_of_the_body() {
    let pet =
        |own: &str| json!({"type": "object", "required": ["account", own], "properties": {"account": {}, own: {}}});
    let schemas = [
        json!({"anyOf": [pet("a"), {"type": "null"}]}),
        json!({"oneOf": [pet("a"), pet("b")]}),
        json!({"properties": {"a": {}}, "additionalProperties": true}),
    ];
    let operations =
        schemas.map(|schema| json!({"requestBody": {"content": {"application/json": {"schema": schema}}}}));
    let (site, document) = (Site::new(), document("3.1.0", &operations, json!({})));
    site.file("typo/api.json", &document).file(
        "typo/skill.yaml",
        "from: {openapi: api.json, url: 'http://127.0.0.1:9', arguments: {acount: a}}\nexpose: ['*']",
    );
    let api = Api::start(&site, &document, "arguments: {account: mine}");
    assert_eq!(api.sent(0, json!({"a": 1})).2, r#"{"account":"mine","a":1}"#);
    assert_eq!(api.sent(1, json!({"body": {"b": 1}})).2, r#"{"account":"mine","b":1}"#);
    let other = json!({"a": 1, "account": "other"});
    for (number, arguments) in [other.clone(), json!({"body": other}), other].into_iter().enumerate() {
        api.call(number, arguments).fails(422, "invalid_arguments");
    }
    says!(api.gateway.skill("typo")["diagnostics"], "no operation has `acount`");
}

#[test]
fn a_fixed_header_holds_in_any_spelling_and_a_name_that_fixes_nothing_is_refused() {
    let broken = json!({"parameters": [{"name": "team", "in": "query", "style": "wavy"}]});
    let nested = json!({"properties": {"data": {"properties": {"account": {}}}}});
    let operation = json!({
        "parameters": [{"name": "x-tenant", "in": "header"}, {"name": "Authorization", "in": "header"}],
        "requestBody": {"content": {"application/json": {"schema": nested}}},
    });
    let (site, document) = (Site::new(), document("3.1.0", &[operation, broken], json!({})));
    for name in ["account", "Authorization"] {
        let from = format!("from: {{openapi: api.json, url: 'http://127.0.0.1:9', arguments: {{{name}: a}}}}");
        site.file(&format!("{name}/api.json"), &document)
            .file(&format!("{name}/skill.yaml"), &format!("{from}\nexpose: ['*']"));
    }
    let api = Api::start(&site, &document, "arguments: {X-Tenant: mine, team: 7}");
    assert_eq!(api.sent(0, json!({})).1["x-tenant"], "mine");
    api.call(0, json!({"x-tenant": "other"})).fails(422, "invalid_arguments");
    for name in ["account", "Authorization"] {
        says!(api.gateway.skill(name)["diagnostics"], format!("no operation has `{name}`"));
    }
}

#[test]
fn where_no_scheme_is_required_only_an_operation_that_says_so_gets_no_credential() {
    let more = json!({"security": [], "components": {"securitySchemes": {"token": {"type": "oauth2"}}}});
    let document = document("3.0.3", &[json!({}), json!({"security": []})], more);
    let api = Api::start(&Site::new(), &document, "security: {token: t}");
    assert_eq!(
        [0, 1].map(|number| api.sent(number, json!({})).1["authorization"].take()),
        [json!("Bearer t"), Value::Null]
    );
}

#[test]
fn subtypes_that_extend_their_own_union_can_be_sent_and_a_public_operation_gets_no_credential() {
    let reference = |name: &str| json!({"$ref": format!("#/components/schemas/{name}")});
    let kind = json!({"kind": {"type": "string", "enum": [1, 2]}});
    let schemas = json!({
        "Pet": {"oneOf": [reference("Cat")], "discriminator": {"propertyName": "kind"}, "properties": kind},
        "Cat": {"allOf": [reference("Pet"), {"properties": {"lives": {"type": "integer"}}}]},
        "Base": {"discriminator": {"propertyName": "kind"}, "properties": kind},
    });
    let mut operations = ["Pet", "Cat", "Base"]
        .map(|name| json!({"requestBody": {"content": {"application/json": {"schema": reference(name)}}}}));
    operations[0]["security"] = json!([{"token": []}]);
    let more = json!({"components": {"schemas": schemas, "securitySchemes": {"token": {"type": "oauth2"}}}});
    let (api, cat) = (
        Api::start(&Site::new(), &document("3.0.3", &operations, more), "security: {token: t}"),
        json!({"kind": "1", "lives": 9}),
    );
    for (number, arguments) in [json!({"body": cat}), cat.clone(), cat.clone()].into_iter().enumerate() {
        let (_, headers, body) = api.sent(number, arguments);
        assert_eq!((parse(&body), headers["authorization"].is_string()), (cat.clone(), number == 0));
    }
    api.call(0, json!({"body": {"lives": "many"}})).fails(422, "invalid_arguments");
}

#[test]
fn a_server_has_its_variables_filled_in_and_an_echoed_password_is_masked() {
    let (site, server) = (
        Site::new(),
        Server::start(|request, _| respond(401, &[], request.headers["authorization"].to_str().unwrap())),
    );
    let variables = json!({"port": {"default": server.url.rsplit(':').next()}, "version": {"default": "v1"}});
    let more = json!({
        "servers": [{"url": "http://127.0.0.1:{port}/{version}/", "variables": variables}],
        "components": {"securitySchemes": {"basic": {"type": "http", "scheme": "Basic"}}},
    });
    grant(&site, &[("B", "ann:pass-word")]);
    let gateway = collection(
        &site,
        &document("3.1.0", &[json!({})], more),
        "variables: {version: v2}, security: {basic: '{{ secrets.B }}'}",
    )
    .start();
    says!(gateway.key("k").run("api:op0")["error"]["message"], "401 Unauthorized: Basic ***");
    assert_eq!(server.requests()[0].target, "/v2/0");
}
