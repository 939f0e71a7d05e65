//! What the router learns from: `exchanges` reads what happened around a call, and `examples` keeps what was learned.

mod examples;
mod exchanges;

pub use examples::{ExampleChange, ExampleFilter, ExampleStamp, LearnedExample, StoredExample};
#[cfg(test)]
pub use exchanges::ExchangeQuestion;
pub use exchanges::{Exchange, ExchangeCall};
