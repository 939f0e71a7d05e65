//! What programs are written against. A snapshot here may grow, but nothing in it may go or change its meaning.

use crate::support::*;

#[test]
fn the_openapi_document() {
    let mut document = Site::new().start().get("/openapi.json").ok();
    document["info"]["version"].take();
    insta::assert_snapshot!(format!("{document:#}"));
}

#[test]
fn the_command_line() {
    fn help(site: &Site, words: &[&str]) -> String {
        let output = site.command().env_clear().args(words).arg("--help").output().unwrap();
        let own = String::from_utf8(output.stdout).unwrap();
        let listed = own.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
        let commands = listed.filter_map(|line| line.split_whitespace().next()).filter(|name| *name != "help");
        let below: String = commands.map(|name| help(site, &[words, &[name]].concat())).collect();
        format!("$ skillgate {}\n{own}\n{below}", [words, &["--help"]].concat().join(" "))
    }
    insta::assert_snapshot!(help(&Site::new(), &[]));
}

#[test]
fn the_settings_and_their_defaults() {
    let defaults = fs::read_to_string(format!("{ROOT}/config/skillgate.yaml")).unwrap();
    let is_setting = |line: &&str| !line.trim().is_empty() && !line.trim().starts_with('#');
    // The keys of a list's entries stand only in its examples.
    let is_example = |line: &&str| line.trim().starts_with("#   ") && line.contains(": ");
    let lines: Vec<_> = defaults.lines().filter(|line| is_setting(line) || is_example(line)).collect();
    insta::assert_snapshot!(lines.join("\n"));
}

#[test]
fn the_manifest_schema() {
    insta::assert_snapshot!(Site::new().cli(&["check", "--schema"]).unwrap());
}
