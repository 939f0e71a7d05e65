//! The scripts of packages that were written for other agents.
