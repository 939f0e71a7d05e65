//! Decides who is calling, and what callers and skills may do and see: authentication, rate limits, secrets and
//! masking.

mod authenticator;
mod caller;
mod grants;
pub mod keys;
mod loopback;
mod mask;
mod oauth;
mod oidc;
mod proxy;
mod rate_limits;
mod refreshed;
mod secret_value;
mod user_credentials;

pub use authenticator::{Authenticator, ConfiguredCredentials};
pub use caller::{Caller, DEFAULT_PROJECT, Role, Scope};
pub use grants::{Grants, SkillSecrets};
pub use loopback::{Sender, is_known_origin};
pub use mask::{Mask, MaskExemption, MaskLength};
pub use oauth::UsedTokens;
pub use proxy::ProxyVariables;
pub use rate_limits::RateLimits;
pub use secret_value::SecretValue;
