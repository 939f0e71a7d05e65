//! What skills learn of the end user, and callers who are one.

use crate::{
    console, credentials,
    oidc::{Signer, claims_of, publish},
    support::*,
};

const USER: &str = "x-on-behalf-of";
const WHO: &str = "effect(); return [context.on_behalf_of, context.claims and context.claims.get('team')]";

/// An issuer whose tokens are the end user in their claim `/user/id`.
struct Issuer {
    signer: Signer,
    keys: Server,
}

impl Issuer {
    fn trusted_by(site: &Site) -> Self {
        let signer = Signer::new("one");
        let keys = publish(signer.key_set());
        let oidc = json!({"issuer": keys.url, "jwks_url": keys.url, "audience": "skillgate", "user_claim": "/user/id"});
        site.closed().set(json!({"oidc": oidc}));
        Self { signer, keys }
    }

    /// All its tokens have the same subject, and so are one caller.
    fn token(&self, user: &str, more: Value) -> String {
        let mut claims = claims_of(&self.keys.url);
        claims["user"] = json!({"id": user});
        claims.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        self.signer.sign(&claims)
    }
}

#[test]
fn a_question_is_not_linked_to_a_call_of_another_project_or_end_user() {
    let site = Site::new();
    let issuer = Issuer::trusted_by(&site);
    let url = &issuer.keys.url;
    site.set(json!({"oidc": {
        "issuer": url, "jwks_url": url, "audience": "skillgate", "user_claim": "/user/id", "project_claim": "team",
    }}));
    let gateway = site.echo("stock", "description: Stock of an item").start();
    let chat = |user, team| gateway.bearer(&issuer.token(user, json!({"team": team}))).with("x-conversation-id", "c");
    let (ann, bob, elsewhere) = (chat("ann", "shop"), chat("bob", "shop"), chat("ann", "depot"));
    ann.post("/route", json!({"query": "Is it in stock?"})).ok();
    for other in [&elsewhere, &bob] {
        assert_eq!(other.record(&other.run("stock"))["question"], Value::Null);
    }
    elsewhere.post("/route", json!({"query": "Any item left?"})).ok();
    has!(ann.record(&ann.run("stock")), {"question": {"query": "Is it in stock?"}});
}

#[test]
fn code_commands_scripts_and_pipelines_learn_who_is_asking() {
    let site = Site::new();
    let issuer = Issuer::trusted_by(&site);
    crate::scripts::add_guide(&site, "guide");
    site.python("who", "readonly: true", WHO).shell("command", "", "printenv SKILL_CONTEXT");
    let steps = "
        description: Steps.
        pipeline:
          - {skill_id: who, output_alias: who}
          - skill_id: echo
            when: context.on_behalf_of
            input_template: {team: '{{ context.claims.team | default(0) }}'}
            output_alias: own
        returns: ['{{ who.data }}', '{{ context.on_behalf_of }}', '{{ own.data }}']";
    site.file("steps.yaml", steps).echo("echo", "").set(json!({"sandbox": {"unconfined_scripts": true}}));
    let gateway = site.start();
    let (ann, bob) = (gateway.bearer(&issuer.token("ann", json!({"team": "red"}))), gateway.with(USER, "bob"));
    assert_eq!(ann.run("steps").data(), json!([["ann", "red"], "ann", {"team": "red"}]));
    assert_eq!(bob.run("steps").data(), json!([["bob", null], "bob", {"team": 0}]));
    assert_eq!(gateway.run("steps").data(), json!([[null, null], null, null]));
    has!(ann.run("command").data(), {"on_behalf_of": "ann", "claims": {"sub": "7", "team": "red"}});
    let script = crate::scripts::shell(&ann, "printenv SKILL_CONTEXT", json!({})).data();
    has!(parse(text(&script["stdout"])), {"on_behalf_of": "ann", "claims": {"team": "red"}});
}

#[test]
fn a_step_may_still_be_called_context_and_a_pipeline_sees_no_secrets() {
    let site = Site::new();
    let pipeline = |name: &str, steps: &str| _ = site.file(name, &format!("description: Steps.\npipeline: {steps}"));
    let first = "{skill_id: echo, alias: context, input: {n: 1}}";
    pipeline("old.yaml", &format!("[{first}, {{skill_id: echo, input: {{n: '{{{{ context.data.n + 1 }}}}'}}}}]"));
    pipeline("both.yaml", &format!("[{{skill_id: echo, when: context.on_behalf_of}}, {first}]"));
    pipeline("nosy.yaml", "[{skill_id: echo, input: {n: '{{ context.secrets }}'}}]");
    pipeline("private.yaml", "[{skill_id: secretive, input: {pin: '{{ context.on_behalf_of }}'}}]");
    let gateway = site.echo("echo", "").echo("secretive", "parameters: [{name: pin, sensitive: true}]").start();
    assert_eq!(gateway.with(USER, "ann").run("old").data(), json!({"n": 2}));
    says!(gateway.skill("both"), "`context` is not the alias of an earlier step");
    says!(gateway.skill("nosy"), "has no `secrets`");
    assert_eq!(gateway.with(USER, "ann").run("private").data(), json!({"pin": "ann"}));
}

#[test]
fn each_request_to_a_service_names_its_own_user_even_where_sessions_are_shared() {
    let (site, upstream) = (Site::new(), credentials::upstream(|_| true));
    credentials::add_requests(
        &site,
        &upstream,
        "",
        &json!({"X-User": "{{ context.on_behalf_of }}"}),
        "session: shared",
    );
    let gateway = site.start();
    assert!(upstream.requests().iter().all(|listing| !listing.headers.contains_key("x-user")));
    for skill in ["http_read", "api:read", "mcp:read"] {
        let users = ["ann", "{{ secrets }}, x=1", "ann", ""];
        let seen = together(4, |number| gateway.with(USER, users[number]).run(skill).data());
        assert_eq!(each(&json!(seen), "/user"), json!(["ann", users[1], "ann", null]), "{skill}");
        if skill == "mcp:read" {
            let [ann, other, again, nobody] = [0, 1, 2, 3].map(|number| &seen[number]["session"]);
            assert!(ann == again && ann != other && ann != nobody && other != nobody);
        }
    }
}

#[test]
fn a_users_text_stays_text_and_a_missing_claim_sends_nothing() {
    let (site, upstream) = (Site::new(), credentials::upstream(|_| true));
    let issuer = Issuer::trusted_by(&site);
    credentials::add_requests(&site, &upstream, "", &json!({"X-User": "{{ context.claims.team }}"}), "");
    let url = format!("{}/users/{{{{ context.on_behalf_of }}}}/orders", upstream.url);
    site.manifest("orders", &format!("readonly: true\nrun: {}", json!({"http": {"url": url}})));
    let gateway = site.start();
    for skill in ["http_read", "api:read", "mcp:read"] {
        let run = |claims| gateway.bearer(&issuer.token("ann", claims)).run(skill);
        ["red", "blue"].iter().for_each(|team| has!(run(json!({"team": team})).data(), {"user": team}));
        says!(run(json!({})).fails(403, "forbidden"), "`context.claims.team`");
        gateway.run(skill).fails(403, "forbidden");
        run(json!({"team": "red\r\nX-Admin: 1"})).fails(400, "invalid_request");
    }
    gateway.with(USER, "../admin?all=1").run("orders").fails(400, "invalid_request");
    gateway.run("orders").fails(400, "invalid_request");
    gateway.with(USER, "a/b?c#d").run("orders").data();
    let targets = upstream.requests().into_iter().map(|request| request.target);
    assert_eq!(Vec::from_iter(targets.filter(|it| it.contains("orders"))), ["/users/a%2Fb%3Fc%23d/orders"]);
}

#[test]
fn a_caller_who_is_an_end_user_cannot_name_another_on_any_way_in() {
    let site = Site::new();
    let issuer = Issuer::trusted_by(&site);
    let gateway = site.python("who", "readonly: true", WHO).start();
    for key in [issuer.token("ann", json!({})), site.create_key("anns-laptop", "--role agent --user ann")] {
        let (ann, before) = (gateway.bearer(&key), site.effects().len());
        let (call, file) = (ann.run("who"), ann.upload("a.txt", "hers"));
        has!(ann.record(&call), {"on_behalf_of": "ann", "result": ["ann", null]});
        assert_eq!(ann.with(USER, "ann").tool("who", json!({})), json!(["ann", null]));
        assert_eq!(ann.with(USER, "ann").download(&file).text, "hers");

        let as_bob = ann.with(USER, "bob");
        let refused = as_bob.run("who");
        says!(refused.fails(403, "forbidden"), "`ann`", "X-On-Behalf-Of");
        has!(ann.record(&refused), {"on_behalf_of": "ann", "status": "forbidden"});
        for reply in [
            as_bob.turn(&[("who", json!({}))]),
            as_bob.mcp("tools/call", json!({"name": "who", "arguments": {}})),
            as_bob.get("/tools"),
            as_bob.post("/route", json!({"query": "who"})),
            as_bob.try_upload("b.txt", "his"),
            as_bob.download(&file),
            as_bob.delete(&format!("/files/{}", text(&file["id"]))),
            as_bob.post(&format!("/invocations/{}/cancel", call.id()), Value::Null),
        ] {
            assert!(reply.status == 403 && reply.text.contains("forbidden"), "{} {}", reply.status, reply.text);
        }

        let page = console::signed_in(&gateway, &key);
        let form = format!("token={}", console::token(&page));
        assert_eq!(page.with(USER, "bob").post_raw("/ui/skills/who", form.clone()).status, 403);
        assert_eq!(page.post_raw("/ui/skills/who", form).status, 200);
        has!(ann.audit("limit=1"), [{"on_behalf_of": "ann", "reason": "tried in the console"}]);
        assert_eq!(page.get(&format!("/ui/files/{}", text(&file["id"]))).text, "hers");
        assert_eq!(site.effects().len() - before, 3);
    }
    let nobody = gateway.bearer(&issuer.token("ann", json!({"user": {}})));
    says!(nobody.run("who").fails(401, "unauthenticated"), "`/user/id`");
}

#[test]
fn a_keys_user_is_listed_and_survives_rotation() {
    let site = Site::new();
    let gateway = site.python("who", "", WHO).closed().start();
    site.create_key("laptop", "--role agent --user ann@example.com");
    let rotated = site.cli(&["keys", "rotate", "laptop"]).unwrap();
    assert_eq!(gateway.bearer(rotated.trim()).run("who").data()[0], "ann@example.com");
    has!(parse(&site.cli(&["keys", "list", "--json"]).unwrap()), {"items": [{"user": "ann@example.com"}]});
    says!(site.cli(&["keys", "list"]).unwrap(), "ann@example.com");
    says!(site.cli(&["keys", "create", "other", "--role", "agent", "--user", ""]).unwrap_err(), "--user");
}

#[test]
fn end_users_of_one_caller_get_none_of_each_others_records_approvals_and_files() {
    let site = Site::new();
    let issuer = Issuer::trusted_by(&site);
    site.python("report", "", "return context.attach(b'private', 'a.txt')");
    let gateway = site.python("pay", "confirmation_required: true", "effect()").start();
    let [ann, bob] = ["ann", "bob"].map(|user| gateway.bearer(&issuer.token(user, json!({}))));
    let (call, approval) = (ann.run("report"), ann.run("pay")["error"]["details"]["approval_id"].clone());
    let (id, file) = (call.id(), call.data()["id"].clone());
    for path in [
        format!("/invocations/{id}"),
        format!("/invocations/{id}/result"),
        format!("/invocations/{id}/files/a.txt"),
        format!("/files/{}", text(&file)),
        format!("/approvals/{}", text(&approval)),
    ] {
        assert_eq!([ann.get(&path).status, bob.get(&path).status], [200, 404], "{path}");
    }
    assert_eq!([bob.audit(""), bob.get("/approvals").ok()["items"].clone()], [json!([]), json!([])]);
    ann.with("x-conversation-id", "c").post("/route", json!({"query": "pay my lawyer"})).ok();
    assert_eq!([&ann, &bob].map(|user| user.get("/conversations/c").text.contains("lawyer")), [true, false]);
    assert_eq!([&ann, &bob].map(|user| user.get("/audit/stats")["calls"].clone()), [json!(2), json!(0)]);
    let link = format!("/ui/files/{}?on_behalf_of=ann", text(&file));
    assert_eq!([ann.get(&link).status, bob.get(&link).status], [200, 403]);
}

#[test]
fn a_model_pages_only_through_its_own_users_results() {
    let gateway = Site::new().echo("echo", "").start();
    let call = gateway.with(USER, "ann").call("echo", json!({"note": "hers"}));
    let read = |user| gateway.with(USER, user).call("skillgate_read_result", json!({"invocation_id": call.id()}));
    says!(read("ann").data(), "hers");
    read("bob").fails(404, "not_found");
    says!(read("").data(), "hers");
}

#[test]
fn a_cached_or_running_read_is_shared_only_by_tokens_of_the_same_user_and_claims() {
    let site = Site::new();
    let issuer = Issuer::trusted_by(&site);
    let body = WHO.replace("effect();", "effect(); gate();");
    let gateway = site.python("who", "readonly: true\ncache: 1h\ncalls_per_worker: 8", &body).start();
    let run = |user, team, mut more: Value| {
        more["team"] = json!(team);
        gateway.bearer(&issuer.token(user, more)).run("who")
    };
    let askers = [("ann", "red"), ("ann", "blue"), ("bob", "red")];
    thread::scope(|scope| {
        for (user, team) in askers {
            scope.spawn(move || assert_eq!(run(user, team, json!({"jti": "1"})).data(), json!([user, team])));
        }
        site.await_effects(3);
        site.open_gate();
    });
    for (user, team) in askers {
        let renewed = json!({"jti": "2", "iat": 1, "exp": chrono::Utc::now().timestamp() + 900});
        has!(run(user, team, renewed), {"data": [user, team], "meta": {"cached": true}});
    }
    assert_eq!(site.effects().len(), 3);
}

#[test]
fn a_person_who_signs_in_is_their_own_end_user_and_policies_see_their_claims() {
    let site = Site::new();
    let issuer = Issuer::trusted_by(&site);
    let policy =
        json!({"name": "staff", "skills": "who", "when": "'staff' not in context.claims.groups", "then": "deny"});
    site.set(json!({"oidc": {"user_claim": null, "scopes": ["tools"]}, "policies": [policy]}));
    let gateway = site.python("who", "readonly: true", "return context.on_behalf_of").start();
    let signed_in = |claims| gateway.bearer(&issuer.token("", claims));
    let ann = signed_in(json!({"sub": "ann", "groups": ["staff"]}));
    assert_eq!(ann.run("who").data(), "ann");
    ann.with("x-on-behalf-of", "bob").run("who").fails(403, "forbidden");
    for outsider in [signed_in(json!({"sub": "ann", "groups": []})), signed_in(json!({"sub": "ann"})), gateway.clone()]
    {
        outsider.run("who").fails(403, "policy_denied");
    }
}
