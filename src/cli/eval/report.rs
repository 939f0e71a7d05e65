//! The results of an evaluation, and their output as a table, as JSON and as JUnit XML.

use std::{
    collections::{BTreeMap, HashSet},
    path::Path,
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    cli::print,
    quality::cases::{Case, Expect},
    text::clip,
};

/// What the report shows in place of a skill's name when no skill was expected or chosen.
const NOTHING: &str = "nothing";
/// The name of the run whose cases give `arguments`, and so call a skill directly.
pub const DIRECT_CALLS_RUN: &str = "skills";

#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    runs: Vec<Run>,
    /// The cases that pass in the baseline and fail now.
    regressions: Vec<Regression>,
    pub calibration: Option<Calibration>,
}

/// The results of one pass over the cases: by the router alone, by one model, or by calling the skills directly.
#[derive(Serialize, Deserialize)]
struct Run {
    name: String,
    passed: usize,
    failed: usize,
    skipped: usize,
    /// This and the five rates after it are percentages of the cases to which each applies, or null if there are none.
    pass_rate: Option<f64>,
    skill_hit_rate: Option<f64>,
    arguments_valid: Option<f64>,
    arguments_complete: Option<f64>,
    tasks_completed: Option<f64>,
    pipelines_completed: Option<f64>,
    tokens: u64,
    /// The wrong choices of skill, the most frequent first.
    confusions: Vec<Confusion>,
    cases: Vec<Scored>,
}

/// How often one skill was chosen when another was expected.
#[derive(Serialize, Deserialize)]
struct Confusion {
    expected: String,
    got: String,
    count: usize,
}

#[derive(Serialize, Deserialize)]
struct Regression {
    run: String,
    case: Scored,
}

/// The result of one case.
#[derive(Clone, Serialize, Deserialize)]
pub struct Scored {
    pub file: String,
    pub line: Option<usize>,
    /// The case's question, or its arguments as JSON.
    pub input: String,
    pub reworded: Option<String>,
    pub expected: String,
    /// The first skill that was chosen. A possible write that should not have been called takes its place.
    pub got: Option<String>,
    pub status: CaseStatus,
    pub reason: Option<String>,
    pub checks: Checks,
    pub tokens: u64,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CaseStatus {
    Passed,
    Failed,
    Skipped,
}

/// The separate checks from which a run's rates are computed. A check is null where it does not apply.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Checks {
    /// The right skill was chosen.
    pub skill: Option<bool>,
    /// The model's first call of that skill passed validation.
    pub valid: Option<bool>,
    /// That first call lacked no required argument, and had those that the case expects.
    pub complete: Option<bool>,
    /// The case passed as a whole.
    pub task: Option<bool>,
    /// The case passed as a whole, and its skill is a pipeline.
    pub pipeline: Option<bool>,
}

/// The routing threshold that `--calibrate` proposes.
#[derive(Serialize, Deserialize)]
pub struct Calibration {
    pub threshold: f64,
    /// The percentage of the questions with a skill that reach the threshold.
    pub valid_kept: f64,
    /// The percentage of the questions with no skill that reach it too.
    pub unknown_accepted: f64,
    /// How many questions have a skill.
    pub valid: usize,
    /// How many questions have none.
    pub unknown: usize,
}

impl Scored {
    pub fn new(case: &Case, verdict: Result<(), String>) -> Self {
        Self {
            file: case.file.clone(),
            line: case.line,
            input: case.text(),
            reworded: None,
            expected: match &case.expect {
                Expect::Skill(name) => name.clone(),
                Expect::Nothing => NOTHING.into(),
                Expect::AnyButRejected => format!("not {}", case.reject.join(" or ")),
            },
            got: None,
            status: if verdict.is_ok() { CaseStatus::Passed } else { CaseStatus::Failed },
            reason: verdict.err(),
            checks: Checks::default(),
            tokens: 0,
        }
    }

    pub fn skipped(self, reason: &str) -> Self {
        Self { status: CaseStatus::Skipped, reason: Some(reason.into()), ..self }
    }

    fn print(&self, label: &str) {
        let input = clip(self.reworded.as_ref().unwrap_or(&self.input), 120);
        print::line(&print::plain(&format!("{label} {}:{}: {input}", self.file, self.line.unwrap_or(1))));
        print::line(&print::plain(&format!("    {}", clip(self.reason.as_deref().unwrap_or_default(), 400))));
    }
}

impl Report {
    pub fn read(path: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
        serde_json::from_str(text.trim_start_matches('\u{FEFF}'))
            .with_context(|| format!("{} is not a report of `skillgate eval --json`", path.display()))
    }

    /// Adds a run and computes its rates. A run with no cases is left out.
    pub fn add(&mut self, name: &str, cases: Vec<Scored>) {
        if cases.is_empty() {
            return;
        }
        let count = |status| cases.iter().filter(|case| case.status == status).count();
        let rate = |holds: fn(&Scored) -> Option<bool>| {
            let all: Vec<_> = cases.iter().filter_map(holds).collect();
            (!all.is_empty()).then(|| 100.0 * all.iter().filter(|holds| **holds).count() as f64 / all.len() as f64)
        };
        let mut counts = BTreeMap::<_, usize>::new();
        for case in cases.iter().filter(|case| case.checks.skill == Some(false)) {
            *counts.entry((case.expected.clone(), case.got.clone().unwrap_or(NOTHING.into()))).or_default() += 1;
        }
        let mut confusions: Vec<_> =
            counts.into_iter().map(|((expected, got), count)| Confusion { expected, got, count }).collect();
        confusions.sort_by_key(|confusion| std::cmp::Reverse(confusion.count));
        self.runs.push(Run {
            name: name.into(),
            passed: count(CaseStatus::Passed),
            failed: count(CaseStatus::Failed),
            skipped: count(CaseStatus::Skipped),
            pass_rate: rate(|case| (case.status != CaseStatus::Skipped).then_some(case.status == CaseStatus::Passed)),
            skill_hit_rate: rate(|case| case.checks.skill),
            arguments_valid: rate(|case| case.checks.valid),
            arguments_complete: rate(|case| case.checks.complete),
            tasks_completed: rate(|case| case.checks.task),
            pipelines_completed: rate(|case| case.checks.pipeline),
            tokens: cases.iter().map(|case| case.tokens).sum(),
            confusions,
            cases,
        });
    }

    /// Finds the cases that pass in the baseline and fail here.
    ///
    /// Cases are matched by their input and expectation, so that they may move between lines and files. A run is
    /// compared with the baseline's run of the same name, or else with its first.
    pub fn compare(&mut self, baseline: &Self) {
        for run in &self.runs {
            let before = baseline.runs.iter().find(|before| before.name == run.name).or(baseline.runs.first());
            let passed =
                before.iter().flat_map(|before| &before.cases).filter(|case| case.status == CaseStatus::Passed);
            let passed: HashSet<_> = passed.map(|case| (&case.input, &case.expected)).collect();
            let regressed = run
                .cases
                .iter()
                .filter(|it| it.status == CaseStatus::Failed && passed.contains(&(&it.input, &it.expected)));
            self.regressions.extend(regressed.map(|case| Regression { run: run.name.clone(), case: case.clone() }));
        }
    }

    /// Returns a message for each way in which the evaluation misses `--min-pass` or `--min-cases`.
    pub fn shortfalls(&self, min_pass: f64, min_cases: usize) -> Vec<String> {
        let shortfall = |Run { name, pass_rate, .. }: &Run| {
            pass_rate
                .filter(|rate| rate + 1e-9 < min_pass)
                .map(|rate| format!("{name}: {rate:.1}% pass, and --min-pass is {min_pass}%."))
        };
        // Every model is asked the same questions, so only the first run of them is counted.
        let counted = self.runs.iter().enumerate().filter(|(nth, run)| *nth == 0 || run.name == DIRECT_CALLS_RUN);
        let ran: usize = counted.map(|(_, run)| run.passed + run.failed).sum();
        let too_few = (ran < min_cases).then(|| format!("{ran} cases ran, and --min-cases is {min_cases}."));
        self.runs.iter().filter_map(shortfall).chain(too_few).collect()
    }

    pub fn print(&self, has_baseline: bool) {
        for run in &self.runs {
            let label = if self.runs.len() > 1 { format!("FAIL [{}]", run.name) } else { "FAIL".into() };
            run.cases.iter().filter(|case| case.status == CaseStatus::Failed).for_each(|case| case.print(&label));
        }
        let confusions = self.runs.iter().flat_map(|run| run.confusions.iter().map(move |confusion| (run, confusion)));
        let row = |(run, it): (&Run, &Confusion)| json!({"run": run.name, "expected": it.expected, "got": it.got, "times": it.count});
        let confusions: Vec<_> = confusions.map(row).collect();
        if !confusions.is_empty() {
            print::line("\nConfusions:");
            print::table(&["run", "expected", "got", "times"], &confusions);
        }
        if has_baseline {
            print::line(&format!("\nPassed in the baseline, and fail now: {}", self.regressions.len()));
            self.regressions.iter().for_each(|Regression { run, case }| case.print(&format!("REGRESSED [{run}]")));
        }

        let percent = |rate: Option<f64>| rate.map(|rate| format!("{rate:.1}%"));
        let row = |run: &Run| {
            json!({
                "run": run.name, "passed": run.passed, "failed": run.failed, "skipped": run.skipped,
                "pass": percent(run.pass_rate), "skill hit": percent(run.skill_hit_rate),
                "valid": percent(run.arguments_valid), "complete": percent(run.arguments_complete),
                "tasks": percent(run.tasks_completed), "pipelines": percent(run.pipelines_completed),
                "tokens": (run.tokens > 0).then_some(run.tokens),
            })
        };
        let rows: Vec<Value> = self.runs.iter().map(row).collect();
        let Some(first) = rows.first() else { return };
        let columns = first.as_object().into_iter().flatten().map(|(name, _)| name.as_str());
        print::line("");
        print::table(&columns.filter(|name| rows.iter().any(|row| !row[name].is_null())).collect::<Vec<_>>(), &rows);
        if let Some(Calibration { threshold, valid_kept, unknown_accepted, valid, unknown }) = &self.calibration {
            print::line(&format!(
                "\nProposed: `routing.threshold: {threshold}`. It keeps {valid_kept:.1}% of {valid} valid questions, and \
                 accepts {unknown_accepted:.1}% of {unknown} unknown ones."
            ));
        }
    }

    pub fn junit(&self) -> String {
        let mut xml = String::from("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n");
        for Run { name, failed, skipped, cases, .. } in &self.runs {
            let (name, tests) = (escape_xml(name), cases.len());
            xml += &format!(
                "  <testsuite name=\"{name}\" tests=\"{tests}\" failures=\"{failed}\" skipped=\"{skipped}\">\n"
            );
            for case in cases {
                let [name, class, file] = [&case.input, &case.expected, &case.file].map(|text| escape_xml(text));
                let reason = escape_xml(case.reason.as_deref().unwrap_or_default());
                let outcome = match case.status {
                    CaseStatus::Passed => String::new(),
                    CaseStatus::Failed => format!("<failure message=\"{reason}\"/>"),
                    CaseStatus::Skipped => format!("<skipped message=\"{reason}\"/>"),
                };
                let place = format!("file=\"{file}\" line=\"{}\"", case.line.unwrap_or(1));
                xml += &format!("    <testcase name=\"{name}\" classname=\"{class}\" {place}>{outcome}</testcase>\n");
            }
            xml += "  </testsuite>\n";
        }
        xml + "</testsuites>\n"
    }
}

/// Escapes text for an XML attribute. Control characters are spelled out, because XML cannot hold most of them even as
/// character references.
fn escape_xml(text: &str) -> String {
    minijinja::HtmlEscape(&print::plain(text).replace(['\u{FFFE}', '\u{FFFF}'], "\u{FFFD}")).to_string()
}
