//! Idempotency keys and fingerprints, as HMACs, so that no stored value helps to guess a masked argument.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex},
};

use anyhow::{Context, ensure};
use hmac::{Hmac, KeyInit, Mac};
use serde_json::{Map, Value};
use sha2::Sha256;

use super::Origin;
use crate::{
    config::Config,
    envelope::{Code, Failure},
    store::{Key, Store},
};

/// The name of the key among a call's arguments.
pub const ARGUMENT: &str = "idempotency_key";
pub const MAX_CHARS: usize = 255;

pub struct Keys {
    mac: Hmac<Sha256>,
    /// The keys that calls on this replica are about to claim or have claimed.
    held: Arc<Mutex<HashSet<String>>>,
}

impl Keys {
    /// Under another HMAC key no stored idempotency key would be found, and a retried write would run again. So the
    /// database remembers the key it was first used with: a generated one itself, a configured one by its HMAC.
    pub async fn load(config: &Config, store: &Store) -> anyhow::Result<Self> {
        let configured = config.fingerprint_key.as_ref().map(|key| key.expose());
        let first = match configured {
            Some(key) => format!("configured:{}", Self::new(key).hmac(|mac| mac.text("fingerprint_key"))),
            None => {
                let mut random = [0; 32];
                getrandom::fill(&mut random).context("cannot generate a fingerprint key")?;
                format!("generated:{}", hex::encode(random))
            }
        };
        let stored = store.shared_value("fingerprint_key", &first).await?;
        let generated = stored.strip_prefix("generated:");
        let key = configured
            .or(generated)
            .context("this database was first used with a `fingerprint_key`; set the same one")?;
        ensure!(
            stored == first || generated == Some(key),
            "`fingerprint_key` is not the key that this database was first used with, so stored idempotency keys would \
             be forgotten; {}",
            if generated.is_some() { "leave it unset" } else { "set the original" }
        );
        Ok(Self::new(key))
    }

    fn new(key: &str) -> Self {
        Self { mac: Hmac::new_from_slice(key.as_bytes()).expect("HMAC takes any key"), held: Arc::default() }
    }

    pub fn hmac(&self, write: impl FnOnce(&mut Input) -> &mut Input) -> String {
        hex::encode(self.digest(write))
    }

    pub fn digest(&self, write: impl FnOnce(&mut Input) -> &mut Input) -> [u8; 32] {
        let mut input = Input(self.mac.clone());
        write(&mut input);
        input.0.finalize().into_bytes().into()
    }

    /// Stands for who is asking: the caller, its project and the end user.
    pub fn principal(&self, Origin { caller, on_behalf_of, .. }: &Origin) -> String {
        let user = Value::from(on_behalf_of.as_deref());
        self.hmac(|mac| mac.text("principal").text(&caller.name).text(&caller.project).value(&user))
    }

    /// The key of a write whose client sends none, from its normalized arguments.
    pub fn of_arguments(&self, origin: &Origin, skill: &str, arguments: &Value) -> Key {
        let (principal, conversation) = (self.principal(origin), Value::from(origin.conversation_id.as_deref()));
        let id = self.hmac(|mac| mac.text("repeat").text(&principal).value(&conversation).text(skill).value(arguments));
        Key { fingerprint: id.clone(), id }
    }

    /// A key that the caller sent, for one call or for a whole turn.
    pub fn sent(&self, caller: &str, key: &str, fingerprint: String) -> Key {
        Key { id: self.hmac(|mac| mac.text("sent").text(caller).text(key)), fingerprint }
    }

    /// The key of one call of a turn.
    pub fn at_position(&self, turn: &Key, position: usize) -> Key {
        let id = self.hmac(|mac| mac.text("position").text(&turn.id).text(&position.to_string()));
        Key { id, fingerprint: turn.fingerprint.clone() }
    }

    /// The key of a skill with `idempotency: {by: [...]}`, from its normalized arguments.
    pub fn business(&self, project: &str, skill: &str, by: &[String], arguments: &Value) -> Result<Key, Failure> {
        let values: Vec<_> = by.iter().map(|name| &arguments[name]).collect();
        if values.iter().all(|value| value.is_null()) {
            // Otherwise every such call would count as a repeat of the first.
            let message = format!("`{}` must be given, because it identifies this operation.", by.join("` or `"));
            return Err(Failure::new(Code::InvalidArguments, message)
                .with("violations", Vec::<Value>::new())
                .with("missing", by));
        }
        Ok(Key {
            id: self.hmac(|mac| {
                values.iter().fold(mac.text("business").text(project).text(skill), |mac, value| mac.identifier(value))
            }),
            fingerprint: self.hmac(|mac| mac.text("business").value(arguments)),
        })
    }

    /// `None` if another call on this replica has the key. That spares repeats a place in the skill's queue.
    pub fn hold(&self, key: &Key) -> Option<Hold> {
        let is_new = self.held.lock().unwrap().insert(key.id.clone());
        is_new.then(|| Hold { held: self.held.clone(), id: key.id.clone() })
    }
}

pub struct Hold {
    held: Arc<Mutex<HashSet<String>>>,
    id: String,
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.held.lock().unwrap().remove(&self.id);
    }
}

/// The input of an HMAC. Every part carries its length, so that no two sequences of parts give the same bytes.
/// Stored keys depend on this encoding: it can never change.
pub struct Input(Hmac<Sha256>);

impl Input {
    pub fn text(&mut self, text: &str) -> &mut Self {
        self.tag(b's', text.len()).0.update(text.as_bytes());
        self
    }

    /// The same for any order of an object's keys, and for `5`, `5.0` and `5.00`, which clients rewrite freely.
    pub fn value(&mut self, value: &Value) -> &mut Self {
        match value {
            Value::Null => self.tag(b'0', 0),
            Value::Bool(truth) => self.tag(b'b', usize::from(*truth)),
            Value::String(text) => self.text(text),
            Value::Number(number) => self.tag(b'n', 0).text(without_trailing_zeros(number.as_str())),
            Value::Array(items) => items.iter().fold(self.tag(b'a', items.len()), Self::value),
            Value::Object(fields) => self.object(fields),
        }
    }

    /// The same for `81` and `"81"`, which name one order where the schema takes either.
    fn identifier(&mut self, value: &Value) -> &mut Self {
        match value {
            Value::Number(number) => self.text(without_trailing_zeros(number.as_str())),
            other => self.value(other),
        }
    }

    pub fn object(&mut self, fields: &Map<String, Value>) -> &mut Self {
        let mut fields: Vec<_> = fields.iter().collect();
        fields.sort_unstable_by_key(|(name, _)| *name);
        fields.iter().fold(self.tag(b'o', fields.len()), |input, (name, value)| input.text(name).value(value))
    }

    fn tag(&mut self, kind: u8, length: usize) -> &mut Self {
        self.0.update(&[kind]);
        self.0.update(&(length as u64).to_be_bytes());
        self
    }
}

fn without_trailing_zeros(digits: &str) -> &str {
    let is_decimal = digits.contains('.') && !digits.contains(['e', 'E']);
    if is_decimal { digits.trim_end_matches('0').trim_end_matches('.') } else { digits }
}

pub fn check(key: &str) -> Result<(), Failure> {
    if key.trim().is_empty() || key.chars().nth(MAX_CHARS).is_some() {
        let message = format!("An idempotency key must have 1 to {MAX_CHARS} characters. A UUID works well.");
        return Err(Failure::invalid(message));
    }
    Ok(())
}

pub fn required(skill: &str) -> Failure {
    let message = format!(
        "`{skill}` needs an idempotency key, so that a retry cannot run it twice. Send an `Idempotency-Key` header \
         with a new unique value, and the same value again when you retry."
    );
    Failure::new(Code::IdempotencyKeyRequired, message)
}

pub fn reused() -> Failure {
    let message = "This idempotency key was already used for another skill, other arguments or another user. \
                   Repeat the first request exactly to get its result, or use a new key for a new request.";
    Failure::new(Code::IdempotencyKeyReused, message)
}

pub fn business_conflict(names: &[String]) -> Failure {
    let names = names.join("` and `");
    let message = format!(
        "This was already called for the same `{names}` with other arguments, and does not run twice. Tell the user."
    );
    Failure::new(Code::IdempotencyKeyReused, message)
}

/// For a key that has outlived the record of its write, or its own fingerprint.
pub fn spent() -> Failure {
    let message = "This has been done already, and does not run twice. Its result cannot be replayed. Tell the user.";
    Failure::new(Code::RepeatedCall, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fingerprint(json: &str) -> String {
        Keys::new("key").hmac(|mac| mac.value(&serde_json::from_str(json).unwrap()))
    }

    #[test]
    fn key_order_and_trailing_zeros_do_not_count() {
        assert_eq!(
            fingerprint(r#"{"a":[{"x":1.50,"y":100.0}],"b":2}"#),
            fingerprint(r#"{"b":2,"a":[{"y":100,"x":1.5}]}"#)
        );
    }

    #[test]
    fn different_values_differ() {
        let values = r#"1 10 "1" [1] [[],1] [[1]] ["a","b"] ["ab"] {"a":"b"} null false 1.0e10 1.0e1
                        18446744073709551617 18446744073709551616"#;
        assert_eq!(values.split_whitespace().map(fingerprint).collect::<HashSet<_>>().len(), 15);
    }
}
