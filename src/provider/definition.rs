//! Writes a skill as a tool definition in one provider's format.

use serde_json::{Value, json};

use super::{
    Provider,
    convert::{self, SchemaTarget, StrictUsage},
    describe,
};
use crate::{
    skill::{Idempotency, Kind, Skill},
    text::clip,
};

/// A tool's JSON text in its loose form and, if it has one, its strict form, whose schema the provider enforces while
/// the model writes.
pub struct Definition {
    loose: String,
    strict: Option<(String, StrictUsage)>,
}

/// What is left of a provider's limits on the strict tools of one request. It holds `None` for a provider with no such
/// limits.
pub struct StrictBudget(Option<StrictUsage>);

impl StrictBudget {
    pub fn of(provider: Provider) -> Self {
        Self(match provider {
            Provider::Anthropic | Provider::Bedrock => Some(StrictUsage { tools: 20, optionals: 24, unions: 16 }),
            Provider::Openai
            | Provider::OpenaiResponses
            | Provider::Gemini
            | Provider::GeminiInteractions
            | Provider::Mcp => None,
        })
    }

    /// Takes a tool's usage from the budget, or returns `None` and takes nothing if it does not fit.
    pub(super) fn spend(&mut self, usage: StrictUsage) -> Option<()> {
        if let Some(left) = &mut self.0 {
            *left = StrictUsage {
                tools: left.tools.checked_sub(usage.tools)?,
                optionals: left.optionals.checked_sub(usage.optionals)?,
                unions: left.unions.checked_sub(usage.unions)?,
            };
        }
        Some(())
    }
}

impl Definition {
    /// Writes a skill's definition, or fails with the reason why the provider cannot have this tool.
    pub fn new(provider: Provider, skill: &Skill, description_chars: usize) -> Result<Self, String> {
        let (name, description) = (&skill.tool_name, describe(skill, description_chars));
        let target = match provider {
            Provider::Openai => SchemaTarget::OpenaiChat,
            Provider::OpenaiResponses => SchemaTarget::OpenaiResponses,
            Provider::Anthropic => SchemaTarget::Anthropic,
            Provider::Bedrock => SchemaTarget::Bedrock,
            Provider::Gemini | Provider::GeminiInteractions => SchemaTarget::Gemini,
            Provider::Mcp => return Ok(Self { loose: mcp_tool(skill, &description)?.to_string(), strict: None }),
        };
        let write = |description: &str, schema: &Value, strict: bool| {
            let mut tool = json!({"name": name, "description": description});
            match provider {
                Provider::Anthropic => tool["input_schema"] = schema.clone(),
                Provider::Bedrock => tool["inputSchema"] = json!({"json": schema}),
                Provider::Gemini => tool["parametersJsonSchema"] = schema.clone(),
                Provider::Openai | Provider::OpenaiResponses | Provider::GeminiInteractions | Provider::Mcp => {
                    tool["parameters"] = schema.clone()
                }
            }
            // To the Responses API an absent `strict` means "if possible", and the model then invents values for
            // optional parameters.
            if strict || provider == Provider::OpenaiResponses {
                tool["strict"] = strict.into();
            }
            match (provider, tool) {
                (Provider::Openai, tool) => json!({"type": "function", "function": tool}),
                (Provider::Bedrock, tool) => json!({"toolSpec": tool}),
                (Provider::OpenaiResponses | Provider::GeminiInteractions, Value::Object(mut tool)) => {
                    tool.shift_insert(0, "type".into(), "function".into());
                    tool.into()
                }
                (
                    Provider::OpenaiResponses
                    | Provider::Anthropic
                    | Provider::Gemini
                    | Provider::GeminiInteractions
                    | Provider::Mcp,
                    tool,
                ) => tool,
            }
        };
        let mut schema = convert::loose(skill.parameters.visible(), target)?;
        // The servers that imitate Chat Completions and take less are not the ones that enforce a strict form.
        let for_strict = match target {
            SchemaTarget::OpenaiChat => &convert::loose(skill.parameters.visible(), SchemaTarget::OpenaiResponses)?,
            _ => &schema,
        };
        let strict =
            convert::strict(for_strict, target, skill.parameters.visible()[crate::schema::AS_SENT_KEYWORD] == true);
        let strict = strict.map(|(schema, usage)| (write(&description, &schema, true).to_string(), usage));
        // The strict form keeps its root, since a model that enforces schemas needs `additionalProperties` there.
        let root_note = if provider == Provider::Bedrock { convert::reduce_root(&mut schema) } else { None };
        let description = match root_note.filter(|note| !description.contains(note)) {
            Some(note) => {
                let note = clip(&note, description_chars / 2);
                format!("{}\n{note}", describe(skill, description_chars.saturating_sub(note.chars().count() + 1)))
            }
            None => description,
        };
        Ok(Self { loose: write(&description, &schema, false).to_string(), strict })
    }

    /// Returns the strict form if a budget is given and has room for it, and otherwise the loose form.
    pub fn text(&self, budget: Option<&mut StrictBudget>) -> &str {
        let strict = self.strict.as_ref().zip(budget);
        strict.and_then(|((text, usage), budget)| budget.spend(*usage).map(|()| text)).unwrap_or(&self.loose)
    }
}

fn mcp_tool(skill: &Skill, description: &str) -> Result<Value, String> {
    // A client hands this schema on to whichever provider it uses, and Anthropic's rules are the strictest about keys.
    let input = convert::loose(skill.parameters.visible(), SchemaTarget::Anthropic)?;
    let mut tool =
        json!({"name": skill.tool_name, "title": skill.name, "description": description, "inputSchema": input});
    if let Some(output) = skill.listed_output() {
        tool["outputSchema"] = convert::listed_output(output.schema());
    }
    let is_read = skill.kind == Kind::Read;
    tool["annotations"] = json!({
        "readOnlyHint": is_read,
        "destructiveHint": !is_read,
        "idempotentHint": is_read || matches!(skill.idempotency, Idempotency::By(_)),
        "openWorldHint": skill.permissions.network,
    });
    Ok(tool)
}
