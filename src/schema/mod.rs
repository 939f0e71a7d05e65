//! A skill's JSON Schemas: normalizing and validating arguments, and checking output.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::envelope::Failure;

/// One change that normalization made. It holds no argument's value, since that may be sensitive.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Repair {
    /// A JSON pointer into the arguments.
    pub path: String,
    pub rule: String,
}

/// Something wrong with a schema itself.
#[derive(Debug)]
pub struct Flaw {
    /// A JSON pointer into the schema.
    pub pointer: String,
    pub message: String,
    pub hint: String,
}

/// Turns what a model sent (an object, JSON text, nothing) into an object.
pub fn decode(sent: Value, max_nesting: usize, repairs: &mut Vec<Repair>) -> Result<Map<String, Value>, Failure> {
    todo!()
}

#[derive(Debug)]
pub struct Parameters {}

impl Parameters {
    /// Also returns the flaws that only deserve a warning.
    pub fn compile(schema: Value) -> Result<(Self, Vec<Flaw>), Flaw> {
        todo!()
    }

    /// The schema as a model may see it: no hidden properties, and no `idempotency_key`.
    pub fn visible(&self) -> &Value {
        todo!()
    }

    /// Whether the root object has this property.
    pub fn declares(&self, name: &str) -> bool {
        todo!()
    }

    /// Normalizes, then validates. The result is an object. A declared `idempotency_key` is neither required nor
    /// checked, since the call path fills it in afterwards.
    pub fn accept(
        &self,
        arguments: Map<String, Value>,
        max_nesting: usize,
        repairs: &mut Vec<Repair>,
    ) -> Result<Value, Failure> {
        todo!()
    }

    /// The names of `x-sensitive` properties at any depth, with the aliases that providers see.
    pub fn sensitive_names(&self) -> &[String] {
        todo!()
    }

    /// Replaces `x-sensitive` values with `***` in arguments, normalized or not, and returns the text of each
    /// scalar that it replaced.
    pub fn mask(&self, arguments: &mut Value) -> Vec<String> {
        todo!()
    }
}

#[derive(Debug)]
pub struct Output {}

impl Output {
    pub fn compile(schema: Value) -> Result<Self, Flaw> {
        todo!()
    }

    pub fn schema(&self) -> &Value {
        todo!()
    }

    /// Fails with `invalid_output`.
    pub fn check(&self, data: &Value) -> Result<(), Failure> {
        todo!()
    }
}
