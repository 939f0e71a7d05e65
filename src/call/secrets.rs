//! The secrets of one call, and the mask that keeps them out of all that the call leaves behind.

use std::{collections::BTreeMap, sync::Arc};

use super::invocation::Invocation;
use crate::{
    envelope::Failure,
    skill::{Run, Skill},
    trust::{Grants, Mask, ProxyVariables},
};

pub struct CallSecrets {
    values: BTreeMap<String, String>,
    mask: Arc<Mask>,
}

impl CallSecrets {
    /// The guard on secrets. `owner` is the skill whose secrets apply to `skill`. With `may_lack`, a call whose secrets
    /// are missing goes on without them.
    pub fn require(
        grants: &Grants,
        invocation: &Invocation,
        skill: &Skill,
        owner: &Skill,
        may_lack: bool,
    ) -> Result<Self, Failure> {
        let values = match grants.secrets(owner, &invocation.origin.caller.project) {
            Err(_) if may_lack => BTreeMap::new(),
            values => values?,
        };
        // A call of an instruction skill only returns its text. Its scripts are called through a built-in tool.
        let uses_proxy = ProxyVariables::are_used_by(owner) && !matches!(skill.run, Run::Instructions(_));
        Ok(Self { mask: Arc::new(grants.mask(&values, uses_proxy)), values })
    }

    pub fn values(&self) -> &BTreeMap<String, String> {
        &self.values
    }

    pub fn mask(&self) -> Arc<Mask> {
        self.mask.clone()
    }
}
