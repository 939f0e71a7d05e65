//! Adapts the command with which a client starts a server, so that it works from a skill's directory and in the sandbox.
//!
//! `npx` and `uvx` download at every start. The gateway installs once, from the skill's own list of dependencies.

use std::{collections::VecDeque, fs, os::unix::fs::MetadataExt, path::Path};

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use super::{credentials::literal, draft::Draft};
use crate::{cli::new::module_files, text::is_in};

/// Returns the templates of the command's words, and adds its files and its paths to the draft.
/// `dir` is where the client starts it.
pub fn adapt(words: Vec<String>, dir: &Path, draft: &mut Draft) -> Result<Vec<String>> {
    let mut words = VecDeque::from(words);
    if words.iter().take(2).eq(["cmd", "/c"].iter()) {
        words.drain(..2);
    }
    let stated = words.pop_front().context("its command is empty")?;
    let runner =
        stated.rsplit(['/', '\\']).next().unwrap_or_default().trim_end_matches(".exe").trim_end_matches(".cmd");
    let mut skip =
        |expected: &[&str]| words.iter().take(expected.len()).eq(expected) && words.drain(..expected.len()).count() > 0;
    let mut dir = dir.to_owned();
    let mut command = match runner {
        "docker" | "podman" => {
            bail!("it runs in a container, which the sandbox cannot start; run that yourself and import its URL")
        }
        "sh" | "bash" | "zsh" if skip(&["-c"]) || skip(&["-lc"]) => {
            bail!("it runs through a shell; write its `command`, `args` and `env` apart")
        }
        "npx" | "bunx" | "pnpx" => vec![npm_program(&mut words, draft)?],
        "pnpm" | "yarn" if skip(&["dlx"]) => vec![npm_program(&mut words, draft)?],
        "uvx" => vec![python_program(&mut words, draft)?],
        "uv" if skip(&["tool", "run"]) => vec![python_program(&mut words, draft)?],
        "pipx" if skip(&["run"]) => vec![python_program(&mut words, draft)?],
        "uv" => {
            let with_values = "--directory --project --with --python -p";
            let mut options = take_options(&mut words, with_values);
            ensure!(
                words.pop_front().is_some_and(|word| word == "run"),
                "its `uv` command is neither `run` nor `tool run`"
            );
            options.extend(take_options(&mut words, with_values));
            dir.extend(options.iter().filter(|(name, _)| name == "--directory").map(|(_, value)| value));
            words.pop_front_if(|word| word.starts_with("python"));
            ensure!(
                words.front().is_some_and(|it| it.ends_with(".py")),
                "it runs a project of your own; copy that into a skill's directory"
            );
            vec!["python".into()]
        }
        _ if runner.starts_with("python") => vec!["python".into()],
        "node" => vec!["node".into()],
        _ => vec![literal(&stated)],
    };
    if is_in("python node", &command[0]) {
        match words.iter_mut().find(|word| !word.starts_with('-')).filter(|word| dir.join(word).is_file()) {
            Some(script) => *script = copy_script(&dir.join(&script), draft)?,
            None => draft.notes.push(
                "Put the server's code in the skill's directory, or its package in a list of dependencies there."
                    .into(),
            ),
        }
    }
    let mut before = String::new();
    for word in words {
        let home = std::env::home_dir().zip(word.strip_prefix("~/"));
        let word = home.map(|(home, rest)| home.join(rest).to_string_lossy().into()).unwrap_or(word);
        let template = draft.secrets.argument(&before, &word);
        let path = Path::new(word.split_once('=').map_or(&*word, |(_, value)| value));
        if template == word && path.is_absolute() && path.parent().is_some() && is_data(path) {
            draft.paths.push(path.into());
        }
        command.push(template);
        before = word;
    }
    Ok(command)
}

/// A program that is named as an argument, such as a browser, is not something to write to.
fn is_data(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|it| it.is_dir() || it.is_file() && it.mode() & 0o111 == 0)
}

/// Takes a runner's own options off the front, and returns those that have values.
fn take_options(words: &mut VecDeque<String>, with_values: &str) -> Vec<(String, String)> {
    let mut options = Vec::new();
    while let Some(option) = words.pop_front_if(|word| word.starts_with('-')) {
        match option.split_once('=') {
            Some((name, value)) => options.push((name.into(), value.into())),
            None if is_in(with_values, &option) => options.extend(words.pop_front().map(|value| (option, value))),
            None => {}
        }
    }
    options
}

/// A package from a URL is refused, since its address may hold a token that a list of dependencies could not hide.
fn check_package(package: &str) -> Result<()> {
    let has_user = package
        .split_once("://")
        .is_some_and(|(_, rest)| rest.split('/').next().is_some_and(|host| host.contains('@')));
    if has_user || package.contains(['?', '\n']) {
        bail!("its package comes from an address with a credential; write its manifest by hand");
    }
    Ok(())
}

fn npm_program(words: &mut VecDeque<String>, draft: &mut Draft) -> Result<String> {
    let options = take_options(words, "-p --package --registry");
    let program = words.pop_front().context("its command names no package")?;
    let mut packages: Vec<_> =
        options.iter().filter(|(name, _)| is_in("-p --package", name)).map(|(_, it)| it).collect();
    packages.extend(packages.is_empty().then_some(&program));
    packages.iter().try_for_each(|package| check_package(package))?;
    let split = |package: &str| match package.rfind('@').filter(|at| *at > 0) {
        Some(at) => (package[..at].to_owned(), json!(package[at + 1..])),
        None => (package.into(), json!("latest")),
    };
    let dependencies = serde_json::Map::from_iter(packages.into_iter().map(|package| split(package)));
    draft.files.push(("package.json".into(), format!("{:#}\n", json!({"dependencies": dependencies})).into()));
    Ok(literal(&split(&program).0))
}

fn python_program(words: &mut VecDeque<String>, draft: &mut Draft) -> Result<String> {
    let options =
        take_options(words, "--from --spec --with --python -p --index --index-url --default-index --extra-index-url");
    let program = words.pop_front().context("its command names no package")?;
    let own = program.strip_suffix("@latest").map_or_else(|| program.replacen('@', "==", 1), String::from);
    let values_of = |names| options.iter().filter(move |(name, _)| is_in(names, name)).map(|(_, value)| value);
    let requirements: Vec<_> =
        [values_of("--from --spec").next().unwrap_or(&own)].into_iter().chain(values_of("--with")).collect();
    requirements.iter().try_for_each(|package| check_package(package))?;
    draft
        .files
        .push(("requirements.txt".into(), String::from_iter(requirements.iter().flat_map(|it| [it, "\n"])).into()));
    Ok(literal(program.split(['@', '=', '[', '<', '>', '~']).next().unwrap_or_default()))
}

/// Returns the script's name in the skill.
fn copy_script(script: &Path, draft: &mut Draft) -> Result<String> {
    let (_, names) = module_files(script)?;
    for name in &names {
        draft.files.push(((*name).into(), fs::read(script.with_file_name(name))?));
    }
    draft.notes.push(format!(
        "Copied {}. Copy any other files that it needs beside it, and list its packages there.",
        script.display()
    ));
    Ok(names[0].into())
}
