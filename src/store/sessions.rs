//! The console's sessions, which every replica shares.
