//! What a collection's source says of one member, whether it is a function, an MCP tool or an OpenAPI operation.

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{
    schema::OutputSchema,
    skill::{RemoteTarget, keys::ManifestKey},
};

/// A worker sends this for each function of its module. The fields that it does not send come from a definition.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct DescribedFunction {
    pub name: String,
    /// Whether a glob serves it. An exact name also serves a private function, or one that was only imported.
    pub(super) is_public: bool,
    pub(super) file: Option<String>,
    pub(super) line: Option<usize>,
    pub(super) description: Option<String>,
    pub(super) parameters: Option<Value>,
    pub(super) output: Option<Value>,
    pub(super) is_async: bool,
    pub(super) takes_context: bool,
    pub(super) warnings: Vec<String>,
    /// Why the function cannot be described, if it cannot.
    pub(super) problem: Option<String>,
    pub(super) hint: Option<String>,
    #[serde(skip)]
    pub(super) readonly: Option<bool>,
    #[serde(skip)]
    pub(super) tags: Vec<String>,
    #[serde(skip)]
    pub(super) target: Option<RemoteTarget>,
    /// The hash of the definition, which can change while the collection's files stay the same.
    #[serde(skip)]
    pub(super) digest: String,
}

impl DescribedFunction {
    /// What the source says, as manifest keys. Those that the manifest states for every member are left out, except
    /// for the description, and for the word that it writes.
    pub(super) fn keys(&self, is_stated: impl Fn(ManifestKey) -> bool) -> Value {
        // Most code has no need of `output`, so a return type with no usable schema does not keep it from serving.
        let output = self.output.clone().filter(|schema| OutputSchema::compile(schema.clone()).is_ok());
        let yielding = [
            (ManifestKey::Parameters, self.parameters.clone()),
            (ManifestKey::Output, output),
            (ManifestKey::Tags, (!self.tags.is_empty()).then(|| self.tags.clone().into())),
            (ManifestKey::Readonly, self.readonly.map(Value::from)),
        ];
        let is_kept = |key| !is_stated(key) || key == ManifestKey::Readonly && self.readonly == Some(false);
        let kept = yielding.into_iter().filter(|(key, _)| is_kept(*key));
        let all = kept.chain([(ManifestKey::Description, self.description.clone().map(Value::from))]);
        all.filter_map(|(key, value)| Some((key.as_str().to_owned(), value?))).collect::<Map<_, _>>().into()
    }
}
