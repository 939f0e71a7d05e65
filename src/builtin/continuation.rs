//! Stores what a script left in its directory beside its record, and gives it to a run that names that record in
//! `continue_from`.
//!
//! A listing of the directory, the caller's unchanged files and the encrypted copies are attachments of the record, as
//! the outputs are. So they are committed with it, reach every replica, and are deleted with it.

use std::collections::HashMap;

use futures_util::future::BoxFuture;

use super::{Builtins, RUN_SCRIPT, masked_values::MaskedValues};
use crate::{
    envelope::{Code, Failure},
    executor::{Attempt, File},
    memory::Reservation,
    runtime::{EarlierRun, KeptFile, Leftovers, Listing, StoredAs, stored_name},
    store::{INTERNAL_PREFIX, Record, Store},
    text,
};

/// A listing that has been parsed, and the run's own copy of it, take about this many times the size of its text.
const LISTING_COPIES: usize = 5;

/// A run that the caller may continue in.
pub struct StoredRun<'a> {
    store: &'a Store,
    listing: Listing,
    /// The secrets of the skill that continues.
    secrets: &'a MaskedValues,
    _memory: Reservation,
}

impl Builtins {
    /// Finds the run that `continue_from` names, or says why its files cannot be had.
    pub(super) async fn stored_run<'a>(
        &'a self,
        id: &str,
        attempt: Attempt<'a>,
        secrets: &'a MaskedValues,
    ) -> Result<StoredRun<'a>, Failure> {
        let (host, shown) = (attempt.host, text::clip(id, 64));
        // Unlike a single file, a directory holds whatever its end user has given it, so it serves only that user.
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
        Ok(StoredRun { store: &self.store, listing, secrets, _memory: memory })
    }
}

fn why_no_files(record: &Record) -> Option<String> {
    if record.skill.as_deref() != Some(RUN_SCRIPT) {
        Some(format!("it is not a call of `{RUN_SCRIPT}`"))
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

impl EarlierRun for StoredRun<'_> {
    fn listing(&self) -> &Listing {
        &self.listing
    }

    fn read<'a>(&'a self, file: &'a KeptFile) -> BoxFuture<'a, Result<(Vec<u8>, Reservation), Failure>> {
        Box::pin(async move {
            let found = self.store.read_attachment(&file.invocation_id, &attachment_name(file)).await?;
            let (stored, memory) = found.ok_or_else(|| expired(&file.invocation_id))?;
            let StoredAs::Encrypted(names) = &file.stored_as else { return Ok((stored, memory)) };
            let content = self.secrets.decrypt(stored, names).ok_or_else(|| {
                let message = format!(
                    "The file `{}` of that run holds a secret ({}) that has changed, or that this skill is not \
                     granted. Replace the file through `files`, or start again.",
                    text::clip(&file.name, 100),
                    names.join(", ")
                );
                Failure::new(Code::InvalidArguments, message)
            })?;
            Ok((content, memory))
        })
    }
}

/// Reads a file that a run had from its caller or from an earlier run, in the form in which a caller may see it.
pub async fn read_unchanged_file(
    store: &Store,
    holder: &str,
    name: &str,
) -> Result<Option<(Vec<u8>, Reservation)>, Failure> {
    let listing = read_listing(store, holder).await?;
    let file = listing.and_then(|(listing, _memory)| listing.files.into_iter().find(|file| file.name == name));
    let Some(file) = file else { return Ok(None) };
    // An output that has an encrypted copy is also stored under its own name, masked.
    let name = if file.stored_as == StoredAs::Input { attachment_name(&file) } else { stored_name(&file.name).into() };
    Ok(store.read_attachment(&file.invocation_id, &name).await?)
}

async fn read_listing(store: &Store, holder: &str) -> Result<Option<(Listing, Reservation)>, Failure> {
    let found = store.read_attachment(holder, &listing_name()).await?;
    Ok(found.and_then(|(json, memory)| Some((serde_json::from_slice(&json).ok()?, memory))))
}

/// The attachments that a later run needs beside `outputs`. The record stage masks secrets in the outputs, so a file
/// that holds one also gets an encrypted copy, from which it comes back byte for byte.
pub fn attachments(left: Leftovers, outputs: &[File], secrets: &MaskedValues) -> Vec<File> {
    let Leftovers { mut listing, inputs, .. } = left;
    let encrypt_if_secret = secrets.encryptor();
    let outputs: HashMap<_, _> = outputs.iter().map(|file| (&file.name, &file.content)).collect();
    let mut inputs: HashMap<_, _> = inputs.into_iter().map(|file| (file.name, file.content)).collect();
    let mut attachments = Vec::new();
    // A listing that is incomplete is stored only to say so.
    if listing.left_out > 0 {
        listing = Listing { skill: listing.skill, left_out: listing.left_out, ..Listing::default() };
    }
    for file in &mut listing.files {
        let input = inputs.remove(&file.name);
        let content = input.as_ref().or_else(|| outputs.get(&file.name).copied());
        let copy = match content.and_then(|content| encrypt_if_secret(content)) {
            Some((encrypted, names)) => {
                file.stored_as = StoredAs::Encrypted(names);
                Some(encrypted)
            }
            None => input,
        };
        attachments.extend(copy.map(|content| File { name: attachment_name(file), content }));
    }
    let content = serde_json::to_vec(&listing).expect("a listing has only text, numbers and lists");
    attachments.push(File { name: listing_name(), content });
    attachments
}

fn listing_name() -> String {
    format!("{INTERNAL_PREFIX}listing")
}

fn attachment_name(file: &KeptFile) -> String {
    match file.stored_as {
        StoredAs::Output => stored_name(&file.name).into(),
        StoredAs::Input | StoredAs::Encrypted(_) => format!("{INTERNAL_PREFIX}files/{}", file.name),
    }
}
