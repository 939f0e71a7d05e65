//! Members with the same grants share their workers, and each keeps its own rules there.

use super::*;

const MIXED: &str = r#"
    import asyncio, os, sqlite3, subprocess, time
    DB = sqlite3.connect(":memory:")
    DB.execute("CREATE TABLE notes (text)")
    WAITING = []

    def add(text: str):
        DB.execute("INSERT INTO notes VALUES (?)", [text])
        subprocess.run(["echo", "from a child"])
        return [os.getpid(), len(WAITING), asyncio.run(asyncio.sleep(0, "own loop"))]
    async def add_later(context):
        return (await context.call("shop:get_pid")).success
    async def get_notes(): return [os.getpid(), DB.execute("SELECT text FROM notes").fetchall()]
    def get_pid(): return os.getpid()
    async def get_slowly(n: int):
        WAITING.append(n)
        print("waiting", n)
        with open("$OUT/effects", "a") as effects: effects.write("waits\n")
        try:
            while not os.path.exists("$OUT/gate"): await asyncio.sleep(0.01)
        finally: WAITING.remove(n)
        return os.getpid()
    def crash(): os._exit(1)
"#;
const KEYS: &str = "permissions: {write: [$OUT]}\nexpose: {\"*\": {}, \"get_*\": {readonly: true}}";

#[test]
#[ignore = "installs pydantic; run with `cargo test-system`"]
fn plain_and_async_members_share_one_connection() {
    let gateway = collection(&site(), KEYS, MIXED).start();
    for round in 1..=3 {
        let added = gateway.call("shop:add", json!({"text": "a"}));
        let pid = added.data()[0].clone();
        says!(gateway.record(&added)["logs"], "from a child");
        assert_eq!(gateway.run("shop:get_notes").data(), json!([pid, vec![["a"]; round]]));
        assert_eq!(gateway.run("shop:add_later").data(), json!(true));
        assert_eq!(gateway.run("shop:get_pid").data(), pid);
    }
}

#[test]
#[ignore = "installs pydantic; run with `cargo test-system`"]
fn async_reads_fill_one_worker_while_another_member_runs_alone() {
    let site = site();
    let gateway = collection(&site, KEYS, MIXED).start();
    let reads = thread::scope(|scope| {
        let reads = scope.spawn(|| together(40, |n| gateway.call("shop:get_slowly", json!({"n": n}))));
        site.await_effects(40);
        assert_eq!(gateway.call("shop:add", json!({"text": "a"})).data()[1], 0);
        site.open_gate();
        reads.join().unwrap()
    });
    assert!(reads.iter().all(|read| read.data() == reads[0].data()));
    assert_eq!(gateway.record(&reads[7])["logs"], "waiting 7\n");
}

#[test]
#[ignore = "installs pydantic; run with `cargo test-system`"]
fn a_member_that_crashes_or_times_out_does_not_pause_the_others() {
    let keys = KEYS.replace("}}", "}, get_slowly: {timeout: 200ms, retries: 0}}");
    let gateway = collection(&site(), &keys, MIXED).start();
    eventually("it is paused", || gateway.run("shop:crash").code() == "skill_unavailable");
    gateway.run("shop:get_pid").data();
    assert_eq!(gateway.call("shop:get_slowly", json!({"n": 1})).code(), "timeout");
    assert_eq!(gateway.call("shop:add", json!({"text": "a"})).data()[1], 0);
}

#[test]
#[ignore = "installs pydantic; run with `cargo test-system`"]
fn members_with_other_grants_get_other_workers() {
    let code = r#"
        import os
        def seen(): return [os.getpid(), len(os.environ.get("KEY", "")), os.access("$OUT", os.F_OK) and can_list()]
        def can_list():
            try: return os.listdir("$OUT") == []
            except OSError: return False
        plain = also_plain = keyed = keyed_otherwise = reader = ungranted = seen
    "#;
    let keys =
        "expose: {\"*plain\": {}, \"keyed*\": {secrets: [KEY]}, \"{reader,ungranted}\": {permissions: {read: [$OUT]}}}";
    let site = site();
    site.env("A", "first-value").env("B", "the-second-value").set(json!({
        "secrets": [{"name": "KEY", "env": "A", "skills": "shop:keyed"}, {"name": "KEY", "env": "B", "skills": "shop:*"}],
        "sandbox": {"paths": [{"path": site.path("out"), "skills": "shop:reader"}]},
    }));
    let gateway = collection(&site, keys, code).start();
    gateway.require_full_sandbox();
    let seen = ["plain", "also_plain", "keyed", "keyed_otherwise", "reader", "ungranted"];
    let seen: Value = seen.iter().map(|name| gateway.run(&format!("shop:{name}")).data()).collect();
    assert_eq!(each(&seen, "/1"), json!([0, 0, 11, 16, 0, 0]));
    assert_eq!(each(&seen, "/2"), json!([false, false, false, false, true, false]));
    let pids: std::collections::HashSet<_> = items(&seen).iter().map(|it| it[0].to_string()).collect();
    assert_eq!((&seen[0][0], pids.len()), (&seen[1][0], 5));
}

#[test]
#[ignore = "installs pydantic; run with `cargo test-system`"]
fn a_secret_that_is_read_at_import_reaches_no_schema_and_no_other_project() {
    let code = r#"
        import os
        KEY = os.environ["KEY"]
        IS_FIRST = KEY.startswith("first")
        HOST = "a.example" if IS_FIRST else "b.example"
        def length(key: str = KEY, is_first: bool = IS_FIRST, host: str = HOST): return [len(key), is_first, host]
        length.__doc__ = f"Uses {KEY}."
    "#;
    let site = site();
    site.env("A", "first-value").env("B", "the-second-value").set(json!({"secrets": [
        {"name": "KEY", "env": "A", "skills": "shop:length", "projects": "a"},
        {"name": "KEY", "env": "B", "skills": "shop:length", "projects": "b"},
    ]}));
    let gateway = collection(site.closed(), "secrets: [KEY]\nexpose: \"*\"", code).start();
    let shown = gateway.skill("shop:length").to_string();
    assert!(shown.contains("Uses ***") && !shown.contains("-value"), "{shown}");
    for (project, seen) in [("a", json!([11, true, "a.example"])), ("b", json!([16, false, "b.example"]))] {
        assert_eq!(
            gateway.caller(project, &format!("--role agent --project {project}")).run("shop:length").data(),
            seen
        );
    }
}
