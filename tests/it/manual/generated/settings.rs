//! The page of settings, from the file of defaults that is compiled into the binary.

use super::*;

const INTRODUCTION: &str = "# Settings

These are all the settings, with their defaults. [Configuration](operations/configuration.md) explains how to set them
in a file or a variable, and which of them change while the gateway runs.

";

/// The settings below one top-level key, or those that have none, or one list with its examples.
#[derive(Default)]
struct Section {
    title: String,
    text: String,
    rows: Vec<[String; 3]>,
}

/// An indented line of a comment is an example, and any other is prose.
fn example(comment_line: &str) -> Option<&str> {
    comment_line.strip_prefix("   ")
}

fn markdown(comment: &[&str]) -> String {
    let paragraph = |lines: &[&str]| match example(lines[0]) {
        Some(_) => format!("```yaml\n{}\n```\n\n", Vec::from_iter(lines.iter().flat_map(|it| example(it))).join("\n")),
        None => format!("{}\n\n", cell(&lines.concat())),
    };
    comment.chunk_by(|line, next| example(line).is_some() == example(next).is_some()).map(paragraph).collect()
}

fn sections(file: &str) -> Vec<Section> {
    let mut sections = vec![Section { title: "General".into(), ..Section::default() }];
    let (mut comment, mut path, mut current_group) = (Vec::new(), Vec::new(), 0);
    for line in file.lines() {
        if let Some(text) = line.trim().strip_prefix('#') {
            comment.push(text);
            continue;
        }
        let comment = std::mem::take(&mut comment);
        let Some((key, default)) = line.trim().split_once(':') else { continue };
        path.truncate((line.len() - line.trim_start().len()) / 2);
        path.push(key);
        let (name, is_group) = (format!("`{}`", path.join(".")), default.is_empty());
        assert!(is_group || !comment.is_empty(), "the setting {name} needs a comment");
        if path.len() == 1 {
            current_group = if is_group { sections.len() } else { 0 };
        }
        if is_group && path.len() == 1 {
            sections.push(Section { title: name, text: markdown(&comment), rows: Vec::new() });
        } else if comment.iter().any(|line| example(line).is_some()) {
            let text = format!("{}The default is `{}`.\n\n", markdown(&comment), default.trim());
            sections.push(Section { title: name, text, rows: Vec::new() });
        } else if !is_group || !comment.is_empty() {
            let default = if is_group { String::new() } else { format!("`{}`", default.trim()) };
            sections[current_group].rows.push([name, default, comment.concat()]);
        }
    }
    sections
}

#[test]
fn the_page_lists_every_setting() {
    let defaults = fs::read_to_string(format!("{ROOT}/config/skillgate.yaml")).unwrap();
    let mut page = INTRODUCTION.to_owned();
    for Section { title, text, rows } in sections(&defaults) {
        page += &format!("## {title}\n\n{text}{}", table(["Setting", "Default", "Meaning"], &rows));
    }
    assert_page("settings.md", "config/skillgate.yaml", &page);
}
