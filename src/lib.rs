//! Skillgate is an HTTP gateway between AI agents and the skills they call.
//!
//! The product is the `skillgate` binary and its HTTP API; this library offers only the binary's entry point.

mod approval;
mod catalog;
mod config;
mod envelope;
mod json;
mod provider;
mod result;
mod runtime;
mod schema;
mod search;
mod skill;
mod store;
mod template;
mod text;
mod trust;
mod yaml;
