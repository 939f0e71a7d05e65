//! The tokens that models have read and written for a call.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The fields of `Tokens`, which a budget's `sum` may read.
pub const TOKEN_FIELDS: [&str; 3] = ["input_tokens", "output_tokens", "total_tokens"];
/// What to tell someone who has tried to write a budget of tokens in another way.
pub const HOW_TO_BUDGET: &str =
    "to count tokens, write `sum: usage.total_tokens`; `usage` also has `input_tokens` and `output_tokens`";
/// English prose takes about one token for this many bytes.
const BYTES_PER_TOKEN: usize = 4;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Tokens {
    /// Those that the provider had cached count too.
    pub input_tokens: u64,
    /// Reasoning counts too.
    pub output_tokens: u64,
    pub total_tokens: u64,
}

/// What a call has itself asked of models. Its steps and nested calls have records of their own.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Usage {
    /// As the endpoints reported them.
    #[serde(flatten)]
    pub tokens: Tokens,
    /// A guess at the further tokens of requests that got no count, as after a timeout. Budgets are charged with it.
    pub estimated_tokens: u64,
    /// The requests that a model has answered or may have worked on. A repair is one more.
    pub requests: u32,
    /// Their models, as the configuration names them.
    pub models: Vec<String>,
    /// The budgets that the tokens were charged to. Absent when there are none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub budgets: Vec<String>,
}

/// What one request has cost.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum TokenCount {
    Reported(Tokens),
    Estimated(Tokens),
}

impl Tokens {
    /// Each count is capped, so that no sum of them overflows whatever an endpoint reports.
    pub fn new(input: u64, output: u64) -> Self {
        let [input_tokens, output_tokens] = [input, output].map(|count| count.min(u32::MAX.into()));
        Self { input_tokens, output_tokens, total_tokens: input_tokens + output_tokens }
    }

    pub fn estimate(input_bytes: usize, output_bytes: usize) -> Self {
        Self::new(input_bytes.div_ceil(BYTES_PER_TOKEN) as u64, output_bytes.div_ceil(BYTES_PER_TOKEN) as u64)
    }
}

impl TokenCount {
    pub fn tokens(self) -> Tokens {
        let (Self::Reported(tokens) | Self::Estimated(tokens)) = self;
        tokens
    }
}

impl Usage {
    pub fn add(&mut self, model: &str, count: TokenCount) {
        match count {
            TokenCount::Reported(tokens) => {
                self.tokens.input_tokens += tokens.input_tokens;
                self.tokens.output_tokens += tokens.output_tokens;
                self.tokens.total_tokens += tokens.total_tokens;
            }
            TokenCount::Estimated(tokens) => self.estimated_tokens += tokens.total_tokens,
        }
        self.requests += 1;
        if !self.models.iter().any(|known| known == model) {
            self.models.push(model.into());
        }
    }
}
