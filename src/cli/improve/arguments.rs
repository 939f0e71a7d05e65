//! Proposes an example or a sentence for a parameter that agents get wrong, from how they then put it right.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::Value;

use super::{
    log::Correction,
    proposal::{Change, HeldBack, Proposal},
    quotable::{self, DATE},
};
use crate::{
    json::{self, JsonText},
    route::terms,
    schema::{Bounds, Rejection},
    skill::Skill,
};

/// One refusal may be a slip.
const MIN_REFUSALS: usize = 2;
const MAX_VALUE_CHARS: usize = 80;
/// A text with more letters than this may be a token, which other digits would not disguise.
const MAX_LETTERS_OF_NUMBER: usize = 6;
const SHOWN_REFUSALS: usize = 3;
/// The gateway has taken these arguments in already, under its own limit on nesting.
const NESTING: usize = 128;

/// One parameter in one correction.
struct Mistake<'a> {
    correction: &'a Correction,
    /// The name under which the refused call sent it, which may be the mistake.
    sent_as: &'a str,
    refused: &'a Value,
    accepted: &'a Value,
}

pub fn propose(skill: &Arc<Skill>, corrections: &[Correction], held_back: &mut Vec<HeldBack>) -> Vec<Proposal> {
    let mut by_parameter = BTreeMap::<_, Vec<_>>::new();
    // The checkout may have a newer schema, which takes what the gateway refused.
    let is_current =
        |it: &&Correction| it.refused.skill == skill.name && refused_for(skill, &it.refused.arguments).is_some();
    for correction in corrections.iter().filter(is_current) {
        for (parameter, mistake) in mistakes(skill, correction) {
            by_parameter.entry(parameter).or_default().push(mistake);
        }
    }
    let mut proposals = Vec::new();
    for (parameter, mut mistakes) in by_parameter {
        // An agent that tried three times before it succeeded has made one mistake.
        mistakes.dedup_by_key(|it| &it.correction.accepted.id);
        match for_parameter(skill, parameter, &mistakes) {
            Ok(proposal) => proposals.push(proposal),
            Err(why) => {
                held_back.push(HeldBack { skill: skill.name.clone(), what: format!("a hint on `{parameter}`"), why });
            }
        }
    }
    proposals
}

/// Finds the parameters that were refused for their value or their name. One that was only left out is no mistake of
/// wording: the agent may have had to ask for it, and an example would tempt it to invent one.
fn mistakes<'a>(skill: &Skill, correction: &'a Correction) -> Vec<(&'a str, Mistake<'a>)> {
    let Correction { refused, accepted, .. } = correction;
    let (Some(sent), Some(taken)) =
        (refused.arguments.as_object(), accepted.normalized.as_object().or(accepted.arguments.as_object()))
    else {
        return Vec::new();
    };
    let blamed: Vec<_> = blamed_parameters(&refused.error["details"]["violations"]).collect();
    let mistake = |(parameter, value): (&'a String, &'a Value)| {
        let (sent_as, refused) = match sent.get_key_value(parameter) {
            Some(own) => Some(own).filter(|(_, refused)| blamed.contains(parameter) && *refused != value)?,
            None => sent
                .iter()
                .find(|(name, it)| *it == value && !taken.contains_key(*name) && !skill.parameters.declares(name))?,
        };
        Some((parameter.as_str(), Mistake { correction, sent_as, refused, accepted: value }))
    };
    let is_listed = |(name, _): &(&String, _)| skill.parameters.visible()["properties"][*name].is_object();
    taken.iter().filter(is_listed).filter_map(mistake).collect()
}

fn for_parameter(skill: &Arc<Skill>, parameter: &str, mistakes: &[Mistake]) -> Result<Proposal, String> {
    if mistakes.len() < MIN_REFUSALS {
        return Err(format!("only one refusal was corrected (call {})", mistakes[0].correction.refused.id));
    }
    let suggestions: Vec<_> = mistakes.iter().map(|mistake| suggest(skill, parameter, mistake)).collect();
    // Of equally frequent changes, `max_by_key` takes the last, which is the newest here.
    let usable = suggestions.iter().flatten().rev();
    let Some(change) = usable.clone().max_by_key(|change| usable.clone().filter(|it| it == change).count()) else {
        return Err(suggestions[0].clone().err().unwrap_or_default().into());
    };
    let mut proposal = Proposal { changes: vec![change.clone()], ..Proposal::new(skill) };
    proposal.evidence.push(format!("{} calls were refused for `{parameter}`, and then corrected", mistakes.len()));
    for (nth, (mistake, suggestion)) in mistakes.iter().zip(&suggestions).enumerate() {
        let Mistake { correction, sent_as, refused, accepted } = mistake;
        let question = correction.question.as_deref().map(terms::of);
        if suggestion.as_ref() == Ok(change) {
            proposal.projects.insert(correction.refused.project.clone());
        }
        // An example holds the very answer to the questions that it was taken from.
        match change {
            Change::ParameterExample { example, .. } if example == *accepted => proposal.sources.extend(question),
            _ => proposal.troubled.extend(question),
        }
        if nth < SHOWN_REFUSALS {
            let is_shown = |text: &str| quotable::objection(text, MAX_VALUE_CHARS).is_none();
            let [refused, accepted] =
                [refused, accepted].map(|it| if is_shown(&text_of(it)) { it.to_string() } else { "a value".into() });
            let sent_as = if *sent_as == parameter || is_shown(sent_as) { sent_as } else { "another name" };
            let id = &correction.refused.id;
            proposal.evidence.push(format!("{sent_as}: {refused} became {parameter}: {accepted} (call {id})"));
        }
    }
    Ok(proposal)
}

fn suggest(skill: &Skill, parameter: &str, mistake: &Mistake) -> Result<Change, &'static str> {
    let schema = &skill.parameters.visible()["properties"][parameter];
    let check = |text: &str| quotable::objection(text, MAX_VALUE_CHARS).map_or(Ok(()), Err);
    let mut arguments = Value::from_iter([(parameter, mistake.accepted.clone())]);
    if !skill.mask(&mut arguments).is_empty() || skill.parameters.file_count(parameter).is_some() {
        return Err("it is sensitive, or takes a file");
    }
    let sentence = if mistake.sent_as != parameter {
        check(mistake.sent_as)?;
        format!("Its name is `{parameter}`, not `{}`.", mistake.sent_as)
    } else if schema["enum"].as_array().is_some_and(|options| options.contains(mistake.accepted)) {
        // Any valid value is a fair example, but only the same person's next call says what a refused one meant.
        if !mistake.correction.refused.names_its_asker() {
            return Err("its calls have no conversation or end user, so the valid value may be someone else's choice");
        }
        check(&text_of(mistake.refused))?;
        format!("For {}, send {}.", mistake.refused, mistake.accepted)
    } else if schema["examples"].as_array().is_some_and(|examples| !examples.is_empty()) {
        return Err("it has an example already");
    } else {
        let is_valid = |example: &Value| {
            let call = &mistake.correction.accepted;
            let mut arguments = if call.normalized.is_object() { &call.normalized } else { &call.arguments }.clone();
            arguments[parameter] = example.clone();
            // Another argument may be invalid only because the log has masked it.
            !refused_for(skill, &arguments).is_some_and(|names| names.iter().any(|name| name == parameter))
        };
        let example = [with_other_digits(mistake.accepted), mistake.accepted.clone()].into_iter().find(is_valid);
        let example = example.ok_or("the schema in the checkout refuses the corrected value too")?;
        // Digits that were made up are nobody's number, however many they are.
        let is_made_up = example.as_str().is_some_and(|_| example != *mistake.accepted);
        let text = text_of(&example);
        let is_number = is_made_up && text.matches(char::is_alphabetic).count() <= MAX_LETTERS_OF_NUMBER;
        check(&if is_number { text.replace(|c: char| c.is_ascii_digit(), "n") } else { text })?;
        return Ok(Change::ParameterExample { parameter: parameter.into(), example });
    };
    let described = schema["description"].as_str().unwrap_or_default().trim();
    if described.contains(&sentence) {
        return Err("its description says so already");
    }
    let stop = if described.ends_with(char::is_alphanumeric) { "." } else { "" };
    let description = format!("{described}{stop} {sentence}").trim().into();
    Ok(Change::ParameterDescription { parameter: parameter.into(), description })
}

/// The parameters for which the skill refuses these arguments, or `None` if it takes them.
fn refused_for(skill: &Skill, arguments: &Value) -> Option<Vec<String>> {
    let accepted = skill.parameters.accept(JsonText::of(arguments).view(), Bounds::generous(NESTING), &mut Vec::new());
    let Err(Rejection::Invalid(failure)) = accepted else { return None };
    Some(failure.details.get("violations").into_iter().flat_map(blamed_parameters).collect())
}

fn text_of(value: &Value) -> String {
    crate::template::text_of(JsonText::of(value).view())
}

fn blamed_parameters(violations: &Value) -> impl Iterator<Item = String> {
    let violations = violations.as_array().into_iter().flatten();
    violations.filter_map(|it| Some(json::unescape(it["path"].as_str()?.split('/').nth(1)?)))
}

/// Keeps the form of a value and replaces the digits in its texts, so that a model which copies the example names
/// nobody's order. A date stays as it is.
fn with_other_digits(value: &Value) -> Value {
    match value {
        Value::String(text) if !DATE.is_match(text) => {
            let mut digits = "1234567890".chars().cycle();
            String::from_iter(text.chars().map(|c| if c.is_ascii_digit() { digits.next().unwrap_or(c) } else { c }))
                .into()
        }
        Value::Array(items) => items.iter().map(with_other_digits).collect(),
        Value::Object(fields) => fields.iter().map(|(key, it)| (key.clone(), with_other_digits(it))).collect(),
        other => other.clone(),
    }
}
