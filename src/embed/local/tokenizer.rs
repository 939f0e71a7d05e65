//! Turns a text into a model's token ids.
//!
//! The `tokenizers` crate does everything except search a Unigram vocabulary, because its trie of a multilingual
//! vocabulary takes more memory than the rest of the gateway. Text that spells a special token, such as `<s>`, is
//! treated as ordinary text.

use std::collections::HashMap;

use anyhow::{Result, anyhow, bail};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokenizers::{
    Encoding, Model, ModelWrapper, NormalizerWrapper, OffsetReferential, OffsetType, PostProcessor,
    PostProcessorWrapper, PreTokenizedString, PreTokenizerWrapper,
    tokenizer::{Normalizer, PreTokenizer},
};

/// How far the log probability of an unknown character is below that of the rarest piece, as in SentencePiece.
const UNKNOWN_PENALTY: f64 = 10.0;

pub struct Tokenizer {
    normalizer: Option<NormalizerWrapper>,
    pre_tokenizer: Option<PreTokenizerWrapper>,
    vocabulary: Vocabulary,
    /// The tokens that open and close every text.
    delimiters: [u32; 2],
    max_tokens: usize,
    lowercase: bool,
}

enum Vocabulary {
    Unigram(Unigram),
    Other(Box<ModelWrapper>),
}

/// A SentencePiece vocabulary, in which each piece of a word has a probability.
struct Unigram {
    ids: HashMap<Box<str>, u32>,
    /// The log probability of each piece, indexed by its id.
    scores: Vec<f64>,
    /// The id and the log probability of a character that no piece covers.
    unknown: (u32, f64),
    max_piece_bytes: usize,
}

/// The parts of `tokenizer.json` that are used.
#[derive(Deserialize)]
struct TokenizerFile<'a> {
    normalizer: Option<NormalizerWrapper>,
    pre_tokenizer: Option<PreTokenizerWrapper>,
    post_processor: PostProcessorWrapper,
    #[serde(borrow)]
    model: &'a RawValue,
}

/// The `model` field of `tokenizer.json`, when the vocabulary is a Unigram one.
#[derive(Deserialize)]
struct UnigramFile {
    unk_id: u32,
    vocab: Vec<(Box<str>, f64)>,
}

impl Tokenizer {
    pub fn new(json: &str, max_tokens: usize, lowercase: bool) -> Result<Self> {
        let TokenizerFile { normalizer, pre_tokenizer, post_processor, model } = serde_json::from_str(json)?;
        let empty = post_processor.process(Encoding::default(), None, true).map_err(|error| anyhow!(error))?;
        let &[first, last] = empty.get_ids() else { bail!("it does not put one token on each side of a text") };
        let vocabulary = match serde_json::from_str(model.get()) {
            Ok(file) => Vocabulary::Unigram(Unigram::new(file)),
            Err(_) => Vocabulary::Other(serde_json::from_str(model.get())?),
        };
        Ok(Self { normalizer, pre_tokenizer, vocabulary, delimiters: [first, last], max_tokens, lowercase })
    }

    /// Returns the ids of a text between the two delimiters, cut to the model's limit.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = vec![self.delimiters[0]];
        let text = if self.lowercase { text.trim().to_lowercase() } else { text.trim().into() };
        self.push_ids(text, &mut ids).map_err(|error| anyhow!(error))?;
        ids.truncate(self.max_tokens.saturating_sub(1));
        ids.push(self.delimiters[1]);
        Ok(ids)
    }

    /// The weight of a token in [`Vector::words`](crate::embed::Vector::words). Only a Unigram vocabulary knows which
    /// tokens are rare; in any other they all count alike.
    pub fn rarity(&self, id: u32) -> f32 {
        match &self.vocabulary {
            _ if self.delimiters.contains(&id) => 0.0,
            Vocabulary::Unigram(unigram) => unigram.scores.get(id as usize).map_or(0.0, |score| -*score as f32),
            Vocabulary::Other(_) => 1.0,
        }
    }

    fn push_ids(&self, text: String, ids: &mut Vec<u32>) -> tokenizers::Result<()> {
        let mut words = PreTokenizedString::from(text);
        words.normalize(|text| self.normalizer.iter().try_for_each(|normalizer| normalizer.normalize(text)))?;
        self.pre_tokenizer.iter().try_for_each(|splitter| splitter.pre_tokenize(&mut words))?;
        for (word, ..) in words.get_splits(OffsetReferential::Normalized, OffsetType::None) {
            match &self.vocabulary {
                Vocabulary::Unigram(unigram) => ids.extend(unigram.split(word)),
                Vocabulary::Other(model) => ids.extend(model.tokenize(word)?.iter().map(|token| token.id)),
            }
        }
        Ok(())
    }
}

impl Unigram {
    fn new(UnigramFile { unk_id, vocab }: UnigramFile) -> Self {
        let scores: Vec<_> = vocab.iter().map(|(_, score)| *score).collect();
        Self {
            unknown: (unk_id, scores.iter().copied().fold(0.0, f64::min) - UNKNOWN_PENALTY),
            max_piece_bytes: vocab.iter().map(|(piece, _)| piece.len()).fold(4, usize::max),
            ids: vocab.into_iter().map(|(piece, _)| piece).zip(0..).collect(),
            scores,
        }
    }

    /// Finds the likeliest way to spell `word` in pieces, with the Viterbi algorithm.
    fn split(&self, word: &str) -> Vec<u32> {
        // Each prefix has the score of its best spelling, the id of that spelling's last piece, and where it starts.
        let mut best = vec![(f64::NEG_INFINITY, 0, 0); word.len() + 1];
        best[0].0 = 0.0;
        for (start, _) in word.char_indices() {
            let ends = word[start..].char_indices().map(|(at, character)| start + at + character.len_utf8());
            for (nth, end) in ends.take_while(|end| end - start <= self.max_piece_bytes).enumerate() {
                let known = self.ids.get(&word[start..end]).map(|id| (*id, self.scores[*id as usize]));
                if let Some((id, score)) = known.or((nth == 0).then_some(self.unknown))
                    && best[start].0 + score > best[end].0
                {
                    best[end] = (best[start].0 + score, id, start);
                }
            }
        }
        let ends = std::iter::successors(Some(word.len()), |end| Some(best[*end].2)).take_while(|end| *end > 0);
        let mut ids: Vec<_> = ends.map(|end| best[end].1).collect();
        ids.dedup_by(|a, b| a == b && *a == self.unknown.0);
        ids.reverse();
        ids
    }
}
