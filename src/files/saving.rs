//! Gives new files their types and ids, and writes them to the database.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use hmac::Mac;
use imagesize::ImageType;

use super::{Files, Spool, text};
use crate::{
    envelope::Failure,
    file_info::{self, FileInfo, UNKNOWN_MEDIA_TYPE},
    principal::Principal,
    store::{
        erasure::EndUser,
        files::{BatchResult, CHUNK_BYTES, Chunk, FileBatch, FileHold, StoredFile},
    },
    text::clip,
    trust::Mask,
};

const MAX_NAME_CHARS: usize = 255;
const MAX_MEDIA_TYPE_BYTES: usize = 255;
/// A transaction ends once it has this much content or this many files, so that it keeps no call waiting for long.
const BATCH_BYTES: usize = 4 * CHUNK_BYTES;
const BATCH_FILES: usize = 100;
/// Clients send these when they know nothing of the content. The second is the default of `curl --data-binary`.
const GENERIC_MEDIA_TYPES: [&str; 3] = [UNKNOWN_MEDIA_TYPE, "application/x-www-form-urlencoded", "binary/octet-stream"];

/// A file that is to be stored.
pub struct NewFile {
    /// With none, the file is named after its type.
    name: Option<String>,
    /// With none, the name or the content says what it is.
    media_type: Option<String>,
    content: Spool,
    /// Whether its `url` names its call and its name, in place of its id.
    has_named_url: bool,
}

/// Whose the new files are, and how they are kept.
pub struct Destination<'a> {
    pub owner: Principal<'a>,
    /// When their request arrived. If an erasure covers that, the files are described but not kept, as if the erasure
    /// had come just after them.
    pub asked_at: DateTime<Utc>,
    /// The call that produced them, and its skill.
    pub invocation_id: Option<&'a str>,
    pub skill: Option<&'a str>,
    pub hold: FileHold,
    /// The values to take out of their names, and out of those that are text.
    pub mask: &'a Mask,
}

impl NewFile {
    /// Fails if the name or the type cannot be used. Check them with `check_labels` before reading a large content.
    pub fn new(name: Option<&str>, media_type: Option<&str>, content: Spool) -> Result<Self, Failure> {
        Self::check_labels(name, media_type)?;
        let name = name.filter(|name| !name.trim().is_empty()).map(String::from);
        let is_telling =
            |stated: &&str| !stated.is_empty() && !GENERIC_MEDIA_TYPES.contains(&&*file_info::essence(stated));
        let media_type = media_type.map(str::trim).filter(is_telling).map(String::from);
        Ok(Self { name, media_type, content, has_named_url: false })
    }

    pub fn check_labels(name: Option<&str>, media_type: Option<&str>) -> Result<(), Failure> {
        if name.is_some_and(|name| name.chars().nth(MAX_NAME_CHARS).is_some()) {
            return Err(Failure::invalid(format!("A file's name may have at most {MAX_NAME_CHARS} characters.")));
        }
        match media_type.map(str::trim).filter(|stated| !stated.is_empty() && !Self::is_media_type(stated)) {
            Some(stated) => {
                Err(Failure::invalid(format!("{:?} is not a media type, such as image/png.", clip(stated, 100))))
            }
            None => Ok(()),
        }
    }

    /// Whether the text is a media type that any header can carry.
    pub fn is_media_type(text: &str) -> bool {
        text.len() <= MAX_MEDIA_TYPE_BYTES
            && text.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic())
            && text.parse::<mime::Mime>().is_ok()
    }

    /// A script's file. Its name is its path, and whoever may read the run's record can download it from its `url`.
    pub fn of_script(path: String, content: Spool) -> Self {
        // A second slash in a row does not survive every proxy, so a file in `/tmp` keeps the `url` with its id.
        Self { has_named_url: !path.starts_with('/'), name: Some(path), media_type: None, content }
    }

    pub fn size(&self) -> u64 {
        self.content.size()
    }
}

/// A file that has all but its id. It can be written again after a failure.
pub struct PreparedFile {
    name: String,
    media_type: String,
    content: Arc<Spool>,
    is_masked: bool,
    has_named_url: bool,
}

impl Files {
    /// Stores the files, and returns them in the same order.
    pub async fn save(&self, files: Vec<NewFile>, to: &Destination<'_>) -> Result<Vec<FileInfo>, Failure> {
        self.write(&Self::prepare(files, to.mask).await?, to).await
    }

    /// The first half of `save`, for a caller that tries the second more than once.
    pub async fn prepare(files: Vec<NewFile>, mask: &Mask) -> Result<Vec<PreparedFile>, Failure> {
        let mut prepared = Vec::with_capacity(files.len());
        for NewFile { name, media_type, content, has_named_url } in files {
            let content = Arc::new(content);
            let start = content.load_chunk(0).await?;
            let mut media_type = choose_media_type(media_type, name.as_deref(), &start, content.is_utf8());
            // Postgres cannot store a NUL, and the name must be the same when it is read back.
            let mut name = name.unwrap_or_else(|| name_for(&media_type)).replace('\0', "\u{FFFD}");
            let masked = text::masked(&content, &start, &media_type, mask).await?;
            [&mut name, &mut media_type].into_iter().for_each(|label| mask.text(label));
            let (is_masked, content) = (masked.is_some(), masked.map_or(content, Arc::new));
            prepared.push(PreparedFile { name, media_type, content, is_masked, has_named_url });
        }
        Ok(prepared)
    }

    /// The second half of `save`.
    pub async fn write(&self, files: &[PreparedFile], to: &Destination<'_>) -> Result<Vec<FileInfo>, Failure> {
        let rows: Vec<_> = files.iter().map(|file| self.describe(file, to)).collect();
        let mut unfinished = Unfinished { files: self, ids: Vec::new() };
        let (mut batch, mut turn) = (FileBatch::default(), None);
        for (file, row) in files.iter().zip(&rows) {
            unfinished.ids.push(row.info.id.clone());
            batch.begun.push(row.clone());
            let mut chars_before = 0;
            for position in 0..file.content.chunk_count() {
                if batch.bytes() >= BATCH_BYTES {
                    self.write_batch(&mut batch, to).await?;
                    turn = None;
                }
                if turn.is_none() && (position > 0 || batch.chunks.len() > 1) {
                    turn = self.large_batches.acquire().await.ok();
                }
                let content = file.content.load_chunk(position).await?;
                let chars = if row.is_utf8 { content.iter().filter(|byte| **byte & 0xC0 != 0x80).count() } else { 0 };
                batch.chunks.push(Chunk { file_id: row.info.id.clone(), position, chars_before, content });
                chars_before += chars as u64;
            }
            batch.completed.push(row.info.id.clone());
            if batch.completed.len() == BATCH_FILES || batch.bytes() >= BATCH_BYTES {
                self.write_batch(&mut batch, to).await?;
                turn = None;
            }
        }
        self.write_batch(&mut batch, to).await?;
        unfinished.ids.clear();
        Ok(rows.into_iter().map(|row| row.info).collect())
    }

    async fn write_batch(&self, batch: &mut FileBatch, to: &Destination<'_>) -> Result<(), Failure> {
        let batch = std::mem::take(batch);
        if batch.chunks.is_empty() && batch.completed.is_empty() {
            return Ok(());
        }
        // What a write has made cannot be made again, so it is kept even past the quota.
        let quota = to.hold.write.is_none().then_some(self.config.limits.project_files.as_u64());
        let asked = EndUser::of(to.owner).map(|user| (user, to.asked_at));
        match self.store.write_files(&batch, &to.hold, quota, asked).await? {
            BatchResult::Written | BatchResult::Erased => Ok(()),
            BatchResult::OverQuota => Err(self.over_quota()),
        }
    }

    fn describe(&self, file: &PreparedFile, to: &Destination) -> StoredFile {
        let (name, media_type, sha256) = (file.name.clone(), file.media_type.clone(), file.content.sha256());
        // Only the last of these can hold a line break, so no two files give the same text.
        let mac = (*self.content_mac).clone().chain_update(format!("{sha256}\n{media_type}\n{name}"));
        let id = file_info::new_id(&mac.finalize().into_bytes());
        let url = match to.invocation_id.filter(|_| file.has_named_url) {
            Some(invocation_id) => file_info::named_url(invocation_id, &name),
            None => file_info::url_of(&id),
        };
        let invocation_id = to.invocation_id.map(String::from);
        StoredFile {
            info: FileInfo {
                id,
                name,
                media_type,
                size: file.content.size(),
                sha256,
                url,
                invocation_id,
                is_masked: file.is_masked,
            },
            caller: to.owner.caller.into(),
            project: to.owner.project.into(),
            on_behalf_of: to.owner.on_behalf_of.map(String::from),
            skill: to.skill.map(String::from),
            is_utf8: file.content.is_utf8(),
        }
    }
}

/// Deletes the files of a `write` that has failed or was dropped, as when a client disconnects.
struct Unfinished<'a> {
    files: &'a Files,
    ids: Vec<String>,
}

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        self.files.discard(std::mem::take(&mut self.ids));
    }
}

/// An image's own bytes come before its stated type and its name, because a browser or a provider goes by the type that
/// it is told. Other formats are built on PDF, so its bytes overrule only a type of text.
fn choose_media_type(stated: Option<String>, name: Option<&str>, start: &[u8], is_utf8: bool) -> String {
    let labelled = stated.or_else(|| Some(mime_guess::from_path(name?).first_raw()?.into()));
    let says_text = labelled.as_deref().is_none_or(|it| file_info::essence(it).starts_with("text/"));
    let by_content = match imagesize::image_type(start) {
        _ if start.starts_with(text::PDF_SIGNATURE) && says_text => Some("application/pdf"),
        _ if is_utf8 => None,
        Ok(ImageType::Png) => Some("image/png"),
        Ok(ImageType::Jpeg) => Some("image/jpeg"),
        Ok(ImageType::Gif) => Some("image/gif"),
        Ok(ImageType::Webp) => Some("image/webp"),
        _ => None,
    };
    let unknown = if is_utf8 { "text/plain" } else { UNKNOWN_MEDIA_TYPE };
    by_content.map(String::from).or(labelled).unwrap_or(unknown.into())
}

/// The name of a file that came with none, such as `file.pdf`.
fn name_for(media_type: &str) -> String {
    let essence = file_info::essence(media_type);
    let known = mime_guess::get_mime_extensions_str(&essence).filter(|_| !essence.contains('*')).unwrap_or_default();
    let extension = match (&*essence, known) {
        ("text/plain", _) => Some(&"txt"),
        (_, [only]) => Some(only),
        (_, several) => several.iter().find(|extension| essence.ends_with(&format!("/{extension}"))),
    };
    extension.map_or("file".into(), |extension| format!("file.{extension}"))
}
