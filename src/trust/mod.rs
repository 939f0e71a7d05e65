//! Who is calling, and what callers and skills may do and see.

mod authenticator;
mod caller;
mod grants;
pub mod keys;
mod loopback;
mod mask;
mod mirror;
mod oidc;
mod rate_limits;

pub use authenticator::Authenticator;
pub use caller::{Caller, DEFAULT_PROJECT, Role, Scope};
pub use grants::Grants;
pub use loopback::{Sender, is_known_origin, is_loopback};
pub use mask::{Mask, Spared};
pub use rate_limits::RateLimits;
