//! What programs are written against. A snapshot here may grow, but nothing in it may go or change its meaning.
//! The command line and the settings are held to the same rule by their pages, in `manual::generated`.

use crate::support::*;

#[test]
fn the_openapi_document() {
    let mut document = Site::new().start().get("/openapi.json").ok();
    document["info"]["version"].take();
    insta::assert_snapshot!(format!("{document:#}"));
}

#[test]
fn the_manifest_schema() {
    insta::assert_snapshot!(Site::new().cli(&["check", "--schema"]).unwrap());
}
