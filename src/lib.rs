//! Skillgate is an HTTP gateway between AI agents and the skills they call.
//!
//! The product is the `skillgate` binary and its HTTP API; this library offers only the binary's entry point.

mod approval;
mod audit;
mod builtin;
mod call;
mod catalog;
mod cli;
mod client;
mod config;
mod console;
mod embed;
mod envelope;
mod gateway;
mod http;
mod json;
mod mcp;
mod provider;
mod quality;
mod resolve;
mod result;
mod route;
mod runtime;
mod schema;
mod server;
mod skill;
mod store;
mod telemetry;
mod template;
#[cfg(test)]
mod testing;
mod text;
mod tools;
mod trust;
mod yaml;

pub use cli::run;
