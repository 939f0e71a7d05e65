//! Lexical search over skills, in English and Chinese.
//!
//! The same catalog and query give the same order on every replica.

mod bm25;
mod terms;

use std::sync::Arc;

use serde_json::Value;

use self::bm25::{Bm25, Document};
use crate::{skill::Skill, text::clip};

/// The rest of a longer query is ignored.
pub const MAX_QUERY_CHARS: usize = 1000;

/// How many times a term counts, by where it stands.
const NAME: f32 = 2.0;
const KEYWORD: f32 = 3.0;
const PROSE: f32 = 1.0;
const PARAMETER: f32 = 0.5;

pub struct Index {
    /// Sorted by name, which breaks ties.
    skills: Vec<Arc<Skill>>,
    bm25: Bm25,
}

impl Index {
    pub fn new(skills: impl IntoIterator<Item = Arc<Skill>>) -> Self {
        let mut skills: Vec<_> = skills.into_iter().collect();
        skills.sort_by(|a, b| a.name.cmp(&b.name));
        let bm25 = Bm25::new(skills.iter().map(|skill| document(skill)));
        Self { skills, bm25 }
    }

    /// The best matches among the skills that `keep` accepts, best first. A skill that shares no term with the query
    /// is no match, and one that the query names exactly is the best.
    pub fn search(&self, query: &str, limit: usize, keep: impl Fn(&Skill) -> bool) -> Vec<Arc<Skill>> {
        let query = clip(query.trim(), MAX_QUERY_CHARS + 1);
        let mut matches: Vec<_> = (self.skills.iter().zip(self.bm25.scores(&query)))
            .map(|(skill, score)| {
                (skill, if skill.name == query || skill.tool_name == query { f32::MAX } else { score })
            })
            .filter(|(_, score)| *score > 0.0)
            .collect();
        matches.sort_by(|a, b| b.1.total_cmp(&a.1));
        matches.into_iter().map(|(skill, _)| skill).filter(|skill| keep(skill)).take(limit).cloned().collect()
    }
}

/// Negative examples are left out: their words are those of requests that the skill must not get.
fn document(skill: &Skill) -> Document {
    let mut document = Document::default();
    document.add(&skill.name, NAME);
    document.add(&skill.description, PROSE);
    for (texts, weight) in [(&skill.applicable_scenes, PROSE), (&skill.tags, PROSE), (&skill.trigger_keywords, KEYWORD)]
    {
        texts.iter().for_each(|text| document.add(text, weight));
    }
    add_schema(&mut document, skill.parameters.visible());
    document
}

/// Adds the names, descriptions and enum values of a schema's properties, at any depth.
fn add_schema(document: &mut Document, schema: &Value) {
    let listed = |keyword: &str| schema[keyword].as_array().into_iter().flatten();
    let named = |keyword: &str| schema[keyword].as_object().into_iter().flatten();
    let texts = listed("enum").chain([&schema["const"], &schema["description"]]).filter_map(Value::as_str);
    for text in texts.chain(named("properties").map(|(name, _)| name.as_str())) {
        document.add(text, PARAMETER);
    }
    let children = (["properties", "$defs", "definitions"].into_iter().flat_map(named).map(|(_, child)| child))
        .chain(["anyOf", "oneOf", "allOf", "prefixItems"].into_iter().flat_map(listed))
        .chain(["items", "additionalProperties"].into_iter().filter_map(|keyword| schema.get(keyword)));
    children.for_each(|child| add_schema(document, child));
}

#[cfg(test)]
mod tests {
    use serde_json::json;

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

    fn names(found: Vec<Arc<Skill>>) -> Vec<String> {
        found.iter().map(|skill| skill.name.clone()).collect()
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
            assert_eq!(names(index.search(query, 5, |_| true)), [expected], "{query}");
        }
    }

    #[test]
    fn hidden_parameters_negative_examples_and_empty_queries_match_nothing() {
        for query in ["ledger", "how much", "", " ?! ", "the"] {
            assert!(shop().search(query, 5, |_| true).is_empty(), "{query}");
        }
        assert!(Index::new([]).search("stock", 5, |_| true).is_empty());
    }

    #[test]
    fn filters_before_the_cut_and_breaks_ties_by_name() {
        let index = Index::new(["mail_3", "mail_1", "mail_2"].map(|name| Arc::new(skill(name, "Sends.", json!({})))));
        assert_eq!(names(index.search("send", 2, |_| true)), ["mail_1", "mail_2"]);
        assert_eq!(names(index.search("send", 2, |skill| skill.name != "mail_1")), ["mail_2", "mail_3"]);
    }

    #[test]
    fn an_exact_name_comes_first() {
        let skills = [skill("log", "Writes a line to a file.", json!({})), skill("log_log", "Logs logs.", json!({}))];
        assert_eq!(names(Index::new(skills.map(Arc::new)).search("log", 1, |_| true)), ["log"]);
    }

    #[test]
    fn a_long_query_is_cut() {
        let padding = "zz ".repeat(MAX_QUERY_CHARS);
        assert_eq!(names(shop().search(&format!("price {padding} refund"), 5, |_| true)), ["price"]);
    }
}
