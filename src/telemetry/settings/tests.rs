//! What each variable means. Nothing here opens a connection.

use serde_json::{Value, json};

use super::*;

const ENDPOINT: &str = "EXPORTER_OTLP_ENDPOINT=http://collector.example";

/// `assignments` are `NAME=VALUE` between spaces, without the prefix `OTEL_`. The warnings are returned as lines.
fn read(settings: Value, assignments: &str) -> (TraceSettings, String) {
    let pairs = assignments.split(' ').filter_map(|it| it.split_once('='));
    let mut variables = Variables::new(pairs.map(|(name, value)| (format!("OTEL_{name}"), value.into())));
    let read = TraceSettings::read(&serde_json::from_value(settings).unwrap(), "replica", &mut variables).unwrap();
    (read, variables.warnings.join("\n"))
}

/// The export with an endpoint and these variables, which must cause no warning.
fn export(assignments: &str) -> ExportSettings {
    let (read, warnings) = read(json!({}), &format!("{ENDPOINT} {assignments}"));
    assert_eq!(warnings, "", "{assignments}");
    read.export.unwrap().unwrap()
}

#[test]
fn only_the_general_endpoint_gets_a_path() {
    for (assignments, expected) in [
        ("", None),
        ("EXPORTER_OTLP_ENDPOINT=", None),
        ("TRACES_EXPORTER=OTLP", Some(DEFAULT_URL)),
        ("EXPORTER_OTLP_ENDPOINT=http://a:1 EXPORTER_OTLP_TRACES_ENDPOINT=", Some("http://a:1/v1/traces")),
        ("EXPORTER_OTLP_ENDPOINT=https://a/b/", Some("https://a/b/v1/traces")),
        ("EXPORTER_OTLP_ENDPOINT=http://a/v1/traces", Some("http://a/v1/traces/v1/traces")),
        ("EXPORTER_OTLP_ENDPOINT=http://a EXPORTER_OTLP_TRACES_ENDPOINT=http://b", Some("http://b/")),
        ("EXPORTER_OTLP_TRACES_ENDPOINT=http://b/Spans/", Some("http://b/Spans/")),
        ("EXPORTER_OTLP_ENDPOINT=http://a SDK_DISABLED=TRUE", None),
        ("EXPORTER_OTLP_ENDPOINT=http://a TRACES_EXPORTER=none", None),
        ("EXPORTER_OTLP_ENDPOINT=http://a TRACES_EXPORTER=zipkin", None),
        ("EXPORTER_OTLP_ENDPOINT=http://a TRACES_EXPORTER=zipkin,otlp", Some("http://a/v1/traces")),
    ] {
        let export = read(json!({}), assignments).0.export.unwrap();
        assert_eq!(export.as_ref().map(|it| it.collector.url.as_str()), expected, "{assignments}");
    }
}

#[test]
fn a_value_that_is_not_understood_is_named_and_leaves_the_specifications_default() {
    for assignment in [
        "SDK_DISABLED=1",
        "TRACES_EXPORTER=otpl",
        "PROPAGATORS=w3c",
        "EXPORTER_OTLP_PROTOCOL=http",
        "EXPORTER_OTLP_COMPRESSION=zstd",
        "EXPORTER_OTLP_TIMEOUT=5s",
        "BSP_EXPORT_TIMEOUT=-1",
        "BSP_SCHEDULE_DELAY=0.5",
        "BSP_MAX_QUEUE_SIZE=0",
        "BSP_MAX_EXPORT_BATCH_SIZE=2049",
        "ATTRIBUTE_COUNT_LIMIT=99999999999999999999",
        "TRACES_SAMPLER=jaeger_remote",
        "TRACES_SAMPLER_ARG=0.5",
        "TRACES_SAMPLER_ARG=1.5 TRACES_SAMPLER=parentbased_traceidratio",
        "TRACES_SAMPLER_ARG=NaN TRACES_SAMPLER=parentbased_traceidratio",
        "RESOURCE_ATTRIBUTES=team=a,oops",
        "METRICS_EXPORTER=otlp",
        "LOG_LEVEL=debug",
        "SERVCE_NAME=shop",
    ] {
        let (read, warnings) = read(json!({}), &format!("{ENDPOINT} {assignment}"));
        assert!(warnings.contains(assignment.split('=').next().unwrap()) && !warnings.contains('\n'), "{warnings}");
        let ExportSettings { sampler, limits, batch, collector } = read.export.unwrap().unwrap();
        assert!(read.propagates && !collector.uses_gzip && collector.resource.len() == 3, "{assignment}");
        assert_eq!((collector.encoding, collector.timeout), (Encoding::Protobuf, Duration::from_secs(10)));
        assert_eq!(sampler, Sampler { ratio: 1.0, follows_parent: true });
        assert_eq!(limits, AttributeLimits { count: 128, value_chars: usize::MAX });
        assert_eq!(batch, BatchSettings { queue_size: 2048, batch_size: 512, delay: Duration::from_secs(5) });
    }
}

#[test]
fn an_export_that_cannot_be_done_as_asked_is_not_done_and_shows_no_secret() {
    for (assignment, cause) in [
        ("EXPORTER_OTLP_PROTOCOL=grpc", "gRPC"),
        ("EXPORTER_OTLP_TRACES_ENDPOINT=secret:4318", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"),
        ("EXPORTER_OTLP_HEADERS=authorization:secret", "OTEL_EXPORTER_OTLP_HEADERS"),
        ("EXPORTER_OTLP_HEADERS=a=secret%0Ab", "OTEL_EXPORTER_OTLP_HEADERS"),
        ("EXPORTER_OTLP_CLIENT_KEY=key.pem", "CLIENT_CERTIFICATE"),
        ("CONFIG_FILE=otel.yaml", "OTEL_CONFIG_FILE"),
    ] {
        let error = read(json!({}), &format!("{ENDPOINT} {assignment}")).0.export.err().unwrap().to_string();
        assert!(error.contains(cause) && !error.contains("secret"), "{error}");
    }
}

#[test]
fn a_configured_collector_gets_neither_the_credentials_nor_the_protocol_of_another() {
    let others = "EXPORTER_OTLP_HEADERS=key=secret EXPORTER_OTLP_PROTOCOL=grpc";
    for (endpoint, has_key) in [("", true), ("http://ours.example/", true), ("http://vendor.example", false)] {
        let (read, _) = read(
            json!({"otlp_endpoint": "http://ours.example"}),
            &format!("EXPORTER_OTLP_ENDPOINT={endpoint} {others}"),
        );
        let collector = read.export.unwrap().unwrap().collector;
        assert_eq!((collector.headers.contains_key("key"), collector.encoding), (has_key, Encoding::Protobuf));
    }
}

#[test]
fn the_specific_variable_replaces_the_general_one() {
    let collector = |assignments| export(assignments).collector;
    assert_eq!(
        collector("EXPORTER_OTLP_PROTOCOL=grpc EXPORTER_OTLP_TRACES_PROTOCOL=HTTP/JSON").encoding,
        Encoding::Json
    );
    assert!(!collector("EXPORTER_OTLP_COMPRESSION=gzip EXPORTER_OTLP_TRACES_COMPRESSION=none").uses_gzip);
    assert_eq!(collector("EXPORTER_OTLP_TIMEOUT=1 EXPORTER_OTLP_TRACES_TIMEOUT=250").timeout.as_millis(), 250);
    assert_eq!(export("ATTRIBUTE_COUNT_LIMIT=9 SPAN_ATTRIBUTE_COUNT_LIMIT=0").limits.count, 0);
    assert_eq!(collector("RESOURCE_ATTRIBUTES=service.name=a").resource["service.name"], "a");
    assert_eq!(collector("RESOURCE_ATTRIBUTES=service.name=a SERVICE_NAME=B").resource["service.name"], "B");
}

#[test]
fn the_shorter_timeout_counts_and_zero_is_no_limit() {
    assert_eq!(export("EXPORTER_OTLP_TIMEOUT=0").collector.timeout, Duration::from_secs(30));
    assert_eq!(export("BSP_EXPORT_TIMEOUT=2000").collector.timeout, Duration::from_secs(2));
    assert!(export("EXPORTER_OTLP_TIMEOUT=0 BSP_EXPORT_TIMEOUT=0").collector.timeout > Duration::from_hours(1000));
    let batch = export("BSP_MAX_QUEUE_SIZE=7 BSP_SCHEDULE_DELAY=0").batch;
    assert_eq!(batch, BatchSettings { queue_size: 7, batch_size: 7, delay: Duration::ZERO });
}

#[test]
fn a_setting_wins_and_the_variable_that_lost_is_named() {
    let settings =
        json!({"otlp_endpoint": "http://a/v1/traces", "otlp_headers": "a=1", "service_name": "b", "sample": 0.5});
    let (read, warnings) =
        read(settings, &format!("{ENDPOINT} EXPORTER_OTLP_HEADERS=a=2 SERVICE_NAME=c TRACES_SAMPLER=always_off"));
    let ExportSettings { sampler, collector, .. } = read.export.unwrap().unwrap();
    assert_eq!((collector.url.as_str(), &*collector.resource["service.name"]), ("http://a/v1/traces", "b"));
    assert!(collector.headers["a"] == "1" && sampler == Sampler { ratio: 0.5, follows_parent: true });
    assert_eq!(warnings.matches("wins over it").count(), 4, "{warnings}");
}

#[test]
fn variables_without_an_endpoint_are_named() {
    assert_eq!(read(json!({}), "").1, "");
    let warnings = read(json!({}), "EXPORTER_OLTP_ENDPOINT=http://a").1;
    assert!(warnings.ends_with("did you mean OTEL_EXPORTER_OTLP_ENDPOINT?"), "{warnings}");
}
