//! Finds a file by the call that produced it and its name, which is the other way to name one beside its id.

use super::{Destination, Files, NewFile};
use crate::{
    envelope::{Code, Failure},
    principal::Principal,
    store::{
        INTERNAL_PREFIX, Record,
        files::{FileHold, StoredFile},
    },
    text::clip,
    trust::Mask,
};

impl Files {
    /// The file of a record. Whoever may read the record may read this. Of two with one name, it is the later.
    pub async fn of_record(&self, record: &Record, name: &str) -> Result<StoredFile, Failure> {
        let found = match record.files.iter().rfind(|file| file.name == name) {
            Some(listed) => self.store.files(&[&listed.id]).await?.pop(),
            None => self.adopt_attachment(record, name).await?,
        };
        found.ok_or_else(|| no_named_file(name))
    }

    /// The file of a call, if the principal may pass it to a skill.
    pub async fn own_by_name(
        &self,
        principal: Principal<'_>,
        invocation_id: &str,
        name: &str,
    ) -> Result<StoredFile, Failure> {
        let record = self.store.find(invocation_id).await?.filter(|record| record.project == principal.project);
        let file = self.of_record(&record.ok_or_else(|| no_named_file(name))?, name).await?;
        if self.may_use(principal, &file).await? { Ok(file) } else { Err(no_named_file(name)) }
    }

    /// Format 1 stored a script's files as attachments of its record. Each becomes a file when it is first asked for,
    /// since SQL alone cannot hash it and a start must not wait for them all.
    async fn adopt_attachment(&self, record: &Record, name: &str) -> Result<Option<StoredFile>, Failure> {
        let id = record.original_id();
        if name.is_empty() || name.starts_with(INTERNAL_PREFIX) {
            return Ok(None);
        }
        if let Some((content, _memory)) = self.store.read_attachment(id, name).await? {
            let spool = self.spool(&record.project).append(content.into()).await?;
            let hold = FileHold { write: Some(id.into()), ..self.usual_hold() };
            let to = Destination {
                owner: record.principal(),
                asked_at: record.started_at,
                invocation_id: Some(id),
                skill: None,
                hold,
                mask: &Mask::default(),
            };
            self.save(vec![NewFile::of_script(name.into(), spool)], &to).await?;
            self.store.delete_attachment(id, name).await?;
        }
        Ok(self.store.file_of_call(id, name).await?)
    }
}

fn no_named_file(name: &str) -> Failure {
    Failure::new(Code::NotFound, format!("That call produced no file `{}`, or it is no longer kept.", clip(name, 100)))
}
