//! The few statements that differ between Postgres and SQLite. `postgres.rs` and `sqlite.rs` each implement them.

mod engine;
mod postgres;
mod sqlite;
mod upsert;

pub use engine::Dialect;
pub(super) use postgres::IS_NUMBERED_BY_THIS_POSTGRES;
pub use upsert::IfRecorded;
