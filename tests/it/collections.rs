//! The functions of a module, served as skills.
//!
//! Describing a Python function takes pydantic, which the gateway installs, so these tests need the network.

mod system;
