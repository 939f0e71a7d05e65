//! Long lists, and the pages that explain: replays, statuses, routing and wrong addresses.

use std::collections::BTreeSet;

use crate::support::*;

/// Adds a collection of this many skills.
pub fn with_jobs(site: &Site, count: usize) -> &Site {
    let functions = (0..count).map(|number| format!("def job_{number}():\n    'Does one job.'\n"));
    site.file("work/jobs.py", &functions.collect::<String>());
    site.manifest("work", "from: {python: jobs.py}\nreadonly: true\nexpose: {'*': {}}")
}

#[test]
fn five_hundred_skills_are_paged_and_found_by_words_with_typos() {
    let site = Site::new();
    with_jobs(&site, 499);
    let gateway = site.echo("refund", "name: orders:refund\ndescription: Pays a customer back.").start();
    let skills = |page: &Reply| {
        let links = page.links().into_iter().filter(|(_, address)| address.starts_with("/ui/skills/"));
        links.map(|(name, _)| name).collect::<Vec<_>>()
    };
    for (first, count) in [("", 500), ("?q=jobs+one", 499)] {
        let (mut next, mut seen) = (Some(first.to_owned()), BTreeSet::new());
        while let Some(query) = next {
            let page = gateway.get(&format!("/ui/skills{query}"));
            says!(page.words(), format!(" of {count}"));
            assert!(skills(&page).into_iter().all(|name| seen.insert(name)));
            next = page.links().into_iter().find(|(words, _)| words == "Next").map(|(_, address)| address);
        }
        assert_eq!(seen.len(), count);
    }
    for filter in ["refund+order", "refnud", "custmer+pay"] {
        assert_eq!(skills(&gateway.get(&format!("/ui/skills?q={filter}&page=9"))), ["orders:refund"]);
    }
}

#[test]
fn a_replay_says_when_it_leaves_differences_out() {
    let site = Site::new();
    let gateway = site.python("list", "readonly: true", "return [0] * params['n']").closed().start();
    let calls = [100, 101].map(|count| gateway.call("list", json!({"n": count})));
    site.code("list", "return [1] * params['n']");
    gateway.reload();
    for (call, is_cut) in calls.iter().zip([false, true]) {
        let action = format!("/invocations/{}/replay", call.id());
        let replay = gateway.post(&action, Value::Null).ok();
        assert_eq!((items(&replay["differences"]).len(), &replay["truncated"]), (100, &json!(is_cut)));
        assert_eq!(gateway.admin().submit(&format!("/ui{action}"), &[]).words().contains("only the first 100"), is_cut);
    }
}

#[test]
fn a_skills_status_is_explained_in_the_list_and_on_its_page() {
    let site = Site::new();
    let gateway = site.echo("edited", "").echo("off", "").echo("held", "").closed().start();
    site.manifest("edited", "timeout: soon");
    gateway.post("/skills/off/disable", json!({})).ok();
    gateway.post("/skills/held/pin", json!({"revision": gateway.skill("held")["revision"]})).ok();
    for (skill, status, meaning) in [
        ("edited", "stale", "the last good one still does"),
        ("off", "disabled", "its calls are refused"),
        ("held", "pinned", "has chosen the revision"),
    ] {
        gateway.until(skill, status);
        for page in [format!("/ui/skills/{skill}"), format!("/ui/skills?status={status}"), "/ui/statuses".into()] {
            says!(gateway.get(&page).words(), meaning);
        }
    }
}

#[test]
fn routing_says_why_the_expected_skill_lost_and_what_to_change() {
    let site = Site::new();
    site.echo("stock", "description: Stock of an item").echo("price", "description: Price of an item");
    site.echo("cart", "description: Items in a cart\nrequires_entities: [user]\nnegative_examples: [Sell a cart]");
    let gateway = site.echo("broken", "timeout: soon").start();
    let explain = |query: &str, skill: &str| {
        gateway.post("/route", json!({"query": query, "expected_skill": skill, "limit": 1})).ok()["expected"].take()
    };
    let causes = |query: &str, skill: &str| each(&explain(query, skill)["causes"], "/kind");
    has!(explain("Is the item in stock?", "stock"), {"offered": true, "rank": 1, "causes": []});
    let worth = "What is the stock worth?";
    has!(explain(worth, "price"), {"offered": false, "rank": null});
    has!(causes(worth, "price"), ["outranked", "missing_words"]);
    has!(explain("The stock of the item", "price"), {"offered": false, "rank": 3});
    has!(causes("Tell me a joke", "price"), ["below_threshold", "missing_words"]);
    says!(causes("Sell the stock of a cart", "cart"), "negative_example");
    has!(causes(worth, "broken"), ["not_serving"]);
    let narrowed = gateway.with("x-allow-skills", "stock");
    narrowed.post("/route", json!({"query": worth, "expected_skill": "price"})).fails(404, "unknown_skill");

    let page = |query: &str| gateway.get(&format!("/ui/routing?{query}")).words();
    says!(page("query=cart&entities=sku&expected_skill=cart"), "requires the entities \"user\"", "`requires_entities`");
    let asked = format!("query={worth}&expected_skill=price");
    says!(page(&asked), "`stock` ranks higher", "\"worth\"", "`applicable_scenes` of `price`", "`negative_examples`");
    site.echo("price", &format!("description: Price of an item\napplicable_scenes: ['{worth}']"));
    site.echo("stock", &format!("description: Stock of an item\nnegative_examples: ['{worth}']"));
    gateway.reload();
    says!(page(&asked), "price comes first, as expected");
}

#[test]
fn a_wrong_address_under_the_console_gets_a_page() {
    let gateway = Site::new().closed().start();
    for (path, status) in [
        ("/ui/nothing", 404),
        ("/ui/skills/none/more", 404),
        ("/ui/skills/none", 404),
        ("/ui/invocations/none", 404),
        ("/ui/files/none", 404),
        ("/ui/invocations/%ff", 400),
        ("/ui/invocations/none/resolve", 405),
    ] {
        let page = gateway.get(path);
        assert_eq!((page.status, &*page.link("overview")), (status, "/ui"), "{path}");
        says!(page.header("content-security-policy").unwrap(), "default-src 'none'");
    }
    says!(gateway.without("authorization").get("/ui/nothing").words(), "no page /ui/nothing");
    gateway.get("/uix").fails(404, "not_found");
}
