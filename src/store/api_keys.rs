//! API keys, stored hashed.
