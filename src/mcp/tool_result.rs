//! Writes an envelope as the result of a tool, for a call or for a task that has ended.

use rmcp::{ErrorData, model::CallToolResult};

use super::{
    client::{Client, internal},
    message::SetAside,
};
use crate::{
    envelope::Envelope,
    gateway::Gateway,
    http::images::{ImageContents, ImageLoader},
    provider::{self, McpResult, Provider},
    task::compute,
};

/// The result has stand-ins for its structured content and its images, which are set aside for the client's reply.
pub async fn of(gateway: &Gateway, client: &Client, mut envelope: Envelope) -> Result<CallToolResult, ErrorData> {
    let (wants_images, mut contents) = (client.options.images != Some(false), ImageContents::default());
    let mut loader = ImageLoader::new(gateway, &client.origin.caller, Provider::Mcp, wants_images);
    let images = loader.load(&envelope.files, &mut contents).await;
    let working_bytes = provider::text_working_bytes(&envelope);
    gateway.memory.grow(&mut envelope.memory, working_bytes).await;
    let McpResult { structured, others } =
        compute(envelope.size(), || provider::mcp_result(&envelope, &images, client.session.is_modern)).await;
    let mut result: CallToolResult = serde_json::from_str(others.json()).map_err(internal)?;
    let (has_structure, set_aside) = (structured.is_some(), SetAside::new(structured, contents, envelope.memory));
    result.structured_content = has_structure.then(|| set_aside.stand_in.clone());
    result.result_type = CallToolResult::default().result_type;
    client.call.lock().unwrap().result = Some(set_aside);
    Ok(result)
}
