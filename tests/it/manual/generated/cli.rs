//! The page of commands, from what the binary prints for `-h`.

use super::*;

const INTRODUCTION: &str = "# Command line

These are all the commands of `skillgate`. `skillgate COMMAND --help` prints the same in your terminal.

## Shared options

Many commands take these options. Those that talk to a running gateway take `--url` and `--key`.

";

const HEADER: [&str; 2] = ["Argument", "Meaning"];

/// An option is listed once at the top if this many commands have it, with the same words.
const SHARED_FROM: usize = 6;

struct Help {
    command: String,
    summary: String,
    usage: String,
    arguments: Vec<[String; 2]>,
}

/// The help of a command, and then of each command below it.
fn helps(site: &Site, words: &[&str]) -> Vec<Help> {
    let output = programs::run(site.command().env_clear().args(words).arg("-h"));
    let section = |title: &str| -> Vec<[String; 2]> {
        // A long name has its description on the next line.
        let joined = output.replace("\n          ", "  ");
        let lines = joined.lines().skip_while(|line| *line != title).skip(1).take_while(|line| !line.is_empty());
        let entries = lines.map(|line| line.trim().split_once("  ").unwrap_or((line.trim(), "")));
        entries.map(|(name, meaning)| [name.to_owned(), meaning.trim().replace("=]", "]")]).collect()
    };
    let command = [&["skillgate"], words].concat().join(" ");
    let arguments = [section("Arguments:"), section("Options:")].concat().into_iter();
    let arguments = arguments.filter(|[name, _]| name != "-h, --help").map(|[name, meaning]| {
        assert!(meaning.starts_with(|first| first != '['), "`{command} {name}` needs a description");
        [format!("`{name}`"), meaning]
    });
    let own = Help {
        summary: output.lines().next().unwrap().into(),
        usage: output.lines().find_map(|line| line.strip_prefix("Usage: ")).unwrap().into(),
        arguments: arguments.collect(),
        command,
    };
    let below = section("Commands:").into_iter().filter(|[name, _]| name != "help");
    [own].into_iter().chain(below.flat_map(|[name, _]| helps(site, &[words, &[&name]].concat()))).collect()
}

#[test]
fn the_page_lists_every_command() {
    let helps = helps(&Site::new(), &[]);
    let all: Vec<_> = helps.iter().flat_map(|help| &help.arguments).collect();
    let mut shared = Vec::new();
    for &argument in &all {
        if all.iter().filter(|other| **other == argument).count() >= SHARED_FROM && !shared.contains(argument) {
            shared.push(argument.clone());
        }
    }
    let mut page = format!("{INTRODUCTION}{}", table(HEADER, &shared));
    for Help { command, summary, usage, arguments } in &helps[1..] {
        let (common, own): (Vec<_>, Vec<_>) = arguments.iter().cloned().partition(|it| shared.contains(it));
        let level = "#".repeat(command.split(' ').count());
        page += &format!("{level} {command}\n\n{summary}.\n\n`{usage}`\n\n{}", table(HEADER, &own));
        if !common.is_empty() {
            let names =
                common.iter().map(|[name, _]| format!("`{}`", name.trim_matches('`').split(' ').next().unwrap()));
            page += &format!("Shared options: {}.\n\n", Vec::from_iter(names).join(", "));
        }
    }
    assert_page("cli.md", "the help texts in src/cli", &page);
}
