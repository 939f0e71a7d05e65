//! A worker has its secrets as variables from its start, where SDKs look for them.

use crate::support::*;

const SDK: &str = r#"
    import os
    KEY = os.environ["KEY"]
    assert KEY.startswith("sk-"), f"{KEY} is not a key"
    def run(params): return [len(KEY), os.getpid(), "OTHER" in os.environ, KEY]
"#;

fn with_key(value: &str) -> Site {
    let site = Site::new();
    let grant = |name: &str| json!({"name": name, "file": site.path("key"), "skills": "*"});
    site.write("key", value).set(json!({"secrets": [grant("KEY"), grant("OTHER")]}));
    site.manifest("sdk", "readonly: true\nsecrets: [KEY]").file("sdk/run.py", SDK);
    site
}

#[test]
fn a_rotated_secret_reaches_new_calls_and_ends_the_old_workers() {
    let site = with_key("sk-first");
    let gateway = site.start();
    let first = gateway.run("sdk").data();
    assert_eq!(first, json!([8, first[1], false, "***"]));
    assert_eq!(gateway.run("sdk").data(), first);

    site.write("key", "sk-the-second");
    eventually("the new key is used", || gateway.run("sdk").data()[0] == 13);
    eventually("the old worker has ended", || !is_running(&first[1]));
}

#[test]
fn a_failed_import_shows_no_secret_and_names_one_that_is_missing() {
    let gateway = with_key("a-wrong-value").start();
    has!(gateway.skill("sdk")["diagnostics"], [{"message": "AssertionError: *** is not a key"}]);

    let site = with_key("");
    let gateway = site.start();
    says!(gateway.skill("sdk")["diagnostics"][0], "secret-missing");
    site.write("key", "sk-late");
    gateway.until("sdk", "ready");
}

#[test]
fn a_secret_that_no_variable_can_hold_still_comes_in_the_context() {
    let site = with_key(&"k".repeat(200_000));
    let gateway = site.python("sdk", "secrets: [KEY]", "return len(context.secrets['KEY'])").start();
    assert_eq!(gateway.run("sdk").data(), json!(200_000));
}
