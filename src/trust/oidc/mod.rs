//! Verifies OIDC bearer tokens against each issuer's cached signing keys.

mod claims;
mod jwks;

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use claims::ClaimMapping;
use jsonwebtoken::{AlgorithmFamily, Header, Validation, errors::ErrorKind};
use jwks::{JwksFetcher, SigningKeys};
use serde_json::Value;

use super::{
    caller::Caller,
    refreshed::{RefreshSchedule, Refreshed},
};
use crate::{
    config,
    envelope::{Code, Failure},
};

/// However many tokens name an unknown key, the issuer is asked no more often than this.
const MIN_REFETCH_GAP: Duration = Duration::from_secs(2);

/// The keys of an issuer that does not answer are still used for this long after they were due to be refreshed.
const OUTAGE_GRACE: Duration = Duration::from_hours(24);

const CLOCK_SKEW_SECONDS: u64 = 30;

/// The issuers of the `oidc` setting.
pub struct Issuers(Vec<TrustedIssuer>);

struct TrustedIssuer {
    settings: config::Issuer,
    mapping: ClaimMapping,
    keys: Refreshed<SigningKeys>,
}

impl Issuers {
    /// Does not wait for any issuer, so one that is down cannot keep the gateway from starting.
    pub fn start(settings: &[config::Issuer], client: &reqwest::Client) -> anyhow::Result<Self> {
        let issuers = settings.iter().map(|settings| {
            TrustedIssuer::start(settings, client)
                .with_context(|| format!("the `oidc` entry {} is wrong", settings.issuer))
        });
        issuers.collect::<Result<_, _>>().map(Self)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the caller that a token stands for, or fails with `unauthenticated`.
    pub async fn verify(&self, token: &str) -> Result<Caller, Failure> {
        let header = jsonwebtoken::decode_header(token).map_err(|_| refusal("it is not a signed JWT"))?;
        if header.alg.family() == AlgorithmFamily::Hmac {
            return Err(refusal("it is signed with a shared secret, and only an issuer's public keys are accepted"));
        }
        // The claims are read before they are verified only to choose the issuer whose keys will verify them.
        let unverified: Value =
            jsonwebtoken::dangerous::insecure_decode_claims(token).map_err(|_| refusal("its claims are not JSON"))?;

        // An issuer is listed once for each audience, so every entry that has its name is tried.
        let mut outcome = Err(refusal("its issuer is not in the gateway's `oidc` setting"));
        for issuer in self.0.iter().filter(|issuer| unverified["iss"] == issuer.settings.issuer) {
            outcome = issuer.verify(token, &header).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }
}

impl TrustedIssuer {
    fn start(settings: &config::Issuer, client: &reqwest::Client) -> anyhow::Result<Self> {
        let mapping = ClaimMapping::new(settings)?;
        let schedule = RefreshSchedule { period: settings.refresh, min_gap: MIN_REFETCH_GAP };
        let keys = Refreshed::spawn(JwksFetcher::new(settings, client.clone())?, schedule, Arc::default(), None);
        Ok(Self { settings: settings.clone(), mapping, keys })
    }

    async fn verify(&self, token: &str, header: &Header) -> Result<Caller, Failure> {
        let mut keys = self.keys.latest();
        if keys.value.candidates_for(header).next().is_none() {
            keys = self.keys.refresh(MIN_REFETCH_GAP + jwks::TIMEOUT).await;
        }
        if keys.age() > self.settings.refresh + OUTAGE_GRACE {
            let message = "The token cannot be checked, because the gateway cannot fetch its issuer's keys. Try again \
                           shortly; the gateway's log has the cause.";
            return Err(Failure::new(Code::Unauthenticated, message).retryable(true));
        }

        let mut validation = Validation::new(header.alg);
        validation.set_required_spec_claims(&["exp", "iss", "aud", "sub"]);
        validation.set_issuer(&[&self.settings.issuer]);
        validation.set_audience(&[&self.settings.audience]);
        validation.validate_nbf = true;
        validation.leeway = CLOCK_SKEW_SECONDS;

        for key in keys.value.candidates_for(header) {
            let reason = match jsonwebtoken::decode::<Value>(token, key, &validation).map_err(|e| e.into_kind()) {
                Ok(token) => return self.mapping.caller(&token.claims).map_err(|reason| refusal(&reason)),
                Err(ErrorKind::ExpiredSignature) => "it has expired".into(),
                Err(ErrorKind::ImmatureSignature) => "it is not valid yet".into(),
                Err(ErrorKind::InvalidAudience) => format!("its audience is not `{}`", self.settings.audience),
                Err(ErrorKind::MissingRequiredClaim(claim) | ErrorKind::InvalidClaimFormat(claim)) => {
                    format!("its `{claim}` claim is missing or malformed")
                }
                Err(_) => continue,
            };
            return Err(refusal(&reason));
        }
        // An issuer whose keys have no ids may have replaced one, which only a new fetch can show.
        self.keys.request_refresh();
        Err(refusal("none of its issuer's keys signed it"))
    }
}

fn refusal(reason: &str) -> Failure {
    Failure::new(Code::Unauthenticated, format!("The token is refused: {reason}. Get a new one from the issuer."))
}
