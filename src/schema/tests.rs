//! Schemas, from what an author writes to what a model reads.
