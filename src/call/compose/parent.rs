//! A call as its children know it. It decides which children it may have, and learns what they have done.

use std::sync::{Arc, Mutex, MutexGuard};

use tokio_util::task::TaskTracker;

use super::{
    dependencies::CacheDependencies,
    writes::{self, ChildWrite},
};
use crate::{
    call::{keys::ForwardedKey, sensitive::Sensitive, slots::SlotKey},
    config::Limits,
    effect::Effect,
    envelope::{Code, Failure},
    executor::Outcome,
    file_info::FileInfo,
    json::JsonText,
    rules::RuledCall,
    skill::Skill,
    store::{Decision, SUCCESS},
    text::MASK,
    trust::{Mask, UsedTokens},
};

/// A parent remembers this many of its children's files, so that its result can pass them on.
const MAX_FILES_OF_CHILDREN: usize = 10_000;

pub struct Parent {
    pub id: String,
    pub skill: Arc<Skill>,
    pub grandparent: Option<Arc<Parent>>,
    /// The slots that this call and its ancestors hold, and that a child could have to wait for.
    pub contested_slots: Vec<SlotKey>,
    /// A pipeline's approval, which covers its steps.
    pub approval: Option<Decision>,
    /// The key that the children's forwarded keys are made from.
    pub key: ForwardedKey,
    /// Whether a child that requires a key may run, because a retry of the root is safe or its client cannot send keys.
    pub covers_children: bool,
    /// The values that the children's records must not hold either.
    pub sensitive: Sensitive,
    /// The children's records must not hold these either, and a later attempt may add to them.
    pub used_tokens: UsedTokens,
    /// Whether the call's record is in the database already, so that a value which a child declares must be masked
    /// there.
    pub has_running_record: bool,
    /// The call's own arguments, without the sensitive values that are known so far.
    pub arguments: Mutex<JsonText>,
    pub subtree: Mutex<Subtree>,
    /// Counts the children until each is recorded and its code has stopped.
    pub children: TaskTracker,
}

/// What has happened below a parent, at any depth.
#[derive(Default)]
pub struct Subtree {
    dependencies: CacheDependencies,
    writes: Vec<ChildWrite>,
    /// Whether a read has failed although it was tried again.
    has_exhausted_child: bool,
    /// Whether a child has asked a model.
    has_spent_tokens: bool,
    /// Whether a write has raised or exited.
    has_raising_write: bool,
    /// Whether a write has been ended by an exception that it did not raise on purpose.
    has_accident: bool,
    /// Whether a child was answered with a stored result in which `***` stands for a sensitive value.
    has_masked_result: bool,
    /// Whether the parent has ended, so that no more children may start.
    has_ended: bool,
    /// The files in the envelopes of the parent's own children.
    files_of_children: Vec<FileInfo>,
    /// How many calls have been started. Only the root counts them.
    calls: usize,
    /// The calls that have ended. Only the root lists them.
    descendants: Vec<Descendant>,
}

pub struct Descendant {
    pub id: String,
    /// Whether its skill marks some of its arguments as sensitive, so that the others need not be searched.
    pub marks_arguments: bool,
}

/// How a child came out of the execute stage.
pub struct ChildEnd<'a> {
    pub id: &'a str,
    pub skill: &'a Skill,
    pub outcome: &'a Outcome,
    /// The effect that the child's executor stated, before the writes of its own children were added.
    pub own_effect: Effect,
    pub has_run: bool,
    pub attempts: u32,
}

impl Parent {
    /// This call, and then each of its ancestors up to the root.
    pub fn lineage(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |parent| parent.grandparent.as_deref())
    }

    pub fn root(&self) -> &Self {
        self.lineage().last().unwrap_or(self)
    }

    fn subtree(&self) -> MutexGuard<'_, Subtree> {
        self.subtree.lock().unwrap()
    }

    /// How many workers wait for this call's children. A pipeline occupies none.
    pub fn nesting_level(&self) -> usize {
        self.lineage().filter(|parent| parent.skill.pipeline().is_none()).count()
    }

    /// The guard on children.
    pub fn check_child(&self, call: RuledCall, needs_approval: bool, limits: &Limits) -> Result<(), Failure> {
        let RuledCall { skill: child, owner, arguments } = call;
        let anywhere = |holds: fn(&Subtree) -> bool| self.lineage().any(|parent| holds(&parent.subtree()));
        let has_doubt = anywhere(|subtree| subtree.writes.iter().any(|write| write.effect == Effect::Unknown));
        let (name, own) = (&owner.name, &self.skill.name);
        let (code, problem) = if self.lineage().any(|parent| parent.skill.name == child.name) {
            (Code::Forbidden, format!("`{name}` is already running above this call, and may not call itself"))
        } else if self.lineage().count() >= limits.call_depth {
            (Code::TooLarge, format!("Calls may nest {} deep (`limits.call_depth`)", limits.call_depth))
        } else if child.is_possible_write() && has_doubt {
            (Code::Skipped, format!("`{name}` was not run, because an earlier write of this call is in doubt"))
        } else if child.is_possible_write() && !self.skill.is_possible_write() {
            (Code::Forbidden, format!("`{own}` is a read, so it may call only reads, and `{name}` is not one"))
        } else if needs_approval && self.approval.is_none() {
            (
                Code::Forbidden,
                format!("This call of `{name}` needs an approval, so only a caller or a pipeline may make it"),
            )
        } else if anywhere(|subtree| subtree.has_masked_result) && arguments.json().contains(MASK) {
            let cause = "an earlier call was replayed, and the sensitive value that it returned was never stored";
            (Code::SkillError, format!("`{name}` was not run, because it would get `{MASK}`: {cause}"))
        } else {
            return Ok(());
        };
        Err(Failure::new(code, problem + "."))
    }

    /// Counts a new child, and returns how many calls have now been started below the root.
    pub fn count_call(&self) -> usize {
        let mut subtree = self.root().subtree();
        subtree.calls += 1;
        subtree.calls
    }

    /// Tells this call and its ancestors how a child has ended.
    pub fn child_ended(&self, ChildEnd { id, skill, outcome, own_effect, has_run, attempts }: ChildEnd) {
        // A pipeline is not listed as a write, because its steps are.
        let write = (has_run && skill.is_possible_write() && skill.pipeline().is_none()).then(|| ChildWrite {
            skill: skill.name.clone(),
            invocation_id: id.into(),
            status: outcome.failure().map_or(SUCCESS, |failure| failure.code.as_str()),
            // Doubt below the child puts it in doubt too, but the writes below it are listed by themselves.
            effect: if outcome.effect == Effect::Unknown { Effect::Unknown } else { own_effect },
        });
        for mut subtree in self.lineage().map(Self::subtree) {
            subtree.writes.extend(write.clone());
            subtree.has_raising_write |= write.is_some() && outcome.failure().is_some_and(|failure| failure.was_raised);
            subtree.has_accident |= write.is_some() && outcome.failure().is_some_and(|failure| failure.is_accident);
            subtree.has_exhausted_child |= attempts > 1 && outcome.result.is_err();
        }
    }

    /// Lets no more children start, and returns the call's outcome with their writes taken into account.
    pub fn end(&self, outcome: Outcome) -> Outcome {
        let mut subtree = self.subtree();
        subtree.has_ended = true;
        writes::include_in(outcome, &subtree.writes, &self.skill.name, &self.id)
    }

    /// Whether this call or one of its ancestors has ended.
    pub fn has_ended(&self) -> bool {
        self.lineage().any(|parent| parent.subtree().has_ended)
    }

    pub fn has_run_a_write(&self) -> bool {
        !self.subtree().writes.is_empty()
    }

    pub fn has_raising_write(&self) -> bool {
        self.subtree().has_raising_write
    }

    pub fn has_accident(&self) -> bool {
        self.subtree().has_accident
    }

    pub fn has_exhausted_child(&self) -> bool {
        self.subtree().has_exhausted_child
    }

    pub fn has_spent_tokens(&self) -> bool {
        self.subtree().has_spent_tokens
    }

    pub fn note_spent_tokens(&self) {
        self.lineage().for_each(|parent| parent.subtree().has_spent_tokens = true);
    }

    pub fn dependencies(&self) -> CacheDependencies {
        self.subtree().dependencies.clone()
    }

    pub fn depends_on_upstream(&self, name: &str) -> bool {
        self.subtree().dependencies.upstreams.contains_key(name)
    }

    pub fn add_dependencies(&self, dependencies: &CacheDependencies) {
        self.lineage().for_each(|parent| parent.subtree().dependencies.add(dependencies));
    }

    pub fn add_descendant(&self, descendant: Descendant) {
        self.root().subtree().descendants.push(descendant);
    }

    pub fn take_descendants(&self) -> Vec<Descendant> {
        std::mem::take(&mut self.subtree().descendants)
    }

    pub fn add_files_of_child(&self, files: &[FileInfo]) {
        let mut subtree = self.subtree();
        let room = MAX_FILES_OF_CHILDREN.saturating_sub(subtree.files_of_children.len());
        subtree.files_of_children.extend(files.iter().take(room).cloned());
    }

    pub fn take_files_of_children(&self) -> Vec<FileInfo> {
        std::mem::take(&mut self.subtree().files_of_children)
    }

    pub fn note_masked_result(&self) {
        self.lineage().for_each(|parent| parent.subtree().has_masked_result = true);
    }

    /// Exempts from masking those of this call's arguments that contain a child's sensitive value only by chance.
    pub fn exempt_visible_arguments(&self, declared: &mut Sensitive) {
        declared.add_exemptions(&self.subtree().dependencies.sensitive);
        declared.exempt_visible_in_parent(&self.arguments.lock().unwrap());
    }

    /// Returns whether the arguments had something to mask.
    pub fn mask_arguments(&self, mask: &Mask) -> bool {
        mask.json(&mut self.arguments.lock().unwrap())
    }
}
