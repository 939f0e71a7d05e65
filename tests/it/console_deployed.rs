//! The console as it is deployed: on several replicas, with an OIDC issuer, and behind a proxy.
//!
//! `cargo test-postgres` runs the ordinary tests here again on Postgres.

use crate::{
    approvals::ask,
    console::{signed_in, token},
    oidc::{Signer, claims_of, publish},
    support::*,
};

/// The same browser, whose next request the load balancer sends to this replica.
fn at(replica: &Gateway, browser: &Client) -> Client {
    let mut browser = browser.clone();
    browser.url.clone_from(&replica.url);
    browser
}

fn refunds() -> Site {
    Site::new().python("refund", "confirmation_required: true", "effect()").closed().clone()
}

/// An issuer that the site's gateways trust.
struct Issuer {
    signer: Signer,
    server: Server,
}

impl Issuer {
    fn of(site: &Site) -> Self {
        let signer = Signer::new("one");
        let server = publish(signer.key_set());
        site.set(json!({"oidc": {"issuer": server.url, "audience": "skillgate", "jwks_url": server.url}}));
        Self { signer, server }
    }

    /// A token with the usual claims, and with these in their place.
    fn token(&self, changes: Value) -> String {
        let mut claims = claims_of(&self.server.url);
        claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        self.signer.sign(&claims)
    }
}

#[test]
fn a_session_and_its_forms_work_on_every_replica_until_it_signs_out_on_any() {
    let site = refunds();
    site.python("pay", "readonly: false", "effect()").with_shared_database();
    let [one, two] = ["one", "two"].map(|name| site.replica(name));
    let [ada, bob] = ["ada", "bob"].map(|name| signed_in(&one, &site.create_key(name, "--role agent,approver")));
    let (form_token, approval) = (token(&ada), ask(&one, 81));
    let post = |browser: &Client, path: &str, token: &str| {
        browser.post_raw(&format!("/ui{path}"), format!("token={token}&choice=approve&key=k")).status
    };

    let (ada_on_two, from_elsewhere) = (at(&two, &ada), at(&two, &ada).with("sec-fetch-site", "cross-site"));
    for (browser, token) in [(&ada_on_two, ""), (&ada_on_two, &token(&bob)), (&from_elsewhere, &form_token)] {
        assert_eq!([post(browser, &approval, token), post(browser, "/skills/pay", token)], [403; 2]);
    }
    assert_eq!([post(&ada_on_two, "/logout", ""), post(&from_elsewhere, "/logout", &form_token)], [403; 2]);
    has!(one.get(&approval), {"status": "pending"});
    assert!(site.effects().is_empty());

    post(&ada_on_two, &approval, &form_token);
    has!(one.get(&approval), {"status": "approved", "decided_by": "ada"});
    let answers = [&ada, &ada_on_two].map(|browser| post(browser, "/skills/pay", &form_token));
    assert_eq!((answers, site.effects().len()), ([200; 2], 1));

    assert_eq!(post(&ada_on_two, "/logout", &form_token), 303);
    assert_eq!([&ada, &ada_on_two, &bob].map(|browser| browser.get("/ui/skills").status), [303, 303, 200]);
}

#[test]
fn an_oidc_token_signs_in_with_its_own_roles_and_project() {
    let site = refunds();
    let issuer = Issuer::of(&site);
    let gateway = site.start();
    let person =
        |sub: &str, role: &str, project: &str| issuer.token(json!({"sub": sub, "roles": [role], "project": project}));
    let approval = ask(&gateway.bearer(&person("bot", "agent", "shop")), 81);
    let record = format!("/ui/invocations/{}", text(&gateway.audit("")[0]["id"]));
    says!(gateway.get("/ui/login").text, "OIDC");

    let [auditor, stranger, outsider, approver] =
        [("auditor", "shop"), ("auditor", "bank"), ("approver", "bank"), ("approver", "shop")]
            .map(|(role, project)| signed_in(&gateway, &person(&format!("{project}-{role}"), role, project)));
    assert_eq!([&auditor, &stranger, &approver].map(|browser| browser.get(&record).status), [200, 404, 403]);
    let approve = |browser: &Client| {
        browser.post_raw(&format!("/ui{approval}"), format!("token={}&choice=approve", token(browser)));
        gateway.get(&approval).ok()
    };
    has!(approve(&auditor), {"status": "pending"});
    has!(approve(&outsider), {"status": "pending"});
    has!(approve(&approver), {"status": "approved", "decided_by": format!("{}#shop-approver", issuer.server.url)});

    let forged = Signer::new("one").sign(&claims_of(&issuer.server.url));
    for wrong in [forged, issuer.token(json!({"aud": "other"})), issuer.token(json!({"exp": 1}))] {
        let reply = gateway.without("authorization").post_raw("/ui/login", format!("key={wrong}"));
        assert!(reply.status == 401 && reply.header("set-cookie").is_none() && !reply.text.contains(&wrong));
    }
}

#[test]
fn a_long_token_signs_in_with_a_short_cookie_and_is_not_stored_in_the_clear() {
    let site = Site::new();
    let groups = Vec::from_iter((0..200).map(|_| uuid::Uuid::now_v7().to_string()));
    let issuer = Issuer::of(&site);
    let (gateway, long) = (site.start(), issuer.token(json!({"groups": groups})));
    assert!(gateway.post_raw("/ui/login", format!("key={long}")).header("set-cookie").unwrap().len() < 300);
    assert_eq!(signed_in(&gateway, &long).get("/ui/skills").status, 200);
    let stored = site.sql("SELECT sealed_key FROM console_sessions").concat();
    assert!(!stored.is_empty() && long.split('.').all(|part| !stored.contains(part)));
}

#[test]
fn a_session_ends_with_its_token_and_says_why() {
    let site = refunds();
    let issuer = Issuer::of(&site);
    let gateway = site.start();
    let approval = ask(&gateway, 81);
    // Clocks may differ by 30 seconds, so this token has four left.
    let brief = issuer.token(json!({"roles": ["approver"], "exp": chrono::Utc::now().timestamp() - 26}));
    let browser = signed_in(&gateway, &brief);
    let form = format!("token={}&choice=approve", token(&browser));
    eventually("the session ends", || browser.get("/ui/approvals").status == 303);
    assert_eq!(browser.post_raw(&format!("/ui{approval}"), form).status, 401);
    says!(browser.get("/ui/login").text, "it has expired");
    has!(gateway.get(&approval), {"status": "pending"});
}

#[test]
fn an_issuer_that_is_added_or_removed_counts_without_a_restart() {
    let site = Site::new();
    let gateway = site.closed().start();
    let offers_tokens = || gateway.get("/ui/login").text.contains("OIDC");
    assert!(!offers_tokens());
    let issuer = Issuer::of(&site);
    site.reconfigure(json!({}));
    eventually("the form offers tokens", offers_tokens);
    let browser = signed_in(&gateway, &issuer.token(json!({})));
    assert_eq!(browser.get("/ui/skills").status, 200);
    site.reconfigure(json!({"oidc": []}));
    eventually("the form offers no tokens", || !offers_tokens());
    assert_eq!(browser.get("/ui/skills").status, 303);
}

#[test]
fn signing_out_counts_even_on_a_replica_that_cannot_check_the_token() {
    let site = Site::new();
    let lagging = site.closed().with_shared_database().replica("lagging");
    let issuer = Issuer::of(&site);
    let browser = signed_in(&site.replica("first"), &issuer.token(json!({})));
    let current = site.replica("current");
    let browser = at(&current, &browser);
    assert_eq!(at(&lagging, &browser).post_raw("/ui/logout", format!("token={}", token(&browser))).status, 303);
    assert_eq!(browser.get("/ui/skills").status, 303);
}

#[test]
fn behind_a_proxy_that_rewrites_the_host_only_the_public_origin_can_send_a_form() {
    let site = Site::new();
    let gateway = site.closed().start();
    let proxy = gateway.without("authorization").with("x-forwarded-host", "gate.example:8443, inner.example");
    let sign_in = |proxy: &Client, origin: &str| {
        let reply =
            proxy.with("origin", origin).post_raw("/ui/login", format!("key={}", text(&site.setting("admin_key"))));
        (reply.status, reply.header("set-cookie").map(|cookie| cookie.contains("; Secure")))
    };
    assert_eq!(sign_in(&proxy, "http://gate.example:8443"), (303, Some(false)));
    assert_eq!(sign_in(&proxy, "https://gate.example:8443"), (303, Some(true)));
    let without_referrers = proxy.with("sec-fetch-site", "same-origin").with("x-forwarded-proto", "https");
    assert_eq!(sign_in(&without_referrers, "null"), (303, Some(true)));
    for origin in ["https://gate.example", "https://elsewhere.example", "null"] {
        assert_eq!(sign_in(&proxy, origin), (403, None), "{origin}");
    }
}

mod system {
    use super::*;

    #[test]
    #[ignore = "needs openssl; run with `cargo test-system`"]
    fn behind_https_the_cookie_is_secure_and_no_link_or_redirect_leaves_the_proxy() {
        let site = refunds();
        tls::write_certificates(&site);
        let gateway = site.start();
        let (proxy, approval) = (tls::TlsProxy::to_url(&gateway.url, &site, false), ask(&gateway, 81));
        let authority = reqwest::Certificate::from_pem(&fs::read(site.path("ca.crt")).unwrap()).unwrap();
        let https = reqwest::blocking::Client::builder().no_proxy().tls_certs_only([authority]);
        let https = https.redirect(reqwest::redirect::Policy::none()).build().unwrap();
        let get = |path: &str, cookie: &str| {
            https.get(format!("{}{path}", proxy.url)).header("cookie", cookie).send().unwrap()
        };
        let post = |path: &str, cookie: &str, form: String| {
            let request = https.post(format!("{}{path}", proxy.url)).header("origin", &proxy.url);
            request.header("cookie", cookie).body(form).send().unwrap()
        };
        let header = |reply: &reqwest::blocking::Response, name| reply.headers()[name].to_str().unwrap().to_owned();

        let page = format!("/ui{approval}");
        let login = header(&get(&page, ""), "location");
        let next = login.strip_prefix("/ui/login?").unwrap();
        let welcome = post("/ui/login", "", format!("key={}&{next}", site.create_key("ada", "--role admin")));
        let set_cookie = header(&welcome, "set-cookie");
        says!(set_cookie, "; Secure", "; HttpOnly", "; SameSite=Lax", "; Path=/ui");
        assert_eq!(header(&welcome, "location"), page);

        let cookie = set_cookie.split(';').next().unwrap();
        for path in [&page, "/ui", "/ui/skills", "/ui/skills/refund", "/ui/audit", "/ui/approvals"] {
            let html = get(path, cookie).error_for_status().unwrap().text().unwrap();
            let links = ["href=\"", "action=\"", "src=\""].into_iter().flat_map(|name| html.split(name).skip(1));
            let links = Vec::from_iter(links.map(|rest| rest.split('"').next().unwrap().replace("&#x2f;", "/")));
            let base = url::Url::parse(&proxy.url).unwrap();
            let leaves = |link: &&String| base.join(link).unwrap().origin() != base.origin();
            assert!(links.len() > 5 && links.iter().find(leaves).is_none(), "{path}: {links:?}");
        }

        let form = format!("token={}&choice=approve", token(&gateway.without("authorization").with("cookie", cookie)));
        assert!(header(&post(&page, cookie, form.clone()), "location").starts_with("/ui/"));
        has!(gateway.get(&approval), {"status": "approved", "decided_by": "ada"});
        says!(header(&post("/ui/logout", cookie, form), "set-cookie"), "Max-Age=0", "; Secure");
        assert_eq!(get(&page, cookie).status(), 303);
    }
}
