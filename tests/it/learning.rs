//! The router learns from the requests that calls confirm.
