//! BM25 over an inverted index. A query costs only the postings of its own terms.

use std::collections::{BTreeMap, HashMap};

use super::terms;

/// How fast repeats of a term stop counting.
const K1: f32 = 1.2;
/// How much a long document is discounted.
const B: f32 = 0.75;
/// What a filler, or the start of a word, counts beside a whole word.
const WEAK: f32 = 0.5;

/// The weighted term counts of one document.
#[derive(Default)]
pub struct Document {
    counts: HashMap<Box<str>, f32>,
    length: f32,
}

impl Document {
    pub fn add(&mut self, text: &str, weight: f32) {
        terms::each(text, |term| {
            for term in terms::start(term).into_iter().chain([term.into()]) {
                *self.counts.entry(term.into()).or_default() += weight;
                self.length += weight;
            }
        });
    }
}

pub struct Bm25 {
    /// For each term, the documents that hold it, in order, and how strongly.
    postings: HashMap<Box<str>, Vec<(u32, f32)>>,
    documents: usize,
}

pub struct Scores {
    /// One per document, zero where no term is shared.
    pub each: Vec<f32>,
    /// What an average document would score if it held each of the query's terms once.
    pub whole: f32,
}

impl Bm25 {
    pub fn new(documents: impl IntoIterator<Item = Document>) -> Self {
        let (mut postings, mut lengths) = (HashMap::<_, Vec<_>>::new(), Vec::new());
        for (position, document) in (0..).zip(documents) {
            lengths.push(document.length);
            for (term, count) in document.counts {
                postings.entry(term).or_default().push((position, count));
            }
        }
        let mean_length = lengths.iter().sum::<f32>() / lengths.len() as f32;
        for holders in postings.values_mut() {
            for (position, count) in holders.iter_mut() {
                let discount = 1.0 - B + B * lengths[*position as usize] / mean_length;
                *count = *count * (K1 + 1.0) / (*count + K1 * discount);
            }
            holders.shrink_to_fit();
        }
        Self { postings, documents: lengths.len() }
    }

    pub fn scores(&self, query: &terms::Terms) -> Scores {
        // Sorted, so that the sums round the same way in every process.
        let mut weights = BTreeMap::new();
        for term in query {
            let weight = if terms::is_filler(term) { WEAK } else { 1.0 };
            weights.extend(terms::start(term).map(|start| (start, weight * WEAK)));
            weights.insert(term.clone(), weight);
        }
        let mut scores = Scores { each: vec![0.0; self.documents], whole: 0.0 };
        for (term, weight) in weights {
            let holders = self.holders(&term);
            let held = holders.len() as f32;
            let rarity = weight * ((self.documents as f32 - held + 0.5) / (held + 0.5)).ln_1p();
            scores.whole += rarity;
            holders.iter().for_each(|(position, strength)| scores.each[*position as usize] += rarity * strength);
        }
        scores
    }

    pub fn holds(&self, document: usize, term: &str) -> bool {
        self.holders(term).binary_search_by_key(&document, |(position, _)| *position as usize).is_ok()
    }

    fn holders(&self, term: &str) -> &[(u32, f32)] {
        self.postings.get(term).map_or(&[], Vec::as_slice)
    }
}
