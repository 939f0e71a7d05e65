//! The shipped deployment files keep data and secrets.
