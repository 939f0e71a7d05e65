//! Issuers behind TLS, one of which is a real Kubernetes API server.

use std::process::{Command, Stdio};

use super::*;
use crate::support::{programs::Background, tls::TlsProxy};

#[test]
#[ignore = "needs openssl; run with `cargo test-system`"]
fn neither_a_redirect_nor_a_discovery_document_leads_away_from_tls() {
    let site = Site::new();
    tls::write_certificates(&site);
    let signer = Signer::new("one");
    let plain = publish(signer.key_set());
    let target = plain.url.clone();
    let server = Server::start(move |request, _| match &*request.target {
        "/keys" => respond(302, &[("location", &target)], ""),
        _ => {
            let issuer = format!("https://{}", request.headers["host"].to_str().unwrap());
            respond(200, &[], json!({"issuer": issuer, "jwks_uri": target}))
        }
    });
    let issuer = TlsProxy::to(&server, &site, false);
    for jwks_url in [None, Some(format!("{}/keys", issuer.url))] {
        let oidc = json!({"issuer": issuer.url, "audience": "skillgate", "jwks_url": jwks_url, "ca_file": "ca.crt"});
        let gateway = site.set(json!({"oidc": oidc})).start();
        await_log(&gateway, "which has no TLS");
        gateway.bearer(&signer.sign(&claims_of(&issuer.url))).get("/tools").fails(401, "unauthenticated");
    }
    assert!(plain.requests().is_empty());
}

/// An API server and its etcd. Like most clusters, it gives its keys an address that is not its issuer's.
struct Cluster {
    url: String,
    issuer: String,
    admin: reqwest::blocking::Client,
    _processes: [Background; 2],
}

impl Cluster {
    fn start(site: &Site) -> Self {
        tls::write_certificates(site);
        // With this curve, the cluster signs its tokens with ES512.
        tls::openssl(site, "genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-521 -out signing.key");
        tls::openssl(site, "pkey -in signing.key -pubout -out signing.pub");
        site.write("users.csv", "admin-token,admin,1,system:masters");
        let spawn = |program: &str, words: String| {
            let mut command = Command::new(programs::require(program));
            command.args(words.split_whitespace()).current_dir(site.path("")).stdout(Stdio::null());
            Background(command.stderr(fs::File::create(site.path(program)).unwrap()).spawn().unwrap())
        };
        let ([store, peer], port) = ([(); 2].map(|()| format!("http://127.0.0.1:{}", free_port())), free_port());
        let (url, issuer) = (format!("https://127.0.0.1:{port}"), format!("https://localhost:{port}"));
        let etcd = format!(
            "--listen-client-urls {store} --advertise-client-urls {store} --listen-peer-urls {peer} \
             --initial-advertise-peer-urls {peer} --initial-cluster default={peer}"
        );
        let api_server = format!(
            "--etcd-servers {store} --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --secure-port {port} \
             --endpoint-reconciler-type none --service-cluster-ip-range 10.0.0.0/24 --authorization-mode RBAC \
             --tls-cert-file server.crt --tls-private-key-file server.key --token-auth-file users.csv \
             --service-account-issuer {issuer} --service-account-key-file signing.pub \
             --service-account-signing-key-file signing.key"
        );
        let mut processes = [spawn("etcd", etcd), spawn("kube-apiserver", api_server)];
        let authority = reqwest::Certificate::from_pem(&fs::read(site.path("ca.crt")).unwrap()).unwrap();
        let admin = reqwest::blocking::Client::builder().no_proxy().tls_certs_only([authority]).build().unwrap();
        eventually("the API server is ready", || {
            let log = || fs::read_to_string(site.path("kube-apiserver")).unwrap();
            assert!(processes[1].0.try_wait().unwrap().is_none(), "the API server ended: {}", log());
            let ready = admin.get(format!("{url}/readyz")).bearer_auth("admin-token").send();
            ready.is_ok_and(|ready| ready.status() == 200)
        });
        let cluster = Self { url, issuer, admin, _processes: processes };
        cluster.create("", json!({"metadata": {"name": "shop"}}));
        for account in ["gateway", "bot"] {
            cluster.create("/shop/serviceaccounts", json!({"metadata": {"name": account}}));
        }
        cluster
    }

    fn create(&self, path: &str, object: Value) -> Value {
        let request = self.admin.post(format!("{}/api/v1/namespaces{path}", self.url)).bearer_auth("admin-token");
        request.json(&object).send().unwrap().error_for_status().unwrap().json().unwrap()
    }

    /// A token with no `audiences` is for the API server itself.
    fn token(&self, account: &str, audiences: &[&str]) -> String {
        let path = format!("/shop/serviceaccounts/{account}/token");
        text(&self.create(&path, json!({"spec": {"audiences": audiences}}))["status"]["token"]).into()
    }
}

#[test]
#[ignore = "needs kube-apiserver, etcd and openssl; run with `cargo test-system`"]
fn a_service_account_of_a_real_kubernetes_cluster_calls_a_skill() {
    let site = Site::new();
    let cluster = Cluster::start(&site);
    let (bot, account) = (cluster.token("bot", &["skillgate"]), "system:serviceaccount:shop:bot");
    site.echo("echo", "").write("token", cluster.token("gateway", &[]));
    let oidc = json!({
        "issuer": cluster.issuer,
        "audience": "skillgate",
        "jwks_url": format!("{}/openid/v1/jwks", cluster.url),
        "ca_file": "ca.crt",
        "token_file": "token",
        "roles_claim": "sub",
        "roles": {account: ["agent"]},
        "project_claim": "/kubernetes.io/namespace",
    });
    for (setting, value, cause) in [
        ("ca_file", json!(null), "invalid peer certificate"),
        ("token_file", json!(null), "set `token_file`"),
        ("jwks_url", json!(null), "set `jwks_url`"),
    ] {
        let mut wrong = oidc.clone();
        wrong[setting] = value;
        let gateway = site.set(json!({"oidc": wrong})).start();
        await_log(&gateway, cause);
        gateway.bearer(&bot).run("echo").fails(401, "unauthenticated");
    }

    // The gateway starts with files that are out of date, and takes up the new ones by itself.
    site.write("token", "expired");
    fs::rename(site.path("ca.crt"), site.path("new.crt")).unwrap();
    fs::copy(site.path("other.crt"), site.path("ca.crt")).unwrap();
    let gateway = site.set(json!({"oidc": oidc})).start();
    await_log(&gateway, "invalid peer certificate");
    fs::rename(site.path("new.crt"), site.path("ca.crt")).unwrap();
    await_log(&gateway, "did not accept the token");
    site.write("token", cluster.token("gateway", &[]));
    let caller = gateway.bearer(&bot);
    eventually("the token works", || caller.get("/tools").status == 200);
    has!(caller.record(&caller.run("echo")), {"caller": format!("{}#{account}", cluster.issuer), "project": "shop"});
    says!(gateway.bearer(&cluster.token("bot", &[])).run("echo").fails(401, "unauthenticated"), "audience");
    gateway.bearer(&cluster.token("gateway", &["skillgate"])).run("echo").fails(403, "forbidden");
}

#[test]
#[ignore = "needs the Landlock of Linux 6.12; run with `cargo test-system`"]
fn a_skill_cannot_read_the_gateways_credentials_in_a_directory_that_it_is_granted() {
    let (site, issuer) = (Site::new(), publish(Signer::new("one").key_set()));
    let [token, key, note] = ["token", "key", "note"].map(|name| {
        let path = format!("files/{name}");
        site.write(&path, name).path(&path).display().to_string()
    });
    let oidc = json!({"issuer": issuer.url, "audience": "skillgate", "jwks_url": issuer.url, "token_file": token});
    site.set(json!({"oidc": oidc, "sandbox": {"paths": [{"path": site.path("files"), "skills": "*"}]}}));
    let keys = format!("permissions: {}", json!({"read": [site.path("files")]}));
    site.shell("read", &keys, &format!("cat {token} {key} {note} 2>/dev/null; true"));
    let gateway = site.env("OTEL_EXPORTER_OTLP_CLIENT_KEY", &key).closed().start();
    gateway.require_full_sandbox();
    assert_eq!(gateway.run("read").data(), "note");
}
