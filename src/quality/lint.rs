//! Rules for skills that load, but that a model will choose or call badly.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;
use strum::VariantArray;

use super::cases::{Case, Expect};
use crate::{
    provider::{Definition, Provider},
    route::{self, Ask, Index, terms},
    schema::tree,
    skill::{Diagnostic, Key, Kind, Places, Skill},
    text::{clip, is_in},
};

/// In Chinese characters, each of which says about as much as three letters.
const MAX_DESCRIPTION_CHARS: usize = 150;
/// Terms that say something.
const MIN_DESCRIPTION_WORDS: usize = 3;
const MAX_PARAMETERS: usize = 5;
const FEWEST_CASES: [usize; 2] = [3, 2];
/// The share of their words from which two descriptions compete, and from which a scene claims a question.
const ALIKE: f32 = 0.6;
const CLAIMS: f32 = 0.75;

const VAGUE: &str = "all-purpose assorted basic common data general generic handle helper information manage misc \
    miscellaneous operation perform process related request several simple skill stuff task tool user useful utility \
    various work asks everything kind result return someone 处理 各种 各类 通用 相关 工具 数据 操作 功能 信息 任务 一些 用户 \
    的 处理用户请求并返回结果 查询 获取 当用户询问 想知道 是否 时使用 用于";
const CATCH_ALL: &str = "action args arguments cmd collection column command data endpoint extra field kwargs method \
    operation options params payload resource script sql statement table tables";
const ABBREVIATIONS: &str = "acct addr amt attr avail avg calc cat cfg cnt conf cur curr cust del dept desc dest dir doc \
    dst emp idx inv lang loc mgr msg num obj ord org prod pwd qry qty ref req res src svc tmp txn upd usr val";
/// Short forms that are the usual name of their thing.
const KNOWN: &str = "gcp gb kb kg km mb mm ms px cm bcc cc cms crm css csv dns ftp gps hr html http https js jpg jwt llm mcp md pdf png pptx rgb rss sdk \
    sftp sms smtp sql ssh ssl svg tcp tls ttl v vm vpn x xlsx xml y z";

static SAYS_WHEN: LazyLock<Regex> = LazyLock::new(|| {
    let english = r"\b(use|call|invoke|run|trigger|choose|pick|apply|activate|load)\w*\b[^.]{0,40}\b(when|whenever|if|for|to|after|before|instead)\b|\b(when|whenever|if) (the |a |an )?(user|customer|someone|you|asked)";
    pattern(&format!("{english}|当[^前].*时|时(使用|调用)|时候|如果|场景|适用|用于|适合"))
});
static GIVES_EXAMPLE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r#"\b(such as|example|for instance)\b|\blike [\d"'`(\[{]|, like\b|e\.g\.|例如|比如|示例|如[^果何]"#)
});
static RUNS_CODE: LazyLock<Regex> = LazyLock::new(|| pattern(r"\b(sql|select|to (run|execute)|python|shell)\b"));

fn pattern(text: &str) -> Regex {
    Regex::new(&format!("(?i){text}")).expect("the pattern is valid")
}

/// What can be said of one skill alone. `cases` are those of its own file.
pub fn alone(skill: &Skill, cases: &[Case], places: &Places) -> Vec<Diagnostic> {
    let warn = |rule, message: &str, hint: &str| Diagnostic::warning(rule, message).hint(hint);
    let mut found: Vec<_> = description(skill).map(|finding| places.key(finding, Key::Description)).collect();
    found.extend(abbreviation(&skill.name).map(|finding| places.key(finding, Key::Name)));
    if skill.kind == Kind::Unstated && skill.pipeline().is_none() {
        let hint = "write `readonly: true` to have it retried, or `readonly: false` to have it need a key";
        found.push(places.key(warn("unstated-readonly", "`readonly` is not stated", hint), Key::Readonly));
    }
    if skill.negative_examples.is_empty() {
        let hint = "list requests that sound like its own but belong elsewhere";
        found.push(
            places.key(warn("no-negative-examples", "there are no `negative_examples`", hint), Key::NegativeExamples),
        );
    }

    let schema = skill.parameters.visible();
    let properties: Vec<_> = schema["properties"].as_object().into_iter().flatten().collect();
    if properties.len() > MAX_PARAMETERS {
        let message = format!("it has {} parameters, and models err more past {MAX_PARAMETERS}", properties.len());
        let hint = "split the skill, or hide what has a default with `x-hidden`";
        found.push(places.key(warn("too-many-parameters", &message, hint), Key::Parameters));
    }
    for (name, own) in properties {
        let referenced = tree::referenced(own).map(|name| &schema["$defs"][name]);
        let shapes: Vec<_> = [own].into_iter().chain(referenced).flat_map(with_alternatives).collect();
        found.extend(parameter(name, &shapes).map(|finding| places.parameter(finding, name)));
    }
    let refusal = |provider: &Provider| Some((*provider, Definition::new(*provider, skill, 1024).err()?));
    let refusals: Vec<_> = Provider::VARIANTS.iter().filter_map(refusal).collect();
    if let Some((_, reason)) = refusals.first() {
        let names: Vec<_> = refusals.iter().map(|(provider, _)| provider.to_string()).collect();
        let message = format!("it is left out of the tools of {}: {reason}", names.join(", "));
        found.push(
            places.key(warn("provider-schema", &message, "make the schema smaller and flatter"), Key::Parameters),
        );
    }

    let positive = cases.iter().filter(|case| case.expects(&skill.name)).count();
    let negative = cases
        .iter()
        .filter(|case| !case.expects(&skill.name) && (case.expect != Expect::Other || case.rejects(&skill.name)))
        .count();
    if positive < FEWEST_CASES[0] || negative < FEWEST_CASES[1] {
        let message = format!("it has {positive} positive and {negative} negative cases, and needs 3 and 2");
        let finding = warn("few-cases", &message, "add cases to an `evals.yaml` in a directory of the skill's own");
        found.push(if cases.is_empty() { places.key(finding, Key::Name) } else { finding.at(&cases[0].file, Some(1)) });
    }
    found
}

/// The skills that would get this one's requests, by their words alone.
pub fn rivals(skill: &Skill, cases: &[Case], index: &Index, places: &Places) -> Vec<Diagnostic> {
    let best = |query: &str, keep: route::Keep| {
        let ask = Ask { query, limit: 1, threshold: None, keep };
        index.route(&ask, None).candidates.pop().map(|found| found.skill).filter(|other| other.name != skill.name)
    };
    let mut rivals = Vec::new();
    // The nearest by words may only share a turn of phrase, so the next few count too.
    let near = Ask { query: &skill.description, limit: 5, threshold: None, keep: &|other| other.name != skill.name };
    if let Some(other) = index.route(&near, None).candidates.iter().find(|other| are_alike(skill, &other.skill)) {
        rivals.push((other.skill.name.clone(), "has nearly the same description".to_owned()));
    }
    let questions = cases.iter().filter(|case| case.expects(&skill.name)).filter_map(Case::question);
    for scene in &skill.applicable_scenes {
        let has_it = |other: &Skill| route::overlap(&terms::of(scene), &other.applicable_scenes) >= 0.99;
        let other = best(scene, &|_| true).or_else(|| best(scene, &|it| it.name != skill.name).filter(|it| has_it(it)));
        rivals.extend(other.map(|other| (other.name.clone(), format!("also fits the scene {:?}", clip(scene, 80)))));
    }
    for question in questions {
        // A question need share no word with its skill, so only a rival's own scene shows that they compete.
        let claims =
            |other: &std::sync::Arc<Skill>| route::overlap(&terms::of(question), &other.applicable_scenes) >= CLAIMS;
        let other = best(question, &|_| true).filter(claims);
        rivals.extend(other.map(|other| (other.name.clone(), format!("takes the question {:?}", clip(question, 80)))));
    }
    rivals.sort_by(|a, b| a.0.cmp(&b.0));
    rivals.dedup_by(|a, b| a.0 == b.0);
    let hint = "say what tells them apart, give each the other's requests as `negative_examples`, or merge them";
    let finding = |(name, cause)| Diagnostic::warning("competing-skills", format!("`{name}` {cause}")).hint(hint);
    rivals.into_iter().map(|rival| places.key(finding(rival), Key::Description)).collect()
}

/// Not if each has a word in its name and description that the other lacks, as `enable` and `disable` do.
fn are_alike(a: &Skill, b: &Skill) -> bool {
    let (of_a, of_b) = (telling(&a.description), telling(&b.description));
    let stands_apart = |skill: &Skill, own: &terms::Terms, other| {
        own.difference(other).any(|term| terms::of(&skill.name).contains(term))
    };
    route::likeness(&of_a, &of_b) >= ALIKE && !(stands_apart(a, &of_a, &of_b) && stands_apart(b, &of_b, &of_a))
}

/// The terms that say something about a skill. Chinese counts by characters, since most pairs straddle two words.
fn telling(text: &str) -> terms::Terms {
    static VAGUE_TERMS: LazyLock<terms::Terms> = LazyLock::new(|| terms::of(VAGUE));
    let is_pair = |term: &str| term.chars().nth(1).is_some_and(terms::is_unspaced);
    terms::of(text)
        .into_iter()
        .filter(|term| !is_pair(term) && !terms::is_filler(term) && !VAGUE_TERMS.contains(term))
        .collect()
}

fn description(skill: &Skill) -> impl Iterator<Item = Diagnostic> {
    let text = &skill.description;
    // A Chinese character is about half a word.
    let weight = |term: &String| if term.starts_with(terms::is_unspaced) { 1 } else { 2 };
    let is_vague = telling(text).iter().map(weight).sum::<usize>() < 2 * MIN_DESCRIPTION_WORDS;
    let letters: usize = text.chars().map(|character| if terms::is_unspaced(character) { 3 } else { 1 }).sum();
    let is_silent = !SAYS_WHEN.is_match(text) && skill.applicable_scenes.is_empty();
    let findings = [
        (is_vague, "vague-description", "says too little to choose by", "name what it acts on, and what it returns"),
        (
            letters > 3 * MAX_DESCRIPTION_CHARS,
            "long-description",
            "is longer than 150 Chinese characters or 450 letters",
            "move examples to `applicable_scenes`, and details to the parameters",
        ),
        (
            is_silent,
            "no-when-to-use",
            "does not say when to use the skill",
            "add \"Use when ...\", or `applicable_scenes`",
        ),
    ];
    let finding = |(_, rule, problem, hint)| Diagnostic::warning(rule, format!("the description {problem}")).hint(hint);
    findings.into_iter().filter(|(holds, ..)| *holds).map(finding)
}

fn with_alternatives(schema: &Value) -> impl Iterator<Item = &Value> {
    let alternatives =
        ["anyOf", "oneOf", "allOf"].into_iter().filter_map(|keyword| schema[keyword].as_array()).flatten();
    [schema].into_iter().chain(alternatives)
}

/// `shapes` are its schema, what that refers to, and their alternatives.
fn parameter(name: &str, shapes: &[&Value]) -> impl Iterator<Item = Diagnostic> {
    let has =
        |keywords: &str| shapes.iter().any(|shape| keywords.split(' ').any(|keyword| shape.get(keyword).is_some()));
    let is = |kind: &str| {
        shapes
            .iter()
            .any(|it| it["type"] == kind || it["type"].as_array().is_some_and(|all| all.contains(&kind.into())))
    };
    let said: String = shapes.iter().filter_map(|shape| shape["description"].as_str()).collect();
    let is_closed = has("enum const") || is("boolean");
    let has_pattern = shapes
        .iter()
        .filter_map(|shape| shape["pattern"].as_str())
        .any(|it| !is_in(".* .+", it.trim_matches(['^', '$'])));
    let is_shaped = is_closed || has_pattern || has("format properties items prefixItems");
    let words = terms::spaced(name);
    let is_free_list = words == "tables" && shapes.iter().all(|shape| shape["items"].get("enum").is_none());
    let is_bounded =
        is_shaped || has("minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength");
    let is_vaguely_named = is_in(CATCH_ALL, words.trim_end_matches(" name"))
        || is_in("query code expression", &words) && RUNS_CODE.is_match(&said);
    let takes_anything = is_vaguely_named && !is("integer") && !is("number")
        || is("object") && !shapes.iter().any(|it| it["additionalProperties"].is_object());
    let findings = [
        (
            said.trim().is_empty(),
            "parameter-description",
            "has no description",
            "say what it is, and where a model finds it",
        ),
        (
            !is_closed && !has("examples example default format properties") && !GIVES_EXAMPLE.is_match(&said),
            "parameter-example",
            "has no example",
            "add `examples`, or \"such as ...\" to its description",
        ),
        (
            !is_bounded,
            "parameter-constraint",
            "has no constraint",
            "add an `enum`, a `pattern`, a range or a `maxLength`",
        ),
        (
            takes_anything && !is_shaped || is_free_list,
            "catch-all-parameter",
            "lets a model ask for anything",
            "list the choices in an `enum`, or make a skill of each",
        ),
    ];
    let finding =
        move |(_, rule, problem, hint)| Diagnostic::warning(rule, format!("`{}` {problem}", clip(name, 80))).hint(hint);
    findings.into_iter().filter(|(holds, ..)| *holds).map(finding).chain(abbreviation(name))
}

fn abbreviation(name: &str) -> Option<Diagnostic> {
    let words = terms::spaced(name);
    let lacks_vowels =
        |word: &str| word.bytes().all(|letter| letter.is_ascii_lowercase() && !b"aeiouy".contains(&letter));
    let short = words
        .split(' ')
        .find(|word| !word.is_empty() && !is_in(KNOWN, word) && (is_in(ABBREVIATIONS, word) || lacks_vowels(word)))?;
    let message = format!("`{}` has the abbreviation `{short}`", clip(name, 80));
    Some(Diagnostic::warning("abbreviation", message).hint("spell it out: a model reads names as words"))
}
