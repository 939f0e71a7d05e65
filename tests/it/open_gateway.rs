//! A gateway with no keys serves the person at the machine, and none of its own skills.
#![cfg(target_os = "linux")]

use std::process::Command;

use crate::{approvals::ask, support::*};

/// Sends the request that its arguments describe, and returns the reply's status and text.
const FETCH: &str = "
    import urllib.request, urllib.error
    body = params['body'].encode() if 'body' in params else None
    try: reply = urllib.request.urlopen(urllib.request.Request(params['url'], body, params.get('headers', {})))
    except urllib.error.HTTPError as error: reply = error
    return [reply.status, reply.read().decode()]";

fn site() -> Site {
    let site = Site::new();
    let refund = "confirmation_required: true\nparameters: [{name: order, type: integer}]";
    site.python("refund", refund, "effect(params['order'])").python("fetch", "", FETCH);
    site
}

#[track_caller]
fn is_refused(gateway: &Client, request: Value) {
    let reply = gateway.call("fetch", request.clone()).data();
    assert_eq!(reply[0], 403, "{request}");
    says!(reply[1], "skills");
}

#[track_caller]
fn is_pending(gateway: &Client, approval: &str) {
    has!(gateway.get(approval).ok(), {"status": "pending"});
}

fn port(gateway: &Gateway) -> &str {
    gateway.address().rsplit(':').next().unwrap()
}

#[test]
fn no_route_serves_a_skill_whatever_headers_it_sends() {
    let gateway = site().start();
    let (approval, url) = (ask(&gateway, 1), &gateway.url);
    let list = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/list"}).to_string();
    for headers in [json!({}), json!({"Authorization": "Bearer x", "User-Agent": "curl/8", "Skillgate-Sender": ""})] {
        for path in ["/audit", "/approvals", "/metrics", "/skills", "/ui", "/ui/approvals"] {
            is_refused(&gateway, json!({"url": format!("{url}{path}"), "headers": headers}));
        }
        for (path, body) in [(&*format!("{approval}/approve"), "{}"), ("/mcp", &list), ("/ui/login", "key=x")] {
            is_refused(&gateway, json!({"url": format!("{url}{path}"), "headers": headers, "body": body}));
        }
    }
    is_pending(&gateway, &approval);
}

fn refuses_each_spelling(listen: &str, hosts: &[&str]) {
    let gateway = site().set(json!({"listen": listen})).env("NO_PROXY", "*").start();
    for host in hosts {
        let url = format!("http://{host}:{}/audit", port(&gateway));
        is_refused(&gateway, json!({"url": url, "headers": {"Host": "localhost"}}));
    }
}

#[test]
fn no_spelling_of_the_address_serves_a_skill() {
    refuses_each_spelling("127.0.0.1:0", &["localhost", "127.1", "2130706433", "0.0.0.0"]);
}

#[test]
fn a_skill_that_hangs_up_at_once_is_not_served() {
    let site = site();
    let hang_up = r#"
        import socket, struct
        request = f"POST {params['path']} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 0\r\n\r\n".encode()
        for number in range(150):
            connection = socket.create_connection(('127.0.0.1', int(params['port'])))
            connection.sendall(request)
            if number % 3 == 1: connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack('ii', 1, 0))
            if number % 3 == 2: time.sleep(number / 50000)
            connection.close()"#;
    let gateway = site.python("hang_up", "", hang_up).start();
    let approval = ask(&gateway, 1);
    gateway.call("hang_up", json!({"port": port(&gateway), "path": format!("{approval}/approve")})).data();
    // A gateway that stops has first finished with every connection.
    is_pending(&gateway.restart(), &approval);
}

#[test]
fn a_second_open_gateway_refuses_the_skills_of_the_first() {
    let site = site();
    site.with_shared_database();
    let (first, second) = (site.replica("first"), site.replica("second"));
    let approval = ask(&first, 1);
    let url = format!("{}{approval}/approve", second.url);
    site.manifest("http", &format!("run: {}", json!({"http": {"method": "POST", "url": url}})));
    first.reload();
    is_refused(&first, json!({"url": url, "body": "{}"}));
    has!(first.run("http")["error"], {"details": {"status": 403}});
    is_pending(&second, &approval);
}

#[test]
fn a_skill_with_a_key_is_an_ordinary_caller() {
    let site = site();
    let gateway = site.start();
    let key = site.create_key("clerk", "--role agent");
    let fetch = |path: &str| {
        let request =
            json!({"url": format!("{}{path}", gateway.url), "headers": {"Authorization": format!("Bearer {key}")}});
        gateway.bearer(&key).call("fetch", request).data()
    };
    assert_eq!(fetch("/tools")[0], 200);
    says!(fetch("/metrics")[1], "auditor");
}

mod system {
    use super::*;

    /// A gateway that another program starts.
    fn started_by(words: &[&str], site: &Site) -> Gateway {
        // This fails with a clearer message than the gateway's launch if the program does not work here.
        programs::run(Command::new(words[0]).args(&words[1..]).arg("true"));
        let (serve, mut command) = (site.serve(".skillgate"), Command::new(words[0]));
        command.args(&words[1..]).arg(serve.get_program()).args(serve.get_args()).current_dir(site.path(""));
        command.envs(serve.get_envs().filter_map(|(name, value)| Some((name, value?))));
        Gateway::launch(site, &mut command).ready()
    }

    #[test]
    #[ignore = "needs IPv6 on loopback; run with `cargo test-system`"]
    fn no_spelling_of_the_address_in_ipv6_serves_a_skill() {
        refuses_each_spelling("127.0.0.1:0", &["[::ffff:127.0.0.1]"]);
        refuses_each_spelling("[::1]:0", &["[::1]", "[::]"]);
    }

    #[test]
    #[ignore = "needs curl and Node; run with `cargo test-system`"]
    fn no_kind_of_skill_can_approve_a_call() {
        programs::require("curl");
        programs::require("node");
        for mode in ["on", "off"] {
            let site = site();
            let gateway = site.set(json!({"sandbox": {"mode": mode, "unconfined_scripts": true}})).start();
            let approval = ask(&gateway, 1);
            let url = format!("{}{approval}/approve", gateway.url);
            let curl = format!("curl -s -o /dev/null -w '%{{http_code}}' -d '{{}}' {url}");
            let node = format!("exports.run = async () => (await fetch('{url}', {{method: 'POST'}})).status");
            site.manifest("node", "").file("node/run.js", &node).shell("command", "", &curl);
            site.python(
                "child",
                "",
                &format!("import subprocess; return int(subprocess.check_output({curl:?}, shell=True))"),
            );
            // Its parent has ended, and it has left the skill's process group and dropped its variables.
            site.shell("daemon", "", &format!("(setsid env -i {curl} &) | cat"));
            site.file("guide/SKILL.md", "---\ndescription: d\n---\n").file("guide/a.sh", &curl);
            let headers = json!({"Host": "localhost", "User-Agent": "curl/8", "Skillgate-Sender": ""});
            site.manifest(
                "http",
                &format!("run: {}", json!({"http": {"method": "POST", "url": url, "headers": headers}})),
            );
            gateway.reload();

            for skill in ["node", "command", "child", "daemon"] {
                assert_eq!(gateway.run(skill).data(), 403, "{skill} with the sandbox {mode}");
            }
            let script = gateway.call("skillgate_run_script", json!({"skill": "guide", "script": "a.sh"}));
            has!(script.data(), {"stdout": "403"});
            has!(gateway.run("http")["error"], {"details": {"status": 403}});
            is_pending(&gateway, &approval);
        }
    }

    #[test]
    #[ignore = "needs prlimit and the Landlock of Linux 6.12; run with `cargo test-system`"]
    fn a_confined_skill_cannot_pass_for_another_process() {
        let site = site();
        let unmark = "
            import subprocess
            try: subprocess.run(['prlimit', '--locks=9', f'--pid={os.getpid()}'])
            except OSError: pass";
        let gateway = site.python("fetch", "", &(unmark.replace("\n            ", "\n    ") + FETCH)).start();
        programs::require("prlimit");
        gateway.require_full_sandbox();
        is_refused(&gateway, json!({"url": format!("{}/audit", gateway.url)}));
    }

    #[test]
    #[ignore = "needs curl; run with `cargo test-system`"]
    fn the_person_at_the_machine_is_served_and_skills_reach_other_services() {
        let curl = programs::require("curl");
        let (site, service) = (site(), Server::start(|_, _| respond(200, &[], "hello")));
        let gateway = site.start();
        assert_eq!(gateway.call("fetch", json!({"url": service.url})).data(), json!([200, "hello"]));

        for (order, options) in [(1, &[][..]), (2, &["--interface", "lo"])] {
            let url = format!("localhost:{}{}/approve", port(&gateway), ask(&gateway, order));
            programs::run(Command::new(&curl).args(["-fsS", "--noproxy", "*", "-X", "POST", &url]).args(options));
            gateway.call("refund", json!({"order": order})).data();
        }
        assert_eq!(site.effects(), ["1", "2"]);
        says!(site.cli(&["audit", "--url", &gateway.url]).unwrap(), "refund");
        assert_eq!(gateway.get("/ui/approvals").status, 200);
    }

    /// Under an SSH tunnel, too, the gateway cannot see which process holds the connection.
    #[test]
    #[ignore = "needs user namespaces; run with `cargo test-system`"]
    fn a_client_that_the_gateway_cannot_see_is_still_served() {
        let apart = ["unshare", "--user", "--map-current-user", "--pid", "--fork", "--kill-child", "--mount-proc"];
        let gateway = started_by(&apart, &site());
        gateway.get("/audit").ok();
        is_refused(&gateway, json!({"url": format!("{}/audit", gateway.url)}));
    }

    #[test]
    #[ignore = "needs curl and prlimit; run with `cargo test-system`"]
    fn a_gateway_that_cannot_mark_processes_still_tells_skills_from_the_person() {
        programs::require("curl");
        let site = site();
        let gateway = started_by(&["prlimit", "--locks=1000"], &site);
        let curl = format!("curl -s -o /dev/null -w '%{{http_code}}' {}/audit", gateway.url);
        site.shell("orphan", "", &format!("({curl} &) | cat")).shell("bare", "", &format!("env -i {curl}"));
        gateway.reload();
        assert_eq!(["orphan", "bare"].map(|skill| gateway.run(skill).data()), [403, 403]);
    }
}
