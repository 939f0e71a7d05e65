//! Adapts the command with which a client starts a server, so that it works from a skill's directory and in the sandbox.
//!
//! `npx` and `uvx` download at every start. The gateway installs once, from the skill's own list of dependencies.

use std::{collections::VecDeque, fs, path::Path, sync::LazyLock};

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;
use serde_json::json;

use super::{credentials::literal, draft::Draft, server_paths};
use crate::{
    cli::new::module_files,
    text::{is_in, pattern},
};

/// Without its registry, the import would install and run a stranger's package of the same name.
const OWN_REGISTRY: &str = "its package comes from a registry of its own; set `dependencies.npm_registry` or \
    `dependencies.python_index`, remove the registry here, and import it again";
/// The options and the variables that tell an installer where to look.
static NAMES_REGISTRY: LazyLock<Regex> = LazyLock::new(|| {
    pattern("(?i)^-[if]$|^(--|npm_config_|uv_|pip_).*(registry|index|find.links|config.file|(user|global)config)")
});
/// The options of runners that take no value, and that mean nothing once the gateway installs the package.
const NEEDLESS_OPTIONS: &str = "-- -y --yes -q --quiet -s --silent -v --verbose -n --no-cache --refresh --reinstall -U \
    --upgrade --prefer-online --prefer-offline --isolated --native-tls --frozen --locked --no-sync --no-project \
    --script --bun --active --no-progress";
const NEEDLESS_OPTIONS_WITH_VALUES: &str = "--loglevel --color --cache-dir --python-preference";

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
    let (mut dir, mut packages) = (dir.to_owned(), Vec::new());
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
            let mut options = take_options(&mut words, with_values)?;
            ensure!(
                words.pop_front().is_some_and(|word| word == "run"),
                "its `uv` command is neither `run` nor `tool run`"
            );
            options.extend(take_options(&mut words, with_values)?);
            if let Some((_, value)) = options.iter().find(|(name, _)| name == "--directory") {
                dir.push(server_paths::resolve(value, &dir));
            }
            packages.extend(options.into_iter().filter(|(name, _)| name == "--with").map(|(_, package)| package));
            // `mcp install` and `fastmcp install` write `mcp run server.py`.
            let is_sdk =
                words.front().is_some_and(|it| is_in("mcp fastmcp", it)) && words.get(1).is_some_and(|it| it == "run");
            words.pop_front_if(|word| word.starts_with("python"));
            let command = if is_sdk { words.drain(..2).collect() } else { vec!["python".into()] };
            ensure!(
                words.front().is_some_and(|it| it.ends_with(".py")),
                "it runs a project of your own; copy that into a skill's directory"
            );
            command
        }
        _ if runner.starts_with("python") => vec!["python".into()],
        "node" => vec!["node".into()],
        _ => vec![literal(&stated)],
    };
    let mut script = None;
    if is_in("python node", &command[0]) || command.len() > 1 {
        script = words.iter().position(|word| !word.starts_with('-'));
        let path = script.map(|at| dir.join(server_paths::resolve(&words[at], &dir))).filter(|path| path.is_file());
        match script.zip(path) {
            Some((at, path)) => words[at] = copy_script(&path, draft)?,
            None => draft.notes.push(
                "Put the server's code in the skill's directory, or its package in a list of dependencies there."
                    .into(),
            ),
        }
    }
    add_requirements(&packages, draft)?;
    let mut before = String::new();
    for (position, word) in words.into_iter().enumerate() {
        let word = if script == Some(position) { word } else { server_paths::resolve(&word, &dir) };
        let template = draft.secrets.argument(&before, &word);
        if template == word {
            server_paths::declare(&word, draft);
        }
        command.push(template);
        before = word;
    }
    Ok(command)
}

/// Refuses a variable of the server that was meant for the installer of the draft's packages.
pub fn check_variable(name: &str, draft: &Draft) -> Result<()> {
    ensure!(draft.files.is_empty() || !NAMES_REGISTRY.is_match(name), OWN_REGISTRY);
    Ok(())
}

/// Takes a runner's own options off the front, and returns those that have values. An unknown one is refused, since its
/// value would be taken for the package.
fn take_options(words: &mut VecDeque<String>, with_values: &str) -> Result<Vec<(String, String)>> {
    let mut options = Vec::new();
    while let Some(option) = words.pop_front_if(|word| word.starts_with('-')) {
        let (name, value) = option.split_once('=').map_or((&*option, None), |(name, value)| (name, Some(value)));
        ensure!(!NAMES_REGISTRY.is_match(name), OWN_REGISTRY);
        if is_in(with_values, name) || is_in(NEEDLESS_OPTIONS_WITH_VALUES, name) {
            let value = value.map(String::from).or_else(|| words.pop_front());
            options.extend(value.map(|value| (name.into(), value)));
        } else if !is_in(NEEDLESS_OPTIONS, name) {
            bail!("the gateway has nothing like its option `{name}`; remove that, or write its manifest by hand");
        }
    }
    Ok(options)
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
    let options = take_options(words, "-p --package")?;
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
    let options = take_options(words, "--from --spec --with --python -p")?;
    let program = words.pop_front().context("its command names no package")?;
    let own = program.strip_suffix("@latest").map_or_else(|| program.replacen('@', "==", 1), String::from);
    let values_of = |names| options.iter().filter(move |(name, _)| is_in(names, name)).map(|(_, value)| value);
    let requirements: Vec<_> =
        [values_of("--from --spec").next().unwrap_or(&own)].into_iter().chain(values_of("--with")).cloned().collect();
    add_requirements(&requirements, draft)?;
    Ok(literal(program.split(['@', '=', '[', '<', '>', '~']).next().unwrap_or_default()))
}

/// They follow those of a `requirements.txt` that was copied with a script.
fn add_requirements(packages: &[String], draft: &mut Draft) -> Result<()> {
    const FILE: &str = "requirements.txt";
    if !packages.is_empty() {
        packages.iter().try_for_each(|package| check_package(package))?;
        let copied = draft.files.extract_if(.., |(name, _)| name == FILE).map(|(_, content)| content);
        // `--with` takes several packages between commas. Extras and version ranges have commas too.
        let package = pattern(r"(?:\[[^\]]*\]|,\s*[<>=!~]|[^,])+");
        let each = packages.iter().flat_map(|list| package.find_iter(list)).map(|it| it.as_str().trim().into());
        let lines: Vec<_> = copied.chain(each).collect();
        draft.files.push((FILE.into(), [lines.join(&b'\n'), vec![b'\n']].concat()));
    }
    Ok(())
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
