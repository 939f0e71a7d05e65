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
    says!(site.cli(&["import", "client.json"]).unwrap(), "9 skills");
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
#[ignore = "installs from npm and PyPI; run with `cargo test-system`"]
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
    assert!(programs::check_every_tool(&gateway) >= 12);
    drop(server);
    thread::sleep(Duration::from_secs(1));
    let _server = start();
    gateway.key("k").run("all:toggle-subscriber-updates").data();
}

const PYTHON_PAYER: &str = "
    import sys, urllib.request
    from mcp.server.mcpserver import MCPServer
    from mcp.server.mcpserver.exceptions import ToolError

    server = MCPServer('payer')

    @server.tool(description='Pays.')
    def pay(how: str) -> int:
        if how == 'refuse':
            raise ToolError('no such order')
        urllib.request.urlopen(f'{sys.argv[1]}/{how}', b'', timeout=3 if how == 'slow' else 60)

    server.run()
";

const NODE_PAYER: &str = "
    import {McpServer} from '@modelcontextprotocol/sdk/server/mcp.js';
    import {StdioServerTransport} from '@modelcontextprotocol/sdk/server/stdio.js';
    import {z} from 'zod';

    const server = new McpServer({name: 'payer', version: '1'});
    server.registerTool('pay', {description: 'Pays.', inputSchema: {how: z.string()}}, async ({how}) => {
      if (how === 'refuse') throw new Error('no such order');
      await fetch(`${process.argv[2]}/${how}`, {method: 'POST', signal: AbortSignal.timeout(how === 'slow' ? 3000 : 60000)});
      return {content: [{type: 'text', text: 42}]};
    });
    await server.connect(new StdioServerTransport());
";

#[test]
#[ignore = "installs from PyPI and npm; run with `cargo test-system`"]
fn a_write_that_fails_after_its_request_is_not_repeated_with_either_official_sdk() {
    let (site, bank) = (
        Site::new(),
        Server::start(|request, _| {
            thread::sleep(Duration::from_secs(if request.target == "/slow" { 5 } else { 0 }));
            respond(200, &[], "")
        }),
    );
    let manifest = |command: &str| format!("from: {{mcp: {{command: [{command}, '{}']}}}}\nexpose: [pay]", bank.url);
    site.file("py/server.py", PYTHON_PAYER).file("py/requirements.txt", "mcp==2.4.1");
    site.file("py/skill.yaml", &manifest("python, server.py"));
    let packages = json!({"dependencies": {"@modelcontextprotocol/sdk": "1.32.3", "zod": "4"}});
    site.file("js/server.mjs", NODE_PAYER).file("js/package.json", &packages.to_string());
    let gateway = site.file("js/skill.yaml", &manifest("node, server.mjs")).with_system_python().start();
    for tool in ["py__pay", "js__pay"] {
        gateway.until(tool, "ready");
        for how in ["slow", "bad-result", "slow", "bad-result"] {
            assert!(gateway.tool(tool, json!({"how": how}))["error"].is_object());
        }
        let refused = gateway.call(tool, json!({"how": "refuse"}));
        says!(refused.fails(200, "skill_error"), "no such order");
        has!(gateway.record(&refused), {"in_doubt": false});
    }
    let targets = Vec::from_iter(bank.requests().into_iter().map(|request| request.target));
    assert_eq!(targets, ["/slow", "/bad-result", "/slow", "/bad-result"]);
}
