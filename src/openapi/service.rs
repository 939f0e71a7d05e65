//! What a manifest's `from` says of an OpenAPI service.

use serde_json::{Map, Value};

/// Its texts, but for the name of a file and the `variables`, are templates over `secrets` and `settings`.
#[derive(Debug, Clone)]
pub struct Service {
    pub document: DocumentSource,
    /// Replaces every server that the document names.
    pub url: Option<String>,
    pub headers: Map<String, Value>,
    /// The credential for each security scheme, by the scheme's name.
    pub security: Map<String, Value>,
    /// The values of server variables, in place of their defaults.
    pub variables: Map<String, Value>,
    /// The parameters and body properties that the manifest fills in, and no model sees. Null leaves one out.
    pub arguments: Map<String, Value>,
}

#[derive(Debug, Clone)]
pub enum DocumentSource {
    /// A file of the skill.
    File(String),
    Url(String),
}

impl Service {
    /// Whether requests carry anything from the manifest, which may be a credential.
    pub(super) fn adds_to_requests(&self) -> bool {
        [&self.headers, &self.security, &self.arguments].iter().any(|values| !values.is_empty())
    }
}
