//! Feeds the check in `src/fuzz` that the variable `CHECK` names.
#![no_main]

use skillgate::fuzz::{arguments, converters, manifest, turn};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| match std::env::var("CHECK").as_deref() {
    Ok("manifest") => manifest(bytes),
    Ok("turn") => turn(bytes),
    Ok("arguments") => arguments(bytes),
    Ok("converters") => converters(bytes),
    _ => panic!("set CHECK to manifest, turn, arguments or converters"),
});
