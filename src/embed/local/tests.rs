//! Tests of the whole local model, from a text to its vector.

/// These tests download real models into `target/tmp/models`, once, and fail if they cannot.
mod models {
    use serde_json::Value;

    use crate::{
        config::Config,
        embed::{dot, local::LocalModel},
    };

    /// For each model and text, the first 16 numbers of the vector that sentence-transformers gives.
    /// `tests/embeddings/reference.py` writes the file.
    const REFERENCE: &str = include_str!("../../../tests/embeddings/reference.json");

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "downloads models; run with `cargo test-models`"]
    async fn vectors_are_those_of_sentence_transformers() {
        let reference: Value = serde_json::from_str(REFERENCE).unwrap();
        for (name, texts) in reference.as_object().unwrap() {
            let mut settings = Config::defaults().routing;
            let target = std::env::current_exe().unwrap().ancestors().nth(3).unwrap().to_owned();
            (settings.model, settings.cache_dir) = (name.clone(), Some(target.join("tmp/models")));
            let model = LocalModel::open(&settings, &drop).await.unwrap();
            let texts = texts.as_object().unwrap();
            let vectors = model.embed(texts.keys().cloned().collect()).await.unwrap();
            for ((text, expected), vector) in texts.iter().zip(vectors) {
                let expected: Vec<f32> = serde_json::from_value(expected.clone()).unwrap();
                let error: Vec<_> = expected.iter().zip(&vector.sentence).map(|(a, b)| a - b).collect();
                assert!(error.len() == 16 && dot(&error, &error).sqrt() < 1e-4, "{name}, {text:?}: {error:?}");
            }
        }
    }
}
