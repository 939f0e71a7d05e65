//! Finds the files that the operator's settings send an installer to, and that its sandbox must therefore let it read.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use regex::Regex;
use url::Url;

use super::settings::{InstallerSettings, without_index_name};
use crate::text::pattern;

/// Matches the settings that name something to read. The paths in others, such as a cache or a prefix, stay closed.
static READ_SETTING: LazyLock<Regex> = LazyLock::new(|| {
    let packages = "index|url|find.links|constraint|override|exclude|requirement";
    let certificates = "certs?|cert.?(file|dir)|ca.?(bundle|file|info|path)|ssl.key|keyfile";
    pattern(&format!("(?i)({packages}|{certificates}|netrc|library.path)$"))
});
static HREF: LazyLock<Regex> = LazyLock::new(|| pattern(r#"href=["']([^"']+)"#));

/// The most pages that are read of an index on disk. A large mirror keeps all its files in one folder, which its first
/// pages already lead to.
const MAX_PAGES: usize = 5000;

/// Lists the paths that the settings name, the files that those link to, and the configuration files. This blocks.
pub fn find(settings: &InstallerSettings, wheelhouse: Option<&Path>) -> BTreeSet<PathBuf> {
    let variables = settings.variables.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    let values = variables.chain(settings.file_entries()).filter(|(name, _)| READ_SETTING.is_match(name));
    let named = values.flat_map(|(_, value)| paths_in(value)).chain(wheelhouse.map(PathBuf::from));
    let named: BTreeSet<_> = named.filter_map(|path| path.canonicalize().ok()).collect();
    let files = settings.files.iter().map(|file| file.path.clone());
    named.iter().flat_map(|path| linked_from(path)).chain(named.iter().cloned()).chain(files).collect()
}

/// Finds the absolute paths in a setting's value. It may be one path or a list, and each tool has its own separator.
fn paths_in(value: &str) -> Vec<PathBuf> {
    let value = value.trim_matches(['"', '\'']);
    let items = value.split([' ', ',', '\n']).chain([value]).map(without_index_name);
    let paths = items.flat_map(|item| match Url::parse(item) {
        Ok(url) => Vec::from_iter(local_path(&url)),
        Err(_) => std::env::split_paths(item).collect(),
    });
    paths.filter(|path| path.is_absolute()).collect()
}

fn local_path(url: &Url) -> Option<PathBuf> {
    url.to_file_path().ok().filter(|_| url.scheme() == "file")
}

/// Finds the files that a folder's symbolic links lead to, and those that its pages link to if it is an index. An index
/// usually keeps its files in a sibling folder, which is then returned in place of each file.
fn linked_from(location: &Path) -> BTreeSet<PathBuf> {
    let entries: Vec<_> = fs::read_dir(location).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    let pages = entries.iter().take(MAX_PAGES).map(|entry| entry.join("index.html")).chain([location.into()]);
    // A link to a parent folder is only there for people who browse.
    let real_file = |link: &PathBuf| link.canonicalize().ok().filter(|target| target.is_file());
    let sibling_folder =
        |target: &Path| target.ancestors().find(|it| it.parent() == location.parent()).map(Path::to_owned);
    let listed = pages.flat_map(|page| links_in(&page)).filter_map(|link| real_file(&link));
    let linked = entries.iter().filter(|entry| entry.is_symlink()).filter_map(real_file);
    listed.map(|target| sibling_folder(&target).unwrap_or(target)).chain(linked).collect()
}

fn links_in(page: &Path) -> Vec<PathBuf> {
    let base = Url::from_file_path(page).ok().filter(|_| page.extension().is_some_and(|it| it == "html"));
    let Some((html, base)) = base.and_then(|base| Some((fs::read_to_string(page).ok()?, base))) else {
        return Vec::new();
    };
    HREF.captures_iter(&html).filter_map(|link| local_path(&base.join(&link[1]).ok()?)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_index_on_disk_opens_its_files_and_nothing_else() {
        let root = tempfile::tempdir().unwrap();
        let at = |name: &str| root.path().canonicalize().unwrap().join(name);
        ["simple/a", "files/ab", "cache", "other"].iter().for_each(|dir| fs::create_dir_all(at(dir)).unwrap());
        fs::write(at("files/ab/a.whl"), "").unwrap();
        fs::write(at("simple/a/index.html"), r#"<a href="../../files/ab/a.whl#sha256=0"><a href="../../other">"#)
            .unwrap();
        let mut settings = InstallerSettings::default();
        settings.set(
            "UV_INDEX",
            &format!("disk=file://{} http://localhost{}", at("simple").display(), at("other").display()),
        );
        settings.set("NPM_CONFIG_CACHE", at("cache").to_str().unwrap());
        assert_eq!(find(&settings, None), [at("files"), at("simple")].into());

        std::os::unix::fs::symlink(at("files/ab/a.whl"), at("other/a.whl")).unwrap();
        assert_eq!(find(&InstallerSettings::default(), Some(&at("other"))), [at("files/ab/a.whl"), at("other")].into());
    }
}
