//! `tools/list` and `tools/call`.

use std::sync::Arc;

use rmcp::{
    ErrorData, RoleServer,
    model::{CallToolRequestParams, CallToolResponse, Tool},
    service::RequestContext,
};
use serde_json::{Value, json};

use super::{
    client::{Client, internal},
    elicitation::{Elicitation, Reaction},
    tasks, tool_result,
};
use crate::{
    call::{Call, KeyMode, Origin},
    envelope::{Code, Failure},
    gateway::Gateway,
    json,
    provider::Provider,
    runtime::MCP_KEY_FIELD as KEY_FIELD,
    task::compute,
    telemetry::TraceContext,
};

pub async fn list(gateway: &Gateway, client: &Client) -> Result<Vec<Tool>, ErrorData> {
    let list = client.options.list(gateway, &client.origin, Provider::Mcp).await.map_err(internal)?;
    let mut listed = json::parse(&list.body, json::MAX_NESTING).map_err(internal)?;
    let tools = listed["tools"].as_array_mut().into_iter().flatten().map(|it| tool(gateway, client, it.take()));
    tools.collect::<Result<_, _>>().map_err(internal)
}

/// A listed tool, with the argument that repeats it if it needs one.
fn tool(gateway: &Gateway, client: &Client, mut definition: Value) -> serde_json::Result<Tool> {
    // The schemas go around rmcp's deserializer, which would not read every key as text.
    let [input, output] = ["inputSchema", "outputSchema"]
        .map(|name| definition.get_mut(name).and_then(Value::as_object_mut).map(std::mem::take));
    let (mut tool, mut input) = (serde_json::from_value::<Tool>(definition)?, input.unwrap_or_default());
    if let Some((name, schema)) = gateway.calls.repeat_parameter(&client.origin.caller, &tool.name) {
        input["properties"][name] = schema;
    }
    (tool.input_schema, tool.output_schema) = (input.into(), output.map(Arc::new));
    Ok(tool)
}

pub async fn call(
    gateway: &Gateway,
    request: CallToolRequestParams,
    context: &RequestContext<RoleServer>,
) -> Result<CallToolResponse, ErrorData> {
    let (client, meta) = (Client::of(context)?, |name| context.meta.get(name).and_then(Value::as_str));
    let (key, refusal) = match context.meta.get(KEY_FIELD) {
        None | Some(Value::Null) => (None, None),
        Some(Value::String(key)) => (Some(key.clone()), None),
        Some(_) => (None, Some(Failure::invalid(format!("`_meta[\"{KEY_FIELD}\"]` must be a string.")))),
    };
    let trace = meta("traceparent").and_then(|parent| TraceContext::parse(parent, meta("tracestate")));
    let traced = trace.map(|trace| Arc::new(Origin { trace: Some(trace), ..Origin::clone(&client.origin) }));
    let origin = traced.as_ref().unwrap_or(&client.origin);
    let arguments = std::mem::take(&mut client.call.lock().unwrap().arguments);
    let takes_tasks = client.session.is_modern && context.client_capabilities().is_some_and(|it| it.supports_tasks());
    // A task's result is read from its record, where a sensitive value would be missing.
    let may_be_task = takes_tasks
        && !compute(arguments.size(), || gateway.calls.may_mask_result(&origin.caller, &request.name, &arguments))
            .await;
    let invoke = |origin: Arc<Origin>| {
        let call = Call {
            key: key.clone(),
            refusal: refusal.clone(),
            key_mode: KeyMode::RepeatsRefused { repeat_of: None },
            answer_after: may_be_task.then_some(origin.settings.config.calls.task_after),
            cancellation: Some(client.cancellation.clone()),
            progress: Some(client.progress.clone()),
            ..Call::new(&*request.name, arguments.clone())
        };
        async move { gateway.calls.invoke(&origin, call).await }
    };

    let elicitation = Elicitation { gateway, client, context };
    let answered = elicitation.take_answer(&request).await?;
    let mut envelope = invoke(origin.clone()).await;
    if envelope.code() == Some(Code::ConfirmationRequired) {
        match Box::pin(elicitation.ask(&envelope, answered)).await? {
            Reaction::NeedsInput(request) => return Ok(CallToolResponse::InputRequired(request)),
            Reaction::Decided => {
                // A person may have taken minutes to decide, and a policy or a grant may have changed meanwhile.
                let origin = Origin { settings: gateway.settings.current(), ..Origin::clone(origin) };
                envelope = Box::pin(invoke(origin.into())).await;
            }
            Reaction::StillPending => {}
        }
    }
    drop(arguments);
    // Only an unknown tool is an error of the protocol. When a built-in tool is asked about an unknown skill, that
    // is the tool's own error.
    if let Some(failure) = envelope.error.as_ref().filter(|failure| failure.code == Code::UnknownSkill)
        && !gateway.builtins.has(&request.name)
    {
        return Err(ErrorData::invalid_params(failure.message.clone(), Some(json!(failure.details))));
    } else if may_be_task && let Some(task) = Box::pin(tasks::of_running_call(gateway, client, &envelope)).await {
        return Ok(CallToolResponse::Task(task));
    }
    Ok(tool_result::of(gateway, client, envelope).await?.into())
}
