//! Documents and a service that others wrote.

use std::process::{Command, Stdio};

use super::grant;
use crate::support::{programs::Background, *};

#[test]
#[ignore = "installs from npm and PyPI; run with `cargo test-system`"]
fn every_operation_of_readmes_example_documents_serves_for_all_providers() {
    let (site, examples) =
        (Site::new(), programs::node_packages("tests/openapi/package.json").join("node_modules/@readme/oas-examples"));
    let dirs = ["2.0/json", "2.0/yaml", "3.0/json", "3.1/yaml"].map(|dir| fs::read_dir(examples.join(dir)).unwrap());
    let files = dirs.into_iter().flatten().map(|entry| entry.unwrap().path());
    // The document of webhooks has no operations.
    for (number, file) in files.filter(|file| file.is_file() && file.file_stem().unwrap() != "webhooks").enumerate() {
        site.write(&format!("skills/d{number}/api"), fs::read(file).unwrap());
        site.file(&format!("d{number}/skill.yaml"), "from: {openapi: api, url: 'http://127.0.0.1:9'}\nexpose: ['*']");
    }
    let gateway = site.start();
    let skills = gateway.get("/skills").ok()["skills"].take();
    assert!(items(&skills).len() > 500);
    assert_eq!(Value::from_iter(items(&skills).iter().filter(|it| it["status"] != "ready").cloned()), json!([]));
    assert_eq!(programs::check_every_tool(&gateway), items(&skills).len());
}

#[test]
#[ignore = "needs Gitea; run with `cargo test-system`"]
fn an_issue_is_created_read_and_closed_in_a_real_gitea_through_its_own_document() {
    let (site, port) = (Site::new(), free_port());
    let settings = format!(
        "I_AM_BEING_UNSAFE_RUNNING_AS_ROOT = true\n[server]\nHTTP_ADDR = 127.0.0.1\nHTTP_PORT = {port}\nDOMAIN = 127.0.0.1\n\
         DISABLE_SSH = true\nOFFLINE_MODE = true\n[database]\nDB_TYPE = sqlite3\n[security]\nINSTALL_LOCK = true\n\
         [cron.update_checker]\nENABLED = false\n"
    );
    site.write("gitea/custom/conf/app.ini", settings);
    let gitea = |words: &str| {
        let mut command = Command::new(programs::require("gitea"));
        command.args(words.split(' ')).env("GITEA_WORK_DIR", site.path("gitea"));
        command
    };
    programs::run(&mut gitea("migrate"));
    programs::run(&mut gitea(
        "admin user create --username ann --random-password --email ann@example.com --must-change-password=false",
    ));
    let token = programs::run(&mut gitea("admin user generate-access-token --username ann --scopes all --raw"));
    let _server = Background(gitea("web").stdout(Stdio::null()).spawn().unwrap());
    eventually("its document is imported", || {
        site.cli(&["import", &format!("http://127.0.0.1:{port}/swagger.v1.json")]).is_ok()
    });

    grant(&site, &[("GITEA_AUTHORIZATIONHEADERTOKEN", &format!("token {}", token.lines().last().unwrap()))]);
    let gateway = site.start();
    gateway.until("gitea:issueCreateIssue", "ready");
    let call = |key: &str, name: &str, mut arguments: Value| {
        (arguments["owner"], arguments["repo"]) = ("ann".into(), "demo".into());
        gateway.key(key).call(&format!("gitea:{name}"), arguments)
    };
    gateway.key("repo").call("gitea:createCurrentUserRepo", json!({"name": "demo"})).data();
    for _ in 0..2 {
        has!(call("create", "issueCreateIssue", json!({"title": "Größe / 1", "body": "Too small"})).data(), {"number": 1});
    }
    let attachment = json!({"index": 1, "attachment": gateway.upload("a.txt", "hello")["id"]});
    has!(call("attach", "issueCreateIssueAttachment", attachment).data(), {"name": "a.txt", "size": 5});
    call("close", "issueEditIssue", json!({"index": 1, "state": "closed"})).data();
    has!(call("read", "issueListIssues", json!({"state": "all"})).data(), [{"title": "Größe / 1", "body": "Too small", "state": "closed"}]);
    says!(call("missing", "issueGetIssue", json!({"index": 2}))["error"]["message"], "404", "not found");
    assert!(items(&gateway.get("/skills")["skills"]).iter().all(|skill| skill["diagnostics"] == json!([])));
}
