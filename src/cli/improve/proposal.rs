//! A proposal: some changes to one skill, what they were made from, and what was measured of them.

use std::{collections::BTreeSet, fmt, sync::Arc};

use serde_json::{Value, json};

use super::questions::Question;
use crate::{cli::print, route::terms::Terms, schema::Parameters, skill::Skill, text::clip};

#[derive(Clone, PartialEq)]
pub enum Change {
    Scene(String),
    NegativeExample(String),
    Description(String),
    ParameterExample {
        parameter: String,
        example: Value,
    },
    ParameterDescription {
        parameter: String,
        description: String,
    },
    /// An entry for the skill's `evals.yaml`.
    Case(Value),
}

#[derive(Clone)]
pub struct Proposal {
    /// The skill as it is in the checkout.
    pub skill: Arc<Skill>,
    pub changes: Vec<Change>,
    /// The terms of the questions that the changes quote or were written from. None of those can show a gain.
    pub sources: Vec<Terms>,
    /// The lines that tell a person what in the log has led to it.
    pub evidence: Vec<String>,
    /// The projects whose users' words it holds.
    pub projects: BTreeSet<String>,
    /// The questions on which agents went wrong, and on which a model is therefore tried first.
    pub troubled: Vec<Terms>,
    /// The positions of the held-out questions that the router gets right only with the changes.
    pub fixed: Vec<usize>,
    pub by_model: Option<ModelFigures>,
}

/// How a model did on some held-out questions, without the changes and with them.
#[derive(Clone, Default)]
pub struct ModelFigures {
    /// The positions of the questions.
    pub asked: Vec<usize>,
    pub passed_before: usize,
    pub fixed: Vec<usize>,
}

/// A proposal that is not offered.
pub struct HeldBack {
    pub skill: String,
    pub what: String,
    pub why: String,
}

impl Proposal {
    pub fn new(skill: &Arc<Skill>) -> Self {
        Self {
            skill: skill.clone(),
            changes: Vec::new(),
            sources: Vec::new(),
            evidence: Vec::new(),
            projects: BTreeSet::new(),
            troubled: Vec::new(),
            fixed: Vec::new(),
            by_model: None,
        }
    }

    /// Notes that the changes were made from this question.
    pub fn cite(&mut self, question: &Question, outcome: &str) {
        self.sources.push(question.terms.clone());
        self.projects.extend(question.project().cloned());
        self.evidence.push(format!("{} {outcome}", question.shown()));
    }

    /// This proposal with the changes of another for the same skill.
    pub fn and(&self, other: &Self) -> Self {
        let mut both = self.clone();
        both.changes.extend_from_slice(&other.changes);
        both.sources.extend_from_slice(&other.sources);
        both.evidence.extend_from_slice(&other.evidence);
        both.projects.extend(other.projects.iter().cloned());
        both
    }

    pub fn holds(&self, question: &Question) -> bool {
        self.sources.iter().any(|source| question.is_in(source))
    }

    pub fn is_about_parameters(&self) -> bool {
        self.changes
            .iter()
            .all(|it| matches!(it, Change::ParameterExample { .. } | Change::ParameterDescription { .. }))
    }

    pub fn is_about_cases(&self) -> bool {
        self.changes.iter().all(|it| matches!(it, Change::Case(_)))
    }

    pub fn summary(&self) -> String {
        Vec::from_iter(self.changes.iter().map(Change::to_string)).join(", ")
    }

    pub fn held_back(&self, why: impl Into<String>) -> HeldBack {
        HeldBack { skill: self.skill.name.clone(), what: self.summary(), why: why.into() }
    }
}

/// The skills that the proposals change, each with all of its changes. They can be routed to and listed, but not called.
pub fn edited_skills<'a>(proposals: impl IntoIterator<Item = &'a Proposal>) -> Vec<Arc<Skill>> {
    let mut edited: Vec<Skill> = Vec::new();
    for proposal in proposals {
        let position = edited.iter().position(|skill| skill.name == proposal.skill.name).unwrap_or_else(|| {
            edited.push(Skill::clone(&proposal.skill));
            edited.len() - 1
        });
        proposal.changes.iter().for_each(|change| change.apply(&mut edited[position]));
    }
    edited.into_iter().map(Arc::new).collect()
}

impl Change {
    fn apply(&self, skill: &mut Skill) {
        let mut edit_parameter = |name: &str, edit: &dyn Fn(&mut Value)| {
            let mut schema = skill.parameters.visible().clone();
            edit(&mut schema["properties"][name]);
            // If this fails, so does the edited manifest, which holds the proposal back.
            if let Ok((parameters, _)) = Parameters::compile(schema) {
                skill.parameters = parameters.into();
            }
        };
        match self {
            Self::ParameterExample { parameter, example } => edit_parameter(parameter, &|schema| {
                schema["examples"] =
                    schema["examples"].as_array().into_iter().flatten().chain([example]).cloned().collect();
            }),
            Self::ParameterDescription { parameter, description } => {
                edit_parameter(parameter, &|schema| schema["description"] = json!(description));
            }
            Self::Scene(scene) => skill.applicable_scenes.push(scene.clone()),
            Self::NegativeExample(example) => skill.negative_examples.push(example.clone()),
            Self::Description(description) => skill.description.clone_from(description),
            Self::Case(_) => {}
        }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Scene(scene) => write!(f, "the scene {}", brief(scene)),
            Self::NegativeExample(example) => write!(f, "the negative example {}", brief(example)),
            Self::Description(description) => write!(f, "the description {}", brief(description)),
            Self::ParameterExample { parameter, example } => write!(f, "the example {example} for `{parameter}`"),
            Self::ParameterDescription { parameter, description } => {
                write!(f, "the description {} for `{parameter}`", json!(description))
            }
            Self::Case(case) => write!(f, "the case {}", brief(case["question"].as_str().unwrap_or_default())),
        }
    }
}

fn brief(text: &str) -> String {
    print::one_line(&clip(text, 50).into())
}
