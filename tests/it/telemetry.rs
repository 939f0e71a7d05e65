//! Metrics and traces, read by Prometheus's and OpenTelemetry's own tools.

mod traces;

use std::process::Command;

use crate::support::*;

mod system {
    use super::*;

    #[test]
    #[ignore = "needs promtool; run with `cargo test-system`"]
    fn promtool_accepts_the_metrics_and_the_alert_rules() {
        let promtool = programs::require("promtool");
        let site = Site::new();
        let gateway = site
            .echo("odd", "name: 库\"存\\\ncache: 1h\ndepends_on: [shop]")
            .python("crash", "", "os._exit(1)")
            .set(json!({"budgets": [{"name": "hourly", "skills": "*", "max": 100, "every": "1h"}]}))
            .start();
        for skill in ["库\"存\\", "库\"存\\", "crash", "invented-1", "invented-2"] {
            gateway.run(skill);
        }
        gateway.post("/route", json!({"query": "joke"})).ok();
        let metrics = gateway.get("/metrics").text;
        says!(
            metrics,
            r#"skillgate_calls_total{skill="库\"存\\",status="success"} 2"#,
            r#"skillgate_calls_total{skill="skillgate_unknown",status="unknown_skill"} 2"#,
            r#"skillgate_call_duration_seconds_count{skill="crash"} 1"#,
            r#"skillgate_routes_total{mode="lexical",decision="unknown"} 1"#,
            r#"skillgate_upstream_open{upstream="shop"} 0"#,
            "skillgate_writes_in_doubt 1",
        );
        let scraped = fs::File::open(site.write("metrics", &metrics).path("metrics")).unwrap();
        programs::run(Command::new(&promtool).args(["check", "metrics"]).stdin(scraped));

        let rules = format!("{ROOT}/config/prometheus/alerts.yaml");
        programs::run(Command::new(&promtool).args(["check", "rules", &rules]));
        let rules = fs::read_to_string(rules).unwrap();
        for name in
            rules.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|it| it.starts_with("skillgate_"))
        {
            says!(metrics, name);
        }
    }
}

mod sdks {
    use super::{
        traces::{CALLER, TRACE},
        *,
    };

    #[test]
    #[ignore = "needs OpenTelemetry's decoder from PyPI; run with `cargo test-sdks`"]
    fn a_trace_goes_on_through_steps_into_skills_and_upstreams() {
        check_a_trace("", "application/x-protobuf");
        check_a_trace("http/json", "application/json");
    }

    fn check_a_trace(protocol: &str, content_type: &str) {
        let python = programs::python_with_clients();
        let (collector, upstream) =
            (Server::start(|_, _| respond(200, &[], "{}")), Server::start(|_, _| respond(400, &[], "no")));
        let site = Site::new();
        site.env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol);
        site.python("code", "readonly: true", "effect(context.traceparent)").shell(
            "command",
            "",
            "echo $TRACEPARENT >> $OUT/effects",
        );
        site.manifest("remote", &format!("readonly: true\nrun: {{http: {{url: '{}'}}}}", upstream.url));
        site.manifest("flow", "pipeline: [{skill_id: code}, {skill_id: command}, {skill_id: remote}]");
        let traced = |gateway: &Gateway, flags: &str| {
            gateway
                .with("traceparent", &format!("00-{TRACE}-{CALLER}-{flags}"))
                .with("tracestate", "a=b")
                .with("x-conversation-id", "c")
        };
        let gateway =
            site.set(json!({"telemetry": {"otlp_endpoint": collector.url, "otlp_headers": "x-team=a%20b"}})).start();
        traced(&gateway, "01").run("flow").fails(200, "skill_error");
        let mut seen = site.effects();
        traced(&gateway, "00").run("code").data();
        gateway.stop();

        let requests = collector.requests();
        assert!(requests.iter().all(|it| it.target == "/v1/traces" && it.headers["x-team"] == "a b"));
        assert!(requests.iter().all(|it| it.headers["content-type"] == content_type));
        site.write("bodies", requests.iter().map(|it| hex::encode(&it.bytes) + "\n").collect::<String>());
        let decoder = format!("{ROOT}/tests/sdks/decode_otlp.py");
        let spans = parse(&programs::run(Command::new(python).args([&decoder, content_type]).arg(site.path("bodies"))));
        has!(spans["execute_tool code"], {"service.name": "skillgate", "state": "a=b", "is_error": false, "skillgate.attempts": 1, "skillgate.executed": true});
        let root = &spans["execute_tool flow"];
        has!(root, {"trace": TRACE, "parent": CALLER, "is_error": true, "gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "flow", "gen_ai.conversation.id": "c", "error.type": "skill_error"});
        let headers = upstream.requests().remove(0).headers;
        seen.push(headers["traceparent"].to_str().unwrap().into());
        for step in ["code", "command", "remote"].map(|step| &spans[format!("execute_tool {step}")]) {
            assert!(
                step["parent"] == root["id"] && seen.contains(&format!("00-{TRACE}-{}-01", text(&step["id"]))),
                "{step}"
            );
        }
        assert_eq!((spans.as_object().unwrap().len(), &headers["tracestate"]), (4, &"a=b".parse().unwrap()));

        // With no collector, the skill continues the caller's own span.
        traced(&site.set(json!({"telemetry": {"otlp_endpoint": null}})).start(), "01").run("code").data();
        assert_eq!(site.effects().pop().unwrap(), format!("00-{TRACE}-{CALLER}-01"));
    }
}
