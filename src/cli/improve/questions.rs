//! The questions on which proposals are judged: the skills' own cases, and the requests in the log.

use std::collections::HashSet;

use super::{log::LoggedQuestions, quotable};
use crate::{
    catalog::Catalog,
    cli::print,
    quality::cases::{Case, CaseInput, Expect},
    route::{
        term_similarity,
        terms::{self, Terms},
    },
    skill::Skill,
    text::{clip, single_spaced},
};

/// Two texts whose terms are at least this similar count as one.
const MIN_COPY_SIMILARITY: f32 = 0.8;
const SHOWN_CHARS: usize = 160;

pub struct Question {
    pub text: String,
    pub terms: Terms,
    /// What is expected of it. The `file` of a logged one names its call.
    pub case: Case,
    pub origin: QuestionOrigin,
    /// Why no edit may hold its words, if there is a reason.
    pub unquotable: Option<&'static str>,
    /// Why its words stay out of the report and away from the model too, if there is a reason.
    pub private: Option<&'static str>,
}

#[derive(PartialEq)]
pub enum QuestionOrigin {
    OwnCase,
    /// A call followed it in this project.
    Logged(Option<String>),
    /// The gateway had no skill for it. Nobody has confirmed that none fits, so it can show harm but no gain.
    Unknown,
    /// It belongs to a skill that the checkout lacks, so no skill here may newly take it.
    OtherSkills,
}

/// Lists each question once. A skill's own case wins over the log, and a correction over what an agent chose.
pub fn gather(cases: Vec<Case>, mut logged: LoggedQuestions, catalog: &Catalog) -> Vec<Question> {
    let own = cases.into_iter().filter(|case| case.question().is_some());
    let mut all: Vec<_> = own.map(|case| Question::new(case, QuestionOrigin::OwnCase)).collect();
    let case_terms: Vec<_> = all.iter().map(|question| question.terms.clone()).collect();
    let mut seen = Seen::default();
    all.iter().for_each(|question| _ = seen.insert(question));

    logged.cases.sort_by_key(|case| case.reject_skill.is_none());
    for logged in logged.cases {
        let serving = |name: &Option<String>| catalog.find(name.as_ref()?)?.serving.as_deref();
        let (right, wrong) = (serving(&logged.expect_skill), serving(&logged.reject_skill));
        let (expect, origin) = match (right, wrong) {
            (Some(right), _) => (Expect::Skill(right.name.clone()), QuestionOrigin::Logged(logged.project)),
            _ if logged.expect_skill.is_some() => (Expect::Nothing, QuestionOrigin::OtherSkills),
            (None, Some(_)) => (Expect::AnyButRejected, QuestionOrigin::Logged(logged.project)),
            (None, None) => continue,
        };
        let reject = Vec::from_iter(wrong.map(|skill| skill.name.clone()));
        let mut question =
            Question::new(logged_case(logged.question, format!("call {}", logged.note), expect, reject), origin);
        let concerned = Vec::from_iter(right.into_iter().chain(wrong));
        // The log masks a value in a question only if a call has sent it as a sensitive argument, word for word.
        if !question.is_logged() || concerned.iter().any(|skill| skill.has_sensitive_arguments()) {
            question.private = Some("its skill may take sensitive arguments");
        }
        question.unquotable = question.private.or_else(|| question.objection(&concerned, &case_terms));
        all.extend(seen.insert(&question).then_some(question));
    }
    let with_skill: HashSet<_> = all.iter().filter(|it| it.case.skill().is_some()).map(Question::key_terms).collect();
    for request in logged.unknown_requests {
        let case = logged_case(request, "a request that no skill fitted".into(), Expect::Nothing, Vec::new());
        let question = Question::new(case, QuestionOrigin::Unknown);
        // An agent that finds nothing may give up. If the same request has a skill elsewhere, accepting this one is no harm.
        let has_skill = with_skill.contains(&question.key_terms());
        all.extend((!has_skill && seen.insert(&question)).then_some(question));
    }
    all
}

/// The questions that have been listed. The same terms in another order may ask for another skill, as "savings to
/// checking" and "checking to savings" do, and then both skills need their question.
#[derive(Default)]
struct Seen {
    letters: HashSet<String>,
    terms_and_skills: HashSet<(Terms, Option<String>)>,
}

impl Seen {
    /// Notes the question, and returns whether it is new.
    fn insert(&mut self, question: &Question) -> bool {
        self.letters.insert(terms::letters(&question.text).collect())
            && self.terms_and_skills.insert((question.terms.clone(), question.case.skill().map(String::from)))
    }
}

fn logged_case(question: String, source: String, expect: Expect, reject: Vec<String>) -> Case {
    Case {
        file: source,
        line: None,
        input: CaseInput::Question(single_spaced(&question)),
        expect,
        reject,
        expect_arguments: None,
        expect_data: None,
        expect_error: None,
    }
}

impl Question {
    fn new(case: Case, origin: QuestionOrigin) -> Self {
        let text = case.text();
        let private = if origin == QuestionOrigin::OwnCase { None } else { quotable::objection(&text, usize::MAX) };
        Self { terms: terms::of(&text), text, case, origin, private, unquotable: Some("it tests the skills") }
    }

    /// Why the question must stay out of the files of the skills that it concerns.
    fn objection(&self, concerned: &[&Skill], case_terms: &[Terms]) -> Option<&'static str> {
        let mut examples = concerned.iter().flat_map(|it| it.applicable_scenes.iter().chain(&it.negative_examples));
        if self.text.chars().count() > quotable::MAX_EXAMPLE_CHARS {
            Some("it is too long")
        } else if case_terms.iter().any(|case| is_copy(case, &self.terms)) {
            Some("it is too like a case, which would then test nothing")
        } else {
            examples.any(|it| self.is_in(&terms::of(it))).then_some("a manifest has it already")
        }
    }

    /// Its terms without filler words, such as "really" and "now".
    fn key_terms(&self) -> Terms {
        self.terms.iter().filter(|term| !terms::is_filler(term)).cloned().collect()
    }

    pub fn is_logged(&self) -> bool {
        matches!(self.origin, QuestionOrigin::Logged(_))
    }

    /// Whether it is known what should become of it, so that it is a gain if that starts to happen.
    pub fn is_confirmed(&self) -> bool {
        self.is_logged() || self.origin == QuestionOrigin::OwnCase
    }

    pub fn project(&self) -> Option<&String> {
        if let QuestionOrigin::Logged(project) = &self.origin { project.as_ref() } else { None }
    }

    /// Whether a text with these terms holds the question, or nearly. Finding it by that text would prove nothing.
    pub fn is_in(&self, text: &Terms) -> bool {
        is_copy(&self.terms, text)
    }

    /// The question as the report shows it, with its source.
    pub fn shown(&self) -> String {
        let words = if self.private.is_some() {
            "a question".into()
        } else {
            print::one_line(&clip(&self.text, SHOWN_CHARS).into())
        };
        format!("{words} ({})", self.source())
    }

    /// Where it comes from, for a person who wants to look it up.
    pub fn source(&self) -> String {
        self.case.line.map_or_else(|| self.case.file.clone(), |line| format!("{}:{line}", self.case.file))
    }
}

fn is_copy(question: &Terms, text: &Terms) -> bool {
    question.is_subset(text) || term_similarity(question, text) >= MIN_COPY_SIMILARITY
}
