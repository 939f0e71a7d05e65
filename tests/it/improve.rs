//! `skillgate improve` proposes edits to manifests from the log, and offers only those that help.
