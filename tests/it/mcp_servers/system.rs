//! Servers that others wrote.

use std::{
    net::TcpStream,
    process::{Command, Stdio},
};

use crate::support::{programs::Background, *};

const NPM_VERSION: &str = "2026.8.31";

#[test]
#[ignore = "installs from npm; run with `cargo test-system`"]
fn the_official_memory_server_is_imported_and_keeps_each_users_graph_apart_and_across_a_restart() {
    let (site, package) = (Site::new(), format!("@modelcontextprotocol/server-memory@{NPM_VERSION}"));
    site.write(
        "client.json",
        json!({"mcpServers": {"memory": {"command": "npx", "args": ["-y", package]}}}).to_string(),
    );
    says!(site.cli(&["import", "client.json"]).unwrap(), "9 members");
    let gateway = site.start();
    gateway.until("memory:read_graph", "ready");
    let entities = json!({"entities": [{"name": "Rex", "entityType": "dog", "observations": []}]});
    gateway.with("X-On-Behalf-Of", "ann").key("k").call("memory:create_entities", entities.clone()).data();
    let gateway = gateway.restart();
    has!(gateway.with("X-On-Behalf-Of", "ann").run("memory:read_graph").data(), entities);
    has!(gateway.with("X-On-Behalf-Of", "bob").run("memory:read_graph").data(), {"entities": []});
}

#[test]
#[ignore = "installs from PyPI; run with `cargo test-system`"]
fn the_readmes_example_serves_the_official_time_server() {
    let site = Site::new();
    for file in ["skill.yaml", "requirements.txt"] {
        site.write(
            &format!("skills/time/{file}"),
            fs::read(Path::new(ROOT).join("examples/collections/time").join(file)).unwrap(),
        );
    }
    let gateway = site.with_system_python().start();
    gateway.until("time:get_current_time", "ready");
    says!(gateway.call("time:get_current_time", json!({"timezone": "Asia/Tokyo"})).data(), "+09:00");
    says!(
        gateway.call("time:get_current_time", json!({"timezone": "Mars"})).fails(200, "skill_error"),
        "Invalid timezone"
    );
}

#[test]
#[ignore = "installs from npm; run with `cargo test-system`"]
fn the_official_everything_server_serves_over_http_and_a_write_survives_its_restart() {
    let (site, port, packages) = (Site::new(), free_port(), programs::node_packages("tests/mcp_servers/package.json"));
    let start = || {
        let mut command = Command::new(programs::require("node"));
        command
            .arg(packages.join("node_modules/@modelcontextprotocol/server-everything/dist/index.js"))
            .arg("streamableHttp");
        let server = Background(
            command.env("PORT", port.to_string()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap(),
        );
        eventually("it listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        server
    };
    let server = start();
    site.cli(&["import", &format!("http://127.0.0.1:{port}/mcp"), "--name", "all"]).unwrap();
    let gateway = site.start();
    gateway.until("all:echo", "ready");
    assert_eq!(gateway.call("all:echo", json!({"message": "größe"})).data(), "Echo: größe");
    has!(gateway.run("all:get-tiny-image"), {"files": [{"media_type": "image/png"}]});
    assert!(
        gateway.call("all:get-structured-content", json!({"location": "Chicago"})).data()["temperature"].is_number()
    );
    drop(server);
    thread::sleep(Duration::from_secs(1));
    let _server = start();
    gateway.key("k").run("all:toggle-subscriber-updates").data();
}
