//! Checks of what other programs' conventions configure: Postgres URLs and password files, OpenTelemetry's variables
//! and headers, and lists of packages.

use std::{fs, time::Duration};

use bytesize::ByteSize;
use percent_encoding::utf8_percent_encode;

use super::{
    CONFIG,
    group::{Group, Parser, snapshot_of},
};
use crate::{
    runtime::environment::{ini, node, python},
    store::postgres::{Servers, passfile, url},
    telemetry::{TraceContext, settings::TraceSettings, variables::Variables},
    text::RESERVED,
};

/// No error or warning may quote this.
const PASSWORD: &str = "hunter2";

pub const GROUP: Group = Group(&[
    Parser {
        check: postgres_url,
        seeds: &[
            b"postgres://ann:hunter2%40@a:5432,[::1]:5433/shop?sslmode=verify-full&connect_timeout=3",
            b"postgresql:///shop?host=a,b&port=1&hostaddr=127.0.0.1,::1&password=hunter2",
        ],
    },
    Parser { check: password_file, seeds: &[b"*:5432:a\\:b:*:c\\\\"] },
    Parser {
        check: otel_variables,
        seeds: &[
            b"EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:9\nEXPORTER_OTLP_HEADERS=a=b%20c,d=\nBSP_SCHEDULE_DELAY=5\n\
            TRACES_SAMPLER=parentbased_traceidratio\nTRACES_SAMPLER_ARG=0.5\nRESOURCE_ATTRIBUTES=service.name=a\n\
            EXPORTER_OTLP_PROTOCOL=http/json\nPROPAGATORS=b3,tracecontext\nBSP_MAX_QUEUE_SIZE=9",
        ],
    },
    Parser { check: traceparent, seeds: &[b"00-0123456789abcdef0123456789abcdef-0123456789abcdef-01"] },
    Parser {
        check: packages,
        seeds: &[
            b"requirements.txt\na[b]>=1 ; os_name == 'posix' # c\n-c requirements.txt\nd==2 \\\n --hash=sha256:0\n-f .",
            b"run.py\n# /// script\n# requires-python = '>=3.9'\n# dependencies = [\n#   'a_b<2',\n# ]\n# ///\n",
            b"pyproject.toml\n[project]\ndependencies = ['a']\n[tool.uv]\nfind-links = ['.']\nsources = {}",
            b"package.json\n{\"dependencies\": {\"a\": \"^1\"},\n\"devDependencies\": {\"@b/c\": \"2\"}}",
        ],
    },
    Parser { check: ini_file, seeds: &[b"; a\n[global]\nindex-url = b\nfind-links:\n  c\n  d\n"] },
]);

/// Checks that a URL's parameters read the same when they are all in its query, and that no error quotes a password,
/// whichever part of the URL it has slipped into. Nothing connects.
fn postgres_url(bytes: &[u8]) -> Option<()> {
    let text = str::from_utf8(bytes).ok()?;
    // A misspelled parameter is named in its error, unless an `@` or a `password=` shows that it may be a password.
    let is_password = |(at, _): (usize, &str)| text[at..].contains('@') || text[..at].ends_with("password=");
    if let Err(error) = Servers::from_url(text, Duration::ZERO)
        && text.match_indices(PASSWORD).all(is_password)
    {
        assert!(!format!("{error:#}").contains(PASSWORD), "{error:#}");
    }
    let (pairs, encode) = (url::parse(text).ok()?, |text| utf8_percent_encode(text, RESERVED));
    let query = Vec::from_iter(pairs.iter().map(|(name, value)| format!("{}={}", encode(name), encode(value))));
    // A NUL has no escape.
    (!text.contains('\0')).then(|| assert_eq!(url::parse(&format!("postgres://?{}", query.join("&"))).unwrap(), pairs))
}

/// Checks that any text, once it is escaped, can be a user and a password, and that a password comes from its file.
fn password_file(bytes: &[u8]) -> Option<()> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let look_up = |content: &str, user: &str| {
        fs::write(&file, content).unwrap();
        passfile::look_up(file.path(), ["host", "5432", "a:b", user])
    };
    let text = str::from_utf8(bytes).ok()?;
    assert!(look_up(text, "ann").is_none_or(|password| password.chars().all(|c| text.contains(c))));
    let line = text.split(['\r', '\n']).next()?;
    let escaped = line.replace('\\', "\\\\").replace(':', "\\:");
    assert_eq!(look_up(&format!("*:1:*:*:other\nhost:*:*:{escaped}:{escaped}\n"), line).as_deref(), Some(line));
    Some(())
}

/// Checks that no variable stops the start, and that nothing quotes the headers. Each line is a variable without its
/// prefix. Nothing connects.
fn otel_variables(bytes: &[u8]) -> Option<()> {
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains(PASSWORD))?;
    // These variables name files, which would be read.
    let assignments = text.lines().filter(|line| !line.contains("CERTIFICATE") && !line.contains("CLIENT_KEY"));
    let mut variables = Variables::new(assignments.filter_map(|line| line.split_once('=')).map(|(name, value)| {
        (format!("OTEL_{name}"), [value, if name.ends_with("HEADERS") { PASSWORD } else { "" }].concat())
    }));
    let export = TraceSettings::read(&CONFIG.telemetry, "replica", &mut variables).unwrap().export;
    variables.warnings.extend(export.as_ref().err().map(|error| format!("{error:#}")));
    assert!(!variables.warnings.concat().contains(PASSWORD), "{:?}", variables.warnings);
    export.ok()?.map(drop)
}

/// Checks that a `traceparent` is passed on with the ids that it came with.
fn traceparent(bytes: &[u8]) -> Option<()> {
    let text = str::from_utf8(bytes).ok()?;
    let trace = TraceContext::parse(text, None)?;
    assert_eq!(trace.traceparent()[2..53], text.trim()[2..53]);
    assert_eq!(TraceContext::parse(&trace.traceparent(), None), Some(trace));
    Some(())
}

/// Checks that a byte-order mark and Windows line ends change neither the packages that a file declares nor the line of
/// its error. The input is the file's name, and its content on the lines after it.
fn packages(bytes: &[u8]) -> Option<()> {
    let (file, text) =
        str::from_utf8(bytes).ok().filter(|text| !text.contains(['\r', '\u{feff}']))?.split_once('\n')?;
    let reader = match file {
        "requirements.txt" | "pyproject.toml" | "run.py" => python::read,
        "package.json" => node::read,
        _ => return None,
    };
    let read = |text: &str| {
        let (_dir, snapshot) = snapshot_of(&[(file, text.as_bytes())]);
        let declared = reader(&snapshot, ByteSize::mib(1)).map_err(|error| error.line)?;
        Ok::<_, Option<usize>>(Vec::from_iter(declared.packages.into_iter().map(|package| package.name)))
    };
    let names = read(text);
    assert_eq!(names, read(&format!("\u{feff}{}", text.replace('\n', "\r\n"))));
    names.ok().filter(|names| !names.is_empty()).map(drop)
}

/// Checks that the entries of pip's and npm's settings are the same with Windows line ends.
fn ini_file(bytes: &[u8]) -> Option<()> {
    let text = str::from_utf8(bytes).ok()?;
    let entries = ini::parse(text, &['=', ':']);
    assert_eq!(entries, ini::parse(&text.replace('\n', "\r\n"), &['=', ':']));
    entries.first().map(drop)
}
