//! Works out how to trace, from the `telemetry` settings and the standard `OTEL_` variables. A setting wins over a
//! variable, and the defaults are those of OpenTelemetry's specification.

#[cfg(test)]
mod tests;

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail};
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use url::Url;

use super::{
    batch::BatchSettings,
    collector::CollectorSettings,
    finished_span::AttributeLimits,
    otlp::{Encoding, Resource},
    sampler::Sampler,
    variables::{Variables, parse_pairs},
};
use crate::{client, config};

const TRACES_PATH: &str = "v1/traces";
const DEFAULT_URL: &str = "http://localhost:4318/v1/traces";
const PAIRS_FORMAT: &str = "must read like name=value,other=value";

/// The gateway obeys these by doing nothing. Its spans have no events or links, and `INSECURE` is only for gRPC.
const ALWAYS_OBEYED: &str = "OTEL_SPAN_EVENT_COUNT_LIMIT OTEL_SPAN_LINK_COUNT_LIMIT OTEL_EVENT_ATTRIBUTE_COUNT_LIMIT \
    OTEL_LINK_ATTRIBUTE_COUNT_LIMIT OTEL_EXPORTER_OTLP_INSECURE OTEL_EXPORTER_OTLP_TRACES_INSECURE";

pub struct TraceSettings {
    /// Whether W3C Trace Context is among the propagators.
    pub propagates: bool,
    /// It is `Ok(None)` when no export is asked for, and an error when the one that is asked for cannot be done.
    pub export: Result<Option<ExportSettings>>,
}

pub struct ExportSettings {
    pub sampler: Sampler,
    pub limits: AttributeLimits,
    pub batch: BatchSettings,
    pub collector: CollectorSettings,
}

/// The `telemetry` settings that need parsing. A fault in one of these stops the start, unlike one in a variable.
struct Configured<'a> {
    url: Option<Url>,
    headers: Option<HeaderMap>,
    settings: &'a config::Telemetry,
}

impl TraceSettings {
    pub fn read(settings: &config::Telemetry, replica: &str, variables: &mut Variables) -> Result<Self> {
        let url = settings.otlp_endpoint.as_ref().map(|base| {
            let url = client::endpoint_url(base.expose(), TRACES_PATH).filter(client::is_web_url);
            url.context("`telemetry.otlp_endpoint` is not an http or https URL")
        });
        let headers = settings.otlp_headers.as_ref().map(|headers| {
            parse_headers(headers.expose()).with_context(|| format!("`telemetry.otlp_headers` {PAIRS_FORMAT}"))
        });
        let configured = Configured { url: url.transpose()?, headers: headers.transpose()?, settings };

        let propagators =
            variables.list("OTEL_PROPAGATORS", "tracecontext none", "baggage b3 b3multi jaeger xray ottrace");
        let propagates = selects(&propagators, "tracecontext").unwrap_or(true);
        Ok(Self { propagates, export: read_export(configured, replica, variables) })
    }
}

fn read_export(configured: Configured, replica: &str, variables: &mut Variables) -> Result<Option<ExportSettings>> {
    if let Some((name, _)) = variables.take_first(&["OTEL_CONFIG_FILE", "OTEL_EXPERIMENTAL_CONFIG_FILE"]) {
        bail!("{name} replaces the other variables, but the gateway cannot read such a file; unset it");
    }
    if variables.choice(&["OTEL_SDK_DISABLED"], &[("true", true), ("false", false)]) == Some(true) {
        tracing::info!("no spans are exported, because OTEL_SDK_DISABLED is true");
        return Ok(None);
    }
    variables.choice(&["OTEL_METRICS_EXPORTER", "OTEL_LOGS_EXPORTER"], &[("none", ())]);
    ALWAYS_OBEYED.split_whitespace().for_each(|name| _ = variables.take(name));

    let exporters = variables.list("OTEL_TRACES_EXPORTER", "otlp none", "zipkin console logging otlp/stdout");
    let wants_otlp = selects(&exporters, "otlp");
    if wants_otlp == Some(false) {
        tracing::info!("no spans are exported, because OTEL_TRACES_EXPORTER does not select otlp");
        return Ok(None);
    }
    // Most gateways have no collector, so the specification's default endpoint is used only when OTLP is asked for.
    let default_url = || wants_otlp.and(Url::parse(DEFAULT_URL).ok());
    let is_url_configured = configured.url.is_some();
    let Some(url) = read_url(configured.url, variables)?.or_else(default_url) else {
        variables.warn_of_the_rest("no spans are exported without OTEL_EXPORTER_OTLP_ENDPOINT");
        return Ok(None);
    };
    let collector = CollectorSettings {
        url,
        headers: read_headers(configured.headers, variables)?,
        encoding: read_encoding(is_url_configured, variables)?,
        uses_gzip: variables.choice(&otlp("COMPRESSION"), &[("gzip", true), ("none", false)]).unwrap_or(false),
        timeout: Duration::min(
            variables.timeout(&otlp("TIMEOUT")).unwrap_or(Duration::from_secs(10)),
            variables.timeout(&["OTEL_BSP_EXPORT_TIMEOUT"]).unwrap_or(Duration::from_secs(30)),
        ),
        ca_file: variables.take_first(&otlp("CERTIFICATE")).map(|(_, path)| path.into()),
        identity_files: read_identity_files(variables)?,
        resource: read_resource(configured.settings, replica, variables),
    };
    let sampler = read_sampler(configured.settings, variables);
    let export = ExportSettings { sampler, limits: read_limits(variables), batch: read_batch(variables), collector };
    variables.warn_of_the_rest("the gateway does not support it");
    Ok(Some(export))
}

/// The two variables of an exporter's option. The one for traces comes first, since it replaces the general one.
fn otlp(option: &str) -> [String; 2] {
    [format!("OTEL_EXPORTER_OTLP_TRACES_{option}"), format!("OTEL_EXPORTER_OTLP_{option}")]
}

/// Whether a list of propagators or exporters turns `wanted` on. An empty list leaves that to the default.
fn selects(list: &[String], wanted: &str) -> Option<bool> {
    let has = |word: &str| list.iter().any(|it| it == word);
    (!list.is_empty()).then(|| has(wanted) && !has("none"))
}

fn read_url(configured: Option<Url>, variables: &mut Variables) -> Result<Option<Url>> {
    let names = otlp("ENDPOINT");
    if let Some(url) = configured {
        // The variables that go with another collector's address have its credentials, which this one must not get.
        let is_another = |value: &str| !Url::parse(value).is_ok_and(|other| other.origin() == url.origin());
        if names.iter().find_map(|name| variables.peek(name)).is_some_and(is_another) {
            for option in ["HEADERS", "CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY"] {
                variables.overrule(&otlp(option), "telemetry.otlp_endpoint");
            }
        }
        variables.overrule(&names, "telemetry.otlp_endpoint");
        return Ok(Some(url));
    }
    let Some((name, value)) = variables.take_first(&names) else { return Ok(None) };
    let url = Url::parse(&value).ok().filter(client::is_web_url);
    let mut url = url.with_context(|| format!("{name} is not an http or https URL"))?;
    let [for_traces, general] = &names;
    if name == *general {
        let base = url.path().trim_end_matches('/').to_owned();
        if base.ends_with(TRACES_PATH) {
            let warning = format!("{name} ends in /{TRACES_PATH}, and gets it again; a whole URL goes in {for_traces}");
            variables.warnings.push(warning);
        }
        url.set_path(&format!("{base}/{TRACES_PATH}"));
    }
    Ok(Some(url))
}

fn read_headers(configured: Option<HeaderMap>, variables: &mut Variables) -> Result<HeaderMap> {
    if let Some(headers) = configured {
        variables.overrule(&otlp("HEADERS"), "telemetry.otlp_headers");
        return Ok(headers);
    }
    let (name, text) = variables.take_first(&otlp("HEADERS")).unwrap_or_default();
    parse_headers(&text).with_context(|| format!("{name} {PAIRS_FORMAT}"))
}

fn parse_headers(text: &str) -> Option<HeaderMap> {
    let mut headers = HeaderMap::new();
    for (name, value) in parse_pairs(text)? {
        headers.insert(HeaderName::try_from(name).ok()?, HeaderValue::try_from(value).ok()?);
    }
    Some(headers)
}

fn read_encoding(is_url_configured: bool, variables: &mut Variables) -> Result<Encoding> {
    let encoding = variables.parse(&otlp("PROTOCOL"), "http/protobuf or http/json", |protocol| match protocol {
        "http/protobuf" => Some(Some(Encoding::Protobuf)),
        "http/json" => Some(Some(Encoding::Json)),
        "grpc" => Some(None),
        _ => None,
    });
    if encoding == Some(None) && is_url_configured {
        variables.warnings.push("the protocol grpc is ignored, because `telemetry.otlp_endpoint` is for HTTP".into());
        return Ok(Encoding::Protobuf);
    }
    encoding.unwrap_or(Some(Encoding::Protobuf)).context(
        "the gateway cannot send OTLP over gRPC; set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL to http/protobuf, and the \
         endpoint to the collector's HTTP port, which is usually 4318",
    )
}

fn read_identity_files(variables: &mut Variables) -> Result<Option<[PathBuf; 2]>> {
    match (variables.take_first(&otlp("CLIENT_CERTIFICATE")), variables.take_first(&otlp("CLIENT_KEY"))) {
        (Some((_, certificate)), Some((_, key))) => Ok(Some([certificate.into(), key.into()])),
        (None, None) => Ok(None),
        _ => bail!("set both OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY, or neither"),
    }
}

fn read_resource(settings: &config::Telemetry, replica: &str, variables: &mut Variables) -> Resource {
    let defaults = [
        ("service.name", "skillgate"),
        ("service.version", env!("CARGO_PKG_VERSION")),
        ("service.instance.id", replica),
    ];
    let mut resource = Resource::from(defaults.map(|(key, value)| (key.into(), value.into())));
    match parse_pairs(&variables.take("OTEL_RESOURCE_ATTRIBUTES").unwrap_or_default()) {
        Some(attributes) => resource.extend(attributes),
        None => variables.warnings.push(format!("OTEL_RESOURCE_ATTRIBUTES is ignored: it {PAIRS_FORMAT}")),
    }
    if settings.service_name.is_some() {
        variables.overrule(&["OTEL_SERVICE_NAME"], "telemetry.service_name");
    }
    if let Some(name) = settings.service_name.clone().or(variables.take("OTEL_SERVICE_NAME")) {
        resource.insert("service.name".into(), name);
    }
    resource
}

fn read_sampler(settings: &config::Telemetry, variables: &mut Variables) -> Sampler {
    const ARGUMENT: &str = "OTEL_TRACES_SAMPLER_ARG";
    if let Some(ratio) = settings.sample {
        variables.overrule(&["OTEL_TRACES_SAMPLER", ARGUMENT], "telemetry.sample");
        return Sampler { ratio, follows_parent: true };
    }
    // A sampler with no ratio here takes it from the argument.
    let samplers = [
        ("always_on", (Some(1.0), false)),
        ("always_off", (Some(0.0), false)),
        ("traceidratio", (None, false)),
        ("parentbased_always_on", (Some(1.0), true)),
        ("parentbased_always_off", (Some(0.0), true)),
        ("parentbased_traceidratio", (None, true)),
    ];
    let (ratio, follows_parent) = variables.choice(&["OTEL_TRACES_SAMPLER"], &samplers).unwrap_or((Some(1.0), true));
    if ratio.is_some() && variables.take(ARGUMENT).is_some() {
        let warning = "is ignored unless OTEL_TRACES_SAMPLER is traceidratio or parentbased_traceidratio";
        variables.warnings.push(format!("{ARGUMENT} {warning}"));
    }
    let parse = |text: &str| text.parse().ok().filter(|ratio| (0.0..=1.0).contains(ratio));
    let ratio = ratio.or(variables.parse(&[ARGUMENT], "a number from 0 to 1", parse)).unwrap_or(1.0);
    Sampler { ratio, follows_parent }
}

fn read_limits(variables: &mut Variables) -> AttributeLimits {
    let mut limit = |of: &str| {
        variables.integer(&[format!("OTEL_SPAN_ATTRIBUTE_{of}_LIMIT"), format!("OTEL_ATTRIBUTE_{of}_LIMIT")], 0)
    };
    AttributeLimits { count: limit("COUNT").unwrap_or(128), value_chars: limit("VALUE_LENGTH").unwrap_or(usize::MAX) }
}

fn read_batch(variables: &mut Variables) -> BatchSettings {
    let queue_size = variables.integer(&["OTEL_BSP_MAX_QUEUE_SIZE"], 1).unwrap_or(2048);
    let parse = |text: &str| text.parse().ok().filter(|size| (1..=queue_size).contains(size));
    let expected = format!("a whole number from 1 to the queue's size of {queue_size}");
    let batch_size = variables.parse(&["OTEL_BSP_MAX_EXPORT_BATCH_SIZE"], &expected, parse);
    let delay = variables.duration(&["OTEL_BSP_SCHEDULE_DELAY"]).unwrap_or(Duration::from_secs(5));
    BatchSettings { queue_size, batch_size: batch_size.unwrap_or(queue_size.min(512)), delay }
}
