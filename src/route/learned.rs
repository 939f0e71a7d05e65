//! What one project's examples say about a query. `index` combines that with what the manifests say.
//!
//! Nothing here gives an example's words back, so no reply can hold them.

use std::{collections::HashMap, sync::Arc};

use super::{
    bm25::{Bm25, Bm25Document},
    semantic::SkillEmbedding,
    shares::{self, Supplier},
    terms,
    whitening::Whitening,
};
use crate::{
    embed::{Vector, add_scaled, dot},
    skill::Skill,
    store::learning::StoredExample,
};

/// A manifest with no scenes counts as this many examples in a skill's centroid.
const MANIFEST_WEIGHT: f32 = 1.5;
/// The mean of the manifests is pulled towards zero by this many, or a catalog of one skill would be all mean.
const EMPTY_MANIFESTS: f32 = 10.0;
/// The mean of the requests starts out as that of the manifests, with the weight of this many requests.
const PRIOR_REQUESTS: f32 = 20.0;
/// The whitening is estimated from at most this many examples.
const MAX_SAMPLES: usize = 4000;

/// A project's examples, prepared for one set of skills. A skill is identified by its position in that set.
pub struct LearnedIndex {
    /// How many examples each skill has, each counted by its [weight](shares::weights).
    pub counts: Vec<f32>,
    /// The words of each skill's examples.
    pub bm25: Bm25,
    /// The skills for which each request has been confirmed, by the request's [letters](terms::letters).
    confirmed: HashMap<String, Vec<usize>>,
    /// It is `None` while the skills have no embeddings.
    pub semantic: Option<LearnedEmbeddings>,
}

/// Requests resemble each other more than they resemble descriptions, which would favour every skill that has examples.
/// So requests are compared by how they differ from the mean request, and manifests by how they differ from theirs.
pub struct LearnedEmbeddings {
    mean_request: Vec<f32>,
    mean_manifest: Vec<f32>,
    whitening: Whitening,
    /// The whitened length of each skill's centroid.
    lengths: Vec<f32>,
    /// The skills that have embedded examples. The others' centroids are their manifests', and are not copied.
    taught: HashMap<usize, TaughtSkill>,
}

struct TaughtSkill {
    /// The weighted sum of the manifest and the examples, each less its mean.
    centroid: Vec<f32>,
    /// The same without taking off the means, as a sentence vector.
    sentence: Vec<f32>,
}

/// An example, with its weight.
type Weighted<'a> = (&'a StoredExample, f32);

impl LearnedIndex {
    /// The `skills` must be sorted by name. The examples of other skills are left out.
    pub fn new(skills: &[Arc<Skill>], embeddings: Option<&[SkillEmbedding]>, examples: &[Arc<StoredExample>]) -> Self {
        let mut by_skill = vec![Vec::<Weighted>::new(); skills.len()];
        let mut confirmed = HashMap::<_, Vec<_>>::new();
        for example in examples {
            if let Ok(position) = skills.binary_search_by(|skill| skill.name.cmp(&example.skill)) {
                by_skill[position].push((example, 1.0));
                confirmed.entry(terms::letters(&example.query).collect()).or_default().push(position);
            }
        }
        confirmed.remove("");
        for own in &mut by_skill {
            let suppliers: Vec<Supplier> =
                own.iter().map(|(it, _)| (&*it.caller, it.on_behalf_of.as_deref())).collect();
            shares::weights(&suppliers).into_iter().zip(own).for_each(|(weight, example)| example.1 = weight);
        }
        let document = |own: &Vec<Weighted>| {
            let mut document = Bm25Document::default();
            own.iter().for_each(|(example, weight)| document.add_request(&example.query, *weight));
            document
        };
        Self {
            counts: by_skill.iter().map(|own| own.iter().map(|(_, weight)| weight).sum()).collect(),
            bm25: Bm25::new(by_skill.iter().map(document)),
            confirmed,
            semantic: embeddings.map(|embeddings| LearnedEmbeddings::new(skills, embeddings, &by_skill)),
        }
    }

    /// The skills for which this very request has been confirmed, once for each caller that did so.
    pub fn confirmed_for(&self, query: &str) -> &[usize] {
        self.confirmed.get(&String::from_iter(terms::letters(query))).map_or(&[], Vec::as_slice)
    }
}

impl LearnedEmbeddings {
    fn new(skills: &[Arc<Skill>], embeddings: &[SkillEmbedding], by_skill: &[Vec<Weighted>]) -> Self {
        let manifest = |position: usize| embeddings[position].centroid.joined();
        let length = embeddings.first().map_or(0, |_| manifest(0).len());
        // Each pass decodes the vectors anew, since as numbers they take four times the memory.
        let vectors = |position: usize| {
            by_skill[position].iter().filter_map(move |(example, weight)| {
                let vector = Vector::from_bytes(example.embedding.as_ref()?)?.joined();
                (vector.len() == length).then_some((vector, *weight))
            })
        };

        let mut mean_manifest = vec![0.0; length];
        let share = 1.0 / (skills.len() as f32 + EMPTY_MANIFESTS);
        (0..skills.len()).for_each(|position| add_scaled(&mut mean_manifest, &manifest(position), share));

        let mut sums = Vec::new();
        let (mut mean_request, mut deviations) = (vec![0.0; length], Vec::new());
        let sampled_every = by_skill.iter().map(Vec::len).sum::<usize>().div_ceil(MAX_SAMPLES).max(1);
        let mut sample_turns = (0..sampled_every).cycle();
        for position in (0..skills.len()).filter(|position| !by_skill[*position].is_empty()) {
            let own = Vec::from_iter(vectors(position));
            let (mut sum, count) = (vec![0.0; length], own.iter().map(|(_, weight)| weight).sum::<f32>());
            own.iter().for_each(|(vector, weight)| add_scaled(&mut sum, vector, *weight));
            add_scaled(&mut mean_request, &sum, 1.0);
            let mut with_manifest = manifest(position);
            add_scaled(&mut with_manifest, &sum, 1.0);
            for (mut vector, weight) in own.into_iter().filter(|_| sample_turns.next() == Some(0)) {
                add_scaled(&mut vector, &with_manifest, -1.0 / (count + 1.0));
                deviations.push(vector.into_iter().map(|number| number * weight.sqrt()).collect());
            }
            sums.push((position, sum, count));
        }
        add_scaled(&mut mean_request, &mean_manifest, PRIOR_REQUESTS);
        let requests = PRIOR_REQUESTS + sums.iter().map(|(.., count)| count).sum::<f32>();
        mean_request.iter_mut().for_each(|number| *number /= requests);

        let taught_skill = |(position, mut sum, count): (usize, Vec<f32>, f32)| {
            let weight = MANIFEST_WEIGHT * (1.0 + 2.0 * embeddings[position].scenes as f32).sqrt();
            add_scaled(&mut sum, &manifest(position), weight);
            let sentence = Vector::new(sum[..embeddings[position].centroid.sentence.len()].into(), Vec::new()).sentence;
            add_scaled(&mut sum, &mean_manifest, -weight);
            add_scaled(&mut sum, &mean_request, -count);
            (position, TaughtSkill { centroid: sum, sentence })
        };
        let taught: HashMap<_, _> = sums.into_iter().map(taught_skill).collect();
        let whitening = Whitening::new(&deviations);
        let centroid = |position: usize| match taught.get(&position) {
            Some(taught) => taught.centroid.clone(),
            None => {
                let mut centroid = manifest(position);
                add_scaled(&mut centroid, &mean_manifest, -1.0);
                centroid
            }
        };
        let lengths = (0..skills.len()).map(|position| whitening.length_of(centroid(position))).collect();
        Self { mean_request, mean_manifest, whitening, lengths, taught }
    }

    /// Returns a function that gives the similarity of the query with the skill at a position, by which skills are
    /// ranked.
    pub fn similarities(&self, embeddings: &[SkillEmbedding], query: &Vector) -> impl Fn(usize) -> f32 {
        let mut centred = query.joined();
        add_scaled(&mut centred, &self.mean_request, -1.0);
        let probe = self.whitening.probe(centred);
        let (with_mean, sentence_length) = (dot(&probe, &self.mean_manifest), query.sentence.len());
        move |position| {
            let product = match self.taught.get(&position) {
                Some(taught) => dot(&probe, &taught.centroid),
                None => {
                    let (manifest, (sentence, words)) =
                        (&embeddings[position].centroid, probe.split_at(sentence_length));
                    dot(sentence, &manifest.sentence) + dot(words, &manifest.words) - with_mean
                }
            };
            product / self.lengths[position]
        }
    }

    /// The counterpart of [`SkillEmbedding::cosine`], for a skill that has examples.
    pub fn cosine(&self, position: usize, query: &Vector) -> Option<f32> {
        self.taught.get(&position).map(|taught| dot(&taught.sentence, &query.sentence))
    }
}
