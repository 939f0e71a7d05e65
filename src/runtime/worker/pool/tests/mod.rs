//! Tests of the scheduler, with numbers for workers and a clock that the test moves.

mod properties;
mod scenarios;
mod shared_workers;
mod simulation;
