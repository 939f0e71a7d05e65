//! The build script, which makes cargo rebuild the crate when a migration changes.

fn main() {
    // `sqlx::migrate!` embeds these files, and cargo cannot see that a new one was added.
    println!("cargo:rerun-if-changed=migrations");
}
