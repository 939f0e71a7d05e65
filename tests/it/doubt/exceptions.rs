//! Timeouts and broken connections that escape a skill, from real HTTP clients.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    path::PathBuf,
    process::Command,
    sync::{Arc, Mutex},
};

use socket2::{Domain, SockRef, Socket, Type};

use crate::support::*;

/// A service that reads a request and then fails as its path says.
struct Faulty {
    address: SocketAddr,
    paths: Arc<Mutex<Vec<String>>>,
    /// Bound and not listening, so that connections to it are refused.
    closed: Socket,
}

impl Faulty {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let closed = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        closed.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
        let service = Self { address: listener.local_addr().unwrap(), paths: Arc::default(), closed };
        let (paths, closed) = (service.paths.clone(), service.closed.local_addr().unwrap().as_socket().unwrap());
        thread::spawn(move || {
            for (stream, paths) in listener.incoming().flatten().zip(std::iter::repeat(paths)) {
                thread::spawn(move || Self::answer(stream, &paths, closed));
            }
        });
        service
    }

    fn answer(mut stream: TcpStream, paths: &Mutex<Vec<String>>, closed: SocketAddr) -> std::io::Result<()> {
        let mut request = [0; 8192];
        let length = stream.read(&mut request)?;
        let request = String::from_utf8_lossy(&request[..length]);
        // Anything else is a TLS handshake, which is broken off.
        let Some(path) = request.strip_prefix("POST /").and_then(|rest| rest.split(' ').next()) else { return Ok(()) };
        paths.lock().unwrap().push(path.into());
        match path {
            "close" => Ok(()),
            "hang" => stream.read_to_end(&mut Vec::new()).map(drop),
            "reset" => SockRef::from(&stream).set_linger(Some(Duration::ZERO)),
            "cut" => stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nab"),
            "303" => write!(stream, "HTTP/1.1 303 Done\r\nLocation: http://{closed}/\r\nContent-Length: 0\r\n\r\n"),
            status => write!(stream, "HTTP/1.1 {status} No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"),
        }
    }

    fn arguments(&self, client: &str, fault: &str) -> Value {
        let url = match fault {
            "refused" => format!("http://{}/", self.closed.local_addr().unwrap().as_socket().unwrap()),
            "unresolved" => "http://bank.invalid/".into(),
            "handshake" => format!("https://{}/", self.address),
            path => format!("http://{}/{path}", self.address),
        };
        json!({"client": client, "url": url, "seconds": if fault == "hang" { 1 } else { 60 }})
    }

    /// Has each client meet each fault. `doubted` and `certain` are lists of faults.
    fn check(&self, gateway: &Gateway, skills: &[&str], clients: &[&str], doubted: &str, certain: &str) {
        let faults = doubted.split(' ').map(|it| (it, true)).chain(certain.split(' ').map(|it| (it, false)));
        let wrong = together(clients.len(), |number| {
            let mut wrong = Vec::new();
            for (skill, (fault, is_doubt)) in skills.iter().flat_map(|skill| faults.clone().map(move |it| (skill, it)))
            {
                let case = format!("{skill}-{}-{fault}", clients[number]);
                let key = format!("{case}-{doubted}");
                let call = || gateway.key(&key).call(skill, self.arguments(clients[number], fault));
                let reply = call();
                reply.fails(200, "skill_error");
                let record = gateway.record(&reply);
                if (reply["error"]["details"]["may_have_run"] == true, record["in_doubt"] == true)
                    != (is_doubt, is_doubt)
                {
                    wrong.push(format!("{case}: {}", reply["error"]));
                }
                has!(call()["meta"], {"replayed": true});
            }
            wrong
        });
        assert!(wrong.concat().is_empty(), "{}", wrong.concat().join("\n"));
        let closed = self.paths.lock().unwrap().drain(..).filter(|path| path == "close").count();
        assert_eq!(closed, skills.len() * clients.len());
    }
}

/// The fixture in `tests/skills/post` as two writes, `worker` and `command`, and as two reads.
fn posting(file: &str) -> Site {
    let (site, code) = (Site::new(), fs::read(format!("{ROOT}/tests/skills/post/{file}")).unwrap());
    for (prefix, keys) in [("", "readonly: false\nconcurrency: 8"), ("read_", "readonly: true")] {
        for (kind, run) in [("worker", json!(file)), ("command", json!({"command": [format!("./{file}")]}))] {
            site.manifest(&format!("{prefix}{kind}"), &format!("{keys}\npermissions: {{network: true}}\nrun: {run}"));
            site.write(&format!("skills/{prefix}{kind}/{file}"), &code);
        }
    }
    site
}

const BOTH: [&str; 2] = ["worker", "command"];

#[test]
fn a_python_exception_is_judged_by_its_causes_and_its_members() {
    let (gateway, service) = (posting("run.py").start(), Faulty::start());
    let has_groups =
        programs::run(Command::new(programs::python()).args(["-c", "import sys; print(sys.version_info >= (3, 11))"]));
    let clients = ["wrapper", "fallback_after", "fallback_before", "group"];
    service.check(&gateway, &BOTH, &clients[..if has_groups == "True" { 4 } else { 3 }], "hang close", "refused 409");
    service.check(&gateway, &["worker"], &["hidden_cause"], "hang close", "refused");
    for skill in BOTH {
        let handled = gateway.key(skill).call(skill, service.arguments("handler", "close"));
        has!(handled["error"], {"code": "skill_error", "details": {"may_have_run": null}});
    }
}

#[test]
fn a_read_that_loses_its_connection_fails_plainly() {
    let (gateway, service) = (posting("run.py").start(), Faulty::start());
    for skill in ["read_worker", "read_command"] {
        let reply = gateway.call(skill, service.arguments("urlopen", "close"));
        assert!(reply.fails(200, "skill_error").ends_with("Remote end closed connection without response"));
        has!(reply, {"error": {"retryable": false}, "meta": {"attempts": 1}});
        has!(gateway.record(&reply), {"in_doubt": false});
        assert!(!reply.text.contains("may_have_run"), "{}", reply.text);
    }
}

mod system {
    use super::*;

    #[test]
    #[ignore = "needs Node; run with `cargo test-system`"]
    fn nodes_clients_leave_doubt_only_once_the_request_may_have_arrived() {
        programs::require("node");
        let clients = ["fetch", "fetch_with_controller", "http", "http_with_timeout", "wrapper", "group"];
        let (gateway, service) = (posting("run.js").start(), Faulty::start());
        service.check(&gateway, &BOTH, &clients, "hang close reset cut", "refused unresolved handshake");
        // The refused call follows a redirected one in the same worker, which must not count against it.
        let clients = ["fetch", "fetch_unfollowed", "http_following", "wrapper"];
        service.check(&gateway, &["worker"], &clients, "close 303", "refused");
    }

    #[test]
    #[ignore = "needs curl and timeout; run with `cargo test-system`"]
    fn curl_and_timeout_leave_doubt_in_a_command() {
        programs::require("curl");
        programs::require("timeout");
        let (site, service) = (Site::new(), Faulty::start());
        let mut cases = Vec::new();
        for (fault, is_doubt) in [("hang", true), ("close", true), ("cut", true), ("refused", false), ("409", false)] {
            let arguments = service.arguments("curl", fault);
            let (seconds, url) = (arguments["seconds"].to_string(), text(&arguments["url"]));
            cases.push((json!(["curl", "-sf", "-m", seconds, "-d", "", url]), is_doubt));
            cases.push((json!(["sh", "-c", format!("curl -sSf -m {seconds} -d '' {url} || exit 1")]), is_doubt));
        }
        cases.push((json!(["timeout", "0.1", "sleep", "60"]), true));
        for (number, (words, _)) in cases.iter().enumerate() {
            site.manifest(
                &format!("pay{number}"),
                &format!("permissions: {{network: true}}\nrun: {{command: {words}}}"),
            );
        }
        let gateway = site.start();
        for (number, (words, is_doubt)) in cases.into_iter().enumerate() {
            let reply = gateway.run(&format!("pay{number}"));
            reply.fails(200, "skill_error");
            assert_eq!(reply["error"]["details"]["may_have_run"] == true, is_doubt, "{words}: {}", reply.text);
        }
    }
}

mod sdks {
    use super::*;

    const LIBRARIES: [&str; 3] = ["requests==2.34.2", "httpx==0.29.0", "aiohttp==3.14.5"];

    fn python_with_libraries() -> PathBuf {
        let python = programs::python();
        let dir = programs::installed(&format!("{python} {LIBRARIES:?}"), |dir| {
            programs::run(Command::new(python).args(["-m", "venv"]).arg(dir));
            programs::run(Command::new(dir.join("bin/python")).args(["-m", "pip", "install", "-q"]).args(LIBRARIES));
        });
        dir.join("bin/python")
    }

    #[test]
    #[ignore = "needs HTTP clients from PyPI; run with `cargo test-sdks`"]
    fn pythons_clients_leave_doubt_only_once_the_request_may_have_arrived() {
        let python = python_with_libraries();
        let gateway = posting("run.py").set(json!({"workers": {"python": python}})).start();
        let clients = ["urlopen", "http_client", "requests", "httpx", "async_httpx", "aiohttp"];
        let service = Faulty::start();
        service.check(
            &gateway,
            &BOTH,
            &clients,
            "hang close reset cut 500 504",
            "refused unresolved handshake 409 501",
        );
        // The request has arrived, and only the redirect's connection is refused.
        service.check(&gateway, &BOTH, &["urlopen", "requests"], "303 close", "refused");
        service.check(&gateway, &["worker"], &["httpx", "async_httpx", "aiohttp", "urllib3"], "close 303", "refused");
        service.check(&gateway, &BOTH, &["httpx_unfollowed"], "close 303", "409");
        service.check(&gateway, &["worker"], &["httpx_login"], "close", "200");
    }
}
