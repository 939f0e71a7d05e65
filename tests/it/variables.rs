//! The gateway's environment variables.
