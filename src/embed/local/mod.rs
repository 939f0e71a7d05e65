//! Runs a sentence-transformers model of the BERT family in this process, on threads of low priority so that calls come
//! first.

mod bert;
mod hub;
mod linear;
mod matrix;
mod tokenizer;
pub mod weights;

use std::{fs, path::Path, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use bert::{Bert, Pooling};
use serde_json::Value;
use tokenizer::Tokenizer;
use tokio::sync::{Semaphore, oneshot};

use super::{OnProgress, Progress, Vector};
use crate::{
    config::Routing,
    task::{blocking, cores},
};

/// The number of texts embedded at once. It is small, because a query may have to wait behind one batch.
pub const BATCH_SIZE: usize = 8;
/// Models of this size gain nothing from more threads.
const MAX_THREADS: usize = 4;
/// The `nice` value of the model's threads.
const NICENESS: i32 = 10;

const WEIGHTS_FILE: &str = "model.safetensors";
/// The weights come last, so a download that has them is complete.
const REQUIRED_FILES: [&str; 3] = ["config.json", "tokenizer.json", WEIGHTS_FILE];
const OPTIONAL_FILES: [&str; 3] = ["modules.json", "sentence_bert_config.json", "1_Pooling/config.json"];

pub struct LocalModel {
    pub identity: String,
    tokenizer: Tokenizer,
    bert: Bert,
    pooling: Pooling,
    threads: rayon::ThreadPool,
    /// Admits one batch at a time. The others wait here and not in the pool's queue, so that a query that gives up
    /// waiting leaves no work behind.
    batch_permit: Arc<Semaphore>,
}

impl LocalModel {
    /// Loads `routing.model`, which is either a folder or the name of a model to download from the hub.
    pub async fn open(settings: &Routing, progress: OnProgress<'_>) -> Result<Arc<Self>> {
        let name = settings.model.clone();
        let dir = match Path::new(&name) {
            folder if folder.is_dir() => folder.into(),
            _ if name.starts_with(['/', '.', '~']) => bail!("there is no folder {name}"),
            _ => hub::fetch(settings, progress).await?,
        };
        progress(Progress::LoadingModel);
        blocking(move || Self::load(&name, &dir).map(Arc::new)).await
    }

    fn load(name: &str, dir: &Path) -> Result<Self> {
        let read = |file: &str| fs::read_to_string(dir.join(file)).with_context(|| format!("cannot read {file}"));
        let json = |file: &str| match OPTIONAL_FILES.contains(&file) && !dir.join(file).exists() {
            true => Ok(Value::Null),
            false => serde_json::from_str(&read(file)?).with_context(|| format!("{file} is not JSON")),
        };
        let [modules, sentence_config, pooling] = OPTIONAL_FILES.map(json);
        let (modules, sentence_config, pooling) = (modules?, sentence_config?, pooling?);
        for module in modules.as_array().into_iter().flatten().filter_map(|module| module["type"].as_str()) {
            let is_known = ["Transformer", "Pooling", "Normalize"].iter().any(|known| module.ends_with(known));
            ensure!(is_known, "its module {module} is not supported; serve it behind `routing.endpoint`");
        }
        let thread_count = cores().min(MAX_THREADS);
        let bert = Bert::load(json("config.json")?, &dir.join(WEIGHTS_FILE), thread_count)?;
        let max_tokens = sentence_config["max_seq_length"]
            .as_u64()
            .map_or(bert.max_tokens(), |max| bert.max_tokens().min(max as usize));
        let lowercase = sentence_config["do_lower_case"] == true;
        let tokenizer = Tokenizer::new(&read("tokenizer.json")?, max_tokens, lowercase);
        let pools_first_token = pooling["pooling_mode_cls_token"] == true || pooling["pooling_mode"] == "cls";

        let threads = rayon::ThreadPoolBuilder::new().num_threads(thread_count).thread_name(|_| "embed".into());
        // Only Linux keeps a priority for each thread.
        let lower_priority = |_| _ = cfg!(target_os = "linux").then(|| rustix::process::nice(NICENESS));
        Ok(Self {
            identity: format!("{name} {}", bert.fingerprint),
            tokenizer: tokenizer.context("cannot use tokenizer.json")?,
            bert,
            pooling: if pools_first_token { Pooling::FirstToken } else { Pooling::Mean },
            // A panic drops the batch's sender, which fails that batch alone.
            threads: threads.start_handler(lower_priority).panic_handler(drop).build()?,
            batch_permit: Arc::new(Semaphore::new(1)),
        })
    }

    /// Returns one vector for each text, in order.
    pub async fn embed(self: &Arc<Self>, texts: Vec<String>) -> Result<Vec<Vector>> {
        let (model, permit) = (self.clone(), self.batch_permit.clone().acquire_owned().await?);
        let (done, vectors) = oneshot::channel();
        self.threads.spawn(move || {
            _ = done.send(model.embed_blocking(&texts));
            drop(permit);
        });
        vectors.await.context("the model failed")?
    }

    fn embed_blocking(&self, texts: &[String]) -> Result<Vec<Vector>> {
        let tokens: Vec<_> = texts.iter().map(|text| self.tokenizer.encode(text)).collect::<Result<_>>()?;
        let rows: Vec<_> = tokens.iter().map(|ids| self.bert.token_embeddings(ids)).collect::<Result<_>>()?;
        let sentences = self.bert.encode(&rows, self.pooling);
        let vector = |(position, sentence): (usize, Vec<f32>)| {
            let mut words = vec![0.0; sentence.len()];
            for (id, row) in tokens[position].iter().zip(&rows[position]) {
                let rarity = self.tokenizer.rarity(*id);
                words.iter_mut().zip(row).for_each(|(sum, number)| *sum += rarity * number);
            }
            Vector::new(sentence, words)
        };
        Ok(sentences.into_iter().enumerate().map(vector).collect())
    }
}

#[cfg(test)]
mod tests;
