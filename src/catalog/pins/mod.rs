//! Keeps what a remote source says from reaching a model unreviewed.
//!
//! A source's first list is *pinned* in the store. From then on each member serves with its pin, and a definition that is
//! new or differs is *held* until an admin accepts it. `follower` keeps asking the source, `offers` has the answers,
//! and `members` compares them with the pins.

mod follower;
mod members;
mod offers;

pub use follower::Follower;
pub use members::{pinned_collection, recorded_members};
