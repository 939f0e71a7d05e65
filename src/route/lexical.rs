//! Lexical matching: BM25 over a skill's fields, and its trigger keywords.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use serde_json::Value;

use super::{
    bm25::{Bm25, Bm25Document},
    terms::{self, Terms},
};
use crate::{schema::tree, skill::Skill};

// A term counts this many times in a skill's document, by the field in which it stands.
const NAME_WEIGHT: f32 = 2.0;
const KEYWORD_WEIGHT: f32 = 3.0;
const PROSE_WEIGHT: f32 = 1.0;
const PARAMETER_WEIGHT: f32 = 0.7;

/// The words of a set of skills. A skill is identified by its position in that set.
pub struct LexicalIndex {
    pub bm25: Bm25,
    /// Each trigger keyword is filed under the first of its terms, so that a query checks only those that may match.
    keywords: HashMap<String, Vec<TriggerKeyword>>,
}

struct TriggerKeyword {
    skill: usize,
    text: String,
    terms: Terms,
}

impl LexicalIndex {
    pub fn new(skills: &[Arc<Skill>]) -> Self {
        let mut keywords = HashMap::<_, Vec<_>>::new();
        for (position, skill) in skills.iter().enumerate() {
            for text in &skill.trigger_keywords {
                let keyword = TriggerKeyword { skill: position, text: text.clone(), terms: terms::of(text) };
                if let Some(first) = keyword.terms.first() {
                    keywords.entry(first.clone()).or_default().push(keyword);
                }
            }
        }
        Self { bm25: Bm25::new(skills.iter().map(|skill| document(skill))), keywords }
    }

    /// Finds the skills that have a trigger keyword whose terms are all in the query, each with one such keyword.
    pub fn triggered(&self, query: &Terms) -> HashMap<usize, &str> {
        let possible = query.iter().filter_map(|term| self.keywords.get(term)).flatten();
        possible.filter(|keyword| keyword.terms.is_subset(query)).map(|it| (it.skill, it.text.as_str())).collect()
    }

    /// The words of the query, as they were typed, that a skill also has.
    pub fn shared_words<'a>(&self, query: &'a str, skill: usize) -> Vec<&'a str> {
        let is_shared = |term: &String| !terms::is_filler(term) && self.bm25.has(skill, term);
        let mut shared = words(query);
        shared.retain(|word| {
            let terms = terms::of(word);
            !terms.is_empty() && terms.iter().all(is_shared)
        });
        shared
    }
}

/// The distinct words of a query, as they were typed. A run of a script without spaces gives its pairs of neighbouring
/// characters.
pub fn words(query: &str) -> Vec<&str> {
    let mut words = Vec::new();
    for word in query.split(|character: char| !character.is_alphanumeric()) {
        if word.contains(terms::is_unspaced) {
            let starts: Vec<_> = word.char_indices().map(|(start, _)| start).chain([word.len()]).collect();
            words.extend(starts.windows(3).map(|pair| &word[pair[0]..pair[2]]));
        } else {
            words.push(word);
        }
    }
    let mut seen = HashSet::new();
    words.retain(|word| seen.insert(*word));
    words
}

/// The highest [`term_similarity`] of the query with any of the texts.
pub fn max_term_similarity<'a>(query: &Terms, texts: impl IntoIterator<Item = &'a String>) -> f32 {
    texts.into_iter().map(|text| term_similarity(query, &terms::of(text))).fold(0.0, f32::max)
}

/// The cosine similarity of two sets of terms, from 0 (no term in common) to 1 (the same terms).
pub fn term_similarity(a: &Terms, b: &Terms) -> f32 {
    a.intersection(b).count() as f32 / ((a.len() * b.len()).max(1) as f32).sqrt()
}

/// Builds the BM25 document of a skill. Negative examples are left out, because their words are those of requests that
/// the skill must not get.
fn document(skill: &Skill) -> Bm25Document {
    let mut document = Bm25Document::default();
    document.add(&skill.name, NAME_WEIGHT);
    document.add(&skill.description, PROSE_WEIGHT);
    for (texts, weight) in [
        (&skill.applicable_scenes, PROSE_WEIGHT),
        (&skill.tags, PROSE_WEIGHT),
        (&skill.trigger_keywords, KEYWORD_WEIGHT),
    ] {
        texts.iter().for_each(|text| document.add(text, weight));
    }
    parameter_texts(skill).iter().for_each(|text| document.add(text, PARAMETER_WEIGHT));
    document
}

/// The names, descriptions and enum values of the parameters that a model sees, at any depth.
pub fn parameter_texts(skill: &Skill) -> Vec<String> {
    fn collect_texts(schema: &Value, texts: &mut Vec<String>) {
        let options = schema["enum"].as_array().into_iter().flatten().chain([&schema["const"]]);
        texts.extend([&schema["description"]].into_iter().chain(options).filter_map(Value::as_str).map(String::from));
        let properties = schema["properties"].as_object().into_iter().flatten();
        for child in tree::children(schema) {
            let named =
                properties.clone().take(MAX_NAMED_PROPERTIES).find(|(_, property)| std::ptr::eq(*property, child));
            texts.extend(named.map(|(name, _)| terms::split_name(name)));
            collect_texts(child, texts);
        }
    }
    /// Only this many properties of an object contribute their names, because each name is found by a linear search.
    const MAX_NAMED_PROPERTIES: usize = 200;
    let mut texts = Vec::new();
    collect_texts(skill.parameters.visible(), &mut texts);
    texts
}
