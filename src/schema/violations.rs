//! The ways in which a value breaks its schema, and the failure that tells the model of them.

mod walk;

use serde_json::{Value, json};

use super::{
    graph::{Graph, Purpose},
    instance::Instance,
    wording,
    work::TooMuchWork,
};
use crate::{
    envelope::{Code, Failure},
    json::join_pointer,
    text::clip,
};

const MAX_VIOLATIONS: usize = 25;

/// The check that a value failed.
pub enum Fault {
    /// It has numbers that pass this test, since they are too large to validate or no double can hold them.
    Numbers(fn(&str) -> bool),
    Invalid,
    /// It was valid until its numbers were rounded to doubles.
    InvalidOnceRounded,
    TooMuchWork(TooMuchWork),
}

#[derive(PartialEq)]
struct Violation {
    pointer: String,
    sentence: String,
}

/// The ways in which one value breaks its schema. No sentence in it shows a sensitive value.
#[derive(Default)]
pub struct Violations {
    found: Vec<Violation>,
    /// The names of the required properties that are absent.
    missing: Vec<String>,
    /// Whether there were more than `MAX_VIOLATIONS`.
    has_more: bool,
}

impl Violations {
    /// Lists the violations behind a fault in `value`, in at most `steps` of work.
    pub fn of(graph: &Graph, fault: Fault, value: Instance, steps: usize) -> Self {
        match fault {
            Fault::Numbers(is_wrong) => walk::wrong_numbers(graph, value, steps, is_wrong),
            Fault::Invalid => walk::violations(graph, value, steps),
            Fault::InvalidOnceRounded => {
                let mut violations = Self::of(graph, Fault::Invalid, value, steps);
                for Violation { sentence, .. } in &mut violations.found {
                    sentence.insert_str(0, "With numbers rounded to doubles, as the skill reads them: ");
                }
                violations
            }
            Fault::TooMuchWork(reason) => Self::of_too_much_work(graph, &reason),
        }
    }

    fn of_too_much_work(graph: &Graph, reason: &TooMuchWork) -> Self {
        Self::single(format!("{} {}.", subject(graph, "", ""), wording::too_much_work(reason)))
    }

    /// A single violation that concerns the arguments as a whole.
    pub fn single(sentence: String) -> Self {
        Self { found: vec![Violation { pointer: String::new(), sentence }], ..Self::default() }
    }

    /// Violations that a skill's own types have found. Each is a path of keys and positions, and what is wrong there.
    pub fn reported(violations: Vec<(Vec<String>, String)>) -> Self {
        let violation = |(path, problem): (Vec<String>, String)| {
            let subject =
                if path.is_empty() { "The arguments".into() } else { format!("`{}`", clip(&path.join("."), 200)) };
            let sentence = format!("{subject}: {}.", clip(problem.trim_end_matches('.'), 500));
            Violation {
                pointer: path.iter().fold(String::new(), |pointer, step| join_pointer(&pointer, step)),
                sentence,
            }
        };
        Self { found: violations.into_iter().take(MAX_VIOLATIONS).map(violation).collect(), ..Self::default() }
    }

    pub fn sentences(&self) -> String {
        let more = self.has_more.then_some("There are more problems than are listed here.");
        self.found.iter().map(|violation| violation.sentence.as_str()).chain(more).collect::<Vec<_>>().join(" ")
    }

    /// The `invalid_arguments` failure that asks the model to correct these violations.
    pub fn into_refusal(self) -> Failure {
        let them = if self.found.len() == 1 { "it" } else { "these" };
        let message = format!("{} Correct {them} and call again.", self.sentences());
        self.attach(Failure::new(Code::InvalidArguments, message))
    }

    /// Adds the violations and the missing properties to a failure's details.
    pub fn attach(self, failure: Failure) -> Failure {
        let violations = self.found.into_iter().map(|it| json!({"path": it.pointer, "message": it.sentence}));
        failure.with("violations", violations.collect::<Value>()).with("missing", self.missing)
    }
}

/// What a sentence calls the value at `pointer`.
fn subject(graph: &Graph, pointer: &str, name: &str) -> String {
    match (pointer.is_empty(), graph.purpose) {
        (true, Purpose::Arguments) => "The arguments object".into(),
        (true, Purpose::Output) => "The result".into(),
        (false, _) => format!("`{}`", clip(name, 200)),
    }
}
