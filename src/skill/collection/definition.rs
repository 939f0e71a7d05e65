//! What an MCP server says of a tool, or an OpenAPI document of an operation, and the member that this describes.

use std::{collections::HashSet, sync::Arc};

use serde_json::{Value, json};

use super::described::DescribedFunction;
use crate::{
    hash,
    json::{JsonText, JsonView},
    openapi::{Operation, Service},
    schema::{AS_SENT_KEYWORD, tree},
    skill::{McpServer, MirroredArgument, RemoteTarget, Run},
};

const HEADER_KEYWORD: &str = "x-mcp-header";
/// The fields of a tool that decide anything. The others, such as its icons, may change without a review.
const TOOL_FIELDS: [&str; 6] = ["title", "description", "inputSchema", "outputSchema", "annotations", "execution"];

/// It is kept in the source's own words, so that a new version of the gateway does not take it for changed.
#[derive(Debug, Clone, PartialEq)]
pub struct Definition {
    pub name: String,
    pub json: JsonText,
}

impl Definition {
    /// It is `None` for a tool with no name that could be stored.
    pub fn of_tool(tool: JsonView) -> Option<Self> {
        let name = tool
            .field("name")
            .as_text()
            .filter(|it| (1..=512).contains(&it.len()) && !it.contains(char::is_control))?;
        let fields = TOOL_FIELDS.into_iter().map(|key| (key, tool.field(key))).filter(|(_, value)| !value.is_null());
        Some(Self { name: name.into(), json: JsonText::object(fields) })
    }

    pub fn digest(&self) -> String {
        hash::short(format!("{} {}", self.name, self.json.json()), 8)
    }

    /// Whether a tool's hints, or an operation's method, say that it only reads. It is `None` if they say nothing.
    pub fn claims_to_read(&self) -> Option<bool> {
        let hint = |name| self.json.view().field("annotations").field(name).as_bool();
        match self.json.view().field("method").as_text() {
            Some(method) => Some(Operation::is_read(&method)),
            None if hint("destructiveHint") == Some(true) => Some(false),
            None => hint("readOnlyHint"),
        }
    }

    /// `run` is that of the collection.
    pub fn describe(&self, run: &Run) -> DescribedFunction {
        let definition = self.json.view().to_value();
        let described = match run {
            Run::Mcp(server) => self.describe_tool(definition, server),
            Run::OpenApi(service) => describe_operation(&definition, service),
            _ => unreachable!("only these sources give definitions"),
        };
        let undescribable = |problem| {
            let hint = Some("correct that, or leave it out of `expose`".into());
            DescribedFunction { problem: Some(problem), hint, ..DescribedFunction::default() }
        };
        let described = described.unwrap_or_else(undescribable);
        DescribedFunction { name: self.name.clone(), is_public: true, digest: self.digest(), ..described }
    }

    fn describe_tool(&self, tool: Value, server: &McpServer) -> Result<DescribedFunction, String> {
        if let Some(problem) = tool["problem"].as_str() {
            return Err(problem.into());
        } else if tool["execution"]["taskSupport"] == "required" {
            return Err("it runs only as an MCP task, and the gateway starts none".into());
        }
        let mut parameters = tool.get("inputSchema").filter(|it| it.is_object()).cloned().unwrap_or(json!({}));
        let mirrored = if server.is_local() { Vec::new() } else { mirrored_arguments(&parameters)? };
        // Without a `type`, a manifest's short style could take the schema for a mapping of parameters.
        (parameters["type"], parameters[AS_SENT_KEYWORD]) = ("object".into(), true.into());
        let texts = [&tool["description"], &tool["title"], &tool["annotations"]["title"]];
        Ok(DescribedFunction {
            description: texts.into_iter().filter_map(Value::as_str).find(|it| !it.trim().is_empty()).map(String::from),
            parameters: Some(parameters),
            output: tool.get("outputSchema").cloned(),
            // Nobody has checked a server's word that a tool only reads, and a read is retried.
            readonly: self.claims_to_read().filter(|reads| !reads),
            target: Some(RemoteTarget::Tool(mirrored.into())),
            ..DescribedFunction::default()
        })
    }
}

fn describe_operation(excerpt: &Value, service: &Service) -> Result<DescribedFunction, String> {
    let described = Operation::read(excerpt, service)?;
    Ok(DescribedFunction {
        description: Some(described.description),
        parameters: Some(described.parameters),
        readonly: Some(Operation::is_read(&described.operation.method)),
        tags: described.tags,
        target: Some(RemoteTarget::Operation(Arc::new(described.operation))),
        ..DescribedFunction::default()
    })
}

/// Reads `x-mcp-header`. The protocol has a client refuse a tool that misuses it.
fn mirrored_arguments(schema: &Value) -> Result<Vec<MirroredArgument>, String> {
    let (mut found, mut pending, mut names) = (Vec::new(), vec![(Vec::new(), schema)], HashSet::new());
    while let Some((path, next)) = pending.pop() {
        for (name, property) in next["properties"].as_object().into_iter().flatten() {
            let path = [&path[..], std::slice::from_ref(name)].concat();
            let is_usable = |header: &&str| {
                let is_scalar = ["number", "object", "array"].iter().all(|it| property["type"] != *it);
                is_scalar && header.parse::<axum::http::HeaderName>().is_ok() && names.insert(header.to_lowercase())
            };
            let header = property[HEADER_KEYWORD].as_str().filter(is_usable);
            found.extend(header.map(|header| MirroredArgument { path: path.clone(), header: header.into() }));
            pending.push((path, property));
        }
    }
    let marked = tree::descendants(schema).into_iter().filter(|it| it.get(HEADER_KEYWORD).is_some()).count();
    if marked == found.len() { Ok(found) } else { Err(format!("its `{HEADER_KEYWORD}` breaks the protocol's rules")) }
}
