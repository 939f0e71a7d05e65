//! Requests at the limits, under the default budget. Each test checks the outcome and the gateway's peak memory.

use std::{
    io::{Read, Write},
    net::TcpStream,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use crate::support::*;

/// The gateway stays below this under default settings, whatever it is sent.
const CAP_MB: u64 = 700;
/// Each row takes 13 bytes with its comma.
const ROWS: &str = "return {'rows': [{'n': 100000 + n % 900000} for n in range(params['bytes'] // 13)]}";
const TEXT: &str = "return {'text': str(params.get('id', 0) % 10) * params['bytes']}";

/// A gateway with a skill `small`, and with its size when idle.
struct Watched {
    gateway: Gateway,
    idle_mb: u64,
}

impl Watched {
    fn start(site: &Site) -> Self {
        let gateway = site.echo("small", "").start();
        gateway.run("small").data();
        Self { idle_mb: megabytes(&gateway, "VmRSS:"), gateway }
    }

    /// The idle size is mostly the debug build's code, which grows with every feature and says nothing of a request.
    #[track_caller]
    fn grows_less_than<T: Send>(&self, growth_mb: u64, load: impl FnOnce() -> T + Send) -> T {
        self.stays_below(self.idle_mb + growth_mb, load)
    }

    /// Runs `load` while small calls must go on succeeding, and then waits for the memory to be given back.
    #[track_caller]
    fn stays_below<T: Send>(&self, cap_mb: u64, load: impl FnOnce() -> T + Send) -> T {
        let (gateway, is_done) = (&self.gateway, AtomicBool::new(false));
        let result = thread::scope(|scope| {
            let small_calls = scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    assert_eq!(gateway.call("small", json!({"n": 1})).data(), json!({"n": 1}));
                    thread::sleep(Duration::from_millis(50));
                }
            });
            let result = scope.spawn(load).join();
            is_done.store(true, Relaxed);
            small_calls.join().unwrap();
            result.unwrap()
        });
        let peak_mb = megabytes(gateway, "VmHWM:");
        assert!(peak_mb < cap_mb, "the gateway took {peak_mb} MB, and {} MB when idle", self.idle_mb);
        eventually("the gateway is near its idle size", || megabytes(gateway, "VmRSS:") < self.idle_mb + 70);
        result
    }
}

/// Runs `load` while every core has other work, so that the gateway's threads have to wait for their turns.
fn on_busy_cores(load: impl FnOnce() + Send) {
    thread::scope(|scope| {
        let load = scope.spawn(load);
        thread::scope(|spinners| {
            for _ in 0..=thread::available_parallelism().unwrap().get() {
                spinners.spawn(|| {
                    while !load.is_finished() {
                        std::hint::spin_loop()
                    }
                });
            }
        });
    });
}

fn megabytes(gateway: &Gateway, field: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", gateway.pid())).unwrap();
    let kibibytes = status.lines().find_map(|line| line.strip_prefix(field)?.trim().strip_suffix(" kB"));
    kibibytes.unwrap().parse::<u64>().unwrap() * 1024 / 1_000_000
}

fn call_with_list(skill: &str, item: &str, count: usize) -> String {
    format!(r#"{{"skill":"{skill}","arguments":{{"rows":[{}]}}}}"#, vec![item; count].join(","))
}

/// The reply's status and text. It is not parsed, since its tree would take the test gigabytes.
fn fetch(gateway: &Gateway, path: &str, body: Option<Value>) -> (u16, String) {
    let client = reqwest::blocking::Client::builder().no_proxy().timeout(gateway.patience).build().unwrap();
    let url = format!("{}{path}", gateway.url);
    let request = body.map_or_else(|| client.get(&url), |body| client.post(&url).json(&body));
    let response = request.header("accept", "application/json, text/event-stream").send().unwrap();
    (response.status().as_u16(), response.text().unwrap())
}

/// Sends a request's head and `body`, and leaves the reply unread.
fn send_only(gateway: &Gateway, path: &str, headers: &str, body: &str) -> TcpStream {
    let mut stream = TcpStream::connect(gateway.address()).unwrap();
    write!(stream, "POST {path} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n\r\n{body}").unwrap();
    stream
}

/// Starts a call with a result of 16 MB, and stops reading once its reply has begun.
fn leave_unread(gateway: &Gateway, skill: &str) -> TcpStream {
    let body = json!({"skill": skill, "arguments": {"bytes": 16_000_000}}).to_string();
    let mut unread = send_only(gateway, "/invoke", &format!("Content-Length: {}", body.len()), &body);
    unread.read_exact(&mut [0; 100]).unwrap();
    unread
}

fn invocation_id(reply: &str) -> String {
    reply.rsplit_once(r#""invocation_id":""#).unwrap().1[..36].into()
}

#[test]
#[ignore = "needs Linux, and is slow; run with `cargo test-memory`"]
fn bodies_past_the_limit_on_values_are_refused_before_any_tree_is_built() {
    let schema = "parameters: {type: object, properties: {rows: {type: array, maxItems: 10, items: {type: object, \
                  properties: {a: {default: 1}, b: {default: 2}, c: {default: 3}, d: {default: 4}, e: {default: 5}}}}}}";
    let watched = Watched::start(Site::new().echo("rows", schema));
    let bodies = [call_with_list("rows", r#"{"a":1}"#, 1_048_000), call_with_list("rows", "{}", 2_500_000)];
    for reply in
        watched.grows_less_than(160, || together(8, |at| watched.gateway.post_raw("/invoke", &*bodies[at % 2])))
    {
        says!(reply.fails(413, "too_large"), "limits.values");
    }
    let allowed = call_with_list("rows", "{}", 990_000);
    let reply = watched.grows_less_than(260, || watched.gateway.post_raw("/invoke", allowed));
    says!(reply.fails(422, "invalid_arguments"), "at most 10");
}

#[test]
#[ignore = "needs Linux, and is slow; run with `cargo test-memory`"]
fn eight_bodies_of_small_objects_at_once_all_run_and_can_be_read_back() {
    let watched = Watched::start(Site::new().python("count", "readonly: true", "return len(params['rows'])"));
    let (gateway, body) = (&watched.gateway, call_with_list("count", r#"{"name":123456}"#, 499_000));
    let replies = watched.stays_below(CAP_MB, || together(8, |_| gateway.post_raw("/invoke", &*body)));
    replies.iter().for_each(|reply| assert_eq!(reply.data(), 499_000));

    let id = replies[0].id();
    let paths = [
        "/audit?skill=count",
        "/ui/audit?skill=count",
        &format!("/invocations/{id}"),
        &format!("/ui/invocations/{id}"),
    ];
    for (status, text) in watched.stays_below(CAP_MB, || together(8, |at| fetch(gateway, paths[at % 4], None))) {
        assert!(status == 200 && text.contains("123456"), "{status}");
    }
    let statuses = watched.stays_below(CAP_MB, || together(40, |_| fetch(gateway, paths[1], None).0));
    assert!(statuses.contains(&200) && statuses.iter().all(|status| [200, 503].contains(status)), "{statuses:?}");
}

#[test]
#[ignore = "needs Linux, and is slow; run with `cargo test-memory`"]
fn the_largest_trees_are_built_although_the_cache_is_full() {
    let site = Site::new();
    site.python("count", "readonly: true", "return len(params['rows'])");
    let watched = Watched::start(site.python("text", "readonly: true\ncache: 10m", TEXT));
    let gateway = &watched.gateway;
    for id in 0..4 {
        let call = json!({"skill": "text", "arguments": {"id": id, "bytes": 15_000_000}});
        assert_eq!(fetch(gateway, "/invoke", Some(call)).0, 200);
    }
    let body = call_with_list("count", &format!("{}{{}}{}", r#"{"a":"#.repeat(49), "}".repeat(49)), 19_980);
    let replies = watched.stays_below(CAP_MB, || together(4, |_| gateway.post_raw("/invoke", &*body)));
    replies.iter().for_each(|reply| assert_eq!(reply.data(), 19_980));
}

#[test]
#[ignore = "needs Linux, and is slow; run with `cargo test-memory`"]
fn defaults_cannot_multiply_the_arguments() {
    let item = json!({"type": "object", "properties": {"a": {"default": "x".repeat(2000)}}});
    let schema = json!({"type": "object", "properties": {"rows": {"type": "array", "items": item}}});
    let watched = Watched::start(Site::new().python(
        "rows",
        &format!("parameters: {schema}"),
        "return len(params['rows'][-1]['a'])",
    ));
    let send = |count| watched.gateway.post_raw("/invoke", call_with_list("rows", "{}", count));
    for reply in watched.stays_below(CAP_MB, || together(2, |_| send(400_000))) {
        says!(reply.fails(413, "too_large"), "defaults");
    }
    assert_eq!(send(1000).data(), 2000);
}

#[test]
#[ignore = "needs Linux, and is slow; run with `cargo test-memory`"]
fn a_turn_of_cache_hits_shares_one_result_in_memory_and_in_the_database() {
    let site = Site::new();
    let watched = Watched::start(site.python("rows", "readonly: true\ncache: 10m", ROWS));
    let turn = turn_of(&vec![("rows", json!({"bytes": 2_000_000})); 64]);
    let (status, text) = watched.grows_less_than(60, || fetch(&watched.gateway, "/invoke?provider=openai", Some(turn)));
    assert_eq!((status, text.matches(r#"{"n":253845}]}"#).count()), (200, 64));
    assert_eq!(site.sql("SELECT invocation_id FROM attachments").len(), 1);
}

#[test]
#[ignore = "needs Linux, and is slow; run with `cargo test-memory`"]
fn a_turn_of_cache_hits_does_not_keep_the_results_that_the_cache_has_dropped() {
    let site = Site::new();
    site.set(json!({"limits": {"memory": "40 MiB", "result": "2 MiB", "cache": "8 MiB"}}));
    let watched = Watched::start(site.python("text", "readonly: true\ncache: 10m", TEXT));
    let turn = turn_of(&Vec::from_iter((0..128).map(|at| ("text", json!({"id": at / 2, "bytes": 2_000_000})))));
    let (status, text) =
        watched.grows_less_than(100, || fetch(&watched.gateway, "/invoke?provider=openai", Some(turn)));
    assert_eq!((status, text.matches(r#""success":true"#).count()), (200, 128));
    assert!(text.len() > 128 * 2_000_000);
}

#[test]
#[ignore = "needs Linux, and is slow; run with `cargo test-memory`"]
fn a_turn_of_pages_of_one_large_result_builds_no_tree() {
    let watched = Watched::start(Site::new().python("rows", "readonly: true\noutput: {required: [rows]}", ROWS));
    let gateway = &watched.gateway;
    let call = json!({"skill": "rows", "arguments": {"bytes": 15_000_000}});
    let id = invocation_id(&watched.grows_less_than(125, || fetch(gateway, "/invoke", Some(call))).1);
    let page =
        |number| ("skillgate_read_result", json!({"invocation_id": id, "pointer": "/rows", "offset": number * 1000}));
    let turn = watched.grows_less_than(360, || gateway.turn(&Vec::from_iter((0..32).map(page))).ok());
    assert_eq!(each(&turn["results"], "/data/value/0/n"), Value::from_iter((0..32).map(|it| 100_000 + it * 1000)));
}

#[test]
#[ignore = "needs Linux, and is slow; run with `cargo test-memory`"]
fn large_results_from_every_kind_of_skill_wait_for_each_other() {
    let upstream = Server::start(|_, _| respond(200, &[], format!("\"{}\"", "7".repeat(15_000_000))));
    let site = Site::new();
    site.python("worker", "readonly: false\nconcurrency: 16", TEXT);
    site.python("threads", "readonly: true\ncalls_per_worker: 16", TEXT);
    site.shell("command", "", "head -c 15000000 /dev/zero | tr '\\0' x");
    site.manifest("http", &format!("readonly: true\nrun: {{http: {{url: '{}'}}}}", upstream.url));
    let watched = Watched::start(&site);
    let call = |at: usize| {
        let skill = ["worker", "threads", "command", "http"][at % 4];
        let (status, text) = fetch(
            &watched.gateway,
            "/invoke",
            Some(json!({"skill": skill, "idempotency_key": at.to_string(), "arguments": {"bytes": 15_000_000}})),
        );
        assert!(
            status == 200 && text.starts_with(r#"{"success":true"#) && text.len() > 15_000_000,
            "{skill}: {text:.300}"
        );
    };
    watched.stays_below(CAP_MB, || together(40, call));
}

#[test]
#[ignore = "needs Linux, and is slow; run with `cargo test-memory`"]
fn a_large_result_passes_through_mcp_and_a_pipeline_as_text() {
    let site = Site::new();
    // Without this limit an MCP client would get only a digest.
    site.python("rows", "readonly: true\noutput: {type: object}\nresult_chars: 14000000", ROWS);
    let returns = "returns: {count: '{{ all.data.rows | length }}', rows: '{{ all.data.rows }}'}";
    site.manifest("piped", &format!("pipeline: [{{skill_id: rows, output_alias: all}}]\n{returns}"));
    let watched = Watched::start(&site);
    let arguments = json!({"bytes": 13_000_000});
    let over_mcp =
        json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "rows", "arguments": arguments}});
    let (_, text) = watched.grows_less_than(160, || fetch(&watched.gateway, "/mcp", Some(over_mcp)));
    assert!(text.contains(r#""structuredContent":{"rows":[{"n":100000},"#) && text.len() > 13_000_000, "{text:.300}");
    let piped = json!({"skill": "piped", "arguments": arguments});
    let (_, text) = watched.grows_less_than(160, || fetch(&watched.gateway, "/invoke", Some(piped)));
    assert!(text.contains(r#"{"count":1000000,"rows":[{"n":100000},"#) && text.len() > 13_000_000, "{text:.300}");
}

#[test]
fn a_turn_with_more_results_than_it_may_keep_still_returns_them_all() {
    let site = Site::new();
    site.set(json!({"limits": {"result": "200 KiB"}}));
    let code = "return {'success': True, 'data': str(params['id']) * params['bytes'], 'page': params['id']}";
    let gateway = site.python("read", "readonly: true", code).python("write", "readonly: false", code).start();
    let bytes = |id: usize| if id.is_multiple_of(3) { 10_000 } else { 150_000 };
    let calls = Vec::from_iter((0..9).map(|id| (["read", "write"][id % 2], json!({"id": id, "bytes": bytes(id)}))));
    for is_replay in [false, true] {
        let turn = gateway.key("k").turn(&calls).ok();
        assert_eq!(
            each(&turn["results"], "/data"),
            Value::from_iter((0..9).map(|id| id.to_string().repeat(bytes(id))))
        );
        assert_eq!(each(&turn["results"], "/meta/extra/page"), Value::from_iter(0..9));
        assert_eq!(each(&turn["results"], "/meta/replayed"), Value::from(vec![is_replay; 9]));
        says!(turn["messages"][8]["content"], "Large result (150002 characters)", "8888");
    }
}

#[test]
fn a_request_that_does_not_fit_is_told_to_retry_while_others_go_on() {
    let site = Site::new();
    site.set(json!({"limits": {"memory": "16 MiB"}, "calls": {"queue_timeout": "200ms"}}));
    let gateway = site.python("slow", "readonly: true", "effect()\ngate()").echo("small", "").closed().start();
    let [greedy, other] = ["greedy", "other"].map(|name| gateway.caller(name, "--role agent"));
    let large = json!({"text": "x".repeat(2_000_000)});
    greedy.start("slow", large.clone());
    site.await_effects(1);

    let refused = greedy.call("slow", large.clone());
    says!(refused.fails(503, "overloaded"), "limits.memory");
    assert_eq!(refused.header("retry-after"), Some("1"));
    greedy.run("small").data();
    other.call("small", json!({"text": "x".repeat(200_000)})).data();

    site.open_gate();
    eventually("the large call fits", || greedy.call("slow", large.clone()).status == 200);
}

#[test]
fn a_reply_that_is_not_read_gives_way_and_the_write_that_waited_for_it_is_not_in_doubt() {
    let site = Site::new();
    site.set(json!({"limits": {"memory": "16 MiB"}, "http": {"body_timeout": "10m"}}));
    site.python("read", "readonly: true", TEXT).python("write", "readonly: false\ntimeout: 3s", TEXT);
    let gateway = site.start();
    gateway.key("first").call("write", json!({"bytes": 1})).data();
    let mut unread = leave_unread(&gateway, "read");

    assert_eq!(text(&gateway.key("second").call("write", json!({"bytes": 500_000})).data()["text"]).len(), 500_000);
    says!(gateway.log(), "a reply was broken off");
    let mut rest = Vec::new();
    _ = unread.read_to_end(&mut rest);
    assert!(rest.len() < 16_000_000);
}

#[test]
fn pipelines_that_fill_the_budget_with_their_arguments_all_finish() {
    let site = Site::new();
    site.set(json!({"limits": {"memory": "40 MiB"}, "calls": {"queue_timeout": "2s"}}));
    let takes_text = "parameters: [{name: text, type: string}]";
    site.python("write", &format!("readonly: false\nconcurrency: 4\n{takes_text}"), "effect()");
    site.python(
        "read",
        &format!("readonly: true\n{takes_text}"),
        "import time\ntime.sleep(1)\nreturn len(params['text'])",
    );
    site.manifest("inner", &format!("{takes_text}\npipeline: [{{skill_id: read}}]"));
    site.manifest(
        "outer",
        &format!("{takes_text}\nconcurrency: 4\npipeline: [{{skill_id: write}}, {{skill_id: inner}}]"),
    );
    let gateway = site.start();
    let call = |at: usize| gateway.key(&at.to_string()).call("outer", json!({"text": "x".repeat(1_000_000)}));
    together(4, call).iter().for_each(|reply| assert_eq!(reply.data(), 1_000_000));
    site.await_effects(4);
}

#[test]
fn pipelines_whose_results_fill_the_budget_wait_for_each_other_after_their_writes() {
    let site = Site::new();
    site.set(json!({"limits": {"memory": "16 MiB"}, "calls": {"queue_timeout": "2s"}}));
    site.python("write", "readonly: false\nconcurrency: 8\ncalls_per_worker: 8", "return 'x' * 1_000_000");
    site.python("pause", "readonly: true\ncalls_per_worker: 8", "import time\ntime.sleep(1)");
    let steps = "[{skill_id: write, output_alias: a}, {skill_id: pause}, {skill_id: write, output_alias: b}, {skill_id: pause}]";
    site.manifest("twice", &format!("concurrency: 8\npipeline: {steps}\nreturns: '{{{{ a.data }}}}{{{{ b.data }}}}'"));
    let gateway = site.start();
    for reply in together(6, |at| gateway.key(&at.to_string()).run("twice")) {
        assert_eq!(text(&reply.data()).len(), 2_000_000);
    }
}

#[test]
fn searches_and_masking_go_on_while_large_work_has_the_memory() {
    let site = Site::new();
    site.set(json!({"limits": {"memory": "16 MiB"}, "calls": {"queue_timeout": "200ms"}}));
    site.echo("unlock", "parameters: [{name: pin, type: string, sensitive: true}]");
    let gateway = site.python("read", "readonly: true", TEXT).start();
    let search = gateway.call("skillgate_search", json!({"query": "unlock with 4711-secret"}));
    let _unread = leave_unread(&gateway, "read");

    gateway.call("unlock", json!({"pin": "4711-secret"})).data();
    has!(gateway.record(&search), {"arguments": {"query": "unlock with ***"}});
    has!(gateway.audit("limit=1"), [{"skill": "unlock"}]);
    has!(gateway.get("/approvals").ok(), {"items": []});
}

#[test]
fn long_heads_and_sign_ins_past_their_share_are_refused_and_take_nothing_from_calls() {
    let site = Site::new();
    site.set(json!({"limits": {"memory": "16 MiB"}, "calls": {"queue_timeout": "200ms"}}));
    let gateway = site.echo("small", "").closed().start();
    let status_of = |mut stream: TcpStream| {
        let mut start = [0; 12];
        stream.read_exact(&mut start).unwrap();
        String::from_utf8_lossy(&start[9..]).into_owned()
    };
    let long_head = format!("Cookie: a={}\r\nContent-Length: 0", "x".repeat(31_000));
    let waiting = Vec::from_iter((0..60).map(|_| send_only(&gateway, "/ui/login", "Content-Length: 20000", "")));
    eventually("a long head is refused", || status_of(send_only(&gateway, "/invoke", &long_head, "")) == "503");
    gateway.call("small", json!({"text": "x".repeat(500_000)})).data();
    assert_ne!(status_of(send_only(&gateway, "/ui/login", "Content-Length: 5", "key=k")), "503");

    drop(waiting);
    eventually("a long head is read", || status_of(send_only(&gateway, "/invoke", &long_head, "")) == "401");
}

#[test]
fn a_body_of_unstated_length_is_read_within_the_same_limits() {
    let gateway = Site::new().set(json!({"limits": {"request_body": "200 KiB"}})).echo("echo", "").start();
    let send = |bytes: usize| {
        let body = json!({"skill": "echo", "arguments": {"text": "x".repeat(bytes)}}).to_string();
        let client = reqwest::blocking::Client::builder().no_proxy().build().unwrap();
        let chunked = reqwest::blocking::Body::new(std::io::Cursor::new(body));
        client.post(format!("{}/invoke", gateway.url)).body(chunked).send().unwrap().json::<Value>().unwrap()
    };
    assert_eq!(text(&send(150_000)["data"]["text"]).len(), 150_000);
    has!(send(250_000), {"error": {"code": "too_large"}});
}

#[test]
fn values_are_counted_in_arguments_that_come_as_text() {
    let gateway = Site::new().set(json!({"limits": {"values": 100}})).echo("echo", "").start();
    let turn = gateway.turn(&[("echo", json!({"rows": vec![0; 98]})), ("echo", json!({"rows": vec![0; 99]}))]).ok();
    has!(turn["results"], [{"success": true}, {"error": {"code": "too_large"}}]);
}

#[test]
fn an_mcp_client_is_told_which_limit_its_message_is_past() {
    let gateway = Site::new().set(json!({"limits": {"values": 100}})).echo("echo", "").start();
    let params = json!({"name": "echo", "arguments": {"rows": vec![0; 200]}});
    let call = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params});
    let (status, text) = fetch(&gateway, "/mcp", Some(call));
    let reply: Value = serde_json::from_str(&text).unwrap();
    assert_eq!(status, 413);
    has!(reply, {"jsonrpc": "2.0", "error": {"code": -32600, "data": {"code": "too_large"}}});
    says!(reply["error"]["message"], "limits.values");
}

#[test]
fn many_sensitive_values_are_masked_and_too_many_are_refused_unrecorded() {
    let schema = "parameters: {type: object, properties: {emails: {type: array, items: {x-sensitive: true}}}}";
    let gateway = Site::new().echo("mail", schema).start();
    let send = |count: usize| {
        gateway.call("mail", json!({"emails": Vec::from_iter((0..count).map(|n| format!("person-{n}@example.com")))}))
    };
    let (accepted, refused) = (send(1000), send(100_000));
    says!(accepted.data(), "person-999@example.com");
    says!(refused.fails(413, "too_large"), "sensitive values");
    for reply in [accepted, refused] {
        assert!(!gateway.record(&reply).to_string().contains("person-"));
    }
}

mod system {
    use super::*;

    #[test]
    #[ignore = "needs Node; run with `cargo test-system`"]
    fn a_worker_that_sends_nested_calls_without_reading_the_replies_is_not_kept_waiting() {
        programs::require("node");
        let site = Site::new();
        site.set(json!({"limits": {"memory": "16 MiB"}}));
        site.python("text", "readonly: true", TEXT);
        // The skill does not return to its event loop between the calls, so it reads no reply until it has sent them all.
        let code = "export async function run(params, context) {
            const calls = [0, 1, 2].map(() => {
                Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 1500);
                return context.call('text', {bytes: 8000000, padding: 'x'.repeat(1000000)});
            });
            return (await Promise.all(calls)).map(answer => answer.data.text.length);
        }";
        site.manifest("fan", "readonly: true\nretries: 0").write("skills/fan/run.mjs", code);
        assert_eq!(site.start().run("fan").data(), json!([8_000_000, 8_000_000, 8_000_000]));
    }
}

#[test]
#[ignore = "needs Linux, and is slow; run with `cargo test-memory`"]
fn a_large_file_is_uploaded_used_and_downloaded_without_being_in_memory() {
    let site = crate::scripts::guide();
    site.python("copy", "parameters: [{name: doc, type: file}]", "return context.attach(params['doc'])");
    let server =
        Server::start(|_, _| respond(200, &[("content-type", "image/svg")], "x".repeat(60 << 20) + " pin-1234"));
    let run = json!({"http": {"url": server.url}});
    site.manifest("fetch", &format!("parameters: [{{name: pin, sensitive: true}}]\nrun: {run}"));
    let (watched, content) = (Watched::start(&site), crate::files::noise(60 << 20));
    let gateway = &watched.gateway;
    let load = || {
        let head = b"--edge\r\nContent-Disposition: form-data; name=file; filename=a.bin\r\n\r\n";
        let form = gateway.with("content-type", "multipart/form-data; boundary=edge");
        let from_form = form.post_raw("/files", [&head[..], &content, b"\r\n--edge--\r\n"].concat());
        let file = gateway.upload("a.bin", content.clone());
        assert_eq!(file["sha256"], from_form["sha256"]);
        let copy = gateway.call("copy", json!({"doc": file["id"]})).data();
        let counted = crate::scripts::shell(gateway, "wc -c <a.bin", json!({"files": [copy]}));
        assert_eq!(crate::scripts::printed(&counted), content.len().to_string());
        assert!(gateway.download(&copy).bytes == content);
        let masked = gateway.call("fetch", json!({"pin": "pin-1234"})).data();
        has!(masked, {"size": (60 << 20) + " ***".len(), "is_masked": true});
    };
    watched.grows_less_than(40, || on_busy_cores(load));
}
