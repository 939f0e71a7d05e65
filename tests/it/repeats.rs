//! A write with no key, over MCP, does not run again by accident.
