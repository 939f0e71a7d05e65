//! The secrets of one call, and the mask that keeps them out of all that the call leaves behind.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use super::invocation::Invocation;
use crate::{
    catalog::access::certain_steps,
    envelope::{Code, Failure},
    skill::{Run, Skill},
    trust::{Mask, ProxyVariables, SkillSecrets, UsedTokens},
};

/// How old an OAuth token must be to be dropped for a 401 that may be about the user's own credential.
const SUSPECT_AFTER: Duration = Duration::from_mins(1);

pub struct CallSecrets {
    granted: SkillSecrets,
    used_tokens: UsedTokens,
    /// It is replaced whenever an attempt gets an OAuth token.
    mask: Mutex<Arc<Mask>>,
}

impl CallSecrets {
    /// The guard on secrets. `owner` is the skill whose secrets apply to `skill`. With `may_lack`, a call whose secrets
    /// are missing goes on without them. It asks for no OAuth token, since the call may never run.
    pub fn require(invocation: &Invocation, skill: &Skill, owner: &Skill, may_lack: bool) -> Result<Self, Failure> {
        let (caller, grants) = (&invocation.origin.caller, &invocation.settings().grants);
        // A call of an instruction skill only returns its text. Its scripts are called through a built-in tool.
        let runs_code = !matches!(skill.run, Run::Instructions(_));
        let mut granted = match grants.secrets(owner, caller) {
            Err(_) if may_lack => SkillSecrets::default(),
            granted => granted?,
        };
        // A pipeline must not make its first writes and only then find that the request lacks a header.
        for step in certain_steps(owner, &invocation.catalog).into_iter().filter(|_| !may_lack) {
            grants.secrets(step, caller).err().filter(|it| it.code == Code::InvalidRequest).map_or(Ok(()), Err)?;
        }
        granted.oauth.retain(|_| runs_code);
        let mut mask = grants.mask(&granted.lasting, runs_code && ProxyVariables::are_used_by(owner));
        // A skill that is not granted the user's credential may still meet it, in an argument or an upstream's reply.
        // But the caller chooses its value, and could change what a parent decides by with it. So such a child's result
        // reaches its parent as it is, and only its record is masked.
        if caller.credentials.mask().is_some() && (invocation.is_root() || !granted.of_user.is_empty()) {
            mask = Mask::new(mask.values().cloned().chain(caller.credentials.masked_values()));
        }
        let used_tokens = UsedTokens::new(!granted.oauth.is_empty());
        Ok(Self { granted, used_tokens, mask: Arc::new(mask).into() })
    }

    /// The secrets from variables and files. The request's credentials are masked in its children in any case.
    pub fn values(&self) -> &BTreeMap<String, String> {
        &self.granted.lasting
    }

    pub fn of_user(&self) -> &BTreeMap<String, String> {
        &self.granted.of_user
    }

    pub fn has_oauth(&self) -> bool {
        !self.granted.oauth.is_empty()
    }

    pub fn used_tokens(&self) -> UsedTokens {
        self.used_tokens.clone()
    }

    /// Hides the call's secrets, the request's credentials, and every token that an attempt has had so far.
    pub fn mask(&self) -> Arc<Mask> {
        self.mask.lock().unwrap().clone()
    }

    /// All the secrets of one attempt. It waits for any OAuth token that the gateway does not have yet.
    pub async fn for_attempt(&self) -> Result<Cow<'_, BTreeMap<String, String>>, Failure> {
        let mut values = Cow::Borrowed(&self.granted.lasting);
        for (name, value) in &self.granted.of_user {
            values.to_mut().insert(name.clone(), value.clone());
        }
        for (name, source) in &self.granted.oauth {
            let token = Box::pin(source.token(name)).await?;
            let mut to_hide = source.recent_tokens();
            to_hide.push(token.clone());
            self.used_tokens.add(&to_hide);
            let mask = Mask::new(self.mask().values().cloned().chain(to_hide));
            *self.mask.lock().unwrap() = Arc::new(mask);
            values.to_mut().insert(name.clone(), token);
        }
        Ok(values)
    }

    /// Drops the OAuth tokens among an attempt's secrets. Returns whether the next attempt would get another.
    pub fn drop_tokens(&self, of_attempt: &BTreeMap<String, String>) -> bool {
        // With a user's credential in the request too, that is the likelier cause, and must not cost all users their
        // token.
        self.granted.drop_tokens(of_attempt, if self.of_user().is_empty() { Duration::ZERO } else { SUSPECT_AFTER })
    }
}
