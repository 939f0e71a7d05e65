//! The only module that knows the YAML library.

use serde_json::Value;

#[derive(Debug, thiserror::Error)]
#[error("{}{message}", line.map(|line| format!("line {line}: ")).unwrap_or_default())]
pub struct Error {
    pub line: Option<usize>,
    pub message: String,
}

pub fn decode(bytes: Vec<u8>) -> Result<String, Error> {
    String::from_utf8(bytes)
        .map_err(|_| Error { line: None, message: "the file is not UTF-8; save it as UTF-8".into() })
}

pub fn parse(text: &str, _max_nesting: usize) -> Result<Value, Error> {
    serde_yaml::from_str(text)
        .map_err(|error| Error { line: error.location().map(|at| at.line()), message: error.to_string() })
}
