//! What a remote source offers: its own list, and what the sessions of single principals list beside that.
//!
//! A session's list may be the result of its own calls, as when a login reveals one tool and hides another. So what is new
//! or changed there is offered for as long as that session lasts, but only the source's own list removes anything.

use std::collections::{HashMap, HashSet};

use crate::{
    catalog::held_definition::digest_of_all,
    runtime::{SessionTools, ToolsHoldFor},
    skill::collection::Definition,
};

const MAX_REMEMBERED_LISTS: usize = 1024;

pub struct Offers {
    own: Vec<Definition>,
    /// The definitions in which each session differs from `own`, the oldest session first.
    sessions: Vec<SessionTools>,
    /// Digests of the lists that have already made the source be asked, since `own` last changed.
    checked: HashSet<String>,
    /// The most bytes of definitions that `sessions` may hold.
    room: u64,
}

impl Offers {
    pub fn new(room: u64) -> Self {
        Self { own: Vec::new(), sessions: Vec::new(), checked: HashSet::new(), room }
    }

    pub fn own(&self) -> &[Definition] {
        &self.own
    }

    /// A name may come several times, and the source's own definition of it comes last. While the source lists nothing,
    /// neither do the sessions, or their few tools would be taken for all that is left.
    pub fn all(&self) -> Vec<Definition> {
        let sessions = self.sessions.iter().filter(|_| !self.own.is_empty());
        sessions.flat_map(|session| &session.tools).chain(&self.own).cloned().collect()
    }

    pub fn set_own(&mut self, own: Vec<Definition>) {
        if own != self.own {
            (self.own, self.checked) = (own, HashSet::new());
        }
        self.tidy_sessions();
    }

    /// Returns whether the source should be asked, because the list may show a change that holds for everyone.
    pub fn take_in(&mut self, heard: SessionTools) -> bool {
        if heard.hold_for == ToolsHoldFor::Everyone {
            self.set_own(heard.tools);
            return false;
        }
        if self.checked.len() >= MAX_REMEMBERED_LISTS {
            self.checked.clear();
        }
        let digests: Vec<_> = heard.tools.iter().map(Definition::digest).collect();
        let is_news = heard.tools != self.own && self.checked.insert(digest_of_all(digests.iter().map(String::as_str)));
        self.sessions.retain(|earlier| !earlier.is_of_same_session(&heard));
        self.sessions.extend((heard.hold_for == ToolsHoldFor::OnePrincipal).then_some(heard));
        self.tidy_sessions();
        is_news
    }

    fn tidy_sessions(&mut self) {
        let own: HashMap<_, _> = self.own.iter().map(|it| (&it.name, it)).collect();
        let mut bytes = 0;
        for session in self.sessions.iter_mut().rev() {
            session.tools.retain(|tool| own.get(&tool.name) != Some(&tool));
            bytes += session.tools.iter().map(|tool| tool.json.size() as u64).sum::<u64>();
            if bytes > self.room {
                session.tools.clear();
            }
        }
        self.sessions.retain(|session| !session.tools.is_empty() && !session.has_session_ended());
    }
}
