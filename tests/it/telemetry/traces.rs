//! What the `OTEL_` variables do to the requests that a collector gets.

use std::io::Read;

use crate::support::*;

pub const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
pub const CALLER: &str = "b7ad6b7169203331";

fn collector() -> Server {
    Server::start(|_, _| respond(200, &[], ""))
}

/// A site that sends JSON to `url`, and whose skill `parent` returns the `traceparent` that it was given.
fn site(url: &str, variables: &[(&str, &str)]) -> Site {
    let site = Site::new();
    site.python("parent", "readonly: true", "return {'traceparent': getattr(context, 'traceparent', None)}");
    site.env("OTEL_EXPORTER_OTLP_ENDPOINT", url).env("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json");
    for (name, value) in variables {
        site.env(&format!("OTEL_{name}"), value);
    }
    site
}

fn spans(collector: &Server) -> Vec<Value> {
    let bodies = collector.requests().into_iter().map(|request| parse(&request.body));
    bodies.flat_map(|body| items(&body["resourceSpans"][0]["scopeSpans"][0]["spans"]).to_vec()).collect()
}

fn traced(gateway: &Gateway, flags: &str) -> Client {
    gateway.with("traceparent", &format!("00-{TRACE}-{CALLER}-{flags}"))
}

#[test]
fn the_variables_shape_the_request_the_resource_and_the_span() {
    let collector = collector();
    let variables = [
        ("EXPORTER_OTLP_TRACES_ENDPOINT", &*format!("{}/spans/", collector.url)),
        ("EXPORTER_OTLP_HEADERS", "x-general=1"),
        ("EXPORTER_OTLP_TRACES_HEADERS", "Authorization=Basic%20a+b==, x-team = a%2Cb"),
        ("EXPORTER_OTLP_COMPRESSION", "gzip"),
        ("SERVICE_NAME", "shop"),
        ("RESOURCE_ATTRIBUTES", "service.name=other,service.version=7,city=K%C3%B6ln"),
        ("SPAN_ATTRIBUTE_COUNT_LIMIT", "2"),
        ("ATTRIBUTE_VALUE_LENGTH_LIMIT", "3"),
        ("BSP_MAX_EXPORT_BATCH_SIZE", "2"),
        ("BSP_SCHEDULE_DELAY", "3600000"),
        ("SDK_DISABLED", ""),
    ];
    let gateway = site(&collector.url, &variables).echo("库存查询", "").replica("one");
    for _ in 0..2 {
        gateway.run("库存查询").data();
    }
    eventually("the full batch arrives", || !collector.requests().is_empty());
    assert!(!gateway.log().contains("OTEL_"), "{}", gateway.log());

    let request = collector.requests().remove(0);
    let header = |name: &str| request.headers.get(name).map(|value| value.to_str().unwrap());
    let headers = ["authorization", "x-team", "x-general", "content-type", "content-encoding"].map(header);
    has!(json!([request.target, headers]), ["/spans/", ["Basic a+b==", "a,b", null, "application/json", "gzip"]]);
    let mut body = String::new();
    flate2::read::GzDecoder::new(&request.bytes[..]).read_to_string(&mut body).unwrap();
    let sent = parse(&body)["resourceSpans"][0].take();
    has!(each(&sent["resource"]["attributes"], "/value/stringValue"), ["Köln", "one", "shop", "7"]);
    let attributes = json!([{"value": {"stringValue": "exe"}}, {"value": {"stringValue": "库存查"}}]);
    let span = json!({"name": "execute_tool 库存查询", "attributes": attributes, "droppedAttributesCount": 8});
    has!(sent["scopeSpans"][0]["spans"], [span, span]);
}

#[test]
fn each_sampler_decides_what_is_exported_and_what_the_skill_is_told() {
    // The low half of TRACE is 0.517 of the largest such number. The calls are unsampled, sampled, and new.
    for (sampler, argument, expected) in [
        ("", "", &[false, true, true][..]),
        ("always_on", "", &[true, true, true]),
        ("always_off", "", &[false, false, false]),
        ("parentbased_always_off", "", &[false, true, false]),
        ("parentbased_traceidratio", "0", &[false, true, false]),
        ("TraceIdRatio", "0.52", &[true, true]),
        ("traceidratio", "0.51", &[false, false]),
    ] {
        let collector = collector();
        let gateway = site(&collector.url, &[("TRACES_SAMPLER", sampler), ("TRACES_SAMPLER_ARG", argument)]).start();
        let clients = [&traced(&gateway, "00"), &traced(&gateway, "01"), &*gateway];
        let is_sampled = |client: &&Client| text(&client.run("parent").data()["traceparent"]).ends_with("-01");
        assert_eq!(clients[..expected.len()].iter().map(is_sampled).collect::<Vec<_>>(), expected, "{sampler}");
        gateway.stop();
        assert_eq!(spans(&collector).len(), expected.iter().filter(|it| **it).count(), "{sampler}");
    }
}

#[test]
fn a_gateway_that_exports_nothing_says_why_and_passes_the_callers_trace_on() {
    let collector = collector();
    for (name, value, cause) in [
        ("SDK_DISABLED", "true", "OTEL_SDK_DISABLED"),
        ("TRACES_EXPORTER", "none", "OTEL_TRACES_EXPORTER"),
        ("EXPORTER_OTLP_PROTOCOL", "grpc", "gRPC"),
        ("EXPORTER_OTLP_CERTIFICATE", "absent.pem", "absent.pem"),
        ("EXPORTER_OTLP_HEADERS", "hunter2", "OTEL_EXPORTER_OTLP_HEADERS"),
    ] {
        let gateway = site(&collector.url, &[(name, value)]).start();
        has!(traced(&gateway, "01").run("parent").data(), {"traceparent": format!("00-{TRACE}-{CALLER}-01")});
        says!(gateway.log(), "no spans are exported", cause);
        assert!(!gateway.log().contains("hunter2"));
        gateway.stop();
    }
    assert!(collector.requests().is_empty());
}

#[test]
fn without_the_tracecontext_propagator_only_the_gateways_own_calls_share_a_trace() {
    let collector = collector();
    let site = site(&collector.url, &[("PROPAGATORS", "b3")]);
    let gateway = site.manifest("flow", "pipeline: [{skill_id: parent}]").start();
    says!(gateway.log(), "in OTEL_PROPAGATORS has no effect");
    let reply = traced(&gateway, "00").run("flow").data();
    says!(reply, r#""traceparent":null"#);
    gateway.stop();
    let [step, flow] = &spans(&collector)[..] else { panic!("expected two spans") };
    has!(step, {"name": "execute_tool parent", "traceId": flow["traceId"], "parentSpanId": flow["spanId"]});
    assert!(flow["traceId"] != TRACE && flow["parentSpanId"] == "");
}

#[test]
fn a_batch_is_sent_again_only_after_a_temporary_failure() {
    let statuses = [503, 200, 400];
    let collector = Server::start(move |_, number| respond(statuses[number], &[], ""));
    let variables = [("BSP_SCHEDULE_DELAY", "0"), ("EXPORTER_OTLP_TIMEOUT", "0"), ("BSP_EXPORT_TIMEOUT", "0")];
    let gateway = site(&collector.url, &variables).start();
    gateway.run("parent").data();
    eventually("the batch is sent again", || collector.requests().len() == 2);
    gateway.run("parent").data();
    eventually("the refusal is logged", || gateway.log().contains("the collector answered 400"));
    gateway.stop();
    let spans = spans(&collector);
    assert!(spans.len() == 3 && spans[0] == spans[1] && spans[1] != spans[2], "{spans:?}");
}

#[test]
fn spans_that_a_collector_rejects_in_an_answer_of_success_are_reported() {
    for (protocol, answer) in
        [("http/json", r#"{"partialSuccess": {"rejectedSpans": "1"}}"#), ("http/protobuf", "\n\x02\x08\x01")]
    {
        let collector = Server::start(move |_, _| respond(200, &[], answer));
        let gateway =
            site(&collector.url, &[("BSP_SCHEDULE_DELAY", "0"), ("EXPORTER_OTLP_TRACES_PROTOCOL", protocol)]).start();
        gateway.run("parent").data();
        eventually("the loss is logged", || gateway.log().contains("rejected some of its spans"));
    }
}

#[test]
fn a_collectors_pause_holds_for_the_next_batch_and_every_dropped_span_is_counted() {
    let collector = Server::start(|_, _| respond(429, &[("retry-after", "300")], ""));
    let variables = [("BSP_SCHEDULE_DELAY", "0"), ("BSP_MAX_QUEUE_SIZE", "1"), ("BSP_MAX_EXPORT_BATCH_SIZE", "1")];
    let gateway = site(&collector.url, &variables).start();
    gateway.run("parent").data();
    eventually("the first batch is given up", || gateway.log().contains("the collector answered 429"));
    // One of these is in the batch that waits, and one in the queue.
    (0..6).for_each(|_| _ = gateway.run("parent").data());
    let dropped = || gateway.events().iter().filter_map(|event| event["spans"].as_u64()).sum::<u64>();
    eventually("the others are counted", || dropped() >= 4);
    assert_eq!(collector.requests().len(), 1);
}

#[test]
fn a_collector_that_never_answers_is_given_up_on_after_the_timeout() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", silent.local_addr().unwrap());
    let gateway = site(&url, &[("BSP_SCHEDULE_DELAY", "0"), ("EXPORTER_OTLP_TIMEOUT", "50")]).start();
    gateway.run("parent").data();
    eventually("the batch is dropped", || gateway.log().contains("no answer within 50ms"));
}

mod system {
    use super::*;

    #[test]
    #[ignore = "needs openssl; run with `cargo test-system`"]
    fn a_collector_with_mutual_tls_needs_the_authority_and_the_client_certificate() {
        let (collector, files) = (collector(), Site::new());
        tls::write_certificates(&files);
        let proxy = tls::TlsProxy::to(&collector, &files, true);
        for (authority, client, expected) in [("other", "client", 0), ("ca", "other", 0), ("ca", "client", 1)] {
            let paths = [format!("{authority}.crt"), format!("{client}.crt"), format!("{client}.key")];
            let [authority, certificate, key] = paths.map(|name| files.path(&name).display().to_string());
            let variables = [
                ("EXPORTER_OTLP_CERTIFICATE", &*authority),
                ("EXPORTER_OTLP_CLIENT_CERTIFICATE", &certificate),
                ("EXPORTER_OTLP_TRACES_CLIENT_KEY", &key),
            ];
            let gateway = site(&proxy.url, &variables).start();
            says!(gateway.log(), "exporting spans");
            gateway.run("parent").data();
            gateway.stop();
            assert_eq!(spans(&collector).len(), expected, "{authority} {certificate}");
        }
    }
}
