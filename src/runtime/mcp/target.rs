//! Where a session's requests go and with which headers, which may differ from one call to the next.

use std::sync::{Arc, Mutex, Weak};

use reqwest::header::{ACCEPT, HeaderMap, HeaderValue};
use url::Url;

use crate::{runtime::http::request::Request, trust::Sender};

/// The manifest's `url` and `headers`, rendered.
pub struct Target {
    stated_url: Url,
    /// The address after any redirect.
    pub url: Mutex<Url>,
    pub headers: HeaderMap,
    /// Whether it was rendered with an end user's credential, which must not outlive its call.
    pub has_user_credential: bool,
}

/// The targets that a session can use for a request of its own, such as a ping or a cancellation.
#[derive(Default)]
pub struct Targets {
    kept: Option<Arc<Target>>,
    /// Those with a user's credential, each of which is gone when its call has ended.
    lent: Vec<Weak<Target>>,
}

impl Target {
    pub fn new(Request { url, mut headers, .. }: Request, has_user_credential: bool) -> Arc<Self> {
        headers.insert(ACCEPT, HeaderValue::from_static("application/json, text/event-stream"));
        Sender::Skill.label(&mut headers);
        Arc::new(Self { stated_url: url.clone(), url: url.into(), headers, has_user_credential })
    }
}

impl Targets {
    /// Returns the target for the call to use. An equal one that is kept already knows of any redirect.
    pub fn add(&mut self, target: Arc<Target>) -> Arc<Target> {
        if target.has_user_credential {
            self.lent.retain(|lent| lent.strong_count() > 0);
            self.lent.push(Arc::downgrade(&target));
            return target;
        }
        self.kept.take_if(|kept| kept.stated_url != target.stated_url || kept.headers != target.headers);
        self.kept.get_or_insert(target).clone()
    }

    /// It is `None` between the calls of a session that needs a user's credential.
    pub fn latest(&self) -> Option<Arc<Target>> {
        self.lent.iter().rev().find_map(Weak::upgrade).or_else(|| self.kept.clone())
    }
}
