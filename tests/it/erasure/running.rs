//! An erasure beside requests that are under way, other replicas, and a gateway that dies.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use super::{ANNS, SPILL, USER, erase, schema::*};
use crate::support::*;

#[test]
fn calls_that_run_on_another_replica_during_an_erasure_get_their_answers_and_store_nothing() {
    let site = Site::new();
    site.python("write", "", SPILL).python("read", "readonly: true\ncache: 1h", "effect(); gate(); return params");
    let nest = |call: &str| format!("if params.get('waits'): effect(); gate()\nreturn context.call({call}).data");
    site.python("outer", "readonly: true", &nest("'inner', {'query': params['text']}"));
    site.python("inner", "readonly: true", &nest("'skillgate_search', params"));
    site.python("sign", "confirmation_required: true", "effect()").with_shared_database();
    let (gateway, other) = (site.start(), site.replica("other"));
    let (ann, words) = (other.with(USER, "ann"), json!({"text": ANNS, "waits": true, "times": 9000}));
    thread::scope(|scope| {
        let calls = ["write", "read", "outer"].map(|skill| scope.spawn(|| ann.call(skill, words.clone())));
        let turn = scope.spawn(|| ann.turn(&[("write", words.clone()), ("sign", words.clone())]));
        site.await_effects(4);
        erase(&gateway, "ann");
        assert_gone(&site, ANNS);
        site.open_gate();
        let [write, read, outer] = calls.map(|call| call.join().unwrap().data());
        says!(write, ANNS);
        has!(read, {"text": ANNS});
        assert!(outer["skills"].is_array());
        has!(turn.join().unwrap().ok()["results"], [{"success": true}, {"error": {"code": "cancelled"}}]);
    });
    assert_eq!(each(&gateway.audit(""), "/erased"), json!(vec![true; 7]));
    assert_eq!(other.get("/approvals").ok()["items"], json!([]));
    assert_gone(&site, ANNS);
    has!(ann.call("read", words), {"success": true, "meta": {"cached": false}});
}

#[test]
fn a_turn_whose_large_results_are_erased_while_they_wait_still_reports_its_write() {
    let site = Site::new();
    site.python("large", "readonly: true", "return 'x' * 6_000_000").python("write", "", "effect(); gate()");
    let gateway = site.start();
    let calls = Vec::from_iter((0..5).map(|n| (if n < 4 { "large" } else { "write" }, json!({"n": n}))));
    thread::scope(|scope| {
        let turn = scope.spawn(|| gateway.with(USER, "ann").turn(&calls));
        site.await_effects(1);
        erase(&gateway, "ann");
        site.open_gate();
        let results = turn.join().unwrap().ok()["results"].take();
        says!(each(&results, "/error/message"), "succeeded, and its result has since been erased");
        assert_eq!(results[4]["success"], true);
    });
}

#[test]
fn every_replica_forgets_the_users_cached_reads_sessions_and_directories_even_one_that_was_away() {
    let site = Site::new();
    mcp_server::local(&site, "legacy", "", "").echo("read", "cache: 1h").with_shared_database();
    let replicas = together(4, |number| site.replica(&format!("replica-{number}")));
    let is_cached = |client: &Client| client.run("read")["meta"]["cached"] == true;
    together(3, |number| {
        replicas[number].until("up:remember", "ready");
        for (user, words) in [("ann", ANNS), ("bob", "bobs-words")] {
            replicas[number].with(USER, user).call("up:remember", json!({"words": words})).data();
            assert!(!is_cached(&replicas[number].with(USER, user)));
        }
    });
    let [awake, frozen, stopped, asked] = <[_; 4]>::try_from(replicas).ok().unwrap();
    stopped.stop();
    // A process that is frozen in the middle of a read would keep SQLite's log from being emptied.
    let freezes = !is_sqlite(&site);
    if freezes {
        frozen.freeze();
    }
    erase(&asked, "ann");
    frozen.signal(rustix::process::Signal::CONT);
    for replica in [&frozen, &awake] {
        assert_eq!([is_cached(&replica.with(USER, "ann")), is_cached(&replica.with(USER, "bob"))], [false, true]);
    }
    let returned = site.replica("replica-2");
    eventually("the directories are gone", || files_with(&site, ANNS).is_empty());
    let recall = |replica: &Gateway, user| {
        replica.until("up:recall", "ready");
        replica.with(USER, user).run("up:recall").data().to_string()
    };
    for replica in [&awake, &frozen, &returned] {
        assert!(!recall(replica, "ann").contains(ANNS) && recall(replica, "bob").contains("bobs-words"));
    }
    returned.with(USER, "ann").call("up:remember", json!({"words": "later"})).data();
    returned.stop();
    says!(recall(&site.replica("replica-2"), "ann"), "later");
}

#[test]
fn a_call_of_an_mcp_server_that_starts_after_its_erasure_leaves_no_session_or_directory() {
    let site = Site::new();
    let gateway = mcp_server::local(&site, "legacy", "", "").python("write", "", "effect(); gate()").start();
    gateway.until("up:remember", "ready");
    let (ann, tool) = (gateway.with(USER, "ann"), gateway.skill("up:remember")["tool_name"].clone());
    thread::scope(|scope| {
        let turn = scope.spawn(|| ann.turn(&[("write", json!({})), (text(&tool), json!({"words": ANNS}))]));
        site.await_effects(1);
        erase(&gateway, "ann");
        site.open_gate();
        has!(turn.join().unwrap().ok()["results"], [{"success": true}, {"success": true}]);
    });
    assert_gone(&site, ANNS);
    assert_eq!(ann.run("up:recall").data(), json!({"memory": {}, "disk": {}}));
}

#[test]
fn an_interrupted_erasure_is_finished_by_the_next_gateway_and_recorded_once() {
    let site = Site::new();
    let gateway = site.python("spill", "", SPILL).start();
    gateway.with(USER, "ann").call("spill", json!({"text": ANNS})).data();
    let client = Client::clone(&gateway);
    let erasing =
        thread::spawn(move || client.try_send(reqwest::Method::POST, "/erase", br#"{"on_behalf_of": "ann"}"#.into()));
    eventually("the erasure has begun", || !site.sql("SELECT project FROM erasures").is_empty());
    drop(gateway);
    drop(erasing.join());
    site.sql("UPDATE erasures SET worked_at_ms = 0");
    let _gateway = site.start();
    let events = || site.sql("SELECT details FROM events WHERE type = 'user.erased'");
    eventually("the erasure is recorded", || !events().is_empty());
    has!(Value::from_iter(events().iter().map(|details| parse(details))), [{"records": 1, "files": 1}]);
    assert_gone(&site, ANNS);
}

#[test]
fn an_upload_that_began_before_an_erasure_is_not_kept() {
    let site = Site::new();
    let gateway = site.echo("echo", "").start();
    let (mut stream, length) = (TcpStream::connect(gateway.address()).unwrap(), ANNS.len());
    let headers = format!("host: localhost\r\n{USER}: ann\r\ncontent-length: {length}\r\nconnection: close");
    write!(stream, "POST /files?name=a.txt HTTP/1.1\r\n{headers}\r\nexpect: 100-continue\r\n\r\n").unwrap();
    let mut asks_for_body = [0; 12];
    stream.read_exact(&mut asks_for_body).unwrap();
    assert_eq!(&asks_for_body, b"HTTP/1.1 100");
    erase(&gateway, "ann");
    stream.write_all(ANNS.as_bytes()).unwrap();
    says!(std::io::read_to_string(stream).unwrap(), "HTTP/1.1 201");
    assert_gone(&site, ANNS);
}
