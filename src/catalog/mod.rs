//! The skills that are live, and the loader that keeps them in step with the mounts.
//!
//! A *source* is one directory or YAML file under a root. Reading it gives a list of skills, and each of those has
//! its own status and its own last good revision. An edit reaches callers in these steps:
//!
//! 1. `scanner` polls the `roots`, and each poll is a `scan` that finds the sources.
//! 2. A `source` whose files changed is copied to a snapshot and read. A collection then lists its members, and one
//!    whose source is remote goes on doing so (`pins`).
//! 3. Each of its skills is prepared (`skill_state`), and must then pass `promotion` to replace its last good revision.
//! 4. `names` settles conflicts between skills, and `switchboard` disables and pins them as admins have said. That gives
//!    the entries of a new immutable `Catalog` (`view`).
//! 5. `reconcile` publishes that catalog, and `revision_sync` records it in the store.
//!
//! `state` runs steps 2 to 4 and does no I/O: it asks for that through the trait in `stages`.

mod accept;
pub mod access;
mod collections;
mod difference;
mod git;
mod held_definition;
mod job;
mod layout;
mod libraries;
mod links;
mod listing;
mod loader;
mod location;
mod mount;
mod names;
mod pins;
mod promotion;
mod reconcile;
mod recorded;
mod revision;
mod revision_sync;
mod roots;
mod scan;
mod scanner;
mod skill_state;
mod snapshots;
mod source;
mod stage_io;
mod stages;
mod stamped;
mod state;
mod switch_sync;
mod switchboard;
mod switching;
#[cfg(test)]
mod tests;
mod view;

pub use accept::accept;
pub use difference::Change;
pub use held_definition::{HeldDefinition, digest_of_all};
pub use loader::Loader;
pub use promotion::Gate;
pub use switching::Switching;
pub use view::{Catalog, CatalogEntry, EntrySwitches, Problem, Status};
