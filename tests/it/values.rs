//! The values and exceptions of existing code, as a model gets them.
