//! Programs that were not written for a sandbox run in it.
