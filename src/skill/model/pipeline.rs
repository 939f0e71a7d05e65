//! A pipeline and its steps, as they are once the manifest has been read.

use std::{collections::BTreeSet, fmt};

use crate::{skill::Diagnostic, template::JsonTemplate, text::clip};

/// The names of a pipeline's input in its templates.
pub const INPUT: [&str; 2] = ["params", "input"];

pub struct Pipeline {
    pub steps: Vec<Step>,
    pub returns: Option<JsonTemplate>,
    /// Whether the manifest has an `idempotency` key. Without one, a pipeline whose steps write requires a key.
    pub states_idempotency: bool,
    /// Whether a template reads the call's `context`. Where a step has that alias, the name means the step.
    pub reads_context: bool,
}

#[derive(Default)]
pub struct Step {
    /// The step's number in messages: `2`, or `2.1` for the first of the second step's error branch.
    pub number: String,
    pub skill: String,
    pub alias: Option<String>,
    pub when: Option<JsonTemplate>,
    pub for_each: Option<JsonTemplate>,
    pub input: Option<JsonTemplate>,
    pub error_branch: Vec<Step>,
    /// The dotted paths that its templates read.
    pub variables: BTreeSet<String>,
    /// The file and the line on which the step is written.
    pub(in crate::skill) file: String,
    pub(in crate::skill) line: Option<usize>,
}

impl fmt::Debug for Pipeline {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_list().entries(self.all_steps().iter().map(|step| &step.skill)).finish()
    }
}

impl Pipeline {
    /// Every step, including those of error branches.
    pub fn all_steps(&self) -> Vec<&Step> {
        fn gather<'a>(steps: &'a [Step], all: &mut Vec<&'a Step>) {
            for step in steps {
                all.push(step);
                gather(&step.error_branch, all);
            }
        }
        let mut all = Vec::new();
        gather(&self.steps, &mut all);
        all
    }

    /// The parameter that a path such as `params.user.name` starts at.
    pub fn parameter(path: &str) -> Option<&str> {
        let mut names = path.split('.');
        names.next().filter(|root| INPUT.contains(root)).and(names.next())
    }
}

impl Step {
    /// Whether any of the step's templates reads this alias or input.
    pub fn reads(&self, name: &str) -> bool {
        self.variables.iter().any(|path| path.split('.').next() == Some(name))
    }

    /// Names this step in a diagnostic, and points it at its line.
    pub fn blame(&self, diagnostic: Diagnostic) -> Diagnostic {
        let message = format!("step {} (`{}`): {}", self.number, clip(&self.skill, 80), diagnostic.message);
        Diagnostic { message, ..diagnostic }.at(&self.file, self.line)
    }
}
