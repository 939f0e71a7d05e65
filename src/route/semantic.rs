//! Matching by meaning: which texts of a skill are embedded, and how their vectors are compared with a query's.

use super::{MAX_QUERY_CHARS, lexical, terms};
use crate::{
    embed::{Vector, dot},
    skill::Skill,
    text::clip,
};

/// Of each kind. Further examples count only lexically.
const MAX_EXAMPLES: usize = 32;
const PARAMETER_CHARS: usize = 200;
/// What the parameters count in a skill's centroid, beside its description and each scene.
const PARAMETERS: f32 = 0.5;
/// The share of the word vectors in a similarity.
const WORDS: f32 = 0.33;

/// What is embedded of one skill.
pub struct Texts {
    /// The name with the description, then the scenes.
    positive: Vec<String>,
    parameters: Option<String>,
    negative: Vec<String>,
}

impl Texts {
    pub fn of(skill: &Skill, prefix: &str) -> Self {
        let text = |text: &str| format!("{prefix}{}", clip(text, MAX_QUERY_CHARS));
        let examples = |list: &[String]| list.iter().take(MAX_EXAMPLES).map(|it| text(it)).collect::<Vec<_>>();
        let head = text(&format!("{}: {}", terms::spaced(&skill.name), skill.description));
        let parameters = lexical::parameter_texts(skill).join(" ");
        Self {
            positive: [vec![head], examples(&skill.applicable_scenes)].concat(),
            parameters: (!parameters.trim().is_empty()).then(|| text(&clip(&parameters, PARAMETER_CHARS))),
            negative: examples(&skill.negative_examples),
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &String> {
        self.positive.iter().chain(&self.parameters).chain(&self.negative)
    }
}

/// Where one skill stands among meanings.
pub struct Meaning {
    /// One centroid ranks better than the nearest single example.
    centroid: Vector,
    /// Sentence vectors, kept only for a skill that has negative examples.
    positive: Vec<Vec<f32>>,
    negative: Vec<Vec<f32>>,
}

impl Meaning {
    pub fn new<'a>(texts: &Texts, vector: impl Fn(&String) -> &'a Vector) -> Self {
        let weighted = texts.positive.iter().map(|text| (vector(text), 1.0));
        let sentences = |list: &[String]| list.iter().map(|text| vector(text).sentence.clone()).collect();
        Self {
            centroid: Vector::centroid(weighted.chain(texts.parameters.iter().map(|text| (vector(text), PARAMETERS)))),
            positive: if texts.negative.is_empty() { Vec::new() } else { sentences(&texts.positive) },
            negative: sentences(&texts.negative),
        }
    }

    pub fn fits(&self, query: &Vector) -> bool {
        self.centroid.sentence.len() == query.sentence.len()
    }

    /// For ranking.
    pub fn similarity(&self, query: &Vector) -> f32 {
        match query.words.is_empty() {
            true => self.cosine(query),
            false => (1.0 - WORDS) * self.cosine(query) + WORDS * dot(&self.centroid.words, &query.words),
        }
    }

    /// Of the sentence vectors alone, which tell a request that fits nothing better.
    pub fn cosine(&self, query: &Vector) -> f32 {
        dot(&self.centroid.sentence, &query.sentence)
    }

    /// The cosines of the nearest negative example and the nearest other text.
    pub fn nearest(&self, query: &Vector) -> [f32; 2] {
        [&self.negative, &self.positive].map(|list| list.iter().map(|it| dot(it, &query.sentence)).fold(0.0, f32::max))
    }
}
