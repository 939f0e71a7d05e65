//! BM25 over an inverted index. A query costs only the postings of its own terms.

use std::collections::{BTreeMap, HashMap};

use super::terms::{self, Terms};

/// BM25's saturation parameter: how fast repeats of a term stop counting.
const K1: f32 = 1.2;
/// BM25's length normalization: how much a long document is discounted.
const B: f32 = 0.75;
/// The weight in a query of a filler word or of a word's prefix. Any other term has the weight 1.
const WEAK_TERM_WEIGHT: f32 = 0.5;
/// [`Bm25::coverage`] assumes at least this many documents. Among fewer, every term that they hold would look common
/// beside a term that they lack.
const MIN_DOCUMENTS: usize = 100;

/// The weighted term counts of one document.
#[derive(Default)]
pub struct Bm25Document {
    counts: HashMap<Box<str>, f32>,
    length: f32,
}

impl Bm25Document {
    /// Counts each term of `text`, and the prefix of each long one, `weight` times.
    pub fn add(&mut self, text: &str, weight: f32) {
        terms::for_each_term(text, |term| {
            for term in terms::prefix(term).into_iter().chain([term.into()]) {
                *self.counts.entry(term.into()).or_default() += weight;
                self.length += weight;
            }
        });
    }
}

/// The index of a list of documents, each of which is identified by its position.
pub struct Bm25 {
    /// For each term, the positions of the documents that hold it, in ascending order, each with its
    /// [`term_score`](Self::term_score).
    postings: HashMap<Box<str>, Vec<(u32, f32)>>,
    documents: usize,
}

impl Bm25 {
    pub fn new(documents: impl IntoIterator<Item = Bm25Document>) -> Self {
        let (mut postings, mut lengths) = (HashMap::<_, Vec<_>>::new(), Vec::new());
        for (position, document) in (0..).zip(documents) {
            lengths.push(document.length);
            for (term, count) in document.counts {
                postings.entry(term).or_default().push((position, count));
            }
        }
        let mean_length = lengths.iter().sum::<f32>() / lengths.len() as f32;
        for list in postings.values_mut() {
            for (position, count) in list.iter_mut() {
                let discount = 1.0 - B + B * lengths[*position as usize] / mean_length;
                *count = *count * (K1 + 1.0) / (*count + K1 * discount);
            }
            list.shrink_to_fit();
        }
        Self { postings, documents: lengths.len() }
    }

    /// Returns the score of each document, which is zero if it shares no term with the query.
    pub fn scores(&self, query: &Terms) -> Vec<f32> {
        let mut scores = vec![0.0; self.documents];
        for (term, idf) in self.idfs(query, self.documents) {
            self.postings_of(&term)
                .iter()
                .for_each(|(position, term_score)| scores[*position as usize] += idf * term_score);
        }
        scores
    }

    /// How much of the query one document explains, from 0 to 1. Sharing only filler words explains nothing, unless the
    /// query has no other words.
    pub fn coverage(&self, query: &Terms, document: usize) -> f32 {
        let mut informative = query.iter().filter(|term| !terms::is_filler(term)).peekable();
        let is_in_document =
            |term: &String| terms::prefix(term).iter().chain([term]).any(|it| self.term_score(document, it) > 0.0);
        if informative.peek().is_some() && !informative.any(is_in_document) {
            return 0.0;
        }
        let idfs = self.idfs(query, self.documents.max(MIN_DOCUMENTS));
        let covered: f32 = idfs.iter().map(|(term, idf)| idf * self.term_score(document, term)).sum();
        (covered / idfs.values().sum::<f32>().max(f32::MIN_POSITIVE)).min(1.0)
    }

    /// The frequency of a term in a document, saturated and normalized for length. It is zero if the document lacks the
    /// term.
    pub fn term_score(&self, document: usize, term: &str) -> f32 {
        let list = self.postings_of(term);
        list.binary_search_by_key(&document, |(position, _)| *position as usize).map_or(0.0, |at| list[at].1)
    }

    /// Returns the weighted inverse document frequency (IDF) of the query's terms and their prefixes. The map is
    /// sorted, so that sums over it round the same way in every process.
    fn idfs(&self, query: &Terms, documents: usize) -> BTreeMap<String, f32> {
        let mut weights = BTreeMap::new();
        for term in query {
            let weight = if terms::is_filler(term) { WEAK_TERM_WEIGHT } else { 1.0 };
            weights.extend(terms::prefix(term).map(|prefix| (prefix, weight * WEAK_TERM_WEIGHT)));
            weights.insert(term.clone(), weight);
        }
        for (term, weight) in &mut weights {
            let document_frequency = self.postings_of(term).len() as f32;
            *weight *= ((documents as f32 - document_frequency + 0.5) / (document_frequency + 0.5)).ln_1p();
        }
        weights
    }

    fn postings_of(&self, term: &str) -> &[(u32, f32)] {
        self.postings.get(term).map_or(&[], Vec::as_slice)
    }
}
