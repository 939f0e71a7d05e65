//! Workers whose skills leak are replaced before a call fails, and the others are kept.
//!
//! The limits are the default ones. Memory is leaked without being touched, which costs the test machine nothing.

use std::collections::HashSet;

use crate::support::*;

/// A statement that leaks in each call, how many calls pass the limit, and the resource that the log names.
type Leak = (&'static str, usize, &'static str);

/// Has `clients` make `calls` calls between them, which must all succeed, and returns the workers that answered.
fn workers_of(client: &Client, skill: &str, clients: usize, calls: usize) -> HashSet<String> {
    let run = |_| (0..calls / clients).map(|_| client.run(skill).data().to_string()).collect::<Vec<_>>();
    together(clients, run).into_iter().flatten().collect()
}

/// A skill that runs `at_import` once and `in_call` in each call, and answers with its process's id. It has no retries.
fn python(site: &Site, name: &str, keys: &str, at_import: &str, in_call: &str) {
    let code = format!(
        "import mmap, os, tempfile, threading, time\nkept = []\n\
         def memory(megabytes): return mmap.mmap(-1, megabytes << 20, flags=mmap.MAP_PRIVATE)\n\
         def files(count): return [open(os.devnull) for _ in range(count)]\n\
         def thread(): threading.Thread(target=time.sleep, args=[900], daemon=True).start()\n\
         {at_import}\ndef run(params):\n    {in_call}\n    return os.getpid()"
    );
    site.manifest(name, &format!("readonly: true\nretries: 0\n{keys}")).file(&format!("{name}/run.py"), &code);
}

fn replacements(gateway: &Gateway, skill: &str) -> Vec<Value> {
    let is_replacement = |event: &Value| event["skill"] == skill && text(&event["message"]).starts_with("replacing");
    gateway.events().into_iter().filter(is_replacement).collect()
}

/// Calls the skills `leak0`, `leak1` and so on, which have these leaks.
fn assert_replaced_in_time(gateway: &Gateway, leaks: &[Leak], clients: usize) {
    for (number, (code, calls, resource)) in leaks.iter().enumerate() {
        let skill = format!("leak{number}");
        let workers = workers_of(gateway, &skill, clients, *calls);
        assert!((2..=calls / 2).contains(&workers.len()), "{} workers for {code}", workers.len());
        eventually(&format!("the log names {resource} for {code}"), || {
            replacements(gateway, &skill).iter().any(|event| resource.contains(text(&event["resource"])))
        });
    }
}

#[test]
fn twelve_projects_in_turn_reuse_twelve_workers() {
    let site = Site::new();
    python(site.closed(), "pid", "", "", "pass");
    let gateway = site.start();
    let projects: Vec<_> =
        (0..12).map(|n| gateway.caller(&format!("c{n}"), &format!("--role agent --project p{n}"))).collect();
    let round = || projects.iter().map(|project| project.run("pid").data().to_string()).collect::<Vec<_>>();
    let first = round();
    assert_eq!(first.iter().collect::<HashSet<_>>().len(), 12);
    assert_eq!([round(), round()], [first.clone(), first]);
}

#[test]
fn a_worker_that_piles_up_temporary_files_is_replaced_and_they_are_deleted() {
    let site = Site::new();
    let first = "kept or print(tempfile.gettempdir(), file=open('$OUT/effects', 'a')); kept.append(1)";
    let large = format!("{first}; open(tempfile.mkdtemp() + '/f', 'wb').write(b'x' * 500_000); time.sleep(0.01)");
    python(&site, "leak0", "", "", &large);
    python(&site, "leak1", "", "", &format!("{first}; [os.close(tempfile.mkstemp()[0]) for _ in range(500)]"));
    python(&site, "tidy", "", "", "tempfile.TemporaryFile().write(b'x' * 3_000_000)");
    let gateway = site.set(json!({"sandbox": {"file_size": "4 MB"}})).start();
    assert_replaced_in_time(&gateway, &[("large files", 24, "temporary space")], 1);
    assert_eq!(workers_of(&gateway, "tidy", 1, 10).len(), 1);
    let (pid, calls) = (gateway.run("leak1").data(), site.effects().len());
    eventually("the worker with many files is replaced", || gateway.run("leak1").data() != pid);
    has!(json!(replacements(&gateway, "leak1")), [{"resource": "temporary files"}]);
    for dir in [&site.effects()[0], &site.effects()[calls - 1]] {
        eventually("its files are deleted", || !Path::new(dir).exists());
    }
}

#[cfg(target_os = "linux")]
mod linux {
    use super::*;

    const LEAKS: [Leak; 5] = [
        ("thread()", 400, "memory or threads"),
        ("kept.append(files(3))", 400, "open files"),
        ("kept.append(files(300))", 12, "open files"),
        ("kept.append(memory(8))", 300, "memory"),
        ("kept.append(memory(800))", 12, "memory"),
    ];

    fn leaking_site(keys: &str, leaks: &[Leak]) -> Site {
        let site = Site::new();
        for (number, (code, ..)) in leaks.iter().enumerate() {
            python(&site, &format!("leak{number}"), keys, "", code);
        }
        site
    }

    #[test]
    fn a_worker_that_leaks_is_replaced_before_a_call_fails() {
        assert_replaced_in_time(&leaking_site("", &LEAKS).start(), &LEAKS, 1);
    }

    #[test]
    fn a_worker_that_leaks_is_replaced_with_the_sandbox_off_too() {
        let leaks = [LEAKS[0], LEAKS[2], LEAKS[4]];
        assert_replaced_in_time(&leaking_site("", &leaks).set(json!({"sandbox": {"mode": "off"}})).start(), &leaks, 1);
    }

    #[test]
    fn a_shared_worker_that_leaks_is_replaced_before_a_call_fails() {
        let leaks = [
            ("thread(); time.sleep(0.02)", 1280, "memory or threads"),
            ("kept.append(files(8)); time.sleep(0.02)", 384, "open files"),
            ("time.sleep(0.02); kept.append(memory(16))", 384, "memory"),
        ];
        assert_replaced_in_time(&leaking_site("calls_per_worker: 256", &leaks).start(), &leaks, 32);
    }

    #[test]
    fn a_burst_that_would_leak_more_than_one_worker_holds_is_spread_over_several() {
        let leaks = [
            ("kept.append(memory(100)); time.sleep(0.2)", 144, "memory"),
            ("time.sleep(0.2); kept.append(files(50))", 144, "open files"),
        ];
        let gateway = leaking_site("calls_per_worker: 256", &leaks).start();
        // These calls show the leak. Nothing could tell the pool of it before the first calls of all.
        assert_eq!(["leak0", "leak1"].map(|skill| workers_of(&gateway, skill, 1, 3).len()), [1, 1]);
        assert_replaced_in_time(&gateway, &leaks, 48);
    }

    #[test]
    fn a_worker_that_is_large_from_its_start_is_kept() {
        let site = Site::new();
        let load = "kept.append([memory(1000), files(900), [thread() for _ in range(80)]])";
        python(&site, "at_import", "", load, "files(20)");
        python(&site, "at_first_call", "", "", &format!("kept or {load}; int(params.get('n', 0))"));
        python(&site, "for_a_moment", "", "", "memory(1800), files(900)");
        let gateway = site.start();
        let first = gateway.run("at_first_call").data();
        gateway.call("at_first_call", json!({"n": "no number"})).fails(200, "skill_error");
        assert_eq!(gateway.run("at_first_call").data(), first);
        for skill in ["at_import", "at_first_call", "for_a_moment"] {
            assert_eq!(workers_of(&gateway, skill, 1, 30).len(), 1, "{skill}");
        }

        python(&site, "past_the_setting", "", "", "kept or kept.append([memory(1500), memory(1500)])");
        site.set(json!({"sandbox": {"mode": "off"}}));
        assert_eq!(workers_of(&gateway.restart(), "past_the_setting", 1, 30).len(), 1);
    }

    #[test]
    fn a_shared_worker_with_a_thread_and_connections_for_each_call_is_kept() {
        let site = Site::new();
        let connect = "own.__dict__ or setattr(own, 'files', files(3)); time.sleep(params.get('seconds', 0))";
        python(&site, "busy", "calls_per_worker: 256", "own = threading.local()", connect);
        let gateway = site.set(json!({"workers": {"per_skill": 1}})).start();
        let first = gateway.run("busy").data();
        for clients in [16, 256, 256] {
            let workers = together(clients, |_| gateway.call("busy", json!({"seconds": 1})).data());
            assert!(workers.iter().all(|worker| *worker == first), "{:?}", replacements(&gateway, "busy"));
        }
    }

    #[test]
    fn a_worker_in_which_a_call_has_run_out_gets_no_more_calls() {
        let site = Site::new();
        python(&site, "greedy", "", "", "memory(1500); kept.append(memory(300))");
        let gateway = site.start();
        let first = workers_of(&gateway, "greedy", 1, 2);
        says!(gateway.run("greedy").fails(200, "skill_error"), "Cannot allocate memory");
        assert!(first.is_disjoint(&workers_of(&gateway, "greedy", 1, 2)));
    }

    mod system {
        use super::*;

        #[test]
        #[ignore = "needs Node; run with `cargo test-system`"]
        fn a_node_worker_that_leaks_is_replaced_and_one_that_makes_garbage_is_kept() {
            programs::require("node");
            let leaks = [
                ("for (let n = 0; n < 8; n++) fs.openSync('/dev/null')", 200, "open files"),
                ("kept.push(Buffer.allocUnsafe(20 << 20))", 160, "memory"),
                ("kept.push(Buffer.allocUnsafe(150 << 20))", 32, "memory"),
                ("await once(new Worker('setInterval(() => {}, 1e6)', { eval: true }), 'online')", 140, ANY),
            ];
            const ANY: &str = "memory, threads or open files";
            for (calls_per_worker, clients) in [(1, 1), (256, 4)] {
                let site = Site::new();
                let node = |name: &str, in_call: &str| {
                    let code = format!(
                        "const fs = require('fs'), {{ once }} = require('events'), kept = [];\n\
                         const {{ Worker }} = require('worker_threads');\n\
                         exports.run = async () => {{ {in_call}; return process.pid }}"
                    );
                    let keys = format!("readonly: true\nretries: 0\ncalls_per_worker: {calls_per_worker}");
                    site.manifest(name, &keys).file(&format!("{name}/run.js"), &code);
                };
                leaks.iter().enumerate().for_each(|(number, (code, ..))| node(&format!("leak{number}"), code));
                node("garbage", "Buffer.allocUnsafe(20 << 20); new Array(500000).fill(0.5)");
                let gateway = site.start();
                assert_replaced_in_time(&gateway, &leaks, clients);
                assert_eq!(workers_of(&gateway, "garbage", 1, 150).len(), 1);
            }
        }
    }
}
