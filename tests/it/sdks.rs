//! The providers' and MCP's own clients against a gateway, and the example agents against a scripted model.

use crate::support::{
    programs::{example, run},
    *,
};

#[test]
#[ignore = "needs clients from PyPI; run with `cargo test-sdks`"]
fn the_official_sdks_accept_our_lists_and_messages() {
    let python = programs::python_with_clients();
    let site = Site::new();
    site.copy("tests/sdks/skills", "skills").copy("tests/mcp_clients/skills", "skills");
    let gateway = site.set(json!({"approvals": {"elicit_from": "local"}})).start();
    let mut pytest = programs::client(python, &gateway);
    pytest.args(["-m", "pytest", "-q"]).current_dir(format!("{ROOT}/tests/sdks"));
    says!(run(pytest.env("SKILLS_DIR", gateway.site.path("skills"))), " passed");
}

/// Runs an example, which must correct a wrong call and quote the results.
fn check_agent(program: impl AsRef<std::ffi::OsStr>, arguments: &[&Path]) {
    let gateway = Site::new().copy("skills", "skills").start();
    let (_model, url) = model::strict_model();
    says!(run(programs::agent(program, &gateway, &url).args(arguments)), "Thursday", "must be one of", "300");
    let records = gateway.audit("");
    assert!(items(&records).len() == 3 && records[0]["conversation_id"] == records[2]["conversation_id"], "{records}");
}

#[test]
#[ignore = "needs clients from PyPI; run with `cargo test-sdks`"]
fn the_python_agents_finish_their_loops() {
    let python = programs::python_with_clients();
    for name in ["openai_chat.py", "openai_responses.py", "anthropic_messages.py"] {
        check_agent(&python, &[&example(name)]);
    }
}

#[test]
#[ignore = "needs packages from npm; run with `cargo test-sdks`"]
fn the_typescript_agent_finishes_its_loop() {
    let dir = programs::node_packages("examples/agents/package.json");
    fs::copy(example("agent.ts"), dir.join("agent.ts")).unwrap();
    check_agent(dir.join("node_modules/.bin/tsx"), &[&dir.join("agent.ts")]);
}

#[test]
#[ignore = "needs curl and jq; run with `cargo test-sdks`"]
fn the_curl_agent_finishes_its_loop() {
    programs::require("curl");
    programs::require("jq");
    check_agent("bash", &[&example("agent.sh")]);
}
