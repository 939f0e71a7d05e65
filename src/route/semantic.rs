//! Semantic matching: which texts of a skill are embedded, and how their vectors are compared with a query's.

use super::{MAX_QUERY_CHARS, lexical, terms};
use crate::{
    embed::{Vector, dot},
    skill::Skill,
    text::clip,
};

/// This many scenes and this many negative examples of a skill are embedded. Further ones count only lexically.
const MAX_EXAMPLES: usize = 32;
const MAX_PARAMETER_CHARS: usize = 200;
/// The weight of the parameters in a skill's centroid. The description and each scene have the weight 1.
const PARAMETERS_WEIGHT: f32 = 0.5;
/// The weight of the word vectors in a similarity. The sentence vectors have the rest.
const WORD_VECTOR_WEIGHT: f32 = 0.33;

/// The texts of one skill that are embedded.
pub struct SkillTexts {
    /// The first is the name with the description, and the others are the scenes.
    positive: Vec<String>,
    parameters: Option<String>,
    negative: Vec<String>,
}

impl SkillTexts {
    /// `prefix` is `routing.skill_prefix`, which some models expect in front of every document.
    pub fn of(skill: &Skill, prefix: &str) -> Self {
        let text = |text: &str| format!("{prefix}{}", clip(text, MAX_QUERY_CHARS));
        let examples = |list: &[String]| list.iter().take(MAX_EXAMPLES).map(|it| text(it)).collect::<Vec<_>>();
        let head = text(&format!("{}: {}", terms::split_name(&skill.name), skill.description));
        let parameters = lexical::parameter_texts(skill).join(" ");
        Self {
            positive: [vec![head], examples(&skill.applicable_scenes)].concat(),
            parameters: (!parameters.trim().is_empty()).then(|| text(&clip(&parameters, MAX_PARAMETER_CHARS))),
            negative: examples(&skill.negative_examples),
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &String> {
        self.positive.iter().chain(&self.parameters).chain(&self.negative)
    }
}

/// The vectors with which one skill is compared with a query.
pub struct SkillEmbedding {
    /// The weighted mean of the positive texts and the parameters. It ranks better than the nearest single text does.
    pub centroid: Vector,
    /// How many scenes are in the centroid.
    pub scenes: usize,
    /// The mean cosine of the positive texts with each other, if there are several.
    pub cohesion: Option<f32>,
    /// The sentence vectors of the positive texts. They are only compared with `negative`, so a skill without negative
    /// examples keeps none.
    positive: Vec<Vec<f32>>,
    /// The sentence vectors of the negative examples.
    negative: Vec<Vec<f32>>,
}

impl SkillEmbedding {
    /// `vector` looks up the embedding of each of the texts.
    pub fn new<'a>(texts: &SkillTexts, vector: impl Fn(&String) -> &'a Vector) -> Self {
        let weighted = texts.positive.iter().map(|text| (vector(text), 1.0));
        let sentences = |list: &[String]| list.iter().map(|text| vector(text).sentence.clone()).collect();
        let own = Vec::from_iter(texts.positive.iter().map(|text| &vector(text).sentence));
        let cosines =
            Vec::from_iter((1..own.len()).flat_map(|a| (0..a).map(move |b| (a, b))).map(|(a, b)| dot(own[a], own[b])));
        Self {
            scenes: own.len() - 1,
            cohesion: (!cosines.is_empty()).then(|| cosines.iter().sum::<f32>() / cosines.len() as f32),
            centroid: Vector::centroid(
                weighted.chain(texts.parameters.iter().map(|text| (vector(text), PARAMETERS_WEIGHT))),
            ),
            positive: if texts.negative.is_empty() { Vec::new() } else { sentences(&texts.positive) },
            negative: sentences(&texts.negative),
        }
    }

    /// Whether the two can be compared. They cannot after the model behind an endpoint has changed its vectors' length.
    pub fn has_same_length(&self, query: &Vector) -> bool {
        self.centroid.sentence.len() == query.sentence.len()
    }

    /// The similarity by which skills are ranked. It uses the word vectors too, if the model gives any.
    pub fn similarity(&self, query: &Vector) -> f32 {
        match query.words.is_empty() {
            true => self.cosine(query),
            false => {
                (1.0 - WORD_VECTOR_WEIGHT) * self.cosine(query)
                    + WORD_VECTOR_WEIGHT * dot(&self.centroid.words, &query.words)
            }
        }
    }

    /// The cosine of the sentence vectors alone. It is better than [`Self::similarity`] at showing that no skill fits.
    pub fn cosine(&self, query: &Vector) -> f32 {
        dot(&self.centroid.sentence, &query.sentence)
    }

    /// Returns the query's cosine with the nearest negative example, and then with the nearest positive text.
    pub fn nearest(&self, query: &Vector) -> [f32; 2] {
        [&self.negative, &self.positive].map(|list| list.iter().map(|it| dot(it, &query.sentence)).fold(0.0, f32::max))
    }
}
