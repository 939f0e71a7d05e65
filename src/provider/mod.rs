//! The formats of model providers, as pure functions: tool definitions for a request, the calls in a model's reply, and
//! the tool results that answer them.

mod answer_format;
mod calls;
mod convert;
mod definition;
mod describe;
mod file_list;
mod image_check;
mod images;
mod results;
mod stop;

pub use answer_format::AnswerFormat;
pub use calls::ToolCall;
use calls::ToolGroup;
pub use convert::without_extensions;
pub use definition::{Definition, StrictBudget};
pub use describe::describe;
pub use file_list::BEFORE_FILE_LIST;
pub use images::{CallImages, Image, ImageBudget, NotShown, is_before_gemini_3};
pub use results::{McpResult, ResultOptions, ResultWriter, mcp_result, text_working_bytes};
use serde::Deserialize;
pub use stop::StopKind;
use utoipa::ToSchema;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, ToSchema, strum::Display, strum::VariantArray)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Provider {
    #[default]
    Openai,
    OpenaiResponses,
    Anthropic,
    Gemini,
    GeminiInteractions,
    Bedrock,
    Mcp,
}

impl Provider {
    /// The most tools in one request, where the provider states a limit.
    pub fn max_tools(self) -> Option<usize> {
        match self {
            Self::Openai => Some(128),
            Self::Gemini => Some(512),
            Self::OpenaiResponses | Self::Anthropic | Self::GeminiInteractions | Self::Bedrock | Self::Mcp => None,
        }
    }

    /// Makes the JSON array of a request's tools from their definitions, each of which is JSON text.
    pub fn tool_array(self, definitions: &[&str]) -> String {
        let tools = definitions.join(",");
        match self {
            Self::Gemini if !definitions.is_empty() => format!(r#"[{{"functionDeclarations":[{tools}]}}]"#),
            Self::Openai
            | Self::OpenaiResponses
            | Self::Anthropic
            | Self::Gemini
            | Self::GeminiInteractions
            | Self::Bedrock
            | Self::Mcp => {
                format!("[{tools}]")
            }
        }
    }
}
