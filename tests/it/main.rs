//! Tests through HTTP and the command line, on the real binary with real databases and real skills.
//!
//! They use SQLite, or a fresh database on the server that `TEST_DATABASE_URL` names. `postgres` runs them all again on
//! a server of its own.

#[macro_use]
mod support;

mod agent;
mod approvals;
mod arguments;
mod audit;
mod bad_input;
mod cache;
mod callers;
mod calls;
mod check;
mod cli;
mod clock;
mod console;
mod dependencies;
mod deployment;
mod doubt;
mod eval;
mod faults;
mod forwarded_keys;
mod gate;
mod groups;
mod http_skills;
mod injection;
mod insight;
mod installers;
mod instructions;
mod keys;
mod layers;
mod loading;
mod lost_state;
mod masking;
mod mcp;
mod mounts;
mod nested;
mod oidc;
mod open_gateway;
mod overload;
mod pipelines;
mod postgres;
mod postgres_urls;
mod repeats;
mod replicas;
mod reserved_keys;
mod results;
mod routing;
mod runtimes;
mod samples;
mod sandbox;
mod sdks;
mod secrets;
mod stored;
mod surface;
mod telemetry;
mod tools;
mod turns;
mod variables;
mod workers;
