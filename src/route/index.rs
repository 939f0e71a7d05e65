//! Ranks one set of skills for a query, in three stages.
//!
//! Recall scores each skill by its words and its embedding. The rules remove the skills that the request may not have.
//! The decision returns the best skills, or none if even the best is below the threshold. The same skills and query
//! give the same answer on every replica.

use std::sync::Arc;

use serde::Serialize;
use tokio::sync::SetOnce;
use utoipa::ToSchema;

use super::{
    MAX_QUERY_CHARS,
    lexical::{self, LexicalIndex},
    semantic::SkillEmbedding,
    terms::{self, Terms},
};
use crate::{embed::Vector, skill::Skill, text::clip};

/// The weight of BM25 in a hybrid rank. The embeddings have the rest.
const LEXICAL_RANK_WEIGHT: f32 = 0.33;
/// The weight of BM25 in a hybrid confidence, which is the score that is compared with the threshold.
const LEXICAL_CONFIDENCE_WEIGHT: f32 = 0.25;
/// BM25 scores are divided by the best of them plus the score of this many rare terms, so that the best of several weak
/// matches stays weak.
const DAMPING_TERMS: f32 = 4.0;
/// What a trigger keyword in the query adds to a skill's rank and to its confidence.
const KEYWORD_BONUS: f32 = 0.2;
/// Negative examples are checked for this many more skills than were asked for, since they can change the order.
const EXTRA_SHORTLIST: usize = 16;
/// A negative example counts when its terms are at least this similar to the query's.
const MIN_NEGATIVE_TERM_SIMILARITY: f32 = 0.35;
/// A negative example also counts when its embedding has at least this cosine with the query's.
const MIN_NEGATIVE_COSINE: f32 = 0.5;
/// The default threshold in each mode, at its lowest and its highest. See [`SkillIndex::default_threshold`].
const HYBRID_THRESHOLD: [f32; 2] = [0.22, 0.425];
const LEXICAL_THRESHOLD: [f32; 2] = [0.07, 0.16];
/// The default threshold is highest when the best skill has this many scenes, and the index this many skills.
const SCENES_AT_MAX_THRESHOLD: usize = 5;
const SKILLS_AT_MAX_THRESHOLD: f32 = 150.0;
/// Scores are shown rounded to four places. This margin lets a skill pass when its shown score is sent as the
/// threshold.
const ROUNDING_MARGIN: f32 = 6e-5;

/// Says whether a skill may be a candidate.
pub type SkillFilter<'a> = &'a (dyn Fn(&Skill) -> bool + Sync);

/// A request to rank skills.
#[derive(Clone, Copy)]
pub struct RouteQuery<'a> {
    /// What the user wants, in their own words.
    pub query: &'a str,
    /// The most candidates to return.
    pub limit: usize,
    /// The score that the best skill must reach. `None` selects the default, and with 0 any score is enough.
    pub threshold: Option<f32>,
    /// Applies the caller's rights and the request's rules. It runs before the list is cut to `limit`.
    pub filter: SkillFilter<'a>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, ToSchema, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[schema(as = RoutingMode)]
pub enum Mode {
    Hybrid,
    Lexical,
}

/// The router's answer to one query.
pub struct RouteResult {
    pub mode: Mode,
    /// The skills that fit, best first. There are none when the decision is `unknown`.
    pub candidates: Vec<RouteCandidate>,
    /// The score of the best skill, even when it was too low.
    pub score: f32,
    /// The score that the best skill had to reach.
    pub threshold: f32,
}

pub struct RouteCandidate {
    pub skill: Arc<Skill>,
    pub score: f32,
    /// Why the skill was chosen, in words for a person.
    pub reason: String,
    /// Whether one of its negative examples has lowered its score.
    pub is_pushed_down: bool,
}

/// A set of skills, prepared for ranking. The other fields refer to a skill by its position in `skills`.
pub struct SkillIndex {
    /// The skills are sorted by name, which breaks ties between equal ranks.
    pub skills: Vec<Arc<Skill>>,
    lexical: LexicalIndex,
    /// The embedding of each skill. Routing is lexical until they are set.
    pub embeddings: SetOnce<Vec<SkillEmbedding>>,
}

struct RankedSkill {
    position: usize,
    rank: f32,
    /// The factor by which the skill's negative examples lower its rank and its confidence. It is 1 if none applies.
    negative_factor: f32,
}

impl SkillIndex {
    pub fn new(skills: impl IntoIterator<Item = Arc<Skill>>) -> Self {
        let mut skills: Vec<_> = skills.into_iter().collect();
        skills.sort_by(|a, b| a.name.cmp(&b.name));
        Self { lexical: LexicalIndex::new(&skills), skills, embeddings: SetOnce::new() }
    }

    /// Ranks the skills. The ranking is hybrid if both the query's `vector` and the skills' embeddings are there.
    pub fn route(&self, request: &RouteQuery, vector: Option<&Vector>) -> RouteResult {
        // `clip` counts its own ellipsis, hence the one more.
        let query = &*clip(request.query.trim(), MAX_QUERY_CHARS + 1);
        let (terms, semantic) = (terms::of(query), self.embeddings.get().zip(vector));
        let (bm25_scores, triggered) = (self.lexical.bm25.scores(&terms), self.lexical.triggered(&terms));
        let is_named = |position: usize| {
            [&self.skills[position].name, &self.skills[position].tool_name].map(|it| it == query).contains(&true)
        };
        let bonus = |position| match triggered.contains_key(&position) {
            _ if is_named(position) => 1.0,
            true => KEYWORD_BONUS,
            false => 0.0,
        };

        // Lexical routing considers only the skills that share a term with the query, unless any score is enough.
        let considers_all = semantic.is_some() || request.threshold == Some(0.0);
        let is_recalled = |position: &usize| considers_all || bm25_scores[*position] > 0.0 || is_named(*position);
        let kept: Vec<_> =
            (0..self.skills.len()).filter(is_recalled).filter(|at| (request.filter)(&self.skills[*at])).collect();
        let best_bm25 = kept.iter().map(|position| bm25_scores[*position]).fold(0.0, f32::max);
        let scale = best_bm25 + DAMPING_TERMS * (self.skills.len().max(2) as f32).ln();
        let rank = |position: usize| {
            let lexical = bm25_scores[position] / scale;
            let rank = semantic.map_or(lexical, |(embeddings, vector)| {
                (1.0 - LEXICAL_RANK_WEIGHT) * embeddings[position].similarity(vector).max(0.0)
                    + LEXICAL_RANK_WEIGHT * lexical
            });
            RankedSkill { position, rank: rank + bonus(position), negative_factor: 1.0 }
        };
        let mut ranked: Vec<_> = kept.into_iter().map(rank).collect();
        keep_best(&mut ranked, request.limit.saturating_add(EXTRA_SHORTLIST));
        for entry in ranked.iter_mut().filter(|entry| !is_named(entry.position)) {
            entry.negative_factor = self.negative_example_factor(entry.position, &terms, vector);
            entry.rank *= entry.negative_factor;
        }
        keep_best(&mut ranked, request.limit);

        let mode = if semantic.is_some() { Mode::Hybrid } else { Mode::Lexical };
        let scenes = ranked.first().map_or(0, |best| self.skills[best.position].applicable_scenes.len());
        let threshold = request.threshold.unwrap_or(self.default_threshold(mode, scenes));
        // A rank only compares skills. Whether the best fits at all depends on how much of the query it explains.
        let score = ranked.first().map_or(0.0, |best| {
            let lexical = self.lexical.bm25.coverage(&terms, best.position);
            let confidence = semantic.map_or(lexical, |(embeddings, vector)| {
                (1.0 - LEXICAL_CONFIDENCE_WEIGHT) * embeddings[best.position].cosine(vector)
                    + LEXICAL_CONFIDENCE_WEIGHT * lexical
            });
            (confidence + bonus(best.position)).clamp(0.0, 1.0) * best.negative_factor
        });

        let candidate = |entry: &RankedSkill| {
            let (mut shared, position) = (self.lexical.shared_words(query, entry.position), entry.position);
            shared.truncate(6);
            let reasons = [
                is_named(position).then(|| "the query is its name".into()),
                triggered.get(&position).map(|keyword| format!("has the trigger keyword \"{keyword}\"")),
                (!shared.is_empty()).then(|| format!("shares \"{}\"", shared.join("\", \""))),
                semantic
                    .map(|(embeddings, vector)| format!("meaning {:.2} alike", embeddings[position].cosine(vector))),
                (entry.negative_factor < 1.0).then(|| "pushed down by a negative example".into()),
            ];
            let reason = reasons.into_iter().flatten().reduce(|all: String, one| format!("{all}; {one}"));
            let fallback_reason =
                if bm25_scores[position] > 0.0 { "shares common words or parts of words" } else { "shares no word" };
            RouteCandidate {
                skill: self.skills[position].clone(),
                score: score * entry.rank / ranked[0].rank.max(f32::MIN_POSITIVE),
                reason: reason.unwrap_or(fallback_reason.into()),
                is_pushed_down: entry.negative_factor < 1.0,
            }
        };
        let candidates =
            if score + ROUNDING_MARGIN >= threshold { ranked.iter().map(candidate).collect() } else { Vec::new() };
        RouteResult { mode, candidates, score, threshold }
    }

    /// The threshold for a best skill that has this many `scenes`. It rises with the scenes, because they bring every
    /// request nearer to a skill, and with the size of the index, because among more skills one is nearer by chance.
    fn default_threshold(&self, mode: Mode, scenes: usize) -> f32 {
        let [low, high] = match mode {
            Mode::Hybrid => HYBRID_THRESHOLD,
            Mode::Lexical => LEXICAL_THRESHOLD,
        };
        let size_factor = ((self.skills.len().max(1) as f32).ln() / SKILLS_AT_MAX_THRESHOLD.ln()).min(1.0);
        low + (high - low) * size_factor * scenes.min(SCENES_AT_MAX_THRESHOLD) as f32 / SCENES_AT_MAX_THRESHOLD as f32
    }

    /// Returns a factor below 1 when the query is nearer to one of the skill's negative examples than to its
    /// description or any of its scenes.
    fn negative_example_factor(&self, position: usize, query: &Terms, vector: Option<&Vector>) -> f32 {
        let skill = &self.skills[position];
        if skill.negative_examples.is_empty() {
            return 1.0;
        }
        let positive = skill.applicable_scenes.iter().chain([&skill.description]);
        let by_terms = [
            lexical::max_term_similarity(query, &skill.negative_examples),
            lexical::max_term_similarity(query, positive),
        ];
        let by_embedding =
            self.embeddings.get().zip(vector).map(|(embeddings, vector)| embeddings[position].nearest(vector));
        let margins =
            [(by_terms, MIN_NEGATIVE_TERM_SIMILARITY), (by_embedding.unwrap_or_default(), MIN_NEGATIVE_COSINE)]
                .into_iter()
                .filter(|([negative, _], minimum)| negative >= minimum)
                .map(|([negative, positive], _)| negative - positive);
        (1.0 - 2.0 * margins.fold(0.0, f32::max)).max(0.05)
    }
}

/// Keeps the `count` highest ranks, sorted with the best first.
fn keep_best(ranked: &mut Vec<RankedSkill>, count: usize) {
    let order = |a: &RankedSkill, b: &RankedSkill| b.rank.total_cmp(&a.rank).then(a.position.cmp(&b.position));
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

    fn shop() -> SkillIndex {
        let mut stock = skill("inventory:query:stock", "Live stock of one product.", json!({}));
        stock.applicable_scenes = vec!["还有货吗".into()];
        stock.negative_examples = vec!["How much is it?".into()];
        let mut price = skill("price", "查询商品的价格", json!({"currency": {"enum": ["euro", "yuan"]}}));
        price.trigger_keywords = vec!["多少钱".into()];
        let lines = json!({"type": "array", "items": {"properties": {"reason": {"description": "Such as damage"}}}});
        let secret = json!({"type": "string", "default": "", "description": "ledger", "x-hidden": true});
        let refund = skill("refundOrder", "Pays back a product.", json!({"lines": lines, "book": secret}));
        SkillIndex::new([stock, price, refund].map(Arc::new))
    }

    fn search(index: &SkillIndex, query: &str, limit: usize, filter: SkillFilter) -> Vec<String> {
        let routed = index.route(&RouteQuery { query, limit, threshold: Some(0.01), filter }, None);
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
        assert!(search(&SkillIndex::new([]), "stock", 5, &|_| true).is_empty());
    }

    #[test]
    fn filters_before_the_cut_and_breaks_ties_by_name() {
        let index =
            SkillIndex::new(["mail_3", "mail_1", "mail_2"].map(|name| Arc::new(skill(name, "Sends.", json!({})))));
        assert_eq!(search(&index, "send", 2, &|_| true), ["mail_1", "mail_2"]);
        assert_eq!(search(&index, "send", 2, &|skill| skill.name != "mail_1"), ["mail_2", "mail_3"]);
    }

    #[test]
    fn an_exact_name_comes_first() {
        let skills = [skill("log", "Writes a line to a file.", json!({})), skill("log_log", "Logs logs.", json!({}))];
        assert_eq!(search(&SkillIndex::new(skills.map(Arc::new)), "log", 1, &|_| true), ["log"]);
    }

    #[test]
    fn a_long_query_is_cut() {
        let padding = "the ".repeat(MAX_QUERY_CHARS);
        assert_eq!(search(&shop(), &format!("price {padding} refund"), 5, &|_| true), ["price"]);
    }
}
