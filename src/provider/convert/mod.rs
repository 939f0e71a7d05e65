//! Rewrites a skill's schema as one that a provider accepts. The result only guides the model: arguments are always
//! validated against the original, so a rewrite may loosen a rule, and says in the description what it took out.
//!
//! `flatten` reduces the schema's structure, `loose` keeps the keywords that the provider accepts, and `strict` narrows
//! that form to one that the provider can enforce.

mod flatten;
mod keywords;
mod loose;
mod merge;
mod output;
mod pattern;
mod strict;
#[cfg(test)]
mod tests;

pub use keywords::without_extensions;
pub use loose::{loose, reduce_root};
pub use output::{TEXT_FIELD, listed_output};
pub use strict::{StrictUsage, strict};

/// Whose rules a converted schema must obey.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum SchemaTarget {
    /// OpenAI's rules, and those of the servers that imitate its Chat Completions.
    OpenaiChat,
    OpenaiResponses,
    Anthropic,
    /// Anthropic's rules, and Amazon Nova's, which takes no definitions at the root.
    Bedrock,
    Gemini,
}

impl SchemaTarget {
    fn is_openai(self) -> bool {
        matches!(self, Self::OpenaiChat | Self::OpenaiResponses)
    }

    fn is_anthropic(self) -> bool {
        matches!(self, Self::Anthropic | Self::Bedrock)
    }

    fn follows_references(self) -> bool {
        !matches!(self, Self::Bedrock | Self::Gemini)
    }
}
