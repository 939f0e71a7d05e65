//! A Postgres URL means what it means to libpq, or is refused.
