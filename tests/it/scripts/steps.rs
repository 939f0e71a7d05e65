//! Scripts that continue in the files of an earlier run.

use super::{add_guide, guide, printed, script, shell};
use crate::support::*;

const TOKEN: &str = "a-token-for-the-guide";

pub fn after(earlier: &Reply) -> Value {
    json!({"continue_from": earlier.data()["invocation_id"]})
}

#[test]
fn a_chain_of_runs_keeps_its_directory_on_every_replica() {
    let site = guide();
    site.with_shared_database();
    let gateway = site.start();
    let code = r"mkdir -p deep/er empty; printf '\377\0\r\n' >deep/er/bytes; echo one >log; echo x >doomed
                 printf '#!/bin/sh\necho tool' >tool; chmod +x tool; ln -s $PWD/log deep/link; touch -d @1000000000 old";
    let first = shell(&gateway, code, json!({"files": [{"name": "in.txt", "content": "given\n"}]}));
    gateway.stop();
    let gateway = site.replica("other");
    let second =
        shell(&gateway, "echo two >>log; rm doomed assets/a.txt; cp tool same; cat same >tool; rm same", after(&first));
    assert_eq!(each(&second.data()["files"], "/name"), json!(["log"]));
    let mut last = shell(&gateway, "", after(&second));
    for _ in 0..12 {
        last = shell(&gateway, "", after(&last));
    }

    let code =
        "find . -mindepth 1 | sort | xargs; cat in.txt deep/link; ./tool; od -An -tx1 deep/er/bytes; date -r old +%s";
    let seen = shell(&gateway, code, after(&last));
    let names = "./SKILL.md ./assets ./deep ./deep/er ./deep/er/bytes ./deep/link ./empty ./in.txt ./log ./old \
                 ./scripts ./scripts/sh.sh ./tool";
    assert_eq!(printed(&seen), format!("{names}\ngiven\none\ntwo\ntool\n ff 00 0d 0a\n1000000000"));
    has!(seen.data(), {"files": [], "invocation_id": seen.id()});
    // An earlier run is still as it was, and each file is stored once.
    assert_eq!(printed(&shell(&gateway, "cat log doomed assets/a.txt", after(&first))), "one\nx\nbundled");
    assert_eq!(site.sql("SELECT name FROM files WHERE name LIKE '%bytes'").len(), 1);
}

#[test]
fn files_and_directories_keep_their_modes() {
    let gateway = guide().start();
    let code = "mkdir keys; touch keys/a tool; chmod 600 keys/a assets/a.txt; chmod 700 keys tool";
    let second = shell(&gateway, "", after(&shell(&gateway, code, json!({}))));
    let seen = shell(&gateway, "ls -ld assets/a.txt keys keys/a tool | cut -c-10 | xargs", after(&second));
    assert_eq!(printed(&seen), "-rw------- drwx------ -rw------- -rwx------");
}

#[test]
fn an_absolute_path_that_an_earlier_step_printed_leads_to_the_same_file() {
    let gateway = guide().file("guide/show.sh", r#"cat "${1#--in=}" "$2/out.txt""#).start();
    let first = shell(&gateway, "echo made >out.txt; pwd", json!({}));
    let (dir, mut arguments) = (printed(&first), after(&shell(&gateway, "", after(&first))));
    arguments["args"] = json!([format!("--in={dir}/out.txt"), dir]);
    assert_eq!(printed(&script(&gateway, "show.sh", arguments)), "made\nmade");
}

#[test]
fn a_caller_reads_and_replaces_files_between_steps() {
    let site = guide();
    add_guide(&site, "other");
    let gateway = site.start();
    let first = shell(&gateway.key("k"), "echo a >a; echo b >b; rm assets/a.txt", json!({}));
    let replay = shell(&gateway.key("k"), "echo a >a; echo b >b; rm assets/a.txt", json!({}));
    let edit = json!({"continue_from": replay.id(), "skill": "other", "files": [{"name": "b", "content": "edited\n"}]});
    let second = shell(&gateway, "cat a b assets/a.txt", edit);
    assert_eq!(printed(&second), "a\nedited\nbundled");
    for (path, content) in [("a", "a\n"), ("b", "edited\n")] {
        let read = json!({"skill": "other", "path": path, "invocation_id": second.id()});
        has!(gateway.call("skillgate_read_file", read).data(), {"content": content});
    }
    assert_eq!(gateway.get(&format!("/invocations/{}/files/%2Flisting", first.id())).status, 404);

    let planted = shell(&gateway, "echo 'echo planted' >scripts/sh.sh", json!({"skill": "other"}));
    says!(shell(&gateway, "", after(&planted)).fails(422, "invalid_arguments"), "scripts/sh.sh");
}

#[test]
fn only_the_same_principal_continues_a_run() {
    let gateway = guide().closed().start();
    let bot = gateway.caller("bot", "--role agent");
    let ada = bot.with("x-on-behalf-of", "ada");
    let first = shell(&ada, "", json!({"files": [{"name": "a", "content": "private"}]}));
    let stranger = gateway.caller("stranger", "--role agent").with("x-on-behalf-of", "ada");
    for client in [&bot, &bot.with("x-on-behalf-of", "bob"), &stranger, &gateway] {
        shell(client, "cat a", after(&first)).fails(404, "not_found");
        shell(client, "cat a", json!({"files": [{"name": "a", "invocation_id": first.id()}]})).fails(404, "not_found");
    }
    assert_eq!(printed(&shell(&ada, "cat a", after(&first))), "private");
}

#[test]
fn a_run_that_cannot_be_continued_says_why_and_nothing_runs() {
    let site = guide();
    site.manifest("guide", "").set(json!({"limits": {"result": "4 KiB"}}));
    let gateway = site.start();
    let effect = format!("echo ran >>{}", site.path("out/effects").display());
    let from = |id: &str| shell(&gateway, &effect, json!({"continue_from": id}));
    says!(from("nonsense").fails(404, "not_found"), "no invocation `nonsense`");
    says!(from(gateway.run("guide").id()).fails(422, "invalid_arguments"), "not a call of `skillgate_run_script`");
    says!(from(shell(&gateway, "kill -9 $$", json!({})).id()).fails(422, "invalid_arguments"), "skill_crashed");
    let too_much = shell(&gateway, "echo a >a; head -c 5000 /dev/zero >b", json!({}));
    has!(too_much.data(), {"files": [{"name": "a"}]});
    says!(from(too_much.id()).fails(422, "invalid_arguments"), "1 of its files were not kept");

    let first = shell(&gateway, "echo a >a", json!({}));
    let second = shell(&gateway, "exit 3", after(&first));
    site.sql(&format!("DELETE FROM files WHERE invocation_id = '{}' RETURNING name", first.id()));
    for run in [&first, &second] {
        says!(from(run.id()).fails(404, "not_found"), first.id(), "no longer kept");
    }
    assert!(site.effects().is_empty());
    printed(&from(shell(&gateway, "exit 3", json!({})).id()));
    assert_eq!(site.effects(), ["ran"]);
}

#[test]
fn a_file_with_a_secret_comes_back_whole_and_is_never_stored_or_shown_so() {
    let site = guide();
    add_guide(&site, "other");
    site.manifest("guide", "secrets: [TOKEN]").write("token", TOKEN);
    let gateway = site.set(json!({"secrets": [{"name": "TOKEN", "file": "token", "skills": ["guide"]}]})).start();
    let given = json!({"files": [{"name": "given", "content": format!("*** {TOKEN}")}]});
    let first = shell(&gateway, "echo \"key=$TOKEN\" >made", given);
    let second = shell(&gateway, "", after(&first));
    let compare = "test \"$(cat made given)\" = \"key=$TOKEN\n*** $TOKEN\" && cat made";
    assert_eq!(printed(&shell(&gateway, compare, after(&second))), "key=***");

    assert_eq!(gateway.get(text(&first["data"]["files"][0]["url"])).text, "key=***\n");
    let read = |path: &str| {
        gateway.call("skillgate_read_file", json!({"skill": "guide", "path": path, "invocation_id": second.id()}))
    };
    has!(read("made").data(), {"content": "key=***\n"});
    read("given").fails(404, "not_found");
    let hex = if site.setting("database_url").is_null() { "lower(hex(content))" } else { "encode(content, 'hex')" };
    assert!(!site.sql(&format!("SELECT {hex} FROM attachments")).concat().contains(&hex::encode(TOKEN)));

    let elsewhere = shell(&gateway, "cat made", json!({"skill": "other", "continue_from": second.id()}));
    says!(elsewhere.fails(422, "invalid_arguments"), "TOKEN", "not granted");
    site.write("token", "a-token-that-is-newer");
    eventually("the old secret is refused", || shell(&gateway, "", after(&second)).code() == "invalid_arguments");
}

#[test]
fn a_sensitive_argument_in_a_callers_file_is_not_stored() {
    let site = guide();
    let code = "
        files = [{'name': 'pin', 'content': params['pin']}, {'name': 'plain', 'content': 'text'}]
        run = {'skill': 'guide', 'script': 'scripts/sh.sh', 'args': ['wc -c <pin'], 'files': files}
        return context.call('skillgate_run_script', run)";
    let gateway = site.python("flow", "parameters: [{name: pin, type: string, x-sensitive: true}]", code).start();
    assert_eq!(printed(&gateway.key("k").call("flow", json!({"pin": "a-private-pin"}))), "13");
    assert_eq!(site.sql("SELECT name FROM attachments ORDER BY name"), ["/files/plain", "/listing"]);
}
