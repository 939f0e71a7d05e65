//! How each way into the gateway treats idempotency keys.

use crate::json::JsonText;

#[derive(Default)]
pub enum KeyMode {
    /// A single call over REST. A skill that requires a key does not run without one.
    #[default]
    Enforced,
    /// One of the gateway's own calls. Nothing retries these, so they need no key.
    Optional,
    /// A call over MCP, whose clients need send no key. A possible write that has none is known by its arguments.
    RepeatsRefused {
        /// The id of the invocation that this call repeats on purpose.
        repeat_of: Option<String>,
    },
    /// A pipeline's step or a nested call. Its root's key covers it, and its skill sees a key made from its position.
    Child { position: String },
    /// A call of a turn that has a key. The call's own key is made from the turn's key and its position.
    Turn {
        position: usize,
        /// The fingerprint of all the turn's calls.
        fingerprint: String,
    },
    /// A call of a turn that has no key.
    TurnWithoutKey,
}

impl KeyMode {
    /// Whether a root call may run without a key although its skill requires one.
    pub fn needs_no_key(&self) -> bool {
        matches!(self, Self::Optional | Self::RepeatsRefused { .. })
    }

    /// Picks between the key that was sent beside the arguments and an `idempotency_key` among them. In a turn the
    /// arguments come from a model, so only the turn's own key counts.
    pub fn choose_key(&self, beside: Option<String>, argument: Option<JsonText>) -> Option<String> {
        match (self, beside, argument) {
            (Self::Child { .. } | Self::TurnWithoutKey, ..) => None,
            (Self::Turn { .. }, key, _) | (_, key @ Some(_), _) => key,
            (_, None, key) => {
                let key = key.as_ref()?.view();
                key.as_text().or(key.as_number().map(Into::into)).filter(|key| !key.is_empty()).map(String::from)
            }
        }
    }
}
