//! Skillgate is an HTTP gateway between AI agents and the skills they call.
//!
//! The product is the `skillgate` binary and its HTTP API; this library offers only the binary's entry point. Its
//! modules stand in layers, and none imports from a layer above its own.

// The ways in.
mod cli;
mod console;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod http;
mod mcp;
mod server;

// A running gateway, and what is asked of it.
mod audit;
mod gateway;
mod quality;
mod reconfigure;
mod tools;

// The call path, and its guards.
mod approval;
mod builtin;
mod call;

// Finding skills, and running them.
mod catalog;
mod embed;
mod executor;
mod route;
mod runtime;

// What is kept and reported, and who may do what.
mod client;
mod files;
mod model;
mod rules;
mod settings;
mod store;
mod telemetry;
mod trust;
mod webhook;

// Skills and their formats.
mod openapi;
mod provider;
mod result;
mod schema;
mod skill;
mod template;

// What all of those share.
mod amount;
mod config;
mod disk;
mod effect;
mod envelope;
mod file_info;
mod hash;
mod json;
mod memory;
mod principal;
mod program;
mod task;
#[cfg(test)]
mod testing;
mod text;
mod usage;
mod yaml;

pub use cli::run;
