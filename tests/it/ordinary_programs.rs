//! Programs that were not written for a sandbox run in it.

use crate::{
    scripts::{add_guide, printed, shell, steps::after},
    support::*,
};

const PROXY_PASSWORD: [&str; 3] = ["p%40ss-w0rd", "p@ss-w0rd", "Ym90OnBAc3MtdzByZA"];

/// A site whose gateway has a proxy in `variable`. Only that proxy answers for the host `orders.invalid`.
fn behind_proxy(variable: &str) -> (Site, Server) {
    let (site, proxy) = (Site::new(), Server::start(|request, _| respond(200, &[], format!("got {}", request.target))));
    for name in ["http_proxy", "https_proxy", "all_proxy", "no_proxy"] {
        site.env(name, "").env(&name.to_uppercase(), "");
    }
    site.env(variable, &proxy.url.replace("://", &format!("://bot:{}@", PROXY_PASSWORD[0])));
    (site, proxy)
}

#[test]
fn a_skills_requests_go_through_the_gateways_proxy_unless_they_are_for_loopback() {
    for variable in ["http_proxy", "HTTP_PROXY"] {
        let ((site, proxy), local) = (behind_proxy(variable), Server::start(|_, _| respond(200, &[], "direct")));
        let fetch = "import urllib.request; return urllib.request.urlopen(params['url']).read().decode()";
        let gateway = site.python("fetch", "", fetch).start();
        let fetch = |url: &str| gateway.call("fetch", json!({"url": url})).data();
        assert_eq!([fetch("http://orders.invalid/1"), fetch(&local.url)], ["got http://orders.invalid/1", "direct"]);
        assert_eq!(proxy.requests().len(), 1);
        assert_eq!(proxy.requests()[0].headers["proxy-authorization"], format!("Basic {}==", PROXY_PASSWORD[2]));
    }
}

#[test]
fn a_proxys_password_is_masked_wherever_a_skill_shows_it() {
    let (site, _proxy) = behind_proxy("HTTPS_PROXY");
    let forms = "import base64, os, urllib.parse; url = os.environ['https_proxy']; plain = urllib.parse.unquote(url); \
                 shown = f\"{url} {plain} Basic {base64.b64encode(plain[7:].rsplit('@', 1)[0].encode()).decode()}\"";
    site.python("result", "", &format!("{forms}; print(shown); return shown"));
    site.python("error", "", &format!("{forms}; raise ValueError(shown)")).shell("command", "", "echo $HTTPS_PROXY");
    site.manifest("import", "").file("import/run.py", &format!("{forms}; raise ValueError(shown)"));
    let gateway = site.start();
    let mut shown = vec![gateway.skill("import").to_string()];
    for reply in ["result", "error", "command"].map(|skill| gateway.run(skill)) {
        shown.extend([gateway.record(&reply).to_string(), reply.text]);
    }
    for text in shown.into_iter().chain([gateway.log()]) {
        says!(text, "bot:***@");
        assert!(!PROXY_PASSWORD.iter().any(|form| text.contains(form)), "{text}");
    }
}

#[test]
fn only_a_proxys_secret_is_masked_and_only_for_skills_that_have_the_proxy() {
    let (site, proxy) = behind_proxy("http_proxy");
    let words = format!("admin {}", PROXY_PASSWORD[1]);
    site.env("https_proxy", &proxy.url.replace("://", "://admin@"));
    site.shell("online", "", &format!("echo {words}"));
    let gateway = site.shell("offline", "permissions: {network: false}", &format!("echo {words}")).start();
    assert_eq!([gateway.run("online").data(), gateway.run("offline").data()], ["admin ***", &words]);
}

#[test]
fn a_file_with_the_proxys_password_reaches_the_next_step_whole_or_not_at_all() {
    let (site, _proxy) = behind_proxy("http_proxy");
    ["guide", "offline"].iter().for_each(|name| add_guide(&site, name));
    site.manifest("offline", "permissions: {network: false}");
    let gateway = site.set(json!({"sandbox": {"unconfined_scripts": true}})).start();
    let first = shell(&gateway, "echo $http_proxy >saved", json!({}));
    says!(gateway.get(text(&first.data()["files"][0]["url"])).text, "bot:***@");
    assert_eq!(printed(&shell(&gateway, "echo $http_proxy | cmp - saved", after(&first))), "");
    let elsewhere = shell(&gateway, "", json!({"skill": "offline", "continue_from": first.id()}));
    says!(elsewhere.fails(422, "invalid_arguments"), "the proxy's password");
}

#[test]
fn a_proxy_that_is_granted_as_a_secret_stays_with_its_skills() {
    let (site, _proxy) = behind_proxy("HTTPS_PROXY");
    site.set(json!({"secrets": {"name": "HTTPS_PROXY", "env": "HTTPS_PROXY", "skills": "granted"}}));
    let count = "env | grep -ci ^https_proxy= || true";
    let gateway = site.shell("granted", "secrets: [HTTPS_PROXY]", count).shell("other", "", count).start();
    assert_eq!([gateway.run("granted").data(), gateway.run("other").data()], [1, 0]);
}

#[test]
fn a_temporary_file_can_be_moved_to_the_data_directory_and_standard_streams_have_their_paths() {
    let site = Site::new();
    // Under `/tmp`, each part of the state directory would be a mount of its own.
    let state = dir_outside_tmp();
    let save = "import tempfile; os.replace(tempfile.mkstemp()[1], context['data_dir'] + '/saved'); return os.listdir(context['data_dir'])";
    site.python("save", "", save).shell("streams", "", "echo log > /dev/stderr; cat /dev/stdin > /dev/stdout");
    let gateway = Gateway::launch(&site, &mut site.serve(state.path().to_str().unwrap())).ready();
    assert_eq!(gateway.run("save").data(), json!(["saved"]));
    assert_eq!(gateway.call("streams", json!({"a": 1})).data(), json!({"a": 1}));
}

#[cfg(target_os = "linux")]
mod system {
    use std::process::Command;

    use rustix::process::{Pid, Signal, kill_process};

    use super::*;

    /// Runs `check` on a gateway of the tests' own user, which in CI is root, and then on one with no privilege.
    fn as_each_user(site: &Site, check: impl Fn(Gateway)) {
        let gateway = site.start();
        gateway.require_full_sandbox();
        check(gateway);
        check(unprivileged(site));
    }

    /// A gateway whose user has no capability, and still owns the site's files.
    fn unprivileged(site: &Site) -> Gateway {
        // It needs a key, since it may not inspect the test's process to see that it is no skill.
        let (serve, mut command) = (site.closed().serve(".other"), Command::new(programs::require("unshare")));
        command.args(["--map-user=1000", "--map-group=1000"]).arg(serve.get_program()).args(serve.get_args());
        for (name, value) in serve.get_envs() {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        let gateway = Gateway::launch(site, command.current_dir(site.path(""))).ready();
        gateway.require_full_sandbox();
        gateway
    }

    /// A gateway on a system that refuses namespaces, as Docker's default seccomp profile does.
    fn without_namespaces(site: &Site) -> Gateway {
        Gateway::launch(site, programs::without_system_call(&mut site.serve(".skillgate"), libc::SYS_unshare)).ready()
    }

    const MULTIPROCESSING: &str = "
        import concurrent.futures, multiprocessing
        def double(number): return 2 * number
        def run(params):
            from multiprocessing import shared_memory
            found, processes = [], multiprocessing.get_context(params['method'])
            with processes.Pool(2) as pool: found += pool.map(abs, [-1])
            with concurrent.futures.ProcessPoolExecutor(2, processes) as pool: found += pool.map(double, [1])
            with processes.Manager() as manager: found += manager.list([3])
            memory = shared_memory.SharedMemory(create=True, size=1)
            memory.buf[0] = 4
            attached = shared_memory.SharedMemory(memory.name)
            found.append(attached.buf[0])
            memory.unlink()
            return found";

    #[test]
    #[ignore = "needs user namespaces and the Landlock of Linux 6.12; run with `cargo test-system`"]
    fn multiprocessing_runs_with_each_start_method() {
        let site = Site::new();
        site.manifest("parallel", "").file("parallel/run.py", MULTIPROCESSING);
        as_each_user(&site, |gateway| {
            for method in ["fork", "spawn", "forkserver"] {
                assert_eq!(gateway.call("parallel", json!({"method": method})).data(), json!([1, 2, 3, 4]));
            }
        });
    }

    #[test]
    #[ignore = "needs user namespaces and the Landlock of Linux 6.12; run with `cargo test-system`"]
    fn temporary_directories_are_shared_with_nobody_and_are_deleted() {
        let site = Site::new();
        let name = site.path("").file_name().unwrap().to_str().unwrap().to_owned();
        let files = ["/tmp", "/var/tmp", "/dev/shm"].map(|dir| format!("{dir}/{name}.txt"));
        let visit = format!(
            "import ctypes; found = [os.path.exists(file) for file in {files:?}]
for file in {files:?}: open(file, 'w').close()
found.append(ctypes.CDLL(None).shmget(7, 1, 0o3600) < 0)
return [found, os.environ['HOME']]"
        );
        site.python("a", "", &visit).python("b", "", &visit).file("guide/SKILL.md", "---\ndescription: d\n---\n");
        site.file("guide/scripts/write.sh", "echo text > /tmp/out.txt && cat /tmp/out.txt");
        as_each_user(&site, |gateway| {
            let [first, again, other] = ["a", "a", "b"].map(|skill| gateway.run(skill).data());
            assert_eq!([&first[0], &again[0], &other[0]], [&json!(vec![false; 4]), &json!(vec![true; 4]), &first[0]]);
            assert!(!files.iter().any(|file| Path::new(file).exists()));
            let script = gateway.call("skillgate_run_script", json!({"skill": "guide", "script": "scripts/write.sh"}));
            has!(script.data(), {"exit_code": 0, "stdout": "text\n"});

            let on_disk = Path::new(text(&first[1])).with_file_name("shm").join(format!("{name}.txt"));
            assert!(on_disk.exists());
            gateway.stop();
            assert!(!on_disk.exists());
        });
    }

    #[test]
    #[ignore = "needs user namespaces and the Landlock of Linux 6.12; run with `cargo test-system`"]
    fn what_a_script_leaves_in_tmp_is_an_output_and_reaches_only_the_runs_that_continue_it() {
        let (site, on_machine) = (Site::new(), tempfile::tempdir_in("/tmp").unwrap());
        add_guide(&site, "guide");
        as_each_user(&site, |gateway| {
            let code = "mkdir -p /tmp/u/empty /tmp/hsperfdata_me; echo a >/tmp/u/a; echo b >/tmp/u/b; echo own >own
                        touch /tmp/hsperfdata_me/1; ln -s $PWD/own /tmp/link; ln -s /etc /tmp/etc";
            let first = shell(&gateway, code, json!({}));
            assert_eq!(each(&first.data()["files"], "/name"), json!(["own", "/tmp/u/a", "/tmp/u/b"]));
            assert_eq!(gateway.get(text(&first["data"]["files"][1]["url"])).text, "a\n");

            let edit = json!({"continue_from": first.id(), "files": [{"name": "/tmp/u/b", "content": "edited\n"}]});
            let second = shell(&gateway, "", edit);
            let third = shell(&gateway, "cat /tmp/u/a /tmp/u/b /tmp/link; ls /tmp/u", after(&second));
            has!(third.data(), {"stdout": "a\nedited\nown\na\nb\nempty\n", "files": [], "note": null});
            for run in [&first, &third] {
                let read = json!({"skill": "guide", "path": "/tmp/u/a", "invocation_id": run.id()});
                has!(gateway.call("skillgate_read_file", read).data(), {"content": "a\n"});
            }
            for name in ["/tmp/etc/new", "/tmp/../new", "/tmp/.scratch/new"] {
                let given = json!({"continue_from": first.id(), "files": [{"name": name, "content": ""}]});
                shell(&gateway, "", given).fails(422, "invalid_arguments");
            }
            let missing = format!("cat /tmp/u/a {}/a", on_machine.path().display());
            has!(shell(&gateway, &missing, json!({})).data(), {"exit_code": 1, "stdout": "", "hint": null});
            assert_ne!(shell(&gateway, "ls ../../*/guide/own ../../*/tmp/u", json!({})).data()["exit_code"], 0);
        });
    }

    #[test]
    #[ignore = "needs user namespaces and the Landlock of Linux 6.12; run with `cargo test-system`"]
    fn an_output_that_the_gateway_may_not_read_is_named() {
        let site = Site::new();
        add_guide(&site, "guide");
        let gateway = unprivileged(&site);
        for code in ["echo a >closed; chmod 0 closed", "mkdir closed; touch closed/a; chmod 0 closed"] {
            let note = shell(&gateway, code, json!({})).data()["note"].take();
            says!(note, "may not read 1 of", "`closed`");
            assert!(!text(&note).contains("1000"), "{note}");
        }
    }

    #[test]
    #[ignore = "needs the Landlock of Linux 6.12; run with `cargo test-system`"]
    fn chromiums_failure_to_start_its_own_sandbox_names_the_flag() {
        let site = Site::new();
        add_guide(&site, "guide");
        let code = "echo '[FATAL:zygote_host_impl_linux.cc(128)] No usable sandbox! Update your kernel.' >&2; exit 1";
        as_each_user(&site, |gateway| says!(shell(&gateway, code, json!({})).data()["hint"], "`--no-sandbox`"));
    }

    #[test]
    #[ignore = "needs user namespaces and the Landlock of Linux 6.12; run with `cargo test-system`"]
    fn granted_paths_in_a_temporary_directory_are_still_the_machines() {
        let (site, dir) = (Site::new(), tempfile::tempdir_in("/var/tmp").unwrap());
        let at = |name: &str| dir.path().join(name);
        fs::create_dir_all(at("v2/out")).unwrap();
        fs::write(at("v2/in"), "text").unwrap();
        fs::write(at("other"), "").unwrap();
        std::os::unix::fs::symlink("v2", at("current")).unwrap();
        let grants =
            [dir.path(), Path::new("/dev/shm")].map(|path| json!({"path": path, "write": true, "skills": "*"}));
        let permissions = format!("permissions: {{read: [{:?}], write: [{:?}]}}", at("current"), at("v2/out"));
        let line = format!("cd {:?} && cp current/in v2/out/ && ! touch v2/in && ! touch new && ls", dir.path());
        let shared = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
        site.shell("copy", &permissions, &line).set(json!({"sandbox": {"paths": grants}}));
        site.shell("shares", "permissions: {write: [/dev/shm]}", &format!("printf x >> {:?}", shared.path()));
        as_each_user(&site, |gateway| {
            assert_eq!(gateway.run("copy").data(), "current\nv2");
            fs::remove_file(at("v2/out/in")).unwrap();
            gateway.run("shares").data();
        });
        assert_eq!(fs::read(shared.path()).unwrap(), b"xx");
    }

    #[test]
    #[ignore = "needs user namespaces and the Landlock of Linux 6.12; run with `cargo test-system`"]
    fn a_child_reads_its_own_proc_and_no_other_skills() {
        let site = Site::new();
        site.python("other", "", "return os.getpid()");
        let lines = "cat /proc/self/comm; for process in /proc/[0-9]*; do cat $process/comm; done";
        site.shell("list", "", lines).python("read", "", "return os.path.exists(f\"/proc/{params['pid']}/cmdline\")");
        as_each_user(&site, |gateway| {
            let other = gateway.run("other").data();
            says!(fs::read_to_string(format!("/proc/{other}/cmdline")).unwrap(), "skillgate_worker");
            assert_eq!(gateway.run("list").data(), "cat\nsh");
            for pid in [other, gateway.pid().into(), 1.into()] {
                assert_eq!(gateway.call("read", json!({"pid": pid})).data(), false);
            }
        });
    }

    #[test]
    #[ignore = "needs bash, user namespaces and the Landlock of Linux 6.12; run with `cargo test-system`"]
    fn terminals_process_substitution_and_sockets_in_a_deep_state_directory_work() {
        let site = Site::new();
        let terminal = "
            import subprocess
            ours, theirs = os.openpty()
            subprocess.run(['tty'], stdin=theirs, stdout=theirs, check=True)
            return os.read(ours, 100).decode().strip()";
        let socket = "
            import socket, tempfile
            path, server = tempfile.mkdtemp() + '/' + 'x' * 30, socket.socket(socket.AF_UNIX)
            server.bind(path); server.listen()
            return socket.socket(socket.AF_UNIX).connect_ex(path)";
        site.python("terminal", "", terminal).python("socket", "", socket);
        site.shell("bash", "", "bash -c 'cat <(echo a) /dev/fd/5 5<<< b'");
        let check = |gateway: Gateway| {
            let found = ["terminal", "socket", "bash"].map(|skill| gateway.run(skill).data());
            assert_eq!(found, [json!("/dev/pts/0"), json!(0), json!("a\nb")]);
        };
        as_each_user(&site, check);
        check(Gateway::launch(&site, &mut site.serve(&"deep/".repeat(20))).ready());
    }

    #[test]
    #[ignore = "needs user namespaces and the Landlock of Linux 6.12; run with `cargo test-system`"]
    fn an_unprivileged_gateway_still_owns_its_skills_processes() {
        let site = Site::new();
        // The daemon holds a lock, which shows that it lives whatever pid it has outside its namespace.
        let daemon = "
            import fcntl, subprocess
            lock = open(OUT + '/lock', 'w'); fcntl.flock(lock, fcntl.LOCK_EX)
            subprocess.Popen(['sleep', '90'], stdin=lock, start_new_session=True)
            return os.getpid()";
        site.python("daemon", "", daemon);
        site.shell("exits", "", "exit 7").shell("killed", "", "kill -TERM $$").file("broken/run", "#!/nowhere\n");
        site.manifest("broken", "run: {command: [./run]}");
        let gateway = unprivileged(&site);
        let is_locked = || fs::File::open(site.path("out/lock")).unwrap().try_lock().is_err();
        has!(gateway.run("exits")["error"], {"details": {"exit_code": 7}});
        says!(gateway.run("killed").fails(502, "skill_crashed"), "SIGTERM");
        gateway.run("broken").fails(503, "skill_unavailable");

        let children = || {
            let threads = fs::read_dir(format!("/proc/{}/task", gateway.pid())).unwrap().flatten();
            let lists = threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok());
            lists.collect::<String>().split_whitespace().map(String::from).collect::<Vec<_>>()
        };
        together(4, |_| (0..10).for_each(|_| _ = gateway.run("exits")));
        eventually("no zombie is left", || children().iter().all(is_running));

        let is_keeper = |pid: &String| fs::read_to_string(format!("/proc/{pid}/comm")).unwrap() == "skill-keeper\n";
        let (worker, keeper) = (gateway.run("daemon").data(), children().into_iter().find(is_keeper).unwrap());
        kill_process(Pid::from_raw(keeper.parse().unwrap()).unwrap(), Signal::KILL).unwrap();
        eventually("the keeper's processes have ended", || !is_running(&worker) && !is_locked());
        gateway.run("daemon").data();
        assert!(is_locked());
        gateway.signal(Signal::KILL);
        eventually("the daemon has ended with its gateway", || !is_locked());
    }

    #[test]
    #[ignore = "needs the Landlock of Linux 6.12; run with `cargo test-system`"]
    fn without_namespaces_the_gap_is_listed_and_each_error_says_what_to_do() {
        let site = Site::new();
        site.shell("literal", "", "echo > /tmp/skillgate-never-written").shell(
            "proc",
            "",
            "cat /proc/self/comm; exit $?",
        );
        site.shell("own", "", "echo a > $TMPDIR/a && cat $TMPDIR/a").set(json!({"sandbox": {"mode": "required"}}));
        site.python("pool", "", "import multiprocessing; multiprocessing.Pool(1)");
        site.python(
            "memory",
            "",
            "from multiprocessing import shared_memory; shared_memory.SharedMemory(None, True, 1)",
        );
        site.python("terminal", "", "os.openpty()");
        let gateway = without_namespaces(&site);
        has!(gateway.get("/skills")["sandbox"], {"enabled": true});
        says!(gateway.get("/skills")["sandbox"]["gaps"], "no private `/tmp`");
        assert_eq!(gateway.run("own").data(), "a");
        says!(gateway.run("literal").fails(200, "skill_error"), "no private `/tmp`", "`TMPDIR`");
        says!(gateway.run("proc").fails(200, "skill_error"), "its own `/proc`");
        for (skill, path) in [("pool", "/dev/shm"), ("memory", "/dev/shm"), ("terminal", "/dev/pts")] {
            says!(gateway.run(skill).fails(200, "skill_error"), format!("{{path: {path:?}, write: true"));
        }
    }

    #[test]
    #[ignore = "needs a JDK, user namespaces and the Landlock of Linux 6.12; run with `cargo test-system`"]
    fn java_runs_within_the_limit_on_memory() {
        programs::require("java");
        let program = r#"
            import java.nio.file.*;
            public class Main {
                public static void main(String[] arguments) throws Exception {
                    Files.writeString(Files.createTempFile("a", null), java.util.UUID.randomUUID().toString());
                    javax.net.ssl.SSLContext.getDefault();
                    var kept = new byte[64][];
                    for (int round = 0; round < 2000; round++) kept[round % 64] = new byte[2 << 20];
                    if (arguments.length > 0) Files.readString(Path.of(arguments[0]));
                    System.out.println("done");
                }
            }"#;
        let (site, outside) = (Site::new(), dir_outside_tmp());
        let closed = tempfile::NamedTempFile::new_in(&outside).unwrap();
        site.manifest("java", "run: {command: [java, Main.java]}").file("java/Main.java", program);
        site.manifest("denied", &format!("run: {{command: [java, Main.java, {:?}]}}", closed.path()));
        site.file("denied/Main.java", program).set(json!({"sandbox": {"memory": "700 MiB"}}));
        as_each_user(&site, |gateway| assert_eq!(gateway.run("java").data(), "done"));
        let gateway = without_namespaces(&site);
        assert_eq!(gateway.run("java").data(), "done");
        says!(
            gateway.run("denied").fails(200, "skill_error"),
            format!("denied access to `{}`", closed.path().display())
        );
    }

    #[test]
    #[ignore = "needs curl; run with `cargo test-system`"]
    fn curl_uses_the_proxy_from_any_of_its_variables() {
        for variable in ["HTTP_PROXY", "all_proxy"] {
            let (site, _proxy) = behind_proxy(variable);
            let gateway = site.shell("fetch", "", "curl -sS http://orders.invalid/1").start();
            assert_eq!(gateway.run("fetch").data(), "got http://orders.invalid/1");
        }
    }
}

#[cfg(target_os = "linux")]
mod browser {
    use super::*;

    #[test]
    #[ignore = "needs Chromium, Playwright and user namespaces; run with `cargo test-browser`"]
    fn playwright_opens_a_page_from_a_skill_with_no_grant() {
        let page = Server::start(|_, _| {
            respond(200, &[("content-type", "text/html")], "<p id=a><script>a.append(6 * 7)</script>")
        });
        let browse = "
            from playwright.sync_api import sync_playwright
            with sync_playwright() as playwright:
                quiet = ['--disable-background-networking', '--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1']
                page = playwright.chromium.launch(executable_path=params['chromium'], args=quiet).new_page()
                page.goto(params['url'])
                return [page.inner_text('p'), page.screenshot()[1:4].decode()]";
        let site = Site::new();
        site.python("browse", "permissions: {}", browse)
            .set(json!({"workers": {"python": programs::python_with_clients()}}));
        let gateway = site.start();
        gateway.require_full_sandbox();
        let reply = gateway.call("browse", json!({"chromium": programs::require("chromium"), "url": page.url}));
        assert_eq!(reply.data(), json!(["42", "PNG"]));
    }
}
