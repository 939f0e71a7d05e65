//! Tests through HTTP and the command line, on the real binary with real databases and real skills.
//!
//! They use SQLite, or a fresh database on the server that `TEST_DATABASE_URL` names.
//!
//! A test that needs more than Python is ignored, and has the name of its run as a module in its path: `system`,
//! `postgres`, `models`, `sdks`, `browser`, `memory` or `combined`. `cargo test-NAME` runs those. `docs/testing.md` has the
//! details.

#[macro_use]
mod support;

mod agent;
mod approvals;
mod arguments;
mod attach;
mod audit;
mod bad_input;
mod cache;
mod callers;
mod calls;
mod cancel;
mod check;
mod cli;
mod clock;
mod collections;
mod combined;
mod console;
mod console_deployed;
mod costly_validation;
mod credentials;
mod deployment;
mod doubt;
mod end_users;
mod entities;
mod erasure;
mod eval;
mod events;
mod files;
mod forwarded_keys;
mod frameworks;
mod full_disk;
mod gate;
mod groups;
mod http_skills;
mod images;
mod import;
mod injection;
mod insight;
mod instructions;
mod key_lookups;
mod keys;
mod layers;
mod libraries;
mod loading;
mod lost_state;
mod masking;
mod mcp;
mod mcp_servers;
mod memory;
mod migrate;
mod mounts;
mod nested;
mod oidc;
mod open_gateway;
mod openapi;
mod ordinary_programs;
mod overload;
mod pins;
mod pipelines;
mod postgres;
mod progress;
mod repeats;
mod reserved_keys;
mod results;
mod routing;
mod rules;
mod runtimes;
mod samples;
mod sandbox;
mod scripts;
mod sdks;
mod secrets;
mod secrets_at_import;
mod shared_workers;
mod stored;
mod stored_once;
mod surface;
mod system;
mod telemetry;
mod tools;
mod turns;
mod typed_files;
mod values;
mod variables;
mod webhooks;
mod worker_limits;
mod workers;
