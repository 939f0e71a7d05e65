//! Downloads a model from a Hugging Face hub, once.

use std::{io::Write, path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use reqwest::{StatusCode, redirect::Policy};

use super::{OPTIONAL, REQUIRED, WEIGHTS};
use crate::{client, config::Routing};

/// A download that is silent for this long starts again.
const SILENCE: Duration = Duration::from_mins(5);

/// The model's folder. A file appears there only whole, and the weights last.
pub async fn fetch(settings: &Routing, progress: &(dyn Fn(String) + Sync)) -> Result<PathBuf> {
    let name = &settings.model;
    let is_plain = |part: &str| {
        part.starts_with(char::is_alphanumeric) && part.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c))
    };
    ensure!(name.split('/').all(is_plain), "`{name}` is neither a folder nor a hub's name such as owner/model");
    let dir = settings.cache_dir().join(name.replace('/', "--"));
    if dir.join(WEIGHTS).exists() {
        return Ok(dir);
    }
    for file in OPTIONAL.into_iter().chain(REQUIRED) {
        let url = client::below(&settings.hub, &format!("{name}/resolve/main/{file}"));
        let url = url.context("`routing.hub` is not a URL")?;
        let request = client::builder_for(&url).redirect(Policy::default()).read_timeout(SILENCE).build()?.get(url);
        let request = settings.api_key.iter().fold(request, |request, key| request.bearer_auth(key.expose().trim()));
        let response = request.send().await.map_err(reqwest::Error::without_url);
        let mut response = response.with_context(|| format!("cannot download {file} of {name}"))?;
        if response.status() == StatusCode::NOT_FOUND && OPTIONAL.contains(&file) {
            continue;
        }
        ensure!(response.status().is_success(), "the hub answered {} for {file} of {name}", response.status());

        let path = dir.join(file);
        let folder = path.parent().expect("the file is in a directory");
        std::fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        // It has a name only once it is whole, so a gateway that is killed leaves no half.
        let mut partial = tempfile::tempfile_in(folder)?;
        let (total, mut received, mut tenths) = (response.content_length(), 0, None);
        while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
            tokio::task::block_in_place(|| partial.write_all(&chunk))?;
            received += chunk.len() as u64;
            let done = 10 * received / total.unwrap_or(1 << 30).max(1);
            if file == WEIGHTS && tenths.replace(done) != Some(done) {
                let of = total.map(|total| format!(" of {}", ByteSize(total))).unwrap_or_default();
                progress(format!("downloading {name}: {}{of}", ByteSize(received)));
            }
        }
        tokio::task::block_in_place(|| {
            let mut whole = tempfile::NamedTempFile::new_in(folder)?;
            std::io::Seek::rewind(&mut partial)?;
            std::io::copy(&mut partial, whole.as_file_mut())?;
            whole.as_file().sync_all()?;
            anyhow::Ok(whole.persist(&path)?)
        })?;
    }
    Ok(dir)
}
