//! Matching by shared words: BM25 over a skill's fields, and its trigger keywords.

use std::{collections::HashMap, sync::Arc};

use serde_json::Value;

use super::{
    bm25::{Bm25, Document},
    terms::{self, Terms},
};
use crate::{schema::tree, skill::Skill};

/// How many times a term counts, by where it stands.
const NAME: f32 = 2.0;
const KEYWORD: f32 = 3.0;
const PROSE: f32 = 1.0;
const PARAMETER: f32 = 0.7;

pub struct Lexicon {
    pub bm25: Bm25,
    /// By one of their terms.
    keywords: HashMap<String, Vec<Keyword>>,
}

struct Keyword {
    skill: usize,
    text: String,
    terms: Terms,
}

impl Lexicon {
    pub fn new(skills: &[Arc<Skill>]) -> Self {
        let mut keywords = HashMap::<_, Vec<_>>::new();
        for (position, skill) in skills.iter().enumerate() {
            for text in &skill.trigger_keywords {
                let keyword = Keyword { skill: position, text: text.clone(), terms: terms::of(text) };
                if let Some(first) = keyword.terms.first() {
                    keywords.entry(first.clone()).or_default().push(keyword);
                }
            }
        }
        Self { bm25: Bm25::new(skills.iter().map(|skill| document(skill))), keywords }
    }

    /// For each skill with a keyword whose terms are all in the query, that keyword.
    pub fn triggered(&self, query: &Terms) -> HashMap<usize, &str> {
        let possible = query.iter().filter_map(|term| self.keywords.get(term)).flatten();
        possible.filter(|keyword| keyword.terms.is_subset(query)).map(|it| (it.skill, it.text.as_str())).collect()
    }

    /// The words of the query, as they were typed, that a skill also has.
    pub fn shared_words<'a>(&self, query: &'a str, skill: usize) -> Vec<&'a str> {
        let mut shared = Vec::new();
        for word in query.split(|character: char| !character.is_alphanumeric()) {
            let mut pieces = vec![word];
            if word.contains(terms::is_unspaced) {
                let starts: Vec<_> = word.char_indices().map(|(start, _)| start).chain([word.len()]).collect();
                pieces = starts.windows(3).map(|pair| &word[pair[0]..pair[2]]).collect();
            }
            for piece in pieces {
                let terms = terms::of(piece);
                let is_held = |term: &String| !terms::is_filler(term) && self.bm25.strength(skill, term) > 0.0;
                if !terms.is_empty() && terms.iter().all(is_held) && !shared.contains(&piece) {
                    shared.push(piece);
                }
            }
        }
        shared
    }
}

/// From 0 to 1, how alike a query is in its words to the nearest of some texts.
pub fn overlap<'a>(query: &Terms, texts: impl IntoIterator<Item = &'a String>) -> f32 {
    texts.into_iter().map(|text| likeness(query, &terms::of(text))).fold(0.0, f32::max)
}

pub fn likeness(a: &Terms, b: &Terms) -> f32 {
    a.intersection(b).count() as f32 / ((a.len() * b.len()).max(1) as f32).sqrt()
}

/// Negative examples are left out: their words are those of requests that the skill must not get.
fn document(skill: &Skill) -> Document {
    let mut document = Document::default();
    document.add(&skill.name, NAME);
    document.add(&skill.description, PROSE);
    for (texts, weight) in [(&skill.applicable_scenes, PROSE), (&skill.tags, PROSE), (&skill.trigger_keywords, KEYWORD)]
    {
        texts.iter().for_each(|text| document.add(text, weight));
    }
    parameter_texts(skill).iter().for_each(|text| document.add(text, PARAMETER));
    document
}

/// The names, descriptions and enum values of the parameters that a model sees, at any depth.
pub fn parameter_texts(skill: &Skill) -> Vec<String> {
    fn gather(schema: &Value, texts: &mut Vec<String>) {
        let options = schema["enum"].as_array().into_iter().flatten().chain([&schema["const"]]);
        texts.extend([&schema["description"]].into_iter().chain(options).filter_map(Value::as_str).map(String::from));
        let properties = schema["properties"].as_object().into_iter().flatten();
        for child in tree::children(schema) {
            let named = properties.clone().take(MAX_NAMED).find(|(_, property)| std::ptr::eq(*property, child));
            texts.extend(named.map(|(name, _)| terms::spaced(name)));
            gather(child, texts);
        }
    }
    /// Bounds the search for a child's name.
    const MAX_NAMED: usize = 200;
    let mut texts = Vec::new();
    gather(skill.parameters.visible(), &mut texts);
    texts
}
