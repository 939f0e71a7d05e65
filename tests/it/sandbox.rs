//! The sandbox, tried by a skill on the test's own files, gateway and server.
#![cfg(target_os = "linux")]

use crate::support::*;

/// Runs a statement, and returns `allowed`, `denied` or the name of another exception. The tests' files are usually
/// under `/tmp`, where a path that is closed to a skill is missing or read-only.
const TRY: &str = "
    import errno, socket, subprocess
    try: exec(params['code'])
    except OSError as error:
        is_denied = error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT)
        return 'denied' if is_denied else type(error).__name__
    except BaseException as error: return type(error).__name__
    return 'allowed'";

fn tries(gateway: &Gateway, skill: &str, code: &str) -> Value {
    gateway.call(skill, json!({"code": code})).data()
}

#[test]
fn memory_file_size_and_open_files_are_limited() {
    let limits = json!({"sandbox": {"memory": "200 MiB", "file_size": "1 MiB", "open_files": 50}});
    let gateway = Site::new().python("a", "", TRY).set(limits).start();
    for (code, error) in [
        ("bytearray(300 << 20)", "MemoryError"),
        ("open(context['data_dir'] + '/f', 'wb').write(bytes(2 << 20))", "OSError"),
        ("[open('run.py') for _ in range(60)]", "OSError"),
        ("import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (99, 99))", "ValueError"),
    ] {
        assert_eq!(tries(&gateway, "a", code), error, "{code}");
    }
}

/// Has the kernel answer as one that was built without Landlock.
fn without_landlock(command: &mut std::process::Command) -> &mut std::process::Command {
    programs::without_system_call(command, libc::SYS_landlock_create_ruleset)
}

#[test]
fn a_kernel_without_landlock_is_reported_and_turns_scripts_off() {
    let site = Site::new();
    site.echo("echo", "").file("guide/SKILL.md", "---\ndescription: d\n---\n").file("guide/a.sh", "");
    let gateway = Gateway::launch(&site, without_landlock(&mut site.serve(".skillgate"))).ready();
    has!(gateway.get("/skills")["sandbox"], {"enabled": false});
    says!(gateway.log(), "not fully confined", "Landlock");
    gateway.run("echo").data();
    assert!(!gateway.get("/tools").text.contains("skillgate_run_script"));
    gateway.call("skillgate_run_script", json!({"skill": "guide", "script": "a.sh"})).fails(503, "skill_unavailable");

    site.set(json!({"sandbox": {"mode": "required"}}));
    let refused = without_landlock(&mut site.serve(".skillgate")).output().unwrap();
    assert!(!refused.status.success());
    says!(String::from_utf8_lossy(&refused.stderr), "`sandbox.mode` is required");
}

mod system {
    use super::*;

    fn confining(site: &Site) -> Gateway {
        let gateway = site.with_system_python().start();
        gateway.require_full_sandbox();
        gateway
    }

    #[test]
    #[ignore = "needs the Landlock of Linux 6.12; run with `cargo test-system`"]
    fn a_skill_reaches_only_its_own_files() {
        let site = Site::new();
        site.python("a", "", TRY).python("b", "", "return [os.getcwd(), context['data_dir']]").write("private", "");
        let gateway = confining(&site);
        let (other, pid, root) = (gateway.run("b").data(), gateway.pid(), site.path(""));
        for code in [
            "open('run.py').read(); import sqlite3, ssl; ssl.create_default_context()",
            "open(context['data_dir'] + '/f', 'w'); import tempfile; tempfile.TemporaryFile()",
            "subprocess.run(['sh', '-c', 'date > /dev/null'], check=True)",
        ] {
            assert_eq!(tries(&gateway, "a", code), "allowed", "{code}");
        }
        for code in [
            "open('run.py', 'a')".into(),
            format!("os.listdir({})", other[0]),
            format!("os.listdir({})", other[1]),
            format!("open({root:?} + '.skillgate/skillgate.db')"),
            format!("open({root:?} + 'skillgate.yaml')"),
            format!("open({root:?} + 'private')"),
            format!("open({root:?} + 'skills/b/run.py')"),
            format!("open({root:?} + 'new', 'w')"),
            format!("open('/proc/{pid}/environ').read()"),
            format!("open('/proc/{pid}/cmdline').read()"),
            format!("os.kill({pid}, 0)"),
        ] {
            assert_eq!(tries(&gateway, "a", &code), "denied", "{code}");
        }
    }

    #[test]
    #[ignore = "needs the Landlock of Linux 6.12; run with `cargo test-system`"]
    fn a_path_needs_both_the_manifest_and_a_grant() {
        let site = Site::new();
        let (root, out) = (site.path(""), site.path("out"));
        site.python("undeclared", "permissions: {}", TRY).python("reader", "permissions: {read: [$OUT]}", TRY);
        site.python("ungranted", &format!("permissions: {{read: [{root:?}]}}"), TRY).write("out/f", "");
        let gateway = confining(&site);
        let open = |skill: &str, mode: &str| tries(&gateway, skill, &format!("open({out:?} + '/f', '{mode}')"));
        assert_eq!(open("reader", "r"), "allowed");
        assert_eq!([open("reader", "w"), open("undeclared", "r"), open("ungranted", "r")], ["denied"; 3]);
        has!(gateway.skill("ungranted"), {"diagnostics": [{"rule": "path-not-granted"}]});
    }

    #[test]
    #[ignore = "needs the Landlock of Linux 6.12; run with `cargo test-system`"]
    fn network_false_cuts_tcp_and_udp() {
        let (site, server) = (Site::new(), Server::start(|_, _| respond(200, &[], "")));
        site.python("online", "", TRY).python("offline", "permissions: {network: false}", TRY);
        let gateway = confining(&site);
        let address = format!("('127.0.0.1', {})", server.url.rsplit(':').next().unwrap());
        for code in
            [format!("socket.create_connection({address})"), format!("socket.socket(type=2).sendto(b'x', {address})")]
        {
            assert_eq!([tries(&gateway, "online", &code), tries(&gateway, "offline", &code)], ["allowed", "denied"]);
        }
        assert_eq!(tries(&gateway, "offline", "import asyncio; asyncio.run(asyncio.sleep(0))"), "allowed");
    }

    /// A directory that no private `/tmp` covers, and one that it does.
    fn outside_dirs() -> [tempfile::TempDir; 2] {
        [dir_outside_tmp(), tempfile::tempdir_in("/tmp").unwrap()]
    }

    /// The YAML between the backticks that follow `start` in an explanation.
    fn suggested(message: &str, start: &str) -> String {
        let found = message.split('`').find(|part| part.starts_with(start));
        found.unwrap_or_else(|| panic!("no {start} in {message}")).into()
    }

    #[test]
    #[ignore = "needs Node and the Landlock of Linux 6.12; run with `cargo test-system`"]
    fn the_grant_that_a_denial_names_allows_the_call() {
        for dir in outside_dirs() {
            let (site, dir) = (Site::new(), dir.path().canonicalize().unwrap());
            fs::write(dir.join("in put"), "text").unwrap();
            let (input, output) = (dir.join("in put"), dir.join("output"));
            let skills = [("reader", &input), ("writer", &output), ("node", &input), ("cat", &input), ("sh", &output)];
            let declare = |name: &str, permissions: &str| match name {
                "reader" => _ = site.python(name, permissions, &format!("return open({input:?}).read()")),
                "writer" => _ = site.python(name, permissions, &format!("open({output:?}, 'w').close()")),
                "cat" => _ = site.shell(name, permissions, &format!("cat {input:?}")),
                "sh" => _ = site.shell(name, permissions, &format!("echo > {output:?}")),
                _ => {
                    let code = format!("exports.run = () => require('fs').readFileSync({input:?}, 'utf8')");
                    site.manifest(name, permissions).file("node/run.js", &code);
                }
            };
            skills.iter().for_each(|(name, _)| declare(name, "permissions: {}"));
            let gateway = confining(&site);
            let messages = skills.map(|(name, _)| gateway.run(name).fails(200, "skill_error"));
            gateway.stop();
            let mut grants = Vec::new();
            for ((name, path), message) in skills.iter().zip(&messages) {
                says!(message, format!("The sandbox denied access to `{}`", path.display()));
                declare(name, &suggested(message, "permissions:"));
                grants.push(serde_yaml::from_str::<Value>(&suggested(message, "{path:")).unwrap());
            }
            let gateway = confining(site.set(json!({"sandbox": {"paths": grants}})));
            assert_eq!(["reader", "node", "cat"].map(|name| gateway.run(name).data()), ["text"; 3]);
            for name in ["writer", "sh"] {
                gateway.run(name).data();
                fs::remove_file(&output).unwrap();
            }
        }
    }

    #[test]
    #[ignore = "needs the Landlock of Linux 6.12; run with `cargo test-system`"]
    fn no_grant_is_suggested_where_none_would_help() {
        let site = Site::new();
        site.python("a", "", "exec(params['code'])").python(
            "offline",
            "permissions: {network: false}",
            "exec(params['code'])",
        );
        let gateway = confining(&site);
        let error = |skill: &str, code: &str| gateway.call(skill, json!({"code": code})).fails(200, "skill_error");
        for (code, explanation) in [
            ("open('cache.json', 'w')".into(), "`data_dir`"),
            ("open(os.getcwd() + '/run.py', 'a')".into(), "read-only"),
            (format!("open({:?}, 'w')", site.path("skillgate.yaml")), "no grant opens"),
            (format!("open({:?}, 'w')", site.path("new")), "holds the gateway's own files"),
        ] {
            let message = error("a", &code);
            says!(message, explanation);
            assert!(!message.contains("sandbox.paths"), "{message}");
        }
        for code in
            ["open('/tmp/never-written')", "open('missing')", "raise ValueError('Permission denied by the bank')"]
        {
            assert!(!error("a", code).contains("sandbox"), "{code}");
        }
        let connect = "import urllib.request; urllib.request.urlopen('http://127.0.0.1:1')";
        says!(error("offline", connect), "`permissions: {network: true}`");
        assert!(!error("a", connect).contains("sandbox"));
    }

    #[test]
    #[ignore = "needs the Landlock of Linux 6.12; run with `cargo test-system`"]
    fn a_denial_at_import_names_its_grant() {
        let (site, [dir, _]) = (Site::new(), outside_dirs());
        let model = dir.path().canonicalize().unwrap().join("model.bin");
        fs::write(&model, "").unwrap();
        site.manifest("a", "").file("a/run.py", &format!("open({model:?})\ndef run(params): pass"));
        says!(text(&confining(&site).skill("a")["diagnostics"][0]["hint"]), format!("{{path: {model:?}, write: false"));
    }
}
