//! One skill as one provider's tool.

use serde_json::{Value, json};

use super::{
    Provider,
    convert::{self, Target, Usage},
    describe,
};
use crate::skill::{Idempotency, Kind, Skill};

/// A tool's JSON text, in its ordinary form and, if it has one, its strict form.
pub struct Definition {
    loose: String,
    strict: Option<(String, Usage)>,
}

/// What is left of a provider's limits on the strict tools of one request.
pub struct StrictBudget(Option<Usage>);

impl StrictBudget {
    pub fn of(provider: Provider) -> Self {
        let is_limited = matches!(provider, Provider::Anthropic | Provider::Bedrock);
        Self(is_limited.then_some(Usage { tools: 20, optionals: 24, unions: 16 }))
    }

    fn spend(&mut self, usage: Usage) -> Option<()> {
        if let Some(left) = &mut self.0 {
            *left = Usage {
                tools: left.tools.checked_sub(usage.tools)?,
                optionals: left.optionals.checked_sub(usage.optionals)?,
                unions: left.unions.checked_sub(usage.unions)?,
            };
        }
        Some(())
    }
}

impl Definition {
    /// Fails with the reason why the provider cannot have this tool.
    pub fn new(provider: Provider, skill: &Skill, description_chars: usize) -> Result<Self, String> {
        let (name, description) = (&skill.tool_name, describe(skill, description_chars));
        let target = match provider {
            Provider::Openai | Provider::OpenaiResponses => Target::Openai,
            Provider::Anthropic | Provider::Bedrock => Target::Anthropic,
            Provider::Gemini => Target::Gemini,
            Provider::Mcp => return Ok(Self { loose: mcp(skill, &description).to_string(), strict: None }),
        };
        let write = |schema: &Value, strict: bool| {
            let mut tool = json!({"name": name, "description": description});
            match provider {
                Provider::Anthropic => tool["input_schema"] = schema.clone(),
                Provider::Bedrock => tool["inputSchema"] = json!({"json": schema}),
                Provider::Gemini => tool["parametersJsonSchema"] = schema.clone(),
                _ => tool["parameters"] = schema.clone(),
            }
            // To the Responses API an absent `strict` means "if possible", and the model then invents optionals.
            if strict || provider == Provider::OpenaiResponses {
                tool["strict"] = strict.into();
            }
            match (provider, tool) {
                (Provider::Openai, tool) => json!({"type": "function", "function": tool}),
                (Provider::Bedrock, tool) => json!({"toolSpec": tool}),
                (Provider::OpenaiResponses, Value::Object(mut tool)) => {
                    tool.shift_insert(0, "type".into(), "function".into());
                    tool.into()
                }
                (_, tool) => tool,
            }
        };
        let schema = convert::loose(skill.parameters.visible(), target)?;
        let strict = convert::strict(&schema, target).map(|(schema, usage)| (write(&schema, true).to_string(), usage));
        Ok(Self { loose: write(&schema, false).to_string(), strict })
    }

    /// The strict form, if there is a budget and it has room.
    pub fn text(&self, budget: Option<&mut StrictBudget>) -> &str {
        let strict = self.strict.as_ref().zip(budget);
        strict.and_then(|((text, usage), budget)| budget.spend(*usage).map(|()| text)).unwrap_or(&self.loose)
    }
}

fn mcp(skill: &Skill, description: &str) -> Value {
    let mut input = convert::without_extensions(skill.parameters.visible());
    if input.get("properties").is_none() {
        input["properties"] = json!({});
    }
    let mut tool =
        json!({"name": skill.tool_name, "title": skill.name, "description": description, "inputSchema": input});
    // Revisions before 2026-07-28 allow only objects.
    if let Some(output) = skill.output.as_ref().filter(|output| output.schema()["type"] == "object") {
        tool["outputSchema"] = convert::without_extensions(output.schema());
    }
    let is_read = skill.kind == Kind::Read;
    tool["annotations"] = json!({
        "readOnlyHint": is_read,
        "destructiveHint": !is_read,
        "idempotentHint": is_read || matches!(skill.idempotency, Idempotency::By(_)),
        "openWorldHint": skill.permissions.network,
    });
    tool
}
