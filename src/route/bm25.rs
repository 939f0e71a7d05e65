//! BM25 over an inverted index. A query costs only the postings of its own terms.

use std::collections::{BTreeMap, HashMap};

use super::terms::{self, Terms};

/// BM25's saturation parameter: how fast repeats of a term stop counting.
const K1: f32 = 1.2;
/// BM25's length normalization: how much a long document is discounted.
const B: f32 = 0.75;
/// The weight in a query of a filler word or of a word's prefix. Any other term has the weight 1.
const WEAK_TERM_WEIGHT: f32 = 0.5;
/// [`TermMatches::coverage`] assumes at least this many documents. Among fewer, every term that they hold would look common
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

    /// The same for a user's request. A term that it repeats counts once. Its long numbers are left out: they say nothing
    /// about a skill, and another user could otherwise find them by watching the scores.
    pub fn add_request(&mut self, text: &str, weight: f32) {
        let mut own = Self::default();
        own.add(text, weight);
        for term in own.counts.into_keys().filter(|term| term.chars().filter(|it| it.is_numeric()).count() < 3) {
            *self.counts.entry(term).or_default() += weight;
            self.length += weight;
        }
    }
}

/// The index of a list of documents, each of which is identified by its position.
pub struct Bm25 {
    /// For each term, the positions of the documents that hold it, in ascending order, each with the term's count.
    postings: HashMap<Box<str>, Vec<Posting>>,
    lengths: Vec<f32>,
    total_length: f32,
}

type Posting = (u32, f32);

/// How the terms of one query occur in the documents.
pub struct TermMatches {
    /// The terms and their prefixes are sorted, so that sums over them round the same way in every process.
    terms: Vec<TermMatch>,
    documents: usize,
}

struct TermMatch {
    weight: f32,
    is_informative: bool,
    /// Each has the term's frequency in the document, saturated and normalized for length.
    postings: Vec<Posting>,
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
        postings.values_mut().for_each(Vec::shrink_to_fit);
        Self { postings, total_length: lengths.iter().sum(), lengths }
    }

    /// Looks up the terms of a query. `more` is an index with as many documents, each of which counts as more text of
    /// the one at its position.
    pub fn find(&self, query: &Terms, more: Option<&Self>) -> TermMatches {
        let mut weights = BTreeMap::new();
        for term in query {
            let is_informative = !terms::is_filler(term);
            let weight = if is_informative { 1.0 } else { WEAK_TERM_WEIGHT };
            weights.extend(terms::prefix(term).map(|prefix| (prefix, (weight * WEAK_TERM_WEIGHT, is_informative))));
            weights.insert(term.clone(), (weight, is_informative));
        }
        let parts = || [self].into_iter().chain(more);
        let mean_length = parts().map(|part| part.total_length).sum::<f32>() / self.lengths.len() as f32;
        let term_match = |(term, (weight, is_informative)): (String, _)| {
            let mut postings = Vec::from_iter(parts().flat_map(|part| part.postings_of(&term)).copied());
            postings.sort_by_key(|(position, _)| *position);
            postings.dedup_by(|later, first| (later.0 == first.0).then(|| first.1 += later.1).is_some());
            for (position, count) in &mut postings {
                let length: f32 = parts().map(|part| part.lengths[*position as usize]).sum();
                *count = *count * (K1 + 1.0) / (*count + K1 * (1.0 - B + B * length / mean_length));
            }
            TermMatch { weight, is_informative, postings }
        };
        TermMatches { terms: weights.into_iter().map(term_match).collect(), documents: self.lengths.len() }
    }

    pub fn has(&self, document: usize, term: &str) -> bool {
        value_in(self.postings_of(term), document) > 0.0
    }

    fn postings_of(&self, term: &str) -> &[Posting] {
        self.postings.get(term).map_or(&[], Vec::as_slice)
    }
}

impl TermMatches {
    /// Returns the score of each document, which is zero if it shares no term with the query.
    pub fn scores(&self) -> Vec<f32> {
        let mut scores = vec![0.0; self.documents];
        for term in &self.terms {
            let idf = term.idf(self.documents);
            term.postings.iter().for_each(|(position, frequency)| scores[*position as usize] += idf * frequency);
        }
        scores
    }

    /// How much of the query one document explains, from 0 to 1. Sharing only filler words explains nothing, unless the
    /// query has no other words.
    pub fn coverage(&self, document: usize) -> f32 {
        let mut informative = self.terms.iter().filter(|term| term.is_informative).peekable();
        if informative.peek().is_some() && !informative.any(|term| value_in(&term.postings, document) > 0.0) {
            return 0.0;
        }
        let covered =
            |term: &TermMatch| term.idf(self.documents.max(MIN_DOCUMENTS)) * value_in(&term.postings, document);
        (self.terms.iter().map(covered).sum::<f32>() / self.weight()).min(1.0)
    }

    /// How much there is in the query to explain. A rare word weighs about 5, and the result is never zero.
    pub fn weight(&self) -> f32 {
        self.terms.iter().map(|term| term.idf(self.documents.max(MIN_DOCUMENTS))).sum::<f32>().max(f32::MIN_POSITIVE)
    }
}

impl TermMatch {
    /// The term's weight, times its inverse document frequency (IDF) among this many documents.
    fn idf(&self, documents: usize) -> f32 {
        let document_frequency = self.postings.len() as f32;
        self.weight * ((documents as f32 - document_frequency + 0.5) / (document_frequency + 0.5)).ln_1p()
    }
}

/// The number in a document's posting, or zero if it has none.
fn value_in(postings: &[Posting], document: usize) -> f32 {
    postings.binary_search_by_key(&document, |(position, _)| *position as usize).map_or(0.0, |at| postings[at].1)
}
