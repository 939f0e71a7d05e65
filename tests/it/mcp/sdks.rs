//! The official TypeScript clients and the conformance suite. `tests/sdks` has the Python client.

use std::process::Command;

use crate::support::{programs::run, *};

/// Copies the skills and the scripts of `tests/mcp_clients` into a site, and links their packages there.
fn site_with_clients() -> Site {
    let (site, packages) = (Site::new(), programs::node_packages("tests/mcp_clients/package.json"));
    site.copy("tests/mcp_clients", "");
    std::os::unix::fs::symlink(packages.join("node_modules"), site.path("node_modules")).unwrap();
    site
}

fn node(gateway: &Gateway) -> Command {
    let mut node = programs::client(programs::node_22(), gateway);
    node.current_dir(gateway.site.path(""));
    node
}

#[test]
#[ignore = "needs Node 22 and packages from npm; run with `cargo test-sdks`"]
fn the_official_typescript_clients_use_every_feature() {
    let gateway = site_with_clients().set(json!({"approvals": {"elicit_from": "local"}})).start();
    says!(run(node(&gateway).args(["--test-reporter=tap", "features.mjs"])), "# fail 0");
}

#[test]
#[ignore = "needs Node 22 and packages from npm; run with `cargo test-sdks`"]
fn the_official_client_signs_in_through_a_proxy_with_nothing_but_the_url() {
    let (issuer, url) =
        (format!("http://127.0.0.1:{}", free_port()), format!("http://127.0.0.1:{}/gate/mcp", free_port()));
    let oidc = json!({"issuer": issuer, "audience": url, "roles_claim": "scope", "roles": {"tools": ["agent"]}, "scopes": ["tools"]});
    let gateway = site_with_clients().set(json!({"oidc": oidc})).start();
    assert_eq!(
        run(node(&gateway).args(["sign_in.mjs", &issuer, &url])).lines().last(),
        Some(&*format!("{issuer}#ann"))
    );
}

#[test]
#[ignore = "needs Chromium, Node 22, and packages from npm and PyPI; run with `cargo test-sdks`"]
fn the_official_client_works_in_a_browser_only_from_a_configured_origin() {
    let (site, ports) = (site_with_clients(), [free_port(), free_port()].map(|port| port.to_string()));
    let gateway =
        site.closed().set(json!({"http": {"cors_origins": [format!("http://127.0.0.1:{}", ports[0])]}})).start();
    let bundle = ["page.mjs", "--bundle", "--format=iife", "--global-name=page", "--outfile=out/page.js"];
    run(Command::new(site.path("node_modules/.bin/esbuild")).args(bundle).current_dir(site.path("")));
    let mut browse = programs::client(programs::python_with_clients(), &gateway);
    browse.arg(site.path("browse.py")).arg(programs::chromium()).arg(text(&site.setting("admin_key"))).args(ports);
    let seen = parse(&run(browse.current_dir(site.path("out"))));
    let worked = json!({"progress": [1, 2], "result": {"done": true}});
    has!(seen, [[worked, worked], [{"progress": [], "result": null}, {"progress": [], "result": null}]]);
    assert_eq!(items(&gateway.audit("")).len(), 2);
}

#[test]
#[ignore = "needs Node 22 and packages from npm; run with `cargo test-sdks`"]
fn the_conformance_suite_passes_but_for_what_a_gateway_has_no_use_for() {
    let suite = programs::node_packages("tests/conformance/package.json").join("node_modules/.bin/conformance");
    let site = Site::new();
    let gateway = site
        .copy("tests/conformance/skills", "skills")
        .set(json!({"approvals": {"elicit_from": "local"}, "calls": {"task_after": "0s"}}))
        .start();
    let check = |selection: &[&str]| {
        run(node(&gateway).arg(&suite).args(["server", "--url", &format!("{}/mcp", gateway.url)]).args(selection))
    };
    for revision in ["2025-11-25", "2026-07-28"] {
        check(&[
            "--requirements",
            revision,
            "--expected-failures",
            &format!("{ROOT}/tests/conformance/{revision}.yml"),
        ]);
    }
    // The required sets do not score the extensions.
    for scenario in
        ["sep-2640-skills-enumeration", "sep-2640-skills-manifest", "tasks-wire-fields", "tasks-request-state-removal"]
    {
        says!(check(&["--scenario", scenario]), " 0 failed");
    }
    // The suite would also take an "unknown tool" error for either of these.
    has!(gateway.audit("skill=test_simple_text")[0], {"status": "success"});
    has!(gateway.audit("skill=test_error_handling")[0], {"status": "skill_error"});
}
