//! Each member loads, fails, reloads and is tried by itself.

use super::*;

fn version(number: u32, annotation: &str) -> String {
    format!(
        "import socket\ndef stock() -> int:\n    \"Counts.\"\n    return {number}\n\
         def price(sku: {annotation}) -> int:\n    \"Prices.\"\n    return {number}\n"
    )
}

fn answers(gateway: &Gateway) -> Value {
    json!([gateway.run("shop:stock").data(), gateway.call("shop:price", json!({"sku": "a"})).data()])
}

#[test]
#[ignore = "installs pydantic; run with `cargo test-system`"]
fn a_function_that_cannot_be_described_fails_alone_and_keeps_its_last_good_revision() {
    let site = site();
    let gateway = collection(&site, READS, &version(1, "socket.socket")).start();
    assert_eq!(statuses(&gateway), ["shop:price unavailable", "shop:stock ready"]);
    has!(gateway.skill("shop:price")["diagnostics"], [{"rule": "undescribable", "file": "shop.py", "line": 5}]);

    collection(&site, READS, &version(2, "str"));
    gateway.reload();
    collection(&site, READS, &version(3, "'Missing'"));
    gateway.reload();
    assert_eq!(statuses(&gateway), ["shop:price stale", "shop:stock ready"]);
    assert_eq!(answers(&gateway), json!([3, 2]));
    eventually("both are recorded", || site.sql("SELECT DISTINCT digest FROM last_good_revisions").len() == 2);

    // A gateway that has neither revision's files gets each member's own from the database.
    collection(&site, READS, "def stock(:");
    gateway.stop();
    fs::remove_dir_all(site.path(".skillgate/snapshots")).unwrap();
    let gateway = site.start();
    assert_eq!(statuses(&gateway), ["shop:price stale", "shop:stock stale"]);
    assert_eq!(answers(&gateway), json!([3, 2]));
    has!(gateway.skill("shop:stock")["diagnostics"], [{"rule": "import-failed", "file": "shop.py", "line": 1}]);

    collection(&site, READS, "def stock(): return 4");
    gateway.reload();
    assert_eq!(statuses(&gateway), ["shop:stock ready"]);
}

#[test]
#[ignore = "installs pydantic; run with `cargo test-system`"]
fn a_bad_manifest_drops_no_member_and_no_guard() {
    let site = site();
    let guarded = |name: &str| format!("expose:\n  \"*\": {{}}\n  {name}: {{confirmation_required: true}}");
    let gateway = collection(&site, &guarded("stock"), &version(1, "str")).start();
    for (manifest, rule) in [
        (format!("from: {{python: shop.py}}\n{}", guarded("stok")), "unmatched-entry"),
        (format!("form: {{python: shop.py}}\n{}", guarded("stock")), "nothing-to-run"),
        ("from: {python: shop.py}".into(), "invalid-expose"),
        ("from: {python: shop.py}\nexpose:\n  *: {}".into(), "invalid-yaml"),
        ("from: {python: shop.py}\nexpose: {\"*\": {requires_approval: true}}".into(), "misspelled-guard"),
        ("from: {python: shops.py}\nexpose: \"*\"".into(), "missing-entry-point"),
    ] {
        site.file("shop/skill.yaml", &manifest);
        gateway.reload();
        assert_eq!(statuses(&gateway), ["shop:price stale", "shop:stock stale"], "{manifest}");
        says!(gateway.skill("shop:stock")["diagnostics"], rule);
        gateway.run("shop:stock").fails(428, "confirmation_required");
    }
}

#[test]
#[ignore = "installs pydantic; run with `cargo test-system`"]
fn the_gate_lint_routing_and_pipelines_see_each_member() {
    let site = site();
    site.file(
        "shop/evals.yaml",
        "- {skill: stock, arguments: {}, expect_data: 1}\n- {skill: \"shop:price\", arguments: {sku: a}}",
    );
    site.manifest("both", "pipeline: [{skill: \"shop:stock\", output_alias: left}]\nreturns: \"{{ left.data }}\"");
    let gateway = collection(&site, READS, &version(1, "str")).start();
    assert_eq!(gateway.run("both").data(), json!(1));
    collection(&site, READS, &version(2, "str"));
    gateway.reload();
    assert_eq!(answers(&gateway), json!([1, 2]));
    says!(gateway.skill("shop:stock")["diagnostics"], "cases-failed");

    has!(gateway.post("/route", json!({"query": "price of a sku", "limit": 1})).ok()["candidates"], [{"skill": "shop:price"}]);
    says!(site.cli(&["check"]).unwrap(), "shop.py:5: warning[parameter-description]: shop:price: `sku`");
    says!(site.cli(&["eval"]).unwrap_or_else(|printed| printed), "data is 2; expected 1");
}

#[test]
#[ignore = "installs pydantic; run with `cargo test-system`"]
fn a_slow_import_delays_no_other_skill_and_two_collections_cannot_share_a_name() {
    let site = site();
    let code = "import os, time\nwhile not os.path.exists('$OUT/gate'): time.sleep(0.01)\ndef stock(): return 1";
    collection(&site, "permissions: {read: [$OUT]}\nexpose: \"*\"", code).echo("other", "");
    let gateway = site.set(json!({"scan": {"ready_timeout": "100ms"}})).start();
    gateway.until("other", "ready");
    gateway.until("shop", "preparing");
    site.open_gate();
    gateway.until("shop:stock", "ready");

    site.file("a/shop/shop.py", "def peek(): pass").file("a/shop/skill.yaml", "from: {python: shop.py}\nexpose: \"*\"");
    says!(gateway.until("shop:peek", "unavailable")["diagnostics"], "duplicate-name");
    assert_eq!(statuses(&gateway), ["other ready", "shop:peek unavailable", "shop:stock ready"]);
}

#[test]
#[ignore = "installs pydantic; run with `cargo test-system`"]
fn a_module_in_a_shared_library_serves_and_reloads() {
    let site = site();
    site.file("lib/orders.py", &version(1, "str"));
    site.file("shop/skill.yaml", &format!("from: {{python: orders}}\nlibraries: [../lib]\n{READS}"));
    let gateway = site.start();
    assert_eq!(answers(&gateway), json!([1, 1]));
    site.file("lib/orders.py", &version(2, "str"));
    eventually("both have the edit", || answers(&gateway) == json!([2, 2]));
}
