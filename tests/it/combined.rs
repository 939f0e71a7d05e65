//! The tests that need other programs or downloads, on Postgres.

use crate::support::*;

#[test]
#[ignore = "needs all that the system, sdks, models and postgres runs need; run with `cargo test-combined`"]
fn the_system_sdks_models_and_memory_runs_pass_on_postgres() {
    // `dependencies`, `frameworks`, `mcp::sdks` and the top-level `sdks` are left out, as they spend their time in other programs than the gateway.
    Postgres::start().run_tests(
        "--ignored system:: ::sdks:: models:: memory:: --skip dependencies:: --skip frameworks:: --skip mcp::sdks::",
    );
}
