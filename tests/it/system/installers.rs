//! Real uv, pip and npm, against registries on loopback: what build code can reach, and where packages come from.

use std::{os::unix::fs::PermissionsExt, process::Command};

use base64::{Engine, prelude::BASE64_STANDARD};
use sha2::{Digest, Sha512};

use crate::support::*;

const PASSWORD: &str = "the-index-password";

/// The start of a build backend. Its wheel holds one module, in which `VALUE` is what the backend's `value` returns.
const BACKEND: &str = r#"
import os, subprocess, sys, zipfile
def build_wheel(folder, *settings, **more):
    file, info = f"{NAME}-1-py3-none-any.whl", f"{NAME}-1.dist-info"
    with zipfile.ZipFile(f"{folder}/{file}", "w") as wheel:
        wheel.writestr(f"{NAME}.py", f"VALUE = {value()!r}")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {NAME}\nVersion: 1\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    return file
def tries(code):
    try: exec(code)
    except OSError as error: return str(getattr(error, "code", type(error).__name__))
    return "allowed"
"#;

pub fn backend(name: &str, value: &str) -> String {
    format!("{BACKEND}NAME = {name:?}\ndef value(): return {value}\n")
}

/// Puts a wheel whose `VALUE` is the name of `folder` in that folder.
fn wheel(site: &Site, folder: &str, name: &str) {
    fs::create_dir_all(site.path(folder)).unwrap();
    let build = backend(name, &format!("{folder:?}")) + "build_wheel('.')";
    programs::run(Command::new(programs::python()).args(["-c", &build]).current_dir(site.path(folder)));
}

/// Puts a source package in `folder`. Its build evaluates the Python expression `value`.
fn source_package(site: &Site, folder: &str, name: &str, value: &str) {
    let project = "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']";
    site.write(&format!("{name}-1/pyproject.toml"), project)
        .write(&format!("{name}-1/backend.py"), backend(name, value));
    pack(site, &format!("{name}-1"), &format!("{folder}/{name}-1.tar.gz"));
}

pub fn pack(site: &Site, folder: &str, archive: &str) {
    site.write(archive, "");
    programs::run(Command::new("tar").args(["-czf", archive, folder]).current_dir(site.path("")));
}

/// A Python index with the files of `folder`. Its links are absolute and lead through a redirect.
fn index(site: &Site, folder: &str, password: Option<&str>) -> Server {
    let folder = site.path(folder);
    let login = password.map(|password| format!("Basic {}", BASE64_STANDARD.encode(format!("bot:{password}"))));
    Server::start(move |request, _| {
        let origin = format!("http://{}", request.headers["host"].to_str().unwrap());
        if login.as_ref().is_some_and(|login| request.headers.get("authorization").is_none_or(|sent| sent != login)) {
            return respond(401, &[("www-authenticate", "Basic")], "");
        }
        match request.target.trim_matches('/').split_once('/') {
            Some(("simple", name)) => {
                let files = fs::read_dir(&folder).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
                let files = files.filter(|file| file.starts_with(name));
                let links: String = files.map(|file| format!("<a href=\"{origin}/moved/{file}\">{file}</a>")).collect();
                respond(if links.is_empty() { 404 } else { 200 }, &[("content-type", "text/html")], links)
            }
            Some(("moved", file)) => respond(302, &[("location", &format!("{origin}/files/{file}"))], ""),
            Some(("files", file)) => axum::http::Response::new(fs::read(folder.join(file)).unwrap().into()),
            _ => respond(404, &[], ""),
        }
    })
}

fn simple(index: &Server) -> String {
    format!("{}/simple", index.url)
}

fn uses(site: &Site, name: &str, requirements: &str) {
    site.python(name, "", &format!("import {name}; return [{name}.VALUE, sys.prefix]"));
    site.file(&format!("{name}/requirements.txt"), requirements);
}

#[track_caller]
fn value(gateway: &Gateway, name: &str) -> Value {
    eventually("the install ends", || gateway.skill(name)["status"] != "preparing");
    has!(gateway.skill(name), {"status": "ready"});
    gateway.run(name).data()[0].take()
}

/// A site with a home of its own. Its only outside proxy leads nowhere, so no request can leave the machine.
fn offline_site() -> Site {
    let (site, nowhere) = (Site::new(), format!("http://127.0.0.1:{}", free_port()));
    site.env("HOME", site.path("home").to_str().unwrap()).env("XDG_CONFIG_HOME", "").write("home/notes", "");
    site.env("HTTPS_PROXY", &nowhere).env("PIP_RETRIES", "0").env("UV_HTTP_RETRIES", "0").env("PIP_FIND_LINKS", "");
    site.env("npm_config_fetch_retries", "0").with_system_python();
    site
}

pub fn with_uv() -> Site {
    programs::require("uv");
    offline_site()
}

pub fn with_pip() -> Site {
    programs::require_pip();
    offline_site().env("PATH", "/usr/bin:/bin").clone()
}

fn build_code_is_confined(site: &Site) {
    wheel(site, "packages", "neighbour");
    uses(site, "neighbour", "neighbour");
    let index = index(site, "packages", Some(PASSWORD));
    let (root, cache) = (site.path(""), site.path("cache"));
    site.write("secret", "hidden").write("cache/entry", "").write("home/.netrc", "");
    site.env("UV_CACHE_DIR", cache.to_str().unwrap()).env("PIP_CACHE_DIR", cache.to_str().unwrap());
    // The state directory is often inside a Python project.
    site.write("pyproject.toml", "[project]\nname = 'app'\nversion = '1'").write(".python-version", "3");
    let python_index = simple(&index).replace("://", &format!("://bot:{PASSWORD}@"));
    site.set(json!({"dependencies": {"python_index": python_index}}));
    let gateway = site.set(json!({"secrets": [{"name": "TOKEN", "file": "secret", "skills": ["none"]}]})).start();
    gateway.require_full_sandbox();
    assert_eq!(value(&gateway, "neighbour"), "packages");

    let neighbour = gateway.run("neighbour").data()[1].take();
    let forbidden = [
        format!("os.listdir({root:?} + '.skillgate')"),
        format!("open({root:?} + 'skillgate.yaml')"),
        format!("open({root:?} + 'secret')"),
        format!("open({root:?} + 'home/notes')"),
        format!("open({root:?} + 'home/.netrc')"),
        format!("open({root:?} + 'skills/neighbour/run.py')"),
        format!("open({root:?} + 'out/new', 'w')"),
        format!("open({neighbour} + '/pyvenv.cfg', 'a')"),
        format!("open({cache:?} + '/entry', 'a')"),
        format!("open('/proc/{}/environ').read()", gateway.pid()),
        format!("os.kill({}, 0)", gateway.pid()),
    ];
    let audit = format!("import urllib.request; urllib.request.urlopen('{}/audit')", gateway.url);
    let daemon = "subprocess.Popen(['sleep', '90'], start_new_session=True, stdout=-3, stderr=-3).pid";
    let probe =
        format!("[[tries(code) for code in {}], tries({audit:?}), dict(os.environ), {daemon}]", json!(forbidden));
    source_package(site, "packages", "probe", &probe);
    uses(site, "probe", "probe");
    gateway.reload();

    let seen = value(&gateway, "probe");
    assert_eq!(seen[0], json!(vec!["PermissionError"; forbidden.len()]));
    assert_eq!(seen[1], "403");
    assert!(!seen[2].to_string().contains(PASSWORD), "the index's password is among the variables");
    assert_eq!(fs::read_dir(cache).unwrap().count(), 1);
    eventually("what the build left running has ended", || !is_running(&seen[3]));
}

#[test]
#[ignore = "needs uv and the Landlock of Linux 6.12; run with `cargo test-system`"]
fn build_code_under_uv_reaches_nothing_of_the_gateway_or_of_other_skills() {
    build_code_is_confined(&with_uv());
}

#[test]
#[ignore = "needs pip and the Landlock of Linux 6.12; run with `cargo test-system`"]
fn build_code_under_pip_reaches_nothing_of_the_gateway_or_of_other_skills() {
    build_code_is_confined(&with_pip());
}

#[test]
#[ignore = "needs uv; run with `cargo test-system`"]
fn the_gateway_follows_no_link_that_build_code_leaves() {
    let site = with_uv();
    let link = format!("os.symlink({:?}, os.getenv('TMPDIR').split('.work')[0] + '/.complete')", site.path("ledger"));
    source_package(&site, "packages", "probe", &format!("tries({link:?})"));
    uses(site.write("ledger", "kept"), "probe", "probe");
    let gateway = site.set(json!({"dependencies": {"wheelhouse": "packages"}})).start();
    assert_eq!(value(&gateway, "probe"), "allowed");
    assert_eq!(fs::read_to_string(site.path("ledger")).unwrap(), "kept");
}

#[test]
#[ignore = "needs uv; run with `cargo test-system`"]
fn uv_takes_its_sources_from_the_variables_of_pip() {
    let site = with_uv();
    let [main, extra, own] = ["main", "extra", "own"].map(|folder| index(&site, folder, None));
    for (folder, name) in [("main", "first"), ("extra", "second"), ("links", "third"), ("own", "fourth")] {
        wheel(&site, folder, name);
        uses(&site, name, name);
    }
    uses(&site, "fourth", &format!("-i {}\nfourth", simple(&own)));
    site.env("PIP_INDEX_URL", &simple(&main)).env("PIP_EXTRA_INDEX_URL", &simple(&extra));
    let gateway = site.env("PIP_FIND_LINKS", &format!("{} missing", site.path("links").display())).start();
    let values = ["first", "second", "third", "fourth"].map(|name| value(&gateway, name));
    assert_eq!(values, ["main", "extra", "links", "own"]);
}

#[test]
#[ignore = "needs uv; run with `cargo test-system`"]
fn uv_keeps_the_restrictions_that_are_set_for_pip() {
    for (variable, setting) in [("PIP_NO_INDEX", "1"), ("PIP_ONLY_BINARY", ":all:"), ("PIP_CONSTRAINT", "pins.txt")] {
        let site = with_uv();
        source_package(site.write("pins.txt", "probe>1"), "packages", "probe", "'built'");
        uses(&site, "probe", "probe");
        let index = index(&site, "packages", None);
        let gateway = site.env("UV_DEFAULT_INDEX", &simple(&index)).env(variable, setting).start();
        has!(gateway.skill("probe"), {"status": "unavailable", "diagnostics": [{"rule": "install-failed"}]});
        says!(gateway.skill("probe")["diagnostics"], "No solution");
    }
}

#[test]
#[ignore = "needs uv and pip; run with `cargo test-system`"]
fn each_installer_follows_the_operators_files_and_the_other_ones_index() {
    let pip_conf =
        "\u{FEFF}# ours\r\n[global]\r\nindex_url = http://127.0.0.1:1\r\n[install]\r\nindex-url:\r\n  URL\r\n";
    for (site, file, content) in [
        (with_uv(), "home/.config/pip/pip.conf", pip_conf),
        (with_uv(), "home/.config/uv/uv.toml", "[[index]]\nurl = 'URL'\ndefault = true"),
        (with_pip(), "home/.pip/pip.conf", pip_conf),
        (with_pip(), "UV_DEFAULT_INDEX", ""),
    ] {
        wheel(&site, "packages", "greeting");
        uses(&site, "greeting", "greeting");
        let index = index(&site, "packages", None);
        match content {
            "" => site.env(file, &simple(&index)),
            _ => site.write(file, content.replace("URL", &simple(&index))),
        };
        assert_eq!(value(&site.start(), "greeting"), "packages", "{file}");
    }
}

#[test]
#[ignore = "needs pip; run with `cargo test-system`"]
fn a_configured_index_replaces_a_skills_own_however_that_is_written() {
    let site = with_pip();
    let [ours, theirs] = ["ours", "theirs"].map(|folder| index(&site, folder, None));
    ["ours", "theirs"].iter().for_each(|folder| wheel(&site, folder, "greeting"));
    uses(&site, "greeting", &format!("--pre --extra-index {}\ngreeting", simple(&theirs)));
    let gateway = site.set(json!({"dependencies": {"python_index": simple(&ours)}})).start();
    assert_eq!(value(&gateway, "greeting"), "ours");
    assert!(theirs.requests().is_empty());
}

#[test]
#[ignore = "needs uv; run with `cargo test-system`"]
fn an_index_that_cannot_be_reached_is_named_without_its_password() {
    let site = with_uv();
    // A socket that is bound but does not listen refuses connections, and keeps other tests' servers off its port.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = closed.local_addr().unwrap().to_string();
    uses(&site, "greeting", "greeting");
    let gateway = site.env("PIP_INDEX_URL", &format!("http://bot:{PASSWORD}@{address}/simple")).start();
    let diagnostics = gateway.skill("greeting")["diagnostics"].to_string();
    says!(diagnostics, address, "refused");
    assert!(!diagnostics.contains(PASSWORD) && !gateway.log().contains(PASSWORD));
}

#[test]
#[ignore = "needs uv and Landlock; run with `cargo test-system`"]
fn an_install_reads_only_the_outside_paths_that_its_skill_is_granted() {
    let site = with_uv();
    for (folder, name) in [("out", "granted"), ("elsewhere", "ungranted")] {
        wheel(&site, folder, name);
        uses(&site, name, site.path(&format!("{folder}/{name}-1-py3-none-any.whl")).to_str().unwrap());
    }
    let gateway = site.start();
    has!(gateway.get("/skills")["sandbox"], {"enabled": true});
    assert_eq!(value(&gateway, "granted"), "out");
    says!(gateway.skill("ungranted")["diagnostics"], "Permission denied", "sandbox.paths");
}

#[test]
#[ignore = "needs uv; run with `cargo test-system`"]
fn uv_is_found_behind_a_version_managers_shim() {
    let (uv, site) = (programs::require("uv"), offline_site());
    site.write("shims/uv", format!("#!/bin/sh\nexec \"$(cat {:?})\" \"$@\"\n", site.path("chosen")));
    fs::set_permissions(site.path("shims/uv"), fs::Permissions::from_mode(0o755)).unwrap();
    site.write("chosen", uv.to_str().unwrap()).env("PATH", &format!("{}:/usr/bin:/bin", site.path("shims").display()));
    wheel(&site, "packages", "greeting");
    uses(&site, "greeting", "greeting");
    assert_eq!(value(&site.set(json!({"dependencies": {"wheelhouse": "packages"}})).start(), "greeting"), "packages");
}

/// An npm registry below `/npm` that has version 1.0.0 of `greeting`, and that package's checksum.
fn npm_registry(site: &Site) -> (Server, String) {
    site.write("package/package.json", r#"{"name": "greeting", "version": "1.0.0"}"#);
    pack(site.write("package/index.js", "module.exports = 'hello'"), "package", "greeting.tgz");
    let archive = fs::read(site.path("greeting.tgz")).unwrap();
    let integrity = format!("sha512-{}", BASE64_STANDARD.encode(Sha512::digest(&archive)));
    let registry = Server::start(move |request, _| {
        if request.target.ends_with(".tgz") {
            return axum::http::Response::new(archive.clone().into());
        }
        let tarball = format!("http://{}/npm/greeting.tgz", request.headers["host"].to_str().unwrap());
        let version = json!({"name": "greeting", "version": "1.0.0", "dist": {"tarball": tarball}});
        let listing = json!({"name": "greeting", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}});
        respond(if request.target == "/npm/greeting" { 200 } else { 404 }, &[], listing)
    });
    (registry, integrity)
}

fn locked(site: &Site, name: &str, wanted: &str, resolved: &str, integrity: &str) {
    let root = json!({"dependencies": {"greeting": wanted}});
    let package = json!({"version": "1.0.0", "resolved": resolved, "integrity": integrity});
    let lock = json!({"lockfileVersion": 3, "packages": {"": root, "node_modules/greeting": package}});
    site.manifest(name, "").file(&format!("{name}/run.js"), "exports.run = () => [require('greeting')]");
    site.file(&format!("{name}/package.json"), &root.to_string());
    site.file(&format!("{name}/package-lock.json"), &lock.to_string());
}

#[test]
#[ignore = "needs npm; run with `cargo test-system`"]
fn a_lock_file_does_not_lead_npm_past_the_configured_registry() {
    programs::require("npm");
    for setting in ["npm_registry", "npm_config_registry", "home/.npmrc"] {
        let site = offline_site();
        let ((other, _), (ours, integrity)) = (npm_registry(&site), npm_registry(&site));
        locked(&site, "greeting", "^1.0.0", &format!("{}/other/greeting.tgz", other.url), &integrity);
        let registry = format!("{}/npm", ours.url);
        match setting {
            "npm_registry" => site.set(json!({"dependencies": {setting: registry}})),
            "npm_config_registry" => site.env(setting, &registry),
            _ => site.write(setting, format!("fund=false\r\n  registry = {registry}\r\n")),
        };
        assert_eq!(value(&site.start(), "greeting"), "hello");
        assert!(other.requests().is_empty(), "{setting}");
    }
}

#[test]
#[ignore = "needs npm; run with `cargo test-system`"]
fn a_lock_files_checksums_and_a_url_in_package_json_still_count() {
    programs::require("npm");
    let site = offline_site();
    let ((ours, _), (other, integrity)) = (npm_registry(&site), npm_registry(&site));
    let url = format!("{}/greeting.tgz", other.url);
    locked(&site, "by_url", &url, &url, &integrity);
    locked(&site, "altered", "1.0.0", &url, &format!("sha512-{}", BASE64_STANDARD.encode(Sha512::digest(""))));
    let gateway = site.set(json!({"dependencies": {"npm_registry": format!("{}/npm", ours.url)}})).start();
    assert_eq!(value(&gateway, "by_url"), "hello");
    says!(gateway.skill("altered")["diagnostics"], "EINTEGRITY");
}

#[test]
#[ignore = "needs npm and Landlock; run with `cargo test-system`"]
fn npm_cannot_pack_a_folder_from_outside_the_skill() {
    programs::require("npm");
    let site = offline_site();
    site.write("private/package.json", r#"{"name": "private", "version": "1.0.0"}"#).write("private/index.js", "");
    let package = json!({"dependencies": {"private": format!("file:{}", site.path("private").display())}});
    site.manifest("a", "").file("a/run.js", "exports.run = () => 1").file("a/package.json", &package.to_string());
    let gateway = site.start();
    has!(gateway.get("/skills")["sandbox"], {"enabled": true});
    has!(gateway.skill("a"), {"status": "unavailable"});
    says!(gateway.skill("a")["diagnostics"], "EACCES");
}
