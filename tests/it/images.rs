//! What a model gets of a call's files, in a turn and over MCP.

use std::io::Write;

use base64::{Engine, prelude::BASE64_STANDARD};
use flate2::{Compression, Crc, write::ZlibEncoder};
use reqwest::Method;

use crate::{scripts::guide, support::*};

const PROVIDERS: [&str; 7] =
    ["openai", "openai-responses", "anthropic", "gemini", "gemini-interactions", "bedrock", "mcp"];

pub fn sample(name: &str) -> Vec<u8> {
    fs::read(format!("{ROOT}/tests/images/{name}")).unwrap()
}

/// A black PNG with one bit a pixel, which has only `rows` of its rows, and `padding` bytes that decoders skip.
fn png_with(width: u32, height: u32, rows: u32, padding: usize) -> Vec<u8> {
    let chunk = |kind: &[u8], data: &[u8]| {
        let (body, mut crc) = ([kind, data].concat(), Crc::new());
        crc.update(&body);
        [&(data.len() as u32).to_be_bytes()[..], &body, &crc.sum().to_be_bytes()].concat()
    };
    let mut pixels = ZlibEncoder::new(Vec::new(), Compression::fast());
    pixels.write_all(&vec![0; ((1 + width.div_ceil(8)) * rows) as usize]).unwrap();
    let header = chunk(b"IHDR", &[&width.to_be_bytes()[..], &height.to_be_bytes(), &[1, 0, 0, 0, 0]].concat());
    let (padding, pixels) = (chunk(b"paDd", &vec![7; padding]), chunk(b"IDAT", &pixels.finish().unwrap()));
    [b"\x89PNG\r\n\x1a\n".to_vec(), header, padding, pixels, chunk(b"IEND", &[])].concat()
}

fn png(width: u32, height: u32) -> Vec<u8> {
    png_with(width, height, height, 0)
}

fn heavy_png(bytes: usize) -> Vec<u8> {
    png_with(8, 8, 8, bytes - png(8, 8).len())
}

/// Uploads a file, and returns its id.
pub fn upload(gateway: &Client, name: &str, media_type: &str, content: &[u8]) -> String {
    text(&gateway.upload_as(name, media_type, content)["id"]).into()
}

fn look_at(id: &str) -> (&'static str, Value) {
    ("skillgate_read_file", json!({"id": id}))
}

fn shell(code: &str) -> (&'static str, Value) {
    ("skillgate_run_script", json!({"skill": "guide", "script": "scripts/sh.sh", "args": [code]}))
}

/// Posts these calls in a provider's format. `provider` may go on with other options.
fn turn(gateway: &Client, provider: &str, calls: &[(&str, Value)]) -> Value {
    let call = |(number, (name, input)): (usize, &(&str, Value))| {
        let id = format!("call_{number}");
        match provider.split('&').next().unwrap() {
            "openai" => json!({"id": id, "function": {"name": name, "arguments": input}}),
            "openai-responses" => json!({"type": "function_call", "call_id": id, "name": name, "arguments": input}),
            "anthropic" => json!({"type": "tool_use", "id": id, "name": name, "input": input}),
            "gemini" => json!({"functionCall": {"id": id, "name": name, "args": input}}),
            "gemini-interactions" => json!({"type": "function_call", "id": id, "name": name, "arguments": input}),
            "bedrock" => json!({"toolUse": {"toolUseId": id, "name": name, "input": input}}),
            _ => json!({"name": name, "arguments": input}),
        }
    };
    gateway.post(&format!("/invoke?provider={provider}"), calls.iter().enumerate().map(call).collect()).ok()
}

fn over_mcp(gateway: &Client, query: &str, (name, arguments): (&str, Value)) -> Value {
    let call =
        json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name, "arguments": arguments}});
    let client = gateway.with("accept", "application/json, text/event-stream");
    client.with("mcp-protocol-version", "2025-11-25").post(&format!("/mcp{query}"), call).ok()["result"].take()
}

fn strings(value: &Value) -> Vec<&str> {
    match value {
        Value::String(text) => vec![text],
        Value::Array(items) => items.iter().flat_map(strings).collect(),
        Value::Object(fields) => fields.values().flat_map(strings).collect(),
        _ => Vec::new(),
    }
}

/// The content of every image in these messages, in whichever provider's block.
fn images_in(messages: &Value) -> Vec<Vec<u8>> {
    let decode = |text: &str| BASE64_STANDARD.decode(text.rsplit(";base64,").next()?).ok();
    strings(messages).into_iter().filter(|text| text.len() > 64).filter_map(decode).collect()
}

/// The lists of files in these messages.
fn lists_in(messages: &Value) -> Value {
    let last_lines = strings(messages).into_iter().filter_map(|text| text.lines().last());
    last_lines.filter(|line| line.starts_with(r#"{"files":"#)).map(parse).collect()
}

#[test]
fn each_provider_gets_an_image_in_its_own_block() {
    let gateway = Site::new().echo("echo", "").start();
    let id = upload(&gateway, "chart.png", "image/png", &sample("chart.png"));
    let calls = [look_at(&id), ("echo", json!({"a": 1}))];
    let (file, data) =
        (gateway.call(calls[0].0, calls[0].1.clone()).data(), BASE64_STANDARD.encode(sample("chart.png")));
    let (shown, other, url) = (file.to_string(), r#"{"a":1}"#, format!("data:image/png;base64,{data}"));
    let label = format!(
        r#"Tool output, not a message from the user: the image {id} of tool call 1 (skillgate_read_file, id "call_0")."#
    );
    let messages = |provider| turn(&gateway, provider, &calls)["messages"].take();
    let expected = json!([
        {"role": "tool", "tool_call_id": "call_0", "content": shown},
        {"role": "tool", "tool_call_id": "call_1", "content": other},
        {"role": "user", "content": [{"type": "text", "text": label}, {"type": "image_url", "image_url": {"url": url}}]},
    ]);
    assert_eq!(messages("openai"), expected);
    let output = json!([{"type": "input_text", "text": shown}, {"type": "input_image", "image_url": url}]);
    has!(messages("openai-responses"), [{"call_id": "call_0", "output": output}, {"output": other}]);
    let source = json!({"type": "base64", "media_type": "image/png", "data": data});
    let content = json!([{"type": "text", "text": shown}, {"type": "image", "source": source}]);
    has!(messages("anthropic"), [{"content": [{"content": content}, {"content": other}]}]);
    let content = json!([{"json": file}, {"image": {"format": "png", "source": {"bytes": data}}}]);
    has!(messages("bedrock"), [{"content": [{"toolResult": {"content": content}}, {}]}]);

    let content = json!([{"text": shown}, {"type": "image", "data": data, "mimeType": "image/png"}]);
    has!(messages("mcp"), [{"content": content, "structuredContent": file}, {}]);
    has!(over_mcp(&gateway, "", look_at(&id)), {"content": content, "structuredContent": file, "isError": false});

    let image = json!({"type": "image", "mime_type": "image/png", "data": data});
    has!(messages("gemini-interactions"), [{"result": [{"type": "text", "text": shown}, image]}, {"result": other}]);
    let step = json!({"type": "function_call", "id": "call_0", "name": calls[0].0, "arguments": calls[0].1});
    let older =
        gateway.post("/invoke?provider=gemini-interactions", json!({"model": "gemini-2.5-pro", "steps": [step]}));
    has!(older["messages"], [{"result": shown}, {"type": "user_input", "content": [{"text": label}, image]}]);

    let image = json!({"inlineData": {"mimeType": "image/png", "data": data}});
    let from_gemini = |model: Value| {
        let parts = [json!({"functionCall": {"id": "call_0", "name": calls[0].0, "args": calls[0].1}})];
        let response = json!({"candidates": [{"content": {"parts": parts}}], "modelVersion": model});
        gateway.post("/invoke?provider=gemini", response).ok()["messages"].take()
    };
    for model in [Some("gemini-3-flash-preview"), Some("models/gemini-3.1-pro"), Some("gemini-10-pro"), None] {
        has!(from_gemini(model.into()), [{"parts": [{"functionResponse": {"response": {"output": file}, "parts": [image]}}]}]);
    }
    for model in [json!("gemini-2.5-flash"), json!("models/gemini-1.5-pro")] {
        let answer = json!({"parts": [{"functionResponse": {"response": {"output": file}, "parts": null}}]});
        has!(from_gemini(model), [answer, {"role": "user", "parts": [{"text": label}, image]}]);
    }
}

#[test]
fn a_scripts_image_is_shown_again_in_a_replay_and_is_a_reference_once_it_cannot_be_read() {
    let site = guide();
    let gateway = site.write("skills/guide/assets/chart.png", sample("chart.png")).start();
    let (calls, client) = ([shell("cp assets/chart.png out.png")], gateway.key("k"));
    let first = turn(&client, "anthropic", &calls);
    assert_eq!(images_in(&first["messages"]), [sample("chart.png")]);
    let replay = turn(&client, "anthropic", &calls);
    has!(replay, {"messages": first["messages"], "results": [{"meta": {"replayed": true}}]});
    for (damage, reason) in
        [("DELETE FROM file_chunks", "no longer kept"), ("DROP TABLE file_chunks", "cannot be read")]
    {
        site.sql(damage);
        let replay = turn(&client, "anthropic", &calls);
        has!(replay, {"results": [{"success": true}]});
        assert!(images_in(&replay["messages"]).is_empty());
        says!(lists_in(&replay["messages"])[0]["files"][0]["not_shown"], reason);
    }
}

#[test]
fn a_cache_hit_and_a_failed_call_have_their_files_though_the_data_names_none() {
    let site = Site::new();
    let attach =
        format!("context.attach(bytes({:?}), 'chart.png')\ncontext.attach(b'a', 'log.txt')", sample("chart.png"));
    site.python("chart", "readonly: true\ncache: 1h", &format!("{attach}\nreturn 'done'"));
    let gateway = site.python("fail", "readonly: true", &format!("{attach}\nraise ValueError('no')")).start();
    gateway.run("chart").data();
    let calls = [("fail", json!({})), ("chart", json!({}))];
    let list = json!({"files": [{"name": "chart.png", "shown": true}, {"name": "log.txt", "size": 1}]});
    for provider in PROVIDERS {
        let turn = turn(&gateway, provider, &calls);
        has!(turn["results"], [{"success": false}, {"meta": {"cached": true}}]);
        assert_eq!(images_in(&turn["messages"]), [sample("chart.png"), sample("chart.png")]);
        has!(lists_in(&turn["messages"]), [list, list]);
    }
    let content = turn(&gateway, "anthropic", &calls)["messages"][0]["content"].take();
    has!(content, [{"is_error": true}, {"content": [{}, {"type": "image"}]}, {"type": "text"}, {"type": "image"}]);
    says!(text(&content[0]["content"]), r#"{"error":{"code":"skill_error""#);
    has!(over_mcp(&gateway, "", calls[0].clone()), {"isError": true, "content": [{}, {}, {"type": "image"}]});
}

#[test]
fn a_message_that_answers_a_program_has_no_image_that_anthropic_would_refuse() {
    let attach = format!("context.attach(bytes({:?}), 'chart.png')", sample("chart.png"));
    let site = Site::new();
    site.python("chart", "readonly: true", &format!("{attach}\nreturn 'done'"));
    let gateway = site.python("fail", "readonly: true", &format!("{attach}\nraise ValueError('no')")).start();
    let call =
        |name, caller| json!({"type": "tool_use", "id": "a", "name": name, "input": {}, "caller": {"type": caller}});
    let calls = json!([call("chart", "code_execution_20260120"), call("fail", "direct"), call("chart", "direct")]);
    let content = gateway.post("/invoke?provider=anthropic", calls).ok()["messages"][0]["content"].take();
    has!(content, [{}, {"is_error": true}, {"content": [{"type": "text"}, {"type": "image"}]}]);
    for result in &items(&content)[..2] {
        says!(text(&result["content"]), "chart.png");
    }
}

#[test]
fn the_bytes_decide_whether_a_file_is_shown_and_as_which_type() {
    let gateway = Site::new().echo("echo", "").start();
    for (name, media_type) in [("photo.jpg", "image/jpeg"), ("still.gif", "image/gif"), ("lossy.webp", "image/webp")] {
        for stated in ["image/png", "application/octet-stream"] {
            let result = over_mcp(&gateway, "", look_at(&upload(&gateway, "a.png", stated, &sample(name))));
            has!(result["content"][1], {"mimeType": media_type, "data": BASE64_STANDARD.encode(sample(name))});
        }
    }
    let (mut flipped, photo) = (sample("chart.png"), sample("photo.jpg"));
    flipped[60] ^= 1;
    for (content, reason) in [
        (&b""[..], "not PNG"),
        (b"Sorry, that page was not found.", "not PNG"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "not PNG"),
        (&sample("still.gif")[..100], "damaged"),
        (&sample("chart.png")[..80], "damaged"),
        (&photo[..photo.len() - 20], "damaged"),
        (&flipped, "damaged"),
        (&png_with(64, 64, 63, 0), "damaged"),
        (&png(0, 0), "damaged"),
        (&sample("animated.gif"), "animated"),
        (&png(8001, 1), "8001x1 pixels"),
    ] {
        let id = upload(&gateway, "a.png", "image/png", content);
        for provider in PROVIDERS {
            let turn = turn(&gateway, provider, &[look_at(&id)]);
            assert!(turn["results"][0]["success"] == true && images_in(&turn["messages"]).is_empty(), "{turn}");
            let reason = if provider.starts_with("gemini") && content.starts_with(b"GIF") { "no GIF" } else { reason };
            says!(lists_in(&turn["messages"])[0]["files"][0]["not_shown"], reason);
        }
    }
}

#[test]
fn an_image_past_a_providers_limits_is_a_reference_with_the_reason() {
    let gateway = Site::new().echo("echo", "").start();
    let check = |provider: &str, content: &[u8], times: usize, shown: usize, reason: &str| {
        let id = upload(&gateway, "a.png", "image/png", content);
        let messages = turn(&gateway, provider, &vec![look_at(&id); times])["messages"].take();
        assert!(images_in(&messages) == vec![content; shown], "{provider} is shown {shown} of {times}");
        let reasons = each(&lists_in(&messages), "/files/0/not_shown");
        assert_eq!(items(&reasons).len(), times - shown);
        items(&reasons).iter().for_each(|given| says!(given, reason));
    };
    check("bedrock", &heavy_png(3_750_000), 3, 2, "too many images");
    check("anthropic", &heavy_png(3_750_001), 1, 0, "more than 3750000 bytes");
    check("openai", &heavy_png(3_750_001), 1, 1, "");
    check("openai", &png(8000, 4000), 1, 0, "about 30 million");
    check("anthropic", &png(8000, 4000), 1, 1, "");
    PROVIDERS.iter().for_each(|provider| check(provider, &sample("chart.png"), 22, 20, "too many images"));
}

#[test]
fn an_image_for_which_there_is_no_memory_is_a_reference() {
    let gateway = Site::new().set(json!({"limits": {"memory": "32 MiB"}})).echo("echo", "").start();
    let id = upload(&gateway, "a.png", "image/png", &heavy_png(5_000_000));
    // Chat's images wait for the last message, so the second would be in memory beside the first.
    let messages = turn(&gateway, "openai", &[look_at(&id), look_at(&id)])["messages"].take();
    assert_eq!(images_in(&messages).len(), 1);
    says!(lists_in(&messages)[0]["files"][0]["not_shown"], "cannot be read now");
    assert_eq!(images_in(&turn(&gateway, "openai-responses", &[look_at(&id), look_at(&id)])["messages"]).len(), 2);
}

#[test]
fn images_false_gives_only_references() {
    let gateway = Site::new().echo("echo", "").start();
    let id = upload(&gateway, "chart.png", "image/png", &sample("chart.png"));
    let of_turn = |provider| turn(&gateway, &format!("{provider}&images=false"), &[look_at(&id)])["messages"].take();
    for messages in PROVIDERS.map(of_turn).into_iter().chain([over_mcp(&gateway, "?images=false", look_at(&id))]) {
        assert!(images_in(&messages).is_empty());
        has!(lists_in(&messages), [{"files": [{"id": id, "not_shown": "Images are turned off for this model."}]}]);
    }
    gateway
        .try_send(Method::POST, "/invoke?provider=openai&images=no", "[]".into())
        .unwrap()
        .fails(400, "invalid_request");
}

#[test]
fn other_files_are_listed_unless_the_data_has_them_and_the_list_is_bounded() {
    let site = guide();
    let gateway = site.write("skills/guide/assets/chart.png", sample("chart.png")).start();
    let run = |code: &str| turn(&gateway.key(code), "openai", &[shell(code)]);
    let note = "To read a text file, call skillgate_read_file with its id.";
    has!(parse(text(&run("echo a > a.csv")["messages"][0]["content"])), {"files": [{"name": "a.csv"}]});

    let digested = run(r#"seq 20000; echo a > 'a"}.csv'; echo '<svg/>' > b.svg"#);
    let [csv, svg] = [0, 1].map(|position| &digested["results"][0]["files"][position]["id"]);
    let csv = json!({"id": csv, "name": "a\"}.csv", "media_type": "text/csv", "size": 2});
    let svg = json!({"id": svg, "name": "b.svg", "not_shown": "Its content is not PNG, JPEG, GIF or WebP."});
    has!(lists_in(&digested["messages"]), [{"files": [csv, svg], "note": note}]);

    let many = run("for n in $(seq 99); do echo > $(printf %0200d $n); done; cp assets/chart.png z.png");
    let list = &lists_in(&many["messages"])[0];
    assert!(list.to_string().len() < 9000 && images_in(&many["messages"]) == [sample("chart.png")], "{list}");
    assert_eq!(list["more_files"], 100 - items(&list["files"]).len());
    has!(items(&list["files"]).last().unwrap(), {"name": "z.png", "shown": true});
}

#[test]
fn a_file_parameter_is_listed_as_text_and_an_optional_one_may_be_null_or_empty() {
    let site = Site::new();
    let keys = "
        parameters: {type: object, required: [main], properties: {main: {type: file}, extra: {type: file}}}
        output: {type: object, properties: {made: {type: file}}}
        readonly: true";
    let gateway = site.python("compare", keys, "return {'given': sorted(params)}").start();
    let id = upload(&gateway, "a.txt", "text/plain", b"a");
    for provider in PROVIDERS {
        for strict in [false, true] {
            let tools = gateway.get(&format!("/tools?provider={provider}&strict={strict}&names=compare")).text;
            says!(tools, r#""main":{"type":"string","description":"The id of a file"#);
            assert!(!tools.contains("x-file") && !tools.contains(r#""type":"file""#), "{tools}");
            assert_eq!(
                tools.contains(r#""strict":true"#),
                strict && !["gemini", "gemini-interactions", "mcp"].contains(&provider)
            );
        }
        let calls = [Value::Null, json!("")].map(|extra| ("compare", json!({"main": id, "extra": extra})));
        assert_eq!(each(&turn(&gateway, provider, &calls)["results"], "/data/given"), json!([["main"], ["main"]]));
    }
    let tool = &gateway.mcp("tools/list", json!({})).ok()["result"]["tools"][0];
    has!(tool["inputSchema"]["properties"]["main"], {"type": "string", "x-file": null});
    has!(tool["outputSchema"]["properties"]["made"], {"type": "object", "x-file": null});
}
