//! Verifies OIDC bearer tokens against each issuer's cached signing keys.

mod claims;
mod documents;
mod jwks;
mod token;
mod validity;

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use claims::ClaimMapping;
use jwks::{JwksFetcher, SigningKeys};
use token::Token;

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

/// The issuers of the `oidc` setting.
pub struct Issuers(Vec<Arc<TrustedIssuer>>);

struct TrustedIssuer {
    settings: config::Issuer,
    mapping: ClaimMapping,
    keys: Refreshed<SigningKeys>,
}

impl Issuers {
    /// Does not wait for any issuer, so one that is down cannot keep the gateway from starting. An entry that
    /// is also among the `earlier` ones keeps the keys that it has fetched.
    pub fn start(
        settings: &[config::Issuer],
        client: &reqwest::Client,
        earlier: Option<&Self>,
    ) -> anyhow::Result<Self> {
        let issuers = settings.iter().map(|settings| {
            let unchanged = earlier.iter().flat_map(|it| &it.0).find(|issuer| issuer.settings == *settings);
            unchanged
                .map_or_else(|| TrustedIssuer::start(settings, client).map(Arc::new), |issuer| Ok(issuer.clone()))
                .with_context(|| format!("the `oidc` entry {} is wrong", settings.issuer))
        });
        issuers.collect::<Result<_, _>>().map(Self)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the caller that a token stands for, or fails with `unauthenticated`.
    pub async fn verify(&self, token: &str) -> Result<Caller, Failure> {
        let token = Token::parse(token).map_err(|reason| refusal(&reason))?;
        // `iss` is read before it is verified, to choose the issuer whose keys will verify it. An issuer is listed once
        // for each audience, so every entry that has its name is tried.
        let mut outcome = Err(refusal("its issuer is not in the gateway's `oidc` setting"));
        for issuer in self.0.iter().filter(|issuer| token.claims["iss"] == issuer.settings.issuer) {
            outcome = issuer.verify(&token).await;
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

    async fn verify(&self, token: &Token<'_>) -> Result<Caller, Failure> {
        let mut keys = self.keys.latest();
        if keys.value.candidates_for(token).next().is_none() {
            keys = self.keys.refresh(MIN_REFETCH_GAP + documents::TIMEOUT).await;
        }
        if keys.age() > self.settings.refresh + OUTAGE_GRACE {
            let message = "The token cannot be checked, because the gateway cannot fetch its issuer's keys. Try again \
                           shortly; the gateway's log has the cause.";
            return Err(Failure::new(Code::Unauthenticated, message).retryable(true));
        }

        if !keys.value.candidates_for(token).any(|key| token.is_signed_by(key)) {
            // An issuer whose keys have no ids may have replaced one, which only a new fetch can show.
            self.keys.request_refresh();
            return Err(refusal("none of its issuer's keys signed it"));
        }
        validity::check(&token.claims, &self.settings, chrono::Utc::now().timestamp() as f64)
            .and_then(|()| self.mapping.caller(&token.claims))
            .map_err(|reason| refusal(&reason))
    }
}

fn refusal(reason: &str) -> Failure {
    Failure::new(Code::Unauthenticated, format!("The token is refused: {reason}. Get a new one from the issuer."))
}
