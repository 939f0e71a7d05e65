//! Downloads a model from a Hugging Face hub into the cache directory, unless it is there already.

use std::{io::Write, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use reqwest::{StatusCode, redirect::Policy};

use super::{OPTIONAL_FILES, REQUIRED_FILES, WEIGHTS_FILE};
use crate::{
    client,
    config::Routing,
    embed::{OnProgress, Progress},
    task::blocking,
};

/// A download that receives nothing for this long fails, and the router starts it again.
const READ_TIMEOUT: Duration = Duration::from_mins(5);

/// Returns the model's folder. A file appears there only when it is complete, and the weights appear last.
pub async fn fetch(settings: &Routing, progress: OnProgress<'_>) -> Result<PathBuf> {
    let name = &settings.model;
    let is_plain = |part: &str| {
        part.starts_with(char::is_alphanumeric) && part.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c))
    };
    ensure!(name.split('/').all(is_plain), "`{name}` is neither a folder nor a hub's name such as owner/model");
    let dir = settings.cache_dir().join(name.replace('/', "--"));
    if dir.join(WEIGHTS_FILE).exists() {
        return Ok(dir);
    }
    for file in OPTIONAL_FILES.into_iter().chain(REQUIRED_FILES) {
        let url = client::endpoint_url(&settings.hub, &format!("{name}/resolve/main/{file}"));
        let url = url.context("`routing.hub` is not a URL")?;
        // A hub redirects to wherever it stores its files, but a download that starts with TLS must keep it.
        let builder = client::builder_for(&url).redirect(Policy::default()).https_only(url.scheme() == "https");
        let request = builder.read_timeout(READ_TIMEOUT).build()?.get(url);
        let request = settings.api_key.iter().fold(request, |request, key| request.bearer_auth(key.expose().trim()));
        let response = request.send().await.map_err(reqwest::Error::without_url);
        let mut response = response.with_context(|| format!("cannot download {file} of {name}"))?;
        if response.status() == StatusCode::NOT_FOUND && OPTIONAL_FILES.contains(&file) {
            continue;
        }
        ensure!(response.status().is_success(), "the hub answered {} for {file} of {name}", response.status());

        let path = dir.join(file);
        let folder = path.parent().expect("the file is in a directory");
        std::fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        // The download goes to a file without a name, so that a gateway that is killed leaves no partial file behind.
        let partial = Arc::new(tempfile::tempfile_in(folder)?);
        let (total, mut received, mut reported_tenths) = (response.content_length(), 0, None);
        while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
            received += chunk.len() as u64;
            let mut partial = partial.clone();
            blocking(move || partial.write_all(&chunk)).await?;
            // Progress is reported once for each tenth. A file of unknown size is taken to have 1 GiB.
            let tenths = 10 * received / total.unwrap_or(1 << 30).max(1);
            if file == WEIGHTS_FILE && reported_tenths.replace(tenths) != Some(tenths) {
                progress(Progress::Downloading {
                    model: name.clone(),
                    received: ByteSize(received),
                    total: total.map(ByteSize),
                });
            }
        }
        tokio::task::block_in_place(|| {
            let mut complete = tempfile::NamedTempFile::new_in(folder)?;
            std::io::Seek::rewind(&mut &*partial)?;
            std::io::copy(&mut &*partial, complete.as_file_mut())?;
            complete.as_file().sync_all()?;
            anyhow::Ok(complete.persist(&path)?)
        })?;
    }
    Ok(dir)
}
