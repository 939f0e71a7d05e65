//! BM25 over an inverted index. A query costs only the postings of its own terms.

use std::collections::{BTreeSet, HashMap};

use super::terms;

/// How fast repeats of a term stop counting.
const K1: f32 = 1.2;
/// How much a long document is discounted.
const B: f32 = 0.75;

/// The weighted term counts of one document.
#[derive(Default)]
pub struct Document {
    counts: HashMap<Box<str>, f32>,
    length: f32,
}

impl Document {
    pub fn add(&mut self, text: &str, weight: f32) {
        terms::each(text, |term| {
            *self.counts.entry(term.into()).or_default() += weight;
            self.length += weight;
        });
    }
}

pub struct Bm25 {
    /// For each term, the documents that hold it and what it adds to their scores.
    postings: HashMap<Box<str>, Vec<(usize, f32)>>,
    documents: usize,
}

impl Bm25 {
    pub fn new(documents: impl IntoIterator<Item = Document>) -> Self {
        let (mut postings, mut lengths) = (HashMap::<_, Vec<_>>::new(), Vec::new());
        for (position, document) in documents.into_iter().enumerate() {
            lengths.push(document.length);
            for (term, count) in document.counts {
                postings.entry(term).or_default().push((position, count));
            }
        }
        let documents = lengths.len() as f32;
        let mean_length = lengths.iter().sum::<f32>() / documents;
        for holders in postings.values_mut() {
            let held = holders.len() as f32;
            let rarity = ((documents - held + 0.5) / (held + 0.5)).ln_1p();
            for (position, count) in holders.iter_mut() {
                let discount = 1.0 - B + B * lengths[*position] / mean_length;
                *count = rarity * *count * (K1 + 1.0) / (*count + K1 * discount);
            }
            holders.shrink_to_fit();
        }
        Self { postings, documents: lengths.len() }
    }

    /// One score per document, zero where no term is shared.
    pub fn scores(&self, query: &str) -> Vec<f32> {
        // Sorted, so that the sums round the same way in every process.
        let mut known = BTreeSet::new();
        terms::each(query, |term| known.extend(self.postings.get_key_value(term).map(|(term, _)| term)));
        let mut scores = vec![0.0; self.documents];
        for (position, score) in known.into_iter().flat_map(|term| &self.postings[term]) {
            scores[*position] += score;
        }
        scores
    }
}
