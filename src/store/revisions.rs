//! Revisions, their snapshots, and what each replica serves.
