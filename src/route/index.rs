//! The three stages over one set of skills: recall, rules and the decision.
//!
//! The same skills and query give the same answer on every replica.

use std::sync::Arc;

use serde::Serialize;
use tokio::sync::SetOnce;
use utoipa::ToSchema;

use super::{
    MAX_QUERY_CHARS,
    lexical::{self, Lexicon},
    semantic::Meaning,
    terms::{self, Terms},
};
use crate::{embed::Vector, skill::Skill, text::clip};

/// The share of BM25 in a hybrid rank, and in a hybrid confidence.
const LEXICAL_RANK: f32 = 0.33;
const LEXICAL_CONFIDENCE: f32 = 0.25;
/// BM25 is scaled by its best score plus that of this many rare terms, so that the best of weak matches stays weak.
const DAMPING: f32 = 4.0;
/// What a trigger keyword adds to both.
const KEYWORD: f32 = 0.2;
/// Negative examples are weighed for this many more skills than were asked for.
const SHORTLIST: usize = 16;
/// A negative example counts from this likeness on: in words, and in meaning.
const NEAR: [f32; 2] = [0.35, 0.5];
/// The default threshold, at its lowest and its highest. Scenes bring every request nearer to a skill, and among more
/// skills one is nearer by chance, so it rises up to `SCENES` of the best skill and a `CROWD` of skills.
const HYBRID_THRESHOLD: [f32; 2] = [0.22, 0.425];
const LEXICAL_THRESHOLD: [f32; 2] = [0.07, 0.16];
const SCENES: usize = 5;
const CROWD: f32 = 150.0;
/// Scores are shown to four places, and one must pass as its own threshold.
const ROUNDING: f32 = 6e-5;

pub type Keep<'a> = &'a (dyn Fn(&Skill) -> bool + Sync);

#[derive(Clone, Copy)]
pub struct Ask<'a> {
    pub query: &'a str,
    pub limit: usize,
    /// `None` for the default, and 0 for no gate.
    pub threshold: Option<f32>,
    /// The rules.
    pub keep: Keep<'a>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, ToSchema, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[schema(as = RoutingMode)]
pub enum Mode {
    Hybrid,
    Lexical,
}

pub struct Routed {
    pub mode: Mode,
    /// Best first. Empty when the decision is `unknown`.
    pub candidates: Vec<Candidate>,
    /// The best score, also when it was too low, and what it had to reach.
    pub score: f32,
    pub threshold: f32,
}

pub struct Candidate {
    pub skill: Arc<Skill>,
    pub score: f32,
    pub reason: String,
}

pub struct Index {
    /// Sorted by name, which breaks ties.
    pub skills: Vec<Arc<Skill>>,
    lexicon: Lexicon,
    /// One per skill, once they are embedded.
    pub meanings: SetOnce<Vec<Meaning>>,
}

struct Ranked {
    position: usize,
    rank: f32,
    /// What is left of its scores after its negative examples.
    factor: f32,
}

impl Index {
    pub fn new(skills: impl IntoIterator<Item = Arc<Skill>>) -> Self {
        let mut skills: Vec<_> = skills.into_iter().collect();
        skills.sort_by(|a, b| a.name.cmp(&b.name));
        Self { lexicon: Lexicon::new(&skills), skills, meanings: SetOnce::new() }
    }

    pub fn route(&self, ask: &Ask, vector: Option<&Vector>) -> Routed {
        let query = &*clip(ask.query.trim(), MAX_QUERY_CHARS + 1);
        let (terms, semantic) = (terms::of(query), self.meanings.get().zip(vector));
        let (words, triggered) = (self.lexicon.bm25.scores(&terms), self.lexicon.triggered(&terms));
        let is_named = |position: usize| {
            [&self.skills[position].name, &self.skills[position].tool_name].map(|it| it == query).contains(&true)
        };
        let bonus = |position| match triggered.contains_key(&position) {
            _ if is_named(position) => 1.0,
            true => KEYWORD,
            false => 0.0,
        };

        let is_open = semantic.is_some() || ask.threshold == Some(0.0);
        let is_possible = |position: &usize| is_open || words[*position] > 0.0 || is_named(*position);
        let kept: Vec<_> =
            (0..self.skills.len()).filter(is_possible).filter(|at| (ask.keep)(&self.skills[*at])).collect();
        let best_words = kept.iter().map(|position| words[*position]).fold(0.0, f32::max);
        let scale = best_words + DAMPING * (self.skills.len().max(2) as f32).ln();
        let rank = |position: usize| {
            let lexical = words[position] / scale;
            let rank = semantic.map_or(lexical, |(meanings, vector)| {
                (1.0 - LEXICAL_RANK) * meanings[position].similarity(vector).max(0.0) + LEXICAL_RANK * lexical
            });
            Ranked { position, rank: rank + bonus(position), factor: 1.0 }
        };
        let mut ranked: Vec<_> = kept.into_iter().map(rank).collect();
        keep_best(&mut ranked, ask.limit.saturating_add(SHORTLIST));
        for one in ranked.iter_mut().filter(|one| !is_named(one.position)) {
            one.factor = self.after_negatives(one.position, &terms, vector);
            one.rank *= one.factor;
        }
        keep_best(&mut ranked, ask.limit);

        let (mode, [low, high]) =
            semantic.map_or((Mode::Lexical, LEXICAL_THRESHOLD), |_| (Mode::Hybrid, HYBRID_THRESHOLD));
        let scenes = ranked.first().map_or(0, |best| self.skills[best.position].applicable_scenes.len());
        let crowding = ((self.skills.len().max(1) as f32).ln() / CROWD.ln()).min(1.0);
        let threshold =
            ask.threshold.unwrap_or(low + (high - low) * crowding * scenes.min(SCENES) as f32 / SCENES as f32);
        // A rank only compares skills. Whether the best fits at all depends on how much of the query it explains.
        let score = ranked.first().map_or(0.0, |best| {
            let lexical = self.lexicon.bm25.share(&terms, best.position);
            let confidence = semantic.map_or(lexical, |(meanings, vector)| {
                (1.0 - LEXICAL_CONFIDENCE) * meanings[best.position].cosine(vector) + LEXICAL_CONFIDENCE * lexical
            });
            (confidence + bonus(best.position)).clamp(0.0, 1.0) * best.factor
        });

        let candidate = |one: &Ranked| {
            let (mut shared, position) = (self.lexicon.shared_words(query, one.position), one.position);
            shared.truncate(6);
            let reasons = [
                is_named(position).then(|| "the query is its name".into()),
                triggered.get(&position).map(|keyword| format!("has the trigger keyword \"{keyword}\"")),
                (!shared.is_empty()).then(|| format!("shares \"{}\"", shared.join("\", \""))),
                semantic.map(|(meanings, vector)| format!("meaning {:.2} alike", meanings[position].cosine(vector))),
                (one.factor < 1.0).then(|| "pushed down by a negative example".into()),
            ];
            let reason = reasons.into_iter().flatten().reduce(|all: String, one| format!("{all}; {one}"));
            let faint = if words[position] > 0.0 { "shares common words or parts of words" } else { "shares no word" };
            Candidate {
                skill: self.skills[position].clone(),
                score: score * one.rank / ranked[0].rank.max(f32::MIN_POSITIVE),
                reason: reason.unwrap_or(faint.into()),
            }
        };
        let candidates =
            if score + ROUNDING >= threshold { ranked.iter().map(candidate).collect() } else { Vec::new() };
        Routed { mode, candidates, score, threshold }
    }

    /// Below 1 when the query is nearer to one of the skill's negative examples than to anything that it is for.
    fn after_negatives(&self, position: usize, query: &Terms, vector: Option<&Vector>) -> f32 {
        let skill = &self.skills[position];
        if skill.negative_examples.is_empty() {
            return 1.0;
        }
        let positive = skill.applicable_scenes.iter().chain([&skill.description]);
        let in_words = [lexical::overlap(query, &skill.negative_examples), lexical::overlap(query, positive)];
        let in_meaning = self.meanings.get().zip(vector).map(|(meanings, vector)| meanings[position].nearest(vector));
        let leads = [in_words, in_meaning.unwrap_or_default()].into_iter().zip(NEAR);
        let lead =
            leads.filter(|([negative, _], near)| negative >= near).map(|([negative, positive], _)| negative - positive);
        (1.0 - 2.0 * lead.fold(0.0, f32::max)).max(0.05)
    }
}

fn keep_best(ranked: &mut Vec<Ranked>, count: usize) {
    let order = |a: &Ranked, b: &Ranked| b.rank.total_cmp(&a.rank).then(a.position.cmp(&b.position));
    if ranked.len() > count {
        ranked.select_nth_unstable_by(count, order);
        ranked.truncate(count);
    }
    ranked.sort_unstable_by(order);
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::{schema::Parameters, skill::Run};

    fn skill(name: &str, description: &str, properties: Value) -> Skill {
        let (parameters, _) = Parameters::compile(json!({"type": "object", "properties": properties})).unwrap();
        Skill::new(name, description, parameters, Run::Builtin)
    }

    fn shop() -> Index {
        let mut stock = skill("inventory:query:stock", "Live stock of one product.", json!({}));
        stock.applicable_scenes = vec!["还有货吗".into()];
        stock.negative_examples = vec!["How much is it?".into()];
        let mut price = skill("price", "查询商品的价格", json!({"currency": {"enum": ["euro", "yuan"]}}));
        price.trigger_keywords = vec!["多少钱".into()];
        let lines = json!({"type": "array", "items": {"properties": {"reason": {"description": "Such as damage"}}}});
        let secret = json!({"type": "string", "default": "", "description": "ledger", "x-hidden": true});
        let refund = skill("refundOrder", "Pays back a product.", json!({"lines": lines, "book": secret}));
        Index::new([stock, price, refund].map(Arc::new))
    }

    fn search(index: &Index, query: &str, limit: usize, keep: Keep) -> Vec<String> {
        let routed = index.route(&Ask { query, limit, threshold: Some(0.01), keep }, None);
        routed.candidates.iter().map(|found| found.skill.name.clone()).collect()
    }

    #[test]
    fn finds_a_skill_by_each_of_its_fields() {
        let index = shop();
        for (query, expected) in [
            ("refunding my orders", "refundOrder"),
            ("这双鞋还有货吗", "inventory:query:stock"),
            ("这个多少钱", "price"),
            ("价格", "price"),
            ("in Euros", "price"),
            ("damaged", "refundOrder"),
        ] {
            assert_eq!(search(&index, query, 5, &|_| true), [expected], "{query}");
        }
    }

    #[test]
    fn hidden_parameters_negative_examples_and_empty_queries_match_nothing() {
        for query in ["ledger", "how much", "", " ?! ", "the"] {
            assert!(search(&shop(), query, 5, &|_| true).is_empty(), "{query}");
        }
        assert!(search(&Index::new([]), "stock", 5, &|_| true).is_empty());
    }

    #[test]
    fn filters_before_the_cut_and_breaks_ties_by_name() {
        let index = Index::new(["mail_3", "mail_1", "mail_2"].map(|name| Arc::new(skill(name, "Sends.", json!({})))));
        assert_eq!(search(&index, "send", 2, &|_| true), ["mail_1", "mail_2"]);
        assert_eq!(search(&index, "send", 2, &|skill| skill.name != "mail_1"), ["mail_2", "mail_3"]);
    }

    #[test]
    fn an_exact_name_comes_first() {
        let skills = [skill("log", "Writes a line to a file.", json!({})), skill("log_log", "Logs logs.", json!({}))];
        assert_eq!(search(&Index::new(skills.map(Arc::new)), "log", 1, &|_| true), ["log"]);
    }

    #[test]
    fn a_long_query_is_cut() {
        let padding = "the ".repeat(MAX_QUERY_CHARS);
        assert_eq!(search(&shop(), &format!("price {padding} refund"), 5, &|_| true), ["price"]);
    }
}
