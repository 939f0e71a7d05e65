//! Decides whether a signed token is meant for this gateway, and for the present time.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use crate::{config, text::pattern};

const CLOCK_SKEW_SECONDS: f64 = 30.0;

/// Matches the issuer of an Amazon Cognito user pool, in its regional and its global form.
static COGNITO_ISSUER: LazyLock<Regex> = LazyLock::new(|| {
    let host = r"(issuer[.-])?cognito-idp\.[a-z]+(-[a-z]+)+-[0-9]+\.amazonaws\.(com|com\.cn|eu)";
    pattern(&format!("^https://{host}/[^/]+$"))
});

/// `now` is in seconds since 1970. The error completes the sentence "The token is refused: ...".
pub fn check(claims: &Value, settings: &config::Issuer, now: f64) -> Result<(), String> {
    let time = |name: &str| claims[name].as_f64().ok_or_else(|| malformed(name));
    if time("exp")? < now - CLOCK_SKEW_SECONDS {
        return Err("it has expired".into());
    }
    if !claims["nbf"].is_null() && time("nbf")? > now + CLOCK_SKEW_SECONDS {
        return Err("it is not valid yet".into());
    }
    if !claims["sub"].is_string() {
        return Err(malformed("sub"));
    }
    let expected = &settings.audience;
    let (what, is_expected) = match &claims["aud"] {
        Value::String(audience) => ("audience", audience == expected),
        Value::Array(audiences) => ("audience", audiences.iter().any(|audience| audience == expected)),
        // Cognito's access tokens have the app client in `client_id`, where its ID tokens have it in `aud`. For any
        // other issuer, `client_id` says who asked for a token and not which service may accept it.
        Value::Null if claims["token_use"] == "access" && COGNITO_ISSUER.is_match(&settings.issuer) => {
            ("`client_id`", claims["client_id"] == *expected)
        }
        _ => return Err(malformed("aud")),
    };
    if is_expected { Ok(()) } else { Err(format!("its {what} is not `{expected}`")) }
}

fn malformed(claim: &str) -> String {
    format!("its `{claim}` claim is missing or malformed")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn is_valid(issuer: &str, claims: &Value) -> bool {
        let settings = serde_json::from_value(json!({"issuer": issuer, "audience": "app"})).unwrap();
        check(claims, &settings, 1000.0).is_ok()
    }

    #[test]
    fn each_claim_is_checked_at_its_edge() {
        for (claim, accepted, refused) in [
            ("exp", json!([970, 970.5]), json!([969, -1, "2000", null])),
            ("nbf", json!([1030, null]), json!([1031, "0"])),
            ("sub", json!(["8"]), json!([null, ["8"]])),
            ("aud", json!([["other", "app"]]), json!(["App", "", [], ["other"], [["app"]], {"app": 1}, null])),
        ] {
            for (values, expected) in [(accepted, true), (refused, false)] {
                for value in values.as_array().unwrap() {
                    let mut claims = json!({"exp": 2000, "sub": "7", "aud": "app"});
                    claims[claim] = value.clone();
                    assert_eq!(is_valid("https://login.example", &claims), expected, "{claims}");
                }
            }
        }
    }

    #[test]
    fn only_cognitos_own_hosts_may_leave_out_the_audience() {
        let claims = json!({"exp": 2000, "sub": "7", "token_use": "access", "client_id": "app"});
        for (origin, expected) in [
            ("https://cognito-idp.eu-west-1.amazonaws.com", true),
            ("https://cognito-idp.us-gov-west-1.amazonaws.com", true),
            ("https://issuer.cognito-idp.eu-west-1.amazonaws.com", true),
            ("http://cognito-idp.eu-west-1.amazonaws.com", false),
            ("https://cognito-idp.s3.amazonaws.com", false),
            ("https://cognito-idp.s3-us-west-2.amazonaws.com", false),
            ("https://cognito-idp.eu-west-1.amazonaws.com.login.example", false),
            ("https://login.example/cognito-idp.eu-west-1.amazonaws.com", false),
        ] {
            assert_eq!(is_valid(&format!("{origin}/eu-west-1_Pool"), &claims), expected, "{origin}");
        }
    }
}
