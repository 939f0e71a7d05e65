//! Lint rules, which warn of skills that load but that a model will choose or call badly.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;
use strum::VariantArray;

use super::{
    async_skill,
    cases::{Case, Expect},
};
use crate::{
    provider::{Definition, Provider},
    route::{self, RouteQuery, SkillIndex, terms},
    schema::{self, tree},
    skill::{Diagnostic, Kind, ManifestKey, ManifestLines, Skill},
    text::{clip, is_in},
};

/// The longest good description, counted in Chinese characters. Each says about as much as three letters.
const MAX_DESCRIPTION_CHARS: usize = 150;
/// A description with fewer [`informative_terms`] than this is vague.
const MIN_DESCRIPTION_WORDS: usize = 3;
const MAX_PARAMETERS: usize = 5;
/// Only this many parameters are linted. Each may refer to one large definition, which is read again for every one.
const MAX_LINTED_PARAMETERS: usize = 100;
/// Only this many scenes, and this many questions, are tried against the other skills. Each try may read all the
/// keywords and scenes of another skill.
const MAX_TRIED_REQUESTS: usize = 50;
const MIN_POSITIVE_CASES: usize = 3;
const MIN_NEGATIVE_CASES: usize = 2;
/// Two skills compete when the terms of their descriptions are at least this similar.
const MIN_DESCRIPTION_SIMILARITY: f32 = 0.6;
/// A skill competes for another's question when the terms of one of its scenes are at least this similar to it.
const MIN_SCENE_SIMILARITY: f32 = 0.75;

/// Words that could describe any skill.
const VAGUE_WORDS: &str = "all-purpose assorted basic common data general generic handle helper information manage misc \
    miscellaneous operation perform process related request several simple skill stuff task tool user useful utility \
    various work asks everything kind result return someone 处理 各种 各类 通用 相关 工具 数据 操作 功能 信息 任务 一些 用户 \
    的 处理用户请求并返回结果 查询 获取 当用户询问 想知道 是否 时使用 用于";
/// Names of parameters that suggest that a model may put anything in them.
const CATCH_ALL_NAMES: &str = "action args arguments cmd collection column command data endpoint extra field kwargs method \
    operation options params payload resource script sql statement table tables";
const ABBREVIATIONS: &str = "acct addr amt attr avail avg calc cat cfg cnt conf cur curr cust del dept desc dest dir doc \
    dst emp idx inv lang loc mgr msg num obj ord org prod pwd qry qty ref req res src svc tmp txn upd usr val";
/// Short forms that are the usual name of their thing, and so are not reported as abbreviations.
const ACCEPTED_SHORT_FORMS: &str = "gcp gb kb kg km mb mm ms px cm bcc cc cms crm css csv dns ftp gps hr html http https js jpg jwt llm mcp md pdf png pptx rgb rss sdk \
    sftp sms smtp sql ssh ssl svg tcp tls ttl v vm vpn x xlsx xml y z";

static SAYS_WHEN: LazyLock<Regex> = LazyLock::new(|| {
    let english = r"\b(use|call|invoke|run|trigger|choose|pick|apply|activate|load)\w*\b[^.]{0,40}\b(when|whenever|if|for|to|after|before|instead)\b|\b(when|whenever|if) (the |a |an )?(user|customer|someone|you|asked)";
    pattern_in_any_case(&format!("{english}|当[^前].*时|时(使用|调用)|时候|如果|场景|适用|用于|适合"))
});
static GIVES_EXAMPLE: LazyLock<Regex> = LazyLock::new(|| {
    pattern_in_any_case(
        r#"\b(such as|example|for instance)\b|\blike [\d"'`(\[{]|, like\b|e\.g\.|例如|比如|示例|如[^果何]"#,
    )
});
static RUNS_CODE: LazyLock<Regex> =
    LazyLock::new(|| pattern_in_any_case(r"\b(sql|select|to (run|execute)|python|shell)\b"));

fn pattern_in_any_case(text: &str) -> Regex {
    crate::text::pattern(&format!("(?i){text}"))
}

/// Applies the rules that need no other skill. `cases` are those of the skill's own file.
pub fn check_skill(skill: &Skill, cases: &[Case], lines: &ManifestLines) -> Vec<Diagnostic> {
    let warn = |rule, message: &str, hint: &str| Diagnostic::warning(rule, message).hint(hint);
    let mut findings: Vec<_> =
        lint_description(skill).map(|finding| lines.key(finding, ManifestKey::Description)).collect();
    findings.extend(lint_abbreviation(&skill.name).map(|finding| lines.key(finding, ManifestKey::Name)));
    if skill.kind == Kind::Unstated && skill.pipeline().is_none() {
        let hint = "write `readonly: true` to have it retried, or `readonly: false` to have it need a key";
        findings.push(lines.key(warn("unstated-readonly", "`readonly` is not stated", hint), ManifestKey::Readonly));
    }
    findings.extend(async_skill::suggest_calls_per_worker(skill, lines));
    if skill.negative_examples.is_empty() {
        let hint = "list requests that sound like its own but belong elsewhere";
        findings.push(lines.key(
            warn("no-negative-examples", "there are no `negative_examples`", hint),
            ManifestKey::NegativeExamples,
        ));
    }

    let schema = skill.parameters.visible();
    let properties: Vec<_> = schema["properties"].as_object().into_iter().flatten().collect();
    if properties.len() > MAX_PARAMETERS {
        let message = format!("it has {} parameters, and models err more past {MAX_PARAMETERS}", properties.len());
        let hint = "split the skill, or hide what has a default with `x-hidden`";
        findings.push(lines.key(warn("too-many-parameters", &message, hint), ManifestKey::Parameters));
    }
    for (name, own) in properties.into_iter().take(MAX_LINTED_PARAMETERS) {
        let referenced = tree::referenced(own).map(|name| &schema["$defs"][name]);
        let schemas: Vec<_> = [own].into_iter().chain(referenced).flat_map(with_alternatives).collect();
        let is_file = skill.parameters.file_count(name).is_some();
        findings.extend(lint_parameter(name, &schemas, is_file).map(|finding| lines.parameter(finding, name)));
    }
    let refusal = |provider: &Provider| Some((*provider, Definition::new(*provider, skill, 1024).err()?));
    let refusals: Vec<_> = Provider::VARIANTS.iter().filter_map(refusal).collect();
    if let Some((_, reason)) = refusals.first() {
        let names: Vec<_> = refusals.iter().map(|(provider, _)| provider.to_string()).collect();
        let message = format!("it is left out of the tools of {}: {reason}", names.join(", "));
        findings.push(
            lines
                .key(warn("provider-schema", &message, "make the schema smaller and flatter"), ManifestKey::Parameters),
        );
    }

    let positive = cases.iter().filter(|case| case.expects(&skill.name)).count();
    let negative = cases
        .iter()
        .filter(|case| {
            !case.expects(&skill.name) && (case.expect != Expect::AnyButRejected || case.rejects(&skill.name))
        })
        .count();
    if positive < MIN_POSITIVE_CASES || negative < MIN_NEGATIVE_CASES {
        let message = format!("it has {positive} positive and {negative} negative cases, and needs 3 and 2");
        let finding = warn("few-cases", &message, "add cases to an `evals.yaml` in a directory of the skill's own");
        findings.push(if cases.is_empty() {
            lines.key(finding, ManifestKey::Name)
        } else {
            finding.at(&cases[0].file, Some(1))
        });
    }
    findings
}

/// Returns a warning for each other skill in `index` that would get this one's requests. It compares words only, so it
/// needs no embedding model.
pub fn competing_skills(skill: &Skill, cases: &[Case], index: &SkillIndex, lines: &ManifestLines) -> Vec<Diagnostic> {
    let best = |query: &str, filter: route::SkillFilter| {
        let request = RouteQuery { query, limit: 1, threshold: None, filter };
        let first = index.route(&request, None).candidates.pop();
        first.map(|candidate| candidate.skill).filter(|other| other.name != skill.name)
    };
    let mut competitors = Vec::new();
    // The nearest skill by words may only share a turn of phrase, so the next few are checked too.
    let near =
        RouteQuery { query: &skill.description, limit: 5, threshold: None, filter: &|other| other.name != skill.name };
    if let Some(other) =
        index.route(&near, None).candidates.iter().find(|other| have_similar_descriptions(skill, &other.skill))
    {
        competitors.push((other.skill.name.clone(), "has nearly the same description".to_owned()));
    }
    let questions = cases.iter().filter(|case| case.expects(&skill.name)).filter_map(Case::question);
    for scene in skill.applicable_scenes.iter().take(MAX_TRIED_REQUESTS) {
        let has_same_scene =
            |other: &Skill| route::max_term_similarity(&terms::of(scene), &other.applicable_scenes) >= 0.99;
        let other =
            best(scene, &|_| true).or_else(|| best(scene, &|it| it.name != skill.name).filter(|it| has_same_scene(it)));
        competitors
            .extend(other.map(|other| (other.name.clone(), format!("also fits the scene {:?}", clip(scene, 80)))));
    }
    for question in questions.take(MAX_TRIED_REQUESTS) {
        // A question need share no word with its own skill, so being routed elsewhere proves little. The other skill
        // competes only if one of its scenes is close to the question.
        let has_similar_scene = |other: &std::sync::Arc<Skill>| {
            route::max_term_similarity(&terms::of(question), &other.applicable_scenes) >= MIN_SCENE_SIMILARITY
        };
        let other = best(question, &|_| true).filter(has_similar_scene);
        competitors
            .extend(other.map(|other| (other.name.clone(), format!("takes the question {:?}", clip(question, 80)))));
    }
    competitors.sort_by(|a, b| a.0.cmp(&b.0));
    competitors.dedup_by(|a, b| a.0 == b.0);
    let hint = "say what tells them apart, give each the other's requests as `negative_examples`, or merge them";
    let finding = |(name, cause)| Diagnostic::warning("competing-skills", format!("`{name}` {cause}")).hint(hint);
    competitors.into_iter().map(|competitor| lines.key(finding(competitor), ManifestKey::Description)).collect()
}

/// Whether two skills have nearly the same description. They do not if each has a word in both its name and its
/// description that the other's description lacks, as `enable` and `disable` do.
fn have_similar_descriptions(a: &Skill, b: &Skill) -> bool {
    let (of_a, of_b) = (informative_terms(&a.description), informative_terms(&b.description));
    let has_distinguishing_word = |skill: &Skill, own: &terms::Terms, other| {
        let of_name = terms::of(&skill.name);
        own.difference(other).any(|term| of_name.contains(term))
    };
    route::term_similarity(&of_a, &of_b) >= MIN_DESCRIPTION_SIMILARITY
        && !(has_distinguishing_word(a, &of_a, &of_b) && has_distinguishing_word(b, &of_b, &of_a))
}

/// Returns the terms of a text that are neither filler words nor vague. Chinese is counted by single characters, since
/// most pairs straddle two words.
fn informative_terms(text: &str) -> terms::Terms {
    static VAGUE_TERMS: LazyLock<terms::Terms> = LazyLock::new(|| terms::of(VAGUE_WORDS));
    let is_pair = |term: &str| term.chars().nth(1).is_some_and(terms::is_unspaced);
    terms::of(text)
        .into_iter()
        .filter(|term| !is_pair(term) && !terms::is_filler(term) && !VAGUE_TERMS.contains(term))
        .collect()
}

/// Applies the rules for a skill's description.
fn lint_description(skill: &Skill) -> impl Iterator<Item = Diagnostic> {
    let text = &skill.description;
    // A Chinese character is about half a word.
    let weight = |term: &String| if term.starts_with(terms::is_unspaced) { 1 } else { 2 };
    let is_vague = informative_terms(text).iter().map(weight).sum::<usize>() < 2 * MIN_DESCRIPTION_WORDS;
    let letters: usize = text.chars().map(|character| if terms::is_unspaced(character) { 3 } else { 1 }).sum();
    let lacks_when_to_use = !SAYS_WHEN.is_match(text) && skill.applicable_scenes.is_empty();
    let findings = [
        (is_vague, "vague-description", "says too little to choose by", "name what it acts on, and what it returns"),
        (
            letters > 3 * MAX_DESCRIPTION_CHARS,
            "long-description",
            "is longer than 150 Chinese characters or 450 letters",
            "move examples to `applicable_scenes`, and details to the parameters",
        ),
        (
            lacks_when_to_use,
            "no-when-to-use",
            "does not say when to use the skill",
            "add \"Use when ...\", or `applicable_scenes`",
        ),
    ];
    let finding = |(_, rule, problem, hint)| Diagnostic::warning(rule, format!("the description {problem}")).hint(hint);
    findings.into_iter().filter(|(applies, ..)| *applies).map(finding)
}

/// Returns a schema, followed by the members of its `anyOf`, `oneOf` and `allOf`.
fn with_alternatives(schema: &Value) -> impl Iterator<Item = &Value> {
    let alternatives =
        ["anyOf", "oneOf", "allOf"].into_iter().filter_map(|keyword| schema[keyword].as_array()).flatten();
    [schema].into_iter().chain(alternatives)
}

/// Applies the rules for one parameter. `schemas` are its own schema, the one that it refers to, and their
/// alternatives.
fn lint_parameter(name: &str, schemas: &[&Value], is_file: bool) -> impl Iterator<Item = Diagnostic> {
    let has =
        |keywords: &str| schemas.iter().any(|schema| keywords.split(' ').any(|keyword| schema.get(keyword).is_some()));
    let is = |kind: &str| {
        schemas
            .iter()
            .any(|it| it["type"] == kind || it["type"].as_array().is_some_and(|all| all.contains(&kind.into())))
    };
    let descriptions = schemas.iter().filter_map(|schema| schema["description"].as_str());
    let description: String = descriptions.map(schema::without_note_for_model).collect();
    // A model picks a file from those that it has, as it picks an option, so neither needs an example or a constraint.
    let is_enumerated = has("enum const") || is("boolean") || is_file;
    let has_pattern = schemas
        .iter()
        .filter_map(|schema| schema["pattern"].as_str())
        .any(|it| !is_in(".* .+", it.trim_matches(['^', '$'])));
    let is_structured = is_enumerated || has_pattern || has("format properties items prefixItems");
    let words = terms::split_name(name);
    let is_free_list = words == "tables" && schemas.iter().all(|schema| schema["items"].get("enum").is_none());
    let is_bounded =
        is_structured || has("minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength");
    let is_vaguely_named = is_in(CATCH_ALL_NAMES, words.trim_end_matches(" name"))
        || is_in("query code expression", &words) && RUNS_CODE.is_match(&description);
    let takes_anything = is_vaguely_named && !is("integer") && !is("number")
        || is("object") && !schemas.iter().any(|it| it["additionalProperties"].is_object());
    let findings = [
        (
            description.trim().is_empty(),
            "parameter-description",
            "has no description",
            "say what it is, and where a model finds it",
        ),
        (
            !is_enumerated
                && !has("examples example default format properties")
                && !GIVES_EXAMPLE.is_match(&description),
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
            takes_anything && !is_structured || is_free_list,
            "catch-all-parameter",
            "lets a model ask for anything",
            "list the choices in an `enum`, or make a skill of each",
        ),
    ];
    let finding =
        move |(_, rule, problem, hint)| Diagnostic::warning(rule, format!("`{}` {problem}", clip(name, 80))).hint(hint);
    findings.into_iter().filter(|(applies, ..)| *applies).map(finding).chain(lint_abbreviation(name))
}

/// Reports the first word of a name that is a common abbreviation or has no vowel.
fn lint_abbreviation(name: &str) -> Option<Diagnostic> {
    let words = terms::split_name(name);
    let lacks_vowels =
        |word: &str| word.bytes().all(|letter| letter.is_ascii_lowercase() && !b"aeiouy".contains(&letter));
    let short = words.split(' ').find(|word| {
        !word.is_empty() && !is_in(ACCEPTED_SHORT_FORMS, word) && (is_in(ABBREVIATIONS, word) || lacks_vowels(word))
    })?;
    let message = format!("`{}` has the abbreviation `{short}`", clip(name, 80));
    Some(Diagnostic::warning("abbreviation", message).hint("spell it out: a model reads names as words"))
}
