//! A step of the wall clock ends no live lease and reorders no log.
