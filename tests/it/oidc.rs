//! Bearer tokens from an issuer on loopback.

use std::sync::{Arc, Mutex};

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair};
use base64::prelude::*;

use crate::support::*;

fn encode(bytes: impl AsRef<[u8]>) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

struct Signer(&'static str, EcdsaKeyPair);

impl Signer {
    fn new(id: &'static str) -> Self {
        Self(id, EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap())
    }

    fn key_set(&self) -> Value {
        let (x, y) = self.1.public_key().as_ref()[1..].split_at(32);
        json!({"keys": [{"kty": "EC", "crv": "P-256", "kid": self.0, "x": encode(x), "y": encode(y)}]})
    }

    fn sign(&self, claims: &Value) -> String {
        let signed =
            [json!({"alg": "ES256", "kid": self.0}), claims.clone()].map(|part| encode(part.to_string())).join(".");
        format!("{signed}.{}", encode(self.1.sign(&aws_lc_rs::rand::SystemRandom::new(), signed.as_bytes()).unwrap()))
    }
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
