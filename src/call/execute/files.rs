//! Keeps the files that a call is given, and stores those that it produces.

use std::time::Duration;

use tokio::time::sleep;

use super::running::Running;
use crate::{
    call::guards::ValidCall,
    config::Config,
    envelope::{Code, Failure},
    executor::Outcome,
    file_info::{self, FileInfo, MAX_FILES_PER_CALL},
    files::{Destination, Files, NewFile},
    store::files::FileHold,
};

/// The pause between tries to store a possible write's files.
const RETRY_PAUSE: Duration = Duration::from_millis(250);

pub struct CallFiles<'a> {
    pub files: &'a Files,
    pub config: &'a Config,
    pub running: &'a Running<'a>,
}

impl CallFiles<'_> {
    /// A possible write's files stay with its record, and a read's for at least as long as a key can replay it.
    fn hold(&self) -> FileHold {
        let (Running { invocation, call, .. }, usual) = (self.running, self.files.usual_hold());
        let ValidCall { skill, keys, .. } = call;
        if skill.is_possible_write() {
            return FileHold { write: Some(invocation.id.clone()), ..usual };
        }
        let sent = keys.sent.as_ref().map(|_| self.config.retention.keys);
        let replayable = sent.max(keys.derived.as_ref().map(|key| key.stored.lifetime));
        FileHold { lifetime: usual.lifetime.max(replayable.unwrap_or_default()), write: None }
    }

    /// Gives a possible write its files for good, before it starts. One of them may have been deleted while it waited.
    pub async fn hold_arguments(&self) -> Result<(), Failure> {
        let call = self.running.call;
        if !call.skill.is_possible_write() || self.files.hold(&call.files, &self.hold()).await? {
            return Ok(());
        }
        Err(Failure::new(Code::NotFound, "A file of this call has just been deleted. Upload it again."))
    }

    /// Deletes what a read's earlier attempt has attached, since no envelope will list it.
    pub fn discard_attached(&self) {
        let earlier = std::mem::take(&mut *self.running.attached.lock().unwrap());
        self.files.discard(earlier.files.into_iter().map(|file| file.id).collect());
    }

    /// Stores files that the running attempt has made, and lists them for its envelope.
    pub async fn attach(&self, new: Vec<NewFile>) -> Result<Vec<FileInfo>, Failure> {
        let Running { invocation, call, draft, .. } = self.running;
        self.take_room(&new)?;
        // A file is stored only once, so its caller gets it masked too.
        let mut sensitive = draft.all_sensitive();
        sensitive.values.extend(call.secrets.mask().values().cloned());
        self.running.as_parent().inspect(|parent| sensitive.add(&parent.dependencies().sensitive));
        let to = Destination {
            asked_at: invocation.origin.asked_at,
            owner: invocation.origin.principal(),
            invocation_id: Some(&invocation.id),
            skill: Some(&*call.owner.name).filter(|_| !call.owner.is_builtin()),
            hold: self.hold(),
            mask: &sensitive.mask(),
        };
        let prepared = Files::prepare(new, to.mask).await?;
        let stored = loop {
            match self.files.write(&prepared, &to).await {
                // A write's files exist nowhere else. Its lease ends these tries if the database stays away.
                Err(failure) if failure.code == Code::StoreUnavailable && to.hold.write.is_some() => {
                    sleep(RETRY_PAUSE).await
                }
                stored => break stored?,
            }
        };
        self.running.attached.lock().unwrap().files.extend(stored.iter().cloned());
        Ok(stored)
    }

    /// The room is taken before the files are stored, since a skill may attach several at once.
    fn take_room(&self, new: &[NewFile]) -> Result<(), Failure> {
        let mut attached = self.running.attached.lock().unwrap();
        let (count, bytes) = (attached.count + new.len(), attached.bytes + new.iter().map(NewFile::size).sum::<u64>());
        if count > MAX_FILES_PER_CALL {
            return Err(Failure::new(Code::TooLarge, format!("One call may produce {MAX_FILES_PER_CALL} files.")));
        }
        self.files.check_total_size(bytes)?;
        (attached.count, attached.bytes) = (count, bytes);
        Ok(())
    }

    /// Lists in the outcome the files that the last attempt attached, and those of its children that its result names.
    /// The others of those stay with the children, so that no model is shown what a later step was to redact.
    pub async fn list_in(&self, outcome: &mut Outcome) {
        let mut passed_on = std::mem::take(&mut outcome.files);
        if let (Ok(output), Some(parent)) = (&outcome.result, self.running.as_parent()) {
            let of_children = parent.take_files_of_children();
            if !of_children.is_empty() {
                let named: Vec<_> =
                    output.extra.iter().chain([&output.data]).map(|it| file_info::ids_in(it.view())).collect();
                passed_on
                    .extend(of_children.into_iter().filter(|file| named.iter().any(|ids| ids.contains(&*file.id))));
            }
        }
        self.hold_results(&passed_on).await;
        outcome.files = self.running.take_attached();
        for file in passed_on {
            if outcome.files.len() < MAX_FILES_PER_CALL && !outcome.files.iter().any(|listed| listed.id == file.id) {
                outcome.files.push(file);
            }
        }
    }

    /// Keeps files that another call stored as if this one had. Its skill has run, so an error must not fail it, and
    /// the files then have the time that the other call gave them.
    pub async fn hold_results(&self, files: &[FileInfo]) {
        if !files.is_empty() {
            _ = Box::pin(self.files.hold(files, &self.hold())).await;
        }
    }
}
