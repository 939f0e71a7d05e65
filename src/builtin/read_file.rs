//! The built-in tool that reads a file in pages: a stored one, or one that an instruction skill bundles.

use std::sync::Arc;

use encoding_rs::Encoding;

use super::{
    Builtins, READ_FILE, RUN_SCRIPT,
    bundled::{instruction_skill, not_listed},
    continuation::{self, FileOfRun},
    count, string,
};
use crate::{
    envelope::{Code, Failure},
    executor::{Host, Outcome},
    files::{TRANSFER_BYTES, TextPage},
    json::{JsonText, JsonView},
    memory::Reservation,
    runtime::{bundled_name, instructions::bundled_files, script_name},
    skill::Skill,
    store::files::StoredFile,
    task::compute,
};

/// A file that is read whole is held as it is, and as base64 if it is not text.
const FILE_COPIES: usize = 3;

#[derive(serde::Serialize)]
struct FilePage<'a> {
    path: &'a str,
    size: u64,
    #[serde(flatten)]
    page: TextPage,
}

/// A file or a script that a package bundles.
pub struct PackageFile {
    pub package: Arc<Skill>,
    pub path: String,
}

impl Builtins {
    /// The bundled file that a call of this tool would read or run, if any. The tool itself says what is wrong with a
    /// call that names none.
    pub fn package_file(
        &self,
        tool: &Skill,
        arguments: JsonView<'_>,
        resolve_skill: impl Fn(&str) -> Result<Arc<Skill>, Failure>,
    ) -> Option<PackageFile> {
        let is_stored_file = || ["id", "invocation_id"].iter().any(|name| !string(arguments, name).is_empty());
        let is_script = tool.name == RUN_SCRIPT;
        if !is_script && (tool.name != READ_FILE || is_stored_file()) {
            return None;
        }
        let package = instruction_skill(arguments, resolve_skill).ok()?;
        let path = match is_script {
            true => script_name(&string(arguments, "script"), &package),
            false => bundled_name(&string(arguments, "path"), &package).into(),
        };
        Some(PackageFile { package, path })
    }

    pub(super) async fn read_file(&self, arguments: JsonView<'_>, host: &dyn Host) -> Result<Outcome, Failure> {
        let (path, offset) = (string(arguments, "path"), count(arguments, "offset"));
        if let Some(file) = host.given_files().first() {
            if file.is_image() {
                // The envelope's files are what a model is shown as images.
                return Ok(Outcome { files: vec![file.clone()], ..Outcome::success(JsonText::of(file)) });
            }
            let file = host.files().require_own(host.principal(), &[&file.id]).await?.remove(0);
            return self.page_of_stored(&file, arguments, host).await;
        }
        let invocation_id = string(arguments, "invocation_id");
        if path.is_empty() || invocation_id.is_empty() && string(arguments, "skill").is_empty() {
            let message = "Give a file's `id`, or else a `path` with the `skill` that lists it.";
            return Err(Failure::new(Code::InvalidArguments, message));
        }
        let (name, (content, _memory)) = if invocation_id.is_empty() {
            let skill = instruction_skill(arguments, |name| host.resolve_skill(name))?;
            let name = bundled_name(&path, &skill);
            (name, self.bundled_file(&skill, name, host).await?)
        } else {
            let name = path.strip_prefix("./").unwrap_or(&path);
            match continuation::file_of_run(&self.store, host, &invocation_id, name).await? {
                FileOfRun::Stored(file) => return self.page_of_stored(&file, arguments, host).await,
                FileOfRun::Given(content, memory) => (name, (content, memory)),
            }
        };
        let page = compute(content.len(), || TextPage::of(&content, offset, self.page_chars())).await;
        Ok(Outcome::success(JsonText::of(&FilePage { path: name, size: content.len() as u64, page })))
    }

    async fn page_of_stored(
        &self,
        file: &StoredFile,
        arguments: JsonView<'_>,
        host: &dyn Host,
    ) -> Result<Outcome, Failure> {
        let (label, offset) = (string(arguments, "charset"), count(arguments, "offset"));
        let charset = Encoding::for_label_no_replacement(label.as_bytes());
        if charset.is_none() && !label.is_empty() {
            let message = "`charset` must name an encoding, such as windows-1252, gbk or shift_jis.";
            return Err(Failure::new(Code::InvalidArguments, message));
        }
        let _memory = host.memory().reserve(TRANSFER_BYTES.min(FILE_COPIES * file.info.size as usize)).await?;
        let page = host.files().page(file, charset, offset, self.page_chars()).await?;
        let data = JsonText::of(&FilePage { path: &file.info.name, size: file.info.size, page });
        // A program may read a script's image by its name, page by page. A model is shown it with the first.
        let files = Vec::from_iter((file.info.is_image() && offset == 0).then(|| file.info.clone()));
        Ok(Outcome { files, ..Outcome::success(data) })
    }

    async fn bundled_file(
        &self,
        skill: &Skill,
        name: &str,
        host: &dyn Host,
    ) -> Result<(Vec<u8>, Reservation), Failure> {
        let path = skill.snapshot.file(name).filter(|_| bundled_files(skill).any(|file| file == name));
        let path = path.ok_or_else(|| not_listed(skill, "file", name, bundled_files(skill)))?;
        let unreadable = |error| Failure::new(Code::InternalError, format!("The file cannot be read: {error}."));
        let limit = self.config.limits.result;
        let size = tokio::fs::metadata(&path).await.map_err(unreadable)?.len();
        if size > limit.as_u64() {
            return Err(Failure::new(Code::TooLarge, format!("The file is larger than {limit} (`limits.result`).")));
        }
        let memory = host.memory().reserve(size as usize * FILE_COPIES).await?;
        Ok((tokio::fs::read(path).await.map_err(unreadable)?, memory))
    }
}
