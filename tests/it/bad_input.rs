//! Requests that are wrong get a clear error, in the one envelope, and a record.

use std::io::{Read, Write};

use crate::support::*;

#[test]
fn a_malformed_call_is_explained_and_recorded() {
    let gateway = Site::new().echo("echo", "").start();
    let deep = format!(r#"{{"skill": "echo", "arguments": {}}}"#, "[".repeat(100_000));
    let bodies: [(&[u8], &str); 8] = [
        (b"{\"skill\": ", "not valid JSON"),
        (b"{\"skill\": \"\xff\"}", "UTF-8"),
        (b"", "JSON object"),
        (b"[]", "JSON object"),
        (b"{}", "`skill` is missing"),
        (br#"{"skill": "echo", "params": {}}"#, "`params` is not a field"),
        (br#"{"skill": "echo", "timeout_ms": -1}"#, "`timeout_ms`"),
        (deep.as_bytes(), "limits.nesting"),
    ];
    for (body, cause) in bodies {
        let reply = gateway.post_raw("/invoke", body);
        says!(reply.fails(400, "invalid_request"), cause);
        has!(gateway.record(&reply), {"status": "invalid_request", "executed": false});
    }
    let large = gateway.post_raw("/invoke", vec![b' '; 9 << 20]);
    says!(large.fails(413, "too_large"), "limits.request_body");
    has!(gateway.record(&large), {"status": "too_large"});
    gateway.post_raw("/invoke", "\u{FEFF}{\"skill\": \"echo\"}").data();
}

#[test]
fn the_frameworks_own_rejections_are_envelopes() {
    let gateway = Site::new().start();
    gateway.get("/nowhere").fails(404, "not_found");
    gateway.get("/invoke").fails(405, "invalid_request");
    gateway.get("/invocations/%00").fails(404, "not_found");
    gateway.get("/invocations/%ff").fails(400, "invalid_request");
    says!(gateway.get("/tools?provider=claude").fails(400, "invalid_request"), "anthropic");
    says!(gateway.get("/tools?limit=many").fails(400, "invalid_request"), "limit");
    says!(gateway.get("/audit?skil=a").fails(400, "invalid_request"), "`skil` is not a filter");
    for filter in ["since=soon", "status=fine", "cursor=1", "limit=0", "executed=maybe", "skill=a&skill=b"] {
        gateway.get(&format!("/audit?{filter}")).fails(400, "invalid_request");
    }
}

#[test]
fn slow_and_idle_clients_are_timed_out() {
    let gateway = Site::new().set(json!({"http": {"idle_timeout": "1s", "body_timeout": "200ms"}})).start();
    let answer_to = |sent: &str| {
        let (mut stream, mut answer) = (std::net::TcpStream::connect(gateway.address()).unwrap(), String::new());
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        stream.write_all(sent.as_bytes()).unwrap();
        stream.read_to_string(&mut answer).expect("the gateway closes the connection");
        answer
    };
    assert_eq!(answer_to(""), "");
    assert!(!answer_to("GET /healthz HTTP/1.1\r\nHost").contains("200 OK"));
    says!(answer_to("POST /invoke HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"), "http.body_timeout");
}

#[test]
fn a_callers_text_cannot_forge_a_log_line() {
    let gateway = Site::new().start();
    let reply = gateway.run("x\n{\"level\":\"ERROR\",\"message\":\"forged\"}");
    eventually("it is logged", || gateway.log().contains(reply.id()));
    assert!(gateway.events().iter().all(|event| event["message"] != "forged"));
}
