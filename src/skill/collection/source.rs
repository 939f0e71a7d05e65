//! A collection's `from`, which names the module, the MCP server or the OpenAPI document whose members it serves.

use std::sync::Arc;

use serde_json::Value;

use super::source_block::SourceBlock;
use crate::{
    config::parse_duration,
    openapi::{DocumentSource, Service},
    skill::{
        Diagnostic, Language, McpServer, McpTransport, Run, SessionScope, Snapshot,
        fields::{self, Field},
        files::bundled,
        keys, run,
    },
    text::clip,
};

const MCP_HINT: &str =
    r#"write it as in `from: {mcp: {command: [mcp-server-time]}}` or `from: {mcp: {url: "https://host/mcp"}}`"#;
const OPENAPI_HINT: &str = r#"write it as in `from: {openapi: api.json, url: "https://host"}`"#;

/// What the members run, and the secrets that `from` itself uses, which need not be declared again.
pub fn read(field: &Field, snapshot: &Snapshot) -> Result<(Run, Vec<String>), Diagnostic> {
    let mut block = SourceBlock::new(field, None, field.value, OPENAPI_HINT);
    let run = if block.has("openapi") {
        Run::OpenApi(Arc::new(openapi(&mut block, snapshot)?))
    } else if let Some((spelled, server)) = block.take("mcp") {
        block.hint = MCP_HINT;
        block.refuse_other_keys("goes inside `mcp`, or at the top level if it is a key of the manifest")?;
        block = SourceBlock::new(field, Some(spelled), server, MCP_HINT);
        Run::Mcp(Arc::new(mcp(&mut block, snapshot)?))
    } else {
        module(field, snapshot)?
    };
    Ok((run, block.secrets))
}

fn openapi(block: &mut SourceBlock, snapshot: &Snapshot) -> Result<Service, Diagnostic> {
    let document =
        block.template("openapi")?.ok_or_else(|| block.invalid("`from.openapi` needs a file or a URL", &[]))?;
    let document = match document.contains("://") || document.contains("{{") {
        true => DocumentSource::Url(document),
        false => DocumentSource::File(bundled(snapshot, &document).map_err(|it| block.field.locate(it, &[]))?),
    };
    let service = Service {
        document,
        url: block.template("url")?,
        headers: block.templates("headers")?,
        security: block.templates("security")?,
        variables: block.mapping("variables")?,
        arguments: block.templates("arguments")?,
    };
    if service.variables.values().any(|value| value.as_str().is_some_and(|text| text.contains("{{"))) {
        return Err(block.invalid("`variables` takes no templates; write the whole address as `url`", &["variables"]));
    }
    block.refuse_other_keys(
        "is not a key of `from`, which has `url`, `headers`, `security`, `variables` and `arguments`",
    )?;
    Ok(service)
}

fn mcp(block: &mut SourceBlock, snapshot: &Snapshot) -> Result<McpServer, Diagnostic> {
    // Clients' own settings have a `type`, which the other keys make plain.
    block.take("type");
    let transport = match (block.has("command"), block.template("url")?) {
        (false, Some(url)) => McpTransport::Http { url, headers: block.templates("headers")? },
        (true, None) => {
            block.has_data_dir = true;
            McpTransport::Stdio { command: command(block, snapshot)?, env: block.templates("env")? }
        }
        _ => return Err(block.invalid("`from.mcp` takes either a `command` or a `url`", &[])),
    };
    let session =
        block.read("session", "principal, conversation or shared", |value| match fields::word(value)?.as_str() {
            "principal" => Some(SessionScope::Principal),
            "conversation" => Some(SessionScope::Conversation),
            "shared" => Some(SessionScope::Shared),
            _ => None,
        })?;
    let prefers_legacy = block.read("protocol", "auto or legacy", |value| match fields::word(value)?.as_str() {
        "auto" => Some(false),
        "legacy" => Some(true),
        _ => None,
    })? == Some(true);
    let idle_timeout = block.read("idle_timeout", "a duration above zero, such as 30m", |value| {
        parse_duration(&fields::word(value)?).ok().filter(|timeout| !timeout.is_zero())
    })?;
    block.refuse_other_keys("is not a key of this `mcp`, which has `command` and `env`, or `url` and `headers`")?;
    Ok(McpServer { transport, session: session.unwrap_or(SessionScope::Principal), prefers_legacy, idle_timeout })
}

/// `args` follow the `command`, as in a client's own settings.
fn command(block: &mut SourceBlock, snapshot: &Snapshot) -> Result<Vec<String>, Diagnostic> {
    let accepted = "a list of words such as [mcp-server-git, --verbose], since no shell splits it";
    let mut words = block.read("command", accepted, run::command)?.unwrap_or_default();
    let more = block.read("args", "a list of words", |value| value.as_array()?.iter().map(fields::scalar).collect())?;
    words.extend::<Vec<_>>(more.unwrap_or_default());
    words.iter().try_for_each(|word| block.check_template("command", word))?;
    if words[0].starts_with("./") {
        bundled(snapshot, &words[0]).map_err(|missing| block.field.locate(missing, &[]))?;
    }
    Ok(words)
}

/// What the members' workers import. For Python that may be a module's name in place of a file.
fn module(field: &Field, snapshot: &Snapshot) -> Result<Run, Diagnostic> {
    let invalid = |message: String| {
        let hint = "write it as in `from: {python: trips.py}` or `from: {node: tools.ts}`";
        field.locate(Diagnostic::error("invalid-from", message).hint(hint), &[])
    };
    let (language, module) = match field.value {
        Value::String(file) if Language::of(file) == Some(Language::Node) => ("node".into(), Some(file.as_str())),
        Value::String(module) => ("python".into(), Some(module.as_str())),
        Value::Object(block) if block.len() == 1 => {
            block.iter().map(|(key, module)| (keys::fold(key), module.as_str())).next().expect("it has one key")
        }
        _ => return Err(invalid("`from` takes one of `python`, `node`, `mcp` and `openapi`".into())),
    };
    let find = |file: &str| bundled(snapshot, file).map_err(|missing| field.locate(missing, &[]));
    match (language.as_str(), module.map(|module| module.trim().trim_end_matches('/'))) {
        ("python", Some(module)) => {
            let package = find(&format!("{module}/__init__.py"));
            let is_name = !module.ends_with(".py")
                && module
                    .split('.')
                    .all(|part| !part.is_empty() && part.chars().all(|c| c.is_alphanumeric() || c == '_'));
            Ok(Run::Python(package.or_else(|_| if is_name { Ok(module.into()) } else { find(module) })?.into()))
        }
        ("node", Some(file)) => Ok(Run::Node(find(file)?.into())),
        ("python" | "node", None) => Err(invalid(format!("`from.{language}` must be the name of a module's file"))),
        (other, _) => Err(invalid(format!("`{}` is not a key of `from`", clip(other, 80)))),
    }
}
