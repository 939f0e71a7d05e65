//! `SKILL.md` packages through MCP's skills extension.

use base64::prelude::*;
use sha2::{Digest, Sha256};

use crate::support::{mcp_client::McpClient, *};

const FORMS: &str =
    "---\nname: forms\n# A comment.\ndescription: Fills in forms.\nlicense: MIT\n---\nRead `notes/a b#测.md`.\n";

fn read(client: &McpClient, uri: &Value) -> Vec<u8> {
    let contents = &client.result("resources/read", json!({"uri": uri}))["contents"][0];
    contents["text"].as_str().map_or_else(|| BASE64_STANDARD.decode(text(&contents["blob"])).unwrap(), Vec::from)
}

#[test]
fn a_package_is_listed_with_the_digests_of_the_files_that_it_serves() {
    let site = Site::new();
    site.write("skills/forms/SKILL.md", FORMS)
        .write("skills/forms/notes/a b#测.md", "Notes.")
        .write("skills/forms/a.bin", [0xff, 0]);
    let gateway = site.echo("code", "").start();
    for client in McpClient::of_both_eras(&gateway, json!({})) {
        let skills = client.result("skills/list", json!({}))["skills"].clone();
        has!(skills, [{"uri": "skill://forms/SKILL.md", "frontmatter": {"name": "forms", "description": "Fills in forms.", "license": "MIT"}}]);
        assert_eq!(client.result("skills/get", json!({"uri": skills[0]["uri"]}))["skill"], skills[0]);
        assert_eq!(
            each(&client.result("resources/list", json!({}))["resources"], "/uri"),
            each(&skills[0]["resources"], "/uri")
        );
        let files = [FORMS.as_bytes(), &[0xff, 0], b"Notes."];
        assert_eq!(items(&skills[0]["resources"]).len(), files.len());
        for (resource, content) in items(&skills[0]["resources"]).iter().zip(files) {
            has!(resource, {"size": content.len(), "digest": format!("sha256:{}", hex::encode(Sha256::digest(content)))});
            assert_eq!(read(&client, &resource["uri"]), content);
        }
    }
    has!(gateway.audit("")[0], {"skill": "skillgate_read_file", "arguments": {"skill": "forms", "path": "notes/a b#测.md"}});

    site.write("skills/forms/a.bin", "new");
    gateway.reload();
    let edited = McpClient::modern(&gateway, json!({})).result("skills/get", json!({"uri": "skill://forms/SKILL.md"}));
    has!(edited["skill"]["resources"][1], {"size": 3});
}

#[test]
fn a_package_gets_a_name_and_front_matter_that_the_extension_allows() {
    let site = Site::new();
    site.write(
        "skills/date_utils/SKILL.md",
        "\u{feff}---\r\nname: date_utils\r\ndescription: Dates: all of them\r\nmetadata: {a: [1]}\r\n---\r\nBody.\r\n",
    );
    site.write("skills/plain/skill.md", "Has no front matter.\n");
    for name in ["a_b", "a-b"] {
        site.write(
            &format!("skills/{name}/SKILL.md"),
            format!("---\nname: {name}\ndescription: Is {name}.\n---\nBody.\n"),
        );
    }
    let gateway = site.start();
    let client = McpClient::modern(&gateway, json!({}));
    let skills = client.result("skills/list", json!({}))["skills"].clone();
    has!(
        each(&skills, "/frontmatter/description"),
        ["Is a-b.", "Is a_b.", "Dates: all of them", "Has no front matter."]
    );
    has!(skills[2], {"uri": "skill://date-utils/SKILL.md", "frontmatter": {"name": "date-utils", "metadata": {"a": "[1]"}}});
    for skill in items(&skills) {
        let served = String::from_utf8(read(&client, &skill["uri"])).unwrap();
        let (front_matter, body) = served.strip_prefix("---\n").unwrap().split_once("\n---\n").unwrap();
        assert_eq!(serde_yaml::from_str::<Value>(front_matter).unwrap(), skill["frontmatter"]);
        assert!(["Body.", "Has no front matter."].contains(&body.trim()), "{served}");
    }
}

#[test]
fn a_caller_gets_only_the_packages_that_it_may_use_and_only_their_own_files() {
    let site = Site::new();
    site.write("skills/forms/SKILL.md", FORMS).write("skills/forms/skill.yaml", "tags: [office]");
    site.write("skills/guarded/SKILL.md", "---\ndescription: Needs a yes.\nconfirmation_required: true\n---\nBody.");
    site.write("skills/hidden/SKILL.md", "---\ndescription: Is for others.\n---\nBody.").echo("code", "");
    site.write("skills/forms/payroll/SKILL.md", "---\ndescription: Is inside.\n---\nBody.").echo("forms/wire", "");
    site.set(json!({"rate_limits": [{"per": "caller", "callers": "agent", "calls": 1, "every": "1h"}]}));
    let gateway = site.closed().start();
    let client = McpClient::modern(
        &gateway.caller("agent", "--role agent --allow forms --allow guarded --allow code"),
        json!({}),
    );
    has!(client.result("resources/list", json!({}))["resources"], [{"uri": "skill://forms/SKILL.md"}]);
    has!(client.with("x-allow-skills", "code").result("skills/list", json!({}))["skills"], []);
    for path in [
        "hidden/SKILL.md",
        "guarded/SKILL.md",
        "code/run.py",
        "forms/skill.yaml",
        "forms/payroll/SKILL.md",
        "forms/wire/run.py",
        "forms/../hidden/SKILL.md",
        "forms/%2E%2E/code/run.py",
    ] {
        for method in ["resources/read", "skills/get"] {
            has!(client.request(method, json!({"uri": format!("skill://{path}")})), {"error": {"code": -32602}});
        }
    }
    let uri = json!({"uri": "skill://forms/SKILL.md"});
    client.result("resources/read", uri.clone());
    has!(client.request("resources/read", uri), {"error": {"data": {"code": "rate_limited"}}});
}

#[test]
fn long_lists_have_pages_and_a_package_past_the_limits_is_only_a_tool() {
    let site = Site::new();
    for (name, files) in [("a", 511), ("b", 511), ("c", 512), ("d", 511), ("e", 511), ("f", 0)] {
        site.write(&format!("skills/{name}/SKILL.md"), "---\ndescription: Has many files.\n---\nBody.");
        (0..files).for_each(|n| _ = site.write(&format!("skills/{name}/{n}.txt"), "x"));
    }
    let gateway = site.start();
    let client = McpClient::modern(&gateway, json!({}));
    let first = client.result("skills/list", json!({}));
    has!(each(&first["skills"], "/frontmatter/name"), ["a", "b", "d", "e"]);
    has!(client.result("skills/list", json!({"cursor": first["nextCursor"]})), {"skills": [{"uri": "skill://f/SKILL.md"}], "nextCursor": null});
    has!(client.call("c", json!({})), {"isError": false});
}
