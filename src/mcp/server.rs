//! Answers MCP's requests.

use std::sync::{Arc, Mutex};

use axum::http::request::Parts;
use rmcp::{
    ErrorData, RoleServer, ServerHandler,
    model::{
        CacheScope, CallToolRequestParams, CallToolResponse, CallToolResult, Implementation, ListToolsResult,
        PaginatedRequestParams, ProtocolVersion, ServerCapabilities, ServerConfig, SubscriptionFilter, Tool,
    },
    service::{RequestContext, SubscriptionContext},
};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::message::SetAside;
use crate::{
    call::{Call, KeyMode, Origin},
    envelope::{Code, Failure},
    gateway::Gateway,
    http::{
        images::{ImageContents, ImageLoader},
        tools::ToolsQuery,
    },
    json::{self, JsonText},
    provider::{self, McpResult, Provider},
    runtime::MCP_KEY_FIELD as KEY_FIELD,
    task::compute,
    telemetry::TraceContext,
};

/// How long a client may cache the list of tools. An edit may take that long to go live anyway.
const LIST_TTL_MS: u64 = 2000;

pub struct Server(pub Arc<Gateway>);

/// What the HTTP request says of its sender.
#[derive(Clone)]
pub struct Client {
    pub origin: Arc<Origin>,
    pub options: ToolsQuery,
    /// This is behind a lock so that the call can change it, because rmcp shares a request only by reference.
    pub call: Arc<Mutex<CallContent>>,
}

/// The parts of a `tools/call` that go around rmcp.
pub struct CallContent {
    pub arguments: JsonText,
    pub result: Option<SetAside>,
}

impl Server {
    /// A listed tool, with the argument that repeats it if it needs one.
    fn tool(&self, mut definition: Value) -> serde_json::Result<Tool> {
        // The schemas go around rmcp's deserializer, which would not read every key as text.
        let [input, output] = ["inputSchema", "outputSchema"]
            .map(|name| definition.get_mut(name).and_then(Value::as_object_mut).map(std::mem::take));
        let (mut tool, mut input) = (serde_json::from_value::<Tool>(definition)?, input.unwrap_or_default());
        if let Some((name, schema)) = self.0.calls.repeat_parameter(&tool.name) {
            input["properties"][name] = schema;
        }
        (tool.input_schema, tool.output_schema) = (input.into(), output.map(Arc::new));
        Ok(tool)
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        let capabilities = ServerCapabilities::builder().enable_tools().enable_tool_list_changed().build();
        ServerConfig::new(capabilities).with_server_info(Implementation::new("skillgate", env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        context: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let Client { origin, options, .. } = client(&context)?;
        let list = options.list(&self.0, origin, Provider::Mcp).await.map_err(internal)?;
        let mut listed = json::parse(&list.body, json::MAX_NESTING).map_err(internal)?;
        let tools = listed["tools"].as_array_mut().into_iter().flatten().map(|tool| self.tool(tool.take()));
        let tools = tools.collect::<Result<_, _>>().map_err(internal)?;
        Ok(ListToolsResult::with_all_items(tools).with_ttl_ms(LIST_TTL_MS).with_cache_scope(CacheScope::Private))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let (key, refusal) = match context.meta.get(KEY_FIELD) {
            None | Some(Value::Null) => (None, None),
            Some(Value::String(key)) => (Some(key.clone()), None),
            Some(_) => (None, Some(Failure::invalid(format!("`_meta[\"{KEY_FIELD}\"]` must be a string.")))),
        };
        let arguments = std::mem::take(&mut client(&context)?.call.lock().unwrap().arguments);
        let call = Call {
            key,
            refusal,
            key_mode: KeyMode::RepeatsRefused { repeat_of: None },
            ..Call::new(&*request.name, arguments)
        };
        let (origin, meta) = (&client(&context)?.origin, |name| context.meta.get(name).and_then(Value::as_str));
        let trace = meta("traceparent").and_then(|parent| TraceContext::parse(parent, meta("tracestate")));
        let traced = trace.map(|trace| Arc::new(Origin { trace: Some(trace), ..Origin::clone(origin) }));
        let mut envelope = self.0.calls.invoke(traced.as_ref().unwrap_or(origin), call).await;
        // Only an unknown tool is an error of the protocol. When a built-in tool is asked about an unknown skill, that
        // is the tool's own error.
        if let Some(failure) = envelope.error.as_ref().filter(|failure| failure.code == Code::UnknownSkill)
            && !self.0.builtins.has(&request.name)
        {
            return Err(ErrorData::invalid_params(failure.message.clone(), Some(json!(failure.details))));
        }
        let any_json = context.protocol_version().is_some_and(|version| version >= ProtocolVersion::V_2026_07_28);
        let (wants_images, mut contents) = (client(&context)?.options.images != Some(false), ImageContents::default());
        let mut loader = ImageLoader::new(&self.0, &origin.caller, Provider::Mcp, wants_images);
        let images = loader.load(&envelope.files, &mut contents).await;
        let working_bytes = provider::text_working_bytes(&envelope);
        self.0.memory.grow(&mut envelope.memory, working_bytes).await;
        let McpResult { structured, others } =
            compute(envelope.size(), || provider::mcp_result(&envelope, &images, any_json)).await;
        let mut result: CallToolResult = serde_json::from_str(others.json()).map_err(internal)?;
        let (has_structure, set_aside) = (structured.is_some(), SetAside::new(structured, contents, envelope.memory));
        result.structured_content = has_structure.then(|| set_aside.stand_in.clone());
        result.result_type = CallToolResult::default().result_type;
        client(&context)?.call.lock().unwrap().result = Some(set_aside);
        Ok(result.into())
    }

    fn accepted_subscription_filter(&self, requested: &SubscriptionFilter) -> Option<SubscriptionFilter> {
        Some(requested.clone())
    }

    async fn listen(&self, context: SubscriptionContext) -> Result<(), ErrorData> {
        let mut changes = Changes::new(&self.0);
        let notify = async {
            while changes.next().await {
                // Sending fails for a client that did not ask for this notice.
                _ = context.sink().notify_tool_list_changed().await;
            }
        };
        tokio::select! {
            () = notify => {}
            () = context.cancelled() => {}
        }
        Ok(())
    }
}

/// Watches for changes to the skills that serve, which MCP clients are told of.
pub struct Changes {
    gateway: Arc<Gateway>,
    swaps: watch::Receiver<()>,
    revisions: Vec<String>,
}

impl Changes {
    pub fn new(gateway: &Arc<Gateway>) -> Self {
        Self { swaps: gateway.loader.changes(), revisions: revisions(gateway), gateway: gateway.clone() }
    }

    /// Waits for the next change. It returns false once the gateway is stopping.
    pub async fn next(&mut self) -> bool {
        while let Some(Ok(())) = self.gateway.stopping.run_until_cancelled(self.swaps.changed()).await {
            let now = revisions(&self.gateway);
            if std::mem::replace(&mut self.revisions, now) != self.revisions {
                return true;
            }
        }
        false
    }
}

fn revisions(gateway: &Gateway) -> Vec<String> {
    gateway.loader.catalog().serving().map(|skill| skill.revision.clone()).collect()
}

fn client(context: &RequestContext<RoleServer>) -> Result<&Client, ErrorData> {
    let client = context.extensions.get::<Parts>().and_then(|parts| parts.extensions.get());
    client.ok_or_else(|| internal("the request has no caller"))
}

fn internal(error: impl ToString) -> ErrorData {
    ErrorData::internal_error(error.to_string(), None)
}
