//! `skillgate eval`, by itself and with a scripted model.

use crate::support::{model::*, *};

fn shop() -> Site {
    let site = Site::new();
    let sku = "parameters: [{name: sku, type: string, required: true}]";
    site.python("stock", &format!("description: Stock of a product\nreadonly: true\n{sku}"), "return {'left': 3}");
    site.python(
        "refund",
        &format!("description: Refunds a product\nreadonly: false\nconfirmation_required: true\n{sku}"),
        "effect()",
    );
    site.manifest("flow", "description: Audits the shelves\npipeline: [{skill_id: stock, input_template: {sku: A}}]");
    site.manifest("draft", "description: The weather forecast")
        .file("draft/evals.yaml", "- question: Weather tomorrow?");
    let cases = "
        cases:
          - {question: Is A in stock?, expect_arguments: {sku: A}, expect_data: {left: 3}}
          - {question: Refund my product, expect_skill: refund, reject_skill: stock}
          - {question: Audit the shelves, expect_skill: flow}
          - {question: Tell me a joke, expect_skill: null}
          - {arguments: {sku: A}, expect_data: {left: 3}}
          - {skill: refund, arguments: {sku: A}, expect_data: null}";
    site.file("stock/evals.yaml", cases);
    site
}

/// The exit code, what is printed, and the JSON report.
fn eval(site: &Site, flags: &str) -> (i32, String, Value) {
    _ = fs::remove_file(site.path("report.json"));
    let output =
        site.command().args(["eval", "--json", "report.json"]).args(flags.split_whitespace()).output().unwrap();
    let report = fs::read_to_string(site.path("report.json")).map_or(Value::Null, |text| parse(&text));
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap(), report)
}

fn capable(asked: &Asked) -> Says {
    match (asked.round, asked.question.split(' ').next().unwrap()) {
        (1.., _) => Says::Text("Done."),
        (_, "Is") => Says::Call("stock", r#"{"sku": "A"}"#),
        (_, "Refund") => Says::Call("refund", r#"{"sku": "A"}"#),
        (_, "Audit") => Says::Call("flow", "{}"),
        _ => Says::Call("draft", "{}"),
    }
}

#[test]
fn with_no_model_it_scores_the_router_and_runs_only_the_reads() {
    let site = shop();
    let (code, printed, report) = eval(&site, "");
    assert_eq!(code, 0, "{printed}");
    has!(report["runs"], [{"name": "router", "passed": 5, "pass_rate": 100.0}, {"name": "skills", "passed": 1, "skipped": 1}]);
    assert_eq!((eval(&site, "--min-cases 7").0, site.effects().len()), (1, 0));
    has!(eval(&site, "--allow-writes").2["runs"], [{"passed": 5}, {"passed": 2}]);
    assert_eq!(site.effects().len(), 1);
    assert!(!site.path(".skillgate/skillgate.db").exists());
}

#[test]
fn a_baseline_names_what_an_edit_broke_and_only_tells_competition_apart() {
    let site = shop();
    site.write("more.yaml", "- {question: \"<b>Stock</b> & \\0 more?\", expect_skill: stock}");
    site.write("baseline.json", eval(&site, "--cases more.yaml").2.to_string());
    site.echo("thief", "description: Stock\ntrigger_keywords: [stock]").code("stock", "return {'left': 2}");
    let (code, printed, report) = eval(&site, "--cases more.yaml --baseline baseline.json --junit junit.xml");
    assert_eq!((code, items(&report["regressions"]).len()), (1, 3));
    has!(report["runs"][0]["confusions"], [{"expected": "stock", "got": "thief", "count": 2}]);
    says!(
        printed,
        "REGRESSED [router] skills/stock/evals.yaml:2",
        "trigger keyword",
        "data.left is 2; expected 3",
        "--min-pass"
    );
    assert_eq!(eval(&site, "--min-pass 0").0, 0);

    let count = "import xml.etree.ElementTree as e; print(len(e.parse('junit.xml').findall('.//failure')))";
    assert_eq!(
        programs::run(std::process::Command::new(programs::python()).args(["-c", count]).current_dir(site.path(""))),
        "3"
    );
    let alone = eval(&site, "--only stock").2;
    has!(alone["runs"][0]["cases"][0], {"input": "Is A in stock?", "status": "passed"});
}

#[test]
fn a_case_names_a_file_for_the_skill_or_for_the_model_to_pass_on() {
    let site = Site::new();
    let keys =
        "description: Archives a table\nreadonly: false\nparameters: [{name: table, type: file, required: true}]";
    let cases = "
        - {question: Archive this table, expect_arguments: {table: samples/a.csv}}
        - {question: Archive a table}
        - {question: Archive that table, expect_arguments: {table: gone.csv}}
        - {arguments: {table: samples/a.csv}}
        - {arguments: {table: gone.csv}, expect_error: invalid_arguments}";
    site.python("archive", keys, "effect()").file("archive/evals.yaml", cases).file("archive/samples/a.csv", "1,2");
    let model = scripted(|asked| match asked.question.split_once("\nAttached: a.csv (id ") {
        Some((_, id)) if asked.round == 0 => {
            Says::Call("archive", json!({"table": id.trim_end_matches(')')}).to_string().leak())
        }
        _ => Says::Text("Done."),
    });
    for (flag, effects) in [("", 0), ("--allow-writes", 2)] {
        let (_, printed, report) = eval(&site, &format!("--model m@{}/v1 {flag}", model.url));
        let statuses = [0, 1].map(|run| each(&report["runs"][run]["cases"], "/status"));
        assert_eq!(statuses, [json!(["passed", "skipped", "failed"]), json!(["passed", "failed"])], "{printed}");
        says!(printed, "`gone.csv` is not a file in the directory of `archive`");
        assert_eq!(site.effects().len(), effects);
    }
}

#[test]
fn a_file_parameter_needs_a_description_and_no_example() {
    let site = Site::new();
    let parameters = "
        parameters:
          properties:
            data: {type: file, description: The table}
            pages: {type: array, items: {type: file}, description: The scans}
            cover: {type: file}";
    let printed = site.echo("bind", parameters).cli(&["check"]).unwrap();
    let findings: Vec<_> =
        printed.lines().filter(|line| line.contains("parameter]") || line.contains("[parameter")).collect();
    assert!(matches!(findings[..], [only] if only.contains("`cover` has no description")), "{printed}");
}

#[test]
fn an_exported_case_expects_no_id_of_a_file() {
    let site = Site::new();
    let keys = "description: Sums a table\nparameters: [{name: table, type: file}, {name: column}]";
    let gateway = site.echo("sum", keys).start();
    let (chat, file) = (gateway.with("x-conversation-id", "chat"), gateway.post_raw("/files", "1,2").body);
    chat.post("/route", json!({"query": "Sum this table"})).ok();
    let reply = chat.call("sum", json!({"table": file["id"], "column": "b"}));
    gateway.post(&format!("/invocations/{}/feedback", reply.id()), json!({"rating": "good"}));
    eventually("the question is kept", || gateway.get("/audit/cases")["cases"] != json!([]));
    assert_eq!(gateway.get("/audit/cases")["cases"][0]["expect_arguments"], json!({"column": "b"}));
}

#[test]
fn calibrating_proposes_a_threshold_between_the_known_and_the_unknown() {
    let site = shop();
    site.write("more.yaml", "- {question: Design a product logo with seven purple giraffes, expect_skill: null}");
    let (code, printed, report) = eval(&site, "--cases more.yaml --calibrate");
    has!(report["calibration"], {"valid_kept": 100.0, "unknown_accepted": 0.0});
    says!(printed, "routing.threshold");
    site.set(json!({"routing": {"threshold": report["calibration"]["threshold"]}}));
    assert_eq!((code, eval(&site, "--cases more.yaml").0), (1, 0));
}

#[test]
fn models_are_compared_on_the_whole_loop() {
    let server = scripted(|asked| match (&*asked.model, asked.round, &*asked.question) {
        _ if asked.number == 0 => Says::Raw(429, "{}"),
        _ if asked.number == 1 => Says::Raw(200, "{\"choices\": ["),
        ("poor", 0, "Is A in stock?") => Says::Call("stock", "{\"sku\": "),
        ("poor", 1, "Is A in stock?") => Says::Call("stock", r#"{"sku": "B"}"#),
        ("poor", _, "Refund my product") => Says::Call("invented", "{}"),
        ("poor", 0, "Audit the shelves") => Says::Call("refund", r#"{"sku": "A"}"#),
        ("poor", 1, "Audit the shelves") => Says::Call("flow", "{}"),
        ("poor", _, _) => Says::Text("I cannot."),
        _ => capable(asked),
    });
    let site = shop();
    site.env("ANTHROPIC_BASE_URL", &server.url).env("ANTHROPIC_API_KEY", "key");
    let (code, printed, report) =
        eval(&site, &format!("--base-url {}/v1 --model good --model anthropic:other --model poor", server.url));
    let perfect = json!({"failed": 0, "skill_hit_rate": 100.0, "arguments_valid": 100.0, "pipelines_completed": 100.0, "tokens": 80});
    let poor = json!({"name": "poor", "skill_hit_rate": 40.0, "arguments_valid": 50.0, "arguments_complete": 50.0, "tasks_completed": 0.0});
    has!(report["runs"], [perfect, perfect, poor, {"name": "skills"}]);
    says!(printed, "arguments.sku is \"B\"; expected \"A\"", "`invented`", "also called `refund`");
    assert_eq!((code, site.effects().len()), (1, 0));
    assert!(server.requests().iter().any(|request| request.headers.get("x-api-key").is_some_and(|key| key == "key")));
}

#[test]
fn a_model_that_takes_tools_only_in_the_responses_api_is_moved_there_once() {
    let server = scripted(|asked| match &*asked.path {
        "/v1/chat/completions" => Says::Raw(400, "For tools, use /v1/responses."),
        _ if asked.body["reasoning"]["effort"] != "low" => Says::Raw(400, "The effort is missing."),
        _ if !asked.has_tools => Says::Text(asked.question.clone().leak()),
        _ if asked.body["tools"][0]["strict"] != false => Says::Raw(400, "The tool would be strict."),
        _ => capable(asked),
    });
    let flags =
        format!("--base-url {}/v1 --model a --model openai-responses:b --effort low --paraphrase --jobs 1", server.url);
    let (code, printed, report) = eval(&shop(), &flags);
    assert_eq!(code, 0, "{printed}");
    let perfect = json!({"failed": 0, "skill_hit_rate": 100.0, "tokens": 80});
    has!(report["runs"], [perfect, perfect, perfect, perfect, {"name": "skills"}]);
    assert_eq!(server.requests().iter().filter(|request| request.target != "/v1/responses").count(), 1);
}

#[test]
fn rewording_exposes_a_skill_that_only_knows_its_phrase() {
    let server = scripted(|asked| match &*asked.question {
        _ if asked.has_tools => capable(asked),
        "Is A in stock?" => Says::Text("Is A sold out?"),
        _ => Says::Text("Weather today?"),
    });
    let report = eval(&shop(), &format!("--model m@{}/v1 --paraphrase --only stock", server.url)).2;
    has!(report["runs"], [{"failed": 0}, {"name": "m, reworded", "failed": 1}, {"name": "skills"}]);
    has!(report["runs"][1]["cases"][0], {"reworded": "Is A sold out?", "status": "failed"});
}

#[test]
fn what_keeps_it_from_evaluating_is_an_error_and_no_score() {
    let site = shop();
    let refuses = |flags: &str, cause: &str| {
        let (code, printed, report) = eval(&site, flags);
        assert_eq!((code, report), (2, Value::Null), "{printed}");
        says!(printed, cause);
    };
    for (status, body, cause) in [(401, "bad key", "401"), (200, "<html>", "not a message")] {
        let server = scripted(move |_| Says::Raw(status, body));
        refuses(&format!("--model m --base-url {}", server.url), cause);
    }
    let server =
        scripted(|_| Says::Raw(200, r#"{"status": "failed", "error": {"message": "Try later."}, "output": []}"#));
    refuses(&format!("--model openai-responses:m --base-url {}", server.url), "Try later.");
    let server = scripted(|_| Says::Raw(400, "Use v1/responses, and include nothing encrypted."));
    refuses(&format!("--model m --base-url {} --jobs 1", server.url), "400");
    assert_eq!(server.requests().len(), 3);
    refuses("--only stok", "did you mean `stock`");
    site.write("more.yaml", "cases:\n  - {question: Hello, world, expect_skill: null}");
    refuses("--cases more.yaml", "more.yaml:2");
    site.write("more.yaml", "- {Question: Hello, rejectSkill: stok}");
    refuses("--cases more.yaml", "no skill `stok`");
    let server = Server::start(|_, _| respond(500, &[], ""));
    site.set(json!({"routing": {"model": "m", "endpoint": server.url}}));
    refuses("", "embedding model");
    site.code("stock", "(");
    refuses("--lexical", "does not load");
}
