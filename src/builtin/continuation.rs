//! Stores what a script left in its directory beside its record, and gives it to a run that names that record in
//! `continue_from`.
//!
//! A listing of the directory, the unchanged files that came in the arguments, and the encrypted copies are attachments
//! of the record. The listing names the other files, which are stored ones and stay with the record too.

use std::{collections::HashMap, fs, io::Write};

use futures_util::future::BoxFuture;
use sha2::{Digest, Sha256};

use super::{Builtins, RUN_SCRIPT, masked_values::MaskedValues, string};
use crate::{
    envelope::{Code, Failure},
    executor::Host,
    file_info::{FileInfo, MAX_FILES_PER_CALL},
    files::{Files, unless_missing},
    json::JsonView,
    memory::Reservation,
    principal::Principal,
    runtime::{KeptContent, KeptFile, Leftovers, Listing, StoredAs, unwritable},
    skill::Skill,
    store::{Attachment, INTERNAL_PREFIX, Record, Store, files::StoredFile},
    task::off_async_threads,
    text,
    trust::Mask,
};

/// A listing that has been parsed, and the run's own copy of it, take about this many times the size of its text.
const LISTING_COPIES: usize = 5;

/// Fetches the content of the files that a listing names.
pub struct KeptFiles<'a> {
    pub store: &'a Store,
    pub files: &'a Files,
    /// The secrets of the skill that continues.
    pub secrets: &'a MaskedValues,
}

/// A file that was asked for by a run's id and its name.
pub enum FileOfRun {
    Stored(Box<StoredFile>),
    /// The run had it in its arguments, and left it as it was.
    Given(Vec<u8>, Reservation),
}

impl Builtins {
    /// The stored files that a call of this tool takes from the principal's earlier runs, for its approver to open.
    pub async fn files_of_earlier_runs(
        &self,
        tool: &Skill,
        arguments: JsonView<'_>,
        principal: Principal<'_>,
    ) -> Result<Vec<FileInfo>, Failure> {
        if tool.name != RUN_SCRIPT {
            return Ok(Vec::new());
        }
        let continued = (string(arguments, "continue_from"), None);
        let named = arguments.field("files").items().map(|it| (string(it, "invocation_id"), Some(string(it, "name"))));
        let mut ids = Vec::new();
        for (run, name) in Vec::from_iter(named.chain([continued]).filter(|(run, _)| !run.is_empty())) {
            if let Some(name) = &name
                && let Some(produced) = unless_missing(self.files.own_by_name(principal, &run, name).await)?
            {
                ids.push(produced.info.id);
                continue;
            }
            let kept = own_listing(&self.store, principal, &run).await?.files.into_iter();
            for file in kept.filter(|file| name.as_ref().is_none_or(|name| file.name == *name)) {
                ids.extend(stored_file(&self.store, &file).await?);
            }
        }
        let ids = Vec::from_iter(ids.iter().map(String::as_str).take(MAX_FILES_PER_CALL));
        let mut files = Vec::from_iter(self.store.files(&ids).await?.into_iter().map(|file| file.info));
        files.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(files)
    }

    /// The listing of the run that `continue_from` names, or else why its files cannot be had.
    pub(super) async fn stored_listing(&self, id: &str, host: &dyn Host) -> Result<(Listing, Reservation), Failure> {
        let shown = text::clip(id, 64);
        let record = self.store.find(id).await?.filter(|record| record.principal() == host.principal());
        let record = record.ok_or_else(|| {
            let message = format!(
                "You have no invocation `{shown}` to continue from, or it is no longer kept. Copy the `invocation_id` \
                 of an earlier run exactly."
            );
            Failure::new(Code::NotFound, message)
        })?;
        let refuse = |reason: &str| {
            Failure::new(Code::InvalidArguments, format!("`continue_from` cannot be `{shown}`: {reason}."))
        };
        if let Some(reason) = why_no_files(&record) {
            return Err(refuse(&reason));
        }
        let holder = record.original_id().to_owned();
        drop(record);
        let (listing, mut memory) = read_listing(&self.store, &holder).await?.ok_or_else(|| expired(id))?;
        self.check_allow_list(host.caller(), Some(&listing.skill))?;
        if listing.left_out > 0 {
            return Err(refuse(&format!(
                "{} of its files were not kept. Continue from an earlier run, or take single files with `files`",
                listing.left_out
            )));
        }
        let bytes = memory.bytes() * LISTING_COPIES;
        host.memory().hold_instead(&mut memory, bytes).await?;
        Ok((listing, memory))
    }
}

fn why_no_files(record: &Record) -> Option<String> {
    if record.skill.as_deref() != Some(RUN_SCRIPT) {
        Some(format!("it is not a call of `{RUN_SCRIPT}`"))
    } else if record.erased {
        Some("its files have been erased".into())
    } else if record.is_running() {
        Some("that script is still running".into())
    } else if record.error.is_some() {
        Some(format!("it ended in `{}`, and kept no files. Continue from the run before it", record.status))
    } else {
        record.is_dry_run().then(|| "it was a dry run".into())
    }
}

fn expired(id: &str) -> Failure {
    let message = format!("The files of the run `{}` are no longer kept. Start again.", text::clip(id, 64));
    Failure::new(Code::NotFound, message)
}

impl KeptContent for KeptFiles<'_> {
    fn copy<'a>(&'a self, file: &'a KeptFile, to: &'a mut fs::File) -> BoxFuture<'a, Result<String, Failure>> {
        Box::pin(async move {
            if let StoredAs::File(id) = &file.stored_as {
                let stored = self.store.files(&[id]).await?.pop().ok_or_else(|| expired(&file.invocation_id))?;
                return self.files.copy_to(&stored.info, to).await.map(|()| stored.info.sha256);
            }
            let found = self.store.read_attachment(&file.invocation_id, &attachment_name(file)).await?;
            let (mut content, _memory) = found.ok_or_else(|| expired(&file.invocation_id))?;
            if let StoredAs::Encrypted(names) = &file.stored_as {
                content = self.secrets.decrypt(content, names).ok_or_else(|| {
                    let message = format!(
                        "The file `{}` of that run holds a secret ({}) that has changed, or that this skill is not \
                         granted. Replace the file through `files`, or start again.",
                        text::clip(&file.name, 100),
                        names.join(", ")
                    );
                    Failure::new(Code::InvalidArguments, message)
                })?;
            }
            let write = || to.write_all(&content).map(|()| hex::encode(Sha256::digest(&content)));
            off_async_threads(content.len(), write).map_err(|error| unwritable(&file.name, &error))
        })
    }
}

/// A file that one of the principal's calls produced, or else one that a script had from its caller or from the run
/// that it continued. It comes in the form in which a caller may see it.
pub async fn file_of_run(store: &Store, host: &dyn Host, id: &str, name: &str) -> Result<FileOfRun, Failure> {
    let absent = match host.files().own_by_name(host.principal(), id, name).await {
        Err(failure) if failure.code == Code::NotFound => failure,
        produced => return produced.map(|file| FileOfRun::Stored(file.into())),
    };
    let kept = own_listing(store, host.principal(), id).await?.files.into_iter().find(|file| file.name == name);
    let found = match kept {
        None => None,
        Some(file) if file.stored_as == StoredAs::Attachment => {
            let given = store.read_attachment(&file.invocation_id, &attachment_name(&file)).await?;
            given.map(|(content, memory)| FileOfRun::Given(content, memory))
        }
        Some(file) => {
            let id = stored_file(store, &file).await?.unwrap_or_default();
            store.files(&[&id]).await?.pop().map(|file| FileOfRun::Stored(file.into()))
        }
    };
    found.ok_or(absent)
}

/// The id of the stored file that has a kept one in the form in which a caller may see it.
async fn stored_file(store: &Store, file: &KeptFile) -> Result<Option<String>, Failure> {
    Ok(match &file.stored_as {
        StoredAs::File(id) => Some(id.clone()),
        // An output that has an encrypted copy is also stored as a file, masked.
        StoredAs::Encrypted(_) => store.file_of_call(&file.invocation_id, &file.name).await?.map(|it| it.info.id),
        StoredAs::Attachment => None,
    })
}

/// What one of the principal's runs left. It is empty for any other id.
async fn own_listing(store: &Store, principal: Principal<'_>, id: &str) -> Result<Listing, Failure> {
    let record = store.find(id).await?.filter(|record| record.principal() == principal);
    let Some(holder) = record.map(|record| record.original_id().to_owned()) else { return Ok(Listing::default()) };
    Ok(read_listing(store, &holder).await?.map(|(listing, _memory)| listing).unwrap_or_default())
}

async fn read_listing(store: &Store, holder: &str) -> Result<Option<(Listing, Reservation)>, Failure> {
    let found = store.read_attachment(holder, &listing_name()).await?;
    Ok(found.and_then(|(json, memory)| Some((serde_json::from_slice(&json).ok()?, memory))))
}

/// The attachments that a later run needs. `stored` are the run's outputs, in the same order, with secrets masked. So a
/// file that holds one also gets an encrypted copy, from which it comes back byte for byte. A file that holds a
/// value of `never_stored` is not kept in any form.
pub fn attachments(
    left: Leftovers,
    stored: &[FileInfo],
    secrets: &MaskedValues,
    never_stored: &Mask,
) -> Vec<Attachment> {
    let Leftovers { mut listing, inputs, outputs, .. } = left;
    let encrypt_if_secret = secrets.encryptor();
    let inputs = inputs.into_iter().map(|file| (file.name, (file.content, None)));
    let outputs = outputs.into_iter().zip(stored).map(|(file, stored)| (file.name, (file.content, Some(stored))));
    let (mut new, mut attachments): (HashMap<_, _>, _) = (inputs.chain(outputs).collect(), Vec::new());
    for file in &mut listing.files {
        let Some((content, stored)) = new.remove(&file.name) else { continue };
        let is_in = |text: &str| never_stored.finds_in(text);
        if !never_stored.is_empty() && (is_in(&file.name) || is_in(&String::from_utf8_lossy(&content))) {
            listing.left_out += 1;
            continue;
        }
        match (encrypt_if_secret(&content), stored) {
            (Some((encrypted, names)), _) => {
                file.stored_as = StoredAs::Encrypted(names);
                attachments.push(Attachment { name: attachment_name(file), content: encrypted.into() });
            }
            (None, None) => attachments.push(Attachment { name: attachment_name(file), content: content.into() }),
            (None, Some(stored)) if !stored.is_masked => file.stored_as = StoredAs::File(stored.id.clone()),
            // A sensitive value has been masked in it, and no later run may take the mask for the value.
            (None, Some(_)) => listing.left_out += 1,
        }
    }
    // A listing that is incomplete is stored only to say so.
    if listing.left_out > 0 {
        listing = Listing { skill: listing.skill, left_out: listing.left_out, ..Listing::default() };
        attachments.clear();
    }
    let content = serde_json::to_vec(&listing).expect("a listing has only text, numbers and lists");
    attachments.push(Attachment { name: listing_name(), content: content.into() });
    attachments
}

fn listing_name() -> String {
    format!("{INTERNAL_PREFIX}listing")
}

fn attachment_name(file: &KeptFile) -> String {
    format!("{INTERNAL_PREFIX}files/{}", file.name)
}
