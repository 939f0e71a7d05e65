//! Keeps an OAuth client's token fresh, with one request at a time however many calls want it.

mod endpoint;
mod used_tokens;

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    time::Duration,
};

use endpoint::{IssuedToken, TokenEndpoint};
use tokio::{sync::SetOnce, time::Instant};
pub use used_tokens::UsedTokens;

use crate::{
    config::OAuthClient,
    envelope::{Code, Failure, seconds_to_wait},
    task::exponential_backoff,
};

/// A token is renewed in the background for the last quarter of its life, but for no longer than this.
const MAX_RENEWAL_MARGIN: Duration = Duration::from_mins(5);
/// No call gets a token in the last tenth of its life, but for no longer than this, so that it does not expire in use.
const MAX_EXPIRY_MARGIN: Duration = Duration::from_secs(30);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(30);
/// An upstream that refuses every token would otherwise cause a request for each call.
const MAX_DROPS_PER_WINDOW: u32 = 10;
const DROP_WINDOW: Duration = Duration::from_secs(10);
/// How many of the latest tokens are masked in every call.
const REMEMBERED_TOKENS: usize = 3;

/// A token, or why there is none.
type Fetched = Result<String, String>;

pub struct TokenSource {
    endpoint: TokenEndpoint,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    token: Option<Token>,
    /// The latest tokens, oldest first.
    recent: VecDeque<String>,
    /// The request that is under way, for which other calls wait.
    fetch: Option<Arc<SetOnce<Fetched>>>,
    outage: Option<Outage>,
    /// When the latest window began, and how many tokens have been dropped in it.
    drops: Option<(Instant, u32)>,
}

struct Token {
    value: String,
    asked_at: Instant,
    renew_at: Instant,
    usable_until: Instant,
}

/// The requests that have failed in a row.
struct Outage {
    failures: u32,
    cause: String,
    next_try: Instant,
}

impl TokenSource {
    pub(super) fn new(client: &OAuthClient) -> anyhow::Result<Self> {
        Ok(Self { endpoint: TokenEndpoint::new(client)?, state: Mutex::default() })
    }

    /// Fails if the client's secret has no value.
    pub(super) fn check(&self) -> anyhow::Result<()> {
        self.endpoint.client_secret.read().map(drop)
    }

    /// A token that has not expired, as the value of the secret `name`. The failure holds no secret.
    pub async fn token(self: &Arc<Self>, name: &str) -> Result<String, Failure> {
        let fetch = {
            let (mut state, now) = (self.state.lock().unwrap(), Instant::now());
            if state.is_fetch_due(now) {
                // The request has a task of its own, so that a call which gives up does not end it for the others.
                let fetch = state.fetch.insert(Arc::default()).clone();
                tokio::spawn(self.clone().fetch(name.to_owned(), fetch));
            }
            if let Some(token) = state.usable(now) {
                return Ok(token.into());
            }
            state.fetch.clone().ok_or_else(|| {
                state.failure(name, &state.outage.as_ref().expect("only an outage puts a request off").cause)
            })?
        };
        fetch.wait().await.clone().map_err(|cause| self.state.lock().unwrap().failure(name, &cause))
    }

    /// The latest tokens. A worker or a server's session may still show one that has been replaced but has not expired.
    pub fn recent_tokens(&self) -> Vec<String> {
        self.state.lock().unwrap().recent.iter().cloned().collect()
    }

    /// Forgets a token that an upstream has refused, unless it is younger than `min_age`. Returns whether the next
    /// call gets another.
    pub fn drop_token(&self, refused: &str, min_age: Duration) -> bool {
        let (mut state, now) = (self.state.lock().unwrap(), Instant::now());
        let is_too_young = state.token.as_ref().is_some_and(|it| it.value == refused && now < it.asked_at + min_age);
        !is_too_young && state.drop_token(refused, now)
    }

    async fn fetch(self: Arc<Self>, name: String, fetch: Arc<SetOnce<Fetched>>) {
        let asked_at = Instant::now();
        let issued = self.endpoint.request().await;
        if let Err(cause) = &issued {
            tracing::warn!(secret = name, cause, "cannot get an OAuth token");
        }
        let fetched = self.state.lock().unwrap().end_fetch(issued, asked_at, Instant::now());
        _ = fetch.set(fetched);
    }
}

impl State {
    fn usable(&self, now: Instant) -> Option<&str> {
        self.token.as_ref().filter(|token| now < token.usable_until).map(|token| &*token.value)
    }

    fn is_fetch_due(&self, now: Instant) -> bool {
        self.fetch.is_none()
            && self.token.as_ref().is_none_or(|token| token.renew_at <= now)
            && self.outage.as_ref().is_none_or(|outage| outage.next_try <= now)
    }

    /// A token's life is counted from `asked_at`, since the server may have issued it at any time after that.
    fn end_fetch(&mut self, issued: Result<IssuedToken, String>, asked_at: Instant, now: Instant) -> Fetched {
        self.fetch = None;
        let failures = self.outage.take().map_or(0, |outage| outage.failures);
        match issued {
            Ok(IssuedToken { value, lifetime }) => {
                let renew_at = asked_at + (lifetime - (lifetime / 4).min(MAX_RENEWAL_MARGIN));
                let usable_until = asked_at + (lifetime - (lifetime / 10).min(MAX_EXPIRY_MARGIN));
                self.token = Some(Token { value: value.clone(), asked_at, renew_at, usable_until });
                if self.recent.len() == REMEMBERED_TOKENS {
                    self.recent.pop_front();
                }
                self.recent.push_back(value.clone());
                Ok(value)
            }
            Err(cause) => {
                let next_try = now + exponential_backoff(FIRST_PAUSE, failures).min(MAX_PAUSE);
                self.outage = Some(Outage { failures: failures.saturating_add(1), cause: cause.clone(), next_try });
                Err(cause)
            }
        }
    }

    fn drop_token(&mut self, refused: &str, now: Instant) -> bool {
        // Another call has had the same answer first, and its new token must stay.
        if self.token.as_ref().is_none_or(|token| token.value != refused) {
            return true;
        }
        self.drops.take_if(|(began, _)| *began + DROP_WINDOW <= now);
        let (_, drops) = self.drops.get_or_insert((now, 0));
        if *drops < MAX_DROPS_PER_WINDOW {
            (*drops, self.token) = (*drops + 1, None);
        }
        self.token.is_none()
    }

    fn failure(&self, name: &str, cause: &str) -> Failure {
        let pause = self.outage.as_ref().map(|outage| outage.next_try.saturating_duration_since(Instant::now()));
        let pause = pause.unwrap_or_default();
        let message = format!(
            "The gateway cannot get an OAuth token for the secret `{name}`: {cause}. Nothing has changed. Try again in \
             {} s, and tell the gateway's operator if it lasts.",
            seconds_to_wait(pause)
        );
        Failure::new(Code::SkillUnavailable, message).retryable(true).with("secret", name).with_retry_after(pause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn issue(state: &mut State, value: &str, seconds: u64, now: Instant) {
        let issued = IssuedToken { value: value.into(), lifetime: Duration::from_secs(seconds) };
        state.end_fetch(Ok(issued), now, now).unwrap();
    }

    #[test]
    fn a_token_is_renewed_while_it_still_serves_and_not_used_up_to_its_end() {
        let (mut state, start) = (State::default(), Instant::now());
        issue(&mut state, "one", 3600, start);
        let at = |seconds| start + Duration::from_secs(seconds);
        let seen = [3299, 3300, 3569, 3570].map(|it| (state.is_fetch_due(at(it)), state.usable(at(it)).is_some()));
        assert_eq!(seen, [(false, true), (true, true), (true, true), (true, false)]);

        state.end_fetch(Err("down".into()), at(3300), at(3300)).unwrap_err();
        assert_eq!((state.is_fetch_due(at(3300)), state.usable(at(3300))), (false, Some("one")));
    }

    #[test]
    fn an_endpoint_that_keeps_failing_is_asked_less_and_less_often() {
        let (mut state, start, mut asked) = (State::default(), Instant::now(), Vec::new());
        for second in 0..100 {
            let now = start + Duration::from_secs(second);
            if state.is_fetch_due(now) {
                state.end_fetch(Err("down".into()), now, now).unwrap_err();
                asked.push(second);
            }
        }
        assert_eq!(asked, [0, 1, 3, 7, 15, 31, 61, 91]);
    }

    #[test]
    fn only_the_current_token_is_dropped_and_only_so_often() {
        let (mut state, now) = (State::default(), Instant::now());
        issue(&mut state, "new", 3600, now);
        assert!(state.drop_token("old", now) && state.usable(now) == Some("new"));
        for _ in 0..MAX_DROPS_PER_WINDOW {
            assert!(state.drop_token("new", now) && state.is_fetch_due(now));
            issue(&mut state, "new", 3600, now);
        }
        assert!(!state.drop_token("new", now) && !state.is_fetch_due(now));
        assert!(state.drop_token("new", now + DROP_WINDOW));
    }
}
