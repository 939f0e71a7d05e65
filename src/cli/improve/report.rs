//! Prints the patch, with its evidence and its figures in lines that start with `#`, which programs that apply it skip.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use super::{
    diff,
    evaluation::Evaluation,
    proposal::{HeldBack, Proposal},
    questions::QuestionOrigin,
    review::{Patch, Review},
};
use crate::{cli::print, result::count, route::Mode};

const SHOWN_NEIGHBOURS: usize = 4;
const SHOWN_GAINS: usize = 3;

pub fn print(review: &Review, patch: &Patch) -> Result<()> {
    let paths: Vec<_> = patch.files.values().flat_map(BTreeMap::keys).collect();
    let real_paths: BTreeMap<_, _> = paths.into_iter().map(|it| Ok((it, real_path(it)?))).collect::<Result<_>>()?;
    let here = std::env::current_dir()?.canonicalize()?;
    let base = base_directory(&here, &review.checkout.roots, real_paths.values());

    let mut summary = summary(review, patch);
    if !patch.proposals.is_empty() {
        let place = if base == here { "this directory".into() } else { base.display().to_string() };
        summary.push(format!("Apply it in {place}, with `git apply` or `patch -p1`."));
    }
    summary.iter().for_each(|line| comment(line));
    for (source, files) in &patch.files {
        for proposal in patch.proposals.iter().filter(|it| review.checkout.source_of(&it.skill) == *source) {
            comment("");
            describe(review, proposal).iter().for_each(|line| comment(line));
        }
        for (path, file) in files {
            let diff = diff::unified(real_paths[path].strip_prefix(&base)?, file.before.as_deref(), &file.after);
            print::line(diff.strip_suffix('\n').unwrap_or(&diff));
        }
    }
    let mut held_back: Vec<_> = review.held_back.iter().collect();
    held_back.sort_by_key(|it| &it.skill);
    if !held_back.is_empty() {
        ["", "Held back:"].into_iter().for_each(comment);
    }
    held_back.iter().for_each(|HeldBack { skill, what, why }| comment(&format!("  {skill}: {what}: {why}")));
    if !std::io::IsTerminal::is_terminal(&std::io::stdout()) {
        summary.iter().for_each(|line| eprintln!("{}", print::plain(line)));
    }
    Ok(())
}

/// Users' words pass through here, so none of them can start a line of its own or control the terminal.
fn comment(line: &str) {
    print::line(format!("# {}", print::plain(line)).trim_end());
}

/// Git refuses a path that leads through a link.
fn real_path(file: &Path) -> Result<PathBuf> {
    let (directory, name) = file.parent().zip(file.file_name()).context("a skill's file has no directory")?;
    Ok(directory.canonicalize()?.join(name))
}

/// The directory that the patch's paths start from: the working directory if it holds all the files, since a patch cannot
/// lead out of it, and otherwise the nearest one above the skills that does.
fn base_directory<'a>(here: &Path, roots: &[PathBuf], files: impl Iterator<Item = &'a PathBuf> + Clone) -> PathBuf {
    let root = roots.first().and_then(|root| root.canonicalize().ok()).unwrap_or_default();
    let mut directories = [here].into_iter().chain(root.ancestors().skip(1));
    directories.find(|it| files.clone().all(|file| file.starts_with(it))).unwrap_or(Path::new("/")).into()
}

fn summary(review: &Review, patch: &Patch) -> Vec<String> {
    let Review { evaluation, held_back, .. } = review;
    let number =
        |origin: fn(&QuestionOrigin) -> bool| evaluation.questions.iter().filter(|it| origin(&it.origin)).count();
    let (logged, foreign) =
        (number(|it| matches!(it, QuestionOrigin::Logged(_))), number(|it| *it == QuestionOrigin::OtherSkills));
    let mode = if evaluation.mode == Some(Mode::Hybrid) { "by words and meaning" } else { "by words alone" };
    let mut lines = vec![
        format!("Proposals: {}. Held back: {}.", patch.proposals.len(), held_back.len()),
        format!(
            "Routed {mode}: {}, {} of the skills' cases, and {} that no skill fitted.",
            count(logged, "logged question"),
            number(|it| *it == QuestionOrigin::OwnCase),
            count(number(|it| *it == QuestionOrigin::Unknown), "request"),
        ),
    ];
    if logged == 0 {
        lines.push("A question is logged when an agent routes it and then calls, under one X-Conversation-Id.".into());
    }
    if foreign > 0 {
        lines.push(format!(
            "{foreign} more belong to skills that are not here. Name all of the gateway's with --skills."
        ));
    }
    if patch.proposals.is_empty() {
        return lines;
    }
    let all: Vec<_> = patch.proposals.iter().collect();
    let held_out = evaluation.held_out(&evaluation.all(), &all);
    let before = held_out.iter().filter(|at| evaluation.baseline[**at].passes).count();
    let after = before + held_out.iter().filter(|at| patch.fixed.contains(at)).count();
    let total = held_out.len();
    lines.push(format!(
        "Of the {total} that no edit holds, {before} pass before the whole patch and {after} after. None stops passing."
    ));
    if after > before {
        lines.push("The edits were chosen by these questions, so expect a smaller gain on new ones.".into());
    }
    let projects: BTreeSet<_> =
        patch.proposals.iter().flat_map(|it| &it.projects).map(|it| format!("`{it}`")).collect();
    let whose = if projects.is_empty() {
        String::new()
    } else {
        format!(" Projects: {}.", Vec::from_iter(projects).join(", "))
    };
    lines.push(format!("READ IT FIRST: it holds users' words.{whose}"));
    lines.push("What enters a manifest reaches the agents of all users, and erasing a user does not remove it.".into());
    lines
}

fn describe(review: &Review, proposal: &Proposal) -> Vec<String> {
    let evaluation = &review.evaluation;
    let mut lines = vec![format!("{}: {}", proposal.skill.name, proposal.summary())];
    lines.extend(proposal.evidence.iter().map(|line| format!("  From: {line}")));
    if proposal.is_about_cases() {
        return lines;
    }
    let gain = |by: &str, at: &usize| format!("  Fixes{by}: {}", evaluation.questions[*at].shown());
    lines.extend(proposal.fixed.iter().take(SHOWN_GAINS).map(|at| gain("", at)));
    match (&proposal.by_model, &review.model) {
        (Some(figures), Some(model)) => {
            lines.extend(figures.fixed.iter().take(SHOWN_GAINS).map(|at| gain(" for the model", at)));
            let (name, asked, before) = (model.name(), figures.asked.len(), figures.passed_before);
            let after = before + figures.fixed.len();
            lines.push(format!("  Of {asked} held-out questions, `{name}` makes the right, valid call on {before} before and {after} after."));
        }
        (None, Some(_)) if proposal.is_about_parameters() => {
            lines.push("  Not measured: there is no held-out question to try the model on.".into());
        }
        _ if proposal.is_about_parameters() => {
            lines.push("  Not measured: only --model can show whether calls become valid.".into());
        }
        _ => {}
    }
    lines.extend(table(evaluation, proposal));
    lines
}

/// The held-out questions of the skill, of its nearest neighbours and of the rest, and how many the router gets right.
fn table(evaluation: &Evaluation, proposal: &Proposal) -> Vec<String> {
    let owner = |at: &usize| evaluation.questions[*at].case.skill();
    let mut nearness = BTreeMap::<_, usize>::new();
    for position in evaluation.near(&proposal.skill) {
        owner(&position).inspect(|name| *nearness.entry(*name).or_default() += 1);
    }
    let mut shown: Vec<_> = nearness.keys().copied().filter(|name| *name != proposal.skill.name).collect();
    shown.sort_by_key(|name| Reverse((proposal.fixed.iter().any(|at| owner(at) == Some(name)), nearness[name])));
    shown.truncate(SHOWN_NEIGHBOURS);
    shown.insert(0, &proposal.skill.name);

    let mut rows: Vec<_> = shown.iter().chain(&["(other skills)", "(no skill)"]).map(|name| (*name, [0; 3])).collect();
    for position in evaluation.held_out(&evaluation.all(), &[proposal]) {
        let row = owner(&position)
            .map_or(shown.len() + 1, |name| shown.iter().position(|it| *it == name).unwrap_or(shown.len()));
        let (before, [total, passed_before, passed_after]) = (evaluation.baseline[position].passes, &mut rows[row].1);
        *total += 1;
        *passed_before += usize::from(before);
        *passed_after += usize::from(before || proposal.fixed.contains(&position));
    }
    rows.retain(|(name, [total, ..])| *total > 0 || *name == proposal.skill.name);
    let width = rows.iter().map(|(name, _)| name.chars().count()).max().unwrap_or_default().max("Routed right".len());
    let row = |(name, [total, before, after]): &(&str, [usize; 3])| {
        format!("  {name:width$}  {total:8}  {before:6}  {after:5}")
    };
    [format!("  {:width$}  held out  before  after", "Routed right")].into_iter().chain(rows.iter().map(row)).collect()
}
