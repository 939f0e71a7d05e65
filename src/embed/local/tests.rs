use serde_json::Value;

use super::Model;
use crate::{config::Config, embed::dot};

/// `tests/embeddings/reference.py` wrote the file with sentence-transformers. The models are downloaded once.
#[tokio::test(flavor = "multi_thread")]
async fn vectors_are_those_of_sentence_transformers() {
    let reference: Value = serde_json::from_str(include_str!("../../../tests/embeddings/reference.json")).unwrap();
    for (name, texts) in reference.as_object().unwrap() {
        let mut settings = Config::defaults().routing;
        let target = std::env::current_exe().unwrap().ancestors().nth(3).unwrap().to_owned();
        (settings.model, settings.cache_dir) = (name.clone(), Some(target.join("tmp/models")));
        let model = Model::open(&settings, &drop).await.unwrap();
        let texts = texts.as_object().unwrap();
        let vectors = model.embed(texts.keys().cloned().collect()).await.unwrap();
        for ((text, expected), vector) in texts.iter().zip(vectors) {
            let start: Vec<f32> = serde_json::from_value(expected.clone()).unwrap();
            let apart: Vec<_> = start.iter().zip(&vector.sentence).map(|(a, b)| a - b).collect();
            assert!(apart.len() == 16 && dot(&apart, &apart).sqrt() < 1e-4, "{name}, {text:?}: {apart:?}");
        }
    }
}
