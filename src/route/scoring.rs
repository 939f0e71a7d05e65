//! Scores skills for one query. A *rank* orders the skills, and a *confidence* says whether one of them fits at all.
//!
//! The weights were chosen on the data sets of `docs/project/benchmarks.md`.

use std::sync::Arc;

use super::{
    bm25::{Bm25, TermMatches},
    learned::LearnedIndex,
    semantic::SkillEmbedding,
    terms::Terms,
};
use crate::{embed::Vector, skill::Skill};

/// The weight of BM25 in a hybrid rank by the manifests. The embeddings have the rest.
const LEXICAL_RANK_WEIGHT: f32 = 0.33;
/// The weight of BM25 in a hybrid confidence.
const LEXICAL_CONFIDENCE_WEIGHT: f32 = 0.25;
/// BM25 scores are divided by the best of them plus the score of this many rare terms, so that the best of several weak
/// matches stays weak.
const DAMPING_TERMS: f32 = 4.0;

/// The weights of the parts of a rank with examples.
struct LearnedWeights {
    meaning: f32,
    words: f32,
    /// For the rank by the manifests. It fades as a skill gains examples, and so makes up for having few.
    manifest: f32,
    /// For the logarithm of the number of examples, since what has often been asked for will be asked for again.
    demand: f32,
}

const HYBRID_WEIGHTS: LearnedWeights = LearnedWeights { meaning: 0.43, words: 0.27, manifest: 0.3, demand: 0.027 };
const LEXICAL_WEIGHTS: LearnedWeights = LearnedWeights { meaning: 0.0, words: 0.59, manifest: 0.41, demand: 0.037 };
/// The manifests' rank has faded to half when a skill has this many examples.
const EXAMPLES_AT_HALF: f32 = 2.0;

/// Examples bring every request nearer to a skill, the unknown ones too. These corrections let a threshold mean what it
/// did before. Each applies in the measure that a skill's texts are examples.
struct Corrections {
    /// What is taken off the confidence with examples.
    with_examples: f32,
    /// The weight of unexplained words that is added to the query. Among the many words of a skill's examples, the few
    /// of a short query are often found by chance.
    extra_words: f32,
}

const HYBRID_CORRECTIONS: Corrections = Corrections { with_examples: 0.2, extra_words: 0.0 };
const LEXICAL_CORRECTIONS: Corrections = Corrections { with_examples: 0.24, extra_words: 16.0 };
/// Up to this much is taken off the confidence by the manifest alone. That turns away some chance matches, which makes up
/// for those that the examples let in. It is small, so that wrong examples cannot hide a skill.
const MANIFEST_DISCOUNT: f32 = 0.04;

pub struct Scorer<'a> {
    skills: &'a [Arc<Skill>],
    semantic: Option<(&'a [SkillEmbedding], &'a Vector)>,
    learned: Option<&'a LearnedIndex>,
    manifest_words: WordScores,
    /// The same for each manifest together with its skill's examples.
    learned_words: Option<WordScores>,
}

struct WordScores {
    matches: TermMatches,
    scores: Vec<f32>,
}

impl WordScores {
    fn new(matches: TermMatches) -> Self {
        Self { scores: matches.scores(), matches }
    }

    /// Returns a function that gives the score at a position from 0 to 1, in comparison with those that are `kept`.
    fn relative(&self, kept: &[usize]) -> impl Fn(usize) -> f32 {
        let best = kept.iter().map(|position| self.scores[*position]).fold(0.0, f32::max);
        let scale = best + DAMPING_TERMS * (self.scores.len().max(2) as f32).ln();
        move |position| self.scores[position] / scale
    }
}

impl<'a> Scorer<'a> {
    pub fn new(
        skills: &'a [Arc<Skill>],
        bm25: &Bm25,
        query: &Terms,
        semantic: Option<(&'a [SkillEmbedding], &'a Vector)>,
        learned: Option<&'a LearnedIndex>,
    ) -> Self {
        let learned_words = learned.map(|learned| WordScores::new(bm25.find(query, Some(&learned.bm25))));
        Self { skills, semantic, learned, manifest_words: WordScores::new(bm25.find(query, None)), learned_words }
    }

    pub fn shares_a_term(&self, position: usize) -> bool {
        self.all_words().scores[position] > 0.0
    }

    /// The rank of each of the `kept` skills by its manifest alone.
    pub fn manifest_ranks(&self, kept: &[usize]) -> Vec<f32> {
        let words = self.manifest_words.relative(kept);
        let rank = |&position: &usize| match self.semantic {
            Some((embeddings, vector)) => {
                (1.0 - LEXICAL_RANK_WEIGHT) * embeddings[position].similarity(vector).max(0.0)
                    + LEXICAL_RANK_WEIGHT * words(position)
            }
            None => words(position),
        };
        kept.iter().map(rank).collect()
    }

    /// The rank of each of the `kept` skills by its manifest and its examples.
    pub fn learned_ranks(&self, kept: &[usize], manifest_ranks: &[f32]) -> Vec<f32> {
        let words = self.all_words().relative(kept);
        let learned = self.learned.and_then(|learned| learned.semantic.as_ref());
        let meaning = learned.zip(self.semantic).map(|(it, (embeddings, vector))| it.similarities(embeddings, vector));
        let weights = if meaning.is_some() { HYBRID_WEIGHTS } else { LEXICAL_WEIGHTS };
        let rank = |(&position, manifest_rank): (&usize, &f32)| {
            let examples = self.examples(position);
            let fit = weights.meaning * meaning.as_ref().map_or(0.0, |meaning| meaning(position))
                + weights.words * words(position)
                + weights.manifest * manifest_rank * EXAMPLES_AT_HALF / (EXAMPLES_AT_HALF + examples);
            // Demand alone must not rank a skill that has nothing to do with the query.
            if fit > 0.0 { fit + weights.demand * examples.ln_1p() } else { 0.0 }
        };
        kept.iter().zip(manifest_ranks).map(rank).collect()
    }

    /// How well a skill's manifest alone fits the query.
    pub fn manifest_confidence(&self, position: usize) -> f32 {
        let cosine = self.semantic.map(|(embeddings, vector)| embeddings[position].cosine(vector));
        blend(cosine, self.manifest_words.matches.coverage(position))
            - MANIFEST_DISCOUNT * self.share_of_examples(position)
    }

    /// How well a skill's manifest and its examples together fit the query.
    pub fn confidence(&self, position: usize) -> f32 {
        let Some(learned) = self.learned.filter(|_| self.examples(position) > 0.0) else {
            return self.manifest_confidence(position);
        };
        let cosine = self.semantic.map(|(embeddings, vector)| {
            let with_examples = learned.semantic.as_ref().and_then(|it| it.cosine(position, vector));
            with_examples.unwrap_or_else(|| embeddings[position].cosine(vector))
        });
        let corrections = if cosine.is_some() { HYBRID_CORRECTIONS } else { LEXICAL_CORRECTIONS };
        let share = self.share_of_examples(position);
        let (matches, extra_words) = (&self.all_words().matches, corrections.extra_words * share);
        let coverage = matches.coverage(position) * matches.weight() / (matches.weight() + extra_words);
        blend(cosine, coverage) - corrections.with_examples * share
    }

    /// The share of a skill's texts that are examples, and not its description or its scenes.
    fn share_of_examples(&self, position: usize) -> f32 {
        let (examples, own_texts) = (self.examples(position), 1 + self.skills[position].applicable_scenes.len());
        examples / (examples + own_texts as f32)
    }

    fn examples(&self, position: usize) -> f32 {
        self.learned.map_or(0.0, |learned| learned.counts[position])
    }

    fn all_words(&self) -> &WordScores {
        self.learned_words.as_ref().unwrap_or(&self.manifest_words)
    }
}

fn blend(cosine: Option<f32>, coverage: f32) -> f32 {
    cosine.map_or(coverage, |cosine| (1.0 - LEXICAL_CONFIDENCE_WEIGHT) * cosine + LEXICAL_CONFIDENCE_WEIGHT * coverage)
}
