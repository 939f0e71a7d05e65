//! Ranks one set of skills for a query, in three stages.
//!
//! Recall scores each skill by its words and its embedding. The rules remove the skills that the request may not have.
//! The decision returns the best skills, or none if even the best is below the threshold. The same skills,
//! examples and query give the same answer on every replica.

use std::sync::Arc;

use serde::Serialize;
use tokio::sync::SetOnce;
use utoipa::ToSchema;

use super::{
    MAX_QUERY_CHARS,
    learned::LearnedIndex,
    lexical::{self, LexicalIndex},
    scoring::Scorer,
    semantic::SkillEmbedding,
    terms::{self, Terms},
    threshold,
};
use crate::{embed::Vector, skill::Skill, text::clip};

/// What a trigger keyword in the query adds to a skill's rank and to its confidence. A request that has been confirmed
/// for the skill word for word adds as much, or its share of that if some callers confirmed it for another.
const KEYWORD_BONUS: f32 = 0.2;
/// Negative examples are checked for this many more skills than were asked for, since they can change the order.
const EXTRA_SHORTLIST: usize = 16;
/// A negative example counts when its terms are at least this similar to the query's.
const MIN_NEGATIVE_TERM_SIMILARITY: f32 = 0.35;
/// A negative example also counts when its embedding has at least this cosine with the query's.
const MIN_NEGATIVE_COSINE: f32 = 0.5;
/// Whatever has been learned, the skill that the manifests rank first stays within this many places.
const PLACES_FOR_MANIFESTS_BEST: usize = 3;
/// Of the skills that the manifests rank this high, those with no examples fall to at most twice their place.
const PROTECTED_PLACES: usize = 5;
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

#[derive(Clone, Copy)]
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

    /// Ranks the skills by their manifests. The ranking is hybrid if both the query's `vector` and the skills'
    /// embeddings are there.
    pub fn route(&self, request: &RouteQuery, vector: Option<&Vector>) -> RouteResult {
        self.route_with(request, vector, None)
    }

    /// The same, with what a project has `learned` about this index's skills.
    pub(super) fn route_with(
        &self,
        request: &RouteQuery,
        vector: Option<&Vector>,
        learned: Option<&LearnedIndex>,
    ) -> RouteResult {
        // `clip` counts its own ellipsis, hence the one more.
        let query = &*clip(request.query.trim(), MAX_QUERY_CHARS + 1);
        let (terms, semantic) = (terms::of(query), self.embeddings.get().map(Vec::as_slice).zip(vector));
        let scorer = Scorer::new(&self.skills, &self.lexical.bm25, &terms, semantic, learned);
        let (triggered, confirmed) =
            (self.lexical.triggered(&terms), learned.map_or(&[][..], |it| it.confirmed_for(query)));
        let is_named = |position: usize| {
            [&self.skills[position].name, &self.skills[position].tool_name].map(|it| it == query).contains(&true)
        };
        let manifest_bonus = |position| match triggered.contains_key(&position) {
            _ if is_named(position) => 1.0,
            true => KEYWORD_BONUS,
            false => 0.0,
        };
        let bonus = |position| {
            let confirmations = confirmed.iter().filter(|it| **it == position).count();
            manifest_bonus(position) + KEYWORD_BONUS * confirmations as f32 / confirmed.len().max(1) as f32
        };

        // Lexical routing considers only the skills that share a term with the query, unless any score is enough.
        let considers_all = semantic.is_some() || request.threshold == Some(0.0);
        let is_recalled = |at: &usize| considers_all || scorer.shares_a_term(*at) || bonus(*at) > 0.0;
        let kept: Vec<_> =
            (0..self.skills.len()).filter(is_recalled).filter(|at| (request.filter)(&self.skills[*at])).collect();
        let best = |ranks: &[f32], bonus: &dyn Fn(usize) -> f32, limit: usize| {
            let entry =
                |(&position, rank)| RankedSkill { position, rank: rank + bonus(position), negative_factor: 1.0 };
            let mut ranked: Vec<_> = kept.iter().zip(ranks).map(entry).collect();
            keep_best(&mut ranked, limit.saturating_add(EXTRA_SHORTLIST));
            for entry in ranked.iter_mut().filter(|entry| !is_named(entry.position)) {
                entry.negative_factor = self.negative_example_factor(entry.position, &terms, vector);
                entry.rank *= entry.negative_factor;
            }
            keep_best(&mut ranked, limit);
            ranked
        };
        let manifest_ranks = scorer.manifest_ranks(&kept);
        let by_manifests = best(&manifest_ranks, &manifest_bonus, request.limit);
        let mut ranked = match learned {
            None => by_manifests.clone(),
            Some(learned) => {
                let mut ranked = best(&scorer.learned_ranks(&kept, &manifest_ranks), &bonus, request.limit);
                keep_manifests_choices(&mut ranked, &by_manifests, learned);
                ranked
            }
        };

        // A rank only compares skills. Whether one fits at all depends on how much of the query it explains. That is
        // asked of the best skill, and of the manifests' best.
        let decision = |entry: &RankedSkill, confidence: f32| {
            let embedding = semantic.map(|(embeddings, _)| &embeddings[entry.position]);
            let default = || threshold::default(&self.skills[entry.position], self.skills.len(), embedding);
            (confidence.clamp(0.0, 1.0) * entry.negative_factor, request.threshold.unwrap_or_else(default))
        };
        let decisions = [
            by_manifests
                .first()
                .map(|it| decision(it, scorer.manifest_confidence(it.position) + manifest_bonus(it.position))),
            ranked.first().map(|it| decision(it, scorer.confidence(it.position) + bonus(it.position))),
        ];
        let passes = |(score, threshold): (f32, f32)| score + ROUNDING_MARGIN >= threshold;
        // However short the list is, it must have the skill for which the request is accepted.
        if let [Some(manifests), Some(best)] = decisions
            && passes(manifests)
            && !passes(best)
        {
            let last_place = PLACES_FOR_MANIFESTS_BEST.min(ranked.len());
            keep_within(&mut ranked, by_manifests[0], last_place);
        }
        let margin = |(score, threshold): &(f32, f32)| score - threshold;
        let (score, threshold) = (decisions.into_iter().flatten())
            .max_by(|a, b| margin(a).total_cmp(&margin(b)))
            .unwrap_or((0.0, request.threshold.unwrap_or(threshold::lowest(semantic.is_some()))));

        let candidate = |entry: &RankedSkill| {
            let (mut shared, position) = (self.lexical.shared_words(query, entry.position), entry.position);
            shared.truncate(6);
            let reasons = [
                is_named(position).then(|| "the query is its name".into()),
                triggered.get(&position).map(|keyword| format!("has the trigger keyword \"{keyword}\"")),
                (!shared.is_empty()).then(|| format!("shares \"{}\"", shared.join("\", \""))),
                semantic
                    .map(|(embeddings, vector)| format!("meaning {:.2} alike", embeddings[position].cosine(vector))),
                learned.filter(|it| it.counts[position] > 0.0).map(|_| "compared with earlier requests for it".into()),
                (entry.negative_factor < 1.0).then(|| "pushed down by a negative example".into()),
            ];
            let reason = reasons.into_iter().flatten().reduce(|all: String, one| format!("{all}; {one}"));
            let fallback_reason =
                if scorer.shares_a_term(position) { "shares common words or parts of words" } else { "shares no word" };
            RouteCandidate {
                skill: self.skills[position].clone(),
                score: score * entry.rank / ranked[0].rank.max(f32::MIN_POSITIVE),
                reason: reason.unwrap_or(fallback_reason.into()),
                is_pushed_down: entry.negative_factor < 1.0,
            }
        };
        let candidates = if passes((score, threshold)) { ranked.iter().map(candidate).collect() } else { Vec::new() };
        RouteResult {
            mode: if semantic.is_some() { Mode::Hybrid } else { Mode::Lexical },
            candidates,
            score,
            threshold,
        }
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

/// Moves the manifests' best skills back up, where examples have pushed them too far down. That keeps a skill with no
/// traffic yet from being buried by those that have some, and wrong examples from hiding any skill.
fn keep_manifests_choices(ranked: &mut Vec<RankedSkill>, by_manifests: &[RankedSkill], learned: &LearnedIndex) {
    for (place, choice) in (1..=PROTECTED_PLACES).zip(by_manifests).filter(|(_, choice)| choice.rank > 0.0) {
        let last_place = match learned.counts[choice.position] > 0.0 {
            false => 2 * place,
            true if place == 1 => PLACES_FOR_MANIFESTS_BEST,
            true => continue,
        };
        keep_within(ranked, *choice, last_place);
    }
}

/// Moves a skill up to `last_place`, counted from 1, unless it is there or higher already, or the list is shorter.
fn keep_within(ranked: &mut Vec<RankedSkill>, skill: RankedSkill, last_place: usize) {
    let length = ranked.len();
    if last_place <= length && ranked[..last_place].iter().all(|it| it.position != skill.position) {
        ranked.retain(|it| it.position != skill.position);
        ranked.insert(last_place - 1, RankedSkill { rank: ranked[last_place - 1].rank, ..skill });
        ranked.truncate(length);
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
