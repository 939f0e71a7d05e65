//! Whole subjects whose tests need the system's programs. Other files keep such tests in a `system` module of their own.

mod dependencies;
mod installers;
mod script_packages;
