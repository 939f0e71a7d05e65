//! Turns a Postgres URL into a connection, by libpq's rules.
//!
//! sqlx reads URLs by rules of its own, and logs what it does not understand, so it never sees the user's. No error
//! here quotes the URL, since a password that was not percent-encoded can end up in any part of it.

mod authorities;
mod parameters;
pub mod passfile;
mod servers;
mod tls;
mod tunnel;
pub mod url;

pub use servers::Servers;
