//! The functions of a module, served as skills.
