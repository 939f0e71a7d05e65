//! A Markdown page of the manual, split into its prose and its code blocks.

use crate::support::*;

pub struct Page {
    /// The path from the repository's root.
    pub name: String,
    pub text: String,
}

pub struct Block {
    pub language: String,
    pub code: String,
}

pub fn read(name: &str) -> Page {
    Page { name: name.into(), text: fs::read_to_string(Path::new(ROOT).join(name)).unwrap() }
}

/// The README, the changelog and every page below `docs`.
pub fn all() -> Vec<Page> {
    let files = walkdir::WalkDir::new(Path::new(ROOT).join("docs")).sort_by_file_name().into_iter().map(Result::unwrap);
    let names = files.map(|file| file.path().strip_prefix(ROOT).unwrap().to_str().unwrap().to_owned());
    let names = ["README.md".into(), "CHANGELOG.md".into()].into_iter().chain(names);
    names.filter(|name| name.ends_with(".md")).map(|name| read(&name)).collect()
}

impl Page {
    pub fn prose(&self) -> String {
        self.split().0
    }

    pub fn blocks(&self) -> Vec<Block> {
        self.split().1
    }

    fn split(&self) -> (String, Vec<Block>) {
        let (mut prose, mut blocks) = (String::new(), Vec::new());
        let mut lines = self.text.lines();
        while let Some(line) = lines.next() {
            if !line.trim_start().starts_with("```") {
                prose += &format!("{line}\n");
                continue;
            }
            // A block in a list is indented, and one that shows Markdown has a longer fence.
            let indent = line.len() - line.trim_start().len();
            let language = line.trim().trim_start_matches('`');
            let fence = line.trim().strip_suffix(language).unwrap();
            let code = lines.by_ref().take_while(|line| line.trim() != fence);
            let code = code.map(|line| format!("{}\n", line.get(indent..).unwrap_or_default())).collect();
            blocks.push(Block { language: language.into(), code });
        }
        (prose, blocks)
    }
}
