//! Prompt skills and `context.complete` ask the models of the configuration.
