//! Code that several skills import from the mount.
