//! With a model, an example also teaches requests that share none of its words.

use std::sync::Arc;

use super::*;

/// Embeds a text by which topics it mentions. No manifest mentions the last one. `padding` adds numbers to each vector.
fn endpoint(padding: Arc<AtomicUsize>) -> Server {
    Server::start(move |request, _| {
        let topics = [["pays", "refund"], ["stock", "shelf"], ["price", "dear"], ["zeppelin", "airship"]];
        let item = |(index, input): (usize, &Value)| {
            let mentions = topics.map(|words| words.iter().any(|word| text(input).to_lowercase().contains(word)));
            let embedding = [&mentions.map(f32::from)[..], &vec![0.1; padding.load(Ordering::SeqCst)]].concat();
            json!({"index": index, "embedding": embedding})
        };
        respond(
            200,
            &[],
            json!({"data": items(&parse(&request.body)["input"]).iter().enumerate().map(item).collect::<Value>()}),
        )
    })
}

fn times_embedded(endpoint: &Server, words: &str) -> usize {
    endpoint.requests().iter().filter(|request| request.body.contains(words)).count()
}

#[test]
fn an_example_is_embedded_once_for_all_replicas_and_again_for_another_model() {
    let padding = Arc::new(AtomicUsize::new(1));
    let (site, endpoint) = (shop(), endpoint(padding.clone()));
    site.with_shared_database().set(json!({"routing": {"model": "small", "endpoint": endpoint.url, "preload": true}}));
    let gateway = site.replica("one");
    await_first(&gateway, "on the shelf", Some("stock"));
    has!(offered(&gateway, "airship"), []);
    confirm(&gateway, MONEY_BACK, "refund");
    await_first(&gateway, "airship", Some("refund"));
    await_first(&site.replica("two"), "airship", Some("refund"));
    assert_eq!(times_embedded(&endpoint, MONEY_BACK), 1);

    gateway.stop();
    await_first(&site.set(json!({"routing": {"model": "large"}})).replica("one"), "airship", Some("refund"));
    assert_eq!(times_embedded(&endpoint, MONEY_BACK), 2);

    // Another model can also come under the same name.
    padding.store(2, Ordering::SeqCst);
    await_first(&site.replica("three"), "airship", Some("refund"));
}

mod models {
    use super::*;

    #[test]
    #[ignore = "needs the default embedding model; run with `cargo test-models`"]
    fn the_default_model_finds_a_learned_request_in_other_words() {
        let site = shop();
        let gateway = site.with_default_model().set(json!({"routing": {"preload": true}})).start();
        // The wait has no limit, as a first run downloads the model.
        while matches!(text(&gateway.get("/skills").ok()["routing"]["status"]), "idle" | "preparing") {
            thread::sleep(Duration::from_millis(200));
        }
        let reworded = "Die Vase kam zerbrochen an";
        assert_ne!(offered(&gateway, reworded)[0], "refund");
        for query in ["The mug arrived broken", "My parcel was damaged when it came", "The plate is cracked"] {
            confirm(&gateway, query, "refund");
        }
        await_first(&gateway, reworded, Some("refund"));
        assert_eq!(offered(&gateway, "How much does this product cost?")[0], "price");
        has!(offered(&gateway, "Sing me a song about penguins"), []);
    }
}
