pub use super::process::reaper::Reaper as Warden; // TEMPORARY-ALIAS
