//! Links between pages, and from the source to pages. Links to other sites are not followed.

use std::{collections::BTreeSet, path::PathBuf};

use regex::Regex;

use super::page::{self, Page};
use crate::support::*;

/// The anchors that GitHub gives to a page's headings.
fn anchors(page: &Page) -> Vec<String> {
    let prose = page.prose();
    let headings = prose.lines().filter(|line| line.starts_with('#')).map(|line| line.trim_start_matches('#').trim());
    let is_kept = |letter: &char| letter.is_alphanumeric() || " -_".contains(*letter);
    headings.map(|it| it.to_lowercase().chars().filter(is_kept).collect::<String>().replace(' ', "-")).collect()
}

/// The targets of a page's links into the repository.
fn targets(page: &Page) -> Vec<String> {
    let without_code = Regex::new("`[^`\n]*`").unwrap().replace_all(&page.prose(), "").into_owned();
    let link = Regex::new(r"\]\(([^)\s]+)\)").unwrap();
    link.captures_iter(&without_code).map(|link| link[1].to_owned()).filter(|it| !it.contains("://")).collect()
}

/// The file that a link on the page `from` leads to, if both the file and the heading exist.
fn follow(from: &str, target: &str) -> Option<PathBuf> {
    let (path, anchor) = target.split_once('#').unwrap_or((target, ""));
    let from = Path::new(ROOT).join(from);
    let file = if path.is_empty() { from } else { from.parent()?.join(path) }.canonicalize().ok()?;
    (anchor.is_empty() || anchors(&page::read(file.to_str()?)).iter().any(|it| it == anchor)).then_some(file)
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let pages = page::all();
    let links: Vec<_> = pages.iter().flat_map(|page| targets(page).into_iter().map(|to| (&page.name, to))).collect();
    let broken: Vec<_> = links.iter().filter(|(from, target)| follow(from, target).is_none()).collect();
    assert!(links.len() > pages.len() && broken.is_empty(), "{broken:#?}");
    assert_eq!(["none.md", "docs/tutorial.md#none"].map(|target| follow("README.md", target)), [None, None]);
}

#[test]
fn the_index_lists_every_page() {
    let index = page::read("docs/README.md");
    let listed: BTreeSet<_> = targets(&index).iter().filter_map(|target| follow(&index.name, target)).collect();
    let names = page::all().into_iter().map(|page| page.name).filter(|name| !name.ends_with("README.md"));
    let missing: Vec<_> = names.filter(|name| !listed.contains(&follow("README.md", name).unwrap())).collect();
    assert!(missing.is_empty(), "{missing:?}");
}

#[test]
fn every_page_that_the_source_names_exists() {
    let mention = Regex::new(r"\bdocs/[\w/-]+\.md(#[\w-]+)?").unwrap();
    let places =
        [".cargo", ".ci", "Dockerfile", "benches", "config", "docker-compose.yml", "examples", "skills", "src"];
    let files = places.iter().flat_map(|place| walkdir::WalkDir::new(Path::new(ROOT).join(place))).flatten();
    let files = files.filter(|file| !file.path().iter().any(|part| part == "node_modules" || part == ".venv"));
    let texts: Vec<_> = files.filter_map(|file| fs::read_to_string(file.path()).ok()).collect();
    let named: BTreeSet<_> = texts.iter().flat_map(|text| mention.find_iter(text)).map(|it| it.as_str()).collect();
    let missing: Vec<_> = named.iter().filter(|target| follow("README.md", target).is_none()).collect();
    assert!(!named.is_empty() && missing.is_empty(), "{missing:?}");
}
