//! `context.complete`, in each kind of worker.

use super::*;

const GATHERS: &str = "
    import asyncio
    async def run(params, context):
        first = asyncio.create_task(context.complete('task'))
        return [*await asyncio.gather(*(context.complete(f'n{n}') for n in range(params['count']))), await first]";

#[test]
fn code_gets_text_or_a_value_that_fits_its_schema() {
    for places in [1, 8] {
        let (site, model) = site();
        let body =
            "return [context.complete('{{ 7 * 7 }}'), context.complete('Where?', {'type': 'array', 'minItems': 1})]";
        let gateway = site.python("asks", &format!("readonly: true\ncalls_per_worker: {places}"), body).start();
        model.will([Says::EchoAfter(0), Says::Text("[]"), Says::Text("```json\n[\"Oslo\"]\n```")]);
        let reply = gateway.run("asks");
        assert_eq!(reply.data(), json!(["{{ 7 * 7 }}", ["Oslo"]]));
        has!(model.messages(1), [{"role": "system"}, {"content": "Where?"}]);
        has!(gateway.record(&reply), {"usage": {"total_tokens": 30, "requests": 3, "models": ["small"]}});
    }
}

#[test]
fn tasks_and_threads_run_their_completions_side_by_side_and_each_gets_its_own_answer() {
    let threads = "
        from concurrent.futures import ThreadPoolExecutor
        def run(params, context):
            def ask(n):
                return context.call('echo', {'text': context.complete(n)}).data['text']
            return list(ThreadPoolExecutor(64).map(ask, [*(f'n{n}' for n in range(params['count'])), 'task']))";
    for (code, places) in [(GATHERS, 1), (GATHERS, 8), (threads, 1), (threads, 8)] {
        let (site, model) = site();
        site.echo("echo", "").file("many/run.py", code);
        let gateway = site.manifest("many", &format!("readonly: true\ncalls_per_worker: {places}")).start();
        model.will([Says::EchoAfter(40), Says::EchoAfter(8)]);
        let expected = Vec::from_iter((0..50).map(|n| format!("n{n}")).chain(["task".into()]));
        for _ in 0..2 {
            assert_eq!(gateway.call("many", json!({"count": 50})).data(), json!(expected));
        }
    }
}

#[test]
fn the_first_failure_of_a_gather_drops_the_completions_that_have_not_been_sent() {
    for places in [1, 8] {
        let (site, model) = site_with(json!({"timeout": "2s", "concurrency": 64}));
        site.file("many/run.py", GATHERS);
        let gateway = site.manifest("many", &format!("readonly: true\ncalls_per_worker: {places}")).start();
        model.will([Says::Nothing, Says::Refusal("No."), Says::Refusal("No.")]);
        model.will(vec![Says::Nothing; 100]);
        has!(gateway.call("many", json!({"count": 100})), {"error": {"details": {"reason": "refused"}}});
        assert!(model.count() <= 34, "{}", model.count());
    }
}

#[test]
fn a_mistake_in_the_request_is_explained_and_asks_no_model() {
    let (site, model) = site();
    site.set(json!({"limits": {"request_body": "64 KiB"}}));
    site.python("evaluates", "readonly: true", "return eval(params['code'])");
    site.file("forgets/run.py", "async def run(params, context):\n    return context.complete('Hi')['city']");
    let gateway = site.manifest("forgets", "readonly: true").start();
    for (code, words) in [
        ("context.complete(['Hi'])", "takes a prompt as text"),
        ("context.complete(' ')", "the prompt is empty"),
        ("context.complete('Hi', int)", "must be a JSON Schema"),
        ("context.complete('Hi', 'small')", "must be a JSON Schema object"),
        ("context.complete('Hi', {'type': 'nonsense'})", "of the schema"),
        ("context.complete('x' * 100_000)", "limits.request_body"),
    ] {
        says!(gateway.call("evaluates", json!({"code": code}))["error"]["message"], words);
    }
    says!(gateway.run("forgets").fails(200, "skill_error"), "await context.complete");
    assert_eq!(model.count(), 0);
}

#[test]
fn a_call_makes_a_bounded_number_of_completions() {
    let (site, model) = site();
    site.set(json!({"limits": {"completions": 3}}));
    let gateway = site.python("loops", "readonly: true", "while True: context.complete('Hi')").start();
    says!(gateway.run("loops").fails(413, "too_large"), "limits.completions");
    assert_eq!(model.count(), 3);
}

mod system {
    use super::*;

    #[test]
    #[ignore = "needs the network, for pydantic; run with `cargo test-system`"]
    fn a_collections_functions_ask_under_their_own_names() {
        let (site, model) = site_with(json!({"skills": ["text:plain", "text:awaits", "text:typed"]}));
        let module = "
            def plain(context):
                return context.complete('plain')
            async def awaits(context):
                return await context.complete('awaits')
            import pydantic
            class Place(pydantic.BaseModel):
                city: str
            class Trip(pydantic.BaseModel):
                to: Place
            def typed(context):
                return context.complete('typed', Trip)
            def other(context):
                return context.complete('other')";
        site.file("text/text.py", module)
            .manifest("text", "from: {python: text.py}\nreadonly: true\nexpose: {'*': {}}");
        let gateway = site.start();
        gateway.until("text:plain", "ready");
        assert_eq!([gateway.run("text:plain").data(), gateway.run("text:awaits").data()], ["plain", "awaits"]);
        model.will([Says::Text(r#"{"to": {}}"#), Says::Text(r#"{"to": {"city": "Oslo"}}"#)]);
        assert_eq!(gateway.run("text:typed").data(), json!({"to": {"city": "Oslo"}}));
        has!(gateway.run("text:other"), {"error": {"details": {"reason": "model_not_granted"}}});
    }

    #[test]
    #[ignore = "needs Node; run with `cargo test-system`"]
    fn node_gets_answers_and_errors_and_a_models_timeout_leaves_doubt() {
        programs::require("node");
        let (site, model) = site_with(json!({"timeout": "3s", "concurrency": 64}));
        let code = "
            exports.run = async ({ count, schema, catches }, context) => {
              const all = Array.from({ length: count }, (_, n) => context.complete(`n${n}`, schema, 'small'));
              if (catches) return all[0].catch((error) => [error.name, error.code, error.reason, error.retryable]);
              return Promise.all(all);
            };";
        site.file("asks/run.js", code).manifest("asks", "readonly: true\ncalls_per_worker: 8");
        let gateway = site.file("pays/run.js", code).manifest("pays", "readonly: false").start();
        model.will([Says::EchoAfter(40)]);
        let expected = Vec::from_iter((0..50).map(|n| format!("n{n}")));
        assert_eq!(gateway.call("asks", json!({"count": 50})).data(), json!(expected));
        model.will([Says::Text("It is [1]."), Says::CutOff("A"), Says::error(401, ""), Says::Nothing]);
        assert_eq!(gateway.call("asks", json!({"count": 1, "schema": {"type": "array"}})).data(), json!([[1]]));
        let caught = gateway.call("asks", json!({"count": 1, "catches": true})).data();
        assert_eq!(caught, json!(["ModelError", "invalid_output", "cut_off", false]));
        gateway.call("asks", json!({"count": 1})).fails(503, "skill_unavailable");
        let write = gateway.key("k").call("pays", json!({"count": 1}));
        has!(gateway.record(&write), {"status": "skill_error", "in_doubt": true, "error": {"details": {"reason": "model_timeout"}}});

        model.will([Says::error(503, "")]);
        has!(gateway.record(&gateway.key("other").call("pays", json!({"count": 1}))), {"in_doubt": true});

        let before = model.count();
        model.will([Says::Refusal("No.")].into_iter().chain(vec![Says::Nothing; 100]));
        has!(gateway.call("asks", json!({"count": 100})), {"error": {"details": {"reason": "refused"}}});
        assert!(model.count() - before <= 33);
    }
}
