//! Tokens from oidc-provider, for a FastMCP server that verifies them.

use std::{net::TcpStream, process::Command};

use super::*;
use crate::support::programs::Background;

/// Its client's secret has characters that arrive only if they are encoded as OAuth says.
const ISSUER: &str = r#"
import Provider from "oidc-provider";
const client = (client_id, method) => ({
  client_id, client_secret: "s3cret +/:%&=", token_endpoint_auth_method: method,
  grant_types: ["client_credentials"], redirect_uris: [], response_types: [],
});
const getResourceServerInfo = (_, audience) =>
  ({ audience, scope: "erp", accessTokenFormat: "jwt", accessTokenTTL: 8 });
new Provider(`http://127.0.0.1:${process.argv[2]}`, {
  clients: [client("gate:basic", "client_secret_basic"), client("gate:post", "client_secret_post")],
  features: { clientCredentials: { enabled: true }, resourceIndicators: { getResourceServerInfo } },
}).listen(process.argv[2], "127.0.0.1");
"#;

const SERVER: &str = r#"
import sys
from fastmcp import FastMCP
from fastmcp.server.auth.providers.jwt import JWTVerifier
from fastmcp.server.dependencies import get_access_token

issuer, port = sys.argv[1:]
verifier = JWTVerifier(jwks_uri=issuer + "/jwks", issuer=issuer, audience="urn:erp", required_scopes=["erp"])
server = FastMCP("erp", auth=verifier)

@server.tool
def whoami() -> dict:
    """Tells of the caller's token."""
    token = get_access_token()
    return {"client": token.client_id, "id": token.claims["jti"], "token": token.token}

server.run(transport="http", host="127.0.0.1", port=int(port), show_banner=False, log_level="error")
"#;

fn serve(command: &mut Command, port: u16) -> Background {
    command.arg(port.to_string()).env("NO_PROXY", "127.0.0.1").env("FASTMCP_CHECK_FOR_UPDATES", "off");
    let process = Background(command.spawn().unwrap());
    eventually("the server listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
    process
}

#[test]
#[ignore = "needs Node 22, and packages from npm and PyPI; run with `cargo test-sdks`"]
fn a_real_issuers_tokens_open_a_real_mcp_server_in_both_eras() {
    let (site, packages) = (Site::new(), programs::node_packages("tests/mcp_clients/package.json"));
    std::os::unix::fs::symlink(packages.join("node_modules"), site.path("node_modules")).unwrap();
    site.write("issuer.mjs", ISSUER);
    let (issuer_port, port) = (free_port(), free_port());
    let issuer = format!("http://127.0.0.1:{issuer_port}");
    let _issuer = serve(Command::new(programs::node_22()).arg(site.path("issuer.mjs")), issuer_port);
    let _server = serve(Command::new(programs::python_with_clients()).args(["-c", SERVER, &issuer]), port);

    for (name, protocol) in [("basic", "auto"), ("post", "legacy"), ("user_auto", "auto"), ("user_legacy", "legacy")] {
        let headers = json!({"Authorization": "Bearer {{ secrets.TOKEN }}"});
        let mcp = json!({"url": format!("http://127.0.0.1:{port}/mcp"), "protocol": protocol, "headers": headers});
        let manifest = json!({"from": {"mcp": mcp}, "expose": {"*": {}}});
        site.file(&format!("{name}.yaml"), &manifest.to_string());
    }
    let grant = |client: &str, skills: &str| {
        let oauth = json!({
            "token_url": format!("{issuer}/token"), "client_id": client, "client_secret_env": "SECRET",
            "scope": "erp", "resource": "urn:erp",
        });
        json!({"name": "TOKEN", "oauth": oauth, "skills": skills})
    };
    let of_users = json!({"name": "TOKEN", "header": "X-User-Token", "skills": "user_*"});
    site.set(json!({"secrets": [of_users, grant("gate:post", "post:*"), grant("gate:basic", "*")]}));
    let gateway = site.env("SECRET", "s3cret +/:%&=").start();

    // These are possible writes, which are never sent again, so a token that had expired would fail one.
    for name in ["basic", "post"] {
        let whoami = || gateway.run(&format!("{name}:whoami")).data();
        let first = whoami();
        has!(first, {"client": format!("gate:{name}"), "token": "***"});
        eventually("there is a new token", || whoami()["id"] != first["id"]);
    }
    for skill in ["user_auto:whoami", "user_legacy:whoami"] {
        let form = "grant_type=client_credentials&scope=erp&resource=urn:erp&client_id=gate:post\
                    &client_secret=s3cret+%2B/:%25%26%3D";
        let client = Client::new(issuer.clone()).with("content-type", "application/x-www-form-urlencoded");
        let issued = client.post_raw("/token", form).ok();
        let (token, ann) = (text(&issued["access_token"]), gateway.with("x-on-behalf-of", "ann"));
        has!(ann.with("x-user-token", token).run(skill).data(), {"client": "gate:post", "token": "***"});
        has!(ann.with("x-user-token", "forged").run(skill), {"error": {"details": {"status": 401}}});
        assert_kept_nowhere(&gateway, token);
    }
}
