//! BM25 over an inverted index. A query costs only the postings of its own terms.

use std::collections::{BTreeMap, HashMap};

use super::terms::{self, Terms};

/// How fast repeats of a term stop counting.
const K1: f32 = 1.2;
/// How much a long document is discounted.
const B: f32 = 0.75;
/// What a filler, or the start of a word, counts beside a whole word.
const WEAK: f32 = 0.5;
/// Among fewer, every word that they hold would look common beside one that they lack.
const FEWEST_DOCUMENTS: usize = 100;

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

    /// One score per document, zero where no term is shared.
    pub fn scores(&self, query: &Terms) -> Vec<f32> {
        let mut scores = vec![0.0; self.documents];
        for (term, rarity) in self.rarities(query, self.documents) {
            self.holders(&term).iter().for_each(|(position, strength)| scores[*position as usize] += rarity * strength);
        }
        scores
    }

    /// From 0 to 1, how much of the query one document explains. Fillers alone explain nothing.
    pub fn share(&self, query: &Terms, document: usize) -> f32 {
        let mut telling = query.iter().filter(|term| !terms::is_filler(term)).peekable();
        let is_held =
            |term: &String| terms::start(term).iter().chain([term]).any(|it| self.strength(document, it) > 0.0);
        if telling.peek().is_some() && !telling.any(is_held) {
            return 0.0;
        }
        let rarities = self.rarities(query, self.documents.max(FEWEST_DOCUMENTS));
        let held: f32 = rarities.iter().map(|(term, rarity)| rarity * self.strength(document, term)).sum();
        (held / rarities.values().sum::<f32>().max(f32::MIN_POSITIVE)).min(1.0)
    }

    /// Zero if the document lacks the term.
    pub fn strength(&self, document: usize, term: &str) -> f32 {
        let holders = self.holders(term);
        holders.binary_search_by_key(&document, |(position, _)| *position as usize).map_or(0.0, |at| holders[at].1)
    }

    /// Sorted, so that sums round the same way in every process.
    fn rarities(&self, query: &Terms, documents: usize) -> BTreeMap<String, f32> {
        let mut weights = BTreeMap::new();
        for term in query {
            let weight = if terms::is_filler(term) { WEAK } else { 1.0 };
            weights.extend(terms::start(term).map(|start| (start, weight * WEAK)));
            weights.insert(term.clone(), weight);
        }
        for (term, weight) in &mut weights {
            let held = self.holders(term).len() as f32;
            *weight *= ((documents as f32 - held + 0.5) / (held + 0.5)).ln_1p();
        }
        weights
    }

    fn holders(&self, term: &str) -> &[(u32, f32)] {
        self.postings.get(term).map_or(&[], Vec::as_slice)
    }
}
