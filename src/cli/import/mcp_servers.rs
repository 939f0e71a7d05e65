//! Drafts a collection for each server in the settings of an MCP client.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::{draft::Draft, local_command, server_paths, trial::Trial};
use crate::{config::Config, json::first_non_null, template::text_of};

/// Editors allow comments in these files, and people paste them with the rest.
pub fn without_comments(bytes: &[u8]) -> Vec<u8> {
    let pattern = regex::bytes::Regex::new(r#"("(?:[^"\\\n]|\\.)*")|(?:^|\s|\x{FEFF})(?://.*|(?s:/\*.*?\*/))"#)
        .expect("the pattern is valid");
    pattern.replace_all(bytes, b"$1").into()
}

/// The servers by their keys, under any of the names that clients give to the block, or with none around them.
pub fn find(settings: &Value) -> Vec<(&str, &Value)> {
    let block = ["/mcpServers", "/servers", "/mcp/servers", "/mcp", ""]
        .iter()
        .find_map(|path| settings.pointer(path)?.as_object());
    let is_server = |server: &Value| !first_non_null(server, &["command", "url", "serverUrl", "httpUrl"]).is_null();
    let servers = block.into_iter().flatten().filter(|(_, server)| is_server(server));
    servers.map(|(key, server)| (key.as_str(), server)).collect()
}

/// A server that gives no list here may well give one where the gateway runs, so it is written all the same.
pub async fn import(name: &str, server: &Value, config: &Config) -> Result<Draft> {
    let mut draft = draft(name, server)?;
    match Trial::start(&draft, config)?.definitions().await {
        Ok(tools) => draft.expose_tools(&tools),
        Err(error) => draft.notes.push(format!("Its tools could not be listed, so `expose` has \"*\": {error:#}")),
    }
    Ok(draft)
}

pub fn draft(name: &str, server: &Value) -> Result<Draft> {
    let mut draft = Draft::new(name)?;
    let as_text = |value: &Value| text_of(crate::json::JsonText::of(value).view());
    let mut words: Vec<_> = match &server["command"] {
        Value::String(line) if server["args"].is_null() => line.split_whitespace().map(String::from).collect(),
        Value::Null => Vec::new(),
        command => crate::json::one_or_many(command).iter().map(as_text).collect(),
    };
    words.extend(server["args"].as_array().into_iter().flatten().map(as_text));
    let mut headers = server["headers"].as_object().cloned().unwrap_or_default();
    let url = first_non_null(server, &["url", "serverUrl", "httpUrl"]).as_str().map(String::from);
    let variables = first_non_null(server, &["env", "environment"]).as_object().into_iter().flatten();
    let variables: BTreeMap<_, _> = variables.map(|(name, value)| (name.clone(), as_text(value))).collect();
    match url.or_else(|| bridged_url(&words, &mut headers)) {
        Some(url) => {
            ensure!(server["type"] != "sse", "it uses the old SSE transport; import its Streamable HTTP URL instead");
            draft.secrets.placeholders = variables;
            draft.from.insert("url".into(), draft.secrets.url(&url).into());
            draft.add_headers(&headers);
        }
        None if words.is_empty() => bail!("it has neither a `command` nor a `url`"),
        None => {
            let dir = server_paths::resolve(server["cwd"].as_str().unwrap_or_default(), Path::new(""));
            let command = local_command::adapt(words, dir.as_ref(), &mut draft)?;
            variables.keys().try_for_each(|name| local_command::check_variable(name, &draft))?;
            let mut env = Map::new();
            for (name, value) in &variables {
                let template = draft.secrets.variable(name, value);
                draft.notes.extend(server_paths::note_on_variable(name, value).filter(|_| template == *value));
                env.insert(name.clone(), template.into());
            }
            // This official server would keep its graph among its installed files, which are read-only here.
            if command[0] == "@modelcontextprotocol/server-memory" {
                env.entry("MEMORY_FILE_PATH").or_insert("{{ context.data_dir }}/memory.jsonl".into());
            }
            draft.from.insert("command".into(), command.into());
            draft.from.extend((!env.is_empty()).then(|| ("env".into(), env.into())));
        }
    }
    draft.from = Map::from_iter([("mcp".into(), json!(draft.from))]);
    Ok(draft)
}

/// `mcp-remote` is a bridge for clients that cannot reach a URL, and the gateway can.
fn bridged_url(words: &[String], headers: &mut Map<String, Value>) -> Option<String> {
    let bridge = words.iter().position(|word| word.split('@').next() == Some("mcp-remote"))?;
    let stated = words.windows(2).filter(|pair| pair[0] == "--header").filter_map(|pair| pair[1].split_once(':'));
    headers.extend(stated.map(|(name, value)| (name.trim().into(), value.trim().into())));
    words[bridge..].iter().find(|word| word.contains("://")).cloned()
}
