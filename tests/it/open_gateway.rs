//! A gateway with no keys serves the person at the machine, and none of its own skills.
