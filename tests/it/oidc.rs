//! Bearer tokens from an issuer on loopback.

mod system;

use std::sync::{Arc, Mutex};

use aws_lc_rs::{
    rand::SystemRandom,
    rsa::KeySize,
    signature::{self, ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, Ed25519KeyPair, KeyPair, RsaKeyPair},
};
use base64::prelude::*;

use crate::support::*;

fn encode(bytes: impl AsRef<[u8]>) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

pub struct Signer(&'static str, EcdsaKeyPair);

impl Signer {
    pub fn new(id: &'static str) -> Self {
        Self(id, EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap())
    }

    pub fn key_set(&self) -> Value {
        let (x, y) = self.1.public_key().as_ref()[1..].split_at(32);
        json!({"keys": [{"kty": "EC", "crv": "P-256", "kid": self.0, "x": encode(x), "y": encode(y)}]})
    }

    pub fn sign(&self, claims: &Value) -> String {
        token("ES256", self.0, claims, |message| self.1.sign(&SystemRandom::new(), message).unwrap())
    }
}

fn token<S: AsRef<[u8]>>(algorithm: &str, key_id: &str, claims: &Value, sign: impl Fn(&[u8]) -> S) -> String {
    let parts = [json!({"alg": algorithm, "kid": key_id}), claims.clone()];
    let message = parts.map(|part| encode(part.to_string())).join(".");
    format!("{message}.{}", encode(sign(message.as_bytes())))
}

pub fn claims_of(issuer: &str) -> Value {
    let exp = chrono::Utc::now().timestamp() + 600;
    json!({"iss": issuer, "aud": "skillgate", "sub": "7", "exp": exp, "roles": ["agent"]})
}

/// A server that answers every request with this document.
pub fn publish(document: Value) -> Server {
    Server::start(move |_, _| respond(200, &[], &document))
}

#[track_caller]
fn await_log(gateway: &Gateway, part: &str) {
    eventually(&format!("the log says {part:?}"), || gateway.log().contains(part));
}

#[test]
fn a_token_is_checked_against_its_issuers_cached_and_rotating_keys() {
    let signer = Signer::new("one");
    let published = Arc::new(Mutex::new(signer.key_set()));
    let keys = published.clone();
    let issuer = Server::start(move |request, _| {
        let url = format!("http://{}", request.headers["host"].to_str().unwrap());
        let discovery = json!({"issuer": url, "jwks_uri": format!("{url}/keys")});
        respond(200, &[], if request.target == "/keys" { keys.lock().unwrap().clone() } else { discovery })
    });
    let oidc =
        json!({"issuer": issuer.url, "audience": "skillgate", "roles": {"bots": ["agent"]}, "project_claim": "team"});
    let gateway = Site::new().echo("echo", "").set(json!({"oidc": oidc})).start();
    let now = chrono::Utc::now().timestamp();
    let claims =
        json!({"iss": issuer.url, "aud": "skillgate", "sub": "7", "exp": now + 600, "roles": ["bots"], "team": "shop"});

    let caller = gateway.bearer(&signer.sign(&claims));
    has!(caller.record(&caller.run("echo")), {"caller": format!("{}#7", issuer.url), "project": "shop"});
    let fetched = issuer.requests().len();
    caller.post("/skills/reload", Value::Null).fails(403, "forbidden");
    for (claim, value, cause) in [
        ("exp", json!(now - 600), "expired"),
        ("exp", Value::Null, "`exp`"),
        ("nbf", json!(now + 600), "not valid yet"),
        ("aud", json!("other"), "audience"),
        ("iss", json!("https://other.example"), "issuer"),
        ("team", Value::Null, "`team`"),
    ] {
        let mut wrong = claims.clone();
        wrong[claim] = value;
        says!(gateway.bearer(&signer.sign(&wrong)).run("echo").fails(401, "unauthenticated"), cause);
    }
    assert_eq!(issuer.requests().len(), fetched);
    let unsigned = format!("{}.{}.", encode(r#"{"alg":"none"}"#), encode(claims.to_string()));
    for token in [unsigned, Signer::new("one").sign(&claims), String::new()] {
        gateway.bearer(&token).run("echo").fails(401, "unauthenticated");
    }

    let next = Signer::new("two");
    *published.lock().unwrap() = next.key_set();
    eventually("the new key works", || gateway.bearer(&next.sign(&claims)).run("echo").status == 200);
    caller.run("echo").fails(401, "unauthenticated");
}

#[test]
fn every_public_key_algorithm_is_accepted_but_only_with_a_key_that_allows_it() {
    let (random, rsa, edwards) =
        (SystemRandom::new(), RsaKeyPair::generate(KeySize::Rsa2048).unwrap(), Ed25519KeyPair::generate().unwrap());
    let curves = [
        ("ES256", "P-256", &ECDSA_P256_SHA256_FIXED_SIGNING),
        ("ES384", "P-384", &signature::ECDSA_P384_SHA384_FIXED_SIGNING),
        ("ES512", "P-521", &signature::ECDSA_P521_SHA512_FIXED_SIGNING),
    ]
    .map(|(algorithm, curve, kind)| (algorithm, curve, EcdsaKeyPair::generate(kind).unwrap()));
    let [n, e] = [rsa.public_key().modulus().big_endian_without_leading_zero(), &[1, 0, 1]].map(encode);
    let mut keys = vec![
        json!({"kty": "RSA", "kid": "rsa", "n": n, "e": e}),
        json!({"kty": "RSA", "kid": "only-rs256", "alg": "RS256", "n": n, "e": e}),
        json!({"kty": "OKP", "kid": "edwards", "alg": "Ed25519", "crv": "Ed25519", "x": encode(edwards.public_key())}),
    ];
    for (algorithm, curve, pair) in &curves {
        let point = &pair.public_key().as_ref()[1..];
        let (x, y) = point.split_at(point.len() / 2);
        keys.push(json!({"kty": "EC", "kid": curve, "alg": algorithm, "crv": curve, "x": encode(x), "y": encode(y)}));
    }
    let issuer = publish(json!({"keys": keys}));
    let oidc = json!({"issuer": issuer.url, "audience": "skillgate", "jwks_url": issuer.url});
    let (gateway, claims) = (Site::new().set(json!({"oidc": oidc})).start(), claims_of(&issuer.url));
    let status = |token: String| gateway.bearer(&token).get("/tools").status;

    for (algorithm, curve, pair) in &curves {
        let sign = |message: &[u8]| pair.sign(&random, message).unwrap();
        assert_eq!(status(token(algorithm, curve, &claims, sign)), 200, "{algorithm}");
        assert_eq!(status(token(algorithm, curve, &claims, |_| sign(b"other"))), 401, "{algorithm}");
    }
    for algorithm in ["EdDSA", "Ed25519"] {
        assert_eq!(status(token(algorithm, "edwards", &claims, |message| edwards.sign(message))), 200, "{algorithm}");
    }
    for (algorithm, key_id, padding, expected) in [
        ("RS256", "only-rs256", &signature::RSA_PKCS1_SHA256, 200),
        ("RS384", "rsa", &signature::RSA_PKCS1_SHA384, 200),
        ("RS512", "rsa", &signature::RSA_PKCS1_SHA512, 200),
        ("PS256", "rsa", &signature::RSA_PSS_SHA256, 200),
        ("PS384", "rsa", &signature::RSA_PSS_SHA384, 200),
        ("PS512", "rsa", &signature::RSA_PSS_SHA512, 200),
        ("PS256", "only-rs256", &signature::RSA_PSS_SHA256, 401),
    ] {
        let sign = |message: &[u8]| {
            let mut signature = [0; 256];
            rsa.sign(padding, &random, message, &mut signature).map(|()| signature).unwrap()
        };
        assert_eq!(status(token(algorithm, key_id, &claims, sign)), expected, "{algorithm} {key_id}");
    }
}

#[test]
fn client_id_stands_for_the_audience_only_in_cognitos_access_tokens() {
    let signer = Signer::new("one");
    let keys = publish(signer.key_set());
    // The pool is only a name in the tokens, in a region that does not exist. Its keys come from loopback.
    let pool = "https://cognito-idp.xx-test-1.amazonaws.com/xx-test-1_Shop";
    let oidc = [pool, &keys.url].map(
        |issuer| json!({"issuer": issuer, "audience": "app", "jwks_url": keys.url, "roles_claim": "cognito:groups"}),
    );
    let gateway = Site::new().echo("echo", "").set(json!({"oidc": oidc})).start();
    let exp = claims_of(pool)["exp"].take();
    let access = json!({"iss": pool, "sub": "7", "exp": exp, "token_use": "access", "client_id": "app", "cognito:groups": ["agent"]});
    let caller = gateway.bearer(&signer.sign(&access));
    has!(caller.record(&caller.run("echo")), {"caller": format!("{pool}#7")});
    for (claim, value, cause) in [
        ("client_id", json!("other-app"), "`client_id` is not `app`"),
        ("client_id", json!(null), "`client_id` is not `app`"),
        ("token_use", json!("id"), "`aud`"),
        ("token_use", json!(null), "`aud`"),
        ("aud", json!("https://other.example"), "audience is not `app`"),
        ("iss", json!(keys.url), "`aud`"),
    ] {
        let mut wrong = access.clone();
        wrong[claim] = value;
        says!(gateway.bearer(&signer.sign(&wrong)).run("echo").fails(401, "unauthenticated"), cause);
    }
}

#[test]
fn redirects_are_followed_and_the_token_never_leaves_its_origin() {
    let signer = Signer::new("one");
    let home = Arc::new(Mutex::new(String::new()));
    let back = home.clone();
    let elsewhere = Server::start(move |_, _| respond(307, &[("location", &back.lock().unwrap())], ""));
    let (away, keys) = (elsewhere.url.clone(), signer.key_set());
    let issuer = Server::start(move |request, _| {
        let url = format!("http://{}", request.headers["host"].to_str().unwrap());
        match &*request.target {
            "/moved" => respond(200, &[], json!({"issuer": url, "jwks_uri": format!("{url}/keys")})),
            "/keys" => respond(302, &[("location", &away)], ""),
            "/back" => respond(200, &[], &keys),
            _ => respond(301, &[("location", "/moved")], ""),
        }
    });
    *home.lock().unwrap() = format!("{}/back", issuer.url);
    let site = Site::new();
    let oidc = json!({"issuer": issuer.url, "audience": "skillgate", "token_file": "token"});
    let gateway = site.write("token", "first\n").set(json!({"oidc": oidc})).start();
    let caller = gateway.bearer(&signer.sign(&claims_of(&issuer.url)));
    eventually("the token works", || caller.get("/tools").status == 200);

    let tokens = |server: &Server| -> Vec<_> {
        let sent = server.requests().into_iter().map(|request| request.headers.get("authorization").cloned());
        sent.map(|header| header.map_or(String::new(), |header| header.to_str().unwrap().into())).collect()
    };
    for (request, token) in issuer.requests().iter().zip(tokens(&issuer)) {
        assert_eq!(token, if request.target == "/back" { "" } else { "Bearer first" }, "{}", request.target);
    }
    site.write("token", "second");
    let unknown = gateway.bearer(&Signer::new("two").sign(&claims_of(&issuer.url)));
    eventually("the new token is sent", || {
        unknown.get("/tools").fails(401, "unauthenticated");
        tokens(&issuer).contains(&"Bearer second".into())
    });
    assert!(tokens(&elsewhere).iter().all(String::is_empty));
}

#[test]
fn a_document_on_another_origin_cannot_choose_a_request_that_carries_the_token() {
    let home = Arc::new(Mutex::new(String::new()));
    let named = home.clone();
    let elsewhere = Server::start(move |_, _| {
        let home = named.lock().unwrap();
        respond(200, &[], json!({"issuer": *home, "jwks_uri": format!("{home}/chosen")}))
    });
    let away = elsewhere.url.clone();
    let issuer = Server::start(move |_, _| respond(302, &[("location", &away)], ""));
    home.lock().unwrap().clone_from(&issuer.url);
    let oidc = json!({"issuer": issuer.url, "audience": "skillgate", "token_file": "token"});
    let _gateway = Site::new().write("token", "secret").set(json!({"oidc": oidc})).start();
    let chosen = || issuer.requests().into_iter().find(|request| request.target == "/chosen");
    eventually("the keys are asked for", || chosen().is_some());
    assert!(!chosen().unwrap().headers.contains_key("authorization"));
}

#[test]
fn a_redirect_that_leads_nowhere_is_explained() {
    for (location, cause) in [("/again", "more than 5 redirects"), ("file:///keys.json", "not an http or https URL")] {
        let issuer = Server::start(move |_, _| respond(302, &[("location", location)], ""));
        await_log(&Site::new().set(json!({"oidc": {"issuer": issuer.url, "audience": "skillgate"}})).start(), cause);
    }
}

#[test]
fn a_file_that_cannot_be_used_stops_the_start() {
    let issuer = publish(Value::Null);
    for (setting, file, cause) in [
        ("ca_file", "absent", "cannot read absent"),
        ("ca_file", "empty", "no PEM certificate"),
        ("token_file", "absent", "cannot read `token_file`"),
        ("token_file", "empty", "must hold one token"),
    ] {
        let site = Site::new();
        site.write("empty", "\n").set(json!({"oidc": {"issuer": issuer.url, "audience": "skillgate", setting: file}}));
        says!(site.cli(&["serve"]).unwrap_err(), setting, cause);
    }
    assert!(issuer.requests().is_empty());
}
